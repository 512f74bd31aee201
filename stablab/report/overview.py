"""Many results as one grid of study × target × format, for the page and the index."""

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass

from stablab.formats import FORMATS
from stablab.report import wording
from stablab.results.result import Result
from stablab.results.rows import Row, percent


@dataclass(frozen=True)
class Cell:
    """One target in one format."""

    anchor: str
    rows: list[Row]

    def worst(self, quantity: str | None = None) -> Row | None:
        rows = [row for row in self.rows if quantity in (None, row.quantity)]
        return max(rows, key=wording.urgency, default=None)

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

    @property
    def outdated(self) -> bool:
        """Whether a blamed line is gone from its file, where that can be found from here."""
        blamed = {(entry.file, entry.source) for row in self.result.results for entry in row.blame}
        return any(_is_gone(source, file) for file, source in blamed)


def _is_gone(source: str, file: str) -> bool:
    if not (file.endswith(".py") and os.path.isfile(file)):
        return False
    linecache.checkcache(file)
    return source not in map(str.strip, linecache.getlines(file) or [source])


def sections(results: Sequence[Result]) -> list[Section]:
    found = []
    for number, result in enumerate(results):
        title, names = wording.short_names(row.target for row in result.results)
        cells: dict[str, dict[str, Cell]] = {name: {} for name in names.values()}
        for row in result.results:
            anchor = f"s{number}-{list(names).index(row.target)}-{row.dtype}"
            cells[names[row.target]].setdefault(row.dtype, Cell(anchor, [])).rows.append(row)
        formats = [name for name in FORMATS if any(name in own for own in cells.values())]
        found.append(Section(f"s{number}", result.name or title, result, formats, cells))
    return found


def formats_of(found: Sequence[Section]) -> list[str]:
    return [name for name in FORMATS if any(name in section.formats for section in found)]
