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
from stablab.report import panels, titles, wording
from stablab.report.canvas import REACH_COLOURS, Picture, wrapped
from stablab.report.panels import Line
from stablab.results.result import Curve, Result
from stablab.results.rows import Row

_WIDTH, _SMALL_WIDTH = 9.6, 5.83  # inches
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.85, 0.2, 0.2, 0.5  # the margins of a panel
_MOST_OTHERS = 6


@dataclass(frozen=True)
class _Panel:
    """What a panel found, and how to draw it."""

    title: str
    draw: Callable[[Axes], None]


class Sweep:
    """The curves of a result, or of one of its studies, by row and axis."""

    def __init__(self, result: Result, study: str | UnsetType = UNSET) -> None:
        self.result = result
        self.rows = [row for row in result.results if study in (UNSET, row.study)]
        self.looks = panels.looks(self.rows)

    @property
    def has_verdicts(self) -> bool:
        """Whether its curves say which bins fail. Those of release 0.1.0 do not."""
        return any(x.reaches or x.unstable or x.inaccurate for x in self.result.curves.error)

    def own(self, curves: Sequence[Curve], dtype: str) -> list[Line]:
        wanted = {id(row) for row in self.rows if row.dtype == dtype}
        pairs = ((self.result.results[curve.row], curve) for curve in curves)
        return [Line(row, c, self.looks[row.target]) for row, c in pairs if id(row) in wanted]

    def lines(self, row: Row) -> dict[str, Line]:
        """A row's errors along each axis: first those with a region, in the order of its words."""
        alike = [
            line
            for line in self.own(self.result.curves.error, row.dtype)
            if (line.row.target, line.row.quantity) == (row.target, row.quantity)
        ]
        # A row may share the curves of others: if it is stable, and in release 0.1.0.
        shared = [x for x in alike if x.row.verdict == row.verdict] or alike
        own = [x for x in alike if x.row is row] or shared
        found = {x.curve.axis: Line(row, x.curve, x.look) for x in reversed(own)}
        first = [region.axis for region in row.regions or ()]
        first += [x.curve.axis for x in own if x.curve.is_driver]
        first += [x.curve.axis for x in own if x.curve.unstable or x.curve.nonfinite]
        first += [x.curve.axis for x in own if x.curve.inaccurate]
        return {k: found[k] for k in (*first, *(x.curve.axis for x in own)) if k in found}

    def shared(self, line: Line) -> Curve:
        """The curve that has the marks and the reaches of a line's axis."""
        others = (x.curve for x in self.own(self.result.curves.error, line.row.dtype))
        alike = (c for c in (line.curve, *others) if c.axis == line.curve.axis)
        return next((c for c in alike if c.marks or c.reaches), line.curve)

    def beside(self, line: Line) -> list[Line]:
        """The same quantity of every target, along the same axis."""
        own = line.row.dtype, line.row.output, line.row.wrt
        rows = (x for x in self.rows if (x.dtype, x.output, x.wrt) == own)
        found = (self.lines(row).get(line.curve.axis) for row in rows)
        return [x for x in found if x]


def formats(result: Result) -> list[str]:
    """Those that have a picture."""
    return [*dict.fromkeys(result.results[curve.row].dtype for curve in result.curves.error)]


def of_format(result: Result, dtype: str) -> Picture:
    """The format's chief finding, and below it in small, whatever else goes wrong."""
    sweep = Sweep(result)
    rows = [row for row in result.results if row.dtype == dtype and sweep.lines(row)]
    chief = titles.chief(rows)
    line = next(iter(sweep.lines(chief).values()))
    detail = titles.detail(chief, result.results)
    if row := max((x for x in rows if x.undefined), key=lambda x: x.undefined_share, default=None):
        detail += f"  {sweep.looks[row.target].name} is {row.describe_undefined()}."
    picture = Picture(_WIDTH, f"{titles.name(chief.target)}  ·  {titles.finding(chief)}", detail)
    verdicts = {
        k: titles.chief([x for x in rows if x.target == k]).verdict
        for k in {x.target: 0 for x in rows}
    }
    names = {k: f"{sweep.looks[k].name}: {x}" for k, x in verdicts.items() if len(verdicts) > 1}
    picture.key({**{x: _stroke(sweep, k) for k, x in names.items()}, **_shades(sweep, line)})
    _errors(sweep, line).draw(_alone(picture, 2.5))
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
    sweep = Sweep(result, row.study)
    if not (line := next(iter(sweep.lines(row).values()), None)):
        return None
    picture = Picture(_SMALL_WIDTH, titles.finding(row), size=10.5)
    if not line.region and (plane := _plane(sweep, row)):
        picture.write(plane.title, 8)
        plane.draw(_alone(picture, 2.1))
        return picture.finish()
    targets = [x.row.target for x in sweep.beside(line)]
    names = {sweep.looks[k].name: _stroke(sweep, k) for k in targets if len(targets) > 1}
    picture.key({**names, **_shades(sweep, line)})
    _errors(sweep, line).draw(_alone(picture, 1.95))
    return picture.finish()


