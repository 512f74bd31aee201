"""A formula whose constants are exact, where Python rounded them before the trace saw them.

The trace of `x - math.lgamma(4)` holds a float64 near log 6. The source says which number it is.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stablab.commands.fix.reading import Reading
from stablab.commands.fix.terms import Term, value_of
from stablab.evaluation.formula import Formula
from stablab.formats import Array
from stablab.graph.node import REAL, Node, apply, constant, toposort
from stablab.tracing.adapter import Trace
from stablab.truth.ladder import Batch

_ROUNDING = 2.0**-50  # by which Python's value may differ from ours


def computed_constants(
    readings: Sequence[Reading], settings: Mapping[str, Any]
) -> dict[float, Node]:
    """The formula behind each number that the source computes from literals and settings."""
    found, written = {}, set()
    for reading in readings:
        terms = toposort(site.term for site in reading.sites)
        given = {x: settings[x.name] for x in terms if x.op == "name" and x.name in settings}
        given = {k: x for k, x in given.items() if isinstance(x, int | float)}
        nodes: dict[Term, Node] = {}
        for term in (x for x in terms if x.is_scalar):
            if not math.isfinite(value := value_of(term, given)):
                continue
            if not term.args:
                nodes[term] = constant(value, REAL)
                written.add(abs(value))
            elif all(x in nodes for x in term.args):
                nodes[term] = found[value] = apply(term.op, *map(nodes.__getitem__, term.args))
    # A number that is also written out, or is whole, stands for itself.
    return {k: x for k, x in found.items() if abs(k) not in written and not k.is_integer()}


class ExactFormula(Formula):
    """A formula with `constants` in place of their float64 values."""

    def __init__(self, constants: Mapping[float, Node], *arguments: Any) -> None:
        self._exact = constants
        super().__init__(*arguments)

    def trace_at(self, batch: Batch, point: int, answers: Sequence[Array] = ()) -> Trace:
        trace, new = super().trace_at(batch, point, answers), dict[Node, Node]()
        for node in toposort(trace.outputs):
            args = tuple(new[x] for x in node.args)
            new[node] = self._unrounded(node) if args == node.args else replace(node, args=args)
        return replace(trace, outputs=[new[x] for x in trace.outputs])

    def _unrounded(self, node: Node) -> Node:
        if node.op == "const" and node.is_float and (number := node.number) is not None:
            for value, exact in self._exact.items():
                if abs(number - value) <= _ROUNDING * abs(value):
                    return exact + constant(np.zeros(node.shape), node.dtype)
        return node
