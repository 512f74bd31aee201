"""Special functions of one variable: mpmath's value at a point, and one fact that extends it.

The fact is that the function is monotonic, or a bound on its slope.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpmath import libmp as mp

from stablab.truth.multiprecision.elementary import (
    ANYTHING,
    GUARD,
    LARGEST_MAGNITUDE,
    ONE,
    ROUGH_BITS,
    UP,
    ZERO,
    Interval,
    Real,
    add,
    give_or_take,
    magnitude,
    padded,
    width_of,
)
from stablab.truth.multiprecision.special import SPECIAL_BITS, between_ends, context_at

_BITS_STEP = 64  # each precision needs a context of its own, which is slow to make


@dataclass(frozen=True)
class Tabulated:
    """`value` takes an mpmath context, a number and the order, if the function has one."""

    value: Callable[..., Any]
    slope: Callable[..., Interval] | None = None  # a bound over an interval; None if monotonic
    phase_power: int = 0  # it oscillates like sin(xⁿ), which needs n times x's bits again
    has_zeros: bool = False  # beyond ±1/4, where only an absolute error can then be assumed

    def at(self, x: Real, bits: int, **order: int) -> Interval:
        if x != ZERO and abs(magnitude(x)) > LARGEST_MAGNITUDE:
            return ANYTHING
        work = bits + GUARD + self.phase_power * int(max(magnitude(x), 0))
        context = context_at(work + -work % _BITS_STEP)
        try:
            value = self.value(context, context.make_mpf(x), **order)
        except (context.NoConvergence, ValueError):
            return ANYTHING
        return padded(value._mpf_, bits, absolute=self.has_zeros and magnitude(x) > -2)

    def __call__(self, a: Interval, bits: int, **order: int) -> Interval:
        value, ends = between_ends(lambda x, bits: self.at(x, bits, **order), a, bits)
        if self.slope is None or ends[0] == ends[1]:
            return value
        width = width_of(ends, ROUGH_BITS)
        reach = mp.mpf_mul(self.slope(ends, **order)[1], width, ROUGH_BITS, UP)
        if magnitude(reach) > LARGEST_MAGNITUDE:
            return ANYTHING
        return give_or_take(value, reach, min(bits, SPECIAL_BITS))


def _one(a: Interval, order: int = 0) -> Interval:
    return ONE, ONE


def _reciprocal(a: Interval) -> Interval:
    return mp.mpi_div((ONE, ONE), a, ROUGH_BITS)


def _linear(a: Interval, order: int) -> Interval:
    return add(mp.mpi_abs(a), (ONE, ONE), ROUGH_BITS)


def _bessely_slope(a: Interval, order: int) -> Interval:
    """(1 + m/x)ᵐ/√x with m = order + 1.

    The slope is at most the Hankel function's modulus at order m. That grows with the order, and
    at m + ½ is a finite sum whose terms are below those of this binomial.
    """
    m, inverse = mp.from_int(order + 1), _reciprocal(a)
    base = add(mp.mpi_mul((m, m), inverse, ROUGH_BITS), (ONE, ONE), ROUGH_BITS)
    power = mp.mpi_pow_int(base, order + 1, ROUGH_BITS)
    return mp.mpi_mul(power, mp.mpi_sqrt(inverse, ROUGH_BITS), ROUGH_BITS)


def _is_asymptotic(context: Any, x: Any, order: int) -> bool:
    """Whether Hankel's series, whose least term is near e⁻²ˣ, reaches the precision."""
    return x > context.prec // 2 + order**2


def _hankel_series(context: Any, z: Any, order: Any) -> Any:
    """√(2z/π)·eᶻK(z)."""
    return context.hyp2f0(0.5 + order, 0.5 - order, -1 / (2 * z), force_series=True)


def _logarithmic_series(context: Any, x: Any, order: int, sign: int) -> Any:
    """2K(x) with `sign` 1, and −πY(x) with −1. mpmath's own take a limit, which is far slower."""
    with context.extraprec(3 * int(x) + 16):  # terms of size eˣ cancel, for K down to e⁻ˣ
        half = x / 2
        square = sign * half**2
        head = context.fsum(
            (-square) ** k * math.factorial(order - k - 1) / math.factorial(k) for k in range(order)
        )
        harmonic = context.fsum(context.one / k for k in range(1, order + 1))
        weight = harmonic - 2 * (context.euler + context.log(half))
        term, total, k = context.one, weight, 0
        while k <= x or context.mag(term) > -context.prec:
            k += 1
            term *= square / (k * (k + order))
            weight += context.mpf(2 * k + order) / (k * (k + order))
            total += term * weight
        return head / half**order + (-sign * half) ** order * total / math.factorial(order)


