"""Results as one self-contained HTML page."""

import base64
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import jinja2

from stablab.parallel.pool import Pool
from stablab.report import assumed, error_maps, findings, movements, overview, wording
from stablab.report.audit import plot, words
from stablab.report.ownership import FileKind
from stablab.report.plots import pictures
from stablab.results.audit import Audit
from stablab.results.result import Result

PAGE = FileKind("report", rb"<!doctype html>.{0,999}<title>stablab report</title>")
_WORTH_WORKERS = 6  # results


def _encoded_pictures(result: Result | Audit) -> dict[str, str]:
    if isinstance(result, Result) and result.command == "scan":
        return {}
    drawn = (
        plot.pictures(result)
        if isinstance(result, Audit)
        else chain(pictures(result), error_maps.pictures(result), movements.pictures(result))
    )
    return {dtype: base64.b64encode(png).decode() for dtype, png in drawn}


def render(
    results: Sequence[Result],
    progress: Callable[[float, str], None],
    audits: Sequence[Audit] = (),
    scans: Sequence[Result] = (),
) -> str:
    """A page of the results. Those of `scans` are among them, and lead it with their findings."""
    results = [result for result in results if result.results]
    answers: Iterable[dict[str, str]] = map(_encoded_pictures, results)
    if sum(bool(result.curves.error) for result in results) >= _WORTH_WORKERS:
        answers = Pool.local().map(_encoded_pictures, [(result,) for result in results])
    drawn = []
    for encoded in answers:
        drawn.append(encoded)
        progress(len(drawn) / len(results), "drawing plots")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stablab.report", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    sections = overview.sections(results)
    environments = [r.environment for r in results] + [audit.environment for audit in audits]
    return environment.get_template("page.html").render(
        sections=list(zip(sections, drawn, strict=True)),
        formats=overview.formats_of(sections),
        audits=[(audit, words.answers(audit), _encoded_pictures(audit)) for audit in audits],
        versions={k: v for own in environments for k, v in own.items()},
        scans=scans,
        findings=findings,
        assumed=assumed,
        words=words,
        wording=wording,
    )
