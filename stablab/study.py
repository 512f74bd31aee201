"""What was asked: the options of a command, checked and in one form."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.formats import FLOAT64, FORMATS, Array, Format, Shape, format_named
from stablab.inputs import literals
from stablab.inputs.files import read_array

TargetSpec: TypeAlias = str | Callable[..., Any]
LENGTH = "length"  # for `vary`: the length of the rows
FRAMEWORKS = ("numpy", "torch", "jax")
GATE_KEYS = ("fail_on", "max_ulp", "fail_if_worse")
MAX_SAMPLES, MAX_ELEMENTS, MAX_AXES, MAX_NUMBERS = 10**11, 2**22, 16, 10**12


@dataclass(frozen=True)
class Study:
    """Build one with `Study.of`. The fields are named as the flags are."""

    target: tuple[TargetSpec, ...]
    dtype: tuple[Format, ...] = tuple(FORMATS.values())
    at: Mapping[str, Array] = field(default_factory=dict)
    range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    shape: Mapping[str, Shape] = field(default_factory=dict)
    integer: tuple[str, ...] = ()
    data: Mapping[str, Array] = field(default_factory=dict)
    inputs: TargetSpec | None = None
    assume: tuple[str, ...] = ()
    set: Mapping[str, Any] = field(default_factory=dict)
    vary: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # a setting, or LENGTH
    reference: TargetSpec | None = None
    libraries: bool = False
    framework: str | None = None
    device: str = "cpu"
    grad: bool | None = None  # None: measure gradients, but simulated ones do not gate
    cotangent: Any = None  # "ones", "random" or nested lists
    samples: int = 4096
    seed: int = 0
    exhaustive: bool = False
    jobs: int | None = None  # None: as many as pay
    cluster: str | None = None
    notes: tuple[str, ...] = ()  # on how its files were read; not an option

    @classmethod
    def of(cls, target: TargetSpec | Sequence[TargetSpec], **options: Any) -> "Study":
        """Options may be Python values or the text of flags. None means the default."""
        targets = tuple(target) if isinstance(target, list | tuple) else (target,)
        if not targets:
            raise StablabError("no target was given")
        options = with_grad(options)
        for key in options.keys() - _READERS.keys():
            if key in GATE_KEYS:
                raise StablabError(f"{key} is for a gate: `assert_stable`, or the command line")
            raise unknown("option", key, _READERS)
        notes: list[str] = []
        readers = _READERS | {k: partial(_READERS[k], note=notes.append) for k in ("at", "data")}
        values = {key: readers[key](key, v) for key, v in options.items() if v is not None}
        study = cls(tuple(_callable_or_text("target", x) for x in targets), **values)
        study._check()
        if study.exhaustive:
            _check_exhaustive(values)
        first = {name: values[0] for name, values in study.vary.items() if name != LENGTH}
        return replace(study, set={**study.set, **first}, notes=tuple(notes))

    def _check(self) -> None:
        if self.samples > MAX_SAMPLES:
            raise StablabError(f"samples is {self.samples:,}, over the limit of {MAX_SAMPLES:,}")
        shapes = {k: self.given_shape(k) or () for k in (*self.at, *self.data)} | dict(self.shape)
        longest = (int(max(self.vary[LENGTH])),) if LENGTH in self.vary else ()
        for name, shape in {**shapes, "the longest row": longest}.items():
            _check_size(name, shape)
        drawn = sum(map(math.prod, self.shape.values())) or math.prod(longest)
        if (numbers := self.samples * drawn) > MAX_NUMBERS:
            raise StablabError(
                f"these samples and shapes make {numbers:,} numbers, over the limit of "
                f"{MAX_NUMBERS:,}"
            )
        sources = {"--at": self.at, "--range": self.range, "--data": self.data, "--set": self.set}
        sources["--vary"] = self.vary
        if len(self.vary) > 1:
            raise StablabError("--vary takes one setting, or length")
        if LENGTH in self.vary and (self.shape or self.at or self.data or self.inputs):
            raise StablabError("--vary length sets the shapes, so nothing else may fix them")
        seen: dict[str, str] = {}
        for flag, names in sources.items():
            for name in names:
                if seen.setdefault(name, flag) != flag:
                    raise StablabError(f"{name} is given by both {seen[name]} and {flag}")
        for name, shape in self.shape.items():
            if name in self.set:
                raise StablabError(f"{name} is given by both --shape and --set")
            given = self.given_shape(name)
            if given is not None and given != shape:
                raise StablabError(f"{name} has shape {given}, but --shape says {shape}")
        if (
            len(counts := {name: len(x) for name, x in self.data.items()}) > 1
            and len({*counts.values()}) > 1
        ):
            listed = ", ".join(f"{name} has {n}" for name, n in counts.items())
            raise StablabError(f"--data needs as many samples of each argument: {listed}")

    def settings_over(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """For an input that was found earlier: the study's own, but for one that it varies."""
        varied = {name: recorded[name] for name in self.vary if name in recorded}
        return {**recorded, **self.set, **varied}

    def given_shape(self, name: str) -> Shape | None:
        """An argument's shape, if --at or --data fixes it."""
        if name in self.at:
            return self.at[name].shape
        return self.data[name].shape[1:] if name in self.data else None


