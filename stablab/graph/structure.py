"""Which elements of a graph's inputs and outputs belong together."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from stablab.formats import Array
from stablab.graph.emulate import compute
from stablab.graph.node import INT, Node, toposort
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
        fresh = np.arange(count, count + node.size).reshape(node.shape)
        own[name] = np.full(node.shape, -1) if name in ignoring else fresh
        count += node.size

    labels: dict[Node, Array] = {}
    links: list[Array] = [np.empty((2, 0), np.int64)]

    def join(members: Array, axis: int) -> Array:
        top = members.max(axis, keepdims=True, initial=-1)
        linked = (members >= 0) & (members != top)
        if linked.any():
            links.append(np.stack([members[linked], np.broadcast_to(top, members.shape)[linked]]))
        return top

    for node in toposort(outputs):
        args = [labels[arg] for arg in node.args]
        if node.form is Form.LEAF:
            label = own[node.params["name"]] if node.op == "input" else np.array(-1)
        elif node.op == "gather":
            lanes = join(args[0], node.params["axis"])
            label = join(np.stack(np.broadcast_arrays(lanes, args[1])), 0)[0]
        elif node.form is Form.MOVE:
            mover = Node(node.op, node.args, node.shape, INT, node.params)
            label = compute(mover, [x[None] for x in args])[0]
        elif node.form in ELEMENTWISE:
            label = args[0] if len(args) == 1 else join(np.stack(np.broadcast_arrays(*args)), 0)[0]
        elif node.form is Form.MATRIX:
            label = join(np.stack([join(join(x, -1), -2) for x in args]), 0)[0]
        else:
            label = join(args[0], node.params["axis"])
        labels[node] = np.broadcast_to(label, node.shape)

    root = np.append(_roots(count, np.concatenate(links, axis=1)), -1)
    return {name: root[x] for name, x in own.items()}, [root[labels[node]] for node in outputs]


def _roots(count: int, links: Array) -> Array:
    """Connected components by hooking and pointer jumping."""
    root = np.arange(count)
    while not np.array_equal(*(ends := root[links])):
        np.minimum.at(root, ends.max(axis=0), ends.min(axis=0))
        while not np.array_equal(jumped := root[root], root):
            root = jumped
    return root


def largest_by_group(sizes: Array, labels: Array, wanted: Array) -> Array:
    """For each label in `wanted`, the largest of `sizes` with that label, or 0.

    `sizes` is (batch, elements), with one label for each element.
    """
    order = np.argsort(labels, kind="stable")
    names, starts = np.unique(labels[order], return_index=True)
    if not len(names):
        return np.zeros((len(sizes), len(wanted)))
    if len(names) == len(labels) and np.array_equal(labels, wanted):
        return sizes
    peaks = np.maximum.reduceat(sizes[:, order], starts, axis=1)
    place = np.minimum(np.searchsorted(names, wanted), len(names) - 1)
    return np.where(names[place] == wanted, peaks[:, place], 0)
