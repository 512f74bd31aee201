"""The error, gamma and Bessel functions of balls."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double import balls
from stablab.truth.double_double.balls import add, div, mul, neg, number, piecewise, scaled, sub
from stablab.truth.double_double.error_free import FIXED, from_fixed
from stablab.truth.double_double.exponentials import exp, log
from stablab.truth.double_double.series import PI, Series, constant
from stablab.truth.enclosure import choose
from stablab.truth.rung import Parts

_ZERO, _HALF, _ONE, _TWO = map(number, (0, 0.5, 1, 2))
_ROOT_PI = Fraction(math.isqrt(int(PI * 4**FIXED)), 2**FIXED)
_ASYMPTOTIC = 16  # from here on, asymptotic series reach 90 bits
_GRID, _TAYLOR_TERMS, _TAYLOR_TAILS = 8, 20, 9
_STIRLING_TERMS, _STIRLING_TAILS, _MAX_ORDER = 15, 5, 20
_BESSEL_ASYMPTOTIC = 64


@cache
def _erf_series() -> Series:
    """erf(x)/x in x²."""
    terms = (2 * (-1) ** n / (_ROOT_PI * math.factorial(n) * (2 * n + 1)) for n in range(20))
    return Series.enveloping(terms, 10)


@cache
def _erfcx_series() -> Series:
    """x·erfcx(x) in 1/(2x²)."""
    return Series.enveloping(
        ((-1) ** n * math.prod(range(1, 2 * n, 2)) / _ROOT_PI for n in range(21)), 6
    )


@cache
def _erfcx_taylor(place: int) -> tuple[Array, Array]:
    """Coefficients at x = place/8, from y′ = 2xy − 2/√π. The recurrence loses under 50 bits."""
    from mpmath import libmp as mp

    x, bits = mp.from_rational(place, _GRID, 53), FIXED + 64
    value = mp.mpf_mul(mp.mpf_erfc(x, bits), mp.mpf_exp(mp.mpf_mul(x, x), bits))
    terms = [-int(2**FIXED / _ROOT_PI), int(mp.to_fixed(value, FIXED))]
    for n in range(1, _TAYLOR_TERMS):
        terms.append(2 * (place * terms[-1] // _GRID + terms[-2]) // n)
    return from_fixed(terms[1:])


def _near_erfcx(x: Parts) -> Parts:
    place = np.rint(balls.unscaled(x)[0].clip(0, _ASYMPTOTIC + 1) * _GRID).astype(np.int64)
    table = np.zeros((2, _TAYLOR_TERMS, (_ASYMPTOTIC + 1) * _GRID + 1))
    for used in np.flatnonzero(np.bincount(place.ravel())):
        table[..., used] = _erfcx_taylor(int(used))
    # erfcx is completely monotonic, so its coefficients are largest at 0: 1/Γ(n/2 + 1).
    series = Series(
        list(table[0].take(place, axis=1)),
        list(table[1, :_TAYLOR_TAILS].take(place, axis=1)),
        1 / math.factorial(_TAYLOR_TERMS // 2),
    )
    step = sub(x, balls.exact(place / _GRID))
    return choose(step[3] <= 0, series.at(step), balls.up_to(np.ones(1)))


def _far_erfcx(x: Parts) -> Parts:
    inverse = div(_ONE, x)
    return mul(inverse, _erfcx_series().at(scaled(mul(inverse, inverse), -1)))


def _is_far(x: Parts) -> Array:
    return ~balls.order(x, number(_ASYMPTOTIC))[0]


def _tail(a: Parts) -> Parts:
    """erfc(|a|)"""
    x = balls.absolute(a)
    return mul(exp(neg(mul(x, x))), piecewise(_is_far(x), _far_erfcx, _near_erfcx, x))


def _small_erf(a: Parts) -> Parts:
    return mul(a, _erf_series().at(mul(a, a)))


def _by_sign(a: Parts, negative: Parts, positive: Parts) -> Parts:
    below, _, above = balls.signs(a)
    return balls.either(below, above, negative, positive)


def erf(a: Parts) -> Parts:
    def large(x: Parts) -> Parts:
        size = sub(_ONE, _tail(x))
        return _by_sign(x, neg(size), size)

    return piecewise(a[3] < 0, _small_erf, large, a)


def erfc(a: Parts) -> Parts:
    def large(x: Parts) -> Parts:
        tail = _tail(x)
        return _by_sign(x, sub(_TWO, tail), tail)

    return piecewise(a[3] < 0, lambda x: sub(_ONE, _small_erf(x)), large, a)


def ndtri(p: Parts) -> Parts:
    """One interval Newton step from SciPy's guess. It is a proof if it lands inside its start."""
    from scipy.special import ndtri_exp

    upper = balls.order(p, _HALF)[2]
    p = choose(upper, sub(_ONE, p), p)
    guess = np.nan_to_num(ndtri_exp(np.log(p[0]) + p[3] * math.log(2)), posinf=0, neginf=0)
    centre, reach = balls.exact(guess), (np.abs(guess) + 2.0**-8) * 2.0**-40
    start = add(centre, balls.within(reach))
    shortfall = sub(p, scaled(erfc(div(neg(centre), balls.sqrt(_TWO))), -1))
    run = mul(exp(scaled(mul(start, start), -1)), balls.sqrt(constant(2 * PI)))
    step = mul(shortfall, run)
    strays = balls.order(balls.absolute(step), balls.exact(reach))[2]
    root = choose(strays, balls.anything(p), add(centre, step))
    return choose(upper, neg(root), root)


