"""A study's names resolved: its targets, its reference, and what each argument is."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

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
        self.notes = self._add_built_ins() if study.libraries else []
        self.unsupported: dict[tuple[Target, str], str] = {}  # by format, with what it raised
        self.signatures = {target: Signature(target) for target in (*self.targets, self.reference)}
        self.generated = self.generate(np.random.default_rng(0), 2) if study.inputs else {}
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
