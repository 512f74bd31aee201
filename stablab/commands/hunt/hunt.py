"""A hunt from end to end: search each format, shrink what fails, then find where nothing does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from msgspec import UNSET

from stablab.commands import rows
from stablab.commands.assumed import assumed
from stablab.commands.hunt import boxes, edges
from stablab.commands.hunt.clock import Clock
from stablab.commands.hunt.failures import simplest_failures
from stablab.commands.hunt.per_format import FormatSearch
from stablab.evaluation.evaluator import Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.notes import sentences
from stablab.evaluation.problem import Problem
from stablab.evaluation.replay import Inputs
from stablab.evaluation.resolve import resolve
from stablab.evaluation.stats import UNDEFINED_AT, WorstCase
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.results.result import Result
from stablab.results.rows import Example, Row

Ranges: TypeAlias = dict[str, list[tuple[float, float]]]

# Of the time that is left when each stage begins, what it may use.
_SEARCH_SHARE, _SHRINK_SHARE = 0.7, 0.7
_RANGES = "finding the safe range"  # the last stage
_FAILS_ELSEWHERE = (
    "longer rows or other settings fail too, and the safe range is not for them. "
    "Ask for theirs with --shape or --set"
)


def _over_full_range(problem: Problem) -> Problem:
    """A user's function is hunted over the whole of each domain, where no range is given."""
    free = [k for k, x in problem.arguments.items() if not (x.integer or problem.is_given(k))]
    full = {k: problem.arguments[k].replace(range=problem.bounds(k)) for k in free}
    return problem if problem.op else problem.with_arguments({**problem.arguments, **full})


def hunt(
    study: Study,
    budget: float,
    progress: Progress | None = None,
    brief: bool = False,
    known: Sequence[Inputs] = (),
    widen: bool = True,
) -> Result:
    """Search for failures, shrink them, and find the safe range; if `brief`, only the first.

    `known` has inputs that the caller has come upon, to be evaluated too. Unless `widen`, it keeps
    to the ranges of a sweep.
    """
    problem = resolve(study)
    search = Hunt(Evaluators(_over_full_range(problem) if widen else problem), budget, progress)
    search.find(1 if brief else _SEARCH_SHARE)
    for in_format, inputs in product(search.by_format, known):
        if in_format.fmt == (space := inputs.evaluator.space).fmt:
            in_format.include(inputs.batch, space.length, space.settings)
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
        found.safe_range = search.safe_range(in_format, key)
        found.proven = in_format.tried_every_value and found.certified
        found.out_of_time = in_format.fmt.name in search.cut_short.get(_RANGES, ()) or UNSET
        return found

    return search.result("hunt", row)


class Hunt:
    """The stages of a search, which share its budget among the formats."""

    def __init__(
        self, evaluators: Evaluators, allowed: float, progress: Progress | None = None
    ) -> None:
        self.evaluators, self._report = evaluators, progress or (lambda done, what: None)
        self.by_format = [FormatSearch(evaluators, fmt) for fmt in evaluators.formats]
        self._shrunk: dict[tuple[FormatSearch, Key], list[WorstCase]] = {}
        self._boxes: dict[FormatSearch, dict[Key, boxes.Box | None]] = {}
        self._clock, self._stages = Clock(allowed), 0
        self._fails_elsewhere = False
        self.cut_short: dict[str, dict[str, None]] = {}

    def _in_turn(self, stage: str, share: float) -> Iterator[tuple[FormatSearch, Clock]]:
        """Each format with an equal part of the stage's time, and what the earlier ones left."""
        whole, count = self._clock.share(share), len(self.by_format)
        for number, in_format in enumerate(self.by_format):
            self._report(
                min((self._stages + number / count) / 3, 1), f"{stage} in {in_format.fmt.name}"
            )
            yield in_format, (clock := whole.share(1 / (count - number)))
            if clock.ran_out:
                self.cut_short.setdefault(stage, {})[in_format.fmt.name] = None
        self._stages += 1

    def find(self, share: float) -> None:
        for in_format, clock in self._in_turn("the search", share):
            in_format.search(clock)

    def shrink(self, share: float, **limits: int) -> list[tuple[FormatSearch, WorstCase]]:
        """The failures that this call has shrunk."""
        new = []
        for in_format, clock in self._in_turn("shrinking", share):
            for key, found in in_format.stats.items():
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
        for in_format, clock in self._in_turn(_RANGES, 1):
            if in_format.of_one_number and in_format.history.batches:
                edges.sharpen(in_format, clock)
            elif in_format.space.names:
                self._boxes[in_format] = boxes.safe_boxes(in_format, clock)

    def safe_range(self, in_format: FormatSearch, key: Key) -> Ranges:
        """A row's safe range, by everything that has been evaluated."""
        names, level = in_format.space.names, in_format.stats[key].level
        if not names or key not in in_format.history.outcomes:
            return {name: [] for name in names}
        if in_format.worst_elsewhere.get(key) == level:
            if not (in_format.history.outcome(key).level == level).any():
                return {name: [] for name in names}  # the size of the numbers is not the cause
            self._fails_elsewhere = True
        if in_format.of_one_number:
            return {names[0]: edges.safe_intervals(in_format, key)}
        return boxes.intervals(in_format, key, self._boxes[in_format].get(key))

    def failures(self, in_format: FormatSearch, key: Key) -> list[WorstCase]:
        """A row's failures: shrunk, or as they were found if there was no time."""
        found = in_format.stats[key]
        if found.level not in (INACCURATE, UNSTABLE):
            return []
        return self._shrunk.get((in_format, key)) or [found.witness]

    def row(self, in_format: FormatSearch, key: Key, only: Sequence[WorstCase] = ()) -> Row:
        """A result's row. Its witness is the simplest failure, once those have been shrunk."""
        found = in_format.stats[key]
        if shown := only or self._shrunk.get((in_format, key)):
            explained = found.ill_conditioned and not only
            kept = {k: x for k, x in found.cases.items() if k == UNDEFINED_AT and not only}
            found = replace(found, cases={0: shown[0], **kept}, ill_conditioned=explained)
        return rows.row(key, found, in_format.evaluator_of)

    def result(self, command: str, row: Callable[[FormatSearch, Key], Row]) -> Result:
        evaluators = self.evaluators
        found = [
            (evaluators.place_of(in_format.fmt, key), row(in_format, key))
            for in_format in self.by_format
            for key in in_format.stats
        ]
        stages: dict[str, list[str]] = {}
        for stage, formats in self.cut_short.items():
            stages.setdefault(", ".join(formats), []).append(stage)
        cut = [f"{' and '.join(names)} in {formats}" for formats, names in stages.items()]
        notes = [f"time ran out for {'; '.join(cut)}. Raise --budget"] if cut else []
        remarks = sentences(note for in_format in self.by_format for note in in_format.notes)
        return Result(
            command=command,
            formula=op.formula if (op := evaluators.problem.op) else None,
            environment=evaluators.environment(),
            results=[row for _, row in sorted(found, key=lambda entry: entry[0])],
            **assumed(evaluators.problem),
            notes=[
                *evaluators.notes,
                *remarks,
                *([_FAILS_ELSEWHERE] if self._fails_elsewhere else []),
                *notes,
            ],
        )
