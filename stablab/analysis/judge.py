"""Judging every target on one batch: the real calls, the truth, and as much of S as is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stablab.analysis import undefined
from stablab.analysis.bench import Bench, Layout, Quantity
from stablab.analysis.sensitivity import QUICK_MOVES, Sensitivity
from stablab.analysis.subject import Subject, about
from stablab.analysis.verdict import STABLE, Comparison, Grades, Suspects
from stablab.errors import StablabError
from stablab.formats import Array
from stablab.graph.structure import largest_by_group
from stablab.tracing.adapter import Cause, Computed
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Goal, size_of, subset

# How many points of each symptom get their S in full, round by round.
CONFIRMED_BY_ROUND = tuple(2 * 4**n for n in range(9))
_MOST_REPLAYED = 24


def across(merge: np.ufunc, rows: Array) -> Array:
    """Each row reduced. NumPy is slow at this where a row is one number."""
    return rows[:, 0] if rows.shape[1] == 1 else merge.reduce(rows, axis=1)


@dataclass
class Judgement:
    """One target's quantity, at each point of the batch."""

    subject: int
    quantity: Quantity
    comparison: Comparison
    suspects: Suspects
    undefined: Array | None = None  # for each element, a class of `undefined.py`, if any has one
    grades: Grades = field(init=False)  # of the suspects
    level: Array = field(init=False)
    ratio: Array = field(init=False)
    element: Array = field(init=False)  # the worst one
    confirmed: Array = field(init=False)  # whether its grade rests on S in full, or on none of S
    sensitivity: Sensitivity = field(init=False)  # what the grades rest on

    def regrade(self, sensitivity: Sensitivity) -> None:
        self.sensitivity = sensitivity
        place, points = self.quantity.place, self.suspects.points
        self.grades = self.suspects.grade(sensitivity.bounds[place])
        levels, ulps = self.grades.levels, np.fmax(self.comparison.ulps, 0)
        certain = ~self.suspects.could_be_acquitted(self.grades) | sensitivity.full[place][points]
        self.level, self.confirmed = np.full(len(ulps), STABLE), np.ones(len(ulps), bool)
        self.ratio = across(np.maximum, ulps)
        worst: tuple[Array | slice, Array | int]
        if ulps.shape[1] == 1:
            self.element, worst = np.zeros(len(ulps), np.intp), (slice(None), 0)
        else:
            at_worst_level = levels == levels.max(axis=1, keepdims=True, initial=0)
            certain &= at_worst_level
            eligible = np.where(certain.any(axis=1, keepdims=True), certain, at_worst_level)
            self.element = ulps.argmax(axis=1)
            self.element[points] = np.where(eligible, self.grades.ratio, -1).argmax(axis=1)
            worst = np.arange(len(points)), self.element[points]
        self.level[points], self.ratio[points] = levels[worst], self.grades.ratio[worst]
        self.confirmed[points] = certain[worst]

    def symptoms(self, points: Array, signed_size: Array) -> Array:
        """A number for each point, equal for failures that look alike."""
        computed = self.comparison.computed[points, self.element[points]]
        looks = np.select([np.isnan(computed), np.isinf(computed), computed == 0], [0, 1, 2], 3)
        return (self.level[points] * 4 + looks) * 2 + (signed_size[points] < 0)

    def worst_first(self, points: Array, signed_size: Array) -> Array:
        """By error for the slack; among equals, such as NaNs, the smallest input first."""
        return points[np.lexsort((np.abs(signed_size[points]), -self.ratio[points]))]


@dataclass
class Judged:
    judgements: list[Judgement]
    computed: list[Computed]  # by subject
    truth: dict[bool, list[Exact]]  # of values, and of gradients
    signed_size: Array  # each point's input of largest magnitude
    admitted: Array  # the points that the study admits, and that are no NaN samples


def signed_largest(inputs: Array) -> Array:
    if inputs.shape[1] <= 1:
        return across(np.add, inputs) + 0.0
    return np.take_along_axis(inputs, np.fmax(np.abs(inputs), 0).argmax(axis=1)[:, None], 1)[:, 0]


def judge(bench: Bench, batch: Batch) -> Judged:
    """The batch holds the arguments and, if gradients are measured, the cotangents.

    Points that the study does not admit are excluded, and no function is called there.
    """
    if not (admitted := bench.admits(batch)).all():
        batch = _with_examples(bench, batch, admitted)
    judged = _judge(bench, batch, admitted, _compute(bench, batch, may_stack=True))
    # A witness must fail when it is replayed, and a call on many inputs may give other results.
    if not all(_same_unstacked(bench, batch, judged, j) for j in judged.judgements):
        judged = _judge(bench, batch, admitted, _compute(bench, batch, may_stack=False))
    if replayed := _replay_mapped(bench, batch, judged):
        judged = _judge(bench, batch, admitted, judged.computed)
        for j in (j for j in judged.judgements if j.subject in replayed):
            j.confirmed &= np.isin(np.arange(len(admitted)), replayed[j.subject])
    return judged


