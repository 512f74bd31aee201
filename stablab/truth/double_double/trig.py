"""sin, cos and atan of balls."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double import balls
from stablab.truth.double_double.balls import add, ball, div, mul, piecewise, sub, within
from stablab.truth.double_double.error_free import two_product, two_sum
from stablab.truth.double_double.exponentials import near_zero
from stablab.truth.double_double.series import PI, Series, constant, fixed_pi
from stablab.truth.enclosure import choose
from stablab.truth.rung import Parts

_LARGEST_EXPONENT = 1100
_PIECE_BITS = 52
_HALF_PI = constant(PI / 2)
# sin(r)/r and cos(r), in r².
_SINC, _COS = (
    Series.enveloping((Fraction((-1) ** n, math.factorial(2 * n + odd)) for n in range(15)), 8)
    for odd in (1, 0)
)


@cache
def _quarter_turns() -> Array:
    """By exponent e, 2^(e−53)·2/π modulo 4, as four floats that fall short by under 2^-205."""
    bits = _LARGEST_EXPONENT + 300
    inverse = (2 << 2 * bits) // fixed_pi(bits)
    places = [_PIECE_BITS * n - 2 for n in range(1, 5)]
    return np.array(
        [
            [
                math.ldexp((inverse >> bits + 53 - exponent - place) % 2**_PIECE_BITS, -place)
                for exponent in range(_LARGEST_EXPONENT + 1)
            ]
            for place in places
        ]
    )


def _reduced(a: Parts) -> tuple[Array, Parts]:
    """Payne and Hanek: k and r with a = k·π/2 + r, modulo 2π."""
    large = (a[3] > 0) & (a[3] <= _LARGEST_EXPONENT)
    if not large.any():
        return np.zeros(a[0].shape, np.int64), a
    # An integer, so that whole turns drop out. What this leaves of `hi` joins the tail.
    whole = np.rint(a[0] * 2.0**53)
    first, second, third, last = _quarter_turns()[:, a[3].clip(0, _LARGEST_EXPONENT)]
    head, tail = two_product(whole, first)
    head = (head - 4 * np.rint(head / 4)) + tail  # multiples of 2^-50 up to 4, so exact
    count = np.rint(head + whole * second)
    zeros = np.zeros(head.shape)
    turns = add(ball(*two_sum(head, -count), zeros), ball(*two_product(whole, second), zeros))
    head, tail = two_product(whole, third)
    turns = add(turns, ball(*two_sum(head, tail + whole * last), zeros + 2.0**-148))
    rest = ball(*two_sum(a[0] - whole * 2.0**-53, a[1]), a[2], a[3])
    return count.astype(np.int64) * large, choose(large, add(mul(turns, _HALF_PI), rest), a)


def _small_sin(r: Parts) -> Parts:
    return mul(r, _SINC.at(mul(r, r)))


def _small_cos(r: Parts) -> Parts:
    return _COS.at(mul(r, r))


def _wave(quarters: Array, r: Parts) -> Parts:
    """sin(quarters·π/2 + r)"""
    hi, lo, radius, exponent = piecewise(quarters & 1 == 1, _small_cos, _small_sin, r)
    sign = 1.0 - (quarters & 2)
    value = hi * sign, lo * sign, radius, exponent
    small = r[3] <= 0
    return value if small.all() else choose(small, value, within(np.ones(1)))


def sin(a: Parts) -> Parts:
    return _wave(*_reduced(a))


def cos(a: Parts) -> Parts:
    quarters, r = _reduced(a)
    return _wave(quarters + 1, r)


def atan(a: Parts) -> Parts:
    """Turn the point (1, a) back by NumPy's guess. The angle left is within t² of its tangent t."""
    guess = balls.exact(np.arctan(balls.unscaled(a)[0]) * (a[3] > -200))
    quarters, r = _reduced(guess)
    sine, cosine = _wave(quarters, r), _wave(quarters + 1, r)
    along = add(cosine, mul(a, sine))
    tangent = div(sub(mul(a, cosine), sine), along)
    valid = (along[0] > 0) & (tangent[3] <= 0)
    return choose(valid, add(guess, near_zero(tangent)), within(np.array([1.571])))
