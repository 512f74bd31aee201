"""Definitions of linear algebra, by elimination in enclosures.

Elimination keeps structural zeros exact, and takes only rational steps, so that fingerprints can
tell a singular matrix. Any nonzero pivot gives the same result, so nothing rests on the choice.
A larger matrix is first brought near the identity (`preconditioners.py`).
Singular values come from the verified eigenvalues of AᵀA (`eigenvalues.py`).
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import mul

import numpy as np

from stablab.graph import build as b
from stablab.graph import linalg as la
from stablab.graph.formulas import matmul
from stablab.graph.linalg import transposed
from stablab.graph.node import Node, along, apply, constant

_FIRST, _REST = slice(1), slice(1, None)
_MOST_PLAIN_ROWS = 12


def _block(x: Node, rows: slice, columns: slice = slice(None)) -> Node:
    return b.index(x, (..., rows, columns))


def _whole(x: Node, *operands: Node) -> Node:
    """`x`, where every element of the operands is a real number."""
    for operand in operands:
        x = apply("given", x, b.reduce("max", abs(operand), (-2, -1), keepdims=True))
    return x


def _pivot_rows(x: Node, divisor: Callable[[Node], Node]) -> Iterator[tuple[Node, Node]]:
    """Each step's pivot row, from the diagonal on, and its place among the rows that were left."""
    while True:
        place = along("pivot", abs(b.part(x, _FIRST, -1)), -2)
        row = b.gather(x, place, -2)
        yield row, place
        if x.shape[-2] == 1:
            return
        rest = _block(x, _REST)
        rest = b.where(b.eq(b.positions(rest, -2) + 1, place), _block(x, _FIRST), rest)
        factors = b.part(rest, _FIRST, -1) / divisor(b.part(row, _FIRST, -1))
        x = b.part(rest, _REST, -1) - factors * b.part(row, _REST, -1)


def _substituted(upper: Node, y: Node) -> Node:
    rows = []
    for k in reversed(range(y.shape[-2])):
        here = slice(k, k + 1)
        rows.append(_block(y, here) / _block(upper, here, here))
        y = _block(y, slice(k)) - _block(upper, slice(k), here) * rows[-1]
    return b.concatenate(rows[::-1], -2)


def _near_identity(a: Node, symmetric: bool = False) -> tuple[Node, Node, Node]:
    """X, X·A·Y and Y."""
    size, params = a.shape[-1], {"core": True, "symmetric": symmetric}
    both = Node("solve", (a,), (*a.shape[:-2], 2 * size, size), a.dtype, params)
    left, right = _block(both, slice(size)), _block(both, slice(size, None))
    return left, matmul(matmul(left, a), right), right


def _solve(a: Node, y: Node, triangle: str) -> Node:
    if a.shape[-1] <= _MOST_PLAIN_ROWS:
        return _eliminated(a, y, triangle)
    left, middle, right = _near_identity(a)
    return matmul(right, _eliminated(middle, matmul(left, y), ""))


def _eliminated(a: Node, y: Node, triangle: str) -> Node:
    size = a.shape[-1]
    if triangle == "lower":
        return b.flip(_substituted(b.flip(b.flip(a, -1), -2), b.flip(y, -2)), -2)
    if triangle == "upper":
        return _substituted(a, y)
    zeros = b.broadcast_to(b.number(0, a), a.shape)
    steps = enumerate(_pivot_rows(b.concatenate([a, y], -1), lambda pivot: pivot))
    rows = [b.concatenate([_block(zeros, _FIRST, slice(k)), row], -1) for k, (row, _) in steps]
    upper = b.concatenate(rows, -2)
    x = _substituted(b.part(upper, slice(size), -1), b.part(upper, slice(size, None), -1))
    return _whole(x, a)


def _signed_pivots(a: Node) -> list[Node]:
    """Numbers whose product is the determinant."""
    right = None
    if a.shape[-1] > _MOST_PLAIN_ROWS:
        _, a, right = _near_identity(a)
    steps = _pivot_rows(a, lambda pivot: b.where(b.eq(pivot, 0), 1, pivot))
    pivots = [b.part(row, _FIRST, -1) * b.where(b.eq(place, 0), 1, -1) for row, place in steps]
    if right is None:
        return pivots
    return [x / _block(right, slice(k, k + 1), slice(k, k + 1)) for k, x in enumerate(pivots)]


