"""A study after the gate has checked it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stablab.errors import ErrorKind
from stablab.results.gate import CheckResult, Gate, GatedStudy, Status, worst_status
from stablab.results.result import Result


@dataclass(kw_only=True)
class StudyCheck:
    """One study's result, and the gate's decision on each of its rows."""

    name: str
    file: str | None = None
    result: Result | None = None
    checks: list[CheckResult] = field(default_factory=list)  # its rows', then the missing rows'
    recorded: list[CheckResult] = field(default_factory=list)  # those that entered the baseline
    error: str | None = None  # why there is no result
    error_kind: ErrorKind = "other"
    seconds: float = 0.0
    unchecked: dict[str, list[str]] = field(default_factory=dict)  # rows left out, by study
    is_beside_first: bool = False  # whether the first target stands in for a baseline

    @property
    def status(self) -> Status:
        return "error" if self.error is not None else overall(self.checks)

    @property
    def is_certified(self) -> bool:
        return all(row.certified for row in (self.result.results if self.result else ()))

    def having(self, *statuses: str) -> list[CheckResult]:
        return [check for status in statuses for check in self.checks if check.status == status]


def overall(parts: Iterable[CheckResult | StudyCheck]) -> Status:
    return worst_status(part.status for part in parts)


def unchecked(outcomes: Iterable[StudyCheck]) -> dict[str, list[str]]:
    return {name: rows for outcome in outcomes for name, rows in outcome.unchecked.items()}


def gate_of(outcomes: Sequence[StudyCheck]) -> Gate:
    studies = [
        GatedStudy(x.name, x.status, [check for check in x.checks if check.status != "passed"])
        for x in outcomes
    ]
    return Gate(overall(outcomes), studies, unchecked(outcomes))
