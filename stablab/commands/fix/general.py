"""The general search, for faults that no named rule mends. It follows Herbie (Panchekha et al.).

Each elementwise formula of a function is taken alone, at the operands that the function gives it.
`rewriting.py` finds equal terms, `regimes.py` joins the best, and the few results become moves.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce
from itertools import product
from typing import TypeAlias

import numpy as np

from stablab.commands.fix.comparison import Rewritten
from stablab.commands.fix.conditions import is_fallback
from stablab.commands.fix.editing import NOUNS, Edit, apply
from stablab.commands.fix.elementwise import is_operation, located, operands, operations
from stablab.commands.fix.emulation import PASSES, Points
from stablab.commands.fix.explaining import commented
from stablab.commands.fix.moves import Move
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.regimes import REGIMES, Piecewise, Regimes, shortlist
from stablab.commands.fix.rewriting import Rewriter
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.slopes import Slopes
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

_EFFORT, _TESTS = 1200, 2  # for each formula at first: terms judged, and tests that join them
_MOST_EFFORT = 32 * _EFFORT  # which takes more than the default budget, and bounds the memory
_SHARE = 1 / 4  # of the samples, for each kind of input
_MOST_POINTS, _SCREENED = 768, 96  # numbers of one batch, to emulate and to run
_HUNTED_WEIGHT = 0.1  # since a hunt finds a rare failure as often as a common one
_CHOICE = r"where\(| else "
_ROLES = ("numerator", "denominator")
_CROWDED_WEIGHT = 0.25  # of the usual draws in a whole range, since they crowd at its ends
_FAR_WEIGHT = 0.05  # of an extreme input beside a plausible one, unless the study asks for those

_Weighted: TypeAlias = Sequence[tuple[Inputs, float]]  # with what mending one of them is worth


def formulas(reading: Reading, settled: Collection[str] = ()) -> list[Term]:
    """A function's largest elementwise terms of several steps, but for those on `settled` lines."""
    sites, lines = reading.first_site, reading.text.split("\n")
    terms = [x for x, site in sites.items() if is_operation(x) and not is_fallback(site)]
    inner = {arg for x in terms for arg in x.args}
    largest = (x for x in terms if x not in inner and operands(x) and len(operations(x)) > 1)
    return [x for x in largest if lines[sites[x].tree.lineno - 1] not in settled]


