"""Arithmetic on balls (hi + lo ± radius)·2^exponent.

Every ball has hi = round(hi + lo) and |hi| + radius in [½, 1], and its lo and radius are each
zero or at least 2^-400. So no product of two parts underflows, unless the radius dwarfs the
centre and its margin covers the loss. A radius is the sum of the errors that were really
discarded, so exact results stay exact.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double.error_free import (
    U,
    exponent_of,
    ordered_sum,
    power_of_two,
    product_error,
    split,
    two_product,
    two_sum,
)
from stablab.truth.enclosure import choose
from stablab.truth.rung import Parts

# A radius is built from positive terms in fewer than 30 roundings, which this covers.
MARGIN = 1 + 2.0**-47
_LEAST = 2.0**-400
_MAX_SIZE = 2.0**1000
_MAX_EXPONENT = 2**40
# Zero's exponent loses every alignment, and marks any product, quotient or root of it as zero.
_ZERO_EXPONENT = -(2**60)
_MAX_SHIFT = 500


def ball(hi: Array, lo: Array, radius: Array, exponent: Any = 0) -> Parts:
    """From hi = round(hi + lo) and a radius of the same shape. NaN anywhere gives `anything`."""
    radius = radius * MARGIN
    size = np.abs(hi)
    size += radius
    shift = exponent_of(size)
    scale = power_of_two(-shift)
    hi, lo, exponent = hi * scale, lo * scale, shift + exponent
    radius *= scale
    if (faint := (np.abs(lo) < _LEAST) & (lo != 0)).any():
        lo, radius = lo * ~faint, (radius + faint * (2 * _LEAST)) * MARGIN
    if (faint := (radius < _LEAST) & (radius != 0)).any():
        radius = np.maximum(radius, faint * _LEAST)
    if not size.size:
        return hi, lo, radius, exponent
    in_range = exponent.min() >= -_MAX_EXPONENT and exponent.max() <= _MAX_EXPONENT
    if in_range and size.min() > 0 and size.max() < _MAX_SIZE:
        return hi, lo, radius, exponent
    zero = (size == 0) | (exponent < _ZERO_EXPONENT // 4)
    unknown = ~(zero | (size < _MAX_SIZE) & (exponent <= _MAX_EXPONENT))
    tiny = ~(zero | unknown) & (exponent < -_MAX_EXPONENT)
    parts = hi, lo, radius, exponent
    for mask, special in (
        (zero, (0, 0, 0, _ZERO_EXPONENT)),
        (unknown, (0, 0, np.inf, _MAX_EXPONENT)),
        (tiny, (0, 0, 1, -_MAX_EXPONENT)),
    ):
        if mask.any():
            places = np.nonzero(mask)
            for part, value in zip(parts, special, strict=True):
                part[places] = value
    return parts


def exact(values: Array) -> Parts:
    hi, exponent = np.frexp(values)
    zeros = np.zeros(values.shape)
    return hi, zeros, zeros, np.where(hi == 0, np.int64(_ZERO_EXPONENT), exponent)


def number(value: float) -> Parts:
    return exact(np.array([float(value)]))


def anything(like: Parts) -> Parts:
    zeros = np.zeros(like[0].shape)
    return zeros, zeros, zeros + np.inf, np.full(zeros.shape, _MAX_EXPONENT)


def within(bound: Array, exponent: Any = 0) -> Parts:
    """Zero, give or take bound·2^exponent."""
    zeros = np.zeros(bound.shape)
    return ball(zeros, zeros, bound, exponent)


def up_to(bound: Array, exponent: Any = 0) -> Parts:
    """From exactly zero to bound·2^exponent."""
    _, zeros, radius, exponent = within(bound, exponent)
    return np.where(radius < np.inf, radius / 2, 0), zeros, radius / 2, exponent


def largest(a: Parts) -> Array:
    """The largest magnitude, without the exponent. A ball's margin covers `lo`."""
    return np.abs(a[0]) + a[2]


def smallest(a: Parts) -> Array:
    """The smallest magnitude, without the exponent, to within one rounding."""
    return np.maximum(np.abs(a[0]) * (1 - 4 * U) - a[2], 0)


def scaled(a: Parts, doublings: Any) -> Parts:
    return a[0], a[1], a[2], a[3] + doublings


