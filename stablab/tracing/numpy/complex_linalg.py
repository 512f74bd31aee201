"""Linear algebra on complex matrices, through the real ones of twice the size that act alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import linalg as la
from stablab.graph.complex import Complex
from stablab.graph.node import Node
from stablab.tracing.numpy import products
from stablab.tracing.numpy.complex_math import complex_rule
from stablab.tracing.numpy.dispatch import COMPLEX, HANDLERS, Function, handles
from stablab.tracing.numpy.values import known, lift_complex
from stablab.tracing.refusal import Unsupported

_NUMPY, _SCIPY = "np.linalg.", "scipy.linalg."


def _halved(values: Node) -> Node:
    """The real matrix has each singular value or eigenvalue twice."""
    return b.part(values, slice(None, None, 2), -1)


def _singular_values(z: Complex) -> Node:
    return _halved(la.singular_values(c.as_real_matrix(z)))


def _hermitian(z: Complex, lower: bool) -> Complex:
    """The Hermitian matrix that has this triangle of `z`."""
    below = np.tri(z.shape[-1], k=-1, dtype=bool)
    imag = b.where(below if lower else below.T, z.imag, 0)
    return Complex(la.mirrored(z.real, lower), imag - la.transposed(imag))


@complex_rule("solve", _NUMPY)
@complex_rule("solve", _SCIPY)
def _solve(result: Any, a: Any, b: Any) -> Complex:
    return _solved(lift_complex(a, result), lift_complex(b, result))


def _solved(a: Complex, y: Complex) -> Complex:
    if y.ndim == 1:
        return c.partwise(b.index, _solved(a, c.partwise(b.expand_dims, y, -1)), (..., 0))
    x, rows = la.solve(c.as_real_matrix(a), b.concatenate(y.parts, -2)), a.shape[-1]
    return Complex(b.part(x, slice(rows), -2), b.part(x, slice(rows, None), -2))


def _of_a_matrix(formula: Callable[[Node], Node], result: Any, a: Any) -> Complex:
    return c.from_real_matrix(formula(c.as_real_matrix(lift_complex(a, result))))


for _prefix in (_NUMPY, _SCIPY):
    complex_rule("inv", _prefix)(partial(_of_a_matrix, la.inv))
    complex_rule("svdvals", _prefix)(lambda result, a: _singular_values(lift_complex(a, result)))
complex_rule("expm", _SCIPY)(partial(_of_a_matrix, la.expm))


@complex_rule("pinv", _NUMPY)
def _pinv(result: Any, a: Any, rcond: Any = None) -> Complex:
    rtol = 1e-15 if rcond is None else known(rcond)
    return _of_a_matrix(lambda x: la.pinv(x, rtol), result, a)


@complex_rule("svd", _NUMPY)
def _svd(result: Any, a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Node:
    if compute_uv:
        raise Unsupported("with complex vectors")
    return _singular_values(lift_complex(a, result))


@complex_rule("eigvalsh", _NUMPY)
def _eigvalsh(result: Any, a: Any, UPLO: str = "L") -> Node:
    z = _hermitian(lift_complex(a, result), UPLO.upper() == "L")
    return _halved(la.eigh(c.as_real_matrix(z))[0])


@complex_rule("cholesky", _NUMPY)
def _cholesky(result: Any, a: Any) -> Complex:
    """With each element's parts side by side, the real factor is the complex one's matrix."""
    z = _hermitian(lift_complex(a, result), lower=True)
    order = np.arange(2 * z.shape[-1]).reshape(2, -1).T.ravel()
    factor = la.whole_cholesky(b.index(c.as_real_matrix(z), (..., order[:, None], order)))
    real, imag = (b.index(factor, np.s_[..., row::2, ::2]) for row in (0, 1))
    return Complex(real, b.where(np.tri(z.shape[-1], k=-1, dtype=bool), imag, 0))


@complex_rule("norm", _NUMPY)
def _norm(result: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    z = lift_complex(x, result)
    axes = b.axes_of(z.real, axis)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return c.norm(z, 2, axis, keepdims)
    if len(axes) == 2 and ord in products.SPECTRAL:
        values = _singular_values(c.partwise(b.moveaxis, z, axes, (-2, -1)))
        return b.reshape(products.SPECTRAL[ord](values), b.reduced_shape(z.real, axes, keepdims))
    return products.norm(result, abs(z), ord, axis, keepdims)


@handles("norm", COMPLEX + _SCIPY)
def _checked_norm(function: Function, a: Any, ord: Any = None, *args: Any, **kwargs: Any) -> Any:
    if np.ndim(a) > 1 and ord in products.SPECTRAL:
        return HANDLERS[f"{COMPLEX}{_NUMPY}norm"](function, a, ord, *args, **kwargs)
    return HANDLERS[f"{_SCIPY}norm"](function, np.abs(a), ord, *args, **kwargs)
