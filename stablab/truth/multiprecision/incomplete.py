"""The incomplete gamma and beta functions and Hurwitz's zeta, from series with bounded tails.

Each is, up to gamma functions, an integral or a sum of exponentials of a parameter. Its logarithm
is therefore convex in that parameter, and the slope lies between two difference quotients.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce
from typing import TypeAlias

from mpmath import libmp as mp

from stablab.truth.multiprecision.elementary import (
    ANYTHING,
    DOWN,
    GUARD,
    HALF,
    LARGEST_MAGNITUDE,
    ONE,
    ROUGH_BITS,
    UP,
    ZERO,
    Interval,
    Real,
    add,
    exp,
    hull,
    larger,
    log,
    magnitude,
    power,
    ratio_of,
    rounded,
    smaller,
    sub,
)
from stablab.truth.multiprecision.special import SPECIAL_BITS, lgamma, polygamma

Tails: TypeAlias = tuple[Interval, Interval]  # the shares of the integral below x and above it

_MAX_TERMS = 12_000
_NONE: Interval = (ZERO, ZERO)
_ALL: Interval = (ONE, ONE)
_UNIT: Interval = (ZERO, ONE)


def _fraction(x: Real) -> Fraction:
    return Fraction(*map(int, mp.to_rational(x)))


def _series(
    top: tuple[Fraction, Fraction], bottom: tuple[Fraction, Fraction], bits: int
) -> Interval:
    """1 + r₀ + r₀r₁ + …, for rₖ = (top₀ + k·top₁)/(bottom₀ + k·bottom₁), in fixed point.

    The ratios are monotonic, so the rest from any term is below a geometric series. For the
    divergent series of Γ(a, x) the same bound holds, by its integral.
    """
    scale = math.lcm(*(x.denominator for x in (*top, *bottom)))
    p, dp, q, dq = (int(x * scale) for x in (*top, *bottom))
    term, error, total, total_error = 1 << (bits + GUARD), 0, 0, 0
    for _ in range(_MAX_TERMS):
        if (abs(term) < 1 << GUARD // 2 and p < q) or p <= -q:
            break
        total, total_error = total + term, total_error + error
        term, error = term * p // q, error * abs(p) // q + 2
        p, q = p + dp, q + dq
    ratio = max(Fraction(p, q), Fraction(dp, dq) if dq else 0, 0)
    if ratio >= 1:
        return ZERO, mp.finf
    total_error += math.ceil((abs(term) + error) / (1 - Fraction(ratio)))
    low, high = max(total - total_error, 0), total + total_error
    return mp.from_man_exp(low, -bits - GUARD), mp.from_man_exp(high, -bits - GUARD)


def _tails(logarithms: list[Interval], series: Interval, bits: int) -> Tails:
    """The share exp(Σ logarithms)·series, and the rest."""
    factor = exp(reduce(lambda x, y: add(x, y, bits), logarithms), bits)
    if mp.finf in (factor[1], series[1]):
        return _UNIT, _UNIT
    low, high = mp.mpi_mul(factor, series, bits)
    share = low, smaller(high, ONE)
    return share, sub(_ALL, share, bits)


def _log_power(base: Interval, exponent: Real, bits: int) -> Interval:
    return mp.mpi_mul((exponent, exponent), log(base, bits), bits)


def _working_bits(bits: int, *points: Real) -> int | None:
    """More, for the large logarithms that cancel. None for numbers too extreme to spell out."""
    sizes = [magnitude(x) for x in points]
    if max(map(abs, sizes)) > LARGEST_MAGNITUDE or any(x[0] for x in points):
        return None
    return min(bits + GUARD // 2 + int(max(*sizes, 0)), SPECIAL_BITS)


def _gamma_tails(a: Real, x: Real, bits: int) -> Tails:
    if x == ZERO:
        return _NONE, _ALL
    if (work := _working_bits(bits, a, x)) is None:
        return _UNIT, _UNIT
    order, point, one, zero = _fraction(a), _fraction(x), Fraction(1), Fraction(0)
    density = [_log_power((x, x), a, work), mp.mpi_neg((x, x)), mp.mpi_neg(lgamma((a, a), work))]
    if point > order + 1:
        series = _series((order - 1, -one), (point, zero), work)
        if magnitude(mp.mpi_delta(series, ROUGH_BITS)) < -bits or point > _MAX_TERMS:
            return _tails([*density, mp.mpi_neg(log((x, x), work))], series, work)[::-1]
    series = _series((point, zero), (order + 1, one), work)
    return _tails([*density, mp.mpi_neg(log((a, a), work))], series, work)


def _beta_tails(a: Real, b: Real, x: Real, bits: int) -> Tails:
    if x in (ZERO, ONE):
        return (_NONE, _ALL) if x == ZERO else (_ALL, _NONE)
    if (work := _working_bits(bits, a, b, x)) is None:
        return _UNIT, _UNIT
    p, q, point = map(_fraction, (a, b, x))
    below, above = (x, x), sub(_ALL, (x, x), work)
    # The smaller tail has no cancellation, but near its far end the other's series is far shorter.
    upper = point * (p + q + 2) > p + 1
    distance, exponent = (point, q) if upper else (1 - point, p)
    upper ^= 8 * distance < 1 and distance * exponent < bits // 2
    logarithms = [
        _log_power(below, a, work),
        _log_power(above, b, work),
        lgamma(add((a, a), (b, b), work), work),
        *(mp.mpi_neg(lgamma((y, y), work)) for y in (a, b)),
        mp.mpi_neg(log((b, b) if upper else (a, a), work)),
    ]
    own, point = (q, 1 - point) if upper else (p, point)
    series = _series(((p + q) * point, point), (own + 1, Fraction(1)), work)
    tails = _tails(logarithms, series, work)
    return tails[::-1] if upper else tails


def _between(at: Callable[..., Tails], least: list[Real], most: list[Real], bits: int) -> Tails:
    """From the corners at which the lower tail is least and greatest."""
    first = at(*least, bits)
    last = first if least == most else at(*most, bits)
    return (first[0][0], last[0][1]), (last[1][0], first[1][1])


def gamma_tails(a: Interval, x: Interval, bits: int) -> Tails:
    bits = min(bits, SPECIAL_BITS)
    a, x = rounded(a, bits), rounded(x, bits)
    return _between(_gamma_tails, [a[1], x[0]], [a[0], x[1]], bits)


def beta_tails(a: Interval, b: Interval, x: Interval, bits: int) -> Tails:
    bits = min(bits, SPECIAL_BITS)
    a, b, x = rounded(a, bits), rounded(b, bits), rounded(x, bits)
    if mp.mpf_gt(x[1], ONE):
        return _UNIT, _UNIT
    return _between(_beta_tails, [a[1], b[0], x[0]], [a[0], b[1], x[1]], bits)


@cache
def _bernoulli_share(k: int, bits: int) -> Interval:
    """B₂ₖ/(2k)!"""
    top, bottom = mp.bernfrac(2 * k)
    return ratio_of(top, bottom * math.factorial(2 * k), bits)


def zeta(s: Interval, q: Interval, bits: int) -> Interval:
    """By Euler and Maclaurin. z⁻ˢ is completely monotonic, so the error is below the next term."""
    if mp.mpf_le(s[0], ONE) or mp.mpf_le(q[0], ZERO) or mp.finf in (s[1], q[1]):
        return ANYTHING
    work = min(bits, SPECIAL_BITS) + GUARD
    s, z, total = rounded(s, work), rounded(q, work), _NONE
    far = mp.mpf_add(s[1], mp.from_int(work // 4), ROUGH_BITS, UP)
    for taken in range(2 * work + 1):
        term = power(z, mp.mpi_neg(s), work)
        integral = mp.mpi_div(mp.mpi_mul(term, z, work), sub(s, _ALL, work), work)
        if mp.mpf_ge(z[0], far):
            break
        rest = term[0], add(term, integral, work)[1]
        hopeless = term[1] == mp.finf or magnitude(term[1]) > magnitude(term[0]) + 1
        if hopeless or taken == 2 * work or magnitude(rest[1]) < magnitude(total[0]) - work:
            return add(total, rest, work)
        total, z = add(total, term, work), add(z, _ALL, work)
    total = add(add(total, integral, work), mp.mpi_mul(term, (HALF, HALF), work), work)
    derivative, factor = term, s
    for k in range(1, work):
        for _ in range(1 if k == 1 else 2):
            derivative = mp.mpi_div(mp.mpi_mul(derivative, factor, work), z, work)
            factor = add(factor, _ALL, work)
        step = mp.mpi_mul(derivative, _bernoulli_share(k, work), work)
        if max(map(magnitude, step)) < magnitude(total[1]) - work or k == work - 1:
            break
        total = add(total, step, work)
    return add(total, hull(step, _NONE), work)


def _slope(
    function: Callable[[Interval], Interval],
    a: Interval,
    room: Real,
    shifts: list[tuple[Interval, int]],
    bits: int,
) -> Interval:
    """The derivative of a function that is log-convex once multiplied by Π Γ(a + shift)^sign.

    `room` is the distance from `a` down to the edge of the domain.
    """
    value, bits = function(a), min(bits, SPECIAL_BITS)
    if value == _NONE:  # at the end of an integral, for every `a`
        return value
    if mp.mpf_le(value[0], ZERO) or mp.mpf_le(room, ZERO) or mp.finf in (value[1], a[1]):
        return ANYTHING

    def with_gammas(
        total: Interval, of: Callable[..., Interval], at: Interval, way: int
    ) -> Interval:
        for shift, sign in shifts:
            combine = add if sign * way > 0 else sub
            total = combine(total, of(add(at, shift, bits), bits), bits)
        return total

    def convex(at: Interval, found: Interval) -> Interval:
        if mp.mpf_le(found[0], ZERO):
            return ANYTHING
        return with_gammas(log(rounded(found, bits), bits), lgamma, at, 1)

    here = convex(a, value)
    known_bits = min(max(-magnitude(mp.mpi_delta(here, ROUGH_BITS)), 8), bits)
    step = mp.mpf_shift(ONE, int(magnitude(room) - known_bits // 2))
    quotients = []
    for signed in ((mp.mpf_neg(step),) * 2, (step, step)):
        there = add(a, signed, bits)
        if mp.mpf_le(there[0], ZERO):
            return ANYTHING
        rise = sub(convex(there, function(there)), here, bits)
        quotients.append(mp.mpi_div(rise, signed, bits))
    rate = with_gammas(hull(*quotients), lambda at, bits: polygamma(at, bits, 0), a, -1)
    return mp.mpi_mul(value, rate, bits)


def _lower_tail_slope(
    tails: Callable[[Interval], Tails], a: Interval, shifts: list[tuple[Interval, int]], bits: int
) -> Interval:
    """From the smaller tail, which is known to more digits."""
    if mp.mpf_le(a[0], ZERO) or max(abs(magnitude(end)) for end in a) > LARGEST_MAGNITUDE:
        return ANYTHING
    tails = cache(tails)
    upper = mp.mpf_gt(tails(a)[0][0], HALF)
    slope = _slope(lambda at: tails(at)[upper], a, a[0], shifts, bits)
    return mp.mpi_neg(slope) if upper else slope


def _gammainc_slope(a: Interval, x: Interval, bits: int) -> Interval:
    return _lower_tail_slope(lambda at: gamma_tails(at, x, bits), a, [(_NONE, 1)], bits)


def _betainc_slope(a: Interval, b: Interval, x: Interval, bits: int) -> Interval:
    if mp.mpf_le(b[0], ZERO):
        return ANYTHING
    return _lower_tail_slope(lambda at: beta_tails(at, b, x, bits), a, [(_NONE, 1), (b, -1)], bits)


def _zeta_slope(s: Interval, q: Interval, bits: int) -> Interval:
    room = larger(mp.mpf_sub(s[0], ONE, ROUGH_BITS, DOWN), ZERO)
    return _slope(lambda at: zeta(at, q, bits), s, room, [], bits)


FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "gammainc": lambda a, x, bits: gamma_tails(a, x, bits)[0],
    "gammaincc": lambda a, x, bits: gamma_tails(a, x, bits)[1],
    "betainc": lambda a, b, x, bits: beta_tails(a, b, x, bits)[0],
    "zeta": zeta,
    "gammainc_slope": _gammainc_slope,
    "betainc_slope": _betainc_slope,
    "zeta_slope": _zeta_slope,
    "unknown": lambda x, bits: ANYTHING,
}
