"""Gradients at ties, kinks and removable singularities, from one-sided limits.

Three nudges of all inputs at once show whether the function is smooth. Where they disagree, each
input is also nudged on its own, and through every rank. Anything between the limits is right.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from stablab.formats import Array
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNDEFINED, Exact, band
from stablab.truth.ladder import Batch, Enclosed, Goal, nudge_name, size_of, subset

Gradients: TypeAlias = Callable[[Batch, Goal], Enclosed]

_TIE_BREAK = 2.0**-10  # ulps; small enough to cross nothing else, large enough for the fast rungs
_APPROACH = 2.0**-50, 2.0**-100, 2.0**-150  # ulps, where the formula is singular at the point
# With more inputs than this, a gradient at a kink is undefined, which only a NaN can fail.
MAX_NUDGED_INPUTS = 64


def true_gradients(
    gradients: Gradients, batch: Batch, wrt: Sequence[str], goal: Goal, elementwise: bool = False
) -> list[Exact]:
    """`gradients` encloses the gradient's formula, with one output for each of `wrt`.

    The elements of an `elementwise` function do not meet, so nudging all at once is enough.
    """
    plain = gradients(batch, goal)
    points = np.flatnonzero(plain.tied | _any(_singular(x) for x in plain.outputs))
    outputs = [x.as_band() for x in plain.outputs]
    if len(points):
        rows = np.hstack([values[points].reshape(len(points), -1) for values in batch.values()])
        _, first, same = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        limits = _limits(gradients, subset(batch, points[first]), wrt, goal, elementwise)
        for output, limit in zip(outputs, limits, strict=True):
            output[points] = limit[same.ravel()]
    return outputs


def _any(masks: Iterable[Array]) -> Array:
    return np.any([x.reshape(len(x), -1).any(axis=1) for x in masks], axis=0)


def _singular(x: Exact) -> Array:
    return (x.state == UNDEFINED) | (x.state == INFINITE)


def _limits(
    gradients: Gradients, batch: Batch, wrt: Sequence[str], goal: Goal, elementwise: bool
) -> list[Exact]:
    # Towards the inside of the usual domains; by distinct amounts, so that every tie breaks.
    inward = np.hstack(
        [np.where(batch[name] > 0, -1.0, 1.0).reshape(size_of(batch), -1) for name in wrt]
    )
    count = inward.shape[1]
    amounts = 1 + np.arange(count) / 2 ** count.bit_length()
    generic = inward * np.random.default_rng(0).permutation(amounts)
    # Opposite nudges have the same median, so a third breaks ties as a stable sort does.
    probes = [generic, -generic, *([inward * amounts] if count > 2 else [])]
    limits = _between(gradients, batch, wrt, np.stack(probes), goal)
    kinked = np.flatnonzero(_any(_is_wide(x, goal) for x in limits))
    if (
        count == 1
        or (elementwise and (len(wrt) == 1 or count > MAX_NUDGED_INPUTS))
        or not len(kinked)
    ):
        return limits
    if count > MAX_NUDGED_INPUTS:
        for limit in limits:
            undefined = Exact.unresolved(limit.state[kinked].shape, goal.certify)
            undefined.state[...] = UNDEFINED
            limit[kinked] = undefined
        return limits
    singly = np.eye(count)[:, None] * inward[kinked] + generic[kinked] / 64
    rotated = [inward[kinked] * np.roll(amounts, n) for n in range(1, count)]
    directions = np.concatenate([singly, -singly, rotated, [probe[kinked] for probe in probes]])
    refined = _between(gradients, subset(batch, kinked), wrt, directions, goal)
    for limit, better in zip(limits, refined, strict=True):
        limit[kinked] = better
    return limits


def _is_wide(x: Exact, goal: Goal) -> Array:
    assert x.upper is not None
    wide = ~(np.abs(x.error(x.upper.near, goal.fmt)) <= 1)
    return wide if x.unlisted is None else wide & ~x.unlisted


def _between(
    gradients: Gradients, batch: Batch, wrt: Sequence[str], directions: Array, goal: Goal
) -> list[Exact]:
    """The band of limits along `directions`, which is (directions, points, inputs)."""
    count = size_of(batch)
    repeated = subset(batch, np.tile(np.arange(count), len(directions)))
    sizes = np.cumsum([batch[name][0].size for name in wrt])
    columns = np.split(directions.reshape(-1, sizes[-1]), sizes[:-1], axis=1)

    def nudged(points: Array | slice, ulps: float) -> Batch:
        steps = {
            nudge_name(name): ulps * column.reshape(repeated[name].shape)
            for name, column in zip(wrt, columns, strict=True)
        }
        return subset({**repeated, **steps}, points)

    sides = [[x.as_band()] for x in gradients(nudged(slice(None), _TIE_BREAK), goal).outputs]
    points = np.flatnonzero(_any(_singular(x) for (x,) in sides))
    if len(points):
        moved = replace(goal, at_nudge=True)
        approach = [gradients(nudged(points, ulps), moved).outputs for ulps in _APPROACH]
        for side, *values in zip(sides, *approach, strict=True):
            at_point = side[0][points]
            singular, bands = _singular(at_point), [x.as_band() for x in values]
            ends = [*_extrapolate(bands, goal), *_extrapolate([x.upper or x for x in bands], goal)]
            limit = band(ends)
            assert limit.upper is not None
            low = limit.where(singular, at_point)
            low.upper = limit.upper.where(singular, at_point.upper or at_point)
            unlisted = [x.unlisted for x in (at_point, *bands) if x.unlisted is not None]
            low.unlisted = np.any(unlisted, axis=0) if unlisted else None
            side[0][points] = low
    return [
        band([x[start : start + count] for x in side for start in range(0, len(x.near), count)])
        for side in sides
    ]


def _extrapolate(values: Sequence[Exact], goal: Goal) -> tuple[Exact, Exact]:
    """Two values that the limit lies between, from three values ever closer to the point.

    They settle, fade to zero, or grow as fast as a logarithm at least. Else it is unresolved.
    """
    first, second, last = values
    with np.errstate(all="ignore"):
        ulp = goal.fmt.ulp(last.near)
        earlier, later = second.near - first.near, last.near - second.near
        settled = np.abs(later / ulp + last.offset - second.offset) <= 4 * goal.tolerance
        outward = (earlier * np.sign(last.near) > 0) & (later / earlier > 0.99)
        growing = ~settled & (outward & (first.near * last.near > 0) | (last.state == BEYOND_RANGE))
        sizes = np.abs([x.near for x in values])
        fading = (sizes[1:] < sizes[:-1] / 2).all(axis=0) & (last.state == KNOWN)
    pole = last.like(np.copysign(np.inf, last.near))
    pole.state[...] = INFINITE
    unsettled = (last.state == KNOWN) & ~(settled | fading)
    limit = pole.where(growing, Exact.unresolved(ulp.shape, goal.certify).where(unsettled, last))
    return limit, last.like(np.zeros(ulp.shape)).where(fading, limit)