def unscaled(a: Parts) -> tuple[Array, Array, Array]:
    """(hi, lo, radius) with the exponent applied. Beyond 2^500 all three are shrunk alike."""
    scale = power_of_two(a[3].clip(-_MAX_SHIFT, _MAX_SHIFT))
    radius = a[2] * scale
    if (faint := a[3] < -_MAX_SHIFT).any():
        radius += faint * largest(a) * 2.0 ** (1 - _MAX_SHIFT)
    return a[0] * scale, a[1] * scale, radius


def piecewise(
    mask: Array, chosen: Callable[..., Parts], other: Callable[..., Parts], *operands: Parts
) -> Parts:
    """Each function on its own elements only."""
    if mask.all():
        return chosen(*operands)
    if not mask.any():
        return other(*operands)
    flat = [[np.broadcast_to(part, mask.shape).ravel() for part in x] for x in operands]
    result = (*(np.empty(mask.size) for _ in range(3)), np.empty(mask.size, np.int64))
    for places, function in ((np.flatnonzero(mask), chosen), (np.flatnonzero(~mask), other)):
        found = function(*(tuple(part.take(places) for part in x) for x in flat))
        for whole, part in zip(result, found, strict=True):
            whole[places] = part
    return tuple(part.reshape(mask.shape) for part in result)


def _aligned(a: Parts, b: Parts) -> tuple[Parts, Parts, Array]:
    """Both at the larger exponent.

    An operand 2^-500 of the other is shrunk no further. What is left of it can only end in a
    radius, which is at least 2^-400 and so covers the difference.
    """
    exponent = np.maximum(a[3], b[3])
    scale_a = power_of_two(np.maximum(a[3] - exponent, -_MAX_SHIFT))
    scale_b = power_of_two(np.maximum(b[3] - exponent, -_MAX_SHIFT))
    return tuple(x * scale_a for x in a[:3]), tuple(x * scale_b for x in b[:3]), exponent


def add(a: Parts, b: Parts) -> Parts:
    inexact = a[2].all() or b[2].all()
    has_tails = inexact or a[1].any() or b[1].any()
    a, b, exponent = _aligned(a, b)
    hi, lo = two_sum(a[0], b[0])
    radius = a[2] + b[2]
    if inexact:  # nothing here is exact, so bounds on the two roundings will do
        tails = a[1] + b[1]
        lo += tails
        radius += (np.abs(tails) + np.abs(lo)) * U
        hi, lo = two_sum(hi, lo)
    elif has_tails:
        tails, lost = two_sum(a[1], b[1])
        lo, also_lost = two_sum(lo, tails)
        hi, lo = two_sum(hi, lo)
        radius += np.abs(lost)
        radius += np.abs(also_lost)
    return ball(hi, lo, radius, exponent)


def neg(a: Parts) -> Parts:
    return -a[0], -a[1], a[2], a[3]


def sub(a: Parts, b: Parts) -> Parts:
    return add(a, neg(b))


def mul(a: Parts, b: Parts) -> Parts:
    halves_a = split(a[0])
    halves_b = halves_a if a is b else split(b[0])
    hi = a[0] * b[0]
    lo = product_error(halves_a, halves_b, hi)
    radius = a[2] * largest(b)
    radius += b[2] * np.abs(a[0])
    if a[2].all() or b[2].all():
        # Nothing here is exact. Four roundings and lo·lo come to less than 9u² of the product.
        lo += a[0] * b[1]
        lo += b[0] * a[1]
        radius += np.abs(hi) * (9 * U * U)
    else:
        for head, halves, tail in ((a[0], halves_a, b[1]), (b[0], halves_b, a[1])):
            if tail.any():
                cross = head * tail
                lo, lost = two_sum(lo, cross)
                radius += np.abs(lost + product_error(halves, split(tail), cross))
        radius += np.abs(a[1] * b[1])
    return ball(*ordered_sum(hi, lo), radius, a[3] + b[3])


def square(a: Parts) -> Parts:
    return piecewise(
        signs(a)[1] & (a[2] != 0), lambda x: up_to(largest(x) ** 2, 2 * x[3]), _self_product, a
    )


def _self_product(a: Parts) -> Parts:
    return mul(a, a)


