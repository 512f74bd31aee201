"""The limit of a formula at a point where it has no value, such as 0·log 0 or sin(x)/x at 0.

The inputs approach the point along several rays, while each exact infinity, such as a mask, is a
large number that grows. If that leaves it undefined, each exact zero is a small number that fades.
There is a limit if every ray along which the formula is defined gives the same finite one. As for
gradients, it is extrapolated from enclosures, and not itself proved.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stablab.formats import Array
from stablab.graph.node import REAL, Node, apply, argument, constant, toposort
from stablab.graph.primitives import ELEMENTWISE, Form
from stablab.graph.simplify import Simplifier
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact, band
from stablab.truth.ladder import PRECISIONS, Batch, Goal, batch_size, enclose, nudge_name, subset
from stablab.truth.limits import DRIFT_DISTANCES, drift_goal, extrapolate, unless_drifting
from stablab.truth.program import Program

_APPROACH = 2.0**-50, 2.0**-100, 2.0**-150  # ulps from the point
_MOST_PARTS = 6
_SIDE, _MIRROR, _DISTANCE = "ray side", "ray mirror", "ray distance"  # no argument's names
_MAKE_INFINITIES = {"input", "log", "log2", "log10", "log1p", "atanh", "erfinv", "ndtri", "lgamma"}
_MAX_BITS = 4096
# Input numbers that one enclosure leaves to mpmath. Further points stay unresolved.
_SLOW_NUMBERS = 2**9


class _Ray(NamedTuple):
    side: int
    mirror: float  # 0 or 1: a set of speeds or its mirror image. At 0.5, large numbers have one
    moving: int | None = None  # the one argument that moves; of a single one, every other element


_RAYS = _Ray(1, 0), _Ray(-1, 1), _Ray(1, 0.5), _Ray(1, 1), _Ray(-1, 0)


class Limits:
    """The finite limits of a graph's outputs."""

    def __init__(self, outputs: Sequence[Node], wrt: Sequence[str]) -> None:
        self.outputs, self.wrt = Simplifier()(outputs), wrt  # equal steps must move alike

    @cached_property
    def _with_large_numbers(self) -> Program:
        return Program(_approaching(self.outputs, zeros=False))

    @cached_property
    def _with_small_numbers(self) -> Program:
        return Program(_approaching(self.outputs, zeros=True))

    @property
    def _rays(self) -> list[_Ray]:
        """Along an axis, g/sqrt(v + g²) has another limit than where both move."""
        parts = min(len(self.wrt), _MOST_PARTS) if len(self.wrt) > 1 else 2
        return [*_RAYS, *(_Ray(1, 0, part) for part in range(parts))]

    def at(self, batch: Batch, wanted: Array, goal: Goal) -> Exact:
        """The limits of the `wanted` elements, as (points, elements of all outputs).

        One is UNDEFINED if there is no finite limit, and UNRESOLVED if that is not known.
        """
        common = Exact.unresolved(wanted.shape, goal.certify)
        common.state[...] = UNDEFINED
        ruled_out = ~wanted
        for ray in self._rays:
            states = (KNOWN, UNDEFINED) if ray.moving is None else (KNOWN,)
            undecided = ~ruled_out & np.isin(common.state, states)
            if not len(points := np.flatnonzero(undecided.any(axis=1))):
                continue
            so_far = common[points]
            own = self._along(subset(batch, points), undecided[points], ray, goal)
            both = (own.state == KNOWN) & (so_far.state == KNOWN) & undecided[points]
            differs = both & ~(np.abs(so_far.error(own.near, goal.fmt)) <= 1)
            # Few rays would not show it of each element, as of a one-hot whose place varies.
            ruled_out[points] |= differs.any(axis=1, keepdims=True)
            if ray.moving is not None:  # x·log(y) is taken to be 0 at (0, 0), as by convention
                continue
            ruled_out[points] |= (own.state == INFINITE) | (own.state == BEYOND_RANGE)
            common[points] = own.where(
                (so_far.state == UNDEFINED) | (own.state == UNRESOLVED), so_far
            )
        common.state[ruled_out] = UNDEFINED
        return common

    def _along(self, batch: Batch, wanted: Array, ray: _Ray, goal: Goal) -> Exact:
        """The limit along one ray. It is UNDEFINED where the formula is."""
        found = self._limit(self._with_large_numbers, batch, wanted, ray, goal)
        left = wanted & (found.state == UNDEFINED)
        if ray.moving is None and len(points := np.flatnonzero(left.any(axis=1))):
            more = self._limit(
                self._with_small_numbers, subset(batch, points), left[points], ray, goal
            )
            found[points] = more.where(left[points], found[points])
        return found

    def _limit(self, program: Program, batch: Batch, wanted: Array, ray: _Ray, goal: Goal) -> Exact:
        first = self._near(program, batch, ray, _APPROACH[0], goal)
        if not len(points := np.flatnonzero((wanted & (first.state == KNOWN)).any(axis=1))):
            return first
        some = subset(batch, points)
        closer = [self._near(program, some, ray, ulps, goal) for ulps in _APPROACH[1:]]
        last, limit = extrapolate([first[points], *closer], goal)
        limit = limit.like(np.zeros(limit.near.shape)).where(limit.near == 0, limit)
        if goal.certify:  # the check is slow, so it is for the limits that are shown
            closest = [self._near(program, some, ray, x, drift_goal(goal)) for x in DRIFT_DISTANCES]
            checked = unless_drifting(band([last, limit]), closest, goal)
            limit = limit.where(checked.state == KNOWN, checked)
        first[points] = limit
        return first

    def _near(self, program: Program, batch: Batch, ray: _Ray, ulps: float, goal: Goal) -> Exact:
        (side, mirror, moving), count = ray, batch_size(batch)
        moved = {
            **batch,
            **{k: np.full(count, float(x)) for k, x in ((_SIDE, side), (_MIRROR, mirror))},
            _DISTANCE: np.full(count, ulps),
        }
        for seed, name in enumerate(self.wrt):
            # Mirrored speeds alone would give a correlation the same value along every ray.
            rng = np.random.default_rng([seed, self._rays.index(ray) // 2])
            share = rng.random(batch[name].shape[1:])
            inward = np.where(batch[name] > 0, -1.0, 1.0)  # of the usual domains
            part = seed if len(self.wrt) > 1 else np.arange(share.size).reshape(share.shape) % 2
            speeds = (2 - share if mirror else 1 + share) * (moving is None or part == moving)
            moved[nudge_name(name)] = side * inward * ulps * speeds

        def enclosed(points: Array | slice, bits: int) -> Exact:
            aim = replace(goal, at_nudge=True, max_bits=bits)
            return _joined(enclose(program, subset(moved, points), aim).outputs)

        found = enclosed(slice(None), _MAX_BITS if goal.certify else PRECISIONS[0] - 1)
        slow = np.flatnonzero((found.state == UNRESOLVED).any(axis=1))
        most = _SLOW_NUMBERS // max(sum(batch[name][0].size for name in self.wrt), 1)
        if len(slow := slow[:most]) and not goal.certify:
            found[slow] = enclosed(slow, _MAX_BITS)
        return found


def _joined(outputs: Sequence[Exact]) -> Exact:
    """As (points, elements of all outputs)."""
    flat = [y.map(lambda x: x.reshape(len(x), -1)) for y in outputs]
    decimals = [y.decimals for y in flat if y.decimals is not None]
    return Exact(
        np.hstack([y.near for y in flat]),
        np.hstack([y.offset for y in flat]),
        np.hstack([y.state for y in flat]),
        np.hstack(decimals) if decimals else None,
    )


def _approaching(outputs: Sequence[Node], zeros: bool) -> list[Node]:
    """The graph with a large number for each exact infinity, and perhaps a small one for each zero.

    Each element has a speed of its own, so that a wholly masked softmax has no limit.
    """
    side, mirror, distance = (argument(name, (), REAL) for name in (_SIDE, _MIRROR, _DISTANCE))
    small = distance * distance  # so that 1/small outgrows an input's nudge: x·inf has no limit
    rng = np.random.default_rng(0)

    def speeds(shape: tuple[int, ...]) -> Node:
        share = rng.integers(2**20, size=shape) / 2**20
        return constant(1 + share) + mirror * constant(1 - 2 * share)

    def finite(x: Node, shape: tuple[int, ...]) -> Node:
        return apply("where", apply("isinf", x), apply("sign", x) * speeds(shape) / small, x)

    new: dict[Node, Node] = {}
    varying: set[Node] = set()
    infinite: set[Node] = set()  # constants
    for node in toposort(outputs):
        if node.op != "input" and varying.isdisjoint(node.args):
            own = node.op == "const" and np.isinf(node.params["value"]).any()
            if own or not infinite.isdisjoint(node.args):
                infinite.add(node)
            new[node] = node
            continue
        varying.add(node)
        args = [
            finite(arg, node.shape if node.form in ELEMENTWISE else arg.shape)
            if arg in infinite and arg.is_float
            else new[arg]
            for arg in node.args
        ]
        result = replace(node, args=tuple(args))
        if node.is_float and node.op in _MAKE_INFINITIES:
            result = finite(result, node.shape)
        if zeros and node.is_float and node.form is not Form.MOVE:
            result = apply(
                "where", apply("eq", result, 0), side * speeds(node.shape) * small, result
            )
        new[node] = result
    return [new[node] for node in outputs]
