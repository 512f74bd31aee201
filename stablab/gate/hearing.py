"""A study before the gate: a ruling on each of its rows.

Worse means a worse verdict, or an input that passed there and fails here. Either way, the proof
is an input whose error is at least twice the threshold, with S in full.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from stablab.analysis.lab import Lab, Progress
from stablab.formats import FORMATS
from stablab.gate import gaps
from stablab.gate.baseline import Recorded, Update
from stablab.gate.evidence import KEPT_CHUNKS, Sweep
from stablab.gate.guard import WITHIN_NOISE, Case, Guard, with_new_names
from stablab.gate.rules import Rules, level_of, undefined_class, with_undefined
from stablab.outcome import NOTABLE, SIMULATED, Ruling, Status
from stablab.study import Study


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
        self.lab, self.progress = Lab(study, keeps=KEPT_CHUNKS), progress
        if rules.fail_if_worse:
            self.lab.setup.check_comparable()
        self.result = self.lab.run(command, progress)
        self.sweeps = {fmt.name: Sweep(self.lab, fmt) for fmt in self.lab.formats}
        self.guard = Guard(self.lab, self.sweeps, rules, self.result.notes)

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
        before = self._usable(before)
        rulings = self._on_recorded_inputs(self._rulings(before), before)
        rulings = [self._needing_gradient(*pair) for pair in zip(self.cases, rulings, strict=True)]
        for place, ruling in enumerate(rulings):  # a replay may have found what the sweep missed
            if level_of(ruling.row) > level_of(self.result.results[place]):
                self.result.results[place] = ruling.row
        return [*rulings, *gaps.skipped(self.lab, self.result.results)]

    def _usable(self, before: Recorded | None) -> Recorded:
        if before is None or self.rules.fail_if_worse:
            return Recorded({})
        return with_new_names(before, self.lab.setup.arguments)

    def missing(self, before: Recorded | None) -> list[Ruling]:
        """The baseline's rows that this run should have had too."""
        absent = self._absent(self._usable(before).rows)
        return list(gaps.gone(name for name in absent if gaps.is_asked_for(name, self.lab)))

    def left_out(self, before: Recorded | None) -> list[str]:
        """The baseline's rows of formats or quantities that this run does not measure."""
        absent = self._absent(self._usable(before).rows)
        return [name for name in absent if not gaps.is_asked_for(name, self.lab)]

    def _absent(self, names: Iterable[str]) -> list[str]:
        measured = {case.name for case in self.cases}
        return [name for name in names if name not in measured]

    def _rulings(self, before: Recorded) -> list[Ruling]:
        return [self._ruling(case, before) for case in self.cases]

    def _ruling(self, case: Case, before: Recorded) -> Ruling:
        row, entry = case.row, before.rows.get(case.name)
        if not case.gates:
            status: Status = "passed" if row.verdict == "stable" else "warning"
            return Ruling(status, f"{row.verdict}, {SIMULATED}", row)
        known, is_news = entry.undefined if entry else None, False
        if self.rules.fail_if_worse:
            ruling, first = self._beside_first(case), self._first_beside(case)
            known = undefined_class(first.row) if first else None
        elif entry is None or entry.verdict == "undecided":
            ruling = self.rules.by_verdict(row)
            if before.rows and ruling.status == "failed":
                ruling.reason += ", and not in the baseline"
        else:
            ruling = self.guard.against(case, entry, before.inputs[entry.inputs])
            is_news = self.guard.has_changed(case, entry)
        if buggy := next((x for x in (row, ruling.row) if x.exception), None):
            return Ruling("failed", f"it raises {buggy.exception}", buggy)
        if not (row.wrt and self._has_undefined_value(case)):
            ruling = with_undefined(ruling, known, is_news)
        return self.rules.with_limit(ruling, entry)

    def _has_undefined_value(self, case: Case) -> bool:
        """If so, the same points of its gradient are no news."""
        alike = (c for c in self.cases if (c.row.dtype, c.key[0]) == (case.row.dtype, case.key[0]))
        return any(c.row.undefined for c in alike if not c.row.wrt)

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

    def _first_beside(self, case: Case) -> Case | None:
        """The first target's row of the same format and quantity."""
        wanted = case.row.dtype, (0, case.key[1]), self.lab.setup.targets[0].label
        return next((c for c in self.cases if (c.row.dtype, c.key, c.row.target) == wanted), None)

    def _beside_first(self, case: Case) -> Ruling:
        row, first_key = case.row, (0, case.key[1])
        first, leader = self._first_beside(case), self.lab.setup.targets[0].label
        if first and (narrower := self.guard.precision(case)) and not self.guard.precision(first):
            return Ruling("failed", f"it computes in {narrower}, unlike {leader}", row)
        if row.verdict in ("undecided", "stable") or first is None:
            return self.rules.by_verdict(row)
        if first is case:
            return Ruling("known", f"{row.verdict}; the others are measured against it", row)
        if first.row.verdict == "undecided":
            return Ruling("undecided", f"{row.verdict}, and {leader} could not be judged", row)
        if proof := self.sweeps[row.dtype].worse_verdict(row, case.key, level_of(first.row)):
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
            return Ruling("warning", f"{row.verdict}, unlike {leader}, {WITHIN_NOISE}", row)
        return Ruling("known", f"{row.verdict}, and no worse than {leader}", row)

    def _on_recorded_inputs(self, rulings: list[Ruling], before: Recorded) -> list[Ruling]:
        """Other inputs find other things in the same code, so the baseline's own seed decides."""
        doubtful: dict[tuple[int, int], list[int]] = {}
        for place, (case, ruling) in enumerate(zip(self.cases, rulings, strict=True)):
            entry, is_news = before.rows.get(case.name), ruling.status in NOTABLE
            if (
                entry
                and is_news
                and not (ruling.row.exception or self.guard.has_changed(case, entry))
            ):
                draw = before.inputs[entry.inputs]
                doubtful.setdefault((draw.seed, draw.samples), []).append(place)
        doubtful.pop((self.study.seed, self.study.samples), None)
        for (seed, samples), places in doubtful.items():
            formats = dict.fromkeys(FORMATS[self.cases[place].row.dtype] for place in places)
            study = replace(self.study, seed=seed, samples=samples, dtype=(*formats,))
            again = Hearing(study, self.rules, "check", self.spellings, self.progress)
            second = dict(zip((c.name for c in again.cases), again._rulings(before), strict=True))
            for place in places:
                own = rulings[place]
                other = second.get(self.cases[place].name, own)
                if own.status == "improved" or other.status == "failed":
                    rulings[place] = own if own.status == other.status else other
                elif other.status != "undecided":
                    reason = (
                        f"{own.reason.removesuffix('.')}. That may be an older fault: the "
                        f"baseline's own inputs (seed {seed}, {samples} samples) show no change"
                    )
                    rulings[place] = Ruling("warning", reason, own.row)
        return rulings

    def record(self, before: Recorded | None) -> Update:
        """For a baseline. Call `rulings` first, so that witnesses which the sweep missed stay."""
        pairs = zip(self.cases, self.result.results, strict=True)
        # Of any other row this run has nothing better to say, so its entry stays.
        judged = [(c, row) for c, row in pairs if c.gates and row.verdict != "undecided"]
        absent = self._absent(before.rows if before else ())
        dropped = [name for name in absent if gaps.is_asked_for(name, self.lab)]
        return Update(self.guard.record(pair for pair in judged if not pair[1].exception), dropped)
