"""XLA's gathers, scatters and dynamic slices, as positions in the flattened operand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph.indexing import fixed_value, pick, put
from stablab.graph.node import INT, REAL, Node, apply, constant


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
) -> Node:
    window_axes, *numbers = dimension_numbers
    windows = _indexed_windows(x, indices, out.shape, window_axes, numbers)
    position, inside = _positions(x.shape, slice_sizes, *windows)
    picked, fixed = pick(x, b.broadcast_to(position, out.shape)), fixed_value(inside)
    if mode is not GatherScatterMode.FILL_OR_DROP or (fixed is not None and fixed.all()):
        return picked
    return b.where(inside, picked, constant(fill_value, x.dtype))


def _destinations(x: Node, indices: Node, shape: Shape, dimension_numbers: Any, mode: Any) -> Node:
    """The position that each update of a scatter goes to, or -1 if it is dropped."""
    window_axes, *numbers = dimension_numbers
    sizes = iter(shape[axis] for axis in window_axes)
    single = (*dimension_numbers.inserted_window_dims, *dimension_numbers.operand_batching_dims)
    window = [1 if axis in single else next(sizes) for axis in range(x.ndim)]
    windows = _indexed_windows(x, indices, shape, window_axes, numbers)
    position, inside = _positions(x.shape, window, *windows)
    return position if mode is GatherScatterMode.CLIP else b.where(inside, position, -1)


def scatter(
    x: Node,
    indices: Node,
    updates: Node,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Callable[[Node, Node], Node] | None,
    update_consts: Any,
) -> Node:
    """`.at[].set`; or `.at[].apply`, whose jaxpr arrives as a function of scalar nodes."""
    places = _destinations(x, indices, updates.shape, dimension_numbers, mode)
    if update_jaxpr is None or not updates.size:
        return put(x, places, updates)
    # One update at a time, because a place that is named twice is updated twice.
    places, updates = b.flatten(b.broadcast_to(places, updates.shape)), b.flatten(updates)
    if (fixed := fixed_value(places)) is None:
        for turn in range(places.size):
            place = b.index(places, turn)
            x = put(x, place, update_jaxpr(pick(x, place), b.index(updates, turn)))
        return x
    latest: dict[int, Node] = {}
    for turn in np.flatnonzero(fixed >= 0).tolist():
        old = latest.get(fixed[turn]) or pick(x, fixed[turn])
        latest[fixed[turn]] = update_jaxpr(old, b.index(updates, turn))
    return put(x, constant(list(latest)), b.stack(list(latest.values()))) if latest else x


def scatter_reduce(
    combine: str,
    x: Node,
    indices: Node,
    updates: Node,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
    negate: bool = False,
) -> Node:
    """The jaxpr only repeats what `combine` says."""
    places = _destinations(x, indices, updates.shape, dimension_numbers, mode)
    if combine in ("max", "min") and not x.is_float:  # whose neutral element is infinite
        x, updates = b.cast(x, REAL), b.cast(updates, REAL)
    return put(x, places, -updates if negate else updates, combine)


def _window(x: Node, starts: Sequence[Node], shape: Shape) -> Node:
    offsets = dict(enumerate(np.indices(shape, sparse=True)))
    return b.cast(_positions(x.shape, shape, dict(enumerate(starts)), offsets)[0], INT)


def dynamic_slice(x: Node, *starts: Node, out: Any) -> Node:
    return pick(x, b.broadcast_to(_window(x, starts, out.shape), out.shape))


def dynamic_update_slice(x: Node, update: Node, *starts: Node) -> Node:
    return put(x, _window(x, starts, update.shape), update)
