"""A picture of how far an update's states move, beside how far they should."""

from collections.abc import Sequence

import numpy as np

from stablab.formats import FORMATS
from stablab.report import titles, wording
from stablab.report.canvas import COLOURS, Picture
from stablab.results.result import Movement, Result
from stablab.results.rows import LOST_UPDATE, Row

_PANEL, _MOST_ACROSS, _MOST_PANELS = (3.6, 2.8), 3, 12  # the first in inches
_LEFT, _ABOVE, _BELOW = 0.85, 0.3, 0.5


def figure(result: Result, movements: Sequence[Movement]) -> Picture:
    panels: dict[tuple[str, str], list[Movement]] = {}
    for found in movements:
        panels.setdefault((result.results[found.row].target, found.state), []).append(found)
    count, (_, names) = min(len(panels), _MOST_PANELS), wording.short_names(k for k, _ in panels)
    across, down = min(count, _MOST_ACROSS), -(-count // _MOST_ACROSS)
    width, rows = max(_PANEL[0] * across + 0.25, 5.83), [result.results[x.row] for x in movements]
    picture = Picture(width, _finding(rows), size=13 if across > 1 else 10.5)
    cell = (width - 0.25) / across
    for place, ((target, state), own) in enumerate([*panels.items()][:count]):
        left, top = cell * (place % across) + _LEFT, _PANEL[1] * (place // across) + _ABOVE
        ax = picture.panel(left, top, cell - _LEFT, _PANEL[1] - _ABOVE - _BELOW)
        ax.set_axis_on()
        for n, found in enumerate(own):  # earlier lines are wider, so that equal ones show
            dtype, thickness = result.results[found.row].dtype, 0.8 + 1.2 * (len(own) - n)
            colour, computed = COLOURS[[*FORMATS].index(dtype) % len(COLOURS)], found.computed
            label = dtype + (": NaN or inf" if None in computed else "")
            ax.plot(found.steps, np.array(computed, float), color=colour, lw=thickness, label=label)
        exact = "exact" if own[-1].certified else f"float64, {wording.NOT_CERTIFIED}"
        ax.plot(own[-1].steps, np.array(own[-1].exact, float), "k--", lw=1.2, label=exact)
        title = f"{names[target][-28:]}: {state}" if len(names) > 1 else state
        ax.set(xscale="log", xlabel="steps", ylabel="distance moved / its size")
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.xaxis.set_minor_formatter("")
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_title(wording.printable(title), size=10)
        ax.legend(frameon=False)
    picture.depth += _PANEL[1] * down
    return picture.finish()


def _finding(rows: Sequence[Row]) -> str:
    if lost := [row for row in rows if LOST_UPDATE in row.kinds]:
        formats = [*dict.fromkeys(row.dtype for row in lost)]
        repeated = [row for row in lost if row.witness and row.witness.steps]
        lead = f"Updates are lost in {wording.listed(formats)}"
        if not repeated:
            return lead
        which = f"in {repeated[0].dtype}, " if len(formats) > 1 else ""
        return f"{lead}: {which}{''.join(repeated[0].where[:1])}"
    failing = [row for row in rows if row.witness and row.witness.steps]
    return titles.finding(failing[0]) if failing else "No update is lost"
