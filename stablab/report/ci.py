"""What a gate decided, for CI systems: JUnit XML, Markdown and GitHub's annotations."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree as ET

from stablab.report import gate, wording
from stablab.report.ownership import FileKind
from stablab.report.wording import printable
from stablab.results.check import StudyCheck, overall, unchecked
from stablab.results.gate import CheckResult

JUNIT = FileKind("JUnit report", rb'<\?xml [^>]*>\s*<testsuites name="stablab"')
MARKDOWN = FileKind(
    "Markdown summary", rb"## Numerical stability: [a-z]+\s+[^#|]*\| Study \| Result \|"
)

_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_MOST_ROWS, _MOST_PROOFS = 60, 8  # a comment on a pull request holds 65,536 characters
_LEVELS = {"failed": "error", "undecided": "error", "warning": "warning", "improved": "notice"}


def junit(outcomes: Sequence[StudyCheck]) -> bytes:
    """A suite for each study and a case for each row. What could not be judged is an error."""

    def add(parent: ET.Element, tag: str, body: str = "", **attributes: str) -> ET.Element:
        element = ET.SubElement(parent, tag, {k: _for_xml(v) for k, v in attributes.items()})
        element.text = _for_xml(body) or None
        return element

    root = ET.Element("testsuites", name="stablab")
    for outcome in outcomes:
        suite = add(root, "testsuite", name=outcome.name, time=f"{outcome.seconds:.3f}")
        if not outcome.is_certified:
            add(add(suite, "properties"), "property", name="certified", value="false")
        if outcome.error is not None:
            case = add(suite, "testcase", classname=outcome.name, name="study")
            add(case, "error", outcome.error, message=gate.one_line(outcome.error))
        for check in outcome.checks:
            case = add(
                suite, "testcase", classname=outcome.name, name=gate.row_name(check, outcome)
            )
            reason = _reason(check)
            if check.status == "failed":
                add(case, "failure", gate.proof(check, outcome), message=reason)
            elif check.status == "undecided":
                add(case, "error", reason, message=reason)
            elif check.status != "passed" or not check.row.certified:
                add(case, "system-out", f"{check.status}: {reason}")
    for name, rows in unchecked(outcomes).items():
        suite = add(root, "testsuite", name=f"{name} (not checked)")
        for row in rows:
            case = add(suite, "testcase", classname=name, name=gate.one_line(row))
            add(case, "skipped", message="in the baseline, but not checked")
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    ET.indent(root)
    return ET.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _reason(check: CheckResult) -> str:
    return check.reason + wording.certification([check.row])


def _for_xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))


def markdown(outcomes: Sequence[StudyCheck]) -> bytes:
    lines = [f"## Numerical stability: {overall(outcomes)}", "", gate.verdict(outcomes), ""]
    by_urgency = sorted(outcomes, key=lambda outcome: outcome.status == "passed")
    lines += _table(
        ("Study", "Result", "Rows"),
        [(o.name, o.status, o.error or gate.counts(o)) for o in by_urgency],
    )
    checks = [(o, check) for o in by_urgency for check in gate.notable(o)]
    lines += _table(
        ("Study", "Row", "Result", "Why"),
        [(o.name, gate.row_name(r, o), r.status, _reason(r)) for o, r in checks],
    )
    lines += _table(
        ("In the baseline, but not checked", "Rows"),
        [(name, ", ".join(rows)) for name, rows in unchecked(outcomes).items()],
    )
    failures = [(o, check) for o in outcomes for check in gate.chief_failures(o)]
    for outcome, check in failures[:_MOST_PROOFS]:
        proof = gate.proof(check, outcome)
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", proof)))
        lines += [f"### {_for_markdown(outcome.name)}", "", f"{fence}text", proof, fence, ""]
    return "\n".join(lines).encode(errors="replace")


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    cells = [head, ["---"] * len(head), *([*map(_for_markdown, row)] for row in rows[:_MOST_ROWS])]
    rest = [f"And {len(rows) - _MOST_ROWS} more.", ""] if len(rows) > _MOST_ROWS else []
    return [*(f"| {' | '.join(row)} |" for row in cells), "", *rest]


def _for_markdown(text: str) -> str:
    return wording.markdown(text[:400])


def annotations(outcome: StudyCheck, workspace: Path) -> Iterator[str]:
    """Workflow commands, on the blamed line where that is in the repository."""

    def command(level: str, message: str, file: str | None, line: int | None = None) -> str:
        properties = {"title": f"stablab: {gate.one_line(outcome.name)}"}
        if file and (path := Path(file).resolve()).is_relative_to(workspace) and path.is_file():
            properties["file"] = path.relative_to(workspace).as_posix()
            properties |= {"line": str(line)} if line else {}
        listed = ",".join(f"{k}={_escaped(v, ':,')}" for k, v in properties.items())
        return f"::{level} {listed}::{_escaped(printable(message))}"

    if outcome.error is not None:
        yield command("error", outcome.error, outcome.file)
    if not outcome.is_certified:
        yield command(
            "notice", f"{wording.NOT_CERTIFIED}: {wording.WHY_NOT_CERTIFIED}", outcome.file
        )
    yield from (command("warning", line, outcome.file) for line in gate.gone([outcome]))
    chief = gate.chief_failures(outcome)  # GitHub shows only ten of each level
    for check in [*chief, *(r for r in gate.notable(outcome) if r.status != "failed")]:
        message = f"{gate.row_name(check, outcome)}: {_reason(check)}"
        if check.status == "failed":
            message += f"\n{gate.proof(check, outcome)}"
        blame = check.row.blame
        place = (blame[0].file, blame[0].line) if blame else (outcome.file, None)
        yield command(_LEVELS[check.status], message, *place)


def _escaped(text: str, also: str = "") -> str:
    signs = f"%\r\n{also}"
    return "".join(f"%{ord(sign):02X}" if sign in signs else sign for sign in text)
