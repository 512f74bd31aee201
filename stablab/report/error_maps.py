"""A picture of where in each array the error lies, on which a bad tile or edge stands out."""

import io
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from stablab.report import wording
from stablab.report.accuracy import figure as two_digits
from stablab.report.ownership import PLOT_SOFTWARE
from stablab.report.plots import STYLE
from stablab.results.result import ErrorMap, Result

_PANEL = 2.7, 2.5  # inches
_MOST_ACROSS, _MOST_DOWN = 5, 6
_LEAST_SPAN = 10  # from the palest colour to the darkest, so that mere noise looks even


def pictures(result: Result) -> Iterator[tuple[str, bytes]]:
    """For each format that has maps, the picture's name and its PNG."""
    for dtype in dict.fromkeys(result.results[x.row].dtype for x in result.curves.maps):
        with matplotlib.rc_context(STYLE):
            figure = _figure(
                result, [x for x in result.curves.maps if result.results[x.row].dtype == dtype]
            )
            figure.savefig(file := io.BytesIO(), format="png", metadata={"Software": PLOT_SOFTWARE})
        yield f"{dtype}-map", file.getvalue()


def _figure(result: Result, maps: Sequence[ErrorMap]) -> Figure:
    rows = [result.results[x.row] for x in maps]
    _, names = wording.short_names(row.target for row in rows)
    labels = [wording.quantity(row, result.results) for row in rows]
    across, down = [*dict.fromkeys(labels)][:_MOST_ACROSS], [*names][:_MOST_DOWN]
    size = _PANEL[0] * max(len(across), 2) + 1, _PANEL[1] * len(down) + 0.5
    figure = Figure(size, dpi=96, layout="constrained")
    axes = figure.subplots(len(down), len(across), squeeze=False)
    errors = np.concatenate([np.array(x.errors, float).ravel() for x in maps])
    errors = errors[errors > 0] if (errors > 0).any() else np.ones(1)
    low = max(np.quantile(errors, 0.02), errors.max() / 1e6)
    scale = LogNorm(low, max(errors.max(), low * _LEAST_SPAN), clip=True)
    for ax in axes.flat:
        ax.set_visible(False)
    for found, row, label in zip(maps, rows, labels, strict=True):
        if row.target in down and label in across:
            ax = axes[down.index(row.target), across.index(label)]
            image = _panel(ax, found, scale)
            error = two_digits(row.relative_error or None)
            title = f"{names[row.target][-32:]}\n{label[:20]}: error {error}"
            ax.set_title(wording.printable(title), size=9)
    bar = figure.colorbar(image, ax=axes, shrink=0.8, aspect=12 * len(down) + 8)
    bar.set_label("RMS error / RMS value; red: NaN, inf")
    bar.ax.yaxis.set_major_formatter("{x:g}")
    bar.ax.yaxis.set_minor_formatter("{x:g}" if scale.vmax / low < 12 else "")  # type: ignore[operator]
    heading = f"Where the error lies, on typical inputs: {rows[0].dtype}"
    figure.suptitle(
        heading + wording.certification(rows, f"\n{wording.NOT_CERTIFIED}"), size=13, weight="bold"
    )
    return figure


def _panel(ax: Axes, found: ErrorMap, scale: LogNorm) -> matplotlib.image.AxesImage:
    errors = np.maximum(np.array(found.errors, float), scale.vmin or 0)
    axes = [n for n, length in enumerate(found.shape) if length > 1]
    height, width = (1, 1, *(found.shape[n] for n in axes))[-2:]
    ax.set_visible(True)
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
