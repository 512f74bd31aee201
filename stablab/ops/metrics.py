"""A pruning schedule, and two evaluation metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.ops.op import Argument, Arguments, Implementation, Op, Request, Sweep
from stablab.ops.tools import clamp, exactly, require_number, widened

_CELLS = (-2, -1)
_SERIES_BELOW, _SERIES_TERMS = 0.1, 16
_TABLES_PER_SPARSE_ONE = 600


def sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    require_number("begin", begin)
    require_number("end", end)
    require_number("initial", initial, 0, 1)
    require_number("target", target, 0, 1)
    require_number("exponent", exponent, 0)
    if begin >= end:
        raise StablabError(f"begin must be less than end, but they are {begin:g} and {end:g}")
    if not exponent:
        raise StablabError("exponent must be above 0")
    x = widened(step)  # a late end does not fit in float16
    progress = clamp((x - begin) / (exactly(end, x) - begin), 0, 1)
    return initial + (exactly(target, x) - initial) * (1 - (1 - progress) ** exponent)


def direct_sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    progress = clamp((step - exactly(begin, step)) / exactly(end - begin, step), 0, 1)
    remaining = (1 - progress) ** exactly(exponent, step)
    return exactly(initial - target, step) * remaining + exactly(target, step)


def stable_sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    progress = clamp((widened(step) - begin) / (end - begin), 0, 1)
    remaining = clamp((end - widened(step)) / (end - begin), 0, 1) ** exponent
    done = np.where(progress < 0.5, -np.expm1(exponent * np.log1p(-progress)), 1 - remaining)
    return (initial * remaining + target * done).astype(step.dtype)


def stable_sparsity_schedule_gradient(
    g: Array,
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    x = widened(step)
    slope = (target - initial) * exponent * ((end - x) / (end - begin)) ** (exponent - 1)
    inside = (x >= begin) & (x < end)
    return np.where(inside, widened(g) * slope / (end - begin), 0).astype(step.dtype)


def accuracy_baseline(p: Array) -> Array:
    return np.maximum(p, 1 - p)


def _entropy(shares: Array) -> Array:
    return -np.sum(shares * np.log(np.where(shares == 0, np.ones_like(shares), shares)), _CELLS)


def _margins(counts: Array) -> tuple[Array, Array, Array]:
    """The totals of the rows, of the columns and of the table."""
    if counts.ndim < 2:
        raise StablabError(f"counts must be a table, but has shape {counts.shape}")
    rows, columns = np.sum(counts, -1, keepdims=True), np.sum(counts, -2, keepdims=True)
    return rows, columns, np.sum(counts, _CELLS, keepdims=True)


def _score(information: Array, entropies: Array) -> Array:
    one, certain = np.ones_like(entropies), entropies == 0
    return np.where(certain, one, 2 * information / np.where(certain, one, entropies))


def v_measure(counts: Array) -> Array:
    """With the mutual information as one sum, whose terms vanish for independent labels."""
    rows, columns, total = _margins(cells := widened(counts))
    empty = cells == 0
    ratios = np.where(empty, 1, cells * total) / np.where(empty, 1, rows * columns)
    information = np.sum(cells / total * np.log(ratios), _CELLS)
    return _score(information, _entropy(rows / total) + _entropy(columns / total))


def v_measure_from_entropies(counts: Array) -> Array:
    rows, columns, total = _margins(counts)
    entropies = _entropy(rows / total) + _entropy(columns / total)
    information = np.maximum(entropies - _entropy(counts / total), exactly(0, counts))
    return _score(information, entropies)


def v_measure_in_float64(counts: Array) -> Array:
    return v_measure_from_entropies(widened(counts)).astype(counts.dtype)


def _others(x: Array, axis: int) -> Array:
    """For each element, the sum of the others along the axis, with no subtraction."""
    apart = 1 - np.eye(x.shape[axis])
    return x @ apart if axis == -1 else apart @ x


def _surprise(part: Array, rest: Array) -> Array:
    """−log of the part's share, and 0 for an empty part."""
    return np.log1p(rest / np.where(part == 0, np.inf, part))


def _divergence(excess: Array) -> Array:
    """t·log t − t + 1 at t = 1 + excess, which is never negative."""
    series = np.zeros_like(excess)
    for power in range(_SERIES_TERMS + 1, 1, -1):
        series = 1 / (power * (power - 1)) - excess * series
    whole = (1 + excess) * np.log1p(np.where(excess <= -1, 0, excess)) - excess
    return np.where(np.abs(excess) < _SERIES_BELOW, excess * excess * series, whole)


def _excess(cells: Array) -> Array:
    """Each count over the one that independent labels would give, less 1."""
    rows, columns, _ = _margins(cells)
    beside, above = _others(cells, -1), _others(cells, -2)
    expected = rows * columns
    return (cells * _others(beside, -2) - beside * above) / np.where(expected == 0, 1, expected)


