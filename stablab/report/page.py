"""Results as one self-contained HTML page: the answer, the findings, then all that was measured."""

from collections.abc import Callable, Sequence
from functools import cache

import jinja2
from markupsafe import Markup
from msgspec.structs import asdict, replace

from stablab.report import (
    accuracy,
    assumed,
    findings,
    fix_words,
    gaps,
    hunt,
    overview,
    page_pictures,
    triage,
    wording,
)
from stablab.report.audit import words
from stablab.report.ownership import FileKind
from stablab.results.audit import Audit
from stablab.results.result import Result, split_studies
from stablab.results.rows import Row

PAGE = FileKind("report", rb"<!doctype html>.{0,999}<title>stablab report</title>")


def render(
    documents: Sequence[Result | Audit],
    progress: Callable[[float, str], None] = lambda done, what: None,
) -> str:
    """The page of any commands' results."""
    audits = [x for x in documents if isinstance(x, Audit)]
    whole = [x for x in documents if isinstance(x, Result)]
    results = [study for x in whole for study in split_studies(x) if study.results]
    groups = triage.triage(results, audits)
    sections = overview.sections(results)
    return _template().render(
        headline=triage.headline(groups, documents),
        groups=groups,
        gated=[x for x in documents if x.gate],
        gaps=gaps.of(whole),
        scans=[x for x in whole if x.command == "scan"],
        audits=audits,
        sections=sections,
        formats=overview.formats_of(sections),
        pictures=page_pictures.draw(groups, results, audits, progress),
        versions={k: v for x in documents for k, v in x.environment.items()},
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablab.report", "templates"),
        autoescape=True,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {
        "accuracy": accuracy,
        "assumed": assumed,
        "findings": findings,
        "fix_words": fix_words,
        "hunt": hunt,
        "other_failures": _other_failures,
        "overview": overview,
        "triage": triage,
        "wording": wording,
        "words": words,
    }
    environment.tests |= {
        "audited": lambda entry: isinstance(entry, triage.AuditCard),
        "measured": accuracy.is_measured,
        "safely_ranged": lambda row: row.verdict != "stable" and hunt.has_safe_range(row),
    }
    return environment.get_template("page.html")


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value)) if is_text else value


def _other_failures(row: Row) -> list[Row]:
    """The other ways in which a hunt saw the row fail, each as a row."""
    return [replace(row, **asdict(x)) for x in row.failures or () if x.witness != row.witness]
