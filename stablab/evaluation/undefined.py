"""NaNs and exceptions at points where the formula has no value, sorted by what they mean.

singularity  the function has a finite limit there, which is then its truth
deliberate   the function's own `raise`, `assert` or NaN marks its domain
stated       the user said what values the arguments that cause it take, so it can happen
other        such as log(-1) for an argument of which nothing is known
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stablab.evaluation.allowances import may_be_flushed
from stablab.evaluation.formula import Formula, Path
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.reference import Layout, Quantity, Reference
from stablab.formats import Array, Shape
from stablab.graph.nans import is_indeterminate, nan_sources
from stablab.graph.node import Node, toposort
from stablab.graph.structure import largest_by_group
from stablab.tracing.adapter import Cause, Computed
from stablab.tracing.syntax import mentions
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset

DEFINED, DELIBERATE, UNSTATED, STATED = range(4)  # a point that has several gets the last

_BLOCK = 2**22  # elements of one step


@dataclass
class UndefinedPoints:
    """One target's results, as (points, elements of all outputs)."""

    classes: Array  # where no NaN came back, what one in a gradient would be
    limits: Exact | None  # UNDEFINED but at singularities
    shapes: Sequence[Shape]

    def state_at(self, points: Array) -> None:
        """Count the causes at these points as stated, as those of a recorded call are."""
        self.classes[points[:, None] & (self.classes == UNSTATED)] = STATED

    def with_limits(self, truth: Exact, output: int) -> Exact:
        """The truth of one output, with the limit at each singularity."""
        if self.limits is None:
            return truth
        own = self.limits[:, _columns(self.shapes, output)]
        whole = truth.map(lambda x: x.reshape(own.state.shape).copy())
        whole[own.state != UNDEFINED] = own[own.state != UNDEFINED]
        return whole

    def classes_of(self, quantity: Quantity, layout: Layout) -> Array:
        """For each element; for a gradient's, that of the values which it is linked to."""
        if quantity.is_gradient:
            return largest_by_group(self.classes, layout.outputs, layout.elements).astype(int)
        return self.classes[:, _columns(self.shapes, quantity.place)]


def _columns(shapes: Sequence[Shape], output: int) -> slice:
    sizes = [math.prod(shape) for shape in shapes]
    return slice(sum(sizes[:output]), sum(sizes[: output + 1]))


def find(
    reference: Reference,
    function: BoundFunction,
    batch: Batch,
    computed: Computed,
    truth: Sequence[Exact],
    eligible: Array,
    known: dict[bytes, Exact | None],
) -> UndefinedPoints | None:
    """Classify one target's NaNs; None if the formula has a value at every `eligible` point.

    `known` holds the batch's limits by their elements, since targets often have the same NaNs.
    """
    count = batch_size(batch)
    state = np.hstack([y.state.reshape(count, -1) for y in truth])
    no_value = ((state == UNDEFINED) | (state == INFINITE)) & eligible[:, None]
    if not no_value.any():
        return None
    is_nan = no_value & np.isnan(
        np.hstack([y.reshape(count, -1).astype(np.float64) for y in computed.values])
    )
    stated = set(reference.space.problem.stated)
    classes = no_value * (STATED if stated >= set(reference.space.domains) else UNSTATED)
    # With no trace to say where a NaN arises, it may hide a limit.
    may_have_limit = is_nan & (state == UNDEFINED)
    formulas = filter(None, [reference.formula, function.optional_formula])
    deliberate = np.zeros(no_value.shape, bool)
    for formula in dict.fromkeys(formulas) if is_nan.any() else ():
        traced = np.zeros(count, bool)
        for path, points in _paths(formula, batch, is_nan):
            sources, traced[points] = nan_sources(path.trace.outputs, subset(batch, points)), True
            deliberate[points] |= sources.reached_by(is_deliberate)
            if formula is reference.formula:
                may_have_limit[points] &= ~sources.reached_by(lambda x: not is_indeterminate(x))
                by_stated = sources.reached_by(lambda x: stated >= set(arguments_of([x])))
                placed = sources.reached_by(lambda x: True) & no_value[points]
                classes[points] = np.where(placed, UNSTATED + by_stated, classes[points])
        if formula is reference.formula and function is not reference.function:
            deliberate[~traced & is_nan.any(axis=1)] = True  # the reference raises there
    for point, raised in computed.raised.items():
        deliberate[point] = raised.cause is Cause.DELIBERATE
        if raised.cause is Cause.BUG:  # that is a failure wherever it happens
            classes[point], may_have_limit[point] = DEFINED, False
    # A flushed input makes 0·inf of what is exactly infinite. The verdict forgives that too.
    subnormal = may_be_flushed(reference.fmt, reference.space.float_inputs(batch))
    flushed = (state == INFINITE) & subnormal.any(axis=1, keepdims=True)
    classes[flushed] = np.minimum(classes[flushed], UNSTATED)
    classes[deliberate & no_value] = DELIBERATE
    wanted = may_have_limit & ~deliberate
    if wanted.tobytes() not in known:
        known[wanted.tobytes()] = limits(reference.formula, batch, wanted, Goal(reference.fmt))
    if (found := known[wanted.tobytes()]) is not None:
        if not (found.state == KNOWN).any():  # else those left open are likely singularities too
            found.state[...] = UNDEFINED
        classes[found.state != UNDEFINED] = DEFINED
    return UndefinedPoints(classes, found, reference.shapes)


