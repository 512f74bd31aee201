"""Whether a rewrite still takes the integer arrays, numbers and lists that the original took."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.binding import Signature
from stablab.analysis.fixing import spellings
from stablab.analysis.fixing.editing import Edit, apply, filled
from stablab.analysis.fixing.reading import Reading
from stablab.analysis.targets import Target
from stablab.errors import StablabError
from stablab.formats import FLOAT32, FLOAT64, Array, Format, format_of
from stablab.inputs import families
from stablab.truth.ladder import Batch

_POINTS = 3
_DIGITS = 0.6  # the share that must agree; enough to notice float32 on the way to float64
_LARGEST_START = 2**16


@dataclass(frozen=True)
class Kind:
    """Of argument, other than the float arrays that are swept."""

    words: str
    dtype: type | None = None  # if its values are whole
    is_number: bool = False
    is_python: bool = False


_KINDS = (
    Kind("an integer array", np.int64),
    Kind("an unsigned integer array", np.uint8),
    Kind("a Python float", is_number=True, is_python=True),
    Kind("a Python int", np.int64, is_number=True, is_python=True),
    Kind("a list", is_python=True),
)


@dataclass(frozen=True)
class Call:
    kind: Kind
    names: tuple[str, ...]  # the arguments of that kind


class Callers:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.original = bench, bench.subjects[0]

    def broken(self, function: Callable[..., Any]) -> list[Call]:
        """The calls that gave a result before, and now raise or give another."""
        return [call for call in self._accepted if not self._holds(function, call)]

    def restrictions(self, function: Callable[..., Any]) -> Iterator[str]:
        broken = self.broken(function)
        alone = {call.kind for call in broken if len(call.names) == 1}
        kinds: dict[tuple[str, ...], list[str]] = {}
        for call in broken:
            if len(call.names) == 1 or call.kind not in alone:
                kinds.setdefault(call.names, []).append(call.kind.words)
        for names, words in kinds.items():
            verb = "is not" if len(names) == 1 else "are not each"
            yield f"{' and '.join(names)} {verb} {' or '.join(words)}, which the original took"

    @cached_property
    def _examples(self) -> tuple[Format, Batch]:
        """In float64, as Python numbers are, if the function runs in it."""
        bench, setup = self.bench, self.bench.setup
        drawn = families.benign(FLOAT64, bench.domains, _POINTS)
        # The user's own values are the likeliest to be in the function's domain.
        own = {k: x[-_POINTS:] for k, x in bench.examples.items()}
        batch = {k: x if setup.is_given(k) or setup.op else drawn[k] for k, x in own.items()}
        batch = setup.typed(batch, FLOAT64)
        runs = self._run(self.original.target.function, FLOAT64, batch) is not None
        return (FLOAT64, batch) if runs else (bench.fmt, own)

    @cached_property
    def _accepted(self) -> dict[Call, list[Array]]:
        """What the original returns, with each argument of another kind, and with all of them."""
        names, found = self.bench.wrt, {}
        for kind in _KINDS:
            for chosen in dict.fromkeys([*((name,) for name in names), tuple(names)]):
                values = self._called(self.original.target.function, call := Call(kind, chosen))
                if values and any(np.isfinite(y.astype(float)).any() for y in values):
                    found[call] = values
        return found

    def _holds(self, function: Callable[..., Any], call: Call) -> bool:
        """Where the original is itself inaccurate, the rewrite must agree with its own floats."""
        old, new = self._accepted[call], self._called(function, call)
        if new is None:
            return False
        formats = (format_of(y.dtype) for y in old)
        fmt = min(filter(None, formats), key=lambda x: x.precision, default=FLOAT32)
        if _agree(old, new, fmt):
            return True
        if fmt == FLOAT64:  # it may have lost digits on the way, as PyTorch does with integers
            before = self._called(self.original.target.function, call, as_floats=True)
            fmt = FLOAT32 if before and not _agree(before, old, fmt) else fmt
        of_floats = self._called(function, call, as_floats=True)
        return of_floats is not None and _agree(of_floats, new, fmt, nan_too=True)

    def _called(
        self, function: Callable[..., Any], call: Call, as_floats: bool = False
    ) -> list[Array] | None:
        (fmt, examples), kind = self._examples, call.kind
        batch = dict(examples)
        for name in call.names:
            x = self._whole(name, examples[name]) if kind.dtype else examples[name]
            x = x.reshape(len(x), -1)[:, 0] if kind.is_number else x
            batch[name] = x.astype(kind.dtype) if kind.dtype else x
            if as_floats:
                batch[name] = batch[name].astype(float)
        if as_floats or not kind.is_python:
            return self._run(function, fmt, batch)
        plain = {name: batch[name][0].tolist() for name in call.names}
        return self._run(function, fmt, batch | {k: examples[k] for k in plain}, plain)

    def _whole(self, name: str, x: Array) -> Array:
        """Small whole numbers, in the argument's range if it has any that are not huge."""
        domain, counting = self.bench.domains[name], 1 + np.arange(x.size).reshape(x.shape) % 4
        low, high = math.ceil(max(domain.low, -_LARGEST_START)), domain.high
        if low > min(high, _LARGEST_START):
            return counting
        start = max(low, min(1, math.floor(min(high, 4)) - 3))
        return np.minimum(start - 1 + counting, math.floor(min(high, start + 3)))

    def _run(
        self,
        function: Callable[..., Any],
        fmt: Format,
        batch: Batch,
        plain: dict[str, Any] | None = None,
    ) -> list[Array] | None:
        """None if it raises. `plain` values stand in for arguments, at the first point alone."""
        adapter, names, given = self.original.adapter, self.original.names, plain or {}
        bound = Signature(Target("", function)).bind(
            adapter.prepare(function, fmt.dtype), names, self.bench.settings
        )

        def call(*arrays: Any) -> Any:
            return bound(*(given.get(k, x) for k, x in zip(names, arrays, strict=True)))

        arrays = {k: fmt.cast(batch[k]) if batch[k].dtype.kind == "f" else batch[k] for k in names}
        try:
            computed = adapter.run(call, {k: x[:1] if given else x for k, x in arrays.items()})
        except StablabError:
            return None
        return computed.values


def _agree(expected: list[Array], found: list[Array], fmt: Format, nan_too: bool = False) -> bool:
    """NaN and inf in `expected` must be matched only with `nan_too`."""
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
    others = [x for x in floats if x != name]
    for template in spellings.AS_FLOATS[reading.scope.framework]:
        line = filled(template, reading.scope, A=name, B=next(iter(others), name))
        yield apply(reading, Edit({}, preamble=[f"{name} = {line}"]))
