"""Verifying a candidate, by running its printed module on inputs that the search never saw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from stablab.commands import rows
from stablab.commands.fix.callers import Callers
from stablab.commands.fix.comparison import (
    FIXED,
    ORIGINAL,
    Levels,
    Rewritten,
    beside,
    count_failing,
    failing_points,
    levels,
    regression,
    where_changed,
    worst,
)
from stablab.commands.fix.equivalence import Equivalence
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.unbounded import UnboundedEvaluator
from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.replay import Inputs, merged
from stablab.evaluation.stats import Stats, WorstCase, collect, merge_into
from stablab.evaluation.traced_reference import TracedReference
from stablab.formats import DEFAULT_FORMATS, Format
from stablab.results.rows import Row
from stablab.truth.ladder import batch_size

_BEYOND_SHARE, _SPOT_SHARE = 1 / 2, 1 / 8  # of the samples
_MOST_FAILURES = 8  # failing inputs of each kind that the search is given


@dataclass
class Verification:
    """What verifying one candidate has found so far."""

    text: str
    rewrite: Rewritten
    rejection: str = ""
    is_another_function: bool = False
    before: Levels = field(default_factory=dict)
    after: Levels = field(default_factory=dict)
    failures: list[Inputs] = field(default_factory=list)  # where it fails, for the search to learn
    stats: dict[Format, dict[Key, Stats]] = field(default_factory=dict)
    fresh_inputs: int = 0
    failing: list[int] = field(default_factory=lambda: [0, 0])  # of those, before and after
    other_formats: list[str] = field(default_factory=list)
    judges: dict[Evaluator, Evaluator] = field(default_factory=dict)


def _where(evaluator: Evaluator) -> str:
    """How its inputs differ from the study's, to end an objection."""
    if not isinstance(evaluator, UnboundedEvaluator):
        return ""
    return (
        f" when {evaluator.setting} is an array"
        if evaluator.setting
        else " beyond the ranges studied"
    )


