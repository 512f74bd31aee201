"""Every single step from one text of a function to another."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from stablab.analysis.fixing import guards
from stablab.analysis.fixing.algebra import View, regroupings
from stablab.analysis.fixing.editing import Edit, apply
from stablab.analysis.fixing.inlining import inlined
from stablab.analysis.fixing.reading import Reading, Site
from stablab.analysis.fixing.rules import RULES, Rewrite
from stablab.analysis.fixing.template import DoesNotApply, build
from stablab.analysis.fixing.terms import Term, is_scalar, value_of
from stablab.graph.node import ordered
from stablab.graph.patterns import Bindings, matches

_BY_OP: dict[str, list[Rewrite]] = defaultdict(list)
for _rule in RULES:
    _BY_OP[_rule.pattern[0]].append(_rule)
_NEARBY = 3  # operations between a site and a blamed line


@dataclass(frozen=True)
class Move:
    rule: str
    text: str
    assumes: str = ""  # of the settings, which verification cannot vary


def moves(reading: Reading, blamed: Collection[str]) -> Iterator[Move]:
    """Those nearest to the `blamed` lines of source come first."""
    folder = _Folder(reading)
    sites = [
        site
        for site in reading.sites
        if site.term.args and not is_scalar(site.term) and not isinstance(site.tree, ast.Name)
    ]
    distance = distances(reading, blamed)
    found: list[tuple[int, str, Edit, str]] = []
    everywhere: dict[tuple[str, Rewrite | None], Edit] = {}  # one rule, or all of one name
    for site in reversed(sites):  # outermost first
        for rule, term, names, assumes in folder.rewrites(site):
            found.append((distance[site], rule.name, Edit({site: term}, names), assumes))
            for key in [] if assumes else [(rule.name, rule), (rule.name, None)]:
                together = everywhere.setdefault(key, Edit({}))
                if not any(outer in together.changes for outer in _outward(site)):
                    together.changes[site] = term
                    together.names |= names
        for name, procedure in guards.PROCEDURES.items():
            found += [(distance[site], name, edit, "") for edit in procedure(reading, site)]
    found += [(0, key[0], edit, "") for key, edit in everywhere.items() if len(edit.changes) > 1]
    for text in inlined(reading):
        yield Move("inline a helper", text)
    for _, name, edit, assumes in sorted(found, key=lambda x: (x[0], x[1] == "reorder")):
        with suppress(DoesNotApply):
            yield Move(name, apply(reading, edit), assumes)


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
    terms, steps = ordered(site.term for site in reading.sites), dict.fromkeys(near, 0)
    for step in range(1, _NEARBY):
        users = [x for x in terms if any(arg in steps and arg.args for arg in x.args)]
        steps = dict.fromkeys([*users, *(arg for x in steps for arg in x.args)], step) | steps
    return {site: steps.get(site.term, _NEARBY) for site in reading.sites}


def _admits(bound: Bindings) -> bool:
    if "c" in bound and not is_scalar(bound["c"]):
        return False
    return "n" not in bound or (is_scalar(bound["n"]) and value_of(bound["n"]).is_integer())


class _Folder:
    """Lets rules see `1 / (1 + exp(-x))` as `sigmoid(x)`, and keeps the way back."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.make = reading, reading.make
        self._folded: dict[Term, Term] = {}
        self._original: dict[Term, Term] = {}

    def fold(self, term: Term) -> Term:
        if term not in self._folded:
            result = self._folded[term] = self._inside(term)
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

    def rewrites(self, site: Site) -> Iterator[tuple[Rewrite, Term, dict[Term, str], str]]:
        seen = {site.term}
        for part, whole in self._views(site.term):
            for rule in _BY_OP[part.op]:
                for bound in filter(_admits, matches(rule.pattern, part, {})):
                    own = {k: self._original.get(x, x) for k, x in bound.items()}
                    names: dict[Term, str] = {}
                    with suppress(DoesNotApply):
                        new = whole(build(rule.after, own, self.make, names))
                        if new not in seen:
                            seen.add(new)
                            yield rule, new, names, self._assumption(rule, own)

    def _assumption(self, rule: Rewrite, bound: Bindings) -> str:
        if "n" not in bound or bound["n"].op == "const":
            return ""
        site = self.reading.first_site.get(bound["n"])
        least = rule.when.rpartition(">= ")[2]
        return f"{ast.unparse(site.tree) if site else 'n'} is an int, at least {least}"
