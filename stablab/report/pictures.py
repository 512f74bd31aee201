"""The pictures of a result, as files' contents."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from stablab.report import error_maps, movements, plots
from stablab.report.audit import plot as ranges
from stablab.results.audit import Audit
from stablab.results.result import Result
from stablab.results.rows import Row

Kind: TypeAlias = Literal["png", "svg"]


def of(result: Result | Audit, kind: Kind = "png") -> Iterator[tuple[str, bytes]]:
    for drawer in [ranges] if isinstance(result, Audit) else [plots, error_maps, movements]:
        yield from drawer.pictures(result)


def of_finding(result: Result, row: Row, kind: Kind = "png") -> bytes | None:
    return dict(plots.pictures(result)).get(row.dtype)


def title(result: Result, row: Row) -> str:
    return f"{row.target} is {row.verdict} in {row.dtype}"
