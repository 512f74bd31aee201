"""A problem: a study with its names resolved to targets, a reference and arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.assumptions import Assumption
from stablab.evaluation.passing import Passing
from stablab.evaluation.targets import (
    Target,
)
from stablab.formats import FLOAT64, Array, Format
from stablab.inputs.argument import (
    DEFAULT_LENGTH,
    DEFAULT_RANGE,
    LENGTH,
    OF_COMPLEX_PARTS,
    Argument,
    Plausible,
)
from stablab.inputs.families import MAX_INTEGER, Domain
from stablab.inputs.kinds import KINDS
from stablab.ops.op import Op
from stablab.options.study import Study
from stablab.tracing.calling import USER_EXCEPTIONS, as_pairs, describe
from stablab.tracing.frameworks import why_miscomputed
from stablab.truth.ladder import Batch, batch_size


@dataclass(frozen=True)
class Sample:
    """A recorded call: its arrays, and the settings in which it differs from the problem's own."""

    arrays: Mapping[str, Array]
    settings: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Problem:
    """What is to be evaluated, in any format. Make one with `resolve.resolve`."""

    study: Study
    targets: Sequence[Target]
    reference: Target  # whose formula gives the exact values
    defaults: Mapping[str, Any]  # of the settings, with those that were recorded or guessed
    generator: Callable[..., Any] | None  # from --inputs
    generated: Mapping[str, Array]  # a few of its draws
    notes: Sequence[str]
    arguments: Mapping[str, Argument] = field(default_factory=dict)  # in order; weights come last
    op_names: Mapping[str, str] = field(default_factory=dict)  # arguments, by the op's own names
    assumptions: Sequence[Assumption] = ()
    passing: Passing = field(default_factory=Passing)
    weights: Mapping[str, Array] = field(default_factory=dict)  # arguments that keep these values
    setting_sources: Mapping[str, str] = field(default_factory=dict)  # of `passing.settings`
    samples: Sequence[Sample] = ()
    recorded_length: int | None = None  # of the rows, before they were cut

    def with_arguments(self, arguments: Mapping[str, Argument]) -> Self:
        converted = {k: x.dtype for k, x in arguments.items() if x.passed_as or x.is_complex}
        return replace(
            self, arguments=arguments, passing=replace(self.passing, converted=converted)
        )

    @property
    def pinned_study(self) -> Study:
        """A study that resolves to these arguments, whatever function it is given."""
        return self.study.replace(pinned=self.arguments)

    @property
    def fixed(self) -> dict[str, Array]:
        """The arguments that have one value: those of --at, and a module's weights."""
        return {**self.weights, **self.study.at}

    @property
    def users_targets(self) -> list[Target]:
        return [x for x in dict.fromkeys((*self.targets, self.reference)) if x.op is None]

    @property
    def op(self) -> Op | None:
        return self.reference.op

    @property
    def has_op_arguments(self) -> bool:
        return self.op is not None and self.op.arguments.keys() <= self.op_names.keys()

    @property
    def has_users_code(self) -> bool:
        return bool(self.users_targets)

    @property
    def shapes_are_free(self) -> bool:
        has_length = self.op or any(LENGTH in x.shape for x in self.arguments.values())
        is_fixed = self.study.shape or any(map(self.is_given, self.arguments))  # weights too
        return bool(has_length and not is_fixed)

    @property
    def has_large_inferred_shapes(self) -> bool:
        inferred = (x for x in self.arguments.values() if x.shape_from not in ("flag", "op"))
        return any(x.size > DEFAULT_LENGTH for x in inferred)

    @property
    def stated(self) -> list[str]:
        """The arguments whose values, range or domain the user has stated."""
        bounded = {k for k, ends in self.study.range.items() if not np.isinf(ends).all()}
        bounded |= {name for name, kind in self.study.domain.items() if kind != "real"}
        return [name for name in self.arguments if self.is_given(name) or name in bounded]

    def is_given(self, name: str) -> bool:
        """Whether an argument's values come from the user or their module, and are not drawn."""
        return any(
            name in x for x in (self.study.at, self.study.data, self.generated, self.weights)
        )

    def check_comparable(self) -> None:
        if len(self.targets) < 2:
            raise StablabError("compare needs at least two targets")

    def domains(self, length: int | None, as_asked: bool = True) -> dict[str, Domain]:
        """Each argument's domain at a row length. With None, every argument is a single number.

        Unless `as_asked`, floats have their default ranges.
        """
        domains = {}
        for name, x in self.arguments.items():
            (low, high), plausible = x.range_at(length or DEFAULT_LENGTH), x.plausible
            if name in self.study.range and (as_asked or x.integer):
                low, high = self.bounds(name)
                plausible = _plausible_within(low, high)
            shape = x.batch_shape(length)
            domains[name] = Domain(shape, low, high, x.integer, x.kind, x.ignored, plausible)
        return domains

    def bounds(self, name: str) -> tuple[float, float]:
        """The ends of an argument's domain, within any range that was stated."""
        own, stated = self.arguments[name], self.study.range.get(name)
        low, high = KINDS[own.kind].bounds
        if stated is None and self.op is None and own.kind == "real":
            stated = own.range if own.range[1] < DEFAULT_RANGE[1] else None  # as `acos` narrows it
        return (low, high) if stated is None else (max(low, stated[0]), min(high, stated[1]))

    def typed(self, batch: Batch, fmt: Format) -> dict[str, Array]:
        """A batch's arguments, in order, each as integers or rounded to the format."""
        return {
            name: np.asarray(batch[name], np.int64) if x.integer else fmt.round(batch[name])
            for name, x in self.arguments.items()
        }

    def admits(self, batch: Batch, fmt: Format, settings: Mapping[str, Any]) -> Array:
        """For each point, whether it keeps to the study's flags, and is no NaN sample.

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
            elif (name in study.range or name in study.domain) and self.has_users_code:
                low, high = self.bounds(name)
                admitted &= ((x >= low) & (x <= high) | (x == self.arguments[name].ignored)).all(1)
        return admitted

    def kept_inside(
        self, batch: Batch, fmt: Format, settings: Mapping[str, Any]
    ) -> tuple[dict[str, Array], Array]:
        """Points that were moved a little from admitted ones, and whether each may be called at.

        A number that has just left a stated range is put back at its end.
        """
        kept, inside = dict(batch), np.ones(batch_size(batch), bool)
        for name in self.stated:
            if not (self.is_given(name) or self.arguments[name].integer):
                kept[name] = np.clip(x := batch[name], *self.bounds(name))
                with np.errstate(invalid="ignore"):
                    is_far = np.abs(kept[name] - x) > 2 * fmt.ulp(x)
                inside &= ~is_far.reshape(len(x), -1).any(axis=1)
        for assumption in self.assumptions:
            inside &= assumption.holds(kept, FLOAT64, {**self.defaults, **settings})
        return kept, inside

    def why_skip(self, fmt: Format) -> str | None:
        """Why the study cannot be run in this format, such as a value that it cannot hold."""
        for target in self.users_targets:
            if why := why_miscomputed(target.function, fmt.name):
                return why
        if self.passing.complex and fmt not in OF_COMPLEX_PARTS:
            return "a complex argument has its parts in float32 or float64"
        for name, values in self.study.at.items():
            lost = np.isfinite(values) & ~np.isfinite(fmt.round(values))
            if lost.any() and not self.arguments[name].integer:
                return f"it cannot hold {name} = {values[lost].flat[0]:g}, beyond ±{fmt.max:g}"
        for name in self.study.range:
            low, high = self.bounds(name)
            if low > high:
                return f"the range of {name} lies outside its domain"
            if self.arguments[name].integer:
                if np.ceil(max(low, -MAX_INTEGER)) > np.floor(min(high, MAX_INTEGER)):
                    return f"there is no integer {name} from {low:g} to {high:g}, within ±2^53"
            elif fmt.inside(low, high) is None:
                return f"it has no value of {name} from {low:g} to {high:g}"
        return None


def _plausible_within(low: float, high: float) -> Plausible:
    """A stated range is plausible to its own ends, but not to any size between them and zero."""
    usual = Plausible()
    ends = [abs(end) for end in (low, high) if 0 < abs(end) < np.inf]
    top = max([usual.high, *ends])
    smallest = min([usual.smallest * min(max(abs(low), abs(high)), 1), *ends])
    return Plausible(max(low, -top), min(high, top), smallest)


def generate(generator: Callable[..., Any], rng: np.random.Generator, count: int) -> Batch:
    """A batch of `count` draws from the user's generator."""
    return {name: as_pairs(x) for name, x in draws_of(generator, rng, count).items()}


def draws_of(generator: Callable[..., Any], rng: np.random.Generator, count: int) -> Batch:
    """As `generate`, but that complex numbers stay such."""
    try:
        draws = [generator(rng) for _ in range(count)]
    except USER_EXCEPTIONS as error:
        raise StablabError(f"the --inputs function raised {describe(error)}") from error
    try:
        columns = {name: np.array([draw[name] for draw in draws]) for name in draws[0].keys()}  # noqa: SIM118
        kinds = {**dict.fromkeys("biu", np.int64), "c": complex}
        return {k: x.astype(kinds.get(x.dtype.kind, float)) for k, x in columns.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StablabError(
            "the --inputs function must return a dict of arguments, as in {'x': array}, "
            "with the same names and shapes each time"
        ) from error
