"""What is kept of a judged batch: counts, bins, and the worst input of each symptom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from stablab.analysis.bench import Bench, Quantity
from stablab.analysis.bins import Bins
from stablab.analysis.judge import Judged, Judgement, across
from stablab.analysis.undefined import DELIBERATE, STATED
from stablab.analysis.verdict import INACCURATE, STABLE, UNDECIDED, UNRESOLVED_SHARE, UNSTABLE
from stablab.formats import Array
from stablab.ops.op import DEFAULT_LENGTH
from stablab.tracing.adapter import Cause, Raised
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Batch

Key: TypeAlias = tuple[int, Quantity]  # the target's place, and its quantity

# The findings that stand for no symptom of a failure.
_HARMLESS, _UNRESOLVED, UNDEFINED_AT, _CRASHED = -1, -2, -3, -4
_MEDIAN_BITS, _CURVE_BITS, _MAGNITUDE_BITS = 7, 3, 0


@dataclass(frozen=True)
class Axis:
    """What a run of a batch's points is plotted against."""

    label: str
    points: slice
    values: Array | None = None  # by default, each point's largest input
    marks: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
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

    @property
    def long_row(self) -> int:
        return self.length if self.length and self.length > DEFAULT_LENGTH else 0

    @property
    def is_bug(self) -> bool:
        return self.raised is not None and self.raised.cause is Cause.BUG

    @property
    def rank(self) -> tuple[float, ...]:
        """A long row is the witness only where no shorter one has its verdict."""
        return self.level, self.is_bug, -self.long_row, self.ratio, -self.size


@dataclass
class Tally:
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
    findings: dict[int, Finding] = field(default_factory=dict)  # by symptom
    bins: dict[tuple[str, str], Bins] = field(default_factory=dict)  # by use and axis
    marks: dict[str, Mapping[str, float]] = field(default_factory=dict)  # by axis

    def merge(self, other: "Tally") -> None:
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
        for axis, marks in other.marks.items():
            self.marks[axis] = {**self.marks.get(axis, {}), **marks}
        for symptom, finding in other.findings.items():
            self.findings[symptom] = max(
                self.findings.get(symptom, finding), finding, key=lambda f: f.rank
            )
        for name, bins in other.bins.items():
            self.add_bins(name, bins)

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
        worst = max(
            (f.level for f in self.findings.values() if f.level != UNDECIDED), default=STABLE
        )
        return UNDECIDED if worst != UNSTABLE and self.why_undecided else worst

    @property
    def witness(self) -> Finding:
        level = self.level
        return max(self.findings.values(), key=lambda f: (f.level == level, f.rank))


def tally(bench: Bench, batch: Batch, judged: Judged, axes: Sequence[Axis]) -> dict[Key, Tally]:
    tallies = {}
    for j in judged.judgements:
        tallies[j.subject, j.quantity] = result = _count(j, bench.elementwise_size)
        result.findings = _findings(j, bench, batch, judged)
        _bin(result, j, axes, judged.signed_size)
        if j.quantity == Quantity(False, 0):
            _bin_diagnostic(result, bench, judged, j, axes)
    return tallies


def _count(j: Judgement, elementwise_size: int | None) -> Tally:
    c = j.comparison
    per_point = 1 if c.ulps.shape[1] == elementwise_size else c.ulps.shape[1]

    def points(mask: Array) -> Array:
        return across(np.logical_or, mask.reshape(-1, per_point))

    def count(mask: Array) -> int:
        return int(np.count_nonzero(mask))

    judged, unresolved = points(c.judged), points(c.unresolved)
    result = Tally(
        points=len(judged),
        judged=count(judged),
        unresolved=count(unresolved),
        excluded=count(~(judged | unresolved)),
        nonfinite=count(points((c.judged | c.unresolved) & ~np.isfinite(c.computed))),
        nan_unresolved=bool((c.unresolved & np.isnan(c.computed)).any()),
        ill_conditioned=bool(j.grades.ill_conditioned.any()),
    )
    if j.undefined is not None:
        classes = across(np.maximum, j.undefined.reshape(-1, per_point))
        result.undefined, result.stated = count(classes), count(classes == STATED)
        result.deliberate = count(classes == DELIBERATE)
    ulps = across(np.fmax, c.ulps.reshape(-1, per_point))[_kept(judged)]
    # Errors are known to a hundredth of an ulp, so all smaller ones share a bin.
    columns = {"count": None, "greatest ulp": ulps}
    result.bins["ulps", ""] = Bins.of(np.maximum(ulps, 2.0**-8), _MEDIAN_BITS, columns)
    return result


