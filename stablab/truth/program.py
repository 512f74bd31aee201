"""A graph made ready for the interpreter: simplified, and expanded for each kind of rung."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from stablab.graph.gradients import EXACT, differentiate
from stablab.graph.identities import IDENTITIES
from stablab.graph.node import REAL, Node, argument, as_number, ordered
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
    def of(cls, outputs: list[Node]) -> "Schedule":
        order = ordered(outputs)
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


class Program:
    """With `kinks`, ties in its comparisons are reported, and a nudge of the inputs breaks them."""

    def __init__(
        self, outputs: Sequence[Node], *, kinks: bool = False, rewrite: bool = True
    ) -> None:
        simplify = Simplifier(IDENTITIES if rewrite else (), expand=_sign_as_comparisons)
        simplified = simplify([as_number(x) for x in outputs])
        self.outputs = _mark_kinks(simplified) if kinks else simplified
        self._schedules: dict[frozenset[str], Schedule] = {}

    def schedule(self, rung: Rung) -> Schedule:
        native = frozenset(rung.functions.keys() & DEFINITIONS.keys())
        if native not in self._schedules:
            expanded = Simplifier(expand=partial(define, native=native))(self.outputs)
            self._schedules[native] = Schedule.of(expanded)
        return self._schedules[native]


def cotangent_name(output: int) -> str:
    return f"cotangent {output}"  # no parameter can have a space in its name


def exact_gradients(inputs: Mapping[str, Node], outputs: Sequence[Node]) -> list[Node]:
    """The true gradient for each float input, with one more input for each output's cotangent."""
    simplify = Simplifier(IDENTITIES, keep_detach=True)
    wrt = simplify([node for node in inputs.values() if node.is_float])
    cotangents = [argument(cotangent_name(n), y.shape, REAL) for n, y in enumerate(outputs)]
    return differentiate(simplify(outputs), cotangents, wrt, EXACT)


def _sign_as_comparisons(node: Node) -> Node | None:
    """So that a nudge decides it too: `sign(x) * log1p(abs(x))` has slope 1 at 0."""
    return define(node, native=()) if node.op == "sign" else None


def _mark_kinks(outputs: list[Node]) -> list[Node]:
    """Mark the decisions whose operands move continuously with the inputs."""
    moving: set[Node] = set()
    marked: dict[Node, Node] = {}
    for node in ordered(outputs):
        moves = node.op == "input" or any(arg in moving for arg in node.args)
        if moves and node.is_float and node.op not in _STEPS:
            moving.add(node)
        params = {**node.params, "kink": True} if moves and node.op in _DECISIONS else node.params
        marked[node] = replace(node, args=tuple(marked[arg] for arg in node.args), params=params)
    return [marked[node] for node in outputs]
