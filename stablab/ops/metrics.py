"""Evaluation metrics."""

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.scans import sum_of_others
from stablab.ops.tools import exactly, widened

_CELLS = (-2, -1)
_SERIES_BELOW, _SERIES_TERMS = 0.1, 16
_TABLES_PER_SPARSE_ONE = 600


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
    beside, above = sum_of_others(cells, -1), sum_of_others(cells, -2)
    expected = rows * columns
    return (cells * sum_of_others(beside, -2) - beside * above) / np.where(
        expected == 0, 1, expected
    )


def _information_and_entropies(cells: Array) -> tuple[Array, Array]:
    """Both as sums of terms that are never negative."""
    rows, columns, total = _margins(cells)
    information = np.sum(rows / total * (columns / total) * _divergence(_excess(cells)), _CELLS)
    of_rows = np.sum(rows / total * _surprise(rows, sum_of_others(rows, -2)), _CELLS)
    of_columns = np.sum(columns / total * _surprise(columns, sum_of_others(columns, -1)), _CELLS)
    return information, of_rows + of_columns


def stable_v_measure(counts: Array) -> Array:
    return _score(*_information_and_entropies(widened(counts))).astype(counts.dtype)


def stable_v_measure_gradient(g: Array, counts: Array) -> Array:
    """The slope at an empty cell is infinite; this gives the slope at a tiny count instead."""
    information, entropies = _information_and_entropies(cells := widened(counts))
    score = _score(information, entropies)[..., None, None]
    cells = np.where(cells == 0, _margins(cells)[2] * 2.0**-200, cells)
    rows, columns, total = _margins(cells)
    surprise = _surprise(rows, sum_of_others(rows, -2)) + _surprise(
        columns, sum_of_others(columns, -1)
    )
    ratios = cells / rows * (total / columns)
    change = 2 * np.where(ratios < 0.5, np.log(ratios), np.log1p(_excess(cells))) - score * surprise
    weight = widened(g) / np.where(entropies == 0, np.inf, entropies)
    return (weight[..., None, None] * change / total).astype(counts.dtype)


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
    one_empty = np.flatnonzero(used == counts[0].size - 1)
    fill[one_empty[: request.count // _TABLES_PER_SPARSE_ONE]] = False
    counts += fill * request.rng.integers(1, 10, counts.shape)
    counts[..., :1, :1] += ~counts.any(_CELLS, keepdims=True)
    return {"counts": counts}


OPS = [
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
