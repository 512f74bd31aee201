"""From tallies to the rows and curves of the result document."""

import linecache
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec import UNSET

from stablab.analysis import regions
from stablab.analysis.bench import Bench, Quantity
from stablab.analysis.blame.blame import culprits
from stablab.analysis.blame.causes import Culprit
from stablab.analysis.blame.evidence import Failure
from stablab.analysis.blame.nans import first_infinity, without_value
from stablab.analysis.subject import Subject
from stablab.analysis.tally import UNDEFINED_AT, Finding, Tally
from stablab.analysis.undefined import arguments_of, with_limit
from stablab.analysis.verdict import HARMLESS_ULPS, INACCURATE, UNDECIDED, UNSTABLE
from stablab.analysis.witness import Certifier, round_ulps, witness
from stablab.graph.node import Origin
from stablab.result import VERDICTS, Blame, Row, Undefined, plain
from stablab.tracing.adapter import Raised
from stablab.truth.exact import UNDEFINED, Exact
from stablab.truth.ladder import Batch, Goal

_MAX_EXPLAINED = 4  # failures of a row whose kinds are worked out
_PACKAGE_PARENT = Path(__file__).resolve().parents[2]


def row(
    subject: int, quantity: Quantity, tally: Tally, certifier_of: Callable[[Finding], Certifier]
) -> Row:
    worst = tally.witness
    certifier = certifier_of(worst)
    bench = certifier.bench
    target = bench.subjects[subject]
    exact = _nearest(bench, certifier(worst.point, quantity.is_gradient), quantity, worst)
    example = tally.findings.get(UNDEFINED_AT)
    shown, command = witness(bench, target, quantity, worst, exact)

    failures = [f for f in tally.findings.values() if f.level in (INACCURATE, UNSTABLE)]
    failures = [f for f in failures if f is worst or not f.long_row]  # those are slow to follow
    failures.sort(key=lambda finding: finding.rank, reverse=True)
    explained = [
        _explain(certifier_of(f).bench, subject, quantity, f, exact if f is worst else None)
        for f in _varied(failures)
    ]
    kinds = [x.kind for found in explained for x in found if x.kind not in ("", "exception")]
    ulps = tally.bins["ulps", ""]
    middle = np.searchsorted(np.cumsum(ulps["count"]), tally.judged / 2)
    return Row(
        target=target.target.label,
        dtype=bench.fmt.name,
        quantity="gradient" if quantity.is_gradient else "value",
        output=None if quantity.is_gradient else quantity.place,
        wrt=quantity.wrt,
        simulated=quantity.is_gradient and target.simulated,
        verdict=VERDICTS[tally.level],
        points=tally.points,
        unresolved=tally.unresolved,
        excluded=tally.excluded,
        nonfinite=tally.nonfinite,
        undefined=tally.undefined,
        max_ulp=plain(round_ulps(ulps["greatest ulp"][-1])) if tally.judged else None,
        median_ulp=plain(round_ulps(ulps["greatest ulp"][middle])) if tally.judged else None,
        kinds=list(dict.fromkeys(kinds + ["ill-conditioned"] * tally.ill_conditioned)),
        witness=shown,
        reproduce=command,
        where=_where(tally),
        blame=_blame(explained[0]) if explained and tally.level != UNDECIDED else [],
        undefined_at=(
            _undefined(certifier_of(example), subject, quantity, example, tally)
            if example
            else UNSET
        ),
        exception=worst.raised.reason if worst.raised and worst.is_bug else UNSET,
    )


def _undefined(
    certifier: Certifier, subject: int, quantity: Quantity, finding: Finding, tally: Tally
) -> Undefined:
    bench = certifier.bench
    exact = Exact.unresolved(finding.computed.shape, decimals=True)
    exact.state[...] = UNDEFINED
    if finding.judged.any():
        exact = _nearest(bench, certifier(finding.point, quantity.is_gradient), quantity, finding)
    shown, command = witness(bench, bench.subjects[subject], quantity, finding, exact)
    element = None if quantity.is_gradient else (quantity.place, finding.element)
    found = without_value(bench.subjects[subject], finding.point, element, finding.raised)
    causes = arguments_of([x.node for x in found if x.node]) or bench.domains
    arguments = [name for name in bench.domains if name in causes]
    return Undefined(tally.deliberate, tally.stated, arguments, shown, command, _blame(found))


