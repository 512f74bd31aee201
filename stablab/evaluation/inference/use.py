"""What a function's formula shows of its arguments: masks, labels, and where it has no value.

A domain is narrowed only by inputs at which the exact result is undefined, so no fault is hidden.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.formula import Formula
from stablab.evaluation.function import BoundFunction
from stablab.formats import FLOAT64, Array, Format, Shape, spread
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, SPECIAL, Form, Trait
from stablab.hints.hint import MASKS
from stablab.inputs.argument import DEFAULT_LENGTH, LENGTH, Argument
from stablab.inputs.kinds import KINDS
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED
from stablab.truth.ladder import Batch, Goal, batch_size, concatenate, subset

SOURCE = "use"
_STEPS = np.array([1e-3, 0.5, 3, 100, 9000])  # beyond a bound
_MOST_PLACES, _FEWEST_PLACES = 32, 3
_WORK = 2**21  # of the points that are evaluated at once; `Formula.work` says how it is counted
_EDGES = Trait.SINGULAR_AT_0 | Trait.SINGULAR_AT_1
# These have gaps in their domains at other places.
_WITH_GAPS = {*SPECIAL, "lgamma", "polygamma", "matrix_power", "cholesky"}


def used_inputs(formula: Formula) -> set[str]:
    trace = formula.root.trace
    reached = set(toposort([*trace.outputs, *formula.root.tests]))
    return {name for name, node in trace.inputs.items() if node in reached}


def refined(
    formula: Formula, examples: Batch, arguments: Mapping[str, Argument], free: Collection[str]
) -> dict[str, Argument]:
    """The `free` arguments of which the formula shows more than is known."""
    if not formula.shapes or any(0 in shape for shape in formula.shapes):
        return {}
    return _FormulaProbe(formula, examples, {k: arguments[k] for k in free}).all(arguments)


def refined_by_calls(
    function: BoundFunction, arguments: Mapping[str, Argument], free: Collection[str]
) -> dict[str, Argument]:
    """The same for a function with no formula, by where its float64 run raises or is not finite."""
    return _CallProbe(function, {k: arguments[k] for k in free}).all(arguments)


class _Probe(ABC):
    """Evaluates a function at an input where it has a value, but for one argument."""

    def __init__(
        self,
        examples: Batch,
        free: Mapping[str, Argument],
        fmt: Format,
        work: int,
        shapes: Iterable[Shape],
    ) -> None:
        self._examples, self.free, self.fmt = examples, free, fmt
        self.at_once = max(_WORK // work, 1)
        self._sizes = sorted({n for shape in shapes for n in shape if n > 1})

    @abstractmethod
    def _truth(self, batch: Batch) -> tuple[Array, Array]:
        """For each point: whether every output has an undefined element, and all of its values."""

    def _is_only_tested(self, name: str) -> bool:
        """Whether nothing but its being zero matters, as for the condition of a `where`."""
        return False

    def _may_undefine(self, name: str) -> bool:
        """Whether it reaches a step that lacks a value somewhere, or a guard that may give none."""
        return True

    def _guards_each_number(self) -> bool:
        """Whether it is elementwise with a guard of its own, which is cheap to keep testing."""
        return False

    def all(self, arguments: Mapping[str, Argument]) -> dict[str, Argument]:
        has_length = LENGTH in {n for x in arguments.values() for n in x.shape}
        found: dict[str, Argument] = {}
        # Some branch may not be traceable, which evaluating it will report.
        with suppress(StablabError):
            for name in self.free:
                if own := self.refined(name, has_length):
                    found[name] = own.replace(domain_from=SOURCE)
        return found

    def _steps(self, count: int) -> Iterator[slice]:
        """Few enough points at a time that a large formula can stop at the first to answer."""
        return (slice(n, n + self.at_once) for n in range(0, count, self.at_once))

    @cached_property
    def point(self) -> Batch | None:
        """Such an input: an example, or one with positive definite matrices or other signs."""
        examples, fmt = self._examples, self.fmt
        first = subset(examples, slice(1))
        floats = [k for k, x in self.free.items() if x.kind == "real" and not x.integer]
        square = [k for k in floats if KINDS["spd"].fits(first[k].shape[1:])]
        project: Callable[..., Array] = KINDS["spd"].project  # type: ignore[assignment]
        negated = [{**first, **{k: -first[k] for k in own}} for own in (floats, *zip(floats))]

        def batches() -> Iterator[Batch]:
            yield examples
            yield {**first, **{k: fmt.round(project(first[k], fmt)) for k in square}}
            yield concatenate(negated)

        infinite = None  # will do, as outside a log-density's support
        for some in (subset(x, step) for x in batches() for step in self._steps(batch_size(x))):
            values = self._truth(some)[1]
            if len(points := np.flatnonzero(np.isfinite(values).all(axis=1))):
                return subset(some, points[:1])
            if len(points := np.flatnonzero(~np.isnan(values).any(axis=1))):
                infinite = infinite or subset(some, points[:1])
        return infinite

    def refined(self, name: str, has_length: bool) -> Argument | None:
        own = self.free[name]
        if not own.integer and self._is_only_tested(name):
            return MASKS[0].replace(shape=own.shape, shape_from=own.shape_from)
        if own.kind not in ("real", "positive", "label", "integer"):
            return None
        if not (own.integer or self._may_undefine(name)) or self.point is None:
            return None
        if own.integer:
            classes = self._classes(name)
            is_length = has_length and classes == DEFAULT_LENGTH
            fields = {"kind": "label", "classes": LENGTH if is_length else classes}
            return own.replace(**fields) if classes else None
        kind = self._interval(name) or ("spd" if self._must_be_definite(name) else None)
        if kind in (None, own.kind):
            return None
        ends = (-1.0, 1.0) if kind == "cosine" else Argument.of_kind(str(kind)).range
        return own.replace(kind="real" if kind == "cosine" else kind, range=ends)

    def _interval(self, name: str) -> str | None:
        if self._guards_each_number():
            return None
        if self._has_no_value(name, -_STEPS) or self.free[name].kind == "positive":
            return "probability" if self._has_no_value(name, 1 + _STEPS) else "positive"
        if self._has_no_value(name, _STEPS):
            return "log-probability"
        is_cosine = self._has_no_value(name, np.append(1 + _STEPS, -1 - _STEPS))
        return "cosine" if is_cosine else None

    def _must_be_definite(self, name: str) -> bool:
        """Whether it has a value at the identity, but at none of some indefinite matrices."""
        assert self.point is not None
        shape = self.point[name].shape[1:]
        if not KINDS["spd"].fits(shape) or shape[-1] == 1:
            return False
        identity = np.eye(shape[-1])
        flipped = [identity - 2 * np.diag(row) for row in identity[[0, -1]]]
        matrices = [identity, -identity, *flipped, 2 - identity]
        batch = subset(self.point, np.zeros(len(matrices), int))
        batch[name] = np.array([np.broadcast_to(x, shape) for x in matrices])
        return self._truth(batch)[0].tolist() == [False] + [True] * (len(matrices) - 1)

    def _has_no_value(self, name: str, values: Array) -> bool:
        """Whether any one element of the argument, at any of these values, undefines the result."""
        assert self.point is not None
        most = min(max(self.at_once, _FEWEST_PLACES), _MOST_PLACES)
        for own in np.split(spread(self.point[name].size, most), [1]):  # most fail at once
            places, tried = np.repeat(own, len(values)), np.tile(values, len(own))
            for step in self._steps(len(places)):
                count = len(places[step])
                batch = subset(self.point, np.zeros(count, int))
                moved = batch[name].reshape(count, -1)
                moved[np.arange(count), places[step]] = self.fmt.round(tried[step])
                if not self._truth({**batch, name: moved.reshape(batch[name].shape)})[0].all():
                    return False
        return True

    def _classes(self, name: str) -> int | None:
        """The smallest axis's size from which on the integers all do the same, unlike 0."""
        assert self.point is not None
        sizes = self._sizes
        labels = np.array([0, *(label for n in sizes for label in (n, n + 1, 2 * n + 5))])
        values: list[Array] = []
        for step in self._steps(len(labels)):
            batch = subset(self.point, np.zeros(len(labels[step]), int))
            batch[name] = np.multiply.outer(labels[step], np.ones(batch[name].shape[1:], np.int64))
            values += [
                np.full(y.shape, np.inf) if np.isnan(y).any() else y for y in self._truth(batch)[1]
            ]
            for place, size in enumerate(sizes[: (len(values) - 1) // 3]):
                beyond = np.array(values[1 + 3 * place : 4 + 3 * place])
                if (beyond == beyond[0]).all() and (beyond[0] != values[0]).any():
                    return size
        return None


class _FormulaProbe(_Probe):
    """Takes the values from the formula, exactly, and reads its steps too."""

    def __init__(self, formula: Formula, examples: Batch, free: Mapping[str, Argument]) -> None:
        self.formula = formula
        self.nodes = toposort([*formula.root.trace.outputs, *formula.root.tests])
        super().__init__(examples, free, formula.fmt, formula.work, (x.shape for x in self.nodes))

    def _truth(self, batch: Batch) -> tuple[Array, Array]:
        count, truth = (
            batch_size(batch),
            self.formula.values(batch, Goal(self.formula.fmt, max_bits=256)),
        )
        undefined = [(y.state == UNDEFINED).reshape(count, -1).any(axis=1) for y in truth]
        values = [np.where(np.isin(y.state, (KNOWN, INFINITE)), y.near, np.nan) for y in truth]
        return np.all(undefined, axis=0), np.hstack([y.reshape(count, -1) for y in values])

    def _is_only_tested(self, name: str) -> bool:
        copies: set[Node] = {self.formula.root.trace.inputs[name]}
        uses = []
        for node in (x for x in self.nodes if not copies.isdisjoint(x.args)):
            if node.form is Form.MOVE and copies.issuperset(node.args):
                copies.add(node)
            else:
                uses.append(node)
        tests = [x for x in uses if x.op == "eq" and any(y.number == 0 for y in x.args)]
        has_others = len(self.formula.wrt) > 1 and copies.isdisjoint(
            self.formula.root.trace.outputs
        )
        return bool(uses) and uses == tests and has_others

    def _may_undefine(self, name: str) -> bool:
        reached = {self.formula.root.trace.inputs[name]}
        for node in (x for x in self.nodes if not reached.isdisjoint(x.args)):
            reached.add(node)
            has_gaps = PRIMITIVES[node.op].traits & _EDGES or node.op in _WITH_GAPS
            if has_gaps and (node.op != "div" or node.args[1] in reached):
                return True
        return self._has_guard

    @cached_property
    def _has_guard(self) -> bool:
        has_nan = any(x.op == "const" and np.isnan(x.params["value"]).any() for x in self.nodes)
        return bool(has_nan or self.formula.root.tests)

    def _guards_each_number(self) -> bool:
        return self._has_guard and all(x.form in (*ELEMENTWISE, Form.LEAF) for x in self.nodes)


class _CallProbe(_Probe):
    """Takes the values from real calls in float64."""

    def __init__(self, function: BoundFunction, free: Mapping[str, Argument]) -> None:
        self.wide, arrays = function.in_format(FLOAT64), function.examples.values()
        work, shapes = sum(x[0].size for x in arrays), [x.shape[1:] for x in arrays]
        super().__init__(function.examples, free, function.fmt, work, shapes)

    def _truth(self, batch: Batch) -> tuple[Array, Array]:
        results = [y.reshape(len(y), -1) for y in self.wide.compute(batch, False).values]
        # An infinity at a moderate input is how some libraries mark their domain.
        values = [np.where(np.isfinite(y), y, np.nan) for y in results]
        return np.all([np.isnan(y).any(axis=1) for y in values], axis=0), np.hstack(values)
