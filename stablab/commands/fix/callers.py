"""Whether a rewrite still takes what the original took: other types, empty arrays, array settings.

Every call keeps to the ranges and values that the user stated.
"""

import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from stablab.commands.fix import dialects
from stablab.commands.fix.editing import Edit, apply, filled
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.template import DoesNotApply
from stablab.commands.fix.unbounded import numeric_settings
from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.formula import in_format
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT16, FLOAT32, FLOAT64, Array, Format, format_of
from stablab.inputs import families
from stablab.inputs.trees import root_of
from stablab.truth.ladder import Batch, batch_size, subset

_POINTS = 3
_DIGITS = 0.6  # the share that must agree; enough to notice float32 on the way to float64
_LARGEST_START = 2**16
_AN_ARRAY = re.compile(
    r"^(?!.*\b(Union|float|int|list)\b|.*\|).*\b(Tensor|ndarray|NDArray|Array)\b"
)


@dataclass(frozen=True)
class ArgumentType:
    """A kind of argument, other than the float arrays that are swept."""

    words: str
    dtype: type | None = None  # if its values are whole
    is_number: bool = False
    is_python: bool = False


INTEGERS = ArgumentType("an integer array", np.int64)
KINDS = (
    INTEGERS,
    ArgumentType("an unsigned integer array", np.uint8),
    ArgumentType("a Python float", is_number=True, is_python=True),
    ArgumentType("a Python int", np.int64, is_number=True, is_python=True),
    ArgumentType("a list", is_python=True),
)
_EMPTY, _HALF, _ARRAY = (
    ArgumentType("empty"),
    ArgumentType("in a narrower format than the rest"),
    ArgumentType("an array"),
)


@dataclass(frozen=True)
class CallerKind:
    """A way to call the function: with some arguments of another kind."""

    kind: ArgumentType
    names: tuple[str, ...]  # the arguments of that kind

    def __str__(self) -> str:
        return (
            f"{' and '.join(self.names)} {'are each' if self.names[1:] else 'is'} {self.kind.words}"
        )


