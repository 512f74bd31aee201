"""The panels of a sweep's pictures: errors along an axis, a plane, and the gradients' sizes.

Each draws on bare axes from 0 to 1, since Matplotlib's own ticks would double the time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb

from stablab.formats import FORMATS, Array
from stablab.ops import CATALOGUE
from stablab.report import wording
from stablab.report.canvas import COLOUR_OF_STABLE, COLOURS, GREY, REACH_COLOURS, VERDICT_COLOURS
from stablab.report.scale import Scale, label
from stablab.report.stable_form import STABLE
from stablab.results.result import HARMLESS_ULPS, Curve, Plane, Reaches
from stablab.results.rows import Region, Row, edge_text

_MARKERS = "osD^vP<>"
_BAND = 1.06, 1.22  # where NaN and inf are drawn, above the scale's 0 to 1
_RIBBON = -0.17, -0.06  # where the reaches are named, below it
LEFT, RIGHT = -0.02, 1.02
LETTER = 0.072  # inches, in a tick's label
_LEAST_ULPS = 0.3


@dataclass(frozen=True)
class TargetStyle:
    """How a target is drawn."""

    name: str
    colour: str
    marker: str
    width: float  # earlier lines are wider, so that equal ones show beneath later ones
    lane: float  # its height in the band


@dataclass(frozen=True)
class RowCurve:
    """A row's curve along one axis."""

    row: Row
    curve: Curve
    style: TargetStyle

    @property
    def region(self) -> Region | None:
        return next((x for x in self.row.regions or () if x.axis == self.curve.axis), None)


def _own_colour(target: str) -> str | None:
    """An implementation in the catalogue has the same one in every plot."""
    op, _, name = target.partition(":")
    if op not in CATALOGUE or name not in CATALOGUE[op].implementations:
        return None
    if name == STABLE:
        return COLOUR_OF_STABLE
    return COLOURS[list(CATALOGUE[op].implementations).index(name) % len(COLOURS)]


def styles(rows: Sequence[Row]) -> dict[str, TargetStyle]:
    _, names = wording.short_names(row.target for row in rows)
    fixed = {target: _own_colour(target) for target in names}
    spare = [c for c in (*COLOURS[1:], COLOURS[0]) if c not in fixed.values()]
    colours = cycle(spare or COLOURS)
    lanes = np.linspace(*_BAND[::-1], 2 * len(names) + 1)[1::2]
    return {
        target: TargetStyle(
            name if len(name) <= 32 else f"…{name[-31:]}",
            fixed[target] or next(colours),
            _MARKERS[place % len(_MARKERS)],
            1.5 + 1.7 * (len(names) - 1 - place) / max(len(names) - 1, 3),
            lanes[place],
        )
        for place, (target, name) in enumerate(names.items())
    }


def inches(ax: Axes) -> float:
    return ax.bbox.width / ax.figure.dpi


def focused(lines: Sequence[RowCurve]) -> Scale:
    """An axis whose room goes to the edges of failures, and to where the errors change."""
    edges = [x for line in lines if line.region for x in line.region.edges]
    changes = [change for line in lines for change in _changes(line.curve)]
    total = max(sum(weight for _, weight in changes), 1)
    foci = [(x, 1 / len(edges)) for x in edges] + [(x, weight / total) for x, weight in changes]
    values = [x for line in lines for x in line.curve.x]
    # Where nothing happens, ordinary sizes deserve more room than tiny ones.
    ordinary = [x for x in lines[0].curve.x if abs(x) > 0.1]
    quiet = min([1, *(abs(x) for x, _ in foci)]) / 2
    foci += [(x, 0.15 / len(ordinary)) for x in ordinary]
    return Scale([*values, *edges], foci, quiet)


def _changes(curve: Curve) -> Iterator[tuple[float, float]]:
    """Each bin beside a rise or a fall of the error, with how steep that is."""
    heights = np.log10(np.log10(np.fmax(np.array(curve.high, float), HARMLESS_ULPS)))
    heights[curve.nonfinite] = heights.max() + 1
    for pair, step in zip(pairwise(curve.x), np.abs(np.diff(heights)), strict=True):
        yield from ((x, float(step)) for x in pair if step > 0.05 and not curve.label)


