"""The pictures of a result: which it has, and each as a figure or as a file's contents."""

from collections.abc import Callable, Iterator
from functools import partial

from matplotlib import rc_context

from stablab.errors import StablabError
from stablab.options.parsers import PlotFormat
from stablab.parallel.forks import map_forked
from stablab.report import error_maps, formats_plot, gate, movements, plots, titles
from stablab.report.audit import plot as ranges
from stablab.report.audit import quantised, words
from stablab.report.canvas import STYLE, Picture
from stablab.results.audit import Audit
from stablab.results.result import ErrorMap, Result
from stablab.results.rows import LOST_UPDATE, Row

_SHARP_DPI = 144  # for a page, which shows it at two thirds of that


def _drawers(result: Result | Audit) -> dict[str, Callable[[], Picture]]:
    """How to draw each picture, by its name."""
    if isinstance(result, Audit):
        return {
            x.dtype: partial(quantised.figure if x.is_quantised else ranges.figure, result.name, x)
            for x in words.answers(result)
            if x.rows
        }
    found: dict[str, Callable[[], Picture]] = {}
    curves = [k for k in plots.formats(result) if not error_maps.is_enough(result, k)]
    # It shows verdicts, which may be stable where a kernel fails on its relative error.
    would_mislead = not curves and gate.failures(result, result.results)
    if formats_plot.has_formats_to_compare(result) and not would_mislead:
        found["formats"] = partial(formats_plot.figure, result)
    found |= {k: partial(plots.of_format, result, k) for k in curves}
    maps: dict[str, list[ErrorMap]] = {}
    for own in result.curves.maps:
        maps.setdefault(f"{result.results[own.row].dtype}-map", []).append(own)
    found |= {name: partial(error_maps.figure, result, own) for name, own in maps.items()}
    if result.curves.movements:
        found["drift"] = partial(movements.figure, result, result.curves.movements)
    return found


def of(
    result: Result | Audit, kind: PlotFormat, most: int | None = None
) -> Iterator[tuple[str, bytes]]:
    """Each picture's name and its file's contents; or those of the first `most`."""
    drawers = _drawers(result)

    def encoded(name: str) -> tuple[str, bytes]:
        with rc_context(STYLE):
            return name, drawers[name]().encoded(kind)

    return map_forked(encoded, list(drawers)[:most])


def of_finding(result: Result, row: Row) -> bytes | None:
    """The small picture of one row as a PNG, if the result has curves for it."""
    if not (picture := _of_row(result, row)):
        return None
    picture.set_dpi(_SHARP_DPI)
    return picture.encoded("png")


def figure(result: Result | Audit, which: str | Row | None = None) -> Picture:
    """The picture of that name, or of that row; by default, that of the chief finding."""
    if isinstance(result, Result) and (
        isinstance(which, Row) or (not which and _is_joined(result))
    ):
        drawn = [result.results[x.row] for x in result.curves.error]
        if drawn and (picture := _of_row(result, which or titles.chief(drawn))):
            return picture
        raise StablabError("there is no picture of that: a scan keeps only those of its findings")
    if not (drawers := _drawers(result)):
        raise StablabError(f"this result of {result.command} has no picture. Those of sweeps have")
    name = which or next((k for k in _chief_names(result) if k in drawers), next(iter(drawers)))
    if isinstance(name, str) and name not in drawers and f"{name}-map" in drawers:
        name = f"{name}-map"
    if not isinstance(name, str) or name not in drawers:
        raise StablabError(f"there is no picture {name!r}. Choose from {', '.join(drawers)}")
    with rc_context(STYLE):
        return drawers[name]()


def _is_joined(result: Result) -> bool:
    return any(row.study for row in result.results)


def _chief_names(result: Result | Audit) -> list[str]:
    if isinstance(result, Audit):
        return [run.dtype for run in result.runs if run.verdict == result.verdict]
    row = titles.chief(result.results)
    names = ["drift"] if LOST_UPDATE in row.kinds else []
    if _is_in_the_map(row):
        names.append(f"{row.dtype}-map")
    return [*names, row.dtype, f"{row.dtype}-map"]


def _is_in_the_map(row: Row) -> bool:
    """Whether it matters more where in the array a row fails than at which inputs."""
    return row.is_large and row.reach in (None, "typical")


def _of_row(result: Result, row: Row) -> Picture | None:
    alike = [x for x in result.results if x.key == row.key]
    if not (own := [x for x in alike if x == row] or alike):
        return None
    moved = [x for x in result.curves.movements if result.results[x.row] is own[0]]
    maps = [x for x in result.curves.maps if result.results[x.row] is own[0]]
    with rc_context(STYLE):
        if moved and row.witness and row.witness.steps:
            return movements.figure(result, moved)
        if maps and _is_in_the_map(row):
            return error_maps.figure(result, maps)
        return plots.of_row(result, own[0])
