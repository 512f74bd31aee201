"""Whether two functions are the same in exact arithmetic, by the certified truth of both."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.formula import Formula
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT64, Array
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


@dataclass
class _Sample:
    settings: Mapping[str, Any]
    examples: Batch
    batch: Batch
    truth: list[Exact]
    nudged: list[Exact]


class Equivalence:
    """The original's exact values on extreme and ordinary inputs, at its shape and at others."""

    def __init__(self, evaluators: Evaluators) -> None:
        self.evaluator: Evaluator = evaluators.main(
            max(evaluators.formats, key=lambda f: f.precision)
        )
        self.original = self.evaluator.functions[0]
        self._rng = np.random.default_rng([evaluators.problem.study.seed, len(evaluators.formats)])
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

    def settings_that_matter(self, function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
        """Each setting with another value of which it is another function, and that value.

        A setting that the user gave is not tried at other values.
        """
        evaluator, target = self.evaluator, self.original.target
        code = getattr(inspect.unwrap(body_of(target.function)), "__code__", None)
        words = (
            [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()] if code else []
        )
        for name, value in Signature(target).defaults.items():
            stated = (*map(root_of, evaluator.space.domains), *evaluator.problem.passing.settings)
            is_stated = name in stated or name in evaluator.space.settings
            for other in [] if is_stated else _other_values(value, words):
                settings = {**evaluator.space.settings, name: other}
                sample = self._sample(
                    f"{name}={other!r}", evaluator.space.domains, settings=settings
                )
                if not self._agrees(function, sample):
                    yield name, other
                    break

    def _other_shapes(self) -> Iterator[tuple[str, dict[str, Domain]]]:
        domains = self.evaluator.space.domains
        unused = next(
            n for n in (2, 3, 5, 7, 11) if all(n not in d.shape for d in domains.values())
        )

        def longer(d: Domain) -> Domain:
            single = self.evaluator.space.length is None
            return replace(d, shape=tuple(min(n, 9) + 1 if n > 1 or single else 1 for n in d.shape))

        def stacked(d: Domain) -> Domain:
            row = d.shape if self._has_given else tuple(min(n, 9) for n in d.shape)
            return replace(d, shape=(unused, *row) if row else ())

        if (
            self.evaluator.space.length is None or not self._has_given
        ):  # the user gave no longer row
            yield "on longer rows", {name: longer(d) for name, d in domains.items()}
        yield "on a batch", {name: stacked(d) for name, d in domains.items()}

    def _examples(self, domains: Mapping[str, Domain], settings: Mapping[str, Any]) -> Batch:
        """Stated inputs in the shapes of `domains`: the only ones that a function is called at."""
        evaluator = self.evaluator
        batch = {
            k: np.array([np.resize(point, domains[k].shape) for point in x])
            for k, x in evaluator.reference.function.examples.items()
        }
        return subset(batch, evaluator.problem.admits(batch, evaluator.fmt, settings))

    def _formula(
        self, function: Callable[..., Any], examples: Batch, settings: Mapping[str, Any]
    ) -> Formula:
        adapter, fmt = self.original.adapter, self.evaluator.fmt
        problem = self.evaluator.problem
        bound = problem.passing.bind(Target("", function), adapter, fmt, list(examples), settings)

        def admits(batch: Batch) -> Array:
            return problem.admits(batch, fmt, settings) & (not self._has_given)

        with warnings.catch_warnings(action="ignore"):  # about shapes that the user never chose
            return Formula(bound, adapter, fmt, examples, admits)

    def _sample(
        self,
        name: str,
        domains: Mapping[str, Domain],
        known: Batch | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> _Sample | None:
        """The original's exact values in these domains; None if it does not take them."""
        if name not in self._samples:
            self._samples[name] = None
            evaluator, size = self.evaluator, sum(math.prod(d.shape) for d in domains.values())
            settings = settings or evaluator.space.settings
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
            batch = evaluator.problem.typed(batch, evaluator.fmt)
            try:
                if not batch_size(examples := self._examples(domains, settings)):
                    return None
                formula = self._formula(self.original.target.function, examples, settings)
                moved = {k: x if domains[k].integer else x * (1 - _NUDGE) for k, x in batch.items()}
                truth, nudged = formula.values(batch, _GOAL), formula.values(moved, _GOAL)
            except StablabError:
                return None
            if any((y.state == KNOWN).any() for y in truth):
                self._samples[name] = _Sample(settings, examples, batch, truth, nudged)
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
        return differs is not None and not differs.any()
