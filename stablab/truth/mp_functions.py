"""Interval functions on mpmath's raw numbers, at any precision.

`mpmath.iv` is not used: its elementary functions can miss the true value. Here mpmath's
arithmetic is trusted to round in the direction asked. Any other function is evaluated with
`GUARD` extra bits, of which it may lose half, and padded outward.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from mpmath import libmp as mp

Real: TypeAlias = tuple[int, int, int, int]  # sign, mantissa, exponent, bits of the mantissa
Interval: TypeAlias = tuple[Real, Real]

DOWN, UP, NEAREST = mp.round_floor, mp.round_ceiling, mp.round_nearest
ZERO, ONE, MINUS_ONE, HALF, TWO = mp.fzero, mp.fone, mp.fnone, mp.fhalf, mp.ftwo
ANYTHING: Interval = (mp.fninf, mp.finf)

GUARD = 40
# mpmath hangs, or GMP aborts, on arguments with many more bits before the point than this.
LARGEST_MAGNITUDE = 2200
# The series behind gamma and Bessel functions take minutes to set up far beyond this.
SPECIAL_BITS = 1400


def magnitude(x: Real) -> float:
    """The n with 2ⁿ⁻¹ ≤ |x| < 2ⁿ, as an int of any size; ±inf for infinity and zero."""
    if x[1]:
        return x[2] + x[3]
    return -math.inf if x == ZERO else math.inf


def smaller(x: Real, y: Real) -> Real:
    return x if mp.mpf_cmp(x, y) <= 0 else y


def larger(x: Real, y: Real) -> Real:
    return x if mp.mpf_cmp(x, y) >= 0 else y


def _padded(value: Real, bits: int, absolute: bool = False) -> Interval:
    size = max(magnitude(value), 0) if absolute else magnitude(value)
    if size == -math.inf:
        return value, value
    pad = (0, mp.MPZ_ONE, size - bits - GUARD // 2, 1)
    longest = bits + GUARD  # mpf_add rounds reliably only with operands that fit the precision
    value = mp.mpf_pos(value, longest, NEAREST)
    return (
        mp.mpf_pos(mp.mpf_sub(value, pad, longest, DOWN), bits, DOWN),
        mp.mpf_pos(mp.mpf_add(value, pad, longest, UP), bits, UP),
    )


def _call(function: Callable[..., Real], x: Real, bits: int, absolute: bool = False) -> Interval:
    return _padded(function(x, bits + GUARD, NEAREST), bits, absolute)


def _rising(at_point: Callable[[Real, int], Interval]) -> Callable[[Interval, int], Interval]:
    def over(a: Interval, bits: int) -> Interval:
        first = at_point(a[0], bits)
        return first if a[0] == a[1] else (first[0], at_point(a[1], bits)[1])

    return over


def _exp(x: Real, bits: int) -> Interval:
    size = magnitude(x)
    if size == -math.inf:
        return ONE, ONE
    if size < -bits - GUARD:
        return _padded(ONE, bits)
    if size > LARGEST_MAGNITUDE:
        bound = 1 << LARGEST_MAGNITUDE
        return (ZERO, mp.mpf_shift(ONE, -bound)) if x[0] else (mp.mpf_shift(ONE, bound), mp.finf)
    return _call(mp.mpf_exp, x, bits)


def _extra_bits(x: Real) -> int:
    """The bits that cancel when 1 is added to or taken from a number of this size."""
    return 8 + (-int(magnitude(x)) if magnitude(x) < 0 else 0)


def _expm1(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits - GUARD:
        return _padded(x, bits)
    longer = bits + _extra_bits(x)
    low, high = mp.mpi_sub(_exp(x, longer), (ONE, ONE), longer)
    return mp.mpf_pos(low, bits, DOWN), mp.mpf_pos(high, bits, UP)


def _log(x: Real, bits: int) -> Interval:
    if x == mp.finf:
        return ZERO, x
    size = magnitude(x)
    if size in (0, 1):
        return _call(mp.mpf_log, x, bits)
    # Split off the exponent: mpmath mistakes numbers just above 1/4 for ones near 1.
    fraction = mp.mpf_log(mp.mpf_shift(x, -size), bits + GUARD, NEAREST)
    octaves = mp.mpf_mul_int(mp.mpf_ln2(bits + GUARD), size, bits + GUARD)
    return _padded(mp.mpf_add(fraction, octaves, bits + GUARD), bits)


def _log1p(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits - GUARD:
        return _padded(x, bits)
    longer = bits + _extra_bits(x)
    low, high = log(mp.mpi_add((x, x), (ONE, ONE), longer), longer)
    return mp.mpf_pos(low, bits, DOWN), mp.mpf_pos(high, bits, UP)


def _atan(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits:
        return _padded(x, bits)
    if magnitude(x) > bits + GUARD:
        quarter_turn = mp.mpf_shift(mp.mpf_pi(bits + GUARD), -1)
        return _padded(mp.mpf_neg(quarter_turn) if x[0] else quarter_turn, bits)
    return _call(mp.mpf_atan, x, bits)


def _wave(function: Callable[..., Real], at_zero: Real) -> Callable[[Interval, int], Interval]:
    """The slope is at most 1, so the value at one end is within the width of every other."""

    def over(a: Interval, bits: int) -> Interval:
        if max(magnitude(a[0]), magnitude(a[1])) > 8 * LARGEST_MAGNITUDE:
            return MINUS_ONE, ONE
        if a[0] == ZERO:
            value = at_zero, at_zero
        elif magnitude(a[0]) < -bits:
            value = _padded(a[0] if at_zero == ZERO else at_zero, bits)
        else:
            value = _call(function, a[0], bits)
        width = mp.mpf_sub(a[1], a[0], bits, UP)
        low, high = mp.mpi_add(value, (mp.mpf_neg(width), width), bits)
        return larger(low, MINUS_ONE), smaller(high, ONE)

    return over


def _two_over_root_pi(bits: int) -> Interval:
    return mp.mpi_div((TWO, TWO), mp.mpi_sqrt(pi(bits), bits), bits)


def _erf(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits:
        return mp.mpi_mul(_padded(x, bits), _two_over_root_pi(bits), bits)
    if x[0]:
        return mp.mpi_neg(_erf(mp.mpf_neg(x), bits))
    if magnitude(x) > 1:
        return mp.mpi_sub((ONE, ONE), _erfc(x, bits), bits)
    return _call(mp.mpf_erf, x, bits)


def _erfc(x: Real, bits: int) -> Interval:
    if x[0] or magnitude(x) <= 1:
        return mp.mpi_sub((ONE, ONE), _erf(x, bits), bits)
    if magnitude(x) > LARGEST_MAGNITUDE // 2:
        return ZERO, mp.mpf_shift(ONE, -(1 << LARGEST_MAGNITUDE))
    # erfc falls like exp(−x²), which magnifies mpmath's rounding of x² by x².
    longer = bits + GUARD + 2 * int(magnitude(x))
    return _padded(mp.mpf_erfc(x, longer, NEAREST), bits)


def _ndtri(p: Real, bits: int) -> Interval:
    """Newton's method on log erfc finds it, and the enclosure of erfc then proves it."""
    if p == HALF:
        return ZERO, ZERO
    if mp.mpf_cmp(p, HALF) > 0:
        return mp.mpi_neg(_ndtri(mp.mpf_sub(ONE, p), bits))
    if magnitude(p) < -(2**40):
        return mp.fninf, ZERO
    target = mp.mpf_shift(p, 1)
    longer = bits + GUARD + _extra_bits(mp.mpf_sub(ONE, target, 53))
    context = _context(longer)
    goal = context.log(context.make_mpf(target))
    z = context.sqrt(-goal) if goal < -1 else -goal
    for _ in range(60):
        tail = context.make_mpf(_erfc(z._mpf_, longer)[0])
        step = (context.log(tail) - goal) * tail * context.sqrt(context.pi) / 2 * context.exp(z * z)
        z += step
        if abs(step) <= context.ldexp(z, -bits - GUARD // 2):
            break
    low, high = _padded(z._mpf_, bits)
    if mp.mpf_lt(_erfc(low, longer)[0], target) or mp.mpf_gt(_erfc(high, longer)[1], target):
        return ANYTHING
    return mp.mpi_neg(mp.mpi_mul((low, high), mp.mpi_sqrt((TWO, TWO), bits), bits))


@cache
def _context(bits: int) -> Any:
    from mpmath import MPContext

    context = MPContext()
    context.prec = bits
    return context


def _between_ends(
    at_point: Callable[[Real, int], Interval], a: Interval, bits: int
) -> tuple[Interval, Interval]:
    """A slow special function's hull at the two ends, and the ends that were used."""
    bits = min(bits, SPECIAL_BITS)
    ends = mp.mpf_pos(a[0], bits, DOWN), mp.mpf_pos(a[1], bits, UP)
    if any(x != ZERO and abs(magnitude(x)) > LARGEST_MAGNITUDE for x in ends):
        return ANYTHING, ends
    first = at_point(ends[0], bits)
    return (first if ends[0] == ends[1] else hull(first, at_point(ends[1], bits))), ends


def lgamma(a: Interval, bits: int) -> Interval:
    def at_point(x: Real, bits: int) -> Interval:
        return (ZERO, ZERO) if x in (ONE, TWO) else _call(mp.mpf_loggamma, x, bits, absolute=True)

    (low, high), (first, last) = _between_ends(at_point, a, bits)
    # It is convex, with its minimum of −0.1215 at 1.4616 and a slope below 0.01 near there.
    if mp.mpf_lt(first, mp.from_float(1.462)) and mp.mpf_gt(last, mp.from_float(1.461)):
        width = mp.mpf_sub(last, first, bits, UP)
        low = (
            mp.mpf_sub(low, width, bits, DOWN) if magnitude(width) < -10 else mp.from_float(-0.122)
        )
    return low, high


def polygamma(a: Interval, bits: int, order: int) -> Interval:
    """Monotonic for x > 0. From the asymptotic series, whose error is below its next term."""

    def at_point(x: Real, bits: int) -> Interval:
        work = bits + GUARD
        z, total = (x, x), (ZERO, ZERO)
        while mp.mpf_lt(z[0], mp.from_int(work // 4 + order)):
            total = mp.mpi_add(total, mp.mpi_pow_int(z, -order - 1, work), work)
            z = mp.mpi_add(z, (ONE, ONE), work)
        power = mp.mpi_pow_int(z, -order, work)
        inverse_square = mp.mpi_pow_int(z, -2, work)
        total = mp.mpi_add(total, mp.mpi_mul(mp.mpi_div(power, z, work), (HALF, HALF), work), work)
        leading = mp.mpi_div(power, _integer(order), work) if order else mp.mpi_neg(log(z, work))
        total = mp.mpi_add(total, leading, work)
        smallest = magnitude(power[0]) - work
        for k in range(1, work):
            power = mp.mpi_mul(power, inverse_square, work)
            term = mp.mpi_mul(power, _series_coefficient(k, order, work), work)
            if magnitude(term[1]) < smallest:
                break
            total = mp.mpi_add(total, term, work)
        total = mp.mpi_add(total, hull(term, (ZERO, ZERO)), work)
        return mp.mpi_mul(total, _integer(math.factorial(order) * (-1) ** (order + 1)), bits)

    return _between_ends(at_point, a, bits)[0]


def _integer(n: int) -> Interval:
    return mp.from_int(n), mp.from_int(n)


@cache
def _series_coefficient(k: int, order: int, bits: int) -> Interval:
    """B₂ₖ·(2k + order − 1)! / ((2k)!·order!)"""
    top, bottom = mp.bernfrac(2 * k)
    top, bottom = top * math.comb(2 * k + order - 1, order), bottom * 2 * k
    return mp.from_rational(top, bottom, bits, DOWN), mp.from_rational(top, bottom, bits, UP)


def scaled_bessel(a: Interval, bits: int, order: int) -> Interval:
    """exp(−|x|)·I(x). Its slope is at most 1, so one end's value bounds the rest."""

    def at_point(x: Real, bits: int) -> Interval:
        if x == ZERO:
            return _integer(1 - order)
        context = _context(bits + GUARD)
        size = mp.mpf_abs(x)
        value = _padded(context.besseli(order, context.make_mpf(size))._mpf_, bits)
        value = mp.mpi_mul(value, _exp(mp.mpf_neg(size), bits), bits)
        return mp.mpi_neg(value) if x[0] and order else value

    value, ends = _between_ends(at_point, a, bits)
    width = mp.mpf_sub(ends[1], ends[0], bits, UP)
    return mp.mpi_add(value, (mp.mpf_neg(width), width), bits)


def floor(a: Interval, bits: int) -> Interval:
    def at_point(x: Real) -> Real:
        if magnitude(x) < 0:
            return MINUS_ONE if x[0] else ZERO
        return x if not x[1] or x[2] >= 0 else mp.mpf_floor(x)

    return at_point(a[0]), at_point(a[1])


def hull(a: Interval, b: Interval) -> Interval:
    return smaller(a[0], b[0]), larger(a[1], b[1])


def pi(bits: int) -> Interval:
    return _padded(mp.mpf_pi(bits + GUARD), bits)


log = _rising(_log)

FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "add": mp.mpi_add,
    "sub": mp.mpi_sub,
    "mul": mp.mpi_mul,
    "div": mp.mpi_div,
    "neg": mp.mpi_neg,
    "abs": mp.mpi_abs,
    "square": lambda a, bits: mp.mpi_pow_int(a, 2, bits),
    "sqrt": mp.mpi_sqrt,
    "floor": floor,
    "maximum": lambda a, b, bits: (larger(a[0], b[0]), larger(a[1], b[1])),
    "minimum": lambda a, b, bits: (smaller(a[0], b[0]), smaller(a[1], b[1])),
    "exp": _rising(_exp),
    "expm1": _rising(_expm1),
    "log": log,
    "log1p": _rising(_log1p),
    "sin": _wave(mp.mpf_sin, ZERO),
    "cos": _wave(mp.mpf_cos, ONE),
    "atan": _rising(_atan),
    "erf": _rising(_erf),
    "erfc": lambda a, bits: _rising(lambda x, n: _erfc(mp.mpf_neg(x), n))(mp.mpi_neg(a), bits),
    "ndtri": _rising(_ndtri),
    "lgamma": lgamma,
    "polygamma": polygamma,
    "i0e": lambda a, bits: scaled_bessel(a, bits, 0),
    "i1e": lambda a, bits: scaled_bessel(a, bits, 1),
}
