"""Tables of numbers in text, as people, spreadsheets and libraries save them.

Whatever could be read in two ways is a ValueError that names the place and the way out, and
whatever is left out is told. The steps are `cells`, `rows`, `columns` and `numerals`.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from stablab.formats import Array
from stablab.inputs.tables import cells, columns, numerals, rows

_SUMMARY = re.compile(r"(grand )?(totals?|sum|all|mean|average):?", re.I)
_MOST_LISTED = 4


def read(
    raw: bytes,
    name: str,
    column: str | None = None,
    shared: bool = False,
    note: Callable[[str], None] = lambda _: None,
) -> Array:
    """(rows, columns) of float64, for argument `name`. A missing value is NaN.

    `column` picks some by name. With `shared`, other arguments come from the same table.
    """
    sheet, picked = cells.split(raw), column not in (None, columns.ALL_COLUMNS)
    body = rows.body_of(sheet, [column, *column.split(",")] if column else [name], picked)
    unused = columns.left_out(body)
    places = [n for n in range(len(body.rows[0].cells)) if n not in unused]
    own = columns.taken(body, places, name, column, shared)
    last = body.rows[-1]
    called_a_summary = any(_SUMMARY.fullmatch(last.cells[n]) for n in unused)
    for row in body.rows:
        row.cells = [row.cells[n] for n in own or places]
    table = numerals.as_array(body.rows, sheet.separator)
    summary = [last.number] if called_a_summary and _sums_up(table) else []

    header = [line.number for line in (body.header, *body.repeated_headers) if line]
    lines = {
        "above the table": [line.number for line in body.titles],
        "commented out": [n for n in sheet.comments if n not in header],
        "the header": header,
        "empty": sheet.empty_rows,
        "a total": summary,
    }
    parts = [f"{_lines(numbers)} ({what})" for what, numbers in lines.items() if numbers]
    if own is None:
        parts += [f"{columns.label(body, n)} ({what})" for n, what in sorted(unused.items())]
    if parts:
        note(f"left out {', '.join(parts)}")
    if body.starts_like_a_header:
        note(f"line {body.rows[0].number} is read as a sample. Delete it if it is a header")
    return table[:-1] if summary else table


def _sums_up(table: Array) -> bool:
    """Whether the last row holds the sums or the means of the others, wherever it has a number."""
    above, last = table[:-1], table[-1]
    given = ~np.isnan(last)
    if len(above) < 2 or not given.any():
        return False
    with np.errstate(all="ignore"):
        sums = np.nansum(above, axis=0)
        means = sums / np.sum(~np.isnan(above), axis=0)
        return any(np.allclose(x[given], last[given], rtol=1e-3, atol=0) for x in (sums, means))


def _lines(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    more = f" and {len(numbers) - _MOST_LISTED} more" if len(numbers) > _MOST_LISTED else ""
    return f"lines {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"
