"""Gradients at ties, kinks and removable singularities, from one-sided limits.

Three nudges of all inputs at once show whether the function is smooth. Where they disagree, each
input is also nudged on its own, and through every rank. Anything between the limits is right.

That needs a continuous function. One that tests an argument, as in `where(label == 1, a, b)`, may
jump, so such an argument is held still for the gradients of the others.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from mpmath import mp

from stablab.formats import Array
from stablab.graph.node import Node, toposort
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact, band
from stablab.truth.ladder import PRECISIONS, Batch, Enclosed, Goal, batch_size, nudge_name, subset

Gradients: TypeAlias = Callable[[Batch, Goal], Enclosed]

_JUMPS = {"lt", "le", "eq", "sign", "floor", "round", "argmax", "argsort"}
_NO_FLOAT = BEYOND_RANGE, INFINITE
_TIE_BREAK = 2.0**-10  # ulps; small enough to cross nothing else, large enough for the fast rungs
_APPROACH = 2.0**-50, 2.0**-100, 2.0**-150  # ulps, where the formula is singular at the point
# A finite limit is checked for drift at these distances, in ulps, and to this many digits. So close
# to the point, the change of a smooth function is below the last digit.
DRIFT_DISTANCES, _DRIFT_DIGITS = (2.0**-340, 2.0**-680, 2.0**-1020), 100
_DRIFT_BITS = 8192
_MPMATH_COST = 16  # inputs on the fast rungs that count as one in mpmath
_DRIFT_NUMBERS = 64  # input numbers of one batch that get this check, which is slow


def tested_arguments(outputs: Sequence[Node]) -> set[str]:
    """The arguments in which the outputs may jump."""
    jumps = [node for node in toposort(outputs) if node.op in _JUMPS]
    return {node.params["name"] for node in toposort(jumps) if node.op == "input"}


def true_gradients(
    gradients: Gradients,
    batch: Batch,
    wrt: Sequence[str],
    goal: Goal,
    elementwise: bool = False,
    tested: Collection[str] = (),
    work: int = 1,
) -> list[Exact]:
    """The gradients for `wrt`, with one-sided limits where their formula has a kink or no value.

    The elements of an `elementwise` function do not meet, so nudging all at once is enough.
    `work` is the cost of one input, in the units of the goal's `limit_work`.
    """
    plain = gradients(batch, goal)
    points = np.flatnonzero(plain.tied | _any(_singular(x) for x in plain.outputs))
    outputs = {name: x.as_band() for name, x in zip(wrt, plain.outputs, strict=True)}
    if not len(points):
        return [*outputs.values()]
    rows = np.hstack([values[points].reshape(len(points), -1) for values in batch.values()])
    _, first, same = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    if _is_rough(goal):
        tested = ()
    distinct, others = subset(batch, points[first]), [k for k in wrt if k not in tested]
    groups = [*filter(None, [others]), *([name] for name in wrt if name in tested)]
    for names in groups:
        bands = _Bands(gradients, [*map(wrt.index, names)], goal.limit_work // work // len(groups))
        moving = [name for name in wrt if name in (*names, *others)]
        limits = _limits(bands, distinct, moving, goal, elementwise)
        if names is not others and not elementwise and distinct[names[0]][0].size > 1:
            limits = [_without_jumps(bands, distinct, names[0], limits[0], goal)]
        for name, limit in zip(names, limits, strict=True):
            # Where no pole can hide, a NaN or an inf is still wrong.
            if bands.skipped_ties and not bands.skipped_poles:
                _undefine(limit, limit.state == UNRESOLVED, goal)
            outputs[name][points] = limit[same.ravel()]
    return [*outputs.values()]


def _is_rough(goal: Goal) -> bool:
    """Whether it is for the sensitivity, which crosses kinks and jumps, so any side will do."""
    return not goal.check_drift


@dataclass
class _Bands:
    """Encloses some of the gradients at nudged inputs, and rations mpmath's share of that."""

    gradients: Gradients
    places: Sequence[int]
    most: int  # nudged inputs that one step may take
    skipped_ties: bool = False
    skipped_poles: bool = False  # or other points at which the formula is singular

    def __call__(self, batch: Batch, goal: Goal) -> list[Exact]:
        most_slow = self.most // _MPMATH_COST
        if goal.certify or batch_size(batch) <= most_slow:
            return self._enclosed(batch, goal)
        found = self._enclosed(batch, replace(goal, max_bits=min(goal.max_bits, PRECISIONS[0] - 1)))
        slow = np.flatnonzero(_any(x.state == UNRESOLVED for x in found))
        self.skipped_ties |= len(slow) > most_slow and not goal.at_nudge
        self.skipped_poles |= len(slow) > most_slow and goal.at_nudge
        if len(slow := slow[:most_slow]):
            for whole, part in zip(found, self._enclosed(subset(batch, slow), goal), strict=True):
                whole[slow] = part
        return found

    def _enclosed(self, batch: Batch, goal: Goal) -> list[Exact]:
        outputs = self.gradients(batch, goal).outputs
        return [outputs[place].as_band() for place in self.places]


