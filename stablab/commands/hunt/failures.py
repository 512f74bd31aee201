"""A row's distinct failures, each at its simplest input. Failures with one culprit are one."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from stablab.commands.hunt.history import Probe
from stablab.commands.hunt.per_format import FormatSearch
from stablab.commands.hunt.shrink import shrink, simplicity
from stablab.commands.hunt.space import SearchSpace
from stablab.commands.rows import explain_case
from stablab.evaluation.evaluator import Key
from stablab.evaluation.reach import EXTREME
from stablab.evaluation.stats import WorstCase
from stablab.evaluation.verdict import INACCURATE, UNSTABLE

_MOST = 3  # failures with the row's verdict; an unstable row also shows one that is inaccurate
_TRIES = 3


def simplest_failures(
    search: FormatSearch, key: Key, in_time: Callable[[], bool], most: int = _MOST
) -> list[WorstCase]:
    """The worst verdict first, then the nearest and simplest. Empty if time has run out."""
    worst = search.stats[key].level
    found: dict[Hashable, WorstCase] = {}
    for level in (UNSTABLE, INACCURATE)[worst == INACCURATE :]:
        room = len(found) + (most if level == worst else most > 1)
        starts = _starts(search, key, level)
        while len(found) < room and in_time() and (case := next(starts, None)):
            if (cause := _cause(search, key, case)) not in found:
                found[cause] = _shrunk(search, key, case, cause, in_time)

    def order(case: WorstCase) -> tuple[float, ...]:
        numbers = SearchSpace(search.evaluator_of(case)).numbers(case.point)
        return -case.level, case.reach, case.long_row, *simplicity(search.fmt, numbers)[0]

    return sorted(found.values(), key=order)


def _starts(search: FormatSearch, key: Key, level: int) -> Iterator[WorstCase]:
    """The nearest failures at the most ordinary sizes, then the worst of each symptom."""
    cases = [f for f in search.stats[key].cases.values() if f.level == level]
    nearest = min((case.reach for case in cases), default=EXTREME)
    if search.space.size and key in search.history.outcomes:
        points, outcome = search.history.points(), search.history.outcome(key)
        sizes = np.abs(search.space.numbers(points))
        oddness = np.abs(np.log2(np.where(sizes > 0, sizes, 1))).mean(axis=1)
        oddness += 64 * (outcome.margin(level) < 2)
        probe = Probe(search.evaluator, key)
        failing = np.flatnonzero(outcome.level == level)
        failing = failing[np.lexsort((oddness[failing], outcome.reach[failing]))]
        for finite in dict.fromkeys(outcome.finite[failing].tolist()):
            alike = failing[outcome.finite[failing] == finite]
            if outcome.reach[alike[0]] > nearest and alike[0] == failing[0]:
                break  # a long row, or another setting, fails nearer
            replays = (probe.case(points, n, outcome.reach[n]) for n in alike[:_TRIES])
            if first := next((x for x in replays if x and x.level == level), None):
                yield first
    yield from sorted(cases, key=lambda case: case.rank, reverse=True)


def _cause(search: FormatSearch, key: Key, case: WorstCase) -> Hashable:
    evaluator = search.evaluator_of(case)
    chief = explain_case(evaluator, key, case)[:1]
    return tuple((culprit.kind, culprit.origin) for culprit in chief)


def _shrunk(
    search: FormatSearch,
    key: Key,
    case: WorstCase,
    cause: Hashable,
    in_time: Callable[[], bool],
) -> WorstCase:
    evaluator = search.evaluator_of(case)
    if not search.space.size:
        return case

    def is_the_same(other: WorstCase) -> bool:
        return _cause(search, key, other) == cause

    # Blame is slow, so it is checked at each step only if the failure has slipped into another.
    simplest = shrink(SearchSpace(evaluator), Probe(evaluator, key), case, in_time)
    if is_the_same(simplest):
        return simplest
    return shrink(SearchSpace(evaluator), Probe(evaluator, key), case, in_time, is_the_same)
