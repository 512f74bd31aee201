"""Regimes: a test that chooses between alternatives, each of which is right somewhere.

Tests ask what went wrong, such as whether a product overflowed or a difference cancelled. Unlike a
threshold fitted to the inputs, they mean the same in every format and say why they are there.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, product

import numpy as np

from stablab.commands.fix.conditions import harmless_inputs
from stablab.commands.fix.elementwise import is_operation, operands
from stablab.commands.fix.emulation import PASSES, Points
from stablab.commands.fix.rewriting import Alternative
from stablab.commands.fix.template import build
from stablab.commands.fix.terms import TESTS, Term, Terms, is_positive
from stablab.formats import Array
from stablab.graph.node import toposort
from stablab.graph.primitives import PRIMITIVES, Trait

REGIMES = "regimes"  # as a rule's name
_MOST_ALTERNATIVES, _BEAM, _TRIED = 160, 8, 12
# What an operation and a point made worse cost, as shares of the formula's own loss.
_PER_OPERATION, _PER_HARM = 0.004, 0.01
_KEPT_STEP = 0.5  # of an operation, for one that the original has
_ORDINARY = 1e4  # inputs up to this size, and down to its inverse, must not make NumPy warn
_LEAVES_RANGE = Trait.OVERFLOWS | Trait.UNDERFLOWS
_SUMS = ("add", "sub")
# A long branch is named for how it was made, or else it is "rewritten".
_BRANCHES = {
    "conjugate": "conjugate",
    "scaled root": "scaled",
    "divide through": "scaled",
    "factor out": "factored",
    "distribute": "distributed",
    "reorder": "reordered",
}
_LONG_BRANCH = 4  # operations


@dataclass(frozen=True)
class _Test:
    """A kind of test. Its `cost` is in operations, and is higher the less it explains itself."""

    name: str
    template: str
    cost: float
    why: str = "Each form is accurate on its own side of the test."


_FINITE = _Test("finite", "isfinite(a)", 1, "Use an equal form where a step overflows.")
_TINY = _Test("tiny", "abs(a) < b", 2, "Use an equal form where a step underflows.")
_IN_RANGE = _Test(
    "in_range",
    "both(isfinite(a), b < abs(a))",
    2.5,
    "Use an equal form where a step overflows or underflows.",
)
_CANCELS = _Test("cancels", "abs(a) < abs(b) / 2", 4, "Use an equal form where the terms cancel.")
_ZERO, _SMALL = _Test("zero", "a == 0", 2), _Test("small", "abs(a) < 1", 4)
_SIGNS = [_Test("negative", "a < 0", 2), _Test("positive", "0 < a", 2)]
_SMALLER = _Test("smaller", "abs(a) < abs(b)", 5)
_NEAR = _Test("in_series", "", 2, "Use a series where the formula loses its digits.")


@dataclass(eq=False)
class Piecewise:
    """A term made of alternatives, with its grade and its harm at each point."""

    term: Term
    rules: tuple[str, ...]
    names: dict[Term, str]
    grades: Array
    harm: Array
    only: Term | None = None
    tests: tuple[_Test, ...] = ()
    size: float = 0

    @property
    def comment(self) -> str:
        """Why it has tests, for the reader of the code."""
        kinds = {*self.tests}
        if len(kinds) > 1 and kinds <= {_FINITE, _TINY, _IN_RANGE}:
            return _IN_RANGE.why
        return "" if not kinds else self.tests[0].why if len(kinds) == 1 else _ZERO.why


class Regimes:
    """Joins alternatives, one test at a time, for as long as a test is worth its code."""

    def __init__(
        self, formula: Term, make: Terms, points: Sequence[Points], gradients: bool
    ) -> None:
        self.formula, self.make, self.points, self.gradients = formula, make, points, gradients
        self._given, self._own = set(points[0].given), set(toposort([formula]))
        self._finite: dict[Term, Array] = {}
        weight = np.concatenate([x.weight for x in points])
        self._weight = weight / (np.concatenate([x.before for x in points]) @ weight)
        # The power of ten below which a studied format starts to lose digits.
        least = (x.fmt.smallest_normal for x in points if x.weight.any())
        self._tiny = sorted({float(f"1e{math.ceil(math.log10(x))}") for x in least})

    def best(self, alternatives: Sequence[Alternative], most: int) -> list[Piecewise]:
        """The best term with no test, and with each further test that pays, up to `most`."""
        pieces = [self._piece(x) for x in alternatives]
        costs = np.array([self._costs(x) for x in pieces], np.float32)
        sizes = np.array([x.size for x in pieces])
        beam, found, least = [x for x in pieces if x.only is None], [], math.inf
        for tests in range(most + 1):
            beam.sort(key=self._cost)
            harmless = [x for x in beam if not x.harm.any()]
            for choice in dict.fromkeys([*beam[:1], *harmless[:1]]):
                if self._cost(choice) < least and choice.term is not self.formula:
                    found.append(choice)
            least = min([least, *map(self._cost, harmless)])
            if tests == most:
                break
            bold = sorted(beam, key=lambda x: self.loss(x) + 4 * _PER_OPERATION * x.size)
            parents = dict.fromkeys([*beam[: _BEAM // 2], *harmless[:2], *bold[: _BEAM // 2]])
            beam = [x for old in parents for x in self._extended(old, pieces, costs, sizes)]
            beam = [*{x.term: x for x in beam}.values()]
        return found

    def loss(self, x: Piecewise) -> float:
        """What is left of the formula's failures, as a share."""
        return float(x.grades @ self._weight)

    def _cost(self, x: Piecewise) -> float:
        return float(self._costs(x).sum()) + _PER_OPERATION * x.size

    def _costs(self, x: Piecewise) -> Array:
        return x.grades * self._weight + _PER_HARM * x.harm

    def _values(self, term: Term) -> Array:
        return np.concatenate([x.values(term) for x in self.points], dtype=bool)

    def _piece(self, x: Alternative) -> Piecewise:
        grades = np.concatenate([y.grades(x.term) for y in self.points])
        harm = np.concatenate([y.harm(x.term) for y in self.points])
        return Piecewise(x.term, x.rules, {}, grades, harm, x.only, size=self._size(x.term))

    def _extended(
        self, old: Piecewise, pieces: Sequence[Piecewise], costs: Array, sizes: Array
    ) -> Iterator[Piecewise]:
        """The best few ways to take another alternative on one side of a test."""
        tests = {**self._tests(old.term), **{x.only: _NEAR for x in pieces if x.only}}
        terms, savings = list(tests), self._costs(old).astype(np.float32) - costs
        inside = np.array([*map(self._values, terms)], np.float32) @ savings.T
        gains = np.stack([inside, savings.sum(axis=1) - inside])  # by side, test and alternative
        for n, piece in enumerate(pieces):
            if piece.only:
                gains[1, :, n] = gains[0, [x is not piece.only for x in terms], n] = 0
        gains -= _PER_OPERATION * np.add.outer([x.cost for x in tests.values()], sizes)
        for place in np.argsort(-gains, axis=None)[:_TRIED]:
            side, test, n = np.unravel_index(place, gains.shape)
            if gains[side, test, n] > 0:
                first, second = (pieces[n], old)[:: -1 if side else 1]
                new = self._joined(terms[test], tests[terms[test]], first, second)
                yield new

    def _joined(self, test: Term, kind: _Test, first: Piecewise, second: Piecewise) -> Piecewise:
        taken, names = self._values(test), {**first.names, **second.names}
        labels = (self._label(first), self._label(second))
        term = self._where(test, taken, first.term, second.term, names, labels)
        if test.op == "both" or sum(test in x.args for x in toposort([term])) > 1:
            names[test] = kind.name
        tests = (*first.tests, *second.tests, kind)
        return Piecewise(
            term,
            (*first.rules, *second.rules, REGIMES),
            names,
            np.where(taken, first.grades, second.grades),
            np.where(taken, first.harm, second.harm),
            tests=tests,
            size=self._size(term) + sum(x.cost for x in tests),
        )

    def _label(self, branch: Piecewise) -> str:
        if branch.tests or not branch.rules:
            return "result" if branch.tests else "direct"
        return next((x for rule, x in _BRANCHES.items() if rule in branch.rules), "rewritten")

    def _where(
        self,
        test: Term,
        taken: Array,
        a: Term,
        b: Term,
        names: dict[Term, str],
        labels: tuple[str, str],
    ) -> Term:
        """`a` or `b`, with the choice made as far inside them as they have steps in common."""
        if a.op == b.op and is_operation(a) and {a, b}.isdisjoint(toposort([test])):
            differing = [(x, y) for x, y in zip(a.args, b.args, strict=True) if x is not y]
            if len(differing) == 1 and not any(x.is_scalar for x in differing[0]):
                inner = self._where(test, taken, *differing[0], names, labels)
                args = (x if x is y else inner for x, y in zip(a.args, b.args, strict=True))
                return self.make.raw(a.op, *args)
        a, b = (
            self._guarded(a, test, True, ~taken, names),
            self._guarded(b, test, False, taken, names),
        )
        tested = toposort([test])
        for branch, label in zip((a, b), labels, strict=True):
            own = [x for x in self._inner(branch) if x not in tested and x not in names]
            if (
                (branch in tested and branch.args)
                or branch.op == "where"
                or len(own) >= _LONG_BRANCH
            ):
                names.setdefault(branch, "fallback" if label in names.values() else label)
        return self.make("where", test, a, b)

    def _inner(self, term: Term) -> list[Term]:
        return toposort([term], stop=lambda x: x in self._given or x.is_scalar)

    def _variables(self, term: Term) -> list[Term]:
        used = [term, *(x for step in self._inner(term) for x in step.args)]
        return [x for x in dict.fromkeys(used) if x in self._given and not x.is_scalar]

    def _size(self, term: Term) -> float:
        """How much there is to read, in operations. Tests have a cost of their own."""
        steps = [x for x in self._inner(term) if x.op not in ("neg", "abs", *TESTS)]
        sizes = ({"where": 2, "horner": len(x.args)}.get(x.op, 1) for x in steps)
        return sum(_KEPT_STEP if x in self._own else n for x, n in zip(steps, sizes, strict=True))

    def _guarded(
        self, branch: Term, test: Term, side: bool, untaken: Array, names: dict[Term, str]
    ) -> Term:
        """The branch with as few harmless inputs as keep it quiet where it is not taken.

        This is the double `where`. Without gradients, quiet means only that it does not warn.
        """
        places, tested = untaken & self._watched, () if self.gradients else toposort([test])
        if not ((hazard := self._hazards(branch, tested)) & places).any():
            return branch
        leaves, best = self._variables(branch), (int((hazard & places).sum()), branch, names)
        steps = [x for x in self._inner(branch)[:-1] if is_operation(x)]
        for inputs in (*([x] for x in (*reversed(steps), *leaves)), leaves):
            own = dict(names)
            safe = harmless_inputs(branch, inputs, test, side, self.make, own, self._given)
            if (left := int((self._hazards(safe, tested) & places).sum())) < best[0]:
                best = left, safe, own
            if not left:
                break
        names |= best[2]
        return best[1]

    @cached_property
    def _watched(self) -> Array:
        """The points at which an untaken branch must be quiet."""
        is_quiet, is_studied = ~self._hazards(self.formula, ()), self._weight > 0
        if self.gradients:
            return is_quiet | is_studied
        sizes = np.hstack([np.abs([*x.given.values()]) for x in self.points])
        is_ordinary = (sizes == 0) | (sizes > 1 / _ORDINARY) & (sizes < _ORDINARY)
        return is_quiet & is_studied & is_ordinary.all(axis=0)

    def _hazards(self, term: Term, known: Collection[Term]) -> Array:
        """Where a step that is not `known` has no finite slope; or without gradients, value."""
        found = np.zeros(len(self._weight), bool)
        # No gradient flows through a test, and no guard changes what it computes.
        steps = toposort([term], stop=lambda x: x in self._given or x.op in TESTS)
        for step in (x for x in steps if is_operation(x) and x not in known):
            if step not in self._finite:
                parts = _slope_factors(step, self.make) if self.gradients else [step]
                tests = (self._values(self.make("isfinite", x)) for x in parts)
                self._finite[step] = reduce(np.logical_and, tests, np.ones(len(found), bool))
            found |= ~self._finite[step]
        return found

    def _tests(self, term: Term) -> dict[Term, _Test]:
        """Tests of a term's steps and of the formula's own, each with its kind."""
        leaves = [x for x in operands(self.formula) if not x.is_scalar]
        steps = [x for y in (term, self.formula) for x in self._inner(y) if is_operation(x)]
        steps = [x for x in dict.fromkeys(steps) if x.op not in ("neg", "abs")]
        found: dict[Term, _Test] = {}

        def add(kind: _Test, a: Term, b: Term | None = None) -> None:
            found.setdefault(build(kind.template, {"a": a, "b": b}, self.make, {}), kind)

        for x in (*leaves, *steps):
            for kind in (_ZERO, _SMALL, *_SIGNS * (not is_positive(x))):
                add(kind, x)
        for x in (*steps, *[term] * (term.op == "where")):
            if x.op == "where" or PRIMITIVES[x.op].traits & _LEAVES_RANGE:
                add(_FINITE, x)
                for kind, tiny in product((_TINY, _IN_RANGE), self._tiny):
                    add(kind, x, self.make.number(tiny))
            if x.op in _SUMS:
                add(_CANCELS, x, min(x.args, key=self._size))
        factors = [x for y in steps if y.op in ("mul", "div") for x in y.args if x.op in _SUMS]
        for a, b in combinations(dict.fromkeys([*leaves, *factors]), 2):
            add(_SMALLER, a, b)
        return found


