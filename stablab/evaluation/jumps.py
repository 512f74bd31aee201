"""Formulas whose derivative is not their slope, because they move in many tiny jumps.

A bisection's result is a staircase. Its derivative ignores the steps, so it judges no gradient.
"""

from collections.abc import Sequence

import numpy as np

from stablab.evaluation.formula import Formula
from stablab.formats import FLOAT64, Array
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import Trait
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import FAST_BITS, Batch, Goal, batch_size
from stablab.truth.program import cotangent_name

_FEWEST_DECISIONS = 8  # with fewer, the jumps are large enough to be seen as such
_STEPS = 2.0**-14, 2.0**-18  # far above a converged search's jumps, and below most curvature
_DIFFERS = 2.0**-12  # of the size of the derivative's terms
_GOAL = Goal(FLOAT64, tolerance=16, max_bits=FAST_BITS)


def is_a_search(outputs: Sequence[Node]) -> bool:
    """Whether many comparisons each depend on the outcome of the one before.

    Detached steps do not count: there the derivative is meant to differ, as in a straight-through
    estimator.
    """
    depths: dict[Node, int] = {}  # of the nodes that follow from an input, with no detach between
    for node in toposort(outputs):
        before = [depths[x] for x in node.args if x in depths]
        if node.op == "input" or (before and node.op != "detach"):
            decides = bool(node.traits & Trait.COMPARES) and node.args[0].is_float
            depths[node] = max(before, default=0) + decides
    return any(depths.get(x, 0) >= _FEWEST_DECISIONS for x in outputs)


def has_another_slope(formula: Formula, batch: Batch, gradients: Sequence[Exact]) -> Array:
    """The points at which two secants agree with each other, and not with the derivative."""
    count, rng = batch_size(batch), np.random.default_rng(0)
    direction = {name: rng.uniform(-1, 1, batch[name].shape[1:]) for name in formula.wrt}

    def total(arrays: Sequence[Array]) -> Array:
        return np.sum([x.reshape(count, -1).sum(axis=1) for x in arrays], axis=0)

    def moved(step: float) -> list[Array]:
        inputs = {name: batch[name] + step * x for name, x in direction.items()}
        values = formula.values(formula.derived(batch, inputs), _GOAL)
        return [np.where(y.state == KNOWN, y.near, np.nan) for y in values]

    def secant(step: float) -> Array:
        pairs = enumerate(zip(moved(step), moved(-step), strict=True))
        return total([batch[cotangent_name(n)] * (a - b) / (2 * step) for n, (a, b) in pairs])

    with np.errstate(all="ignore"):
        terms = [g.near * x for g, x in zip(gradients, direction.values(), strict=True)]
        long, short = map(secant, _STEPS)
        gap = np.abs(long - total(terms))
        return (gap > 8 * np.abs(long - short)) & (gap > _DIFFERS * total([*map(np.abs, terms)]))
