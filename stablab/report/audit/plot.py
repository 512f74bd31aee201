"""Range by depth: each module's values and gradients, against the format's limits."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from stablab.formats import FORMATS
from stablab.report import wording
from stablab.report.audit import words
from stablab.report.canvas import VERDICT_COLOURS, Picture
from stablab.report.scale import Scale
from stablab.results.audit import Run

_FORWARD, _BACKWARD = "#0072B2", "#CC79A7"
_FAILS, _WARNS = VERDICT_COLOURS["unstable"], VERDICT_COLOURS["inaccurate"]
_BAND = 1.08, 1.2  # where NaN and inf are drawn, above the scale's 0 to 1
_MOST_NAMES = 30
_LONGEST_NAME = 26
_WIDTH, _LEFT, _RIGHT, _PANEL, _GAP = 10.5, 0.9, 1.3, 2.7, 0.35  # inches


def heading(name: str, answer: words.Answer) -> Picture:
    """An empty picture under the audit's finding in one format."""
    title = f"{answer.dtype}: {answer.headline}"
    if answer.is_quantised and answer.chief:
        title += f", and the output error is {words.ending(answer.runs[0], gradients=False)}"
    detail = f" {answer.explanation}." if answer.chief else ""
    return Picture(_WIDTH, title, f"Audit of {name[-50:]}.{detail}")


def figure(name: str, answer: words.Answer) -> Picture:
    modules, named = [row.module for row in answer.rows], _named(answer)
    picture = heading(name, answer)
    key = {
        "values, median to largest": Line2D([], [], color=_FORWARD, marker="o", ms=4),
        "gradients": Line2D([], [], color=_BACKWARD, marker="s", ms=4),
        "unstable": Line2D([], [], color=_FAILS, lw=8, alpha=0.25),
        "inaccurate": Line2D([], [], color=_WARNS, lw=8, alpha=0.25),
    }
    picture.key(key)
    for run in answer.runs:
        ax = picture.panel(_LEFT, _GAP - 0.1, _WIDTH - _LEFT - _RIGHT, _PANEL)
        picture.depth += _PANEL + _GAP
        ax.set_axis_on()
        _panel(ax, run, modules, _scale(answer))
        labels = list(named.values()) if run is answer.runs[-1] else []
        ax.set_xticks(
            list(named), labels, rotation=55, ha="right", rotation_mode="anchor", size=7.5
        )
        for place, label in zip(named, ax.get_xticklabels(), strict=False):
            if answer.rows[place] is answer.chief:
                label.set(weight="bold", color=_FAILS)
    picture.depth += 0.25 + 0.048 * max(map(len, named.values()))
    picture.label(_WIDTH / 2, 0, "modules, in order of execution", ha="center")
    return picture.finish()


def _named(answer: words.Answer) -> dict[int, str]:
    """The places that get a name: those with findings first, then others where there is room."""
    rows, chosen = answer.rows, list[int]()
    for place in sorted(
        range(len(rows)), key=lambda n: (rows[n] is not answer.chief, rows[n].verdict == "stable")
    ):
        if all(abs(place - other) >= len(rows) / _MOST_NAMES for other in chosen):
            chosen.append(place)
    names = {place: wording.printable(words.name(rows[place])) for place in sorted(chosen)}
    return {
        n: s if len(s) <= _LONGEST_NAME else f"…{s[1 - _LONGEST_NAME :]}" for n, s in names.items()
    }


def _scale(answer: words.Answer) -> Scale:
    fmt = FORMATS[answer.dtype]
    sizes = [
        size
        for run in answer.runs
        for r in run.results
        for size in (r.max_value, r.max_gradient, r.median_value, r.median_gradient)
        if size
    ]
    return Scale(np.geomspace(min([*sizes, fmt.smallest_subnormal]), max([*sizes, fmt.max]), 9))


def _panel(ax: Axes, run: Run, modules: Sequence[str], y: Scale) -> None:
    fmt, size = FORMATS[run.dtype], float(np.clip(300 / len(modules), 2, 5))
    ax.set(xlim=(-0.7, len(modules) - 0.3), ylim=(-0.05, _BAND[1]), ylabel="magnitude")
    places, labels = y.ticks(0.07)
    ax.set_yticks([*places, sum(_BAND) / 2], [*labels, "NaN, inf"])
    ax.tick_params(length=2, pad=1.5, labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    ax.axhspan(*_BAND, color="#f0f0f0", zorder=0)
    ax.set_title(f"{run.mode}: {run.verdict}", loc="left", size=10, pad=3)
    limits = (
        (fmt.max, f"overflow {words.number(fmt.max)}", "center"),
        (fmt.smallest_normal, "subnormal", "bottom"),
        (fmt.smallest_subnormal, f"least {words.number(fmt.smallest_subnormal)}", "top"),
    )
    for limit, label, side in limits:
        ax.axhline(float(y(limit)), color="#555555", linestyle=":", linewidth=0.9)
        ax.text(1.01, float(y(limit)), label, transform=ax.get_yaxis_transform(), size=8, va=side)
    depth = {module: place for place, module in enumerate(modules)}
    rows = [row for row in run.results if row.module in depth]
    forward = [(r.module, r.median_value, r.max_value) for r in rows]
    backward = [(r.module, r.median_gradient, r.max_gradient) for r in rows]
    for ranges, shift, colour, marker in (
        (forward, -0.15, _FORWARD, "o"),
        (backward, 0.15, _BACKWARD, "s"),
    ):
        if drawn := [
            (depth[m] + shift, min(low or top, top), top) for m, low, top in ranges if top
        ]:
            x, low, top = zip(*drawn, strict=True)
            ax.vlines(x, y(low), y(top), colour, linewidth=size / 3, alpha=0.55)
            ax.plot(x, y(top), marker, color=colour, markersize=size)
    for row in rows:
        place, colour = depth[row.module], _FAILS if row.verdict == "unstable" else _WARNS
        if row.verdict != "stable":
            ax.axvspan(place - 0.5, place + 0.5, color=colour, alpha=0.25, lw=0, zorder=0)
        if row.nonfinite:
            ax.plot(place, sum(_BAND) / 2, "x", color="black", markersize=5)
