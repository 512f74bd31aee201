"""An audit in a storage format, as a picture of its layers' noise."""

from itertools import pairwise

import numpy as np

from stablab.report import wording
from stablab.report.audit import words
from stablab.report.audit.plot import heading
from stablab.report.canvas import COLOURS, VERDICT_COLOURS, Picture

_MOST_LAYERS, _LONGEST_NAME = 24, 44
_BIT = 6.02  # decibels
_LETTER = 0.066  # inches


def figure(name: str, answer: words.Answer) -> Picture:
    """The worst layers, from the top down."""
    run, rows = answer.runs[0], answer.rows[:_MOST_LAYERS]
    picture, places = heading(name, answer), np.arange(len(rows))
    names = [wording.printable(words.name(row)[-_LONGEST_NAME:]) for row in rows]
    left = 0.35 + _LETTER * max(map(len, names))
    right = 0.3 + _LETTER * max(len(words.outliers(row)) for row in rows)
    height = 0.3 + 0.24 * len(rows)
    ax = picture.panel(left, 0.1, picture.width - left - min(right, 4), height)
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
