"""A function's formula on any input: one trace for each way through its Python conditions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from stablab.errors import StablabError, TraceError
from stablab.formats import FLOAT32, FLOAT64, Array, Format, format_of
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import MAX_STEP_ELEMENTS, Node, argument, is_large, toposort
from stablab.graph.primitives import PRIMITIVES, Trait
from stablab.tracing.adapter import Adapter, Trace
from stablab.tracing.calling import USER_EXCEPTIONS, AlwaysRaises, classify, describe
from stablab.tracing.refusal import WAY_OUT
from stablab.tracing.source import at
from stablab.tracing.syntax import mentions
from stablab.truth.elements import confirmed
from stablab.truth.exact import KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Enclosed, Goal, batch_size, subset
from stablab.truth.large import enclose
from stablab.truth.limits import tested_arguments, true_gradients
from stablab.truth.program import Program, cotangent_name, exact_gradients
from stablab.truth.singularities import Limits

MAX_PATHS = 5000  # inputs that need still another are unresolved
MAX_EXTRA_TURNS = 40  # of a loop in exact arithmetic, beyond those of the real call
_FEW_TURNS = 6  # as many for an input that nobody asked about
_FORCED_CONDITIONS = 3
_RAISES_TO_BELIEVE = 16  # tries before a branch is taken to raise for every input

# For each condition of a path, at each point: its answer, and KNOWN or why there is none.
Answers: TypeAlias = list[tuple[Array, Array]]


class Path:
    """One way through a function's Python conditions: its trace, and the programs made from it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tests = [condition.node for condition in trace.conditions]
        self.branches: dict[tuple[int, bytes], Path | int] = {}  # or how often it raised

    @cached_property
    def values(self) -> Program:
        return Program(self.trace.outputs)

    @cached_property
    def gradients(self) -> Program:
        program = Program(exact_gradients(self.trace.inputs, self.trace.outputs), kinks=True)
        _check_size(program.outputs, "gradient", "Give it a smaller --shape, or add --no-grad")
        return program

    @cached_property
    def limits(self) -> Limits:
        return Limits(self.trace.outputs, [k for k, x in self.trace.inputs.items() if x.is_float])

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


def _check_size(outputs: Sequence[Node], what: str, advice: str) -> None:
    step = max(toposort(outputs), key=lambda node: node.size, default=None)
    if step and step.size > MAX_STEP_ELEMENTS:
        raise TraceError(
            f"one step of its {what}{at(step.origin)} has {step.size:,} elements, over the limit "
            f"of {MAX_STEP_ELEMENTS:,}. {advice}. {WAY_OUT}"
        )


def in_format(batch: Batch, names: Sequence[str], fmt: Format) -> dict[str, Array]:
    """Arguments as a function receives them."""
    return {k: batch[k] if batch[k].dtype.kind == "i" else fmt.cast(batch[k]) for k in names}


