"""The statistics kept of an evaluation: counts, bins, and the worst input of each symptom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stablab.evaluation.accuracy import Accuracy, measure
from stablab.evaluation.allowances import UNRESOLVED_SHARE
from stablab.evaluation.bins import Bins
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.grading import Verdicts, across
from stablab.evaluation.reach import EXTREME, PLAUSIBLE, TYPICAL
from stablab.evaluation.reference import Quantity
from stablab.evaluation.undefined import DELIBERATE, STATED
from stablab.evaluation.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import Array
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.tracing.adapter import Cause, Raised
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import Batch

ROW_LENGTH, LARGEST_INPUT = "row length", "largest input"  # labels of axes
# The worst cases that stand for no symptom of a failure.
_HARMLESS, _UNRESOLVED, UNDEFINED_AT, _CRASHED = -1, -2, -3, -4
_MEDIAN_BITS, CURVE_BITS, _MAGNITUDE_BITS = 7, 3, 0
_MOST_REACHES = 2**12  # points of a batch whose reach is worked out, for shading


@dataclass(frozen=True)
class Axis:
    """What a run of a batch's points is plotted against."""

    label: str
    points: slice
    values: Array | None = None  # by default, each point's largest input
    marks: Mapping[str, float] = field(default_factory=dict)
    is_aimed: bool = False  # it is that of one of an op's own sweeps


class Errors(NamedTuple):
    """How one row did at each of some points."""

    judged: Array
    level: Array
    ulps: Array  # the largest; NaN where the result is not finite
    nonfinite: Array

    @classmethod
    def of(cls, row: Verdicts) -> "Errors":
        c = row.comparison
        lost = c.judged & ~np.isfinite(c.computed)
        nonfinite, judged = (across(np.logical_or, x) for x in (lost, c.judged))
        worst = across(np.fmax, c.ulps).clip(0, 1e300)
        worst[nonfinite] = np.nan
        return cls(judged, row.level, worst, nonfinite)

    def at(self, points: Array | slice) -> "Errors":
        return Errors(*(column[points] for column in self))

    def along(self, axis: Array) -> Bins:
        """The bins of the judged points, which have these places on an axis."""
        kept = _kept(self.judged & np.isfinite(axis))
        x, (_, level, ulps, nonfinite) = axis[kept], self.at(kept)
        bins = Bins.of(x, CURVE_BITS, {**_curve_columns(x, ulps, nonfinite), "count": None})
        for name, failed in (("unstable", level == UNSTABLE), ("inaccurate", level >= INACCURATE)):
            at = x[failed]
            ends = {f"count {name}": None, f"least {name}": at, f"greatest {name}": at}
            bins += Bins.of(at, CURVE_BITS, ends)
        return bins


@dataclass(frozen=True)
class WorstCase:
    """One input that stands for many, and what was computed there."""

    level: int
    ratio: float
    size: float
    length: int | None
    settings: Mapping[str, Any]
    point: Batch  # a batch of one
    element: int
    computed: Array
    judged: Array
    raised: Raised | None = None
    reach: int = EXTREME
    # Of a large graph: the flat places of the elements above, unless they are all; and their truth.
    elements: Array | None = None
    exact: Exact | None = None
    norms: Array | None = None  # in whose ulps each element's error is, if not in its own

    @classmethod
    def at(
        cls, evaluation: Evaluation, key: Key, point: int, level: int, element: int | None = None
    ) -> "WorstCase":
        """One point of an evaluation's row; by default, at its worst element."""
        row, space = evaluation.verdicts[key], evaluation.evaluator.space
        is_large, is_alone = row.comparison.exact.radius is not None, len(row.level) == 1
        return cls(
            level,
            float(row.ratio[point]),
            float(np.nan_to_num(abs(evaluation.signed_size[point]), nan=np.inf)),
            space.length,
            space.settings,
            {name: x if is_alone else x.copy() for name, x in evaluation.point(point).items()},
            int(row.element[point]) if element is None else element,
            row.comparison.computed[point].copy(),
            row.comparison.judged[point].copy(),
            evaluation.computed[key[0]].raised.get(point) if level != UNDECIDED else None,
            int(evaluation.reach(np.array([point]))[0]),
            row.elements,
            row.comparison.exact[point].map(np.copy) if is_large else None,
            None if row.comparison.norms is None else row.comparison.norms[point].copy(),
        )

    @property
    def place(self) -> int:
        """The flat place of its element in the whole array."""
        return self.element if self.elements is None else int(self.elements[self.element])

    @property
    def long_row(self) -> int:
        return self.length if self.length and self.length > DEFAULT_LENGTH else 0

    @property
    def is_bug(self) -> bool:
        return self.raised is not None and self.raised.cause is Cause.BUG

    @property
    def rank(self) -> tuple[float, ...]:
        """Of the failures with one verdict, the nearest is the witness, and then the shortest."""
        nearness = -self.reach if self.level in (INACCURATE, UNSTABLE) else 0
        return self.level, self.is_bug, nearness, -self.long_row, self.ratio, -self.size