def with_grad(options: Mapping[str, Any]) -> dict[str, Any]:
    """`no_grad=True` is the flag's spelling of `grad=False`."""
    rest = {key: value for key, value in options.items() if key != "no_grad"}
    if options.get("no_grad") is None or not switch("no_grad", options["no_grad"]):
        return rest
    if rest.get("grad"):
        raise StablabError("both grad and no_grad are given")
    return {**rest, "grad": False}


def _check_size(name: str, shape: Shape) -> None:
    if len(shape) > MAX_AXES:
        raise StablabError(f"{name} has {len(shape)} axes, over the limit of {MAX_AXES}")
    if (size := math.prod(shape)) > MAX_ELEMENTS:
        raise StablabError(
            f"{name} has {size:,} elements in one input, over the limit of {MAX_ELEMENTS:,}"
        )


def _check_exhaustive(given: Mapping[str, Any]) -> None:
    for key in ("samples", "data", "inputs", "vary"):
        if given.get(key):
            raise StablabError(f"--exhaustive tries every value, so it does not go with --{key}")
    if FLOAT64 in given.get("dtype", ()):
        raise StablabError(
            "float64 has too many values for --exhaustive. Choose from float16, bfloat16 and "
            "float32, or use --samples"
        )


def _listed(value: Any) -> list[Any]:
    """A list, in which text may hold several comma-separated items."""
    items = value if isinstance(value, list | tuple | set) else [value]
    return [x for item in items for x in (item.split(",") if isinstance(item, str) else [item])]


def _formats(key: str, value: Any) -> tuple[Format, ...]:
    def name_of(item: Any) -> str:
        return (
            item.name if isinstance(item, Format) else getattr(item, "__name__", None) or str(item)
        )

    if not (formats := [format_named(name_of(item)) for item in _listed(value)]):
        raise StablabError("dtype lists no format")
    return tuple(dict.fromkeys(formats))


def _literal(what: str, value: Any) -> Any:
    try:
        return literals.parse(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StablabError(f"{what}: {error}") from error


def _array(what: str, value: Any) -> Array:
    def numbers(item: Any) -> Any:
        item = _literal(what, item)
        return [numbers(x) for x in item] if isinstance(item, list | tuple) else item

    if hasattr(value, "detach"):  # a tensor, which NumPy cannot read in bfloat16
        value = value.detach().tolist()
    try:
        array = np.asarray(numbers(value))
        if array.dtype.kind in "cUS" or (array.dtype == object and None in array):
            raise TypeError
        array = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise StablabError(
            f"{what} must be a number, or lists of numbers of equal length"
        ) from error
    if not array.size:
        raise StablabError(f"{what} is empty")
    return array


def _fixed(name: str, value: Any, **reading: Any) -> Array:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith("@")):
        value = read_array(os.fspath(value).removeprefix("@"), name, single=True, **reading)
    return _array(f"--at {name}", value)


def _samples(name: str, value: Any, **reading: Any) -> Array:
    if isinstance(value, str | os.PathLike):
        value = read_array(os.fspath(value).removeprefix("@"), name, **reading)
    return np.atleast_1d(_array(f"--data {name}", value))


