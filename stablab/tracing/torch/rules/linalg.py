"""Products, distances, solves and factorisations."""

from collections.abc import Sequence

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import linalg as la
from stablab.graph.linalg import transposed
from stablab.graph.node import Node, Operand, apply
from stablab.tracing.torch.memory import behind_autograd, detached
from stablab.tracing.torch.rules.common import Rule, fixed, fused, scaled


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


def _symmetric(a: Node, lower: bool) -> Node:
    """The value comes from one triangle alone. PyTorch's gradient is that for (A + Aᵀ)/2."""
    return behind_autograd(la.mirrored(a, lower), (a + transposed(a)) / 2)


def _cholesky(a: Node, upper: bool = False) -> list[Operand]:
    factor = la.cholesky(_symmetric(a, not upper))
    broken = apply("isnan", la.diagonal(factor))
    failed = b.where(f.any_of(broken, -1), b.reduce("argmax", broken, -1) + 1, 0)
    return [transposed(factor) if upper else factor, failed]


def _solve_triangular(
    a: Node, rhs: Node, upper: bool, left: bool = True, unitriangular: bool = False
) -> Node:
    return la.solve_triangular(a, rhs, lower=not upper, unit_diagonal=unitriangular, left=left)


def _triangular_solve(
    rhs: Node, a: Node, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Node]:
    own = transposed(a) if transpose else a
    return [_solve_triangular(own, rhs, upper != transpose, True, unitriangular), a]


def _cholesky_solve(rhs: Node, factor: Node, upper: bool = False) -> Node:
    """The value reads one triangle of L. PyTorch's gradient is that of L·Lᵀ, with all of L."""
    lower = transposed(factor) if upper else factor
    held = detached(lower)
    x = detached(la.cholesky_solve(held, rhs))
    moved = rhs - f.matmul(lower, f.matmul(transposed(lower), x))
    return la.cholesky_solve(held, behind_autograd(rhs, moved))


def _as_columns(a: Node, rhs: Node) -> Node:
    """A right-hand side holds vectors if it has the matrices' shape, less one axis."""
    return b.expand_dims(rhs, -1) if rhs.ndim == 1 or rhs.shape == a.shape[:-1] else rhs


def _solve(a: Node, rhs: Node, left: bool = True) -> Node:
    if left:
        return la.solve(a, _as_columns(a, rhs))
    return transposed(la.solve(transposed(a), transposed(rhs)))


def _default_rtol(a: Node) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _lstsq(a: Node, rhs: Node, rcond: float | None = None, driver: str | None = None) -> Node:
    """The solution alone, since the driver and the rank decide which other outputs exist."""
    rtol = 0 if driver == "gels" else _default_rtol(a) if rcond is None else rcond
    return la.lstsq(a, _as_columns(a, rhs), rtol)[0]


def _pinv(
    a: Node, atol: Operand | None = None, rtol: Operand | None = None, hermitian: bool = False
) -> Node:
    absolute = 0.0 if atol is None else fixed(atol, "atol").item()
    usual = 0.0 if absolute else _default_rtol(a)
    relative = usual if rtol is None else fixed(rtol, "rtol").item()
    return la.pinv(behind_autograd(la.mirrored(a), a) if hermitian else a, relative, absolute)


def _qr(a: Node, mode: str = "reduced") -> list[Operand]:
    q, r = la.qr(a, mode == "complete")
    return [0 if mode == "r" else q, r]


def _eigh(a: Node, UPLO: str = "L", compute_v: bool = True) -> list[Operand]:
    values, vectors = la.eigh(_symmetric(a, UPLO.upper() == "L"))
    return [values, vectors if compute_v else 0]


def _svd(
    a: Node, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> Sequence[Operand]:
    return la.svd(a, full_matrices) if compute_uv else [0, la.singular_values(a), 0]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot"], f.matmul),
    "trace": lambda x: b.total(b.rearrange(np.diagonal, x)),
    "linalg_cross": lambda x, y, dim=-1: f.cross(x, y, dim),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "cholesky": lambda a, upper=False: _cholesky(a, upper)[0],
    "cholesky_inverse": lambda a, upper=False: _cholesky_solve(la.identity(a), a, upper),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": la.inv,
    "_linalg_det": la.det,
    "_linalg_slogdet": la.slogdet,
    "linalg_lstsq": _lstsq,
    "linalg_pinv": _pinv,
    "linalg_qr": _qr,
    "_linalg_eigh": _eigh,
    "_linalg_svd": _svd,
    "linalg_matrix_exp": la.expm,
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
