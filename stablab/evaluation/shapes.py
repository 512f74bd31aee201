"""Which shapes a sweep may use besides the default: single numbers, and long rows."""

from collections.abc import Callable, Sequence

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluator
from stablab.formats import Array
from stablab.inputs.argument import DEFAULT_LENGTH, LENGTH
from stablab.inputs.kinds import KINDS
from stablab.ops.op import LONG_ROWS
from stablab.truth.ladder import Batch, batch_size, subset

_LARGEST_LONG_ROW_NODE = 2**15
_LONGEST_RECORDED, _LONGEST_IN_A_SCAN = 1024, 256
_COMPARED = 24


def takes_single_numbers(first: Evaluator, at_length: Callable[[int | None], Evaluator]) -> bool:
    """Whether the function treats every position alike, so that any vector may be passed."""
    study, size = first.problem.study, first.reference.elementwise_size
    given_arrays = any(x.size > 1 for x in first.problem.fixed.values())
    given_arrays |= any(KINDS[x.kind].axes for x in first.problem.arguments.values())
    given_weights = not isinstance(study.cotangent, str | None)
    scalars_only = all(domain.shape == () for domain in first.space.domains.values())
    scalars_only &= not study.data  # a column of samples says nothing against vectors
    if first.reference.is_large:  # a kernel's tiles show only at its real size
        return False
    if not size or first.problem.passing.complex or given_arrays or given_weights or scalars_only:
        return False
    examples, settings = first.reference.function.examples, {**first.problem.defaults, **study.set}
    if not all(x.is_elementwise(examples, settings) for x in first.problem.assumptions):
        return False
    places = np.unique(np.linspace(0, size - 1, 8).astype(int))
    numbers = {k: np.broadcast_to(x[0].ravel(), size)[places, None] for k, x in examples.items()}

    def alike(together: Array, alone: Array) -> bool:
        x, y = together[0].ravel()[places].astype(float), alone.ravel().astype(float)
        return np.allclose(x, y, 8 * first.fmt.eps, 8 * first.fmt.eps, equal_nan=True)

    try:
        single = at_length(None)
        pairs = zip(
            [*first.functions, first.reference.function],
            [*single.functions, single.reference.function],
            strict=True,
        )
        return single.reference.elementwise_size == 1 and all(
            all(map(alike, together.on_examples.values, alone.compute(numbers, False).values))
            for together, alone in pairs
        )
    except StablabError:
        return False


def ignores_other_elements(single: Evaluator, pool: Batch) -> bool:
    """Whether each number gives the same among the pool's as among copies of itself.

    A trace does not show a fallback that one element's overflow triggers for the whole array.
    """
    count = batch_size(pool)
    places = np.linspace(0, count * 3 // 4, min(count, _COMPARED)).astype(int)
    for function in (s for s in single.functions if s.stacks and s.target.op is None):
        if (together := function.stacked(pool, False)) is None:
            continue
        for place in places:
            # In the same place of as many, so that the same SIMD or scalar kernel computes it.
            alone = function.stacked(subset(pool, np.full(count, place)), False)
            if alone and not all(
                np.array_equal(x[place].astype(float), y[place].astype(float), equal_nan=True)
                for x, y in zip(together.values, alone.values, strict=True)
            ):
                return False
    return True


def long_rows(first: Evaluator, at_length: Callable[[int | None], Evaluator]) -> Sequence[int]:
    """The lengths that the function takes, short of graphs that grow too large."""
    if first.reference.elementwise_size or not first.problem.shapes_are_free:
        return ()
    if first.problem.samples:
        return _recorded_length(first, at_length)
    lengths = first.problem.op.long_rows if first.problem.op else _affordable(first, at_length)
    if first.problem.assumptions:
        lengths = [n for n in lengths if _exists(at_length, n)]
    compiles = any(function.adapter.compiles_each_shape for function in first.functions)
    if first.problem.study.budget.is_brief:
        return () if compiles else [n for n in lengths if n <= _LONGEST_IN_A_SCAN][-1:]
    return lengths[-1:] if compiles else lengths


def _recorded_length(
    first: Evaluator, at_length: Callable[[int | None], Evaluator]
) -> Sequence[int]:
    """The length that the recorded rows really had, or as much of it as is affordable."""
    recorded, lengths = first.problem.recorded_length or 0, _affordable(first, at_length)
    length = min(recorded, max(lengths, default=0), _LONGEST_RECORDED)
    return [length] if length > DEFAULT_LENGTH and _exists(at_length, length) else ()


def _exists(at_length: Callable[[int | None], Evaluator], length: int) -> bool:
    try:
        return bool(at_length(length).reference.shapes)
    except StablabError:
        return False


def _affordable(first: Evaluator, at_length: Callable[[int | None], Evaluator]) -> Sequence[int]:
    has_matrix = any(x.shape.count(LENGTH) > 1 for x in first.problem.arguments.values())
    if first.reference.has_branches or has_matrix:
        return ()
    if not _exists(at_length, LONG_ROWS[0]):
        return ()
    longer = at_length(LONG_ROWS[0])
    short, long = first.reference.step_sizes, longer.reference.step_sizes
    # A Fourier transform has many steps, each of the row's size.
    is_large = first.problem.has_large_inferred_shapes or bool(first.reference.signals)
    if len(long) > 3 * len(short):  # a Python loop over the elements
        return () if is_large else LONG_ROWS[:2]
    measure = sum if is_large else max
    before, after = measure(short), measure(long)
    power = np.log(after / before) / np.log(LONG_ROWS[0] / DEFAULT_LENGTH)
    return [n for n in LONG_ROWS if after * (n / LONG_ROWS[0]) ** power <= _LARGEST_LONG_ROW_NODE]
