"""The evaluator: it calls each target on a batch, encloses the truth, and grades the errors."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeAlias

import numpy as np

from stablab.errors import StablabError, naming
from stablab.evaluation import allowances, undefined
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.grading import Verdicts, across, refine
from stablab.evaluation.near_ties import is_decided_by_rounding
from stablab.evaluation.problem import Problem
from stablab.evaluation.reach import EXTREME, TYPICAL, least_sizes, reach_of
from stablab.evaluation.reference import Layout, Quantity, Reference
from stablab.evaluation.selection import graded_elements
from stablab.evaluation.sensitivity import Sensitivity
from stablab.evaluation.space import InputSpace
from stablab.evaluation.verdict import STABLE, UNSTABLE, Comparison, Suspects
from stablab.formats import Array, Format
from stablab.graph.structure import largest_by_group
from stablab.tracing.adapter import Cause, Computed
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.ladder import TOLERANCE, Batch, Goal, batch_size, subset

Key: TypeAlias = tuple[int, Quantity]  # a row: a function's place, and one of its quantities
_REPLAYED, _REPLAYED_WORK = (4, 24), 2**15  # the fewest and most points of a row, and their work


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Evaluates functions against the reference, for one format, row length and settings."""

    reference: Reference
    functions: tuple[BoundFunction, ...]
    quantities: tuple[Quantity, ...]
    caches_truth: bool = False
    confirms: bool = True  # without the sensitivity, it gives errors but no verdict to rely on
    narrow: bool = False  # whether a large graph's enclosures are narrowed by the slower rungs

    @property
    def space(self) -> InputSpace:
        return self.reference.space

    @property
    def problem(self) -> Problem:
        return self.reference.space.problem

    @property
    def fmt(self) -> Format:
        return self.reference.fmt

    def truth(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        """The reference's truth, as sharp as a verdict needs it."""
        truth = self.reference.cached_truth if self.caches_truth else self.reference.truth
        if any(groupings := self.reference.groupings[of_gradients]):
            goal = replace(goal, groups=[x.labels if x else None for x in groupings])
        return truth(batch, replace(goal, narrow=goal.narrow or self.narrow), of_gradients)

    @property
    def with_gradients(self) -> bool:
        return any(quantity.is_gradient for quantity in self.quantities)

    def only(self, key: Key) -> Self:
        """This evaluator for one function, and with no gradient but the row's own."""
        wanted = tuple(q for q in self.quantities if q == key[1] or not q.is_gradient)
        return replace(self, functions=(self.functions[key[0]],), quantities=wanted)

    def __call__(self, batch: Batch, reach: Array | int = EXTREME) -> "Evaluation":
        """Evaluate a batch of arguments, with cotangents if gradients are measured.

        Points that the study does not admit are excluded, and no function is called there.
        `reach` is the furthest that each point may have, by its source.
        """
        called = batch
        admitted = self.space.admits(batch)
        if (matrices := self.reference.matrices) and self.space.matrices:
            is_drawn = np.asarray(reach) > TYPICAL
            ill_posed = matrices.are_ill_posed(batch, self.fmt, self.space.matrices)
            admitted = admitted & ~(is_drawn & ill_posed)
        if not admitted.all():
            called = {name: x.copy() for name, x in batch.items()}
            for name, x in self.reference.function.examples.items():
                called[name][~admitted] = x[0]

        def computed(may_stack: bool) -> list[Computed]:
            return [self.compute(function, called, may_stack) for function in self.functions]

        evaluation = partial(Evaluation, self, batch, called, admitted, reach, {})
        found = evaluation(computed(may_stack=True))
        if not self.confirms:
            return found
        # A witness must fail when it is replayed, and a call on many inputs may give other results.
        if not all(self.is_the_same_alone(found, key) for key in found.verdicts):
            found = evaluation(computed(may_stack=False))
        if not self.narrow and any(row.grades.too_wide.any() for row in found.verdicts.values()):
            return replace(self, narrow=True)(batch, reach)
        if replayed := self._replay_mapped(found):
            found = evaluation(found.computed, replayed)
        return found

    def compute(self, function: BoundFunction, batch: Batch, may_stack: bool = True) -> Computed:
        """What one function really gives on a batch."""
        with naming(function.target.label):
            return function.compute(batch, self.with_gradients, may_stack)

    def is_the_same_alone(self, found: "Evaluation", key: Key) -> bool:
        """Whether a row's worst result in a call on many numbers comes again in a call alone."""
        (place, quantity), row = key, found.verdicts[key]
        function = self.functions[place]
        if not function.stacks or function.target.op or self.space.length:
            return True
        for point in _worst_failures(row)[:1]:
            if point not in found.computed[place].raised:
                one, result = found.point(point), row.comparison.computed[point]
                return function.replaying(one, quantity.place, quantity.wrt, result) is not None
        return True

    def _replay_mapped(self, found: "Evaluation") -> dict[int, list[int]]:
        """Call a function's worst points alone, if `vmap` summed its witness in another order.

        Their results replace those in `found.computed`. Returns those points, by function.
        """
        replayed = {}
        for place, function in enumerate(self.functions):
            if function.adapter.compiles_each_shape and batch_size(found.batch) > 1:
                worst = [_worst_failures(row) for row in found.of(place).values()]
                if any([self._call_alone(found, place, n) for x in worst for n in x[:1]]):  # noqa: C419
                    most = np.clip(_REPLAYED_WORK // self.reference.work, *_REPLAYED)
                    replayed[place] = sorted({int(n) for x in worst for n in x[:most]})
                    for point in replayed[place]:
                        self._call_alone(found, place, point)
        return replayed

    def _call_alone(self, found: "Evaluation", place: int, point: int) -> bool:
        """Put one point's own results in `found.computed`. Returns whether they differ."""
        computed, one = found.computed[place], subset(found.called, slice(point, point + 1))
        alone, changed = self.compute(self.functions[place], one), False
        pairs = [*zip(computed.values, alone.values, strict=True)]
        pairs += [(x, alone.gradients[k]) for k, x in computed.gradients.items() if alone.gradients]
        for whole, own in pairs:
            changed |= not np.array_equal(whole[point].astype(float), own[0].astype(float), True)
            whole[point] = own[0]
        return changed


class Evaluation:
    """One batch: what each function `computed`, the `truth`, and the `verdicts` of each row.

    `called` is the batch with an example in place of each point that is not admitted. Of a function
    in `replayed`, only the failures at those points count as confirmed.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        batch: Batch,
        called: Batch,
        admitted: Array,
        reach: Array | int,
        limits: dict[bytes, Exact | None],  # at the batch's singularities, as far as they are known
        computed: list[Computed],
        replayed: dict[int, list[int]] | None = None,
    ) -> None:
        self.evaluator, self.batch, self.called, self.computed = evaluator, batch, called, computed
        reference, functions = evaluator.reference, evaluator.functions
        self._units = reference.units  # first, while little else takes memory
        self._inputs = inputs = evaluator.space.float_inputs(called)
        self._sizes = [called[name][0].size for name in evaluator.space.wrt]
        self.signed_size = signed_largest(inputs)  # each point's input of largest magnitude
        has_nan = across(np.logical_or, np.isnan(inputs)) if inputs.size else np.False_
        self.admitted = admitted & ~has_nan
        self._furthest = np.broadcast_to(reach, admitted.shape)
        # No method: the verdicts keep it, and a cycle would keep every array until a collection.
        self.reach = partial(_reach, evaluator.space, batch, self._furthest)
        self._least_size = least_sizes(evaluator.space, self._furthest)

        values = evaluator.truth(called, Goal(evaluator.fmt), False)
        for function, result in zip(functions, computed, strict=True):
            if [y.size for y in result.values] != [y.near.size for y in values]:
                label = function.target.label
                raise StablabError(f"{label}: the shape of its output changes with its input")
        for truth in values:
            truth.state[~admitted] = UNDEFINED
        self._undefined = [
            undefined.find(reference, function, called, result, values, self.admitted, limits)
            for function, result in zip(functions, computed, strict=True)
        ]
        for found in filter(None, self._undefined if evaluator.space.samples else ()):
            found.state_at(self._furthest == TYPICAL)
        self.truth = {False: values}  # and with True, that of the gradients
        self.verdicts: dict[Key, Verdicts] = {}
        self._comparing: dict[Key, tuple[Exact, Array | None, list[int], Array | None]] = {}
        self._grade(of_gradients=False)
        if any(result.gradients for result in computed):
            self.truth[True] = self._gradient_truth()
            self._grade(of_gradients=True)
        for place, points in (replayed or {}).items():
            for row in self.of(place).values():
                row.confirmed &= np.isin(np.arange(len(admitted)), points)

    @cached_property
    def typical_points(self) -> Array | slice:
        if not self.evaluator.space.drawn:
            return slice(None)
        is_typical = self._furthest == TYPICAL
        return slice(None) if is_typical.all() else np.flatnonzero(is_typical)

    def typical(self, key: Key) -> Comparison | None:
        """A row's comparison at the typical points, if there are any, with every element."""
        points = self.typical_points
        return self.whole(key, points) if len(self.admitted[points]) else None

    def whole(self, key: Key, points: Array | slice) -> Comparison:
        """A row's comparison at these points, with every element."""
        if (row := self.verdicts[key]).elements is None:
            return row.comparison.at(points)
        truth, states, crashed, norms = self._comparing[key]
        result = self.computed[key[0]].of(key[1].place, key[1].wrt)
        fmt, precision = self.evaluator.fmt, row.comparison.fmt
        return Comparison(result, truth, fmt, states, crashed, precision, norms).at(points)

    def of(self, function: int) -> dict[Quantity, Verdicts]:
        """One function's verdicts. It has none for a gradient that it did not give."""
        return {q: row for (place, q), row in self.verdicts.items() if place == function}

    def point(self, place: int) -> dict[str, Array]:
        """One point, as a batch."""
        return subset(self.batch, slice(place, place + 1))

    def alone(self, place: int) -> "Evaluation":
        """One point, evaluated again on its own."""
        return self.evaluator(self.point(place), int(self._furthest[place]))

    def cross_check(self, points: Array | slice) -> None:
        """Raise if the truth at these points is not mpmath's, which would be a fault of ours."""
        fmt, batch = self.evaluator.fmt, subset(self.batch, points)
        goal = Goal(fmt, certify=True, max_bits=2560)
        for of_gradients, truth in self.truth.items() if self.evaluator.reference.formula else ():
            if any(x.radius is not None for x in truth):  # its witness is checked instead
                continue
            certified = self.evaluator.reference.truth(batch, goal, of_gradients)
            groupings = self.evaluator.reference.groupings[of_gradients]
            for whole, certain, grouping in zip(truth, certified, groupings, strict=True):
                fast = whole[points]
                comparable = (fast.state == KNOWN) & (certain.state == KNOWN)
                if fast.unlisted is not None:  # each rung may choose another basis
                    comparable &= ~fast.unlisted
                for band in (fast, certain):  # limits at a kink are less sharp
                    comparable &= band.upper is None or band.upper.near == band.near
                with np.errstate(all="ignore"):
                    offset = fast.offset * (fmt.ulp(fast.near) / fmt.ulp(certain.near))
                    gap = certain.error(fast.near, fmt) + offset
                    if grouping:
                        norms = grouping.norms(certain).reshape(gap.shape).clip(0, fmt.max)
                        gap *= fmt.ulp(certain.near) / fmt.ulp(norms)
                if (np.abs(gap[comparable]) > 4 * TOLERANCE).any():
                    raise RuntimeError(f"two rungs of the truth disagree on {batch}")

    def _grade(self, of_gradients: bool) -> None:
        """Add the verdicts of all values, or of all gradients."""
        evaluator, truth = self.evaluator, self.truth[of_gradients]
        shared: dict[Format, Sensitivity] = {}  # by the format in whose ulps the inputs move
        elements: list[Array | None] = [None] * len(truth)
        for q in (q for q in evaluator.quantities if q.is_gradient == of_gradients):
            results = [x.of(q.place, q.wrt) for x in self.computed if q.wrt in (None, *x.gradients)]
            elements[q.place] = graded_elements(truth[q.place], results, evaluator.fmt)
        for place, function in enumerate(evaluator.functions):
            measured = self.computed[place].gradients if of_gradients else [None]
            for quantity in (q for q in evaluator.quantities if q.wrt in measured):
                if (fmt := function.precision(quantity.output)) not in shared:
                    shared[fmt] = Sensitivity(
                        evaluator.reference,
                        evaluator.truth,
                        self.called,
                        truth,
                        of_gradients,
                        fmt,
                        elements,
                    )
                self.verdicts[place, quantity] = self._compare(place, quantity, shared[fmt])
        for place in range(len(evaluator.functions)) if of_gradients else ():
            self._excuse_near_ties(place)
        for sensitivity in shared.values():
            rows = [x for x in self.verdicts.values() if x.sensitivity is sensitivity]
            for row in rows:
                row.regrade()
            if evaluator.confirms:
                refine(rows, sensitivity)

    def _excuse_near_ties(self, place: int) -> None:
        """Spare one function's gradients where only rounding put it on a kink's other side."""
        rows, function = self.of(place), self.evaluator.functions[place]
        gradients = [row for quantity, row in rows.items() if quantity.is_gradient]
        if not gradients or function.target.op:
            return
        for row in gradients:
            row.regrade()
        is_right = np.all([x.level == STABLE for q, x in rows.items() if not q.is_gradient], axis=0)
        is_finite = np.all(
            [np.isfinite(x.comparison.computed).all(axis=1) for x in gradients], axis=0
        )
        is_wrong = np.any([row.level == UNSTABLE for row in gradients], axis=0)
        points = np.flatnonzero(is_wrong & allowances.may_be_near_tie(is_finite, is_right))
        if len(points) and (formula := function.optional_formula):
            tied = points[is_decided_by_rounding(formula, subset(self.called, points))]
            for row in gradients:
                row.suspects.excuse(tied)

    def _compare(self, place: int, quantity: Quantity, sensitivity: Sensitivity) -> Verdicts:
        reference, found, gaps = (
            self.evaluator.reference,
            self.computed[place],
            self._undefined[place],
        )
        truth, layout = (
            self.truth[quantity.is_gradient][quantity.place],
            reference.layouts[quantity],
        )
        states, crashed = None, []
        if quantity.is_gradient:
            states = self._value_states(place, layout, truth)
        else:
            bugs = (n for n, raised in found.raised.items() if raised.cause is Cause.BUG)
            crashed = [n for n in bugs if self.admitted[n]]
            truth = gaps.with_limits(truth, quantity.place) if gaps else truth
        result = found.of(quantity.place, quantity.wrt)
        whole, elements = None, sensitivity.elements[quantity.place]
        grouping = reference.grouping_of(quantity)
        norms = grouping.norms(truth) if grouping else None
        if elements is not None:
            self._comparing[place, quantity] = truth, states, crashed, norms
            norms = None if norms is None else norms[:, elements]
            grouping = grouping.at(elements) if grouping else None
            whole = truth.map(lambda x: x.reshape(len(x), -1)), elements
            result, truth = result.reshape(len(result), -1)[:, elements], whole[0][:, elements]
            states = states[:, elements] if states is not None and states.size > 1 else states
        c = Comparison(result, truth, reference.fmt, states, crashed, sensitivity.ulps, norms)
        classes = None
        if gaps:
            excused = np.isnan(c.computed) & ~c.judged & ~c.unresolved
            classes = gaps.classes_of(quantity, layout)[:, _all_or(elements)] * excused
        unit, space = self._units[quantity], reference.space
        own, *factors = (
            np.repeat([k == name or name is None for k in space.wrt], self._sizes)
            for name in (quantity.wrt, *unit.factors)
        )
        suspects = Suspects(
            c, layout, self._inputs, unit, own, factors, self._least_size, whole, grouping
        )
        return Verdicts(
            quantity, c, suspects, self.signed_size, self.reach, classes, sensitivity, elements
        )

    def _gradient_truth(self) -> list[Exact]:
        """The exact gradients; unresolved at points with no value, which are excluded anyway."""
        evaluator, batch, count = self.evaluator, self.called, batch_size(self.called)
        known = [(y.state == KNOWN).reshape(count, -1).any(axis=1) for y in self.truth[False]]
        if (wanted := np.any(known, axis=0)).all():
            return evaluator.truth(batch, Goal(evaluator.fmt), True)
        truth = [Exact.unresolved(batch[name].shape) for name in evaluator.space.wrt]
        if wanted.any():
            parts = evaluator.truth(subset(batch, wanted), Goal(evaluator.fmt), True)
            for whole, part in zip(truth, parts, strict=True):
                whole[wanted] = part
        return truth

    def _value_states(self, place: int, layout: Layout, gradient: Exact) -> Array:
        """For each element of a gradient, its linked values' state: UNDEFINED if one is excluded.

        An infinite output that a mask makes, as in a log-softmax, spares the finite gradients. The
        states are the formula's own, so a singularity has no value here.
        """
        values = [row for q, row in self.of(place).items() if not q.is_gradient]
        parts = [y.state.reshape(len(self._inputs), -1) for y in self.truth[False]]
        states, known = np.hstack(parts), [state == KNOWN for state in parts]
        for own, row in zip(known, values, strict=True):
            own[:, _all_or(row.elements)] &= row.comparison.judged
        for own, y in zip(known, self.truth[False], strict=True):
            if self.evaluator.reference.matrices and y.unlisted is not None:
                own &= ~y.unlisted.reshape(own.shape)  # a free basis has no gradient to get right
        judged = np.hstack(known)
        if judged.all():
            return np.full((1, 1), KNOWN)

        def linked(mask: Array) -> Array:
            return largest_by_group(mask, layout.outputs, layout.elements) > 0

        unresolved = states == UNRESOLVED
        excluded = linked(~judged & ~unresolved)
        if (has_mask := np.isinf(self._inputs).any(axis=1, keepdims=True)).any():
            infinite = [state == INFINITE for state in parts]
            for own, row in zip(infinite, values, strict=True):
                own[:, _all_or(row.elements)] = row.comparison.exact.state == INFINITE
            masked = has_mask & np.hstack(infinite)
            finite = gradient.state.reshape(excluded.shape) == KNOWN
            excluded &= ~(finite & linked(judged)) | linked(~judged & ~unresolved & ~masked)
        return np.where(excluded, UNDEFINED, np.where(linked(unresolved), UNRESOLVED, KNOWN))


def _reach(space: InputSpace, batch: Batch, furthest: Array, points: Array) -> Array:
    """Some points' reaches: by their values, unless their source shows a nearer one."""
    return np.minimum(reach_of(space, subset(batch, points)), furthest[points])


def _all_or(elements: Array | None) -> Array | slice:
    return slice(None) if elements is None else elements


def _worst_failures(row: Verdicts) -> Array:
    """The points with the batch's verdict, if that is a failure; its witness first."""
    failing = row.worst_first(np.flatnonzero((row.level == row.level.max()) & (row.level > STABLE)))
    return failing[np.argsort(~row.confirmed[failing], kind="stable")]


def signed_largest(inputs: Array) -> Array:
    """Each row's element of largest magnitude."""
    if inputs.shape[1] <= 1:
        return across(np.add, inputs) + 0.0
    return np.take_along_axis(inputs, np.fmax(np.abs(inputs), 0).argmax(axis=1)[:, None], 1)[:, 0]
