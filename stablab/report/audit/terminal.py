"""An audit on the terminal: the grid of runs, the modules that matter, and last the answer."""

from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.text import Text

from stablab.report import wording
from stablab.report.audit import words
from stablab.report.audit.words import Answer
from stablab.report.terminal import STYLES, blame, columns, emit, indented, labelled, verdict
from stablab.report.text import text
from stablab.results.audit import Audit, ModuleRow
from stablab.results.rows import VERDICTS

_SHOWN_ROWS, _SHOWN_OUTLIERS = 8, 3
_NEAR_OVERFLOW = 100  # headroom: a stable module with less is worth showing
_LONGEST_CODE = 400


def show(audit: Audit, console: Console) -> None:
    emit(_parts(audit), console)


def _headings(*names: str) -> list[Text]:
    return [text((name, "dim")) for name in names]


def _copyable(line: str) -> Text:
    return Text(f"    {wording.printable(line)}", "cyan", no_wrap=True)


def _parts(audit: Audit) -> Iterator[RenderableType]:
    count = len({row.module for row in audit.results})
    yield text((audit.name, "bold"), (f"   {count} module{'s' * (count != 1)}", "dim"))
    yield text((words.reference(audit), "dim"))
    yield ""
    if computed := [run for run in audit.runs if run.mode != "quantised"]:
        grid = columns(6, fixed=6)
        grid.add_row(*_headings("", "", "", "least headroom", "output error", "lost gradients"))
        for run in computed:
            grid.add_row(
                text((run.dtype, "bold")),
                text(run.mode),
                text(verdict(run.verdict)),
                text(words.times(min(map(words.headroom, run.results), default=None))),
                text(words.ending(run)),
                text(words.share(run.gradient_underflow)),
            )
        yield grid
    if stored := [run for run in audit.runs if run.mode == "quantised"]:
        grid = columns(4, fixed=4)
        grid.add_row(*_headings("", "", "output error", "layers that pass"))
        for run in stored:
            passed = f"{sum(row.verdict == 'stable' for row in run.results)} of {len(run.results)}"
            name, word = text((run.dtype, "bold")), text(verdict(run.verdict))
            grid.add_row(name, word, text(words.ending(run)), text(passed))
        yield grid
    answers = words.answers(audit)
    for answer in answers:
        yield from _layers(answer) if answer.is_quantised else _modules(answer)
    if audit.notes:
        yield ""
    yield from (labelled("note", "cyan", note) for note in audit.notes)
    for answer in sorted(answers, key=lambda a: VERDICTS.index(a.chief.verdict) if a.chief else 0):
        yield ""
        yield from _answer(answer)


def _modules(answer: Answer) -> Iterator[RenderableType]:
    notable = [
        r for r in answer.rows if r.verdict != "stable" or words.headroom(r) < _NEAR_OVERFLOW
    ]
    if not notable:
        return
    notable.sort(
        key=lambda r: (r is not answer.chief, -VERDICTS.index(r.verdict), words.headroom(r))
    )
    shown = {row.module for row in notable[:_SHOWN_ROWS]}
    table = columns(6, fixed=0)
    for column in table.columns[1:]:
        column.no_wrap = True
    table.add_row(
        text((answer.dtype, "bold")), *_headings("", "largest", "headroom", "NaN, inf", "error")
    )
    for row in (row for row in answer.rows if row.module in shown):
        table.add_row(
            text(f"  {words.name(row)}"),
            text(verdict(row.verdict)),
            text(words.number(row.max_abs)),
            text(words.times(row.headroom)),
            text(f"{row.nonfinite:,}"),
            text(words.number(row.local_error)),
        )
    yield ""
    yield table
    yield from _others([row for row in answer.rows if row.module not in shown])


def _layers(answer: Answer) -> Iterator[RenderableType]:
    """The worst layers of a storage format, which its rows begin with."""
    notable = [r for r in answer.rows if r.verdict != "stable" or r.outliers] or answer.rows[:1]
    shown = notable[:_SHOWN_ROWS]
    table = columns(6, fixed=0)
    for column in table.columns[1:]:
        column.no_wrap = True
    heads = _headings("", "SQNR dB", "backward", "clipped", "flushed")
    table.add_row(text((answer.dtype, "bold")), *heads)
    for row in shown:
        levels = map(words.decibels, (row.sqnr, row.gradient_sqnr))
        shares = (words.share(x or 0) for x in (row.saturated, row.flushed))
        name, word = text(f"  {words.name(row)}"), text(verdict(row.verdict))
        table.add_row(name, word, *map(text, (*levels, *shares)))
    yield ""
    yield table
    yield from _others([row for row in answer.rows if row not in shown])
    for row in [row for row in shown if row.outliers][:_SHOWN_OUTLIERS]:
        yield indented(text(f"Outlier channels of {words.name(row)}: {words.outliers(row)}"))
    yield indented(text((answer.recipe, "dim")))


def _others(rest: Sequence[ModuleRow]) -> Iterator[RenderableType]:
    if verdicts := [row.verdict for row in rest]:
        counts = [f"{verdicts.count(v)} {v}" for v in reversed(VERDICTS) if v in verdicts]
        yield text((f"  and {', '.join(counts)}", "dim"))


def _answer(answer: Answer) -> Iterator[RenderableType]:
    row = answer.chief
    yield text(
        (f"{answer.dtype}: ", "bold"), (answer.headline, STYLES[row.verdict if row else "stable"])
    )
    if row is not None:
        yield indented(text(answer.explanation))
        yield from blame(row.blame)
    if answer.command:
        yield ""
        yield text("  Examine it with certified truth:")
        yield _copyable(answer.command)
    if answer.loss_scale:
        yield ""
        yield indented(text(answer.loss_scale))
    for sentence, code in answer.advice:
        yield ""
        yield indented(text(sentence))
        if code and len(code) <= _LONGEST_CODE:
            yield _copyable(code)
