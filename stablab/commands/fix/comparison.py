"""Rewritten functions beside the original, on the same inputs and against its exact values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from stablab.commands.fix.unbounded import UnboundedEvaluator
from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluation, Evaluator
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.reach import EXTREME, PLAUSIBLE
from stablab.evaluation.reference import Quantity
from stablab.evaluation.regression import Passes, find_regression, passed_beyond_luck, worse_points
from stablab.evaluation.replay import Inputs
from stablab.evaluation.verdict import INACCURATE, STABLE, UNSTABLE
from stablab.formats import Array, Format, spread
from stablab.truth.exact import BEYOND_RANGE, INFINITE
from stablab.truth.ladder import batch_size

ORIGINAL, FIXED = 0, 1  # places among an evaluator's functions
Levels: TypeAlias = dict[tuple[Format, Quantity, int], int]  # the last is the furthest reach
_FAILING = (INACCURATE, UNSTABLE)
# Fewer neighbours than the gate tries, so whatever the gate calls worse is worse here too.
_MOST_POINTS, _OCTAVE = 24, 4


@dataclass(eq=False)
class Rewritten:
    """A runnable rewrite, which is bound for each evaluator on first use."""

    label: str
    function: Callable[..., Any]
    _bound: dict[BoundFunction, BoundFunction | None] = field(default_factory=dict)

    def on(self, evaluator: Evaluator) -> BoundFunction | None:
        """The bound rewrite; None if it raises, or returns other shapes or types."""
        if (old := evaluator.functions[ORIGINAL]) not in self._bound:
            new = old.rewritten(self.label, self.function)
            try:
                fits = new.shapes == old.shapes and _keeps_types(old, new)
            except StablabError:
                fits = False
            self._bound[old] = new if fits else None
        bound = self._bound[old]
        needs_trace = isinstance(evaluator, UnboundedEvaluator)
        return None if bound and needs_trace and not bound.optional_formula else bound


def _keeps_types(old: BoundFunction, new: BoundFunction) -> bool:
    pairs = zip(old.on_examples.values, new.on_examples.values, strict=True)
    return old.fmt in old.adapter.promotes or all(
        y.dtype in (x.dtype, old.fmt.dtype) for x, y in pairs
    )


def beside(
    evaluator: Evaluator, rewrites: Sequence[BoundFunction], cache: bool = False
) -> Evaluator:
    """The evaluator with these functions after the original. `cache` keeps the exact values."""
    functions = (evaluator.functions[ORIGINAL], *rewrites)
    return replace(evaluator, functions=functions, caches_truth=cache or evaluator.caches_truth)


def levels(evaluation: Evaluation, place: int) -> Levels:
    """The worst confirmed verdict of each of a function's quantities, up to each reach."""
    found = {}
    for quantity, row in evaluation.of(place).items():
        points = np.flatnonzero(row.confirmed & (row.level > STABLE))
        reaches = row.reach(points)
        for reach in (PLAUSIBLE, EXTREME):
            level = row.level[points[reaches <= reach]].max(initial=STABLE)
            found[evaluation.evaluator.fmt, quantity, reach] = int(level)
    return found


def count_failing(evaluation: Evaluation, place: int) -> int:
    """How many of a function's results fail. An unstable one counts four times."""
    rows = evaluation.of(place).values()
    return int(sum((x.level == INACCURATE).sum() + 4 * (x.level == UNSTABLE).sum() for x in rows))


def worst(*parts: Levels) -> Levels:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: max(part.get(key, STABLE) for part in parts) for key in keys}


def failing_points(evaluation: Evaluation, place: int, most: int) -> Array:
    """For each quantity and verdict, the worst few points, and up to `most` of every size."""
    picks = [np.zeros(0, int)]
    for outcomes in (row.outcomes() for row in evaluation.of(place).values()):
        for level in _FAILING:
            points = np.flatnonzero(outcomes.level == level)
            order = np.lexsort((-outcomes.margin(level)[points], ~outcomes.confirmed[points]))
            by_size = points[np.argsort(evaluation.signed_size[points])]
            picks += [points[order[:4]], by_size[spread(len(by_size), most)]]
    return np.unique(np.concatenate(picks))


def count_worse(evaluation: Evaluation, place: int) -> int:
    """How many results of a rewrite seem worse than the original's. It is quick, and rough."""
    count, among = 0, _comparable(evaluation)
    for quantity in evaluation.of(place):
        old = Passes.of(evaluation, (ORIGINAL, quantity), among)
        worse = worse_points(old, evaluation, (place, quantity), _FAILING)
        count += sum(len(points) for _, _, points in worse)
        count += len(_lost_infinities(evaluation, place, quantity, among))
    return count