def erfinv(a: Parts) -> Parts:
    def tiny(x: Parts) -> Parts:
        """√π/2·x·(1 + πx²/12 + …)"""
        rest = balls.within(balls.largest(x) ** 2, 2 * x[3])
        return mul(x, add(constant(_ROOT_PI / 2), rest))

    def other(x: Parts) -> Parts:
        return div(ndtri(scaled(add(_ONE, x), -1)), balls.sqrt(_TWO))

    return piecewise(a[3] < -34, tiny, other, a)


@cache
def _stirling(order: int) -> Series:
    """B₂ₖ·(2k + order − 1)!/(2k)! from k = 1, in 1/x². Order −1 is lgamma's."""
    from mpmath.libmp import bernfrac

    terms = (
        Fraction(*map(int, bernfrac(n))) * math.factorial(n + order - 1) / math.factorial(n)
        for n in range(2, 2 * _STIRLING_TERMS + 1, 2)
    )
    return Series.enveloping(terms, _STIRLING_TAILS)


def _shifted(far: Callable[[Parts], Parts], gap: Callable[[list[Parts]], Parts], a: Parts) -> Parts:
    """f(x) = f(x + 16) − gap(x, x + 1, …, x + 15), where x is too small for `far`."""

    def near(x: Parts) -> Parts:
        *steps, last = (add(x, number(n)) for n in range(_ASYMPTOTIC + 1))
        return sub(far(last), gap(steps))

    return piecewise(_is_far(a), far, near, a)


def _stirling_sum(order: int, inverse: Parts) -> Parts:
    squared = mul(inverse, inverse)
    return choose(squared[3] <= 0, _stirling(order).at(squared), balls.anything(squared))


def lgamma(a: Parts) -> Parts:
    def far(x: Parts) -> Parts:
        inverse = div(_ONE, x)
        rest = add(scaled(log(constant(2 * PI)), -1), mul(inverse, _stirling_sum(-1, inverse)))
        return add(sub(mul(sub(x, _HALF), log(x)), x), rest)

    value = _shifted(far, lambda steps: log(reduce(mul, steps)), a)
    at_root = (a[2] == 0) & (balls.order(a, _ONE)[1] | balls.order(a, _TWO)[1])
    return choose(at_root, _ZERO, value)


def polygamma(a: Parts, order: int) -> Parts:
    if order > _MAX_ORDER:  # its factorial is no longer a float
        return balls.anything(a)
    factorial = number(math.factorial(order))

    def far(x: Parts) -> Parts:
        inverse = div(_ONE, x)
        rest = add(scaled(factorial, -1), mul(inverse, _stirling_sum(order, inverse)))
        if order == 0:
            return sub(mul(inverse, rest), log(x))
        total = add(number(math.factorial(order - 1)), mul(inverse, rest))
        return reduce(mul, [inverse] * order, total)

    def gap(steps: list[Parts]) -> Parts:
        powers = (reduce(mul, [div(_ONE, x)] * (order + 1)) for x in steps)
        return neg(mul(factorial, reduce(add, powers)))

    size = _shifted(far, gap, a)
    return size if order % 2 else neg(size)


@cache
def _bessel_series(order: int) -> tuple[Series, Series]:
    """I(x)/(x/2)^order in (x/64)², and √(2πx)·exp(−x)·I(x) in 1/x.

    The second integrates exp(−xt)·(1 − t)^order/√(t(2 − t)) over [0, 2], term by term in t/2.
    In both, the coefficients fall so fast that twice the first omitted term bounds the rest.
    """
    rising = [Fraction(1024**k, math.factorial(k) * math.factorial(k + order)) for k in range(89)]
    binomial = [Fraction(math.comb(2 * k, k), 4**k) for k in range(25)]
    falling = [
        (c - 2 * order * before) * math.prod(range(1, 2 * k, 2)) / 4**k
        for k, (c, before) in enumerate(zip(binomial, [Fraction(0), *binomial], strict=False))
    ]
    return (
        Series.enveloping([*rising[:-1], 2 * rising[-1]], 70),
        Series.enveloping([*falling[:-1], 2 * falling[-1]], 8),
    )


def scaled_bessel(a: Parts, order: int) -> Parts:
    """exp(−|x|)·I(x), for order 0 or 1."""
    rising, falling = _bessel_series(order)

    def near(x: Parts) -> Parts:
        squared = scaled(mul(x, x), -12)
        value = mul(rising.at(squared), exp(neg(balls.absolute(x))))
        value = mul(value, scaled(x, -1)) if order else value
        return choose(squared[3] <= 1, value, balls.within(np.ones(1)))

    def far(x: Parts) -> Parts:
        size = balls.absolute(x)
        # The integral beyond t = 1 is below exp(−x), which is 2^-88 of the whole.
        total = add(falling.at(div(_ONE, size)), balls.within(np.array([2.0**-87])))
        value = div(total, balls.sqrt(mul(size, constant(2 * PI))))
        return _by_sign(x, neg(value), value) if order else value

    is_near = balls.order(balls.absolute(a), number(_BESSEL_ASYMPTOTIC))[0]
    return piecewise(is_near, near, far, a)
