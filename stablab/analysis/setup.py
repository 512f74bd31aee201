"""A study's names resolved: its targets, its reference, and what each argument is."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from stablab.analysis.assumptions import Assumption
from stablab.analysis.binding import Signature
from stablab.analysis.targets import (
    Target,
    definition_of,
    installed_built_ins,
    load_function,
    resolve,
    resolve_reference,
)
from stablab.errors import StablabError, unknown
from stablab.formats import Array, Format
from stablab.inputs.families import MAX_INTEGER, Domain
from stablab.ops.op import DEFAULT_LENGTH, Argument, Request
from stablab.study import Study
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.truth.ladder import Batch, size_of

_INTEGER_RANGE = (0, DEFAULT_LENGTH - 1)  # valid labels for a row of the default length


class Setup:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.targets = [target for spec in study.target for target in resolve(spec)]
        first = self.targets[0]
        if study.reference is not None:
            self.reference = resolve_reference(study.reference)
        else:
            self.reference = definition_of(first.op) if first.op else first
        self.op = self.reference.op
        self.notes = [*study.notes, *(self._add_built_ins() if study.libraries else ())]
        self.unsupported: dict[tuple[Target, str], str] = {}  # by format, with what it raised
        self.signatures = {target: Signature(target) for target in (*self.targets, self.reference)}
        self.generated = self.generate(np.random.default_rng(0), 8) if study.inputs else {}
        for flag, names in (("--range", study.range), ("--set", study.set)):
            for name in self.generated.keys() & names.keys():
                raise StablabError(f"{name} is given by both --inputs and {flag}")
        swept = [
            *study.at,
            *study.range,
            *study.shape,
            *study.data,
            *study.integer,
            *self.generated,
        ]
        self.arguments = self.signatures[self.reference if first.op else first].arguments(
            swept, study.set
        )
        if not self.arguments:
            raise StablabError(
                f"{first.label} has no arguments to vary. A parameter with a default becomes one "
                "through --at, --range, --shape or --data"
            )
        self._check_settings()
        own_names = self.signatures[self.reference].match(self.arguments, study.set)
        self.op_names = dict(zip(own_names or (), self.arguments, strict=False))
        self.specs = {name: self._spec(name) for name in self.arguments}
        self._defaults = {
            name: value
            for signature in reversed(self.signatures.values())
            for name, value in signature.defaults.items()
            if name not in self.arguments
        } | (dict(self.op.settings) if self.op else {})
        self.assumptions = [
            Assumption(text, self.arguments, {*self._defaults, *study.set}) for text in study.assume
        ]

    def _add_built_ins(self) -> list[str]:
        if self.op is None:
            raise StablabError(
                "--libraries adds the built-ins for an op: name one as the target or --reference"
            )
        found, notes = installed_built_ins(self.op)
        named = {target.label for target in self.targets}
        self.targets += [target for target in found if target.label not in named]
        return notes

    def _check_settings(self) -> None:
        signatures = self.signatures.values()
        for name in self.study.set:
            if not any(signature.takes(name) for signature in signatures):
                choices = {k: 0 for s in signatures for k in s.named if k not in self.arguments}
                raise unknown("setting", name, choices, f" of {self.targets[0].label}")

    def check_comparable(self) -> None:
        if len(self.targets) < 2:
            raise StablabError("compare needs at least two targets")

    @cached_property
    def generator(self) -> Callable[..., Any]:
        inputs = self.study.inputs
        assert inputs is not None
        return load_function(inputs) if isinstance(inputs, str) else inputs

    def generate(self, rng: np.random.Generator, count: int) -> dict[str, Array]:
        """`count` draws from the user's generator."""
        generator = self.generator
        try:
            draws = [generator(rng) for _ in range(count)]
        except USER_EXCEPTIONS as error:
            raise StablabError(f"the --inputs function raised {describe(error)}") from error
        try:
            columns = {name: np.array([draw[name] for draw in draws]) for name in draws[0].keys()}  # noqa: SIM118
            return {
                k: x.astype(np.int64 if x.dtype.kind in "biu" else float)
                for k, x in columns.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StablabError(
                "the --inputs function must return a dict of arguments, as in {'x': array}, "
                "with the same names and shapes each time"
            ) from error

    def _spec(self, name: str) -> Argument:
        """An argument's shape, default range and kind."""
        own = {mine: theirs for theirs, mine in self.op_names.items()}.get(name, name)
        default = self.op.arguments.get(own, Argument(shape=())) if self.op else Argument()
        given = {**self.generated, **self.study.data}
        looks_integer = name in given and given[name].dtype.kind == "i" and not self.op
        others_float = any(k not in given or given[k].dtype.kind == "f" for k in self.arguments)
        integer = default.integer or name in self.study.integer or (looks_integer and others_float)
        shape = self.study.given_shape(name)
        if shape is None:
            shape = given[name].shape[1:] if name in given else self.study.shape.get(name)
        for values in (given.get(name), self.study.at.get(name)):
            if (
                integer
                and values is not None
                and not np.all(np.isfinite(values) & (values == np.round(values)))
            ):
                raise StablabError(f"{name} holds integers, but was given other numbers")
        return Argument(
            default.shape if shape is None else shape,
            _INTEGER_RANGE if integer and not default.integer else default.range,
            integer,
        )

    def is_given(self, name: str) -> bool:
        return name in self.study.at or name in self.study.data or name in self.generated

    @property
    def stated(self) -> list[str]:
        """The arguments of which the user has said what values they take."""
        bounded = {k for k, ends in self.study.range.items() if not np.isinf(ends).all()}
        return [name for name in self.arguments if self.is_given(name) or name in bounded]

    @property
    def has_users_code(self) -> bool:
        return any(target.op is None for target in (*self.targets, self.reference))

    def admits(self, batch: Batch, fmt: Format, settings: Mapping[str, Any]) -> Array:
        """For each point, whether it keeps to --at, --range and --assume, and is no NaN sample.

        Users' code is called at no other point. The catalogue's is, where an op's domain needs it.
        """
        study, count = self.study, size_of(batch)
        admitted = np.ones(count, bool)
        for assumption in self.assumptions:
            admitted &= assumption.holds(batch, fmt, {**self._defaults, **settings})
        for name in self.arguments:
            x = batch[name].reshape(count, -1)
            if name in study.at:
                fixed = np.ravel(
                    study.at[name] if x.dtype.kind == "i" else fmt.round(study.at[name])
                )
                if fixed.size in (1, x.shape[1]):
                    admitted &= ((x == fixed) | np.isnan(x) & np.isnan(fixed)).all(axis=1)
            elif self.is_given(name):
                admitted &= ~np.isnan(x).any(axis=1)
            elif name in study.range and self.has_users_code:
                low, high = study.range[name]
                admitted &= ((x >= low) & (x <= high)).all(axis=1)
        return admitted

    def assumes_elementwise(self, batch: Batch) -> bool:
        settings = {**self._defaults, **self.study.set}
        return all(assumption.is_elementwise(batch, settings) for assumption in self.assumptions)

    @property
    def shapes_are_free(self) -> bool:
        return not self.study.shape and not any(map(self.is_given, self.arguments))

    @property
    def has_op_arguments(self) -> bool:
        return self.op is not None and self.op.arguments.keys() <= self.op_names.keys()

    def domains(self, length: int | None, as_asked: bool = True) -> dict[str, Domain]:
        """With no `length`, every argument is a single number."""
        ranges = self.study.range
        return {
            name: Domain(
                (1,) if length is None else spec.shape_at(length),
                *(ranges.get(name, spec.range) if as_asked or spec.integer else spec.range),
                spec.integer,
            )
            for name, spec in self.specs.items()
        }

    def why_skip(self, fmt: Format) -> str | None:
        """What the format cannot hold, if anything."""
        for name, values in self.study.at.items():
            lost = np.isfinite(values) & np.isinf(fmt.round(values))
            if lost.any() and not self.specs[name].integer:
                return f"it cannot hold {name} = {values[lost].flat[0]:g}, beyond ±{fmt.max:g}"
        for name, (low, high) in self.study.range.items():
            if self.specs[name].integer:
                if np.ceil(max(low, -MAX_INTEGER)) > np.floor(min(high, MAX_INTEGER)):
                    return f"there is no integer {name} from {low:g} to {high:g}, within ±2^53"
            elif fmt.inside(low, high) is None:
                return f"it has no value of {name} from {low:g} to {high:g}"
        return None

    def request(
        self,
        rng: np.random.Generator,
        count: int,
        fmt: Format,
        domains: Mapping[str, Domain],
        settings: Mapping[str, Any],
    ) -> Request:
        assert self.op is not None
        shapes = {own: domains[name].shape for own, name in self.op_names.items()}
        return Request(rng, count, fmt, shapes, {**self.op.settings, **settings})

    def constrained(self, batch: dict[str, Array], request: Request) -> dict[str, Array]:
        """Drawn inputs, moved into the op's domain."""
        assert self.op is not None
        own = {theirs: batch[mine] for theirs, mine in self.op_names.items()}
        with np.errstate(all="ignore"):
            moved = self.op.constrain(own, request)
        return {**batch, **{self.op_names[name]: x for name, x in moved.items()}}

    def typed(self, batch: Mapping[str, Array], fmt: Format) -> dict[str, Array]:
        """The arguments, in order, each as integers or rounded to the format."""
        return {
            name: np.asarray(batch[name], np.int64) if spec.integer else fmt.round(batch[name])
            for name, spec in self.specs.items()
        }
