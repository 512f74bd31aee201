"""The one test for "worse at an input", which `check`, `compare` and `fix` share.

A regression is an input that the old version passed, by more than luck, and that the new one fails
clearly, with the sensitivity in full. In a large array, a finite error must also be clearly larger
than any that the old version makes on that input. The test of whole arrays' errors is in
`commands/check/ratio.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from stablab.evaluation.accuracy import errors
from stablab.evaluation.allowances import CLEARLY, HARMLESS, may_be_flushed
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.neighbours import (
    OCTAVE,
    fails_nearby,
    has_neighbours,
    neighbours,
    passes_an_octave,
)
from stablab.evaluation.verdict import INACCURATE, STABLE, UNSTABLE
from stablab.formats import Array, spread
from stablab.truth.ladder import batch_size

Symptom: TypeAlias = Literal["NaN", "infinite", "error"]
# What an input passed is the sum of these bits. Baselines store them, so they never change.
NO_NAN, NO_INF = 1, 2
PASSES = {UNSTABLE: 4, INACCURATE: 8}
_MOST_REPLAYED, _POINTS_AT_ONCE = 8, 16


@dataclass(frozen=True)
class FailingPoint:
    """One element of a row that fails. Its level is STABLE if it is not finite, but excluded."""

    evaluation: Evaluation
    key: Key
    point: int
    element: int
    level: int


@dataclass(frozen=True)
class Passes:
    """What the old version passed at each point; and its evaluation, if it can still be run."""

    bits: Array
    source: tuple[Evaluation, Key] | None = None

    @classmethod
    def of(cls, evaluation: Evaluation, key: Key, among: Array | bool = True) -> "Passes":
        """What a row passes. A number where the formula has no value passes too."""
        if (row := evaluation.verdicts.get(key)) is None:
            return cls(np.zeros(batch_size(evaluation.batch), int))
        c = row.comparison
        excluded = ~(c.judged | c.unresolved | np.isnan(c.computed)).any(axis=1)
        fine = excluded & (not c.is_gradient)
        bits = sum(bit * (row.passes(level) | fine) for level, bit in PASSES.items())
        return cls(np.asarray(bits) * among, (evaluation, key))


@dataclass(frozen=True)
class Regression:
    """A confirmed failure of the new version at an input that the old one passed."""

    symptom: Symptom
    failure: FailingPoint
    points: Array  # all those that it was picked from


def find_regression(
    old: Passes,
    new: Evaluation,
    key: Key,
    levels: Sequence[int],
    may_be_luck: Callable[[FailingPoint], bool] = lambda _: True,
    most_points: int = 256,
    octave: int = len(OCTAVE),
) -> Regression | None:
    """The worst way in which a row of `new` is worse than `old`, on the same inputs.

    Only failures at one of `levels` count. If a difference `may_be_luck`, up to `most_points` are
    tried at their neighbours, of which `octave` lie further off on each side.
    """
    beside = old.source[1] if old.source and old.source[0] is new else None
    for symptom, level, points in worse_points(old, new, key, levels):
        if not (failure := _confirm(new, key, symptom, level, points, beside)):
            continue
        if not (has_neighbours(new.evaluator.space) and may_be_luck(failure)):
            return Regression(symptom, failure, points)
        if old.source:
            groups = passed_beyond_luck(*old.source, level, points, most_points, octave)
        else:  # the old code is gone, so the new one must fail at every neighbour
            points = points[spread(len(points), most_points)]
            row = neighbours(new, key, points).verdicts.get((0, key[1]))
            lucky = row.passes(level) if row else np.zeros(len(points), bool)
            groups = iter([points[~lucky.reshape(len(points), -1).any(axis=1)]])
        for group in groups:
            if failure := _confirm(new, key, symptom, level, group, beside):
                return Regression(symptom, failure, group)
    return None


def worse_points(
    old: Passes, new: Evaluation, key: Key, levels: Sequence[int]
) -> Iterator[tuple[Symptom, int, Array]]:
    """The points that seem worse, by symptom and level. None is confirmed or tested for luck."""
    if (row := new.verdicts.get(key)) is None:
        return
    failing: list[tuple[Symptom, int, int, Array]] = []
    if (old.bits & (NO_NAN | NO_INF)).any():
        nan, inf = not_finite(new, key)
        failing += [("NaN", UNSTABLE, NO_NAN, nan), ("infinite", UNSTABLE, NO_INF, inf)]
    for level in sorted(levels, reverse=True):
        fails = row.may_fail(level, CLEARLY) & counted(new, level)
        failing.append(("error", level, PASSES[level], fails))
    for symptom, level, bit, now in failing:
        if len(points := np.flatnonzero(now & (old.bits & bit != 0))):
            yield symptom, level, points


def counted(evaluation: Evaluation, level: int) -> Array:
    """The points at which a failure of this level can make one version worse than another.

    Beyond typical inputs, luck decides whether one of a large array's elements is inaccurate.
    """
    counts = np.ones(len(evaluation.admitted), bool)
    if level == INACCURATE and evaluation.evaluator.reference.is_large:
        counts[:] = False
        counts[evaluation.typical_points] = True
    return counts


def _matched_errors(evaluation: Evaluation, key: Key) -> Array:
    """For each point, the size up to which another target's error is no worse than this row's.

    In a large array, luck decides which of many like errors falls on an element that is near zero,
    and so fails. The mere rounding of a large element matches nothing.
    """
    c = evaluation.whole(key, slice(None))
    sizes = np.abs(errors(c)[0])
    largest = sizes.max(axis=1, where=(c.ulps > HARMLESS) & np.isfinite(sizes), initial=0)
    with np.errstate(over="ignore"):
        return CLEARLY * largest


def passed_beyond_luck(
    evaluation: Evaluation, key: Key, level: int, points: Array, most_points: int, octave: int
) -> Iterator[Array]:
    """Those of the points whose neighbours pass too, a few at a time, since that is slow."""
    points = points[np.argsort(evaluation.signed_size[points], kind="stable")]
    points = points[spread(len(points), most_points)]
    points = points[~fails_nearby(evaluation, key, level, points)]
    for start in range(0, len(points), _POINTS_AT_ONCE):
        some = points[start : start + _POINTS_AT_ONCE]
        yield some[passes_an_octave(evaluation, key, level, some, octave)]


def not_finite(evaluation: Evaluation, key: Key, judged_only: bool = False) -> tuple[Array, Array]:
    """A row's points with a NaN, and those with an inf, but for what the verdict forgives."""
    row, space = evaluation.verdicts[key], evaluation.evaluator.space
    c = row.comparison
    counts = (c.judged if judged_only else np.ones_like(c.judged)) & evaluation.admitted[:, None]
    counts[row.suspects.points] &= ~row.grades.near_overflow
    counts[may_be_flushed(space.fmt, space.float_inputs(evaluation.batch)).any(axis=1)] = False
    return (np.isnan(c.computed) & counts).any(axis=1), (np.isinf(c.computed) & counts).any(axis=1)


