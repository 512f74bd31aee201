"""Matrices on which linear algebra goes wrong. Baselines repeat these, so they never change."""

import math
from collections.abc import Callable

import numpy as np

from stablab.formats import Array, Format, Shape
from stablab.inputs.families import Domain

_Family = Callable[[np.random.Generator, Shape, Array, bool], Array]


def draw(rng: np.random.Generator, fmt: Format, domain: Domain, count: int) -> Array:
    """Matrices of order 1, with condition numbers of up to what the format can hold."""
    shape, found = domain.shape, np.empty((count, *domain.shape))
    most = -math.log10(fmt.eps)
    # Any family, since the arguments of one input are drawn apart.
    families = rng.integers(len(_FAMILIES), size=count)
    for number, family in enumerate(_FAMILIES):
        own = np.flatnonzero(families == number)
        digits = rng.uniform(0.5, most, (len(own), *(1,) * len(shape)))
        found[own] = family(rng, (len(own), *shape), digits, domain.kind in ("spd", "symmetric"))
    return found


def _basis(rng: np.random.Generator, shape: Shape, axis: int) -> Array:
    return np.linalg.qr(rng.standard_normal((*shape[:-2], shape[axis], min(shape[-2:])))).Q


def _with_values(rng: np.random.Generator, shape: Shape, values: Array, symmetric: bool) -> Array:
    left = _basis(rng, shape, -2)
    return left * values @ (left if symmetric else _basis(rng, shape, -1)).mT


def _graded(rng: np.random.Generator, shape: Shape, digits: Array, symmetric: bool) -> Array:
    """Singular values that fall evenly, or at one step."""
    even = np.linspace(0, 1, min(shape[-2:]))
    stepped = even > rng.random(digits.shape)
    falls = np.where(rng.random(digits.shape) < 0.5, even, stepped)
    return _with_values(rng, shape, 10 ** (-digits * falls), symmetric)


def _dependent(rng: np.random.Generator, shape: Shape, digits: Array, symmetric: bool) -> Array:
    """A last column that is nearly the first; or the covariance of such data."""
    x = rng.standard_normal(shape)
    x[..., -1:] = x[..., :1] + x[..., -1:] * 10 ** (-digits / (1 + symmetric))
    return x.mT @ x / shape[-1] if symmetric else x


def _repeated(rng: np.random.Generator, shape: Shape, digits: Array, symmetric: bool) -> Array:
    """Values that repeat exactly, as a diagonal's or those of I + v·vᵀ, or to within rounding."""
    values = rng.choice([1.0, 1.0, 2.0], (*shape[:-2], 1, min(shape[-2:])))
    identity = np.eye(shape[-2], shape[-1])
    column = rng.integers(-1, 2, (*shape[:-1], 1)) * (shape[-1] == shape[-2])
    choices = [
        np.eye(shape[-2], values.shape[-1]) * values @ np.eye(values.shape[-1], shape[-1]),
        identity + column * np.resize(column.mT, (*shape[:-2], 1, shape[-1])) / 4,
        _with_values(rng, shape, values, symmetric),
        _with_values(rng, shape, 1 + values * 10**-digits, symmetric),
    ]
    return np.choose(rng.integers(len(choices), size=digits.shape), choices)


def _scaled(rng: np.random.Generator, shape: Shape, digits: Array, symmetric: bool) -> Array:
    """Rows or columns in different units; both, in a symmetric matrix."""
    x = _with_values(rng, shape, rng.uniform(0.3, 1, (*shape[:-2], 1, min(shape[-2:]))), symmetric)
    rows = 10 ** (-digits * rng.random((*shape[:-1], 1)).round(1))
    if symmetric:
        return x * rows * rows.mT
    columns = 10 ** (-digits * rng.random((*shape[:-2], 1, shape[-1])).round(1))
    return np.where(rng.random(digits.shape) < 0.7, x * rows, x * columns)


_FAMILIES: list[_Family] = [_graded, _graded, _dependent, _repeated, _scaled]
