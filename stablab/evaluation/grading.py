"""The verdict at each point of a batch, with the sensitivity refined only as far as it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stablab.evaluation.allowances import CLEARLY, FLUSHED_STEPS, HARMLESS, flush_size
from stablab.evaluation.reference import Quantity
from stablab.evaluation.sensitivity import QUICK_MOVES, Sensitivity
from stablab.evaluation.verdict import STABLE, UNDECIDED, UNSTABLE, Comparison, Grades, Suspects
from stablab.formats import Array

EXCLUDED = -1  # a level: the point has no exact result in range
# How many points of each symptom get their sensitivity in full, round by round.
_CONFIRMED_BY_ROUND = tuple(2 * 4**n for n in range(9))
# Of a large graph one element gets it in each round, for as many rounds as this much work allows.
_CONFIRMING_WORK, _FEWEST_ROUNDS, _MOST_ROUNDS = 2**21, 2, 24
_PAIRS_WORK, _PAIRS = 2**23, (4, 8)  # of opposite moves that an unstable one must then withstand


def across(merge: np.ufunc, rows: Array) -> Array:
    """Reduce each row. NumPy alone is slow at this where a row is one number."""
    return rows[:, 0] if rows.shape[1] == 1 else merge.reduce(rows, axis=1)


@dataclass
class Outcomes:
    """A summary of each point's verdict, small enough for a search to keep."""

    level: Array  # of verdict.py, or EXCLUDED
    confirmed: Array
    margins: Array  # the error over the thresholds of `inaccurate` and of `unstable`
    finite: Array  # whether the worst element is
    reach: Array

    def margin(self, level: int) -> Array:
        return self.margins[:, int(level == UNSTABLE)]


