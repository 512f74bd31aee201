"""A safe range for a function of several numbers: limits on their sizes, searched for failures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Context

import numpy as np

from stablab.commands.hunt.explore import Explorer
from stablab.commands.hunt.history import History
from stablab.commands.hunt.per_format import FormatSearch
from stablab.commands.hunt.space import SearchSpace
from stablab.evaluation.evaluator import Key
from stablab.evaluation.verdict import INACCURATE, STABLE, UNSTABLE
from stablab.formats import Array
from stablab.inputs import families
from stablab.truth.ladder import Batch, batch_size, subset

# How far inside the known failures each attempt stays, since the last one was not far enough.
_CAUTION = (1, 1, 0.7, 0.3, 0.1, 1e-3)
_ROUNDING_MARGIN = 0.5
_SAMPLES, _NUMBERS = 384, 2**15
_FLOORS = 24
_PASSES = 3  # over the rows, since the search in one's box can refute another's
_NEAREST = 32  # failures that are moved into a box


@dataclass(frozen=True)
class Box:
    """Every element's size is from `floor` to `top`."""

    floor: float = 0.0
    top: float = np.inf


def safe_boxes(search: FormatSearch, in_time: Callable[[], bool]) -> dict[Key, Box | None]:
    """For each row, a box that has withstood a search, if there is one."""
    found: dict[Key, Box | None] = dict.fromkeys(search.history.outcomes, Box())
    searched: set[Box] = set()
    for key in [*found] * _PASSES:
        if (box := found[key]) and not _holds(search, key, box):
            found[key] = _withstanding(search, key, searched, in_time)
    return found


def intervals(
    search: FormatSearch, key: Key, box: Box | None
) -> dict[str, list[tuple[float, float]]]:
    """For each argument; empty if a failure is known in the box by now."""
    if box is None or not _holds(search, key, box):
        return {name: [] for name in search.space.names}
    space = SearchSpace(search.evaluator, box.floor, box.top)
    floor = float(space.fmt.round(box.floor))
    sides = [(-np.inf, -floor), (floor, np.inf)] if floor else [(-np.inf, np.inf)]
    return {
        name: [(max(a, low), min(b, high)) for a, b in sides if max(a, low) <= min(b, high)]
        for name, (low, high) in zip(space.names, space.fmt.round(space.ends).tolist(), strict=True)
    }


def _holds(search: FormatSearch, key: Key, box: Box) -> bool:
    """Whether no input with the row's verdict is known inside."""
    if (level := search.stats[key].level) not in (INACCURATE, UNSTABLE):
        return level == STABLE
    smallest, largest, fails, _ = _sizes(search, key)
    return not (fails & (smallest >= box.floor) & (largest <= box.top)).any()


def _withstanding(
    search: FormatSearch, key: Key, searched: set[Box], in_time: Callable[[], bool]
) -> Box | None:
    found = search.stats[key]
    if found.level not in (INACCURATE, UNSTABLE):
        return None
    for caution in _CAUTION:
        if (box := _widest(search, key, caution)) is None:
            return None
        if _search(search, key, box, in_time, in_full=box not in searched):
            searched.add(box)
            return box
        if not in_time():
            return None
    return None


def _sizes(search: FormatSearch, key: Key) -> tuple[Array, Array, Array, Array]:
    """Each judged input's smallest and largest size; whether it fails, and whether it passes."""
    sizes = np.abs(search.space.numbers(search.history.points()))
    level, worst = search.history.outcome(key).level, search.stats[key].level
    fails = (level == UNSTABLE) | (level == worst)
    return sizes.min(axis=1), sizes.max(axis=1), fails, ~fails & (level >= STABLE)


