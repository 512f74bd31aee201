"""A fix on the terminal: the diff, the rules behind it, and the figures before and after."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from rich.console import Console, RenderableType
from rich.text import Text

from stablab.report import hunt, terminal, wording
from stablab.report.terminal import columns, emit, indented, show_notes, verdict
from stablab.report.text import text
from stablab.results.result import Fix, NoFix, Offer, Result
from stablab.results.rows import REACHES, Row
from stablab.storage import short_path

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def show(result: Result, console: Console) -> None:
    target = result.results[0].target
    if isinstance(result.fix, Fix):
        emit(_fixed(target, result.results, result.fix), console)
        if result.offer:
            emit(["", *_offered(result.offer)][:-1], console)
        emit(_undefined(result.fix.results), console)
        show_notes(result, console)
    elif result.verdict == "stable":
        formats = _listed(list(dict.fromkeys(row.dtype for row in result.results)))
        emit([text((target, "bold"), "  ", ("stable", "green"), f" in {formats}")], console)
        emit([text("A sweep and a hunt found nothing to fix.")], console)
        emit(_undefined(result.results), console)
        show_notes(result, console)
    else:
        why = result.no_fix or NoFix("nothing could be judged", out_of_time=False)
        emit([text((target, "bold"), "  ", ("no verified fix", "bold red"))], console)
        facts = columns(2)
        facts.add_row(text(("Why", "bold")), text(why.reason))
        facts.add_row(text(("Next", "bold")), text(_without_a_fix(result.results, why)))
        emit(["", facts, ""], console)
        if result.offer:
            emit(_offered(result.offer), console)
        others = [note for note in result.notes if note != why.note]
        hunt.show(replace(result, notes=others), console)


def _undefined(rows: Sequence[Row]) -> list[RenderableType]:
    lines = [*terminal.undefined(rows, wording.short_names(row.target for row in rows)[1])]
    return ["", *lines[:-1]] if lines else []


def _at_fault(rows: Sequence[Row]) -> str:
    """The verdict that a fix is to be rid of."""
    return "unstable" if any(row.verdict == "unstable" for row in rows) else "inaccurate"


def _without_a_fix(rows: Sequence[Row], why: NoFix) -> str:
    failing = [row for row in rows if row.verdict == _at_fault(rows)]
    if not failing:
        return "give a --range in which the function is defined"
    ranged = all(map(hunt.has_safe_range, failing))
    flags = "the --range that you need"
    if why.out_of_time:  # each format takes its share of the time
        several = len({row.dtype for row in rows}) > 1
        flags = f"a larger --budget, or only the {'--dtype and ' * several}--range that you need"
    return (
        f"{'keep the inputs in the safe range below, or ' * ranged}run fix again with {flags}. "
        "`stablab explain` shows each step, for a rewrite by hand"
    )


def _diff(diff: str) -> Iterator[Text]:
    for line in diff.removesuffix("\n").split("\n"):
        style = "bold" if line.startswith(("--- ", "+++ ")) else _DIFF_STYLES.get(line[:1], "")
        yield Text(wording.printable(line), style, no_wrap=True)


def _offered(offer: Offer) -> Iterator[RenderableType]:
    yield text(("An alternative that changes the function", "bold yellow"), ", never written")
    yield ""
    yield from _diff(offer.diff)
    yield ""
    effect = f"it {offer.change}. All {offer.failures} inputs tried that gave NaN or inf are finite"
    typical = "" if offer.bias is None else f"{offer.bias:+.2g} of the RMS on typical inputs; "
    bias = (
        f"{typical}values change at {offer.changed:.1%} of a sweep's inputs, by up to "
        f"{offer.largest_change:.2g}. Where it acts, no gradient passes through it"
    )
    facts = columns(2)
    facts.add_row(text(("Effect", "bold")), text(effect))
    facts.add_row(text(("Bias", "bold yellow")), text(bias))
    yield facts
    yield ""


def _nearest(rows: Sequence[Row]) -> int:
    """The nearest reach among the rows, as a place in REACHES."""
    return min(REACHES.index(row.reach) if row.reach else 0 for row in rows)


def _fixed(target: str, before: Sequence[Row], fix: Fix) -> Iterator[RenderableType]:
    left = [row for row in fix.results if row.verdict == _at_fault(before)]
    outcome = ("partly fixed", "bold yellow") if left else ("fixed", "bold green")
    faulty = [row for row in before if row.verdict == _at_fault(before)]
    if left and _nearest(left) > _nearest(faulty):
        outcome = f"fixed for {REACHES[_nearest(left) - 1]} inputs", "bold green"
    yield text((target, "bold"), "  ", outcome, " by widening" * fix.widened)
    yield ""
    yield from _diff(fix.diff)
    yield ""
    yield _figures(before, fix.results)
    yield text(("Numbers are the largest error in ulps, on the same inputs.", "dim"))
    yield ""
    facts = columns(2)
    facts.add_row(text(("Rules", "bold")), text("; ".join(fix.rules)))
    if fix.assumes:
        facts.add_row(text(("Assumes", "bold yellow")), text("; ".join(fix.assumes)))
    facts.add_row(text(("Verified", "bold")), text(_evidence(fix)))
    for row in left or [x for x in fix.results if x.verdict == "inaccurate"]:
        if row.witness:
            at = (f"{k} = {wording.values(x, row.dtype)}" for k, x in row.witness.inputs.items())
            reach = f" ({row.reach})" if row.reach else ""
            still = f"{row.dtype} {wording.quantity(row, before)}, at {', '.join(at)}{reach}"
            facts.add_row(text((row.verdict.capitalize(), "bold red")), text(still))
    if left:
        when = "" if fix.written else "with this change made, "
        advice = f"{when}`stablab hunt` with the same flags gives the range that is safe"
        facts.add_row(text(("Next", "bold")), text(advice))
    yield facts
    if fix.written:
        yield ""
        yield Text(wording.printable(f"Wrote {short_path(fix.written)}"), "dim", no_wrap=True)


def _figures(before: Sequence[Row], after: Sequence[Row]) -> RenderableType:
    table = columns(4, gap=3, fixed=0)
    table.add_row("", "", text(("before", "bold")), text(("after", "bold")))
    for old, new in zip(before, after, strict=True):
        label = wording.quantity(old, before) + " (simulated)" * old.simulated
        table.add_row(text(old.dtype), text(label), _cell(old), _cell(new))
    return indented(table)


def _cell(row: Row) -> Text:
    explained = row.verdict == "stable" and "ill-conditioned" in row.kinds
    return text(
        verdict(row.verdict),
        (f" {wording.worst_error(row)}{', ill-conditioned' * explained}", "dim"),
    )


def _evidence(fix: Fix) -> str:
    shapes = f", also at {fix.other_shapes} other shape{'s' * (fix.other_shapes > 1)}"
    others = _listed(fix.other_formats, "or") if fix.other_formats else ""
    formats = f", nor in a spot check of {others}" if others else ""
    return (
        f"the same exact function{shapes * bool(fix.other_shapes)}; better on "
        f"{fix.fresh_inputs:,} fresh inputs and under a hunt; worse on none of them, "
        f"nor at other signs, sizes and infinities{formats}"
    )


def _listed(words: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
