"""Terms: what an expression of the user's source means, whatever its spelling.

Equal terms are one object. Beside the primitives there are `name` and `opaque` leaves, and the
operations of `dialects.py`.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from stablab.graph.node import toposort
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, Form

TESTS = {"lt", "le", "eq", "ne", "isfinite", "isneginf", "nonzero", "both", "not"}
_POSITIVE = {"exp", "sigmoid", "softplus", "cosh", "pi", "count", "i0", "i0e", "ndtr", "erfcx"}


@dataclass(frozen=True)
class AxisArguments:
    """A reduction's arguments, as source text. No `along` means the whole array."""

    along: str | None = None
    keep: str | None = field(default=None, compare=False)


@dataclass(eq=False, repr=False)
class Term:
    """An operation on other terms. Unlike a graph's node it has no shape or dtype."""

    op: str
    args: tuple["Term", ...]
    is_scalar: bool  # a Python number, such as a setting, and not an array
    axis: AxisArguments | None = None
    name: str = ""
    exact: Fraction = Fraction(0)  # of a constant
    value: float | None = None  # of a constant, or of a setting as it now is

    @property
    def number(self) -> float | None:
        return self.value if self.op == "const" else None


class Terms:
    """Makes terms, in one normal form: `x * x`, `x ** 2` and `square(x)` are the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def raw(self, op: str, *args: Term, key: Hashable = None, **params: Any) -> Term:
        """A term that is not normalised. `key` tells apart those whose `params` differ."""
        axis = params.get("axis")
        identity = (op, args, key, axis, axis and axis.keep)
        if identity not in self._known:
            scalar = params.pop("scalar", bool(args) and all(x.is_scalar for x in args))
            self._known[identity] = Term(op, args, scalar, **params)
        return self._known[identity]

    def number(self, value: float | Fraction) -> Term:
        exact = value if isinstance(value, Fraction) else Fraction(value)
        return self.raw("const", key=exact, value=float(value), exact=exact, scalar=True)

    def __call__(self, op: str, *args: Term, **params: Any) -> Term:
        normal = self._normal(op, *args) if 1 <= len(args) <= 2 and not params else None
        return normal or self.raw(op, *args, **params)

    def _normal(self, op: str, a: Term, b: Term | None = None) -> Term | None:
        if b is None:
            if op == "neg" and a.op == "const":
                return self.number(-a.exact)
            if op in ("neg", "transpose") and a.op == op:
                return a.args[0]
            if op == "neg" and a.op in ("mul", "div") and a.args[0].op == "neg":
                return self(a.op, a.args[0].args[0], a.args[1])
            if op in ("log", "sqrt") and a.number == 1:
                return self.number(0) if op == "log" else a
            if op in ("square", "abs") and a.op == "neg":
                return self(op, a.args[0])
            if op == "tril" and a.op in ("tril", "segment_sums"):
                return a
            if op == "abs" and a.op == "const":
                return self.number(abs(a.exact))
            if op == "abs" and _is_nonnegative(a):
                return a
            return None
        left, right = a.number, b.number
        if op in ("add", "sub") and right == 0:
            return a
        if op in ("add", "sub") and left == 0:
            return b if op == "add" else self("neg", b)
        if op in ("add", "sub") and _is_negative(b):
            return self("sub" if op == "add" else "add", a, self("neg", b))
        if op == "add" and _is_negative(a):
            return self("sub", b, self("neg", a))
        if op == "mul" and all(x.op == "const" and x.exact.denominator == 1 for x in (a, b)):
            return self.number(a.exact * b.exact)
        if op in ("mul", "div") and a.op == b.op == "neg":
            return self(op, a.args[0], b.args[0])
        if op == "mul" and a is b:
            return self("square", a)
        if op == "mul" and left in (1, -1):
            return b if left == 1 else self("neg", b)
        if op in ("mul", "div") and right in (1, -1):
            return a if right == 1 else self("neg", a)
        if op == "div" and right == 2 and a.args and (half := self._halved(a)):
            return half
        if op == "pow" and right in (2, 0.5):
            return self("square" if right == 2 else "sqrt", a)
        if op == "pow" and right in (-1, -0.5):
            return self("div", self.number(1), a if right == -1 else self("sqrt", a))
        return None

    def _halved(self, term: Term) -> Term | None:
        """Half of a product that has an even constant among its factors."""
        if term.op == "const":
            return None if term.exact % 2 else self.number(term.exact / 2)
        for place in range({"mul": 2, "div": 1, "neg": 1}.get(term.op, 0)):
            if half := self._halved(term.args[place]):
                return self(term.op, *term.args[:place], half, *term.args[place + 1 :])
        return None

    def rebuilt(self, term: Term, args: tuple[Term, ...]) -> Term:
        if args == term.args:
            return term
        return self(term.op, *args, **({"axis": term.axis} if term.axis else {}))

    def substitute(self, term: Term, changes: Mapping[Term, Term]) -> Term:
        done = dict(changes)
        for node in toposort([term], stop=changes.__contains__):
            done[node] = self.rebuilt(node, tuple(done[arg] for arg in node.args))
        return done[term]


def _is_negative(term: Term) -> bool:
    return term.op == "neg" or (term.number or 0) < 0


def is_positive(term: Term) -> bool:
    """Whether its form shows that it is positive at every finite input."""
    if term.op == "add":
        return all(map(_is_nonnegative, term.args)) and any(map(is_positive, term.args))
    if term.op in ("mul", "div", "sqrt", "sum", "mean"):
        return all(map(is_positive, term.args))
    return term.op in _POSITIVE or (term.number or 0) > 0


def _is_nonnegative(term: Term) -> bool:
    if term.op in ("add", "mul", "div", "sum", "mean"):
        return all(map(_is_nonnegative, term.args))
    return term.op in ("square", "abs", "sqrt", "norm") or is_positive(term)


def value_of(term: Term, given: Mapping[Term, float] | None = None) -> float:
    """A term's float64 value, with the settings as they are now; NaN if that cannot be told."""
    if given and term in given:
        return float(given[term])
    if term.value is not None:
        return float(term.value)
    primitive = PRIMITIVES.get(term.op)
    if primitive is None or primitive.form not in ELEMENTWISE or primitive.kernel is None:
        return math.nan
    args = [value_of(x, given) for x in term.args]
    is_unknown_test = primitive.form is not Form.MAP and any(map(math.isnan, args))
    if is_unknown_test or len(args) != primitive.arity:
        return math.nan
    with np.errstate(all="ignore"):
        return float(primitive.kernel(*map(np.array, args)))


def sole_variables(term: Term) -> list[Term]:
    """The inner terms through which alone this one depends on arrays, innermost first."""
    inner = [x for x in toposort([term])[:-1] if not x.is_scalar]
    return [
        x
        for x in inner
        if all(y.args or y.is_scalar for y in toposort([term], stop=lambda y, x=x: y is x))  # type: ignore[misc]
    ]
