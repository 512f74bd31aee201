"""Working through a huge intermediate array, such as attention's scores, a few rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stablab.graph import build as b
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form

_BLOCK, _FEWEST_ROWS = 2**20, 256  # elements that stay in the cache; rows that keep BLAS efficient
_ROWS = -2  # axes are counted from the end here
_SUMMED = 0  # in place of an axis: each block gives a term of the whole result


def in_blocks(outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The same outputs, computed block by block if that keeps the largest steps from existing.

    The second list has the nodes to evaluate first, in their order, for that to save memory.
    """
    order = toposort(outputs)
    if not (huge := [node for node in order if node.size >= 2 * _BLOCK and node.ndim > 1]):
        return [*outputs], []
    largest = max(huge, key=lambda node: (node.size, node.op == "matmul"))
    if any(4 * x.size > largest.size for x in order if x.op == "input" or x in outputs):
        return [*outputs], []
    length = largest.shape[_ROWS]
    step = max(_BLOCK * length // largest.size, _FEWEST_ROWS)
    pieces = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    whole: dict[Node, Node] = {}
    split: dict[Node, tuple[int, list[Node]]] = {}  # the axis, and the blocks along it
    first: list[list[Node]] = []

    def joined(node: Node) -> Node:
        if node not in whole:
            axis, blocks = split[node]
            whole[node] = b.concatenate(blocks, axis)
            first.append(blocks)
        return whole[node]

    def blocks_of(node: Node, axis: int | None) -> list[Node]:
        if axis is None:
            return [joined(node)] * len(pieces)
        if node in split and split[node][0] == axis:
            return split[node][1]
        return [_part(joined(node), piece, axis) for piece in pieces]

    for node in order:
        own = next(((n, split[x][0]) for n, x in enumerate(node.args) if x in split), None)
        if own is None and 2 * node.size >= largest.size and node.shape[_ROWS:-1] == (length,):
            own = (0, _ROWS) if node.form in (*ELEMENTWISE, Form.MATRIX) else None
        if not (plan := own and _plan(node, *own, length)):
            whole[node] = replace(node, args=tuple(map(joined, node.args)))
            continue
        axis, of_operands = plan
        operands = zip(*map(blocks_of, node.args, of_operands), strict=True)
        blocks = [
            replace(node, args=args, shape=_shape(node, axis, piece))
            for args, piece in zip(operands, pieces, strict=True)
        ]
        if axis != _SUMMED:
            split[node] = axis, blocks
            continue
        for place in range(1, len(blocks)):
            blocks[place] = blocks[place - 1] + blocks[place]
        whole[node] = blocks[-1]
        first.append(blocks)
    return [*map(joined, outputs)], [x for block in zip(*first, strict=True) for x in block]


def _plan(node: Node, operand: int, axis: int, length: int) -> tuple[int, list[int | None]] | None:
    """If an operand is split along an axis: the result's axis, and that to split each operand."""
    if node.op == "matmul" and axis >= -2:
        if axis == (-1, -2)[operand]:
            return _SUMMED, [-1, -2]
        return axis, [axis if n == operand else None for n in (0, 1)]
    if node.op == "view":
        return node.params["axes"].index(node.args[0].ndim + axis) - node.ndim, [axis]
    if node.op == "reshape":
        after = math.prod(node.args[0].shape[axis:])
        same = (n for n in range(-node.ndim, 0) if math.prod(node.shape[n:]) == after)
        found = next((n for n in same if node.shape[n] == length), None)
        return None if found is None else (found, [axis])
    if node.form in ELEMENTWISE or node.op == "matmul" or node.params.get("axis", axis) != axis:
        has_it = (x.ndim >= -axis and x.shape[axis] == length for x in node.args)
        return axis, [axis if own else None for own in has_it]
    return (_SUMMED, [axis]) if node.op == "sum" else None


def _shape(node: Node, axis: int, piece: slice) -> tuple[int, ...]:
    shape = list(node.shape)
    if axis != _SUMMED:
        shape[axis] = piece.stop - piece.start
    return tuple(shape)


def _part(node: Node, piece: slice, axis: int) -> Node:
    if node.op != "const":
        return b.part(node, piece, axis)
    value = node.params["value"][..., piece, *(slice(None),) * (-axis - 1)]
    return replace(node, shape=value.shape, params={"value": value})
