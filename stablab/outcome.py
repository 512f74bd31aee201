"""What a gate decided."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from stablab.result import Result, Row

Status: TypeAlias = Literal[
    "passed", "known", "warning", "improved", "undecided", "failed", "error"
]
EXIT_CODES: dict[Status, int] = {
    "error": 2,
    "failed": 1,
    "undecided": 3,
}  # the first that applies wins
NOTABLE = ("failed", "undecided", "improved")
RECORDED = "; now recorded"
SIMULATED = "but simulated, so it gates only with --grad"


class Ruling(Struct):
    status: Status
    reason: str
    row: Row  # its witness is the input that proves the ruling


class Outcome(Struct, kw_only=True):
    """Of one study."""

    name: str
    file: str | None = None
    result: Result | None = None
    rulings: list[Ruling] = []  # one for each row of the result, then for each that it lacks
    error: str | None = None  # why there is no result
    seconds: float = 0.0
    unchecked: dict[str, list[str]] = {}  # by study, the baseline's rows that this run left out

    @property
    def status(self) -> Status:
        return "error" if self.error is not None else overall(self.rulings)

    def having(self, *statuses: str) -> list[Ruling]:
        return [ruling for status in statuses for ruling in self.rulings if ruling.status == status]


def gravest(statuses: Iterable[Status]) -> Status:
    found = set(statuses)
    return next((status for status in EXIT_CODES if status in found), "passed")


def overall(parts: Iterable[Ruling | Outcome]) -> Status:
    return gravest(part.status for part in parts)


def exit_code(outcomes: Iterable[Outcome]) -> int:
    return EXIT_CODES.get(overall(outcomes), 0)


def unchecked(outcomes: Iterable[Outcome]) -> dict[str, list[str]]:
    return {name: rows for outcome in outcomes for name, rows in outcome.unchecked.items()}


def gate_document(outcomes: list[Outcome]) -> dict[str, Any]:
    """What a gate adds to the result document. Rows that simply passed are left out."""
    studies = [
        {
            "name": outcome.name,
            "status": outcome.status,
            "rulings": msgspec.to_builtins([r for r in outcome.rulings if r.status != "passed"]),
        }
        for outcome in outcomes
    ]
    return {"status": overall(outcomes), "studies": studies, "unchecked": unchecked(outcomes)}
