"""What results leave uncovered, so that having no finding is never taken for a pass."""

from collections.abc import Iterator, Sequence

from stablab.report import findings, wording
from stablab.results.result import Result
from stablab.results.rows import Row


def of(results: Sequence[Result]) -> dict[str, list[tuple[str, str]]]:
    """Under each heading, the names that it is true of, each with its reason."""
    found: dict[str, dict[str, str]] = {}
    for result in results:
        for heading, name, why in _gaps(result):
            found.setdefault(heading, {}).setdefault(name, why)
    return {heading: [*own.items()] for heading, own in found.items()}


def _gaps(result: Result) -> Iterator[tuple[str, str, str]]:
    def name(row: Row) -> str:
        return f"{row.target} {row.dtype} {wording.quantity(row, result.results)}"

    for study, error in (result.errors or {}).items():
        yield "Could not be run", study, error
    if gate := result.gate:
        for ruling in gate.rulings:
            if ruling.status == "undecided":
                yield "Could not be judged", name(ruling.row), ruling.reason
        for study, rows in (gate.unchecked or {}).items():
            yield "In the baseline, but not checked", study, ", ".join(rows)
    for row in result.results:
        if row.verdict == "undecided":
            yield "Could not be judged", name(row), "; ".join(row.where)
        if row.undefined_by_accident and not row.simulated:
            at = wording.inputs(row.at_undefined())
            why = f"{row.dtype} {row.quantity} {row.describe_undefined()}, such as {at}"
            yield "Undefined at some inputs", row.target, why
    for reason, entries in findings.skipped_by_reason(result.skipped or ()).items():
        yield from ((f"Skipped: {reason}", x.target, x.reason) for x in entries)
