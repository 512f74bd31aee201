"""The reference in one input space: its exact values, and which elements are linked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.cache import TruthCache
from stablab.evaluation.examples import order_one
from stablab.evaluation.formula import Formula
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.matrices import Matrices
from stablab.evaluation.norms import Grouping
from stablab.evaluation.space import InputSpace
from stablab.formats import Array, Shape
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset
from stablab.truth.program import cotangent_name


@dataclass(frozen=True)
class Quantity:
    """An output's value, or an argument's gradient."""

    is_gradient: bool
    place: int  # among the outputs, or among the float arguments
    wrt: str | None = None

    @property
    def output(self) -> int | None:
        return None if self.is_gradient else self.place


@dataclass(frozen=True)
class Layout:
    """The groups of linked elements: flat labels, equal for those that share inputs."""

    elements: Array
    inputs: Array  # of all float arguments, joined
    outputs: Array  # of all outputs, joined; only for gradients


@dataclass(frozen=True, order=True)
class Unit:
    """A quantity's largest size on inputs of order 1, capped at 1; and how it shrinks with them."""

    size: float
    degree: int
    factors: tuple[str, ...] = ()  # other arguments, to each of which a gradient is proportional


class Reference(ABC):
    """The function that gives the exact values. Every target in its space shares it."""

    is_certified: bool  # whether its values are enclosed
    formula: Formula | None
    is_a_search: bool = False  # whether it narrows in on its result, as a bisection does
    matrices: Matrices | None = None  # its linear algebra, if it is known to have any
    signals: Collection[str] = ()  # the arguments that it takes Fourier transforms of

    def __init__(
        self,
        space: InputSpace,
        function: BoundFunction,
        shapes: list[Shape],
        constants: Sequence[float],
        marks: Mapping[str, float],
    ) -> None:
        self.function, self.fmt, self.wrt = function, space.fmt, space.wrt
        self.shapes, self.constants = shapes, constants  # the latter, as written in its formula
        if not shapes or any(0 in shape for shape in shapes):
            what = "an empty array" if shapes else "no array"
            raise StablabError(f"the function returned {what}").of_kind("no-output")
        assumed = [c for assumption in space.problem.assumptions for c in assumption.constants]
        matrices = [k for k in self.matrices.sources if k in space.drawn] if self.matrices else []
        self.space = replace(
            space, constants=[*constants, *assumed], marks=marks, matrices=matrices
        )
        self.quantities = tuple(Quantity(False, place) for place in range(len(shapes)))
        # The gradients of long rows would cost a scan more than all else.
        is_costly = space.problem.study.budget.is_brief and (space.length or 0) > DEFAULT_LENGTH
        if space.problem.study.grad is not False and not is_costly:
            self.quantities += tuple(Quantity(True, *pair) for pair in enumerate(space.wrt))
        self.cached_truth = TruthCache(self.truth)

    @abstractmethod
    def truth(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        """The exact value of each output, or the exact gradient of each float argument."""

    @abstractmethod
    def derived(self, batch: Batch, moved: Batch) -> dict[str, Array]:
        """The batch with `moved` in place of its entries, which the study need not admit."""

    @abstractmethod
    def slope_signs(
        self, point: Batch, names: list[str], of_gradients: bool, place: int, element: int
    ) -> dict[str, Array]:
        """The signs of one element's derivatives, for each of these entries of a batch of one."""

    @property
    @abstractmethod
    def work(self) -> int:
        """The cost of one input."""

    @property
    @abstractmethod
    def step_sizes(self) -> list[int]:
        """The elements of each step that is known."""

    @property
    @abstractmethod
    def is_large(self) -> bool:
        """Whether its values come with a radius, and are graded in part."""

    @property
    @abstractmethod
    def has_kinks(self) -> bool:
        """Whether it may compare or select."""

    @property
    @abstractmethod
    def has_branches(self) -> bool:
        """Whether each way through its Python conditions takes a trace of its own."""

    @property
    @abstractmethod
    def elementwise_size(self) -> int | None:
        """How many independent elements a call has, if the function is elementwise."""

    @property
    @abstractmethod
    def layouts(self) -> dict[Quantity, Layout]:
        """Which elements are linked, for each quantity."""

    def shape_of(self, quantity: Quantity) -> Shape:
        return (
            self.space.domains[quantity.wrt].shape if quantity.wrt else self.shapes[quantity.place]
        )

    @cached_property
    def groupings(self) -> dict[bool, list[Grouping | None]]:
        """Which elements share a norm, in each output; and under True, in each gradient."""
        function, found = self.function, {}
        outputs = [(n in function.complex_outputs, x) for n, x in enumerate(self.shapes)]
        inputs = [(k in function.passing.complex, self.space.domains[k].shape) for k in self.wrt]
        for of_gradients, arrays in ((False, outputs), (True, inputs)):
            labels = self.matrices.groups(of_gradients) if self.matrices else [None] * len(arrays)
            found[of_gradients] = [
                Grouping.of(own, is_complex, math.prod(shape))
                for own, (is_complex, shape) in zip(labels, arrays, strict=True)
            ]
        return found

    def grouping_of(self, quantity: Quantity) -> Grouping | None:
        return self.groupings[quantity.is_gradient][quantity.place]

    @cached_property
    def units(self) -> dict[Quantity, Unit]:
        problem, length = self.space.problem, self.space.length
        batch = order_one(replace(self.space, domains=problem.domains(length, as_asked=False)))
        if problem.stated or problem.assumptions:
            batch = self.derived(self.function.examples, batch)
        rng = np.random.default_rng(2)
        for place, shape in enumerate(self.shapes):
            full = (batch_size(batch), *shape)
            weights = rng.uniform(0.75, 1, full) * rng.choice([-1, 1], full)
            batch[cotangent_name(place)] = self.fmt.round(weights)
        goal = Goal(self.fmt, tolerance=1 / self.fmt.eps / 64, max_bits=256)
        values, units = self.truth(batch, goal, False), {}
        degree = 0 if self._ignores_scale(batch, values, goal) else 1
        has_gradients = len(self.wrt) > 1 and any(q.is_gradient for q in self.quantities)
        if self.is_large:  # one point has elements enough for the rest
            batch, values = subset(batch, slice(1)), [y[:1] for y in values]
        linear = [k for k in self.wrt if has_gradients and self._is_factor(k, batch, values, goal)]
        for is_gradient in {quantity.is_gradient for quantity in self.quantities}:
            truth = self.truth(batch, goal, True) if is_gradient else values
            for quantity in (q for q in self.quantities if q.is_gradient == is_gradient):
                known = truth[quantity.place].near[truth[quantity.place].state == KNOWN]
                size = min(float(np.abs(known).max()), 1.0) if known.size else 1.0
                factors = tuple(name for name in linear if name != quantity.wrt)
                units[quantity] = Unit(size, degree - is_gradient, factors * is_gradient)
        return units

    def _is_factor(self, name: str, batch: Batch, values: list[Exact], goal: Goal) -> bool:
        """Whether the values are proportional to an argument, as a sum is to its weights."""
        larger = self.truth(self.derived(batch, {name: batch[name] * 4}), goal, False)
        pairs = zip(values, larger, strict=True)
        return all(x.near.any() and np.allclose(4 * x.near, y.near, 1e-3, 0) for x, y in pairs)

    def _ignores_scale(self, batch: Batch, values: list[Exact], goal: Goal) -> bool:
        """Whether far smaller inputs give the same values, as a cosine's do."""
        if self.elementwise_size or not self.wrt:
            return False
        names = [name for name in self.wrt if name not in self.space.problem.weights]
        small = self.derived(batch, {name: batch[name] * 2.0**-10 for name in names})
        pairs = [*zip(values, self.truth(small, goal, False), strict=True)]
        varies = all(np.ptp(y.near, axis=0).max() > 0.01 * np.abs(y.near).max() for y in values)
        return varies and all(np.allclose(x.near, y.near, 1e-3, 0) for x, y in pairs)
