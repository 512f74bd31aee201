"""Regimes: a test that chooses between alternatives, each of which is right somewhere.

Tests ask what went wrong, such as whether a product overflowed or a difference cancelled. Unlike a
threshold fitted to the inputs, they mean the same in every format and say why they are there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from stablab.commands.fix.conditions import harmless_inputs
from stablab.commands.fix.emulation import PASSES, Points, is_operation, operands
from stablab.commands.fix.rewriting import Alternative
from stablab.commands.fix.template import build
from stablab.commands.fix.terms import TESTS, Term, Terms, is_positive
from stablab.formats import Array
from stablab.graph.node import toposort
from stablab.graph.primitives import PRIMITIVES, Trait

_MOST_REGIMES, _MOST_ALTERNATIVES, _BEAM, _TRIED = 4, 160, 8, 10
# What an operation and a point made worse cost, as shares of the formula's own loss.
_PER_OPERATION, _PER_HARM = 0.002, 0.01
_ORDINARY = 1e4  # inputs up to this size, and down to its inverse, must not make NumPy warn
_LEAVES_RANGE = Trait.OVERFLOWS | Trait.UNDERFLOWS


@dataclass(eq=False)
class Piecewise:
    """A term made of alternatives, with its grade and its harm at each point."""

    term: Term
    rules: tuple[str, ...]
    names: dict[Term, str]
    grades: Array
    harm: Array
    size: int
    only: Term | None = None


class Regimes:
    """Joins alternatives, one test at a time, for as long as a test is worth its code."""

    def __init__(
        self, formula: Term, make: Terms, points: Sequence[Points], gradients: bool
    ) -> None:
        self.formula, self.make, self.points, self.gradients = formula, make, points, gradients
        self._given = set(points[0].given)
        weight = np.concatenate([x.weight for x in points])
        self._weight = weight / (np.concatenate([x.before for x in points]) @ weight)
        # The power of ten below which a studied format starts to lose digits.
        least = (x.fmt.smallest_normal for x in points if x.weight.any())
        self._tiny = sorted({float(f"1e{math.ceil(math.log10(x))}") for x in least})

    def best(self, alternatives: Sequence[Alternative]) -> list[Piecewise]:
        """The best term with no test, and with each further test that pays."""
        pieces = [self._piece(x) for x in alternatives]
        costs = np.array([self._costs(x) for x in pieces], np.float32)
        sizes = np.array([x.size for x in pieces])
        beam, found, least = [x for x in pieces if x.only is None], [], math.inf
        for _ in range(_MOST_REGIMES):
            beam.sort(key=self._cost)
            harmless = [x for x in beam if not x.harm.any()]
            for choice in dict.fromkeys([*beam[:1], *harmless[:1]]):
                if self._cost(choice) < least and choice.term is not self.formula:
                    found.append(choice)
            least = min([least, *map(self._cost, harmless)])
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
        return Piecewise(x.term, x.rules, {}, grades, harm, x.size, x.only)

    def _extended(
        self, old: Piecewise, pieces: Sequence[Piecewise], costs: Array, sizes: Array
    ) -> Iterator[Piecewise]:
        """The best few ways to take another alternative on one side of a test."""
        tests = {**self._tests(old.term), **{x.only: "near" for x in pieces if x.only}}
        terms, savings = list(tests), self._costs(old).astype(np.float32) - costs
        inside = np.array([*map(self._values, terms)], np.float32) @ savings.T
        gains = np.stack([inside, savings.sum(axis=1) - inside])  # by side, test and alternative
        for n, piece in enumerate(pieces):
            if piece.only:
                gains[1, :, n] = gains[0, [x is not piece.only for x in terms], n] = 0
        gains -= _PER_OPERATION * np.add.outer([*map(self._size, terms)], sizes) / 2
        for place in np.argsort(-gains, axis=None)[:_TRIED]:
            side, test, n = np.unravel_index(place, gains.shape)
            if gains[side, test, n] > 0:
                first, second = (pieces[n], old)[:: -1 if side else 1]
                new = self._joined(terms[test], tests[terms[test]], first, second)
                new.rules = (*old.rules, *pieces[n].rules, "regimes")
                yield new

    def _joined(self, test: Term, name: str, first: Piecewise, second: Piecewise) -> Piecewise:
        taken, names = self._values(test), {**first.names, **second.names}
        term = self._where(test, taken, first.term, second.term, names)
        if test.op == "both" or sum(test in x.args for x in toposort([term])) > 1:
            names[test] = name
        grades, harm = (
            np.where(taken, first.grades, second.grades),
            np.where(taken, first.harm, second.harm),
        )
        return Piecewise(term, (), names, grades, harm, self._size(term))

    def _where(self, test: Term, taken: Array, a: Term, b: Term, names: dict[Term, str]) -> Term:
        """`a` or `b`, with the choice made as far inside them as they have steps in common."""
        if a.op == b.op and is_operation(a) and {a, b}.isdisjoint(toposort([test])):
            differing = [(x, y) for x, y in zip(a.args, b.args, strict=True) if x is not y]
            if len(differing) == 1 and not any(x.is_scalar for x in differing[0]):
                inner = self._where(test, taken, *differing[0], names)
                args = (x if x is y else inner for x, y in zip(a.args, b.args, strict=True))
                return self.make.raw(a.op, *args)
        if self._needs_guard(a, ~taken):
            a = harmless_inputs(a, self._variables(a), test, True, self.make, names)
        if self._needs_guard(b, taken):
            b = harmless_inputs(b, self._variables(b), test, False, self.make, names)
        return self.make("where", test, a, b)

    def _inner(self, term: Term) -> list[Term]:
        return toposort([term], stop=lambda x: x in self._given or x.is_scalar)

    def _variables(self, term: Term) -> list[Term]:
        used = [term, *(x for step in self._inner(term) for x in step.args)]
        return [x for x in dict.fromkeys(used) if x in self._given and not x.is_scalar]

    def _size(self, term: Term) -> int:
        steps = (x for x in self._inner(term) if x.op not in ("neg", "abs"))
        return sum({"where": 3, "horner": len(x.args)}.get(x.op, 1) for x in steps)

    def _needs_guard(self, branch: Term, untaken: Array) -> bool:
        """Whether a branch, where it is not taken, puts a NaN in the gradient or newly warns."""
        steps = [x for x in self._inner(branch) if x.op not in TESTS]
        if self.gradients and any(map(_may_be_singular, steps)):
            return True
        start = 0
        for points in self.points:
            places = untaken[start : (start := start + len(points))] & points.has_value
            if not self.gradients:
                sizes = np.abs([*points.given.values()])
                is_ordinary = (sizes == 0) | (sizes > 1 / _ORDINARY) & (sizes < _ORDINARY)
                places &= is_ordinary.all(axis=0) & (points.weight > 0) & (points.before == PASSES)
            if any(not np.isfinite(points.values(x)[places]).all() for x in steps):
                return True
        return False

    def _tests(self, term: Term) -> dict[Term, str]:
        """Tests of a term's steps and of the formula's own, each with a name for it."""
        leaves = [x for x in operands(self.formula) if not x.is_scalar]
        steps = [x for y in (term, self.formula) for x in self._inner(y) if is_operation(x)]
        steps = [x for x in dict.fromkeys(steps) if x.op not in ("neg", "abs")]
        found: dict[Term, str] = {}

        def add(name: str, test: str, a: Term, b: Term | None = None) -> None:
            found.setdefault(build(test, {"a": a, "b": b}, self.make, {}), name)

        for x in (*leaves, *steps):
            add("zero", "a == 0", x)
            add("small", "abs(a) < 1", x)
            if not is_positive(x):
                add("negative", "a < 0", x)
                add("positive", "0 < a", x)
        for x in (*steps, *[term] * (term.op == "where")):
            if x.op == "where" or PRIMITIVES[x.op].traits & _LEAVES_RANGE:
                add("finite", "isfinite(a)", x)
                for tiny in map(self.make.number, self._tiny):
                    add("tiny", "abs(a) < b", x, tiny)
                    add("in_range", "both(isfinite(a), b < abs(a))", x, tiny)
            if x.op in ("add", "sub"):
                add("cancels", "abs(a) < abs(b) / 2", x, min(x.args, key=self._size))
        factors = [x for y in steps if y.op in ("mul", "div") for x in y.args if x.op in _SUMS]
        for a, b in combinations(dict.fromkeys([*leaves, *factors]), 2):
            add("smaller", "abs(a) < abs(b)", a, b)
        return found


_SUMS = ("add", "sub")


def _may_be_singular(step: Term) -> bool:
    """Whether its slope may be infinite where its value is not."""
    if not is_operation(step) or step.op in ("abs", "sign"):
        return False
    is_by_number = step.op == "div" and step.args[1].is_scalar
    traits = PRIMITIVES[step.op].traits
    return bool(traits & (Trait.SINGULAR_AT_0 | Trait.SINGULAR_AT_1)) and not is_by_number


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
