"""A result on the terminal: the grid first, then where it breaks, then one failure in full.

Everything is built from `Text`, never from markup, so that users' names and source stay text.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stablab.formats import FORMATS
from stablab.plurals import counted
from stablab.report import accuracy, assumed, wording
from stablab.report.text import text
from stablab.results.gate import WAY_TO_ASSUME
from stablab.results.result import Result
from stablab.results.rows import Blame, Row, Verdict, percent

STYLES = {"stable": "green", "inaccurate": "yellow", "undecided": "magenta", "unstable": "bold red"}
_SHOWN_ELEMENTS = 8
_LONGEST_COMMAND = 400
_SOURCE_WIDTH, _LEAST_ROOM = 76, 30  # columns, for a line of source and for words beside carets


def verdict(word: Verdict) -> tuple[str, str]:
    return word.upper() if word == "unstable" else word, STYLES[word]


def certification(rows: Iterable[Row]) -> tuple[str, str]:
    return wording.certification(rows), "yellow"


def columns(count: int, gap: int = 2, fixed: int = 1) -> Table:
    """A borderless table whose first `fixed` columns never wrap."""
    table = Table.grid(padding=(0, gap, 0, 0))
    for place in range(count):
        table.add_column(no_wrap=place < fixed, overflow="fold")
    return table


def indented(item: RenderableType) -> Padding:
    return Padding(item, (0, 0, 0, 2), expand=False)


def labelled(label: str, style: str, words: str) -> Table:
    """Words that wrap beside their label."""
    table = columns(2, gap=1)
    table.add_row(text((f"{label}:", style)), text(words))
    return table


def show(result: Result, console: Console) -> None:
    one_target = len({row.target for row in result.results}) == 1
    parts = _one_input(result) if result.command == "eval" and one_target else _summary(result)
    emit(parts, console)
    show_notes(result, console)


def assumptions(result: Result) -> Iterator[RenderableType]:
    """What was assumed of the targets' arguments, which they all share."""
    for target in list(result.arguments or ())[:1]:
        if words := assumed.sentence(result, target):
            yield text((words, "dim"))


def show_notes(result: Result, console: Console) -> None:
    if wording.certification(result.results):
        emit([labelled(wording.NOT_CERTIFIED, "yellow", wording.WHY_NOT_CERTIFIED)], console)
    emit(assumptions(result), console)
    emit((labelled("note", "cyan", note) for note in result.notes), console)


