"""Which node each tensor holds now.

Nodes belong to storages, not to tensors, so a write through one view shows in all the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from stablab.formats import Array
from stablab.graph.indexing import pick, put
from stablab.graph.node import Node, apply, constant
from stablab.tracing.torch.tensors import NODE_DTYPES, is_plain, to_array


@dataclass(eq=False)
class Contents:
    """A storage's elements: the one at offset `i` is element `order[i]` of `node`."""

    node: Node
    order: Array

    def at(self, offsets: Array) -> Node:
        places = self.order[offsets]
        if self.node.op == "const" and not self.node.is_float:
            return constant(self.node.params["value"].ravel()[places], self.node.dtype)
        return pick(self.node, places)

    def flat(self) -> Node:
        return self.at(np.arange(len(self.order)))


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


def _offsets(tensor: torch.Tensor) -> Array:
    offsets = np.array(tensor.storage_offset())
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(length) * stride
    return offsets


def _whole(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _bytes(whole: torch.Tensor) -> Array:
    return to_array(whole).view(np.uint8)


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Memory:
    def __init__(self, unknown: Callable[[torch.Tensor, str], Node]) -> None:
        self._unknown = unknown
        self._storages: dict[int, Storage] = {}
        self._aliases: dict[int, Alias] = {}

    def read(self, tensor: torch.Tensor) -> Node:
        if not is_plain(tensor):
            return self._unknown(tensor, f"on a {tensor.dtype}, {tensor.layout} tensor")
        storage, alias = self._storage(tensor), self._alias(tensor)
        if storage.dtype != tensor.dtype:
            return self._unknown(tensor, "on the bits of another dtype")
        whole = _whole(tensor, tensor.dtype)
        if not np.array_equal(storage.seen, _bytes(whole)):
            lost = self._unknown(whole, "on values that code outside PyTorch wrote")
            storage.seen = _bytes(whole)
            storage.histories = [Contents(lost, np.arange(lost.size)) for _ in storage.histories]
        contents = storage.histories[alias.history]
        if alias.drift is None:
            return contents.at(_offsets(tensor))
        return pick(contents.flat(), alias.drift + _offsets(tensor))

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        """`tensor` is new, and holds `node`."""
        seen = _bytes(_whole(tensor, torch.uint8))
        order = np.zeros(len(seen) // tensor.element_size(), np.int64)
        order[_offsets(tensor).ravel()] = np.arange(node.size)
        self._storages[address(tensor)] = Storage(
            tensor.untyped_storage(), tensor.dtype, seen, [Contents(node, order)]
        )

    def write(self, tensor: torch.Tensor, node: Node, *, tracked: bool) -> None:
        """`tensor` was overwritten with `node`; `tracked` if autograd saw that."""
        storage, alias = self._storage(tensor), self._alias(tensor)
        seen = _bytes(_whole(tensor, torch.uint8))
        if len(seen) != len(storage.seen):  # an `out=` argument was resized
            self.bind(tensor, node)
            return
        storage.seen = seen
        offsets = _offsets(tensor)
        places = constant(offsets) if alias.drift is None else alias.drift + offsets
        for history, contents in enumerate(storage.histories):
            value = node
            if not tracked or history != alias.history:
                old = contents.at(offsets) if alias.drift is None else pick(contents.flat(), places)
                value = behind_autograd(node, old)
            if alias.drift is None and len(np.unique(offsets)) == len(contents.order) == node.size:
                contents.node, contents.order = value, np.argsort(offsets.ravel())
            else:
                contents.node = put(contents.flat(), places, value)
                contents.order = np.arange(contents.node.size)

    def share(self, view: torch.Tensor, base: torch.Tensor, drift: Node | None = None) -> None:
        self._storage(base)
        alias = self._alias(base)
        if drift is not None:
            alias = replace(alias, drift=drift if alias.drift is None else alias.drift + drift)
        self._aliases[view._cdata] = replace(alias, tensor=view)

    def cut(self, tensor: torch.Tensor) -> None:
        """From now on no gradient flows from `tensor` to what its storage holds."""
        storage, alias = self._storage(tensor), self._alias(tensor)
        contents = storage.histories[alias.history]
        storage.histories.append(Contents(detached(contents.node), contents.order))
        self._aliases[tensor._cdata] = replace(alias, history=len(storage.histories) - 1)

    def repoint(self, tensor: torch.Tensor, source: torch.Tensor, old: Node) -> None:
        """After `tensor.data = source`, which keeps the gradient that `tensor` had."""
        self.share(tensor, source)
        self.cut(tensor)
        if tuple(tensor.shape) == old.shape:
            contents = self._storage(tensor).histories[-1]
            value = behind_autograd(self.read(source), old)
            contents.node = put(contents.flat(), constant(_offsets(tensor)), value)
            contents.order = np.arange(contents.node.size)

    def _alias(self, tensor: torch.Tensor) -> Alias:
        return self._aliases.get(tensor._cdata) or Alias(tensor)

    def _storage(self, tensor: torch.Tensor) -> Storage:
        """One that no recorded operation made, such as a weight's, is a constant."""
        if address(tensor) not in self._storages:
            values = to_array(_whole(tensor, tensor.dtype))
            contents = Contents(constant(values, NODE_DTYPES[tensor.dtype]), np.arange(values.size))
            self._storages[address(tensor)] = Storage(
                tensor.untyped_storage(), tensor.dtype, values.view(np.uint8), [contents]
            )
        return self._storages[address(tensor)]
