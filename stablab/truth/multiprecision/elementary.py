"""Interval functions on mpmath's raw numbers, at any precision.

`mpmath.iv` is not used: its elementary functions can miss the true value. Here mpmath's
arithmetic is trusted to round in the direction asked, but sums must go through `add` and `sub`.
Any other function is evaluated with `GUARD` extra bits, of which it may lose half, and padded.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from mpmath import libmp as mp

Real: TypeAlias = tuple[int, int, int, int]  # sign, mantissa, exponent, bits of the mantissa
Interval: TypeAlias = tuple[Real, Real]

DOWN, UP, NEAREST = mp.round_floor, mp.round_ceiling, mp.round_nearest
ZERO, ONE, MINUS_ONE, HALF, TWO = mp.fzero, mp.fone, mp.fnone, mp.fhalf, mp.ftwo
ANYTHING: Interval = (mp.fninf, mp.finf)

GUARD = 40
ROUGH_BITS = 30  # for widths and bounds, whose own digits hardly matter
# mpmath hangs, or GMP aborts, on arguments with many more bits before the point than this.
LARGEST_MAGNITUDE = 2200
_LARGEST_ANGLE = 8 * LARGEST_MAGNITUDE  # a magnitude too: reducing it takes as many bits of π
_MAX_ROOTS = 4  # a power with no more bits after the point than this is taken by square roots


def magnitude(x: Real) -> float:
    """The n with 2ⁿ⁻¹ ≤ |x| < 2ⁿ, as an int of any size; ±inf for infinity and zero."""
    if x[1]:
        return x[2] + x[3]
    return -math.inf if x == ZERO else math.inf


def smaller(x: Real, y: Real) -> Real:
    return x if mp.mpf_cmp(x, y) <= 0 else y


def larger(x: Real, y: Real) -> Real:
    return x if mp.mpf_cmp(x, y) >= 0 else y


def rounded(a: Interval, bits: int) -> Interval:
    return mp.mpf_pos(a[0], bits, DOWN), mp.mpf_pos(a[1], bits, UP)


def _summing(combine: Callable[..., Interval]) -> Callable[[Interval, Interval, int], Interval]:
    """mpmath only nudges an operand by a far smaller one. That can round the wrong way if the
    larger has more bits than the precision, so such sums are taken at its length first."""

    def over(a: Interval, b: Interval, bits: int) -> Interval:
        longest = max(a[0][3], a[1][3], b[0][3], b[1][3])
        return combine(a, b, bits) if longest <= bits else rounded(combine(a, b, longest), bits)

    return over


add, sub = _summing(mp.mpi_add), _summing(mp.mpi_sub)


def width_of(a: Interval, bits: int) -> Real:
    return sub(a, a, bits)[1]


def give_or_take(a: Interval, reach: Real, bits: int) -> Interval:
    return add(a, (mp.mpf_neg(reach), reach), bits)


def ratio_of(top: int, bottom: int, bits: int) -> Interval:
    return mp.from_rational(top, bottom, bits, DOWN), mp.from_rational(top, bottom, bits, UP)


def padded(value: Real, bits: int, absolute: bool = False) -> Interval:
    size = max(magnitude(value), 0) if absolute else magnitude(value)
    if size == -math.inf:
        return value, value
    pad = (0, mp.MPZ_ONE, int(size) - bits - GUARD // 2, 1)
    longest = max(bits, value[3])  # as in `add`, which would slow this hot path
    low, high = mp.mpf_sub(value, pad, longest, DOWN), mp.mpf_add(value, pad, longest, UP)
    return rounded((low, high), bits)


def evaluated(
    function: Callable[..., Real], x: Real, bits: int, absolute: bool = False
) -> Interval:
    return padded(function(x, bits + GUARD, NEAREST), bits, absolute)


def rising(at_point: Callable[[Real, int], Interval]) -> Callable[[Interval, int], Interval]:
    def over(a: Interval, bits: int) -> Interval:
        first = at_point(a[0], bits)
        return first if a[0] == a[1] else (first[0], at_point(a[1], bits)[1])

    return over


def _exp(x: Real, bits: int) -> Interval:
    size = magnitude(x)
    if size == -math.inf:
        return ONE, ONE
    if size < -bits - GUARD:
        return padded(ONE, bits)
    if size > LARGEST_MAGNITUDE:
        bound = 1 << LARGEST_MAGNITUDE
        return (ZERO, mp.mpf_shift(ONE, -bound)) if x[0] else (mp.mpf_shift(ONE, bound), mp.finf)
    if size > 16:  # mpmath would raise e to a whole number by squaring, once for each bit
        longer = bits + GUARD + int(size) + x[3]
        octaves = int(mp.to_int(mp.mpf_div(x, mp.mpf_ln2(longer), longer)))  # never an mpz
        rest = mp.mpf_sub(x, mp.mpf_mul_int(mp.mpf_ln2(longer), octaves, longer), longer)
        value = mp.mpf_exp(mp.mpf_pos(rest, bits + GUARD), bits + GUARD, NEAREST)
        return padded(mp.mpf_shift(value, octaves), bits)
    return evaluated(mp.mpf_exp, x, bits)


def extra_bits(x: Real) -> int:
    """The bits that cancel when 1 is added to or taken from x, and a few for the roundings."""
    return 8 + (-int(magnitude(x)) if magnitude(x) < 0 else 0)


def _expm1(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits - GUARD:
        return padded(x, bits)
    longer = bits + extra_bits(x)
    return sub(_exp(x, longer), (ONE, ONE), bits)


def _log(x: Real, bits: int) -> Interval:
    if x == mp.finf:
        return ZERO, x
    size = magnitude(x)
    if size in (0, 1):
        return evaluated(mp.mpf_log, x, bits)
    # Split off the exponent: mpmath mistakes numbers just above 1/4 for ones near 1.
    fraction = mp.mpf_log(mp.mpf_shift(x, -size), bits + GUARD, NEAREST)
    octaves = mp.mpf_mul_int(mp.mpf_ln2(bits + GUARD), size, bits + GUARD)
    return padded(mp.mpf_add(fraction, octaves, bits + GUARD), bits)


def _log1p(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits - GUARD:
        return padded(x, bits)
    longer = bits + extra_bits(x)
    return rounded(log(add((x, x), (ONE, ONE), longer), longer), bits)


def _atan(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits:
        return padded(x, bits)
    if magnitude(x) > bits + GUARD:
        quarter_turn = mp.mpf_shift(mp.mpf_pi(bits + GUARD), -1)
        return padded(mp.mpf_neg(quarter_turn) if x[0] else quarter_turn, bits)
    return evaluated(mp.mpf_atan, x, bits)


def _wave(function: Callable[..., Real], at_zero: Real) -> Callable[[Interval, int], Interval]:
    """The slope is at most 1, so the value at one end is within the width of every other."""

    def over(a: Interval, bits: int) -> Interval:
        if max(magnitude(a[0]), magnitude(a[1])) > _LARGEST_ANGLE:
            return MINUS_ONE, ONE
        if a[0] == ZERO:
            value = at_zero, at_zero
        elif magnitude(a[0]) < -bits:
            value = padded(a[0] if at_zero == ZERO else at_zero, bits)
        else:
            value = evaluated(function, a[0], bits)
        low, high = give_or_take(value, width_of(a, bits), bits)
        return larger(low, MINUS_ONE), smaller(high, ONE)

    return over


def _mul(a: Interval, b: Interval, bits: int) -> Interval:
    # An infinite end only says that the size is unknown, so zero times it is zero.
    return (ZERO, ZERO) if (ZERO, ZERO) in (a, b) else mp.mpi_mul(a, b, bits)


def power(a: Interval, b: Interval, bits: int) -> Interval:
    """Of a positive base. Exact where roots and products give a result that fits."""
    if a[0][0] or a[0] == ZERO:
        return ANYTHING
    sign, mantissa, exponent, _ = b[0]
    if b[0] == b[1] and exponent >= -_MAX_ROOTS and magnitude(b[0]) <= 16:
        for _ in range(-exponent):
            a = mp.mpi_sqrt(a, bits + GUARD)
        whole = int(mantissa) << max(exponent, 0)
        return rounded(mp.mpi_pow_int(a, -whole if sign else whole, bits), bits)
    return exp(_mul(b, log(a, bits), bits), bits)


def _logarithm(base: int, x: Real, bits: int) -> Interval:
    """Exact at the base's whole powers. The exponent is the only candidate, as 10ⁿ = 5ⁿ·2ⁿ."""
    _, mantissa, exponent, length = x
    odd_part = base // 2
    if mantissa == 1 == odd_part or (0 <= exponent < length and mantissa == odd_part**exponent):
        return ratio_of(exponent, 1, bits)
    return mp.mpi_div(_log(x, bits), _log(mp.from_int(base), bits), bits)


