"""Following an error back through a graph, from an output's element to where it arose."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mpmath import mp

from stablab.formats import FLOAT64, Array, Format, format_of
from stablab.graph.node import Node
from stablab.graph.primitives import ELEMENTWISE, Form, Trait
from stablab.truth.snapshot import Real, Rough, Snapshot


@dataclass(frozen=True)
class Value:
    """One element of one node."""

    node: Node
    element: int
    computed: float
    truth: Rough
    gap: Real  # the error that the truth's width cannot account for
    error: float  # relative; inf for a NaN or an inf that should not be there

    @classmethod
    def of(cls, node: Node, element: int, computed: float, truth: Rough) -> "Value":
        if not math.isfinite(computed):
            gap = mp.zero if computed == truth.value else mp.inf
        elif mp.isnan(truth.value):
            gap = mp.zero
        else:
            gap = max(abs(computed - truth.value) - truth.width, mp.zero)
        if gap in (0, mp.inf):
            return cls(node, element, computed, truth, gap, float(gap))
        error = float(gap / abs(truth.value)) if truth.value else math.inf
        return cls(node, element, computed, truth, gap, min(error, 1e300))

    @property
    def exact(self) -> Real:
        return self.truth.value

    @property
    def fmt(self) -> Format:
        return format_of(self.node.dtype) or FLOAT64


@dataclass(frozen=True)
class TrailStep:
    """One element of a node, with the elements that it is computed from."""

    result: Value
    operands: Sequence[Value]

    @property
    def op(self) -> str:
        return self.result.node.op

    def has(self, traits: Trait) -> bool:
        """Whether its primitive has any of these traits."""
        return bool(self.result.node.traits & traits)

    @property
    def numbers(self) -> Array:
        """The operands, as computed."""
        return np.array([x.computed for x in self.operands])


class Trail:
    """The computed and the exact value of every element of a graph."""

    def __init__(self, computed: Mapping[Node, Array], exact: Snapshot) -> None:
        self._computed, self._exact = computed, exact

    def values(self, node: Node, places: Iterable[int]) -> list[Value]:
        flat = np.fromiter(places, np.int64)
        computed = np.ravel(self._computed[node])[flat].astype(np.float64).tolist()
        columns = zip(flat.tolist(), computed, self._exact.read(node, flat), strict=True)
        return [Value.of(node, *column) for column in columns]

    def step(self, value: Value) -> TrailStep:
        sources = self._sources(value.node, value.element)
        return TrailStep(value, [x for arg, places in sources for x in self.values(arg, places)])

    def follow(self, value: Value) -> list[TrailStep]:
        """The steps from this value inwards, always to the operand whose error matters most."""
        steps = [self.step(value)]
        while operand := _to_blame(steps[-1]):
            steps.append(self.step(operand))
        return steps

    def reach(self, trail: Sequence[TrailStep]) -> dict[Node, Value]:
        """An element of each node that the trail's first depends on: its own, else the worst."""
        found = {step.result.node: step.result for step in trail}
        waiting = list(trail)
        while waiting:
            for operand in sorted(waiting.pop().operands, key=lambda x: -x.error):
                if operand.node not in found:
                    found[operand.node] = operand
                    waiting.append(self.step(operand))
        return found

    def _sources(self, node: Node, element: int) -> list[tuple[Node, Iterable[int]]]:
        """The operands' elements that this element is computed from; a selector comes last."""
        at = np.unravel_index(element, node.shape)

        def places(arg: Node, key: tuple[int | slice | np.intp, ...] = at) -> tuple[Node, Array]:
            own = zip(key[len(key) - arg.ndim :], arg.shape, strict=True)
            numbered = np.arange(arg.size).reshape(arg.shape)
            return arg, np.ravel(numbered[tuple(k if n > 1 else 0 for k, n in own)])

        if node.form is Form.LEAF:
            return []
        if node.op == "where":
            (test,) = self.values(*places(node.args[0]))
            return [places(node.args[1 if test.computed else 2]), places(node.args[0])]
        if node.form in ELEMENTWISE:
            return [places(arg) for arg in node.args]
        if node.op == "matmul":
            left, right = node.args
            return [
                places(left, (*at[:2], slice(None))),
                places(right, (at[0], slice(None), at[2])),
            ]
        if node.form is Form.MATRIX:
            return [places(arg, (*at[:-2], slice(None), slice(None))) for arg in node.args]
        if node.op == "view":
            own = dict(zip(node.params["axes"], at, strict=True))
            return [places(node.args[0], tuple(own[n] for n in range(node.args[0].ndim)))]
        if node.op == "reshape":
            return [(node.args[0], [element])]
        if node.op == "take":
            place = int(node.params["index"].flat[element])
            for arg in node.args:
                if place < arg.size:
                    return [(arg, [place])]
                place -= arg.size
        axis = node.ndim + node.params["axis"]
        lane: int | slice = slice(at[axis] + 1) if node.op.startswith("cum") else slice(None)
        if node.op == "gather":
            length = node.args[0].shape[node.params["axis"]]
            (index,) = self.values(*places(node.args[1]))
            lane = int(np.clip(index.computed, -length, length - 1))
        along_lane = places(node.args[0], (*at[:axis], lane, *at[axis + 1 :]))
        return [along_lane, *map(places, node.args[1:])]


