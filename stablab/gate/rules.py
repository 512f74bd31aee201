"""What a gate demands, and the rulings that need nothing but a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any, Literal

from stablab.analysis.nearby import CLEARLY
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.errors import StablabError, unknown
from stablab.gate.baseline import Entry
from stablab.inputs.literals import number_or_nan
from stablab.outcome import Ruling, Status
from stablab.report import wording
from stablab.result import VERDICTS, Number, Row, Verdict, plain

_FAIL_ON = {"unstable": UNSTABLE, "inaccurate": INACCURATE}


@dataclass(frozen=True)
class Rules:
    fail_on: int = UNSTABLE
    max_ulp: float | None = None
    fail_if_worse: bool = False  # than the first target, instead of by a verdict alone

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Rules":
        """From Python values or the text of flags. None means the default."""
        fail_on = "unstable" if given.get("fail_on") is None else str(given["fail_on"])
        if fail_on.strip().lower() not in _FAIL_ON:
            raise unknown("verdict", fail_on, _FAIL_ON, " for --fail-on")
        if not isinstance(worse := given.get("fail_if_worse"), bool | None):
            raise StablabError(f"fail_if_worse must be true or false, not {worse!r}")
        return cls(_FAIL_ON[fail_on.strip().lower()], _limit(given.get("max_ulp")), bool(worse))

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

    def by_verdict(self, row: Row) -> Ruling:
        why = f"could not be judged: {'; '.join(row.where)}"
        return Ruling(
            self.status_of(row.verdict), why if row.verdict == "undecided" else row.verdict, row
        )

    def excess(self, row: Row) -> Number | None:
        """The largest error if it is over the limit, in two digits so that it seldom changes."""
        if self.max_ulp is None or float(row.max_ulp or 0) <= self.max_ulp:
            return None
        return plain(float(Context(2, ROUND_CEILING).create_decimal(str(row.max_ulp))))

    def with_limit(self, ruling: Ruling, before: Entry | None = None) -> Ruling:
        """An excess that a baseline knows passes until it doubles."""
        row = ruling.row
        error = float(row.max_ulp or 0)
        if self.max_ulp is None or error <= self.max_ulp or ruling.status == "failed":
            return ruling
        reason = f"an error of {error:g} ulps is over the limit of {self.max_ulp:g}"
        if before and (known := float(before.max_ulp or 0)) > self.max_ulp:
            if error < CLEARLY * known or error == known:
                return Ruling("known", reason, row) if ruling.status == "passed" else ruling
            reason += f"; the baseline has {known:g}"
        return Ruling("failed", reason, row)


def undefined_class(row: Row) -> Literal["deliberate", "unstated", "stated"] | None:
    """That of the row's undefined points which matters most."""
    if not (found := row.undefined_at):
        return None
    if found.stated:
        return "stated"
    return "unstated" if row.undefined_by_accident else "deliberate"


def with_undefined(ruling: Ruling, known: str | None, is_news: bool) -> Ruling:
    """Undefined points fail if the user stated their cause, or if `is_news` and none was `known`.

    `known` is their class in the baseline, or in the target that this one is compared with.
    """
    row, own = ruling.row, undefined_class(ruling.row)
    if not row.undefined_at:
        return ruling
    share, names = wording.undefined(row), ", ".join(row.undefined_at.arguments)
    reason = None
    if own == "stated" and known != "stated":
        reason = f"{share}, for values that you gave ({names})"
    elif own == "unstated" and is_news and known in (None, "deliberate"):
        reason = f"{share}, unlike the baseline"
    if reason and ruling.status != "failed":
        return Ruling("failed", f"{reason}. {wording.WAY_TO_ASSUME}", wording.at_undefined(row))
    if ruling.status == "passed":
        return Ruling("known" if known else "warning", share, row)
    return Ruling(ruling.status, f"{ruling.reason}; {share}", row)


def level_of(row: Row | Entry) -> int:
    return VERDICTS.index(row.verdict)


def _limit(value: Any) -> float | None:
    if value is None:
        return None
    number = number_or_nan(value)
    if not number >= 0:
        raise StablabError(f"max_ulp must be a number from 0 up, not {value!r}")
    return number
