"""Every single step from one text of a function to another."""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from stablab.commands.fix import guards, matrices
from stablab.commands.fix.algebra import View, regroupings
from stablab.commands.fix.centring import MOVED_ORIGIN, centrings
from stablab.commands.fix.conditions import guarded, is_fallback, unproved, variables
from stablab.commands.fix.editing import Edit, apply, as_source
from stablab.commands.fix.masks import is_mask
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import AxisArguments, Term, value_of
from stablab.graph.node import toposort
from stablab.graph.patterns import Bindings, Rule, matches
from stablab.graph.rules import ON_ARRAYS, REWRITES

_BY_OP: dict[str, list[Rule]] = defaultdict(list)
for _rule in [*REWRITES, *ON_ARRAYS]:
    _BY_OP[_rule.pattern[0]].append(_rule)
_NEARBY = 3  # operations between a site and a blamed line


@dataclass(frozen=True)
class Move:
    """One step from a function's text to another."""

    rule: str
    text: str
    assumes: tuple[str, ...] = ()  # of the settings
    narrower: Callable[[], Iterator["Move"]] = lambda: iter(())  # the same, on fewer inputs
    widens: Literal["part", "function"] | None = None
    is_last_resort: bool = False  # float64 in PyTorch, which is slow or missing on accelerators

    @property
    def is_guess(self) -> bool:
        """Whether it is no identity, but keeps only some functions as they are."""
        return self.rule in (MOVED_ORIGIN, "Joseph's form")


@dataclass
class _Match:
    """A rule at a site. The edits after the first keep the original on more inputs."""

    rule: Rule
    assumes: tuple[str, ...]
    edits: list[Edit]


def moves(reading: Reading, blamed: Collection[str]) -> Iterator[Move]:
    """Every step from this text, those nearest to the `blamed` lines first."""
    folder = _Folder(reading)
    sites = [
        site
        for site in reading.sites
        if site.term.args and not site.term.is_scalar and not isinstance(site.tree, ast.Name)
    ]
    distance = distances(reading, blamed)
    found: list[tuple[int, str, Edit, tuple[str, ...], list[Edit]]] = []
    everywhere: dict[tuple[str, Rule | None], Edit] = {}  # one rule, or all of one name
    for site in reversed(sites):  # outermost first
        for match in () if is_fallback(site) else folder.rewrites(site):
            rule, assumes, (edit, *narrower) = match.rule, match.assumes, match.edits
            found.append((distance[site], rule.name, edit, assumes, narrower))
            for key in [] if assumes else [(rule.name, rule), (rule.name, None)]:
                together = everywhere.setdefault(key, Edit({}))
                if not any(outer in together.changes for outer in _outward(site)):
                    together.changes |= edit.changes
                    together.names |= edit.names
        for name, procedure in guards.PROCEDURES.items():
            found += [(distance[site], name, edit, (), []) for edit in procedure(reading, site)]
    found += [(0, key[0], x, (), []) for key, x in everywhere.items() if len(x.changes) > 1]
    with suppress(DoesNotApply):
        found += [(_NEARBY, MOVED_ORIGIN, edit, (), []) for edit in centrings(reading)]

    def printed(
        name: str, edit: Edit, assumes: tuple[str, ...], narrower: Sequence[Edit] = ()
    ) -> Iterator[Move]:
        def others() -> Iterator[Move]:
            return (move for x in narrower for move in printed(name, x, assumes))

        with suppress(DoesNotApply):
            yield Move(name, apply(reading, edit), assumes, others)

    for entry in sorted(found, key=lambda x: (x[0], x[1] == "reorder")):
        yield from printed(*entry[1:])


def _outward(site: Site | None) -> Iterator[Site]:
    while site:
        yield site
        site = site.parent


def distances(reading: Reading, blamed: Collection[str]) -> dict[Site, int]:
    """How many operations each site is from one on a blamed line, up to a few."""
    lines = reading.text.split("\n")
    near = {
        site.term
        for site in reading.sites
        if lines[site.tree.lineno - 1].strip() in blamed and not isinstance(site.tree, ast.Name)
    }
    terms, steps = toposort(site.term for site in reading.sites), dict.fromkeys(near, 0)
    for step in range(1, _NEARBY):
        users = [x for x in terms if any(arg in steps and arg.args for arg in x.args)]
        steps = dict.fromkeys([*users, *(arg for x in steps for arg in x.args)], step) | steps
    return {site: steps.get(site.term, _NEARBY) for site in reading.sites}


