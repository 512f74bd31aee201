"""A scan on the terminal: its findings by reach, and then what passed and what was skipped."""

from collections.abc import Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from stablab.imports import split_target
from stablab.report import terminal, wording
from stablab.report.findings import (
    Finding,
    findings,
    general_notes,
    skipped_by_reason,
    tally,
    uncertified,
)
from stablab.report.text import text
from stablab.results.result import Result
from stablab.results.rows import Verdict

_IN_FULL, _MOST, _MOST_REASONS = 7, 16, 6
_LINES = 32  # for the findings: two each, and a third for as many as have room
_ONLY_RUN = ": not traced, so compared with their own float64 runs"
_HEADINGS = {
    "typical": ("At typical inputs", "bold red"),
    "plausible": ("At plausible inputs", "bold yellow"),
    "extreme": ("Only at extreme inputs", "bold"),
}


def lines(result: Result, mildest: Verdict, reused: int, width: int) -> Iterator[RenderableType]:
    found = findings(result, mildest)
    in_full = min(_IN_FULL, _LINES - 2 * len(found))
    for reach, group in groupby(enumerate(found[:_MOST]), lambda pair: pair[1].row.reach):
        yield text(_HEADINGS[reach or "extreme"])
        for place, finding in group:
            yield _cut(_title(finding), width)
            if place < in_full:
                yield _cut(text(f"    {finding.symptom}"), width)
            command = finding.fix_command or finding.command
            yield Text(f"    {wording.printable(command)}", "cyan", no_wrap=True)
    if len(found) > _MOST:
        yield text((f"  and {len(found) - _MOST} more lines, which the report has", "dim"))
    if any(finding.fix_command for finding in found):
        yield text(("With `explain` in place of `fix`, a command shows each step.", "dim"))
    elif found:
        yield ""
    yield text((tally(result), "bold"), (f" {reused} unchanged, and reused." * bool(reused), "dim"))
    if targets := uncertified(result):
        yield text((f"{len(targets)} of them {wording.NOT_CERTIFIED}", "yellow"), _ONLY_RUN)
        yield _cut(text(("  " + ", ".join(split_target(x)[1] for x in targets), "dim")), width)
    groups = skipped_by_reason(result.skipped or ())
    if groups:
        yield text((f"Skipped {len(result.skipped or ())}:", "bold"))
    for reason, entries in list(groups.items())[:_MOST_REASONS]:
        names = ", ".join(split_target(x.target)[1] or x.target for x in entries)
        yield _cut(text(f"  {len(entries)} {reason}: ", (names, "dim")), width)
    if rest := sum(map(len, list(groups.values())[_MOST_REASONS:])):
        yield text(f"  {rest} for other reasons")
    yield from (terminal.labelled("note", "cyan", note) for note in general_notes(result))


def _title(finding: Finding) -> Text:
    formats = "every format" if len(finding.formats) == 4 else ", ".join(finding.formats)
    place = finding.place if len(finding.place) <= 34 else finding.place.rpartition("/")[2]
    style = terminal.STYLES[finding.row.verdict]
    name = f" {finding.name}" if finding.row.blame else ""
    kind, mark = (finding.kind, style), terminal.certification(finding.rows)
    return text(f"  {place}", (name, "bold"), mark, "  ", kind, f" in {formats}")


def _cut(line: Text, width: int) -> Text:
    line.truncate(width, overflow="ellipsis")
    return line
