"""Elementwise terms on arrays: their values in a format, and their errors beside the truth.

The general search judges thousands of terms this way, without printing or running any of them. The
operands that a formula has in the function come from the function's traced graph.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from stablab.commands.fix.terms import Term, Terms, value_of
from stablab.evaluation.allowances import (
    CLEARLY,
    HARMLESS,
    NO_DIGIT_SHARE,
    UNSTABLE_FACTOR,
    half_the_digits,
)
from stablab.formats import FLOAT64, Array, Format
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import REAL, Node, apply, argument, constant, toposort
from stablab.graph.patterns import Pattern, matches
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, Form
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

# The operations that a formula is made of. Anything else is one of its operands.
OPERATIONS = {
    op
    for op, primitive in PRIMITIVES.items()
    if primitive.form is Form.MAP and op not in ("where", "cast", "detach", "given", "polygamma")
}
_KERNELS: dict[str, Callable[..., Any]] = {
    **{op: primitive.kernel for op, primitive in PRIMITIVES.items() if primitive.kernel},
    "isfinite": np.isfinite,
    "both": np.logical_and,
    "horner": lambda x, *weights: reduce(lambda total, w: total * x + w, reversed(weights)),
}
PASSES, ROUGH, WRONG = range(3)  # grades, which stand for stable, inaccurate and unstable
_MOST_KEPT = 4096  # arrays
_STEP = 2.0**-20  # of a difference quotient, far above float64's rounding
_MOST_BITS = 2560


def is_constant(term: Term) -> bool:
    return term.is_scalar and math.isfinite(value_of(term))


def is_operation(term: Term) -> bool:
    return term.op in OPERATIONS and not term.is_scalar


def operations(term: Term) -> list[Term]:
    """A formula's steps, operands first."""
    return toposort([term], stop=lambda x: not is_operation(x))


def operands(term: Term) -> list[Term]:
    """What a formula is a function of."""
    used = (x for step in operations(term) for x in step.args) if is_operation(term) else [term]
    return [x for x in dict.fromkeys(used) if not (is_operation(x) or is_constant(x))]


def located(formula: Term, outputs: list[Node]) -> Iterator[tuple[Node, dict[Term, Node]]]:
    """Each node of a graph that computes the formula, with the nodes of its operands."""
    make, nodes = Terms(), toposort(outputs)
    terms: dict[Node, Term] = {}
    for node in nodes:
        args = [terms[x] for x in node.args]
        if node.op == "rsqrt":
            terms[node] = make("div", make.number(1), make("sqrt", *args))
        elif node.op in OPERATIONS:
            terms[node] = make(node.op, *args)
        elif node.number is not None and math.isfinite(node.number):
            terms[node] = make.number(node.number)
        else:
            terms[node] = make.raw("name", key=node, scalar=False)
    node_of = {term: node for node, term in reversed(terms.items())}
    names: dict[Term, str] = {}

    def pattern(term: Term) -> Pattern:
        if is_operation(term):
            return term.op, *map(pattern, term.args)
        return names.setdefault(term, str(len(names)))

    wanted, own = pattern(formula), operands(formula)
    for term, node in node_of.items():
        for bound in matches(wanted, term, {}):
            constants = (x for x in names if is_constant(x))
            if all(_is_about(value_of(x), value_of(bound[names[x]])) for x in constants):
                if all(bound[names[x]] in node_of for x in own):
                    yield node, {x: node_of[bound[names[x]]] for x in own}
                break


def _is_about(written: float, traced: float) -> bool:
    return math.isclose(written, traced, rel_tol=0.01)  # a library may round it to the format


class Emulator:
    """Computes terms in a format, from the values of their operands."""

    def __init__(self, fmt: Format, given: Mapping[Term, Array]) -> None:
        self.fmt, self._given = fmt, {term: fmt.cast(x) for term, x in given.items()}
        self._known = dict(self._given)

    def __call__(self, term: Term) -> Array:
        if len(self._known) > _MOST_KEPT:
            self._known = dict(self._given)
        with np.errstate(all="ignore"):
            return self._value(term)

    def _value(self, term: Term) -> Array:
        if (value := self._known.get(term)) is None:
            if term.is_scalar and not math.isnan(number := value_of(term)):
                value = self.fmt.cast(number)
            else:
                value = _KERNELS[term.op](*map(self._value, term.args))
            self._known[term] = value
        return value


