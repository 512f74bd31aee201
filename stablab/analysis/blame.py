"""Which operation is to blame for a failure, and what kind of failure it is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from mpmath import mp

from stablab.analysis import built_ins
from stablab.analysis.causes import Culprit, classify, number
from stablab.analysis.replicas import Replica, find_replica
from stablab.analysis.subject import Subject
from stablab.analysis.trail import Step, Trail, Value
from stablab.graph.emulate import compute
from stablab.graph.node import Node, ordered, scalar_value
from stablab.graph.primitives import Form
from stablab.truth.ladder import Batch
from stablab.truth.snapshot import Snapshots

__all__ = ["Culprit", "Diagnosis", "Failure", "culprits"]

_CLIPS = {"maximum", "minimum", "clip"}
_LARGEST_EPSILON = 1e-2
_CLIP, _KINK, _EPSILON, _BRANCH = range(4)  # what changes a function, the likeliest first
_AT_A_KINK = "the slope that autograd picks at this kink"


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

    @property
    def error(self) -> float:
        return abs(self.computed - self.exact)


def culprits(subject: Subject, failure: Failure) -> list[Culprit]:
    """The chief culprit first. They have no origin if the function cannot be traced."""
    return Diagnosis(subject, failure).culprits


@lru_cache(maxsize=64)
def _snapshots(*outputs: Node) -> Snapshots:
    return Snapshots(outputs)


class Diagnosis:
    def __init__(self, subject: Subject, failure: Failure) -> None:
        self.subject, self.failure = subject, failure
        handwritten = failure.of_gradient and subject.target.gradient is not None
        formula = subject.backward_formula if handwritten else subject.optional_formula
        self.point = dict(failure.point)
        if failure.of_gradient:
            self.point |= subject.own_cotangents(failure.point)
        self.by_autograd = failure.of_gradient and not handwritten
        self.replica: Replica | None = None
        self.reproduced = False
        if formula is not None:
            self.replica, self.reproduced = find_replica(
                formula,
                self.point,
                self.by_autograd,
                failure.place,
                failure.element,
                failure.computed,
                failure.exact,
            )

    @cached_property
    def _trail(self) -> Trail:
        """With a snapshot sharp enough to see the error."""
        replica, failure = self.replica, self.failure
        assert replica is not None
        for snapshot in _snapshots(replica.output, *replica.forward).at(self.point):
            ((value, width, _),) = snapshot.read(replica.output, np.array([failure.element]))
            size = failure.error if 0 < failure.error < math.inf else abs(value)
            if width <= size / 100 or math.isnan(failure.exact):
                break
        return Trail(replica.values, snapshot)

    @cached_property
    def steps(self) -> list[Step]:
        """The error's trail, from the output inwards."""
        assert self.replica is not None
        return self._trail.follow(*self._trail.values(self.replica.output, [self.failure.element]))

    @cached_property
    def values(self) -> dict[Node, Value]:
        """An element of each node: the one that bears on the failure."""
        if self.replica is None:
            return {}
        found: dict[Node, Value] = {}
        for y in self.replica.forward:
            place = self.failure.element if y.shape == self.replica.output.shape else 0
            found |= self._trail.reach(self._trail.follow(*self._trail.values(y, [place])))
        return found | self._trail.reach(self.steps)

    @cached_property
    def culprits(self) -> list[Culprit]:
        failure, found = self.failure, []
        if self.replica is not None:
            custom = self._in_custom_backward()
            found = custom or (self._in_graph() if self.reproduced else []) or self._in_a_call()
        if failure.ill_conditioned:
            return self._as_ill_conditioned(found)
        singular = math.isinf(failure.computed) and failure.computed == failure.exact
        if failure.of_gradient and (singular or math.isnan(failure.computed)):
            kind = "singular-gradient" if singular else "nan-gradient"
            if found and not found[-1].kind:
                return [*found[:-1], replace(found[-1], kind=kind)]
            return [*found, Culprit(kind, None, "")]
        return found

    def _in_graph(self) -> list[Culprit]:
        failure, output = self.failure, self.steps[0].result
        if math.isinf(failure.computed) and failure.computed == failure.exact:
            return [self._pole()]
        found = []
        if mp.isfinite(output.exact) and abs(output.exact - failure.exact) > failure.error / 2:
            found.append(self._guard())
        if not (found and output.gap < failure.error / 4):
            found += self._observed_inside() or [*map(self._in_context, classify(self.steps))]
        is_undefined = not (mp.isfinite(output.exact) or output.truth.width or failure.of_gradient)
        if is_undefined and found and not any(x.kind for x in found):
            detail = f"{found[-1].detail}, even in exact arithmetic"
            return [replace(found[-1], kind="guard-bias", detail=detail), *found[:-1]]
        return found

    def _in_context(self, culprit: Culprit) -> Culprit:
        """Say so where the step is not the user's own, but a part of a call or of its gradient."""
        assert self.replica is not None
        node, origin = culprit.node, culprit.origin
        if not (node and node.args and origin and origin.call):
            return culprit
        forward = ordered(self.replica.forward or [self.replica.output])
        if node not in forward:
            return replace(culprit, detail=f"in the gradient of {origin.call}, {culprit.detail}")
        parts = (x for x in forward if x.origin == origin and x.op != "cast")
        if sum(x.form not in (Form.LEAF, Form.MOVE) for x in parts) > (node.op != "cast"):
            return replace(culprit, detail=f"inside {origin.call}, {culprit.detail}")
        return culprit

    def _pole(self) -> Culprit:
        assert self.replica is not None
        nodes = ordered([self.replica.output])
        node = next(
            (x for x in nodes if x in self.values and math.isinf(self.values[x].computed)),
            nodes[-1],
        )
        return Culprit("", node.origin, "its slope is truly infinite here", node)

    def _guard(self) -> Culprit:
        """The error remains in exact arithmetic, so something changed the function."""
        output, failure = self.steps[0].result, self.failure
        node, what = min(
            self._guards(), key=lambda entry: entry[0], default=(0, output.node, "this")
        )[1:]
        result = "the gradient" if failure.of_gradient else "the result"
        digits = 6 if failure.error > abs(failure.exact) * 1e-4 else 17
        detail = (
            f"{what} changes the function, so even in exact arithmetic {result} is "
            f"{number(output.exact, digits)}, not {number(failure.exact, digits)}"
        )
        return Culprit("guard-bias", node.origin, detail, node)

    def _guards(self) -> Iterator[tuple[int, Node, str]]:
        """Whatever is in force at this input, with how weak a suspect it is."""
        assert self.replica is not None
        graph = self.replica.forward or (self.replica.output,)
        moving: set[Node] = set()
        for node in ordered(graph):
            if node.op != "input" and not moving.intersection(node.args):
                continue
            moving.add(node)
            if node.op not in {*_CLIPS, "abs", "add", "where"} or node.origin is None:
                continue
            for result in self._trail.values(node, range(min(node.size, 64))):
                operands = self._trail.step(result).operands
                free = [x.exact for x in operands if x.node in moving]
                fixed = [abs(c) for x in node.args if (c := scalar_value(x))]
                if node.op in _CLIPS and result.exact not in free:
                    yield _CLIP, node, "this clip"
                elif self.by_autograd and node.op in {*_CLIPS, "abs"} and _is_tie(node, operands):
                    yield _KINK, node, _AT_A_KINK
                elif node.op == "add" and fixed and fixed[0] <= _LARGEST_EPSILON:
                    yield _EPSILON, node, f"adding {number(fixed[0])}"
                elif node.op == "where":
                    yield _BRANCH, node, "this branch"

    def _observed_inside(self) -> list[Culprit]:
        """A call whose real result is far from what its operands should give."""
        assert self.replica is not None
        values = self.replica.values
        for step in self.steps if self.replica.observed else ():
            result, node = step.result, step.result.node
            if not node.args or result.error < 16 * result.fmt.eps:
                continue
            with np.errstate(all="ignore"):
                own = np.broadcast_to(
                    compute(node, [values[x] for x in node.args]), (1, *node.shape)
                )
            if abs(float(own.flat[result.element]) - result.exact) < result.gap / 16:
                same_call = [x for x in values if x.origin == node.origin]
                arguments = [
                    x for _, found in built_ins.suspect_calls(same_call, self.values) for x in found
                ]
                kind = self._kind_inside(result.computed, float(result.exact), arguments)
                return [built_ins.inside(node, kind, "{}", result.computed, result.exact)]
        return []

    def _kind_inside(self, computed: float, exact: float, arguments: list[float]) -> str:
        failure, subject = self.failure, self.subject
        wrt = subject.wrt[failure.place] if failure.of_gradient else None
        if math.isfinite(failure.error) and built_ins.is_the_same_in_another_format(
            subject,
            self.point,
            wrt,
            failure.place,
            failure.element,
            failure.computed,
            failure.error,
        ):
            return "guard-bias"
        return built_ins.kind_from_symptom(computed, exact, arguments, subject.fmt)

    def _in_custom_backward(self) -> list[Culprit]:
        """The graph has the forward's own derivative, which the real call never ran."""
        failure, subject = self.failure, self.subject
        if not (self.by_autograd and subject.adapter.has_autograd):
            return []
        assert self.replica is not None
        # Profiling is slow, and needless where the graph gives the very same result.
        same = np.array_equal(
            self.replica.result(failure.element), failure.computed, equal_nan=True
        )
        if same or not (origins := built_ins.custom_backward(subject, self.point)):
            return []
        inputs = [float(np.abs(self.point[name]).max()) for name in subject.wrt]
        kind = self._kind_inside(failure.computed, failure.exact, inputs)
        outcome = f"gives {number(failure.computed)} for {number(failure.exact)}"
        why = ", and is not the derivative of its forward" * (kind == "guard-bias")
        return [
            Culprit(kind, origins[0], f"this call's hand-written gradient {outcome}{why}"),
            Culprit("", origins[1], "that gradient comes from here"),
        ]

    def _in_a_call(self) -> list[Culprit]:
        """No replica fails here, so the fault is in code that the trace does not show."""
        failure = self.failure
        assert self.replica is not None
        if kinks := [x for rank, x, _ in self._guards() if rank == _KINK]:
            outcome = f"{number(failure.computed)}, not {number(failure.exact)}"
            detail = f"{_AT_A_KINK} makes the gradient {outcome}"
            return [Culprit("guard-bias", x.origin, detail, x) for x in dict.fromkeys(kinks)]
        nodes = ordered(self.replica.forward or [self.replica.output])
        suspects = built_ins.suspect_calls(nodes, self.values)
        what = "the library's gradient of {}" if self.by_autograd else "{}"
        if len(suspects) > 1:
            what = f"{what} may be why the function"
        return [
            built_ins.inside(
                node,
                self._kind_inside(failure.computed, failure.exact, arguments) if n == 0 else "",
                what,
                failure.computed,
                failure.exact,
            )
            for n, (node, arguments) in enumerate(suspects)
        ]

    def _as_ill_conditioned(self, found: list[Culprit]) -> list[Culprit]:
        """The step that magnifies the error is named, but the algorithm is not at fault."""
        detail = "the problem is ill-conditioned here: rounding the inputs costs about as much"
        if not found:
            return [Culprit("ill-conditioned", None, detail)]
        chief = found[0]
        return [Culprit("ill-conditioned", chief.origin, detail, chief.node), *found]


def _is_tie(node: Node, operands: Sequence[Value]) -> bool:
    exact = [x.exact for x in operands]
    return exact[0] == 0 if node.op == "abs" else exact[0] in exact[1:]
