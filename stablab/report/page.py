"""Results as one self-contained HTML page."""

import base64
from collections.abc import Callable, Sequence

import jinja2
from joblib import Parallel, delayed

from stablab.report import overview, wording
from stablab.report.plots import pictures
from stablab.result import Result

_WORTH_WORKERS = 6  # results


def _encoded_pictures(result: Result) -> dict[str, str]:
    return {dtype: base64.b64encode(png).decode() for dtype, png in pictures(result)}


def render(results: Sequence[Result], progress: Callable[[float, str], None]) -> str:
    workers = Parallel(-1 if len(results) >= _WORTH_WORKERS else 1, return_as="generator")
    drawn = []
    for encoded in workers(delayed(_encoded_pictures)(result) for result in results):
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
    return environment.get_template("page.html").render(
        sections=list(zip(sections, drawn, strict=True)),
        formats=overview.formats_of(sections),
        versions={k: v for result in results for k, v in result.environment.items()},
        wording=wording,
    )