def div(a: Parts, b: Parts) -> Parts:
    halves = split(b[0])

    def divided(x: Array) -> tuple[Array, Array]:
        """A rounded quotient's remainder is a float, so this is exact."""
        quotient = x / b[0]
        product = quotient * b[0]
        return quotient, (x - product) - product_error(split(quotient), halves, product)

    hi, rest = divided(a[0])
    rest, lost = two_sum(rest, a[1])
    radius = a[2] + np.abs(lost)
    if has_tail := b[1].any():
        cross, cross_error = two_product(hi, b[1])
        rest, lost = two_sum(rest, -cross)
        radius += np.abs(lost - cross_error)
    lo, rest = divided(rest)
    radius += np.abs(rest)
    if has_tail:
        radius += np.abs(lo * b[1])
    # So far this bounds |a − (hi + lo)·b| at b's centre.
    radius += np.abs(hi) * b[2]
    return ball(*ordered_sum(hi, lo), radius / smallest(b), a[3] - b[3])


def sqrt(a: Parts) -> Parts:
    """One Newton step. It is below 2u of the root, so its own error is below 4u of itself."""
    odd = 1.0 + (a[3] & 1)
    hi = a[0] * odd
    root = np.sqrt(hi)
    product, error = two_product(root, root)
    step = (((hi - product) - error) + a[1] * odd) / (2 * root)
    radius = np.abs(step) * (4 * U) + a[2] * odd / (root + np.sqrt(smallest(a) * odd))
    return ball(*ordered_sum(root, step), radius, a[3] >> 1)


def signs(a: Parts) -> tuple[Array, Array, Array]:
    """Whether it may be below, at and above zero. Where an end cancels, it does so exactly."""
    low, high = (a[0] - a[2]) + a[1], (a[0] + a[2]) + a[1]
    return low < 0, (low <= 0) & (high >= 0), high > 0


def order(a: Parts, b: Parts) -> tuple[Array, Array, Array]:
    if b[0].size == 1 and b[0].ndim <= a[0].ndim and not (b[0].any() or b[2].any()):
        return signs(a)
    a, b, _ = _aligned(a, b)
    heads, tails, radius = a[0] - b[0], a[1] - b[1], a[2] + b[2]
    reach = radius + (np.abs(heads) + np.abs(tails)) * (2 * U)
    overlap = (radius != 0) & (np.abs(heads + tails) <= reach * MARGIN)
    # Rounding keeps order, so the tails decide only between equal heads.
    side = heads + tails / 4
    return overlap | (side < 0), overlap | (side == 0), overlap | (side > 0)


def hull(a: Parts, b: Parts) -> Parts:
    """a + t·(b − a), for t from 0 to 1."""
    hi, lo, radius, exponent = sub(b, a)
    return add(a, ball(hi, lo, np.abs(hi) + 2 * radius, exponent - 1))


def either(may_be_a: Array, may_be_b: Array, a: Parts, b: Parts) -> Parts:
    picked = choose(may_be_a, a, b)
    return piecewise(may_be_a & may_be_b, hull, lambda x, _: x, picked, b)


def maximum(a: Parts, b: Parts) -> Parts:
    below, _, above = order(a, b)
    return either(above, below, a, b)


def minimum(a: Parts, b: Parts) -> Parts:
    below, _, above = order(a, b)
    return either(below, above, a, b)


def absolute(a: Parts) -> Parts:
    below, _, above = signs(a)
    size = np.abs(a[0]), a[1] * np.sign(a[0]), a[2], a[3]
    return piecewise(below & above, lambda x: up_to(largest(x), x[3]), lambda x: x, size)


def floor(a: Parts) -> Parts:
    hi, lo, _ = unscaled(a)
    whole = np.floor(hi)
    shrunk_by = np.maximum(a[3] - _MAX_SHIFT, 0)
    guess = ball(*two_sum(whole, np.floor(lo) * (whole == hi)), np.zeros(hi.shape), shrunk_by)
    # The guess is an integer. It is the floor if it is within 1 below the whole ball.
    one = number(1)
    too_high = order(a, guess)[0]
    _, at_next, past_next = order(a, add(guess, one))
    exactly_whole = (a[2] == 0) & ~order(a, guess)[2]
    unsure = too_high | (at_next | past_next) & ~exactly_whole
    return piecewise(unsure, lambda x, _: hull(sub(x, one), x), lambda _, x: x, a, guess)