class Callers:
    """The other kinds of call that the original accepts, and what it returns for them."""

    def __init__(self, evaluator: Evaluator, kinds: Collection[ArgumentType] = KINDS) -> None:
        self.evaluator, self.original = evaluator, evaluator.functions[0]
        self._kinds = () if evaluator.problem.samples else kinds  # recorded calls say what comes

    def broken(self, function: Callable[..., Any]) -> list[CallerKind]:
        """The calls that gave a result before, and now raise or give another."""
        calls = [call for call in self._accepted if not self._holds(function, call)]
        return calls + [
            call
            for call, arrays, old in self._reshaped
            if not _is_like(old, new := self._run(function, arrays))
            or (call.kind is _EMPTY and not all(map(_keeps_values, old, new or ())))
            if new is not None or not self._is_count(call)
        ]

    def promoted(self, function: Callable[..., Any]) -> list[CallerKind]:
        """The calls with a number or integers beside narrow floats whose results change type."""
        return [call for call in self._accepted if not self._keeps_format(function, call)]

    def counts(self, function: Callable[..., Any]) -> set[str]:
        """The whole settings that a rewrite counts with, so that it raises for any other kind."""
        own = ((call, x) for call, x, _ in self._reshaped if self._is_count(call))
        found = {call.names[0] for call, arrays in own if self._run(function, arrays) is None}
        for name, value in numeric_settings(self.evaluator).items():
            run = partial(self._run, batch=self._examples, changed={name: float(value)})
            if type(value) is int and not run(function) and run(self.original.target.function):
                found.add(name)
        return found

    def _is_count(self, call: CallerKind) -> bool:
        return call.kind is _ARRAY and type(numeric_settings(self.evaluator)[call.names[0]]) is int

    @property
    def _passed(self) -> list[str]:
        """The float arguments that a caller passes, unlike a module's weights."""
        return [x for x in self.evaluator.space.wrt if x not in self.original.passing.weights]

    @cached_property
    def _examples(self) -> Batch:
        """A few inputs, in float64 as Python numbers are, if the function runs in it."""
        evaluator, problem = self.evaluator, self.evaluator.problem
        own = {k: x[-_POINTS:] for k, x in evaluator.reference.function.examples.items()}
        drawn = subset(
            families.benign(FLOAT64, evaluator.space.domains, _POINTS), slice(batch_size(own))
        )
        batch = {k: x if problem.is_given(k) or problem.op else drawn[k] for k, x in own.items()}
        choices = [(batch, FLOAT64), (own, FLOAT64), (own, evaluator.fmt)]
        typed = (in_format(problem.typed(x, fmt), list(own), fmt) for x, fmt in choices)
        return next((x for x in typed if self._of_original(x)), own)

    @cached_property
    def _reshaped(self) -> list[tuple[CallerKind, Batch, list[Array]]]:
        """Calls with other shapes or mixed formats, with what the original returns, unless NaN."""
        calls = [*self._empty(), *self._mixed(), *self._array_settings()]
        found = [(call, x, old) for call, x in calls if (old := self._of_original(x))]
        return [entry for entry in found if not all(y.size and (y != y).all() for y in entry[2])]

    def _empty(self) -> Iterator[tuple[CallerKind, Batch]]:
        """Each length in turn as 0; alone, and as a batch of two."""
        shapes = {k: x.shape[1:] for k, x in self._examples.items()}
        for length in dict.fromkeys(n for shape in shapes.values() for n in shape):
            names = tuple(k for k, shape in shapes.items() if length in shape)
            for batch in ((), (2,)):
                arrays = {k: x[:1] for k, x in self._examples.items()}
                for name in names:
                    shape = (*batch, *(0 if n == length else n for n in shapes[name]))
                    arrays[name] = np.zeros((1, *shape), arrays[name].dtype)
                yield CallerKind(_EMPTY, names), arrays

    def _mixed(self) -> Iterator[tuple[CallerKind, Batch]]:
        for name in self.evaluator.space.wrt if self.evaluator.space.wrt[1:] else ():
            yield (
                CallerKind(_HALF, (name,)),
                {**self._examples, name: FLOAT16.cast(self._examples[name])},
            )

    def _array_settings(self) -> Iterator[tuple[CallerKind, Batch]]:
        """Each numeric setting, in the shape of each argument and of each result."""
        arrays = subset(self._examples, slice(1))
        shapes = dict.fromkeys(
            [*(x.shape[1:] for x in arrays.values()), *self.evaluator.reference.shapes]
        )
        dtype = next(
            (arrays[name].dtype for name in self.evaluator.space.wrt), self.evaluator.fmt.dtype
        )
        for (name, value), shape in product(numeric_settings(self.evaluator).items(), shapes):
            yield CallerKind(_ARRAY, (name,)), {**arrays, name: np.full((1, *shape), value, dtype)}

    def _of_original(self, batch: Batch, plain: Collection[str] = ()) -> list[Array] | None:
        """The original's results; None if it raises, or may not be called there."""
        evaluator, problem = self.evaluator, self.evaluator.problem
        values = {
            k: x if k not in evaluator.space.wrt else x.astype(float) for k, x in batch.items()
        }
        for name in filter(problem.is_given, evaluator.space.domains):
            stated = evaluator.reference.function.examples[name].reshape(
                batch_size(evaluator.reference.function.examples), -1
            )
            rows = values[name].reshape(batch_size(batch), values[name][0].size)
            if not all(any(np.array_equal(row, x) for x in stated) for row in rows):
                return None
        try:
            is_admitted = evaluator.space.admits(values).all()
        except StablabError:  # an assumption needs another shape
            return None
        return self._run(self.original.target.function, batch, plain) if is_admitted else None

    @cached_property
    def _accepted(self) -> dict[CallerKind, list[Array]]:
        """What the original returns, with each argument of another kind, and with all of them."""
        names, found = self._passed, {}
        parameters = Signature(self.original.target).named
        typed = {k for k, x in parameters.items() if _AN_ARRAY.search(str(x.annotation))}
        for kind in self._kinds:
            own = [x for x in names if not (kind.is_python and root_of(x) in typed)]
            own = [
                x for x in own if not (kind.is_number and self._examples[x].ndim > 2)
            ]  # matrices
            for chosen in filter(None, dict.fromkeys([*((name,) for name in own), tuple(own)])):
                values = self._of_original(*self._arguments(call := CallerKind(kind, chosen)))
                if values and any(np.isfinite(y.astype(float)).any() for y in values):
                    found[call] = values
        return found

    def _holds(self, function: Callable[..., Any], call: CallerKind) -> bool:
        """Whether the rewrite agrees with the original, or with itself on the same floats."""
        old, new = self._accepted[call], self._run(function, *self._arguments(call))
        if new is None or any(map(_is_truncated, old, new)):
            return False
        formats = (format_of(y.dtype) for y in old)
        fmt = min(filter(None, formats), key=lambda x: x.precision, default=FLOAT32)
        if _agree(old, new, fmt):
            return True
        if fmt == FLOAT64:  # it may have lost digits on the way, as PyTorch does with integers
            before = self._of_original(*self._arguments(call, as_floats=True))
            fmt = FLOAT32 if before and not _agree(before, old, fmt) else fmt
        of_floats = self._run(function, *self._arguments(call, as_floats=True))
        return of_floats is not None and _agree(of_floats, new, fmt, nan_too=True)

    def _keeps_format(self, function: Callable[..., Any], call: CallerKind) -> bool:
        is_tried = call.kind.is_number or call.kind is INTEGERS
        if not is_tried or len(call.names) == len(self._passed):
            return True
        batch, plain = self._arguments(call)
        fmt = min(self.evaluator.problem.study.dtype[0], FLOAT32, key=lambda x: x.bits)
        batch = {**batch, **{k: fmt.cast(batch[k]) for k in self._passed if k not in call.names}}
        old = self._of_original(batch, plain)
        new = old and self._run(function, batch, plain)
        return not (old and new) or [x.dtype for x in old] == [y.dtype for y in new]

    def _arguments(
        self, call: CallerKind, as_floats: bool = False
    ) -> tuple[Batch, Collection[str]]:
        """The arrays, and the names of those that are passed as Python numbers or lists."""
        batch, kind = dict(self._examples), call.kind
        for name in call.names:
            x = self._whole(name, batch[name]) if kind.dtype else batch[name]
            x = x.reshape(len(x), -1)[:, 0] if kind.is_number else x
            batch[name] = x.astype(kind.dtype) if kind.dtype else x
            if as_floats:
                batch[name] = batch[name].astype(self._examples[name].dtype)
        return batch, call.names if kind.is_python and not as_floats else ()

    def _whole(self, name: str, x: Array) -> Array:
        """Small whole numbers, in the argument's range if it has any that are not huge."""
        if self.evaluator.problem.is_given(name):
            return np.nan_to_num(x, posinf=0, neginf=0).clip(-_LARGEST_START, _LARGEST_START)
        # Equal arguments would hide a truncated result: their correlation, say, is whole.
        steps = np.arange(x.size).reshape(x.shape) + self._passed.index(name)
        domain, counting = self.evaluator.space.domains[name], 1 + steps % 4
        low, high = math.ceil(max(domain.low, -_LARGEST_START)), domain.high
        if low > min(high, _LARGEST_START):
            return counting
        start = max(low, min(1, math.floor(min(high, 4)) - 3))
        return np.minimum(start - 1 + counting, math.floor(min(high, start + 3)))

    def _run(
        self,
        function: Callable[..., Any],
        batch: Batch,
        plain: Collection[str] = (),
        changed: dict[str, Any] | None = None,
    ) -> list[Array] | None:
        """The results, or None if it raises. `plain` arguments are passed as Python values."""
        adapter, names = self.original.adapter, list(batch)
        settings = {k: x for k, x in self.evaluator.space.settings.items() if k not in batch}
        settings |= changed or {}
        passing, fmt = self.original.passing, self.evaluator.fmt
        bound = passing.bind(Target("", function), adapter, fmt, names, settings)
        given = {name: batch[name][0].tolist() for name in plain}

        def call(*arrays: Any) -> Any:
            return bound(*(given.get(k, x) for k, x in zip(names, arrays, strict=True)))

        if plain:  # JAX takes its precision from the arrays
            batch = subset({**batch, **{k: self._examples[k] for k in plain}}, slice(1))
        try:
            with warnings.catch_warnings(action="ignore"):  # such as about an empty mean
                return adapter.run(call, batch).values
        except StablabError:
            return None


