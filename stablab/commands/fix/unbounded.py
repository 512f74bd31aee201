"""Judging a function beyond its study: at any sign and size, at ±inf, and with array settings.

The function is called only where the user's ranges, values and assumptions allow. Elsewhere its
trace is evaluated in the format instead.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.drawing import cotangents
from stablab.evaluation.evaluator import Evaluation, Evaluator, Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.resolve import resolve
from stablab.evaluation.signature import Signature
from stablab.evaluation.space import InputSpace
from stablab.evaluation.traced_reference import TracedReference
from stablab.formats import Array
from stablab.inputs import families
from stablab.inputs.argument import DEFAULT_LENGTH, DEFAULT_RANGE
from stablab.inputs.kinds import KINDS
from stablab.tracing.adapter import Computed
from stablab.truth.ladder import Batch, batch_size, concatenate, subset

_RANGES = ((-2.0, 2.0), DEFAULT_RANGE, (-math.inf, math.inf))
_CORNERS = (-math.inf, -1.0, 0.0, 1.0, math.inf)
_MOST_CORNERS = len(_CORNERS) ** 3


@dataclass(frozen=True, eq=False, kw_only=True)
class UnboundedEvaluator(Evaluator):
    """An evaluator that admits every input, and takes the truth from the original's own formula."""

    studied: InputSpace  # where functions may really be called
    setting: str | None  # an argument that is really a setting, passed as an array

    @classmethod
    def of(cls, evaluator: Evaluator, setting: str | None = None) -> Self:
        studied, study, original = evaluator.space, evaluator.problem.study, evaluator.functions[0]
        at = {name: x for name, x in study.at.items() if name == setting}
        free = study.replace(at=at, range={}, data={}, inputs=None, assume=(), domain={})
        problem = replace(
            evaluator.problem, study=free, assumptions=(), generator=None, generated={}, samples=()
        )
        same_shapes = original.formula.shapes == evaluator.reference.shapes
        function = original if same_shapes else evaluator.reference.function
        reference = TracedReference(replace(studied, problem=problem), function)
        return cls(
            reference, (original,), evaluator.quantities, True, studied=studied, setting=setting
        )

    def compute(self, function: BoundFunction, batch: Batch, may_stack: bool = True) -> Computed:
        """The real results where the study admits the input, and emulated ones elsewhere."""
        study = self.studied.problem.study
        called = self.studied.admits(batch) & (not (study.data or study.inputs))
        if called.all():
            return super().compute(function, batch, may_stack)
        values, gradients = function.formula.emulate(batch, False), {}
        if self.with_gradients:
            gradients = dict(zip(function.wrt, function.formula.emulate(batch, True), strict=True))
        if called.any():
            real = super().compute(function, subset(batch, called), may_stack)
            for whole, part in zip(values, real.values, strict=True):
                whole[called] = part
            for name, part in real.gradients.items():
                gradients[name][called] = part
        return Computed(values, gradients)

    def is_the_same_alone(self, found: Evaluation, key: Key) -> bool:
        return True  # a replay would be a real call, perhaps outside the study

    def draw(self, rng: np.random.Generator, count: int) -> Batch:
        """About `count` inputs: two thirds of any sign and size, and the rest with infinities."""
        free = {k: self.space.domains[k] for k in self.space.wrt if k != self.setting}
        if not free:  # only integers, which have no other signs or infinities to try
            return self._completed(rng, self.functions[0].examples)
        each = max(count // 9, 2)

        def within(domains: Mapping[str, families.Domain], number: int) -> Batch:
            return families.draw(rng, self.fmt, domains, number, self.space.constants)

        wide = [
            within({k: replace(d, low=low, high=high) for k, d in free.items()}, each * times)
            for times, (low, high) in zip((1, 2, 2), _RANGES, strict=True)
        ]
        pool = concatenate([*wide, within(free, 2 * each)])
        mixed = {k: rng.choice(x, each) for k, x in pool.items()}
        ordinary = families.benign(self.fmt, free, 2 * each)
        masked = _with_infinities(rng, concatenate([ordinary, wide[0]]))
        return self._completed(rng, concatenate([*wide, mixed, masked, _corners(rng, free)]))

    def _completed(self, rng: np.random.Generator, batch: Batch) -> Batch:
        """The batch with the other arguments from the examples, and with cotangents."""
        original = self.functions[0]
        picks = rng.integers(batch_size(original.examples), size=batch_size(batch))
        batch = self.space.typed({**subset(original.examples, picks), **batch})
        batch = self.space.typed(with_structure(self.studied, batch))
        # Where the original returns only NaN there is nothing to keep, and judging is slowest.
        values = self.only((0, self.quantities[0])).compute(original, batch).values
        has_result = np.any([(y == y).reshape(len(y), -1).any(axis=1) for y in values], axis=0)
        batch = concatenate([subset(batch, has_result), subset(original.examples, slice(1))])
        if self.with_gradients:
            batch |= cotangents(self.reference, rng, batch_size(batch))
        return batch


def structured(space: InputSpace) -> dict[str, str]:
    """The arguments whose domain is more than a range, as `spd` is, if that is no mere guess."""
    problem = space.problem
    return {
        name: x.kind
        for name, x in space.domains.items()
        if KINDS[x.kind].project and not x.integer
        if name in problem.study.domain or x.kind in ("spd", "symmetric")
    }


def with_structure(space: InputSpace, batch: Batch) -> dict[str, Array]:
    """The batch with each such argument moved into its domain, at the size that it has."""
    moved = dict(batch)
    for name, kind in structured(space).items():
        x, project = np.nan_to_num(batch[name], posinf=1, neginf=-1), KINDS[kind].project
        if project and KINDS[kind].fits(x.shape[1:]):
            largest = space.fmt.max / x.shape[-1] / 4  # which leaves the projection room
            moved[name] = space.fmt.round(project(x.clip(-largest, largest), space.fmt))
    return moved


def _corners(rng: np.random.Generator, domains: Mapping[str, families.Domain]) -> Batch:
    """Each argument all 0, ±1 or ±inf: every combination, or as many as three arguments have."""
    count = min(len(_CORNERS) ** len(domains), _MOST_CORNERS)
    if count < len(_CORNERS) ** len(domains):
        values = rng.choice(_CORNERS, (count, len(domains)))
    else:
        values = np.array(list(product(_CORNERS, repeat=len(domains))))
    return {
        name: np.multiply.outer(column, np.ones(domain.shape))
        for (name, domain), column in zip(domains.items(), values.T, strict=True)
    }


def _with_infinities(rng: np.random.Generator, batch: Batch) -> dict[str, Array]:
    """The batch with infinities at one element, half of them, a whole row, or all."""
    masked = {name: x.copy() for name, x in batch.items()}
    arrays = list(masked.values())
    for point in range(batch_size(batch)):
        pattern, infinity = point // 2 % 4, (-math.inf, math.inf)[point % 2]
        for x in arrays if rng.random() < 0.25 else [arrays[rng.integers(len(arrays))]]:
            rows = x[point : point + 1].reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
            row, column = map(rng.integers, rows.shape)
            places: list[Any] = [(row, column), rng.random(rows.shape) < 0.5, row, ...]
            rows[places[pattern]] = infinity
    return masked


def numeric_settings(evaluator: Evaluator) -> dict[str, float]:
    """The function's settings that are numbers, with their values."""
    signature = Signature(evaluator.functions[0].target)
    settings = {
        **signature.defaults,
        **evaluator.problem.passing.settings,
        **evaluator.space.settings,
    }
    return {
        k: x
        for k, x in settings.items()
        if type(x) in (int, float) and k not in evaluator.space.domains
    }


def with_array_setting(evaluator: Evaluator, name: str, value: float) -> UnboundedEvaluator | None:
    """The evaluator with a setting as one more argument; None if it takes no array there."""
    study, original = evaluator.problem.study, evaluator.functions[0]
    changed = evaluator.problem.pinned_study.replace(
        target=(original.target.function,),
        reference=None,
        framework=original.adapter.name,
        dtype=(evaluator.fmt,),
        at={**study.at, name: np.array(float(value))},
        set={
            k: x for k, x in (evaluator.problem.passing.settings | study.set).items() if k != name
        },
        calls=None,
        cotangent=None,
    )
    if original.target.op:  # as a plain function, it does not know the op's arguments
        free = {
            k: d
            for k, d in evaluator.problem.domains(DEFAULT_LENGTH).items()
            if not evaluator.problem.is_given(k)
        }
        changed = changed.replace(
            shape={k: d.shape for k, d in free.items()},
            range={k: (d.low, d.high) for k, d in free.items()},
            integer=tuple(k for k, d in evaluator.space.domains.items() if d.integer),
        )
    try:
        return UnboundedEvaluator.of(Evaluators(resolve(changed)).main(evaluator.fmt), name)
    except StablabError:
        return None
