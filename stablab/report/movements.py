"""A picture of how far an update's states move, beside how far they should."""

import io
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from stablab.formats import FORMATS
from stablab.report import wording
from stablab.report.ownership import PLOT_SOFTWARE
from stablab.report.plots import COLOURS, STYLE
from stablab.results.result import Movement, Result
from stablab.results.rows import LOST_UPDATE

NAME = "drift"
_PANEL, _MOST_ACROSS, _MOST_PANELS = (3.6, 2.8), 3, 12  # the first in inches


def pictures(result: Result) -> Iterator[tuple[str, bytes]]:
    if result.curves.movements:
        with matplotlib.rc_context(STYLE):
            _figure(result).savefig(file := io.BytesIO(), metadata={"Software": PLOT_SOFTWARE})
        yield NAME, file.getvalue()


def _figure(result: Result) -> Figure:
    panels: dict[tuple[str, str], list[Movement]] = {}
    for found in result.curves.movements:
        panels.setdefault((result.results[found.row].target, found.state), []).append(found)
    count, (_, names) = min(len(panels), _MOST_PANELS), wording.short_names(k for k, _ in panels)
    across, down = min(count, _MOST_ACROSS), -(-count // _MOST_ACROSS)
    size = _PANEL[0] * max(across, 1.8), _PANEL[1] * down + 0.5
    figure = Figure(size, dpi=96, layout="constrained")
    for place, ((target, state), own) in enumerate([*panels.items()][:count]):
        ax = figure.add_subplot(down, across, place + 1)
        for n, found in enumerate(own):  # earlier lines are wider, so that equal ones show
            dtype, width = result.results[found.row].dtype, 1.5 * (len(own) - n)
            colour, computed = COLOURS[[*FORMATS].index(dtype) % len(COLOURS)], found.computed
            label = dtype + ": NaN or inf" * (None in computed)
            ax.plot(found.steps, np.array(computed, float), color=colour, lw=width, label=label)
        exact = "exact" if own[-1].certified else f"float64, {wording.NOT_CERTIFIED}"
        ax.plot(own[-1].steps, np.array(own[-1].exact, float), "k--", lw=1.2, label=exact)
        title = f"{names[target][-28:]}: {state}" if len(names) > 1 else state
        ax.set(xscale="log", xlabel="steps", ylabel="distance moved / size of the state")
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.xaxis.set_minor_formatter("")
        ax.set_title(wording.printable(title), size=10)
        ax.legend(frameon=False)
    lost = dict.fromkeys(row.dtype for row in result.results if LOST_UPDATE in row.kinds)
    finding = f"Updates are lost in {' and '.join(lost)}" if lost else "No update is lost"
    figure.suptitle(finding, size=13, weight="bold")
    return figure
