"""Verifying a candidate, by running its printed module on inputs that the search never saw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stablab.analysis import rows
from stablab.analysis.bench import Bench
from stablab.analysis.fixing.callers import Callers
from stablab.analysis.fixing.court import ORIGINAL, Court, Levels, Rewritten, where_changed, worst
from stablab.analysis.fixing.sameness import Sameness
from stablab.analysis.fixing.unbounded import Unbounded
from stablab.analysis.replay import Inputs, merged
from stablab.analysis.tally import Finding, Key, Tally
from stablab.analysis.witness import Certifier
from stablab.errors import StablabError
from stablab.formats import FORMATS, Format
from stablab.result import Row
from stablab.truth.ladder import size_of

FIXED = 1  # its place among a hearing's subjects
_BEYOND_SHARE, _SPOT_SHARE = 1 / 2, 1 / 8  # of the samples
_LESSONS = 8  # failing inputs of each kind that the search is given


@dataclass
class Verification:
    text: str
    rewrite: Rewritten
    objection: str = ""
    before: Levels = field(default_factory=dict)
    after: Levels = field(default_factory=dict)
    lessons: list[Inputs] = field(default_factory=list)  # where it fails, for the search to learn
    tallies: dict[Format, dict[Key, Tally]] = field(default_factory=dict)
    fresh_inputs: int = 0
    other_formats: list[str] = field(default_factory=list)


def _where(bench: Bench) -> str:
    """How its inputs differ from the study's, to end an objection."""
    if not isinstance(bench, Unbounded):
        return ""
    return f" when {bench.setting} is an array" if bench.setting else " beyond the ranges studied"


class Verifier:
    """`hunt` gives the rows of a hunt for a function's failures."""

    def __init__(self, court: Court, hunt: Callable[[Callable[..., Any]], Sequence[Row]]) -> None:
        self.court, self.lab, self.hunt = court, court.lab, hunt
        self._known: Levels = {}  # the original's verdicts, in every format

    @cached_property
    def sameness(self) -> Sameness:
        return Sameness(self.lab)

    @cached_property
    def callers(self) -> Callers:
        return Callers(self.sameness.bench)

    def screen(
        self, text: str, rewrite: Rewritten, screen: Sequence[Inputs], known: Levels
    ) -> Verification:
        """The cheap checks, on the inputs that the search has."""
        found = Verification(text, rewrite, before=known)
        for inputs in screen:
            self._hear(found, inputs)
        if not found.objection:
            own = (x.batch for x in screen if x.bench is self.sameness.bench)
            batch = next(own, self.sameness.bench.examples)
            found.objection = self.sameness.difference(rewrite.function, batch) or ""
        if not found.objection and (broken := self.callers.broken(rewrite.function)):
            found.objection = f"it no longer works where {broken[0]}"
        found.lessons = []
        return found

    def sweep(self, found: Verification) -> None:
        """Fresh inputs in the study's formats."""
        for fmt in self.lab.formats:
            for inputs in self.court.fresh(fmt, 1):
                self._hear(found, inputs)
                found.fresh_inputs += size_of(inputs.batch)

    def finish(self, found: Verification) -> None:
        """Where it need only be no worse: beyond the study, and in other formats. Then a hunt."""
        for fmt in self.lab.formats:
            self._hear(found, self.court.beyond(fmt, _BEYOND_SHARE))
        for inputs in [] if found.objection else self.court.with_array_settings(_SPOT_SHARE):
            self._hear(found, inputs)
        for fmt in FORMATS.values():
            if fmt in self.lab.formats or self.lab.setup.why_skip(fmt) or found.objection:
                continue
            try:
                parts = [*self.court.fresh(fmt, _SPOT_SHARE), self.court.beyond(fmt, _SPOT_SHARE)]
            except StablabError:  # the original does not run in it
                continue
            for inputs in parts:
                self._hear(found, inputs)
            found.other_formats.append(fmt.name)
        if not found.objection:
            hunted = self.hunt(found.rewrite.function)
            for inputs in merged(self.court.witnesses(hunted)):
                self._hear(found, inputs)

    def _hear(self, found: Verification, inputs: Inputs) -> None:
        if found.objection:
            return
        fmt, where = inputs.bench.fmt, _where(inputs.bench)
        if (subject := found.rewrite.on(inputs.bench)) is None:
            found.objection = f"it raises, or returns another type, in {fmt.name}{where}"
            return
        if where and not size_of((inputs := where_changed(inputs, subject)).batch):
            return
        hearing = self.court.hear(inputs, [subject])
        before = worst(found.before, {} if where else hearing.levels(ORIGINAL))
        self._known = worst(self._known, before)
        if hearing.of(FIXED).keys() != hearing.of(ORIGINAL).keys():
            found.objection = f"it has no gradient in {fmt.name}{where}"
        elif regression := hearing.regression(FIXED, self._known):
            what = "gradient" if regression[0].is_gradient else "value"
            found.objection = f"it makes some {fmt.name} {what}s worse{where}"
            found.lessons.append(regression[1])
        if self.court.is_studied(inputs.bench):
            found.before, found.after = before, worst(found.after, hearing.levels(FIXED))
            found.lessons.append(hearing.failures(FIXED, _LESSONS))
            for key, part in hearing.tallies().items():
                found.tallies.setdefault(fmt, {}).setdefault(key, Tally()).merge(part)

    def rows(self, found: Verification, subject: int) -> list[Row]:
        made = []
        for fmt in self.lab.formats:

            def certifier(finding: Finding, fmt: Format = fmt) -> Certifier:
                return self.court.certifier(fmt, finding, found.rewrite)

            own = {key: x for key, x in found.tallies[fmt].items() if key[0] == subject}
            made += [rows.row(*key, part, certifier) for key, part in own.items()]
        return made
