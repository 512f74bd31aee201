"""JAX's linear algebra: rules for its primitives, and readers of its functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas, linalg
from stablab.graph.node import Node, apply
from stablab.tracing.jax.meaning import Meaning, Reader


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


def cholesky(x: Node) -> Node:
    """JAX gives no part of a factor that fails. Any failure reaches the last element."""
    factor = linalg.cholesky(x)
    return apply("given", factor, b.index(factor, np.s_[..., -1:, -1:]))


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
    factor, lower = cholesky(fixed), np.tri(x.shape[-1])
    step = linalg.solve_triangular(factor, x - fixed, lower=True)
    step = linalg.solve_triangular(linalg.transposed(factor), step, lower=False, left=False)
    moved = factor + formulas.matmul(factor, step * (lower - np.eye(x.shape[-1]) / 2))
    return b.where(lower > 0, moved, 0)


RULES: dict[str, Callable[..., Node | Sequence[Node]]] = {
    "cholesky": cholesky,
    "lu": lambda x: linalg.lu(x),
    "triangular_solve": _triangular_solve,
}
READERS: dict[Any, Reader] = {
    jnp.linalg.solve: _solve,
    jax.lax.linalg.cholesky: _cholesky,
}
