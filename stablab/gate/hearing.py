"""A study before the gate: a ruling on each of its rows.

Worse means a worse verdict, or an input that passed there and fails here. Either way, the proof
is an input whose error is at least twice the threshold, with S in full.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from stablab.analysis.lab import Lab, Progress
from stablab.analysis.nearby import CLEARLY
from stablab.analysis.replay import merged, witness_of
from stablab.analysis.tally import Key
from stablab.analysis.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import FORMATS
from stablab.gate import gaps
from stablab.gate.baseline import Entry, Recorded
from stablab.gate.evidence import Sweep, Trial
from stablab.gate.recording import Recorder
from stablab.gate.records import Codec, Record
from stablab.gate.rules import Rules, level_of
from stablab.outcome import SIMULATED, Ruling, Status
from stablab.result import Row
from stablab.study import Study

_WITHIN_NOISE = "but by less than twice the threshold, which may be noise"
_STALE = (
    "some of the baseline's inputs no longer fit the study's arguments, shapes or ranges, "
    "and were not replayed: update the baseline"
)


@dataclass(frozen=True)
class Case:
    name: str  # in a baseline
    row: Row
    key: Key
    gates: bool


class Hearing:
    """`spellings` gives targets the names that they have in a baseline, wherever it is run from."""

    def __init__(
        self,
        study: Study,
        rules: Rules,
        command: str = "check",
        spellings: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.study, self.rules, self.spellings = study, rules, spellings or {}
        self.lab, self.progress = Lab(study), progress
        if rules.fail_if_worse:
            self.lab.setup.check_comparable()
        self.result = self.lab.run(command, progress)
        self.sweeps = {fmt.name: Sweep(self.lab, fmt) for fmt in self.lab.formats}
        self.codecs = {fmt.name: Codec(self.lab, fmt) for fmt in self.lab.formats}

    @cached_property
    def cases(self) -> list[Case]:
        cases, seen = [], Counter[str]()
        for row in self.result.results:
            bench = self.sweeps[row.dtype].bench
            name = gaps.name_of(row, self.spellings.get(row.target, row.target))
            namesakes = [n for n, s in enumerate(bench.subjects) if s.target.label == row.target]
            subject = namesakes[seen[name]]
            seen[name] += 1
            quantity = next(
                q for q in bench.quantities if q.wrt == row.wrt and row.output in (None, q.place)
            )
            # Nobody runs a simulated gradient, but the catalogue stands for code that does.
            gates = not row.simulated or self.study.grad or bench.subjects[subject].target.op
            cases.append(Case(name, row, (subject, quantity), bool(gates)))
        return cases

    def rulings(self, before: Recorded | None = None) -> list[Ruling]:
        entries = before.rows if before and not self.rules.fail_if_worse else {}
        rulings = self._rulings(entries)
        drawn = (self.study.seed, self.study.samples)
        if before and entries and drawn != (before.seed, before.samples):
            rulings = self._on_recorded_inputs(rulings, before)
        rulings = [self._needing_gradient(*pair) for pair in zip(self.cases, rulings, strict=True)]
        for place, ruling in enumerate(rulings):  # a replay may have found what the sweep missed
            if level_of(ruling.row) > level_of(self.result.results[place]):
                self.result.results[place] = ruling.row
        return [*rulings, *gaps.skipped(self.lab, self.result.results)]

    def missing(self, before: Recorded | None) -> list[Ruling]:
        """The baseline's rows that this run should have had too."""
        if before is None or self.rules.fail_if_worse:
            return []
        measured = {case.name for case in self.cases}
        return list(gaps.gone(n for n in self._comparable(before.rows) if n not in measured))

    def _comparable(self, entries: Iterable[str]) -> list[str]:
        return [name for name in entries if gaps.is_asked_for(name, self.lab)]

    def _rulings(self, entries: Mapping[str, Entry]) -> list[Ruling]:
        rulings = []
        for case in self.cases:
            row, entry = case.row, entries.get(case.name)
            if not case.gates:
                status: Status = "passed" if row.verdict == "stable" else "warning"
                reason = f"{row.verdict}, {SIMULATED}"
                rulings.append(Ruling(status, reason, row))
                continue
            if self.rules.fail_if_worse:
                ruling = self._beside_first(case)
            elif entry is None or entry.verdict == "undecided":
                ruling = self.rules.by_verdict(row)
                if entries and ruling.status == "failed":
                    ruling.reason += ", and not in the baseline"
            else:
                ruling = self._against(case, entry)
            rulings.append(self.rules.with_limit(ruling, entry))
        return rulings

    def _needing_gradient(self, case: Case, ruling: Ruling) -> Ruling:
        dtype = case.row.dtype
        gradients = {c.key[0]: c.row for c in self.cases if c.row.dtype == dtype and c.row.wrt}
        has_floats = self.sweeps[dtype].bench.wrt
        if ruling.status == "failed" or not has_floats or case.key[0] in gradients:
            return ruling
        if self.study.grad:
            reason = "--grad was given, but it has no gradient that can be measured or simulated"
        elif self.rules.fail_if_worse and (first := gradients.get(0)) and not first.simulated:
            reason = f"it has no gradient, unlike {first.target}. To compare values, add --no-grad"
        else:
            return ruling
        return Ruling("undecided", reason, ruling.row)

    def _worse_verdict(self, case: Case, other: int) -> Row | None:
        """Proof, from the sweep, of a verdict above `other`."""
        row, sweep = case.row, self.sweeps[case.row.dtype]
        levels = [n for n in (UNSTABLE, INACCURATE) if other < n <= level_of(row)]
        point = levels and witness_of(self.lab, row)
        if point and Trial(self.lab, point.bench, point.batch).convict(case.key, levels[0]):
            return row
        proofs = (trial.proof(row, case.key, level) for level in levels for trial in sweep)
        return next(filter(None, proofs), None)

    def _beside_first(self, case: Case) -> Ruling:
        row, first_key = case.row, (0, case.key[1])
        alike = (c for c in self.cases if c.row.dtype == row.dtype and c.key == first_key)
        first, leader = next(alike, None), self.lab.setup.targets[0].label
        if row.verdict in ("undecided", "stable") or first is None or first.row.target != leader:
            return self.rules.by_verdict(row)
        if first is case:
            return Ruling("known", f"{row.verdict}; the others are measured against it", row)
        if first.row.verdict == "undecided":
            return Ruling("undecided", f"{row.verdict}, and {leader} could not be judged", row)
        if proof := self._worse_verdict(case, level_of(first.row)):
            return Ruling(
                "failed", f"{proof.verdict}, where {leader} is {first.row.verdict}", proof
            )
        shared = min(level_of(row), level_of(first.row))
        for level in (n for n in reversed(self.rules.failing_levels) if n <= shared):
            for trial in self.sweeps[row.dtype]:
                if proof := trial.proof_beside(row, case.key, first_key, level):
                    return Ruling(
                        "failed", f"{proof.verdict} at an input that {leader} passes", proof
                    )
        if level_of(row) > level_of(first.row):
            return Ruling("warning", f"{row.verdict}, unlike {leader}, {_WITHIN_NOISE}", row)
        return Ruling("known", f"{row.verdict}, and no worse than {leader}", row)

    def _replayed(self, case: Case, records: Iterable[Record]) -> list[Trial]:
        points = [*map(self.codecs[case.row.dtype].read, records)]
        if not all(points) and _STALE not in self.result.notes:
            self.result.notes.append(_STALE)
        return [Trial(self.lab, x.bench, x.batch) for x in merged([*filter(None, points)])]

    def _against(self, case: Case, entry: Entry) -> Ruling:
        row, was = case.row, level_of(entry)

        def proof_among(trials: list[Trial], level: int, margin: float = CLEARLY) -> Row | None:
            proofs = (trial.proof(case.row, case.key, level, margin=margin) for trial in trials)
            return next(filter(None, proofs), None)

        witnesses = self._replayed(case, entry.witnesses)
        proof = self._worse_verdict(case, was) if level_of(row) != UNDECIDED else None
        if proof := proof or (proof_among(witnesses, UNSTABLE) if was < UNSTABLE else None):
            return Ruling("failed", f"{proof.verdict}; the baseline is {entry.verdict}", proof)
        for level in reversed(self.rules.failing_levels):
            passed = entry.stable_at + entry.at_worst_inaccurate_at * (level == UNSTABLE)
            if proof := proof_among(self._replayed(case, passed), level):
                reason = f"{proof.verdict} at an input that passed in the baseline"
                return Ruling("failed", reason, proof)
        if level_of(row) == UNDECIDED or was == level_of(row) == STABLE:
            return self.rules.by_verdict(row)
        if level_of(row) > was:
            reason = f"{row.verdict}, where the baseline is {entry.verdict}, {_WITHIN_NOISE}"
            return Ruling("warning", reason, row)
        for level in (UNSTABLE, INACCURATE):  # what the sweep missed is not mended
            if level_of(row) < level <= was:
                row = proof_among(witnesses, level, margin=1) or row
        if level_of(row) < was:
            return Ruling("improved", f"{row.verdict}; the baseline is {entry.verdict}", row)
        if (
            was >= self.rules.fail_on
            and witnesses
            and all(t.is_mended(case.key, was) for t in witnesses)
        ):
            return Ruling(
                "improved", f"still {row.verdict}, but not at the baseline's witness", row
            )
        return Ruling("known", f"{entry.verdict}, as in the baseline", row)

    def _on_recorded_inputs(self, rulings: list[Ruling], before: Recorded) -> list[Ruling]:
        """Other inputs find other things in the same code, so the baseline's own seed decides."""
        changed = [
            place
            for place, (case, ruling) in enumerate(zip(self.cases, rulings, strict=True))
            if ruling.status in ("failed", "undecided", "improved") and case.name in before.rows
        ]
        if not changed:
            return rulings
        formats = dict.fromkeys(FORMATS[self.cases[place].row.dtype] for place in changed)
        study = replace(self.study, seed=before.seed, samples=before.samples, dtype=(*formats,))
        again = Hearing(study, self.rules, "check", self.spellings, self.progress)
        second = dict(zip((c.name for c in again.cases), again._rulings(before.rows), strict=True))
        for place in changed:
            own = rulings[place]
            other = second.get(self.cases[place].name, own)
            if own.status == "improved" or other.status == "failed":
                rulings[place] = own if own.status == other.status else other
            elif other.status != "undecided":
                reason = (
                    f"{own.reason}. That may be an older fault: the baseline's own inputs "
                    f"(seed {before.seed}, {before.samples} samples) show no change"
                )
                rulings[place] = Ruling("warning", reason, own.row)
        return rulings

    def record(self, before: Recorded | None) -> Recorded:
        """For a baseline. Call `rulings` first, so that witnesses which the sweep missed stay."""
        entries: dict[str, Entry] = {}
        if before and (before.seed, before.samples) == (self.study.seed, self.study.samples):
            replaced = self._comparable(before.rows)
            entries = {name: entry for name, entry in before.rows.items() if name not in replaced}
        recorders = {name: Recorder(s, self.codecs[name]) for name, s in self.sweeps.items()}
        for case, row in zip(self.cases, self.result.results, strict=True):
            if not case.gates or row.verdict == "undecided":
                if before and case.name in before.rows:  # this run has nothing better to say
                    entries[case.name] = before.rows[case.name]
                continue
            entry = entries[case.name] = Entry(row.verdict, max_ulp=self.rules.excess(row))
            if row.verdict == "stable" or row.witness is None:
                continue
            recorder, level = recorders[row.dtype], level_of(row)
            entry.kinds = sorted(row.kinds)
            entry.witnesses = [*filter(None, [recorder.witness(case.key, level, row)])]
            if levels := [n for n in self.rules.failing_levels if n <= level]:
                cancels = "cancellation" in row.kinds
                passing = recorder.passing(case.key, sorted({INACCURATE, *levels}), cancels)
                entry.stable_at = passing[INACCURATE]
                entry.at_worst_inaccurate_at = passing.get(UNSTABLE, [])
        return Recorded(self.study.seed, self.study.samples, dict(sorted(entries.items())))