def limits(formula: Formula | None, batch: Batch, wanted: Array, goal: Goal) -> Exact | None:
    """The limits of the `wanted` elements, as (points, elements of all outputs)."""
    if formula is None or not wanted.any():
        return None
    result = Exact.unresolved(wanted.shape, goal.certify)
    result.state[...] = UNDEFINED
    arguments = {name: batch[name] for name in formula.names}
    for path, points in _paths(formula, batch, wanted):
        keys = np.hstack([_joined([x[points] for x in arguments.values()]), wanted[points]])
        _, first, same = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        found = path.limits.at(subset(arguments, points[first]), wanted[points[first]], goal)
        result[points] = found[same.ravel()]
    return result


def with_limit(
    reference: Reference, point: Batch, place: int, wanted: Array, exact: Exact
) -> Exact:
    """One output's flat truth at one point, with the limits of its `wanted` elements."""
    own = _columns(reference.shapes, place)
    everywhere = np.zeros((1, sum(map(math.prod, reference.shapes))), bool)
    everywhere[0, own] = wanted & (exact.state == UNDEFINED)
    goal = Goal(reference.fmt, certify=exact.decimals is not None)
    if (found := limits(reference.formula, point, everywhere, goal)) is None:
        return exact
    return found[0, own].where(found.state[0, own] == KNOWN, exact)


def is_deliberate(source: Node) -> bool:
    """Whether it is a NaN that the user wrote, not one inside a library's function."""
    origin = source.origin
    return source.op == "const" and (not origin or mentions(origin.file, origin.line, {"nan"}))


def arguments_of(nodes: Sequence[Node]) -> list[str]:
    return [node.params["name"] for node in toposort(nodes) if node.op == "input"]


def _paths(formula: Formula, batch: Batch, wanted: Array) -> Iterator[tuple[Path, Array]]:
    """The points with a `wanted` element, by the path that they take, in blocks."""
    chosen = np.flatnonzero(wanted.any(axis=1))
    for path, points in formula.paths_as_computed(subset(batch, chosen)):
        block = max(_BLOCK // max(node.size for node in toposort(path.trace.outputs)), 1)
        for start in range(0, len(points), block):
            yield path, chosen[points[start : start + block]]


def _joined(arrays: Sequence[Array]) -> Array:
    return np.hstack([x.reshape(len(x), -1) for x in arrays])
