"""Cells as numbers, in the notations that people and spreadsheets write."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array

SPREADSHEET_ERRORS = ("#n/a", "#num!", "#div/0!", "#value!", "#ref!", "#name?", "#null!")
SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d*)?", re.ASCII)

_MISSING = {"", "na", "n/a", "<na>", "null", "none", *SPREADSHEET_ERRORS}
_PLAIN = re.compile(r"[0-9eE.+-]*")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_WORD = re.compile(r"[+-]?(inf|infinity|nan)", re.I | re.ASCII)
_UNGROUPED = {  # by decimal mark
    mark: re.compile(rf"[+-]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?", re.I | re.ASCII)
    for mark in ".,"
}
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", re.ASCII),
}
_OTHER_MARK = {".": ",", ",": "."}
_NEGATIVE = re.compile(r"\((\d[\d.,' ’]*)\)|(\d[\d.,' ’]*)-")  # as accountants write them
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d{4}-\d\d|\d+:\d\d")
_ALMOST_A_NUMBER = re.compile(
    r"[\W_]*\d[\W\d_ej]*"  # 12%, $5, [1. 2.], (1+2j)
    r"|\W*\d+([.,]\d+ ?| )\w{1,3}"  # 1.5ms, 3 kg
    r"|[\w.]+\(\W*(\d|nan|inf).*\)",  # tensor(1.5)
    re.I,
)


@dataclass(slots=True)
class Line:
    number: int
    cells: list[str]


def is_number(cell: str) -> bool:
    return bool(_marks(cell)) or bool(_WORD.fullmatch(cell))


def is_whole(cell: str) -> bool:
    """Whether it is written as an integer: 3 is, and 3.0 is not."""
    return bool(_WHOLE.fullmatch(cell))


def is_fractional(cell: str) -> bool:
    """Whether it is a finite number that is written with a decimal mark or an exponent."""
    return not is_whole(cell) and bool(_marks(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or cell.lower() == "nan"


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def is_almost_a_number(cell: str) -> bool:
    """Text that holds a quantity, so that it must not be left out as a label or a title."""
    return bool(_ALMOST_A_NUMBER.fullmatch(cell)) and not _DATE_OR_TIME.match(cell)


def _simplified(cell: str) -> str:
    """The cell with a leading minus sign, and no blanks or apostrophes between thousands."""
    if negative := _NEGATIVE.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    return re.sub("[ '’]", "", cell) if SPACED_THOUSANDS.fullmatch(cell) else cell


def _marks(cell: str) -> str:
    """The decimal marks with which the cell is a number."""
    text = _simplified(cell)
    return "".join(m for m in ".," if _UNGROUPED[m].fullmatch(text) or _GROUPED[m].fullmatch(text))


def as_array(rows: Sequence[Line], separator: str | None) -> Array:
    """(rows, columns) of float64. A missing value is NaN."""
    notation = _Notation(rows, separator)
    table = np.empty((len(rows), len(rows[0].cells)))
    for place, row in enumerate(rows):
        table[place] = notation.numbers(row)
    return table


class _Notation:
    """How one table writes its numbers, as its unambiguous cells show."""

    def __init__(self, rows: Sequence[Line], separator: str | None) -> None:
        self._rows = rows
        self._marks = ["."] * len(rows[0].cells)
        self._has_thousands_points = False
        self._has_minus_sign: bool | None = None
        if any("," in cell for row in rows for cell in row.cells):
            shown = [_shown(row.cells[n] for row in rows) for n in range(len(self._marks))]
            usual = self._usual_mark("".join(shown), separator)
            # A column from another source may differ, if more than one of its cells says so.
            self._marks = [own[0] if len(own) > 1 == len(set(own)) else usual for own in shown]
            cells = (_simplified(cell) for row in rows for cell in row.cells if "." in cell)
            self._has_thousands_points = any(_marks(cell) == "," for cell in cells)

    def _usual_mark(self, shown: str, separator: str | None) -> str:
        if shown:
            return "," if "," in shown else "."
        doubtful = [
            (row.number, cell)
            for row in self._rows
            for cell in row.cells
            if "," in cell and is_number(cell)
        ]
        if separator == ";" or not doubtful:
            return ","
        raise _either_way(*doubtful[0], ",")

    def numbers(self, row: Line) -> list[float]:
        if "," not in self._marks and _PLAIN.fullmatch("".join(row.cells)):
            with suppress(ValueError):
                return list(map(float, row.cells))
        return [self._number(row.number, *x) for x in zip(row.cells, self._marks, strict=True)]

    def _number(self, line: int, cell: str, mark: str) -> float:
        if is_missing(cell):
            return np.nan
        if _WORD.fullmatch(cell):
            return float(cell)
        if not (marks := _marks(cell)):
            raise ValueError(
                f"line {line}: {cell[:40]!r} is not a number. Correct it, put # before a line "
                "that is no sample, or pick other columns as FILE:COLUMN,COLUMN"
            )
        other = _OTHER_MARK[mark]
        if mark not in marks:
            raise ValueError(
                f"line {line}: {cell!r} has a {other!r}, but other numbers have {mark!r} "
                "as their decimal mark. Write them all with a point"
            )
        if mark == "," and "." in cell and not self._has_thousands_points:
            raise _either_way(line, cell, ".")
        if cell.startswith("(") and self._uses_minus_sign():
            raise ValueError(
                f"line {line}: {cell!r} may be negative or not, since other numbers have a minus "
                f"sign. Write -{cell[1:-1]} or {cell[1:-1]}"
            )
        return float(_simplified(cell).replace(other, "").replace(",", "."))

    def _uses_minus_sign(self) -> bool:
        if self._has_minus_sign is None:
            self._has_minus_sign = any(x[:1] == "-" for row in self._rows for x in row.cells)
        return self._has_minus_sign


def _shown(cells: Iterable[str]) -> str:
    """The decimal mark of each cell that can have only one."""
    return "".join(marks for marks in map(_marks, cells) if len(marks) == 1)


def _either_way(line: int, cell: str, sign: str) -> ValueError:
    decimal = cell.replace(sign, _OTHER_MARK[sign])
    return ValueError(
        f"line {line}: the {'comma' if sign == ',' else 'point'} of {cell!r} may be a decimal one "
        f"or mark thousands. Write {decimal} or {cell.replace(sign, '')}"
    )
