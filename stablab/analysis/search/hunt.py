"""A hunt from end to end: search each format, shrink what fails, then find where nothing does."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from stablab.analysis import rows
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.search import boxes, edges
from stablab.analysis.search.clock import Clock, seconds
from stablab.analysis.search.examples import simplest_failures
from stablab.analysis.search.survey import Survey
from stablab.analysis.setup import Setup
from stablab.analysis.tally import Finding, Key
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.result import Example, Result, Row
from stablab.study import Study, TargetSpec

Ranges: TypeAlias = dict[str, list[tuple[float, float]]]

_FIRST_SAMPLES = 1024
# Of the time that is left when each stage begins, what it may use.
_SEARCH_SHARE, _SHRINK_SHARE = 0.7, 0.7


def study_of(target: TargetSpec, options: dict[str, Any]) -> Study:
    """A search opens with a shorter sweep than `sweep` does."""
    samples = options.get("samples")
    return Study.of(
        target, **{**options, "samples": _FIRST_SAMPLES if samples is None else samples}
    )


def _over_full_range(study: Study) -> Study:
    """A user's function is hunted over every finite value, where no range is given."""
    setup = Setup(study)
    free = [k for k, spec in setup.specs.items() if not (spec.integer or setup.is_given(k))]
    full = {} if setup.op else dict.fromkeys(free, (-math.inf, math.inf))
    return replace(study, range={**full, **study.range})


def hunt(
    target: TargetSpec,
    options: dict[str, Any],
    budget: float | str | None,
    progress: Progress | None = None,
    brief: bool = False,
) -> Result:
    allowed = seconds(budget)
    search = Hunt(Lab(_over_full_range(study_of(target, options))), allowed, progress)
    search.find(1 if brief else _SEARCH_SHARE)
    if brief:
        return search.result("hunt", search.row)
    search.shrink(_SHRINK_SHARE)
    ranges = search.safe_ranges()
    search.shrink(1)  # what the search for ranges has found besides

    def row(survey: Survey, key: Key) -> Row:
        found = search.row(survey, key)
        each = [search.row(survey, key, [x]) for x in search.failures(survey, key)]
        found.failures = [
            Example(x.verdict, x.kinds, x.witness, x.reproduce, x.blame) for x in each
        ]
        found.kinds = list(dict.fromkeys(kind for x in (*each, found) for kind in x.kinds))
        found.safe_range, found.proven = ranges[survey, key], survey.tried_every_value
        return found

    return search.result("hunt", row)


class Hunt:
    def __init__(self, lab: Lab, allowed: float, progress: Progress | None = None) -> None:
        self.lab, self._report = lab, progress or (lambda done, what: None)
        self.surveys = [Survey(lab, fmt) for fmt in lab.formats]
        self._shrunk: dict[tuple[Survey, Key], list[Finding]] = {}
        self._clock, self._stages = Clock(allowed), 0
        self._cut_short: dict[str, dict[str, None]] = {}

    def _in_turn(self, stage: str, share: float) -> Iterator[tuple[Survey, Clock]]:
        """Each format with an equal part of the stage's time, and what the earlier ones left."""
        whole, count = self._clock.share(share), len(self.surveys)
        for number, survey in enumerate(self.surveys):
            self._report(
                min((self._stages + number / count) / 3, 1), f"{stage} in {survey.fmt.name}"
            )
            yield survey, (clock := whole.share(1 / (count - number)))
            if clock.ran_out:
                self._cut_short.setdefault(stage, {})[survey.fmt.name] = None
        self._stages += 1

    def find(self, share: float) -> None:
        for survey, clock in self._in_turn("the search", share):
            survey.search(clock)

    def shrink(self, share: float, **limits: int) -> None:
        for survey, clock in self._in_turn("shrinking", share):
            for key, found in survey.tallies.items():
                known = self._shrunk.get((survey, key), [])
                if found.level in (INACCURATE, UNSTABLE) and found.level not in (
                    x.level for x in known
                ):
                    self._shrunk[survey, key] = simplest_failures(survey, key, clock, **limits)

    def safe_ranges(self) -> dict[tuple[Survey, Key], Ranges]:
        ranges: dict[tuple[Survey, Key], Ranges] = {}
        for survey, clock in self._in_turn("finding the safe range", 1):
            searched: set[boxes.Box] = set()
            if survey.of_one_number and survey.history.batches:
                edges.sharpen(survey, clock)
            for key in list(survey.tallies):
                names = survey.space.names
                if not names or key not in survey.history.outcomes:
                    ranges[survey, key] = {name: [] for name in names}
                elif survey.of_one_number:
                    ranges[survey, key] = {names[0]: edges.safe_intervals(survey, key)}
                else:
                    ranges[survey, key] = boxes.safe_box(survey, key, searched, clock)
        return ranges

    def failures(self, survey: Survey, key: Key) -> list[Finding]:
        """As they were found, where there was no time to shrink them."""
        found = survey.tallies[key]
        if found.level not in (INACCURATE, UNSTABLE):
            return []
        return self._shrunk.get((survey, key)) or [found.witness]

    def row(self, survey: Survey, key: Key, only: Sequence[Finding] = ()) -> Row:
        """Its witness is the simplest failure, once failures have been shrunk."""
        found = survey.tallies[key]
        if shown := only or self._shrunk.get((survey, key)):
            explained = found.ill_conditioned and not only
            found = replace(found, findings={0: shown[0]}, ill_conditioned=explained)
        return rows.row(*key, found, survey.certifier)

    def result(self, command: str, row: Callable[[Survey, Key], Row]) -> Result:
        lab = self.lab
        found = [
            (lab.setup.targets.index(survey.bench.subjects[key[0]].target), row(survey, key))
            for survey in self.surveys
            for key in survey.tallies
        ]
        stages: dict[str, list[str]] = {}
        for stage, formats in self._cut_short.items():
            stages.setdefault(", ".join(formats), []).append(stage)
        cut = [f"{' and '.join(names)} in {formats}" for formats, names in stages.items()]
        notes = [f"time ran out for {'; '.join(cut)}. Raise --budget"] if cut else []
        return Result(
            command=command,
            environment=lab.environment(),
            results=[row for _, row in sorted(found, key=lambda entry: entry[0])],
            notes=[*lab.notes, *notes],
        )
