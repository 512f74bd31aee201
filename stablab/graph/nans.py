"""Where the NaNs in a graph's outputs arise, when it is evaluated in its own dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array
from stablab.graph.emulate import compute, steps
from stablab.graph.node import INT, Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form, Trait

_BITS = 62  # sources that are told apart; later ones count as the last


def is_indeterminate(node: Node) -> bool:
    """Whether a NaN that this step makes may hide a finite limit, unlike that of sqrt(-1)."""
    is_arithmetic = node.traits & (Trait.ADDS | Trait.SCALES) and len(node.args) > 1
    return bool(is_arithmetic) or node.form in (Form.REDUCE, Form.LANE)


@dataclass(frozen=True)
class NaNSources:
    nodes: list[Node]  # the steps that make a NaN from operands that are not NaN, in order
    bits: list[Array]  # for each element of each output, a bit for each of them that reaches it

    def reached_by(self, test: Callable[[Node], bool]) -> Array:
        """For each element of all outputs, whether it has a NaN from a step that passes `test`."""
        wanted = sum({1 << min(n, _BITS) for n, node in enumerate(self.nodes) if test(node)})
        return np.hstack([bits.reshape(len(bits), -1) & wanted != 0 for bits in self.bits])

    def of(self, output: int, element: int) -> list[Node]:
        """The sources of one element's NaN, at the first point."""
        bits = int(self.bits[output][0].flat[element])
        return [node for n, node in enumerate(self.nodes) if bits >> min(n, _BITS) & 1]


def nan_sources(outputs: Sequence[Node], inputs: Mapping[str, Array]) -> NaNSources:
    """Inputs have a leading batch axis."""
    count = len(next(iter(inputs.values())))
    last_use = {arg: node for node in toposort(outputs) for arg in node.args}
    values: dict[Node, Array] = {}
    bits: dict[Node, Array] = {}
    sources: list[Node] = []
    for node, value in steps(outputs, inputs):
        values[node], bits[node] = value, np.zeros((1, *node.shape), INT)
        if node.is_float and (is_nan := np.isnan(value)).any():
            inherited = _inherited(node, *([x[arg] for arg in node.args] for x in (bits, values)))
            fresh = is_nan & (inherited == 0)
            bits[node] = np.where(fresh, 1 << min(len(sources), _BITS), inherited) * is_nan
            sources += [node] if fresh.any() else []
        for arg in {arg for arg in node.args if last_use[arg] is node} - {*outputs}:
            del values[arg], bits[arg]
    return NaNSources(sources, [np.broadcast_to(bits[y], (count, *y.shape)) for y in outputs])


def _inherited(node: Node, bits: Sequence[Array], operands: Sequence[Array]) -> Array:
    """The sources of the operands' elements from which each element is computed."""
    if node.form is Form.LEAF:
        return np.zeros((1, *node.shape), INT)
    if node.form is Form.MOVE:
        moved = [bits[0], operands[1]] if node.op == "gather" else bits
        return compute(Node(node.op, node.args, node.shape, INT, node.params), moved)

    def aligned(x: Array) -> Array:
        return x.reshape(len(x), *(1,) * (node.ndim + 1 - x.ndim), *x.shape[1:])

    if node.op == "where":
        return np.where(*map(aligned, (operands[0], *bits[1:])))
    if node.op == "matmul":
        rows, columns = (np.bitwise_or.reduce(bits[n], -1 - n, keepdims=True) for n in (0, 1))
        return rows | columns
    if node.op == "solve":
        matrix = np.bitwise_or.reduce(aligned(bits[0]), (-2, -1), keepdims=True)
        return matrix | np.bitwise_or.reduce(aligned(bits[1]), -2, keepdims=True)
    joined = np.bitwise_or.reduce(np.broadcast_arrays(*map(aligned, bits)))
    if node.form in ELEMENTWISE:
        return joined
    return np.bitwise_or.reduce(joined, node.params.get("axis", (-2, -1)), keepdims=True)
