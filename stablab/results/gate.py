"""What a gate adds to a result document."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType

from stablab.results.rows import Row

Status: TypeAlias = Literal[
    "passed", "known", "warning", "improved", "undecided", "failed", "error"
]
EXIT_CODES: dict[Status, int] = {"error": 2, "failed": 1, "undecided": 3}  # the worst first
NOTABLE = ("failed", "undecided", "improved")
SIMULATED = "but simulated, so it gates only with --grad"
WAY_TO_ASSUME = "If such inputs never come, rule them out with --assume 'CONDITION'."


class CheckResult(Struct):
    """The gate's decision on one row."""

    status: Status
    reason: str
    row: Row  # its witness is the input that proves the status


class GatedStudy(Struct):
    """The gate's decision on one study."""

    name: str
    status: Status
    rulings: list[CheckResult]  # of the rows that did not simply pass


class Gate(Struct):
    """The gate's decision on a whole run. That of an audit has only a status."""

    status: Status
    studies: list[GatedStudy] | UnsetType = UNSET
    unchecked: dict[str, list[str]] | UnsetType = UNSET  # a baseline's rows that were left out

    @property
    def rulings(self) -> list[CheckResult]:
        """Those of all its studies."""
        return [x for study in self.studies or () for x in study.rulings]


def worst_status(statuses: Iterable[Status]) -> Status:
    found = set(statuses)
    return next((status for status in EXIT_CODES if status in found), "passed")