class _End(NamedTuple):
    """The failure that lies furthest from zero, or nearest to it, on the axis of an op's sweep."""

    rank: tuple[int, float]  # its level, then how far out it lies in that direction
    place: float
    case: WorstCase


@dataclass
class Stats:
    """A row's counts, bins and worst cases. Those of several batches can be merged."""

    points: int = 0
    judged: int = 0
    unresolved: int = 0
    excluded: int = 0
    nonfinite: int = 0
    undefined: int = 0
    deliberate: int = 0  # these two are among the undefined
    stated: int = 0
    nan_unresolved: bool = False
    ill_conditioned: bool = False
    accuracy: Accuracy = field(default_factory=Accuracy)
    cases: dict[int, WorstCase] = field(default_factory=dict)  # by symptom
    ends: dict[tuple[str, int], _End] = field(default_factory=dict)  # by axis and direction
    shortest: dict[int, int] = field(default_factory=dict)  # the `long_row` of each level's cases
    bins: dict[tuple[str, str], Bins] = field(default_factory=dict)  # by use and axis
    marks: dict[str, Mapping[str, float]] = field(default_factory=dict)  # by axis

    def merge(self, other: "Stats") -> None:
        self.points += other.points
        self.judged += other.judged
        self.unresolved += other.unresolved
        self.excluded += other.excluded
        self.nonfinite += other.nonfinite
        self.undefined += other.undefined
        self.deliberate += other.deliberate
        self.stated += other.stated
        self.nan_unresolved |= other.nan_unresolved
        self.ill_conditioned |= other.ill_conditioned
        self.accuracy += other.accuracy
        for axis, marks in other.marks.items():
            self.marks[axis] = {**self.marks.get(axis, {}), **marks}
        for symptom, case in other.cases.items():
            self.cases[symptom] = max(self.cases.get(symptom, case), case, key=lambda f: f.rank)
        for side, end in other.ends.items():
            self.ends[side] = max(self.ends.get(side, end), end, key=lambda x: x.rank)
        for level, length in other.shortest.items():
            self.shortest[level] = min(self.shortest.get(level, length), length)
        for name, bins in other.bins.items():
            self.add_bins(name, bins)

    def failure_at(self, axis: str, places: Sequence[float]) -> WorstCase | None:
        """A failure with the row's verdict at one of these places on an axis, if one was kept."""
        ends = (x for (name, _), x in self.ends.items() if name == axis and x.place in places)
        return next((x.case for x in ends if x.case.level == self.level), None)

    def add_bins(self, name: tuple[str, str], bins: Bins) -> None:
        self.bins[name] = self.bins[name] + bins if name in self.bins else bins

    @property
    def why_undecided(self) -> str | None:
        if self.nan_unresolved:
            return "NaN came back where the truth is unresolved"
        if self.unresolved > UNRESOLVED_SHARE * self.points:
            return f"the truth is unresolved at {self.unresolved} of {self.points} inputs"
        if not self.judged and self.undefined:
            return "no input could be judged: the function is undefined there"
        if not self.judged:
            return "no input could be judged: the exact result is undefined or beyond the range"
        return None

    @property
    def level(self) -> int:
        worst = max((f.level for f in self.cases.values() if f.level != UNDECIDED), default=STABLE)
        return UNDECIDED if worst != UNSTABLE and self.why_undecided else worst

    @property
    def witness(self) -> WorstCase:
        level = self.level
        return max(self.cases.values(), key=lambda f: (f.level == level, f.rank))


