"""A problem: a study with its names resolved to targets, a reference and arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.evaluation.arguments import infer_arguments
from stablab.evaluation.assumptions import Assumption
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import (
    Target,
    definition_of,
    find_reference,
    find_targets,
    installed_built_ins,
    load_function,
)
from stablab.formats import Array, Format
from stablab.inputs.families import MAX_INTEGER, Domain
from stablab.ops.op import Argument, Op
from stablab.options.study import Study
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.truth.ladder import Batch, batch_size


@dataclass(frozen=True, eq=False)
class Problem:
    """What is to be evaluated, in any format. Make one with `resolve`."""

    study: Study
    targets: Sequence[Target]
    reference: Target  # whose formula gives the exact values
    arguments: Mapping[str, Argument]  # in the function's order
    op_names: Mapping[str, str]  # each argument's name, by the one that the reference has for it
    defaults: Mapping[str, Any]  # of the settings
    assumptions: Sequence[Assumption]
    generator: Callable[..., Any] | None  # from --inputs
    generated: Mapping[str, Array]  # a few of its draws
    notes: Sequence[str]

    @property
    def op(self) -> Op | None:
        return self.reference.op

    @property
    def has_op_arguments(self) -> bool:
        return self.op is not None and self.op.arguments.keys() <= self.op_names.keys()

    @property
    def has_users_code(self) -> bool:
        return any(target.op is None for target in (*self.targets, self.reference))

    @property
    def shapes_are_free(self) -> bool:
        return not self.study.shape and not any(map(self.is_given, self.arguments))

    @property
    def stated(self) -> list[str]:
        """The arguments whose values or range the user has stated."""
        bounded = {k for k, ends in self.study.range.items() if not np.isinf(ends).all()}
        return [name for name in self.arguments if self.is_given(name) or name in bounded]

    def is_given(self, name: str) -> bool:
        """Whether an argument's values come from the user, and are not drawn."""
        return name in self.study.at or name in self.study.data or name in self.generated

    def check_comparable(self) -> None:
        if len(self.targets) < 2:
            raise StablabError("compare needs at least two targets")

    def domains(self, length: int | None, as_asked: bool = True) -> dict[str, Domain]:
        """Each argument's domain at a row length. With None, every argument is a single number.

        Unless `as_asked`, floats have their default ranges.
        """
        domains = {}
        for name, x in self.arguments.items():
            low, high = self.study.range.get(name, x.range) if as_asked or x.integer else x.range
            domains[name] = Domain(
                (1,) if length is None else x.shape_at(length), low, high, x.integer
            )
        return domains

    def typed(self, batch: Batch, fmt: Format) -> dict[str, Array]:
        """A batch's arguments, in order, each as integers or rounded to the format."""
        return {
            name: np.asarray(batch[name], np.int64) if x.integer else fmt.round(batch[name])
            for name, x in self.arguments.items()
        }

    def admits(self, batch: Batch, fmt: Format, settings: Mapping[str, Any]) -> Array:
        """For each point, whether it keeps to --at, --range and --assume, and is no NaN sample.

        Users' code is called at no other point. The catalogue's is, where an op's domain needs it.
        """
        study, count = self.study, batch_size(batch)
        admitted = np.ones(count, bool)
        for assumption in self.assumptions:
            admitted &= assumption.holds(batch, fmt, {**self.defaults, **settings})
        for name in self.arguments:
            x = batch[name].reshape(count, -1)
            if name in study.at:
                fixed = np.ravel(study.at[name])
                fixed = fixed if x.dtype.kind == "i" else fmt.round(fixed)
                if fixed.size in (1, x.shape[1]):
                    admitted &= ((x == fixed) | np.isnan(x) & np.isnan(fixed)).all(axis=1)
            elif self.is_given(name):
                admitted &= ~np.isnan(x).any(axis=1)
            elif name in study.range and self.has_users_code:
                low, high = study.range[name]
                admitted &= ((x >= low) & (x <= high)).all(axis=1)
        return admitted

    def why_skip(self, fmt: Format) -> str | None:
        """The value or range of the study that the format cannot hold, if there is one."""
        for name, values in self.study.at.items():
            lost = np.isfinite(values) & ~np.isfinite(fmt.round(values))
            if lost.any() and not self.arguments[name].integer:
                return f"it cannot hold {name} = {values[lost].flat[0]:g}, beyond ±{fmt.max:g}"
        for name, (low, high) in self.study.range.items():
            if self.arguments[name].integer:
                if np.ceil(max(low, -MAX_INTEGER)) > np.floor(min(high, MAX_INTEGER)):
                    return f"there is no integer {name} from {low:g} to {high:g}, within ±2^53"
            elif fmt.inside(low, high) is None:
                return f"it has no value of {name} from {low:g} to {high:g}"
        return None


