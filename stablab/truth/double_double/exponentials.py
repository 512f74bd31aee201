"""exp, expm1, log and log1p of balls: a table of 2^(j/4096), then a short series."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double import balls
from stablab.truth.double_double.balls import ball, piecewise, unscaled
from stablab.truth.double_double.error_free import (
    FIXED,
    Pair,
    U,
    from_fixed,
    horner,
    ordered_sum,
    power_of_two,
    two_product,
    two_sum,
)
from stablab.truth.rung import Parts

_TABLE_BITS = 12
_ENTRIES = 2**_TABLE_BITS
# ln 2 = 2·atanh(1/3), and a step is ln 2 / 4096.
_LN2 = sum((2 << FIXED) // (n * 3**n) for n in range(1, FIXED, 2))
_STEP_HI, _STEP_LO = (float(x[0]) for x in from_fixed([_LN2 >> _TABLE_BITS]))
_SERIES_EXPONENT = -13  # the series hold below 2^-13
_LARGEST_POWER = 2.0**35
_EXPM1 = [1 / math.factorial(n) for n in range(2, 8)]
_LOG1P = [(-1) ** (n + 1) / n for n in range(2, 8)]
_ONE = balls.number(1)


@cache
def _table() -> Pair:
    root = 2 << FIXED
    for _ in range(_TABLE_BITS):
        root = math.isqrt(root << FIXED)
    steps = [root] * (_ENTRIES - 1)
    return from_fixed(list(accumulate(steps, lambda x, y: x * y >> FIXED, initial=1 << FIXED)))


def _series(coefficients: list[float], hi: Array, lo: Array) -> tuple[Array, Array, Array]:
    """r ± r²/2 + c₃r³ + … + c₇r⁷ and its error, for |r| ≤ 2^-13 and |c| ≤ 1/3.

    r²/2 is exact. The cubic part is at most |r|³/3 and suffers under 11u: 5u from itself, 3u
    from leaving out `lo`, 2u from the sums that it joins, and far less from truncation. The
    other small terms are below 2u|r| and are rounded three times.
    """
    squared, squared_error = two_product(hi, hi)
    cube = squared * hi
    head, tail = ordered_sum(hi, coefficients[0] * squared)
    small = coefficients[0] * (squared_error + 2 * hi * lo) + lo
    tail += small + cube * horner(coefficients[1:], hi)
    return *ordered_sum(head, tail), np.abs(cube) * (4 * U) + np.abs(hi) * (8 * U * U)


def _steps(count: Array) -> Pair:
    """count·ln 2 / 4096, within 4u² of its size."""
    head, tail = two_product(count, _STEP_HI)
    return head, tail + count * _STEP_LO


def near_zero(a: Parts) -> Parts:
    """Any function that is within x² of x."""
    size = balls.largest(a)
    return ball(a[0], a[1], a[2] + size * size * power_of_two(a[3].clip(-400, 0)), a[3])


def through_zero(function: Callable[[Parts], Parts], a: Parts) -> Parts:
    """A function that is within x² of x, with its relative accuracy however small x is."""
    return piecewise(a[3] < -200, near_zero, function, a)


def _small(coefficients: list[float], a: Parts) -> Parts:
    hi, lo, radius = unscaled(a)
    hi, lo, error = _series(coefficients, hi, lo)
    return ball(hi, lo, error + radius * (1 + 2.0**-12))


def _exp(a: Parts) -> Parts:
    hi, lo, radius = unscaled(a)
    count = np.rint(hi * (1 / _STEP_HI))
    head, tail = _steps(count)
    # hi − head cancels exactly. With tail's own error, lo − tail is within 9u² of head.
    r_hi, r_lo, error = _series(_EXPM1, *two_sum(hi - head, lo - tail))
    radius += np.abs(head) * (9 * U * U)
    index = count.astype(np.int64)
    t_hi, t_lo = (column.take(index & (_ENTRIES - 1)) for column in _table())
    # t + t·r. Unless t is 1, the table and `small` are off by 3u²t at most.
    product, small = two_product(t_hi, r_hi)
    small += t_hi * r_lo + t_lo * r_hi
    head, tail = ordered_sum(t_hi, product)
    tail, lost = two_sum(tail, small + t_lo)
    error += np.abs(lost) + (count != 0) * (3 * U * U)
    # e^ρ − 1 ≤ ρ + ρ² for ρ ≤ 1.
    error = t_hi * error + head * (radius + radius * radius)
    return ball(*ordered_sum(head, tail), error, index >> _TABLE_BITS)


def _far_exp(a: Parts) -> Parts:
    """From zero to a power of two, if the whole ball is negative."""
    hi, lo, radius = unscaled(a)
    top = np.maximum((hi + radius) + lo, -_LARGEST_POWER)
    negative = top < 0
    exponent = np.ceil(np.where(negative, top, 0) * 1.44).astype(np.int64)  # 1.44 < 1/ln 2
    return balls.up_to(np.where(negative, 1.0, np.inf), exponent)


def exp(a: Parts) -> Parts:
    scale = power_of_two(a[3].clip(0, 500))
    near = (np.abs(a[0]) * scale < _LARGEST_POWER) & (a[2] * scale <= 1)
    return piecewise(near, _exp, _far_exp, a)


def expm1(a: Parts) -> Parts:
    small = partial(through_zero, partial(_small, _EXPM1))
    return piecewise(a[3] <= _SERIES_EXPONENT, small, lambda x: balls.sub(exp(x), _ONE), a)


def log(a: Parts) -> Parts:
    # NumPy's log only picks the table's entry t; that hi·t is near 1 is checked below.
    index = np.rint(np.log(np.maximum(a[0], 0.125)) * (-1 / _STEP_HI)).astype(np.int64)
    scale = power_of_two(index >> _TABLE_BITS)
    t_hi, t_lo = (column.take(index & (_ENTRIES - 1)) * scale for column in _table())
    product, small = two_product(a[0], t_hi)
    small += a[0] * t_lo + a[1] * t_hi  # within 10u², and exact if t is a power of two
    r_hi, r_lo = two_sum(product - 1, small)
    usable = np.abs(r_hi) <= 2.0**_SERIES_EXPONENT
    r_hi, r_lo, error = _series(_LOG1P, r_hi, r_lo)
    exponent = np.where(usable, a[3], 0)
    count = ((exponent << _TABLE_BITS) - index).astype(np.float64)
    whole, small = _steps(count)
    head, tail = two_sum(whole, r_hi)
    tail += small + r_lo
    error += (np.abs(whole) + (count != 0)) * (16 * U * U) + a[2] / balls.smallest(a)
    return ball(*ordered_sum(head, tail), np.where(usable, error, np.inf), 0)


def log1p(a: Parts) -> Parts:
    small = partial(through_zero, partial(_small, _LOG1P))
    return piecewise(a[3] <= _SERIES_EXPONENT, small, lambda x: log(balls.add(x, _ONE)), a)
