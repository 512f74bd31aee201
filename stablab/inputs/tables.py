"""Tables of numbers in text, as people and spreadsheets save them.

Whatever could be read in two ways is a ValueError that names the line and the way out.
"""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stablab.errors import unknown
from stablab.formats import Array
from stablab.storage import decoded

ALL_COLUMNS = "*"

_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "#num!", "#div/0!"}
_NUMBER = re.compile(r"[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.I | re.ASCII)
_PLAIN = re.compile(r"[0-9eE.+-]*")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+,\d*"),
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_ONE_OR_TWO = re.compile(r"[+-]?\d+(,\d+(e[+-]?\d+)?|e[+-]?\d+)?", re.I)
_SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d*)?")
_LOOKALIKES = str.maketrans(
    {"−": "-", "–": "-", "∞": "inf", "\xa0": " ", "\u202f": " ", "\u2009": " "}
    | {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # full-width forms
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)
_SEPARATORS = ";\t|,"  # the comma is last, since it may be a decimal one
_LINES_TO_JUDGE_BY = 50


@dataclass(slots=True)
class Line:
    number: int
    cells: list[str]


def read(raw: bytes, name: str, column: str | None = None, shared: bool = False) -> Array:
    """(rows, columns) of float64. A missing value is NaN."""
    lines, separator = _lines(_text(raw))
    header, rows = _header_and_rows(lines)
    width = max(len(row.cells) for row in rows)
    for row in rows:
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"line {row.number} has {len(row.cells)} cells, "
                f"but line {rows[0].number} has {len(rows[0].cells)}"
            )
    names = (header + [""] * width)[:width] if header else []
    # Spreadsheets pad with empty columns, and pandas adds its index as one without a name.
    places = [n for n in range(width) if (names and names[n]) or any(row.cells[n] for row in rows)]
    places = [n for n in range(places[0], width) if not _holds_labels(rows, n)] or places
    if len(places) > 1 and names and not names[places[0]] and all(names[n] for n in places[1:]):
        places = places[1:]
    places = _picked(places, names, name, column, shared)
    for row in rows:
        row.cells = [row.cells[n] for n in places]
    mark = _decimal_mark(rows, separator)
    table = np.empty((len(rows), len(places)))
    for place, row in enumerate(rows):
        table[place] = _numbers(row, mark)
    return table


def _text(raw: bytes) -> str:
    try:
        text = decoded(raw)
    except UnicodeError:
        text = raw.decode("cp1252", errors="replace")  # only a title or a header can depend on it
    if "\0" in text:
        raise ValueError("it is not .npy, .npz, .safetensors or text")
    return text if text.isascii() and "\x1a" not in text else text.translate(_LOOKALIKES)


def _lines(text: str) -> tuple[list[Line], str | None]:
    """Those that hold something, in cells; and what separates those, if not blanks."""
    numbered = [
        (n, line) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()
    ]
    numbered = [(n, line) for n, line in numbered if not _is_comment(line)]
    if numbered and (declared := re.fullmatch(r'"?sep=(.)"?', numbered[0][1], re.I)):
        separator, numbered = declared[1], numbered[1:]
    else:
        separator = _separator(numbered)
    lines = []
    for number, line in numbered:
        try:
            cells = next(
                csv.reader(
                    [line if separator else " ".join(line.split())],
                    delimiter=separator or " ",
                    skipinitialspace=True,
                )
            )
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}") from error
        if any(cells := [cell.strip().strip("'") for cell in cells]):
            lines.append(Line(number, cells))
        elif line == '""' and lines:  # pandas, for NaN in a single column
            lines.append(Line(number, ["nan"]))
    return lines, separator


def _is_comment(line: str) -> bool:
    start = line.lstrip().lower()
    return start.startswith(("#", "```")) and not start.startswith((*_MISSING - {""},))


def _separator(numbered: list[tuple[int, str]]) -> str | None:
    unquoted = [(n, re.sub(r'"[^"]*"', "q", line).strip(" ")) for n, line in numbered]
    numeric = [(n, line) for n, line in unquoted if re.match(r"\W*(\d|nan|inf)", line, re.I)]
    sample = [line for _, line in (numeric or unquoted)[-_LINES_TO_JUDGE_BY:]]
    separator = next(
        (s for s in _SEPARATORS if 2 * sum(s in x for x in sample) > len(sample)), None
    )
    if separator == "\t" and all("\t" not in line.strip() for line in sample):
        return _separator([(n, line.strip()) for n, line in numbered])
    if separator != "," and (separator or not any("," in line for line in sample)):
        return separator
    if not numeric or not all(_ONE_OR_TWO.fullmatch(line) for _, line in numeric):
        return separator
    if any(re.search(r",0\d", line) for _, line in numeric):
        return None  # nobody writes the second of two columns as 05
    above = [line for n, line in unquoted if n < numeric[0][0]]
    if above and above[-1].count(",") == 1:
        return ","
    number, line = next(pair for pair in numeric if "," in pair[1])
    raise ValueError(
        f"line {number}: {line!r} may be two columns, or one number with a decimal comma. "
        "Add a first line sep=, for two columns, or sep=; for one"
    )


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _SPACED_THOUSANDS.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return not _is_number(cell) and cell.lower() not in _MISSING


