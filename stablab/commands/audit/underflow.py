"""Underflow and loss scales, from counts of values by binary exponent."""

import math
from collections import Counter

from stablab.formats import FLOAT32, Format

_NEGLIGIBLE = 1e-3  # share of gradients
_LARGEST_SHIFT = 24


def share_lost(exponents: Counter[int], fmt: Format, shift: int = 0) -> float | None:
    """The share of the non-zero values that round to zero after scaling by 2**shift."""
    if not exponents:
        return None
    lost = sum(n for e, n in exponents.items() if e + shift < math.log2(fmt.smallest_subnormal))
    return lost / exponents.total()


def room(largest_gradient: float, fmt: Format) -> int:
    """The greatest shift that leaves the largest gradient a factor of 2 below overflow."""
    if fmt.max_exponent >= FLOAT32.max_exponent:  # it loses no more than float32 does
        return 0
    if not largest_gradient:
        return _LARGEST_SHIFT
    fits = math.floor(math.log2(fmt.max) - math.log2(largest_gradient)) - 1
    return max(min(fits, _LARGEST_SHIFT), 0)


def saving_shift(exponents: Counter[int], fmt: Format, most: int) -> int:
    """The least shift that saves as many values as `most` does, but for a negligible share."""
    enough = (share_lost(exponents, fmt, most) or 0) + _NEGLIGIBLE
    return next(n for n in range(most + 1) if (share_lost(exponents, fmt, n) or 0) <= enough)


def median(exponents: Counter[int]) -> float | None:
    """The median size, to within a factor of √2."""
    passed = 0
    for exponent in sorted(exponents):
        passed += exponents[exponent]
        if 2 * passed >= exponents.total():
            return 2.0 ** (exponent - 0.5)
    return None