def without_result(
    subject: Subject, point: Batch, quantity: Quantity, element: int, raised: Raised | None
) -> list[Blame]:
    """The line at which an element that is not judged becomes NaN or infinite."""
    place = None if quantity.is_gradient else (quantity.place, element)
    return _blame(without_value(subject, point, place, raised) or first_infinity(subject, point))


def _varied(failures: Sequence[Finding]) -> list[Finding]:
    """The worst of each verdict, then the next worst."""
    leaders = [f for n, f in enumerate(failures) if n == 0 or f.level != failures[n - 1].level]
    others = [f for f in failures if not any(f is leader for leader in leaders)]
    return [*leaders, *others][:_MAX_EXPLAINED]


def _nearest(bench: Bench, truth: Sequence[Exact], quantity: Quantity, finding: Finding) -> Exact:
    exact = truth[quantity.place].map(np.ravel).closest(finding.computed, bench.fmt)
    if quantity.is_gradient or finding.is_bug:
        return exact
    singular = finding.judged & np.isnan(finding.computed)
    return with_limit(bench, finding.point, quantity.place, singular, exact)


def _explain(
    bench: Bench, subject: int, quantity: Quantity, finding: Finding, exact: Exact | None
) -> list[Culprit]:
    return culprits(bench.subjects[subject], failure_of(bench, quantity, finding, exact))


def failure_of(
    bench: Bench, quantity: Quantity, finding: Finding, exact: Exact | None = None
) -> Failure:
    if exact is None:
        truth = bench.truth(quantity.is_gradient)(finding.point, Goal(bench.fmt))
        exact = _nearest(bench, truth, quantity, finding)
    computed, true = (float(x[finding.element]) for x in (finding.computed, exact.near))
    return Failure(
        finding.point,
        quantity.is_gradient,
        quantity.place,
        finding.element,
        computed,
        true,
        raised=finding.raised,
        ill_conditioned=finding.level == INACCURATE and finding.ratio <= HARMLESS_ULPS,
    )


def located(origin: Origin) -> tuple[str, str, tuple[int, int] | None]:
    """The file's short name, the line without its indent, and the expression's place in that."""
    line = linecache.getline(origin.file, origin.line).rstrip()
    indent = len(line) - len(line.lstrip())
    columns = None
    if origin.columns and line:
        start, end = (
            len(line.encode()[:n].decode(errors="ignore")) - indent for n in origin.columns
        )
        columns = start, end
    return _short_path(origin.file), line.strip(), columns


def _blame(found: Iterable[Culprit]) -> list[Blame]:
    entries: list[Blame] = []
    for culprit in found:
        if culprit.origin is not None:
            file, source, columns = located(culprit.origin)
            earlier = (entry.kind for entry in entries if entry.kind != "ill-conditioned")
            kind = culprit.kind or next(earlier, "built-in")
            entries.append(Blame(file, culprit.origin.line, source, kind, columns, culprit.detail))
    return entries


def _short_path(file: str) -> str:
    path = Path(file)
    for base in (Path.cwd(), _PACKAGE_PARENT):
        if path.is_relative_to(base):
            return path.relative_to(base).as_posix()
    return file


def _where(tally: Tally) -> list[str]:
    if tally.level == UNDECIDED:
        return [tally.why_undecided or ""]
    if tally.level not in (INACCURATE, UNSTABLE) or tally.points == 1:
        return []
    if length := tally.witness.long_row:
        return [f"only on long rows: {regions.ROW_LENGTH} ≥ {length}"]
    axes = {axis: bins for (use, axis), bins in tally.bins.items() if use == "error"}
    return regions.describe(axes, VERDICTS[tally.level])