@dataclass
class Verdicts:
    """One quantity of one target, graded at each point of a batch."""

    quantity: Quantity
    comparison: Comparison
    suspects: Suspects
    signed_size: Array  # each point's input of largest magnitude
    reach: Callable[[Array], Array]  # of some points
    undefined: Array | None  # for each element, a class of `undefined.py`, if any has one
    sensitivity: Sensitivity  # shared with the other targets
    elements: Array | None  # the flat places of the comparison's, if those are not all
    grades: Grades = field(init=False)  # of the suspects
    level: Array = field(init=False)
    ratio: Array = field(init=False)  # of the error to its slack
    element: Array = field(init=False)  # the worst one
    confirmed: Array = field(init=False)  # whether no larger sensitivity could change the level

    def regrade(self) -> None:
        """Grade every point by the sensitivity as far as it is now known."""
        place, points = self.quantity.place, self.suspects.points
        self.grades = self.suspects.grade(self.sensitivity.bounds[place])
        levels, ulps = self.grades.levels, np.fmax(self.comparison.ulps, 0)
        certain = self.is_certain()
        self.level, self.confirmed = np.full(len(ulps), STABLE), np.ones(len(ulps), bool)
        self.ratio = across(np.maximum, ulps)
        worst: tuple[Array | slice, Array | int]
        if ulps.shape[1] == 1:
            self.element, worst = np.zeros(len(ulps), np.intp), (slice(None), 0)
        else:
            at_worst_level = levels == levels.max(axis=1, keepdims=True, initial=0)
            certain &= at_worst_level
            eligible = np.where(certain.any(axis=1, keepdims=True), certain, at_worst_level)
            self.element = ulps.argmax(axis=1)
            # Among very many elements, the largest ratio is of one that the moves happened to miss.
            badness = self.grades.ratio
            if self.sensitivity.is_large:
                badness = self.suspects.beside_largest(self.sensitivity.bounds[place])
            self.element[points] = np.where(eligible, badness, -1).argmax(axis=1)
            worst = np.arange(len(points)), self.element[points]
        self.level[points], self.ratio[points] = levels[worst], self.grades.ratio[worst]
        self.confirmed[points] = certain[worst]

    def is_certain(self) -> Array:
        """For each element of the suspects, whether its grade is final."""
        in_full = self.sensitivity.full[self.quantity.place][self.suspects.points]
        return ~self.suspects.could_be_ruled_out(self.grades) | in_full

    def is_finite(self) -> Array:
        """For each point, whether its worst element is."""
        return np.isfinite(self.comparison.computed[np.arange(len(self.level)), self.element])

    def symptoms(self, points: Array) -> Array:
        """A number for each point, equal for failures that look alike; in a scan, by verdict."""
        if self.sensitivity.is_brief:
            return self.level[points]
        computed = self.comparison.computed[points, self.element[points]]
        looks = np.select([np.isnan(computed), np.isinf(computed), computed == 0], [0, 1, 2], 3)
        return (self.level[points] * 4 + looks) * 2 + (self.signed_size[points] < 0)

    def worst_first(self, points: Array) -> Array:
        """The points by reach, then by ratio; among equals, such as NaNs, the smallest first."""
        sizes = np.abs(self.signed_size[points])
        return points[np.lexsort((sizes, -self.ratio[points], self.reach(points)))]

    def nearest_by_symptom(self, points: Array) -> Iterator[tuple[int, Array]]:
        """Each symptom among the points, with those of its points that have the nearest reach."""
        symptoms, reach = self.symptoms(points), self.reach(points)
        for symptom in np.flatnonzero(np.bincount(symptoms)):
            alike = symptoms == symptom
            yield int(symptom), points[alike & (reach == reach[alike].min())]

    def outcomes(self) -> Outcomes:
        c, count = self.comparison, len(self.level)
        otherwise = np.where(c.judged.any(axis=1), STABLE, EXCLUDED)
        otherwise = np.where(c.unresolved.any(axis=1), UNDECIDED, otherwise)
        margins = np.zeros((count, 2))
        margins[:, 0] = np.fmax(c.ulps, 0).max(axis=1) / HARMLESS / 100
        by_level = self.grades.inaccurate_margin, self.grades.unstable_margin
        for column, margin in enumerate(by_level):
            margins[self.suspects.points, column] = margin.max(axis=1, initial=0)
        level = np.where(self.level > STABLE, self.level, otherwise)
        return Outcomes(
            level, self.confirmed, margins, self.is_finite(), self.reach(np.arange(count))
        )

    def passes(self, level: int, share: float = 1.0) -> Array:
        """The points that were judged, with errors within this share of the level's threshold."""
        c = self.comparison
        return c.judged.any(axis=1) & ~c.unresolved.any(axis=1) & ~self.may_fail(level, share)

    def may_fail(self, level: int, share: float = 1.0) -> Array:
        """The points with an error above this share of the level's threshold, yet unconfirmed."""
        found = np.zeros(len(self.level), bool)
        found[self.suspects.points] = (self._margins(level) > share).any(axis=1)
        return found

    def _margins(self, level: int) -> Array:
        """For each element of the suspects, its error over the threshold of this level or worse."""
        unstable, inaccurate = self.grades.unstable_margin, self.grades.inaccurate_margin
        margins = unstable if level == UNSTABLE else np.maximum(unstable, inaccurate)
        x = self.suspects
        flushed = ~x.nonfinite & (x.error < FLUSHED_STEPS * flush_size(x.fmt))
        return np.where(flushed, np.minimum(margins, np.nextafter(CLEARLY, 0)), margins)

    def confirm(
        self, level: int, among: Array, margin: float, excused: Array | None = None
    ) -> tuple[int, int] | None:
        """The worst (point, element) of `among` that is surely `margin` times the threshold off.

        `excused` has, for each point, the size up to which a finite error does not count.
        """
        points = self.suspects.points
        for most in (*_rounds(self.sensitivity), 0):  # the last round only looks
            self.regrade()  # another target may have refined the sensitivity
            margins = self._margins(level)
            margins[(margins < margin) | (margins <= 1) | ~among[points, None]] = 0
            if excused is not None:
                is_small = self.suspects.error < excused[points, None]
                margins[is_small & ~self.suspects.nonfinite] = 0
            if not margins.any():
                break
            proven = np.where(self.is_certain(), margins, 0)
            margins = proven if proven.any() else margins
            worst, size = margins.max(axis=1), np.abs(self.signed_size[points])
            order = np.lexsort((size, -worst, self.reach(points), worst == 0))
            order = order[: np.count_nonzero(worst)]
            if proven.any():
                return int(points[order[0]]), int(margins[order[0]].argmax())
            if len(picked := order[:most]):
                elements = [(self.quantity.place, int(margins[n].argmax())) for n in picked]
                self.sensitivity.fully(points[picked], elements)
                _across_bends([self], points[picked][self.level[points[picked]] == UNSTABLE])
        return None


