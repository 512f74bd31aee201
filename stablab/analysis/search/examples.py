"""A row's distinct failures, each at its simplest input. Failures with one culprit are one."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from stablab.analysis.blame.blame import culprits
from stablab.analysis.rows import failure_of
from stablab.analysis.search.per_format import FormatSearch
from stablab.analysis.search.shrink import shrink, simplicity
from stablab.analysis.search.space import Space
from stablab.analysis.search.trials import Probe
from stablab.analysis.tally import Finding, Key
from stablab.analysis.verdict import INACCURATE, UNSTABLE

_MOST = 3  # failures with the row's verdict; an unstable row also shows one that is inaccurate
_TRIES = 3


def simplest_failures(
    in_format: FormatSearch, key: Key, in_time: Callable[[], bool], most: int = _MOST
) -> list[Finding]:
    """The worst verdict first, and within it the simplest. Empty if time has run out."""
    worst = in_format.tallies[key].level
    found: dict[Hashable, Finding] = {}
    for level in (UNSTABLE, INACCURATE)[worst == INACCURATE :]:
        room = len(found) + (most if level == worst else most > 1)
        starts = _starts(in_format, key, level)
        while len(found) < room and in_time() and (finding := next(starts, None)):
            if (cause := _cause(in_format, key, finding)) not in found:
                found[cause] = _shrunk(in_format, key, finding, cause, in_time)

    def order(finding: Finding) -> tuple[float, ...]:
        numbers = Space(in_format.certifier(finding).bench).numbers(finding.point)
        return -finding.level, finding.long_row, *simplicity(in_format.fmt, numbers)[0]

    return sorted(found.values(), key=order)


def _starts(in_format: FormatSearch, key: Key, level: int) -> Iterator[Finding]:
    """The failures at the most ordinary sizes, then the worst of each symptom."""
    if in_format.space.size and key in in_format.history.outcomes:
        points, outcome = in_format.history.points(), in_format.history.outcome(key)
        sizes = np.abs(in_format.space.numbers(points))
        oddness = np.abs(np.log2(np.where(sizes > 0, sizes, 1))).mean(axis=1)
        oddness += 64 * (outcome.margin(level) < 2)
        probe = Probe(in_format.bench, key)
        failing = np.flatnonzero(outcome.level == level)
        failing = failing[oddness[failing].argsort(kind="stable")]
        for finite in dict.fromkeys(outcome.finite[failing].tolist()):
            alike = failing[outcome.finite[failing] == finite]
            replays = (probe.finding(points, n) for n in alike[:_TRIES])
            if first := next((x for x in replays if x and x.level == level), None):
                yield first
    findings = [f for f in in_format.tallies[key].findings.values() if f.level == level]
    yield from sorted(findings, key=lambda finding: finding.rank, reverse=True)


def _cause(in_format: FormatSearch, key: Key, finding: Finding) -> Hashable:
    bench = in_format.certifier(finding).bench
    chief = culprits(bench.subjects[key[0]], failure_of(bench, key[1], finding))[:1]
    return tuple((culprit.kind, culprit.origin) for culprit in chief)


def _shrunk(
    in_format: FormatSearch,
    key: Key,
    finding: Finding,
    cause: Hashable,
    in_time: Callable[[], bool],
) -> Finding:
    bench = in_format.certifier(finding).bench
    if not in_format.space.size:
        return finding

    def is_the_same(other: Finding) -> bool:
        return _cause(in_format, key, other) == cause

    # Blame is slow, so it is checked at each step only if the failure has slipped into another.
    simplest = shrink(Space(bench), Probe(bench, key), finding, in_time)
    if is_the_same(simplest):
        return simplest
    return shrink(Space(bench), Probe(bench, key), finding, in_time, is_the_same)
