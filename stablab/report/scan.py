"""A scan on the terminal: its findings by reach, and then what passed and what was skipped."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from rich.console import RenderableType
from rich.padding import Padding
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
_LINES_OF_NAMES = 2  # for each list of functions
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
            yield _indented(_title(finding), 2)
            if place < in_full:
                yield _indented(text(finding.symptom), 4)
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
        yield _indented(text((_names(targets, width), "dim")), 2)
    groups = skipped_by_reason(result.skipped or ())
    if groups:
        yield text((f"Skipped {len(result.skipped or ())}:", "bold"))
    for reason, entries in list(groups.items())[:_MOST_REASONS]:
        names = _names([x.target for x in entries], width)
        yield _indented(text(f"{len(entries)} {reason}: ", (names, "dim")), 2)
        if entries[0].kind == "import":  # which often has one cause, and stops everything
            yield _indented(text(entries[0].reason.partition("\n")[0]), 4)
    if rest := sum(map(len, list(groups.values())[_MOST_REASONS:])):
        yield text(f"  {rest} for other reasons")
    yield from (terminal.labelled("note", "cyan", note) for note in general_notes(result))


def _title(finding: Finding) -> Text:
    formats = "every format" if len(finding.formats) == 4 else ", ".join(finding.formats)
    place = finding.place if len(finding.place) <= 34 else finding.place.rpartition("/")[2]
    style = terminal.STYLES[finding.row.verdict]
    name = f" {finding.name}" if finding.row.blame else ""
    kind, mark = (finding.kind, style), terminal.certification(finding.rows)
    return text(place, (name, "bold"), mark, "  ", kind, f" in {formats}")


def _names(targets: Sequence[str], width: int) -> str:
    """As many whole names as fill a few lines, and a count of the rest."""
    names = [split_target(x)[1] or x for x in targets]
    ends = accumulate(len(f"{name}, ") for name in names)
    count = max(sum(end <= _LINES_OF_NAMES * width for end in ends), 1)
    shown = ", ".join(names[:count])
    return f"{shown} and {len(names) - count} more" if names[count:] else shown


def _indented(line: Text, indent: int) -> Padding:
    """A line that wraps between words, and keeps its indent."""
    return Padding(line, (0, 0, 0, indent))
