"""One picture for each format: error along each sweep, and computed against exact gradients."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from stablab.formats import FORMATS
from stablab.ops import CATALOGUE
from stablab.parallel.pool import map_forked
from stablab.report import wording
from stablab.report.ownership import PLOT_SOFTWARE
from stablab.report.scale import Scale
from stablab.results.result import Curve, Result
from stablab.results.rows import Row

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999", "#F0E442")
_COLOUR_OF_STABLE = "#009E73"
_MARKERS = "osD^vP<>"
_BAND = 1.07, 1.25  # where NaN and inf are drawn, above the scale's 0 to 1
_LETTER = 0.072  # inches, in a tick's label
_LEAST_ULPS = 0.1
_MOST_COLUMNS = 4
_PANEL, _MARGIN = (3.2, 2.65), {"left": 0.85, "below": 0.5, "above": 0.36, "title": 0.6}  # inches
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.titley": 1.0,  # so that no time goes on placing titles, of which there are none
    "text.hinting": "none",
}


@dataclass(frozen=True)
class _Look:
    name: str
    colour: str
    marker: str
    width: float  # earlier lines are wider, so that equal ones show beneath later ones
    lane: float  # its height in the band


def _own_colour(target: str) -> str | None:
    """An implementation in the catalogue has the same one in every plot."""
    op, _, name = target.partition(":")
    if op not in CATALOGUE or name not in CATALOGUE[op].implementations:
        return None
    if name == "stable":
        return _COLOUR_OF_STABLE
    return COLOURS[list(CATALOGUE[op].implementations).index(name) % len(COLOURS)]


def _looks(result: Result) -> dict[str, _Look]:
    _, names = wording.short_names(row.target for row in result.results)
    fixed = {target: _own_colour(target) for target in names}
    spare = [c for c in (*COLOURS[1:], COLOURS[0]) if c not in fixed.values()]
    colours = cycle(spare or COLOURS)
    lanes = np.linspace(*_BAND[::-1], 2 * len(names) + 1)[1::2]
    return {
        target: _Look(
            name,
            fixed[target] or next(colours),
            _MARKERS[place % len(_MARKERS)],
            1.1 + 1.7 * (len(names) - 1 - place) / max(len(names) - 1, 3),
            lanes[place],
        )
        for place, (target, name) in enumerate(names.items())
    }


def _palette(result: Result) -> Image.Image:
    """Greys, and tints of the colours in use. So few colours make a file a third the size."""
    colours = {look.colour for look in _looks(result).values()}
    tints = [
        255 - share * (255 - 255 * np.array(to_rgb(colour)))
        for colour in sorted(colours)
        for share in (1, 0.7, 0.4)
    ]
    greys = [[level] * 3 for level in (255, 240, 228, 190, 150, 100, 50, 0)]
    image = Image.new("P", (1, 1))
    image.putpalette(np.rint([*greys, *tints]).astype(np.uint8).tobytes())
    return image


def pictures(result: Result) -> Iterator[tuple[str, bytes]]:
    """Each format's name, and its PNG."""
    palette, signature = _palette(result), PngInfo()
    signature.add_text("Software", PLOT_SOFTWARE)

    def picture(dtype: str) -> tuple[str, bytes]:
        with matplotlib.rc_context(STYLE):
            canvas = FigureCanvasAgg(_figure(result, dtype))
            canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])
        file = io.BytesIO()
        image.quantize(palette=palette, dither=Image.Dither.NONE).save(
            file, "PNG", pnginfo=signature
        )
        return dtype, file.getvalue()

    dtypes = dict.fromkeys(result.results[curve.row].dtype for curve in result.curves.error)
    return map_forked(picture, list(dtypes))