def _without_jumps(bands: _Bands, batch: Batch, name: str, limit: Exact, goal: Goal) -> Exact:
    """A tested argument's `limit`, but for what one element's jump does to another's gradient.

    Where it leaves out the gradient of the branch that is taken, that element is nudged alone.
    """
    shape = batch[name].shape
    (taken,) = bands({**batch, nudge_name(name): np.zeros(shape)}, goal)
    gap = np.abs(limit.closest(taken.near, goal.fmt).error(taken.near, goal.fmt))
    doubtful = (taken.state == KNOWN) & (limit.state < UNDEFINED) & ~(gap <= 1)
    doubtful, limit = doubtful.reshape(shape[0], -1), limit.map(lambda x: x.reshape(shape[0], -1))
    points, elements = np.nonzero(doubtful & (doubtful.cumsum(axis=1) <= goal.most_nudged))
    points, elements = points[: bands.most // 2], elements[: bands.most // 2]
    _undefine(limit, doubtful, goal)
    if len(points):
        units = 1.0 * (elements[:, None] == np.arange(doubtful.shape[1]))
        directions = np.stack([units, -units])
        (alone,) = _between(bands, subset(batch, points), [name], directions, goal, True)
        limit[points, elements] = alone.map(lambda x: x.reshape(units.shape)[units > 0])
    return limit.map(lambda x: x.reshape(shape))


def _undefine(x: Exact, mask: Array, goal: Goal) -> None:
    undefined = Exact.unresolved(x.state[mask].shape, goal.certify)
    undefined.state[...] = UNDEFINED
    x[mask] = undefined


def _any(masks: Iterable[Array]) -> Array:
    return np.any([x.reshape(len(x), -1).any(axis=1) for x in masks], axis=0)


def _singular(x: Exact) -> Array:
    return (x.state == UNDEFINED) | (x.state == INFINITE)


def _limits(
    gradients: _Bands, batch: Batch, wrt: Sequence[str], goal: Goal, elementwise: bool
) -> list[Exact]:
    # Towards the inside of the usual domains; by distinct amounts, so that every tie breaks.
    inward = np.hstack(
        [np.where(batch[name] > 0, -1.0, 1.0).reshape(batch_size(batch), -1) for name in wrt]
    )
    count = inward.shape[1]
    amounts = 1 + np.arange(count) / 2 ** count.bit_length()
    generic = inward * np.random.default_rng(0).permutation(amounts)
    # Opposite nudges have the same median, so a third breaks ties as a stable sort does.
    probes = [generic, -generic, *([inward * amounts] if count > 2 else [])]
    many = count > goal.most_nudged and not elementwise
    limits = _between(gradients, batch, wrt, np.stack(probes), goal, check_drift=not many)
    is_kinked = _any(_is_wide(x, goal) for x in limits)
    if many and not _is_rough(goal) and len(smooth := np.flatnonzero(~is_kinked)):
        directions = np.stack(probes)[:, smooth]  # only these are worth the check's cost
        checked = _between(gradients, subset(batch, smooth), wrt, directions, goal, True)
        for limit, better in zip(limits, checked, strict=True):
            limit[smooth] = better
    is_enough = elementwise and (len(wrt) == 1 or count > goal.most_nudged)
    if count == 1 or is_enough or _is_rough(goal):
        return limits
    most = 0 if many else gradients.most // (3 * count * (1 + len(_APPROACH)))
    kinked = np.flatnonzero(is_kinked)[:most]
    is_kinked[kinked] = False
    for limit in limits:  # at the other kinks, three nudges may have missed a side
        _undefine(limit, (~_admits_infinity(limit).T & is_kinked).T, goal)
    if len(kinked):
        singly = np.eye(count)[:, None] * inward[kinked] + generic[kinked] / 64
        rotated = [inward[kinked] * np.roll(amounts, n) for n in range(1, count)]
        directions = np.concatenate([singly, -singly, rotated])
        refined = _between(gradients, subset(batch, kinked), wrt, directions, goal, False)
        for limit, more in zip(limits, refined, strict=True):
            limit[kinked] = band([limit[kinked], more])
    return limits


def _is_pole(x: Exact) -> Array:
    """Where both ends of the band are infinite, so that no other side would add to it."""
    assert x.upper is not None
    return (x.state == INFINITE) & (x.upper.state == INFINITE)


def _admits_infinity(x: Exact) -> Array:
    """Where some side's gradient is no finite float, so that an inf must not count as wrong."""
    assert x.upper is not None
    return np.isin(x.state, _NO_FLOAT) | np.isin(x.upper.state, _NO_FLOAT)


def _is_wide(x: Exact, goal: Goal) -> Array:
    assert x.upper is not None
    wide = ~(np.abs(x.error(x.upper.near, goal.fmt)) <= 1) & ~_is_pole(x)
    return wide if x.unlisted is None else wide & ~x.unlisted


def _between(
    gradients: _Bands,
    batch: Batch,
    wrt: Sequence[str],
    directions: Array,
    goal: Goal,
    check_drift: bool,
) -> list[Exact]:
    """The band of limits along `directions`, which is (directions, points, inputs)."""
    count = len(directions)  # a point's nudges stay together, so that a ration settles whole points
    repeated = subset(batch, np.repeat(np.arange(batch_size(batch)), count))
    sizes = np.cumsum([batch[name][0].size for name in wrt])
    columns = np.split(directions.swapaxes(0, 1).reshape(-1, sizes[-1]), sizes[:-1], axis=1)

    def nudged(points: Array | slice, ulps: float) -> Batch:
        steps = {
            nudge_name(name): ulps * column.reshape(repeated[name].shape)
            for name, column in zip(wrt, columns, strict=True)
        }
        return subset({**repeated, **steps}, points)

    def enclosed(points: Array | slice, ulps: float, aim: Goal) -> list[Exact]:
        return gradients(nudged(points, ulps), aim)

    sides = enclosed(slice(None), _TIE_BREAK, goal)
    singular = [_singular(x) for x in sides]
    if len(points := np.flatnonzero(_any(singular))):
        approach = [enclosed(points, ulps, replace(goal, at_nudge=True)) for ulps in _APPROACH]
        for side, mask, *values in zip(sides, singular, *approach, strict=True):
            side[points] = _replaced(side[points], mask[points], _band_limit(values, goal))
    finite = [mask & (x.state == KNOWN) for x, mask in zip(sides, singular, strict=True)]
    if check_drift and not _is_rough(goal) and len(points := np.flatnonzero(_any(finite))):
        if not goal.certify:  # a witness is certified, and so always checked
            points = points[: max(_DRIFT_NUMBERS // sizes[-1], 1)]
        approach = [enclosed(points, ulps, drift_goal(goal)) for ulps in DRIFT_DISTANCES]
        for side, mask, *values in zip(sides, finite, *approach, strict=True):
            checked = unless_drifting(side[points], values, goal)
            side[points] = _replaced(side[points], mask[points], checked)
    return [band([x[n::count] for n in range(count)]) for x in sides]


def _replaced(old: Exact, mask: Array, new: Exact) -> Exact:
    """The bands of `old`, with those of `new` where `mask` holds."""
    result = old.map(np.copy)
    result[mask] = new[mask]
    return result


def _band_limit(values: Sequence[Exact], goal: Goal) -> Exact:
    """From the limit of the bands' lower ends to that of their upper ends."""
    limit = band([*extrapolate(values, goal), *extrapolate([x.upper or x for x in values], goal)])
    limit.unlisted = values[-1].unlisted
    return limit


def extrapolate(values: Sequence[Exact], goal: Goal) -> tuple[Exact, Exact]:
    """Two values that the limit lies between, from three values ever closer to the point.

    They settle, fade to zero, or grow as fast as a logarithm at least. Else it is unresolved.
    """
    first, second, last = values
    with np.errstate(all="ignore"):
        ulp = goal.fmt.ulp(last.near)
        earlier, later = second.near - first.near, last.near - second.near
        settled = np.abs(later / ulp + last.offset - second.offset) <= 4 * goal.tolerance
        # A logarithm's steps are equal. Any that shrink, as those of x^0.0001 do, may converge.
        steady = later / earlier > np.fmax(1 - 8 * goal.tolerance * ulp / abs(earlier), 0.99) - 1e-9
        outward = (earlier * np.sign(last.near) > 0) & steady
        growing = ~settled & (outward & (first.near * last.near > 0) | (last.state == BEYOND_RANGE))
        sizes = np.abs([x.near for x in values])
        fading = (sizes[1:] < sizes[:-1] / 2).all(axis=0) & (last.state == KNOWN)
    pole = last.like(np.copysign(np.inf, last.near))
    pole.state[...] = INFINITE
    unsettled = (last.state == KNOWN) & ~(settled | fading)
    limit = pole.where(growing, Exact.unresolved(ulp.shape, goal.certify).where(unsettled, last))
    return limit, last.like(np.zeros(ulp.shape)).where(fading, limit)


def drift_goal(goal: Goal) -> Goal:
    """What to enclose the values at `DRIFT_DISTANCES` with."""
    bits = min(goal.max_bits, _DRIFT_BITS)
    return replace(goal, certify=True, digits=_DRIFT_DIGITS, at_nudge=True, max_bits=bits)


def unless_drifting(limit: Exact, values: Sequence[Exact], goal: Goal) -> Exact:
    """A finite `limit`, checked against the values at `DRIFT_DISTANCES`.

    The format's precision cannot show a small term that diverges, as in 1 + 1e-30·log x. If the
    steps between the values do not shrink, the limit is infinite; if they shrink slowly, or lead
    elsewhere, it is unresolved. It stands where the values are themselves unresolved.
    """
    last = values[-1]
    resolved = np.all([x.state <= BEYOND_RANGE for x in values], axis=0)
    trend = np.zeros(resolved.shape)
    for place in map(tuple, np.argwhere(resolved & (limit.state == KNOWN))):
        texts = [x.decimals[place] for x in values if x.decimals is not None]
        trend[place] = _trend(texts, goal.fmt.smallest_normal)
    missed = ~(np.abs(limit.closest(last.near, goal.fmt).error(last.near, goal.fmt)) <= 1)
    outcome = limit.like(np.where(np.isinf(trend), trend, np.nan))
    outcome.state[...] = np.where(np.isinf(trend), INFINITE, UNRESOLVED)
    return _replaced(limit, resolved & (limit.state == KNOWN) & ((trend != 0) | missed), outcome)


def _trend(decimals: Sequence[str], least_size: float) -> float:
    """0 for three values that converge, ±inf for ones that diverge, and else NaN."""
    with mp.workdps(_DRIFT_DIGITS + 10):
        first, second, last = map(mp.mpf, decimals)
        earlier, later = second - first, last - second
        noise = max(abs(last), least_size) * mp.mpf(10) ** (3 - _DRIFT_DIGITS)
        if abs(later) <= noise or abs(later) < abs(earlier) / 2:
            return 0.0
        grows = earlier * later >= 0 and abs(later) >= abs(earlier) * (1 - 1e-9) - noise
        return np.copysign(np.inf, float(mp.sign(later))) if grows else np.nan
