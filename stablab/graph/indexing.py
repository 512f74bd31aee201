"""Reads and writes at places that may depend on the inputs; padding and sliding windows.

A place is a position in the flattened array.
"""

import math
from collections.abc import Sequence

import numpy as np

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph.emulate import emulate
from stablab.graph.formulas import smallest
from stablab.graph.node import Node, constant, toposort

_NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def fixed_value(node: Node) -> Array | None:
    """The value of an integer or boolean node, if no input or float has a part in it."""
    if any(x.op == "input" or x.is_float for x in toposort([node])):
        return None
    return emulate([node], {})[0][0]


def wrapped(index: Node, length: int) -> Node:
    return b.where(index < 0, index + length, index)


def senders(places: Array, size: int) -> Array:
    """A row for each place below `size`: where `places` names it, in order, padded with −1."""
    order = np.flatnonzero((places >= 0) & (places < size))
    order = order[np.argsort(places[order], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    table = np.full((size, turn.max(initial=0) + 1), -1)
    table[places[order], turn] = order
    return table


def pick(x: Node, places: Node | Array) -> Node:
    if isinstance(places, Node) and (fixed := fixed_value(places)) is None:
        return b.reshape(b.gather(b.flatten(x), b.flatten(places), 0), places.shape)
    return b.rearrange(lambda a: a.ravel()[fixed if isinstance(places, Node) else places], x)


def put(x: Node, places: Node, values: Node, combine: str = "set") -> Node:
    """`x` with `values` at `places`, where −1 drops one.

    With "set" the last value for a place wins. "sum", "prod", "max" and "min" take in the old one.
    """
    if not values.size:
        return x
    places = b.flatten(b.broadcast_to(places, values.shape))
    old, new = b.flatten(x), b.flatten(values)
    fixed = fixed_value(places)
    if fixed is None:
        hit = b.eq(places, np.arange(x.size)[:, None])
        if combine == "set":
            last = b.reduce("max", b.where(hit, constant(np.arange(new.size)), -1), -1)
            return b.reshape(b.where(last < 0, old, b.gather(new, last, 0)), x.shape)
        landed = b.where(hit, new, _NEUTRAL[combine])
    elif combine == "set":
        kept = np.flatnonzero(fixed >= 0)
        return b.reshape(b.assign(old, fixed[kept], b.index(new, kept)), x.shape)
    else:
        landed = pick_or(new, senders(fixed, x.size), constant(_NEUTRAL[combine], x.dtype))
    lanes = b.concatenate([b.expand_dims(old, 1), landed], 1)
    merged = smallest(lanes, 1) if combine == "min" else b.reduce(combine, lanes, 1)
    return b.reshape(merged, x.shape)


def pick_or(x: Node, places: Array, fill: Node) -> Node:
    """As `pick`, with `fill` for the place −1."""
    return b.rearrange(lambda a, last: np.append(a, last)[places], x, fill)


def pad(x: Node, fill: Node, widths: Sequence[Sequence[int]]) -> Node:
    """For each axis, the fills before, after and between its elements. A negative end crops."""

    def move(array: Array, filler: Array) -> Array:
        for axis, (before, after, between) in enumerate(widths):
            places = before + np.arange(array.shape[axis]) * (between + 1)
            length = (places[-1] + 1 if len(places) else before) + after
            kept = (places >= 0) & (places < length)
            lanes = np.moveaxis(array, axis, 0)
            padded = np.full((length, *lanes.shape[1:]), filler)
            padded[places[kept]] = lanes[kept]
            array = np.moveaxis(padded, 0, axis)
        return array

    return b.rearrange(move, x, fill)


def windows(
    x: Node,
    fill: float,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    input_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Node:
    """Sliding windows over the last axes: the axes of `x`, then one for each of a window's."""
    leading = x.ndim - len(sizes)
    widths = [(*ends, gap - 1) for ends, gap in zip(padding, input_dilation, strict=True)]
    padded = pad(x, constant(fill, x.dtype), [(0, 0, 0)] * leading + widths)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, window_dilation, strict=True)]
    steps = [slice(None, None, step) for step in (*strides, *window_dilation)]
    view = np.lib.stride_tricks.sliding_window_view
    every = b.rearrange(lambda a: view(a, spans, tuple(range(leading, x.ndim))), padded)
    return b.index(every, (..., *steps))
