"""Which lines of a sheet are samples, and which are titles and headers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from stablab.inputs.tables.cells import Sheet, cells_of
from stablab.inputs.tables.numerals import (
    Line,
    is_almost_a_number,
    is_fractional,
    is_missing,
    is_number,
    is_text,
    is_whole,
)


@dataclass
class TableBody:
    rows: list[Line]  # of equal width
    header: Line | None  # as wide
    titles: list[Line]  # the other lines above the rows
    repeated_headers: list[Line]
    header_is_comment: bool = False
    starts_like_a_header: bool = False

    def column(self, place: int) -> list[str]:
        return [row.cells[place] for row in self.rows]


def holds_labels(cells: Sequence[str]) -> bool:
    """Whether a column is names, dates or other text, rather than numbers that are miswritten."""
    if any(is_number(cell) and not is_missing(cell) for cell in cells):
        return False
    texts = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_almost_a_number, texts)) < len(texts)


def counting_step(cells: Sequence[str]) -> int | None:
    """The step by which a column of two or more integers rises, if it does so evenly."""
    if len(cells) < 2 or not all(is_whole(cell) and len(cell) < 20 for cell in cells):
        return None
    steps = {after - before for before, after in pairwise(map(int, cells))}
    return min(steps) if len(steps) == 1 and min(steps) > 0 else None


def body_of(sheet: Sheet, wanted: Sequence[str], picked: bool) -> TableBody:
    """A header that has a `wanted` name is preferred. With `picked`, the user says there is one."""
    lines = sheet.lines
    numeric = [line for line in lines if _has_number(line)]
    if not numeric:
        example = f": line {lines[-1].number} starts with {lines[-1].cells[0]!r}" if lines else ""
        raise ValueError(f"it holds no numbers{example[:80]}")
    typical = numeric[len(numeric) // 2].cells
    start = _first_sample(lines, typical)
    above, rows = lines[:start], lines[start:]
    width = max(_filled_width(row.cells) for row in rows)
    for line in above:  # a column without values counts if it has a name
        if len(line.cells) == len(rows[0].cells) and not _has_number(line):
            width = max(width, _filled_width(line.cells))
    for row in rows:
        del row.cells[width:]
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"line {row.number} has {len(row.cells)} cells, but line {rows[0].number} has "
                f"{len(rows[0].cells)}. Give them as many, or put # before a line that is no sample"
            )
    _refuse_doubtful_titles(above, rows, sheet.separator)

    body = TableBody(rows, None, above, [])
    named = _headers(above, body)
    # Under a header, only pandas' second level of names could be one too: both start with a gap.
    may_follow = not named or (width > 1 and not named[-1].cells[0] and not rows[0].cells[0])
    if may_follow and _is_numeric_header(body, wanted if picked else ()):
        body.header = rows.pop(0)
    elif named:
        body.header = _best(named, wanted)
    elif named := _headers(_comments_above(sheet, body), body):
        body.header, body.header_is_comment = _best(named, wanted), True
    if header := body.header:
        body.titles = [line for line in above if line.number != header.number]
        if not all(map(is_number, header.cells)):  # as appending with pandas repeats it
            body.repeated_headers = [row for row in rows if row.cells == header.cells]
            body.rows = [row for row in rows if row.cells != header.cells]
    if not body.rows:
        raise ValueError("it holds no numbers, but for its header")
    return body


def _has_number(line: Line) -> bool:
    return any(map(is_number, line.cells))


def _filled_width(cells: Sequence[str]) -> int:
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


def _counts_from_zero(cells: Sequence[str], length: int) -> bool:
    return length > 0 and list(cells) == [str(n) for n in range(length)]


def _first_sample(lines: Sequence[Line], typical: Sequence[str]) -> int:
    """The place of the first sample. `typical` is one from the middle of the table."""
    numeric = [n for n, cell in enumerate(typical) if is_number(cell)]
    has_labels = is_text(next(filter(None, typical)))
    filled = {line.number for line in lines} if has_labels else ()

    def names_columns(line: Line) -> bool:
        return all(n < len(line.cells) and is_text(line.cells[n]) for n in numeric)

    def may_be_title(line: Line, header_follows: bool) -> bool:
        """For a line with a number, such as `Layer 3` or `Seed,42`."""
        first, *rest = filter(None, line.cells)
        if not is_text(first) or is_almost_a_number(first):
            return False
        if header_follows:
            return not has_labels or len(rest) + 1 < sum(map(bool, typical))
        is_short_row = has_labels and not any(map(is_text, rest)) and line.number + 1 in filled
        return len(line.cells) != len(typical) and not is_short_row

    preamble = takewhile(lambda x: not _has_number(x) or may_be_title(x, True), lines)
    headers = (n for n, x in enumerate(preamble) if not _has_number(x) and names_columns(x))
    header = next((n for n in headers if _filled_width(lines[n].cells) <= len(typical)), None)
    start = 0 if header is None else header + 1
    while not _has_number(lines[start]) or (header is None and may_be_title(lines[start], False)):
        start += 1
    if not start and _counts_from_zero(lines[0].cells, len(typical) - 1):
        return 1  # pandas' header between blanks, where the index has no cell

    # The first samples may have no number at all, unlike a padded title such as `Report,,`.
    while start > (0 if header is None else header + 1):
        cells = lines[start - 1].cells
        if len(cells) != len(typical) or not all(is_missing(cells[n]) for n in numeric):
            break
        if header is None and any(cells) and not any(cells[n] for n in numeric):
            break
        start -= 1
    return start


def _refuse_doubtful_titles(
    above: Sequence[Line], rows: Sequence[Line], separator: str | None
) -> None:
    if not above or len(rows[0].cells) != 1:
        return
    number, title = above[-1].number, (separator or " ").join(above[-1].cells)
    if is_almost_a_number(title) or re.search(r"(^|\s)[+-]?\d+[.,]\d", title):
        raise ValueError(
            f"line {number}: {title[:40]!r} is neither a number nor a column's name. "
            "If it is a title, put # before it"
        )
    if " " in title and not rows[0].cells[0]:
        raise ValueError(
            f"line {rows[0].number} may be a missing value, or a blank row under a title. "
            "Write nan there, or delete it"
        )


def _comments_above(sheet: Sheet, body: TableBody) -> list[Line]:
    """The comments that could be a header, as `np.savetxt` writes it with any separator."""
    first, width, found = body.rows[0], len(body.rows[0].cells), []
    for number, comment in sheet.comments.items():
        if number < first.number and comment.lstrip().startswith("#"):
            text = comment.lstrip().lstrip("#")
            ways = (cells_of(text, s) for s in (sheet.separator or ",", ",", ";", None))
            cells = next((cells for cells in ways if _filled_width(cells) == width), [])
            names_a_gap = cells and cells[0] and not any(body.column(0))
            if cells and not names_a_gap and not any(map(is_number, cells)):
                found.append(Line(number, cells))
    return found


def _headers(above: Sequence[Line], body: TableBody) -> list[Line]:
    """The lines that have a name for each column, but perhaps for an index."""
    width, found = len(body.rows[0].cells), []
    for line in above:
        cells = line.cells
        if width > 1 and _has_number(line) and not _counts_from_zero(cells, width - 1):
            continue
        if width == 1:  # a name may have blanks in it
            cells = [" ".join(filter(None, cells))]
        elif len(cells) == width - 1 and all(cells) and line is above[-1]:
            first = body.column(0)  # R, and pandas' to_string, give the index no cell
            counts = first[0] in ("0", "1") and counting_step(first) == 1
            floats = any(is_fractional(cell) for row in body.rows for cell in row.cells[1:])
            if (counts and floats) or holds_labels(first) or _counts_from_zero(cells, width - 1):
                cells = ["", *cells]
            elif counts or (floats and all(map(is_whole, first))):
                raise ValueError(
                    f"line {line.number} may be a title, or a header that has no cell for an "
                    "index. Put # before a title, or a name for the index before a header"
                )
        if len(cells) >= width >= _filled_width(cells) and any(cells[width > 1 :]):
            found.append(Line(line.number, cells[:width]))
    return found


def _best(headers: Sequence[Line], wanted: Sequence[str]) -> Line:
    """The header, among rows of group names, names and units."""
    names = {name.casefold() for name in wanted}

    def merit(line: Line) -> tuple[bool, int, int]:
        words = {cell.casefold() for cell in line.cells if re.search(r"\w", cell)}
        return bool(words & names), len(words), line.number

    return max(headers, key=merit)


def _is_numeric_header(body: TableBody, picked: Sequence[str]) -> bool:
    """Whether the first row is a header with numbers in it, such as pandas' 0, 1, 2, …"""
    first, below = body.rows[0], TableBody(body.rows[1:], None, [], [])
    if not below.rows:
        return False
    places = [n for n, cell in enumerate(first.cells) if is_number(cell)]
    numbers = [first.cells[n] for n in places]
    from_zero = _counts_from_zero(numbers, len(numbers))
    counts = from_zero or counting_step(numbers) == 1
    if any(name in first.cells and (counts or is_text(name)) for name in picked):
        return True
    after_a_corner = (
        bool(places) and places[0] > 0 and all(map(is_number, first.cells[places[0] :]))
    )
    if after_a_corner and _heads_an_index(first, below.column(0), numbers, from_zero):
        return True
    if counts:
        columns = ([cell for cell in below.column(n) if not is_missing(cell)] for n in places)
        over_floats = any(cells and not any(map(is_whole, cells)) for cells in columns)
        if from_zero and over_floats:
            raise _header_or_sample(first, "counts from 0", "its 0 as 0.0")
        body.starts_like_a_header = from_zero or over_floats
    return False


def _heads_an_index(
    first: Line, index: Sequence[str], numbers: Sequence[str], from_zero: bool
) -> bool:
    """Whether the first row's first cell, which is no number, is the name or the gap above one."""
    if not any(index):
        return False
    if corner := first.cells[0]:
        is_name = is_text(corner) and not is_almost_a_number(corner)
        return from_zero and is_name and not holds_labels(index)
    if holds_labels(index) or (index[0] == "0" and counting_step(index) == 1):
        if all(map(is_whole, numbers)):
            return True
    elif not from_zero:
        return False
    elif not any(map(is_fractional, index)):
        return True
    raise _header_or_sample(first, "starts with an empty cell", "nan in that cell")


def _header_or_sample(line: Line, reason: str, edit: str) -> ValueError:
    return ValueError(
        f"line {line.number} {reason}, so it may be a header or a sample. Delete it if it is a "
        f"header, which pandas leaves out with header=False; else write {edit}"
    )