def _slogdet(a: Node, output: int) -> Node:
    pivots = b.concatenate(_signed_pivots(a), -1)
    if output == 0:
        return _whole(along("prod", b.sign(pivots)), a)
    return _whole(along("sum", b.log(abs(pivots))), a)


def _cholesky(a: Node) -> Node:
    if a.shape[-1] <= _MOST_PLAIN_ROWS:
        return _outer_products(a)
    left, middle, _ = _near_identity(a, symmetric=True)
    factor = _solve(left, _outer_products(middle), "lower")
    return b.where(np.tri(a.shape[-1], dtype=bool), factor, 0)


def _outer_products(a: Node) -> Node:
    columns, zeros = [], b.broadcast_to(b.number(0, a), a.shape)
    for k in range(a.shape[-1]):
        column, pivot = b.part(a, _FIRST, -1), _block(a, _FIRST, _FIRST)
        own = column / b.sqrt(pivot)
        columns.append(b.concatenate([_block(zeros, slice(k), _FIRST), own], -2))
        # Without the root, the rest stays rational; but it is undefined after a failure.
        factors = apply("given", _block(column, _REST) / pivot, _block(own, _FIRST))
        a = _block(a, _REST, _REST) - factors * transposed(_block(column, _REST))
    return b.concatenate(columns, -1)


def _gram_schmidt(a: Node, count: int) -> tuple[Node, Node]:
    """Q with `count` columns, and R. Where the span does not grow, a spare vector extends it."""
    rows, columns = a.shape[-2:]
    spare = constant(np.random.default_rng(0).standard_normal((rows, count)), a.dtype)
    spare = b.broadcast_to(spare, (*a.shape[:-1], count))
    zeros = b.broadcast_to(b.number(0, a), a.shape)
    q, r = [], []
    for k in range(count):
        own, v = b.part(a, _FIRST, -1), b.part(spare, _FIRST, -1)
        v = b.where(b.eq(along("sum", b.square(own), -2), 0), v, own) if k < columns else v
        squares = along("sum", b.square(v), -2)
        products, spare = along("sum", v * a, -2), b.part(spare, _REST, -1)
        q.append(v / b.sqrt(squares))
        r.append(b.concatenate([_block(zeros, _FIRST, slice(k)), products / b.sqrt(squares)], -1))
        a = b.part(a, _REST, -1) - v * (b.part(products, _REST, -1) / squares)
        spare = spare - v * (along("sum", v * spare, -2) / squares)
    return b.concatenate(q, -1), b.concatenate(r, -2)


def _qr(a: Node, complete: bool, output: int) -> Node:
    return _whole(_gram_schmidt(a, a.shape[-2] if complete else min(a.shape[-2:]))[output], a)


def _eigenpairs(a: Node, gram: bool) -> tuple[Node, Node]:
    """The eigenvalues of A, or of AᵀA, in a row, and the eigenvectors. One step finds both."""
    size = a.shape[-1]
    both = Node(
        "eigh", (a,), (*a.shape[:-2], size + 1, size), a.dtype, {"core": True, "gram": gram}
    )
    return _block(both, _FIRST), _block(both, _REST)


def _svd(a: Node, complete: bool, output: int) -> Node:
    squares, right = (b.flip(x, -1) for x in _eigenpairs(a, gram=True))
    if output:
        return b.sqrt(squares) if output == 1 else right
    is_zero, scaled = b.eq(squares, 0), matmul(a, right)
    count = a.shape[-2] if complete else a.shape[-1]
    extended = _gram_schmidt(b.where(is_zero, 0, scaled), count)[0]
    left = b.where(is_zero, b.part(extended, slice(a.shape[-1]), -1), scaled / b.sqrt(squares))
    return b.concatenate([left, b.part(extended, slice(a.shape[-1], None), -1)], -1)


def _pinv(a: Node, rtol: float, atol: float) -> Node:
    squares, right = (b.flip(x, -1) for x in _eigenpairs(a, gram=True))
    is_kept = la.kept(b.sqrt(squares), rtol, atol)
    right = b.where(is_kept, right, 0)
    return matmul(right / b.where(is_kept, squares, 1), transposed(matmul(a, right)))


DEFINITIONS: dict[str, Callable[..., Node]] = {
    "solve": _solve,
    "det": lambda a: _whole(reduce(mul, _signed_pivots(a)), a),
    "slogdet": _slogdet,
    "cholesky": _cholesky,
    "qr": _qr,
    "eigh": lambda a, output: _eigenpairs(a, gram=False)[output],
    "svd": _svd,
    "pinv": _pinv,
}
