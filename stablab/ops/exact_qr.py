"""Gram–Schmidt with no fractions, so that integers run through it without any rounding."""

import math
from collections.abc import Callable

import numpy as np

from stablab.formats import Array
from stablab.ops.tools import format_in, widened

_ROOT_BITS = 64
_bit_length = np.frompyfunc(int.bit_length, 1, 1)
_isqrt = np.frompyfunc(math.isqrt, 1, 1)


def orthogonal_columns(a: Array, rows: int, divide: Callable[[Array, Array], Array]) -> Array:
    """Positive multiples of Q's columns. Rows past `rows` are only carried along.

    As in Bareiss's elimination, each step divides by the last Gram determinant, and no division
    leaves a remainder. So a column that depends on the earlier ones comes out as exactly zero.
    """
    done, rest, last = [], a, None
    while rest.shape[-1] > 1:
        column = rest[..., :1]
        dots = np.sum(rest[..., :rows, :] * column[..., :rows, :], -2, keepdims=True)
        dots = dots if last is None else divide(dots, last)
        rest = dots[..., :1] * rest[..., 1:] - dots[..., 1:] * column
        rest = rest if last is None else divide(rest, last)
        done.append(column)
        last = dots[..., :1]
    return np.concatenate([*done, rest], -1)


def _integers(x: Array) -> tuple[Array, Array]:
    """Python integers, and for each column the power of two that scales them back."""
    precision = format_in(x).precision
    fractions, exponents = np.frexp(np.nan_to_num(widened(x)))
    least = np.min(exponents, -2, keepdims=True, initial=1024, where=fractions != 0)
    whole = np.ldexp(fractions, precision).astype(np.int64).astype(object)
    return whole << np.maximum(exponents - least, 0).astype(object), least - precision


def _nonzero(divisor: Array) -> Array:
    return np.where(divisor == 0, 1, divisor)


def _exact_columns(whole: Array, rows: int) -> tuple[Array, Array, Array]:
    """The orthogonal columns, their squared norms, and their norms·2^_ROOT_BITS rounded down."""
    columns = orthogonal_columns(whole, rows, lambda x, y: x // _nonzero(y))
    squares = np.sum(columns[..., :rows, :] ** 2, -2, keepdims=True)
    return columns, squares, _isqrt(squares << 2 * _ROOT_BITS)


def _quotient(top: Array, bottom: Array, doublings: Array | int) -> Array:
    """top / bottom · 2^doublings in float64, however long the integers are."""
    excess = _bit_length(top) - _bit_length(bottom)
    fraction = (top << np.maximum(-excess, 0)) / _nonzero(bottom << np.maximum(excess, 0))
    scaled = np.ldexp(np.asarray(fraction, float), np.asarray(excess + doublings, np.int32))
    return np.where(bottom == 0, np.nan, scaled)


def exact_q(a: Array) -> Array:
    """Of a tall matrix, in float64."""
    columns, _, norms = _exact_columns(_integers(a)[0], a.shape[-2])
    return _quotient(columns, norms, _ROOT_BITS)


def exact_q_gradient(g: Array, a: Array) -> Array:
    """(G − Q·K) R⁻ᵀ, where K is the upper triangle of QᵀG and its mirror image.

    Each column's norm is moved into its cotangent, and only those norms are rounded.
    """
    (whole, scales), (weights, weight_scales) = _integers(a), _integers(g)
    rows, count = a.shape[-2:]
    identity = np.broadcast_to(np.eye(count, dtype=int), (*a.shape[:-2], count, count))
    both, squares, norms = _exact_columns(
        np.concatenate([whole, identity.astype(object)], -2), rows
    )
    columns, mixing = both[..., :rows, :], both[..., rows:, :]

    bits = _bit_length(norms)
    exponents = weight_scales - bits
    least = np.min(exponents, -1, keepdims=True)
    weights = weights * ((1 << bits + _ROOT_BITS) // _nonzero(norms)) << exponents - least

    common = np.prod(squares, -1, keepdims=True)
    overlaps = (columns.swapaxes(-1, -2) @ weights) * (common // _nonzero(squares)).swapaxes(-1, -2)
    mirrored = np.where(np.tri(count, dtype=bool), overlaps.swapaxes(-1, -2), overlaps)
    top = (weights * common - columns @ mirrored) @ mixing.swapaxes(-1, -2)
    return _quotient(top, common, least - scales)
