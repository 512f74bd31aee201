"""The simplest input that still shows a failure.

Simpler means, in this order: fewer non-zeros; fewer significant digits, where a whole number below
100 counts as one; nearer to 1 in powers of ten; smaller leading digits; fewer minus signs.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from stablab.commands.hunt.history import Probe
from stablab.commands.hunt.space import SearchSpace
from stablab.evaluation.grading import Outcomes
from stablab.evaluation.stats import WorstCase
from stablab.formats import Array, Format
from stablab.truth.ladder import Batch, subset

_ROUNDS = 24
_BATCH = 96  # candidates judged at once
_WORK = 60_000  # numbers in all the candidates of a round
_RECHECKS = 6  # of a batch's failures, how many are judged again alone
_CLEAR_MARGIN = 2  # a failure by this factor is not lost to another machine's last bits
_SINGLE_MOVES = 24  # up to so many non-zeros, each is moved on its own


@lru_cache(maxsize=2**16)
def _cost(fmt: Format, x: float) -> tuple[float, ...]:
    if x == 0:
        return (0,) * 6
    texts = (f"{abs(x):.{digits}e}" for digits in range(17))
    leading, power = next(t for t in texts if fmt.round(float(t)) == abs(x)).split("e")
    digits = 1 if abs(x) < 100 and x == int(x) else len(leading.replace(".", ""))
    return 1, digits, abs(int(power)), int(power) < 0, round(float(leading), 6), x < 0


def simplicity(fmt: Format, rows: Array) -> Array:
    """For each row of numbers, the costs that order it."""
    distinct, places = np.unique(rows, return_inverse=True)
    costs = np.reshape([_cost(fmt, x) for x in distinct.tolist()], (-1, 6))
    return costs[places.reshape(rows.shape)].sum(axis=1).round(6)


def _simplest_first(fmt: Format, rows: Array) -> Array:
    """The rows by simplicity. Among equals, those with their largest numbers first lead."""
    return rows[np.lexsort((*-np.abs(rows[:, :8].T[::-1]), *simplicity(fmt, rows).T[::-1]))]


def shrink(
    space: SearchSpace,
    probe: Probe,
    case: WorstCase,
    in_time: Callable[[], bool],
    is_the_same: Callable[[WorstCase], bool] | None = None,
) -> WorstCase:
    """The failure keeps its verdict, stays finite or not, and stays clear of the threshold.

    It also keeps its reach, though a typical one is simplified among the plausible inputs.
    What is returned has been replayed: called for and judged alone, with S in full.
    """
    start = probe(case.point)
    margin = min(start.margin(case.level)[0], _CLEAR_MARGIN)

    def fails(outcome: Outcomes) -> Array:
        alike = (outcome.level == case.level) & (outcome.finite == start.finite[0])
        alike &= outcome.reach <= max(start.reach[0], case.reach)
        return alike & (outcome.margin(case.level) >= margin)

    def is_sound(point: Batch) -> bool:
        """Alone, S is worked out in full, and the library may take another kernel."""
        if not fails(probe(point))[0]:
            return False
        return is_the_same is None or bool((found := probe.case(point)) and is_the_same(found))

    point = next(filter(is_sound, _plainer_cotangents(space, case)), case.point)
    best = space.numbers(point)[0]
    # An op's own sweeps may leave its arguments' default ranges.
    space.low, space.high = np.minimum(space.low, best), np.maximum(space.high, best)
    tried = {best.tobytes()}
    merged: list[Array] = []
    for _ in range(_ROUNDS):
        with np.errstate(all="ignore"):
            proposed = np.array([best, *merged, *_candidates(space, best)])
        proposed = proposed[: max(_WORK // space.size, 32)]
        rows = space.numbers(space.placed(point, space.fit(proposed)))
        rows = np.unique(np.vstack([best, rows]), axis=0)
        rows = _simplest_first(space.fmt, rows)
        simpler = rows[: np.flatnonzero((rows == best).all(axis=1))[0]]
        fresh = [row for row in simpler if row.tobytes() not in tried]
        winners: list[Array] = []
        while fresh and not winners and in_time():
            rows, fresh = np.array(fresh[:_BATCH]), fresh[_BATCH:]
            batch = space.placed(point, rows)
            outcome = probe(batch)
            tried.update(row.tobytes() for row in rows[~fails(outcome)])
            failing = np.flatnonzero(fails(outcome))
            for place, n in enumerate(failing[:_RECHECKS]):
                if is_sound(subset(batch, slice(n, n + 1))):
                    winners, point = list(rows[failing[place:]]), subset(batch, slice(n, n + 1))
                    break
                tried.add(rows[n].tobytes())
        if not winners:
            break
        merged, best = list(_merges(best, winners)), space.numbers(point)[0]
    replayed = probe.case(point, 0, case.reach)
    return replayed if replayed and replayed.level == case.level else case


def _plainer_cotangents(space: SearchSpace, case: WorstCase) -> Iterator[Batch]:
    """The point with simpler weights than random ones: ones; a single one; their signs."""
    point, choice = case.point, space.evaluator.problem.study.cotangent
    names = [name for name in point if name not in space.evaluator.space.domains]
    if not isinstance(choice, str | None) or all((point[k] == 1).all() for k in names):
        return
    for plainer in (np.ones_like, lambda x: 1.0 * (abs(x) == abs(x).max()), np.sign):
        yield {**point, **{name: plainer(point[name]) for name in names}}


def _merges(before: Array, winners: list[Array]) -> Iterator[Array]:
    """Combinations of changes that each kept the failure."""
    merged = winners[0]
    for winner in winners[1:]:
        if (free := (merged == before) & (winner != before)).any():
            yield (merged := np.where(free, winner, merged))


def _groups(space: SearchSpace, x: Array) -> Iterator[Array]:
    """Masks of the numbers to change together, the largest first."""
    present = x != 0
    yield present
    yield from (present & (space.argument == n) for n in range(len(space.names)))
    largest = np.abs(x).max()
    yield from (present & (np.abs(x) < largest / ratio) for ratio in (1, 100))
    places = np.flatnonzero(present)
    if len(distinct := np.unique(np.abs(x[present]))) <= _SINGLE_MOVES:
        yield from (np.abs(x) == size for size in distinct)
    counts = (2, len(places)) if len(places) <= _SINGLE_MOVES else (2, 4, 8, 16)
    for count in counts:
        for part in np.array_split(places, max(count, 1)):
            yield np.isin(np.arange(len(x)), part)


def _candidates(space: SearchSpace, x: Array) -> Iterator[Array]:
    seen = set()
    for mask in _groups(space, x):
        if not mask.any() or mask.tobytes() in seen:
            continue
        seen.add(mask.tobytes())
        for values in _variants(space.fmt, x[mask], few=space.size > 1 and (x != 0).sum() > 2):
            changed = x.copy()
            changed[mask] = values
            yield changed
    # One larger number may do the work of several.
    alone = x * (np.arange(len(x)) == np.abs(x).argmax())
    yield from (alone * factor for factor in (2, np.count_nonzero(x), 100))
    for count in range(2, min(int(np.count_nonzero(x)), 4)):  # or a few, as large as the largest
        largest = np.isin(np.arange(len(x)), np.argsort(-np.abs(x), kind="stable")[:count])
        yield np.sign(x) * largest * np.abs(x).max()
    if len(set(np.bincount(space.argument))) == 1:  # the same order for every argument
        columns = x.reshape(len(space.names), -1)
        yield columns[:, np.argsort(-np.abs(columns).max(axis=0), kind="stable")].ravel()


def _decimal(leading: Array | float, power: Array | float) -> Array:
    """The doubles nearest to leading × 10**power, which multiplying would miss."""
    pairs = np.broadcast(leading, power)
    return np.reshape([float(f"{float(a):.0f}e{int(b)}") for a, b in pairs], pairs.shape)


def _variants(fmt: Format, x: Array, few: bool) -> Iterator[Array | float]:
    """Simpler values for some non-zero numbers."""
    yield from (0.0, 1.0, np.abs(x), -x, x[np.abs(x).argmax()], np.sign(x))
    parts = [f"{value:.16e}".split("e") for value in x.tolist()]
    leading, powers = np.array(parts, float).T
    for digits in range(1, fmt.precision * 3 // 10 + 2):
        scaled = leading * 10.0 ** (digits - 1)
        near = [np.round(scaled)] if few and digits > 2 else [np.floor(scaled), np.ceil(scaled)]
        if len(x) > 1:
            near.append(np.round(scaled))
        yield from (_decimal(whole, powers - digits + 1) for whole in near)
    top = int(powers.max())
    shifts = {top, top // 2, top // 4, top // 8, *(np.sign(top) * n for n in (1, 2))} - {0}
    for shift in sorted(shifts):
        yield _decimal(np.round(leading * 1e14), powers - shift - 14)
        yield _decimal(np.sign(x), powers - shift)
    yield _decimal(np.sign(x), powers)
    yield _decimal(np.sign(x), powers + 1)
    if len(np.unique(np.abs(x))) == 1:
        for power in (top,) if few else (top - np.sign(top), top, 0):
            yield from (np.sign(x) * _decimal(digit, power) for digit in range(2, 10))
        if top == 1 or (not few and abs(top) <= 2):
            stop = int(min(abs(x[0]), 100)) if top > 0 else 0
            yield from (np.sign(x) * whole for whole in range(11, stop, 1 + few * stop // 12))
    elif len(x) <= _SINGLE_MOVES:
        # Close numbers keep their differences, as steps of one unit from a round number.
        steps = np.unique(np.abs(x), return_inverse=True)[1].ravel()
        for digits in range(1, fmt.precision * 3 // 10 + 2):
            yield np.sign(x) * _decimal(10.0 ** (digits - 1) + steps, top - digits + 1)
            yield np.sign(x) * _decimal(10.0 ** (digits - 1) + steps, 0)