def _cbrt(x: Real, bits: int) -> Interval:
    if not x[1]:
        return x, x
    if x[0]:
        return mp.mpi_neg(_cbrt(mp.mpf_neg(x), bits))
    octaves = int(magnitude(x)) // 3
    reduced = mp.mpf_shift(x, -3 * octaves)
    root = mp.mpf_shift(mp.mpf_cbrt(reduced, bits + GUARD, NEAREST), octaves)
    short = mp.mpf_pos(root, bits, NEAREST)
    return (
        (short, short) if mp.mpf_mul(mp.mpf_mul(short, short), short) == x else padded(root, bits)
    )


def floor(a: Interval, bits: int) -> Interval:
    def at_point(x: Real) -> Real:
        if magnitude(x) < 0:
            return MINUS_ONE if x[0] else ZERO
        return x if not x[1] or x[2] >= 0 else mp.mpf_floor(x)

    return at_point(a[0]), at_point(a[1])


def hull(a: Interval, b: Interval) -> Interval:
    return smaller(a[0], b[0]), larger(a[1], b[1])


def pi(bits: int) -> Interval:
    return padded(mp.mpf_pi(bits + GUARD), bits)


exp, log = rising(_exp), rising(_log)

FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "add": add,
    "sub": sub,
    "mul": _mul,
    "div": mp.mpi_div,
    "neg": mp.mpi_neg,
    "abs": mp.mpi_abs,
    "square": lambda a, bits: mp.mpi_pow_int(a, 2, bits),
    "sqrt": mp.mpi_sqrt,
    "floor": floor,
    "maximum": lambda a, b, bits: (larger(a[0], b[0]), larger(a[1], b[1])),
    "minimum": lambda a, b, bits: (smaller(a[0], b[0]), smaller(a[1], b[1])),
    "exp": exp,
    "expm1": rising(_expm1),
    "log": log,
    "log1p": rising(_log1p),
    "sin": _wave(mp.mpf_sin, ZERO),
    "cos": _wave(mp.mpf_cos, ONE),
    "atan": rising(_atan),
    "cbrt": rising(_cbrt),
    "exp2": lambda a, bits: power((TWO, TWO), a, bits),
    "log2": rising(partial(_logarithm, 2)),
    "log10": rising(partial(_logarithm, 10)),
    "pow": power,
}
