"""Which shapes a sweep may use besides the default: single numbers, and long rows."""

from collections.abc import Callable, Sequence

import numpy as np

from stablab.analysis.bench import Bench
from stablab.errors import StablabError
from stablab.formats import Array
from stablab.graph.node import ordered
from stablab.ops.op import DEFAULT_LENGTH, LONG_ROWS
from stablab.truth.ladder import Batch, size_of, subset

_LARGEST_LONG_ROW_NODE = 2**15
_COMPARED = 24


def takes_single_numbers(first: Bench, bench_at: Callable[[int | None], Bench]) -> bool:
    """Whether the function treats every position alike, so that any vector may be passed."""
    study, size = first.setup.study, first.elementwise_size
    given_arrays = any(x.size > 1 for x in study.at.values())
    given_weights = not isinstance(study.cotangent, str | None)
    scalars_only = all(domain.shape == () for domain in first.domains.values())
    if not size or given_arrays or given_weights or scalars_only:
        return False
    if not first.setup.assumes_elementwise(first.examples):
        return False
    places = np.unique(np.linspace(0, size - 1, 8).astype(int))
    numbers = {
        k: np.broadcast_to(x[0].ravel(), size)[places, None] for k, x in first.examples.items()
    }

    def alike(together: Array, alone: Array) -> bool:
        x, y = together[0].ravel()[places].astype(float), alone.ravel().astype(float)
        return np.allclose(x, y, 8 * first.fmt.eps, 8 * first.fmt.eps, equal_nan=True)

    try:
        single = bench_at(None)
        pairs = zip(
            [*first.subjects, first.reference], [*single.subjects, single.reference], strict=True
        )
        return single.elementwise_size == 1 and all(
            all(map(alike, together.on_examples.values, alone.compute(numbers, False).values))
            for together, alone in pairs
        )
    except StablabError:
        return False


def ignores_other_elements(single: Bench, pool: Batch) -> bool:
    """Whether each number gives the same among the pool's as among copies of itself.

    A trace does not show a fallback that one element's overflow triggers for the whole array.
    """
    count = size_of(pool)
    places = np.linspace(0, count * 3 // 4, min(count, _COMPARED)).astype(int)
    for subject in (s for s in single.subjects if s.stacks and s.target.op is None):
        if (together := subject.stacked(pool, False)) is None:
            continue
        for place in places:
            # In the same place of as many, so that the same SIMD or scalar kernel computes it.
            alone = subject.stacked(subset(pool, np.full(count, place)), False)
            if alone and not all(
                np.array_equal(x[place].astype(float), y[place].astype(float), equal_nan=True)
                for x, y in zip(together.values, alone.values, strict=True)
            ):
                return False
    return True


def long_rows(first: Bench, bench_at: Callable[[int | None], Bench]) -> Sequence[int]:
    """The lengths that the function takes, short of graphs that grow too large."""
    if first.elementwise_size or not first.setup.shapes_are_free:
        return ()
    lengths = first.setup.op.long_rows if first.setup.op else _affordable(first, bench_at)
    if first.setup.assumptions:
        lengths = [n for n in lengths if _exists(bench_at, n)]
    compiles = any(subject.adapter.compiles_each_shape for subject in first.subjects)
    return lengths[-1:] if compiles else lengths


def _exists(bench_at: Callable[[int | None], Bench], length: int) -> bool:
    try:
        return bool(bench_at(length).shapes)
    except StablabError:
        return False


def _affordable(first: Bench, bench_at: Callable[[int | None], Bench]) -> Sequence[int]:
    if first.formula.root.tests:
        return ()
    if not _exists(bench_at, LONG_ROWS[0]):
        return ()
    longer = bench_at(LONG_ROWS[0])
    short, long = (ordered(bench.formula.root.trace.outputs) for bench in (first, longer))
    if len(long) > 3 * len(short):  # a Python loop over the elements
        return LONG_ROWS[:2]
    before, after = (max(node.size for node in nodes) for nodes in (short, long))
    power = np.log(after / before) / np.log(LONG_ROWS[0] / DEFAULT_LENGTH)
    return [n for n in LONG_ROWS if after * (n / LONG_ROWS[0]) ** power <= _LARGEST_LONG_ROW_NODE]
