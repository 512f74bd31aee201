"""The pictures of a sweep's findings: one for each format, and a small one for a single row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from stablab.formats import FORMATS
from stablab.report import gate, panels, titles, wording
from stablab.report.canvas import REACH_COLOURS, Picture, wrapped
from stablab.report.panels import RowCurve
from stablab.results.result import Curve, Result
from stablab.results.rows import Row

_WIDTH, _SMALL_WIDTH = 9.6, 5.83  # inches
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.85, 0.2, 0.2, 0.5  # the margins of a panel
_MOST_OTHERS = 6


@dataclass(frozen=True)
class _Panel:
    """One of a picture's plots: its title, and the function that draws it."""

    title: str
    draw: Callable[[Axes], None]


class SweepCurves:
    """The curves of a result, or of one of its studies, by row and axis."""

    def __init__(self, result: Result, study: str | UnsetType = UNSET) -> None:
        self.result = result
        self.rows = [row for row in result.results if study in (UNSET, row.study)]
        self.styles = panels.styles(self.rows)

    @property
    def has_verdicts(self) -> bool:
        """Whether its curves say which bins fail. Those of release 0.1.0, with no reach, do not."""
        return any(row.reach is not UNSET for row in self.rows)

    def in_format(self, curves: Sequence[Curve], dtype: str) -> list[RowCurve]:
        """Those of the curves that belong to its rows in this format."""
        wanted = {id(row) for row in self.rows if row.dtype == dtype}
        pairs = ((self.result.results[curve.row], curve) for curve in curves)
        return [RowCurve(row, c, self.styles[row.target]) for row, c in pairs if id(row) in wanted]

    def lines(self, row: Row) -> dict[str, RowCurve]:
        """A row's errors along each axis: first those with a region, in the order of its words."""
        alike = [
            line
            for line in self.in_format(self.result.curves.error, row.dtype)
            if (line.row.target, line.row.quantity) == (row.target, row.quantity)
        ]
        # A row may share the curves of others: if it is stable, and in release 0.1.0.
        shared = [x for x in alike if x.row.verdict == row.verdict] or alike
        lines = [x for x in alike if x.row is row] or shared
        found = {x.curve.axis: RowCurve(row, x.curve, x.style) for x in reversed(lines)}
        first = [region.axis for region in row.regions or ()]
        first += [x.curve.axis for x in lines if x.curve.is_driver]
        first += [x.curve.axis for x in lines if x.curve.unstable or x.curve.nonfinite]
        first += [x.curve.axis for x in lines if x.curve.inaccurate]
        return {k: found[k] for k in (*first, *(x.curve.axis for x in lines)) if k in found}

    def with_marks(self, line: RowCurve) -> Curve:
        """The curve that has the marks and the reaches of a line's axis."""
        others = (x.curve for x in self.in_format(self.result.curves.error, line.row.dtype))
        alike = (c for c in (line.curve, *others) if c.axis == line.curve.axis)
        return next((c for c in alike if c.marks or c.reaches), line.curve)

    def across_targets(self, line: RowCurve) -> list[RowCurve]:
        """The same quantity of every target, along the same axis."""
        quantity = line.row.dtype, line.row.output, line.row.wrt
        rows = (x for x in self.rows if (x.dtype, x.output, x.wrt) == quantity)
        found = (self.lines(row).get(line.curve.axis) for row in rows)
        return [x for x in found if x]


def formats(result: Result) -> list[str]:
    """The names of the formats that have error curves, and so a picture."""
    return [*dict.fromkeys(result.results[curve.row].dtype for curve in result.curves.error)]


