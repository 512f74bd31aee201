"""Which columns of a table an argument takes."""

import re
from collections.abc import Sequence

from stablab.errors import unknown
from stablab.inputs.tables.numerals import is_fractional, is_whole
from stablab.inputs.tables.rows import TableBody, counting_step, holds_labels

ALL_COLUMNS = "*"

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas' name for an index that it read back
_INDEX_NAME = re.compile(
    r"(.*[_ ])?(index|idx|id|row|step|epoch|iter(ation)?|date|timestamp)", re.I
)


def left_out(body: TableBody) -> dict[int, str]:
    """The columns that hold no samples, each with what it is."""
    width = len(body.rows[0].cells)
    names = body.header.cells if body.header else [""] * width
    first = next(n for n in range(width) if names[n] or any(row.cells[n] for row in body.rows))
    found = dict.fromkeys(range(first), "empty")
    # pandas gives its index no name, unless it has one and the columns are 0, 1, 2, …
    index = next((n for n in range(first, width) if not _UNNAMED.fullmatch(names[n])), first)
    if "0" in names and names[names.index("0") :] == [*map(str, range(width - names.index("0")))]:
        index = names.index("0")
    if all(names[index:]):
        found |= dict.fromkeys(range(first, index), "an index")
    if body.header or len(body.rows) > 1:
        others = (n for n in range(width) if n not in found)
        found |= {n: "labels" for n in others if holds_labels(body.column(n))}
    return found if len(found) < width else {}


def taken(
    body: TableBody, places: list[int], name: str, column: str | None, shared: bool
) -> list[int] | None:
    """The columns that argument `name` picks, or None for whole rows, which are at `places`."""
    names = body.header.cells if body.header else []
    whole_rows = f"'{name}=FILE:{ALL_COLUMNS}'"
    if column == ALL_COLUMNS:
        return None
    if column is not None:
        if not names:
            raise ValueError(f"it has no header, so no column is named {column!r}. Add one")
        wanted = [column] if _named(names, column) else [x.strip() for x in column.split(",")]
        for each in wanted:
            if not _named(names, each):
                raise ValueError(unknown("column", each, filter(None, names)))
        return [place for each in wanted for place in _named(names, each)]
    own = [n for n in _named(names, name) if shared or n in places]
    if own and (shared or own == places):
        return own
    if own:
        raise ValueError(
            f"one of its {len(places)} columns is named {name}. Write {name}=FILE:{name} for that "
            f"column, or {whole_rows} for whole rows"
        )
    if shared and names and (len(places) > 1 or not body.header_is_comment):
        raise ValueError(
            f"{unknown('column', name, filter(None, names))} Pick one as {name}=FILE:COLUMN"
        )
    if shared and len(places) > 1:
        raise ValueError(
            f"several arguments share it, but no header says which column is {name}. "
            f"Add one, or write {whole_rows} for whole rows"
        )
    if len(places) > 1 and (index := _possible_index(body, places)) is not None:
        others = [names[n] for n in places if names and n != index]
        rest = ",".join(others if len(others) < 5 else [*others[:2], "…"])
        without = f"pick the others as '{name}=FILE:{rest}'" if names else "delete it"
        raise ValueError(
            f"{label(body, index)} may be an index or numbers to test. If it is an index, "
            f"{without} (pandas leaves it out with index=False); else write {whole_rows}"
        )
    return None


def label(body: TableBody, place: int) -> str:
    name = body.header.cells[place] if body.header else ""
    return f"column {name[:40]!r}" if name else f"column {place + 1}"


def _named(names: Sequence[str], wanted: str) -> list[int]:
    exact = [n for n, name in enumerate(names) if name == wanted]
    return exact or [n for n, name in enumerate(names) if name.casefold() == wanted.casefold()]


def _possible_index(body: TableBody, places: Sequence[int]) -> int | None:
    """A column of integers that seems to number the rows: by its name, or as it comes first."""
    names = body.header.cells if body.header else []
    for place in places:
        if names and _INDEX_NAME.fullmatch(names[place]) and all(map(is_whole, body.column(place))):
            return place
    cells = body.column(0)
    if places[0] != 0 or (step := counting_step(cells)) is None:
        return None
    beside_floats = any(is_fractional(row.cells[n]) for row in body.rows for n in places[1:])
    if (cells[0], step) == ("0", 1):
        return 0 if beside_floats or len(cells) > 2 else None
    return 0 if names and beside_floats and (len(cells) > 2 or step == 1) else None
