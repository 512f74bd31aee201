"""Sorts whose order the library leaves open, in part.

A `sort` or `argsort` node is stable unless it has the parameter `any_order`: a range of ranks
(start, stop), at which tied elements may come in any order. Nothing may read its other ranks.
The truth accepts every such order, and evaluation in a format takes the stable one.
"""

from collections.abc import Sequence

import numpy as np

from stablab.graph import build as b
from stablab.graph.node import Node, along


def sort(
    x: Node,
    axis: int = -1,
    *,
    stable: bool,
    descending: bool = False,
    ranks: slice = slice(None),
) -> tuple[Node, Node]:
    """The values at `ranks` of each sorted lane, and their indices.

    Unless the sort is `stable`, any order of tied elements is right.
    """
    start, stop, _ = ranks.indices(x.shape[axis])
    # A permutation, as in `argsort(argsort(x))`, has no ties.
    params = {} if stable or x.op == "argsort" else {"any_order": (start, stop)}
    values, indices = (
        b.part(along(op, -x if descending else x, axis, **params), ranks, axis)
        for op in ("sort", "argsort")
    )
    return -values if descending else values, indices


def shuffle(x: Node, blocks: Sequence[int], axis: int = -1) -> Node:
    """Indices to gather with: any permutation within consecutive blocks of these lengths.

    They are for a result that is unsorted, as those of `topk(sorted=False)` and `partition` are.
    Each lane of the operand `x` has a permutation of its own.
    """
    labels = np.repeat(np.arange(len(blocks)), blocks)
    labels = labels.reshape((-1,) + (1,) * (x.ndim - 1 - axis % x.ndim))
    # The keys depend on `x`, so that calls on different operands do not share one node.
    return sort(0 * along("pivot", x, axis) + labels, axis, stable=False)[1]