def confirm_failure(
    evaluation: Evaluation,
    key: Key,
    level: int,
    points: Array | slice = slice(None),
    margin: float = CLEARLY,
    beside: Key | None = None,
) -> FailingPoint | None:
    """The worst of these points whose error is surely `margin` times the level's threshold.

    In a large array it must also be clearly above the errors of the row `beside`, at that point.
    """
    among = np.zeros(batch_size(evaluation.batch), bool)
    among[points] = True
    row, evaluator = evaluation.verdicts.get(key), evaluation.evaluator
    if row is None:
        return None
    excused = None
    if beside in evaluation.verdicts and evaluator.reference.is_large and row.may_fail(level).any():
        excused = _matched_errors(evaluation, beside)
    if (found := row.confirm(level, among, margin, excused)) is None:
        return None
    other: tuple[int, int] | None = found
    is_mapped = len(among) > 1 and evaluator.functions[key[0]].adapter.compiles_each_shape
    for _ in range(_MOST_REPLAYED * is_mapped):  # `vmap` may sum in another order
        if other is None:
            break
        if alone := confirm_failure(
            evaluation.alone(other[0]), key, level, margin=1, beside=beside
        ):
            return alone
        among[other[0]] = False
        other = row.confirm(level, among, margin, excused)
    point, element = found
    level = int(row.grades.levels[np.searchsorted(row.suspects.points, point), element])
    return FailingPoint(evaluation, key, point, element, level)


def _confirm(
    new: Evaluation, key: Key, symptom: Symptom, level: int, points: Array, beside: Key | None
) -> FailingPoint | None:
    """A confirmed failure; or for a NaN or an inf, the smallest input at which it is excluded."""
    found = confirm_failure(new, key, level, points, beside=beside) if len(points) else None
    if found or symptom == "error":
        return found
    c = new.verdicts[key].comparison
    excluded = ~np.isfinite(c.computed) & ~c.judged
    if not len(points := points[excluded[points].any(axis=1)]):
        return None
    point = int(points[np.abs(new.signed_size[points]).argmin()])
    return FailingPoint(new, key, point, int(excluded[point].argmax()), STABLE)