def x_axis(ax: Axes, ticks: tuple[list[float], list[str]], name: str, height: float) -> None:
    """A line at this height, with its ticks and its name."""
    below = ax.get_xaxis_transform()
    ax.hlines(height, *ax.get_xlim(), "black", linewidth=0.6, clip_on=False)
    ax.plot(
        ticks[0],
        [0] * len(ticks[0]),
        "k",
        ls="",
        marker=3,
        ms=3,
        mew=0.6,
        transform=below,
        clip_on=False,
    )
    for place, words in zip(*ticks, strict=True):
        ax.annotate(
            words, (place, 0), (0, -5), below, "offset points", size=8, ha="center", va="top"
        )
    most = int(inches(ax) / LETTER) + 8
    name = wording.printable(name if len(name) <= most else f"{name[: most - 1]}…")
    ax.annotate(name, (0.5, 0), (0, -17), "axes fraction", "offset points", ha="center", va="top")


def x_ticks(ax: Axes, x: Scale) -> tuple[list[float], list[str]]:
    return x.ticks(0.16 / inches(ax), LETTER / inches(ax))


def _y_axis(ax: Axes, ticks: tuple[Sequence[float], Sequence[str]], name: str) -> None:
    left, wide = ax.get_xlim()[0], 0.04 / inches(ax)
    strokes = [
        [(left, y) for y in ax.get_ylim()],
        *([(left, y), (left - wide, y)] for y in ticks[0]),
    ]
    lines = LineCollection(strokes, colors="black", linewidths=0.6, clip_on=False)
    ax.add_collection(lines, autolim=False)
    for place, words in zip(*ticks, strict=True):
        ax.text(left - 1.5 * wide, place, words, size=8, ha="right", va="center_baseline")
    name = wording.printable(name)
    ax.text(
        -0.62 / inches(ax),
        0.42,
        name,
        transform=ax.transAxes,
        ha="center",
        va="center",
        rotation=90,
    )


def _frame(ax: Axes, x: Scale, y: Scale, names: tuple[str, str], bottom: float = -0.05) -> None:
    ax.set(xlim=(LEFT, RIGHT), ylim=(bottom, _BAND[1]))
    places, labels = y.ticks(0.14)
    x_axis(ax, x_ticks(ax, x), names[0], bottom)
    _y_axis(ax, ([*places, sum(_BAND) / 2], [*labels, "NaN, inf"]), names[1])
    ax.hlines(places, LEFT, RIGHT, "#e4e4e4", linewidth=0.6, zorder=0.5)
    ax.hlines(_BAND[0], LEFT, RIGHT, "#aaaaaa", linewidth=0.6, zorder=0.5)


def _band(ax: Axes, x: Scale, line: RowCurve) -> None:
    if lost := [line.curve.x[place] for place in line.curve.nonfinite]:
        style = line.style
        ax.plot(x(lost), [style.lane] * len(lost), style.marker, color=style.colour, markersize=3.6)


def along_axis(
    ax: Axes, lines: Sequence[RowCurve], chief: RowCurve, measure: str, shared: Curve
) -> None:
    """The largest error in each bin, and where `chief` fails. `shared` has the axis's marks."""
    heights = [high for line in lines for high in line.curve.high if high]
    least = min(heights, default=1) if chief.curve.label else _LEAST_ULPS
    most = max([*heights, 10 * least if chief.curve.label else 100])
    x, y = focused(lines), Scale([*np.geomspace(least, most, 9)])
    _frame(ax, x, y, (shared.axis, measure), _RIBBON[0] if shared.reaches else -0.05)
    shade_reaches(ax, x, shared.reaches, _RIBBON)
    for line in lines:
        curve, style = line.curve, line.style
        high = y(np.maximum(np.array(curve.high, float), least))
        breaks = np.flatnonzero(np.diff(np.sign(curve.x))) + 1  # no line runs to or across zero
        points = (np.insert(values, breaks, np.nan) for values in (x(curve.x), high))
        ax.plot(
            *points, color=style.colour, lw=style.width, marker=style.marker, ms=style.width + 0.8
        )
        _band(ax, x, line)
        if line.row is chief.row and (places := ringed(line)):
            levels = np.where(np.isin(places, curve.nonfinite), style.lane, high[places])
            ax.plot(x(curve.x)[places], levels, **ring(line.row.verdict), clip_on=False)
    if not chief.curve.label:
        _failures(ax, x, lines, chief)
    _mark(ax, x, shared.marks, chief.region.edges if chief.region else ())


