"""A function's formula on any input: one trace for each way through its Python conditions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stablab.errors import StablabError, TraceError
from stablab.formats import Array, Format, format_of
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import Node, argument, ordered
from stablab.tracing.adapter import Adapter, Trace
from stablab.tracing.calling import USER_EXCEPTIONS, AlwaysRaises, describe
from stablab.truth.exact import KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Enclosed, Goal, enclose, size_of, subset
from stablab.truth.limits import true_gradients
from stablab.truth.program import Program, cotangent_name, exact_gradients

MAX_PATHS = 5000  # inputs that need still another are unresolved
MAX_STEP_ELEMENTS = 2**24
_RAISES_TO_BELIEVE = 16  # tries before a branch is taken to raise for every input

# For each condition of a path, at each point: its answer, and KNOWN or why there is none.
Answers: TypeAlias = list[tuple[Array, Array]]


class Path:
    """One trace, and what is derived from it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tests = [condition.node for condition in trace.conditions]
        self.branches: dict[tuple[int, bytes], Path | int] = {}  # or how often it raised

    @cached_property
    def values(self) -> Program:
        return Program(self.trace.outputs)

    @cached_property
    def gradients(self) -> Program:
        return Program(exact_gradients(self.trace.inputs, self.trace.outputs), kinks=True)

    @cached_property
    def conditions(self) -> Program:
        return Program(self.tests)

    @cached_property
    def conditions_with_kinks(self) -> Program:
        return Program(self.tests, kinks=True)

    @cached_property
    def autograd(self) -> list[Node]:
        """The gradient as PyTorch's rules would compute it."""
        outputs = self.trace.outputs
        cotangents = [argument(cotangent_name(n), y.shape, y.dtype) for n, y in enumerate(outputs)]
        wrt = [node for node in self.trace.inputs.values() if node.is_float]
        return differentiate(outputs, cotangents, wrt, AUTOGRAD)


def in_format(batch: Batch, names: Sequence[str], fmt: Format) -> dict[str, Array]:
    """Arguments as a function receives them."""
    return {k: batch[k] if batch[k].dtype.kind == "i" else fmt.cast(batch[k]) for k in names}