def _header_and_rows(lines: list[Line]) -> tuple[list[str] | None, list[Line]]:
    """Titles come first, and the last of them may be a header."""
    numeric = [line for line in lines if any(map(_is_number, line.cells))]
    if not numeric:
        example = f": line {lines[-1].number} starts with {lines[-1].cells[0]!r}" if lines else ""
        raise ValueError(f"it holds no numbers{example}")
    typical = numeric[len(numeric) // 2].cells

    def is_title(line: Line) -> bool:
        filled = [cell for cell in line.cells if cell]
        if not _is_text(filled[0]) or re.match(r"[+-]?[.,]?\d[\d.,]*\S?$", filled[0]):
            return False
        return not any(map(_is_number, filled)) or len(filled) != sum(map(bool, typical))

    start = next((n for n, line in enumerate(lines) if not is_title(line)), 0)
    first, rest = lines[start], lines[start + 1 :]
    counting = [str(n) for n in range(len(first.cells))]
    if rest and len(counting) > 1 and first.cells == ["", *counting[:-1]]:
        return first.cells, rest  # pandas, with neither columns nor rows named
    whole = (cell.lstrip("+-").isdigit() for line in rest for cell in line.cells)
    if rest and len(counting) > 1 and first.cells == counting and not start and not any(whole):
        raise ValueError(
            f"line {first.number} counts from 0, so it may be a header or a sample. "
            "Delete it if it is a header; else write its 0 as 0.0"
        )
    above, rows = lines[start - 1].cells if start else [], lines[start:]
    width = _filled_width(max((row.cells for row in rows), key=_filled_width))
    if width == 1 and re.search(r"(^|\s)[+-]?\d+[.,]\d", title := " ".join(above)):
        raise ValueError(
            f"line {lines[start - 1].number}: {title[:40]!r} is neither a number nor a "
            "column's name. If it is a title, put # before it"
        )
    if len(above) == len(first.cells):
        width = max(width, _filled_width(above))
    for row in rows:
        del row.cells[width:]
    return above if len(above) >= width else None, rows


def _filled_width(cells: list[str]) -> int:
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


def _holds_labels(rows: list[Line], place: int) -> bool:
    cells = [row.cells[place] for row in rows if row.cells[place]]
    return len(cells) > 1 and all(cell[0].isalpha() and _is_text(cell) for cell in cells)


def _picked(
    places: list[int], names: list[str], name: str, column: str | None, shared: bool
) -> list[int]:
    if column == ALL_COLUMNS:
        return places
    wanted = name if column is None else column
    named = [n for n in places if names and names[n] == wanted]
    named = named or [n for n in places if names and names[n].casefold() == wanted.casefold()]
    if column is not None and not named:
        raise ValueError(unknown("column", column, filter(None, names)))
    if named and named != places and column is None and not shared:
        raise ValueError(
            f"one of its {len(places)} columns is named {name}. Write {name}=FILE:{name} for that "
            f"column, or '{name}=FILE:{ALL_COLUMNS}' for whole rows"
        )
    if shared and names and not named and column is None:
        raise ValueError(
            f"{unknown('column', name, filter(None, names))} Pick one as {name}=FILE:COLUMN"
        )
    return named or places


def _decimal_mark(rows: list[Line], separator: str | None) -> str:
    with_comma = [(row.number, cell) for row in rows for cell in row.cells if "," in cell]
    if any(not _GROUPED["."].fullmatch(cell) for _, cell in with_comma):
        return ","
    if not with_comma or any("." in cell for row in rows for cell in row.cells):
        return "."
    if not all(_EITHER_WAY.fullmatch(cell) for _, cell in with_comma):
        return "."
    if separator == ";":
        return ","
    number, cell = with_comma[0]
    raise ValueError(
        f"line {number}: the comma of {cell!r} may be a decimal one or mark thousands. "
        f"Write {cell.replace(',', '.')} or {cell.replace(',', '')}"
    )


def _numbers(row: Line, mark: str) -> list[float]:
    if mark == "." and _PLAIN.fullmatch("".join(row.cells)):
        with suppress(ValueError):
            return list(map(float, row.cells))
    return [_number(row.number, cell, mark) for cell in row.cells]


def _number(line: int, cell: str, mark: str) -> float:
    if cell.lower() in _MISSING:
        return np.nan
    text = re.sub("[ '’]", "", cell) if _SPACED_THOUSANDS.fullmatch(cell) else cell
    other = "," if mark == "." else "."
    if other in text and _NUMBER.fullmatch(text):
        if not _GROUPED[mark].fullmatch(text):
            raise ValueError(
                f"line {line}: {cell!r} has a {other!r}, but other numbers have {mark!r} "
                "as their decimal mark"
            )
        text = text.replace(other, "")
    if not _NUMBER.fullmatch(text) or text.count(mark) > 1:
        raise ValueError(f"line {line}: {cell[:40]!r} is not a number")
    return float(text.replace(",", "."))