def _information_and_entropies(cells: Array) -> tuple[Array, Array]:
    """Both as sums of terms that are never negative."""
    rows, columns, total = _margins(cells)
    information = np.sum(rows / total * (columns / total) * _divergence(_excess(cells)), _CELLS)
    of_rows = np.sum(rows / total * _surprise(rows, _others(rows, -2)), _CELLS)
    of_columns = np.sum(columns / total * _surprise(columns, _others(columns, -1)), _CELLS)
    return information, of_rows + of_columns


def stable_v_measure(counts: Array) -> Array:
    return _score(*_information_and_entropies(widened(counts))).astype(counts.dtype)


def stable_v_measure_gradient(g: Array, counts: Array) -> Array:
    """The slope at an empty cell is infinite; this gives the slope at a tiny count instead."""
    information, entropies = _information_and_entropies(cells := widened(counts))
    score = _score(information, entropies)[..., None, None]
    cells = np.where(cells == 0, _margins(cells)[2] * 2.0**-200, cells)
    rows, columns, total = _margins(cells)
    surprise = _surprise(rows, _others(rows, -2)) + _surprise(columns, _others(columns, -1))
    ratios = cells / rows * (total / columns)
    change = 2 * np.where(ratios < 0.5, np.log(ratios), np.log1p(_excess(cells))) - score * surprise
    weight = widened(g) / np.where(entropies == 0, np.inf, entropies)
    return (weight[..., None, None] * change / total).astype(counts.dtype)


def _steps(request: Request) -> tuple[Arguments, Array]:
    begin, end = request.settings["begin"], request.settings["end"]
    step = np.rint(np.minimum(begin + request.sizes(1, 2 * (end - begin)), request.fmt.max))
    return {"step": request.column(step, "step")}, step


def _end_mark(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"end": settings["end"]}


def _near_half(request: Request) -> tuple[Arguments, Array]:
    gap = request.sizes(request.fmt.eps / 4, 0.5) * request.signs()
    return {"p": request.column(0.5 + gap, "p")}, gap


def _nearly_independent(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1, 1 / request.fmt.eps)
    noise = request.rng.integers(0, 3, request.shape("counts"))
    return {"counts": request.column(size, "counts") + noise}, size


def _one_large_cluster(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1, 16 / request.fmt.eps)
    counts = request.rng.integers(1, 4, request.shape("counts")).astype(float)
    counts[..., :1, :1] = request.column(size, "counts")
    return {"counts": counts}, size


def _whole_counts(arguments: Arguments, request: Request) -> Arguments:
    """Whole numbers, with at least one item in the table.

    The true gradient at an empty cell is a limit, which costs a thousand times as much. So empty
    cells stay only in the first table with a single cluster, and in a few that have just one.
    """
    counts = np.rint(arguments["counts"])
    used = np.count_nonzero(counts.reshape(request.count, -1), axis=1)
    fill = counts == 0
    fill[np.flatnonzero(used <= 1)[:1]] = False
    fill[np.flatnonzero(used == counts[0].size - 1)[: request.count // _TABLES_PER_SPARSE_ONE]] = (
        False
    )
    counts += fill * request.rng.integers(1, 10, counts.shape)
    counts[..., :1, :1] += ~counts.any(_CELLS, keepdims=True)
    return {"counts": counts}


OPS = [
    Op(
        "sparsity_schedule",
        "(initial − target)(1 − p)^exponent + target, p = clip((step − begin)/(end − begin), 0, 1)",
        sparsity_schedule,
        {"step": Argument(range=(0, 1e4))},
        {
            "direct": Implementation(direct_sparsity_schedule, "as defined"),
            "stable": Implementation(
                stable_sparsity_schedule,
                "weighs initial and target, by expm1 and log1p; widens to float64",
                stable_sparsity_schedule_gradient,
            ),
        },
        [
            Sweep("step", _steps, _end_mark),
            Sweep("step, end = 1e8", _steps, _end_mark, {"end": 1e8}),
        ],
        constrain=lambda arguments, request: {"step": np.rint(arguments["step"])},
    ),
    Op(
        "accuracy_baseline",
        "max(p, 1 − p)",
        accuracy_baseline,
        {"p": Argument(range=(0, 1))},
        {
            "direct": Implementation(accuracy_baseline, "as defined"),
            "stable": Implementation(accuracy_baseline, "as defined, which rounds only once"),
        },
        [Sweep("p − ½", _near_half, lambda fmt, settings: {"kink": 0})],
    ),
    Op(
        "v_measure",
        "2(H(rows) + H(columns) − H(cells)) / (H(rows) + H(columns))",
        v_measure,
        {"counts": Argument((2, 2), (0, 1e4))},
        {
            "entropies": Implementation(v_measure_from_entropies, "as defined, clamped at 0"),
            "float64_then_cast": Implementation(v_measure_in_float64, "the same, in float64"),
            "stable": Implementation(
                stable_v_measure,
                "sums each cell's divergence from independence; widens to float64",
                stable_v_measure_gradient,
            ),
        },
        [
            Sweep("count in every cell", _nearly_independent),
            Sweep("count in one cell", _one_large_cluster),
        ],
        long_rows=(),
        constrain=_whole_counts,
    ),
]
