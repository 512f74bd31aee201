"""Reading and writing through keys that are fixed, traced integers or traced masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph.indexing import pick, pick_or, senders, wrapped
from stablab.graph.node import BOOL, INT, Node, constant
from stablab.tracing.numpy import masks
from stablab.tracing.numpy.dispatch import Function, handles, rule, writable
from stablab.tracing.numpy.recording import recording
from stablab.tracing.numpy.values import (
    Traced,
    concrete,
    has_tracers,
    known,
    lift,
    numbered,
    pack,
    snapshot,
    wrap,
)
from stablab.tracing.refusal import Unsupported


@dataclass
class Candidates:
    """Each element of `x[key]` is one of a fixed few: `x.flat[table[..., which]]`."""

    table: Array
    which: Node  # with a last axis of length 1

    def read(self, x: Node) -> Node:
        return b.reshape(b.gather(pick(x, self.table), self.which, -1), self.table.shape[:-1])

    def arrivals(self, x: Node, values: Node) -> tuple[Node, Node]:
        """For each element of `x`, in order: the values that may be sent to it, and which are."""
        length = self.table.shape[-1]
        sources = senders(self.table.ravel(), x.size).reshape((*x.shape, -1))
        chosen = b.eq(wrapped(self.which, length), np.arange(length))
        return pick(values, sources // length), pick_or(chosen, sources, constant(False))

    def write(self, x: Node, values: Node) -> Node:
        offered, sent = self.arrivals(x, values)
        last = b.reduce("max", b.where(sent, b.positions(sent, -1), -1), -1, keepdims=True)
        if sent.shape[-1] > 1:
            offered = b.gather(offered, last, -1)
        return b.where(b.reshape(last, x.shape) >= 0, b.reshape(offered, x.shape), x)


def _is_dynamic(item: Any) -> bool:
    return isinstance(item, Traced) and item.node.dtype == INT and item.varies


def _items(key: Any) -> tuple[Any, ...]:
    """The key's parts, with all but its traced integers settled."""
    items = key if isinstance(key, tuple) else (key,)
    packed = [pack(x) if type(x) is list and has_tracers(x) else x for x in items]
    return tuple(x if _is_dynamic(x) else known(x) for x in packed)


def _dynamic_axes(items: tuple[Any, ...], ndim: int) -> dict[int, int]:
    """For each traced integer's place in the key, the axis that it indexes."""

    def width(item: Any) -> int:
        if item is None or item is Ellipsis:
            return 0
        if isinstance(item, Traced | slice):
            return 1
        return np.ndim(item) if np.asarray(item).dtype == BOOL else 1

    widths = [width(item) for item in items]
    widths = [
        ndim - sum(widths) if x is Ellipsis else n for x, n in zip(items, widths, strict=True)
    ]
    return {i: sum(widths[:i]) for i, item in enumerate(items) if isinstance(item, Traced)}


def _real_key(items: tuple[Any, ...], x: Node) -> tuple[Any, ...]:
    key = list(concrete(items))
    if recording().questions.diverged:  # an overruled test may have kept the index in range
        for place, axis in _dynamic_axes(items, x.ndim).items():
            key[place] = np.clip(key[place], -x.shape[axis], x.shape[axis] - 1)
    return tuple(key)


def _choices(items: tuple[Any, ...], x: Node) -> Candidates:
    axes = _dynamic_axes(items, x.ndim)
    at_zero = [np.zeros(v.node.shape, int) if i in axes else v for i, v in enumerate(items)]
    first = np.asarray(numbered(x.shape)[tuple(at_zero)])
    offsets, which = np.zeros(1, int), None
    for place, axis in axes.items():
        index, length = items[place].node, x.shape[axis]
        # Indexing an array that counts along this axis shows where NumPy puts each index.
        shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
        counting = np.arange(index.size).reshape((-1,) + (1,) * (x.ndim - 1 - axis))
        key = (*at_zero[:place], numbered(index.shape), *at_zero[place + 1 :])
        spread = pick(index, np.asarray(np.broadcast_to(counting, shape)[key])[..., None])
        which = spread if which is None else which * length + wrapped(spread, length)
        steps = np.arange(length) * math.prod(x.shape[axis + 1 :])
        offsets = (offsets[:, None] + steps).ravel()
    assert which is not None
    return Candidates(first[..., None] + offsets, which)


def _is_lazy_mask(key: Any, x: Traced) -> bool:
    if not (isinstance(key, Traced) and key.node.dtype == BOOL and key.varies):
        return False
    return key.node.shape == x.node.shape[: key.node.ndim]


@handles("indexing", "")
def _get(function: Function, x: Traced, key: Any) -> Any:
    if x.selection and (both := masks.within(x, key)) is not None:
        return masks.select(x.selection.full, both)
    if _is_lazy_mask(key, x):
        return masks.select(x, key)
    items = _items(key)
    value = x.value[_real_key(items, x.node)]
    if has_tracers(items):
        result = wrap(_choices(items, x.node).read(x.node), value)
    else:
        result = wrap(b.index(x.node, items), value)
    result.share(x, lambda positions: positions[known(items)])
    return result


def _fitted(value: Any, x: Traced, shape: tuple[int, ...]) -> Node:
    node = lift(value, x.kind)
    return b.broadcast_to(b.reshape(node, node.shape[max(node.ndim - len(shape), 0) :]), shape)