def ringed(line: RowCurve) -> list[int]:
    """The bins that have the row's verdict, unless a region shows them."""
    bins = {"unstable": line.curve.unstable, "inaccurate": line.curve.inaccurate}
    return [] if line.region else bins.get(line.row.verdict, [])


def ring(verdict: str) -> dict[str, Any]:
    return {"ls": "", "marker": "o", "ms": 8, "mfc": "none", "mec": _colour(verdict), "mew": 1.2}


def failing_spans(line: RowCurve) -> dict[str, list[tuple[float | None, float | None]]]:
    """By verdict, where a line fails: its region, and beside that where it is only inaccurate."""
    spans: dict[str, list[tuple[float | None, float | None]]] = {"inaccurate": [], "unstable": []}
    if line.region and line.row.verdict == "unstable":
        bins = np.array(line.curve.inaccurate, int)
        runs = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)
        x = line.curve.x
        spans["inaccurate"] = [(x[run[0]], x[run[-1]]) for run in runs if len(run) > 2]
    return spans | ({line.row.verdict: line.region.spans} if line.region else {})


def _failures(ax: Axes, x: Scale, lines: Sequence[RowCurve], chief: RowCurve) -> None:
    """Shade where the chief line fails, and mark its edges, and then those of the others."""
    for verdict, spans in failing_spans(chief).items():
        for span in spans:
            ax.fill_between(
                ends_of(x, span), -0.05, _BAND[1], color=pale(verdict), lw=0, zorder=0.2
            )
    named: list[tuple[float, float]] = []
    for edge in chief.region.edges if chief.region else ():
        ax.vlines(x(edge), -0.05, _BAND[1], _colour(chief.row.verdict), linewidth=1.3, zorder=1.5)
        name_edge(ax, x, edge, _BAND[1], _colour(chief.row.verdict), named)
    for line in (line for line in lines if line.row.verdict == chief.row.verdict):
        for edge in line.region.edges if line.region else ():
            if name_edge(ax, x, edge, _BAND[1], line.style.colour, named):
                ax.vlines(x(edge), -0.05, _BAND[1], line.style.colour, "--", linewidth=0.9)


def _colour(verdict: str) -> str:
    return VERDICT_COLOURS["unstable" if verdict == "unstable" else "inaccurate"]


def pale(verdict: str) -> tuple[float, float, float]:
    return _tint(_colour(verdict), 0.1)


def _tint(colour: str, share: float) -> tuple[float, float, float]:
    red, green, blue = 1 - share * (1 - np.array(to_rgb(colour)))
    return red, green, blue


def ends_of(x: Scale, span: tuple[float | None, float | None]) -> tuple[float, float]:
    """The places of a span's ends, apart even if it is a single value."""
    low, high = (
        end if at is None else float(x(at)) for at, end in zip(span, (LEFT, RIGHT), strict=True)
    )
    return (low, high) if high - low > 0.01 else (low - 0.01, high + 0.01)


def name_edge(
    ax: Axes, x: Scale, edge: float, height: float, colour: str, named: list[tuple[float, float]]
) -> bool:
    """Write an edge's value above it, unless one of those `named` is in the way."""
    words = edge_text(edge)
    place, half = float(x(edge)), (0.045 * len(words) + 0.03) / inches(ax)
    place = float(np.clip(place, LEFT + half / 2, RIGHT - half / 2))
    if any(abs(place - other) < half + reach for other, reach in named):
        return False
    named.append((place, half))
    style: Any = {"color": colour, "weight": "bold", "ha": "center", "annotation_clip": False}
    ax.annotate(words, (place, height), (0, 3), textcoords="offset points", **style)
    return True


