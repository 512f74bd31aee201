"""The inputs that a problem may be given, in one format and at one row length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from stablab.evaluation.problem import Problem, Sample
from stablab.formats import Array, Format
from stablab.inputs.families import Domain
from stablab.inputs.kinds import KINDS
from stablab.ops.op import Request
from stablab.truth.ladder import Batch, batch_size


@dataclass(frozen=True, eq=False)
class InputSpace:
    """All that it takes to draw inputs. No function need be loaded or traced for it."""

    problem: Problem
    fmt: Format
    length: int | None  # None if an elementwise function is evaluated one number at a time
    settings: Mapping[str, Any]
    domains: Mapping[str, Domain]
    constants: Sequence[float] = ()  # whose neighbours are worth drawing
    marks: Mapping[str, float] = field(default_factory=dict)  # for plots
    matrices: Sequence[str] = ()  # the drawn arguments that linear algebra is done on

    @classmethod
    def of(
        cls, problem: Problem, fmt: Format, length: int | None, settings: Mapping[str, Any]
    ) -> Self:
        return cls(problem, fmt, length, settings, problem.domains(length))

    @cached_property
    def drawn(self) -> dict[str, Domain]:
        """The domains of the arguments whose values are not given."""
        return {k: domain for k, domain in self.domains.items() if not self.problem.is_given(k)}

    @cached_property
    def samples(self) -> list[Sample]:
        """The recorded calls that had these settings; or all, if none had."""
        own = {k: x for k, x in self.settings.items() if k not in self.problem.study.set}
        return [x for x in self.problem.samples if x.settings == own] or [*self.problem.samples]

    @cached_property
    def wrt(self) -> list[str]:
        """The float arguments, with respect to which gradients are taken."""
        return [name for name, domain in self.domains.items() if not domain.integer]

    @cached_property
    def size(self) -> int:
        """The elements of one input."""
        return sum(math.prod(domain.shape) for domain in self.domains.values())

    def admits(self, batch: Batch) -> Array:
        return self.problem.admits(batch, self.fmt, self.settings)

    def typed(self, batch: Batch) -> dict[str, Array]:
        return self.problem.typed(batch, self.fmt)

    def float_inputs(self, batch: Batch) -> Array:
        """The elements of all float arguments, as (points, elements).

        A module's weights count as zeros, since they say nothing of how large an input is.
        """
        count = batch_size(batch)
        columns = [batch[name].reshape(count, -1) for name in self.wrt]
        if weights := self.problem.weights:
            columns = [x * (k not in weights) for k, x in zip(self.wrt, columns, strict=True)]
        return columns[0] if len(columns) == 1 else np.hstack([np.zeros((count, 0)), *columns])

    def request(self, rng: np.random.Generator, count: int) -> Request:
        """What the op's own sweeps and constraint are told of the inputs wanted."""
        assert self.problem.op is not None
        shapes = {own: self.domains[name].shape for own, name in self.problem.op_names.items()}
        return Request(rng, count, self.fmt, shapes, {**self.problem.op.settings, **self.settings})

    def constrained(self, batch: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """The batch, moved into its arguments' domains, and into the op's if there is an op."""
        for name, domain in self.drawn.items():
            if project := KINDS[domain.kind].project:
                finite = np.nan_to_num(batch[name], posinf=self.fmt.max, neginf=-self.fmt.max)
                batch = {**batch, name: project(self.fmt.round(finite), self.fmt)}
        op, names = self.problem.op, self.problem.op_names
        if op is None or not self.problem.has_op_arguments:
            return batch
        own = {theirs: batch[mine] for theirs, mine in names.items()}
        with np.errstate(all="ignore"):
            moved = op.constrain(own, self.request(rng, batch_size(batch)))
        return {**batch, **{names[name]: x for name, x in moved.items()}}
