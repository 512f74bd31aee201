"""An audit in a storage format, as a picture of its layers' noise."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stablab.report import wording
from stablab.report.audit import words
from stablab.report.audit.plot import heading
from stablab.report.canvas import COLOURS, GREY, VERDICT_COLOURS, Picture
from stablab.results.audit import ModuleRow

_MOST_LAYERS, _LONGEST_NAME = 24, 44
_HEADING: Any = {"size": 8, "color": GREY, "va": "center"}
_BIT = 6.02  # decibels
_LETTER, _BARS = 0.066, 1.7  # inches


def figure(name: str, answer: words.Answer) -> Picture:
    """The worst layers, from the top down."""
    run, rows = answer.runs[0], answer.rows[:_MOST_LAYERS]
    picture, places = heading(name, answer), np.arange(len(rows))
    names = [wording.printable(words.name(row)[-_LONGEST_NAME:]) for row in rows]
    some = f"The first {len(rows)} of" if len(rows) < len(answer.rows) else "All"
    kept = f"; {len(run.kept)} more kept wide" * bool(run.kept)
    picture.write(f"{some} {len(answer.rows)} quantised layers{kept}. {answer.order}", color=GREY)
    left = 0.35 + _LETTER * max(map(len, names))
    right = min(0.3 + _LETTER * max(len(words.outliers(row)) for row in rows), 3.6)
    height = 0.3 + 0.24 * len(rows)
    if answer.has_shares:
        _shares(picture.panel(left, 0.1, _BARS, height), rows, names)
        left, names = left + _BARS + 0.2, []
    ax = picture.panel(left, 0.1, picture.width - left - right, height)
    ax.set_axis_on()
    sides = (
        ("forward", "o", COLOURS[1], [row.product_sqnr for row in rows]),
        ("backward", "s", COLOURS[2], [row.gradient_sqnr for row in rows]),
    )
    expected = float(run.expected_sqnr or 0)
    for label, marker, colour, values in sides:
        decibels = np.array([x if x else np.nan if x is None else 0 for x in values], float)
        ax.plot(decibels.clip(0, expected + 2 * _BIT), places, marker, color=colour, label=label)
    ax.axvline(expected, color="#555555", linestyle=":", label=f"normal data: {expected:.1f} dB")
    bounds = -1, expected - 2 * _BIT, expected - _BIT
    for verdict, span in zip(("unstable", "inaccurate"), pairwise(bounds), strict=True):
        ax.axvspan(*span, color=VERDICT_COLOURS[verdict], alpha=0.25, lw=0, label=verdict)
    ax.set_yticks(places, names, size=8)
    ax.set(xlim=(-1, expected + 2 * _BIT + 1), ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlabel("SQNR of each layer's worst product (dB)")
    ax.grid(axis="y", color="#e8e8e8")
    if any(row.outliers for row in rows):
        ax.text(1.01, 1, "outliers (× the median channel)", transform=ax.transAxes, **_HEADING)
    for place, row in enumerate(rows):
        ax.text(
            1.01,
            place,
            words.outliers(row),
            transform=ax.get_yaxis_transform(),
            size=8,
            va="center",
        )
    picture.depth += height + 0.65
    handles, labels = ax.get_legend_handles_labels()
    picture.key(dict(zip(labels, handles, strict=True)))
    return picture.finish()


def _shares(ax: Axes, rows: Sequence[ModuleRow], names: Sequence[str]) -> None:
    ax.set_axis_on()
    ax.barh(range(len(rows)), [100 * (row.error_share or 0) for row in rows], 0.6, color=GREY)
    ax.set_yticks(range(len(rows)), names, size=8)
    ax.set(ylim=(len(rows) - 0.4, -0.6), xlabel="share of squared error (%)")
