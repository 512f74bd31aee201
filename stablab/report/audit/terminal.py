"""An audit on the terminal: the grid of runs, the modules that matter, and last the answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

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
_NOTABLE_LOSS = 0.01  # the share of operands clipped or flushed that is worth a column
_LONGEST_CODE = 400
_Figures: TypeAlias = dict[str, Callable[[ModuleRow], str]]  # by their columns' headings


def show(audit: Audit, console: Console) -> None:
    emit(_parts(audit, console.width), console)


def _headings(*names: str) -> list[Text]:
    return [text((name, "dim")) for name in names]


def _copyable(line: str) -> Text:
    return Text(f"    {wording.printable(line)}", "cyan", no_wrap=True)


def _parts(audit: Audit, width: int) -> Iterator[RenderableType]:
    count = len({x for run in audit.runs for x in (*run.kept, *(r.module for r in run.results))})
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
            passed += f", and {len(run.kept)} kept wide" * bool(run.kept)
            name, word = text((run.dtype, "bold")), text(verdict(run.verdict))
            grid.add_row(name, word, text(words.ending(run)), text(passed))
        yield grid
    answers = words.answers(audit)
    for answer in answers:
        yield from _layers(answer, width) if answer.is_quantised else _modules(answer, width)
    if notes := [*dict.fromkeys(x.kept for x in answers if x.kept), *audit.notes]:
        yield ""
    yield from (labelled("note", "cyan", note) for note in notes)
    for answer in sorted(answers, key=lambda a: VERDICTS.index(a.chief.verdict) if a.chief else 0):
        yield ""
        yield from _answer(answer)


def _modules(answer: Answer, width: int) -> Iterator[RenderableType]:
    notable = [
        r for r in answer.rows if r.verdict != "stable" or words.headroom(r) < _NEAR_OVERFLOW
    ]
    if not notable:
        return
    notable.sort(
        key=lambda r: (r is not answer.chief, -VERDICTS.index(r.verdict), words.headroom(r))
    )
    shown = {row.module for row in notable[:_SHOWN_ROWS]}
    figures: _Figures = {
        "largest": lambda row: words.number(row.max_abs),
        "headroom": lambda row: words.times(row.headroom),
        "NaN, inf": lambda row: f"{row.nonfinite:,}",
        "error": lambda row: words.number(row.local_error),
    }
    yield from _table(answer.dtype, [x for x in answer.rows if x.module in shown], figures, width)
    yield from _others([row for row in answer.rows if row.module not in shown])


def _layers(answer: Answer, width: int) -> Iterator[RenderableType]:
    """The worst layers of a storage format, which its rows begin with."""
    if not (shown := answer.rows[:_SHOWN_ROWS]):
        return
    figures: _Figures = {
        "forward": lambda row: words.decibels(row.product_sqnr),
        "backward": lambda row: words.decibels(row.gradient_sqnr),
    }
    if answer.has_shares:
        figures["share"] = words.error_share
    if any((row.saturated or 0) >= _NOTABLE_LOSS for row in shown):
        figures["clipped"] = lambda row: words.share(row.saturated or 0)
    if any((row.flushed or 0) >= _NOTABLE_LOSS for row in shown):
        figures["flushed"] = lambda row: words.share(row.flushed or 0)
    yield from _table(answer.dtype, shown, figures, width)
    yield from _others(rest := answer.rows[_SHOWN_ROWS:])
    noisiest = min(answer.rows, key=words.least_sqnr)
    if noisiest in rest:
        level = words.decibels(words.least_sqnr(noisiest))
        yield indented(text(f"The noisiest is {words.name(noisiest)}, at {level} dB."))
    outlying = [row for row in answer.rows if row.outliers]
    outlying.sort(key=lambda row: (row.verdict == "stable", words.least_sqnr(row)))
    for row in outlying[:_SHOWN_OUTLIERS]:
        yield indented(text(f"Outliers in {words.name(row)}: {words.outliers(row)}"))
    if more := outlying[_SHOWN_OUTLIERS:]:
        yield indented(text(f"--json has the outliers of {len(more)} more."))
    yield indented(text((f"{answer.order} {answer.recipe}", "dim")))


def _table(
    title: str, rows: Sequence[ModuleRow], figures: _Figures, width: int
) -> Iterator[RenderableType]:
    """A name that does not fit beside its figures gets a line of its own, and is never split."""
    names = [text((title, "bold")), *(text(f"  {words.name(row)}") for row in rows)]
    lines = [_headings("", *figures)]
    lines += [[text(verdict(x.verdict)), *(text(f(x)) for f in figures.values())] for x in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    room = width - sum(widths) - 2 * len(widths)
    first = max((x.cell_len for x in names if x.cell_len <= room), default=0)
    yield ""
    for name, cells in zip(names, lines, strict=True):
        line = name
        if name.cell_len > first:
            name.no_wrap = True
            yield name
            line = text()
        for cell, size in zip((line, *cells), (first, *widths), strict=True):
            cell.align("left", size)
        line = text("  ").join([line, *cells])
        line.rstrip()
        line.no_wrap = True
        yield line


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
        if code and (answer.chief is None or len(code) <= _LONGEST_CODE):
            yield _copyable(code)
