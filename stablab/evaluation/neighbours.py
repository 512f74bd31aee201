"""The neighbours of an input, which tell a sound result from one that is right by luck.

Amid cancellation, rounding errors happen to cancel at some inputs. Another machine, or any other
order of the same steps, does not share that luck.
"""

import numpy as np

from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.space import InputSpace
from stablab.formats import Array
from stablab.graph.node import LARGE
from stablab.inputs.kinds import KINDS
from stablab.truth.ladder import Batch, subset

# Scaling all inputs alike changes every rounding, but keeps zeros, ties and constant rows.
NEARBY = 1 + np.array([-29.3, -19.1, -11.7, -4.3, 5.9, 13.1, 21.7, 30.7]) / 1024
# Factors up to 2, of which any first few are evenly spread.
OCTAVE = 2 ** (np.arange(1, 97) * 0.6180339887 % 1)


def has_neighbours(space: InputSpace) -> bool:
    """Whether inputs can be moved. The user's own values cannot; large ones are never lucky."""
    return space.size <= LARGE and not all(map(space.problem.is_given, space.wrt))


def neighbours(
    evaluation: Evaluation, key: Key, points: Array, factors: Array = NEARBY
) -> Evaluation:
    """One row evaluated at each point times each factor. There its key is `(0, key[1])`."""
    space, batch = evaluation.evaluator.space, evaluation.batch
    return evaluation.evaluator.only(key)(_scaled(space, batch, points, factors))


def fails_nearby(
    evaluation: Evaluation,
    key: Key,
    level: int,
    points: Array,
    factors: Array = NEARBY,
    share: float = 1.0,
) -> Array:
    """For each point, whether a neighbour's error is above this share of the level's threshold."""
    if not (len(points) and len(factors)):
        return np.zeros(len(points), bool)
    row = neighbours(evaluation, key, points, factors).verdicts.get((0, key[1]))
    failing = row.may_fail(level, share) if row else np.zeros(len(points), bool)
    return np.any(failing.reshape(len(points), -1), axis=1)


def passes_an_octave(
    evaluation: Evaluation, key: Key, level: int, points: Array, count: int
) -> Array:
    """For each point, whether `count` inputs pass down to half of it, or else up to twice it.

    Where most inputs are lucky, so are the nearest. Roundings repeat in each octave, so one octave
    shows them all; and the edge of a failing region lies on one side only.
    """

    def distinct(point: int, factors: Array) -> int:
        moved = _scaled(evaluation.evaluator.space, evaluation.batch, np.array([point]), factors)
        return len({b"".join(x[n].tobytes() for x in moved.values()) for n in range(count)})

    sound, sides = np.zeros(len(points), bool), (1 / OCTAVE[:count], OCTAVE[:count])
    room = np.array([[distinct(point, factors) for point in points] for factors in sides])
    for factors, own in zip(sides, room, strict=True):
        # At the end of a range one side holds only the point itself, which shows nothing.
        left = np.flatnonzero(~sound & (2 * own >= room.max(axis=0)))
        for part in np.split(factors, [len(NEARBY)]):  # most failures show early
            left = left[~fails_nearby(evaluation, key, level, points[left], part)]
        sound[left] = True
    return sound


def _scaled(space: InputSpace, batch: Batch, points: Array, factors: Array) -> dict[str, Array]:
    """Each point times each factor, within the study's ranges. The user's own values stay."""
    problem, moved = space.problem, subset(batch, np.repeat(points, len(factors)))
    for name in (name for name in space.wrt if not problem.is_given(name)):
        if KINDS[space.domains[name].kind].axes and np.isfinite(problem.bounds(name)).all():
            continue  # a distribution or a rotation, which no scaling keeps in its domain
        x = moved[name]
        low, high = space.fmt.inside(*problem.bounds(name)) or (0, 0)
        with np.errstate(all="ignore"):
            inside = np.clip((x.T * np.tile(factors, len(points))).T, low, high)
        moved[name] = np.where(np.isfinite(x), space.fmt.round(inside), x)
    return moved
