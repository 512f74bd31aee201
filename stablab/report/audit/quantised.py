"""An audit in a storage format, as a picture of its layers' noise."""

import numpy as np
from matplotlib.figure import Figure

from stablab.report import wording
from stablab.report.audit import words
from stablab.report.plots import COLOURS

_MOST_LAYERS, _LONGEST_NAME = 24, 44
_BIT = 6.02  # decibels


def figure(title: str, answer: words.Answer) -> Figure:
    """The worst layers, from the top down."""
    run, rows = answer.runs[0], answer.rows[:_MOST_LAYERS]
    found = Figure((10.5, 1.9 + 0.24 * len(rows)), dpi=96, layout="constrained")
    ax, places = found.add_subplot(), np.arange(len(rows))
    sides = (
        ("forward", "o", COLOURS[1], [row.product_sqnr for row in rows]),
        ("backward", "s", COLOURS[2], [row.gradient_sqnr for row in rows]),
    )
    expected = float(run.expected_sqnr or 0)
    for label, marker, colour, values in sides:
        decibels = np.array([x if x else np.nan if x is None else 0 for x in values], float)
        ax.plot(decibels.clip(0, expected + 2 * _BIT), places, marker, color=colour, label=label)
    ax.axvline(expected, color="#555555", linestyle=":", label=f"normal data: {expected:.1f} dB")
    ax.axvspan(-1, expected - 2 * _BIT, color=COLOURS[0], alpha=0.15, lw=0, label="unstable")
    ax.axvspan(
        expected - 2 * _BIT, expected - _BIT, color=COLOURS[3], alpha=0.15, label="inaccurate"
    )
    ax.set_yticks(places, [wording.printable(words.name(x)[-_LONGEST_NAME:]) for x in rows], size=8)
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
    found.legend(loc="outside lower center", ncols=5, frameon=False)
    found.suptitle(
        wording.printable(f"{title[-40:]} in {run.dtype}: {answer.headline}"), weight="bold"
    )
    return found