def _figure(result: Result, dtype: str) -> Figure:
    looks = _looks(result)

    def own(curves: Sequence[Curve]) -> list[tuple[Row, Curve]]:
        return [(result.results[c.row], c) for c in curves if result.results[c.row].dtype == dtype]

    errors, magnitudes = own(result.curves.error), own(result.curves.magnitude)
    measures = {
        f"{name} error (ulps)": [(row, curve) for row, curve in errors if row.quantity == name]
        for name in ("value", "gradient")
    }
    for row, curve in own(result.curves.diagnostic):
        measures.setdefault(curve.label, []).append((row, curve))
    sweeps = list(dict.fromkeys(curve.axis for _, curve in errors))
    targets = list(dict.fromkeys(row.target for row, _ in magnitudes))
    measures = {label: curves for label, curves in measures.items() if curves}

    # A single target with few sweeps fits on one line.
    panels = [(label, sweep) for label in measures for sweep in sweeps]
    in_one_line = len(panels) + len(targets) <= 3
    across = (
        len(panels) + len(targets)
        if in_one_line
        else max(len(sweeps), min(len(targets), _MOST_COLUMNS))
    )
    places = [(0, n) if in_one_line else divmod(n, len(sweeps)) for n in range(len(panels))]
    first = len(panels) if in_one_line else len(measures) * across
    places += [divmod(first + n, across) for n in range(len(targets))]
    figure, axes = _grid(
        places, widths=[across / sum(r == row for r, _ in places) for row, _ in places]
    )

    for ax, (label, sweep) in zip(axes, panels, strict=False):
        marks = {k: x for _, c in errors if c.axis == sweep for k, x in c.marks.items()}
        _along_sweep(ax, label, sweep, measures[label], looks, marks)
    for ax, target in zip(axes[len(panels) :], targets, strict=True):
        _against_exact(ax, dtype, target, magnitudes, looks[target])
    _heading(figure, result, dtype, looks)
    return figure


def _grid(places: Sequence[tuple[int, int]], widths: Sequence[float]) -> tuple[Figure, list[Axes]]:
    """Laid out by hand, since automatic layout takes longer than drawing."""
    across, down = max(c for _, c in places) + 1, max(r for r, _ in places) + 1
    stretch = max(2 / across, 1)
    width, height = _PANEL[0] * across * stretch + 0.2, _PANEL[1] * down + _MARGIN["title"]
    figure = Figure((width, height), dpi=96)
    axes = []
    for (row, column), share in zip(places, widths, strict=True):
        cell = _PANEL[0] * stretch * share
        box = (
            (column * cell + _MARGIN["left"]) / width,
            ((down - 1 - row) * _PANEL[1] + _MARGIN["below"]) / height,
            (cell - _MARGIN["left"]) / width,
            (_PANEL[1] - _MARGIN["below"] - _MARGIN["above"]) / height,
        )
        axes.append(figure.add_axes(box))
    return figure, axes