class Verifier:
    """Runs the checks of a candidate. `hunt` gives the rows of a hunt for its failures."""

    def __init__(
        self, sampler: Sampler, hunt: Callable[[Callable[..., Any]], Sequence[Row]]
    ) -> None:
        self.sampler, self.evaluators, self.hunt = sampler, sampler.evaluators, hunt
        self.readings: Sequence[Reading] = ()  # of the original's source, once that is known
        self._known: Levels = {}  # the original's verdicts, in every format

    @cached_property
    def equivalence(self) -> Equivalence:
        return Equivalence(self.evaluators, self.readings)

    @cached_property
    def callers(self) -> Callers:
        return Callers(self.equivalence.evaluator)

    def screen(
        self, text: str, rewrite: Rewritten, screen: Sequence[Inputs], known: Levels
    ) -> Verification:
        """The cheap checks, on the inputs that the search has."""
        found = Verification(text, rewrite, before=known)
        for inputs in screen:
            self._compare(found, inputs)
        if not found.rejection:
            found.rejection = self.difference(rewrite, screen)
            found.is_another_function = bool(found.rejection)
        if not found.rejection and (broken := self.callers.broken(rewrite.function)):
            found.rejection = f"it no longer works where {broken[0]}"
        found.failures = []
        if found.rewrite.function in self.equivalence.unrounding:  # it was judged too early
            found.after, found.stats = {}, {}
        return found

    def difference(self, rewrite: Rewritten, screen: Sequence[Inputs]) -> str:
        """Where it is another function than the original; empty if nowhere."""
        own = (x.batch for x in screen if x.evaluator is self.equivalence.evaluator)
        batch = next(own, self.equivalence.evaluator.reference.function.examples)
        return self.equivalence.difference(rewrite.function, batch) or ""

    def sweep(self, found: Verification) -> None:
        """Compare it with the original on fresh inputs, in the study's formats."""
        for fmt in self.evaluators.formats:
            for inputs in self.sampler.fresh(fmt, 1):
                self._compare(found, inputs, is_fresh=True)
                found.fresh_inputs += batch_size(inputs.batch)

    def finish(self, found: Verification) -> None:
        """Where it need only be no worse: beyond the study, and in other formats. Then a hunt."""
        for fmt in self.evaluators.formats:
            if self.evaluators.main(fmt).functions[ORIGINAL].traces():  # else it always raises
                self._compare(found, self.sampler.beyond(fmt, _BEYOND_SHARE))
        counts = self.callers.counts(found.rewrite.function)
        for inputs in [] if found.rejection else self.sampler.with_array_settings(_SPOT_SHARE):
            if getattr(inputs.evaluator, "setting", None) not in counts:
                self._compare(found, inputs)
        for fmt in DEFAULT_FORMATS:
            if (
                fmt in self.evaluators.formats
                or self.evaluators.problem.why_skip(fmt)
                or found.rejection
            ):
                continue
            try:
                parts = [
                    *self.sampler.fresh(fmt, _SPOT_SHARE),
                    self.sampler.beyond(fmt, _SPOT_SHARE),
                ]
            except StablabError:  # the original does not run in it
                continue
            for inputs in parts:
                self._compare(found, inputs)
            found.other_formats.append(fmt.name)
        if not found.rejection:
            hunted = self.hunt(found.rewrite.function)
            for inputs in merged(self.sampler.witnesses(hunted)):
                self._compare(found, inputs)

    def _compare(self, found: Verification, inputs: Inputs, is_fresh: bool = False) -> None:
        if found.rejection:
            return
        fmt, where = inputs.evaluator.fmt, _where(inputs.evaluator)
        if (function := found.rewrite.on(inputs.evaluator)) is None:
            found.rejection = f"it raises, or returns another type, in {fmt.name}{where}"
            found.failures.append(inputs.some(slice(1)))  # so that the search drops its like
            return
        if where and not batch_size((inputs := where_changed(inputs, function)).batch):
            return
        judged = replace(inputs, evaluator=self._judge(found, inputs.evaluator))
        evaluation = self.sampler.evaluate(judged, [function])
        before = worst(found.before, {} if where else levels(evaluation, ORIGINAL))
        self._known = worst(self._known, before)
        if evaluation.of(FIXED).keys() != evaluation.of(ORIGINAL).keys():
            found.rejection = f"it has no gradient in {fmt.name}{where}"
        elif worse := regression(evaluation, self._known):
            what = "gradient" if worse[0].is_gradient else "value"
            found.rejection = f"it makes some {fmt.name} {what}s worse{where}"
            found.failures.append(inputs.some(worse[1]))
        if self.sampler.is_studied(inputs.evaluator):
            found.before, found.after = before, worst(found.after, levels(evaluation, FIXED))
            found.failures.append(inputs.some(failing_points(evaluation, FIXED, _MOST_FAILURES)))
            for place in (ORIGINAL, FIXED) if is_fresh else ():
                found.failing[place] += count_failing(evaluation, place)
            merge_into(found.stats.setdefault(fmt, {}), collect(evaluation))

    def _judge(self, found: Verification, evaluator: Evaluator) -> Evaluator:
        """Where the original's truth holds a rounded constant, the rewrite's is the exact one."""
        function = found.rewrite.on(evaluator)
        if function is None or found.rewrite.function not in self.equivalence.unrounding:
            return evaluator
        if evaluator not in found.judges:
            reference = TracedReference(evaluator.space, function)
            found.judges[evaluator] = replace(evaluator, reference=reference)
        return found.judges[evaluator]

    def rows(self, found: Verification, place: int) -> list[Row]:
        """The result's rows for the original or for the fix."""

        def evaluator_of(fmt: Format, case: WorstCase) -> Evaluator:
            evaluator = self._judge(found, self.evaluators.of_case(fmt, case))
            return beside(evaluator, [*filter(None, [found.rewrite.on(evaluator)])])

        return [
            rows.row(key, stats, partial(evaluator_of, fmt))
            for fmt in self.evaluators.formats
            for key, stats in found.stats[fmt].items()
            if key[0] == place
        ]
