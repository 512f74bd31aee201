"""Solves and factorisations, of `numpy.linalg` and `scipy.linalg`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import linalg as la
from stablab.graph.node import Node
from stablab.tracing.numpy.dispatch import Function, handles, real_call, rule
from stablab.tracing.numpy.products import norm
from stablab.tracing.numpy.values import concrete, dtype_of, known, lift, wrap
from stablab.tracing.refusal import Unsupported

_NUMPY, _SCIPY = "np.linalg.", "scipy.linalg."
# SciPy's options that choose a way, not a result.
_NO_EFFECT = ("check_finite", "lapack_driver", "driver", "lwork")


def _scipy(names: str) -> Callable[[Function], Function]:
    """As `rule`, without those options. The rule gets the real result in place of its dtype."""

    def register(build: Function) -> Function:
        def handler(function: Function, /, *args: Any, **options: Any) -> Any:
            # What an overwritten operand holds is left open, so it may as well stay.
            options = {k: x for k, x in options.items() if not k.startswith("overwrite_")}
            value = real_call(function, concrete(args), concrete(options))
            try:
                return build(value, *args, **{k: options[k] for k in options.keys() - _NO_EFFECT})
            except (TypeError, IndexError) as error:  # SciPy takes a number for a matrix, too
                raise Unsupported("with these arguments") from error

        handles(names, _SCIPY)(handler)
        return build

    return register


def _like(value: Any, x: Any) -> Node:
    """An operand in the dtype of a result."""
    return lift(x, dtype_of(value[0] if isinstance(value, tuple) else value))


def _eps(x: Node) -> float:
    return float(np.finfo(x.dtype).eps)


def _columns(function: Callable[[Node], Node], y: Node) -> Node:
    """Apply a function of matrices to a right-hand side that may be one vector."""
    return function(y) if y.ndim > 1 else b.index(function(b.expand_dims(y, -1)), (..., 0))


def _factor(a: Node, lower: bool) -> Node:
    factor = la.whole_cholesky(la.mirrored(a, lower))
    return factor if lower else la.transposed(factor)


def _least_squares(value: Any, a: Node, y: Node, rtol: float) -> Any:
    """The residuals and the singular values are left out wherever the real call left them out."""
    x, residuals = la.lstsq(a, y if y.ndim > 1 else b.expand_dims(y, -1), rtol)
    built = x, residuals, la.rank(a, rtol), la.singular_values(a)
    return tuple(
        real if real is None or not np.size(real) else wrap(b.reshape(node, np.shape(real)), real)
        for node, real in zip(built, value, strict=True)
    )


@rule("solve", _NUMPY)
def _solve(result: Any, a: Any, b: Any) -> Node:
    return _columns(lambda y: la.solve(lift(a, result), y), lift(b, result))


for _name, _formula in {
    "inv": la.inv,
    "det": la.det,
    "slogdet": la.slogdet,
    "svdvals": la.singular_values,
}.items():
    rule(_name, _NUMPY)(lambda result, a, formula=_formula: formula(lift(a, result)))


@rule("cholesky", _NUMPY)
def _cholesky(result: Any, a: Any, upper: bool = False) -> Node:
    return _factor(lift(a, result), not upper)


@rule("qr", _NUMPY)
def _qr(result: Any, a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"with mode={mode!r}")
    factors = la.qr(lift(a, result), mode == "complete")
    return factors[1] if mode == "r" else factors


@rule("eigh", _NUMPY)
def _eigh(result: Any, a: Any, UPLO: str = "L") -> tuple[Node, Node]:
    return la.eigh(la.mirrored(lift(a, result), UPLO.upper() == "L"))


@rule("eigvalsh", _NUMPY)
def _eigvalsh(result: Any, a: Any, UPLO: str = "L") -> Node:
    return _eigh(result, a, UPLO)[0]


@rule("svd", _NUMPY)
def _svd(
    result: Any,
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Any:
    x = lift(a, result)
    factors = la.svd(la.mirrored(x) if hermitian else x, full_matrices and compute_uv)
    return factors if compute_uv else factors[1]


@rule("pinv", _NUMPY)
def _pinv(
    result: Any, a: Any, rcond: Any = None, hermitian: bool = False, rtol: Any = 1e-15
) -> Node:
    x = lift(a, result)
    rtol = known(rtol if rcond is None else rcond)
    rtol = max(x.shape[-2:]) * _eps(x) if rtol is None else rtol
    return la.pinv(la.mirrored(x) if hermitian else x, rtol)


@handles("lstsq", _NUMPY)
def _lstsq(function: Function, a: Any, b: Any, rcond: Any = None) -> Any:
    value = function(*concrete((a, b)), rcond := known(rcond))
    x, eps = _like(value, a), float(np.finfo(float).eps)  # NumPy works in float64 throughout
    rtol = eps * max(x.shape) if rcond is None else rcond if 0 < rcond < 1 else eps / 2
    return _least_squares(value, x, _like(value, b), rtol)


@rule("matrix_rank", _NUMPY)
def _rank(result: Any, A: Any, tol: Any = None, hermitian: bool = False, rtol: Any = None) -> Node:
    x = lift(A)
    x = b.reshape(x if x.is_float else b.cast(x, float), (1,) * (2 - x.ndim) + x.shape)
    x = la.mirrored(x) if hermitian else x
    if tol is not None:
        return la.rank(x, 0, known(tol))
    return la.rank(x, max(x.shape[-2:]) * _eps(x) if rtol is None else known(rtol))


@rule("cond", _NUMPY)
def _cond(result: Any, x: Any, p: Any = None) -> Node:
    if p not in (None, 2):
        a = lift(x, result)
        return norm(result, a, p, (-2, -1)) * norm(result, la.inv(a), p, (-2, -1))
    values = la.singular_values(lift(x, result))
    largest, least = (b.index(values, (..., k)) for k in (0, -1))
    return b.where(b.eq(least, 0), np.inf, largest / least)


@rule("matrix_power", _NUMPY)
def _matrix_power(result: Any, a: Any, n: Any) -> Node:
    x, n = lift(a, result), int(known(n))
    if n == 0:
        return b.broadcast_to(la.identity(x), x.shape)
    squares = [la.inv(x) if n < 0 else x]
    while 2 ** len(squares) <= abs(n):
        squares.append(f.matmul(squares[-1], squares[-1]))
    return reduce(f.matmul, (x for bit, x in enumerate(squares) if abs(n) >> bit & 1))


def _assuming(a: Node, y: Node, assume_a: str | None, lower: bool) -> Node:
    if assume_a in (None, "gen", "general"):
        return la.solve(a, y)
    if assume_a in ("pos", "positive definite"):
        return la.cholesky_solve(la.whole_cholesky(la.mirrored(a, lower)), y)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        return la.solve(la.mirrored(a, lower), y)
    if assume_a in ("lower triangular", "upper triangular"):
        return la.solve_triangular(a, y, lower=assume_a == "lower triangular")
    raise Unsupported(f"with assume_a={assume_a!r}")


@_scipy("solve")
def _scipy_solve(
    value: Any,
    a: Any,
    b: Any,
    lower: bool = False,
    *,
    assume_a: Any = None,
    transposed: bool = False,
) -> Any:
    if transposed and assume_a not in (None, "gen", "general"):
        raise Unsupported(f"with transposed=True and assume_a={assume_a!r}")
    matrix = la.transposed(_like(value, a)) if transposed else _like(value, a)
    x = _columns(lambda y: _assuming(matrix, y, assume_a, lower), _like(value, b))
    return wrap(x, value)


@_scipy("inv")
def _scipy_inv(value: Any, a: Any, *, assume_a: Any = None, lower: bool = False) -> Any:
    x = _like(value, a)
    return wrap(_assuming(x, la.identity(x), assume_a, lower), value)


@_scipy("solve_triangular")
def _solve_triangular(
    value: Any, a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> Any:
    x = _like(value, a)
    if trans not in (0, "N"):
        x, lower = la.transposed(x), not lower

    def solved(y: Node) -> Node:
        return la.solve_triangular(x, y, lower=lower, unit_diagonal=unit_diagonal)

    return wrap(_columns(solved, _like(value, b)), value)


@_scipy("cholesky")
def _scipy_cholesky(value: Any, a: Any, lower: bool = False) -> Any:
    return wrap(_factor(_like(value, a), lower), value)


@_scipy("cho_factor")
def _cho_factor(value: Any, a: Any, lower: bool = False) -> Any:
    """The other triangle is left as it was."""
    x = _like(value, a)
    own = np.tri(x.shape[-1], dtype=bool)
    return wrap(b.where(own if lower else own.T, _factor(x, lower), x), value[0]), value[1]


@_scipy("cho_solve")
def _cho_solve(value: Any, c_and_lower: Any, b: Any) -> Any:
    factor, lower = _like(value, c_and_lower[0]), bool(np.all(known(c_and_lower[1])))
    return wrap(_columns(lambda y: la.cholesky_solve(factor, y, lower), _like(value, b)), value)


@_scipy("det")
def _scipy_det(value: Any, a: Any) -> Any:
    x = lift(a)  # the result is float64, whatever the elimination was in
    return wrap(la.det(x if x.dtype == np.float32 else _like(value, a)), value)


_scipy("svdvals")(lambda value, a: wrap(la.singular_values(_like(value, a)), value))
_scipy("expm")(lambda value, A: wrap(la.expm(_like(value, A)), value))


@_scipy("svd")
def _scipy_svd(value: Any, a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return wrap(_svd(_like(value, a).dtype, a, full_matrices, compute_uv), value)


@_scipy("qr")
def _scipy_qr(value: Any, a: Any, *, mode: str = "full", pivoting: bool = False) -> Any:
    if pivoting or mode == "raw":
        raise Unsupported("with pivoting" if pivoting else "with mode='raw'")
    return wrap(la.qr(_like(value, a), mode != "economic")[mode == "r" :], value)


@_scipy("eigh eigvalsh")
def _scipy_eigh(
    value: Any,
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Any = None,
) -> Any:
    second = None if b is None else la.mirrored(_like(value, b), lower)
    pair = _generalised(la.mirrored(_like(value, a), lower), second, known(subset_by_index))
    return wrap(pair if isinstance(value, tuple) else pair[0], value)


def _generalised(a: Node, second: Node | None, subset: Any) -> list[Node]:
    """The eigenpairs of A·v = λ·B·v, from the first to the last of a `subset`."""
    if second is None:
        values, vectors = la.eigh(a)
    else:
        factor = la.whole_cholesky(second)
        halfway = la.transposed(la.solve(factor, a, "lower"))
        values, vectors = la.eigh(la.mirrored(la.solve(factor, halfway, "lower")))
        vectors = la.solve(la.transposed(factor), vectors, "upper")
    chosen = slice(None) if subset is None else slice(subset[0], subset[1] + 1)
    return [b.part(x, chosen, -1) for x in (values, vectors)]


def _pseudoinverse(value: Any, a: Node, atol: Any, rtol: Any) -> Any:
    rtol = max(a.shape[-2:]) * _eps(a) if rtol is None else known(rtol)
    limits = rtol, known(atol) or 0.0
    if all(limits):  # SciPy adds them
        raise Unsupported("with atol but without rtol=0")
    inverse = la.pinv(a, *limits)
    return wrap((inverse, la.rank(a, *limits)) if isinstance(value, tuple) else inverse, value)


@_scipy("pinv")
def _scipy_pinv(
    value: Any, a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False
) -> Any:
    return _pseudoinverse(value, _like(value, a), atol, rtol)


@_scipy("pinvh")
def _pinvh(
    value: Any,
    a: Any,
    atol: Any = None,
    rtol: Any = None,
    lower: bool = True,
    return_rank: bool = False,
) -> Any:
    return _pseudoinverse(value, la.mirrored(_like(value, a), lower), atol, rtol)


@_scipy("lstsq")
def _scipy_lstsq(value: Any, a: Any, b: Any, cond: Any = None) -> Any:
    x = _like(value, a)
    return _least_squares(value, x, _like(value, b), _eps(x) if cond is None else known(cond))