def refine(rows: Sequence[Verdicts], sensitivity: Sensitivity) -> None:
    """Refine the sensitivity bound until each kind of failure is confirmed or ruled out."""

    def regrade() -> None:
        for row in rows:
            row.regrade()

    def unstable(points: Array) -> Array:
        return np.any([row.level[points] == UNSTABLE for row in rows], axis=0)

    for attempt in range(1 if sensitivity.is_cheap else QUICK_MOVES):
        in_doubt = np.zeros(len(rows[0].level), bool)
        for row in rows:
            doubts = row.suspects.could_be_ruled_out(row.grades) | row.grades.too_wide
            in_doubt[row.suspects.points] |= doubts.any(axis=1)
        if not len(points := np.flatnonzero(in_doubt)):
            break
        if sensitivity.is_cheap:
            sensitivity.fully(points, ())
        else:
            sensitivity.quickly(points, attempt)
        regrade()
    for most in _rounds(sensitivity):
        if not (wanted := sorted({pick for row in rows for pick in _unconfirmed(row, most)})):
            break
        points, picks = np.array([point for point, _ in wanted]), [pick for _, pick in wanted]
        sensitivity.fully(points, picks, for_warning=not unstable(points).any())
        regrade()
        if (is_wrong := unstable(points)).any():
            _across_bends(rows, np.unique(points[is_wrong]))
            regrade()
    for row in rows if sensitivity.is_large else ():
        if (
            not row.confirmed.all()
        ):  # its largest errors were ruled out, and then stand for the rest
            row.suspects.excused = row.suspects.excused | ~row.is_certain()
            row.regrade()
    for row in rows:
        row.comparison.exclude(row.suspects.points, row.grades.near_overflow | row.grades.too_wide)
        row.comparison.unresolved[row.suspects.points] |= row.grades.too_wide


def _across_bends(rows: Sequence[Verdicts], points: Array) -> None:
    """Try moves that derivatives do not suggest, at points that seem unstable.

    A large array has many elements at which rounding alone flips a saturated softmax. The earlier
    moves missed that at the one which is being confirmed, so it gets new ones.
    """
    sensitivity = rows[0].sensitivity
    if not sensitivity.is_large:
        sensitivity.across_kinks(points)
        return
    for _ in range(np.clip(_PAIRS_WORK // sensitivity.reference.work, *_PAIRS)):
        for row in rows:
            row.regrade()
        wrong = np.any(
            [((x.level == UNSTABLE) & x.confirmed & x.is_finite()) for x in rows], axis=0
        )
        if not len(points := points[wrong[points]]):
            break
        sensitivity.both_ways(points)


def _rounds(sensitivity: Sensitivity) -> Sequence[int]:
    if not sensitivity.is_large:
        return _CONFIRMED_BY_ROUND
    affordable = _CONFIRMING_WORK // sensitivity.reference.work
    return [1] * min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)


def _unconfirmed(row: Verdicts, most: int) -> list[tuple[int, tuple[int, int]]]:
    """The worst (point, (array, element)) of each symptom not confirmed at its nearest."""
    failing = np.flatnonzero(row.level > STABLE)
    if row.confirmed[failing].all():
        return []
    if row.sensitivity.is_brief:  # only its worst verdict is reported
        failing = failing[row.level[failing] == row.level.max()]
    picks = []
    for _, nearest in row.nearest_by_symptom(failing):
        points = () if row.confirmed[nearest].any() else row.worst_first(nearest)[:most]
        picks += [(int(point), (row.quantity.place, int(row.element[point]))) for point in points]
    return picks