def _compute(bench: Bench, batch: Batch, may_stack: bool) -> list[Computed]:
    with_gradients = any(quantity.is_gradient for quantity in bench.quantities)
    return [
        about(s.target.label, partial(s.compute, batch, with_gradients, may_stack))
        for s in bench.subjects
    ]


def _worst_failures(j: Judgement, judged: Judged) -> Array:
    """The points with the batch's verdict, if that is a failure; its witness first."""
    failing = np.flatnonzero((j.level == j.level.max()) & (j.level > STABLE))
    failing = j.worst_first(failing, judged.signed_size)
    return failing[np.argsort(~j.confirmed[failing], kind="stable")]


def _same_unstacked(bench: Bench, batch: Batch, judged: Judged, j: Judgement) -> bool:
    """Whether the worst result of one call on many numbers is that of its own number."""
    subject = bench.subjects[j.subject]
    if not subject.stacks or subject.target.op or bench.length:
        return True
    for point in _worst_failures(j, judged)[:1]:
        if point not in judged.computed[j.subject].raised:
            one, result = subset(batch, slice(point, point + 1)), j.comparison.computed[point]
            return subject.replaying(one, j.quantity.place, j.quantity.wrt, result) is not None
    return True


def _replay_mapped(bench: Bench, batch: Batch, judged: Judged) -> dict[int, list[int]]:
    """Under `vmap`, sums may add in another order than in a plain call.

    If that changes a subject's witness, its worst points get their results from plain calls.
    Returns those points, by subject.
    """
    replayed = {}
    for place, subject in enumerate(bench.subjects):
        if not subject.adapter.compiles_each_shape or size_of(batch) == 1:
            continue
        computed = judged.computed[place]
        worst = [_worst_failures(j, judged) for j in judged.judgements if j.subject == place]
        changed = [_call_alone(subject, batch, computed, n) for x in worst for n in x[:1]]
        if any(changed):
            replayed[place] = sorted({int(n) for x in worst for n in x[:_MOST_REPLAYED]})
            for point in replayed[place]:
                _call_alone(subject, batch, computed, point)
    return replayed


def _call_alone(subject: Subject, batch: Batch, computed: Computed, point: int) -> bool:
    """Put one point's own results in `computed`. Returns whether they differ."""
    alone = subject.compute(subset(batch, slice(point, point + 1)), bool(computed.gradients))
    pairs = [*zip(computed.values, alone.values, strict=True)]
    pairs += [(computed.gradients[name], x) for name, x in alone.gradients.items()]
    changed = False
    for whole, own in pairs:
        changed |= not np.array_equal(whole[point].astype(float), own[0].astype(float), True)
        whole[point] = own[0]
    return changed


def _judge(bench: Bench, batch: Batch, admitted: Array, computed: list[Computed]) -> Judged:
    inputs, values = bench.float_inputs(batch), bench.truth(False)(batch, Goal(bench.fmt))
    for subject, result in zip(bench.subjects, computed, strict=True):
        if [y.size for y in result.values] != [y.near.size for y in values]:
            label = subject.target.label
            raise StablabError(f"{label}: the shape of its output changes with its input")
    for truth in values:
        truth.state[~admitted] = UNDEFINED
    numbers = admitted & ~across(np.logical_or, np.isnan(inputs)) if inputs.size else admitted
    judged = Judged([], computed, {False: values}, signed_largest(inputs), numbers)
    limits: dict[bytes, Exact | None] = {}
    without_value = [
        undefined.find(bench, subject, batch, result, values, numbers, limits)
        for subject, result in zip(bench.subjects, computed, strict=True)
    ]

    def compare(subject: int, quantity: Quantity, states: Array | None = None) -> Judgement:
        found, layout = computed[subject], bench.layouts[quantity]
        truth, crashed = judged.truth[quantity.is_gradient][quantity.place], []
        if not quantity.is_gradient:
            crashed = [n for n, x in found.raised.items() if x.cause is Cause.BUG and numbers[n]]
        if (gaps := without_value[subject]) and not quantity.is_gradient:
            truth = gaps.with_limits(truth, quantity.place)
        result = found.of(quantity.place, quantity.wrt)
        precision = bench.subjects[subject].precision(quantity.output)
        c = Comparison(result, truth, bench.fmt, states, crashed, precision)
        j = Judgement(subject, quantity, c, Suspects(c, layout, inputs, bench.units[quantity]))
        if gaps:
            excused = np.isnan(c.computed) & ~c.judged & ~c.unresolved
            j.undefined = gaps.classes_of(quantity, layout) * excused
        return j

    def settle(judgements: Sequence[Judgement], of_gradients: bool) -> None:
        for fmt in dict.fromkeys(j.comparison.fmt for j in judgements):
            sensitivity = Sensitivity(bench, batch, judged.truth[of_gradients], of_gradients, fmt)
            alike = [j for j in judgements if j.comparison.fmt == fmt]
            _settle(alike, sensitivity, judged.signed_size)
        judged.judgements += judgements

    of_values = [
        compare(subject, quantity)
        for subject in range(len(computed))
        for quantity in bench.quantities
        if not quantity.is_gradient
    ]
    settle(of_values, False)
    if not any(result.gradients for result in computed):
        return judged

    judged.truth[True] = _gradient_truth(bench, batch, values)
    states = np.hstack([y.state.reshape(len(inputs), -1) for y in values])
    of_gradients = [
        compare(
            subject,
            quantity,
            _value_states(
                bench.layouts[quantity],
                [j for j in of_values if j.subject == subject],
                states,
                inputs,
                judged.truth[True][quantity.place],
            ),
        )
        for subject, result in enumerate(computed)
        for quantity in bench.quantities
        if quantity.wrt in result.gradients
    ]
    settle(of_gradients, True)
    return judged


