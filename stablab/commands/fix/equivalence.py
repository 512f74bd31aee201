"""Whether two functions are the same in exact arithmetic, by the certified truth of both."""

import ast
import copy
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MethodType
from typing import Any

import numpy as np

from stablab.commands.fix.constants import ExactFormula, computed_constants
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.unbounded import structured, with_structure
from stablab.errors import StablabError
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.formula import Formula
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT64, Array
from stablab.graph.node import Node
from stablab.inputs import families
from stablab.inputs.families import Domain
from stablab.inputs.trees import root_of
from stablab.tracing.source import body_of
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset

# A constant such as log(2) is rounded to float64, and a series is cut there. Rounding a constant
# such as sqrt(2) may also do as much as moving the inputs by a few of float64's ulps.
TOLERANCE, _NUDGE = 2.0**-46, 2.0**-50
_GOAL = Goal(FLOAT64, tolerance=1, max_bits=1280)
_EXTREME_ELEMENTS, _FEWEST_POINTS, _BENIGN_POINTS = 192, 8, 8
_MOST_WORDS = 4


def disagree(old: list[Exact], nudged: list[Exact], new: list[Exact]) -> Array | None:
    """The points at which the original has a value and the other has not, or has another.

    None if no point could be compared.
    """
    differs, compared = [], False
    for a, moved, b in zip(old, nudged, new, strict=True):
        known = (a.state == KNOWN) & (b.state != UNRESOLVED)
        with np.errstate(all="ignore"):
            allowed = TOLERANCE * np.abs(a.near) + FLOAT64.smallest_normal
            change = np.where(moved.state == KNOWN, np.abs(moved.near - a.near), 0)
            allowed += np.minimum(change, 2**8 * allowed)
            close = (b.state <= BEYOND_RANGE) & (np.abs(a.near - b.near) <= allowed)
        differs.append((known & ~close).reshape(len(known), -1).any(axis=1))
        compared |= bool(known.any())
    return np.any(differs, axis=0) if compared else None


def _other_values(value: Any, words: list[str]) -> list[Any]:
    """Other values to try for a setting. `words` are the strings in the function's code."""
    match value:
        case bool():
            return [not value]
        case str():
            return [x for x in words if x != value][:_MOST_WORDS]
        case int() | float() if value:
            return (
                [0 * value, value + 1]
                if isinstance(value, int)
                else [0.0, value / 1000, value * 10]
            )
        case int() | float():
            return [value + 1]
    return []


def _owner(function: Callable[..., Any]) -> Any:
    return function.__self__ if inspect.ismethod(function) else function


def _with_attribute(function: Callable[..., Any], name: str, value: Any) -> Callable[..., Any]:
    """A module or a method, on a copy of its instance that has another value."""
    if isinstance(owner := _owner(function), type) or inspect.isfunction(owner):
        return function
    vars(owner := copy.copy(owner))[name] = value
    return MethodType(function.__func__, owner) if inspect.ismethod(function) else owner


@dataclass
class _Sample:
    original: Callable[..., Any]
    settings: Mapping[str, Any]
    examples: Batch
    batch: Batch
    truth: list[Exact]
    nudged: list[Exact]
    unrounded: list[Exact] | None = None  # with exact constants, once that is needed


