"""The precision ladder: each rung passes on only the points that it could not settle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import TypeAlias

import numpy as np

from stablab.formats import Array, Format
from stablab.graph.structure import largest_by_group
from stablab.truth import enclosure, orders
from stablab.truth.arithmetic import Arithmetic, is_infinite
from stablab.truth.double_double.rung import DoubleDoubleBalls
from stablab.truth.enclosure import Enclosure
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.fingerprints import Fingerprinted
from stablab.truth.float_intervals import FloatIntervals
from stablab.truth.interpreter import interpret
from stablab.truth.multiprecision.rung import MpIntervals
from stablab.truth.program import Program, order_name
from stablab.truth.rung import Rung

Batch: TypeAlias = Mapping[str, Array]  # batch axis first

PRECISIONS = (128, 256, 512, 1280, 2560, 4096, 8192, 16384)
FAST_BITS = 106  # of double-doubles; a goal of no more never reaches mpmath
TOLERANCE = 0.01  # ulps
_GUARD_DIGITS = 2  # enclosed beyond those that are printed
# From this precision on, a rung that settles none of its first few points is not given more.
_TRIAL_BITS, _TRIAL_POINTS = 2560, 12
_SPARE_BITS = 8  # added to an estimate of the precision needed, since falling short costs a rung
_NUDGE_BITS = 512  # fewer seldom settle an input that is so near to a singularity
_LARGEST_NUDGE_SCALE = 16.0
# Elements alive at once: enough to hide Python's overhead, and fewer where each is an object.
_BLOCK, _MP_BLOCK, _LARGEST_BLOCK = 2**19, 2**16, 2**22
_LEAST_POINTS = 256
# The most operations of a large graph that the slower rungs are given: each is several seconds.
MOST_IN_DOUBLE_DOUBLE, MOST_IN_MPMATH = 2**26, 2**18


@dataclass(frozen=True)
class Goal:
    """How well a value is to be known, and how much may be spent on it."""

    fmt: Format
    certify: bool = False  # by mpmath alone, with decimals
    at_nudge: bool = False  # evaluate at the nudged inputs, instead of only deciding ties there
    tolerance: float = TOLERANCE
    max_bits: int = PRECISIONS[-1]
    check_drift: bool = True  # of a gradient's limit; it is slow, and a rough value needs none
    # With more inputs than this, a gradient at a kink is undefined, which only a NaN can fail.
    most_nudged: int = 64
    limit_work: int = 2**20  # for one step of a batch's limits; `Formula.work` is one input's
    digits: int = 22  # of the decimals
    narrow: bool = False  # of a large graph: climb on even where the first rung gives a radius
    # For each output, None or flat labels. Elements with one label are judged by their norm, so
    # each need only be known to the tolerance in ulps of the largest.
    groups: Sequence[Array | None] = field(default=(), compare=False)


@dataclass
class Enclosed:
    outputs: list[Exact]
    tied: Array  # points left unresolved because a comparison may be tied
    bits: Array  # the last precision that each point needed

    @classmethod
    def unresolved(cls, shapes: list[tuple[int, ...]], count: int, goal: Goal) -> "Enclosed":
        outputs = [Exact.unresolved((count, *shape), goal.certify) for shape in shapes]
        return cls(outputs, np.zeros(count, bool), np.zeros(count, np.int32))


def nudge_name(argument: str) -> str:
    """The batch entry that moves an argument, in ulps."""
    return f"nudge {argument}"


def subset(batch: Batch, points: Array | slice) -> dict[str, Array]:
    return {name: values[points] for name, values in batch.items()}


def concatenate(batches: Sequence[Batch]) -> dict[str, Array]:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def fast_rungs(fmt: Format) -> list[Rung]:
    return [FloatIntervals(), DoubleDoubleBalls()] if fmt.precision <= 24 else [DoubleDoubleBalls()]


def enclose(program: Program, batch: Batch, goal: Goal) -> Enclosed:
    """Every output at every point, within the goal's tolerance or else unresolved."""
    result = _enclose_in_stable_order(program, batch, goal)
    if program.open_sorts and not result.tied.all():
        _add_other_orders(result, program, batch, goal)
    return result


def _add_other_orders(result: Enclosed, program: Program, batch: Batch, goal: Goal) -> None:
    untied = np.flatnonzero(~result.tied)  # the others are enclosed again, with a nudge
    ties = _enclose_in_stable_order(
        program.ties, subset(batch, untied), replace(goal, certify=False, groups=())
    )
    for trial in orders.trials(program.open_sorts, ties.outputs):
        points, count = untied[trial.points], len(trial.orders[0])
        repeated = subset(batch, np.tile(points, count))
        repeated |= {order_name(n): np.concatenate(x) for n, x in enumerate(trial.orders)}
        found = _enclose_in_stable_order(program.reordered, repeated, goal)
        by_order = np.arange(count * len(points)).reshape(count, -1)
        result.tied[points] = found.tied[by_order].any(axis=0)
        for whole, part in zip(result.outputs, found.outputs, strict=True):
            whole[points] = orders.merged(part[by_order], trial.coverage, goal.fmt, goal.tolerance)


