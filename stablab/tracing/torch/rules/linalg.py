"""Products, distances, and the factorisations that need no iteration."""

from collections.abc import Sequence

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.linalg import cholesky, lu, solve_triangular, transposed
from stablab.graph.node import Node, Operand, apply
from stablab.tracing.torch.memory import behind_autograd, detached
from stablab.tracing.torch.rules.common import Rule, fused, scaled


def _plus(x: Node, product: Node, beta: float = 1, alpha: float = 1) -> Node:
    return scaled(product, alpha) if beta == 0 else scaled(x, beta) + scaled(product, alpha)


def _add_product(x: Node, p: Node, q: Node, beta: float = 1, alpha: float = 1) -> Node:
    return _plus(x, f.matmul(p, q), beta, alpha)


def _add_products(x: Node, p: Node, q: Node, beta: float = 1, alpha: float = 1) -> Node:
    return _plus(x, f.einsum("bik,bkj->ij", p, q), beta, alpha)


def _trilinear(p: Node, q: Node, r: Node, *axes: Sequence[int]) -> Node:
    rank = p.ndim + len(axes[0])
    *labels, result = ([i for i in range(rank) if i not in absent] for absent in axes[:4])
    return f.contract([p, q, r], labels, result)


def _cdist(x: Node, y: Node, order: float = 2) -> Node:
    return f.norm(b.expand_dims(x, -2) - b.expand_dims(y, -3), order, -1)


def _pdist(x: Node, order: float = 2) -> Node:
    first, second = np.triu_indices(x.shape[0], 1)
    return f.norm(b.index(x, first) - b.index(x, second), order, -1)


def _diagonal(a: Node) -> Node:
    return b.rearrange(lambda x: np.diagonal(x, 0, -2, -1), a)


def _cholesky(a: Node, upper: bool = False) -> list[Operand]:
    """PyTorch's gradient is that of the factor of (A + Aᵀ)/2."""
    size = a.shape[-1]
    read = b.where(np.tri(size, dtype=bool) ^ upper, a, transposed(a))
    # The value comes from one triangle alone, even if the other differs.
    factor = cholesky(behind_autograd(read, (a + transposed(a)) / 2))
    broken = apply("isnan", _diagonal(factor))
    failed = b.where(f.any_of(broken, -1), b.reduce("argmax", broken, -1) + 1, 0)
    return [transposed(factor) if upper else factor, failed]


def _solve_triangular(
    a: Node, rhs: Node, upper: bool, left: bool = True, unitriangular: bool = False
) -> Node:
    return solve_triangular(a, rhs, lower=not upper, unit_diagonal=unitriangular, left=left)


def _cholesky_solve(rhs: Node, factor: Node, upper: bool = False) -> Node:
    """The value reads one triangle of L. PyTorch's gradient is that of L·Lᵀ, with all of L."""
    lower = transposed(factor) if upper else factor
    held = detached(lower)

    def solved(y: Node) -> Node:
        return _solve_triangular(transposed(held), _solve_triangular(held, y, False), True)

    x = detached(solved(rhs))
    return solved(behind_autograd(rhs, rhs - f.matmul(lower, f.matmul(transposed(lower), x))))


def _slogdet(a: Node) -> tuple[Node, Node]:
    factors, pivots, _ = lu(a, "pivot")
    diagonal = _diagonal(factors)
    signs = b.where(b.eq(pivots, b.positions(pivots, -1)), b.sign(diagonal), -b.sign(diagonal))
    return b.reduce("prod", signs, -1), b.total(b.log(abs(diagonal)), -1)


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
            "addbmm": _add_products,
            "_trilinear": _trilinear,
            **dict.fromkeys(["_cdist_forward", "_euclidean_dist"], _cdist),
            "_pdist_forward": _pdist,
        }
    ),
}
