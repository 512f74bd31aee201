"""The findings of many results, each with its evidence and its fix, in the order to act on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeAlias

from stablab.errors import ErrorKind
from stablab.formats import FORMATS
from stablab.ops import libraries
from stablab.plurals import counted
from stablab.report import findings, fix_words, hunt, wording
from stablab.report.audit import words
from stablab.report.findings import Finding, line_of, op_of
from stablab.report.fix_words import Outcome
from stablab.report.outdated import added_lines, is_outdated
from stablab.report.stable_form import STABLE, StableForm
from stablab.results.audit import Audit
from stablab.results.gate import CheckResult
from stablab.results.result import Fix, Result
from stablab.results.rows import Row

# Skipped functions that their callers stand for, or that have nothing numerical to measure.
_NO_NEED_TO_JUDGE: tuple[ErrorKind, ...] = ("private", "no-input", "no-output")


class Group(Enum):
    """How soon a finding needs attention, soonest first. Each has a heading and a remark."""

    GATE = "Failed the gate", ""
    TYPICAL = "At typical inputs", "They fail on ordinary or recorded values."
    PLAUSIBLE = "At plausible inputs", "They fail where a real run can drift."
    UNRANKED = "At inputs of unknown reach", "These results do not say how near the inputs are."
    EXTREME = "Only at extreme inputs", "These lie beyond where a run is likely to drift."
    WARNING = "Warnings", "Digits are lost, or a simulated gradient fails."
    OUTDATED = "In code that has changed", "The code has changed since. Measure it again."
    TEXTBOOK = "The catalogue's textbook forms", "They are there to show how an op fails."

    def __init__(self, heading: str, remark: str) -> None:
        self.heading, self.remark = heading, remark

    @property
    def is_pressing(self) -> bool:
        return self in (Group.GATE, Group.TYPICAL, Group.PLAUSIBLE, Group.UNRANKED)


@dataclass(frozen=True)
class Card:
    """A finding, with what every result says of it."""

    finding: Finding
    results: Sequence[Result]  # that of each of its rows
    checks: Sequence[CheckResult]  # a gate's, on its rows
    fixes: Sequence[Result]  # of `fix`, the verified ones first

    @property
    def row(self) -> Row:
        return self.finding.row

    @property
    def name(self) -> str:
        return self.row.target if op_of(self.row) else self.finding.name or self.row.target

    @property
    def place(self) -> str:
        """Its line, or the library's function that it is of; or else empty."""
        if op := op_of(self.row):
            return libraries.built_ins(op.name).get(self.finding.name, "")
        return self.finding.place if self.row.blame else ""

    @property
    def failed(self) -> list[CheckResult]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def headline(self) -> str:
        """A phrase such as "overflow in float16, bfloat16"."""
        formats = self.finding.formats
        if self.failed:
            formats = [x for x in FORMATS if any(own.row.dtype == x for own in self.failed)]
        where = "every format" if len(formats) == len(FORMATS) else ", ".join(formats)
        kind = self.finding.kind
        if self.failed and self.results[0].command == "compare":
            names = wording.short_names(row.target for row in self.results[0].results)[1]
            kind = f"worse than {next(iter(names.values()))}"
        elif self.failed and not findings.fails(self.row):
            kind = "fails"
        return f"{kind} in {where}" + (" (simulated gradient)" if self.row.simulated else "")

    @property
    def symptom(self) -> str:
        if self.failed and not findings.fails(self.row):
            return f"{wording.quantity(self.row, self.results[0].results)}: {self.failed[0].reason}"
        return self.finding.symptom

    @property
    def outcome(self) -> Outcome | None:
        """What the saved runs of `fix` came to for this finding, if there was one."""
        if not self.fixes:
            return None
        fix = self.fixes[0].fix
        return fix_words.outcome([self.row], fix) if isinstance(fix, Fix) else Outcome.NO_FIX

    @property
    def remedy(self) -> str:
        """Its outcome in a few words, with the formats that a fix is for if they are not all."""
        if not (outcome := self.outcome):
            return ""
        formats = dict.fromkeys(row.dtype for row in self.fixes[0].results)
        if outcome is Outcome.NO_FIX or formats.keys() >= {*self.finding.formats}:
            return outcome.value
        return f"{outcome.value} for {', '.join(formats)}"

    @property
    def formats_without_a_fix(self) -> list[str]:
        """Those of its formats in which no saved run of `fix` had its settings."""
        alike = (x for x in self.fixes if any(map(self._is_like, x.results)))
        tried = {row.dtype for result in alike for row in result.results}
        return [name for name in self.finding.formats if name not in tried]

    @property
    def fix_command(self) -> str | None:
        """The command that looks for a fix, unless it has been run or has no line to rewrite."""
        if op_of(self.row) or not (self.row.blame and self.formats_without_a_fix):
            return None
        return self.finding.fix_command

    @property
    def stable_form(self) -> StableForm | None:
        """What to use in place of one of the catalogue's forms, or of a library's."""
        op = op_of(self.row)
        return StableForm(op) if op and self.row.target != StableForm(op).target else None

    @property
    def safe_ranges(self) -> list[Row]:
        """For each format, a row with a hunt's safe range that holds at this one's settings."""
        ranged = (x for x in self.finding.rows if hunt.has_safe_range(x) and self._is_like(x))
        return [*{x.dtype: x for x in reversed([*ranged])}.values()][::-1]

    @property
    def alternatives(self) -> list[str]:
        """The targets that pass, in its formats, on the same inputs."""
        rows = [x for x in self.results[0].results if x.dtype in self.finding.formats]
        failing = {x.target for x in rows if x.verdict in ("unstable", "undecided")}
        others = dict.fromkeys(x.target for x in rows if x.target not in failing)
        return [*others] if self.row.verdict == "unstable" else []

    @property
    def is_known(self) -> bool:
        """Whether a gate saw it, and let it pass as no news."""
        return not self.failed and any(check.status == "known" for check in self.checks)

    @property
    def group(self) -> Group:
        row, op = self.row, op_of(self.row)
        if self.failed:
            return Group.GATE
        fixes = [result.fix for result in self.fixes if isinstance(result.fix, Fix)]
        if not op and is_outdated(row, fixes):
            return Group.OUTDATED
        if is_textbook(row):
            return Group.TEXTBOOK
        if not findings.fails(row):
            return Group.WARNING
        return Group[row.reach.upper()] if row.reach else Group.UNRANKED

    def _is_like(self, row: Row) -> bool:
        """Whether the row failed in the same function, with the same settings."""
        own, other = self.row.witness, row.witness
        if own is None or other is None:
            return False
        return (row.target, other.settings) == (self.row.target, own.settings)