def _scaled_besselk(context: Any, x: Any, order: int) -> Any:
    if _is_asymptotic(context, x, order):
        return context.sqrt(context.pi / (2 * x)) * _hankel_series(context, x, order)
    return _logarithmic_series(context, x, order, 1) / 2 * context.exp(x)


def _bessely(context: Any, x: Any, order: int) -> Any:
    if not _is_asymptotic(context, x, order):
        return -_logarithmic_series(context, x, order, -1) / context.pi
    wave = context.expj(x - (2 * order + 1) * context.pi / 4)
    hankel = wave * _hankel_series(context, -1j * x, order)
    return context.sqrt(2 / (context.pi * x)) * hankel.imag


def _fresnel(context: Any, x: Any, sine: bool) -> Any:
    """Far out, mpmath's own spend seconds on gamma functions at the precision of the phase."""
    if x * x < context.prec:
        return context.fresnels(x) if sine else context.fresnelc(x)
    series = context.hyp2f0(0.5, 1, -2j / (context.pi * x * x), force_series=True)
    rest = 1j * context.expjpi(x * x / 2) / (context.pi * x) * series
    return context.sign(x) / 2 - (rest.imag if sine else rest.real)


def _spence(context: Any, x: Any) -> Any:
    """Li₂(1 − x), reflected to where the series gains a bit with each term."""

    def dilogarithm(z: Any) -> Any:
        return z * context.hyper([1, 1, 1], [2, 2], z)

    if x > 2:
        return -_spence(context, 1 / x) - context.log(x) ** 2 / 2
    if x > 1:
        return -dilogarithm((x - 1) / x) - context.log(x) ** 2 / 2
    if x >= 0.5:
        return dilogarithm(1 - x)
    product = context.log(x) * context.log1p(-x) if x else 0
    return context.pi**2 / 6 - product - dilogarithm(x)


def _airy(context: Any, x: Any, order: int) -> Any:
    """Far to the left, mpmath's own spends seconds on gamma functions, as for `_fresnel`."""
    if x > -context.prec:
        return context.airyai(x, order)
    phase = 2 * context.sqrt(-x) ** 3 / 3
    wave = context.expj(phase - (2 * order + 1) * context.pi / 4)
    hankel = wave * _hankel_series(context, -1j * phase, context.mpf(order + 1) / 3)
    return hankel.real * context.root(-x, 4) ** (2 * order - 1) / context.sqrt(context.pi)


def _airy_over(a: Interval, bits: int, order: int) -> Interval:
    """Ai and its derivative are monotonic for x ≥ 0, and have no zeros there."""
    if a[0][0]:
        return Tabulated(_airy, _linear, 2, has_zeros=True)(a, bits, order=order)
    return Tabulated(_airy, phase_power=2)(a, bits, order=order)


FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "besselj": Tabulated(lambda c, x, order: c.besselj(order, x), _one, 1, has_zeros=True),
    "bessely": Tabulated(_bessely, _bessely_slope, 1, has_zeros=True),
    "besselke": Tabulated(_scaled_besselk),
    "airy": _airy_over,
    "exp1": Tabulated(lambda c, x: c.e1(x), phase_power=1),
    "expi": Tabulated(lambda c, x: c.ei(x), phase_power=1, has_zeros=True),
    "si": Tabulated(lambda c, x: c.si(x), _one),
    "ci": Tabulated(lambda c, x: c.ci(x), _reciprocal, 1, has_zeros=True),
    "fresnels": Tabulated(partial(_fresnel, sine=True), _one, 2),
    "fresnelc": Tabulated(partial(_fresnel, sine=False), _one, 2),
    "dawsn": Tabulated(lambda c, x: x * c.hyp1f1(1, 1.5, -x * x), _one),
    "spence": Tabulated(_spence),
}