def _range(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, str) and value.strip().lower() == "full":
        return -math.inf, math.inf
    try:
        low, high = map(float, value.split(":") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        low = high = math.nan
    if math.isnan(low) or math.isnan(high):
        raise StablabError(f"the range of {name} must be LOW:HIGH or full, not {value!r}")
    if low > high:
        raise StablabError(f"the range of {name} is reversed: {low:g} is above {high:g}")
    return low, high


def _shape(name: str, value: Any) -> Shape:
    if isinstance(value, str):
        value = value.strip().lower().strip("()[],").replace("x", ",")
        if value in ("scalar", ""):
            return ()
    lengths = [str(n).strip() for n in _listed(value)]
    if not all(n.isdecimal() and len(n) < 100 and int(n) > 0 for n in lengths):
        raise StablabError(
            f"the shape of {name} must be positive lengths such as 4,8, or scalar; not {value!r}"
        )
    return tuple(map(int, lengths))


def _setting(name: str, value: Any) -> Any:
    """Text that spells a number, a list, true, false or none is that; other text stays text."""
    try:
        return literals.parse(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _steps(name: str, value: Any) -> tuple[float, ...]:
    steps = _literal(f"--vary {name}", value)
    if not (isinstance(steps, list | tuple) and steps):
        raise StablabError(f"--vary {name} takes a list of numbers, not {value!r}")
    steps = [_whole(2)(name, x) if name == LENGTH else _setting(name, x) for x in steps]
    if not all(isinstance(x, int | float) and abs(x) <= FLOAT64.max for x in steps):
        raise StablabError(f"--vary {name} takes a list of finite numbers, not {value!r}")
    return tuple(dict.fromkeys(steps))


def _by_name(read: Callable[[str, Any], Any]) -> Callable[[str, Any], dict[str, Any]]:
    def reader(key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise StablabError(f"{key} must map names to values, as in {{'x': …}}")
        return {str(name): read(name, item) for name, item in value.items()}

    return reader


def _from_files(read: Callable[..., Array]) -> Callable[..., dict[str, Any]]:
    """`read` is told whether another argument names the same file."""

    def reader(key: str, value: Any, note: Callable[[str], None]) -> dict[str, Any]:
        given = _by_name(lambda name, item: item)(key, value)
        files = {k: str(x) for k, x in given.items() if isinstance(x, str | os.PathLike)}
        return {
            k: read(k, x, shared=[*files.values()].count(files.get(k, "")) > 1, note=note)
            for k, x in given.items()
        }

    return reader


def _callable_or_text(key: str, value: Any) -> TargetSpec:
    if not (isinstance(value, str) or callable(value)):
        raise StablabError(f"{key} must be a function or a name such as 'losses.py:focal'")
    return value


def _expressions(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise StablabError(f"{key} must be an expression such as 'x > 0', or a list of them")
    return tuple(dict.fromkeys(text.strip() for text in texts))


def _whole(least: int) -> Callable[[str, Any], int]:
    def reader(key: str, value: Any) -> int:
        number = _setting(key, value)
        is_number = isinstance(number, int | float | np.integer) and not isinstance(number, bool)
        if not (is_number and least <= number < 2**63 and number == int(number)):
            raise StablabError(f"{key} must be a whole number from {least} up, not {value!r}")
        return int(number)

    return reader


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    def reader(key: str, value: Any) -> str:
        if (text := str(value).lower()) not in choices:
            raise unknown(key, str(value), choices)
        return text

    return reader


def switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise StablabError(f"{key} must be true or false, not {value!r}")
    return value


def _cotangent(key: str, value: Any) -> Any:
    if isinstance(value, str) and value.isalpha():
        return _one_of("ones", "random")(key, value)
    return _literal("--cotangent", value)


_READERS: dict[str, Callable[..., Any]] = {
    "dtype": _formats,
    "at": _from_files(_fixed),
    "range": _by_name(_range),
    "shape": _by_name(_shape),
    "integer": lambda key, value: tuple(str(name).strip() for name in _listed(value)),
    "data": _from_files(_samples),
    "inputs": _callable_or_text,
    "assume": _expressions,
    "set": _by_name(_setting),
    "vary": _by_name(_steps),
    "reference": _callable_or_text,
    "libraries": switch,
    "framework": _one_of(*FRAMEWORKS),
    "device": lambda key, value: str(value),
    "grad": switch,
    "cotangent": _cotangent,
    "samples": _whole(1),
    "seed": _whole(0),
    "exhaustive": switch,
    "jobs": _whole(1),
    "cluster": lambda key, value: str(value),
}
