"""The errors of whole arrays on typical inputs, and which target is the most accurate."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType

from stablab.formats import FORMATS
from stablab.report import wording
from stablab.report.text import text
from stablab.results.rows import Number, Row

LEGEND = "Errors are relative, in the 2-norm; rtol and atol would pass allclose."
RATIO_LEGEND = "The ratio is to the first target's error, taken as at least eps/2."
_WIDTHS = 9, 7, 10, 9, 9


def ratio(row: Row, rows: Sequence[Row]) -> float | None:
    """A row's relative error over the first target's, which counts as at least eps/2."""
    own = row.dtype, row.wrt, row.output
    first = next(other for other in rows if (other.dtype, other.wrt, other.output) == own)
    if first is row or not all(isinstance(x.relative_error, float | str) for x in (first, row)):
        return None
    least = max(float(first.relative_error or 0), FORMATS[row.dtype].eps / 2)
    return float(row.relative_error or 0) / least if least < float("inf") else None


def figure(value: Number | None, sign: str = "") -> str:
    """A figure to two digits, such as 0.0031 or 4.2e-7."""
    if value is None:
        return "-"
    return f"{float(value):{sign if value else ''}.2g}".replace("e-0", "e-").replace("e+0", "e")


def ranking(rows: Sequence[Row], names: Mapping[str, str]) -> str:
    """The most accurate target in each format, such as "stable, in every format"."""
    winners: dict[str, list[str]] = {}
    for dtype in dict.fromkeys(row.dtype for row in rows):
        scores = {
            target: sorted(
                (wording.severity(r) for r in rows if (r.target, r.dtype) == (target, dtype)),
                reverse=True,
            )
            for target in dict.fromkeys(row.target for row in rows if row.dtype == dtype)
        }
        best = [names[target] for target, score in scores.items() if score == min(scores.values())]
        winners.setdefault(
            "a tie" if len(best) == len(scores) > 1 else " = ".join(best), []
        ).append(dtype)
    phrases = [f"{who} in {', '.join(dtypes)}" for who, dtypes in winners.items()]
    if len(winners) == 1 and len(next(iter(winners.values()))) > 1:
        phrases = [f"{next(iter(winners))}, in every format"]
    return "; ".join(phrases)


def is_measured(row: Row) -> bool:
    return isinstance(row.relative_error, float | str)


def cells(row: Row, rows: Sequence[Row]) -> list[str]:
    """A row's error, ratio, bias, rtol and atol."""
    times = ratio(row, rows)
    passing = (row.allclose.rtol, row.allclose.atol) if row.allclose else (None, None)
    return [
        figure(row.relative_error if isinstance(row.relative_error, float | str) else None),
        "" if times is None else f"{wording.ulps(times)}×",
        figure(row.bias if isinstance(row.bias, float) else None, "+"),
        *map(figure, passing),
    ]


def table(rows: Sequence[Row], names: Mapping[str, str]) -> Iterator[RenderableType]:
    """The terminal's table of typical errors, in the narrowest format, where they are largest."""
    if not (measured := [*filter(is_measured, rows)]):
        return
    dtype = min((row.dtype for row in measured), key=lambda name: FORMATS[name].precision)
    own = [row for row in rows if row.dtype == dtype]
    labels = [f"  {wording.quantity(row, rows)}" for row in own]
    first = min(max(*map(len, labels), 24), 80 - sum(_WIDTHS))

    def line(label: str, *cells: str) -> str:
        shown = (f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))
        return f"{label[:first]:{first}}" + "".join(shown)

    heads = "error", "ratio" if len(names) > 1 else "", "bias", "rtol", "atol"
    yield text((line(f"Typical, in {dtype}", *heads), "bold"))
    for place, (row, label) in enumerate(zip(own, labels, strict=True)):
        if len(names) > 1 and (not place or own[place - 1].target != row.target):
            yield text(f" {names[row.target]}")
        yield text(line(label, *cells(row, own)))
    yield text((LEGEND, "dim"))
    if len(names) > 1:
        yield text((RATIO_LEGEND, "dim"))
    yield ""
