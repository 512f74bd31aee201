"""What is known of one failure: a replica of the call, and the exact value of each of its steps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from stablab.blame.replicas import Replica, find_replica
from stablab.blame.trail import Trail, TrailStep, Value
from stablab.evaluation.formula import Path
from stablab.evaluation.function import BoundFunction
from stablab.graph.cones import cone
from stablab.graph.node import Node, toposort
from stablab.tracing.adapter import Raised, Trace
from stablab.truth.ladder import Batch
from stablab.truth.snapshot import Snapshots

_MOST_OPERATIONS = 2**18


@dataclass(frozen=True)
class Failure:
    """One element that came out wrong."""

    point: Batch
    of_gradient: bool
    place: int
    element: int
    computed: float
    exact: float  # NaN where a gradient does not exist
    ill_conditioned: bool = False  # rounding the inputs explains an error this large
    raised: Raised | None = None

    @property
    def error(self) -> float:
        return abs(self.computed - self.exact)

    @property
    def is_singular(self) -> bool:
        """Whether the result is infinite, as the slope truly is."""
        return math.isinf(self.computed) and self.computed == self.exact


@lru_cache(maxsize=64)
def _snapshots(*outputs: Node) -> Snapshots:
    return Snapshots(outputs)


@dataclass
class Evidence:
    """A failure, with the replica of the call that comes nearest to it."""

    function: BoundFunction
    failure: Failure
    point: Batch  # with cotangents in the function's own shapes
    by_autograd: bool  # a gradient that follows from the forward's graph, not a hand-written one
    replica: Replica
    reproduced: bool  # the replica fails as the real call did

    @classmethod
    def of(cls, function: BoundFunction, failure: Failure) -> "Evidence | None":
        """Find the replica. Returns None if the function cannot be traced here.

        Of a large graph it has only what the failing element depends on, if that is small enough.
        """
        handwritten = failure.of_gradient and function.target.gradient is not None
        formula = function.backward_formula if handwritten else function.optional_formula
        if formula is None:
            return None
        point = dict(failure.point)
        if failure.of_gradient:
            point |= function.own_cotangents(failure.point)
        by_autograd = failure.of_gradient and not handwritten
        path, _ = next(formula.paths_as_computed(point), (None, None))
        if path is None:
            return None
        if path.trace.as_written:
            path = Path(path.trace.as_written)
        if formula.is_large:
            output = (path.autograd if by_autograd else path.trace.outputs)[failure.place]
            part = cone(output, failure.element, _MOST_OPERATIONS)
            if part is None or not part.boxes:
                return None
            path, point = Path(Trace({}, [part.output])), part.inputs_from(point)
            failure, by_autograd = replace(failure, place=0, element=0), False
        replica, reproduced = find_replica(
            formula,
            path,
            point,
            by_autograd,
            failure.place,
            failure.element,
            failure.computed,
            failure.exact,
        )
        return cls(function, failure, point, by_autograd, replica, reproduced)

    @cached_property
    def forward(self) -> list[Node]:
        """The nodes of the user's own code, without those that autograd adds."""
        return toposort(self.replica.forward or [self.replica.output])

    @cached_property
    def trail(self) -> Trail:
        """The replica's values, beside exact ones that are sharp enough to show the error."""
        replica, failure = self.replica, self.failure
        for snapshot in _snapshots(replica.output, *replica.forward).at(self.point):
            ((value, width, _),) = snapshot.read(replica.output, np.array([failure.element]))
            size = failure.error if 0 < failure.error < math.inf else abs(value)
            if width <= size / 100 or math.isnan(failure.exact):
                break
        return Trail(replica.values, snapshot)

    @cached_property
    def steps(self) -> list[TrailStep]:
        """The error's trail, from the output inwards."""
        return self.trail.follow(*self.trail.values(self.replica.output, [self.failure.element]))

    @cached_property
    def values(self) -> dict[Node, Value]:
        """An element of each node: the one that bears on the failure."""
        found: dict[Node, Value] = {}
        for y in self.replica.forward:
            place = self.failure.element if y.shape == self.replica.output.shape else 0
            found |= self.trail.reach(self.trail.follow(*self.trail.values(y, [place])))
        return found | self.trail.reach(self.steps)