@handles("assignment", "")
def _set(function: Function, x: Traced, key: Any, value: Any) -> None:
    if (outer := x.selection) and (both := masks.within(x, key)) is not None:
        chosen = masks.selection_of(value)
        mask = masks.aligned(both, outer.full)
        if masks.agree(chosen, mask, outer.rank) if chosen else masks.is_scalar(value):
            x.selection = replace(outer, full=snapshot(outer.full))
            return _set(function, x.selection.full, both, value)
    if _is_lazy_mask(key, x) and isinstance(x.value, np.ndarray):
        mask, chosen = masks.aligned(key, x), masks.selection_of(value)
        if masks.agree(chosen, mask, key.node.ndim) if chosen else masks.is_scalar(value):
            new = chosen.full if chosen else value
            node = b.reshape(b.where(mask.node, lift(new, x.kind), x.node), x.node.shape)
            np.copyto(x.value, concrete(new), "unsafe", mask.value)
            return x.overwrite(node)
    items = _items(key)
    old, real_key = x.node, _real_key(items, x.node)
    x.value[real_key] = concrete(value)
    new = _fitted(value, x, np.shape(x.value[real_key]))
    if len(items) == 1 and items[0] is Ellipsis:
        return x.overwrite(new)
    if has_tracers(items) and new.size:
        return x.overwrite(_choices(items, old).write(old, new))
    return x.overwrite(b.assign(old, real_key, new))


@handles("at", "ufunc.")
def _at(function: Any, x: Any, key: Any, *operands: Any) -> None:
    signs = {np.add: Node.__add__, np.subtract: Node.__sub__}
    if function.__self__ not in signs or not isinstance(x, Traced):
        raise Unsupported
    if not x.node.is_float and (x.node.dtype == BOOL or lift(operands[0]).is_float):
        raise Unsupported(f"with each sum converted to {x.kind}")
    items, old = _items(key), x.node
    real_key = _real_key(items, old)
    values = _fitted(operands[0], x, np.shape(x.value[real_key]))
    function(x.value, real_key, concrete(operands[0]))
    if not values.size:
        return
    if has_tracers(items):
        choices = _choices(items, old)
    else:
        table = np.asarray(numbered(old.shape)[items])[..., None]
        choices = Candidates(table, constant(np.zeros_like(table)))
    offered, sent = choices.arrivals(old, values)
    x.overwrite(signs[function.__self__](old, b.reduce("sum", b.where(sent, offered, 0), -1)))


@handles("take")
def _take(function: Function, a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
    x = pack(a).ravel() if axis is None else pack(a)
    axis = np.lib.array_utils.normalize_axis_index(axis or 0, x.ndim)
    modes: dict[str, Callable[[Any, int], Any]] = {
        "raise": lambda i, n: i,
        "wrap": np.remainder,
        "clip": lambda i, n: np.clip(i, 0, n - 1),
    }
    index = modes[mode](pack(indices).astype(INT), x.shape[axis])
    return x[(slice(None),) * axis + (index,)].copy()


@rule("take_along_axis")
def _take_along_axis(dtype: Any, arr: Any, indices: Any, axis: Any = -1) -> Node:
    x, index = lift(arr), lift(indices)
    if not recording().admit(index):
        return b.rearrange(lambda a: np.take_along_axis(a, known(indices), axis), x)
    return b.gather(b.flatten(x), index, 0) if axis is None else b.gather(x, index, axis)


@handles("put_along_axis")
def _put_along_axis(function: Function, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        raise Unsupported("with axis=None")
    key: list[Any] = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    writable(arr)[tuple(key)] = values


@handles("copyto")
def _copyto(function: Function, dst: Any, src: Any, casting: Any = None, where: Any = True) -> None:
    writable(dst)[...] = src if where is True else np.where(where, src, dst)


def _as_mask(condition: Any, x: Any) -> Any:
    """A condition with as many elements as `x`, as the mask that indexes it."""
    mask = pack(condition).astype(bool, copy=False)
    return mask if masks.shared([x, mask]) else mask.reshape(x.shape)


@handles("extract")
def _extract(function: Function, condition: Any, arr: Any) -> Any:
    x, mask = pack(arr), pack(condition)
    if masks.shared([x, mask]) or x.shape == mask.shape:
        return x[_as_mask(mask, x)]
    return x.ravel()[np.flatnonzero(mask)]


@handles("place")
def _place(function: Function, arr: Any, mask: Any, vals: Any) -> None:
    chosen, own = _as_mask(mask, writable(arr)), masks.selection_of(vals)
    whole = masks.within(arr, chosen)
    whole = chosen if whole is None else whole
    if (own and vals.ndim == 1 and masks.agree(own, whole, whole.ndim)) or masks.is_scalar(vals):
        arr[chosen] = vals
    elif (settled := known(chosen)).any():
        arr[settled] = np.resize(pack(vals), settled.sum())


@handles("putmask")
def _putmask(function: Function, a: Any, /, mask: Any, values: Any) -> None:
    chosen = _as_mask(mask, writable(a))
    if not masks.is_scalar(values):
        values = (values if masks.shared([a, values]) else np.resize(pack(values), a.shape))[chosen]
    a[chosen] = values


@handles("fill_diagonal")
def _fill_diagonal(function: Function, a: Any, val: Any, wrap: bool = False) -> None:
    def filled(array: Array, values: Array) -> Array:
        function(array, values, wrap)
        return array

    node = b.rearrange(filled, writable(a).node, lift(val, a.kind))
    filled(a.value, concrete(val))
    a.overwrite(node)


@handles("nonzero flatnonzero argwhere")
def _nonzero(function: Function, a: Any) -> Any:
    return function(known(pack(a).astype(bool)))


@handles("choose")
def _choose(function: Function, a: Any, choices: Any) -> Any:
    index, *options = np.broadcast_arrays(pack(a), *choices)
    return np.take_along_axis(np.stack(options), index.astype(INT)[None], 0)[0]
