"""Matrices with chosen singular values, for the sweeps of the ops that take matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.formats import Array, Format, Shape
from stablab.ops.op import Request
from stablab.ops.tools import transposed

CONDITION = "condition number"


def _random_basis(request: Request, shape: Shape) -> Array:
    return np.linalg.qr(request.rng.normal(size=shape)).Q


def falling(request: Request, condition: Array, name: str) -> Array:
    """Singular values from 1 down to 1/condition, as a row for each input."""
    return request.column(condition, name) ** -np.linspace(0, 1, min(request.shapes[name][-2:]))


def ill_conditioned(request: Request, name: str) -> tuple[Array, Array]:
    """Matrices of norm 1, and their condition numbers, which go up to about 1/eps."""
    *leading, rows, columns = request.shape(name)
    left, right = (
        _random_basis(request, (*leading, n, min(rows, columns))) for n in (rows, columns)
    )
    spectrum = falling(request, request.sizes(1, 1 / request.fmt.eps), name)
    a = request.fmt.round(left * spectrum @ transposed(right))
    return a, np.linalg.cond(a).reshape(request.count, -1).max(axis=1)


def with_spectrum(request: Request, name: str, spectrum: Array) -> Array:
    """Symmetric matrices with these eigenvalues."""
    basis = _random_basis(request, request.shape(name))
    g = basis * spectrum @ transposed(basis)
    return request.fmt.round((g + transposed(g)) / 2)


def marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"1/√eps of the format": fmt.eps**-0.5, "1/eps of the format": 1 / fmt.eps}
