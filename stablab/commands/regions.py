"""Where along its axes a function fails."""

from collections.abc import Mapping

import numpy as np

from stablab.evaluation.bins import Bins
from stablab.evaluation.stats import LARGEST_INPUT, ROW_LENGTH
from stablab.formats import Array
from stablab.results.rows import Region, edge_text

_NEAR_THE_END = 0.04  # share of the bins within which a failure counts as reaching the end
_WIDE_GAP = 0.12  # share of the bins that must pass to split a region in two
_DENSE = 0.8  # share of the bins in a region that must fail for the axis to explain it


def find(axes: Mapping[str, Bins], verdict: str) -> list[Region]:
    """The regions of the axes that explain the failures; of those aimed at them, if any do."""
    # Beside other axes, short rows fail too, so length is not the cause.
    wanted = (axis for axis in axes if axis != ROW_LENGTH or len(axes) == 1)
    found = [region for axis in wanted if (region := along(axis, axes[axis], verdict))]
    return [region for region in found if region.axis != LARGEST_INPUT] or found


def share(axes: Mapping[str, Bins], verdict: str) -> list[str]:
    """How many inputs fail, in words, for failures that no axis explains."""
    failed, tried = (
        sum(b[name].sum() for b in axes.values()) for name in (f"count {verdict}", "count")
    )
    return [f"at {failed:,.0f} of {tried:,.0f} inputs"] if failed else []


def runs(fails: Array) -> list[tuple[int, int]]:
    """The first and last bin of each run of failing bins. There are at most three."""
    failing = np.flatnonzero(fails)
    gaps = np.diff(failing)
    splits = np.sort(np.argsort(gaps)[-2:])
    parts = np.split(failing, splits[gaps[splits] > max(_WIDE_GAP * len(fails), 1)] + 1)
    return [(int(part[0]), int(part[-1])) for part in parts if len(part)]


def along(axis: str, bins: Bins, verdict: str) -> Region | None:
    """The spans of an axis that have this verdict, unless they explain nothing."""
    first, last = bins[f"least {verdict}"], bins[f"greatest {verdict}"]
    fails = ~np.isnan(first)
    if not (found := runs(fails)):
        return None
    dense = fails.sum() >= _DENSE * sum(end - start + 1 for start, end in found)
    if axis == LARGEST_INPUT and (not dense or fails.sum() < 3):
        return None
    margin = int(_NEAR_THE_END * len(fails))
    spans: list[tuple[float | None, float | None]] = []
    for start, end in found:
        low, high = float(first[start]), float(last[end])
        from_start, to_end = start <= margin, end >= len(fails) - 1 - margin
        if edge_text(low) == edge_text(high) and (low == 0 or from_start == to_end):
            spans.append((low, high))
        elif from_start and to_end:
            return Region(axis, [(None, None)]) if dense and axis != LARGEST_INPUT else None
        else:
            spans.append((None if from_start else low, None if to_end else high))
    return Region(axis, spans)
