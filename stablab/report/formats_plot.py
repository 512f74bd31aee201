"""The formats compared: a lane for each, coloured by its verdict along one axis."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from stablab.formats import FORMATS
from stablab.report import panels, plots, titles, wording
from stablab.report.canvas import GREY, REACH_COLOURS, VERDICT_COLOURS, Picture, wrapped
from stablab.report.panels import RowCurve
from stablab.report.scale import Scale
from stablab.results.result import Result
from stablab.results.rows import Row

_WIDTH, _LEFT, _RIGHT, _LANE = 9.6, 0.95, 2.35, 0.42  # inches
_THICKNESS = 0.42  # of a lane's bar, as a share of the lane
_MOST_TARGETS = 6


def has_formats_to_compare(result: Result) -> bool:
    """Whether the result has verdicts along an axis in several formats."""
    return len(plots.formats(result)) > 1 and plots.SweepCurves(result).has_verdicts


def figure(result: Result) -> Picture:
    sweep, by_target = plots.SweepCurves(result), dict[str, dict[str, list[Row]]]()
    for row in result.results:
        by_target.setdefault(row.target, {}).setdefault(row.dtype, []).append(row)
    chiefs = {k: [titles.chief(rows) for rows in own.values()] for k, own in by_target.items()}
    ranked = sorted(chiefs, key=lambda k: wording.urgency(titles.chief(chiefs[k])), reverse=True)
    lead, worst = ranked[0], titles.chief(chiefs[ranked[0]])
    title = f"{titles.name(lead)} is {titles.across_formats(chiefs[lead])}"
    picture = Picture(
        _WIDTH, title + wording.certification(result.results), f"{titles.finding(worst)}."
    )
    key = {name: Patch(color=colour) for name, colour in VERDICT_COLOURS.items()}
    reaches = {k: REACH_COLOURS[k] for curve in result.curves.error for k in curve.reaches}
    picture.key({**key, **{f"{k} inputs": Patch(color=x) for k, x in reaches.items()}})
    alike = [k for k in ranked if titles.chief(chiefs[k]).verdict == worst.verdict]
    drawn = alike[: 1 if worst.verdict == "stable" else _MOST_TARGETS]
    for target in drawn:
        if len(ranked) > 1:
            picture.depth += 0.08
            words = f"{sweep.styles[target].name}: {titles.across_formats(chiefs[target])}"
            picture.write(words, 10, weight="bold")
        _lanes(picture, sweep, [*by_target[target].values()])
    for target in ranked[len(drawn) :]:
        picture.write(f"{titles.name(target)} is {titles.across_formats(chiefs[target])}.")
    return picture.finish()


def _axis(sweep: plots.SweepCurves, rows: Sequence[Row]) -> str | None:
    """The axis that explains the most of these rows' failures, and that the most of them have."""
    votes = Counter(axis for row in rows for axis in sweep.lines(row))
    for row in rows:
        for axis in [k for k, line in sweep.lines(row).items() if line.region][:1]:
            votes[axis] += len(rows) * (3 if row.verdict == "unstable" else 1)
    return max(votes, key=votes.__getitem__, default=None)


def _lanes(picture: Picture, sweep: plots.SweepCurves, formats: Sequence[Sequence[Row]]) -> None:
    """One target's lanes. Each is of the format's worst row; if it can be, one with a region."""
    if not (axis := _axis(sweep, [titles.chief(own) for own in formats])):
        return

    def shown(own: Sequence[Row]) -> Row:
        alike = [row for row in own if row.verdict == titles.chief(own).verdict]
        return titles.chief([r for r in alike if axis in (x.axis for x in r.regions or ())] or own)

    rows = [shown(own) for own in formats]
    lanes = [sweep.lines(row).get(axis) for row in rows]
    if not (lines := [line for line in lanes if line]):
        return
    x, height = panels.focused(lines), _LANE * (len(rows) + 0.5)
    ax = picture.panel(_LEFT, 0, _WIDTH - _LEFT - _RIGHT, height)
    ax.set(xlim=(panels.LEFT, panels.RIGHT), ylim=(-0.5, len(rows)))
    panels.x_axis(ax, panels.x_ticks(ax, x), axis, -0.5)
    widest = max(lines, key=lambda line: FORMATS[line.row.dtype].bits)
    panels.shade_reaches(ax, x, sweep.with_marks(widest).reaches, (-0.5, -0.14))
    for place, (row, line) in enumerate(zip(rows, lanes, strict=True)):
        bottom = len(rows) - 1 - place + 0.08
        middle, region = bottom + _THICKNESS / 2, line.region if line else None
        ax.text(-0.035, middle, row.dtype.replace("float8_", ""), ha="right", va="center_baseline")
        words = f"{row.quantity}: {titles.fault_in(row, region)}"
        if row.verdict == "stable":
            is_plain = row.max_ulp is not None and not (row.kinds or row.is_large)
            words = f"stable, {wording.ulps(row.max_ulp)} ulps" if is_plain else "stable"
        elif row.where and not region:
            words += f", {row.where[0]}"
        colour = GREY if row.verdict in ("stable", "undecided") else VERDICT_COLOURS[row.verdict]
        ax.text(1.035, middle, "\n".join(wrapped(words, 35, 3)), size=8, color=colour, va="center")
        if line:
            _lane(ax, x, line, bottom)
    picture.depth += height + 0.45


def _lane(ax: Axes, x: Scale, line: RowCurve, bottom: float) -> None:
    """Each bin reaches half way to the next, or to the edge that lies between them."""
    curve, edges = line.curve, line.region.edges if line.region else []
    centres = x(curve.x)
    ends = np.concatenate(
        [centres[:1] - 0.01, (centres[1:] + centres[:-1]) / 2, centres[-1:] + 0.01]
    )
    verdicts = np.full(len(centres), "stable", object)
    verdicts[curve.inaccurate], verdicts[curve.unstable] = "inaccurate", "unstable"
    changes = np.flatnonzero(np.diff(verdicts == line.row.verdict)) + 1
    for place in np.flatnonzero(np.equal(curve.x, 0)):  # whose bin holds nothing else
        ends[place : place + 2] = centres[place] - 0.01, centres[place] + 0.01
    named: list[tuple[float, float]] = []
    for edge in edges:
        if len(changes) and edge and line.region and (edge, edge) not in line.region.spans:
            nearest = changes[np.abs(ends[changes] - x(edge)).argmin()]
            ends[nearest] = np.clip(x(edge), ends[nearest - 1], ends[nearest + 1])
        ax.vlines(x(edge), bottom, bottom + _THICKNESS + 0.06, "black", linewidth=1)
        panels.name_edge(ax, x, edge, bottom + _THICKNESS + 0.02, "black", named)
    colours = [VERDICT_COLOURS[verdict] for verdict in verdicts]
    bars = [*zip(ends[:-1], np.diff(ends), strict=True)]
    ax.broken_barh(bars, (bottom, _THICKNESS), facecolors=colours, antialiased=False)