def collect(evaluation: Evaluation, axes: Sequence[Axis] = ()) -> dict[Key, Stats]:
    """The statistics of each row of an evaluation, binned along these axes."""
    is_varied = evaluation.evaluator.problem.study.vary  # and a setting has no reach
    stats, reaches = {}, [(x.label, _reaches(evaluation, x)) for x in axes if not is_varied]
    for key, row in evaluation.verdicts.items():
        stats[key] = result = _count(row, evaluation.evaluator.reference.elementwise_size)
        result.cases = _worst_cases(evaluation, key)
        result.ends = _ends(evaluation, key, axes)
        result.accuracy = measure(evaluation, key)
        result.shortest = {case.level: case.long_row for case in result.cases.values()}
        _bin(result, row, axes)
        for label, bins in reaches:
            result.add_bins(("reach", label), bins)
        if key[1] == Quantity(False, 0):
            _bin_diagnostic(result, evaluation, key, axes)
    return stats


def reach_bins(axis: Array, reach: Array) -> Bins:
    """How far the typical and the plausible points extend along an axis, for each sign."""
    kept = np.isfinite(axis)
    x, reach, columns = axis[kept], reach[kept], dict[str, Array]()
    for name, furthest in (("typical", TYPICAL), ("plausible", PLAUSIBLE)):
        own = np.where(reach <= furthest, x, np.nan)
        columns |= {f"least {name}": own, f"greatest {name}": own}
    return Bins.grouped(np.sign(x).astype(np.int64), columns)


