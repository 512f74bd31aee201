"""A beam search over rewrites, screened on a small batch that holds the known failures.

The named rules come first, then the general search for what they leave, and then widening.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from stablab.commands.fix.comparison import (
    ORIGINAL,
    Levels,
    Rewritten,
    count_failing,
    count_worse,
    levels,
    worst,
)
from stablab.commands.fix.conditions import is_guarded
from stablab.commands.fix.general import GeneralSearch
from stablab.commands.fix.moves import Move, moves
from stablab.commands.fix.regimes import REGIMES
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.source import Source
from stablab.commands.fix.tidying import added_operations
from stablab.commands.fix.widening import Widening, widenings
from stablab.errors import StablabError
from stablab.evaluation.reach import EXTREME
from stablab.evaluation.replay import Inputs, merged
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.formats import FLOAT16, FLOAT32, FLOAT64, spread
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.truth.ladder import batch_size

_BEAM, _DEPTH, _PATIENCE = 3, 8, 2
_MOST_MOVES, _SHORTLIST, _RESCREENED = 32, 5, 8
_SHORT, _STEP = 5, 12  # lines that a short fix adds; characters that a step counts for
_FEW_OPERATIONS = 6  # fixes that differ by fewer are as long as each other
_SHORT_GUARD = 3  # lines; a rule's guard that adds more may be bettered by a regime
_GLANCE = 24  # inputs on which a long list of candidates is cut short
_ALGEBRA_SHARE = 1 / 2  # of the budget, before half formats are widened
_ROUNDING = 0.02  # of the failing share; differences below this are luck, and brevity decides
_PARTIAL = 1 / 2  # of the failures; a fix that changes no verdict may leave no more
_WARNINGS = 0.02  # the share of inputs that must be inaccurate, for it to mend mere warnings


@dataclass(eq=False)
class Candidate:
    """A rewritten function, with its steps and its score on the screening inputs."""

    text: str
    steps: tuple[Move, ...] = ()
    parent: "Candidate | None" = None
    module: str = ""
    rewrite: Rewritten | None = None
    levels: Levels | None = None  # on the screening batch; None if it does not run
    failing: float = 0.0  # its share of failing inputs, with unstable ones weighted
    new_failures: float = 0.0  # the share that the original passes and it fails
    rejected: str = ""
    expanded: bool = False

    @property
    def badness(self) -> float:
        return self.failing + self.new_failures

    @property
    def widened(self) -> bool:
        return any(step.widens for step in self.steps)

    @property
    def widens_all(self) -> bool:
        return any(step.widens == "function" for step in self.steps)


def faults(levels: Levels | None, level: int, reach: int = EXTREME) -> int:
    """How many rows have this verdict or a worse one, up to a reach."""
    return sum(found >= level for key, found in (levels or {}).items() if key[2] == reach)


class Rank(NamedTuple):
    """How good a fix is, in the order in which a reviewer asks. Lower is better."""

    faults: int  # rows that keep the worst verdict, at the nearest reach that has it
    means: int  # algebra, then widening, then long regimes, then the last resort
    warnings: int  # rows that fail at all, at that reach
    length: int  # which mending a further reach does not justify
    far_faults: int
    far_warnings: int


class Search:
    """The candidates so far, and the inputs on which they are screened."""

    def __init__(
        self,
        sampler: Sampler,
        source: Source,
        blamed: Collection[str],
        in_time: Callable[..., bool],
        difference: Callable[[Rewritten, Sequence[Inputs]], str],
    ) -> None:
        self._difference = difference
        self.sampler, self.source, self.in_time = sampler, source, in_time
        self.root = Candidate(source.text)
        self.candidates = {source.text: self.root}
        self.screen: list[Inputs] = []
        self._glance: list[Inputs] = []
        self.known: Levels = {}  # the original's verdicts
        self._unblamed = {line.strip() for line in source.text.split("\n")} - {*blamed}
        self._pool: list[Candidate] = []
        self._widened: set[tuple[Candidate, Widening]] = set()
        self._idle = 0  # rounds without a gain
        self._general = GeneralSearch(sampler, in_time)

    @property
    def level(self) -> int:
        """The verdict to be rid of."""
        return UNSTABLE if faults(self.known, UNSTABLE) else INACCURATE

    @property
    def reach(self) -> int:
        """The reach to mend first."""
        asked = self.sampler.reach
        return asked if faults(self.known, self.level, asked) else EXTREME

    def rank(self, candidate: Candidate, levels: Levels | None = None) -> Rank:
        levels = levels or candidate.levels
        near = faults(levels, self.level, self.reach)
        # Warnings justify no longer code if they are rare, or on top of a widening.
        is_worth_code = candidate.failing > _WARNINGS and not candidate.widened
        return Rank(
            near,
            self._means(candidate),
            faults(levels, INACCURATE, self.reach) if near or is_worth_code else 0,
            0 if near else added_operations(self.root.text, candidate.text) // _FEW_OPERATIONS,
            faults(levels, self.level),
            faults(levels, INACCURATE),
        )

    def _means(self, candidate: Candidate) -> int:
        if any(step.is_last_resort for step in candidate.steps):
            return 3
        if self._has_long_regimes(candidate):
            widened = (x for x in self._pool if x.widened and not (x.rejected or x.new_failures))
            if any(not faults(x.levels, self.level, self.reach) for x in widened):
                return 2
        return int(candidate.widened)

    def _has_long_regimes(self, candidate: Candidate) -> bool:
        is_piecewise = any(step.rule == REGIMES for step in candidate.steps)
        return is_piecewise and not self._is_short(candidate)

    def _has_long_guard(self, candidate: Candidate) -> bool:
        return is_guarded(candidate.text) and not self._is_short(candidate, _SHORT_GUARD)

    def improves(self, levels: Levels | None, left: float) -> bool:
        """Whether a rewrite with these verdicts, that leaves this share of failures, is a fix."""
        return levels is not None and (
            left <= _PARTIAL
            or any(
                faults(levels, self.level, reach) < faults(self.known, self.level, reach)
                for reach in (self.reach, EXTREME)
            )
        )

    def may_beat(self, candidate: Candidate, best: Candidate, verified: Rank) -> bool:
        """Whether a candidate is worth verifying, now that another has passed with this rank."""
        promised = self.rank(candidate)
        fails_less = candidate.failing < best.failing * _PARTIAL
        return promised < verified or (promised == verified and fails_less)

    def finalists(self) -> list[Candidate]:
        before = self.root.failing or 1
        good = (x for x in self._pool if self.improves(x.levels, x.failing / before))

        def order(x: Candidate) -> tuple[object, ...]:
            rank = self.rank(x)
            return rank[:3], x.new_failures > 0, rank, *_promise(x)

        return sorted((x for x in good if not x.rejected), key=order)

    def _is_short(self, candidate: Candidate, lines: int = _SHORT) -> bool:
        return candidate.text.count("\n") <= self.root.text.count("\n") + lines

    def learn(self, inputs: Sequence[Inputs]) -> None:
        """Add inputs to the screen. Only the best candidates are kept, and judged again."""
        self._general.learn(inputs)
        self._extend_screen(inputs)
        self._idle = min(self._idle, _PATIENCE - 1)

    def _extend_screen(self, inputs: Sequence[Inputs]) -> None:
        self.screen = merged([*self.screen, *inputs])
        share = _GLANCE // len(self.screen) + 2
        self._glance = [x.some(spread(batch_size(x.batch), share)) for x in self.screen]
        leaders = sorted(self._pool, key=_promise)[: _RESCREENED // 2]
        widened = [x for x in self.finalists() if x.widened]
        widened = [x for n, x in enumerate(widened) if n < 2 or x.widens_all]
        kept = [*self.finalists()[: _RESCREENED // 2], *leaders, *widened]
        self._pool = []
        self._screen([x for x in dict.fromkeys(kept) if not x.rejected])

    def run(self) -> None:
        """Try algebra until nothing fails or it stops gaining; then widening, if still needed."""
        while self._idle < _PATIENCE and not self._is_done():
            if self.root.expanded and not self.in_time():  # single steps are always tried
                break
            if self._should_widen_now():
                break
            best = self._least_badness()
            open_ = [x for x in self._pool if not x.expanded and not x.widened]
            open_ = [x for x in open_ if len(x.steps) < _DEPTH and x.badness]
            beam = _best_few(open_, _BEAM) if self.root.expanded else [self.root]
            for parent in beam:
                self._expand(parent)
                if self._is_done() or self._should_widen_now():
                    break
            if self._is_fixed(self.level):  # only warnings are left, which must earn their code
                self._idle = 0 if self._least_badness() < best / 2 else _PATIENCE
            else:
                self._idle = 0 if self._least_badness() < best * 0.9 else self._idle + 1
        if not self._should_widen_now():
            self._search_in_general()
        if not self._is_fixed(self.level, self.reach):
            self._widen()
            for _ in range(_PATIENCE):  # a NaN gradient at zero, say, outlasts widening
                widened = sorted(
                    (x for x in self._pool if x.widened and not x.rejected), key=_promise
                )
                if widened and faults(widened[0].levels, self.level) and self.in_time():
                    self._expand(widened[0])
        while not self.finalists() and self.in_time() and self._general.deepen():
            self._search_in_general()

    def _should_widen_now(self) -> bool:
        """Whether half formats still fail, and algebra has had its share of the time."""
        if self._widened or not self.root.expanded or self.in_time(_ALGEBRA_SHARE):
            return False
        is_narrow = any(fmt.is_narrow and x >= self.level for (fmt, *_), x in self.known.items())
        return is_narrow and not self._is_fixed(self.level, self.reach)

    def _search_in_general(self) -> None:
        """Rewrite the formulas of the original, and of the best that algebra has made of it."""
        least = _WARNINGS if self._is_fixed(self.level, self.reach) else 0
        tried: list[Candidate] = []
        while len(tried) < _BEAM and self.in_time() and not self._is_fixed_plainly():
            algebra = (x for x in self._pool if not (x.widened or x.new_failures or x.rejected))
            best = min([self.root, *algebra], key=_promise)
            if (parent := best if tried else self.root) in tried:
                break
            tried.append(parent)
            readings = self.source.readings(parent.text)
            found = self._general.moves(readings, parent.rewrite, least)
            if new := [x for steps in found if (x := self._child(parent, steps))]:
                if inputs := self._general.take_screen():
                    self._extend_screen(inputs)
                for candidate in new:
                    candidate.expanded = True  # a rule would only undo its tests, or double them
                self._screen(new)

    def _is_fixed_plainly(self) -> bool:
        """Whether algebra has mended all that is asked, and not by a rule with a long guard."""
        return any(not self._has_long_guard(x) for x in self._fixes(INACCURATE, self.reach))

    def _expand(self, parent: Candidate) -> None:
        if not parent.expanded:
            parent.expanded = True
            for reading in self.source.readings(parent.text):
                self._add(parent, moves(reading, self._blamed(parent)))

    def _least_badness(self) -> float:
        return min(x.badness for x in (self.root, *self._pool) if not x.widened)

    def _is_fixed(self, level: int, reach: int = EXTREME) -> bool:
        return any(not self._has_long_regimes(x) for x in self._fixes(level, reach))

    def _fixes(self, level: int, reach: int = EXTREME) -> Iterator[Candidate]:
        """The finalists that leave no such fault and add no failure, by algebra alone."""
        for x in self.finalists():
            if not (faults(x.levels, level, reach) or x.new_failures or x.widened):
                yield x

    def _is_done(self) -> bool:
        """A long fix, such as a series, does not end the search: two short steps may do as well."""
        return any(self._is_short(x) for x in self._fixes(INACCURATE))

    def _blamed(self, candidate: Candidate) -> set[str]:
        """The lines that were blamed, and those written since."""
        return {line.strip() for line in candidate.text.split("\n")} - self._unblamed

    def _widen(self) -> None:
        failing = {fmt.precision for (fmt, *_), level in self.known.items() if level >= self.level}
        wider = [Widening(fmt) for fmt in (FLOAT32, FLOAT64) if min(failing) < fmt.precision]
        if failing == {FLOAT16.precision}:  # leaves every bit as it was in the other formats
            wider.insert(1, Widening(FLOAT32, only_from=FLOAT16))
        gains = (x for x in self._pool if not x.widened and x.badness < self.root.badness)
        algebra = sorted(gains, key=_promise)
        harmless = [x for x in algebra if not x.new_failures]
        for wide in wider:
            for parent in (self.root, *algebra[:2], *harmless[:1]):
                widened = (x for x in self.finalists() if x.widened and not x.new_failures)
                if any(not faults(x.levels, self.level) for x in widened):
                    return
                if (parent, wide) not in self._widened:
                    self._widened.add((parent, wide))
                    for reading in self.source.readings(parent.text):
                        self._add(parent, widenings(reading, self._blamed(parent), wide))

    def loaded(self, text: str) -> tuple[str, Rewritten]:
        code = "\n".join([*self.source.new_imports(text), text])
        return code, Rewritten(f"{self.source.name} (fixed)", self.source.load(text))

    def _child(self, parent: Candidate, steps: Sequence[Move]) -> Candidate | None:
        """The result of these steps, if it is new and can be loaded."""
        if (text := steps[-1].text) in self.candidates:
            return None
        child = self.candidates[text] = Candidate(text, (*parent.steps, *steps), parent)
        try:
            child.module, child.rewrite = self.loaded(child.text)
        except USER_EXCEPTIONS:
            return None
        if steps[-1].is_guess:  # judging a wrong function at every input is slow
            child.rejected = self._difference(child.rewrite, self.screen)
        return None if child.rejected else child

    def _add(self, parent: Candidate, steps: Iterable[Move]) -> list[Candidate]:
        """Screen the results of these steps, and return the best.

        Once the time is spent, that is only single rules, and widening a whole function.
        """
        if not self.in_time():
            is_first = parent is self.root
            steps = (x for x in steps if x.widens == "function" or (is_first and not x.widens))
        unseen = islice((x for x in steps if x.text not in self.candidates), _MOST_MOVES)
        new = [child for step in unseen if (child := self._child(parent, [step]))]
        if len(new) > _SHORTLIST:
            glanced = self._score(new, self._glance)
            best = _best_few(glanced, _SHORTLIST)
            new = [*best, *(x for x in glanced if x.widens_all and x not in best)]
        if new:
            self._screen(new)
        harmful = [x for x in new if x.new_failures and x.failing < parent.failing]
        if narrower := [step for x in harmful[:_BEAM] for step in x.steps[-1].narrower()]:
            new += self._add(parent, narrower)
        return sorted((x for x in new if x in self._pool), key=_promise)

    def discard(self, wrong: Candidate) -> None:
        """Drop a candidate that is another function, and all that follows from its wrong step."""
        why, parent = wrong.rejected, wrong.parent
        while parent and parent.rewrite and self._difference(parent.rewrite, self.screen):
            wrong, parent = parent, parent.parent
        dropped = {wrong}
        for candidate in self.candidates.values():  # parents come before their children
            if candidate in dropped or candidate.parent in dropped:
                candidate.rejected = why
                dropped.add(candidate)
        self._pool = [x for x in self._pool if x not in dropped]

    def narrow(self, candidate: Candidate) -> None:
        """Take each step of a refused candidate on fewer inputs, and the later ones after it."""
        later: list[str] = []
        while (parent := candidate.parent) is not None:
            step = candidate.steps[-1]
            best = self._add(parent, step.narrower())
            for rule in later:
                for start in best[:1]:
                    readings, blamed = self.source.readings(start.text), self._blamed(start)
                    steps = (x for reading in readings for x in moves(reading, blamed))
                    best = self._add(start, [x for x in steps if x.rule == rule])
            candidate, later = parent, [step.rule, *later]

    def _screen(self, candidates: list[Candidate]) -> None:
        self._pool += self._score(candidates, self.screen)
        self.known = worst(self.known, self.root.levels or {})

    def _score(self, candidates: list[Candidate], screen: Sequence[Inputs]) -> list[Candidate]:
        """Score those that run, and return them."""
        running = [
            x for x in candidates if x.rewrite and all(x.rewrite.on(y.evaluator) for y in screen)
        ]
        everyone = [self.root, *running]
        for candidate in everyone:
            candidate.levels, candidate.failing, candidate.new_failures = {}, 0.0, 0.0
        total = sum(batch_size(x.batch) for x in screen if self.sampler.is_studied(x.evaluator))
        for inputs in screen:
            functions = [y for x in running if x.rewrite and (y := x.rewrite.on(inputs.evaluator))]
            try:
                evaluation = self.sampler.evaluate(inputs, functions, again=True)
            except StablabError:  # one of them misbehaves, so each is evaluated alone
                if not running:
                    raise
                alone = [[x] for x in running if len(running) > 1]
                return [x for few in [*alone, []] for x in self._score(few, screen)]
            for place, candidate in enumerate(everyone):
                rows = evaluation.of(place)
                if rows.keys() != evaluation.of(ORIGINAL).keys():
                    candidate.rejected = "it has no gradient"
                if self.sampler.is_studied(inputs.evaluator):
                    candidate.levels = worst(candidate.levels or {}, levels(evaluation, place))
                    candidate.failing += count_failing(evaluation, place) / total
                candidate.new_failures += count_worse(evaluation, place) / total
        return running


def _best_few(candidates: list[Candidate], most: int) -> list[Candidate]:
    """The best candidates, and two more whose new failures another step may remove."""
    bold = sorted(candidates, key=lambda x: _promise(x, with_new_failures=False))
    return list(dict.fromkeys([*sorted(candidates, key=_promise)[:most], *bold[:2]]))


def _promise(candidate: Candidate, with_new_failures: bool = True) -> tuple[float, ...]:
    badness = -(-(candidate.badness if with_new_failures else candidate.failing) // _ROUNDING)
    return badness, candidate.widens_all, len(candidate.module) + _STEP * len(candidate.steps)
