"""A picture of where in each array the error lies, on which a bad tile or edge stands out."""

from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from stablab.formats import FORMATS, Array
from stablab.report import titles, wording
from stablab.report.accuracy import figure as two_digits
from stablab.report.canvas import Picture
from stablab.results.result import ErrorMap, Result

_PANEL, _LEFT, _ABOVE, _BELOW, _BAR = (2.7, 2.6), 0.75, 0.42, 0.5, 1.2  # inches
_MOST_ACROSS, _MOST_DOWN = 5, 6
_LEAST_SPAN = 10  # from the palest colour to the darkest, so that mere noise looks even
_DETAIL = "Where in each array the error lies, on typical inputs."
_STANDS_OUT = 8  # times the median cell's error


def figure(result: Result, maps: Sequence[ErrorMap]) -> Picture:
    """Some maps of one format."""
    rows = [result.results[x.row] for x in maps]
    _, names = wording.short_names(row.target for row in rows)
    labels = [wording.quantity(row, result.results) for row in rows]
    across, down = [*dict.fromkeys(labels)][:_MOST_ACROSS], [*names][:_MOST_DOWN]
    width = max(_PANEL[0] * len(across) + _BAR, 5.83)
    title = _finding(result, maps, names) + wording.certification(rows)
    picture = Picture(width, title, _DETAIL, 13 if len(across) > 1 else 10.5)
    picture.has_gradients = True
    errors = np.concatenate([np.array(x.errors, float).ravel() for x in maps])
    errors = errors[errors > 0] if (errors > 0).any() else np.ones(1)
    low = max(np.quantile(errors, 0.02), errors.max() / 1e6)
    high = max(errors.max(), low * _LEAST_SPAN)
    scale, cell = LogNorm(low, high, clip=True), (width - _BAR) / len(across)
    for found, row, label in zip(maps, rows, labels, strict=True):
        if row.target in down and label in across:
            left, top = cell * across.index(label) + _LEFT, _PANEL[1] * down.index(row.target)
            ax = picture.panel(left, top + _ABOVE, cell - _LEFT, _PANEL[1] - _ABOVE - _BELOW)
            image = _panel(ax, found, scale)
            error = two_digits(row.relative_error or None)
            title = f"{names[row.target][-32:]}\n{label[:20]}: error {error}"
            ax.set_title(wording.printable(title), size=9)
    ax = picture.panel(width - _BAR + 0.25, _ABOVE, 0.14, _PANEL[1] * len(down) - _ABOVE - _BELOW)
    ax.set_axis_on()
    picture.colorbar(image, ax).set_label("RMS error / RMS value; red: NaN, inf", size=8)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter("{x:g}" if high / low < 12 else "")
    picture.depth += _PANEL[1] * len(down)
    return picture.finish()


def _finding(result: Result, maps: Sequence[ErrorMap], names: Mapping[str, str]) -> str:
    """Where the error stands out most from the rest of its array; or that it does nowhere."""

    def excess(found: ErrorMap) -> Array:
        errors = np.nan_to_num(np.array(found.errors, float), nan=np.inf)
        finite = errors[np.isfinite(errors)]
        floor = FORMATS[result.results[found.row].dtype].eps / 8
        return errors / max(np.median(finite) if len(finite) else 0, floor)

    values = [x for x in maps if not result.results[x.row].wrt and excess(x).max() >= _STANDS_OUT]
    found = max(values or maps, key=lambda x: excess(x).max())
    row, ratios = result.results[found.row], excess(found)
    if ratios.max() < _STANDS_OUT:
        worst = max(float(result.results[x.row].relative_error or 0) for x in maps)
        return (
            f"In {row.dtype}, no part of an array stands out: errors are up to {two_digits(worst)}"
        )
    axes = [n for n, length in enumerate(found.shape) if length > 1][-2:]
    cells = np.nonzero(ratios >= max(ratios.max() / 4, _STANDS_OUT))
    parts: list[str] = []
    for axis, own, size in zip(axes[::-1], cells[::-1], found.cell[::-1], strict=False):
        first, last = own.min() * size, min((own.max() + 1) * size, found.shape[axis]) - 1
        if last - first + 1 < found.shape[axis]:
            parts.insert(0, f"{first}{f' to {last}' * bool(last > first)} on axis {axis}")
    where = f"at index {wording.listed(parts)}" if parts else "in scattered places"
    whose = f"the {titles.quantity(row, result.results)} of {titles.name(names[row.target])}"
    if np.isinf(ratios.max()):
        return f"In {row.dtype}, {whose} is NaN or inf {where}"
    return f"In {row.dtype}, {whose} has {wording.ulps(ratios.max())}× its usual error {where}"


def _panel(ax: Axes, found: ErrorMap, scale: LogNorm) -> matplotlib.image.AxesImage:
    errors = np.maximum(np.array(found.errors, float), scale.vmin or 0)
    axes = [n for n, length in enumerate(found.shape) if length > 1]
    height, width = (1, 1, *(found.shape[n] for n in axes))[-2:]
    ax.set_axis_on()
    image = ax.imshow(
        errors,
        matplotlib.colormaps["Blues"].with_extremes(bad="#D50000"),
        scale,
        aspect="auto",
        interpolation="nearest",
        extent=(0, errors.shape[1] * found.cell[1], errors.shape[0] * found.cell[0], 0),
    )
    ax.set(xlim=(0, width), ylim=(height, 0), xlabel=f"index on axis {axes[-1]}")
    ax.set(ylabel=f"index on axis {axes[-2]}") if len(axes) > 1 else ax.set_yticks([])
    for axis, length in ((ax.xaxis, width), (ax.yaxis, height))[: len(axes)]:
        axis.set_ticks(np.unique(np.linspace(0, length, 3 if length > 9999 else 5).astype(int)))
    return image
