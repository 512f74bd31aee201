"""What a gate demands, and the decisions that need nothing but a row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace as copy_with

from stablab.commands.check.baseline import Entry
from stablab.commands.check.ratio import Excess
from stablab.evaluation.allowances import CLEARLY, UNRESOLVED_SHARE
from stablab.evaluation.reach import EXTREME, PLAUSIBLE
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.options.declarations import GATE
from stablab.options.study import Study
from stablab.results.gate import WAY_TO_ASSUME, CheckResult, Status
from stablab.results.rows import REACHES, VERDICTS, Number, Row, Verdict, jsonable


@dataclass(frozen=True)
class Rules:
    """The verdict, and the error, at which a gate fails."""

    fail_on: int = UNSTABLE
    max_ulp: float | None = None
    fail_if_worse: bool = False  # than the first target, instead of by a verdict alone
    max_ratio: float = 2.0  # of a relative error to the first target's, or to the baseline's
    reach: int = PLAUSIBLE  # the furthest at which a verdict fails

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Rules":
        """The rules from Python values or the text of flags. None means the default."""
        options = GATE.parse({name: given.get(name) for name in GATE.options})
        fail_on = VERDICTS.index(options.fail_on)
        return cls(fail_on, options.max_ulp, bool(options.fail_if_worse), options.max_ratio)

    def for_study(self, study: Study) -> "Rules":
        """The rules with the reach that the study states, or that its other options imply."""
        is_full = any(np.isinf(ends).all() for ends in study.range.values())
        implied = EXTREME if study.exhaustive or is_full or self.max_ulp is not None else PLAUSIBLE
        return replace(self, reach=REACHES.index(study.reach) if study.reach else implied)

    def is_beyond(self, row: Row) -> bool:
        """Whether the row has its verdict only further out than the gate looks."""
        return bool(row.reach) and REACHES.index(row.reach) > self.reach

    @property
    def failing_levels(self) -> list[int]:
        """The mildest first."""
        return [level for level in (INACCURATE, UNSTABLE) if level >= self.fail_on]

    def status_of(self, verdict: Verdict) -> Status:
        if verdict == "undecided":
            return verdict
        if verdict == "stable":
            return "passed"
        return "failed" if VERDICTS.index(verdict) >= self.fail_on else "warning"

    def by_verdict(self, row: Row) -> CheckResult:
        why = f"could not be judged: {'; '.join(row.where)}"
        if row.verdict == "undecided":
            return CheckResult("undecided", why, row)
        if (status := self.status_of(row.verdict)) != "failed" or not self.is_beyond(row):
            return CheckResult(status, row.verdict, row)
        if row.unresolved > UNRESOLVED_SHARE * row.points:
            why = f"could not be judged: the truth is unresolved at {row.unresolved} inputs"
            return CheckResult("undecided", why, row)
        reason = f"{row.verdict}, but only at {row.reach} inputs, which --reach {row.reach} gates"
        return CheckResult("warning", reason, row)

    def excess(self, row: Row) -> Number | None:
        """The largest error if it is over the limit, in two digits so that it seldom changes."""
        if self.max_ulp is None or float(row.max_ulp or 0) <= self.max_ulp:
            return None
        return jsonable(float(Context(2, ROUND_CEILING).create_decimal(str(row.max_ulp))))

    def with_limit(self, check: CheckResult, before: Entry | None = None) -> CheckResult:
        """The check with --max-ulp applied. An excess in the baseline passes until it doubles."""
        row = check.row
        error = float(row.max_ulp or 0)
        if self.max_ulp is None or error <= self.max_ulp or check.status == "failed":
            return check
        reason = f"an error of {error:g} ulps is over the limit of {self.max_ulp:g}"
        if before and (known := float(before.max_ulp or 0)) > self.max_ulp:
            if error < CLEARLY * known or error == known:
                return CheckResult("known", reason, row) if check.status == "passed" else check
            reason += f"; the baseline has {known:g}"
        return CheckResult("failed", reason, row)


def with_ratio(check: CheckResult, excess: Excess | None, other: str) -> CheckResult:
    """The check with a relative error that is too many times that of the `other`."""
    if excess is None:
        return check
    where, limit = f" at {excess.where}" * bool(excess.where), excess.limit
    reason = f"its relative error of {excess.error:.2g}{where} is {excess.ratio:.2g}× {other}"
    if excess.is_clear:  # no one input shows it
        row = copy_with(check.row, witness=None, reproduce=None, blame=[])
        return CheckResult("failed", f"{reason}, over the limit of {limit:g}×", row)
    if check.status not in ("passed", "known"):
        return check
    reason += f", which {excess.inputs:,} inputs could not tell from the limit of {limit:g}×"
    return CheckResult("warning", reason, check.row)


def no_longer_certified(row: Row) -> CheckResult:
    """The failure of a row that has lost the certified truth which its baseline had."""
    if row.verdict == "stable":  # no input shows it
        row = copy_with(row, witness=None, reproduce=None)
    return CheckResult("failed", f"{row.verdict}, but not certified, unlike the baseline", row)


def undefined_class(row: Row) -> Literal["deliberate", "unstated", "stated"] | None:
    """The class of the row's undefined points that matters most."""
    if not (found := row.undefined_at):
        return None
    if found.stated:
        return "stated"
    return "unstated" if row.undefined_by_accident else "deliberate"


def with_undefined(check: CheckResult, known: str | None, is_news: bool) -> CheckResult:
    """The check with its undefined points.

    They fail if the user stated their cause, or if `is_news` and none was `known`.

    `known` is their class in the baseline, or in the target that this one is compared with.
    """
    row, own = check.row, undefined_class(check.row)
    if not row.undefined_at:
        return check
    share, names = row.describe_undefined(), ", ".join(row.undefined_at.arguments)
    reason = None
    if own == "stated" and known != "stated":
        reason = f"{share}, for values that you gave ({names})"
    elif own == "unstated" and is_news and known in (None, "deliberate"):
        reason = f"{share}, unlike the baseline"
    if reason and check.status != "failed":
        return CheckResult("failed", f"{reason}. {WAY_TO_ASSUME}", row.at_undefined())
    if check.status == "passed":
        return CheckResult("known" if known else "warning", share, row)
    return CheckResult(check.status, f"{check.reason}; {share}", row)


def level_of(row: Row | Entry) -> int:
    return VERDICTS.index(row.verdict)