class Formula:
    """`examples` has the function's arguments, in order; it is first traced at one of them."""

    def __init__(
        self, function: Callable[..., Any], adapter: Adapter, fmt: Format, examples: Batch
    ) -> None:
        self.function, self.adapter, self.fmt = function, adapter, fmt
        self.names = list(examples)
        self.wrt = [name for name, x in examples.items() if x.dtype.kind == "f"]
        self._paths = 0
        failures = []
        for point in range(size_of(examples)):
            try:
                self.root = Path(self.trace_at(examples, point))
                break
            except StablabError:
                raise
            except USER_EXCEPTIONS as error:
                failures.append(error)
        else:
            raise AlwaysRaises(describe(failures[0])) from failures[0]
        self.shapes = [node.shape for node in self.root.trace.outputs]
        size = max((node.size for node in ordered(self.root.trace.outputs)), default=0)
        if size > MAX_STEP_ELEMENTS:
            raise TraceError(
                f"one step of its formula has {size:,} elements, over the limit of "
                f"{MAX_STEP_ELEMENTS:,}. Give it a smaller --shape"
            )

    def trace_at(self, batch: Batch, point: int, answers: Sequence[Array] = ()) -> Trace:
        arguments = in_format(subset(batch, slice(point, point + 1)), self.names, self.fmt)
        return self.adapter.trace(
            self.function, {k: x[0, ...] for k, x in arguments.items()}, answers
        )

    @cached_property
    def constants(self) -> list[float]:
        """The numbers written in the formula, whose neighbours a sweep tries."""
        nodes = ordered([*self.root.trace.outputs, *self.root.tests])
        arrays = (np.unique(n.params["value"]) for n in nodes if n.op == "const" and n.is_float)
        return sorted({float(v) for x in arrays if len(x) <= 4 for v in x if np.isfinite(v)})[:64]

    @cached_property
    def narrowing(self) -> Node | None:
        """The first step in the narrowest format, if that is narrower than the inputs'."""
        moving: dict[Node, Format] = {}
        for node in ordered(self.root.trace.outputs):
            fmt = format_of(node.dtype)
            if fmt and (node.op == "input" or any(arg in moving for arg in node.args)):
                moving[node] = fmt
        narrower = (node for node, fmt in moving.items() if fmt.precision < self.fmt.precision)
        return min(narrower, key=lambda node: moving[node].precision, default=None)

    @cached_property
    def primitives(self) -> set[str]:
        return {node.op for node in ordered(self.root.trace.outputs)}

    def values(self, batch: Batch, goal: Goal) -> list[Exact]:
        return self._enclose(batch, goal, of_gradients=False).outputs

    def gradients(self, batch: Batch, goal: Goal, elementwise: bool = False) -> list[Exact]:
        """One for each float argument. The batch holds the cotangents too."""

        def formula(points: Batch, aim: Goal) -> Enclosed:
            return self._enclose(points, aim, of_gradients=True)

        return true_gradients(formula, batch, self.wrt, goal, elementwise)

    def _enclose(self, batch: Batch, goal: Goal, of_gradients: bool) -> Enclosed:
        def program(path: Path) -> Program:
            return path.gradients if of_gradients else path.values

        if not self.root.tests:
            return enclose(program(self.root), batch, goal)
        shapes = [batch[name].shape[1:] for name in self.wrt] if of_gradients else self.shapes
        result = Enclosed.unresolved(shapes, size_of(batch), goal)

        def exactly(path: Path, points: Array) -> Answers:
            tests = path.conditions_with_kinks if of_gradients else path.conditions
            found = enclose(tests, subset(batch, points), replace(goal, certify=False))
            result.tied[points] |= found.tied
            return [(x.near > 0.5, x.state) for x in found.outputs]

        for path, points in self._route(batch, exactly):
            if isinstance(path, Path):
                found = enclose(program(path), subset(batch, points), goal)
                result.tied[points] |= found.tied
                for whole, part in zip(result.outputs, found.outputs, strict=True):
                    whole[points] = part
            else:
                for whole in result.outputs:
                    whole.state[points] = path
        return result

    def paths_as_computed(self, batch: Batch) -> Iterator[tuple[Path, Array]]:
        """The way that each point really goes, rounding errors and all."""

        def as_computed(path: Path, points: Array) -> Answers:
            return [
                (x, np.full(x.shape, KNOWN)) for x in emulate(path.tests, subset(batch, points))
            ]

        return ((p, points) for p, points in self._route(batch, as_computed) if isinstance(p, Path))

    def emulate(self, batch: Batch, of_gradients: bool) -> list[Array]:
        """The graph's values, or its gradients by PyTorch's rules, computed in the format."""
        shapes = [batch[name].shape[1:] for name in self.wrt] if of_gradients else self.shapes
        results = [np.full((size_of(batch), *shape), np.nan) for shape in shapes]
        for path, points in self.paths_as_computed(batch):
            outputs = path.autograd if of_gradients else path.trace.outputs
            block = max(2**22 // max(node.size for node in ordered(outputs)), 1)
            for start in range(0, len(points), block):
                some = points[start : start + block]
                for whole, part in zip(results, emulate(outputs, subset(batch, some)), strict=True):
                    whole[some] = part
        return results

    def _route(
        self, batch: Batch, decide: Callable[[Path, Array], Answers]
    ) -> Iterator[tuple[Path | np.int8, Array]]:
        """Points with the path that they take, or with the state of having none."""
        work = [(self.root, np.arange(size_of(batch)), 0)]
        while work:
            path, points, settled = work.pop()
            staying = np.ones(len(points), bool)
            answers = decide(path, points) if len(path.tests) > settled else []
            for place, (answer, state) in list(enumerate(answers))[settled:]:
                worst = state.reshape(len(points), -1).max(axis=1, initial=KNOWN)
                for reason in (UNDEFINED, UNRESOLVED):
                    if (lost := staying & (worst == reason)).any():
                        yield reason, points[lost]
                staying &= worst == KNOWN
                flat = answer.reshape(len(points), -1)
                leaving = staying & (flat != np.ravel(path.trace.conditions[place].answer)).any(
                    axis=1
                )
                staying &= ~leaving
                kinds, kind_of = np.unique(flat[leaving], axis=0, return_inverse=True)
                for kind, other in enumerate(kinds):
                    group = points[leaving][kind_of.ravel() == kind]
                    branch, skipped = self._branch(
                        path, place, other.reshape(answer.shape[1:]), batch, group
                    )
                    yield UNDEFINED, group[:skipped]
                    if branch is not None:
                        work.append((branch, group[skipped:], place + 1))
            if staying.any():
                yield path, points[staying]

    def _branch(
        self, path: Path, place: int, answer: Array, batch: Batch, points: Array
    ) -> tuple[Path | None, int]:
        """The path after another answer, and how many of the first `points` raise instead."""
        key = (place, answer.tobytes())
        answers = [*(condition.answer for condition in path.trace.conditions[:place]), answer]
        for tried, point in enumerate(points):
            known = path.branches.get(key, 0)
            if isinstance(known, Path):
                return known, tried
            if known >= _RAISES_TO_BELIEVE:
                break
            if self._paths >= MAX_PATHS:
                return None, tried
            try:
                trace = self.trace_at(batch, point, answers)
            except StablabError:
                raise
            except SystemExit as error:  # no way to say that an input is outside the domain
                raise StablabError(f"on some inputs it exits, with {describe(error)}") from error
            except Exception:
                path.branches[key] = known + 1
                continue
            if (shapes := [node.shape for node in trace.outputs]) != self.shapes:
                raise StablabError(
                    f"the function's outputs change shape with its input: {self.shapes}, {shapes}"
                )
            self._paths += 1
            branch = path.branches[key] = Path(trace)
            return branch, tried
        return None, len(points)


def cotangents_of(batch: Mapping[str, Array], outputs: int) -> list[Array]:
    return [batch[cotangent_name(n)] for n in range(outputs)]