@dataclass(eq=False)
class Points:
    """Values of a formula's operands in one format, with the formula's truth there.

    A point's `weight` is what mending it is worth. Where that is 0, a rewrite need only be no
    worse. The grades follow `evaluation/verdict.py`, with an estimate for the sensitivity.
    """

    formula: Term
    fmt: Format
    given: Mapping[Term, Array]
    exact: Array  # infinite beyond the format's range
    weight: Array
    slope: Callable[[Term], Term | None] | None = None  # to be judged in place of a term's value

    def __post_init__(self) -> None:
        self.emulate, self.has_value = Emulator(self.fmt, self.given), np.isfinite(self.exact)

    @classmethod
    def of(cls, formula: Term, fmt: Format, given: Mapping[Term, Array], weight: Array) -> Self:
        """Those of the points at which the formula has a value, or an infinity."""
        near, state = _truth(formula, fmt, given)
        kept = np.isin(state, (KNOWN, BEYOND_RANGE, INFINITE))
        exact = np.where(state == KNOWN, near, np.copysign(np.inf, near))
        given = {term: x[kept] for term, x in given.items()}
        return cls(formula, fmt, given, exact[kept], (weight * (state == KNOWN))[kept])

    def of_slope(self, slope: Callable[[Term], Term | None], worth: float) -> Self | None:
        """These points for one derivative, which `formula` then is."""
        own = slope(self.formula)
        if own is None or own.is_scalar:
            return None
        given = {term: x[self.has_value] for term, x in self.given.items()}
        found = self.of(own, self.fmt, given, self.weight[self.has_value] * worth)
        return replace(found, slope=slope)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first = parts[0]
        given = {term: np.concatenate([x.given[term] for x in parts]) for term in first.given}
        exact = np.concatenate([x.exact for x in parts])
        return cls(
            first.formula, first.fmt, given, exact, np.concatenate([x.weight for x in parts])
        )

    @cached_property
    def before(self) -> Array:
        """The grades of the formula as it is written."""
        return self._grades(self.values(self.formula), *self._limits)

    @cached_property
    def _limits(self) -> tuple[Array, Array]:
        return self._thresholds(self._sensitivity(FLOAT64, _STEP))

    def __len__(self) -> int:
        return len(self.weight)

    def values(self, term: Term) -> Array:
        return np.broadcast_to(self.emulate(term), len(self))

    def grades(self, term: Term) -> Array:
        return self._grades(self._judged(term), *self._limits)

    def harm(self, term: Term) -> Array:
        """Where the term is clearly worse than the formula as it was written."""
        return self._grades(self._judged(term), *self._lenient) > self.before

    def _judged(self, term: Term) -> Array:
        own = self.slope(term) if self.slope else term
        return self.exact if own is None else self.values(own)  # running it will tell

    @cached_property
    def _lenient(self) -> tuple[Array, Array]:
        """Thresholds that also allow for the formula's own luck."""
        noise = np.where(self.before == PASSES, self._sensitivity(self.fmt, self.fmt.eps), 0)
        rough, wrong = self._thresholds(np.maximum(noise, self._sensitivity(FLOAT64, _STEP)))
        with np.errstate(over="ignore"):
            return CLEARLY * rough, CLEARLY * wrong

    def _grades(self, computed: Array, rough: Array, wrong: Array) -> Array:
        with np.errstate(all="ignore"):
            error = np.abs(computed - self.exact)
            fails = ~(error <= rough) & (computed != self.exact)
            return fails.view(np.int8) + (fails & ~(error <= wrong))

    def _sensitivity(self, fmt: Format, step: float) -> Array:
        """How far the result moves if each operand moves by an ulp, from moves by `step`."""
        before, total = Emulator(fmt, self.given)(self.formula).astype(float), np.zeros(len(self))
        with np.errstate(all="ignore"):
            for term, x in self.given.items():
                moved = Emulator(fmt, {**self.given, term: x * (1 - step)})(self.formula)
                ulps = np.abs(x) * step / self.fmt.ulp(x)
                change = np.abs(moved.astype(float) - before) / ulps
                total += np.where(np.isfinite(change), change, 0)
        return total

    def _thresholds(self, sensitivity: Array) -> tuple[Array, Array]:
        """The errors above which a point is rough, and wrong."""
        fmt, size = self.fmt, np.where(self.has_value, np.abs(self.exact), 0)
        usual = np.maximum(size, np.minimum(np.abs([*self.given.values()]).max(axis=0), 1))
        with np.errstate(over="ignore"):
            slack = fmt.ulp(size) + sensitivity
            no_digit = np.maximum(usual * NO_DIGIT_SHARE, HARMLESS * fmt.ulp(size))
            rough = np.minimum(HARMLESS * slack, no_digit)
            wrong = UNSTABLE_FACTOR * (slack + fmt.eps * usual)
        return rough, np.maximum(wrong, half_the_digits(fmt, size)).clip(rough, FLOAT64.max / 4)


def _as_graph(term: Term, inputs: Sequence[Term]) -> tuple[Node, list[Node]]:
    """A term of primitives as a graph, and its arguments, which are named by their places."""
    nodes = {x: argument(str(n), (), REAL) for n, x in enumerate(inputs)}
    for step in toposort([term], stop=lambda x: x in inputs or is_constant(x)):
        args = (nodes[x] if x in nodes else constant(value_of(x), REAL) for x in step.args)
        nodes[step] = apply(step.op, *args)
    root = nodes[term] if term in nodes else constant(value_of(term), REAL)
    return root, [nodes[x] for x in inputs]


def _truth(formula: Term, fmt: Format, given: Mapping[Term, Array]) -> tuple[Array, Array]:
    batch = {str(n): x for n, x in enumerate(given.values())}
    goal = Goal(fmt, tolerance=1, max_bits=_MOST_BITS)
    (exact,) = enclose(Program([_as_graph(formula, [*given])[0]]), batch, goal).outputs
    return exact.near, exact.state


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
        root, arguments = _as_graph(term, self.inputs)
        slopes = differentiate([root], [constant(1.0, REAL)], arguments, AUTOGRAD)
        terms = dict(zip(arguments, self.inputs, strict=True))
        for node in toposort(slopes, stop=terms.__contains__):
            if node.op in ("const", "nothing") and math.isfinite(number := node.number or 0):
                terms[node] = self.make.number(number)
            elif node.form in ELEMENTWISE and not node.params and {*node.args} <= terms.keys():
                terms[node] = self.make(node.op, *(terms[x] for x in node.args))
        return [terms.get(x) for x in slopes]
