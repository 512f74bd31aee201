"""The general search, for faults that no named rule mends. It follows Herbie (Panchekha et al.).

Each elementwise formula of a function is taken alone, at the operands that the function gives it.
`rewriting.py` finds equal terms, `regimes.py` joins the best, and the few results become moves.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from stablab.commands.fix.comparison import Rewritten
from stablab.commands.fix.conditions import is_fallback
from stablab.commands.fix.editing import Edit, apply
from stablab.commands.fix.emulation import (
    PASSES,
    Points,
    is_operation,
    located,
    operands,
    operations,
)
from stablab.commands.fix.moves import Move
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.regimes import Piecewise, Regimes, shortlist
from stablab.commands.fix.rewriting import Rewriter
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.template import DoesNotApply
from stablab.commands.fix.terms import Term
from stablab.errors import StablabError
from stablab.evaluation.formula import in_format
from stablab.evaluation.reach import EXTREME, reach_of
from stablab.evaluation.replay import Inputs, merged
from stablab.formats import DEFAULT_FORMATS, Array, Format, format_of, spread
from stablab.graph.emulate import emulate
from stablab.graph.node import toposort
from stablab.truth.ladder import batch_size

_SHARE = 1 / 4  # of the samples, for each kind of input
_MOST_POINTS, _SCREENED = 768, 96  # numbers of one batch, to emulate and to run
_HUNTED_WEIGHT = 0.1  # since a hunt finds a rare failure as often as a common one
_FAR_WEIGHT = 0.05  # of an extreme input beside a plausible one, unless the study asks for those


def formulas(reading: Reading) -> list[Term]:
    """A function's largest elementwise terms, of more than one step."""
    terms = [
        x for x, site in reading.first_site.items() if is_operation(x) and not is_fallback(site)
    ]
    inner = {arg for x in terms for arg in x.args}
    return [x for x in terms if x not in inner and operands(x) and len(operations(x)) > 1]


