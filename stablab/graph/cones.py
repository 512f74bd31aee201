"""The part of a graph that one element depends on, as a small graph of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph.node import Node, stamp, toposort
from stablab.graph.primitives import Form

# Some of an array's elements: the sorted places that are kept along each axis.
Box: TypeAlias = tuple[Array, ...]


@dataclass(frozen=True)
class Cone:
    """A graph with one output element. Its inputs are these parts of the whole graph's."""

    output: Node
    boxes: Mapping[str, Box]

    def inputs_from(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: batch[name][np.ix_(np.arange(len(batch[name])), *box)]
            for name, box in self.boxes.items()
        }


def cone(output: Node, element: int, most_operations: int) -> Cone | None:
    """What `output`'s element at this flat place needs; None if that is more than allowed."""
    order = toposort([output])
    wanted = tuple(np.array([n]) for n in np.unravel_index(element, output.shape))
    needs, boxes, operations = {output: [wanted]}, {}, 0
    for node in (x for x in reversed(order) if x in needs):
        box = tuple(_distinct(np.concatenate(x)) for x in zip(*needs.pop(node), strict=True))
        box = boxes[node] = _whole_lanes(node, box)
        size = math.prod(_shape(box))
        operations += size * node.operations // node.size if node.form is not Form.MOVE else 0
        if max(operations, size) > most_operations:
            return None
        for arg, needed in zip(node.args, _needs(node, box), strict=True):
            if needed is not None:
                needs.setdefault(arg, []).append(needed)
    parts: dict[Node, Node] = {}
    for node in (x for x in order if x in boxes):
        parts[node] = stamp(_part(node, boxes, parts), node.origin)
    inputs = {x.params["name"]: box for x, box in boxes.items() if x.op == "input"}
    return Cone(_within(parts[output], boxes[output], wanted), inputs)


def _distinct(places: Array) -> Array:
    """As `np.unique`, which is far slower on long runs."""
    least = places.min()
    return np.flatnonzero(np.bincount(places - least)) + least


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _lane_axes(node: Node) -> tuple[int, ...]:
    """The axes, counted from the end, along which a step reads all of its first operand."""
    if node.form is Form.MATRIX:
        return (-2, -1)
    return (node.params["axis"],) if "axis" in node.params else ()


def _whole_lanes(node: Node, box: Box) -> Box:
    """The box that is computed, where a step cannot give less than a lane or a matrix."""
    if node.op in ("matmul", "gather"):
        return box
    whole = _lane_axes(node)
    return tuple(
        np.arange(n) if k - node.ndim in whole else box[k] for k, n in enumerate(node.shape)
    )


def _needs(node: Node, box: Box) -> list[Box | None]:
    """The box of each operand that this box is computed from."""
    if node.op in ("reshape", "view", "take"):
        places, starts = _sources(node, box), np.cumsum([0, *(x.size for x in node.args)])
        own = [places[(places >= a) & (places < z)] - a for a, z in pairwise(starts)]
        return [
            _around(x, arg.shape) if x.size else None for x, arg in zip(own, node.args, strict=True)
        ]

    def aligned(arg: Node, whole: tuple[int, ...]) -> Box:
        return tuple(
            np.arange(n) if n == 1 or k in whole else box[k]
            for k, n in enumerate(arg.shape, -arg.ndim)
        )

    if node.op == "matmul":
        return [aligned(node.args[0], (-1,)), aligned(node.args[1], (-2,))]
    if node.op == "gather":
        return [aligned(node.args[0], _lane_axes(node)), box]
    return [aligned(arg, _lane_axes(node)) for arg in node.args]


def _sources(node: Node, box: Box) -> Array:
    """For each element of a move's box, its place among those of all the operands."""
    grid = np.ix_(*box)
    if node.op == "take":
        return np.asarray(node.params["index"][grid])
    shape = node.shape
    if node.op == "view":
        axes, shape = node.params["axes"], node.args[0].shape
        grid = tuple(grid[axes.index(axis)] for axis in range(len(shape)))
    return np.broadcast_to(_flat(grid, shape), _shape(box))


def _flat(places: tuple[Array, ...], shape: Shape) -> Array:
    return np.asarray(np.ravel_multi_index(places, shape) if shape else 0)


def _around(places: Array, shape: Shape) -> Box:
    return tuple(map(_distinct, np.unravel_index(places, shape))) if shape else ()


def _within(part: Node, own: Box, needed: Box) -> Node:
    """The `needed` elements of a part that holds the box `own`."""
    if _shape(own) == _shape(needed):
        return part
    return b.index(part, np.ix_(*map(np.searchsorted, own, needed)))


def _part(node: Node, boxes: Mapping[Node, Box], parts: Mapping[Node, Node]) -> Node:
    """The node that computes `node`'s box."""
    box, needs = boxes[node], _needs(node, boxes[node])
    if node.op == "const":
        value = np.asarray(node.params["value"][np.ix_(*box)])
        return replace(node, shape=_shape(box), params={"value": value})
    if node.op in ("reshape", "view", "take"):
        sources, index = _sources(node, box), np.zeros(_shape(box), np.int64)
        args: list[Node] = []
        for arg, needed in zip(node.args, needs, strict=True):
            if needed is not None:
                own = (sources >= 0) & (sources < arg.size)
                at = np.unravel_index(sources[own], arg.shape) if arg.shape else ()
                places = _flat(tuple(map(np.searchsorted, boxes[arg], at)), parts[arg].shape)
                index[own] = places + sum(x.size for x in args)
                args.append(parts[arg])
            sources = sources - arg.size
        return Node("take", tuple(args), index.shape, node.dtype, {"index": index})
    args = [_within(parts[x], boxes[x], y or ()) for x, y in zip(node.args, needs, strict=True)]
    if node.op == "matmul":  # as its steps, of which blame can name one
        return b.reduce("sum", b.expand_dims(args[0], -1) * b.expand_dims(args[1], 1), -2)
    return replace(node, args=tuple(args), shape=_shape(box))
