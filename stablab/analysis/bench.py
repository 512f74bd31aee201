"""Everything needed to judge a study's targets in one format, at one shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from stablab.analysis.examples import examples, order_one
from stablab.analysis.formula import Formula
from stablab.analysis.setup import Setup
from stablab.analysis.subject import FormatRefused, Subject, about
from stablab.analysis.targets import Target
from stablab.errors import StablabError
from stablab.formats import FLOAT16, FLOAT32, FLOAT64, Array, Format, Shape
from stablab.graph.structure import groups
from stablab.inputs.families import cliffs
from stablab.tracing.adapter import Cause
from stablab.tracing.calling import AlwaysRaises
from stablab.tracing.frameworks import adapter_for, candidates
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import Batch, Goal, size_of
from stablab.truth.program import cotangent_name

_CLIFFS_OF = {
    "exp overflows": {"exp", "expm1", "sinh", "cosh", "sigmoid", "softplus", "logaddexp"}
    | {"logsumexp", "softmax", "log_softmax"},
    "square overflows": {"square", "mul", "pow", "hypot"},
}


class NothingToJudge(StablabError):
    """The reference, or every target, is a built-in that does not support the format."""


@dataclass(frozen=True)
class Quantity:
    """An output's value, or an argument's gradient."""

    is_gradient: bool
    place: int  # among the outputs, or among the float arguments
    wrt: str | None = None

    @property
    def output(self) -> int | None:
        return None if self.is_gradient else self.place


@dataclass(frozen=True)
class Layout:
    """Flat labels, equal for elements that are linked by shared inputs."""

    elements: Array
    inputs: Array  # of all float arguments, joined
    outputs: Array  # of all outputs, joined; only for gradients


class Bench:
    """With no `length`, an elementwise function is judged one number at a time."""

    def __init__(
        self,
        setup: Setup,
        fmt: Format,
        length: int | None,
        settings: Mapping[str, Any],
        frameworks: dict[Target, str],
    ) -> None:
        self.setup, self.fmt, self.length, self.settings = setup, fmt, length, settings
        self.domains = setup.domains(length)
        self.wrt = [name for name, domain in self.domains.items() if not domain.integer]
        self._frameworks = frameworks
        self.examples = examples(setup, fmt, self.domains, settings)
        # An op's definition checks the settings, so it runs before an implementation can trip.
        is_definition = setup.reference.op is not None and setup.reference not in setup.targets
        definition = self._subject(setup.reference, fmt) if is_definition else None
        self.subjects = [s for target in setup.targets if (s := self._if_supported(target))]
        if not self.subjects or (setup.reference, fmt.name) in setup.unsupported:
            raise NothingToJudge(f"no target runs in {fmt.name}")
        same = (s for s in self.subjects if s.target is setup.reference)
        self.reference = definition or next(same, None) or self._subject(setup.reference, fmt)
        self.formula: Formula = about(setup.reference.label, lambda: self.reference.formula)
        self.shapes = self.formula.shapes
        if not self.shapes or any(0 in shape for shape in self.shapes):
            what = "an empty array" if self.shapes else "no array"
            raise StablabError(f"{setup.reference.label}: the function returned {what}")
        for subject in self.subjects:
            self._check_shapes(subject)

    def admits(self, batch: Batch) -> Array:
        return self.setup.admits(batch, self.fmt, self.settings)

    @property
    def constants(self) -> list[float]:
        """The numbers whose neighbours a sweep tries: the reference's, and those assumed."""
        assumed = [c for assumption in self.setup.assumptions for c in assumption.constants]
        return [*self.formula.constants, *assumed]

    @property
    def marks(self) -> dict[str, float]:
        """For plots: the format's cliffs that the formula can meet, and its few constants."""
        edges, constants = cliffs(self.fmt), self.formula.constants
        met = (name for name, steps in _CLIFFS_OF.items() if steps & self.formula.primitives)
        marks = {name: edges[name] for name in (*met, "smallest normal")}
        if len(constants) <= 4:
            marks |= {f"constant {c:g}": c for c in constants if abs(c) not in (0, 0.5, 1, 2)}
        return marks

    def _if_supported(self, target: Target) -> Subject | None:
        """None for a built-in that refuses this format, though it takes the inputs in float32."""
        key = target, self.fmt.name
        if key not in self.setup.unsupported:
            try:
                return self._subject(target, self.fmt)
            except AlwaysRaises as error:
                if self.fmt == FLOAT32 or (target.op and not target.is_built_in):
                    raise
                try:
                    self._subject(target, FLOAT32)
                except StablabError:
                    raise error from None
                if not target.is_built_in:
                    why = (
                        f"{target.label} does not run in {self.fmt.name}: it raised {error.reason}"
                    )
                    raise FormatRefused(self.fmt, why) from None
                self.setup.unsupported[key] = error.reason
        return None

    def _subject(self, target: Target, fmt: Format) -> Subject:
        """Without a named framework, the first of the likely ones that the function runs in."""
        study = self.setup.study
        is_definition = target.op is not None and target not in self.setup.targets
        on_trial = target in self.setup.targets
        known = self._frameworks.get(target) or target.framework or (on_trial and study.framework)
        # Beside the libraries' built-ins on a GPU, an op's NumPy forms stay on the CPU.
        on_device = on_trial and not (study.libraries and target.framework == "numpy")
        failures: list[StablabError] = []
        for framework in [known] if known else candidates(target.function):
            subject = Subject(
                self.setup.signatures[target],
                adapter_for(framework, study.device if on_device else "cpu"),
                FLOAT64 if is_definition else fmt,
                self.examples,
                self.settings,
                self.admits,
            )
            try:
                self._first_call(subject)
            except FormatRefused:
                raise
            except StablabError as error:
                failures.append(error)
                continue
            self._frameworks[target] = framework
            return subject
        hint = ""
        if isinstance(failures[0], AlwaysRaises):
            shapes = ", ".join(f"{name}: {d.shape}" for name, d in self.domains.items())
            hint = f"\nIt was called in {self.fmt.name} with shapes {shapes}."
            if self.setup.signatures[target].unnamed:
                hint += " With no signature, it takes y, z, … once --range or --at names them."
            failures[0].args = (f"{target.label}: {failures[0]}{hint}",)
            raise failures[0]
        raise StablabError(f"{target.label}: {failures[0]}")

    def _first_call(self, subject: Subject) -> None:
        """A function may raise at all of the user's own inputs, or in the examples' branch.

        That is a result, and no sign that it takes other shapes.
        """
        setup = self.setup
        try:
            _ = subject.on_examples
        except AlwaysRaises as error:
            if not (error.raised[0].unbound or any(map(setup.is_given, setup.arguments))):
                raise
            if subject.traces():
                subject.raises_everywhere(error, subject.traced.shapes)
            elif subject.target is not setup.reference and error.raised[0].cause is Cause.DOMAIN:
                subject.raises_everywhere(error, self._subject(setup.reference, self.fmt).shapes)
            else:
                raise

    def _check_shapes(self, subject: Subject) -> None:
        def essence(shapes: list[Shape]) -> list[list[int]]:
            return [[n for n in shape if n != 1] for shape in shapes]

        if essence(subject.shapes) != essence(self.shapes):
            raise StablabError(
                f"{subject.target.label} returns shapes {subject.shapes}, "
                f"but {self.setup.reference.label} gives {self.shapes}"
            )

    def check_repeatable(self) -> None:
        for subject in self.subjects:
            if subject.target.op is None:
                about(subject.target.label, subject.check_repeatable)

    @cached_property
    def quantities(self) -> list[Quantity]:
        values = [Quantity(False, place) for place in range(len(self.shapes))]
        if self.setup.study.grad is False:
            return values
        return values + [Quantity(True, place, name) for place, name in enumerate(self.wrt)]

    @cached_property
    def elementwise_size(self) -> int | None:
        """How many independent elements a call has, if the function is elementwise."""
        trace, shape = self.formula.root.trace, self.shapes[0]
        size = int(np.prod(shape))
        if any(other != shape for other in self.shapes):
            return None
        if size == 1:
            return 1 if all(node.size == 1 for node in trace.inputs.values()) else None
        scalars = [name for name, node in trace.inputs.items() if node.size == 1]
        tests = self.formula.root.tests
        inputs, outputs = groups(trace.inputs, [*trace.outputs, *tests], ignoring=scalars)
        arrays = [x for name, x in inputs.items() if name not in scalars]
        if not arrays or any(x.shape != shape for x in arrays):
            return None
        # Each group must keep to one position, in every array that has it.
        position = np.arange(size).reshape(shape)
        pairs = {
            (label, place)
            for x in (*arrays, *outputs[: len(self.shapes)])
            for label, place in zip(x[x >= 0].tolist(), position[x >= 0].tolist(), strict=True)
        }
        return size if len(pairs) == len({label for label, _ in pairs}) else None

    @cached_property
    def layouts(self) -> dict[Quantity, Layout]:
        trace = self.formula.root.trace
        # Another way through the conditions may link other elements, so assume that all are.
        all_linked = bool(self.formula.root.tests) and self.elementwise_size is None

        def joined(labels: Any) -> Array:
            flat = np.concatenate([np.zeros(0, np.int64), *(x.ravel() for x in labels)])
            return flat * 0 if all_linked else flat

        layouts = {}
        inputs, outputs = groups(trace.inputs, trace.outputs)
        for quantity in self.quantities:
            if quantity.wrt is not None:
                own, labels = inputs, inputs[quantity.wrt]
            elif len(outputs) == 1:
                own, labels = inputs, outputs[0]
            else:
                own, (labels,) = groups(trace.inputs, [trace.outputs[quantity.place]])
            layouts[quantity] = Layout(
                joined([labels]), joined(own[k] for k in self.wrt), joined(outputs)
            )
        return layouts

    @cached_property
    def units(self) -> dict[Quantity, float]:
        """Each quantity's largest size on fixed inputs of order 1, capped at 1."""
        usual = self.setup.domains(self.length, as_asked=False)
        batch = order_one(self.setup, self.fmt, usual, self.settings)
        if self.setup.stated or self.setup.assumptions:
            batch = self.formula.derived(self.examples, batch)
        rng = np.random.default_rng(2)
        for place, shape in enumerate(self.shapes):
            full = (size_of(batch), *shape)
            weights = rng.uniform(0.75, 1, full) * rng.choice([-1, 1], full)
            batch[cotangent_name(place)] = self.fmt.round(weights)
        goal = Goal(self.fmt, tolerance=1 / self.fmt.eps / 64, max_bits=256)
        units = {}
        for is_gradient in {quantity.is_gradient for quantity in self.quantities}:
            truth = self.truth(is_gradient)(batch, goal)
            for quantity in (q for q in self.quantities if q.is_gradient == is_gradient):
                known = truth[quantity.place].near[truth[quantity.place].state == KNOWN]
                units[quantity] = min(float(np.abs(known).max()), 1.0) if known.size else 1.0
        return units

    def truth(self, of_gradients: bool) -> "partial[list[Exact]]":
        if of_gradients:
            return partial(self.formula.gradients, elementwise=self.elementwise_size is not None)
        return partial(self.formula.values)

    def may_be_flushed(self, batch: Batch) -> Array:
        """The points with a subnormal input, which kernels may take for zero outside float16."""
        sizes = np.abs(self.float_inputs(batch))
        subnormal = (sizes > 0) & (sizes < self.fmt.smallest_normal)
        return np.logical_and(subnormal.any(axis=1), self.fmt != FLOAT16)

    def float_inputs(self, batch: Batch) -> Array:
        """(points, elements) of all float arguments."""
        count = size_of(batch)
        columns = [batch[name].reshape(count, -1) for name in self.wrt]
        return columns[0] if len(columns) == 1 else np.hstack([np.zeros((count, 0)), *columns])
