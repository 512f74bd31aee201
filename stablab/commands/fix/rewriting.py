"""The general search's rewrites of a formula: many small identities, taken where its error is."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import numpy as np

from stablab.commands.fix import algebra, series
from stablab.commands.fix.conditions import unproved
from stablab.commands.fix.elementwise import is_operation, operands, operations
from stablab.commands.fix.emulation import PASSES, Points
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import Term, Terms, sole_variables
from stablab.formats import Array
from stablab.graph.node import toposort
from stablab.graph.patterns import Rule, matches
from stablab.graph.primitives import PRIMITIVES, Trait
from stablab.graph.rules import REWRITES, STEPS

_BY_OP: dict[str, list[Rule]] = defaultdict(list)
for _rule in (*REWRITES, *STEPS):
    if ";" not in _rule.after and "where(" not in _rule.after:  # regimes are chosen later
        _BY_OP[_rule.pattern[0]].append(_rule)
_PROCEDURES = {
    "reorder": algebra.reorderings,
    "factor out": algebra.factorings,
    "distribute": algebra.distributions,
    "divide through": algebra.divided_through,
    "common denominator": algebra.over_one_divisor,
}
_MOST_STEPS, _WITH_SERIES = 6, 2
_GROWTH = 8  # operations that a rewrite may add
_PER_OPERATION, _PER_STEP = 0.03, 0.05  # what they cost, as shares of the formula's own loss
_MOST_LOCATED = 64  # failing points at which the error is located


@dataclass(eq=False)
class Alternative:
    """Another term for the formula, with the rules that led to it and its grade at each point."""

    term: Term
    rules: tuple[str, ...]
    grades: Array
    size: int
    only: Term | None = None  # a test outside which it is another function
    expanded: bool = False


def size_of(term: Term) -> int:
    """How many operations a term has."""
    steps = toposort([term], stop=lambda x: not (is_operation(x) or x.op == "horner"))
    return sum({"neg": 0, "horner": len(x.args)}.get(x.op, 1) for x in steps)


class Rewriter:
    """A best-first search for terms that are equal to a formula, and right where it is not.

    It keeps every one, since a term that is right anywhere may serve as a regime.
    """

    def __init__(self, formula: Term, make: Terms, points: Sequence[Points]) -> None:
        self.make, self.points = make, points
        self._weight = np.concatenate([x.weight for x in points])
        self._given = set(points[0].given)
        self._steps: dict[Term, list[tuple[str, Term]]] = {}
        self._series: dict[Term, list[tuple[str, Term, Term]]] = {}
        self._seen: set[Term] = set()
        self._by_values: dict[int, Alternative] = {}
        # The most promising, the nearest, and those that were the first to mend some point.
        self._queues: list[list[tuple[float, int, Alternative]]] = [[], [], []]
        self._order = count()
        before = np.concatenate([x.before for x in points])
        self._loss, self._unmended = float(before @ self._weight), before * self._weight > 0
        self.original = Alternative(formula, (), before, size_of(formula))
        self._add(formula, ())

    @property
    def alternatives(self) -> list[Alternative]:
        """Every term so far; and the original and the best few, with a series for a step."""
        found = [*self._by_values.values()]
        best = heapq.nsmallest(_WITH_SERIES, found, key=self._promise)
        return [*found, *(x for parent in (self.original, *best) for x in self._expansions(parent))]

    def _promise(self, x: Alternative) -> float:
        share = float(x.grades @ self._weight) / self._loss
        return share + _PER_OPERATION * x.size + _PER_STEP * len(x.rules)

    @property
    def judged(self) -> int:
        return len(self._seen)

    @property
    def is_exhausted(self) -> bool:
        return not any(self._queues)

    def run(self, most: int, in_time: Callable[[], bool]) -> None:
        """Go on until `most` terms have been judged."""
        while not self.is_exhausted and self.judged < most and in_time():
            for queue in self._queues:
                while queue and queue[0][2].expanded:
                    heapq.heappop(queue)
                if queue:
                    self._expand(heapq.heappop(queue)[2])

    def _expand(self, parent: Alternative) -> None:
        parent.expanded = True
        for part in self._suspects(parent):
            for name, new in self._steps_from(part):
                self._add(self._replaced(parent.term, part, new), (*parent.rules, name))

    def _replaced(self, term: Term, part: Term, new: Term) -> Term:
        """The term with another part; but not inside its operands, whose values are given."""
        return self.make.substitute(term, {**{x: x for x in self._given}, part: new})

    def _add(self, term: Term, rules: tuple[str, ...]) -> None:
        if term in self._seen:
            return
        self._seen.add(term)
        size = size_of(term)
        if size > self.original.size + _GROWTH:
            return
        # Terms that give the same bits everywhere are one, such as `a * b` and `b * a`.
        key = hash(b"".join(x.values(term).tobytes() for x in self.points))
        if (same := self._by_values.get(key)) and same.size <= size:
            return
        new = self._by_values[key] = Alternative(term, rules, self._grades(term), size)
        if len(rules) < _MOST_STEPS:
            cost = _PER_OPERATION * size + _PER_STEP * len(rules)
            priorities = [self._promise(new), cost + _PER_STEP * len(rules)]
            if (mended := self._unmended & (new.grades == PASSES)).any():
                self._unmended &= ~mended
                priorities.append(cost - float(mended @ self._weight) / self._loss)
            for queue, priority in zip(self._queues, priorities, strict=False):
                heapq.heappush(queue, (priority, next(self._order), new))

    def _grades(self, term: Term) -> Array:
        return np.concatenate([x.grades(term) for x in self.points])

    def _suspects(self, parent: Alternative) -> list[Term]:
        """The steps that make the error, their operands and all that follow from them.

        A term with no error left may still be made shorter, anywhere.
        """
        steps, faulty, start = operations(parent.term), set(), 0
        for points in self.points:
            failing = np.flatnonzero(parent.grades[start : (start := start + len(points))])
            faulty |= {x for x in steps if _makes_error(x, points, failing[:_MOST_LOCATED])}
        near = {arg for x in faulty for arg in x.args}
        for step in steps:
            if not faulty.isdisjoint(step.args):
                faulty.add(step)
                near.update(step.args)
        return [x for x in reversed(steps) if x in faulty or x in near or not faulty]

    def _steps_from(self, term: Term) -> list[tuple[str, Term]]:
        if term not in self._steps:
            found = [*self._by_rules(term)]
            found += [(name, x) for name, f in _PROCEDURES.items() for x in f(term, self.make)]
            self._steps[term] = [x for x in found if self._given.issuperset(operands(x[1]))]
        return self._steps[term]

    def _by_rules(self, term: Term) -> Iterator[tuple[str, Term]]:
        """A rule's condition is not tested: where it fails, the term's grades say so."""
        make = self.make
        for part, whole in [(term, lambda new: new), *algebra.regroupings(term, make)]:
            for rule in _BY_OP[part.op]:
                for bound in matches(rule.pattern, part, {}):
                    if "n" in bound or "axis" in bound or not bound.get("c", _ONE).is_scalar:
                        continue
                    with suppress(DoesNotApply):
                        if not any(x.is_scalar for x in unproved(rule.when, bound, make)):
                            yield rule.name, whole(build(rule.after, bound, make, {}))

    def _expansions(self, parent: Alternative) -> Iterator[Alternative]:
        """A term that still fails, with a step replaced by its series at zero or at infinity."""
        for step in self._suspects(parent) if parent.grades @ self._weight else ():
            if step not in self._series:
                own = {*operands(step), *operations(step)}
                inner = next((x for x in sole_variables(step) if x in own), None)
                self._series[step] = [*series.expansions(step, inner, self.make)] if inner else []
            for name, polynomial, test in self._series[step]:
                term = self._replaced(parent.term, step, polynomial)
                rules = (*parent.rules, name)
                yield Alternative(term, rules, self._grades(term), size_of(term), test)


_ONE = Terms().number(1)


def _makes_error(step: Term, points: Points, places: Array) -> bool:
    """Whether a step overflows, underflows or magnifies its operands' errors at these places."""
    result, *args = (np.abs(points.values(x)[places].astype(float)) for x in (step, *step.args))
    traits, largest = PRIMITIVES[step.op].traits, np.max(args, axis=0)
    with np.errstate(all="ignore"):
        faulty = ~np.isfinite(result)
        if Trait.UNDERFLOWS in traits:
            faulty |= (result < points.fmt.smallest_normal) & (np.min(args, axis=0) > 0)
        if any(map(is_operation, step.args)):
            if traits & (Trait.ADDS | Trait.HAS_ZEROS):
                faulty |= result < largest / 4
            if traits & (Trait.EXPONENTIATES | Trait.SINGULAR_AT_1) or step.op == "pow":
                faulty |= largest > 0.5
    return bool((faulty & np.isfinite(largest)).any())
