"""The usual reference: a function's traced formula, whose values are enclosed."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stablab.errors import naming
from stablab.evaluation.formula import Formula
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.jumps import has_another_slope, is_a_search
from stablab.evaluation.matrices import Matrices, transformed
from stablab.evaluation.reference import Layout, Quantity, Reference
from stablab.evaluation.space import InputSpace
from stablab.formats import Array, Format
from stablab.graph.cones import cone
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import REAL, Node, argument, toposort
from stablab.graph.primitives import PRIMITIVES, Form, Trait
from stablab.graph.structure import groups
from stablab.inputs.families import cliffs
from stablab.truth.exact import Exact
from stablab.truth.ladder import Batch, Goal

_CLIFFS = {"exp overflows": Trait.EXPONENTIATES, "square overflows": Trait.MULTIPLIES}
_PICK = "picked element"
_SMALL_CONE = 2**21  # operations; for more, the whole graph is differentiated


class TracedReference(Reference):
    """Gives the exact values of a function's formula."""

    is_certified = True
    formula: Formula

    def __init__(self, space: InputSpace, function: BoundFunction) -> None:
        with naming(function.target.label):
            self.formula = formula = function.formula
            self.matrices = Matrices.of(formula.root.trace)
            self.is_a_search = not formula.is_large and is_a_search(formula.root.trace.outputs)
            self.signals = transformed(formula.root.trace)
            marks = _marks(formula, space.fmt)
            super().__init__(space, function, formula.shapes, formula.constants, marks)

    def truth(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        budget, is_wide = self.space.problem.study.budget, self.fmt.precision > 24 or goal.certify
        goal = replace(
            goal,
            max_bits=min(
                goal.max_bits, budget.most_bits_in_float64 if is_wide else budget.most_bits
            ),
            most_nudged=budget.most_nudged,
            limit_work=budget.limit_work,
        )
        if not of_gradients:
            return self.formula.values(batch, goal)
        gradients = self.formula.gradients(batch, goal, self.elementwise_size is not None)
        if self.is_a_search and (jumps := has_another_slope(self.formula, batch, gradients)).any():
            for x in gradients:
                x[jumps] = Exact.unresolved(x.near[jumps].shape, x.decimals is not None)
        return gradients

    @cached_property
    def work(self) -> int:
        """An op's definition is traced in float64, whatever the format."""
        return self.formula.work_in(self.fmt)

    def derived(self, batch: Batch, moved: Batch) -> dict[str, Array]:
        return self.formula.derived(batch, moved)

    @cached_property
    def step_sizes(self) -> list[int]:
        return [node.size for node in toposort(self.formula.root.trace.outputs)]

    @property
    def is_large(self) -> bool:
        return self.formula.is_large

    @cached_property
    def has_kinks(self) -> bool:
        traits = (PRIMITIVES[op].traits for op in self.formula.primitives)
        return any(own & (Trait.COMPARES | Trait.SELECTS) for own in traits)

    @property
    def has_branches(self) -> bool:
        return bool(self.formula.root.tests)

    @cached_property
    def elementwise_size(self) -> int | None:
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

    def slope_signs(
        self, point: Batch, names: list[str], of_gradients: bool, place: int, element: int
    ) -> dict[str, Array]:
        path, _ = next(self.formula.paths_as_computed(point), (self.formula.root, None))
        program = path.gradients if of_gradients else path.values
        node = program.outputs[place]
        signs = {name: np.ones(point[name].shape[1:], np.int8) for name in names}
        inputs = dict(point)
        boxes: dict[str, Any] = {}
        if program.is_large and (part := cone(node, element, _SMALL_CONE)):
            node, element, inputs = part.output, 0, part.inputs_from(inputs)
            boxes = {name: np.ix_(*box) for name, box in part.boxes.items()}
        slopes = _slopes.__wrapped__(node) if boxes else _slopes(node)
        inputs[_PICK] = (np.arange(node.size) == element).reshape(1, *node.shape).astype(float)
        for name, slope in zip(slopes, emulate(list(slopes.values()), inputs), strict=True):
            signs[name][boxes.get(name, ...)] = np.where(slope[0] < 0, -1, 1)
        return signs


@lru_cache(maxsize=64)
def _slopes(node: Node) -> dict[str, Node]:
    inputs = [x for x in toposort([node]) if x.op == "input" and x.is_float]
    slopes = differentiate([node], [argument(_PICK, node.shape, REAL)], inputs, AUTOGRAD)
    return {x.params["name"]: slope for x, slope in zip(inputs, slopes, strict=True)}


def _marks(formula: Formula, fmt: Format) -> dict[str, float]:
    """For plots along the inputs: the cliffs and the bounds of the steps that take them as is."""
    inputs: set[Node] = set()
    met, bounds = ["smallest normal"], set[float]()
    for node in toposort([*formula.root.trace.outputs, *formula.root.tests]):
        keeps = node.form is Form.MOVE or node.op == "cast" or node.traits & Trait.COPIES
        if node.op == "input" or (keeps and inputs.issuperset(node.args) and node.args):
            inputs.add(node)
        elif not inputs.isdisjoint(node.args):
            numbers = {x.number for x in node.args if x.number is not None}
            bounds |= numbers if node.traits & Trait.COMPARES else set()
            is_scaled = bool(numbers) and node.op == "mul"
            met += [
                name for name, trait in _CLIFFS.items() if node.traits & trait and not is_scaled
            ]
    marks = {name: cliffs(fmt)[name] for name in reversed(met)}
    return marks | {f"constant {c:g}": c for c in sorted(bounds)[:4] if c and np.isfinite(c)}