class Equivalence:
    """The original's exact values on extreme and ordinary inputs, at its shape and at others."""

    def __init__(self, evaluators: Evaluators, readings: Sequence[Reading] = ()) -> None:
        self._readings = readings  # of the original's source
        self.evaluator = evaluators.main(max(evaluators.formats, key=lambda f: f.precision))
        if (reference := self.evaluator.reference.function).target is evaluators.problem.targets[0]:
            self.evaluator = evaluators.main(reference.fmt)  # wider, if it always raises here
        self.original = self.evaluator.functions[0]
        self._rng = np.random.default_rng([evaluators.problem.study.seed, len(evaluators.formats)])
        self.unrounding: list[Callable[..., Any]] = []  # rewrites that drop a rounded constant
        self._samples: dict[str, _Sample | None] = {}
        self._has_given = any(map(evaluators.problem.is_given, self.evaluator.space.domains))

    def difference(self, function: Callable[..., Any], known: Batch) -> str | None:
        """Where it is another function, if anywhere. `known` has inputs to include."""
        if not self._agrees(function, self._sample("own", self.evaluator.space.domains, known)):
            return "it is another function"
        for name, domains in [self._everywhere(), *self._other_shapes()]:
            if not self._agrees(function, self._sample(name, domains)):
                return f"it is another function {name}"
        return None

    @property
    def other_shapes(self) -> int:
        return sum(self._samples.get(name) is not None for name, _ in self._other_shapes())

    def _everywhere(self) -> tuple[str, dict[str, Domain]]:
        return "beyond the ranges studied", {
            name: d if d.integer else replace(d, low=-math.inf, high=math.inf)
            for name, d in self.evaluator.space.domains.items()
        }

    def limits(self, function: Callable[..., Any]) -> Iterator[str]:
        """What must stay true of the arguments, since it is another function otherwise."""
        domains, kinds = self.evaluator.space.domains, structured(self.evaluator.space)
        if kinds and not self._agrees(function, self._sample("any", domains, is_structured=False)):
            yield from (f"{name} stays {kind}" for name, kind in kinds.items())
        longer = {name: self._longer(d, ()) for name, d in domains.items()}
        named = [
            str(n) for n in sorted(self._indexed) if any(n in d.shape for d in domains.values())
        ]
        if named and not self._agrees(function, self._sample("on all longer axes", longer)):
            yield f"an axis of {' or '.join(named)} keeps its length"

    @cached_property
    def _indexed(self) -> set[int]:
        """The lengths of which the source names every index, as it does those of coordinates."""
        trees = (x for reading in self._readings for x in ast.walk(reading.function))
        indices = (x.slice for x in trees if isinstance(x, ast.Subscript))
        parts = (x for index in indices for x in getattr(index, "elts", [index]))
        numbers = {x.value for x in parts if isinstance(x, ast.Constant)}
        count = next(n for n in itertools.count() if n not in numbers)
        return {count} if count > 1 else set()

    def _longer(self, domain: Domain, kept: Collection[int]) -> Domain:
        single = self.evaluator.space.length is None
        shape = (n if n in kept or not (n > 1 or single) else min(n, 9) + 1 for n in domain.shape)
        return replace(domain, shape=tuple(shape))

    def settings_that_matter(
        self, function: Callable[..., Any], set_too: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Each setting with another value of which it is another function, and that value.

        A setting that the user gave is not tried at other values, unless `set_too`.
        """
        evaluator, target = self.evaluator, self.original.target
        code = getattr(inspect.unwrap(body_of(target.function)), "__code__", None)
        words = (
            [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()] if code else []
        )
        own = evaluator.space.settings if set_too else {}
        for name, value in {**Signature(target).defaults, **own}.items():
            stated = (*map(root_of, evaluator.space.domains), *evaluator.problem.passing.settings)
            is_stated = name in stated or name in evaluator.space.settings
            for other in [] if is_stated and name not in own else _other_values(value, words):
                settings = {**evaluator.space.settings, name: other}
                sample = self._sample(
                    f"{name}={other!r}", evaluator.space.domains, settings=settings
                )
                if not self._agrees(function, sample):
                    yield name, other
                    break

    def attributes_that_matter(self, function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
        """The same, for the numbers that the target's instance holds."""
        original, domains = self.original.target.function, self.evaluator.space.domains
        named = {
            x.removeprefix("self.")
            for own in self._readings
            for x in own.scope.settings
            if "." in x
        }
        for name, value in getattr(_owner(original), "__dict__", {}).items():
            for other in _other_values(value, []) if name in named else ():
                old, new = (_with_attribute(x, name, other) for x in (original, function))
                if not self._agrees(
                    new, self._sample(f"self.{name}={other!r}", domains, original=old)
                ):
                    yield f"self.{name}", other
                    break

    def _other_shapes(self) -> Iterator[tuple[str, dict[str, Domain]]]:
        domains = self.evaluator.space.domains
        unused = next(
            n for n in (2, 3, 5, 7, 11) if all(n not in d.shape for d in domains.values())
        )

        def stacked(d: Domain) -> Domain:
            row = d.shape if self._has_given else tuple(min(n, 9) for n in d.shape)
            return replace(d, shape=(unused, *row) if row else ())

        if (
            self.evaluator.space.length is None or not self._has_given
        ):  # the user gave no longer row
            yield "on longer rows", {k: self._longer(d, self._indexed) for k, d in domains.items()}
        yield "on a batch", {name: stacked(d) for name, d in domains.items()}

    def _examples(self, domains: Mapping[str, Domain], settings: Mapping[str, Any]) -> Batch:
        """Stated inputs in the shapes of `domains`: the only ones that a function is called at."""
        evaluator = self.evaluator
        batch = {
            k: np.array([np.resize(point, domains[k].shape) for point in x])
            for k, x in evaluator.reference.function.examples.items()
        }
        if not self._has_given:
            batch = with_structure(evaluator.space, batch)
        return subset(batch, evaluator.problem.admits(batch, evaluator.fmt, settings))

    def _formula(
        self,
        function: Callable[..., Any],
        examples: Batch,
        settings: Mapping[str, Any],
        constants: Mapping[float, Node] | None = None,
    ) -> Formula:
        adapter, fmt = self.original.adapter, self.evaluator.fmt
        problem = self.evaluator.problem
        bound = problem.passing.bind(Target("", function), adapter, fmt, list(examples), settings)

        def admits(batch: Batch) -> Array:
            return problem.admits(batch, fmt, settings) & (not self._has_given)

        with warnings.catch_warnings(action="ignore"):  # about shapes that the user never chose
            if constants:
                return ExactFormula(constants, bound, adapter, fmt, examples, admits)
            return Formula(bound, adapter, fmt, examples, admits)

    def _sample(
        self,
        name: str,
        domains: Mapping[str, Domain],
        known: Batch | None = None,
        settings: Mapping[str, Any] | None = None,
        is_structured: bool = True,
        original: Callable[..., Any] | None = None,
    ) -> _Sample | None:
        """The original's exact values in these domains; None if it does not take them."""
        if name not in self._samples:
            self._samples[name] = None
            evaluator, size = self.evaluator, sum(math.prod(d.shape) for d in domains.values())
            settings = settings or evaluator.space.settings
            original = self.original.target.function if original is None else original
            count = max(_EXTREME_ELEMENTS // size, _FEWEST_POINTS)
            parts: list[Batch] = [
                families.benign(evaluator.fmt, domains, _BENIGN_POINTS),
                families.draw(
                    self._rng, evaluator.fmt, domains, count, evaluator.reference.constants
                ),
            ]
            if known is not None:
                given = any(map(evaluator.problem.is_given, domains))
                parts = [evaluator.reference.function.examples, known, *([] if given else parts)]
            batch = {k: np.concatenate([part[k] for part in parts]) for k in domains}
            batch = with_structure(evaluator.space, batch) if is_structured else batch
            batch = evaluator.problem.typed(batch, evaluator.fmt)
            try:
                if not batch_size(examples := self._examples(domains, settings)):
                    return None
                formula = self._formula(original, examples, settings)
                moved = {k: x if domains[k].integer else x * (1 - _NUDGE) for k, x in batch.items()}
                truth, nudged = formula.values(batch, _GOAL), formula.values(moved, _GOAL)
            except StablabError:
                return None
            if any((y.state == KNOWN).any() for y in truth):
                self._samples[name] = _Sample(original, settings, examples, batch, truth, nudged)
        return self._samples[name]

    def _agrees(self, function: Callable[..., Any], sample: _Sample | None) -> bool:
        if sample is None:
            return self._samples.get("own") is not None
        try:
            formula = self._formula(function, sample.examples, sample.settings)
            truth = formula.values(sample.batch, _GOAL)
        except StablabError:
            return False
        if [y.near.shape for y in truth] != [y.near.shape for y in sample.truth]:
            return False
        differs = disagree(sample.truth, sample.nudged, truth)
        if differs is not None and differs.any() and self._agrees_exactly(function, sample):
            self.unrounding.append(function)
            return True
        return differs is not None and not differs.any()

    def _agrees_exactly(self, function: Callable[..., Any], sample: _Sample) -> bool:
        """Whether they agree once neither has a constant that Python rounded."""
        if not (constants := computed_constants(self._readings, sample.settings)):
            return False

        def values(own: Callable[..., Any]) -> list[Exact]:
            formula = self._formula(own, sample.examples, sample.settings, constants)
            return formula.values(sample.batch, _GOAL)

        try:
            sample.unrounded = sample.unrounded or values(sample.original)
            differs = disagree(sample.unrounded, sample.unrounded, values(function))
        except StablabError:
            return False
        return differs is not None and not differs.any()
