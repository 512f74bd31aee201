"""From a file's bytes to lines of cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stablab.inputs.tables.numerals import SPACED_THOUSANDS, SPREADSHEET_ERRORS, Line
from stablab.storage import decode

_LOOKALIKES = str.maketrans(
    {"−": "-", "–": "-", "∞": "inf", "\xa0": " ", "\u202f": " ", "\u2009": " "}
    | {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # full-width forms
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)
_NO_BREAK_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}([\xa0\u202f\u2009]\d{3})+(?!\d)")
_ERRORS = "|".join(map(re.escape, SPREADSHEET_ERRORS))
_COMMENT = re.compile(rf"\s*(?!({_ERRORS})(\s|[,;|]|$))(#|```)", re.I)
_ONE_OR_TWO = re.compile(r"[+-]?\d+(,\d+(e[+-]?\d+)?|e[+-]?\d+)?", re.I)
_SEPARATORS = ";\t|,"  # the comma is last, since it may be a decimal one
_LINES_TO_JUDGE_BY = 50


@dataclass
class Sheet:
    separator: str | None  # None for blanks
    lines: list[Line] = field(default_factory=list)
    comments: dict[int, str] = field(default_factory=dict)  # by line number
    empty_rows: list[int] = field(default_factory=list)  # lines of nothing but separators


def split(raw: bytes) -> Sheet:
    if not raw:
        raise ValueError("it is empty, so it holds no numbers")
    numbered = [(n, x) for n, x in enumerate(re.split(r"\r\n|\r|\n", _text(raw)), 1) if x.strip()]
    comments = {n: line for n, line in numbered if _COMMENT.match(line)}
    others = [pair for pair in numbered if pair[0] not in comments]
    if others and (declared := re.fullmatch(r'"?sep=([^"])"?', others[0][1], re.I)):
        numbered.remove(others[0])
        sheet = Sheet(declared[1])
    else:
        sheet = Sheet(_separator(others, comments))
    remaining = iter(numbered)
    for number, line in remaining:
        if number in comments:
            sheet.comments[number] = line
        elif any(cells := _record(number, line, remaining, sheet.separator)) or line == '""':
            sheet.lines.append(Line(number, cells))  # "" is a single column's empty cell
        else:
            sheet.empty_rows.append(number)
    return sheet


def cells_of(line: str, separator: str | None) -> list[str]:
    """One line on its own, such as a comment. It has no cells if it is malformed."""
    try:
        return _record(0, line, iter(()), separator)
    except ValueError:
        return []


def _text(raw: bytes) -> str:
    text = decode(raw)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"it is not .npy, .npz, .safetensors or text: line {line} has a NUL byte. "
            "If it is text, save it as UTF-8 without that"
        )
    if text.isascii() and "\x1a" not in text:
        return text
    text = _NO_BREAK_THOUSANDS.sub(lambda found: re.sub(r"\D", "'", found[0]), text)
    return text.translate(_LOOKALIKES)


def _record(
    number: int, line: str, remaining: Iterator[tuple[int, str]], separator: str | None
) -> list[str]:
    """The cells that start on this line. A quoted cell may take lines from `remaining`."""
    taken: list[str] = []

    def lines(text: str | None) -> Iterator[str]:
        while text is not None:
            taken.append((text if separator else " ".join(text.split())) + "\n")
            yield taken[-1]
            text = next(remaining, (0, None))[1]

    try:
        cells = next(csv.reader(lines(line), delimiter=separator or " ", skipinitialspace=True))
        if len(taken) > 1:  # a stray quote must not swallow the rows after it
            next(csv.reader(taken, delimiter=separator or " ", skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}. Close or delete its quote") from error
    return [cell.strip().strip("'") for cell in cells]


def _separator(numbered: Sequence[tuple[int, str]], comments: dict[int, str]) -> str | None:
    """The first that most lines of numbers have, outside quotes; None for blanks."""
    unquoted = [(n, _without_quotes(line).strip(" ")) for n, line in numbered]
    numeric = [(n, line) for n, line in unquoted if re.match(r"\W*(\d|nan|inf)", line, re.I)]
    with_digits = [pair for pair in unquoted if re.search(r"\d", pair[1])]
    sample = [line for _, line in (numeric or with_digits or unquoted)[-_LINES_TO_JUDGE_BY:]]
    separator = next(
        (s for s in _SEPARATORS if 2 * sum(s in x for x in sample) > len(sample)), None
    )
    if separator == "\t" and all("\t" not in line.strip() for _, line in unquoted):
        return _separator([(n, line.strip()) for n, line in numbered], comments)
    if separator not in (",", None) or not any("," in line for line in sample):
        return separator
    first = (numeric or with_digits or unquoted)[0][0]
    above = [line for n, line in unquoted if n < first]
    above = above or [x for n, x in comments.items() if n < first and len(x.split()) < 3]
    header = above[-1] if above and not re.search(r",\s*\d", above[-1]) else ""
    if numeric and all(
        _ONE_OR_TWO.fullmatch(x) or SPACED_THOUSANDS.fullmatch(x) for _, x in numeric
    ):
        return _one_or_two_columns(numeric, header)
    with_comma = [word for line in sample for word in line.split() if "," in word]
    if "," in header or not all(map(_ONE_OR_TWO.fullmatch, with_comma)):
        return separator
    if len(with_comma) > len(sample) or header or separator is None:
        return None  # decimal commas between blanks
    raise ValueError(
        f"line {first}: its comma may be a separator or a decimal one. "
        "Add a first line sep=, for a separator, or write points"
    )


def _one_or_two_columns(numeric: Sequence[tuple[int, str]], header: str) -> str:
    """The separator for lines such as 1,5: a comma for two columns, or else one they lack."""
    two_names = header.count(",") == 1
    padded = any(re.search(r",0\d", line) for _, line in numeric)  # a second column is never 05
    if two_names != padded:
        return "," if two_names else "\t"
    number, line = next(pair for pair in numeric if "," in pair[1])
    raise ValueError(
        f"line {number}: {line!r} may be two columns, or one number with a decimal comma. "
        "Add a first line sep=, for two columns, or sep=; for one"
    )


def _without_quotes(line: str) -> str:
    """Each quoted cell becomes a word, which starts with a digit if the cell does."""
    if '"' not in line:
        return line
    return re.sub(r'"[^"]*"', lambda found: "0q" if re.match(r"\W*\d", found[0]) else "q", line)
