"""Functions that compute in one precision whatever they are given.

Their float64 run makes the same errors as their narrower ones, so it would pass them all.
"""

from contextlib import suppress

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.examples import ordinary
from stablab.evaluation.float64_run import Float64Run, shrunk
from stablab.evaluation.function import FormatRefused
from stablab.formats import FLOAT32, FLOAT64, Array, format_of
from stablab.truth.ladder import Batch, batch_size

_UNSEEN, _SEEN = 2.0**-34, 2.0**-6  # relative steps, by float32 and by every format
# At this step, a third difference is rounding error alone: near 2⁻⁵² in float64, 2⁻²³ in float32.
_STEP, _MOST_NOISE = 2.0**-20, 2.0**-32
_LEAST_EVIDENCE, _RESULTS = 256, 2048  # that must equal the float64 run's, and that are tried


def _refusal(finding: str) -> StablabError:
    return StablabError(
        f"it computes in a fixed precision: {finding}. So --reference float64 would prove nothing. "
        "Pass --reference with an op or a function that can be traced."
    ).of_kind("fixed-precision")


def check_format(run: Float64Run) -> None:
    """Raise FormatRefused if inputs of the run's own format are simply widened to float64."""
    narrow, fmt = run.narrow, run.space.fmt
    own, wide = (_flat(x.on_examples.values) for x in (narrow, run.wide))
    finite = np.isfinite(wide)
    if (own == wide)[finite].all() and (fmt.round(wide) != wide)[finite].any():
        finding = f"given {fmt.name}, it returns the same float64 numbers as it does given float64"
        raise FormatRefused(fmt, str(refusal := _refusal(finding))).of_kind(refusal.kind)


def check(run: Float64Run) -> None:
    """Raise if the float64 run is narrower inside, or the float32 one is float64 inside."""
    for y in run.wide.on_examples.values:
        if format_of(y.dtype) not in (None, FLOAT64):
            raise _refusal(f"given float64, it returns {y.dtype.name}")
    if _rounds_coarsely(run):
        raise _refusal("given float64, it is no more accurate than float32")
    if _only_rounds_its_result(run):
        raise _refusal("its float32 results are always its float64 ones, rounded")


def _rounds_coarsely(run: Float64Run) -> bool:
    """Whether some output moves in steps, or jitters, far above float64's last bits."""
    steps = (0, _UNSEEN, _SEEN, *(n * _STEP for n in range(1, 5)))
    runs = [run(shrunk(run.wide.examples, run.wide.wrt, step), False)[0] for step in steps]
    runs.append(runs[0])
    with suppress(StablabError):
        runs[-1] = run.narrow.in_format(FLOAT32).on_examples.values
    for arrays in zip(*runs, strict=True):
        columns = np.array([x.ravel() for x in arrays], np.float64)
        start, unseen, seen, a, b, c, d, single = columns[:, np.isfinite(columns).all(axis=0)]
        change = np.abs(seen - start)
        # Only results that follow their inputs tell, and not those that are rounding errors alone.
        moves = change > 2.0**-20 * np.abs(start)
        if np.count_nonzero(moves) <= len(moves) / 4:
            continue
        jitter = np.abs(a - 3 * b + 3 * c - d)
        is_coarse = (jitter > _MOST_NOISE * np.maximum(np.abs(start), change / _SEEN)) & (
            jitter < change / 16
        )
        # A cancellation in float64 is as coarse, but then the float32 run is far worse still.
        is_no_better = np.abs(single - start) <= 64 * np.maximum(
            jitter * is_coarse, FLOAT32.eps * np.abs(start)
        )
        if np.mean(((is_coarse | (unseen == start)) & is_no_better)[moves]) > 3 / 4:
            return True
    return False


def _only_rounds_its_result(run: Float64Run) -> bool:
    """Whether many float32 results are each the nearest one to the float64 run's."""
    single = run.narrow.in_format(FLOAT32)

    def evidence(batch: Batch) -> int | None:
        """How many distinct results had to be rounded; None if one differs."""
        own, wide = _flat(single.compute(batch, False).values), _flat(run(batch, False)[0])
        finite = np.isfinite(wide)
        if (own != FLOAT32.round(wide))[finite].any():
            return None
        # One exact operation, such as a product, leaves float64's last bits empty.
        return len(np.unique(wide[finite & (wide.view(np.int64) % 16 != 0)]))

    with suppress(StablabError):
        if evidence(single.examples):
            each = _flat(single.on_examples.values).size // batch_size(single.examples)
            pool = ordinary(run.space, max(_RESULTS // max(each, run.space.size // 64), 1))
            return bool(batch_size(pool)) and (evidence(pool) or 0) >= _LEAST_EVIDENCE
    return False


def _flat(arrays: list[Array]) -> Array:
    return np.concatenate([x.astype(np.float64).ravel() for x in arrays])