def of_format(result: Result, dtype: str) -> Picture:
    """The format's chief finding, and below it in small, whatever else goes wrong."""
    sweep = SweepCurves(result)
    rows = [row for row in result.results if row.dtype == dtype and sweep.lines(row)]
    chief = titles.chief(rows)
    finding, detail = titles.finding(chief), titles.detail(chief, result.results)
    if chief.verdict == "stable" and (failed := gate.failures(result, rows)):  # on its whole error
        chief = next(row for row in rows if row.key == failed[0].row.key)
        finding, detail = f"Fails the gate in {dtype}", f"The gate fails: {failed[0].reason}."
    line = next(iter(sweep.lines(chief).values()))
    if row := max((x for x in rows if x.undefined), key=lambda x: x.undefined_share, default=None):
        detail += f"  {sweep.styles[row.target].name} is {row.describe_undefined()}."
    picture = Picture(_WIDTH, f"{titles.name(chief.target)}  ·  {finding}", detail)
    verdicts = {
        k: titles.chief([x for x in rows if x.target == k]).verdict
        for k in {x.target: 0 for x in rows}
    }
    names = {k: f"{sweep.styles[k].name}: {x}" for k, x in verdicts.items() if len(verdicts) > 1}
    picture.key({**{x: _stroke(sweep, k) for k, x in names.items()}, **_shades(sweep, line)})
    _errors(sweep, line).draw(_full_width_panel(picture, 2.5))
    others = [*_others(sweep, rows, line)][:_MOST_OTHERS]
    across = 3 if len(others) in (3, 5, 6) else 2
    for start in range(0, len(others), across):
        for place, panel in enumerate(others[start : start + across]):
            cell = (_WIDTH - _RIGHT) / across
            words = "\n".join(wrapped(panel.title, int((cell - 0.25) / 0.066), 2))
            picture.label(place * cell + 0.15, 0.42, words, size=8, weight="bold", va="bottom")
            panel.draw(picture.panel(place * cell + _LEFT, 0.45 + _ABOVE, cell - _LEFT, 1.55))
        picture.depth += 0.45 + _ABOVE + 1.55 + _BELOW - 0.1
    picture.depth += 0.1 * bool(others)
    return picture.finish()


def of_row(result: Result, row: Row) -> Picture | None:
    """One row's finding in one panel: along its driver, or else on its plane if it has one."""
    sweep = SweepCurves(result, row.study)
    if not (line := next(iter(sweep.lines(row).values()), None)):
        return None
    picture = Picture(_SMALL_WIDTH, titles.finding(row), size=10.5)
    if not line.region and (plane := _plane(sweep, row)):
        picture.write(plane.title, 8)
        plane.draw(_full_width_panel(picture, 2.1))
        return picture.finish()
    targets = [x.row.target for x in sweep.across_targets(line)]
    names = {sweep.styles[k].name: _stroke(sweep, k) for k in targets if len(targets) > 1}
    picture.key({**names, **_shades(sweep, line)})
    _errors(sweep, line).draw(_full_width_panel(picture, 1.95))
    return picture.finish()


def _full_width_panel(picture: Picture, height: float) -> Axes:
    ax = picture.panel(_LEFT, _ABOVE, picture.width - _LEFT - _RIGHT, height)
    picture.depth += _ABOVE + height + _BELOW - 0.08
    return ax


def _stroke(sweep: SweepCurves, target: str) -> Artist:
    style = sweep.styles[target]
    return Line2D([], [], color=style.colour, marker=style.marker, markersize=4, lw=2)


def _shades(sweep: SweepCurves, line: RowCurve) -> dict[str, Artist]:
    """The key to a panel's background."""
    failing = {k: panels.pale(k) for k, spans in panels.failing_spans(line).items() if spans}
    reaches = {f"{k} inputs": REACH_COLOURS[k] for k in sweep.with_marks(line).reaches}
    ring = Line2D([], [], **panels.ring(line.row.verdict))
    rings = {f"some are {line.row.verdict}": ring} if panels.ringed(line) else {}
    return rings | {k: Patch(color=x) for k, x in (failing | reaches).items()}


