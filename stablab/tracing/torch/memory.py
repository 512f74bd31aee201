"""Which node each tensor holds now.

Nodes belong to storages, not to tensors, so a write through one view shows in all the others.
A storage holds real numbers: a complex tensor is a view of it with a last axis of 2.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.indexing import pick, put
from stablab.graph.node import LARGE, Node, apply, constant
from stablab.tracing.torch.tensors import (
    NODE_DTYPES,
    has_memory,
    is_traceable,
    part_dtype,
    to_array,
)


@dataclass(eq=False)
class Contents:
    """A storage's elements: the one at offset `i` is element `order[i]` of `node`, or else `i`."""

    node: Node
    order: Array | None = None

    @property
    def size(self) -> int:
        return self.node.size if self.order is None else len(self.order)

    def at(self, offsets: Array) -> Node:
        places = offsets if self.order is None else self.order[offsets]
        if self.node.op == "const" and not self.node.is_float:
            return constant(self.node.params["value"].ravel()[places], self.node.dtype)
        return pick(self.node, places)

    def of(self, tensor: torch.Tensor) -> Node:
        is_known = self.node.op == "const" and not self.node.is_float
        if self.order is None and max(self.size, tensor.numel()) > LARGE and not is_known:
            return b.strided(self.node, *_layout(tensor))
        return self.at(_offsets(tensor))

    def flat(self) -> Node:
        return self.at(np.arange(self.size))


@dataclass(eq=False)
class Storage:
    owner: torch.UntypedStorage  # kept alive, so that its address is not used again
    dtype: torch.dtype
    seen: Array  # its bytes after the last recorded write
    # `detach` shares the values but not the gradient, so it starts another history.
    histories: list[Contents]


@dataclass(frozen=True)
class Alias:
    """What a view inherits from its base, beyond strides."""

    tensor: torch.Tensor  # kept alive too
    history: int = 0
    drift: Node | None = None  # added to its offsets: x[i] starts elsewhere for another i


def detached(node: Node) -> Node:
    return apply("detach", node) if node.is_float and node.op not in ("const", "detach") else node


def behind_autograd(new: Node, old: Node) -> Node:
    """The new value with the old one's gradient, after a write that autograd did not see."""
    if detached(old) is old:
        return detached(new)
    return detached(new) + (old - detached(old))


def _layout(tensor: torch.Tensor) -> tuple[Shape, Shape, int]:
    """Its shape, its strides and its start, in real numbers."""
    shape, strides, start = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    if tensor.is_complex():
        return (*shape, 2), (*(2 * n for n in strides), 1), 2 * start
    return shape, strides, start


def _offsets(tensor: torch.Tensor) -> Array:
    return b.strided_places(*_layout(tensor))


