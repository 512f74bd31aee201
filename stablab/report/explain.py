"""`explain` on the terminal: the sentence, then the source with each step's values beside it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Console, RenderableType
from rich.text import Text

from stablab.report import terminal, wording
from stablab.report.terminal import columns, indented
from stablab.report.text import text
from stablab.results.result import Result
from stablab.results.rows import VERDICTS, Row, Step

_MOST_ROWS, _MOST_STEPS = 3, 24
_EXPRESSION, _NUMBER = 33, 14  # columns


def show(result: Result, console: Console) -> None:
    terminal.emit(_parts(result.results), console)
    terminal.show_notes(result, console)


def _parts(rows: Sequence[Row]) -> Iterator[RenderableType]:
    shown = distinct(rows)[:_MOST_ROWS]
    for row in shown:
        yield from _one(row, rows)
        yield ""
    names = wording.short_names(row.target for row in rows)[1]
    yield from terminal.undefined(rows, names)
    if len(rows) > len(shown):
        yield text(("All verdicts", "bold"))
        yield from terminal.grid(rows, names)


def distinct(rows: Sequence[Row]) -> list[Row]:
    """A row for each culprit of the worst verdict. What was really run comes first."""
    by_culprit: dict[object, Row] = {}
    for row in sorted(rows, key=lambda r: (-VERDICTS.index(r.verdict), r.quantity != "value")):
        first = next(iter(by_culprit.values()), row)
        if row.verdict == first.verdict and row.simulated == first.simulated:
            chief = [(b.file, b.line, b.columns, b.kind) for b in row.blame[:1]]
            by_culprit.setdefault(tuple(chief), row)
    return list(by_culprit.values())


def _one(row: Row, rows: Sequence[Row]) -> Iterator[RenderableType]:
    steps = row.steps or []
    yield terminal.headline(row, rows)
    if row.witness and (steps or row.verdict != "stable"):
        yield from terminal.witness(row)
        yield ""
    yield indented(text(row.explanation or ""))
    if steps:
        yield from _table(row, _excerpt(steps))
    marked = {(step.file, step.line, step.columns) for step in steps if step.kind}
    yield from terminal.blame([b for b in row.blame if (b.file, b.line, b.columns) not in marked])
    if row.verdict != "stable":
        yield from terminal.command(row)


def _excerpt(steps: Sequence[Step]) -> list[Step | None]:
    """A long function's steps nearest to a blamed one. None stands for some that are left out."""
    anchors = [n for n, step in enumerate(steps) if step.kind] + [len(steps) - 1]
    nearest = sorted(range(len(steps)), key=lambda n: min(abs(n - a) for a in anchors))
    kept = set(nearest[:_MOST_STEPS])
    return [
        step if n in kept else None for n, step in enumerate(steps) if n in kept or n + 1 in kept
    ]


def _cells(left: str, computed: str, exact: str, lost: str) -> str:
    return f"{left:{_EXPRESSION + 7}}{computed:>{_NUMBER}}{exact:>{_NUMBER}}{lost:>12}"


def _table(row: Row, steps: Sequence[Step | None]) -> Iterator[RenderableType]:
    details = [b for b in row.blame if b.detail not in (row.explanation or "")]
    section = line = None
    for is_step, group in groupby(steps, lambda step: step is not None):
        if not is_step:
            yield text(("       …", "dim"))
        for step in filter(None, group):
            if section != (section := (step.file, step.backward)):
                title = "the gradient, on its way back" if step.backward else step.file
                title = title if len(title) < _EXPRESSION + 4 else f"…{title[-_EXPRESSION - 2 :]}"
                yield ""
                yield text((_cells(f"  {title}", "computed", "exact", "digits lost"), "dim"))
            if line != (line := (section, step.line)) and step.source:
                yield _source(step)
            yield _values(step)
            own = [b for b in details if (b.line, b.columns) == (step.line, step.columns)]
            if step.kind:
                details = [b for b in details if b not in own]
                said = [b.detail for b in own if b.kind != "ill-conditioned"]
                note = columns(2, gap=1)
                note.add_row(text(("        ^", "bold red")), text("; ".join(said) or step.kind))
                yield note


def _source(step: Step) -> Text:
    line = text((f"{step.line:>5} ", "dim"), step.source)
    line.truncate(80, overflow="ellipsis")
    return line


def _number(decimal: str) -> str:
    """A number in at most 13 characters. An exact value may be far beyond float64's range."""
    if not decimal[-1].isdigit():
        return decimal
    if 1e-99 < abs(value := float(decimal)) < 1e99:
        return f"{value:.7g}"
    return wording.exact("0" if decimal == "-0.0" else decimal, 4)


def _values(step: Step) -> Text:
    expression = " ".join((step.source[slice(*step.columns)] if step.columns else "").split())
    if len(expression := expression or f"line {step.line}") >= _EXPRESSION:
        half = _EXPRESSION // 2 - 1
        expression = f"{expression[:half]}…{expression[-half:]}"
    lost = f"{step.digits_lost:.0f}" if isinstance(step.digits_lost, float) else step.digits_lost
    cells = _cells(
        f"      {'>' if step.kind else ' '} {expression}",
        _number(str(step.computed)),
        _number(step.exact),
        lost or "-",
    )
    return text((cells, "bold red" if step.kind else ""))
