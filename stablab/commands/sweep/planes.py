"""A map of a row's failures over two arguments, where neither alone tells where they are."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np

from stablab.commands.sweep.curves import Measured, rounded
from stablab.commands.sweep.points import KeptPoints, by_length
from stablab.evaluation.evaluator import Evaluator, Key, signed_largest
from stablab.evaluation.reach import TYPICAL
from stablab.evaluation.stats import WorstCase
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.formats import Array
from stablab.results.result import Plane

_MOST_ARGUMENTS, _MOST_CELLS, _POINTS_PER_CELL, _FEWEST_FAILURES = 6, 16, 6, 12
# The share of the outcomes that a pair must predict, and by how much it must beat either alone.
_PREDICTS, _GAIN = 0.5, 0.15


def add_planes(
    measured: Mapping[Key, Measured],
    parts: Sequence[KeptPoints],
    evaluator_of: Callable[[WorstCase], Evaluator],
) -> None:
    """Give a plane to each of one format's failing rows for which two arguments matter."""
    for key, own in measured.items():
        if own.stats.level not in (INACCURATE, UNSTABLE):
            continue
        evaluator = evaluator_of(own.stats.witness)
        names = [k for k in evaluator.space.wrt if k not in evaluator.problem.weights]
        points = by_length(parts, own.stats.witness, key).get(own.stats.witness.length)
        if len(names) > 1 and points:
            own.plane = _plane(points, key, own.stats.level, names[:_MOST_ARGUMENTS])


def _plane(points: KeptPoints, key: Key, level: int, names: Sequence[str]) -> Plane | None:
    judged = points.errors[key].judged
    fails = (points.errors[key].level >= level)[judged]
    if min(fails.sum(), (~fails).sum()) < _FEWEST_FAILURES:
        return None
    count = min(int(np.sqrt(len(fails) / _POINTS_PER_CELL)), _MOST_CELLS)
    edges, cells = {}, {}
    for name in names:
        elements = np.nan_to_num(points.batch[name][judged].reshape(len(fails), -1), neginf=0)
        x, axis = signed_largest(elements), name if elements.shape[1] == 1 else f"largest {name}"
        if len(own := _edges(x, fails, count)) > 2:
            edges[axis], cells[axis] = own, np.searchsorted(own[1:-1], x, "right")
    pairs = {(a, b): cells[b] * count + cells[a] for a, b in combinations(cells, 2)}
    scores = {pair: _predicted(places, fails) for pair, places in pairs.items()}
    alone = max((_predicted(places, fails) for places in cells.values()), default=0)
    if max(scores.values(), default=0) < max(_PREDICTS, alone + _GAIN):
        return None
    a, b = max(scores, key=scores.__getitem__)
    tried, failed, typical = (
        np.bincount(pairs[a, b], x, count**2).reshape(count, count)[:, : len(edges[a]) - 1]
        for x in (None, fails, points.reach[judged] == TYPICAL)
    )
    failing = [
        [int(np.ceil(100 * k / n)) if n else None for k, n in zip(*line, strict=True)]
        for line in zip(failed, tried, strict=True)
    ]
    usual = [(int(across), int(up)) for up, across in np.argwhere(typical)]
    return Plane(0, (a, b), (edges[a], edges[b]), failing[: len(edges[b]) - 1], usual)


def _edges(x: Array, fails: Array, count: int) -> list[float]:
    """Round quantiles, of which the failing inputs get as many as the passing ones."""
    order = np.argsort(x)
    weights = np.cumsum(np.where(fails, 1 / fails.sum(), 1 / (~fails).sum())[order])
    places = np.searchsorted(weights, np.linspace(0, weights[-1], count + 1))
    return sorted({rounded(value, 2) for value in x[order[places.clip(0, len(x) - 1)]]})


def _predicted(cells: Array, fails: Array) -> float:
    """The share of the outcomes' variance that the other points of each one's cell predict."""
    tried, failed = np.bincount(cells)[cells], np.bincount(cells, fails)[cells]
    guesses = (failed - fails + fails.mean() / 4) / (tried - 1 + 1 / 4)
    return float(1 - np.mean((guesses - fails) ** 2) / fails.var())
