"""A fix on the terminal: the diff, the rules behind it, and the figures before and after."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace
from rich.console import Console, RenderableType
from rich.text import Text

from stablab.report import fix_words, hunt, terminal, wording
from stablab.report.terminal import columns, emit, indented, show_notes, verdict
from stablab.report.text import text
from stablab.results.result import Fix, Offer, Result
from stablab.results.rows import Row
from stablab.storage import short_path

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_TONES = {"plain": "bold", "caution": "bold yellow", "fault": "bold red"}


def show(result: Result, console: Console) -> None:
    target = result.results[0].target
    if isinstance(result.fix, Fix):
        emit(_fixed(target, result.results, result.fix), console)
        if result.offer:
            emit(["", *_offered(result.offer)][:-1], console)
        emit(_undefined(result.fix.results), console)
        show_notes(result, console)
    elif result.verdict == "stable":
        formats = wording.listed(list(dict.fromkeys(row.dtype for row in result.results)))
        emit([text((target, "bold"), "  ", ("stable", "green"), f" in {formats}")], console)
        emit([text("A sweep and a hunt found nothing to fix.")], console)
        emit(_undefined(result.results), console)
        show_notes(result, console)
    else:
        emit([text((target, "bold"), "  ", ("no verified fix", "bold red"))], console)
        emit(["", _facts(fix_words.without_a_fix(result)), ""], console)
        if result.offer:
            emit(_offered(result.offer), console)
        others = [x for x in result.notes if not (result.no_fix and x == result.no_fix.note)]
        hunt.show(replace(result, notes=others), console)


def _undefined(rows: Sequence[Row]) -> list[RenderableType]:
    lines = [*terminal.undefined(rows, wording.short_names(row.target for row in rows)[1])]
    return ["", *lines[:-1]] if lines else []


def _facts(facts: Iterable[fix_words.Fact]) -> RenderableType:
    table = columns(2)
    for fact in facts:
        table.add_row(text((fact.label, _TONES[fact.tone])), text(fact.words))
    return table


def _diff(diff: str) -> Iterator[Text]:
    for line in diff.removesuffix("\n").split("\n"):
        style = "bold" if line.startswith(("--- ", "+++ ")) else _DIFF_STYLES.get(line[:1], "")
        yield Text(wording.printable(line), style, no_wrap=True)


def _offered(offer: Offer) -> Iterator[RenderableType]:
    yield text((fix_words.OFFER, "bold yellow"), ", never written")
    yield ""
    yield from _diff(offer.diff)
    yield ""
    yield _facts(fix_words.of_offer(offer))
    yield ""


def _fixed(target: str, before: Sequence[Row], fix: Fix) -> Iterator[RenderableType]:
    is_partial = fix_words.outcome(before, fix) is fix_words.Outcome.PARTLY
    extent = fix_words.extent(before, fix), "bold yellow" if is_partial else "bold green"
    yield text((target, "bold"), "  ", extent, " by widening" if fix.widened else "")
    yield ""
    yield from _diff(fix.diff)
    yield ""
    yield _figures(before, fix.results)
    yield text((fix_words.FIGURES, "dim"))
    yield ""
    yield _facts(fix_words.facts(before, fix))
    if fix.written:
        yield ""
        yield Text(wording.printable(f"Wrote {short_path(fix.written)}"), "dim", no_wrap=True)


def _figures(before: Sequence[Row], after: Sequence[Row]) -> RenderableType:
    table = columns(4, gap=3, fixed=0)
    table.add_row("", "", text(("before", "bold")), text(("after", "bold")))
    for old, new in zip(before, after, strict=True):
        label = wording.marked_quantity(old, before)
        table.add_row(text(old.dtype), text(label), _cell(old), _cell(new))
    return indented(table)


def _cell(row: Row) -> Text:
    return text(verdict(row.verdict), (f" {fix_words.error(row)}", "dim"))