def _is_like(old: list[Array], new: list[Array] | None) -> bool:
    """Whether the results have the same shapes, and no narrower format."""
    return (
        new is not None
        and [x.shape for x in old] == [y.shape for y in new]
        and all(y.dtype.itemsize >= x.dtype.itemsize for x, y in zip(old, new, strict=True))
    )


def _is_truncated(old: Array, new: Array) -> bool:
    return format_of(old.dtype) is not None and new.dtype.kind in "iub"


def _keeps_values(old: Array, new: Array) -> bool:
    return bool((np.isclose(new.astype(float), old.astype(float), atol=0) | (old != old)).all())


def _agree(expected: list[Array], found: list[Array], fmt: Format, nan_too: bool = False) -> bool:
    """Whether results agree. A NaN or inf in `expected` must be matched only with `nan_too`."""
    if len(expected) != len(found):
        return False
    for a, b in zip(expected, found, strict=True):
        a, b = a[: len(b)].astype(float), b.astype(float)
        if a.shape != b.shape:
            return False
        allowed = fmt.eps**_DIGITS * np.abs(a).max(initial=0, where=np.isfinite(a))
        close = np.isclose(b, a, rtol=0, atol=allowed, equal_nan=True)
        if not (close | ~(np.isfinite(a) | nan_too)).all():
            return False
    return True


def conversions(reading: Reading, name: str, floats: Collection[str]) -> Iterator[str]:
    """The text, opening with a line that makes an argument a float array if it is not one."""
    if name not in reading.arguments:
        raise DoesNotApply
    others = [x for x in floats if x != name and x in reading.arguments]
    for template in dialects.AS_FLOATS[reading.scope.framework]:
        line = filled(template, reading.scope, A=name, B=next(iter(others), name))
        yield apply(reading, Edit({}, preamble=[f"{name} = {line}"]))