class Formula:
    """A function's exact formula, traced first at one of `examples` and then as inputs need.

    Tracing calls the function. For an input that `admits` rules out, or that is `derived`, it is
    called at an admitted one instead, with its conditions forced to go the other's way.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        adapter: Adapter,
        fmt: Format,
        examples: Batch,
        admits: Callable[[Batch], Array] | None = None,
    ) -> None:
        self.function, self.adapter, self.fmt = function, adapter, fmt
        self.names = list(examples)
        self.wrt = [name for name, x in examples.items() if x.dtype.kind == "f"]
        self._paths, self._admits = 0, admits
        self.root, self._example = self._first_path(examples)
        self.shapes = [node.shape for node in self.root.trace.outputs]
        _check_size(self.root.trace.outputs, "formula", "Give it a smaller --shape")

    def _first_path(self, examples: Batch) -> tuple[Path, Batch]:
        """Where the function raises at every example, its first conditions are forced in turn."""
        forced = (
            x for n in range(_FORCED_CONDITIONS) for x in product([True, False], repeat=n + 1)
        )
        attempts = [
            *((point, ()) for point in range(batch_size(examples))),
            *((0, x) for x in forced),
        ]
        failures = []
        for point, answers in attempts:
            try:
                trace = self.trace_at(examples, point, [*map(np.array, answers)])
            except StablabError:
                if not answers:
                    raise
            except USER_EXCEPTIONS as error:
                failures.append(error)
            else:
                return Path(trace), subset(examples, slice(point, point + 1))
        raise AlwaysRaises({0: classify(failures[0])}) from failures[0]

    def derived(self, batch: Batch, moved: Batch) -> dict[str, Array]:
        """The batch with `moved` in place of its entries. The function is never called there."""
        return {**{_source_name(k): batch[k] for k in self.names if k in batch}, **batch, **moved}

    def _stand_in(self, batch: Batch, point: int) -> Batch | None:
        """The input to call the function at for this point, unless that is the point itself."""
        one = subset(batch, slice(point, point + 1))
        source = {k: one.get(_source_name(k), one[k]) for k in self.names}
        if self._admits and not self._admits(source)[0]:
            return self._example
        return source if _source_name(self.names[0]) in one else None

    def trace_at(self, batch: Batch, point: int, answers: Sequence[Array] = ()) -> Trace:
        arguments = in_format(subset(batch, slice(point, point + 1)), self.names, self.fmt)
        return self.adapter.trace(
            self.function, {k: x[0, ...] for k, x in arguments.items()}, answers
        )

    @cached_property
    def constants(self) -> list[float]:
        """The numbers written in the formula, whose neighbours a sweep tries."""
        nodes = toposort([*self.root.trace.outputs, *self.root.tests])
        arrays = (np.unique(n.params["value"]) for n in nodes if n.op == "const" and n.is_float)
        return sorted({float(v) for x in arrays if len(x) <= 4 for v in x if np.isfinite(v)})[:64]

    @cached_property
    def narrowing(self) -> Node | None:
        """The first step in the narrowest format, if that is narrower than the inputs'."""
        moving: dict[Node, Format] = {}
        for node in toposort(self.root.trace.outputs):
            fmt = format_of(node.dtype)
            if fmt and (node.op == "input" or any(arg in moving for arg in node.args)):
                moving[node] = fmt
        narrower = (node for node, fmt in moving.items() if fmt.precision < self.fmt.precision)
        return min(narrower, key=lambda node: moving[node].precision, default=None)

    @cached_property
    def in_float32(self) -> list[bool]:
        """For each output, whether it follows an explicit cast from float64 to float32."""
        varying: set[Node] = set()
        after: set[Node] = set()
        for node in toposort(self.root.trace.outputs):
            if node.op == "input" or not varying.isdisjoint(node.args):
                varying.add(node)
                if not after.isdisjoint(node.args) or _casts_to_float32(node):
                    after.add(node)
        return [node in after for node in self.root.trace.outputs]

    @cached_property
    def work(self) -> int:
        return self.work_in(self.fmt)

    def work_in(self, fmt: Format) -> int:
        """The cost of one input: the operations of all its steps, and a little for each step.

        Those of a large graph cost less, unless they need double-doubles; a product's far less.
        """
        nodes = toposort(self.root.trace.outputs)
        if not self.is_large or fmt.precision > 24:
            return 100 + sum(x.operations * PRIMITIVES[x.op].cost + 4 for x in nodes)
        computed = (x for x in nodes if x.op not in ("cast", "reshape", "view"))
        steps = sum(x.size // 16 + x.operations // 512 + 500 for x in computed)
        factorised = (x for x in nodes if Trait.NORMWISE in x.traits)  # but never by mpmath
        steps += sum(x.operations * min(PRIMITIVES[x.op].cost, 16) for x in factorised)
        return steps + sum(x.size for x in self.root.trace.inputs.values())

    @cached_property
    def is_large(self) -> bool:
        """Whether its exact values come with a radius, and are graded in part."""
        return is_large(toposort(self.root.trace.outputs))

    @cached_property
    def primitives(self) -> set[str]:
        return {node.op for node in toposort(self.root.trace.outputs)}

    def outline(self) -> list[Any]:
        """The first trace's steps, without their lines or the arguments' names."""
        trace = self.root.trace
        nodes = toposort([*trace.inputs.values(), *trace.outputs, *self.root.tests])
        place = {node: n for n, node in enumerate(nodes)}
        return [
            (x.op, x.dtype.name, [place[arg] for arg in x.args], x.op == "input" or x.params)
            for x in nodes
        ]

    def values(self, batch: Batch, goal: Goal) -> list[Exact]:
        return self._enclose(batch, goal, of_gradients=False).outputs

    def gradients(self, batch: Batch, goal: Goal, elementwise: bool = False) -> list[Exact]:
        """One for each float argument. The batch holds the cotangents too."""

        def formula(points: Batch, aim: Goal) -> Enclosed:
            return self._enclose(points, aim, of_gradients=True)

        if self.root.gradients.is_large:  # a limit would cost many more exact gradients
            return formula(batch, goal).outputs
        # Another way through the conditions may test any argument.
        tested = self.wrt if self.root.tests else tested_arguments(self.root.trace.outputs)
        return true_gradients(formula, batch, self.wrt, goal, elementwise, tested, self.work)

    def element(
        self, point: Batch, of_gradients: bool, place: int, element: int, known: Exact, most: int
    ) -> Exact:
        """One element of a large graph's array by mpmath, if that takes at `most` so much work."""
        if self.root.tests:
            return known
        output = (self.root.gradients if of_gradients else self.root.values).outputs[place]
        return confirmed(output, point, element, known, self.fmt, most)

    def _enclose(self, batch: Batch, goal: Goal, of_gradients: bool) -> Enclosed:
        def program(path: Path) -> Program:
            return path.gradients if of_gradients else path.values

        if not self.root.tests:
            return enclose(program(self.root), batch, goal)
        shapes = [batch[name].shape[1:] for name in self.wrt] if of_gradients else self.shapes
        result = Enclosed.unresolved(shapes, batch_size(batch), goal)

        any_path = np.zeros(batch_size(batch), bool)  # the order of ties decides the way

        def exactly(path: Path, points: Array) -> Answers:
            tests = path.conditions_with_kinks if of_gradients else path.conditions
            aim = replace(goal, certify=False, narrow=True, groups=())
            found = enclose(tests, subset(batch, points), aim)
            result.tied[points] |= found.tied
            for x in found.outputs:
                any_path[points] |= x.depends_on_order().reshape(len(points), -1).any(axis=1)
            return [(x.near > 0.5, np.where(x.radii, UNRESOLVED, x.state)) for x in found.outputs]

        for path, points in self._route(batch, exactly):
            if isinstance(path, Path):
                found = enclose(program(path), subset(batch, points), goal)
                result.tied[points] |= found.tied
                for whole, part in zip(result.outputs, found.outputs, strict=True):
                    whole[points] = part
            else:
                for whole in result.outputs:
                    whole.state[points] = path
        for whole in result.outputs if any_path.any() else ():
            part = whole[any_path]
            part.unlisted = np.ones(part.near.shape, bool)
            whole[any_path] = part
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
        results = [np.full((batch_size(batch), *shape), np.nan) for shape in shapes]
        for path, points in self.paths_as_computed(batch):
            outputs = path.autograd if of_gradients else path.trace.outputs
            block = max(2**22 // max(node.size for node in toposort(outputs)), 1)
            for start in range(0, len(points), block):
                some = points[start : start + block]
                for whole, part in zip(results, emulate(outputs, subset(batch, some)), strict=True):
                    whole[some] = part
        return results

    def _route(
        self, batch: Batch, decide: Callable[[Path, Array], Answers]
    ) -> Iterator[tuple[Path | np.int8, Array]]:
        """Points with the path that they take, or with the state of having none."""
        work = [(self.root, np.arange(batch_size(batch)), 0, 0)]
        while work:
            path, points, settled, extra_turns = work.pop()
            if extra_turns == _FEW_TURNS and len(points) > 1:  # one goes ahead, to fail fast
                work += [
                    (path, part, settled, extra_turns + 1) for part in (points[1:], points[:1])
                ]
                continue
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
                    # The last condition of a path is the one that ended its loop, if it has one.
                    turns = extra_turns + 1 if place == len(path.tests) - 1 else 0
                    if turns > _FEW_TURNS and _repeats(path):
                        if self._stand_in(batch, group[0]) is not None:
                            yield UNRESOLVED, group
                            continue
                        if turns > MAX_EXTRA_TURNS:
                            raise _endless(path)
                    branch, skipped = self._branch(
                        path, place, other.reshape(answer.shape[1:]), batch, group
                    )
                    yield UNDEFINED, group[:skipped]
                    if branch is not None:
                        work.append((branch, group[skipped:], place + 1, turns))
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
            stand_in = self._stand_in(batch, point)
            try:
                trace = self.trace_at(stand_in or batch, 0 if stand_in else point, answers)
            except USER_EXCEPTIONS as error:
                if stand_in:  # that says nothing of the point itself
                    return None, tried
                if isinstance(error, StablabError):
                    raise
                if isinstance(error, SystemExit):  # no way to say that it is outside the domain
                    raise StablabError(
                        f"on some inputs it exits, with {describe(error)}"
                    ) from error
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


def _casts_to_float32(node: Node) -> bool:
    """Whether the source asks for it. Storing into an array of the default dtype does not."""
    narrows = node.dtype == FLOAT32.dtype and any(x.dtype == FLOAT64.dtype for x in node.args)
    if not (narrows and (origin := node.origin)):
        return False
    is_cast = origin.call.rpartition(".")[2] in ("float", "to", "type", "astype", "float32")
    return is_cast or mentions(origin.file, origin.line, {"float", "float32", "single", "f4"})


def _source_name(argument: str) -> str:
    """The batch entry that holds the admitted input from which an argument was derived."""
    return f"source of {argument}"


def _repeats(path: Path) -> bool:
    """Whether its last condition is a loop's."""
    return [test.origin for test in path.tests].count(path.tests[-1].origin) > _FEW_TURNS


def _endless(path: Path) -> TraceError:
    return TraceError(
        f"in exact arithmetic, the loop{at(path.tests[-1].origin)} goes on for over "
        f"{MAX_EXTRA_TURNS} turns more than it really does, so it may have no exact result. "
        + WAY_OUT
    )


def cotangents_of(batch: Mapping[str, Array], outputs: int) -> list[Array]:
    return [batch[cotangent_name(n)] for n in range(outputs)]
