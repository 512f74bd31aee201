"""Where along an axis a function fails, in words."""

import numpy as np

from stablab.analysis.bins import Bins

_NEAR_THE_END = 0.04  # share of the bins within which a failure counts as reaching the end
_WIDE_GAP = 0.12  # share of the bins that must pass to split a region in two


def describe(axis: str, bins: Bins, verdict: str) -> str | None:
    """Such as "x ≤ -17.3 or ≥ 11.1". The edges are the outermost failing inputs that were tried."""
    first, last = bins[f"least {verdict}"], bins[f"greatest {verdict}"]
    failing = np.flatnonzero(~np.isnan(first))
    if not len(failing):
        return None
    count, gaps = len(first), np.diff(failing)
    splits = np.sort(np.argsort(gaps)[-2:])
    runs = np.split(failing, splits[gaps[splits] > max(_WIDE_GAP * count, 1)] + 1)
    margin = int(_NEAR_THE_END * count)
    phrases = []
    for run in runs:
        low, high = _short(first[run[0]]), _short(last[run[-1]])
        from_start, to_end = run[0] <= margin, run[-1] >= count - 1 - margin
        if low == high and not (
            len(run) == 1 and (to_end or from_start) and count > 1 and low != "0"
        ):
            phrases.append(f"= {low}")
        elif from_start and to_end:
            return (
                f"any {axis}"
                if len(run) > count / 2
                else f"{axis} from {low} to {high}, here and there"
            )
        elif from_start or to_end:
            phrases.append(f"≤ {high}" if from_start else f"≥ {low}")
        else:
            phrases.append(f"from {low} to {high}")
    return f"{axis} {' or '.join(phrases)}"


def _short(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value + 0.0:.3g}"
