"""Moving elements: joins, pads, subscripts, gathers and scatters."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.indexing import pad, pick, put, wrapped
from stablab.graph.node import BOOL, REAL, Node, Operand, apply, as_nodes, constant
from stablab.tracing.torch.memory import behind_autograd
from stablab.tracing.torch.rules.common import Rule, fixed, scaled

# These only copy their tensors' elements, or zero, so running them on positions says where to.
_MOVES = """cat stack flip roll rot90 repeat tril triu diag_embed block_diag im2col channel_shuffle
    pixel_shuffle pixel_unshuffle slice_scatter select_scatter diagonal_scatter
    slice_backward select_backward diagonal_backward alias_copy diagonal_copy expand_copy
    narrow_copy permute_copy select_copy slice_copy split_copy squeeze_copy t_copy transpose_copy
    unbind_copy unfold_copy unsqueeze_copy view_copy"""
MOVES = {
    *_MOVES.split(),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
}
RESAMPLINGS = {
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)
}
_DIGIT_BITS = 7  # every dtype holds whole numbers of this many bits


def moved_parts(func: Any, operands: Sequence[Any], settings: dict[str, Any]) -> list[c.Complex]:
    """As `moved`, where the result is complex."""

    def promoted(x: Any) -> Any:
        if isinstance(x, list):
            return [*map(promoted, x)]
        return c.as_complex(x)[0] if isinstance(x, Node) else x

    return c.partwise(moved, func, promoted(operands), settings)


def moved(func: Any, operands: Sequence[Any], settings: dict[str, Any]) -> list[Node]:
    sources: list[Node] = []

    def numbered(x: Any) -> Any:
        if isinstance(x, list):
            return [numbered(item) for item in x]
        if not isinstance(x, Node):
            return x
        start = 1 + sum(source.size for source in sources)
        sources.append(x)
        return torch.from_numpy(np.array(start + _places(x), np.float64))

    pure = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"))
    returned = pure(*map(numbered, operands), **settings)
    zero = constant(0, sources[0].dtype)
    results = []
    for tensor in returned if isinstance(returned, list | tuple) else [returned]:
        places = tensor.numpy().astype(np.int64)
        parts, places = (sources, places - 1) if places.all() else ([zero, *sources], places)
        results.append(b.rearrange(partial(_picked, places), *parts))
    return results


def resampled(func: Any, x: Node, args: Sequence[Any], settings: dict[str, Any]) -> Node:
    """Nearest-neighbour resampling, whose index arithmetic depends on the dtype and the layout.

    So the kernel itself is asked, with the positions one digit at a time in a tensor like `x`.
    """
    places: Any = 0
    for shift in range(0, x.size.bit_length(), _DIGIT_BITS):
        digits = torch.from_numpy((_places(x) >> shift) % 2**_DIGIT_BITS)
        found = func(torch.empty_like(args[0]).copy_(digits), *args[1:], **settings)
        places = places + (found.cpu().long().numpy() << shift)
    return pick(x, places)


def _picked(places: Array, *arrays: Array) -> Array:
    return np.concatenate([array.ravel() for array in arrays])[places]


def _places(x: Node) -> Array:
    return np.arange(x.size).reshape(x.shape)


def _integers(x: Node) -> Array:
    return x.params["value"].astype(np.int64)


# PyTorch's names for a reduction: the graph's, and the value that changes nothing.
_REDUCTIONS = {
    **dict.fromkeys(["add", "sum", "mean"], ("sum", 0.0)),
    **dict.fromkeys(["multiply", "prod"], ("prod", 1.0)),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}


def _put(
    x: Node, places: Node, values: Operand, reduce: str | None = None, include_self: bool = True
) -> Node:
    """`x` with `values` at `places`. The last one wins, unless they are reduced."""
    new = b.cast(as_nodes([x, values])[1], x.dtype)
    new = b.broadcast_to(b.reshape(new, new.shape[max(new.ndim - places.ndim, 0) :]), places.shape)
    if reduce is None:
        return put(x, places, new)
    combine, neutral = _REDUCTIONS[reduce]
    if not x.is_float and math.isinf(neutral):
        x, new = b.cast(x, REAL), b.cast(new, REAL)
    old = x if include_self else _put(x, places, neutral)
    result = put(b.widen(old), places, b.widen(new), combine)
    if reduce != "mean":
        return result
    mean = result / _put(constant(np.ones(x.shape), result.dtype), places, 1, "sum", include_self)
    return mean if x.is_float else b.floor(mean)


def _subscripted(x: Node, indices: Sequence[Node | None]) -> Node:
    """The places in the flattened `x` of `x[indices]`. Masks are constants by now."""
    key: list[Any] = []
    varying: dict[int, Node] = {}
    for index in indices:
        if index is None:
            key.append(slice(None))
        elif index.dtype == BOOL:
            key.extend(np.nonzero(fixed(index, "the mask")))
        elif index.op == "const":
            key.append(_integers(index))
        else:
            varying[len(key)] = index
            key.append(np.zeros(index.shape, np.int64))
    places = constant(_places(x)[tuple(key)])
    axes = [axis for axis, part in enumerate(key) if not isinstance(part, slice)]
    adjacent = axes[-1] - axes[0] + 1 == len(axes)
    trailing = x.ndim - 1 - axes[-1] if adjacent else x.ndim - len(axes)
    for axis, index in varying.items():
        # Looked up, so that an index beyond its axis is undefined, and not a place in the next row.
        offsets = constant(np.arange(x.shape[axis]) * math.prod(x.shape[axis + 1 :]))
        steps = b.gather(offsets, b.flatten(index), 0)
        places = places + b.reshape(steps, index.shape + (1,) * trailing)
    return places


def fills_a_mask(x: Any, indices: Sequence[Any], values: Any) -> bool:
    """Whether `x[indices] = values` is a `where`, whatever the mask holds. Tensors or nodes."""
    *skipped, mask = indices
    if mask is None or mask.dtype not in (torch.bool, BOOL) or any(i is not None for i in skipped):
        return False
    trailing = x.ndim - len(skipped) - mask.ndim
    return all(length == 1 for length in values.shape[: max(values.ndim - trailing, 0)])


def _index_put(x: Node, indices: Sequence[Any], values: Node, accumulate: bool = False) -> Node:
    if not fills_a_mask(x, indices, values):
        return _put(x, _subscripted(x, indices), values, "sum" if accumulate else None)
    trailing = x.ndim - len(indices) + 1 - indices[-1].ndim
    mask = b.reshape(indices[-1], indices[-1].shape + (1,) * trailing)
    values = b.reshape(values, values.shape[max(values.ndim - trailing, 0) :])
    return b.where(mask, x + values if accumulate else values, x)


def _on_axis(x: Node, dim: int, index: Node) -> Node:
    return _subscripted(x if x.ndim else b.flatten(x), [*[None] * (dim % max(x.ndim, 1)), index])


def _embedding(table: Node, index: Node, padding: int = -1, by_frequency: bool = False) -> Node:
    """The row at `padding` gets no gradient. `by_frequency` divides a row's by its count."""
    if by_frequency:
        counts = _put(constant(np.zeros((table.shape[0], 1)), table.dtype), index, 1, "sum")
        table = behind_autograd(table, table / b.maximum(counts, 1))
    if padding >= 0:
        table = b.where(b.eq(b.positions(table, 0), padding), apply("detach", table), table)
    return pick(table, _on_axis(table, 0, index))