def _alone(picture: Picture, height: float) -> Axes:
    ax = picture.panel(_LEFT, _ABOVE, picture.width - _LEFT - _RIGHT, height)
    picture.depth += _ABOVE + height + _BELOW - 0.08
    return ax


def _stroke(sweep: Sweep, target: str) -> Artist:
    look = sweep.looks[target]
    return Line2D([], [], color=look.colour, marker=look.marker, markersize=4, lw=2)


def _shades(sweep: Sweep, line: Line) -> dict[str, Artist]:
    """The key to a panel's background."""
    failing = {k: panels.pale(k) for k, spans in panels.failing_spans(line).items() if spans}
    reaches = {f"{k} inputs": REACH_COLOURS[k] for k in sweep.shared(line).reaches}
    ring = Line2D([], [], **panels.ring(line.row.verdict))
    rings = {f"some are {line.row.verdict}": ring} if panels.ringed(line) else {}
    return rings | {k: Patch(color=x) for own in (failing, reaches) for k, x in own.items()}


def _others(sweep: Sweep, rows: Sequence[Row], lead: Line) -> Iterator[_Panel]:
    """The panels that add to the lead: of other regions, or else of other axes."""
    if plane := _plane(sweep, lead.row):
        yield plane
    shown = {(lead.row.quantity, lead.curve.axis)}
    ranked = sorted(rows, key=wording.urgency, reverse=True)
    lines = [line for row in ranked for line in sweep.lines(row).values()]
    wanted = [x for x in lines if x.region and x.row.verdict == lead.row.verdict]
    for quantity in ("value", "gradient"):
        own = [x for x in lines if x.row.quantity == quantity]
        if not any(x.row.quantity == quantity for x in wanted):
            wanted += own if not lead.region and quantity == lead.row.quantity else own[:1]
    diagnostics = sweep.own(sweep.result.curves.diagnostic, lead.row.dtype)
    magnitudes = sweep.own(sweep.result.curves.magnitude, lead.row.dtype)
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


def _errors(sweep: Sweep, line: Line, is_small: bool = False) -> _Panel:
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
    whose = f" of {line.look.name}" * (len(sweep.looks) > 1)
    measure = f"{row.quantity} error (ulps)"
    lines, shared = sweep.beside(line), sweep.shared(line)
    shared = replace(shared, marks={}) if is_small else shared
    draw = partial(panels.along_axis, lines=lines, chief=line, measure=measure, shared=shared)
    return _Panel(f"{titles.capital(quantity)}{whose}: {words}", draw)


def _diagnostic(sweep: Sweep, diagnostics: Sequence[Line], axis: str) -> _Panel:
    lines = [x for x in diagnostics if x.curve.axis == axis]
    peaks = [max(filter(None, x.curve.high), default=0) for x in lines]
    worst, measure = lines[peaks.index(max(peaks))], lines[0].curve.label
    shared = sweep.shared(worst)
    draw = partial(panels.along_axis, lines=lines, chief=worst, measure=measure, shared=shared)
    return _Panel(f"{titles.capital(measure)} reaches {max(peaks):.2g} in {worst.look.name}", draw)


def _plane(sweep: Sweep, row: Row) -> _Panel | None:
    for found in sweep.result.curves.planes:
        if sweep.result.results[found.row] is row:
            words = (
                f"Both {titles.listed(found.axes)} matter. Darker cells fail more; dots are typical"
            )
            return _Panel(words, partial(panels.plane, found=found, verdict=row.verdict))
    return None


def _gradient_finding(sweep: Sweep, lines: Sequence[Line]) -> str:
    """Whether computed gradients vanish or explode, beside the exact ones."""

    def vanishes(line: Line) -> bool:
        least = FORMATS[line.row.dtype].smallest_normal
        return any(
            low == 0 and x > 2 * least for x, low in zip(line.curve.x, line.curve.low, strict=True)
        )

    gradients = (row for row in sweep.rows if row.wrt and row.dtype == lines[0].row.dtype)
    failing = {row.target for row in gradients if row.verdict != "stable"}
    if not (lines := [line for line in lines if line.row.target in failing]):
        return "The gradients are right, as far as rounding allows"
    if any(line.curve.nonfinite for line in lines):
        return "Some gradients are NaN or inf" + ", and some vanish" * any(map(vanishes, lines))
    return (
        "Some gradients vanish"
        if any(map(vanishes, lines))
        else "No gradient vanishes, or is NaN or inf"
    )