def _others(sweep: SweepCurves, rows: Sequence[Row], lead: RowCurve) -> Iterator[_Panel]:
    """The panels that add to the lead: of other regions, or else of other axes."""
    if plane := _plane(sweep, lead.row):
        yield plane
    shown = {(lead.row.quantity, lead.curve.axis)}
    ranked = sorted(rows, key=wording.urgency, reverse=True)
    lines = [line for row in ranked for line in sweep.lines(row).values()]
    wanted = [x for x in lines if x.region and x.row.verdict == lead.row.verdict]
    for quantity in ("value", "gradient"):
        alike = [x for x in lines if x.row.quantity == quantity]
        if not any(x.row.quantity == quantity for x in wanted):
            wanted += alike if not lead.region and quantity == lead.row.quantity else alike[:1]
    diagnostics = sweep.in_format(sweep.result.curves.diagnostic, lead.row.dtype)
    magnitudes = sweep.in_format(sweep.result.curves.magnitude, lead.row.dtype)
    last = [_diagnostic(sweep, diagnostics, k) for k in {x.curve.axis: 0 for x in diagnostics}][:2]
    if magnitudes:
        last.append(
            _Panel(
                _gradient_finding(sweep, magnitudes),
                partial(panels.against_exact, lines=magnitudes),
            )
        )
    for line in wanted:
        key = line.row.quantity, line.curve.axis
        if key not in shown and len(shown) + len(last) + bool(plane) <= _MOST_OTHERS:
            shown.add(key)
            yield _errors(sweep, line, is_small=True)
    yield from last


def _errors(sweep: SweepCurves, line: RowCurve, is_small: bool = False) -> _Panel:
    row, curve = line.row, line.curve
    quantity = titles.quantity(row, sweep.rows)
    words: str = row.verdict
    if line.region:
        words = f"{titles.fault_in(row, line.region)}, {line.region.describe()}"
    elif row.verdict == "stable" and "ill-conditioned" in row.kinds:
        words += ", since rounding the inputs explains its errors"
    elif row.verdict in ("inaccurate", "unstable"):
        if curve.unstable or (curve.inaccurate and row.verdict != "unstable"):
            words += f", {titles.fault(row)}"
        elif sweep.has_verdicts:
            words = f"not {row.verdict} along this axis"
    whose = f" of {line.style.name}" if len(sweep.styles) > 1 else ""
    measure = f"{row.quantity} error (ulps)"
    lines, shared = sweep.across_targets(line), sweep.with_marks(line)
    shared = replace(shared, marks={}) if is_small else shared
    draw = partial(panels.along_axis, lines=lines, chief=line, measure=measure, shared=shared)
    return _Panel(f"{titles.capital(quantity)}{whose}: {words}", draw)


def _diagnostic(sweep: SweepCurves, diagnostics: Sequence[RowCurve], axis: str) -> _Panel:
    lines = [x for x in diagnostics if x.curve.axis == axis]
    peaks = [max(filter(None, x.curve.high), default=0) for x in lines]
    worst, measure = lines[peaks.index(max(peaks))], lines[0].curve.label
    shared = sweep.with_marks(worst)
    draw = partial(panels.along_axis, lines=lines, chief=worst, measure=measure, shared=shared)
    return _Panel(f"{titles.capital(measure)} reaches {max(peaks):.2g} in {worst.style.name}", draw)


def _plane(sweep: SweepCurves, row: Row) -> _Panel | None:
    for found in sweep.result.curves.planes:
        if sweep.result.results[found.row] is row:
            axes = wording.listed(found.axes)
            words = f"Both {axes} matter. Darker cells fail more; dots are typical"
            return _Panel(words, partial(panels.plane, found=found, verdict=row.verdict))
    return None


def _gradient_finding(sweep: SweepCurves, lines: Sequence[RowCurve]) -> str:
    """Whether computed gradients vanish or explode, beside the exact ones."""

    def vanishes(line: RowCurve) -> bool:
        least = FORMATS[line.row.dtype].smallest_normal
        return any(
            low == 0 and x > 2 * least for x, low in zip(line.curve.x, line.curve.low, strict=True)
        )

    gradients = (row for row in sweep.rows if row.wrt and row.dtype == lines[0].row.dtype)
    failing = {row.target for row in gradients if row.verdict != "stable"}
    if not (lines := [line for line in lines if line.row.target in failing]):
        return "The gradients are right, as far as rounding allows"
    if any(line.curve.nonfinite for line in lines):
        return "Some gradients are NaN or inf" + (
            ", and some vanish" if any(map(vanishes, lines)) else ""
        )
    return (
        "Some gradients vanish"
        if any(map(vanishes, lines))
        else "No gradient vanishes, or is NaN or inf"
    )
