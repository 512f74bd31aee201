"""A result in a notebook: a table of targets by formats, as on the terminal."""

from collections import Counter
from dataclasses import dataclass, field

import jinja2

from stablab.report import titles, wording
from stablab.report.audit import words
from stablab.results.audit import Audit
from stablab.results.gate import NOTABLE
from stablab.results.result import Result
from stablab.results.rows import VERDICTS, Row

_MOST_LINES, _MOST_NOTES = 60, 8


@dataclass
class _Table:
    """Cells by line and format, each a verdict and some words; and what is said around them."""

    title: str
    heads: tuple[str, str]
    lines: dict[tuple[str, str], dict[str, tuple[str, str]]] = field(default_factory=dict)
    sentences: list[str] = field(default_factory=list)
    code: str = ""


def table(result: Result | Audit) -> str:
    """The HTML that a notebook shows for a result."""
    found = _of_audit(result) if isinstance(result, Audit) else _of_result(result)
    lines = [*found.lines.items()]
    if len(lines) > _MOST_LINES:  # so that no failure is cut off while a pass is shown
        lines.sort(key=lambda line: -max(VERDICTS.index(x) for x, _ in line[1].values()))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablab.report", "templates"),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: wording.printable(str(value)),
    )
    return environment.get_template("notebook.html").render(
        table=found,
        gate=result.gate.status if result.gate else None,
        formats=dict.fromkeys(row.dtype for row in result.results),
        lines=lines[:_MOST_LINES],
        more=max(len(lines) - _MOST_LINES, 0),
        notes=result.notes[:_MOST_NOTES],
    )


def _of_result(result: Result) -> _Table:
    rows = result.results
    title, names = wording.short_names(row.target for row in rows)
    title = f"{result.command} {result.name or (title if len(title) < 80 else '')}"
    found = _Table(title + wording.certification(rows), ("target", "quantity"))
    groups: dict[tuple[str, object], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.target, row.study), []).append(row)
    uses = Counter(target for target, _ in groups)
    for (target, study), own in groups.items():
        name = f"{names[target]} ({study})" if uses[target] > 1 else names[target]
        for row in own:
            label = wording.marked_quantity(row, own)
            found.lines.setdefault((name, label), {})[row.dtype] = row.verdict, _cell(row)
    rulings = result.gate.rulings if result.gate else []
    for check in (x for x in rulings if x.status in NOTABLE):
        found.sentences.append(
            f"{check.status}: {check.row.target} in {check.row.dtype}: {check.reason}"
        )
    if failing := [
        row for row in rows if row.verdict in ("unstable", "inaccurate") and row.witness
    ]:
        row = titles.chief(failing)
        at = f"At {wording.inputs(row)}: {wording.outcome(row)}."
        found.sentences += [f"{names[row.target]}: {titles.finding(row)}. {at}"]
        found.sentences += [f"{x.file}:{x.line}: {x.detail}." for x in row.blame[:1]]
        found.code = row.blame[0].source if row.blame else ""
    if result.fix:
        found.sentences.append("A verified fix:")
        found.code = result.fix.diff
    if result.skipped:
        found.sentences.append(f"{len(result.skipped)} skipped: `skipped` has the reasons.")
    return found


def _cell(row: Row) -> str:
    if row.verdict == "stable":
        return "" if row.is_large or row.max_ulp is None else f"{wording.ulps(row.max_ulp)} ulps"
    near = f" ({row.reach})" if row.reach and row.points > 1 else ""
    return ": ".join([titles.fault(row), *row.where[:1]]) + near


def _of_audit(audit: Audit) -> _Table:
    found = _Table(f"audit {audit.name}", ("module", "type"))
    for row in audit.results:
        said = ", ".join(row.kinds)
        if row.mode == "quantised":
            said = f"worst product {words.decibels(words.least_sqnr(row))} dB"
        found.lines.setdefault((words.name(row), row.type), {})[row.dtype] = row.verdict, said
    for answer in words.answers(audit):
        found.sentences.append(f"{answer.dtype}: {answer.headline}.")
        found.sentences += [answer.kept] if answer.kept else []
        found.sentences += [x for pair in answer.advice for x in pair if x]
    found.sentences.append(words.reference(audit))
    return found
