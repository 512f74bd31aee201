"""A beam search over rewrites, screened on a small batch that holds the known failures."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from stablab.analysis.fixing.court import ORIGINAL, Court, Inputs, Levels, Rewritten, merged, worst
from stablab.analysis.fixing.moves import Move, moves
from stablab.analysis.fixing.reading import Reading, Scope
from stablab.analysis.fixing.source import Source, load
from stablab.analysis.fixing.widening import widenings
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.errors import StablabError
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.truth.ladder import size_of

_BEAM, _DEPTH, _PATIENCE = 3, 8, 2
_MOST_MOVES, _AT_ONCE, _RESCREENED = 32, 16, 12
_ROUNDING = 0.02  # of the failing share; differences below this are luck, and brevity decides


@dataclass(eq=False)
class Candidate:
    text: str
    steps: tuple[Move, ...] = ()
    module: str = ""
    rewrite: Rewritten | None = None
    levels: Levels | None = None  # on the screening batch; None if it does not run
    badness: float = 0.0  # its share of failing inputs, with unstable and new failures weighted
    new_failures: int = 0
    rejected: str = ""
    children: list["Candidate"] | None = field(default=None, repr=False)

    @property
    def widened(self) -> bool:
        return any(step.rule.startswith("widen") for step in self.steps)


def faults(levels: Levels | None, level: int) -> int:
    return sum(found >= level for found in (levels or {}).values())


class Search:
    def __init__(
        self,
        court: Court,
        source: Source,
        scope: Scope,
        blamed: Collection[str],
        in_time: Callable[[], bool],
    ) -> None:
        self.court, self.source, self.scope, self.in_time = court, source, scope, in_time
        self.root = Candidate(source.text)
        self.candidates = {source.text: self.root}
        self.screen: list[Inputs] = []
        self.known: Levels = {}  # the original's verdicts
        self._unblamed = {line.strip() for line in source.text.split("\n")} - {*blamed}
        self._pool: list[Candidate] = []
        self._widened: set[tuple[Candidate, str]] = set()
        self._idle = 0  # rounds without a gain

    @property
    def level(self) -> int:
        """The verdict to be rid of."""
        return UNSTABLE if faults(self.known, UNSTABLE) else INACCURATE

    def rank(self, candidate: Candidate, levels: Levels | None = None) -> tuple[int, ...]:
        """Lower is better. Widening wins only by mending more of the worst rows."""
        levels = levels or candidate.levels
        return faults(levels, self.level), candidate.widened, faults(levels, INACCURATE)

    def improves(self, levels: Levels | None) -> bool:
        return levels is not None and faults(levels, self.level) < faults(self.known, self.level)

    def finalists(self) -> list[Candidate]:
        good = [x for x in self._pool if self.improves(x.levels) and not x.rejected]
        return sorted(good, key=lambda x: (self.rank(x), x.new_failures > 0, *_promise(x)))

    def learn(self, inputs: Sequence[Inputs]) -> None:
        """Add inputs to the screen. Only the best candidates so far are kept, and judged again."""
        self.screen = merged([*self.screen, *inputs])
        leaders = sorted(self._pool, key=_promise)[: _RESCREENED // 2]
        widened = [x for x in self.finalists() if x.widened][:2]
        kept = [*self.finalists()[: _RESCREENED // 2], *leaders, *widened]
        self._pool, self._idle = [], 0
        self._screen([x for x in dict.fromkeys(kept) if not x.rejected])

    def run(self) -> None:
        """Until algebra leaves nothing failing, or stops gaining; then widening, if still needed."""
        while self._idle < _PATIENCE and self.in_time() and not self._is_mended(INACCURATE):
            best = self._least_badness()
            open_ = [x for x in self._pool if x.children is None and not x.widened]
            open_ = [x for x in open_ if len(x.steps) < _DEPTH]
            beam = (
                [self.root] if self.root.children is None else sorted(open_, key=_promise)[:_BEAM]
            )
            for parent in beam:
                reading = Reading(parent.text, self.scope)
                parent.children = self._add(parent, moves(reading, self._blamed(parent)))
                if self._is_mended(INACCURATE):
                    break
            self._idle = 0 if self._least_badness() < best * 0.9 else self._idle + 1
        if not self._is_mended(self.level):
            self._widen()

    def _least_badness(self) -> float:
        return min(x.badness for x in (self.root, *self._pool) if not x.widened)

    def _is_mended(self, level: int) -> bool:
        return any(
            not (faults(x.levels, level) or x.new_failures or x.widened) for x in self.finalists()
        )

    def _blamed(self, candidate: Candidate) -> set[str]:
        """The lines that were blamed, and those written since."""
        return {line.strip() for line in candidate.text.split("\n")} - self._unblamed

    def _widen(self) -> None:
        failing = {fmt.precision for (fmt, _), level in self.known.items() if level >= self.level}
        wider = [name for name, bits in (("float32", 24), ("float64", 53)) if min(failing) < bits]
        algebra = sorted((x for x in self._pool if not x.widened), key=_promise)
        for wide in wider:
            for parent in (self.root, *algebra[:2]):
                if any(not faults(x.levels, self.level) for x in self.finalists() if x.widened):
                    return
                if (parent, wide) not in self._widened:
                    self._widened.add((parent, wide))
                    reading = Reading(parent.text, self.scope)
                    self._add(parent, widenings(reading, self._blamed(parent), wide), always=True)

    def _add(
        self, parent: Candidate, steps: Iterable[Move], always: bool = False
    ) -> list[Candidate]:
        new = []
        for step in islice((x for x in steps if x.text not in self.candidates), _MOST_MOVES):
            child = self.candidates[step.text] = Candidate(step.text, (*parent.steps, step))
            try:
                child.module = self.source.module(child.text, self.scope)
                function = load(child.module, self.source.name)
            except USER_EXCEPTIONS:
                continue
            child.rewrite = Rewritten(f"{self.source.name} (fixed)", function)
            new.append(child)
        for start in range(0, len(new), _AT_ONCE):
            if self.in_time() or (always and parent is self.root):
                self._screen(new[start : start + _AT_ONCE])
        return new

    def _screen(self, candidates: list[Candidate]) -> None:
        running = [
            x for x in candidates if x.rewrite and all(x.rewrite.on(y.bench) for y in self.screen)
        ]
        everyone = [self.root, *running]
        for candidate in everyone:
            candidate.levels, candidate.badness, candidate.new_failures = {}, 0.0, 0
        total = sum(size_of(inputs.batch) for inputs in self.screen)
        for inputs in self.screen:
            subjects = [x.rewrite.on(inputs.bench) for x in running]  # type: ignore[union-attr]
            try:
                hearing = self.court.hear(inputs, subjects)  # type: ignore[arg-type]
            except StablabError:  # one of them misbehaves, so each is heard alone
                for candidate in running if len(running) > 1 else ():
                    self._screen([candidate])
                return
            for place, candidate in enumerate(everyone):
                outcomes = hearing.of(place)
                if outcomes.keys() != hearing.of(ORIGINAL).keys():
                    candidate.rejected = "it has no gradient"
                new = sum(len(points) for _, _, points in hearing.suspects(place))
                weights = sum(
                    (x.level == INACCURATE).sum() + 4 * (x.level == UNSTABLE).sum()
                    for x in outcomes.values()
                )
                candidate.levels = worst(candidate.levels or {}, hearing.levels(place))
                candidate.badness += float(weights + new) / total
                candidate.new_failures += new
        self.known = worst(self.known, self.root.levels or {})
        self._pool += running


def _promise(candidate: Candidate) -> tuple[float, ...]:
    widened = candidate.widened and "function" in candidate.steps[-1].rule
    badness = -(-candidate.badness // _ROUNDING)
    return badness, widened, len(candidate.steps), len(candidate.text)
