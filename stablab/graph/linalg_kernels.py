"""The kernels of linear algebra, in float64, on stacks of matrices.

A matrix that is not finite, or that has no such result, gives NaN and leaves the others alone.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from stablab.formats import Array


def _of_finite(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(kernel)
    def run(a: Array, *others: Array, **params: Any) -> Any:
        finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
        found = kernel(np.where(finite, a, 0), *others, **params)
        if isinstance(found, tuple):
            return tuple(np.where(finite, x, np.nan) for x in found)
        return np.where(finite, found, np.nan)

    return run


@_of_finite
def solve(a: Array, y: Array, triangle: str = "") -> Array:
    if triangle == "lower":  # reversed it is upper, which leaves pivoting no choice
        return solve(a[..., ::-1, ::-1], y[..., ::-1, :])[..., ::-1, :]
    regular = (np.linalg.slogdet(a).sign != 0)[..., None, None]
    return np.where(regular, np.linalg.solve(np.where(regular, a, np.eye(a.shape[-1])), y), np.nan)


@_of_finite
def det(a: Array) -> Array:
    return np.linalg.det(a)[..., None, None]


@_of_finite
def slogdet(a: Array) -> tuple[Array, ...]:
    return tuple(x[..., None, None] for x in np.linalg.slogdet(a))


def cholesky(a: Array) -> Array:
    """NaN from the column on at which it fails."""
    factor = np.zeros(a.shape)
    for k in range(a.shape[-1]):
        column = a[..., k:, k] - (factor[..., k:, :k] * factor[..., k, None, :k]).sum(-1)
        factor[..., k:, k] = column / np.sqrt(column[..., :1])
    return factor


@_of_finite
def qr(a: Array, complete: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(a, "complete" if complete else "reduced"))


@_of_finite
def eigh(a: Array) -> tuple[Array, ...]:
    values, vectors = np.linalg.eigh(a)
    return values[..., None, :], vectors


@_of_finite
def svd(a: Array, complete: bool) -> tuple[Array, ...]:
    left, values, right = np.linalg.svd(a, complete)
    return left, values[..., None, :], right.mT


@_of_finite
def pinv(a: Array, rtol: float, atol: float) -> Array:
    left, values, right = svd(a, False)
    kept = values > np.maximum(atol, rtol * values[..., :1])
    return right * np.where(kept, 1 / values, 0) @ left.mT


@_of_finite
def expm(a: Array) -> Array:
    import scipy.linalg

    return scipy.linalg.expm(a)