def _index_reduce(
    x: Node, dim: int, index: Node, new: Operand, how: str | None = None, include_self: bool = True
) -> Node:
    return _put(x, _on_axis(x, dim, index), new, how, include_self)


def _corner(x: Node, like: Node, but: int | None = None) -> Node:
    sizes = [None if axis == but else length for axis, length in enumerate(like.shape)]
    return b.index(x, tuple(map(slice, sizes)))


def _gather(x: Node, dim: int, index: Node) -> Node:
    if not (x.ndim and index.ndim):
        return pick(x, index)
    if index.op == "const":
        return pick(x, _lane_places(x, dim, index))
    return b.gather(_corner(x, index, dim % x.ndim), index, dim)


def _lane_places(x: Node, dim: int, index: Node) -> Node:
    if not (x.ndim and index.ndim):
        return index
    lanes = [constant(grid) for grid in np.indices(index.shape, sparse=True)]
    lanes[dim] = index
    return _subscripted(x, lanes)


def _scatter(
    x: Node,
    dim: int,
    index: Node,
    values: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    values = _corner(values, index) if isinstance(values, Node) and values.ndim else values
    return _put(x, _lane_places(x, dim, index), values, reduce, include_self)


def _masked_places(x: Node, mask: Node) -> tuple[Node, Node]:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    chosen = np.broadcast_to(fixed(mask, "the mask"), shape)
    return b.broadcast_to(x, shape), constant(np.flatnonzero(chosen))


def _masked_scatter(x: Node, mask: Node, values: Node) -> Node:
    x, places = _masked_places(x, mask)
    return put(x, places, b.index(b.flatten(values), slice(places.size)))


def _pad(x: Node, widths: Sequence[int], value: Operand = 0) -> Node:
    """`widths` come in pairs, from the last axis back."""
    ends = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2], strict=True)]
    return pad(
        x,
        b.cast(value, x.dtype) if isinstance(value, Node) else constant(value, x.dtype),
        [(0, 0, 0)] * (x.ndim - len(ends)) + ends[::-1],
    )


def adjoint(move: Callable[[torch.Tensor], torch.Tensor], g: Node, shape: Sequence[int]) -> Node:
    """For each element of an array of this shape, the sum of `g` where `move` copies it to."""
    numbered = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).reshape(shape)
    places = constant(move(numbered).numpy().astype(np.int64).reshape(g.shape) - 1)
    return put(constant(np.zeros(shape), g.dtype), places, g, "sum")


def _fold(x: Node, size: Sequence[int], kernel: Sequence[int], *geometry: Any) -> Node:
    shape = (*x.shape[:-2], x.shape[-2] // math.prod(kernel), *size)
    return adjoint(lambda a: torch.ops.aten.im2col(a, kernel, *geometry), x, shape)


RULES: dict[str, Rule] = {
    "unfold_backward": lambda g, shape, *window: adjoint(lambda a: a.unfold(*window), g, shape),
    "col2im": _fold,
    "index": lambda x, indices: pick(x, _subscripted(x, indices)),
    "index_put": _index_put,
    "index_select": lambda x, dim, index: pick(x, _on_axis(x, dim, index)),
    "embedding": _embedding,
    "index_copy": _index_reduce,
    "index_fill": _index_reduce,
    "index_reduce": _index_reduce,
    "index_add": lambda x, dim, index, values, alpha=1: _index_reduce(
        x, dim, index, scaled(values, alpha), "sum"
    ),
    "take": lambda x, index: pick(x, wrapped(index, x.size)),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_reduce": _scatter,
    "scatter_add": partial(_scatter, reduce="sum"),
    "masked_select": lambda x, mask: pick(*_masked_places(x, mask)),
    "masked_scatter": _masked_scatter,
    "constant_pad_nd": _pad,
}
