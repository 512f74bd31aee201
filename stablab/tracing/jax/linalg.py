"""JAX's linear algebra: rules for its primitives, and readers of its functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas, linalg
from stablab.graph.node import Node, apply, constant
from stablab.tracing.jax.meaning import Meaning, Reader
from stablab.tracing.refusal import Unsupported


def _triangular_solve(
    a: Node,
    y: Node,
    *,
    lower: bool,
    transpose_a: bool,
    left_side: bool,
    unit_diagonal: bool,
    conjugate_a: bool,
) -> Node:
    return linalg.solve_triangular(
        linalg.transposed(a) if transpose_a else a,
        y,
        lower=lower != transpose_a,
        unit_diagonal=unit_diagonal,
        left=left_side,
    )


def _permutation(pivots: Node, *, permutation_size: int) -> Node:
    """The order of the rows, after each in turn is swapped with its pivot."""
    order = constant(np.arange(permutation_size), pivots.dtype)
    rows = order = b.broadcast_to(order, (*pivots.shape[:-1], permutation_size))
    for k in range(pivots.shape[-1]):
        pivot = b.part(pivots, slice(k, k + 1), -1)
        swap = b.where(b.eq(rows, k), pivot, b.where(b.eq(rows, pivot), k, rows))
        order = b.gather(order, swap, -1)
    return order


def _solve(a: Any, y: Any) -> Meaning:
    if np.ndim(y) > 1:
        return Meaning(linalg.solve, (a, y))
    return Meaning(lambda *nodes: b.index(linalg.solve(*nodes), (..., 0)), (a, y[:, None]))


def _cholesky(x: Any, symmetrize_input: bool) -> Meaning | None:
    return None if symmetrize_input else Meaning(_cholesky_of_lower_triangle, (x,))


def _cholesky_of_lower_triangle(x: Node) -> Node:
    """The value reads one triangle, but JAX's derivative reads both, as of a symmetric matrix.

    It is L·Φ(L⁻¹·dx·L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal.
    """
    fixed = apply("detach", x)
    factor, lower = linalg.whole_cholesky(linalg.mirrored(fixed)), np.tri(x.shape[-1])
    step = linalg.solve_triangular(factor, x - fixed, lower=True)
    step = linalg.solve_triangular(linalg.transposed(factor), step, lower=False, left=False)
    moved = factor + formulas.matmul(factor, step * (lower - np.eye(x.shape[-1]) / 2))
    return b.where(lower > 0, moved, 0)


def _eigh(
    x: Node, *, lower: bool, sort_eigenvalues: bool, subset_by_index: Any, algorithm: Any
) -> list[Node]:
    """The value reads one triangle, but JAX's derivative reads both."""
    values, vectors = linalg.eigh(x + apply("detach", linalg.mirrored(x, lower) - x))
    return [b.part(y, slice(*subset_by_index or [None]), -1) for y in (vectors, values)]


def _svd(
    x: Node, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, algorithm: Any
) -> list[Node]:
    if subset_by_index not in (None, (0, min(x.shape[-2:]))):
        raise Unsupported("with subset_by_index")
    left, values, right = linalg.svd(x, full_matrices and compute_uv)
    return [values, left, right] if compute_uv else [values]


def _qr(x: Node, *, full_matrices: bool, pivoting: bool, use_magma: Any) -> Sequence[Node]:
    if pivoting:
        raise Unsupported("with pivoting")
    return linalg.qr(x, full_matrices)


def _cutoff(a: Any, given: Any, factor: int) -> float | None:
    """A relative cutoff for singular values, if it is a fixed number."""
    if given is None:
        return factor * max(a.shape[-2:]) * float(jnp.finfo(jnp.result_type(a, 1.0)).eps)
    return float(given) if isinstance(given, int | float) and given >= 0 else None


def _pinv(a: Any, rtol: Any, hermitian: bool, rcond: Any) -> Meaning | None:
    if hermitian or (cutoff := _cutoff(a, rtol if rcond is None else rcond, 10)) is None:
        return None
    return Meaning(lambda x: linalg.pinv(x, cutoff), (a,))


def _lstsq(a: Any, y: Any, rcond: Any, numpy_resid: bool) -> Meaning | None:
    if numpy_resid or (cutoff := _cutoff(a, rcond, 1)) is None:
        return None

    def formula(x: Node, columns: Node) -> tuple[Node, ...]:
        x = x if x.is_float else b.cast(x, float)  # as the rank's operand is left
        solution, residuals = linalg.lstsq(x, columns, cutoff)
        solution = solution if np.ndim(y) > 1 else b.index(solution, (..., 0))
        return solution, residuals, linalg.rank(x, cutoff), linalg.singular_values(x)

    return Meaning(formula, (a, y if np.ndim(y) > 1 else y[:, None]))


def _expm(a: Any, upper_triangular: bool, max_squarings: int) -> Meaning:
    return Meaning(linalg.expm, (a,), steps_are_exact=False)


RULES: dict[str, Callable[..., Node | Sequence[Node]]] = {
    "cholesky": lambda x: linalg.whole_cholesky(linalg.mirrored(x)),
    "lu": linalg.lu,
    "lu_pivots_to_permutation": _permutation,
    "triangular_solve": _triangular_solve,
    "eigh": _eigh,
    "svd": _svd,
    "qr": _qr,
}
READERS: dict[Any, Reader] = {
    jnp.linalg.solve: _solve,
    jnp.linalg.det: lambda a: Meaning(linalg.det, (a,)),
    jnp.linalg.slogdet: lambda a, method: Meaning(linalg.slogdet, (a,)),
    jnp.linalg.pinv: _pinv,
    jnp.linalg.lstsq: _lstsq,
    jax.lax.linalg.cholesky: _cholesky,
    jax.scipy.linalg.expm: _expm,
}
