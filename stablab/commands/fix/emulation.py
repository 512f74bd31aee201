"""Elementwise terms on arrays: their values in a format, and their errors beside the truth.

The general search screens thousands of terms this way, without printing or running any of them.
Its grades only estimate the verdict: whatever it picks is run, and judged by the evaluator.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from stablab.commands.fix.elementwise import as_graph
from stablab.commands.fix.terms import Term, value_of
from stablab.evaluation.allowances import (
    CLEARLY,
    HARMLESS,
    NO_DIGIT_SHARE,
    UNSTABLE_FACTOR,
    half_the_digits,
)
from stablab.formats import FLOAT64, Array, Format
from stablab.graph.primitives import PRIMITIVES
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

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


def _truth(formula: Term, fmt: Format, given: Mapping[Term, Array]) -> tuple[Array, Array]:
    batch = {str(n): x for n, x in enumerate(given.values())}
    goal = Goal(fmt, tolerance=1, max_bits=_MOST_BITS)
    (exact,) = enclose(Program([as_graph(formula, [*given])[0]]), batch, goal).outputs
    return exact.near, exact.state