@dataclass(frozen=True)
class AuditCard:
    """What goes wrong in one format of an audit."""

    audit: Audit
    answer: words.Answer

    @property
    def group(self) -> Group:
        """An audit runs on the model's own example inputs, which are typical."""
        verdict, gate = self.answer.chief and self.answer.chief.verdict, self.audit.gate
        if gate and gate.status == "failed" and verdict == self.audit.verdict:
            return Group.GATE
        return Group.TYPICAL if verdict == "unstable" else Group.WARNING


Groups: TypeAlias = dict[Group, list[Card | AuditCard]]


def is_textbook(row: Row) -> bool:
    """Whether it is of one of the catalogue's own forms, other than the stable one."""
    op, name = op_of(row), row.target.partition(":")[2]
    return op is not None and name in op.implementations and name != STABLE


def triage(results: Sequence[Result], audits: Sequence[Audit] = ()) -> Groups:
    """The groups that have findings, in order."""
    answers = (AuditCard(audit, x) for audit in audits for x in words.answers(audit) if x.chief)
    groups: Groups = {group: [] for group in Group}
    entries: list[Card | AuditCard] = [*_entries(results), *answers]
    for entry in entries:
        groups[entry.group].append(entry)
    return {group: own for group, own in groups.items() if own}


def headline(groups: Groups, documents: Sequence[Result | Audit]) -> str:
    """The answer, such as "3 findings to act on"."""
    if count := sum(len(own) for group, own in groups.items() if group.is_pressing):
        return f"{counted(count, 'finding')} to act on"
    verdicts = {row.verdict for document in documents for row in document.results}
    if verdicts <= {"undecided"}:
        return "Nothing could be judged"
    if Group.OUTDATED in groups:
        return "The code has changed: measure it again"
    skipped = [
        x for result in documents if isinstance(result, Result) for x in result.skipped or ()
    ]
    if count := sum(x.kind not in _NO_NEED_TO_JUDGE for x in skipped):
        return f"Nothing to act on, but {counted(count, 'function')} could not be judged"
    has_errors = any(isinstance(x, Result) and x.errors for x in documents)
    is_open = any(x.gate and x.gate.status != "passed" for x in documents)
    if "undecided" in verdicts or has_errors or is_open:
        return "Nothing to act on, but not all could be judged"
    if Group.EXTREME in groups:
        return "Nothing to act on, short of extreme inputs"
    if Group.TEXTBOOK in groups:
        return "Only textbook forms fail"
    return "No failures, only warnings" if groups else "Nothing to act on"


