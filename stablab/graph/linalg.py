"""Linear algebra on the last two axes: its primitives as functions, and formulas made of them.

As operands of a primitive, vectors are rows and numbers are 1 × 1 matrices.
"""

import numpy as np

from stablab.formats import Shape
from stablab.graph import build as b
from stablab.graph.formulas import matmul
from stablab.graph.node import Node, along, apply, constant, of_matrices

LARGEST_EXPONENT = 2.0**24  # element of a matrix whose exponential is enclosed


def transposed(x: Node) -> Node:
    return b.moveaxis(x, -1, -2)


def diagonal(x: Node) -> Node:
    return b.rearrange(lambda a: np.diagonal(a, 0, -2, -1), x)


def identity(like: Node) -> Node:
    return constant(np.eye(like.shape[-1]), like.dtype)


def mirrored(x: Node, lower: bool = True) -> Node:
    """The symmetric matrix that has this triangle of `x`."""
    return b.where(np.tri(x.shape[-1], dtype=bool) == lower, x, transposed(x))


def _sized(x: Node, rows: int, columns: int) -> Shape:
    return *x.shape[:-2], rows, columns


def solve(a: Node, y: Node, triangle: str = "") -> Node:
    """The x of a·x = y. `triangle` is "lower" or "upper" if the rest of `a` is zero."""
    stack = np.broadcast_shapes(a.shape[:-2], y.shape[:-2])
    a, y = (b.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, y))
    return of_matrices("solve", (a, y), y.shape, triangle=triangle)[0]


def solve_triangular(
    a: Node, y: Node, *, lower: bool, unit_diagonal: bool = False, left: bool = True
) -> Node:
    """The x of a·x = y; or, if not `left`, of x·a = y. It reads one triangle of `a`."""
    if not left:
        a, y = transposed(a), transposed(y)
        return transposed(solve_triangular(a, y, lower=not lower, unit_diagonal=unit_diagonal))
    read = np.tri(a.shape[-1], k=-unit_diagonal, dtype=bool)
    a = b.where(read if lower else read.T, a, identity(a))
    return solve(a, y, "lower" if lower else "upper")


def cholesky_solve(factor: Node, y: Node, lower: bool = True) -> Node:
    factor = factor if lower else transposed(factor)
    halfway = solve_triangular(factor, y, lower=True)
    return solve_triangular(transposed(factor), halfway, lower=False)


def inv(a: Node) -> Node:
    return solve(a, identity(a))


def det(a: Node) -> Node:
    return b.reshape(of_matrices("det", [a], _sized(a, 1, 1))[0], a.shape[:-2])


def slogdet(a: Node) -> tuple[Node, ...]:
    """The determinant's sign, and the logarithm of its size."""
    parts = of_matrices("slogdet", [a], *[_sized(a, 1, 1)] * 2)
    return tuple(b.reshape(x, a.shape[:-2]) for x in parts)


def cholesky(a: Node) -> Node:
    """The lower factor of a symmetric matrix; undefined from the column on at which it fails."""
    return of_matrices("cholesky", [a], a.shape)[0]


def whole_cholesky(a: Node) -> Node:
    """As `cholesky`, but no part is defined unless all is."""
    factor = cholesky(a)
    return apply("given", factor, b.index(factor, np.s_[..., -1:, -1:]))


def qr(a: Node, complete: bool = False) -> tuple[Node, ...]:
    rows, columns = a.shape[-2:]
    inner = rows if complete else min(rows, columns)
    shapes = _sized(a, rows, inner), _sized(a, inner, columns)
    return tuple(of_matrices("qr", [a], *shapes, complete=inner > columns))


def eigh(a: Node) -> tuple[Node, Node]:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    values, vectors = of_matrices("eigh", [a], _sized(a, 1, a.shape[-1]), a.shape)
    return b.reshape(values, a.shape[:-1]), vectors


def svd(a: Node, complete: bool = False) -> tuple[Node, Node, Node]:
    """U, the singular values, falling, and Vᵀ. The primitive takes no wide matrix, and gives V."""
    rows, columns = a.shape[-2:]
    if rows < columns:
        left, values, right = svd(transposed(a), complete)
        return transposed(right), values, transposed(left)
    inner = rows if complete else columns
    shapes = _sized(a, rows, inner), _sized(a, 1, columns), _sized(a, columns, columns)
    left, values, right = of_matrices("svd", [a], *shapes, complete=inner > columns)
    return left, b.reshape(values, (*a.shape[:-2], columns)), transposed(right)


def singular_values(a: Node) -> Node:
    return svd(a)[1]


def pinv(a: Node, rtol: float, atol: float = 0.0) -> Node:
    """The pseudoinverse, without singular values of up to `atol`, or `rtol` times the largest."""
    rows, columns = a.shape[-2:]
    if rows < columns:
        return transposed(pinv(transposed(a), rtol, atol))
    shape = _sized(a, columns, rows)
    return of_matrices("pinv", [a], shape, rtol=float(rtol), atol=float(atol))[0]


def kept(values: Node, rtol: float, atol: float = 0.0) -> Node:
    """Which singular values count as nonzero."""
    cutoff = b.maximum(rtol * b.part(values, slice(1), -1), atol)
    return apply("lt", cutoff, values, at_point=True)


def rank(a: Node, rtol: float, atol: float = 0.0) -> Node:
    return b.total(kept(singular_values(a), rtol, atol), -1)


def lstsq(a: Node, y: Node, rtol: float) -> tuple[Node, Node]:
    """The least-squares solution of least norm, and each column's sum of squared residuals."""
    x = matmul(pinv(a, rtol), y)
    return x, b.total(b.square(y - matmul(a, x)), -2)


def expm(a: Node) -> Node:
    return of_matrices("expm", [a], a.shape)[0]


def lu(x: Node) -> list[Node]:
    """Both factors in one matrix, each step's pivot, and the order of the rows."""
    rows, columns = b.positions(x, -2), b.positions(x, -1)
    order, pivots = b.broadcast_to(rows, (*x.shape[:-1], 1)), []
    for k in range(min(x.shape[-2:])):
        here = slice(k, k + 1)
        pivots.append(along("argmax", abs(b.index(x, np.s_[..., k:, here])), -2) + k)
        swap = b.where(b.eq(rows, k), pivots[-1], b.where(b.eq(rows, pivots[-1]), k, rows))
        x, order = b.gather(x, swap, -2), b.gather(order, swap, -2)
        pivot = b.index(x, np.s_[..., here, here])
        factors = b.part(x, here, -1) / b.where(b.eq(pivot, 0), 1, pivot)
        reduced = x - factors * b.part(x, here, -2)
        x = b.where(rows > k, b.where(columns > k, reduced, b.where(columns < k, x, factors)), x)
    return [x, *(b.index(v, (..., 0)) for v in (b.concatenate(pivots, -2), order))]