class _Folder:
    """Lets rules see `1 / (1 + exp(-x))` as `sigmoid(x)`, and keeps the way back."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.make = reading, reading.make
        self._folded: dict[Term, Term] = {}
        self._original: dict[Term, Term] = {}

    def fold(self, term: Term) -> Term:
        if term not in self._folded:
            result = self._inside(term)
            if result.op == "matmul":  # it may be a product of vectors
                result = self.make("sum", self.make("mul", *result.args), axis=AxisArguments())
            self._folded[term] = result
            for rule in _BY_OP[result.op]:
                if rule.folds and (bound := next(matches(rule.pattern, result, {}), None)):
                    result = self._folded[term] = self.fold(build(rule.after, bound, self.make, {}))
                    break
            if term in self.reading.first_site:
                self._original.setdefault(result, term)
        return self._folded[term]

    def _inside(self, term: Term) -> Term:
        if term.op in ("opaque", "count"):
            return term
        return self.make.rebuilt(term, tuple(map(self.fold, term.args)))

    def _views(self, term: Term) -> Iterator[View]:
        forms = list(dict.fromkeys([term, self._inside(term), self.fold(term)]))
        yield from ((form, lambda new: new) for form in forms)
        for form in forms[:2]:
            yield from regroupings(form, self.make)
        yield from matrices.runs(term, self.make)

    def rewrites(self, site: Site) -> Iterator[_Match]:
        seen = {site.term}
        for view in self._views(site.term):
            for rule in _BY_OP[view[0].op]:
                for bound in filter(self._fits, matches(rule.pattern, view[0], {})):
                    own = {k: self._original.get(x, x) for k, x in bound.items()}
                    with suppress(DoesNotApply):
                        match = self._match(rule, own, site, view)
                        if (new := match.edits[0].changes[site]) not in seen:
                            seen.add(new)
                            yield match

    def _fits(self, bound: Bindings) -> bool:
        if "c" in bound and not bound["c"].is_scalar:
            return False
        if "m" in bound and not is_mask(self.reading, bound["m"]):
            return False
        if (n := bound.get("n")) is None:
            return True
        numbers = (self.reading.scope.numbers.get(x.name) for x in toposort([n]) if x.op == "name")
        return n.is_scalar and value_of(n).is_integer() and all(type(x) is int for x in numbers)

    def _match(self, rule: Rule, bound: Bindings, site: Site, view: View) -> _Match:
        make, (part, whole) = self.make, view
        names: dict[Term, str] = {}
        new, old = build(rule.after, bound, make, names), self._unfolded(part)
        tests = unproved(rule.when, bound, make)
        assumed = (x for x in tests if x.is_scalar and self.reading.has_setting(x))
        assumes = tuple(as_source(self.reading, site, x) for x in assumed)
        when = [x for x in tests if not x.is_scalar]

        def only(tests: list[Term]) -> Edit:
            own = dict(names)
            if site.term.op in ("mul", "div"):  # all factors inside, where rules can join them
                return Edit({site: guarded(tests, whole(new), site.term, make, own)}, own)
            return Edit({site: whole(guarded(tests, new, old, make, own))}, own)

        if "axis" in bound or rule in ON_ARRAYS:  # a test of each element cannot choose
            return _Match(rule, assumes, [only([])])
        regions = [when]
        if rule.near:
            regions.append(unproved(rule.near, bound, make))
        elif part.op in ("add", "sub"):
            terms = {"a": old, "b": self._unfolded(part.args[1])}
            regions.append([*when, *unproved("abs(a) < abs(b) / 2", terms, make)])
        finite = [make("isfinite", x) for x in variables(new, old)]
        regions += [[*tests, *finite] for tests in regions]
        return _Match(rule, assumes, [*map(only, regions)])

    def _unfolded(self, term: Term) -> Term:
        """The term as the source has it, or else with operands as the source has them."""
        if term in self._original:
            return self._original[term]
        return self.make.rebuilt(term, tuple(self._original.get(x, x) for x in term.args))
