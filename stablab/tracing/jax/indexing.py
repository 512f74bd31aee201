"""Gathers, scatters and windows, all as positions in the flattened operand."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph import formulas
from stablab.graph.emulate import emulate
from stablab.graph.node import INT, Node, apply, constant, ordered


def _known(node: Node) -> Array | None:
    """The value of an integer node, if no input or float has a part in it."""
    if any(x.op == "input" or x.is_float for x in ordered([node])):
        return None
    return emulate([node], {})[0][0]


def _positions(
    shape: Shape, window: Sequence[int], starts: dict[int, Node], offsets: dict[int, Array]
) -> tuple[Node, Node]:
    """Where elements lie, with each window moved inside; and whether it was inside already."""
    position, inside = constant(0), constant(True)
    for axis, length in enumerate(shape):
        coordinate = constant(offsets.get(axis, 0))
        if axis in starts:
            last = length - window[axis]
            inside = inside & (starts[axis] >= 0) & (starts[axis] <= last)
            coordinate = coordinate + apply("clip", starts[axis], 0, last)
        position = position * length + coordinate
    return position, inside


def _indexed_windows(
    x: Node, indices: Node, shape: Shape, window_axes: Sequence[int], numbers: Sequence[Any]
) -> tuple[dict[int, Node], dict[int, Array]]:
    """Starts and offsets for an array of `shape`, from XLA's gather or scatter numbers."""
    collapsed, start_axes, operand_batch, indices_batch = numbers
    grid = np.indices(shape, sparse=True)
    batch = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    spread = [axis for axis in range(x.ndim) if axis not in (*collapsed, *operand_batch)]
    offsets = {axis: grid[k] for axis, k in zip(spread, window_axes, strict=True)}
    offsets |= {axis: batch[k] for axis, k in zip(operand_batch, indices_batch, strict=True)}
    return {axis: b.index(indices, (*batch, k)) for k, axis in enumerate(start_axes)}, offsets


def _read(x: Node, position: Node, shape: Shape) -> Node:
    position = b.broadcast_to(position, shape)
    if (fixed := _known(position)) is not None:
        return b.rearrange(lambda a: a.ravel()[fixed], x)
    return b.reshape(b.gather(b.reshape(x, [x.size]), b.reshape(position, [-1]), 0), shape)


def _write(x: Node, position: Node, updates: Node, combine: str) -> Node:
    """Position -1 drops an update. `combine` is "set" or a reduction."""
    if not updates.size:
        return x
    position = b.reshape(b.broadcast_to(position, updates.shape), [-1])
    old, new = b.reshape(x, [x.size]), b.reshape(updates, [-1])
    fixed = _known(position)
    if fixed is None:
        hit = b.eq(position, np.arange(x.size)[:, None])
        if combine == "set":
            last = b.reduce("max", b.where(hit, constant(np.arange(new.size)), -1), -1)
            return b.reshape(b.where(last < 0, old, b.gather(new, last, 0)), x.shape)
        landed = b.where(hit, new, _NEUTRAL[combine])
    else:
        kept = np.flatnonzero(fixed >= 0)
        if combine == "set":
            return b.reshape(b.assign(old, fixed[kept], b.index(new, kept)), x.shape)
        kept = kept[np.argsort(fixed[kept], kind="stable")]
        turn = np.arange(len(kept)) - np.searchsorted(fixed[kept], fixed[kept])
        blank = constant(np.full((x.size, turn.max(initial=0) + 1), _NEUTRAL[combine]), x.dtype)
        landed = b.assign(blank, (fixed[kept], turn), b.index(new, kept))
    lanes = b.concatenate([b.expand_dims(old, 1), landed], 1)
    merged = formulas.smallest(lanes, 1) if combine == "min" else b.reduce(combine, lanes, 1)
    return b.reshape(merged, x.shape)


_NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def gather(
    x: Node,
    indices: Node,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
    out: Any,
    **_: Any,
) -> Node:
    window_axes, *numbers = dimension_numbers
    windows = _indexed_windows(x, indices, out.shape, window_axes, numbers)
    position, inside = _positions(x.shape, slice_sizes, *windows)
    picked, fixed = _read(x, position, out.shape), _known(inside)
    if mode is not GatherScatterMode.FILL_OR_DROP or (fixed is not None and fixed.all()):
        return picked
    return b.where(inside, picked, constant(fill_value, x.dtype))


def scatter(
    combine: str,
    x: Node,
    indices: Node,
    updates: Node,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Node:
    window_axes, *numbers = dimension_numbers
    sizes = iter(updates.shape[axis] for axis in window_axes)
    single = (*dimension_numbers.inserted_window_dims, *dimension_numbers.operand_batching_dims)
    window = [1 if axis in single else next(sizes) for axis in range(x.ndim)]
    windows = _indexed_windows(x, indices, updates.shape, window_axes, numbers)
    position, inside = _positions(x.shape, window, *windows)
    if mode is not GatherScatterMode.CLIP:
        position = b.where(inside, position, -1)
    return _write(x, position, updates, combine)


def _window(x: Node, starts: Sequence[Node], shape: Shape) -> Node:
    offsets = dict(enumerate(np.indices(shape, sparse=True)))
    return b.cast(_positions(x.shape, shape, dict(enumerate(starts)), offsets)[0], INT)


def dynamic_slice(x: Node, *starts: Node, out: Any, **_: Any) -> Node:
    return _read(x, _window(x, starts, out.shape), out.shape)


def dynamic_update_slice(x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    return _write(x, _window(x, starts, update.shape), update, "set")


def pad(x: Node, fill: Node, padding_config: Sequence[Sequence[int]], **_: Any) -> Node:
    def move(array: Array, filler: Array) -> Array:
        for axis, (before, after, between) in enumerate(padding_config):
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
    config = [(*ends, gap - 1) for ends, gap in zip(padding, input_dilation, strict=True)]
    padded = pad(x, constant(fill, x.dtype), [(0, 0, 0)] * leading + config)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, window_dilation, strict=True)]
    steps = [slice(None, None, step) for step in (*strides, *window_dilation)]
    view = np.lib.stride_tricks.sliding_window_view
    every = b.rearrange(lambda a: view(a, spans, tuple(range(leading, x.ndim))), padded)
    return b.index(every, (..., *steps))