def _slope_factors(step: Term, make: Terms) -> list[Term]:
    """What a step's gradient multiplies by, or terms that are finite where that is."""
    (a, *_), b, traits = step.args, step.args[-1], PRIMITIVES[step.op].traits
    one = make.number(1)
    if traits & (Trait.COPIES | Trait.SELECTS) or step.op in (*_SUMS, "abs", "sign"):
        return []
    if step.op in ("mul", "square"):
        return [] if a.is_scalar or b.is_scalar else [a, b]
    if step.op == "div":
        return [] if b.is_scalar else [make("div", one, b), make("div", step, b)]
    poles = [make("div", one, a)] if Trait.SINGULAR_AT_0 in traits and not a.is_scalar else []
    if Trait.SINGULAR_AT_1 in traits and step.op != "log1p":
        poles.append(make("div", one, make("sub", one, make("abs", a))))
    return [*step.args, step, *poles]


def shortlist(alternatives: Sequence[Alternative], weight: Array) -> list[Alternative]:
    """The alternatives that are right at some point where each shorter one is not."""
    kept: list[tuple[int, Alternative]] = []
    for x in sorted(alternatives, key=lambda x: (x.size, x.grades @ weight, len(x.rules))):
        passes = int.from_bytes(np.packbits(x.grades == PASSES).tobytes())
        if x.only or not x.rules or all(passes & ~other for other, _ in kept):
            kept.append((0 if x.only else passes, x))
    chosen = [x for _, x in kept]
    if len(chosen) <= _MOST_ALTERNATIVES:
        return chosen
    # Round after round, take those that mend the most of what the round has not mended yet.
    passing = np.array([x.grades == PASSES for x in chosen], np.float32)
    worth = 1 / (1 + np.array([x.size for x in chosen]) / 8)
    picks = [n for n, x in enumerate(chosen) if x.only or not x.rules]
    left = wanted = weight.astype(np.float32) + 0.01
    while len(picks) < _MOST_ALTERNATIVES:
        gains = passing @ left * worth
        gains[picks] = -1
        picks.append(best := int(gains.argmax()))
        left = left * (1 - passing[best]) if gains[best] > 0 else wanted
    return [chosen[n] for n in picks]