def resolve(study: Study) -> Problem:
    """Load a study's targets and work out their arguments. No target is called."""
    targets, reference, notes = _targets(study)
    first, op = targets[0], reference.op
    signatures = {target: Signature(target) for target in (*targets, reference)}
    generator = load_function(study.inputs) if isinstance(study.inputs, str) else study.inputs
    generated = generate(generator, np.random.default_rng(0), 8) if generator else {}
    for flag, stated in (("--range", study.range), ("--set", study.set)):
        for name in generated.keys() & stated.keys():
            raise StablabError(f"{name} is given by both --inputs and {flag}")

    swept = [*study.at, *study.range, *study.shape, *study.data, *study.integer, *generated]
    names = signatures[reference if first.op else first].arguments(swept, study.set)
    if not names:
        raise StablabError(
            f"{first.label} has no arguments to vary. A parameter with a default becomes one "
            "through --at, --range, --shape or --data"
        )
    for name in study.set:
        if not any(signature.takes(name) for signature in signatures.values()):
            choices = {k: 0 for s in signatures.values() for k in s.named if k not in names}
            raise unknown("setting", name, choices, f" of {first.label}")

    op_names = dict(zip(signatures[reference].match(names, study.set) or (), names, strict=False))
    theirs = {mine: own for own, mine in op_names.items()}
    own = {k: op.arguments.get(theirs.get(k, k), Argument(shape=())) for k in names} if op else {}
    arguments = infer_arguments(study, {name: own.get(name) for name in names}, generated)
    defaults = {
        name: value
        for signature in reversed(signatures.values())
        for name, value in signature.defaults.items()
        if name not in names
    } | (op.settings if op else {})
    assumptions = tuple(Assumption(text, names, {*defaults, *study.set}) for text in study.assume)
    return Problem(
        study,
        targets,
        reference,
        arguments,
        op_names,
        defaults,
        assumptions,
        generator,
        generated,
        notes,
    )


def _targets(study: Study) -> tuple[tuple[Target, ...], Target, tuple[str, ...]]:
    """The targets, the reference, and notes on what was left out."""
    targets = tuple(target for spec in study.target for target in find_targets(spec))
    if study.reference is not None:
        reference = find_reference(study.reference)
    else:
        reference = definition_of(targets[0].op) if targets[0].op else targets[0]
    if not study.libraries:
        return targets, reference, study.notes
    if reference.op is None:
        raise StablabError(
            "--libraries adds the built-ins for an op: name one as the target or --reference"
        )
    found, notes = installed_built_ins(reference.op)
    named = {target.label for target in targets}
    return (
        (*targets, *(x for x in found if x.label not in named)),
        reference,
        (*study.notes, *notes),
    )


def generate(generator: Callable[..., Any], rng: np.random.Generator, count: int) -> Batch:
    """A batch of `count` draws from the user's generator."""
    try:
        draws = [generator(rng) for _ in range(count)]
    except USER_EXCEPTIONS as error:
        raise StablabError(f"the --inputs function raised {describe(error)}") from error
    try:
        columns = {name: np.array([draw[name] for draw in draws]) for name in draws[0].keys()}  # noqa: SIM118
        return {
            k: x.astype(np.int64 if x.dtype.kind in "biu" else float) for k, x in columns.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StablabError(
            "the --inputs function must return a dict of arguments, as in {'x': array}, "
            "with the same names and shapes each time"
        ) from error
