"""XLA's gathers, scatters and dynamic slices, as positions in the flattened operand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph.indexing import fixed_value, pick, put
from stablab.graph.node import INT, Node, apply, constant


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
    picked, fixed = pick(x, b.broadcast_to(position, out.shape)), fixed_value(inside)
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
    return put(x, position, updates, combine)


def _window(x: Node, starts: Sequence[Node], shape: Shape) -> Node:
    offsets = dict(enumerate(np.indices(shape, sparse=True)))
    return b.cast(_positions(x.shape, shape, dict(enumerate(starts)), offsets)[0], INT)


def dynamic_slice(x: Node, *starts: Node, out: Any, **_: Any) -> Node:
    return pick(x, b.broadcast_to(_window(x, starts, out.shape), out.shape))


def dynamic_update_slice(x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    return put(x, _window(x, starts, update.shape), update)
