"""The reference for a function that cannot be traced: the function itself, run in float64.

Nothing is enclosed, so nothing is certified. What a formula would show is found by calling it.
"""

import math
from functools import cached_property

import numpy as np

from stablab.errors import naming
from stablab.evaluation import fixed_precision
from stablab.evaluation.float64_run import Float64Run
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.reference import Layout, Quantity, Reference
from stablab.evaluation.space import InputSpace
from stablab.formats import Array
from stablab.graph.node import LARGE
from stablab.inputs.families import cliffs
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset
from stablab.truth.program import cotangent_name

_WORK_OF_A_CALL, _WORK_OF_A_NUMBER = 200, 4
_MOST_DIFFERENCED = 2**20  # numbers in the calls that find one element's slopes


class Float64Reference(Reference):
    """Gives a function's float64 results, but for those that are NaN or are too noisy."""

    is_certified = False
    formula = None
    has_kinks = True
    has_branches = False

    def __init__(self, space: InputSpace, function: BoundFunction) -> None:
        with naming(function.target.label):
            super().__init__(space, function, function.shapes, [], cliffs(space.fmt))
            self.run = Float64Run(space, function)
            fixed_precision.check_format(self.run)
        if any(q.is_gradient for q in self.quantities) and not self.run.has_gradients:
            self.quantities = tuple(q for q in self.quantities if not q.is_gradient)

    def truth(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        with naming(self.function.target.label):
            results, outside = self.run(batch, of_gradients)
            noises = [(np.zeros(y.shape), np.zeros(y.shape, bool)) for y in results]
            if goal.check_drift:  # a rough value needs no estimate of its noise
                noises = self.run.noise(batch, of_gradients, results)
        truth = []
        for y, (noise, is_noisy) in zip(results, noises, strict=True):
            state = np.where(np.abs(self.fmt.round(y)) <= self.fmt.max, KNOWN, BEYOND_RANGE)
            state[is_noisy] = UNRESOLVED
            # A NaN may hide a value. But a NaN gradient fails whether or not there is one.
            state[np.isnan(y)] = UNDEFINED if of_gradients else UNRESOLVED
            state[outside] = UNDEFINED
            near = np.where(state <= BEYOND_RANGE, y, np.nan)
            decimals = np.vectorize(_decimal, [object])(near) if goal.certify else None
            radius = noise if self.is_large else None
            truth.append(Exact(near, np.zeros(y.shape), state, decimals, radius=radius))
        return truth

    def derived(self, batch: Batch, moved: Batch) -> dict[str, Array]:
        return {**batch, **moved}

    @cached_property
    def step_sizes(self) -> list[int]:
        return [self.space.size, *map(math.prod, self.shapes)]

    @cached_property
    def is_large(self) -> bool:
        return max(self.step_sizes) > LARGE

    @cached_property
    def work(self) -> int:
        return _WORK_OF_A_CALL + (1 if self.is_large else _WORK_OF_A_NUMBER) * sum(self.step_sizes)

    @cached_property
    def elementwise_size(self) -> int | None:
        """Found by changing half of the places at a time, which must leave the other half alone."""
        shape, examples = self.shapes[0], self.function.examples
        size, arrays = math.prod(shape), [k for k, x in examples.items() if x[0].size > 1]
        if any(other != shape for other in self.shapes) or (size == 1) == bool(arrays):
            return None
        if any(examples[name].shape[1:] != shape for name in arrays):
            return None
        before, _ = self.run(examples, False)
        other = {k: self._another(examples[k], k) for k in arrays}
        for bit in range((size - 1).bit_length()):
            half = (np.arange(size) >> bit & 1).astype(bool).reshape(shape)
            for changed in (half, ~half):
                mixed = {k: np.where(changed, x, examples[k]) for k, x in other.items()}
                after, outside = self.run({**examples, **mixed}, False)
                kept = [(x[~outside], y[~outside]) for x, y in zip(before, after, strict=True)]
                if outside.all() or not all(
                    np.array_equal(x[:, ~changed], y[:, ~changed], equal_nan=True) for x, y in kept
                ):
                    return None
        return size

    def _another(self, examples: Array, name: str) -> Array:
        """Other values of an argument: the next example's, or near ones if it has only one."""
        if name in self.space.problem.fixed and name in self.wrt:
            return examples + self.fmt.ulp(examples)
        return np.roll(examples, 1, axis=0)

    @cached_property
    def layouts(self) -> dict[Quantity, Layout]:
        """All elements count as linked, unless the function is elementwise in all its arguments."""
        inputs = [math.prod(self.space.domains[name].shape) for name in self.wrt]
        is_apart = all(size == self.elementwise_size for size in inputs)

        def labels(sizes: list[int]) -> Array:
            each = (np.arange(size, dtype=np.int32) * is_apart for size in sizes)
            return np.concatenate([np.zeros(0, np.int32), *each])

        joined = labels(inputs), labels([*map(math.prod, self.shapes)])
        return {q: Layout(labels([math.prod(self.shape_of(q))]), *joined) for q in self.quantities}

    def slope_signs(
        self, point: Batch, names: list[str], of_gradients: bool, place: int, element: int
    ) -> dict[str, Array]:
        """By autograd for a value; else by differences, of many inputs at once if need be."""
        if not of_gradients and self.run.has_gradients:
            weights = [np.zeros((1, *shape)) for shape in self.shapes]
            weights[place].flat[element] = 1
            picked = {**point, **{cotangent_name(n): x for n, x in enumerate(weights)}}
            slopes = zip(names, self.run(picked, True)[0], strict=True)
            return {name: np.where(x[0] < 0, -1, 1) for name, x in slopes}
        sizes = [point[name].size for name in names]
        count = int(np.clip(_MOST_DIFFERENCED // sum(sizes), 1, sum(sizes)))
        groups = np.split(np.arange(sum(sizes)) * count // sum(sizes), np.cumsum(sizes)[:-1])
        group_of = {k: x.reshape(point[k].shape[1:]) for k, x in zip(names, groups, strict=True)}
        batch = subset(point, np.zeros(count + 1, int))  # the last stays where it is
        for name, x in group_of.items():
            batch[name] += np.equal.outer(np.arange(count + 1), x) * self.fmt.ulp(point[name])
        y = self.run(batch, of_gradients)[0][place].reshape(batch_size(batch), -1)[:, element]
        return {name: np.where(y[x] < y[-1], -1, 1) for name, x in group_of.items()}


def _decimal(value: float) -> str:
    return repr(float(value) + 0.0)