def shade_reaches(ax: Axes, x: Scale, reaches: Reaches, ribbon: tuple[float, float]) -> None:
    """Shade the plausible and the typical inputs on a ribbon; the typical ones above it too."""
    places: dict[str, list[Array]] = {
        reach: [np.clip(ends_of(x, span), LEFT, RIGHT) for span in spans]
        for reach, spans in reaches.items()
    }
    cuts = sorted({end for spans in places.values() for span in spans for end in span})
    widest: dict[str, tuple[float, float]] = {}
    for low, high in pairwise(cuts):
        covering = (k for k in REACH_COLOURS for a, b in places.get(k, []) if a <= low < b)
        if name := "".join([*covering][-1:]):
            ax.fill_between((low, high), *ribbon, color=REACH_COLOURS[name], lw=0, zorder=0.3)
            widest[name] = max(widest.get(name, (0, 0)), (high - low, (low + high) / 2))
        if name == "typical":
            faint = _tint(REACH_COLOURS[name], 0.25)
            ax.fill_between((low, high), ribbon[1], ax.get_ylim()[1], color=faint, lw=0, zorder=0.1)
    for name, (width, middle) in widest.items():
        if width * inches(ax) > 0.05 * len(name):
            ax.text(middle, sum(ribbon) / 2, name, size=7, ha="center", va="center_baseline")


def _mark(ax: Axes, x: Scale, marks: Mapping[str, float], edges: Sequence[float] = ()) -> None:
    """Dotted lines with their names along them. One that is too near to another is left out.

    A name is on the left of its line, unless one of the `edges` is there.
    """
    taken: list[float] = []
    width, backing = 0.14 / inches(ax), {"fc": "white", "ec": "none", "alpha": 0.8, "pad": 0.6}
    for name, value in marks.items():
        place = float(x(value))
        if not x.covers(value) or any(abs(place - other) <= width for other in taken):
            continue
        ax.vlines(place, 0, _BAND[0], "#8c8c8c", ":", linewidth=0.8, zorder=1)
        is_crowded = any(-width / 10 < place - x(edge) < 1.5 * width for edge in edges)
        middle = place + width * (0.8 if is_crowded else -0.65)
        taken += [place, middle] if is_crowded else [place]
        style: Any = {"ha": "center", "va": "top", "rotation": 90, "size": 7, "color": GREY}
        ax.text(middle, 1.02, wording.printable(name), bbox=backing, **style)


def against_exact(ax: Axes, lines: Sequence[RowCurve]) -> None:
    """The least and greatest computed gradient for each exact size. The diagonal is right."""
    curves = [line.curve for line in lines]
    sizes = [v for c in curves for v in (*c.x, *c.low, *c.high) if v is not None]
    scale = Scale([0, 1, *sizes])
    _frame(ax, scale, scale, ("exact |gradient|", "computed |gradient|"))
    ax.plot([0, 1], [0, 1], color="#aaaaaa", linewidth=0.7)
    _mark(ax, scale, {"subnormal": FORMATS[lines[0].row.dtype].smallest_normal})
    for line in lines:
        curve, style = line.curve, line.style
        x, low, high = (scale(np.array(v, float)) for v in (curve.x, curve.low, curve.high))
        ax.vlines(x, low, high, style.colour, linewidth=style.width / 2, alpha=0.5)
        ax.plot([*x, *x], [*low, *high], style.marker, color=style.colour, ms=style.width + 0.8)
        _band(ax, scale, line)


def plane(ax: Axes, found: Plane, verdict: str) -> None:
    """A cell is the darker the more of its inputs fail. Dots are on those with typical inputs."""
    shares = np.array(found.failing, float)
    failing = (_tint(_colour(verdict), share) for share in (0.5, 0.75, 1))
    tints = np.array([to_rgb(VERDICT_COLOURS["stable"]), *failing, (1, 1, 1)])
    cells = tints[np.nan_to_num(np.ceil(shares * 0.03).clip(0, 3), nan=4).astype(int)]
    places = [np.linspace(0, 1, len(edges)) for edges in found.edges]
    ax.pcolormesh(*places, cells)
    if found.typical:
        across, up = (np.array(found.typical).T + 0.5) / np.array(shares.shape[::-1])[:, None]
        ax.plot(across, up, "k.", markersize=2.5)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    every = int(0.55 * len(places[0]) / inches(ax)) + 1, len(places[1]) // 8 + 1
    across_ticks, up_ticks = (
        (own[::n].tolist(), [label(x) for x in edges[::n]])
        for own, edges, n in zip(places, found.edges, every, strict=True)
    )
    x_axis(ax, across_ticks, found.axes[0], 0)
    _y_axis(ax, up_ticks, found.axes[1][:26])
