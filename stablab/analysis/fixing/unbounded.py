"""Judging a function beyond its study: at any sign and size, at ±inf, and with array settings.

The function is called only where the user's ranges, values and assumptions allow. Elsewhere its
trace is evaluated in the format instead.
"""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.lab import Lab
from stablab.analysis.plan import cotangents
from stablab.analysis.subject import Subject
from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs import families
from stablab.ops.op import DEFAULT_LENGTH
from stablab.tracing.adapter import Computed
from stablab.truth.ladder import Batch, joined, size_of, subset

_RANGES = ((-2.0, 2.0), families.DEFAULT_RANGE, (-math.inf, math.inf))
_CORNERS = (-math.inf, -1.0, 0.0, 1.0, math.inf)
_MOST_CORNERS = len(_CORNERS) ** 3


class _Emulated(Subject):
    """A subject that is called where `studied` admits the input, and emulated elsewhere."""

    def __init__(self, subject: Subject, studied: Bench) -> None:
        vars(self).update(vars(subject))
        self._real, self._studied, self.formula = subject, studied, subject.formula
        self.stacks = False  # or a failure would be replayed by a real call

    def compute(self, batch: Batch, with_gradients: bool, may_stack: bool = True) -> Computed:
        study = self._studied.setup.study
        called = self._studied.admits(batch) & (not (study.data or study.inputs))
        if called.all():
            return self._real.compute(batch, with_gradients, may_stack)
        values = self.formula.emulate(batch, False)
        gradients = {}
        if with_gradients:
            gradients = dict(zip(self.wrt, self.formula.emulate(batch, True), strict=True))
        if called.any():
            real = self._real.compute(subset(batch, called), with_gradients, may_stack)
            for whole, part in zip(values, real.values, strict=True):
                whole[called] = part
            for name, part in real.gradients.items():
                gradients[name][called] = part
        return Computed(values, gradients)


class Unbounded(Bench):
    """A bench that admits every input, and takes the truth from the function's own formula.

    `setting` names an argument of `studied` that is a setting passed as an array.
    """

    def __init__(self, studied: Bench, setting: str | None = None) -> None:
        _ = studied.layouts, studied.units
        vars(self).update(vars(studied))
        self.studied, self.setting = studied, setting
        study, self.setup = studied.setup.study, copy(studied.setup)
        at = {k: x for k, x in study.at.items() if k == setting}
        self.setup.study = replace(study, at=at, range={}, data={}, inputs=None, assume=())
        self.setup.generated, self.setup.assumptions = {}, []
        self.subjects = [self.adopt(studied.subjects[0])]
        if studied.subjects[0].shapes == self.shapes:
            self.reference, self.formula = studied.subjects[0], studied.subjects[0].formula

    def adopt(self, subject: Subject) -> Subject:
        """A subject of the studied bench, for this one."""
        return _Emulated(subject, self.studied)

    def draw(self, rng: np.random.Generator, count: int) -> Batch:
        """About `count` inputs: two thirds of any sign and size, and the rest with infinities."""
        free = {k: self.domains[k] for k in self.wrt if k != self.setting}
        if not free:  # only integers, which have no other signs or infinities to try
            return self._completed(rng, self.examples)
        each = max(count // 9, 2)

        def within(domains: Mapping[str, families.Domain], number: int) -> Batch:
            return families.draw(rng, self.fmt, domains, number, self.formula.constants)

        wide = [
            within({k: replace(d, low=low, high=high) for k, d in free.items()}, each * times)
            for times, (low, high) in zip((1, 2, 2), _RANGES, strict=True)
        ]
        pool = joined([*wide, within(free, 2 * each)])
        mixed = {k: rng.choice(x, each) for k, x in pool.items()}
        ordinary = families.benign(self.fmt, free, 2 * each)
        masked = _with_infinities(rng, joined([ordinary, wide[0]]))
        return self._completed(rng, joined([*wide, mixed, masked, _corners(rng, free)]))

    def _completed(self, rng: np.random.Generator, batch: Batch) -> Batch:
        """With the other arguments from the examples, and with cotangents."""
        picks = rng.integers(size_of(self.examples), size=size_of(batch))
        batch = self.setup.typed({**subset(self.examples, picks), **batch}, self.fmt)
        # Where the original returns only NaN there is nothing to keep, and judging is slowest.
        values = self.subjects[0].compute(batch, False).values
        has_result = np.any([(y == y).reshape(len(y), -1).any(axis=1) for y in values], axis=0)
        batch = joined([subset(batch, has_result), subset(self.examples, slice(1))])
        if any(quantity.is_gradient for quantity in self.quantities):
            batch |= cotangents(self, rng, size_of(batch))
        return batch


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
    """In one argument or all: one element, half of them, a whole row, or every element."""
    masked = {name: x.copy() for name, x in batch.items()}
    arrays = list(masked.values())
    for point in range(size_of(batch)):
        pattern, infinity = point // 2 % 4, (-math.inf, math.inf)[point % 2]
        for x in arrays if rng.random() < 0.25 else [arrays[rng.integers(len(arrays))]]:
            rows = x[point : point + 1].reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
            row, column = map(rng.integers, rows.shape)
            places: list[Any] = [(row, column), rng.random(rows.shape) < 0.5, row, ...]
            rows[places[pattern]] = infinity
    return masked


def numeric_settings(bench: Bench) -> dict[str, float]:
    """The function's settings that are numbers, with their values."""
    signature = bench.setup.signatures[bench.subjects[0].target]
    settings = {**signature.defaults, **bench.settings}
    return {k: x for k, x in settings.items() if type(x) in (int, float) and k not in bench.domains}


def with_array_setting(bench: Bench, name: str, value: float) -> Unbounded | None:
    """The bench with a setting as one more argument. None if the function takes no array there."""
    study, original = bench.setup.study, bench.subjects[0]
    changed = replace(
        study,
        target=(original.target.function,),
        reference=None,
        framework=original.adapter.name,
        dtype=(bench.fmt,),
        at={**study.at, name: np.array(float(value))},
        set={k: x for k, x in study.set.items() if k != name},
        cotangent=None,
    )
    if original.target.op:  # as a plain function, it does not know the op's arguments
        free = {
            k: d
            for k, d in bench.setup.domains(DEFAULT_LENGTH).items()
            if not bench.setup.is_given(k)
        }
        changed = replace(
            changed,
            shape={k: d.shape for k, d in free.items()},
            range={k: (d.low, d.high) for k, d in free.items()},
            integer=tuple(k for k, d in bench.domains.items() if d.integer),
        )
    try:
        lab = Lab(changed)
        return Unbounded(lab.bench(bench.fmt, lab.length), name)
    except StablabError:
        return None