def _reaches(evaluation: Evaluation, axis: Axis) -> Bins:
    x = evaluation.signed_size[axis.points] if axis.values is None else axis.values
    some = np.arange(0, len(x), len(x) // _MOST_REACHES + 1)
    points = some + (axis.points.start or 0)
    return reach_bins(
        np.where(evaluation.admitted[points], x[some], np.nan), evaluation.reach(points)
    )


def merge_into(total: dict[Key, Stats], part: Mapping[Key, Stats]) -> None:
    for key, stats in part.items():
        total.setdefault(key, Stats()).merge(stats)


def _count(row: Verdicts, elementwise_size: int | None) -> Stats:
    c = row.comparison
    is_whole = row.elements is None
    per_point = 1 if is_whole and c.ulps.shape[1] == elementwise_size else c.ulps.shape[1]

    def points(mask: Array) -> Array:
        return across(np.logical_or, mask.reshape(-1, per_point))

    def count(mask: Array) -> int:
        return int(np.count_nonzero(mask))

    judged, unresolved = points(c.judged), points(c.unresolved)
    result = Stats(
        points=len(judged),
        judged=count(judged),
        unresolved=count(unresolved),
        excluded=count(~(judged | unresolved)),
        nonfinite=count(points((c.judged | c.unresolved) & ~np.isfinite(c.computed))),
        nan_unresolved=bool((c.unresolved & np.isnan(c.computed)).any()),
        ill_conditioned=bool(row.grades.ill_conditioned.any()),
    )
    if row.undefined is not None:
        classes = across(np.maximum, row.undefined.reshape(-1, per_point))
        result.undefined, result.stated = count(classes), count(classes == STATED)
        result.deliberate = count(classes == DELIBERATE)
    ulps = across(np.fmax, c.ulps.reshape(-1, per_point))[_kept(judged)]
    # Errors are known to a hundredth of an ulp, so all smaller ones share a bin.
    columns = {"count": None, "greatest ulp": ulps}
    result.bins["ulps", ""] = Bins.of(np.maximum(ulps, 2.0**-8), _MEDIAN_BITS, columns)
    return result


def _worst_cases(evaluation: Evaluation, key: Key) -> dict[int, WorstCase]:
    row, signed_size = evaluation.verdicts[key], evaluation.signed_size
    c = row.comparison

    def case(point: int, level: int, ratio: float) -> WorstCase:
        return replace(WorstCase.at(evaluation, key, point, level), ratio=ratio)

    # Every batch has a fallback witness: its largest error that is no fault, if any is judged.
    harmless = np.where((row.level == STABLE) & across(np.logical_or, c.judged), row.ratio, -1)
    point = int(harmless.argmax() if harmless.max() >= 0 else evaluation.admitted.argmax())
    cases = {_HARMLESS: replace(case(point, STABLE, harmless[point]), raised=None)}
    if row.undefined is not None and (classes := across(np.maximum, row.undefined)).any():
        points = np.flatnonzero(classes == classes.max())
        with np.errstate(divide="ignore"):
            oddness = np.nan_to_num(np.abs(np.log2(np.abs(signed_size[points]))), posinf=0)
        point = int(points[oddness.argmin()])
        cases[UNDEFINED_AT] = replace(
            case(point, STABLE, float(classes.max() - STATED - 2)),  # below every witness
            size=float(oddness.min()),
            element=int(row.undefined[point].argmax()),
        )
    if len(c.crashed):
        point = int(row.worst_first(c.crashed)[0])
        cases[_CRASHED] = case(point, UNSTABLE, np.inf)
    if c.unresolved.any():
        point = int((c.unresolved * (1 + np.isnan(c.computed))).max(axis=1).argmax())
        cases[_UNRESOLVED] = case(point, UNDECIDED, float(np.isnan(c.computed[point]).any()))
    failing = np.flatnonzero((row.level > STABLE) & row.confirmed)
    for symptom, alike in row.nearest_by_symptom(failing):
        ratios = row.ratio[alike]
        worst = alike[ratios == ratios.max()]
        point = int(worst[np.fmin(np.abs(signed_size[worst]), np.inf).argmin()])
        cases[symptom] = case(point, int(row.level[point]), row.ratio[point])
    return cases


def _ends(evaluation: Evaluation, key: Key, axes: Sequence[Axis]) -> dict[tuple[str, int], _End]:
    """The outermost of the worst failures on each axis that is aimed at a weak spot."""
    row, ends = evaluation.verdicts[key], {}
    for axis in (x for x in axes if x.is_aimed):
        points = np.arange(len(row.level))[axis.points]
        x = row.signed_size[points] if axis.values is None else axis.values
        levels = np.where(np.isfinite(x), row.level[points], STABLE)
        if (level := int(levels.max())) == STABLE:
            continue
        points, x = points[levels == level], x[levels == level]
        for direction in (-1, 1):
            n = int((distances := direction * np.abs(x)).argmax())
            case = WorstCase.at(evaluation, key, int(points[n]), level)
            ends[axis.label, direction] = _End((level, float(distances[n])), float(x[n]), case)
    return ends


def _bin(result: Stats, row: Verdicts, axes: Sequence[Axis]) -> None:
    c, errors = row.comparison, Errors.of(row)
    for axis in axes:
        x = row.signed_size[axis.points] if axis.values is None else axis.values
        result.add_bins(("error", axis.label), errors.at(axis.points).along(x))
        result.marks[axis.label] = {**result.marks.get(axis.label, {}), **axis.marks}
    if row.quantity.is_gradient:
        known = c.judged & (c.exact.state == KNOWN)
        x, y = np.abs(c.exact.near[known]), np.abs(c.computed[known])
        x = np.where(x < c.fmt.smallest_subnormal / 2, 0, x)
        columns = _curve_columns(x, np.where(np.isfinite(y), y, np.nan), ~np.isfinite(y))
        result.add_bins(("magnitude", "exact |gradient|"), Bins.of(x, _MAGNITUDE_BITS, columns))


def _bin_diagnostic(result: Stats, evaluation: Evaluation, key: Key, axes: Sequence[Axis]) -> None:
    evaluator, row = evaluation.evaluator, evaluation.verdicts[key]
    op = evaluator.problem.op
    if op is None or op.diagnostic is None:
        return
    pairs = zip(evaluation.computed[key[0]].values, evaluator.reference.shapes, strict=True)
    outputs = [y.astype(np.float64).reshape(-1, *shape) for y, shape in pairs]
    inputs = {own: evaluation.called[name] for own, name in evaluator.problem.op_names.items()}
    with np.errstate(all="ignore"):
        measured = op.diagnostic.measure(
            outputs, inputs, {**op.settings, **evaluator.space.settings}
        )
    for axis in axes:
        x = row.signed_size[axis.points] if axis.values is None else axis.values
        kept = row.comparison.judged[axis.points].any(axis=1) & np.isfinite(x)
        x, y = x[kept], measured[axis.points][kept]
        columns = _curve_columns(x, np.where(np.isfinite(y), y, np.nan), ~np.isfinite(y))
        result.add_bins(("diagnostic", axis.label), Bins.of(x, CURVE_BITS, columns))


def _kept(mask: Array) -> Array | slice:
    """An index that copies nothing where it keeps everything."""
    return slice(None) if mask.all() else mask


def _curve_columns(x: Array, y: Array, nonfinite: Array) -> dict[str, Array]:
    return {
        "least x": x,
        "greatest x": x,
        "least y": y,
        "greatest y": y,
        "count nonfinite": nonfinite,
    }
