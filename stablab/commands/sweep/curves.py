"""From the bins of the statistics to the few numbers that a plot needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stablab.commands.regions import runs
from stablab.evaluation.bins import Bins
from stablab.evaluation.stats import Stats
from stablab.formats import Array
from stablab.results.result import HARMLESS_ULPS, Curve, ErrorMap, Plane, Reaches
from stablab.results.rows import REACHES, Row

_MOST_POINTS, _COARSE_POINTS = 32, 16
_EVEN_DECADES = 4  # on either side of 1; those beyond get fewer points
_FOCUS = 5  # a bin where the error changes gets this many times the points


@dataclass
class Measured:
    """A row, with what its pictures are made from."""

    row: Row
    stats: Stats
    driver: str = ""  # the axis that was found for it
    plane: Plane | None = None


def curves(measured: Sequence[Measured], use: str, label: str = "") -> list[Curve]:
    """A curve for each axis of each target's values, and of its gradients, in each format."""
    groups: dict[tuple[object, ...], tuple[int, Stats]] = {}
    for place, (row, stats) in enumerate((x.row, x.stats) for x in measured):
        is_apart = use == "error" and row.verdict != "stable"
        group = (place,) if is_apart else (row.target, row.dtype, row.quantity)
        own = {k: b for k, b in stats.bins.items() if k[0] in (use, "reach")}
        groups.setdefault(group, (place, Stats()))[1].merge(Stats(bins=own, marks=stats.marks))
    found = []
    marked: set[tuple[str, str]] = set()
    for place, merged in groups.values():
        row = measured[place].row
        for (own_use, axis), bins in merged.bins.items():
            if own_use != use or not len(bins.keys):
                continue
            edges = [x for region in row.regions or () if region.axis == axis for x in region.edges]
            ranks = _focused(bins, edges) if use == "error" else bins.ranks(_MOST_POINTS)
            found.append(
                curve := _curve(place, axis, bins.grouped(ranks, bins.columns), use, label)
            )
            curve.is_driver = use == "error" and axis == measured[place].driver
            if use == "error" and (row.verdict != "stable" or (row.dtype, axis) not in marked):
                marked.add((row.dtype, axis))
                curve.marks = {k: rounded(x, 6) for k, x in merged.marks.get(axis, {}).items()}
                if ("reach", axis) in merged.bins:
                    curve.reaches = _reaches(merged.bins["reach", axis])
    return found


def _focused(bins: Bins, edges: Sequence[float]) -> Array:
    """Keys that merge few bins where the error changes, and none beside a failure's edge."""
    sizes = np.abs(bins["least x"])
    weights = 1 / np.hypot(_EVEN_DECADES, np.log10(np.where(sizes, sizes, 1e-300)))
    ranks = bins.ranks(_COARSE_POINTS, weights)
    coarse = bins.grouped(ranks, bins.columns)
    decades = np.log10(np.fmax(coarse["greatest y"], HARMLESS_ULPS))
    steps = np.abs(np.diff(decades)) + np.abs(np.diff(np.sign(coarse["count nonfinite"])))
    changes = np.maximum(np.append(steps, 0), np.append(0, steps)).clip(0, 1)
    weights *= 1 + (_FOCUS - 1) * changes[np.searchsorted(coarse.keys, ranks)]
    ranks = bins.ranks(_MOST_POINTS if changes.any() else _COARSE_POINTS, weights)
    starts = [1, len(ranks) - 1]  # of bins that no earlier one is merged with
    for verdict in ("unstable", "inaccurate"):
        for first, last in runs(bins[f"count {verdict}"] > 0):
            starts += [first - 1, first, last + 1, last + 2]
    for place in np.searchsorted(bins["greatest x"], edges):
        starts += [place, place + 1]
    return ranks + np.isin(np.arange(len(ranks)), starts).cumsum()


def _reaches(bins: Bins) -> Reaches:
    """The spans of each reach. The two typical ones are joined if they come near zero."""
    found: Reaches = {}
    for reach in REACHES[:2]:
        ends = zip(bins[f"least {reach}"], bins[f"greatest {reach}"], strict=True)
        spans = [(rounded(low, 2), rounded(high, 2)) for low, high in ends if not np.isnan(low)]
        if reach == "typical" and spans and spans[0][1] < 0 < spans[-1][0]:
            (low, below), (above, high) = spans[0], spans[-1]
            is_joined = above - below < (high - low) / 10
            spans = [(low, high)] if is_joined else spans
        found |= {reach: spans} if spans else {}
    return found


def maps(measured: Sequence[Measured]) -> list[ErrorMap]:
    found = []
    for place, stats in enumerate(x.stats for x in measured):
        if (grid := stats.accuracy.map) and stats.accuracy.relative_error is not None:
            with np.errstate(all="ignore"):
                errors = grid.norms / np.sqrt(grid.counts) / stats.accuracy.size
            cells = [[rounded(x, 2) if np.isfinite(x) else None for x in line] for line in errors]
            found.append(ErrorMap(place, [*grid.shape], grid.cell, cells))
    return found


def _curve(place: int, axis: str, bins: Bins, use: str, label: str) -> Curve:
    def heights(values: Iterable[float]) -> list[float | None]:
        least = 0.005 if use == "error" else 0  # errors are known to a hundredth of an ulp
        return [None if np.isnan(y) else rounded(y, 2) if y >= least else 0.0 for y in values]

    first, last = bins["least x"], bins["greatest x"]
    centres = np.sign(first) * np.sqrt(np.abs(first)) * np.sqrt(np.abs(last))
    curve = Curve(
        row=place,
        axis=axis,
        x=[rounded(x, 3 if len(centres) > 12 else 6) for x in centres],
        high=heights(bins["greatest y"]),
        low=heights(bins["least y"]) if use == "magnitude" else [],
        nonfinite=np.flatnonzero(bins["count nonfinite"]).tolist(),
        label=label,
    )
    if use == "error":
        is_unstable = bins["count unstable"] > 0
        curve.unstable = np.flatnonzero(is_unstable).tolist()
        curve.inaccurate = np.flatnonzero(bins["count inaccurate"] * ~is_unstable).tolist()
    return curve


def rounded(value: float, digits: int) -> float:
    """A number with few digits, so that the result's file stays small."""
    return float(f"{np.clip(value, -1e308, 1e308):.{digits}g}") + 0.0