class GeneralSearch:
    """The general search of each formula so far, and the inputs that guide them."""

    def __init__(self, sampler: Sampler, in_time: Callable[[], bool]) -> None:
        self.sampler, self.in_time = sampler, in_time
        self._known: list[Inputs] = []  # the first failures and ordinary inputs
        self._learned: list[Inputs] = []  # where rewrites have failed since
        self._searches: dict[tuple[str, int], list[_FormulaSearch]] = {}
        self._has_screen = True

    def learn(self, inputs: Sequence[Inputs]) -> None:
        (self._learned if self._known else self._known).extend(merged(inputs))

    @property
    def can_go_on(self) -> bool:
        """Whether more effort would try more terms."""
        searches = (x for own in self._searches.values() for x in own)
        return any(x.rewriter and not x.rewriter.is_exhausted for x in searches)

    def moves(
        self, readings: Sequence[Reading], rewrite: Rewritten | None, effort: int, least: float
    ) -> Iterator[list[Move]]:
        """The best rewrites among `effort` terms for each formula, each as the moves of its rules.

        The function is `rewrite`, or else the original. A formula is left alone unless it fails on
        more than the share `least` of the inputs.
        """
        for place, reading in enumerate(readings):
            if (key := (reading.text, place)) not in self._searches:
                own = (_FormulaSearch(x, reading, rewrite, self.sampler) for x in formulas(reading))
                self._searches[key] = [*own]
            for search in self._searches[key]:
                if self.in_time() and search.fails(self._guides, least):
                    search.explore(self._guides, effort, self.in_time)
                    yield from search.moves(self._beyond, self._learned)

    def take_screen(self) -> list[Inputs]:
        """Some unbiased inputs, which tell a rewrite that seldom fails from others; only once."""
        drawn, self._has_screen = self._drawn * self._has_screen, False
        return [
            x.some(spread(batch_size(x.batch), _SCREENED // x.evaluator.space.size)) for x in drawn
        ]

    @cached_property
    def _drawn(self) -> list[Inputs]:
        """Fresh inputs, for each evaluator that has failures."""
        known, drawn = {x.evaluator for x in self._known}, []
        for fmt in (x for x in self.sampler.evaluators.formats if x in {y.fmt for y in known}):
            drawn += merged([x for x in self.sampler.fresh(fmt, _SHARE) if x.evaluator in known])
        if self.sampler.reach == EXTREME:
            drawn += map(self.sampler.of_any_size, [*drawn])
        return drawn

    @cached_property
    def _guides(self) -> list[Inputs]:
        return [*self._known, *self._drawn]

    @cached_property
    def _beyond(self) -> list[Inputs]:
        """Inputs like those on which the verifier asks that nothing be worse."""
        found, evaluators = [], self.sampler.evaluators
        for fmt in dict.fromkeys([*evaluators.formats, *DEFAULT_FORMATS]):
            if not evaluators.problem.why_skip(fmt):
                with suppress(StablabError):  # the original does not run in it
                    found.append(self.sampler.beyond(fmt, _SHARE))
        return found


class _FormulaSearch:
    """The general search for one formula of a function."""

    def __init__(
        self, formula: Term, reading: Reading, rewrite: Rewritten | None, sampler: Sampler
    ) -> None:
        self.formula, self.reading, self.rewrite, self.sampler = formula, reading, rewrite, sampler
        self.rewriter: Rewriter | None = None
        self._points: dict[int, list[Points]] = {}  # by the id of their inputs, which are kept
        self._proposed: object = None

    def fails(self, inputs: Sequence[Inputs], least: float) -> bool:
        points = self._at(inputs)
        failing = sum(x.weight[x.before > PASSES].sum() for x in points)
        return bool(failing > least * sum(x.weight.sum() for x in points))

    def explore(self, inputs: Sequence[Inputs], effort: int, in_time: Callable[[], bool]) -> None:
        if self.rewriter is None:
            failing = [x for x in _by_format(self._at(inputs)) if x.before @ x.weight]
            self.rewriter = Rewriter(self.formula, self.reading.make, failing)
        self.rewriter.run(effort, in_time)

    def moves(self, beyond: Sequence[Inputs], learned: Sequence[Inputs]) -> Iterator[list[Move]]:
        """The best of the terms so far. None, if neither they nor the inputs have changed."""
        assert self.rewriter is not None
        own, alternatives = self.rewriter.points, self.rewriter.alternatives
        if self._proposed == (state := (len(alternatives), len(learned))):
            return
        self._proposed = state
        hunted = [replace(x, weight=x.weight * _HUNTED_WEIGHT) for x in self._at(learned)]
        points = _by_format([*own, *self._at(beyond), *hunted])
        evaluators = self.sampler.evaluators
        gradients = evaluators.main(evaluators.formats[0]).with_gradients
        regimes = Regimes(self.formula, self.reading.make, points, gradients)
        for found in regimes.best(shortlist(alternatives, np.concatenate([x.weight for x in own]))):
            with suppress(DoesNotApply):
                text = apply(self.reading, self._edit(found))
                yield [Move(rule, text) for rule in dict.fromkeys(found.rules)]

    @cached_property
    def _uses(self) -> Counter[Term]:
        return Counter(x for term in toposort(self.reading.first_site) for x in term.args)

    def _edit(self, found: Piecewise) -> Edit:
        """The edit of the smallest expression that holds all the changes."""
        old, new = self.formula, found.term
        while old.op == new.op:
            changed = [(x, y) for x, y in zip(old.args, new.args, strict=True) if x is not y]
            if len(changed) != 1:
                break
            ((part, replacement),) = changed
            arrays = {x for x in toposort([replacement]) if x.op in ("name", "opaque")}
            is_own = self._uses[part] == 1 and part in self.reading.first_site
            if not (is_own and is_operation(part) and arrays <= {*toposort([part])}):
                break
            old, new = part, replacement
        return Edit({self.reading.first_site[old]: new}, dict(found.names))

    def _at(self, inputs: Sequence[Inputs]) -> list[Points]:
        for x in inputs:
            if id(x) not in self._points:
                self._points[id(x)] = [*self._points_at(x)]
        return [points for x in inputs for points in self._points[id(x)]]

    def _points_at(self, inputs: Inputs) -> Iterator[Points]:
        """The formula's operands, element by element, wherever the function computes it."""
        evaluator, count = inputs.evaluator, batch_size(inputs.batch)
        function = self.rewrite.on(evaluator) if self.rewrite else evaluator.functions[0]
        if not (count and function and (traced := function.optional_formula)):
            return
        found = [*located(self.formula, traced.root.trace.outputs)]
        weight = np.zeros(count)
        if self.sampler.is_studied(evaluator):
            is_far = np.minimum(reach_of(evaluator.space, inputs.batch), inputs.reach) == EXTREME
            weight = np.where(is_far & (self.sampler.reach < EXTREME), _FAR_WEIGHT, 1.0)
        batch = in_format(inputs.batch, traced.names, evaluator.fmt)
        for node, sources in (found[n] for n in spread(len(found), 2)):  # a loop has many
            if (fmt := format_of(node.dtype)) is None:
                continue
            places = _some_elements(count, node.size)
            given = {
                term: _broadcast(x, count, node.shape)[places].astype(float)
                for term, x in zip(sources, emulate([*sources.values()], batch), strict=True)
            }
            yield Points.of(self.formula, fmt, given, weight[places[0]])


def _some_elements(count: int, size: int) -> tuple[Array, Array]:
    """Points and elements of them, spread over a batch."""
    places = np.arange(count * size)
    if len(places) > _MOST_POINTS:
        places = np.sort(np.random.default_rng(0).choice(len(places), _MOST_POINTS, replace=False))
    return np.divmod(places, size)


def _broadcast(x: Array, count: int, shape: tuple[int, ...]) -> Array:
    aligned = x.reshape(len(x), *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:])
    return np.broadcast_to(aligned, (count, *shape)).reshape(count, -1)


def _by_format(points: Sequence[Points]) -> list[Points]:
    groups: dict[Format, list[Points]] = {}
    for x in filter(len, points):
        groups.setdefault(x.fmt, []).append(x)
    return [Points.joined(group) for group in groups.values()]
