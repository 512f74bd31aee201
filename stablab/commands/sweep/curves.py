"""From the bins of the statistics to the few numbers that a plot needs."""

from collections.abc import Iterable, Sequence

import numpy as np

from stablab.evaluation.bins import Bins
from stablab.evaluation.stats import Stats
from stablab.results.result import Curve, ErrorMap
from stablab.results.rows import Row

_MOST_POINTS = 36


def curves(measured: Sequence[tuple[Row, Stats]], use: str, label: str = "") -> list[Curve]:
    """A curve for each axis of each target's values, and of its gradients, in each format."""
    groups: dict[tuple[str, str, str], tuple[int, Stats]] = {}
    for place, (row, stats) in enumerate(measured):
        _, merged = groups.setdefault((row.target, row.dtype, row.quantity), (place, Stats()))
        merged.merge(
            Stats(bins={k: b for k, b in stats.bins.items() if k[0] == use}, marks=stats.marks)
        )
    found = []
    marked: set[tuple[str, str]] = set()
    for (_, dtype, _), (place, merged) in groups.items():
        for (_, axis), bins in merged.bins.items():
            if len(bins.keys):
                found.append(curve := _curve(place, axis, bins.at_most(_MOST_POINTS), use, label))
                if (dtype, axis) not in marked:
                    marked.add((dtype, axis))
                    curve.marks = {k: _short(x, 6) for k, x in merged.marks.get(axis, {}).items()}
    return found


def maps(measured: Sequence[tuple[Row, Stats]]) -> list[ErrorMap]:
    found = []
    for place, (_, stats) in enumerate(measured):
        if (grid := stats.accuracy.map) and stats.accuracy.relative_error is not None:
            with np.errstate(all="ignore"):
                errors = grid.norms / np.sqrt(grid.counts) / stats.accuracy.size
            cells = [[_short(x, 2) if np.isfinite(x) else None for x in line] for line in errors]
            found.append(ErrorMap(place, [*grid.shape], grid.cell, cells))
    return found


def _curve(place: int, axis: str, bins: Bins, use: str, label: str) -> Curve:
    def heights(values: Iterable[float]) -> list[float | None]:
        least = 0.005 if use == "error" else 0  # errors are known to a hundredth of an ulp
        return [None if np.isnan(y) else _short(y, 2) if y >= least else 0 for y in values]

    first, last = bins["least x"], bins["greatest x"]
    centres = np.sign(first) * np.sqrt(np.abs(first)) * np.sqrt(np.abs(last))
    return Curve(
        row=place,
        axis=axis,
        x=[_short(x, 3 if len(centres) > 12 else 6) for x in centres],
        high=heights(bins["greatest y"]),
        low=heights(bins["least y"]) if use == "magnitude" else [],
        nonfinite=np.flatnonzero(bins["count nonfinite"]).tolist(),
        label=label,
    )


def _short(value: float, digits: int) -> float:
    rounded = float(f"{np.clip(value, -1e308, 1e308):.{digits}g}")
    return int(rounded) if abs(rounded) < 1e5 and rounded.is_integer() else rounded
