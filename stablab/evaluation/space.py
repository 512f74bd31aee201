"""The inputs that a problem may be given, in one format and at one row length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stablab.evaluation.problem import Problem
from stablab.formats import Array, Format
from stablab.inputs.families import Domain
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

    @cached_property
    def wrt(self) -> list[str]:
        """The float arguments, with respect to which gradients are taken."""
        return [name for name, domain in self.domains.items() if not domain.integer]

    def admits(self, batch: Batch) -> Array:
        return self.problem.admits(batch, self.fmt, self.settings)

    def typed(self, batch: Batch) -> dict[str, Array]:
        return self.problem.typed(batch, self.fmt)

    def float_inputs(self, batch: Batch) -> Array:
        """The elements of all float arguments, as (points, elements)."""
        count = batch_size(batch)
        columns = [batch[name].reshape(count, -1) for name in self.wrt]
        return columns[0] if len(columns) == 1 else np.hstack([np.zeros((count, 0)), *columns])

    def request(self, rng: np.random.Generator, count: int) -> Request:
        """What the op's own sweeps and constraint are told of the inputs wanted."""
        assert self.problem.op is not None
        shapes = {own: self.domains[name].shape for own, name in self.problem.op_names.items()}
        return Request(rng, count, self.fmt, shapes, {**self.problem.op.settings, **self.settings})

    def constrained(self, batch: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """The batch, moved into the op's domain if there is an op."""
        op, names = self.problem.op, self.problem.op_names
        if op is None or not self.problem.has_op_arguments:
            return batch
        own = {theirs: batch[mine] for theirs, mine in names.items()}
        with np.errstate(all="ignore"):
            moved = op.constrain(own, self.request(rng, batch_size(batch)))
        return {**batch, **{names[name]: x for name, x in moved.items()}}
