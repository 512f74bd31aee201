"""What a gate decided, on the terminal and as plain text."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType

from stablab.report import terminal, wording
from stablab.report.text import text
from stablab.results.check import StudyCheck, overall, unchecked
from stablab.results.gate import NOTABLE, SIMULATED, WAY_TO_ASSUME, CheckResult
from stablab.results.result import Result
from stablab.results.rows import Row

_STYLES = {
    "passed": "green",
    "improved": "green",
    "known": "dim",
    "warning": "yellow",
    "undecided": "magenta",
    "failed": "bold red",
    "error": "bold red",
}
_MOST_LINES, _MOST_PROOFS = 12, 3


def one_line(name: str) -> str:
    return wording.printable(" ".join(name.split()))


def row_name(check: CheckResult, outcome: StudyCheck) -> str:
    """A row in words, such as "losses.py:focal float16 gradient logits"."""
    row, rows = check.row, [other.row for other in outcome.checks]
    return one_line(f"{row.target} {row.dtype} {wording.quantity(row, rows)}")


def counts(outcome: StudyCheck) -> str:
    """The statuses in words, such as "6 passed, 2 known"."""
    found = Counter[str](check.status for check in outcome.checks)
    names = {
        "warning": "warnings" if found["warning"] > 1 else "warning",
        "known": "no worse than the first target" if outcome.is_beside_first else "known",
    }
    words = ", ".join(f"{found[s]} {names.get(s, s)}" for s in _STYLES if s in found)
    return words if outcome.is_certified else f"{words} ({wording.NOT_CERTIFIED})"


def notable(outcome: StudyCheck) -> list[CheckResult]:
    """Leaving out the warnings that are merely a row's own verdict."""
    plain = ("inaccurate", SIMULATED)
    news = [
        r
        for r in outcome.having("warning")
        if r.reason.removeprefix(f"{r.row.verdict}, ") not in plain
    ]
    known = [
        r
        for r in outcome.having("known")
        if r in outcome.recorded or (r.row.undefined and not r.row.wrt)
    ]
    return outcome.having(*NOTABLE) + news + known


def gone(outcomes: Sequence[StudyCheck]) -> list[str]:
    """A sentence for each study of which the baseline has rows that this run left out."""
    return [
        one_line(f"in the baseline, but not checked: study {name!r}: {', '.join(rows)}")
        for name, rows in unchecked(outcomes).items()
    ]


def failures(result: Result, rows: Sequence[Row]) -> list[CheckResult]:
    """Those of these rows that the result's gate failed, if it has one."""
    rulings = result.gate.rulings if result.gate else []
    keys = {row.key for row in rows}
    return [x for x in rulings if x.status == "failed" and x.row.key in keys]


def chief_failures(outcome: StudyCheck) -> list[CheckResult]:
    """The worst failure of each target, a value's before a gradient's."""
    failed = [x for x in outcome.having("failed") if x.row.witness or not x.row.points]
    failed.sort(key=lambda check: wording.urgency(check.row), reverse=True)
    chief: dict[str, CheckResult] = {}
    for check in failed:
        chief.setdefault(check.row.target, check)
    return list(chief.values())[:_MOST_PROOFS]


def study(outcome: StudyCheck, with_notes: bool = True) -> Iterator[RenderableType]:
    status = outcome.status
    word = status.upper() if status in ("failed", "error") else status
    yield text(
        (f"{word:10}", _STYLES[status]),
        (one_line(outcome.name), "bold"),
        (f"   {counts(outcome)}".rstrip(), "dim"),
    )
    checks = notable(outcome)
    lines: list[tuple[str, str]] = [
        (r.status, f"{row_name(r, outcome)}: {r.reason}") for r in checks[:_MOST_LINES]
    ]
    if len(checks) > _MOST_LINES:
        lines.append(("more", f"--json lists the other {len(checks) - _MOST_LINES}"))
    if any(r.reason == f"unstable, {SIMULATED}" for r in outcome.checks):
        lines.append(("warning", f"a gradient is unstable, {SIMULATED}"))
    unsaid = not any(WAY_TO_ASSUME in r.reason for r in outcome.checks)
    real = (r.row for r in outcome.having("warning") if not r.row.simulated)
    if unsaid and any(row.undefined_by_accident for row in real):
        lines.append(("note", WAY_TO_ASSUME))
    if outcome.result and with_notes:
        lines += [("note", note) for note in outcome.result.notes]
    for label, words in lines:
        yield terminal.indented(
            terminal.labelled(label, _STYLES.get(label, "cyan"), one_line(words))
        )
    if outcome.result and with_notes:
        yield from map(terminal.indented, terminal.assumptions(outcome.result))
    for check in chief_failures(outcome):
        yield ""
        yield from terminal.failure(check.row, [r.row for r in outcome.checks])
        yield ""


def verdict(outcomes: Sequence[StudyCheck]) -> str:
    """One sentence on all the studies."""
    found = Counter[str](outcome.status for outcome in outcomes)
    phrases = {
        "failed": "failed",
        "error": "could not be run",
        "undecided": "could not be judged",
        "passed": "passed",
    }
    parts = [f"{found[s]} {phrase}" for s, phrase in phrases.items() if s in found]
    first, _, rest = ", ".join(parts).partition(" ")
    sentence = f"{first} {'study' if first == '1' else 'studies'} {rest}."
    if count := sum(not outcome.is_certified for outcome in outcomes):
        which = "It is" if len(outcomes) == 1 else f"{count} {'is' if count == 1 else 'are'}"
        sentence += f" {which} {wording.NOT_CERTIFIED}."
    return sentence


def closing(outcomes: Sequence[StudyCheck]) -> Iterator[RenderableType]:
    if not chief_failures(outcomes[-1]):  # which end in a blank line
        yield ""
    yield from _conclusion(outcomes)


def _conclusion(outcomes: Sequence[StudyCheck]) -> Iterator[RenderableType]:
    lines = gone(outcomes)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"--json lists {len(lines) - _MOST_LINES} more such studies"]
    yield from (terminal.labelled("warning", _STYLES["warning"], line) for line in lines)
    yield text((verdict(outcomes), _STYLES[overall(outcomes)]))
    if overall(outcomes) == "passed" and any(outcome.having("improved") for outcome in outcomes):
        yield text("Run with --update-baseline to keep the improvements.")


def of_scan(outcomes: Sequence[StudyCheck]) -> Iterator[RenderableType]:
    """A line for each function that does not pass, since a scan has shown the failures already."""
    yield ""
    faulty = [outcome for outcome in outcomes if outcome.status != "passed"]
    for outcome in faulty[: _MOST_LINES // 2]:
        checks = outcome.having("failed", "undecided")
        why = f"{row_name(checks[0], outcome)}: {checks[0].reason}" if checks else None
        words = why or f"{outcome.name}: {outcome.error}"
        yield terminal.labelled(outcome.status, _STYLES[outcome.status], one_line(words))
    yield from _conclusion(outcomes)


def proof(check: CheckResult, outcome: StudyCheck) -> str:
    """The witness, the blamed line and the command that repeats it, as plain text."""
    page = io.StringIO()
    console = Console(file=page, width=160, color_system=None, force_jupyter=False)
    terminal.emit(terminal.failure(check.row, [r.row for r in outcome.checks]), console)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
