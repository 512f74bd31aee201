"""Which pictures a page holds. Their number is bounded, so that it stays small and quick."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

from stablab.parallel.pool import Pool
from stablab.report import titles
from stablab.report.triage import Card, Groups
from stablab.results.audit import Audit
from stablab.results.result import Result
from stablab.results.rows import Row

_MOST_FINDINGS = 60
_MOST_STUDIES = 12  # with all their pictures; beyond that, each has the one of all formats
_WORTH_WORKERS = 24  # findings and studies


@dataclass(frozen=True)
class InlinePicture:
    """A PNG in base 64, and what it shows."""

    encoded: str
    title: str


@dataclass(frozen=True)
class Pictures:
    """The pictures of a page."""

    drawn: dict[int, dict[str, InlinePicture]]  # by the id of an entry or a document, then by name
    is_abridged: bool

    def of(self, subject: Card | Result | Audit) -> dict[str, InlinePicture]:
        return self.drawn.get(id(subject), {})


def draw(
    groups: Groups,
    results: Sequence[Result],
    audits: Sequence[Audit],
    progress: Callable[[float, str], None],
) -> Pictures:
    """Draw the pictures of the first findings, and of the studies and audits."""
    entries = [x for own in groups.values() for x in own if isinstance(x, Card)]
    sources = {id(entry): own for entry in entries if (own := _with_curves(entry))}
    # A study that was joined with others keeps only the curves of its findings.
    studies = [x for x in results if _has_curves(x) and not x.results[0].study]
    are_few = len(studies) <= _MOST_STUDIES
    jobs: dict[int, tuple[Any, ...]] = {
        **{key: (_of_finding, own) for key, own in islice(sources.items(), _MOST_FINDINGS)},
        **{id(x): (_of_document, x, are_few or bool(x.curves.maps)) for x in studies},
        **{id(x): (_of_document, x, True) for x in audits},
    }
    answers: Iterable[dict[str, InlinePicture]] = starmap(_call, jobs.values())
    if len(jobs) >= _WORTH_WORKERS:
        answers = Pool.local().map(_call, [*jobs.values()])
    drawn = {}
    for key, answer in zip(jobs, answers, strict=True):
        drawn[key] = answer
        progress(len(drawn) / len(jobs), "drawing plots")
    return Pictures(drawn, not are_few or len(sources) > _MOST_FINDINGS)


def _has_curves(result: Result) -> bool:
    return bool(result.curves.error or result.curves.maps or result.curves.movements)


def _with_curves(entry: Card) -> list[tuple[Result, Row]]:
    return [x for x in zip(entry.results, entry.finding.rows, strict=True) if _has_curves(x[0])]


def _call(
    function: Callable[..., dict[str, InlinePicture]], *arguments: Any
) -> dict[str, InlinePicture]:
    return function(*arguments)


def _of_finding(sources: Sequence[tuple[Result, Row]]) -> dict[str, InlinePicture]:
    from stablab.report import pictures  # matplotlib is slow to import

    for result, row in sources:
        if png := pictures.of_finding(result, row):
            return {"finding": InlinePicture(_encoded(png), titles.finding(row))}
    return {}


def _of_document(document: Result | Audit, is_whole: bool) -> dict[str, InlinePicture]:
    from stablab.report import pictures

    drawn = pictures.of(document, "png", most=None if is_whole else 1)
    return {name: InlinePicture(_encoded(png), name) for name, png in drawn}


def _encoded(png: bytes) -> str:
    return base64.b64encode(png).decode()
