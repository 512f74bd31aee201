"""A hunt from end to end: search each format, shrink what fails, then find where nothing does."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

from stablab.analysis import rows
from stablab.analysis.bench import Bench
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.search import boxes, edges
from stablab.analysis.search.clock import Clock, seconds
from stablab.analysis.search.examples import simplest_failures
from stablab.analysis.search.per_format import FormatSearch
from stablab.analysis.setup import Setup
from stablab.analysis.tally import UNDEFINED_AT, Finding, Key
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.result import Example, Result, Row
from stablab.study import Study, TargetSpec
from stablab.truth.ladder import Batch

Ranges: TypeAlias = dict[str, list[tuple[float, float]]]

FIRST_SAMPLES = 1024
# Of the time that is left when each stage begins, what it may use.
_SEARCH_SHARE, _SHRINK_SHARE = 0.7, 0.7
_ONE_BENCH = (
    "longer rows or other settings fail too, and the safe range is not for them. "
    "Ask for theirs with --shape or --set"
)


def study_of(target: TargetSpec, options: dict[str, Any]) -> Study:
    """A search opens with a shorter sweep than `sweep` does."""
    samples = options.get("samples")
    return Study.of(target, **{**options, "samples": FIRST_SAMPLES if samples is None else samples})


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
    known: Sequence[tuple[Bench, Batch]] = (),
) -> Result:
    """`known` has inputs that the caller has come upon, to be judged too."""
    allowed = seconds(budget)
    search = Hunt(Lab(_over_full_range(study_of(target, options))), allowed, progress)
    search.find(1 if brief else _SEARCH_SHARE)
    for in_format, (bench, batch) in product(search.by_format, known):
        if in_format.fmt == bench.fmt:
            in_format.include(batch, bench.length, bench.settings)
    if brief:
        return search.result("hunt", search.row)

    def shrink(share: float) -> None:
        for in_format, x in search.shrink(share):  # it may lie beyond every failure known so far
            in_format.include(x.point, x.length, x.settings)

    shrink(_SHRINK_SHARE)
    search.seek_safe_ranges()
    shrink(1)  # what the search for ranges has found besides

    def row(in_format: FormatSearch, key: Key) -> Row:
        found = search.row(in_format, key)
        each = [search.row(in_format, key, [x]) for x in search.failures(in_format, key)]
        found.failures = [
            Example(x.verdict, x.kinds, x.witness, x.reproduce, x.blame) for x in each
        ]
        found.kinds = list(dict.fromkeys(kind for x in (*each, found) for kind in x.kinds))
        found.safe_range, found.proven = (
            search.safe_range(in_format, key),
            in_format.tried_every_value,
        )
        return found

    return search.result("hunt", row)


class Hunt:
    def __init__(self, lab: Lab, allowed: float, progress: Progress | None = None) -> None:
        self.lab, self._report = lab, progress or (lambda done, what: None)
        self.by_format = [FormatSearch(lab, fmt) for fmt in lab.formats]
        self._shrunk: dict[tuple[FormatSearch, Key], list[Finding]] = {}
        self._boxes: dict[FormatSearch, dict[Key, boxes.Box | None]] = {}
        self._clock, self._stages = Clock(allowed), 0
        self._cut_short: dict[str, dict[str, None]] = {}

    def _in_turn(self, stage: str, share: float) -> Iterator[tuple[FormatSearch, Clock]]:
        """Each format with an equal part of the stage's time, and what the earlier ones left."""
        whole, count = self._clock.share(share), len(self.by_format)
        for number, in_format in enumerate(self.by_format):
            self._report(
                min((self._stages + number / count) / 3, 1), f"{stage} in {in_format.fmt.name}"
            )
            yield in_format, (clock := whole.share(1 / (count - number)))
            if clock.ran_out:
                self._cut_short.setdefault(stage, {})[in_format.fmt.name] = None
        self._stages += 1

    def find(self, share: float) -> None:
        for in_format, clock in self._in_turn("the search", share):
            in_format.search(clock)

    def shrink(self, share: float, **limits: int) -> list[tuple[FormatSearch, Finding]]:
        """The failures that this call has shrunk."""
        new = []
        for in_format, clock in self._in_turn("shrinking", share):
            for key, found in in_format.tallies.items():
                known = self._shrunk.get((in_format, key), [])
                if found.level in (INACCURATE, UNSTABLE) and found.level not in (
                    x.level for x in known
                ):
                    self._shrunk[in_format, key] = simplest_failures(
                        in_format, key, clock, **limits
                    )
                    new += [(in_format, x) for x in self._shrunk[in_format, key]]
        return new

    def seek_safe_ranges(self) -> None:
        for in_format, clock in self._in_turn("finding the safe range", 1):
            if in_format.of_one_number and in_format.history.batches:
                edges.sharpen(in_format, clock)
            elif in_format.space.names:
                self._boxes[in_format] = boxes.safe_boxes(in_format, clock)

    def safe_range(self, in_format: FormatSearch, key: Key) -> Ranges:
        """By everything that has been judged."""
        names, level = in_format.space.names, in_format.tallies[key].level
        if not names or key not in in_format.history.outcomes:
            return {name: [] for name in names}
        if in_format.worst_elsewhere.get(key) == level:
            if not (in_format.history.outcome(key).level == level).any():
                return {name: [] for name in names}  # the size of the numbers is not the cause
            self.lab.notes[_ONE_BENCH] = None
        if in_format.of_one_number:
            return {names[0]: edges.safe_intervals(in_format, key)}
        return boxes.intervals(in_format, key, self._boxes[in_format].get(key))

    def failures(self, in_format: FormatSearch, key: Key) -> list[Finding]:
        """As they were found, where there was no time to shrink them."""
        found = in_format.tallies[key]
        if found.level not in (INACCURATE, UNSTABLE):
            return []
        return self._shrunk.get((in_format, key)) or [found.witness]

    def row(self, in_format: FormatSearch, key: Key, only: Sequence[Finding] = ()) -> Row:
        """Its witness is the simplest failure, once failures have been shrunk."""
        found = in_format.tallies[key]
        if shown := only or self._shrunk.get((in_format, key)):
            explained = found.ill_conditioned and not only
            kept = {k: x for k, x in found.findings.items() if k == UNDEFINED_AT and not only}
            found = replace(found, findings={0: shown[0], **kept}, ill_conditioned=explained)
        return rows.row(*key, found, in_format.certifier)

    def result(self, command: str, row: Callable[[FormatSearch, Key], Row]) -> Result:
        lab = self.lab
        found = [
            (lab.setup.targets.index(in_format.bench.subjects[key[0]].target), row(in_format, key))
            for in_format in self.by_format
            for key in in_format.tallies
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
