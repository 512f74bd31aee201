"""Python's questions about traced values, for the tracers that run the function on real ones."""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

import numpy as np

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph.formulas import BITS, PLACE_VALUES, bits
from stablab.graph.node import Node, toposort
from stablab.tracing.adapter import Condition


class Questions:
    """The first get `answers`, whatever holds; the rest get what the real values say.

    `admit` takes a new node into the trace, and says whether it depends on an input.
    """

    def __init__(
        self,
        answers: Sequence[Array],
        admit: Callable[[Node], bool],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        self.conditions: list[Condition] = []
        # A forced trace goes on past a LinAlgError, which rounding alone may have caused.
        self.is_forced = len(answers) > 0
        self.diverged = False  # a forced answer has contradicted the real values
        self._answers, self._admit, self._refuse = answers, admit, refuse
        self._formulas: dict[Hashable, int] = {}
        self._formula_of: dict[Node, int] = {}
        self._answered: dict[int, Array] = {}

    def formula(self, node: Node) -> int:
        """A number shared by nodes that compute the same thing, such as `x > 0` written twice."""
        for x in toposort([node], stop=self._formula_of.__contains__):
            params = tuple((name, np.asarray(v).tobytes()) for name, v in x.params.items())
            key = (x.op, x.shape, x.dtype, params, *map(self._formula_of.get, x.args))
            self._formula_of[x] = self._formulas.setdefault(key, len(self._formulas))
        return self._formula_of[node]

    def ask(self, node: Node, value: Array) -> Array:
        """Record that the trace depends on booleans or integers. Gives those to go on with."""
        if node.dtype == bool:
            return self._ask_booleans(node, value)
        # One condition on all the bits, so that any forced answer spells a number.
        large = abs(b.expand_dims(node, -1)) >= 2.0**BITS
        numbers = value.astype(np.int64)[..., None]
        real = [(numbers >> np.arange(BITS + 1)) & 1, np.abs(numbers) >= 2**BITS]
        answer = self.ask(b.concatenate([bits(node), large], -1), np.concatenate(real, -1))
        if answer[..., -1].any():
            self._refuse(f"an integer beyond 2**{BITS}")
        return np.asarray(answer[..., :-1] @ PLACE_VALUES).astype(value.dtype)

    def _ask_booleans(self, node: Node, value: Array) -> Array:
        answer = np.array(value, bool)
        if not self._admit(node):
            return answer
        # A question that was asked before keeps its answer, which may have been forced.
        question, negated = node, False
        while question.op in ("reshape", "not"):
            question, negated = question.args[0], negated ^ (question.op == "not")
        key = self.formula(question)
        if key in self._answered:
            return np.asarray(self._answered[key] ^ negated).reshape(node.shape)
        if len(self.conditions) < len(self._answers):
            forced = np.array(self._answers[len(self.conditions)], bool)
            if forced.size != node.size:
                self._refuse("a function that takes different paths on the same answers")
            self.diverged |= not np.array_equal(forced.ravel(), answer.ravel())
            answer = forced.reshape(node.shape)
        self.conditions.append(Condition(node, answer))
        self._answered[key] = answer ^ negated
        return answer.copy()
