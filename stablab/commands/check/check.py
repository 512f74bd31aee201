"""Checking one study: the gate's decision on each of its rows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from stablab.commands.check import draws, missing
from stablab.commands.check.against_baseline import (
    STALE,
    BaselineCheck,
    CheckedRow,
    with_new_names,
    within_noise,
)
from stablab.commands.check.baseline import Entry, Recorded, Update
from stablab.commands.check.rules import (
    Rules,
    level_of,
    no_longer_certified,
    undefined_class,
    with_ratio,
    with_undefined,
)
from stablab.commands.check.witnesses import worse_verdict
from stablab.commands.rows import with_witness
from stablab.commands.sweep.steps import repeat
from stablab.commands.sweep.sweep import result_of
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.regression import Passes, confirm_failure, find_regression
from stablab.evaluation.resolve import resolve
from stablab.evaluation.verdict import INACCURATE
from stablab.formats import FORMATS
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.results.gate import NOTABLE, SIMULATED, CheckResult, Status
from stablab.results.rows import Row

_KEPT_CHUNKS = 8


class Check:
    """One study's sweep, and the gate's decisions on it.

    `spellings` has the names that its targets have in a baseline, wherever it is run from. The
    study takes the shapes, domains and reach of `before`, so that changed code cannot narrow them.
    """

    def __init__(
        self,
        study: Study,
        rules: Rules,
        command: str = "check",
        spellings: Mapping[str, str] | None = None,
        progress: Progress | None = None,
        before: Recorded | None = None,
        update: bool = False,
    ) -> None:
        if before and before.inputs and not rules.fail_if_worse:
            study = draws.as_recorded(study, [*before.inputs.values()], update)
        rules = rules.for_study(study)
        self.study, self.rules, self.spellings = study, rules, spellings or {}
        self.evaluators, self.progress = Evaluators(resolve(study)), progress
        if rules.fail_if_worse:
            self.evaluators.problem.check_comparable()
        self.sweeper = Sweeper(self.evaluators, keeps=_KEPT_CHUNKS)
        self.result = result_of(self.sweeper, command, progress)
        self.baseline = BaselineCheck(self.sweeper, rules)
        self._repeated = repeat(self.evaluators, self.result)  # the rows that --steps changes
        self._of_one_step = self.result.results

    @cached_property
    def rows(self) -> list[CheckedRow]:
        rows, seen = [], Counter[str]()
        for row in self.result.results:
            evaluator = self.evaluators.main(FORMATS[row.dtype])
            name = missing.name_of(row, self.spellings.get(row.target, row.target))
            namesakes = [
                n for n, s in enumerate(evaluator.functions) if s.target.label == row.target
            ]
            place = namesakes[seen[name]]
            seen[name] += 1
            quantity = next(
                q
                for q in evaluator.quantities
                if q.wrt == row.wrt and row.output in (None, q.place)
            )
            # Nobody runs a simulated gradient, but the catalogue stands for code that does.
            gates = not row.simulated or self.study.grad or evaluator.functions[place].target.op
            rows.append(CheckedRow(name, row, (place, quantity), bool(gates)))
        return rows

    def checks(self, before: Recorded | None = None) -> list[CheckResult]:
        before = self._usable(before)
        checks = self._on_recorded_inputs(self._check_rows(before), before)
        checks = [self._needing_gradient(*pair) for pair in zip(self.rows, checks, strict=True)]
        for place, check in enumerate(checks):  # a replay may have found what the sweep missed
            if level_of(check.row) > level_of(self.result.results[place]):
                self.result.results[place] = check.row
        self._of_one_step = [*self.result.results]
        for place, row in self._repeated.items():
            self.result.results[place] = row
            if checks[place].status != "failed" or row.verdict == "stable":
                checks[place] = self._if_repeated(self.rows[place], row, before)
        if self.baseline.is_stale:
            self.result.notes.append(STALE)
        return [*checks, *missing.skipped(self.evaluators, self.result.results)]

    def _if_repeated(self, checked: CheckedRow, row: Row, before: Recorded) -> CheckResult:
        """The check of a row whose verdict many steps have changed."""
        if row.verdict != "unstable":
            return self.rules.by_verdict(row)
        entry, first = before.rows.get(checked.name), self._first_beside(checked)
        if self.rules.fail_if_worse and first and self.rows.index(first) in self._repeated:
            return CheckResult("known", "unstable when it is repeated, as the first target is", row)
        if entry and entry.fails_if_repeated:
            return CheckResult("known", "unstable when it is repeated, as in the baseline", row)
        return CheckResult("failed", "unstable when it is repeated", row)

    def _usable(self, before: Recorded | None) -> Recorded:
        if before is None or self.rules.fail_if_worse:
            return Recorded({})
        return with_new_names(before, self.evaluators.problem.arguments)

    def missing(self, before: Recorded | None) -> list[CheckResult]:
        """The baseline's rows that this run should have had too."""
        absent = self._absent(self._usable(before).rows)
        return list(
            missing.gone(name for name in absent if missing.is_asked_for(name, self.evaluators))
        )

    def left_out(self, before: Recorded | None) -> list[str]:
        """The baseline's rows of formats or quantities that this run does not measure."""
        absent = self._absent(self._usable(before).rows)
        return [name for name in absent if not missing.is_asked_for(name, self.evaluators)]

    def _absent(self, names: Iterable[str]) -> list[str]:
        measured = {checked.name for checked in self.rows}
        return [name for name in names if name not in measured]

    def _check_rows(self, before: Recorded) -> list[CheckResult]:
        return [self._check_row(checked, before) for checked in self.rows]

    def _check_row(self, checked: CheckedRow, before: Recorded) -> CheckResult:
        row, entry = checked.row, before.rows.get(checked.name)
        if not checked.gates:
            status: Status = "passed" if row.verdict == "stable" else "warning"
            return CheckResult(status, f"{row.verdict}, {SIMULATED}", row)
        known, is_news = entry.undefined if entry else None, False
        if self.rules.fail_if_worse:
            check, first = self._beside_first(checked), self._first_beside(checked)
            known = undefined_class(first.row) if first else None
        elif entry and entry.certified and not row.certified:
            return no_longer_certified(row)
        elif entry is None or entry.verdict == "undecided":
            check = self._by_verdict(checked)
            if before.rows and check.status == "failed":
                check.reason += ", and not in the baseline"
        else:
            check = self.baseline.against(checked, entry, before.inputs[entry.inputs])
            is_news = self.baseline.has_changed(checked, entry)
        if buggy := next((x for x in (row, check.row) if x.exception), None):
            return CheckResult("failed", f"it raises {buggy.exception}", buggy)
        if not (row.wrt and self._has_undefined_value(checked)):
            check = with_undefined(check, known, is_news)
        if check.status != "failed" or check.row.verdict == "inaccurate":  # which says less
            check = self._with_ratio(check, checked, entry, before)
        return self.rules.with_limit(check, entry)

    def _with_ratio(
        self, check: CheckResult, checked: CheckedRow, entry: Entry | None, before: Recorded
    ) -> CheckResult:
        """The check with the row's relative error, against the first target's or the baseline's."""
        limit, first = self.rules.max_ratio, self._first_beside(checked)
        if self.rules.fail_if_worse and first and first is not checked and first.gates:
            errors = self.baseline.typical(checked.fmt)
            excess = errors.over_first(checked.key, limit)
            if not (excess and excess.is_clear):
                local = errors.over_first_in_a_patch(checked.key, limit)
                excess = local if local and (local.is_clear or not excess) else excess
            return with_ratio(check, excess, "the first target's")
        if (
            entry
            and entry.relative_error
            and draws.is_alike(before.inputs[entry.inputs], self.study)
        ):
            errors = self.baseline.typical(checked.fmt)
            excess = errors.over_recorded(checked.key, limit, entry.relative_error)
            return with_ratio(check, excess, "the baseline's")
        return check

    def _by_verdict(self, checked: CheckedRow) -> CheckResult:
        """A row that is unstable only beyond the gate's reach may be inaccurate within it."""
        row, rules = checked.row, self.rules
        if row.verdict == "unstable" and rules.is_beyond(row) and rules.fail_on == INACCURATE:
            for evaluation in self.sweeper.evaluations(checked.fmt):
                within = evaluation.reach(np.arange(len(evaluation.admitted))) <= rules.reach
                if found := confirm_failure(evaluation, checked.key, INACCURATE, within, margin=1):
                    return rules.by_verdict(with_witness(row, found))
        return rules.by_verdict(row)

    def _has_undefined_value(self, checked: CheckedRow) -> bool:
        """Whether the target's values have undefined points, which its gradient only repeats."""
        alike = (
            c for c in self.rows if (c.row.dtype, c.key[0]) == (checked.row.dtype, checked.key[0])
        )
        return any(c.row.undefined for c in alike if not c.row.wrt)

    def _needing_gradient(self, checked: CheckedRow, check: CheckResult) -> CheckResult:
        dtype = checked.row.dtype
        gradients = {c.key[0]: c.row for c in self.rows if c.row.dtype == dtype and c.row.wrt}
        has_floats = self.evaluators.main(checked.fmt).space.wrt
        if check.status == "failed" or not has_floats or checked.key[0] in gradients:
            return check
        if self.study.grad:
            reason = "--grad was given, but it has no gradient that can be measured or simulated"
        elif self.rules.fail_if_worse and (first := gradients.get(0)) and not first.simulated:
            reason = f"it has no gradient, unlike {first.target}. To compare values, add --no-grad"
        else:
            return check
        computed = next(iter(self.sweeper.evaluations(checked.fmt))).computed[checked.key[0]]
        if computed.backward_error:
            reason += f". Its backward raises {computed.backward_error}"
        return CheckResult("undecided", reason, check.row)

    def _first_beside(self, checked: CheckedRow) -> CheckedRow | None:
        """The first target's row of the same format and quantity."""
        wanted = checked.row.dtype, (0, checked.key[1]), self.evaluators.problem.targets[0].label
        return next((c for c in self.rows if (c.row.dtype, c.key, c.row.target) == wanted), None)

    def _beside_first(self, checked: CheckedRow) -> CheckResult:
        row, first_key = checked.row, (0, checked.key[1])
        first, leader = self._first_beside(checked), self.evaluators.problem.targets[0].label
        if (
            first
            and (narrower := self.baseline.precision(checked))
            and not self.baseline.precision(first)
        ):
            return CheckResult("failed", f"it computes in {narrower}, unlike {leader}", row)
        if row.verdict in ("undecided", "stable") or first is None:
            return self._by_verdict(checked)
        if first is checked:
            return CheckResult("known", f"{row.verdict}; the others are measured against it", row)
        if first.row.verdict == "undecided":
            return CheckResult("undecided", f"{row.verdict}, and {leader} could not be judged", row)
        if proof := worse_verdict(self.sweeper, row, checked.key, level_of(first.row), first_key):
            return CheckResult(
                "failed", f"{proof.verdict}, where {leader} is {first.row.verdict}", proof
            )
        shared = min(level_of(row), level_of(first.row))
        for level in (n for n in reversed(self.rules.failing_levels) if n <= shared):
            for evaluation in self.sweeper.evaluations(checked.fmt):
                old = Passes.of(evaluation, first_key)
                if found := find_regression(old, evaluation, checked.key, [level]):
                    proof = with_witness(row, found.failure)
                    return CheckResult(
                        "failed", f"{proof.verdict} at an input that {leader} passes", proof
                    )
        if level_of(row) > level_of(first.row):
            why = within_noise(row)
            if row.is_large and (row.verdict == "unstable" or row.reach == "typical"):
                why = "but only just, or by errors of a size that both make on that input"
            return CheckResult("warning", f"{row.verdict}, unlike {leader}, {why}", row)
        return CheckResult("known", f"{row.verdict}, and no worse than {leader}", row)

    def _on_recorded_inputs(self, checks: list[CheckResult], before: Recorded) -> list[CheckResult]:
        """The checks, with news about unchanged code decided on the baseline's own seed."""
        doubtful: dict[tuple[int, int], list[int]] = {}
        for place, (checked, check) in enumerate(zip(self.rows, checks, strict=True)):
            entry, is_news = before.rows.get(checked.name), check.status in NOTABLE
            if (
                entry
                and is_news
                and not (check.row.exception or self.baseline.has_changed(checked, entry))
            ):
                draw = before.inputs[entry.inputs]
                doubtful.setdefault((draw.seed, draw.samples), []).append(place)
        doubtful.pop((self.study.seed, self.study.samples), None)
        for (seed, samples), places in doubtful.items():
            formats = dict.fromkeys(self.rows[place].fmt for place in places)
            study = self.study.replace(seed=seed, samples=samples, dtype=(*formats,))
            again = Check(study, self.rules, "check", self.spellings, self.progress)
            second = dict(zip((c.name for c in again.rows), again._check_rows(before), strict=True))
            for place in places:
                own = checks[place]
                other = second.get(self.rows[place].name, own)
                if own.status == "improved" or other.status == "failed":
                    checks[place] = own if own.status == other.status else other
                elif other.status != "undecided":
                    reason = (
                        f"{own.reason.removesuffix('.')}. That may be an older fault: the "
                        f"baseline's own inputs (seed {seed}, {samples} samples) show no change"
                    )
                    checks[place] = CheckResult("warning", reason, own.row)
        return checks

    def record(self, before: Recorded | None) -> Update:
        """The baseline's new rows. Call `checks` first, to keep witnesses that the sweep missed."""
        pairs = zip(self.rows, self._of_one_step, strict=True)
        # Of any other row this run has nothing better to say, so its entry stays.
        judged = [(c, row) for c, row in pairs if c.gates and row.verdict != "undecided"]
        absent = self._absent(before.rows if before else ())
        dropped = [name for name in absent if missing.is_asked_for(name, self.evaluators)]
        recorded = self.baseline.record(pair for pair in judged if not pair[1].exception)
        failing = {
            self.rows[n].name for n, row in self._repeated.items() if row.verdict == "unstable"
        }
        for name in failing & recorded.rows.keys():
            recorded.rows[name].fails_if_repeated = True
        return Update(recorded, dropped)
