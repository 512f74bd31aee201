"""Whether a trace is the function's own: comparing it with the real call.

A difference may also be a numerical fault of the real call, which is what a study looks for. So
only a gross one counts, at a moderate input where the formula is insensitive to rounding.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from stablab.evaluation.formula import Formula
from stablab.formats import Array, format_of
from stablab.graph.emulate import emulate
from stablab.graph.node import Node, Origin, toposort
from stablab.graph.primitives import Form
from stablab.tracing.adapter import Computed
from stablab.truth.exact import KNOWN, UNDEFINED
from stablab.truth.ladder import Batch, Goal, batch_size, subset

_SMALLEST, _LARGEST = 1e-30, 1e4  # of a moderate input, unless the formula has a larger constant
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.2
_NOISY_COPIES = 4
_ANYWHERE, _FOR_EACH_SIDE, _MOST_POINTS = 32, 2, 160


def across_thresholds(formula: Formula, pool: Batch) -> Batch:
    """Moderate points of the pool: the first few, and some on each side of every comparison."""
    pool = subset(pool, _is_moderate(formula, pool))
    picks = [*range(min(batch_size(pool), _ANYWHERE))]
    tests = [*_comparisons(toposort([*formula.root.trace.outputs, *formula.root.tests]))]
    for answers in emulate(tests, pool) if picks and batch_size(pool) > len(picks) else ():
        flat = answers.reshape(batch_size(pool), -1)
        for side in (flat, ~flat):
            picks += np.flatnonzero(side.any(axis=1))[:_FOR_EACH_SIDE].tolist()
    return subset(pool, np.array([*dict.fromkeys(picks)][:_MOST_POINTS], int))


def _comparisons(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.form is Form.TEST:
            yield node
        elif node.op in ("maximum", "minimum", "clip"):
            yield from (node.args[0] < bound for bound in node.args[1:])
        elif node.op in ("abs", "sign"):
            yield node.args[0] < 0


def differing(formula: Formula, batch: Batch, real: Computed) -> Array:
    """The moderate points at which a finite result is far from the graph's, in the same format."""
    points = np.flatnonzero(_is_moderate(formula, batch))
    points = np.setdiff1d(points, [*real.raised]).astype(int)
    if not len(points):
        return points
    found, expected = (
        _flat(real.values)[points],
        _flat(formula.emulate(subset(batch, points), False)),
    )
    far = np.isfinite(found) & ~np.isinf(expected) & ~_alike(formula, found, expected)
    return points[far.any(axis=1)]


def beyond_rounding(formula: Formula, batch: Batch) -> Array:
    """The points at which the graph gives its exact value, with noise on the inputs or without."""
    exact = formula.values(batch, Goal(formula.fmt, max_bits=512))
    state, expected = _flat([y.state for y in exact]), _flat([y.near for y in exact])
    steady = ((state == KNOWN) | (state == UNDEFINED)).all(axis=1)
    steady &= ~_flat([y.depends_on_order() for y in exact]).any(axis=1)
    rng, noise = np.random.default_rng(0), max(16 * _eps(formula), 2.0**-30)
    for size in (0, *[noise] * _NOISY_COPIES):
        moved = {k: batch[k] * (1 + size * rng.uniform(-1, 1, batch[k].shape)) for k in formula.wrt}
        emulated = formula.emulate(formula.derived(batch, moved), False)
        steady &= _alike(formula, _flat(emulated), expected).all(axis=1)
    return np.flatnonzero(steady)


def first_wrong_step(formula: Formula, point: Batch) -> Origin | None:
    """The first call whose real result is not its trace's, where the tracer saw real results."""
    trace = formula.trace_at(point, 0)
    seen = [x for x in toposort([*trace.outputs, *trace.observed]) if x in trace.observed]
    for node, expected in zip(seen, emulate(seen, point), strict=True):
        found = _flat([np.asarray(trace.observed[node])[None]])
        if node.origin and not _alike(formula, found, _flat([expected])).all():
            return node.origin
    return None


def _is_moderate(formula: Formula, batch: Batch) -> Array:
    largest = max([_LARGEST, *(4 * abs(c) for c in formula.constants if abs(c) < 1e15)])
    moderate = np.ones(batch_size(batch), bool)
    for name in formula.wrt:
        sizes = np.abs(batch[name]).reshape(len(moderate), -1)
        least = max(_SMALLEST, formula.fmt.smallest_normal)
        moderate &= ((sizes == 0) | (sizes >= least) & (sizes <= largest)).all(axis=1)
    return moderate


def _flat(arrays: Sequence[Array]) -> Array:
    return np.hstack([x.reshape(len(x), -1).astype(np.float64) for x in arrays])


def _eps(formula: Formula) -> float:
    return ((formula.narrowing and format_of(formula.narrowing.dtype)) or formula.fmt).eps


def _alike(formula: Formula, x: Array, y: Array) -> Array:
    """Whether results agree to a share of the point's largest, or of the function's usual ones."""
    tolerance = np.clip(4 * _eps(formula) ** 0.5, _LEAST_TOLERANCE, _MOST_TOLERANCE)
    scale = np.max(np.abs(y), axis=1, keepdims=True, initial=_usual(formula), where=np.isfinite(y))
    with np.errstate(all="ignore"):
        return (np.abs(x - y) <= tolerance * scale) | (x == y) | np.isnan(x) & np.isnan(y)


@lru_cache(maxsize=16)
def _usual(formula: Formula) -> float:
    """The size of the graph's results on inputs of order 1, at most 1."""
    trace, rng = formula.root.trace, np.random.default_rng(0)
    count = 1 if formula.is_large else 4
    inputs = {k: rng.uniform(-1, 2, (count, *node.shape)) for k, node in trace.inputs.items()}
    sizes = np.abs(_flat(emulate(trace.outputs, inputs)))
    return min(float(np.max(sizes, initial=0, where=np.isfinite(sizes))), 1.0) or 1.0