class GeneralSearch:
    """The general search of each formula so far, and the inputs that guide them."""

    def __init__(self, sampler: Sampler, in_time: Callable[[], bool]) -> None:
        self.sampler, self.in_time = sampler, in_time
        self._known: list[Inputs] = []  # the first failures and ordinary inputs
        self._learned: list[Inputs] = []  # where rewrites have failed since
        self._searches: dict[tuple[str, int], list[_FormulaSearch]] = {}
        self._regimes: set[str] = set()  # the lines written for those, which stay as they are
        self._has_screen, self._effort = True, _EFFORT

    def learn(self, inputs: Sequence[Inputs]) -> None:
        (self._learned if self._known else self._known).extend(merged(inputs))

    def deepen(self) -> bool:
        """Judge twice as many terms from now on, and allow a test more. False if none are left."""
        is_first, self._effort = self._effort == _EFFORT, 2 * self._effort
        rewriters = (x.rewriter for own in self._searches.values() for x in own)
        has_more = any(x and (is_first or not x.is_exhausted) for x in rewriters)
        return has_more and self._effort <= _MOST_EFFORT

    def moves(
        self, readings: Sequence[Reading], rewrite: Rewritten | None, least: float
    ) -> Iterator[list[Move]]:
        """The best rewrites of each formula, each as the moves of its rules.

        The function is `rewrite`, or else the original. A formula is left alone unless it fails on
        more than the share `least` of the inputs.
        """
        for place, reading in enumerate(readings):
            if (key := (reading.text, place)) not in self._searches:
                own = (
                    _FormulaSearch(x, reading, rewrite, self.sampler)
                    for x in formulas(reading, self._regimes)
                )
                self._searches[key] = [*own]
            for search in self._searches[key]:
                if self.in_time() and search.fails(self._guides, least):
                    search.explore(self._guides, self._effort, self.in_time)
                    checks = [(x, _HUNTED_WEIGHT) for x in (*self._beyond, *self._learned)]
                    for steps in search.moves(checks, _TESTS + (self._effort > _EFFORT)):
                        if any(step.rule == REGIMES for step in steps):
                            self._regimes |= {*steps[0].text.split("\n")} - {
                                *reading.text.split("\n")
                            }
                        yield steps

    def take_screen(self) -> list[Inputs]:
        """Some unbiased inputs, which tell a rewrite that seldom fails from others; only once."""
        drawn, self._has_screen = [*self._drawn, *self._even] * self._has_screen, False
        return [
            x.some(spread(batch_size(x.batch), _SCREENED // x.evaluator.space.size)) for x in drawn
        ]

    @cached_property
    def _drawn(self) -> list[Inputs]:
        """Fresh inputs, for each evaluator that has failures."""
        known, drawn = {x.evaluator for x in self._known}, []
        for fmt in (x for x in self.sampler.evaluators.formats if x in {y.fmt for y in known}):
            drawn += merged([x for x in self.sampler.fresh(fmt, _SHARE) if x.evaluator in known])
        return drawn

    @cached_property
    def _even(self) -> list[Inputs]:
        """Where every reach counts, inputs that are spread evenly over all sizes."""
        return [*map(self.sampler.of_any_size, self._drawn * (self.sampler.reach == EXTREME))]

    @cached_property
    def _guides(self) -> _Weighted:
        usual = _CROWDED_WEIGHT if self._even else 1
        return [*((x, usual) for x in (*self._known, *self._drawn)), *((x, 1) for x in self._even)]

    @cached_property
    def _beyond(self) -> list[Inputs]:
        """Inputs like those on which the verifier asks that nothing be worse."""
        found, evaluators = [], self.sampler.evaluators
        for fmt in dict.fromkeys([*evaluators.formats, *DEFAULT_FORMATS]):
            if not evaluators.problem.why_skip(fmt):
                with suppress(StablabError):  # the original does not run in it
                    found.append(self.sampler.beyond(fmt, _SHARE))
        studied = [x for x in found if x.evaluator.fmt in evaluators.formats]
        return [*found, *map(self.sampler.at_extremes, studied)]


class _FormulaSearch:
    """The general search for one formula of a function."""

    def __init__(
        self, formula: Term, reading: Reading, rewrite: Rewritten | None, sampler: Sampler
    ) -> None:
        self.formula, self.reading, self.rewrite, self.sampler = formula, reading, rewrite, sampler
        self.rewriter: Rewriter | None = None
        self._points: dict[int, list[Points]] = {}  # by the id of their inputs, which are kept
        self._state: object = None  # what `_best` was chosen from
        self._best: list[Piecewise] = []
        self._offered: set[Term] = set()

    def fails(self, inputs: _Weighted, least: float) -> bool:
        points = self._at(inputs)
        failing = sum(x.weight[x.before > PASSES].sum() for x in points)
        return bool(failing > least * sum(x.weight.sum() for x in points))

    def explore(self, inputs: _Weighted, effort: int, in_time: Callable[[], bool]) -> None:
        if self.rewriter is None:
            failing = [x for x in _by_format(self._at(inputs)) if x.before @ x.weight]
            self.rewriter = Rewriter(self.formula, self.reading.make, failing)
        self.rewriter.run(effort, in_time)

    def moves(self, checks: _Weighted, most_tests: int) -> Iterator[list[Move]]:
        """The best term that does no harm and has not been offered yet; and the boldest one."""
        assert self.rewriter is not None
        if self._state != (state := (self.rewriter.judged, len(checks), most_tests)):
            self._state, self._best = state, self._joined(self.rewriter, checks, most_tests)
        new = [x for x in self._best if x.term not in self._offered]
        bold = [x for x in new if x.harm.any() and not x.tests]
        for found in [*bold, *([x for x in new if not x.harm.any()] or new)[-1:]]:
            self._offered.add(found.term)
            for term in self._with_every_operand(found.term):
                with suppress(DoesNotApply):
                    text = apply(self.reading, self._edit(term, found.names))
                    text = commented(self.reading.text, text, _CHOICE, found.comment, last=True)
                    yield [Move(rule, text) for rule in dict.fromkeys(found.rules)]

    def _joined(self, rewriter: Rewriter, checks: _Weighted, most_tests: int) -> list[Piecewise]:
        evaluators, own = self.sampler.evaluators, rewriter.points
        points = _by_format([*own, *self._at(checks)])
        if gradients := evaluators.main(evaluators.formats[0]).with_gradients:
            slopes = Slopes(inputs := operands(self.formula), self.reading.make)
            pairs = [*product(points[: len(own)], (x for x in inputs if not x.is_scalar))]
            found = (x.of_slope(partial(slopes, wrt=wrt), 1 / len(inputs)) for x, wrt in pairs)
            points += filter(None, found)
        chosen = shortlist(rewriter.alternatives, np.concatenate([x.weight for x in own]))
        return Regimes(self.formula, self.reading.make, points, gradients).best(chosen, most_tests)

    def _with_every_operand(self, term: Term) -> Iterator[Term]:
        """The term; and with the shape and format of operands that have cancelled out of it."""
        make, kept = self.reading.make, toposort([term])
        if not term.is_scalar:
            yield term
        if lost := [x for x in operands(self.formula) if x not in kept and not x.is_scalar]:
            yield reduce(lambda a, b: make("add", a, make("zeros_like", b)), lost, term)

    @cached_property
    def _uses(self) -> Counter[Term]:
        return Counter(x for term in toposort(self.reading.first_site) for x in term.args)

    def _edit(self, new: Term, names: Mapping[Term, str]) -> Edit:
        """The edit of the smallest expression that holds all the changes."""
        old = self.formula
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
        return Edit({self.reading.first_site[old]: new}, _shared(new, self.formula) | dict(names))

    def _at(self, inputs: _Weighted) -> list[Points]:
        for x, weight in inputs:
            if id(x) not in self._points:
                self._points[id(x)] = [*self._points_at(x, weight)]
        return [points for x, _ in inputs for points in self._points[id(x)]]

    def _points_at(self, inputs: Inputs, worth: float) -> Iterator[Points]:
        """The formula's operands, element by element, wherever the function computes it."""
        evaluator, count = inputs.evaluator, batch_size(inputs.batch)
        function = self.rewrite.on(evaluator) if self.rewrite else evaluator.functions[0]
        if not (count and function and (traced := function.optional_formula)):
            return
        found = [*located(self.formula, traced.root.trace.outputs)]
        weight = np.zeros(count)
        if self.sampler.is_studied(evaluator):
            is_far = np.minimum(reach_of(evaluator.space, inputs.batch), inputs.reach) == EXTREME
            weight = worth * np.where(is_far & (self.sampler.reach < EXTREME), _FAR_WEIGHT, 1.0)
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


def _shared(term: Term, formula: Term) -> dict[Term, str]:
    """A name for each step that is used more than once, and for the variable of a series."""
    given = {*operands(formula)}
    steps = toposort([term], stop=lambda x: x in given or x.is_scalar)
    uses = Counter(x for step in steps for x in step.args)
    names: dict[Term, str] = {}
    for step in (x for x in steps if is_operation(x) and uses[x] > 1 and x.op != "neg"):
        roles = (_ROLES[x.args.index(step)] for x in steps if x.op == "div" and step in x.args)
        choices = [NOUNS.get(step.op, "value"), *roles, "term", "part"]
        names[step] = next((x for x in choices if x not in names.values()), choices[0])
    variables = (x.args[0] for x in steps if x.op == "horner" and is_operation(x.args[0]))
    return dict.fromkeys(variables, "power") | names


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