def _with_examples(bench: Bench, batch: Batch, admitted: Array) -> Batch:
    """With an example in place of each point that is not admitted, which is then excluded."""
    whole = {name: x.copy() for name, x in batch.items()}
    for name, x in bench.examples.items():
        whole[name][~admitted] = x[0]
    return whole


def _gradient_truth(bench: Bench, batch: Batch, values: Sequence[Exact]) -> list[Exact]:
    """Not worked out at points that have no value, since it would be excluded there."""
    count = size_of(batch)
    wanted = np.any([(y.state == KNOWN).reshape(count, -1).any(axis=1) for y in values], axis=0)
    if wanted.all():
        return bench.truth(True)(batch, Goal(bench.fmt))
    truth = [Exact.unresolved(batch[name].shape) for name in bench.wrt]
    if wanted.any():
        for whole, part in zip(
            truth, bench.truth(True)(subset(batch, wanted), Goal(bench.fmt)), strict=True
        ):
            whole[wanted] = part
    return truth


def _value_states(
    layout: Layout, values: Sequence[Judgement], states: Array, inputs: Array, gradient: Exact
) -> Array:
    """For each element of a gradient: UNDEFINED if a linked value is excluded, else their state.

    An infinite output that a mask makes, as in a log-softmax, spares the finite gradients.
    `states` are the formula's own, so a singularity has no value here.
    """
    judged = np.hstack([j.comparison.judged for j in values]) & (states == KNOWN)
    if judged.all():
        return np.full((1, 1), KNOWN)

    def linked(mask: Array) -> Array:
        return largest_by_group(mask, layout.outputs, layout.elements) > 0

    unresolved = states == UNRESOLVED
    excluded = linked(~judged & ~unresolved)
    if (has_mask := np.isinf(inputs).any(axis=1, keepdims=True)).any():
        masked = has_mask & np.hstack([j.comparison.exact.state == INFINITE for j in values])
        finite = gradient.state.reshape(excluded.shape) == KNOWN
        excluded &= ~(finite & linked(judged)) | linked(~judged & ~unresolved & ~masked)
    return np.where(excluded, UNDEFINED, np.where(linked(unresolved), UNRESOLVED, KNOWN))


def _settle(judgements: Sequence[Judgement], sensitivity: Sensitivity, signed_size: Array) -> None:
    """Raise S until, for every symptom, one point is convicted with S in full or none is left."""

    def doubtful(j: Judgement) -> Array:
        return j.suspects.points[j.suspects.could_be_acquitted(j.grades).any(axis=1)]

    def regrade() -> None:
        for j in judgements:
            j.regrade(sensitivity)

    regrade()
    for attempt in range(1 if sensitivity.is_cheap else QUICK_MOVES):
        in_doubt = np.zeros(len(signed_size), bool)
        for j in judgements:
            in_doubt[doubtful(j)] = True
        points = np.flatnonzero(in_doubt)
        if not len(points):
            break
        if sensitivity.is_cheap:
            sensitivity.fully(points, ())
        else:
            sensitivity.quickly(points, attempt)
        regrade()
    for most in CONFIRMED_BY_ROUND:
        wanted = sorted({pick for j in judgements for pick in _unconfirmed(j, most, signed_size)})
        if not wanted:
            break
        sensitivity.fully(np.array([point for point, _ in wanted]), [pick for _, pick in wanted])
        regrade()
    for j in judgements:
        j.comparison.exclude(j.suspects.points, j.grades.near_overflow)


def _unconfirmed(j: Judgement, most: int, signed_size: Array) -> list[tuple[int, tuple[int, int]]]:
    """The worst (point, (array, element)) of each symptom that has no confirmed point yet."""
    failing = np.flatnonzero(j.level > STABLE)
    if j.confirmed[failing].all():
        return []
    symptoms = j.symptoms(failing, signed_size)
    picks = []
    for symptom in np.setdiff1d(symptoms, symptoms[j.confirmed[failing]]):
        points = j.worst_first(failing[symptoms == symptom], signed_size)[:most]
        picks += [(int(point), (j.quantity.place, int(j.element[point]))) for point in points]
    return picks
