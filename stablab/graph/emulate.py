"""Evaluate a graph with NumPy, each node in its own dtype, on a batch of inputs.

This simulates gradients and finds blame. What a function computes is measured by calling it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from stablab.formats import Array, convert
from stablab.graph.blocks import in_blocks
from stablab.graph.build import viewed
from stablab.graph.node import Node, promote, toposort
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, Form

Adjustment: TypeAlias = Callable[[Node, Array], Array]


def emulate(outputs: Sequence[Node], inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs' values. Inputs and results have a leading batch axis."""
    outputs, first = in_blocks(outputs)
    batch, wanted = max((len(x) for x in inputs.values()), default=1), set(outputs)
    values = {node: x for node, x in steps([*first, *outputs], inputs) if node in wanted}
    return [np.broadcast_to(values[node], (batch, *node.shape)) for node in outputs]


def steps(
    outputs: Sequence[Node], inputs: Mapping[str, Array], adjust: Adjustment | None = None
) -> Iterator[tuple[Node, Array]]:
    """Each node with its value, operands first. `adjust` may change a value before it is used."""
    order = toposort(outputs)
    last_use = {arg: node for node in order for arg in node.args}
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in order:
            operands = [values[arg] for arg in node.args]
            x = inputs[node.params["name"]] if node.op == "input" else compute(node, operands)
            x = convert(x, node.dtype)
            values[node] = x = convert(adjust(node, x), node.dtype) if adjust else x
            yield node, x
            for arg in node.args:
                if last_use[arg] is node:
                    values.pop(arg, None)


def compute(node: Node, args: Sequence[Array]) -> Array:
    """One node, from its operands' values. A constant has a batch axis of length 1."""
    kernel = PRIMITIVES[node.op].kernel
    if kernel is None:
        return _leaf(node)[None] if node.form is Form.LEAF else _move(node, args)
    if node.form is Form.MATRIX:
        args = [
            np.broadcast_to(x, (len(x), *y.shape)) for x, y in zip(args, node.args, strict=True)
        ]
        options = {name: x for name, x in node.params.items() if name != "output"}
        result = kernel(*args, **options)
        return result[node.params["output"]] if "output" in node.params else result
    if node.form not in ELEMENTWISE:
        return kernel(np.ascontiguousarray(args[0]), axis=node.params["axis"])
    dtype = promote(arg.dtype for arg in node.args) if node.form is Form.TEST else node.dtype
    operands = [
        x.reshape(len(x), *(1,) * (node.ndim + 1 - x.ndim), *x.shape[1:])
        for x in (x if x.dtype == bool else convert(x, dtype) for x in args)
    ]
    if "order" in node.params:
        return kernel(*operands, order=node.params["order"])
    return kernel(*operands)


def _leaf(node: Node) -> Array:
    if node.op == "const":
        return node.params["value"]
    return np.array(np.pi if node.op == "pi" else 0.0)


def _move(node: Node, args: Sequence[Array]) -> Array:
    if node.op == "reshape":
        return args[0].reshape(len(args[0]), *node.shape)
    if node.op == "view":
        return viewed(args[0], node, 0)
    if node.op == "gather":
        length = args[0].shape[node.params["axis"]]
        indices = np.clip(args[1].astype(np.int64), -length, length - 1)
        source = args[0].reshape(
            len(args[0]), *(1,) * (node.ndim + 1 - args[0].ndim), *args[0].shape[1:]
        )
        return np.take_along_axis(source, indices, node.params["axis"])
    batch = max(len(x) for x in args)
    flat = [
        np.broadcast_to(convert(x, node.dtype).reshape(len(x), arg.size), (batch, arg.size))
        for x, arg in zip(args, node.args, strict=True)
    ]
    joined = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
    return np.take(joined, node.params["index"], axis=1)