def _findings(j: Judgement, bench: Bench, batch: Batch, judged: Judged) -> dict[int, Finding]:
    c, signed_size = j.comparison, judged.signed_size

    def finding(point: int, level: int, ratio: float) -> Finding:
        return Finding(
            level,
            ratio,
            float(np.nan_to_num(abs(signed_size[point]), nan=np.inf)),
            bench.length,
            bench.settings,
            {name: x[point : point + 1].copy() for name, x in batch.items()},
            int(j.element[point]),
            c.computed[point].copy(),
            c.judged[point].copy(),
            judged.computed[j.subject].raised.get(point) if level != UNDECIDED else None,
        )

    # Every batch has a fallback witness: its largest error that is no fault, if any is judged.
    harmless = np.where((j.level == STABLE) & across(np.logical_or, c.judged), j.ratio, -1)
    point = int(harmless.argmax() if harmless.max() >= 0 else judged.admitted.argmax())
    findings = {_HARMLESS: replace(finding(point, STABLE, harmless[point]), raised=None)}
    if j.undefined is not None and (classes := across(np.maximum, j.undefined)).any():
        points = np.flatnonzero(classes == classes.max())
        with np.errstate(divide="ignore"):
            oddness = np.nan_to_num(np.abs(np.log2(np.abs(signed_size[points]))), posinf=0)
        point = int(points[oddness.argmin()])
        findings[UNDEFINED_AT] = replace(
            finding(point, STABLE, float(classes.max() - STATED - 2)),  # below every witness
            size=float(oddness.min()),
            element=int(j.undefined[point].argmax()),
        )
    if len(c.crashed):
        point = int(c.crashed[np.abs(signed_size[c.crashed]).argmin()])
        findings[_CRASHED] = finding(point, UNSTABLE, np.inf)
    if c.unresolved.any():
        point = int((c.unresolved * (1 + np.isnan(c.computed))).max(axis=1).argmax())
        findings[_UNRESOLVED] = finding(point, UNDECIDED, float(np.isnan(c.computed[point]).any()))
    failing = np.flatnonzero((j.level > STABLE) & j.confirmed)
    symptoms = j.symptoms(failing, signed_size)
    for symptom in np.flatnonzero(np.bincount(symptoms)):
        alike = failing[symptoms == symptom]
        ratios = j.ratio[alike]
        worst = alike[ratios == ratios.max()]
        point = int(worst[np.fmin(np.abs(signed_size[worst]), np.inf).argmin()])
        findings[int(symptom)] = finding(point, int(j.level[point]), j.ratio[point])
    return findings


def _bin(result: Tally, j: Judgement, axes: Sequence[Axis], signed_size: Array) -> None:
    c = j.comparison
    finite = np.isfinite(c.computed)
    nonfinite, judged = (across(np.logical_or, x) for x in (c.judged & ~finite, c.judged))
    worst = across(np.fmax, c.ulps).clip(0, 1e300)
    worst[nonfinite] = np.nan
    for axis in axes:
        x = signed_size[axis.points] if axis.values is None else axis.values
        kept = _kept(judged[axis.points] & np.isfinite(x))
        x, level, ulps = x[kept], j.level[axis.points][kept], worst[axis.points][kept]
        columns = _curve_columns(x, ulps, nonfinite[axis.points][kept])
        bins = Bins.of(x, _CURVE_BITS, {**columns, "count": None})
        for name, failed in (("unstable", level == UNSTABLE), ("inaccurate", level >= INACCURATE)):
            at = x[failed]
            ends = {f"count {name}": None, f"least {name}": at, f"greatest {name}": at}
            bins += Bins.of(at, _CURVE_BITS, ends)
        result.add_bins(("error", axis.label), bins)
        result.marks[axis.label] = {**result.marks.get(axis.label, {}), **axis.marks}
    if j.quantity.is_gradient:
        known = c.judged & (c.exact.state == KNOWN)
        x, y = np.abs(c.exact.near[known]), np.abs(c.computed[known])
        x = np.where(x < c.fmt.smallest_subnormal / 2, 0, x)
        columns = _curve_columns(x, np.where(finite[known], y, np.nan), ~finite[known])
        result.add_bins(("magnitude", "exact |gradient|"), Bins.of(x, _MAGNITUDE_BITS, columns))


def _bin_diagnostic(
    result: Tally, bench: Bench, judged: Judged, j: Judgement, axes: Sequence[Axis]
) -> None:
    op = bench.setup.op
    if op is None or op.diagnostic is None:
        return
    pairs = zip(judged.computed[j.subject].values, bench.shapes, strict=True)
    outputs = [y.astype(np.float64).reshape(-1, *shape) for y, shape in pairs]
    with np.errstate(all="ignore"):
        measured = op.diagnostic.measure(outputs, {**op.settings, **bench.settings})
    for axis in axes:
        x = judged.signed_size[axis.points] if axis.values is None else axis.values
        kept = j.comparison.judged[axis.points].any(axis=1) & np.isfinite(x)
        x, y = x[kept], measured[axis.points][kept]
        columns = _curve_columns(x, np.where(np.isfinite(y), y, np.nan), ~np.isfinite(y))
        result.add_bins(("diagnostic", axis.label), Bins.of(x, _CURVE_BITS, columns))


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
