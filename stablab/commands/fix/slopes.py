"""The derivatives of elementwise terms, as terms."""

import math
from collections.abc import Sequence

from stablab.commands.fix.elementwise import as_graph, is_constant, is_operation
from stablab.commands.fix.terms import Term, Terms
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import REAL, constant, toposort
from stablab.graph.primitives import ELEMENTWISE


class Slopes:
    """The derivatives of terms for each of their operands, as PyTorch's rules compute them."""

    def __init__(self, inputs: Sequence[Term], make: Terms) -> None:
        self.inputs, self.make = inputs, make
        self._known: dict[Term, list[Term | None]] = {}

    def __call__(self, term: Term, wrt: Term) -> Term | None:
        """None if it is a series, or has a rule that is no plain formula."""
        if term not in self._known:
            self._known[term] = self._of(term)
        return self._known[term][self.inputs.index(wrt)]

    def _of(self, term: Term) -> list[Term | None]:
        steps = toposort([term], stop=lambda x: x in self.inputs or is_constant(x))
        if not all(map(is_operation, steps)):
            return [None] * len(self.inputs)
        root, arguments = as_graph(term, self.inputs)
        slopes = differentiate([root], [constant(1.0, REAL)], arguments, AUTOGRAD)
        terms = dict(zip(arguments, self.inputs, strict=True))
        for node in toposort(slopes, stop=terms.__contains__):
            if node.op in ("const", "nothing") and math.isfinite(number := node.number or 0):
                terms[node] = self.make.number(number)
            elif node.form in ELEMENTWISE and not node.params and {*node.args} <= terms.keys():
                terms[node] = self.make(node.op, *(terms[x] for x in node.args))
        return [terms.get(x) for x in slopes]
