"""Factorisations and solves, by elimination on the last two axes."""

import numpy as np

from stablab.graph import build as b
from stablab.graph.node import Node, along


def _row(x: Node, i: int) -> Node:
    return b.part(x, slice(i, i + 1), -2)


def _column(x: Node, k: int) -> Node:
    return b.part(x, slice(k, k + 1), -1)


def transposed(x: Node) -> Node:
    return b.moveaxis(x, -1, -2)


def cholesky(x: Node) -> Node:
    """The lower factor, from the lower triangle."""
    rows, columns = b.positions(x, -2), []
    for k in range(x.shape[-1]):
        column = _column(x, k)
        columns.append(b.where(rows >= k, column / b.sqrt(_row(column, k)), 0))
        x = x - columns[-1] * transposed(columns[-1])
    return b.concatenate(columns, -1)


def lu(x: Node, choice: str = "argmax") -> list[Node]:
    """Both factors in one matrix, each step's pivot, and the order of the rows.

    Where any pivots will do, the `choice` "pivot" spares the truth from deciding ties.
    """
    rows, columns = b.positions(x, -2), b.positions(x, -1)
    order, pivots = b.broadcast_to(rows, (*x.shape[:-1], 1)), []
    for k in range(min(x.shape[-2:])):
        pivots.append(along(choice, b.part(abs(_column(x, k)), slice(k, None), -2), -2) + k)
        swap = b.where(b.eq(rows, k), pivots[-1], b.where(b.eq(rows, pivots[-1]), k, rows))
        x, order = b.gather(x, swap, -2), b.gather(order, swap, -2)
        pivot = _row(_column(x, k), k)
        factors = _column(x, k) / b.where(b.eq(pivot, 0), 1, pivot)
        below = b.where(columns > k, x - factors * _row(x, k), b.where(columns < k, x, factors))
        x = b.where(rows > k, below, x)
    return [x, *(b.index(v, (..., 0)) for v in (b.concatenate(pivots, -2), order))]


def solve_triangular(
    a: Node, y: Node, *, lower: bool, unit_diagonal: bool = False, left: bool = True
) -> Node:
    """The x of a·x = y; or, if not `left`, of x·a = y."""
    if not left:
        a, y = transposed(a), transposed(y)
        return transposed(solve_triangular(a, y, lower=not lower, unit_diagonal=unit_diagonal))
    y = b.broadcast_to(y, (*np.broadcast_shapes(a.shape[:-2], y.shape[:-2]), *y.shape[-2:]))
    rows = [_row(y, i) for i in range(y.shape[-2])]
    order = range(len(rows)) if lower else range(len(rows))[::-1]
    for done, i in enumerate(order):
        for k in order[:done]:
            rows[i] = rows[i] - _column(_row(a, i), k) * rows[k]
        if not unit_diagonal:
            rows[i] = rows[i] / _column(_row(a, i), i)
    return b.concatenate(rows, -2)


def solve(a: Node, y: Node) -> Node:
    factors, _, order = lu(a, "pivot")
    batch = np.broadcast_shapes(a.shape[:-2], y.shape[:-2])
    swapped = b.gather(b.broadcast_to(y, (*batch, *y.shape[-2:])), b.expand_dims(order, -1), -2)
    halfway = solve_triangular(factors, swapped, lower=True, unit_diagonal=True)
    return solve_triangular(factors, halfway, lower=False)