def _signed(tensor: torch.Tensor, node: Node) -> Node:
    """Between what a view shows and what its storage holds, which `conj` leaves alone."""
    node = c.from_pairs(node).conj().pairs() if tensor.is_conj() else node
    return -node if tensor.is_neg() else node


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    """Whether its elements are all of its storage's, in their own order."""
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _whole(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _bytes(whole: torch.Tensor) -> Array:
    return to_array(whole).view(np.uint8)


def _holds(whole: torch.Tensor, seen: Array) -> bool:
    word = torch.int64 if len(seen) % 8 == 0 and len(seen) else torch.uint8  # for speed
    return torch.equal(_whole(whole, word).cpu(), torch.from_numpy(seen).view(word))


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Memory:
    def __init__(self, unknown: Callable[[torch.Tensor, str], Node]) -> None:
        self._unknown = unknown
        self._storages: dict[int, Storage] = {}
        self._aliases: dict[int, Alias] = {}

    def read(self, tensor: torch.Tensor) -> Node:
        """Its values; as pairs, if it is complex."""
        if not is_traceable(tensor):
            return self._unknown(tensor, f"on a {tensor.dtype}, {tensor.layout} tensor")
        if not has_memory(tensor):
            return constant(np.zeros(_layout(tensor)[0]), NODE_DTYPES[tensor.dtype])
        storage, alias = self._storage(tensor), self._alias(tensor)
        if storage.dtype != part_dtype(tensor):
            return self._unknown(tensor, "on the bits of another dtype")
        whole = _whole(tensor, storage.dtype)
        if not _holds(whole, storage.seen):
            lost = self._unknown(whole, "on values that code outside PyTorch wrote")
            storage.seen = _bytes(whole)
            storage.histories = [Contents(lost) for _ in storage.histories]
        contents = storage.histories[alias.history]
        if alias.drift is None:
            return _signed(tensor, contents.of(tensor))
        return _signed(tensor, pick(contents.flat(), alias.drift + _offsets(tensor)))

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        """`tensor` is new, and holds `node`."""
        seen = _bytes(_whole(tensor, torch.uint8))
        order = None
        if not _fills_its_storage(tensor):
            order = np.zeros(len(seen) // part_dtype(tensor).itemsize, np.int64)
            order[_offsets(tensor).ravel()] = np.arange(node.size)
        self._storages[address(tensor)] = Storage(
            tensor.untyped_storage(),
            part_dtype(tensor),
            seen,
            [Contents(_signed(tensor, node), order)],
        )

    def write(self, tensor: torch.Tensor, node: Node, *, tracked: bool) -> None:
        """`tensor` was overwritten with `node`; `tracked` if autograd saw that."""
        storage, alias = self._storage(tensor), self._alias(tensor)
        seen = _bytes(_whole(tensor, torch.uint8))
        if len(seen) != len(storage.seen):  # an `out=` argument was resized
            self.bind(tensor, node)
            return
        storage.seen, node = seen, _signed(tensor, node)
        if (
            tracked
            and len(storage.histories) == 1
            and _fills_its_storage(tensor)
            and not alias.drift
        ):
            storage.histories = [Contents(node)]
            return
        offsets = _offsets(tensor)
        places = constant(offsets) if alias.drift is None else alias.drift + offsets
        for history, contents in enumerate(storage.histories):
            value = node
            if not tracked or history != alias.history:
                old = contents.at(offsets) if alias.drift is None else pick(contents.flat(), places)
                value = behind_autograd(node, old)
            if alias.drift is None and len(np.unique(offsets)) == contents.size == node.size:
                contents.node, contents.order = value, np.argsort(offsets.ravel())
            else:
                contents.node, contents.order = put(contents.flat(), places, value), None

    def share(self, view: torch.Tensor, base: torch.Tensor, drift: Node | None = None) -> None:
        self._storage(base)
        alias = self._alias(base)
        if drift is not None:
            drift = 2 * drift if base.is_complex() else drift
            alias = replace(alias, drift=drift if alias.drift is None else alias.drift + drift)
        self._aliases[view._cdata] = replace(alias, tensor=view)

    def cut(self, tensor: torch.Tensor) -> None:
        """From now on no gradient flows from `tensor` to what its storage holds."""
        storage, alias = self._storage(tensor), self._alias(tensor)
        contents = storage.histories[alias.history]
        storage.histories.append(Contents(detached(contents.node), contents.order))
        self._aliases[tensor._cdata] = replace(alias, history=len(storage.histories) - 1)

    def mark(self, tensor: torch.Tensor) -> Node | None:
        """A node of its own, through which all later uses of the tensor go; None for a view."""
        if not _fills_its_storage(tensor) or tensor.is_complex():
            return None
        storage, old = self._storage(tensor), self.read(tensor)
        storage.histories.append(Contents(node := Node("cast", (old,), old.shape, old.dtype)))
        self._aliases[tensor._cdata] = Alias(tensor, len(storage.histories) - 1)
        return node

    def repoint(self, tensor: torch.Tensor, source: torch.Tensor, old: Node) -> None:
        """After `tensor.data = source`, which keeps the gradient that `tensor` had."""
        self.share(tensor, source)
        self.cut(tensor)
        if _layout(tensor)[0] == old.shape:
            contents = self._storage(tensor).histories[-1]
            value = behind_autograd(self.read(source), old)
            contents.node = put(contents.flat(), constant(_offsets(tensor)), value)
            contents.order = None

    def _alias(self, tensor: torch.Tensor) -> Alias:
        return self._aliases.get(tensor._cdata) or Alias(tensor)

    def _storage(self, tensor: torch.Tensor) -> Storage:
        """One that no recorded operation made, such as a weight's, is a constant."""
        if address(tensor) not in self._storages:
            values = to_array(_whole(tensor, part_dtype(tensor)))
            contents = Contents(constant(values, NODE_DTYPES[tensor.dtype]))
            self._storages[address(tensor)] = Storage(
                tensor.untyped_storage(), part_dtype(tensor), values.view(np.uint8), [contents]
            )
        return self._storages[address(tensor)]