def _enclose_in_stable_order(program: Program, batch: Batch, goal: Goal) -> Enclosed:
    keep_freed_memory()
    count = batch_size(batch)
    result = Enclosed.unresolved([node.shape for node in program.outputs], count, goal)
    # The precision that each point asks for next; inf once it is done.
    wanted = np.zeros(count, np.float32)
    rungs = [] if goal.certify else fast_rungs(goal.fmt)
    precisions = [bits for bits in PRECISIONS if bits <= goal.max_bits]
    if goal.at_nudge and goal.max_bits >= _NUDGE_BITS and not program.is_large:
        precisions = [bits for bits in precisions if bits >= _NUDGE_BITS]
    if program.is_large:
        slow = program.operations > MOST_IN_DOUBLE_DOUBLE
        rungs = [x for x in rungs if isinstance(x, FloatIntervals) or not slow]
        precisions = precisions[: program.operations <= MOST_IN_MPMATH]
    for rung in chain[Rung | int](rungs, precisions):
        bits = rung if isinstance(rung, int) else rung.bits
        last = bits >= goal.max_bits
        if not count or wanted.min() == np.inf:
            break
        points = np.flatnonzero(wanted <= (2 * bits if last else max(bits, PRECISIONS[0])))
        if not len(points):
            continue
        climb = _Climb(program, batch, goal, MpIntervals(rung) if isinstance(rung, int) else rung)
        if bits >= _TRIAL_BITS and len(points) > 2 * _TRIAL_POINTS:
            trial = points[np.linspace(0, len(points) - 1, _TRIAL_POINTS).astype(int)]
            climb.settle(trial, result, wanted)
            if np.isfinite(wanted[trial]).all():
                continue
            points = np.setdiff1d(points, trial)
        for block in np.array_split(points, -(-len(points) // climb.block)):
            climb.settle(block, result, wanted)
    return result


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each block's arrays back to the kernel, which doubles their cost.

    It keeps up to twice the largest allocation that it has seen freed. This one is never touched.
    """
    np.empty(30 * 2**20, np.uint8)


class _Climb:
    """One rung's work on a batch."""

    def __init__(self, program: Program, batch: Batch, goal: Goal, rung: Rung) -> None:
        self.batch, self.goal, self.rung = batch, goal, rung
        self.may_repeat = not program.is_large or program.operations <= MOST_IN_MPMATH
        self.schedule = program.schedule(rung)
        self.names = [node.params["name"] for node, _ in self.schedule.steps if node.op == "input"]
        relative = 10.0 ** -(goal.digits + _GUARD_DIGITS)
        self.tolerance = relative / goal.fmt.eps if goal.certify else goal.tolerance
        is_sharp = goal.certify or any(name.startswith(nudge_name("")) for name in batch)
        self.groups = [None] * len(program.outputs) if is_sharp or not goal.groups else goal.groups
        size = max(self.schedule.peak_size, 1)
        fast = max(_BLOCK // size, min(_LEAST_POINTS, _LARGEST_BLOCK // size))
        self.block = max(_MP_BLOCK // size if isinstance(rung, MpIntervals) else fast, 1)

    def settle(self, points: Array, result: Enclosed, wanted: Array) -> None:
        """Record what this rung knows of `points`, and the precision that each wants next."""
        arithmetic = Arithmetic(self.rung)
        self._settle(arithmetic, points, result, wanted)
        # More bits never decide a comparison of equal, inexact values.
        undecided = points[arithmetic.undecided & np.isfinite(wanted[points])]
        if len(undecided) and self.may_repeat:
            self._settle(Arithmetic(Fingerprinted(self.rung)), undecided, result, wanted)

    def _settle(
        self, arithmetic: Arithmetic, points: Array, result: Enclosed, wanted: Array
    ) -> None:
        contiguous = points[-1] - points[0] == len(points) - 1
        key = slice(points[0], points[-1] + 1) if contiguous else points
        with np.errstate(all="ignore"):
            values, tied = self._run(arithmetic, key)
            missing = np.zeros(len(points))  # the widest open enclosure, in tolerances
            for node, value, known, labels in zip(
                self.schedule.outputs, values, result.outputs, self.groups, strict=True
            ):
                if isinstance(arithmetic.rung, Fingerprinted):
                    value = Enclosure(value.parts[:-1], value.status)
                found, width = self._read(value.spread(node.shape, len(points)), labels)
                if tied.any():
                    found.state[..., np.broadcast_to(tied, len(points))] = UNRESOLVED
                found = found.map(lambda x: np.moveaxis(x, -1, 0))
                if result.bits[key].any():
                    found = found.where(known.state[key] == UNRESOLVED, known[key])
                known[key] = found
                if (still_open := found.state == UNRESOLVED).any():
                    excess = np.fmax(np.moveaxis(width, -1, 0) / self.tolerance, 1) * still_open
                    excess = np.where(still_open, excess, 0).reshape(len(points), -1)
                    missing = np.maximum(missing, excess.max(axis=1))
        result.tied[key], result.bits[key] = tied, self.rung.bits
        wanted[key] = np.inf
        if len(still := np.flatnonzero((missing != 0) & ~tied)):
            wanted[points[still]] = self._next_precision(missing[still])

    def _next_precision(self, missing: Array) -> Array | float:
        """Enough bits to close the widest enclosure, or twice as many if it has no bound."""
        bits = self.rung.bits
        if isinstance(self.rung, FloatIntervals):  # its widths say more of its range than its bits
            return 0.0
        unbounded = 0 if bits < PRECISIONS[0] else 2 * bits
        with np.errstate(divide="ignore"):
            estimate = np.minimum(bits + np.log2(missing) + _SPARE_BITS, self.goal.max_bits)
        return np.where(np.isfinite(missing), estimate, min(unbounded, self.goal.max_bits))

    def _run(self, arithmetic: Arithmetic, key: Array | slice) -> tuple[list[Enclosure], Array]:
        def exact(values: Array) -> Enclosure:
            return arithmetic.exact(np.moveaxis(values, 0, -1))

        inputs = {name: exact(self.batch[name][key]) for name in self.names}
        nudged = dict(inputs)
        for name in self.names:
            if nudge_name(name) in self.batch:
                # An ulp of a huge input would be no small step for the function.
                ulp = self.goal.fmt.ulp(
                    np.fmin(np.abs(self.batch[name][key]), _LARGEST_NUDGE_SCALE)
                )
                ulps = self.batch[nudge_name(name)][key]
                step = arithmetic.apply("mul", exact(ulps), exact(ulp))
                nudged[name] = arithmetic.apply("add", inputs[name], step)
        if not any(name.startswith(nudge_name("")) for name in self.batch):
            return interpret(self.schedule, arithmetic, inputs)
        if self.goal.at_nudge:
            return interpret(self.schedule, arithmetic, nudged)[0], np.zeros(1, bool)
        return interpret(self.schedule, arithmetic, inputs, nudged)

    def _read(self, value: Enclosure, labels: Array | None) -> tuple[Exact, Array]:
        near, offset, width = self.rung.measure(value.parts, self.goal.fmt)
        if labels is not None and not (width <= self.tolerance).all():
            width = np.fmin(width, self._width_in_group(value, near, width, labels))
        state = ~(width <= self.tolerance) * UNRESOLVED  # else KNOWN, which is 0
        if (large := ~(np.abs(near) < self.goal.fmt.max)).any():
            far = (state == KNOWN) & (np.abs(near) >= 2 * self.goal.fmt.max)
            state += far * BEYOND_RANGE
            near, places = near.copy(), np.nonzero(large & ~far)
            state[places], near[places] = self._beyond(
                value.at(places), state[places], near[places]
            )
        if (status := value.status) is not None and status.max() > enclosure.REAL:
            state[status == enclosure.DOUBTFUL] = UNRESOLVED
            state[status >= enclosure.UNDEFINED] = UNDEFINED
            state[is_infinite(status)] = INFINITE
            near = np.where(state == INFINITE, np.inf, np.where(state >= UNDEFINED, np.nan, near))
            near = np.where(status == enclosure.MINUS_INFINITY, -np.inf, near)
            width = np.where(status == enclosure.DOUBTFUL, np.inf, width)
        if (still_open := state == UNRESOLVED).any():
            near = np.where(still_open, np.nan, near)
        if self.goal.certify and isinstance(self.rung, MpIntervals):
            decimals = self.rung.decimals(value.parts, self.goal.digits)
            return Exact(near, offset, state, decimals), width
        return Exact(near, offset, state), width

    def _width_in_group(self, value: Enclosure, near: Array, width: Array, labels: Array) -> Array:
        """Each width, in ulps of the largest value of its group that is known."""
        is_known = (width <= self.tolerance) & (value.statuses <= enclosure.REAL)
        sizes = np.where(is_known, np.abs(near), 0).clip(0, self.goal.fmt.max)
        largest = largest_by_group(sizes.reshape(len(labels), -1).T, labels, labels)
        functions, shift = self.rung.functions, self.rung.exact(largest.T.reshape(near.shape))
        shifted = functions["add"](functions["abs"](value.parts), shift)
        # The sum may be a binade higher, and `abs` folds an enclosure of zero in half.
        return 4 * self.rung.measure(shifted, self.goal.fmt)[2]

    def _beyond(self, value: Enclosure, state: Array, near: Array) -> tuple[Array, Array]:
        """Mark what certainly rounds to infinity: half an ulp or more past the largest value."""
        fmt, rung = self.goal.fmt, self.rung
        top, half_ulp = (rung.exact(np.array([x])) for x in (fmt.max, float(fmt.ulp(fmt.max)) / 2))
        edge = rung.functions["add"](top, half_ulp)
        positive = ~rung.order(value.parts, edge)[0]
        negative = ~rung.order(value.parts, rung.functions["neg"](edge))[2]
        beyond = positive | negative | (state == KNOWN) & np.isinf(near)
        signed = np.where(positive, np.inf, np.where(negative, -np.inf, near))
        return np.where(beyond, BEYOND_RANGE, state), np.where(state == KNOWN, near, signed)
