"""The state of a trace that runs the function on real values, as NumPy's and PyTorch's do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn

from stablab.errors import TraceError
from stablab.formats import Array
from stablab.graph.node import Node, Origin, toposort
from stablab.tracing.adapter import MAX_NODES, Trace
from stablab.tracing.questions import Questions

MOST_OBSERVED = 2**15  # elements of a step whose real result is kept, for blame


class Recorder(ABC):
    """Counts a trace's nodes, gives each its origin, and keeps its conditions and its refusal."""

    def __init__(self, answers: Sequence[Array] = ()) -> None:
        self.questions = Questions(answers, self.admit, self.refuse)
        self.observed: dict[Node, Array] = {}
        self.refusal: TraceError | None = None  # kept, because the function may catch it
        self._varies: dict[Node, bool] = {}  # for every node so far: does it depend on an input?

    @abstractmethod
    def origin(self) -> Origin | None:
        """The user's expression that is running now."""

    @abstractmethod
    def error(self, what: str) -> TraceError:
        """The error for something that cannot be traced here."""

    def add_input(self, node: Node) -> Node:
        self._varies[node] = True
        return node

    def admit(self, node: Node) -> bool:
        """Take in the new nodes behind `node`. Returns whether it depends on an input."""
        if node not in self._varies:
            origin = self.origin()
            for fresh in toposort([node], stop=self._varies.__contains__):
                if fresh.op == "input":
                    self.refuse("a value kept from an earlier call")
                fresh.origin = fresh.origin or origin
                self._varies[fresh] = any(self._varies[arg] for arg in fresh.args)
            if len(self._varies) > MAX_NODES:
                self.refuse(f"more than {MAX_NODES:,} operations")
        return self._varies[node]

    def refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or self.error(what)
        raise self.refusal

    def check(self) -> None:
        """Raise the refusal, if there was one."""
        if self.refusal:
            raise self.refusal

    def finish(self, inputs: dict[str, Node], outputs: list[Node]) -> Trace:
        self.check()
        return Trace(inputs, outputs, self.questions.conditions, self.observed)
