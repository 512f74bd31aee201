"""All the evaluators of a problem, and the formats and shapes that its targets take."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from stablab.errors import StablabError, naming
from stablab.evaluation import agreement, fixed_precision, samples, shapes
from stablab.evaluation.binding import Binder, NothingToEvaluate
from stablab.evaluation.drawing import varied_inputs
from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.exhaustive import why_too_many
from stablab.evaluation.float64_reference import Float64Reference
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.problem import Problem
from stablab.evaluation.reference import Reference
from stablab.evaluation.space import InputSpace
from stablab.evaluation.stats import WorstCase
from stablab.evaluation.targets import Target
from stablab.evaluation.traced_reference import TracedReference
from stablab.formats import Format, Shape
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.tracing.calling import AlwaysRaises
from stablab.tracing.frameworks import EXTRAS, device_settings
from stablab.truth.ladder import MOST_IN_DOUBLE_DOUBLE, batch_size
from stablab.version import VERSION

_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "mpmath")


class Evaluators:
    """Makes a problem's evaluator for any format, row length and settings, and keeps it.

    It starts by calling and tracing the targets, to find the `formats` that they run in, the row
    `length` of most inputs, and the `long_rows` worth trying. With `whole`, the one input given is
    evaluated as it is, even if the function is elementwise.
    """

    def __init__(self, problem: Problem, whole: bool = False) -> None:
        self.problem, self.whole, self.notes = problem, whole, list(problem.notes)
        if whole and (missing := [k for k in problem.arguments if k not in problem.fixed]):
            flags = " ".join(f"--at {name}=…" for name in missing)
            raise StablabError(f"eval needs a value for every argument. Add {flags}")
        self._binder = Binder()
        self._made: dict[tuple[Format, int | None, str], Evaluator] = {}
        self.formats = self._usable_formats()
        first = self._affordable(self._first())
        for function in (x for x in first.functions if x.target.op is None):
            with naming(function.target.label):
                function.check_repeatable()
        if isinstance(first.reference, Float64Reference):
            with naming(problem.reference.label):
                fixed_precision.check(first.reference.run)
        self._note_autocast()
        self.notes += samples.notes(problem.study.data, first.space.wrt, self.formats)
        single = not whole and shapes.takes_single_numbers(first, partial(self.get, first.fmt))
        if problem.has_users_code:
            _check_trace(first)
            singles = (self.get(fmt, None) for fmt in self.formats)
            single = single and all(
                shapes.ignores_other_elements(x, varied_inputs(x)) for x in singles
            )
        self.length = None if single else DEFAULT_LENGTH
        self.long_rows = () if whole else shapes.long_rows(first, partial(self.get, first.fmt))

    def main(self, fmt: Format) -> Evaluator:
        """The evaluator of most of a format's inputs."""
        return self.get(fmt, self.length)

    def get(
        self, fmt: Format, length: int | None, settings: Mapping[str, Any] | None = None
    ) -> Evaluator:
        """The evaluator at this row length, and with these settings or else the study's."""
        settings = self.problem.study.set if settings is None else settings
        if (key := (fmt, length, repr(settings))) not in self._made:
            space = InputSpace.of(self.problem, fmt, length, settings)
            bound, functions = self._binder.bind(space)
            kind = TracedReference if self.problem.study.is_certified else Float64Reference
            reference = kind(space, bound)
            for function in functions:
                _check_shapes(function, reference)
                if function.adapter.compiles_each_shape:
                    continue
                if length is None:
                    function.try_stacking(tolerance=8 * fmt.eps)
                elif function.target.op and length == DEFAULT_LENGTH:
                    function.try_stacking(tolerance=0)
            self._made[key] = Evaluator(reference, functions, reference.quantities)
        return self._made[key]

    def of_case(self, fmt: Format, case: WorstCase) -> Evaluator:
        return self.get(fmt, case.length, case.settings)

    def place_of(self, fmt: Format, key: Key) -> int:
        """The place of a row's target among all the targets, of which some may skip the format."""
        return self.problem.targets.index(self.main(fmt).functions[key[0]].target)

    def forget_branches(self) -> None:
        """Drop the evaluators whose traces depend on the inputs that they have seen so far."""
        self._made = {
            key: x
            for key, x in self._made.items()
            if not any(function.has_branched for function in (*x.functions, x.reference.function))
        }

    @property
    def frameworks(self) -> Mapping[Target, str]:
        """The framework that each target, and the reference, has run in."""
        return self._binder.frameworks

    def environment(self) -> dict[str, str]:
        """The versions of what has been used so far, and the device."""
        used = (*_LIBRARIES, *(name for name in EXTRAS if name in self.frameworks.values()))
        versions = {k: str(sys.modules[k].__version__) for k in used if k in sys.modules}
        python, device = ".".join(map(str, sys.version_info[:3])), self.problem.study.device
        settings = device_settings(used, device)
        return {"stablab": VERSION, "python": python, **versions, "device": device, **settings}

    def _note_autocast(self) -> None:
        study = self.problem.study
        if study.mode == "autocast" and "torch" in self.frameworks.values():
            self.notes.append("float16 and bfloat16 ran under autocast, by CUDA's rules")
        elif study.mode == "autocast" and not study.budget.is_brief:
            raise StablabError("--mode autocast needs a PyTorch target")

    def _usable_formats(self) -> list[Format]:
        """The study's formats that can hold its values, and that some target runs in."""
        problem = self.problem
        reasons = {x: problem.why_skip(x) or why_too_many(problem, x) for x in problem.study.dtype}
        skipped = [f"{fmt.name} is skipped: {why}" for fmt, why in reasons.items() if why]
        formats = [fmt for fmt, why in reasons.items() if not why]
        for fmt in list(formats) if any(x.is_built_in for x in problem.targets) else ():
            try:
                self.get(fmt, DEFAULT_LENGTH)
            except NothingToEvaluate:
                formats.remove(fmt)
            except AlwaysRaises:  # whatever the format, so `_first` deals with it
                break
        skipped += [
            f"{target.label} is skipped in {fmt.name}: it raised {reason}"
            for (target, fmt), reason in self._binder.unsupported.items()
        ]
        if not formats:
            raise StablabError("; ".join(skipped))
        self.notes += skipped
        return formats

    def _affordable(self, first: Evaluator) -> Evaluator:
        """The first evaluator; or the next, if float64 is too slow at its shapes."""
        reference, is_asked_for = first.reference, "dtype" in self.problem.study.given
        most = MOST_IN_DOUBLE_DOUBLE // (4 if is_asked_for else 64)
        if first.fmt.precision <= 24 or not reference.is_large or reference.work <= most:
            return first
        why = f"exact values in {first.fmt.name} would take too long at these shapes"
        self.formats.remove(first.fmt)
        if not self.formats:
            raise StablabError(f"{why}. Give smaller ones, or a narrower --dtype")
        self.notes.append(f"{first.fmt.name} is skipped: {why}")
        self._made.clear()
        return self._first()

    def _first(self) -> Evaluator:
        """An evaluator in the widest format."""
        problem = self.problem
        try:
            return self.get(max(self.formats, key=lambda f: f.precision), DEFAULT_LENGTH)
        except AlwaysRaises as error:
            free = [k for k in problem.arguments if k not in problem.study.shape]
            if problem.op or all(map(problem.is_given, free)) or error.raised[0].unbound:
                raise
            hint = "No other shapes that were tried ran either. Set them with --shape and --domain"
            hint += ", take them from --calls, or name its framework with --framework."
            raise error.reworded(f"{error} {hint}") from None


def _check_shapes(function: BoundFunction, reference: Reference) -> None:
    def squeezed(found: list[Shape]) -> list[list[int]]:
        return [[n for n in shape if n != 1] for shape in found]

    if squeezed(function.shapes) != squeezed(reference.shapes):
        raise StablabError(
            f"{function.target.label} returns shapes {function.shapes}, "
            f"but {reference.function.target.label} gives {reference.shapes}"
        )


def _check_trace(evaluator: Evaluator) -> None:
    """Raise TraceError unless the reference's formula is its real call's, wherever it branches."""
    function, formula = evaluator.reference.function, evaluator.reference.formula
    if formula and function.target.op is None:
        batch = agreement.across_thresholds(formula, varied_inputs(evaluator))
        if batch_size(batch):
            with naming(function.target.label):
                function.check_trace(batch, function.compute(batch, False))
