"""`hunt` on the terminal: the grid, the safe ranges, then each failure at its simplest input."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import msgspec
from rich.console import Console, RenderableType

from stablab.formats import FORMATS, Format
from stablab.plurals import counted
from stablab.report import terminal, wording
from stablab.report.explain import distinct
from stablab.report.terminal import columns, indented
from stablab.report.text import text
from stablab.results.result import Result
from stablab.results.rows import Row

_MOST_FAILURES = 3


def show(result: Result, console: Console) -> None:
    terminal.emit(_parts(result.results), console)
    terminal.show_notes(result, console)


def _parts(rows: Sequence[Row]) -> Iterator[RenderableType]:
    cut_short = {row.dtype for row in rows if row.out_of_time}
    title, names = wording.short_names(row.target for row in rows)
    count = sum({row.dtype: row.points for row in rows}.values())
    judged = f"   {counted(count, 'input')} judged"
    yield text((title, "bold"), terminal.certification(rows), (judged, "dim"))
    yield ""
    yield from terminal.grid(rows, names)
    yield ""
    yield from terminal.undefined(rows, names)
    if any(row.safe_range for row in rows):
        yield from _safe_ranges(rows, names, cut_short)
    each = [
        msgspec.structs.replace(row, **msgspec.structs.asdict(example))
        for row in rows
        for example in row.failures or ()
    ]
    for row in distinct(each)[:_MOST_FAILURES]:
        yield from terminal.failure(row, rows)
        yield ""


def _safe_ranges(
    rows: Sequence[Row], names: dict[str, str], cut_short: Collection[str]
) -> Iterator[RenderableType]:
    ranged = [row for row in rows if has_safe_range(row)]
    all_unstable = {row.verdict for row in ranged} == {"unstable"}
    meaning = "where the verdict above does not occur"
    if all_unstable:
        meaning = "free of unstable inputs only: some may be inaccurate"
    yield text(("Safe range", "bold"), (f"   {meaning}", "dim"))
    for target, own in groupby(rows, lambda row: row.target):
        table = columns(3, fixed=2)
        for dtype, in_format in groupby(own, lambda row: row.dtype):
            for place, row in enumerate(in_format):
                label = wording.marked_quantity(row, rows, "*")
                proven = row.proven and has_safe_range(row) and row.verdict != "undecided"
                proof = ("  proven", "green") if proven else ""
                partly = row.verdict == "unstable" and has_safe_range(row) and not all_unstable
                cell = text(
                    safe_range(row), proof, ("  may be inaccurate" if partly else "", "dim")
                )
                if dtype in cut_short and not has_safe_range(row):
                    cell = text("unknown: time ran out")
                table.add_row(text(dtype * (place == 0)), text(label), cell)
        if len(names) > 1:
            yield text(f" {names[target]}")
        yield indented(table)
    legend = (
        "Proven: every value of the format was tried."
        if any(row.proven is True for row in ranged)
        else ""
    )
    if not all(row.proven for row in ranged):
        legend += " Other ranges were" if legend else "The ranges were"
        legend += " searched, not proven."
    yield ""
    if legend:
        yield text((legend, "dim"))
        yield ""


def has_safe_range(row: Row) -> bool:
    return bool(row.safe_range and all(row.safe_range.values()))


def safe_range(row: Row) -> str:
    """The safe range in words, such as "x ≤ 11.086". Arguments with one range share a phrase."""
    if not (row.safe_range and has_safe_range(row)):
        return "none found"
    sharing: dict[tuple[tuple[float, float], ...], list[str]] = {}
    for name, intervals in row.safe_range.items():
        sharing.setdefault(tuple((low, high) for low, high in intervals), []).append(name)
    fmt = FORMATS[row.dtype]
    return "; ".join(_phrase(", ".join(names), ends, fmt) for ends, names in sharing.items())


def _phrase(name: str, intervals: Sequence[tuple[float, float]], fmt: Format) -> str:
    if list(intervals) == [(-fmt.max, fmt.max)]:
        return f"any {name}"
    start = -fmt.max
    if list(intervals) == [(-high, -low) for low, high in reversed(intervals)]:
        name, start = ", ".join(f"|{one}|" for one in name.split(", ")), 0
        intervals = [(max(low, 0), high) for low, high in intervals if high > 0]

    def one(low: float, high: float) -> str:
        if low == start:
            return f"{name} ≤ {fmt.shortest(high)}"
        if high == fmt.max:
            return f"{name} ≥ {fmt.shortest(low)}"
        return f"{fmt.shortest(low)} ≤ {name} ≤ {fmt.shortest(high)}"

    return " or ".join(one(*ends) for ends in intervals)
