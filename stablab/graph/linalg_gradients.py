"""The gradients of linear algebra, as rules for `gradients.py`.

A primitive with several outputs gets one cotangent at a time. The operand of `cholesky` and of
`eigh` is symmetric, so only the symmetric part of its gradient has a meaning.

Those of eigenvectors and singular vectors divide by gaps, and so are undefined where values are
repeated. If the function is smooth there, its true gradient is their limit.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import linalg as la
from stablab.graph.formulas import matmul
from stablab.graph.linalg import transposed
from stablab.graph.node import Node, apply

_TRANSPOSED = {"": "", "lower": "upper", "upper": "lower"}


def _product(*factors: Node) -> Node:
    return reduce(matmul, factors)


def _columns(x: Node, start: int | None, stop: int | None) -> Node:
    return b.part(x, slice(start, stop), -1)


def _symmetric(x: Node) -> Node:
    return (x + transposed(x)) / 2


def _over_gaps(x: Node, values: Node) -> Node:
    """Element (i, j) over values[j] − values[i], and nothing on the diagonal."""
    own = np.eye(x.shape[-1], dtype=bool)
    return b.where(own, b.nothing(x), x / b.where(own, 1, values - transposed(values)))


def _solve(g: Node, x: Node, a: Node, y: Node) -> tuple[Node, Node]:
    to_y = la.solve(transposed(a), g, _TRANSPOSED[x.params["triangle"]])
    return -matmul(to_y, transposed(x)), to_y


def _det_exactly(g: Node, y: Node, a: Node) -> Node:
    return g * y * transposed(la.inv(a))


def _det(g: Node, y: Node, a: Node) -> Node:
    """PyTorch gives 0 at a singular matrix, which is wrong if its rank falls short by one."""
    return _det_exactly(g, y, b.where(b.eq(y, 0), la.identity(a), a))


def _cholesky(g: Node, factor: Node, a: Node) -> Node:
    lower = np.tri(a.shape[-1]) - np.eye(a.shape[-1]) / 2
    inner = _symmetric(b.where(lower > 0, matmul(transposed(factor), g) * lower, b.nothing(g)))
    halfway = la.solve(transposed(factor), inner, "upper")
    return la.solve(transposed(factor), transposed(halfway), "upper")


def _qr(g: Node, y: Node, a: Node) -> Node:
    q, r = la.qr(a, y.params["complete"])
    inner, count = min(a.shape[-2:]), q.shape[-1]
    # From Qᵀ·dA = Ω·R + dR, where Ω = Qᵀ·dQ is antisymmetric and dR is upper triangular.
    if y.params["output"] == 0:
        turn, to_r = matmul(transposed(q), g), b.broadcast_to(b.nothing(g), r.shape)
    else:
        to_r = b.where(np.tri(count, a.shape[-1], -1, dtype=bool), b.nothing(g), g)
        turn = -matmul(to_r, transposed(r))
    below = b.where(np.tri(count, k=-1, dtype=bool), turn - transposed(turn), b.nothing(g))
    moved = matmul(q, _columns(below, None, inner))
    if y.params["output"] == 0 and count < a.shape[-2]:
        moved = moved + (g - matmul(q, turn))
    square = b.index(r, np.s_[..., :inner, :inner])
    moved = transposed(la.solve(square, transposed(moved), "upper"))
    rest = b.broadcast_to(b.nothing(g), (*a.shape[:-1], a.shape[-1] - inner))
    return matmul(q, to_r) + (b.concatenate([moved, rest], -1) if rest.size else moved)


def _eigh(g: Node, y: Node, a: Node) -> Node:
    values, vectors = la.eigh(a)
    if y.params["output"] == 0:
        return matmul(vectors * g, transposed(vectors))
    inner = _over_gaps(matmul(transposed(vectors), g), b.expand_dims(values, -2))
    return _product(vectors, inner, transposed(vectors))


def _svd(g: Node, y: Node, a: Node) -> Node:
    whole, values, right = la.svd(a, y.params["complete"])
    count, values = a.shape[-1], b.expand_dims(values, -2)
    left = _columns(whole, None, count)
    if y.params["output"] == 1:
        return matmul(left * g, right)
    if y.params["output"] == 2:
        turn = matmul(right, g)
        inner = transposed(values) * _over_gaps(turn - transposed(turn), b.square(values))
        return _product(left, inner, right)
    own = _columns(g, None, count)
    turn = matmul(transposed(left), own)
    moved = matmul(left, _over_gaps(turn - transposed(turn), b.square(values)) * values)
    if a.shape[-2] > count:
        outside = own - matmul(left, turn)
        if y.params["complete"]:  # the other columns turn to stay orthogonal to these
            others, to_others = (_columns(x, count, None) for x in (whole, g))
            outside = outside - _product(others, transposed(to_others), left)
        moved = moved + outside / values
    return matmul(moved, right)


def _pinv(g: Node, p: Node, a: Node) -> Node:
    """Golub and Pereyra's, which takes the singular values that are left out to be zero."""
    pt, gt = transposed(p), transposed(g)
    rows, columns = _product(gt, p, pt), _product(pt, p, gt)
    outside = (rows - _product(a, p, rows)) + (columns - _product(columns, p, a))
    return outside - _product(pt, g, pt)


def _pinv_exactly(g: Node, p: Node, a: Node) -> Node:
    """By divided differences of f(σ), which is 1/σ where that is kept and else 0.

    With P = V·h(Λ)·Vᵀ·Aᵀ, where AᵀA = V·Λ·Vᵀ, only a gap between a kept and another value divides.
    """
    _, values, right = la.svd(a)
    is_kept = b.expand_dims(la.kept(values, **p.params), -2)
    squares = b.square(b.expand_dims(values, -2))
    h = b.where(is_kept, 1 / b.where(is_kept, squares, 1), 0)
    across = is_kept & ~transposed(is_kept) | ~is_kept & transposed(is_kept)
    gaps = b.where(across, squares - transposed(squares), 1)
    slopes = b.where(across, (h - transposed(h)) / gaps, -h * transposed(h))
    turned, scaled = matmul(right, g), matmul(a, transposed(right))
    inner = 2 * _symmetric(matmul(turned, scaled)) * slopes
    return matmul(transposed(turned) * h + matmul(scaled, inner), right)


def _expm(g: Node, y: Node, a: Node) -> Node:
    """The exponential of [[Aᵀ, G], [0, Aᵀ]] has the gradient in its corner."""
    size, at = a.shape[-1], transposed(a)
    # It is proportional to G, which is scaled so that it costs no more squarings.
    scale = apply("detach", b.maximum(b.reduce("max", abs(g), (-2, -1), True), 1))
    rows = [at, g / scale], [b.broadcast_to(b.number(0, a), a.shape), at]
    block = b.concatenate([b.concatenate(row, -1) for row in rows], -2)
    return b.index(la.expm(block), np.s_[..., :size, size:]) * scale


AUTOGRAD: dict[str, Callable[..., Any]] = {
    "solve": _solve,
    "det": _det,
    "slogdet": lambda g, y, a: g * transposed(la.inv(a)) if y.params["output"] else None,
    "cholesky": _cholesky,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
    "pinv": _pinv,
    "expm": _expm,
}
EXACT: dict[str, Callable[..., Any]] = {"det": _det_exactly, "pinv": _pinv_exactly}
