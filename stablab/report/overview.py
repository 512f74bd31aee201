"""Many results as one grid of study × target × format, for the page and the index."""

from collections.abc import Sequence
from dataclasses import dataclass

from stablab.formats import FORMATS
from stablab.report import wording
from stablab.results.result import Result
from stablab.results.rows import Row, percent

MARKS = {"stable": "✓", "inaccurate": "~", "undecided": "?", "unstable": "✗"}


@dataclass(frozen=True)
class Cell:
    """One target in one format."""

    rows: list[Row]

    def worst(self, quantity: str | None = None) -> Row | None:
        rows = [row for row in self.rows if quantity in (None, row.quantity)]
        return max(rows, key=wording.urgency, default=None)

    @property
    def shown(self) -> list[Row]:
        """The worst of its values, then of its gradients."""
        return [row for quantity in ("value", "gradient") if (row := self.worst(quantity))]

    @property
    def remarks(self) -> list[str]:
        """A failure's kind, and the undefined share."""
        worst = self.worst()
        kinds = wording.faults(worst)[:1] if worst and worst.verdict == "unstable" else []
        return [*kinds, *filter(None, [self.undefined])]

    @property
    def undefined(self) -> str:
        """The undefined share, such as "54% undefined"; empty if there is none."""
        share = max(row.undefined_share for row in self.rows)
        return f"{percent(share)} undefined" if share else ""


@dataclass(frozen=True)
class Section:
    """One result."""

    anchor: str
    title: str
    result: Result
    formats: list[str]
    cells: dict[str, dict[str, Cell]]  # by the target's short name, then by format
    names: dict[str, str]  # each target's short name

    @property
    def is_comparison(self) -> bool:
        return self.result.command == "compare" or bool(self.result.curves.maps)

    def rows_in(self, dtype: str) -> list[Row]:
        return [row for row in self.result.results if row.dtype == dtype]


def sections(results: Sequence[Result]) -> list[Section]:
    found = []
    for number, result in enumerate(results):
        title, names = wording.short_names(row.target for row in result.results)
        cells: dict[str, dict[str, Cell]] = {name: {} for name in names.values()}
        for row in result.results:
            cells[names[row.target]].setdefault(row.dtype, Cell([])).rows.append(row)
        formats = [name for name in FORMATS if any(name in own for own in cells.values())]
        found.append(Section(f"s{number}", result.name or title, result, formats, cells, names))
    return found


def formats_of(found: Sequence[Section]) -> list[str]:
    return [name for name in FORMATS if any(name in section.formats for section in found)]
