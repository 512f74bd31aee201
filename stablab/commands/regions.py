"""Where along its axes a function fails, in words."""

from collections.abc import Mapping

import numpy as np

from stablab.evaluation.bins import Bins
from stablab.evaluation.stats import LARGEST_INPUT, ROW_LENGTH

_NEAR_THE_END = 0.04  # share of the bins within which a failure counts as reaching the end
_WIDE_GAP = 0.12  # share of the bins that must pass to split a region in two
_DENSE = 0.8  # share of the bins in a region that must fail for the axis to explain it


def describe(axes: Mapping[str, Bins], verdict: str) -> list[str]:
    """Phrases such as "x ≤ -17.3 or ≥ 11.09", whose edges are the outermost failing inputs tried.

    Where no axis explains the failures, their share is given instead.
    """
    phrases = {axis: _along(axis, bins, verdict) for axis, bins in axes.items()}
    if len(axes) > 1:  # short rows fail too, so length is not the cause
        phrases.pop(ROW_LENGTH, None)
    aimed = [text for axis, text in phrases.items() if text and axis != LARGEST_INPUT]
    if found := aimed or [text for text in phrases.values() if text]:
        return found
    failed, tried = (
        sum(b[name].sum() for b in axes.values()) for name in (f"count {verdict}", "count")
    )
    return [f"at {failed:,.0f} of {tried:,.0f} inputs"] if failed else []


def _along(axis: str, bins: Bins, verdict: str) -> str | None:
    first, last = bins[f"least {verdict}"], bins[f"greatest {verdict}"]
    failing = np.flatnonzero(~np.isnan(first))
    if not len(failing):
        return None
    count, gaps = len(first), np.diff(failing)
    splits = np.sort(np.argsort(gaps)[-2:])
    runs = np.split(failing, splits[gaps[splits] > max(_WIDE_GAP * count, 1)] + 1)
    dense = len(failing) >= _DENSE * sum(run[-1] - run[0] + 1 for run in runs)
    if axis == LARGEST_INPUT and (not dense or len(failing) < 3):
        return None
    margin = int(_NEAR_THE_END * count)
    phrases = []
    for run in runs:
        low, high = _short(first[run[0]]), _short(last[run[-1]])
        from_start, to_end = run[0] <= margin, run[-1] >= count - 1 - margin
        if low == high and (low == "0" or from_start == to_end):
            phrases.append(f"= {low}")
        elif from_start and to_end:
            return f"any {axis}" if dense and axis != LARGEST_INPUT else None
        elif from_start or to_end:
            phrases.append(f"≤ {high}" if from_start else f"≥ {low}")
        else:
            phrases.append(f"from {low} to {high}")
    return f"{axis} {' or '.join(phrases)}"


def _short(value: float) -> str:
    return (
        f"{value:.0f}"
        if 1e3 <= abs(value) < 1e5
        else f"{value + 0.0:.{3 if abs(value) < 1 else 4}g}"
    )
