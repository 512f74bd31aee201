"""What a picture found, as its title."""

from collections.abc import Sequence
from pathlib import PurePath

from stablab.imports import split_target
from stablab.report import wording
from stablab.results.rows import VERDICTS, Region, Row

_KINDS = {
    "nan-gradient": "NaN gradient",
    "built-in": "error in a built-in",
    "ill-conditioned": "ill-conditioning",
}


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def chief(rows: Sequence[Row]) -> Row:
    """The row that the terminal shows in full; of stable ones, that with the largest error."""
    failing = [row for row in rows if row.verdict != "stable"]
    return max(failing, key=wording.urgency) if failing else max(rows, key=wording.severity)


def fault(row: Row) -> str:
    """The kind of a row's failure, or else its verdict."""
    return wording.listed([kind(x) for x in wording.faults(row)[:2]]) or row.verdict


def kind(name: str) -> str:
    return _KINDS.get(name, name.replace("-", " "))


def fault_in(row: Row, region: Region | None) -> str:
    """The kind of a row's failure in one of its regions, as far as it is known."""
    if not (region and row.regions) or region is row.regions[0]:
        return fault(row)
    return fault(row) if len({*row.kinds} - {"ill-conditioned"}) == 1 else row.verdict


def finding(row: Row) -> str:
    """A title such as "Overflow in float16: x ≥ 11.09", in the terminal's words."""
    lead = f"{capital(fault(row))} in {row.dtype}{wording.certification([row])}"
    if row.verdict != "stable":
        return ": ".join([lead, *row.where[:1]])
    if row.is_large or row.max_ulp is None:
        return lead
    if "ill-conditioned" in row.kinds:
        return f"{lead}: rounding the inputs explains the largest errors"
    return f"{lead}: the largest error is {wording.ulps(row.max_ulp)} ulps"


def detail(row: Row, rows: Sequence[Row]) -> str:
    """A sentence on which quantity it is, how near, and which line is to blame."""
    near = f" at {row.reach} inputs" if row.reach else ""
    words = f"The {quantity(row, rows)} is {row.verdict}{near}."
    for entry in row.blame[:1] if row.kinds_where == row.kinds else ():
        source = entry.source[slice(*entry.columns or (None,))]
        words += f"  {PurePath(entry.file).name}:{entry.line}:  {source}"
    return words


def quantity(row: Row, rows: Sequence[Row]) -> str:
    return wording.quantity(row, rows).replace("gradient ", "gradient for ")


def name(target: str) -> str:
    """A target without its file."""
    place, own = split_target(target)
    return own if own and place.endswith(".py") else target


def across_formats(rows: Sequence[Row]) -> str:
    """Such as "unstable in float16, stable in float32 and float64", of one row for each format."""
    groups = {x: [row.dtype for row in rows if row.verdict == x] for x in reversed(VERDICTS)}
    groups = {verdict: names for verdict, names in groups.items() if names}
    if len(groups) == 1 and len(rows) > 2:
        return f"{rows[0].verdict} in all {len(rows)} formats"
    return ", ".join(f"{verdict} in {wording.listed(names)}" for verdict, names in groups.items())
