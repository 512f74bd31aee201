"""Interval error, gamma and Bessel functions on mpmath's raw numbers."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from mpmath import libmp as mp

from stablab.truth.multiprecision.elementary import (
    ANYTHING,
    GUARD,
    HALF,
    NEAREST,
    ONE,
    TWO,
    ZERO,
    Interval,
    Real,
    add,
    evaluated,
    exp,
    extra_bits,
    give_or_take,
    hull,
    log,
    magnitude,
    padded,
    pi,
    ratio_of,
    rising,
    rounded,
    sub,
    width_of,
)

# Their series take seconds to minutes far beyond these, so enclosures stop narrowing here.
SPECIAL_BITS = 1400
_ERF_BITS = 2800
_LEAST_MAGNITUDE = -(2**40)  # of a probability: below it, its logarithm uses up `GUARD`


def _two_over_root_pi(bits: int) -> Interval:
    return mp.mpi_div((TWO, TWO), mp.mpi_sqrt(pi(bits), bits), bits)


def _erf(x: Real, bits: int) -> Interval:
    if magnitude(x) < -bits:
        return mp.mpi_mul(padded(x, bits), _two_over_root_pi(bits), bits)
    if x[0]:
        return mp.mpi_neg(_erf(mp.mpf_neg(x), bits))
    if magnitude(x) > 1:
        return sub((ONE, ONE), _erfc(x, bits), bits)
    return evaluated(mp.mpf_erf, x, bits)


def _is_far_tail(x: Real, bits: int) -> bool:
    """Whether x² exceeds the precision, so that the asymptotic series reaches it."""
    return not x[0] and 2 * (magnitude(x) - 1) >= (bits + GUARD).bit_length()


def _square(x: Real) -> Interval:
    exact = mp.mpf_mul(x, x)
    return exact, exact


def _erfc(x: Real, bits: int) -> Interval:
    if x[0] or magnitude(x) <= 1:
        return sub((ONE, ONE), _erf(x, bits), bits)
    if _is_far_tail(x, bits):
        return mp.mpi_mul(_erfcx(x, bits), exp(mp.mpi_neg(_square(x)), bits), bits)
    if bits > _ERF_BITS:
        return _falling(_erfc)(rounded((x, x), _ERF_BITS), _ERF_BITS)
    # erfc falls like exp(−x²), which magnifies mpmath's rounding of x² by x².
    longer = bits + GUARD + 2 * int(magnitude(x))
    return padded(mp.mpf_erfc(x, longer, NEAREST), bits)


def _erfcx(x: Real, bits: int) -> Interval:
    if x == mp.finf:
        return ZERO, ONE
    if not _is_far_tail(x, bits):
        return mp.mpi_mul(exp(_square(x), bits), _erfc(x, bits), bits)
    # The series alternates, and its error is below its next term.
    work = bits + GUARD
    ratio = mp.mpi_div(mp.mpi_neg((HALF, HALF)), _square(x), work)
    total, term, odd = (ZERO, ZERO), (ONE, ONE), 1
    while magnitude(term[0]) > -work:
        total = add(total, term, work)
        term = mp.mpi_mul(mp.mpi_mul(term, ratio, work), _integer(odd), work)
        odd += 2
    total = add(total, hull(term, (ZERO, ZERO)), work)
    return mp.mpi_div(total, mp.mpi_mul((x, x), mp.mpi_sqrt(pi(work), work), work), bits)


def _falling(at_point: Callable[[Real, int], Interval]) -> Callable[[Interval, int], Interval]:
    return lambda a, bits: rising(at_point)((a[1], a[0]), bits)


def _ndtri(p: Real, bits: int) -> Interval:
    """Newton's method on log erfc finds it, and the enclosure of erfc then proves it."""
    if p == HALF:
        return ZERO, ZERO
    if mp.mpf_cmp(p, HALF) > 0:
        return mp.mpi_neg(_ndtri(mp.mpf_sub(ONE, p), bits))
    if magnitude(p) < _LEAST_MAGNITUDE:
        return mp.fninf, ZERO
    target, bits = mp.mpf_shift(p, 1), min(bits, SPECIAL_BITS)
    longer = bits + GUARD + extra_bits(mp.mpf_sub(ONE, target, 53))
    context = context_at(longer)
    goal = context.log(context.make_mpf(target))
    z = context.sqrt(-goal) if goal < -1 else -goal
    for _ in range(60):
        tail = context.make_mpf(_erfc(z._mpf_, longer)[0])
        step = (context.log(tail) - goal) * tail * context.sqrt(context.pi) / 2 * context.exp(z * z)
        z += step
        if abs(step) <= context.ldexp(z, -bits - GUARD // 2):
            break
    low, high = padded(z._mpf_, bits)
    if mp.mpf_lt(_erfc(low, longer)[0], target) or mp.mpf_gt(_erfc(high, longer)[1], target):
        return ANYTHING
    return mp.mpi_neg(mp.mpi_mul((low, high), mp.mpi_sqrt((TWO, TWO), bits), bits))


@cache
def context_at(bits: int) -> Any:
    from mpmath import MPContext

    context = MPContext()
    context.prec = bits
    return context


def between_ends(
    at_point: Callable[[Real, int], Interval], a: Interval, bits: int
) -> tuple[Interval, Interval]:
    """A slow special function's hull at the two ends, and the ends that were used."""
    bits = min(bits, SPECIAL_BITS)
    ends = rounded(a, bits)
    first = at_point(ends[0], bits)
    return (first if ends[0] == ends[1] else hull(first, at_point(ends[1], bits))), ends


def lgamma(a: Interval, bits: int) -> Interval:
    def at_point(x: Real, bits: int) -> Interval:
        if x == mp.finf:
            return x, x
        if abs(magnitude(x)) > bits + GUARD:  # the leading term is within the padding
            leading = mp.mpi_neg(log((x, x), bits))
            if magnitude(x) > 0:
                leading = mp.mpi_mul((x, x), sub(log((x, x), bits), (ONE, ONE), bits), bits)
            return padded(leading[0], bits)[0], padded(leading[1], bits)[1]
        return (
            (ZERO, ZERO) if x in (ONE, TWO) else evaluated(mp.mpf_loggamma, x, bits, absolute=True)
        )

    (low, high), ends = between_ends(at_point, a, bits)
    # It is convex, with its minimum of −0.1215 at 1.4616 and a slope below 0.01 near there.
    if mp.mpf_lt(ends[0], mp.from_float(1.462)) and mp.mpf_gt(ends[1], mp.from_float(1.461)):
        width = width_of(ends, bits)
        narrow = magnitude(width) < -10
        low = give_or_take((low, low), width, bits)[0] if narrow else mp.from_float(-0.122)
    return low, high


def polygamma(a: Interval, bits: int, order: int) -> Interval:
    """Monotonic for x > 0. From the asymptotic series, whose error is below its next term."""

    def at_point(x: Real, bits: int) -> Interval:
        if x == mp.finf:
            return (ZERO, ZERO) if order else (x, x)
        work = bits + GUARD
        z, total = (x, x), (ZERO, ZERO)
        while mp.mpf_lt(z[0], mp.from_int(work // 4 + order)):
            total = add(total, mp.mpi_pow_int(z, -order - 1, work), work)
            z = add(z, (ONE, ONE), work)
        power = mp.mpi_pow_int(z, -order, work)
        inverse_square = mp.mpi_pow_int(z, -2, work)
        total = add(total, mp.mpi_mul(mp.mpi_div(power, z, work), (HALF, HALF), work), work)
        leading = mp.mpi_div(power, _integer(order), work) if order else mp.mpi_neg(log(z, work))
        total = add(total, leading, work)
        smallest = magnitude(power[0]) - work
        for k in range(1, work):
            power = mp.mpi_mul(power, inverse_square, work)
            term = mp.mpi_mul(power, _series_coefficient(k, order, work), work)
            if magnitude(term[1]) < smallest:
                break
            total = add(total, term, work)
        total = add(total, hull(term, (ZERO, ZERO)), work)
        return mp.mpi_mul(total, _integer(math.factorial(order) * (-1) ** (order + 1)), bits)

    return between_ends(at_point, a, bits)[0]


def _integer(n: int) -> Interval:
    return mp.from_int(n), mp.from_int(n)


@cache
def _series_coefficient(k: int, order: int, bits: int) -> Interval:
    """B₂ₖ·(2k + order − 1)! / ((2k)!·order!)"""
    top, bottom = mp.bernfrac(2 * k)
    return ratio_of(top * math.comb(2 * k + order - 1, order), bottom * 2 * k, bits)


def scaled_bessel(a: Interval, bits: int, order: int) -> Interval:
    """exp(−|x|)·I(x). It is monotonic beyond ±2, and its slope is at most 1 everywhere."""

    def at_point(x: Real, bits: int) -> Interval:
        if x == ZERO:
            return _integer(1 - order)
        context, size = context_at(bits + GUARD), mp.mpf_abs(x)
        if magnitude(x) > bits + GUARD:  # the leading term is within the padding
            value = padded((1 / context.sqrt(2 * context.pi * context.make_mpf(size)))._mpf_, bits)
        elif magnitude(x) < -bits - GUARD:
            value = padded(mp.mpf_shift(size, -1) if order else ONE, bits)
        else:
            value = padded(context.besseli(order, context.make_mpf(size))._mpf_, bits)
            value = mp.mpi_mul(value, exp(mp.mpi_neg((size, size)), bits), bits)
        return mp.mpi_neg(value) if x[0] and order else value

    value, ends = between_ends(at_point, a, bits)
    if ends[0][0] == ends[1][0] and min(map(magnitude, ends)) > 1:
        return value
    return give_or_take(value, width_of(ends, bits), bits)


FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "erf": rising(_erf),
    "erfc": _falling(_erfc),
    "erfcx": _falling(_erfcx),
    "ndtri": rising(_ndtri),
    "lgamma": lgamma,
    "polygamma": polygamma,
    "i0e": lambda a, bits: scaled_bessel(a, bits, 0),
    "i1e": lambda a, bits: scaled_bessel(a, bits, 1),
}