def _entries(results: Sequence[Result]) -> Iterator[Card]:
    # Of rows that are equally near, those that can be drawn come first.
    results = sorted(results, key=lambda result: not result.curves.error)
    origins, checks = {}, {}
    rows: list[Row] = []
    for result in results:
        for row, check in _with_checks(result):
            origins[id(row)], checks[id(row)] = result, check
            rows.append(row)

    def has_failed(row: Row) -> bool:
        return (check := checks[id(row)]) is not None and check.status == "failed"

    def order(row: Row) -> tuple[bool, bool, bool]:
        """A gate's failures first. In a comparison, the value says more than a gradient."""
        is_compared = has_failed(row) and origins[id(row)].command == "compare"
        return not has_failed(row), row.simulated, is_compared and bool(row.wrt)

    failing = [row for row in rows if findings.fails(row) or has_failed(row)]
    reported = {row.target for row in failing}, {line_of(row) for row in failing}
    warnings = [
        row
        for row in rows
        if row.witness and row.verdict in ("inaccurate", "unstable")
        if not row.is_large  # some of its elements always cancel
        if row.target not in reported[0] and line_of(row) not in reported[1]
        if not op_of(row) or origins[id(row)].command == "fix"
    ]
    fixes = [result for result in results if result.command == "fix" and result.verdict != "stable"]
    fixes.sort(key=lambda result: not isinstance(result.fix, Fix))
    for found in (*findings.by_line(failing), *findings.by_line(warnings)):
        own = sorted(found.rows, key=order)
        sources = [origins[id(row)] for row in own]
        yield Card(
            replace(found, rows=own, flags=findings.stated_flags(sources[0], own[0])),
            sources,
            [check for row in own if (check := checks[id(row)])],
            [result for result in fixes if _is_for(result, own)],
        )


def _with_checks(result: Result) -> Iterator[tuple[Row, CheckResult | None]]:
    """Each row with a gate's check of it. One that failed has the witness that the gate found."""
    studies = result.gate.studies or [] if result.gate else []
    if result.results and result.results[0].study:  # the gate is of several
        studies = [study for study in studies if study.name == result.name]
    checks = {x.row.key: x for study in studies for x in study.rulings}
    for row in result.results:
        check = checks.get(row.key)
        yield check.row if check and check.status == "failed" else row, check


def _is_for(result: Result, rows: Sequence[Row]) -> bool:
    """Whether a result of `fix` is of a finding's line, or of its function and format."""
    row = rows[0]
    if row.witness and row.witness.steps:  # a fix is for one step
        return False
    if line_of(row) in {line_of(own) for own in result.results if own.blame}:
        return True
    if row.blame and isinstance(result.fix, Fix) and row.blame[0].source in added_lines(result.fix):
        return False  # the finding is of the fixed function
    tried = {(own.target, own.dtype) for own in result.results}
    return any((row.target, own.dtype) in tried for own in rows)
