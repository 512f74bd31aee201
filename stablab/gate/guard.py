"""A study's rows against its baseline, and as a baseline's new entries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from stablab.analysis.lab import Lab
from stablab.analysis.nearby import CLEARLY
from stablab.analysis.replay import merged
from stablab.analysis.tally import Key
from stablab.analysis.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import Array
from stablab.gate import draws, fingerprint, passes, recording
from stablab.gate.baseline import Draw, Entry, Recorded
from stablab.gate.evidence import Sweep, Trial
from stablab.gate.records import Codec, Record
from stablab.gate.rules import Rules, level_of, undefined_class
from stablab.outcome import Ruling
from stablab.result import Row

WITHIN_NOISE = "but only just, or only beside the smallest normal number"
_STALE = (
    "some of the baseline's inputs no longer fit the study's arguments, data, shapes or ranges, "
    "and were not replayed: update the baseline"
)


@dataclass(frozen=True)
class Case:
    """A row, with what the gate needs to know of it."""

    name: str  # in a baseline
    row: Row
    key: Key
    gates: bool


def with_new_names(before: Recorded, arguments: list[str]) -> Recorded:
    """With each argument that has been renamed under its new name."""
    rows = {}
    for name, entry in before.rows.items():
        names = draws.renaming(before.inputs[entry.inputs], arguments)
        start, gradient, wrt = name.rpartition(" gradient ")
        witnesses = [{names.get(k, k): x for k, x in record.items()} for record in entry.witnesses]
        renamed = start + gradient + (names.get(wrt, wrt) if gradient else wrt)
        rows[renamed] = msgspec.structs.replace(entry, witnesses=witnesses)
    return Recorded(rows, before.inputs)


class Guard:
    """`notes` is the result's list, which may get one more."""

    def __init__(
        self, lab: Lab, sweeps: Mapping[str, Sweep], rules: Rules, notes: list[str]
    ) -> None:
        self.lab, self.sweeps, self.rules, self.notes = lab, sweeps, rules, notes
        self._codecs = {fmt.name: Codec(lab, fmt) for fmt in lab.formats}
        self._replays: dict[tuple[str, str], draws.Replay] = {}
        self._fingerprints: dict[tuple[str, int], str] = {}

    @cached_property
    def _sources(self) -> list[bytes]:
        return fingerprint.of_sources(self.lab)

    def _fingerprint(self, case: Case) -> str:
        dtype, subject = key = case.row.dtype, case.key[0]
        if key not in self._fingerprints:
            bench = self.sweeps[dtype].bench
            self._fingerprints[key] = fingerprint.fingerprint(bench, subject, self._sources)
        return self._fingerprints[key]

    def has_changed(self, case: Case, entry: Entry) -> bool:
        """Whether the code is known to have. Format 1 does not say."""
        return entry.fingerprint is not None and entry.fingerprint != self._fingerprint(case)

    def precision(self, case: Case) -> str | None:
        """The format that judges the row, where that is not its own."""
        subject = self.sweeps[case.row.dtype].bench.subjects[case.key[0]]
        name = subject.precision(case.key[1].output).name
        return None if name == case.row.dtype else name

    def against(self, case: Case, entry: Entry, draw: Draw) -> Ruling:
        row, was, sweep = case.row, level_of(entry), self.sweeps[case.row.dtype]
        witnesses = self._listed(case, entry.witnesses)
        recorded, whole = self._recorded(case, entry, draw)

        proof = sweep.worse_verdict(row, case.key, was) if level_of(row) != UNDECIDED else None
        if proof := proof or (_proof(case, witnesses, UNSTABLE) if was < UNSTABLE else None):
            return Ruling("failed", f"{proof.verdict}; the baseline is {entry.verdict}", proof)
        if found := self._regression(case, entry, draw, recorded):
            return found
        if (
            (narrower := self.precision(case))
            and not entry.precision
            and (entry.fingerprint or was == STABLE)
        ):
            return Ruling("failed", f"it now computes in {narrower}, unlike the baseline", row)
        if not whole and self.has_changed(case, entry) and (was > STABLE or row.excluded):
            reason = "the code has changed, and the baseline's inputs could not be replayed"
            return Ruling("undecided", reason, row)
        if level_of(row) == UNDECIDED or was == level_of(row) == STABLE:
            return self.rules.by_verdict(row)
        if level_of(row) > was:
            reason = f"{row.verdict}, where the baseline is {entry.verdict}, {WITHIN_NOISE}"
            return Ruling("warning", reason, row)
        for level in (UNSTABLE, INACCURATE):  # what the sweep missed is not mended
            if level_of(row) < level <= was:
                row = _proof(case, [*witnesses, *(t for t, _ in recorded)], level, margin=1) or row
        if level_of(row) < was:
            return Ruling("improved", f"{row.verdict}; the baseline is {entry.verdict}", row)
        mended = witnesses and all(trial.is_mended(case.key, was) for trial in witnesses)
        if was >= self.rules.fail_on and mended:
            reason = f"still {row.verdict}, but not at the baseline's witness"
            return Ruling("improved", reason, row)
        return Ruling("known", f"{entry.verdict}, as in the baseline", row)

    def _regression(
        self, case: Case, entry: Entry, draw: Draw, recorded: list[tuple[Trial, Array]]
    ) -> Ruling | None:
        """An input that passed in the baseline, or lies between two that did, and fails now."""
        failing, luck = self.rules.failing_levels, passes.involves_luck(entry.kinds)
        levels = [n for n in (INACCURATE, UNSTABLE) if n in failing or n > level_of(entry)]
        listed = [
            (trial, passes.as_listed(trial, case.key, level))
            for records, level in (
                (entry.stable_at, INACCURATE),
                (entry.at_worst_inaccurate_at, UNSTABLE),
            )
            for trial in self._listed(case, records)
        ]
        for trial, before in (*recorded, *listed):
            by_luck = luck and bool(entry.outcomes)  # format 1 lists only inputs beyond luck
            if found := passes.regression(trial, case.row, case.key, before, levels, by_luck):
                return Ruling(
                    "failed", f"{found[0]} at an input that passed in the baseline", found[1]
                )
        study = self.lab.setup.study
        other_inputs = (study.seed, study.samples) != (draw.seed, draw.samples)
        if other_inputs and level_of(entry) in failing and self.has_changed(case, entry):
            for trial in self.sweeps[case.row.dtype]:
                if (shared := passes.between_recorded(trial, recorded)) is None:
                    break
                if found := passes.regression(trial, case.row, case.key, shared, failing, luck):
                    reason = f"{found[0]} between two inputs that passed in the baseline"
                    return Ruling("failed", reason, found[1])
        return None

    def _recorded(
        self, case: Case, entry: Entry, draw: Draw
    ) -> tuple[list[tuple[Trial, Array]], bool]:
        """The baseline's inputs with their outcomes then, and whether those are all."""
        if not draw.parts:
            return [], True
        key = case.row.dtype, entry.inputs
        replay = self._replays.setdefault(key, draws.Replay(self.sweeps[case.row.dtype], draw))
        before = passes.decode(entry.outcomes, sum(part.count for part in draw.parts))
        parts = [(trial, before[place]) for trial, place in replay]
        whole = all(trial for trial, _ in parts)
        self._note_if(not whole)
        return [(trial, outcomes) for trial, outcomes in parts if trial], whole

    def _listed(self, case: Case, records: Iterable[Record]) -> list[Trial]:
        points = [*map(self._codecs[case.row.dtype].read, records)]
        self._note_if(not all(points))
        return [Trial(self.lab, x.bench, x.batch) for x in merged([*filter(None, points)])]

    def _note_if(self, stale: bool) -> None:
        if stale and _STALE not in self.notes:
            self.notes.append(_STALE)

    def record(self, cases: Iterable[tuple[Case, Row]]) -> Recorded:
        """Each case with its row as the gate left it, whose witness may be a replayed one."""
        described = {name: draws.describe(sweep) for name, sweep in self.sweeps.items()}
        rows = {}
        for case, row in cases:
            sweep, fails = self.sweeps[row.dtype], row.verdict != "stable"
            luck = fails and passes.involves_luck(row.kinds)
            trials = map(sweep.trial, draws.recorded_chunks(sweep))
            witness = recording.witness(self._codecs[row.dtype], case.key, row) if fails else None
            rows[case.name] = Entry(
                row.verdict,
                kinds=sorted(row.kinds) if fails else [],
                max_ulp=self.rules.excess(row),
                undefined=undefined_class(row),
                precision=self.precision(case),
                witnesses=[witness] if witness else [],
                fingerprint=self._fingerprint(case),
                inputs=described[row.dtype][0],
                outcomes=passes.encode(
                    np.concatenate([passes.outcomes(trial, case.key, luck) for trial in trials])
                ),
            )
        return Recorded(rows, dict(described.values()))


def _proof(case: Case, trials: list[Trial], level: int, margin: float = CLEARLY) -> Row | None:
    proofs = (trial.proof(case.row, case.key, level, margin=margin) for trial in trials)
    return next(filter(None, proofs), None)