def _widest(search: FormatSearch, key: Key, caution: float) -> Box | None:
    """The box with round limits and no known failure that holds the most passes.

    One with numbers of size 1 comes first, since most passes are often tiny, and of no use.
    """
    smallest, largest, fails, passes = _sizes(search, key)
    fmt, ends = search.fmt, search.space.ends
    # Each argument's range must meet the box.
    least_top = np.where(ends[:, 0] * np.sign(ends[:, 1]) > 0, np.abs(ends).min(axis=1), 0).max()
    most_floor = np.abs(ends).max(axis=1).min()
    # Overflow begins at an edge. Failures by rounding thin out, so the rarest lie further in.
    margin = caution * np.where(search.history.outcome(key).finite, _ROUNDING_MARGIN, 1)
    with np.errstate(over="ignore"):
        failing = (np.maximum(smallest, fmt.smallest_subnormal) / margin)[fails]
    powers = np.unique(np.floor(np.log10(failing[failing < most_floor])) + 1)
    powers = powers[
        np.unique(np.linspace(0, len(powers) - 1, _FLOORS * bool(len(powers))).astype(int))
    ]
    best, most = None, (False, 0)
    for floor in (0.0, *(float(fmt.round(float(f"1e{n:.0f}"))) for n in powers)):
        limit = (largest * margin)[fails][failing >= floor].min(initial=np.inf)
        top = _round_below(np.nextafter(limit, 0)) if limit < np.inf else np.inf
        top = float(fmt.round(top))
        count = int((passes & (smallest >= floor) & (largest <= top)).sum())
        if (
            top > max(10 * max(floor, fmt.smallest_normal), least_top)
            and floor < most_floor
            and count
            and (merit := (floor <= 1 <= top, count)) > most
        ):
            best, most = Box(floor, top), merit
    return best


def _round_below(x: Array) -> float:
    return float(Context(prec=1, rounding=ROUND_FLOOR).create_decimal(float(x)))


def _moved_inside(
    search: FormatSearch, key: Key, box: Box, space: SearchSpace, count: int
) -> Batch:
    """The failures nearest to the box, scaled into it. Scaling keeps what cancels."""
    smallest, largest, fails, _ = _sizes(search, key)
    rng, points = search.rng, search.history.points()
    with np.errstate(all="ignore"):
        factors = np.where(largest > box.top, box.top / largest, box.floor / smallest)
        failing = np.flatnonzero(fails & np.isfinite(np.log(factors)))
        if not len(failing):
            return subset(points, slice(0))
        nearest = failing[np.argsort(np.abs(np.log(factors[failing])), kind="stable")[:_NEAREST]]
        picks = rng.choice(nearest, count)
        binades = np.exp2(rng.uniform(-4, 5, count))
        inward = np.exp2(binades * np.sign(factors[picks] - 1))
        parents = subset(points, picks)
        numbers = space.numbers(parents) * (factors[picks] * inward)[:, None]
    return space.placed(parents, space.fit(numbers))


def _search(
    search: FormatSearch, key: Key, box: Box, in_time: Callable[[], bool], in_full: bool
) -> bool:
    """Whether a whole search inside the box found no failure of this row."""
    space, inside = SearchSpace(search.evaluator, box.floor, box.top), History()

    def is_clean() -> bool:
        return in_time() and _holds(search, key, box)

    def examine(batch: Batch) -> None:
        if batch_size(batch) and (outcome := search.examine(batch).get(key)):
            inside.add(batch, {key: outcome})

    if not in_time():
        return False
    count = min(_SAMPLES, max(_NUMBERS // space.size, 16))
    examine(_moved_inside(search, key, box, space, count))
    if not (in_full and is_clean()):
        return is_clean()
    domains = {
        name: replace(search.evaluator.space.domains[name], low=low, high=high)
        for name, (low, high) in zip(space.names, space.ends, strict=True)
    }
    known = search.history.points()
    drawn = families.draw(
        search.rng, space.fmt, domains, count, search.evaluator.reference.constants
    )
    others = subset(known, search.rng.integers(batch_size(known), size=count))
    examine(space.placed(others, space.fit(space.numbers(drawn))))
    explorer = Explorer(space, inside, examine, search.rng, is_clean, effort=0.25)
    explorer.follow_the_error()
    explorer.follow_the_graph()
    return is_clean()
