"""Inputs at which rounding decides a `max`, a clip or a sort unlike exact arithmetic."""

from functools import lru_cache

import numpy as np

from stablab.evaluation.formula import Formula, Path
from stablab.formats import Array
from stablab.graph.emulate import emulate
from stablab.graph.node import Node, toposort
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Batch, Goal, batch_size, enclose, subset
from stablab.truth.program import Program

_MAX_BITS = 256


@lru_cache(maxsize=64)
def _decisions(path: Path) -> tuple[list[Node], Program | None]:
    """Nodes that say which way each such step goes, a tie included."""
    decisions: list[Node] = []
    for node in toposort(path.trace.outputs):
        if node.op in ("maximum", "minimum", "clip"):
            x, *bounds = node.args
            decisions += [test for bound in bounds for test in (x < bound, bound < x)]
        elif node.op == "max":
            decisions.append(node.args[0] < node)
        elif node.op in ("argsort", "argmax"):
            decisions.append(node)
    return decisions, Program(decisions) if decisions else None


def is_decided_by_rounding(formula: Formula, batch: Batch) -> Array:
    """For each point, whether some step surely goes another way in the format."""
    found = np.zeros(batch_size(batch), bool)
    for path, points in formula.paths_as_computed(batch):
        decisions, program = _decisions(path)
        if program is not None:
            own = subset(batch, points)
            exact = enclose(program, own, Goal(formula.fmt, max_bits=_MAX_BITS)).outputs
            for true, computed in zip(exact, emulate(decisions, own), strict=True):
                differs = (true.state == KNOWN) & (true.near != computed)
                found[points] |= differs.reshape(len(points), -1).any(axis=1)
    return found
