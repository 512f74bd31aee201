"""Following an error back through a graph, from an output's element to where it arose."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stablab.formats import FLOAT64, Array, Format, format_of
from stablab.graph.node import Node
from stablab.graph.primitives import ELEMENTWISE, Form
from stablab.truth.snapshot import Snapshot

ADDITIVE = {"add", "sub", "sum", "cumsum"}
_SELECTING = {"maximum", "minimum", "clip", "max", "sort"}


@dataclass(frozen=True)
class Step:
    """One element of one node."""

    node: Node
    computed: float
    exact: float
    error: float  # relative; inf for a NaN or an inf that should not be there
    operands: Array  # the computed values that went into it

    @property
    def fmt(self) -> Format:
        return format_of(self.node.dtype) or FLOAT64


def _is_sum(node: Node) -> bool:
    return _is_sum(node.args[0]) if node.op == "reshape" else node.op in ADDITIVE


class Trail:
    def __init__(self, computed: Mapping[Node, Array], exact: Snapshot) -> None:
        self._computed, self._exact = computed, exact

    def follow(self, node: Node, element: int) -> list[Step]:
        """From the output inwards, always to the operand whose error matters most."""
        steps = []
        while True:
            sources = self._sources(node, element)
            computed, absolute, relative = (
                float(x[0]) for x in self._errors(node, np.array([element]))
            )
            columns = [self._errors(arg, places) for arg, places in sources]
            values, absolutes, relatives = (
                np.concatenate([np.zeros(0), *(c[n] for c in columns)]) for n in range(3)
            )
            step = Step(node, computed, float(self._exact[node].value[element]), relative, values)
            steps.append(step)
            passes_on = node.form is Form.MOVE or node.op in (
                "where",
                "neg",
                "abs",
                "detach",
                *_SELECTING,
            )
            if not relatives.any() and relative > 4 * step.fmt.eps:
                # A sum may have absorbed a term too small for the snapshot to see.
                relatives = absolutes = np.array(
                    [float(_is_sum(arg)) for arg, places in sources for _ in places]
                )
                relative = np.inf
            elif not relatives.any() and node.form is Form.MOVE and not relative and _is_sum(node):
                relatives = np.ones(1)
            if not relatives.any() or (relative <= step.fmt.eps and not passes_on):
                return steps
            if node.op in ADDITIVE and math.isfinite(relative) and absolutes.sum() < absolute / 2:
                return steps
            weights = absolutes if node.op in ADDITIVE else relatives
            if node.op in _SELECTING and ((absolutes > 0) & (values == computed)).any():
                weights = np.where(values == computed, absolutes, 0)
            picks = [(arg, int(place)) for arg, places in sources for place in places]
            node, element = picks[int(np.argmax(weights))]

    def _values(self, node: Node) -> Array:
        return np.ravel(self._computed[node]).astype(np.float64)

    def _errors(self, node: Node, places: Array) -> tuple[Array, Array, Array]:
        """The computed values, and their absolute and relative errors."""
        computed, rough = self._values(node)[places], self._exact[node]
        exact = rough.value[places]
        with np.errstate(all="ignore"):
            absolute = np.fmax(
                np.abs(computed - exact - rough.rest[places]) - rough.width[places], 0
            )
            absolute = np.where(np.isfinite(computed) | (computed == exact), absolute, np.inf)
            relative = np.minimum(np.nan_to_num(absolute / np.abs(exact), nan=0), 1e300)
        return computed, absolute, np.where(np.isinf(absolute), np.inf, relative)

    def _sources(self, node: Node, element: int) -> list[tuple[Node, Array]]:
        """The operands' elements that this element is computed from."""
        at = np.unravel_index(element, node.shape)

        def places(arg: Node, key: tuple[int | slice | np.intp, ...] = at) -> tuple[Node, Array]:
            numbered = np.arange(arg.size).reshape(arg.shape)
            if node.form in ELEMENTWISE:
                numbered = np.broadcast_to(numbered, node.shape)
            else:
                key = tuple(
                    k if n > 1 else 0
                    for k, n in zip(key[len(key) - arg.ndim :], arg.shape, strict=True)
                )
            return arg, np.ravel(numbered[key])

        if node.op == "where":
            test = places(node.args[0])
            taken, _, wrong = self._errors(*test)
            return [test if wrong[0] else places(node.args[1 if taken[0] else 2])]
        if node.form in ELEMENTWISE:
            return [places(arg) for arg in node.args]
        if node.op == "reshape":
            return [(node.args[0], np.array([element]))]
        if node.op == "take":
            place = int(node.params["index"].flat[element])
            for arg in node.args:
                if place < arg.size:
                    return [(arg, np.array([place]))]
                place -= arg.size
        if node.form is Form.LEAF:
            return []
        axis = node.ndim + node.params["axis"]
        lane: int | slice = slice(at[axis] + 1) if node.op.startswith("cum") else slice(None)
        if node.op == "gather":
            length = node.args[0].shape[node.params["axis"]]
            lane = int(np.clip(self._values(node.args[1])[element], -length, length - 1))
        return [places(node.args[0], (*at[:axis], lane, *at[axis + 1 :]))]
