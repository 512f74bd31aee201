"""A graph made ready for the interpreter: simplified, and expanded for each kind of rung."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from stablab.formats import Shape
from stablab.graph import build as b
from stablab.graph.blocks import in_blocks
from stablab.graph.gradients import differentiate, exact_rules
from stablab.graph.node import INT, REAL, Node, along, argument, as_number, is_large, toposort
from stablab.graph.primitives import Form, Trait
from stablab.graph.rules import IDENTITIES
from stablab.graph.simplify import Simplifier
from stablab.truth.definitions import DEFINITIONS, define
from stablab.truth.rung import Rung

_DECISIONS = {"lt", "le", "eq", "argmax", "argsort"}
_STEPS = {"floor", "round"}


@dataclass(frozen=True)
class Schedule:
    outputs: list[Node]
    steps: list[tuple[Node, list[Node]]]  # each node, and the values that it is the last to need
    kinks: list[Node]
    peak_size: int  # elements alive at once, for one point

    @classmethod
    def of(cls, outputs: list[Node], first: Sequence[Node] = ()) -> "Schedule":
        order = toposort([*first, *outputs])
        last_use = {arg: node for node in order for arg in node.args}
        kept = set(outputs)
        steps = [
            (node, [arg for arg in set(node.args) if last_use[arg] is node and arg not in kept])
            for node in order
        ]
        alive = peak = 0
        for node, released in steps:
            peak = max(peak, alive := alive + node.size)
            alive -= sum(arg.size for arg in released)
        return cls(outputs, steps, [node for node in order if "kink" in node.params], peak)


@dataclass(frozen=True)
class OpenSort:
    """An `argsort` that may put tied elements in any order."""

    node: Node
    feeds_a_sort: bool  # whether another such sort depends on it

    @property
    def used(self) -> tuple[int, int]:
        return self.node.params["any_order"]

    @cached_property
    def keys(self) -> Node:
        """Its operand, with the lanes along the last axis."""
        return b.moveaxis(self.node.args[0], self.node.params["axis"], -1)

    @property
    def shape(self) -> Shape:
        return self.keys.shape


class Program:
    """A simplified graph to enclose. With `kinks`, ties are reported, and a nudge breaks them."""

    def __init__(
        self, outputs: Sequence[Node], *, kinks: bool = False, rewrite: bool = True
    ) -> None:
        simplify = Simplifier(IDENTITIES if rewrite else (), expand=_sign_as_comparisons)
        simplified = simplify([as_number(x) for x in outputs])
        self.outputs = _mark_kinks(simplified) if kinks else simplified
        self._schedules: dict[tuple[frozenset[str], bool], Schedule] = {}

    def schedule(self, rung: Rung, plain: bool = False) -> Schedule:
        """The steps for this rung; if `plain`, with the definitions that take the fewest."""
        native = frozenset(rung.functions.keys() & DEFINITIONS.keys())
        if (native, plain) not in self._schedules:
            expanded = Simplifier(expand=partial(define, native=native, plain=plain))(self.outputs)
            self._schedules[native, plain] = Schedule.of(*in_blocks(expanded))
        return self._schedules[native, plain]

    @cached_property
    def is_large(self) -> bool:
        return is_large(toposort(self.outputs))

    @cached_property
    def has_choices(self) -> bool:
        """Whether it has a factorisation with free signs or bases."""
        return any(Trait.FREE in node.traits for node in toposort(self.outputs))

    @cached_property
    def operations(self) -> int:
        """The operations on single numbers that one point takes."""
        return sum(x.operations for x in toposort(self.outputs) if x.form is not Form.MOVE)

    @cached_property
    def open_sorts(self) -> list[OpenSort]:
        nodes = [node for node in toposort(self.outputs) if _is_open_sort(node) and node.size]
        upstream = set(toposort([node.args[0] for node in nodes]))
        return [OpenSort(node, node in upstream) for node in nodes]

    @cached_property
    def ties(self) -> "Program":
        """For each open sort, its stable order, and whether each rank ties with the one before."""
        outputs = []
        for sort in self.open_sorts:
            order = along("argsort", sort.keys)
            ranked = b.gather(sort.keys, order, -1)
            outputs += [order, b.eq(ranked, b.shift(ranked, 0, -1)) & (b.positions(order, -1) > 0)]
        return Program(outputs, rewrite=False)

    @cached_property
    def reordered(self) -> "Program":
        """The program with an input for each open sort: the order in which it takes ties."""
        numbers = {sort.node: n for n, sort in enumerate(self.open_sorts)}
        rebuilt: dict[Node, Node] = {}
        for node in toposort(self.outputs):
            rebuilt[node] = replace(node, args=tuple(rebuilt[arg] for arg in node.args))
            if node in numbers:
                axis = node.params["axis"]
                keys = b.moveaxis(rebuilt[node.args[0]], axis, -1)
                preferred = argument(order_name(numbers[node]), keys.shape, INT)
                order = along("argsort", b.gather(keys, preferred, -1))
                rebuilt[node] = b.moveaxis(b.gather(preferred, order, -1), -1, axis)
        return Program([rebuilt[node] for node in self.outputs], rewrite=False)


def _is_open_sort(node: Node) -> bool:
    return node.op == "argsort" and "any_order" in node.params


def order_name(sort: int) -> str:
    return f"order {sort}"


def cotangent_name(output: int | str) -> str:
    return f"cotangent {output}"  # no parameter can have a space in its name


def exact_gradients(inputs: Mapping[str, Node], outputs: Sequence[Node]) -> list[Node]:
    """The true gradient for each float input, with one more input for each output's cotangent."""
    simplify = Simplifier(IDENTITIES, keep_detach=True)
    wrt = simplify([node for node in inputs.values() if node.is_float])
    cotangents = [argument(cotangent_name(n), y.shape, REAL) for n, y in enumerate(outputs)]
    simplified = simplify(outputs)
    return differentiate(simplified, cotangents, wrt, exact_rules(simplified))


def _sign_as_comparisons(node: Node) -> Node | None:
    """So that a nudge decides it too: `sign(x) * log1p(abs(x))` has slope 1 at 0."""
    return define(node, native=()) if node.op == "sign" else None


def _mark_kinks(outputs: list[Node]) -> list[Node]:
    """Mark the decisions whose operands move continuously with the inputs.

    A comparison with the parameter `at_point` looks for equal elements, so no nudge decides it.
    """
    moving: set[Node] = set()
    marked: dict[Node, Node] = {}
    for node in toposort(outputs):
        moves = node.op == "input" or any(arg in moving for arg in node.args)
        if moves and node.is_float and node.op not in _STEPS:
            moving.add(node)
        # An open sort takes every order at a tie, which includes those of the one-sided limits.
        exempt = _is_open_sort(node) or "at_point" in node.params
        is_kink = moves and node.op in _DECISIONS and not exempt
        params = {**node.params, "kink": True} if is_kink else node.params
        marked[node] = replace(node, args=tuple(marked[arg] for arg in node.args), params=params)
    return [marked[node] for node in outputs]
