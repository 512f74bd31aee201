"""The truth of a large graph: one point at a time, on arrays alone.

Among millions of elements some always cancel, and a slower rung would cost minutes. So each value
comes with its radius, and the caller decides whether that matters.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stablab.formats import Array, Format, without_repeats
from stablab.graph.node import toposort
from stablab.truth import enclosure, ladder
from stablab.truth.arithmetic import Arithmetic, is_infinite
from stablab.truth.choices import mark_choices
from stablab.truth.double_double.rung import DoubleDoubleBalls
from stablab.truth.elements import with_decimals
from stablab.truth.enclosure import Enclosure
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.float_intervals import FloatIntervals
from stablab.truth.interpreter import interpret
from stablab.truth.ladder import MOST_IN_DOUBLE_DOUBLE, Batch, Enclosed, Goal, batch_size, subset
from stablab.truth.normwise import NormwiseBalls
from stablab.truth.program import Program
from stablab.truth.rung import ArrayRung

_MOST_AS_A_LAST_RESORT = 2**20  # operations in double-doubles, for a narrower format than float64
_MOST_IN_INTERVALS = 2**27  # elements of all steps: about ten seconds


def enclose(program: Program, batch: Batch, goal: Goal) -> Enclosed:
    """As the ladder's, for a graph of any size. A large one reports no ties.

    At a tie, a value is undefined wherever it depends on the side or on the order.
    """
    found = (_with_radii if program.is_large else ladder.enclose)(program, batch, goal)
    # The sensitivity, which checks no drift, compares one choice with itself.
    if program.has_choices and goal.check_drift and batch_size(batch):
        mark_choices(program.outputs, batch, found.outputs, goal.fmt)
    return found


def _with_radii(program: Program, batch: Batch, goal: Goal) -> Enclosed:
    ladder.keep_freed_memory()
    count = batch_size(batch)
    points = [_at(program, subset(batch, slice(n, n + 1)), goal) for n in range(count)]
    if goal.certify:
        points = [[with_decimals(x, goal.fmt) for x in outputs] for outputs in points]
    if count == 1:
        return Enclosed(points[0], np.zeros(1, bool), np.zeros(1, np.int32))
    result = Enclosed.unresolved([y.shape for y in program.outputs], count, goal)
    for place, outputs in enumerate(points):
        for whole, part in zip(result.outputs, outputs, strict=True):
            whole[place : place + 1] = part
    return result


def _rungs(program: Program, fmt: Format) -> list[ArrayRung]:
    rungs: list[ArrayRung] = []
    if fmt.precision <= 24:
        rungs.append(NormwiseBalls())
        if sum(node.size for node in toposort(program.outputs)) <= _MOST_IN_INTERVALS:
            rungs.append(FloatIntervals())
    most = _MOST_AS_A_LAST_RESORT if rungs else MOST_IN_DOUBLE_DOUBLE
    return [*rungs, *[DoubleDoubleBalls()] * (program.operations <= most)]


def _at(program: Program, point: Batch, goal: Goal) -> list[Exact]:
    found: list[Exact] = []
    for rung in _rungs(program, goal.fmt):
        arithmetic = Arithmetic(rung)
        schedule = program.schedule(rung, plain := isinstance(rung, NormwiseBalls))
        names = [node.params["name"] for node, _ in schedule.steps if node.op == "input"]
        inputs = {name: arithmetic.exact(np.moveaxis(point[name], 0, -1)) for name in names}
        values, tied = interpret(schedule, arithmetic, inputs, either_way=True)
        with np.errstate(all="ignore"):
            pairs = zip(values, schedule.outputs, strict=True)
            found = [_read(rung, x.spread(node.shape, 1), goal.fmt) for x, node in pairs]
            for x in found:
                in_doubt = x.state == UNDEFINED if plain else np.False_
                if tied.any():
                    x.state[_is_wide(x, goal) | (x.state == UNRESOLVED)] = UNDEFINED
                x.state[in_doubt] = UNRESOLVED
            if _will_do(found, goal):
                break
    shapes = [(1, *y.shape) for y in program.outputs]
    return found or [replace(Exact.unresolved(shape), radius=np.zeros(shape)) for shape in shapes]


def _will_do(found: Sequence[Exact], goal: Goal) -> bool:
    if any(x.state.max() == UNRESOLVED for x in found):
        return False
    return not goal.narrow or not any(_is_wide(x, goal).any() for x in found)


def _is_wide(x: Exact, goal: Goal) -> Array:
    """Where a value is not known to the tolerance, even in ulps of the array's largest."""
    known = x.state == KNOWN
    largest = np.max(np.abs(x.near) - x.radii, initial=0, where=known)
    return known & (2 * x.radii > goal.tolerance * goal.fmt.ulp(largest))


def _read(rung: ArrayRung, value: Enclosure, fmt: Format) -> Exact:
    near, offset, radius = rung.centred(value.parts, fmt)
    state = np.zeros(near.shape, np.int8)  # KNOWN
    if not np.maximum(near.max(), -near.min()) + without_repeats(radius).max() < fmt.max:
        # From half an ulp past the largest value on, a number rounds to infinity.
        edge, size = fmt.max + float(fmt.ulp(fmt.max)) / 2, np.abs(near)
        state[~(size + radius < edge)] = UNRESOLVED
        state[(size - radius > edge) & np.isfinite(size)] = BEYOND_RANGE
    if (status := value.status) is not None and status.max() > enclosure.REAL:
        state[status == enclosure.DOUBTFUL] = UNRESOLVED
        state[status >= enclosure.UNDEFINED] = UNDEFINED
        state[is_infinite(status)] = INFINITE
        infinity = np.where(status == enclosure.MINUS_INFINITY, -np.inf, np.inf)
        near = np.where(state == INFINITE, infinity, near)
    if state.max() > BEYOND_RANGE:
        near = np.where(state >= UNDEFINED, np.nan, near)
        radius = np.where(state > BEYOND_RANGE, 0, radius)
    return Exact(near, offset, state, radius=radius).map(lambda x: np.moveaxis(x, -1, 0))