def _to_blame(step: TrailStep) -> Value | None:
    """The operand that brought the step's error in; None if the step made it."""
    result, operands = step.result, step.operands
    if not operands:
        return None
    if step.op in ("where", "gather"):
        picked, choice = operands
        if choice.gap and picked.gap < result.gap / 2:
            return choice
        return picked if picked.gap or picked.truth.width else None
    copies = result.node.form is Form.MOVE or step.has(Trait.COPIES | Trait.SELECTS)
    weights = _weights(step)
    worst = operands[max(range(len(operands)), key=weights.__getitem__)]
    if not worst.gap:
        # An inexact operand has an error all the same, if one too small for the snapshot to see.
        unseen = [x for x in operands if x.truth.width]
        return unseen[0] if unseen and (copies or result.error > 4 * result.fmt.eps) else None
    if copies:
        return worst
    if step.has(Trait.ADDS) and result.gap < mp.inf:
        brought_in = mp.fsum(weights) >= result.gap / 2
        return worst if brought_in and (result.error > result.fmt.eps or _adds_zero(step)) else None
    passes_on = step.has(Trait.SCALES) and worst.error >= 0.9 * result.error
    return worst if passes_on or result.error > result.fmt.eps else None


def _adds_zero(step: TrailStep) -> bool:
    """A term that is exactly zero rounds nothing, unlike one that has underflowed."""
    return sum(1 for x in step.operands if x.exact) <= 1


def _weights(step: TrailStep) -> list[Real]:
    """How much each operand's error counts in the result."""
    operands = step.operands
    if step.has(Trait.ADDS) or not step.result.node.is_float:
        return [x.gap for x in operands]
    if step.has(Trait.EXPONENTIATES) and len(operands) > 1:
        top = max(x.computed for x in operands)
        return [
            x.gap if x.gap == mp.inf or top - x.computed < 40 else x.gap / 1e9 for x in operands
        ]
    if step.has(Trait.NORMWISE):  # in A·x = y, an error of A counts as one of y, times x
        matrix, size = step.result.node.args[0], abs(step.result.exact)
        factor = size if step.op == "solve" and 0 < size < mp.inf else 1
        return [x.gap * factor if x.node is matrix else x.gap for x in operands]
    if step.has(Trait.SELECTS):
        chosen = [x.gap if x.computed == step.result.computed else mp.zero for x in operands]
        return chosen if any(chosen) else [x.gap for x in operands]
    return [x.error for x in operands]
