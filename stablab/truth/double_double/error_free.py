"""Sums and products of float64 arrays with their exact rounding errors, and exact constants."""

from typing import Any, TypeAlias

import numpy as np

from stablab.formats import Array

Pair: TypeAlias = tuple[Array, Array]

U = 2.0**-53  # the relative error of one rounding
FIXED = 192  # fraction bits of the integers that tables are built from
_SPLITTER = 2.0**27 + 1


def two_sum(a: Any, b: Any) -> Pair:
    """Knuth: the rounded sum and its error, for any operands."""
    total = a + b
    from_b = total - a
    error = a - (total - from_b)
    error += b - from_b
    return total, error


def ordered_sum(a: Any, b: Any) -> Pair:
    """Dekker: the same, where `a` is zero or at least as large as `b`."""
    total = a + b
    return total, b - (total - a)


def split(a: Any) -> Pair:
    """Veltkamp: two halves of 26 bits each."""
    upper = a * _SPLITTER
    upper -= upper - a
    return upper, a - upper


def product_error(a: Pair, b: Pair, product: Array) -> Array:
    """Dekker: what rounding took from the product of two split numbers, barring underflow."""
    error = a[0] * b[0]
    error -= product
    error += a[0] * b[1]
    error += a[1] * b[0]
    error += a[1] * b[1]
    return error


def two_product(a: Any, b: Any) -> Pair:
    product, halves = a * b, split(a)
    return product, product_error(halves, halves if a is b else split(b), product)


def power_of_two(exponent: Array) -> Array:
    """For int64 exponents from −1022 to 1023."""
    return ((exponent + 1023) << 52).view(np.float64)


def exponent_of(size: Array) -> Array:
    """The e with 2^(e−1) ≤ size < 2^e, for normal positive sizes."""
    return (size.view(np.int64) >> 52) - 1022


def from_fixed(values: list[int]) -> Pair:
    """Integers over 2^FIXED as sums of two floats, each within u² of its size."""
    heads = [float(value) for value in values]
    tails = [float(value - int(head)) for value, head in zip(values, heads, strict=True)]
    return np.ldexp(heads, -FIXED), np.ldexp(tails, -FIXED)


def horner(coefficients: Any, x: Array) -> Array:
    """A polynomial in plain float64, constant term first."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total
