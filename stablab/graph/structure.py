"""Which elements of a graph's inputs and outputs belong together."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np

from stablab.formats import Array, without_repeats
from stablab.graph.emulate import compute
from stablab.graph.node import LARGE, Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form


def groups(
    inputs: Mapping[str, Node], outputs: Sequence[Node], ignoring: Collection[str] = ()
) -> tuple[dict[str, Array], list[Array]]:
    """Label every element, so that those linked by shared inputs have the same label.

    Labels count from 0. An element that depends on no input but the ignored has the label −1.
    """
    own: dict[str, Array] = {}
    count = 0
    for name, node in inputs.items():
        fresh = np.arange(count, count + node.size, dtype=np.int32).reshape(node.shape)
        own[name] = np.full(node.shape, -1, np.int32) if name in ignoring else fresh
        count += node.size

    labels: dict[Node, Array] = {}  # broadcast from as few elements as there are labels
    root = np.append(np.arange(count, dtype=np.int32), np.int32(-1))

    def link(members: Array, top: Array) -> Array:
        if (linked := (members >= 0) & (members != top)).any():
            _unite(root, *(np.broadcast_to(x, linked.shape)[linked] for x in (members, top)))
        return top

    def join(members: Array, axis: int) -> Array:
        members = without_repeats(members)
        return link(members, members.max(axis, keepdims=True, initial=-1))

    def join_each(first: Array, second: Array) -> Array:
        first, second = without_repeats(first), without_repeats(second)
        shape = np.broadcast_shapes(first.shape, second.shape)
        if math.prod(shape) > LARGE and min(first.min(), second.min()) >= 0:
            # Each of the one meets all of the other along an axis that only the other has.
            first, second = (
                x.reshape((1,) * (len(shape) - x.ndim) + x.shape) for x in (first, second)
            )
            for axis in np.flatnonzero(np.not_equal(first.shape, second.shape)).tolist():
                first, second = join(first, axis), join(second, axis)
        top = np.maximum(first, second)
        return link(second, link(first, top))

    order = toposort(outputs)
    last_use = {arg: node for node in order for arg in node.args}
    for node in order:
        args = [labels[arg] for arg in node.args]
        if node.form is Form.LEAF:
            label = own[node.params["name"]] if node.op == "input" else np.array(-1, np.int32)
        elif node.op == "gather":
            label = join_each(join(args[0], node.params["axis"]), args[1])
        elif node.form is Form.MOVE:
            mover = Node(node.op, node.args, node.shape, root.dtype, node.params)
            label = compute(mover, [x[None] for x in args])[0]
        elif node.form in ELEMENTWISE:
            label = reduce(join_each, args)
        elif node.form is Form.MATRIX:
            label = reduce(join_each, (join(join(x, -1), -2) for x in args))
        else:
            label = join(args[0], node.params["axis"])
        labels[node] = np.broadcast_to(label, node.shape)
        for arg in {arg for arg in node.args if last_use[arg] is node} - {*outputs}:
            del labels[arg]

    while not np.array_equal(jumped := root[root], root):
        root = jumped
    return {name: root[x] for name, x in own.items()}, [root[labels[node]] for node in outputs]


def _unite(root: Array, first: Array, second: Array) -> None:
    """Join each pair's components, by hooking the greater root to the lesser."""
    while True:
        first, second = _root_of(root, first), _root_of(root, second)
        if not (apart := first != second).any():
            return
        first, second = first[apart], second[apart]
        hooked = np.maximum(first, second)
        np.minimum.at(root, hooked, np.minimum(first, second))
        while not np.array_equal(jumped := root[root[hooked]], root[hooked]):
            root[hooked] = jumped


def _root_of(root: Array, members: Array) -> Array:
    while not np.array_equal(parents := root[members], members):
        members = parents
    return members


def largest_by_group(sizes: Array, labels: Array, wanted: Array) -> Array:
    return by_group(np.maximum, sizes, labels, wanted)


def by_group(merge: np.ufunc, sizes: Array, labels: Array, wanted: Array) -> Array:
    """For each label in `wanted`, the `sizes` with that label merged, or 0.

    `sizes` is (batch, elements), with one label for each element.
    """
    if len(labels) > LARGE:  # too many to sort
        peaks = np.zeros((len(sizes), max(labels.max(), wanted.max()) + 2), sizes.dtype)
        for own, row in zip(peaks, sizes, strict=True):
            merge.at(own, labels, row)
        return peaks[:, wanted]
    order = np.argsort(labels, kind="stable")
    names, starts = np.unique(labels[order], return_index=True)
    if not len(names):
        return np.zeros((len(sizes), len(wanted)))
    if len(names) == len(labels) and np.array_equal(labels, wanted):
        return sizes
    peaks = merge.reduceat(sizes[:, order], starts, axis=1)
    place = np.minimum(np.searchsorted(names, wanted), len(names) - 1)
    return np.where(names[place] == wanted, peaks[:, place], 0)