def emit(parts: Iterable[RenderableType], console: Console) -> None:
    """Print without trailing spaces. Text marked `no_wrap`, such as a command, stays copyable."""
    for part in parts:
        if isinstance(part, Text) and part.no_wrap:
            console.print(part, soft_wrap=True)
            continue
        for segments in console.render_lines(part, pad=False):
            line = Text.assemble(*((s.text, s.style or "") for s in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def _summary(result: Result) -> Iterator[RenderableType]:
    rows = result.results
    title, names = wording.short_names(row.target for row in rows)
    *fewer, count = sorted({max(x.points for x in rows if x.dtype == row.dtype) for row in rows})
    counts = f"{fewer[0]:,} to " if fewer and fewer[0] < 0.9 * count else ""
    counts += counted(count, "input")
    yield text((title, "bold"), certification(rows), (f"   {counts} in each format", "dim"))
    yield ""
    yield from grid(rows, names)
    yield ""
    yield from undefined(rows, names)
    if result.command == "compare" or result.curves.maps:
        yield from accuracy.table(rows, names)
    if len(names) > 1:
        yield text(("Most accurate: ", "bold"), accuracy.ranking(rows, names))
        yield ""
    if failing := [row for row in rows if row.verdict != "stable"]:
        yield from _where_it_breaks(failing, rows, names)
        worst = max(failing, key=wording.urgency)
        if worst.verdict != "undecided":
            yield from failure(worst, rows)
            yield ""


def grid(rows: Sequence[Row], names: dict[str, str]) -> Iterator[RenderableType]:
    formats = [name for name in FORMATS if any(row.dtype == name for row in rows)]
    labels = {id(row): wording.marked_quantity(row, rows, "*") for row in rows}
    first = max(min(max(map(len, labels.values())) + 3, 80 - 16 * len(formats)), 13)
    yield text(" " * first, ("".join(f"{name:16}" for name in formats).rstrip(), "bold"))
    for target, own in groupby(rows, lambda row: row.target):
        if len(names) > 1:
            yield text((names[target], "bold"))
        cells: dict[str, dict[str, Row]] = {}
        for row in own:
            cells.setdefault(labels[id(row)], {})[row.dtype] = row
        for label, by_format in cells.items():
            if len(label) + 3 > first:
                label = label.replace("gradient", "grad", 1)
            if len(label) + 3 > first:
                yield text(f"  {label}")
                label = ""
            line = text(f"  {label}".ljust(first))
            for name in formats:
                cell = _cell(by_format[name]) if name in by_format else text("-")
                cell.pad_right(max(16 - len(cell), 1))
                line += cell
            line.rstrip()
            yield line
    legend = "Numbers are the largest error in ulps"
    if any(map(_is_explained, rows)):
        legend += "; ~ where rounding the inputs explains it"
    if any(row.is_large for row in rows):
        legend += ". Large arrays have none, since some of their elements always cancel"
    if all(row.is_large for row in rows):
        legend = "Large arrays are graded at the elements with the largest errors"
    yield ""
    yield text((f"{legend}.", "dim"))
    if any(row.simulated for row in rows):
        yield text(("* NumPy has no autograd: simulated with PyTorch's rules.", "dim"))


def _cell(row: Row) -> Text:
    error = "" if row.is_large and not row.nonfinite else wording.worst_error(row)
    return text(verdict(row.verdict), (f" ~{error}" if _is_explained(row) else f" {error}", "dim"))


def _is_explained(row: Row) -> bool:
    return row.verdict == "stable" and "ill-conditioned" in row.kinds and not row.is_large


def undefined(rows: Sequence[Row], names: dict[str, str]) -> Iterator[RenderableType]:
    """For each target, the share of inputs with no result, and one of them."""
    for target, group in groupby((row for row in rows if row.undefined), lambda row: row.target):
        own = list(group)
        own = [row for row in own if row.quantity == "value"] or own
        chief = max(own, key=lambda row: row.undefined_share)
        shares = {percent(row.undefined_share) for row in own}
        sentence = chief.describe_undefined()
        if chief.wrt:
            sentence = f"the gradient is {sentence}"
        if len(shares) > 1:
            sentence += f" in {chief.dtype}"
        lead = f"{names[target]}: {sentence[0]}" if len(names) > 1 else sentence[0].upper()
        yield text((lead + sentence[1:], "bold magenta"))
        if not (found := chief.undefined_at):
            continue
        table = columns(2, gap=1)
        table.add_row(text("at"), text(wording.inputs(chief.at_undefined())))
        yield indented(table)
        for entry in found.blame[:1]:
            yield indented(text((f"{entry.file}:{entry.line}", "dim"), f"  {entry.detail}"))
        if chief.undefined_by_accident and chief.points > 1:
            yield indented(text((WAY_TO_ASSUME, "dim")))
        yield ""


def _where_it_breaks(
    failing: Sequence[Row], rows: Sequence[Row], names: dict[str, str]
) -> Iterator[RenderableType]:
    """A line for each format's worst. With several targets, warnings get one line each."""
    yield text(("Where it breaks", "bold"))
    for target, group in groupby(failing, lambda row: row.target):
        table, warned = columns(4, fixed=3), len(names) == 1
        own, shown = list(group), []
        for _, in_format in groupby(own, lambda row: row.dtype):
            candidates = list(in_format)
            worst = max(candidates, key=lambda row: wording.urgency(row)[:2])
            other = [
                r for r in candidates if r.verdict == worst.verdict and r.quantity != worst.quantity
            ]
            differs = other and wording.faults(other[0])[:1] != wording.faults(worst)[:1]
            shown += [worst, *other[:1]] if differs else [worst]
        if not warned:
            shown = [row for row in shown if row.verdict != "inaccurate"] or shown[:1]
        for row in shown:
            kinds = ", ".join(wording.faults(row))
            reason = text((kinds or row.verdict, STYLES[row.verdict]), ": " if row.where else "")
            fits = len("; ".join(row.where[:2])) + len(reason) <= 47
            reason += text("; ".join(row.where[: 2 if fits else 1]))
            label, near = wording.quantity(row, rows).ljust(8), (row.reach or "").ljust(9)
            table.add_row(text(row.dtype.ljust(8)), text(label), text(near), reason)
        if len(names) > 1:
            yield text(f" {names[target]}")
        yield indented(table)
    yield ""


def headline(row: Row, rows: Sequence[Row]) -> Text:
    label = wording.marked_quantity(row, rows)
    faults = wording.witness_faults(row)
    kinds = ", ".join(faults if row.points == 1 else faults[:1])
    word, shown = verdict(row.verdict), row.witness
    # A gate's proof may be a NaN or an inf that the verdict excludes.
    if shown and row.points > 1 and shown.ulp[shown.index] is None and row.verdict != "undecided":
        undefined = shown.exact[shown.index] == "undefined"
        word = "UNDEFINED" if undefined else "OUT OF RANGE", STYLES["unstable"]
    return text(
        (row.target, "bold"),
        f"  {row.dtype}  {label}  ",
        word,
        certification([row]),
        f"  {kinds}".rstrip(),
    )


def failure(row: Row, rows: Sequence[Row]) -> Iterator[RenderableType]:
    """The witness, the line to blame, and the command that repeats it."""
    yield headline(row, rows)
    if row.witness is None:
        return
    yield from reach(row)
    yield from witness(row)
    yield from blame(row.blame)
    yield from command(row)


def reach(row: Row) -> Iterator[RenderableType]:
    if row.reach and row.points > 1:
        yield indented(text(wording.reach(row)))


def witness(row: Row) -> Iterator[RenderableType]:
    inputs = columns(2, gap=1)
    inputs.add_row(text("at"), text(wording.inputs(row)))
    yield indented(inputs)
    yield indented(text(wording.outcome(row)))


def command(row: Row) -> Iterator[RenderableType]:
    if row.reproduce is None:
        return
    yield ""
    if len(row.reproduce) > _LONGEST_COMMAND * (2 if row.witness and row.witness.files else 1):
        yield text(("  --json has the whole input, and the command that repeats it.", "dim"))
    else:
        yield Text(f"  {wording.printable(row.reproduce)}", "cyan", no_wrap=True)


def blame(entries: Sequence[Blame]) -> Iterator[RenderableType]:
    by_line: dict[tuple[str, int], list[Blame]] = {}
    for entry in entries[:3]:
        by_line.setdefault((entry.file, entry.line), []).append(entry)
    for (file, line), marks in by_line.items():
        yield ""
        yield text((f"  {file}:{line}", "dim"))
        yield from (Padding(part, (0, 0, 0, 4), expand=False) for part in _marked(marks))


def _marked(marks: Sequence[Blame]) -> Iterator[RenderableType]:
    """A line of source, and one row of carets for each expression, in the order that they run."""
    source = marks[0].source
    details: dict[tuple[int, int], list[str]] = {}
    for entry in marks:
        start, end = entry.columns or (0, 0)
        span = (start, end) if 0 <= start < min(end, len(source)) else (0, len(source))
        details.setdefault(span, []).append(entry.detail)
    # A line too long for the screen is cut to the part where the chief culprit is.
    start, end = next(iter(details))
    skipped = max(min(start - 1, end + 1 - _SOURCE_WIDTH), 0) if len(source) > _SOURCE_WIDTH else 0
    shown = text(f"…{source[skipped + 1 :]}" if skipped else source)
    shown.truncate(_SOURCE_WIDTH, overflow="ellipsis")
    if source:
        yield shown
    for start, end in sorted(details, key=lambda span: (span[1], -span[0])):
        said = text("; ".join(dict.fromkeys(details[start, end])))
        start, end = (min(max(place - skipped, 0), len(shown)) for place in (start, end))
        carets = text((" " * start + "^" * (end - start), "bold red"))
        room = _SOURCE_WIDTH - end - 1
        if start == end:
            yield said
        elif room >= len(said) or (len(details) > 1 and room >= _LEAST_ROOM):
            beside = columns(2, gap=1)
            beside.add_row(carets, said)
            yield beside
        else:
            yield from (carets, said)


def _one_input(result: Result) -> Iterator[RenderableType]:
    explained: set[tuple[str, int, str]] = set()
    for row in result.results:
        yield headline(row, result.results)
        if row.verdict == "undecided":
            yield indented(text("; ".join(row.where)))
        yield indented(_elements(row))
        causes = row.undefined_at.blame if row.undefined_at else []
        fresh = [b for b in (*row.blame, *causes) if (b.file, b.line, b.kind) not in explained]
        explained |= {(b.file, b.line, b.kind) for b in fresh}
        yield from blame(fresh)
        yield ""


def _elements(row: Row) -> Table:
    witness = row.witness
    assert witness is not None
    count = len(witness.computed)
    start = max(min(witness.index - _SHOWN_ELEMENTS // 2, count - _SHOWN_ELEMENTS), 0)
    table = columns(4)
    heads = "", "computed", wording.truth_name(row), "ulps"
    table.add_row(*(text((name, "dim")) for name in heads))
    for place in range(start, min(start + _SHOWN_ELEMENTS, count)):
        computed, error = witness.computed[place], witness.ulp[place]
        style = STYLES[row.verdict] if place == witness.index and row.verdict != "stable" else ""
        table.add_row(
            text(
                (
                    f"[{witness.elements[place] if witness.elements else place}]"
                    if count > 1
                    else "",
                    "dim",
                )
            ),
            text((wording.computed(computed, row.dtype), style)),
            text(wording.exact(witness.exact[place], 20)),
            text(("not judged" if error is None else wording.ulps(error), style)),
        )
    if count > _SHOWN_ELEMENTS:
        table.add_row(
            text("…"),
            text((f"{count} {'graded' if witness.elements else 'in all'}", "dim")),
            text(("--json lists them", "dim")),
        )
    return table
