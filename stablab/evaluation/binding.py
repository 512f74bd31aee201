"""Binding a problem's targets in one format: finding each one's framework by a first call."""

from stablab.errors import StablabError
from stablab.evaluation.examples import examples
from stablab.evaluation.function import BoundFunction, FormatRefused
from stablab.evaluation.problem import Problem
from stablab.evaluation.signature import Signature
from stablab.evaluation.space import InputSpace
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT32, FLOAT64, Format
from stablab.tracing.adapter import Adapter, Cause
from stablab.tracing.calling import AlwaysRaises, is_overflow
from stablab.tracing.frameworks import adapter_for, candidates
from stablab.truth.ladder import Batch


class NothingToEvaluate(StablabError):
    """The reference, or every target, is a built-in that does not support the format."""


class _OnlyCalled(BoundFunction):
    """A function that is judged without its trace, which may be wrong or fail on some branch."""

    optional_formula = None
    backward_formula = None


def frameworks_for(problem: Problem, target: Target) -> list[str]:
    """The frameworks that a target may run in, the likeliest first."""
    known = target.framework or (target in problem.targets and problem.study.framework)
    return [known] if known else candidates(target.function)


def bound_in(
    space: InputSpace, target: Target, adapter: Adapter, fmt: Format, batch: Batch
) -> BoundFunction:
    """The target with a space's settings, and with `batch` for its examples. It is not called."""
    kind = BoundFunction if space.problem.study.is_certified else _OnlyCalled
    return kind(target, adapter, fmt, batch, space.settings, space.admits, space.problem.passing)


class Binder:
    """Binds targets, and remembers what their first calls showed."""

    def __init__(self) -> None:
        self.frameworks: dict[Target, str] = {}
        self.unsupported: dict[tuple[Target, Format], str] = {}  # with what the built-in raised
        self._overflowing: set[tuple[Target, Format]] = set()  # it always raises, for a constant

    def bind(self, space: InputSpace) -> tuple[BoundFunction, tuple[BoundFunction, ...]]:
        """The reference, and the targets that run in the space's format."""
        problem, fmt, batch = space.problem, space.fmt, examples(space)
        reference = problem.reference
        # An op's definition checks the settings, so it runs before an implementation can trip.
        is_definition = reference.op is not None and reference not in problem.targets
        definition = self._bind(reference, space, batch, FLOAT64) if is_definition else None
        found = (self._if_supported(target, space, batch) for target in problem.targets)
        functions = tuple(filter(None, found))
        if not functions or (reference, fmt) in self.unsupported:
            raise NothingToEvaluate(f"no target runs in {fmt.name}")
        same = next((x for x in functions if x.target is reference), None)
        if (reference, fmt) in self._overflowing:  # its formula is the same in a wider format
            same = self._bind(reference, space, batch, FLOAT32)
        return definition or same or self._bind(reference, space, batch, fmt), functions

    def _if_supported(
        self, target: Target, space: InputSpace, batch: Batch
    ) -> BoundFunction | None:
        """The bound target; None for a built-in that runs in float32 but not in this format."""
        fmt = space.fmt
        if (target, fmt) in self.unsupported:
            return None
        try:
            return self._bind(target, space, batch, fmt)
        except AlwaysRaises as error:
            if fmt == FLOAT32 or (target.op and not target.is_built_in):
                raise
            try:
                wide = self._bind(target, space, batch, FLOAT32)
            except StablabError:
                raise error from None
            if not target.is_built_in and is_overflow(error.raised[0]):
                self._overflowing.add((target, fmt))
                function = wide.in_format(fmt)
                function.raises_everywhere(error, wide.shapes)
                return function
            if not target.is_built_in:
                why = f"{target.label} does not run in {fmt.name}: it raised {error.reason}"
                raise FormatRefused(fmt, why).of_kind(error.kind) from None
            self.unsupported[target, fmt] = error.reason
        return None

    def _bind(self, target: Target, space: InputSpace, batch: Batch, fmt: Format) -> BoundFunction:
        """The target in its own framework, or else in the first likely one that it runs in."""
        study, is_studied = space.problem.study, target in space.problem.targets
        known = self.frameworks.get(target)
        # Beside the libraries' built-ins on a GPU, an op's NumPy forms stay on the CPU.
        on_device = is_studied and not (study.libraries and target.framework == "numpy")
        failures: list[StablabError] = []
        for framework in [known] if known else frameworks_for(space.problem, target):
            device = study.device if on_device else "cpu"
            adapter = adapter_for(framework, device, is_studied and study.mode == "autocast")
            function = bound_in(space, target, adapter, fmt, batch)
            try:
                self._call_once(function, space)
            except FormatRefused:
                raise
            except StablabError as error:
                failures.append(error)
            else:
                self.frameworks[target] = framework
                return function
        message = f"{target.label}: {failures[0]}"
        if not isinstance(failures[0], AlwaysRaises):
            raise StablabError(message).of_kind(failures[0].kind)
        shapes = ", ".join(f"{name}: {d.shape}" for name, d in space.domains.items())
        message += f"\nIt was called in {space.fmt.name} with shapes {shapes}."
        if Signature(target).unnamed:
            message += " With no signature, it takes y, z, … once --range or --at names them."
        raise failures[0].reworded(message)

    def _call_once(self, function: BoundFunction, space: InputSpace) -> None:
        """Call the function on its examples.

        It may raise at all of the user's own inputs, or in the examples' branch. That is a result,
        and no sign that it takes other shapes.
        """
        problem = space.problem
        try:
            _ = function.on_examples
        except AlwaysRaises as error:
            if not (error.raised[0].unbound or any(map(problem.is_given, problem.arguments))):
                raise
            if function.traces():
                function.raises_everywhere(error, function.traced.shapes)
            elif function.target is not problem.reference and error.raised[0].cause is Cause.DOMAIN:
                reference = self._bind(problem.reference, space, function.examples, space.fmt)
                function.raises_everywhere(error, reference.shapes)
            else:
                raise
