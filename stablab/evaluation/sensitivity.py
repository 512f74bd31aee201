"""The sensitivity, S: how far the truth moves when the inputs move by one ulp, from below.

Steps are finite, because derivatives vanish on constant rows. A matrix that is solved with or
factorised, and a signal that is transformed, moves by ulps of its largest element, as
`matrices.py` explains.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stablab.evaluation.cache import Truth
from stablab.evaluation.reference import Reference
from stablab.formats import Array, Format, Shape
from stablab.truth.exact import BEYOND_RANGE, Exact
from stablab.truth.ladder import FAST_BITS, Batch, Goal, subset
from stablab.truth.program import cotangent_name

# Up to this many inputs each is moved on its own. Beyond, all move at once, each in the direction
# that its derivative favours, which is S to first order.
MAX_SINGLE_MOVES = 64
QUICK_MOVES, _KINK_MOVES = 4, 16
_MAX_BITS = 2560
_ROUGH_TOLERANCES = 2.0**24, 2.0**10  # ulps


class Sensitivity:
    """Lower bounds on S for a batch's values, or for its gradients, shared by all targets.

    Inputs move by one ulp of the format `ulps`, which may be narrower than their own. Of each
    array, only the `elements` that are graded are kept.
    """

    def __init__(
        self,
        reference: Reference,
        enclose: Truth,
        batch: Batch,
        truth: Sequence[Exact],
        of_gradients: bool,
        ulps: Format,
        elements: Sequence[Array | None],
    ) -> None:
        self.ulps, self._enclose, self.elements = ulps, enclose, elements
        self.reference, self.batch, self.of_gradients = reference, batch, of_gradients
        self._budget = reference.space.problem.study.budget
        self.is_large = any(x.radius is not None for x in truth)
        self.truth = self._graded(truth)
        self.bounds = [np.zeros(x.near.shape) for x in self.truth]
        self.full = [np.zeros(x.near.shape, bool) for x in self.truth]
        cotangents = (
            [cotangent_name(n) for n in range(len(reference.shapes))] if of_gradients else []
        )
        self.names = [*reference.wrt, *cotangents]
        self.sizes = [batch[name][0].size for name in self.names]
        self.is_brief = self.is_large or self._budget.is_brief
        self._pairs = 0
        self._by_norm = self._axes_of_norms(cotangents)
        self.is_cheap = sum(self.sizes) <= 2

    def _axes_of_norms(self, cotangents: Sequence[str]) -> dict[str, int]:
        """For each matrix and signal, how many of its last axes share a norm."""
        reference, function = self.reference, self.reference.function
        axes = dict.fromkeys([*reference.signals, *cotangents] if reference.signals else (), 1)
        axes |= dict.fromkeys(reference.matrices.moved_by_norm if reference.matrices else (), 2)
        pairs = {*function.passing.complex, *map(cotangent_name, function.complex_outputs)}
        axes = {name: n + (name in pairs) for name, n in axes.items()}
        return {name: n for name, n in axes.items() if self.batch[name].ndim > n}

    def _moved_by_norm(self, x: Array, step: Array, axes: int) -> Array:
        """Matrices or signals with each element moved by ulps of the largest."""
        largest = np.abs(x).max(axis=tuple(range(-axes, 0)), keepdims=True).clip(0, self.ulps.max)
        with np.errstate(over="ignore"):
            return x + step * self.ulps.ulp(largest)

    def _graded(self, truth: Sequence[Exact]) -> list[Exact]:
        flat = [x.map(lambda part: part.reshape(len(part), -1)) for x in truth]
        return [x if own is None else x[:, own] for x, own in zip(flat, self.elements, strict=True)]

    def quickly(self, points: Array, attempt: int) -> None:
        """Raise the bounds by one move: of all inputs at random, all upwards, or the largest.

        It depends on nothing but the point, so that a replay agrees. Among a large array's many
        elements some hardly change at any one move, so there each is another random one.
        """
        if self.is_large:
            signs = _signs(attempt, (1, 1, sum(self.sizes))).repeat(len(points), axis=1)
            self._raise(points, self._changes(points, signs)[0])
            return
        inputs = np.hstack(
            [self.batch[name][points].reshape(len(points), -1) for name in self.names]
        )
        random = np.random.default_rng(0).choice([-1, 1], inputs.shape[1])
        largest = np.arange(inputs.shape[1]) == np.abs(inputs).argmax(axis=1, keepdims=True)
        steps = (random, 1, -1 * largest, -random)[attempt]
        self._raise(points, self._changes(points, np.broadcast_to(steps, (1, *inputs.shape)))[0])

    def fully(
        self, points: Array, picks: Sequence[tuple[int, int]], for_warning: bool = False
    ) -> None:
        """Compute S in full for each point's picked (array, element), and others if it is free.

        A scan moves many inputs singly only for more than a warning, and only as far as the fast
        rungs settle that. It adds the steepest move, at any precision.
        """
        count = sum(self.sizes)
        if count <= self._budget.single_moves or self.reference.elementwise_size:
            self._singly(np.flatnonzero(np.bincount(points)), _MAX_BITS)  # quicker than np.unique
            for full in self.full:
                full[points] = True
            return
        if count <= MAX_SINGLE_MOVES and not for_warning:
            self._singly(np.unique(points), FAST_BITS)
        steps = np.array(
            [self._steepest(point, *pick) for point, pick in zip(points, picks, strict=True)]
        )
        for changes in self._changes(points, np.stack([steps, -steps][: 2 - self.is_large])):
            self._raise(points, changes)
        for point, (place, element) in zip(points, picks, strict=True):
            self.full[place][point, element] = True

    def _singly(self, points: Array, max_bits: int) -> None:
        count = sum(self.sizes)
        # An elementwise function's elements can all move at once, one argument at a time.
        by_argument = np.repeat(np.eye(len(self.sizes), dtype=np.int8), self.sizes, axis=1)
        units = by_argument if self.reference.elementwise_size else np.eye(count)
        steps = np.concatenate([units, -units])[:, None].repeat(len(points), axis=1)
        by_array = zip(*self._changes(points, steps, max_bits), strict=True)
        each_way = (np.reshape(x, (2, len(units), *x[0].shape)) for x in by_array)
        with np.errstate(over="ignore"):
            self._raise(points, [x.max(axis=0).sum(axis=0) for x in each_way] if count else [])

    def across_kinks(self, points: Array) -> None:
        """Move all inputs at once, which may cross a kink that no single one reaches."""
        if not len(points) or self.reference.elementwise_size or not self.reference.has_kinks:
            return
        signs = np.random.default_rng(1).choice([-1, 1], (_KINK_MOVES // 2, 1, sum(self.sizes)))
        steps = np.concatenate([signs, -signs]).repeat(len(points), axis=1)
        for changes in self._changes(points, steps):
            self._raise(points, changes)

    def both_ways(self, points: Array) -> None:
        """Make a new random move and its opposite, of which one may cross a sharp bend."""
        self._pairs += 1
        signs = _signs(QUICK_MOVES + self._pairs, (1, 1, sum(self.sizes))).repeat(len(points), 1)
        for changes in self._changes(points, np.concatenate([signs, -signs])):
            self._raise(points, changes)

    def _raise(self, points: Array, changes: Sequence[Array]) -> None:
        for bound, change in zip(self.bounds, changes, strict=False):
            if (points[1:] > points[:-1]).all():  # which is far quicker
                bound[points] = np.maximum(bound[points], change)
            else:
                np.maximum.at(bound, points, change)

    def _changes(self, points: Array, steps: Array, max_bits: int = _MAX_BITS) -> list[list[Array]]:
        """For each move in `steps`, which is (moves, points, inputs), the change in each array."""
        if not steps.size:
            return []
        if self.is_large and steps.shape[0] * steps.shape[1] > 1:  # one at a time, for memory
            each = [
                [
                    self._changes(points[[n]], move[None, [n]], max_bits)[0]
                    for n in range(len(points))
                ]
                for move in steps
            ]
            return [[np.concatenate(x) for x in zip(*move, strict=True)] for move in each]
        fmt, repeated = self.reference.fmt, np.tile(points, len(steps))
        moved = self.reference.derived(subset(self.batch, repeated), {})
        columns = np.split(steps.reshape(len(repeated), -1), np.cumsum(self.sizes)[:-1], axis=1)
        for name, column in zip(self.names, columns, strict=True):
            x, step = moved[name], column.reshape(moved[name].shape)
            if name in self._by_norm:
                moved[name] = self._moved_by_norm(x, step, self._by_norm[name])
            elif self.is_large and np.abs(x).max() < self.ulps.max:  # quicker, and as far
                moved[name] = x + step * self.ulps.ulp(x)
            elif self.ulps == fmt:
                moved[name] = fmt.step(x, step)
            else:
                moved[name] = x + step * self.ulps.ulp(np.clip(x, -self.ulps.max, self.ulps.max))
        changes = self._distances(repeated, moved, Goal(fmt, max_bits=max_bits, check_drift=False))
        return [
            [x[n * len(points) : (n + 1) * len(points)] for x in changes] for n in range(len(steps))
        ]

    def _distances(self, points: Array, moved: Batch, goal: Goal) -> list[Array]:
        """How far each array's truth is from that of `points` at the `moved` inputs.

        An ill-conditioned matrix needs mpmath for a hundredth of an ulp. But its results change by
        so many ulps that the fast rungs give a hundredth of the change.
        """

        def measured(some: Array | slice, aim: Goal) -> list[Array]:
            found = self._graded(self._enclose(subset(moved, some), aim, self.of_gradients))
            pairs = zip(self.truth, found, strict=True)
            return [_distance(before[points[some]], after, goal.fmt) for before, after in pairs]

        if not self.reference.matrices or goal.fmt.precision <= 24 or self.is_large:
            return measured(slice(None), goal)
        changes, left = [np.zeros(x[points].shape) for x in self.bounds], np.arange(len(points))
        rough = (replace(goal, tolerance=x, max_bits=FAST_BITS) for x in _ROUGH_TOLERANCES)
        for aim in (*rough, goal):
            for whole, part in zip(changes, found := measured(left, aim), strict=True):
                whole[left] = part
            if not len(left := left[~self._exceed(points[left], found, 100 * aim.tolerance)]):
                break
        return changes

    def _exceed(self, points: Array, changes: Sequence[Array], ulps: float) -> Array:
        """The points at which all that is judged apart has changed by this many of its ulps."""
        found, groupings = np.ones(len(points), bool), self.reference.groupings[self.of_gradients]
        for truth, change, grouping in zip(self.truth, changes, groupings, strict=True):
            sizes = np.abs(truth.near[points])
            if grouping:
                sizes, change = grouping.largest(sizes), grouping.largest(change)
            found &= (change >= ulps * self.reference.fmt.ulp(sizes)).all(axis=1)
        return found

    def _steepest(self, point: int, place: int, element: int) -> Array:
        """The signs of one element's derivatives. A wrong one only weakens the bound."""
        inputs = subset(self.batch, slice(point, point + 1))
        if (graded := self.elements[place]) is not None:
            element = int(graded[element])
        signs = self.reference.slope_signs(inputs, self.names, self.of_gradients, place, element)
        return np.concatenate([signs[name].ravel() for name in self.names])


def _signs(seed: int, shape: Shape) -> Array:
    return np.random.default_rng(seed).integers(0, 2, shape, np.int8) * 2 - 1


def _distance(before: Exact, after: Exact, fmt: Format) -> Array:
    """The gap between two values, or two bands' nearest ends; 0 outside the domain."""

    def gap(high: Exact, low: Exact) -> Array:
        rests = high.offset * fmt.ulp(high.near) - low.offset * fmt.ulp(low.near)
        usable = (high.state <= BEYOND_RANGE) & (low.state <= BEYOND_RANGE)
        return np.where(
            usable & np.isfinite(high.near) & np.isfinite(low.near),
            (high.near - low.near) + rests - (high.radii + low.radii),
            0,
        )

    with np.errstate(all="ignore"):
        rise, fall = gap(after, before.upper or before), gap(before, after.upper or after)
        return np.maximum(np.maximum(rise, fall), before.change_in_any_order(after, fmt))
