"""The reference in one input space: its exact values, and the structure of its formula."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stablab.errors import StablabError, naming
from stablab.evaluation.cache import TruthCache
from stablab.evaluation.examples import order_one
from stablab.evaluation.formula import Formula
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.space import InputSpace
from stablab.formats import Array, Format, Shape
from stablab.graph.primitives import PRIMITIVES, Trait
from stablab.graph.structure import groups
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.inputs.families import cliffs
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset
from stablab.truth.program import cotangent_name

_CLIFFS = {"exp overflows": Trait.EXPONENTIATES, "square overflows": Trait.MULTIPLIES}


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


class Reference:
    """The function that gives the exact values. Every target in its space shares it."""

    def __init__(self, space: InputSpace, function: BoundFunction) -> None:
        self.function, self.fmt, self.wrt = function, space.fmt, space.wrt
        with naming(function.target.label):
            self.formula = formula = function.formula
            self.shapes = shapes = formula.shapes
            if not shapes or any(0 in shape for shape in shapes):
                what = "an empty array" if shapes else "no array"
                raise StablabError(f"the function returned {what}")
        assumed = [c for assumption in space.problem.assumptions for c in assumption.constants]
        constants = [*formula.constants, *assumed]
        self.space = replace(space, constants=constants, marks=_marks(formula, space.fmt))
        self.quantities = tuple(Quantity(False, place) for place in range(len(shapes)))
        # The gradients of long rows would cost a scan more than all else.
        is_costly = space.problem.study.budget.is_brief and (space.length or 0) > DEFAULT_LENGTH
        if space.problem.study.grad is not False and not is_costly:
            self.quantities += tuple(Quantity(True, *pair) for pair in enumerate(space.wrt))
        self.cached_truth = TruthCache(self.truth)

    def truth(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        """The exact value of each output, or the exact gradient of each float argument."""
        budget, is_wide = self.space.problem.study.budget, self.fmt.precision > 24 or goal.certify
        goal = replace(
            goal,
            max_bits=min(
                goal.max_bits, budget.most_bits_in_float64 if is_wide else budget.most_bits
            ),
            most_nudged=budget.most_nudged,
            limit_work=budget.limit_work,
        )
        if of_gradients:
            return self.formula.gradients(batch, goal, self.elementwise_size is not None)
        return self.formula.values(batch, goal)

    @cached_property
    def work(self) -> int:
        """The cost of one input. An op's definition is traced in float64, whatever the format."""
        return self.formula.work_in(self.fmt)

    def shape_of(self, quantity: Quantity) -> Shape:
        return (
            self.space.domains[quantity.wrt].shape if quantity.wrt else self.shapes[quantity.place]
        )

    @cached_property
    def elementwise_size(self) -> int | None:
        """How many independent elements a call has, if the function is elementwise."""
        trace, shape = self.formula.root.trace, self.shapes[0]
        size = int(np.prod(shape))
        if any(other != shape for other in self.shapes) or "matmul" in self.formula.primitives:
            return None
        if size == 1:
            return 1 if all(node.size == 1 for node in trace.inputs.values()) else None
        scalars = [name for name, node in trace.inputs.items() if node.size == 1]
        tests = self.formula.root.tests
        inputs, outputs = groups(trace.inputs, [*trace.outputs, *tests], ignoring=scalars)
        arrays = [x for name, x in inputs.items() if name not in scalars]
        if not arrays or any(x.shape != shape for x in arrays):
            return None
        # Each group must keep to one position, in every array that has it.
        labels = [x.ravel() for x in (*arrays, *outputs[: len(self.shapes)])]
        position, places = np.zeros(max(x.max() for x in labels) + 2, np.int64), np.arange(size)
        for x in labels:
            position[x] = places
        return size if all(((position[x] == places) | (x < 0)).all() for x in labels) else None

    @cached_property
    def layouts(self) -> dict[Quantity, Layout]:
        trace = self.formula.root.trace
        # Another way through the conditions may link other elements, so assume that all are.
        all_linked = bool(self.formula.root.tests) and self.elementwise_size is None

        def flattened(labels: Any) -> Array:
            flat = np.concatenate([np.zeros(0, np.int32), *(x.ravel() for x in labels)])
            return np.broadcast_to(flat[:1] * 0, flat.shape) if all_linked else flat

        layouts = {}
        inputs, outputs = groups(trace.inputs, trace.outputs)
        of_inputs, of_outputs = flattened(inputs[k] for k in self.wrt), flattened(outputs)
        for quantity in self.quantities:
            if quantity.wrt is not None:
                own, labels = inputs, inputs[quantity.wrt]
            elif len(outputs) == 1:
                own, labels = inputs, outputs[0]
            else:
                own, (labels,) = groups(trace.inputs, [trace.outputs[quantity.place]])
            joined = of_inputs if own is inputs else flattened(own[k] for k in self.wrt)
            layouts[quantity] = Layout(flattened([labels]), joined, of_outputs)
        return layouts

    @cached_property
    def units(self) -> dict[Quantity, Unit]:
        problem, length = self.space.problem, self.space.length
        batch = order_one(replace(self.space, domains=problem.domains(length, as_asked=False)))
        if problem.stated or problem.assumptions:
            batch = self.formula.derived(self.function.examples, batch)
        rng = np.random.default_rng(2)
        for place, shape in enumerate(self.shapes):
            full = (batch_size(batch), *shape)
            weights = rng.uniform(0.75, 1, full) * rng.choice([-1, 1], full)
            batch[cotangent_name(place)] = self.fmt.round(weights)
        goal = Goal(self.fmt, tolerance=1 / self.fmt.eps / 64, max_bits=256)
        values, units = self.truth(batch, goal, False), {}
        degree = 0 if self._ignores_scale(batch, values, goal) else 1
        has_gradients = len(self.wrt) > 1 and any(q.is_gradient for q in self.quantities)
        if self.formula.is_large:  # one point has elements enough for the rest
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
        larger = self.truth(self.formula.derived(batch, {name: batch[name] * 4}), goal, False)
        pairs = zip(values, larger, strict=True)
        return all(x.near.any() and np.allclose(4 * x.near, y.near, 1e-3, 0) for x, y in pairs)

    def _ignores_scale(self, batch: Batch, values: list[Exact], goal: Goal) -> bool:
        """Whether far smaller inputs give the same values, as a cosine's do."""
        if self.elementwise_size or not self.wrt:
            return False
        names = [name for name in self.wrt if name not in self.space.problem.weights]
        small = self.formula.derived(batch, {name: batch[name] * 2.0**-10 for name in names})
        pairs = [*zip(values, self.truth(small, goal, False), strict=True)]
        varies = all(np.ptp(y.near, axis=0).max() > 0.01 * np.abs(y.near).max() for y in values)
        return varies and all(np.allclose(x.near, y.near, 1e-3, 0) for x, y in pairs)


def _marks(formula: Formula, fmt: Format) -> dict[str, float]:
    """The format's cliffs that the formula can meet, and its constants if few, for plots."""
    traits = [PRIMITIVES[op].traits for op in formula.primitives]
    met = [name for name, trait in _CLIFFS.items() if any(trait in own for own in traits)]
    marks = {name: cliffs(fmt)[name] for name in (*met, "smallest normal")}
    if len(formula.constants) <= 4:
        marks |= {f"constant {c:g}": c for c in formula.constants if abs(c) not in (0, 0.5, 1, 2)}
    return marks
