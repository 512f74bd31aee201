"""Products, distances, and the factorisations that need no iteration."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.linalg import solve_triangular, transposed
from stablab.graph.node import Node, Operand, along, apply, constant
from stablab.tracing.torch.rules.common import Rule, fused, scaled


def _plus(x: Node, product: Node, beta: float = 1, alpha: float = 1) -> Node:
    return scaled(product, alpha) if beta == 0 else scaled(x, beta) + scaled(product, alpha)


def _add_product(x: Node, p: Node, q: Node, **factors: float) -> Node:
    return _plus(x, f.matmul(p, q), **factors)


def _trilinear(p: Node, q: Node, r: Node, *axes: Sequence[int]) -> Node:
    rank = p.ndim + len(axes[0])
    *labels, result = ([i for i in range(rank) if i not in absent] for absent in axes[:4])
    return f.contract([p, q, r], labels, result)


def _cdist(x: Node, y: Node, order: float = 2, *_: Any) -> Node:
    return f.norm(b.expand_dims(x, -2) - b.expand_dims(y, -3), order, -1)


def _pdist(x: Node, order: float = 2) -> Node:
    first, second = np.triu_indices(x.shape[0], 1)
    return f.norm(b.index(x, first) - b.index(x, second), order, -1)


def _cholesky(a: Node, upper: bool = False, check_errors: bool = False) -> list[Operand]:
    """Column by column. PyTorch's gradient is that of the factor of (A + Aᵀ)/2."""
    size = a.shape[-1]
    rest = (a + transposed(a)) / 2
    read = b.where(np.tri(size, dtype=bool) ^ upper, a, transposed(a))
    # The value comes from one triangle alone, even if the other differs.
    rest = apply("detach", read) + (rest - apply("detach", rest))
    columns, failed = [], constant(0)
    for j in range(size):
        pivot = b.index(rest, (..., slice(j, j + 1), j))
        column = b.where(np.arange(size) >= j, b.index(rest, (..., j)) / b.sqrt(pivot), 0)
        rest = rest - b.expand_dims(column, -1) * b.expand_dims(column, -2)
        failed = b.where(b.eq(failed, 0) & (pivot <= 0), j + 1, failed)
        columns.append(column)
    return [b.stack(columns, -2 if upper else -1), failed]


def _solve_triangular(
    a: Node, rhs: Node, upper: bool, left: bool = True, unitriangular: bool = False
) -> Node:
    return solve_triangular(a, rhs, lower=not upper, unit_diagonal=unitriangular, left=left)


def _cholesky_solve(rhs: Node, factor: Node, upper: bool = False) -> Node:
    lower = transposed(factor) if upper else factor
    halfway = solve_triangular(lower, rhs, lower=True)
    return solve_triangular(transposed(lower), halfway, lower=False)


def _slogdet(a: Node) -> tuple[Node, Node]:
    """Gaussian elimination, with the pivot's row exchanged for the first."""
    pivots = []
    while a.shape[-1]:
        row = along("pivot", abs(b.part(a, slice(1), -1)), -2)
        top = b.gather(a, row, -2)
        rest = b.where(b.eq(b.positions(a, -2), row), b.part(a, slice(1), -2), a)
        rest, pivot = b.part(rest, slice(1, None), -2), b.part(top, slice(1), -1)
        factors = b.part(rest, slice(1), -1) / b.where(b.eq(pivot, 0), 1, pivot)
        a = b.part(rest, slice(1, None), -1) - factors * b.part(top, slice(1, None), -1)
        pivots.append(b.where(b.eq(row, 0), pivot, -pivot))
    diagonal = b.concatenate(pivots, -1)
    return b.reduce("prod", b.sign(diagonal), -1), b.total(b.log(abs(diagonal)), -1)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot"], f.matmul),
    "trace": lambda x: b.total(b.rearrange(np.diagonal, x)),
    "linalg_cross": lambda x, y, dim=-1: f.cross(x, y, dim),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "_linalg_slogdet": _slogdet,
    "cholesky_solve": _cholesky_solve,
    **fused(
        {
            **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
            "addbmm": lambda x, p, q, **factors: _plus(x, f.einsum("bik,bkj->ij", p, q), **factors),
            "_trilinear": _trilinear,
            **dict.fromkeys(["_cdist_forward", "_euclidean_dist"], _cdist),
            "_pdist_forward": _pdist,
        }
    ),
}
