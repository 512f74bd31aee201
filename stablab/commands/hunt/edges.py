"""The safe range of a function of one number, with edges to the last representable value.

A value is safe if it has an exact result, and a verdict milder than the row's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stablab.commands.hunt.per_format import FormatSearch
from stablab.evaluation.allowances import FLUSHED_STEPS, flush_size
from stablab.evaluation.evaluator import Key
from stablab.evaluation.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import Array
from stablab.inputs.families import Numbers

_MOST_INTERVALS = 6
_ROUNDS, _QUIET_ROUNDS = 40, 3
# Inputs tried in a round: in the gap at an edge, behind the edge, and anywhere at all.
_ACROSS, _INWARD, _ANYWHERE = 63, 128, 256
_NEAR_MISS, _NEAR_MISSES, _NEIGHBOURS = 0.1, 6, 24  # a share of the threshold, and how many of each


@dataclass(frozen=True)
class Interval:
    """Values in a row, by their ordinals, of which every one that was tried is safe."""

    first: int
    last: int
    before: int  # the nearest unsafe value; the run's own end where none is worth closing in on
    after: int


def safe_intervals(search: FormatSearch, key: Key) -> list[tuple[float, float]]:
    ends = search.fmt.at_ordinal([(run.first, run.last) for run in _runs(search, key)])
    return [(float(low), float(high)) for low, high in ends]


def _runs(search: FormatSearch, key: Key) -> list[Interval]:
    """The widest. Where failures come and go from one value to the next, none is wide enough."""
    fmt, space = search.fmt, search.space
    x = space.numbers(search.history.points())[:, 0]
    inside = (x >= space.low) & (x <= space.high)
    level = search.history.outcome(key).level[inside]
    tolerated = INACCURATE if search.stats[key].level == UNSTABLE else STABLE
    ordinals, place = np.unique(fmt.ordinal(x[inside]), return_inverse=True)
    unsafe = np.bincount(place, (level < STABLE) | (level > tolerated)) > 0
    # The truth is at its slowest where it stays unresolved, and no failure is known there.
    open_ended = np.bincount(place, level == UNDECIDED) > 0
    changes = np.flatnonzero(np.diff(np.concatenate([[True], unsafe, [True]])))
    starts, stops = changes[::2], changes[1::2] - 1
    widths = ordinals[stops].astype(float) - ordinals[starts]
    whole = float(np.diff(fmt.ordinal(space.ends[0]).astype(float))[0])
    least = min(2.0 ** (fmt.precision + (-3 if search.tried_every_value else 1)), whole / 32)
    # The verdict forgives errors of a few smallest normals, which makes no range to use there.
    tiny = max(fmt.smallest_normal, FLUSHED_STEPS * flush_size(fmt))
    normal = np.maximum(-ordinals[starts], ordinals[stops]) > fmt.ordinal(tiny)
    wide = np.flatnonzero((widths >= least) & (normal | (widths == whole)))

    def beyond(end: int, step: int) -> int:
        usable = 0 <= end + step < len(ordinals) and not open_ended[end + step]
        return int(ordinals[end + step * usable])

    return [
        Interval(int(ordinals[a]), int(ordinals[b]), beyond(a, -1), beyond(b, 1))
        for n in np.sort(wide[np.argsort(-widths[wide], kind="stable")[:_MOST_INTERVALS]])
        for a, b in [(starts[n], stops[n])]
    ]


def sharpen(search: FormatSearch, in_time: Callable[[], bool]) -> None:
    """Close the gap at each edge, and search each run, until no row's runs change any more."""
    fmt, space, rng = search.fmt, search.space, search.rng
    numbers = Numbers(rng, fmt, search.evaluator.space.domains[space.names[0]])
    ages: dict[tuple[Key, Interval], int] = {}
    for _ in range(0 if search.tried_every_value else _ROUNDS):
        runs = [(key, run) for key in search.history.outcomes for run in _runs(search, key)]
        ages = {entry: ages.get(entry, -1) + 1 for entry in runs}
        young = [
            (key, run)
            for (key, run), age in ages.items()
            if age < _QUIET_ROUNDS and _has_edge(search, run)
        ]
        if not young or not in_time():
            return
        probes = [n for run in dict.fromkeys(run for _, run in young) for n in _probes(run, rng)]
        # A function that fails at x often fails at -x.
        mirrored = [-end for _, run in young for end in (run.before, run.after)]
        with np.errstate(over="ignore"):
            tries = [fmt.at_ordinal(probes + mirrored), numbers.mixed((_ANYWHERE,))]
        tries += [_round_near_misses(search, key, run) for key, run in young]
        search.examine_numbers(np.unique(space.fit(np.concatenate(tries)[:, None])))


def _has_edge(search: FormatSearch, run: Interval) -> bool:
    return [run.first, run.last] != search.fmt.ordinal(search.space.ends[0]).tolist()


def _round_near_misses(search: FormatSearch, key: Key, run: Interval) -> Array:
    """Neighbours of inputs in the run that came near to failing, spread over the binades."""
    fmt, rng = search.fmt, search.rng
    x = search.space.numbers(search.history.points())[:, 0]
    margin = search.history.outcome(key).margin(search.stats[key].level)
    low, high = fmt.at_ordinal([run.first, run.last])
    near = np.flatnonzero((x >= low) & (x <= high) & (margin > _NEAR_MISS))
    near = near[np.argsort(-margin[near], kind="stable")]
    leaders = np.unique(fmt.ordinal(x[near]) >> (fmt.precision - 1), return_index=True)[1]
    centres = x[near[np.sort(leaders)[:_NEAR_MISSES]]].repeat(_NEIGHBOURS)
    bits = rng.uniform(0, fmt.precision, len(centres))
    return search.space.step(centres, bits, rng.choice([-1, 1], len(centres)))


def _probes(run: Interval, rng: np.random.Generator) -> list[int]:
    """Ordinals to try at a run's edges, as Python integers, since NumPy's would overflow."""
    probes, width = [], run.last - run.first
    for edge, outside, inward in ((run.first, run.before, 1), (run.last, run.after, -1)):
        if edge != outside:
            probes += [edge + (outside - edge) * n // (_ACROSS + 1) for n in range(_ACROSS + 1)]
            # Rounding makes an edge ragged over a share of a binade, so most go that far back.
            bits = np.log2(float(width + 1)) * rng.random(_INWARD) ** 0.5
            probes += [edge + inward * min(int(2.0**n), width) for n in bits]
    return probes