def _heading(figure: Figure, result: Result, dtype: str, looks: dict[str, _Look]) -> None:
    title = result.name or wording.short_names(looks)[0]
    width, height = figure.get_size_inches()
    left = _MARGIN["left"] / width
    figure.text(
        left,
        1 - 0.3 / height,
        wording.printable(f"{title[:70]}: {dtype}{wording.certification(result.results)}"),
        size=13,
        weight="bold",
    )
    undefined = [row for row in result.results if row.dtype == dtype and row.undefined]
    if row := max(undefined, key=lambda row: row.undefined_share, default=None):
        words = f"{looks[row.target].name[:30]} is {row.describe_undefined()}"
        figure.text(1 - 0.2 / width, 1 - 0.3 / height, wording.printable(words), ha="right")
    handles, labels = [], []
    for target, look in looks.items():
        rows = [row for row in result.results if (row.target, row.dtype) == (target, dtype)]
        handles.append(Line2D([], [], color=look.colour, marker=look.marker, markersize=4, lw=2))
        verdict = max(rows, key=wording.severity).verdict if rows else "skipped"
        labels.append(wording.printable(f"{look.name}: {verdict}"))
    figure.legend(
        handles,
        labels,
        loc="upper left",
        bbox_to_anchor=(left - 0.1 / width, 1 - 0.36 / height),
        ncols=max(int(width // 2.2), 1),
        frameon=False,
        labelspacing=0.1,
        columnspacing=1.2,
    )


def _inches(ax: Axes) -> float:
    return ax.bbox.width / ax.figure.dpi


def _frame(ax: Axes, x: Scale, y: Scale, x_label: str, y_label: str) -> None:
    inches = _inches(ax)
    left, right, bottom = -0.04, 1.04, -0.05
    ax.set(xlim=(left, right), ylim=(bottom, _BAND[1]))
    places, labels = y.ticks(0.14)
    across, up = (
        x.ticks(0.1 / inches, _LETTER / inches),
        ([*places, sum(_BAND) / 2], [*labels, "NaN, inf"]),
    )
    # Matplotlib's own ticks would take as long as all the rest of the picture.
    ax.set_axis_off()
    wide, high = 0.03 / inches, 0.02  # of a tick
    strokes = [[(left, _BAND[1]), (left, bottom), (right, bottom)]]
    for place, words in zip(*across, strict=True):
        strokes.append([(place, bottom), (place, bottom - high)])
        ax.text(place, bottom - 2 * high, words, size=8, ha="center", va="top")
    for place, words in zip(*up, strict=True):
        strokes.append([(left, place), (left - wide, place)])
        ax.text(left - 2 * wide, place, words, size=8, ha="right", va="center_baseline")
    lines = LineCollection(strokes, colors="black", linewidths=0.6, clip_on=False)
    ax.add_collection(lines, autolim=False)
    ax.hlines(places, left, right, "#e8e8e8", linewidth=0.6, zorder=0)
    ax.axhspan(*_BAND, color="#f0f0f0", zorder=0)
    ax.text(0.5, -0.2, wording.printable(x_label), transform=ax.transAxes, ha="center", va="center")
    beside = -max(0.5, 0.17 + _LETTER * max(map(len, labels), default=0)) / inches
    ax.text(beside, 0.42, y_label, transform=ax.transAxes, ha="center", va="center", rotation=90)


def _band(ax: Axes, x: Scale, curve: Curve, look: _Look) -> None:
    if lost := [curve.x[place] for place in curve.nonfinite]:
        ax.plot(x(lost), [look.lane] * len(lost), look.marker, color=look.colour, markersize=3.2)


def _along_sweep(
    ax: Axes,
    label: str,
    sweep: str,
    all_curves: Sequence[tuple[Row, Curve]],
    looks: dict[str, _Look],
    marks: Mapping[str, float],
) -> None:
    """The largest finite value in each bin. All sweeps of a measure share the vertical scale."""
    heights = [high for _, curve in all_curves for high in curve.high if high]
    in_ulps = label.endswith("(ulps)")
    least = _LEAST_ULPS if in_ulps else min(heights, default=1)
    y = Scale(np.geomspace(least, max([*heights, 100 if in_ulps else 10 * least]), 9))
    curves = [(row, curve) for row, curve in all_curves if curve.axis == sweep]
    x = Scale(value for _, curve in curves for value in curve.x)
    _frame(ax, x, y, sweep, label)
    for row, curve in curves:
        look = looks[row.target]
        high = y(np.maximum(np.array(curve.high, float), least))
        breaks = np.flatnonzero(np.diff(np.sign(curve.x))) + 1  # no line runs to or across zero
        points = (np.insert(values, breaks, np.nan) for values in (x(curve.x), high))
        ax.plot(*points, color=look.colour, lw=look.width, marker=look.marker, ms=look.width + 1.2)
        _band(ax, x, curve, look)
    _mark(ax, x, marks)


def _mark(ax: Axes, x: Scale, marks: Mapping[str, float]) -> None:
    """Dotted lines, named on two levels. Where names would collide, the later line is left out."""
    levels: list[list[tuple[float, float]]] = [[], []]  # the centre and half width of each label
    for name, value in marks.items():
        if not x.covers(value):
            continue
        words = name + (f" {value:.3g}" if value and not name[-1].isdigit() else "")
        place, half = float(x(value)), 0.024 * len(words) / _inches(ax)
        centre = float(np.clip(place, half - 0.1, 1.06 - half))
        for level, labels in enumerate(levels):
            if all(abs(centre - other) > half + reach for other, reach in labels):
                labels.append((centre, half))
                ax.axvline(place, color="#555555", linestyle=":", linewidth=0.9)
                height = _BAND[1] + 0.03 + 0.1 * level
                ax.text(centre, height, words, size=7, ha="center", color="#333333")
                break


def _against_exact(
    ax: Axes, dtype: str, target: str, all_curves: Sequence[tuple[Row, Curve]], look: _Look
) -> None:
    """The least and greatest computed size for each exact one. The diagonal is right."""
    sizes = [v for _, c in all_curves for v in (*c.x, *c.low, *c.high) if v is not None]
    scale = Scale([0, 1, *sizes])
    name = look.name if len(look.name) <= 22 else f"…{look.name[-21:]}"
    whose = f": {name}" * any(row.target != target for row, _ in all_curves)
    _frame(ax, scale, scale, f"exact |gradient|{whose}", "computed |gradient|")
    ax.plot([0, 1], [0, 1], color="#999999", linewidth=0.7)
    _mark(ax, scale, {"smallest normal": FORMATS[dtype].smallest_normal})
    for curve in (curve for row, curve in all_curves if row.target == target):
        x, low, high = (scale(np.array(v, float)) for v in (curve.x, curve.low, curve.high))
        ax.vlines(x, low, high, look.colour, linewidth=1, alpha=0.45)
        ax.plot([*x, *x], [*low, *high], look.marker, color=look.colour, markersize=2.4)
        _band(ax, scale, curve, look)
