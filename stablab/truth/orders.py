"""The results that other orders of tied elements give, where a sort leaves the order open.

If there are few orders, all are evaluated, and each of their results is right. Otherwise every
tied element is rotated through every tied rank, and some random orders are added. A result is
then judged if it is the same in all of them, or if it takes one value for each element of the
largest tie and the random orders add no other. Any finite value is right for the rest.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from stablab.formats import Array, Format
from stablab.truth.exact import KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.program import OpenSort

MAX_ORDERS = 64
_RANDOM_ORDERS = 12
_BLOCK = 2**20  # elements of the orders that are evaluated at once


class Coverage(Enum):
    ALL = auto()
    ROTATIONS = auto()
    SAMPLE = auto()  # a tie is too large to rotate, or several sorts have ties


class Reordering(NamedTuple):
    """Orders to evaluate at some points. The first is the stable one."""

    points: Array
    orders: list[Array]  # for each sort, (orders, points, *its lanes' shape)
    coverage: Coverage


class _Tie(NamedTuple):
    """Places among the ranks of all lanes of all sorts, joined."""

    ranks: Array
    used: Array  # those that the formula reads
    sort: OpenSort


def trials(sorts: Sequence[OpenSort], found: Sequence[Exact]) -> Iterator[Reordering]:
    """`found` holds the outputs of `Program.ties`."""

    def joined(arrays: Sequence[Exact]) -> Array:
        return np.hstack([np.nan_to_num(x.near).reshape(len(x.near), -1) for x in arrays])

    stable, repeats = joined(found[::2]).astype(np.int64), joined(found[1::2]) > 0
    starts = np.cumsum([0, *(math.prod(sort.shape) for sort in sorts)])
    # A lane without a stable order still needs a permutation, and has no ties.
    for sort, start, stop, order in zip(sorts, starts, starts[1:], found[::2], strict=False):
        unknown = (order.state >= UNDEFINED).reshape(len(stable), -1)
        stable[:, start:stop] += unknown * (np.arange(stop - start) % sort.shape[-1])
    by_pattern = defaultdict(list)
    for point in np.flatnonzero(repeats.any(axis=1)):
        by_pattern[repeats[point].tobytes()].append(point)
    alike: dict[tuple[int, Coverage], list[tuple[np.intp, Array]]] = defaultdict(list)
    for points in by_pattern.values():
        if ties := list(_ties(sorts, np.split(repeats[points[0]], starts[1:-1]), starts)):
            moves, coverage = _moves(ties, sorts, starts)
            alike[len(moves), coverage] += [(point, moves) for point in points]
    for (count, coverage), entries in alike.items():
        block = max(_BLOCK // (count * starts[-1]), 1)
        for some in (entries[n : n + block] for n in range(0, len(entries), block)):
            orders = np.stack([stable[point][moves] for point, moves in some], axis=1)
            parts = zip(np.split(orders, starts[1:-1], axis=2), sorts, strict=True)
            shaped = [part.reshape(count, len(some), *sort.shape) for part, sort in parts]
            yield Reordering(np.array([point for point, _ in some]), shaped, coverage)


def _ties(sorts: Sequence[OpenSort], repeats: Sequence[Array], starts: Array) -> Iterator[_Tie]:
    for sort, repeat, start in zip(sorts, repeats, starts, strict=False):
        rank = np.arange(len(repeat)) % sort.shape[-1]
        is_used = (rank >= sort.used[0]) & (rank < sort.used[1])
        edges = np.diff(repeat.astype(int), append=0)
        for first, last in zip(np.flatnonzero(edges > 0), np.flatnonzero(edges < 0), strict=True):
            ranks = np.arange(first, last + 1)
            if is_used[ranks].any():
                yield _Tie(start + ranks, start + ranks[is_used[ranks]], sort)


def _moves(ties: list[_Tie], sorts: Sequence[OpenSort], starts: Array) -> tuple[Array, Coverage]:
    """For each order, the stable rank of the element that each rank prefers."""
    largest = max(len(tie.ranks) for tie in ties)
    counts = (math.perm(len(tie.ranks), len(tie.used)) for tie in ties)
    few = largest <= MAX_ORDERS and math.prod(counts) <= MAX_ORDERS
    # Another order of an earlier sort may give a later one other ties than these.
    if few and not any(tie.sort.feeds_a_sort for tie in ties):
        choices = list(product(*map(_arrangements, ties)))
        moves = np.tile(np.arange(starts[-1]), (len(choices), 1))
        moves[:, np.concatenate([tie.ranks for tie in ties])] = [*map(np.concatenate, choices)]
        return moves, Coverage.ALL
    turns = np.arange(largest) if largest <= MAX_ORDERS else np.array([0, -1])
    moves = np.tile(np.arange(starts[-1]), (len(turns) + _RANDOM_ORDERS, 1))
    for tie in ties:
        places = (np.arange(len(tie.ranks)) + turns[:, None]) % len(tie.ranks)
        moves[: len(turns), tie.ranks] = tie.ranks[places]
    rng = np.random.default_rng(0)
    for sort, start, stop in zip(sorts, starts, starts[1:], strict=False):
        lanes = moves[len(turns) :, start:stop].reshape(-1, sort.shape[-1])
        moves[len(turns) :, start:stop] = rng.permuted(lanes, axis=1).reshape(_RANDOM_ORDERS, -1)
    rotated = largest <= MAX_ORDERS and all(tie.sort is ties[0].sort for tie in ties)
    return moves, Coverage.ROTATIONS if rotated else Coverage.SAMPLE


def _arrangements(tie: _Tie) -> Iterator[list[int]]:
    """Every way to fill the ranks that are read, beginning with the stable one."""
    used, before = tie.used.tolist(), tie.used[0] - tie.ranks[0]
    unused = [rank for rank in tie.ranks.tolist() if rank not in used]
    for chosen in permutations(used + unused, len(used)):
        rest = [rank for rank in tie.ranks.tolist() if rank not in chosen]
        yield [*rest[:before], *chosen, *rest[before:]]


def merged(results: Exact, coverage: Coverage, fmt: Format, tolerance: float) -> Exact:
    """The stable order's result with the others beside it. `results` is (orders, points, ...)."""
    count, points, *shape = results.near.shape
    table = results.map(lambda x: x.reshape(count, -1))
    distinct = _distinct(table, fmt, tolerance)
    unlisted: Array = np.zeros(distinct.shape, bool)
    if coverage is Coverage.ROTATIONS:
        turns = count - _RANDOM_ORDERS
        closed = (distinct == turns) & (_distinct(table[:turns], fmt, tolerance) == turns)
        unlisted = (distinct > 1) & ~closed
    elif coverage is Coverage.SAMPLE:  # an element that no sample moved may still depend on it
        unlisted = np.repeat((distinct > 1).reshape(points, -1).any(axis=1), math.prod(shape))
    # A finite result may have come from an order that has no value.
    unlisted |= (distinct > 1) & (table.state == UNDEFINED).any(axis=0)
    unresolved = (table.state == UNRESOLVED).any(axis=0)
    result = table[table.state.argmax(axis=0) * unresolved, np.arange(len(distinct))]
    result.unlisted = unlisted & ~unresolved
    result.others = np.full(distinct.shape, None)
    worth_listing = ~unlisted | (table.state != KNOWN).any(axis=0)
    for element in np.flatnonzero((distinct > 1) & worth_listing & ~unresolved):
        result.others[element] = table[:, element]
    return result.map(lambda x: x.reshape(points, *shape))


def _distinct(table: Exact, fmt: Format, tolerance: float) -> Array:
    """How many values each column has that are further apart than their enclosures allow."""
    order = np.lexsort((table.offset, table.near, table.state), axis=0)
    ranked = table.map(lambda x: np.take_along_axis(x, order, 0))
    low, high = ranked[:-1], ranked[1:]
    with np.errstate(all="ignore"):
        gap = low.error(high.near, fmt) + high.offset * (fmt.ulp(high.near) / fmt.ulp(low.near))
        apart = np.where(low.state == KNOWN, ~(gap <= 4 * tolerance), low.near * high.near < 0)
    return 1 + (apart | (low.state != high.state)).sum(axis=0)