def regression(evaluation: Evaluation, known: Levels) -> tuple[Quantity, Array] | None:
    """A quantity, and points at which the rewrite is worse. `known` has the original's verdicts."""
    evaluator, among = evaluation.evaluator, _comparable(evaluation)
    for quantity in evaluation.of(FIXED):
        old, level = (ORIGINAL, quantity), known.get((evaluator.fmt, quantity, EXTREME), STABLE)
        # The original can pass by luck only where it also fails, and beyond the study it may.
        level = UNSTABLE if isinstance(evaluator, UnboundedEvaluator) else level
        if found := find_regression(
            Passes.of(evaluation, old, among),
            evaluation,
            (FIXED, quantity),
            _FAILING,
            lambda failure, level=level: failure.level <= level,  # type: ignore[misc]
            _MOST_POINTS,
            _OCTAVE,
        ):
            return quantity, found.points[spread(len(found.points), _MOST_POINTS)]
        lost = _lost_infinities(evaluation, FIXED, quantity, among)
        if len(lost := _beyond_luck(evaluation, quantity, UNSTABLE, lost, _MOST_POINTS)):
            return quantity, lost
    return None


def sound_points(evaluation: Evaluation) -> Array:
    """The points at which the original's values are right, and not by luck."""
    points = np.flatnonzero(_comparable(evaluation))
    for quantity, row in evaluation.of(ORIGINAL).items():
        points = points[row.outcomes().level[points] <= STABLE]
        points = _beyond_luck(evaluation, quantity, INACCURATE, points, len(points))
    return np.sort(points)


def _beyond_luck(
    evaluation: Evaluation, quantity: Quantity, level: int, points: Array, most: int
) -> Array:
    groups = passed_beyond_luck(evaluation, (ORIGINAL, quantity), level, points, most, _OCTAVE)
    return np.concatenate([points[:0], *groups])


def _comparable(evaluation: Evaluation) -> Array:
    """The points at which no infinite input makes a NaN of one of the original's results."""
    inputs = evaluation.evaluator.space.float_inputs(evaluation.batch)
    has_infinity = np.asarray(np.isinf(inputs).any(axis=1))
    values = (y.reshape(len(y), -1) for y in evaluation.computed[ORIGINAL].values)
    if getattr(evaluation.evaluator.reference, "matrices", None):  # no factorisation takes them
        return ~has_infinity
    return ~(has_infinity & np.any([(y != y).any(axis=1) for y in values], axis=0))


def _lost_infinities(evaluation: Evaluation, place: int, quantity: Quantity, among: Array) -> Array:
    """The points where the right value is ±inf, and the original gives it but the rewrite not."""
    if quantity.is_gradient:
        return np.zeros(0, int)
    old, new = (evaluation.verdicts[n, quantity].comparison.computed for n in (ORIGINAL, place))
    truth = evaluation.truth[False][quantity.place].map(lambda x: x.reshape(len(x), -1))
    if (elements := evaluation.verdicts[place, quantity].elements) is not None:
        truth = truth[:, elements]
    sign = np.copysign(1, truth.near)
    right = np.isin(truth.state, (INFINITE, BEYOND_RANGE)) & (old == sign * np.inf)
    # Just beyond the format's range, its largest numbers are as good an answer.
    least = np.where(truth.state == INFINITE, np.inf, evaluation.evaluator.fmt.max / 2)
    is_lost = (right & ~(new * sign >= least)).any(axis=1)
    return np.flatnonzero(is_lost & among & ~np.isnan(old).any(axis=1))  # a NaN spoils it already


def results(inputs: Inputs, function: BoundFunction) -> tuple[Array, Array]:
    """A function's values and gradients, each as (points, elements)."""
    found = inputs.evaluator.compute(function, inputs.batch)

    def flat(arrays: Iterable[Array]) -> Array:
        columns = (x.reshape(len(x), -1).astype(float) for x in arrays)
        return np.hstack([np.zeros((batch_size(inputs.batch), 0)), *columns])

    return flat(found.values), flat(found.gradients.values())


def is_identical(inputs: Inputs, first: Rewritten, second: Rewritten) -> bool:
    """Whether two rewrites give the same bits in the same types, or neither runs."""
    a, b = first.on(inputs.evaluator), second.on(inputs.evaluator)
    if a is None or b is None:
        return a is b
    types = [[y.dtype for y in x.on_examples.values] for x in (a, b)]
    pairs = zip(results(inputs, a), results(inputs, b), strict=True)
    return types[0] == types[1] and all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)


def where_changed(inputs: Inputs, function: BoundFunction) -> Inputs:
    """The inputs at which a rewrite could be worse. The others need no exact values."""
    old, new = (results(inputs, x) for x in (inputs.evaluator.functions[ORIGINAL], function))
    if old[1].shape != new[1].shape:
        return inputs
    before, after = np.hstack(old), np.hstack(new)
    could_be_right = np.hstack([~np.isnan(old[0]), np.isfinite(old[1])])
    changed = ~np.isclose(after, before, rtol=2 * inputs.evaluator.fmt.eps, atol=0)
    return inputs.some((changed & could_be_right).any(axis=1))
