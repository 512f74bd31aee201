"""A study's rows against its baseline, and as a baseline's new entries."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import msgspec
import numpy as np

from stablab.commands.check import draws, fingerprint, outcomes
from stablab.commands.check.baseline import Draw, Entry, Recorded
from stablab.commands.check.ratio import TypicalErrors
from stablab.commands.check.records import Codec, Record
from stablab.commands.check.rules import Rules, level_of, undefined_class
from stablab.commands.check.witnesses import first_failure, short_witness, worse_verdict
from stablab.commands.rows import with_witness
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.regression import FailingPoint, Passes, find_regression
from stablab.evaluation.replay import merged
from stablab.evaluation.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import FORMATS, Array, Format
from stablab.results.gate import CheckResult
from stablab.results.rows import Row

_MOST_POINTS = 64  # of those that fail now, whose neighbours are tried
STALE = (
    "some of the baseline's inputs no longer fit the study's arguments, data, shapes or ranges, "
    "and were not replayed: update the baseline"
)


@dataclass(frozen=True)
class CheckedRow:
    """A row, with what the gate needs to know of it."""

    name: str  # in a baseline
    row: Row
    key: Key
    gates: bool

    @property
    def fmt(self) -> Format:
        return FORMATS[self.row.dtype]


def within_noise(row: Row) -> str:
    """Why a worse verdict is only a warning."""
    if row.is_large and row.verdict == "inaccurate" and row.reach != "typical":
        return "but in a large array, and not at typical inputs"
    return "but only just, or only beside the smallest normal number"


def with_new_names(before: Recorded, arguments: Collection[str]) -> Recorded:
    """The recorded study, with each renamed argument under its new name."""
    rows = {}
    for name, entry in before.rows.items():
        names = draws.renaming(before.inputs[entry.inputs], arguments)
        start, gradient, wrt = name.rpartition(" gradient ")
        witnesses = [{names.get(k, k): x for k, x in record.items()} for record in entry.witnesses]
        renamed = start + gradient + (names.get(wrt, wrt) if gradient else wrt)
        rows[renamed] = msgspec.structs.replace(entry, witnesses=witnesses)
    return Recorded(rows, before.inputs)


class BaselineCheck:
    """Checks a sweep's rows against their entries, which are stale if they cannot be replayed."""

    def __init__(self, sweeper: Sweeper, rules: Rules) -> None:
        self.sweeper, self.rules, self.is_stale = sweeper, rules, False
        self.evaluators = evaluators = sweeper.evaluators
        self._codecs = {fmt.name: Codec(evaluators, fmt) for fmt in evaluators.formats}
        self._replays: dict[tuple[str, str], draws.RecordedInputs] = {}
        self._fingerprints: dict[tuple[str, int], str] = {}
        self.typical = cache(partial(TypicalErrors, sweeper))  # by format

    @cached_property
    def _sources(self) -> list[bytes]:
        return fingerprint.of_sources(self.evaluators)

    def _fingerprint(self, checked: CheckedRow) -> str:
        if (key := (checked.row.dtype, checked.key[0])) not in self._fingerprints:
            evaluator = self.evaluators.main(checked.fmt)
            self._fingerprints[key] = fingerprint.fingerprint(evaluator, key[1], self._sources)
        return self._fingerprints[key]

    def has_changed(self, checked: CheckedRow, entry: Entry) -> bool:
        """Whether the code is known to have. Format 1 does not say."""
        return entry.fingerprint is not None and entry.fingerprint != self._fingerprint(checked)

    def precision(self, checked: CheckedRow) -> str | None:
        """The format that judges the row, where that is not its own."""
        function = self.evaluators.main(checked.fmt).functions[checked.key[0]]
        name = function.precision(checked.key[1].output).name
        return None if name == checked.row.dtype else name

    def against(self, checked: CheckedRow, entry: Entry, draw: Draw) -> CheckResult:
        row, key, was = checked.row, checked.key, level_of(entry)
        witnesses = self._listed(checked, entry.witnesses)
        recorded, whole = self._recorded(checked, entry, draw)

        proof = worse_verdict(self.sweeper, row, key, was) if level_of(row) != UNDECIDED else None
        if proof := proof or (
            first_failure(witnesses, row, key, UNSTABLE) if was < UNSTABLE else None
        ):
            return CheckResult("failed", f"{proof.verdict}; the baseline is {entry.verdict}", proof)
        if found := self._regression(checked, entry, draw, recorded):
            return found
        if (
            (narrower := self.precision(checked))
            and not entry.precision
            and (entry.fingerprint or was == STABLE)
        ):
            return CheckResult("failed", f"it now computes in {narrower}, unlike the baseline", row)
        if not whole and self.has_changed(checked, entry) and (was > STABLE or row.excluded):
            reason = "the code has changed, and the baseline's inputs could not be replayed"
            return CheckResult("undecided", reason, row)
        if level_of(row) == UNDECIDED or was == level_of(row) == STABLE:
            return self.rules.by_verdict(row)
        if level_of(row) > was:
            reason = f"{row.verdict}, where the baseline is {entry.verdict}, {within_noise(row)}"
            return CheckResult("warning", reason, row)
        for level in (UNSTABLE, INACCURATE):  # what the sweep missed is not fixed
            if level_of(row) < level <= was:
                replayed = [*witnesses, *(x for x, _ in recorded)]
                row = first_failure(replayed, checked.row, key, level, margin=1) or row
        if level_of(row) < was:
            return CheckResult("improved", f"{row.verdict}; the baseline is {entry.verdict}", row)
        fixed = witnesses and all(outcomes.is_fixed(x, key, was) for x in witnesses)
        if was >= self.rules.fail_on and fixed:
            reason = f"still {row.verdict}, but not at the baseline's witness"
            return CheckResult("improved", reason, row)
        return CheckResult("known", f"{entry.verdict}, as in the baseline", row)

    def _regression(
        self,
        checked: CheckedRow,
        entry: Entry,
        draw: Draw,
        recorded: list[tuple[Evaluation, Array]],
    ) -> CheckResult | None:
        """An input that passed in the baseline, or lies between two that did, and fails now."""
        failing, luck = self.rules.failing_levels, outcomes.involves_luck(entry.kinds)
        levels = [n for n in (INACCURATE, UNSTABLE) if n in failing or n > level_of(entry)]
        listed = [
            (evaluation, outcomes.as_listed(evaluation, checked.key, level))
            for records, level in (
                (entry.stable_at, INACCURATE),
                (entry.at_worst_inaccurate_at, UNSTABLE),
            )
            for evaluation in self._listed(checked, records)
        ]
        for evaluation, before in (*recorded, *listed):
            by_luck = luck and bool(entry.outcomes)  # format 1 lists only inputs beyond luck
            if found := _now_failing(evaluation, checked, before, levels, by_luck):
                reason = f"{found[0]} at an input that passed in the baseline"
                return CheckResult("failed", reason, found[1])
        study = self.evaluators.problem.study
        other_inputs = (study.seed, study.samples) != (draw.seed, draw.samples)
        if other_inputs and level_of(entry) in failing and self.has_changed(checked, entry):
            for evaluation in self.sweeper.evaluations(checked.fmt):
                if (shared := outcomes.between_recorded(evaluation, recorded)) is None:
                    break
                if found := _now_failing(evaluation, checked, shared, failing, luck):
                    reason = f"{found[0]} between two inputs that passed in the baseline"
                    return CheckResult("failed", reason, found[1])
        return None

    def _recorded(
        self, checked: CheckedRow, entry: Entry, draw: Draw
    ) -> tuple[list[tuple[Evaluation, Array]], bool]:
        """The baseline's inputs with their outcomes then, and whether those are all."""
        if not draw.parts:
            return [], True
        key = checked.row.dtype, entry.inputs
        replay = self._replays.setdefault(
            key, draws.RecordedInputs(self.sweeper, checked.fmt, draw)
        )
        before = outcomes.decode(entry.outcomes, sum(part.count for part in draw.parts))
        parts = [(evaluation, before[place]) for evaluation, place in replay]
        whole = all(evaluation for evaluation, _ in parts)
        self.is_stale |= not whole
        return [(evaluation, bits) for evaluation, bits in parts if evaluation], whole

    def _listed(self, checked: CheckedRow, records: Iterable[Record]) -> list[Evaluation]:
        points = [*map(self._codecs[checked.row.dtype].read, records)]
        self.is_stale |= not all(points)
        return [x.evaluate() for x in merged([*filter(None, points)])]

    def record(self, checked_rows: Iterable[tuple[CheckedRow, Row]]) -> Recorded:
        """Each case with its row as the gate left it, whose witness may be a replayed one."""
        described = {fmt.name: draws.describe(self.sweeper, fmt) for fmt in self.sweeper.formats}
        rows = {}
        for checked, row in checked_rows:
            fails = row.verdict != "stable"
            luck = fails and outcomes.involves_luck(row.kinds)
            evaluations = map(
                self.sweeper.evaluation, draws.recorded_chunks(self.sweeper, checked.fmt)
            )
            witness = short_witness(self._codecs[row.dtype], checked.key, row) if fails else None
            rows[checked.name] = Entry(
                row.verdict,
                certified=row.certified,
                kinds=sorted(row.kinds) if fails else [],
                max_ulp=self.rules.excess(row),
                relative_error=self.typical(checked.fmt).bound(checked.key),
                undefined=undefined_class(row),
                precision=self.precision(checked),
                witnesses=[witness] if witness else [],
                fingerprint=self._fingerprint(checked),
                inputs=described[row.dtype][0],
                outcomes=outcomes.encode(
                    np.concatenate([outcomes.passed(x, checked.key, luck) for x in evaluations])
                ),
            )
        return Recorded(rows, dict(described.values()))


def _now_failing(
    evaluation: Evaluation, checked: CheckedRow, before: Array, levels: list[int], luck: bool
) -> tuple[str, Row] | None:
    """What an input that had the outcome `before` does now, and the row with it as its witness."""

    def is_by_rounding(failure: FailingPoint) -> bool:
        return luck and outcomes.involves_luck(with_witness(checked.row, failure).kinds[:1])

    key = checked.key
    found = find_regression(Passes(before), evaluation, key, levels, is_by_rounding, _MOST_POINTS)
    if found is None:
        return None
    row = with_witness(checked.row, found.failure)
    if found.symptom == "error":
        return row.verdict, row
    raises = evaluation.computed[key[0]].raised.keys() >= {*found.points}
    return "raises" if raises else found.symptom, row
