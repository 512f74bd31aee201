"""Which of a function's calls are kept, and writing each at once, so that a crash loses none."""

import ast
import dataclasses
import inspect
import math
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from stablab.inputs import literals, trees
from stablab.inputs.calls import files
from stablab.inputs.calls.values import COMPLEX, FLOATS, Encoder, dtype_of
from stablab.tracing.frameworks import adapter_for, framework_of_array

MOST_BYTES = 2**26  # beyond which only shapes and types are kept
MOST_ELEMENTS, MOST_WEIGHTS = 2**16, 2**17  # of one call's arguments, and of its instance
_MOST_KINDS, _MOST_RANKED, _MOST_ITEMS = 4, 4, 64


@dataclass
class _Function:
    """The calls that are kept of one function. Each holds the record in something."""

    name: str
    file: str
    # By kind of call, and by what it is best in: the score, and the file.
    kept: dict[str, dict[str, tuple[float, Path]]] = field(default_factory=dict)


class Keeper:
    """Keeps each function's first call, its smallest, and the one with each argument's largest.

    Calls with another instance, other types or other settings compete among themselves.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root, self._written = folder, root, 0
        self._functions: dict[tuple[Any, str], _Function] = {}
        self._constructors: dict[int, tuple[weakref.ref[Any], str | None]] = {}
        self._bytes: dict[Path, int] = {}

    def counts(self) -> tuple[int, int]:
        return len(self._bytes), sum(bool(x.kept) for x in self._functions.values())

    def consider(self, frame: FrameType) -> None:
        code, (owner, given) = frame.f_code, _arguments(frame)
        if code.co_name == "__init__":
            self._note_constructor(owner, given, _parameters(frame))
            return
        arrays: dict[str, Any] = {}
        for name, value in given.items():
            if not isinstance(value, list | tuple | dict) or len(value) <= _MOST_ITEMS:
                trees.map_leaves(arrays.__setitem__, value, name)
        arrays = {name: x for name, x in arrays.items() if framework_of_array(x)}
        floats = [x for x in arrays.values() if dtype_of(x) in FLOATS and math.prod(x.shape)]
        numbers = (
            [] if arrays else [abs(x) for x in given.values() if isinstance(x, float | complex)]
        )
        if not (peaks := [*map(_peak, floats[:_MOST_RANKED])] or numbers):
            return
        function, constructor = self._function(frame, owner), self._constructor(owner)
        types = [(name, len(x.shape), dtype_of(x)) for name, x in arrays.items()]
        words = {k: x for k, x in given.items() if type(x) in (bool, str, float) and arrays}
        kind = repr((constructor, types, words))
        if kind not in function.kept:  # a setting that changes at each step must not fill the rest
            alike = (k for k in function.kept if k.startswith(repr((constructor, types))[:-1]))
            if len(function.kept) >= _MOST_KINDS and (kind := next(alike, "")) == "":
                return
        kept, scores = function.kept.get(kind, {}), _scores(peaks)
        if won := [k for k, score in scores.items() if k not in kept or score > kept[k][0]]:
            description = files.Description(
                calls_format=files.FORMAT,
                function=function.name,
                file=function.file,
                arguments={},
                largest=max((x for x in peaks if x is not None and x < math.inf), default=0.0),
                constructor=constructor,
                autocast=any(_is_under_autocast(x) for x in floats[:1]),
            )
            if not function.kept:
                self._remove_earlier(description)
            path, before = (
                self._write(description, given, arrays, owner),
                {x for _, x in kept.values()},
            )
            kept = function.kept[kind] = kept | {key: (scores[key], path) for key in won}
            for beaten in before - {x for _, x in kept.values()}:
                beaten.unlink(missing_ok=True)
                del self._bytes[beaten]

    def _function(self, frame: FrameType, owner: Any) -> _Function:
        code = frame.f_code
        key = (code.co_filename, code.co_qualname) if owner is None else (type(owner), code.co_name)
        if key not in self._functions:
            file, name = code.co_filename, code.co_qualname
            if owner is not None:  # the method may be inherited
                with suppress(TypeError, OSError):
                    file = inspect.getfile(type(owner))
                name = f"{type(owner).__qualname__}.{code.co_name}"
            path = Path(file).resolve()
            shown = path.relative_to(self._root) if path.is_relative_to(self._root) else path.name
            self._functions[key] = _Function(files.name_of(file, name), Path(shown).as_posix())
        return self._functions[key]

    def _note_constructor(
        self, owner: Any, given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
    ) -> None:
        """Remember the arguments of the outermost `__init__`, which comes first."""
        known = self._constructors.get(id(owner))
        if owner is not None and not (known and known[0]() is owner):
            with suppress(TypeError):  # it takes no weak references, and so has no attributes
                place = id(owner)
                alive = weakref.ref(owner, lambda _: self._constructors.pop(place, None))
                is_own = parameters == inspect.signature(type(owner).__init__).parameters
                self._constructors[place] = alive, _spelled(given, parameters) if is_own else None

    def _constructor(self, owner: Any) -> str | None:
        if known := self._constructors.get(id(owner)):
            return known[1]
        if dataclasses.is_dataclass(owner):  # whose `__init__` is in no file
            with suppress(AttributeError):
                parameters = inspect.signature(type(owner)).parameters
                given = {name: getattr(owner, name) for name in parameters}
                return _spelled(_without_defaults(given, parameters), parameters)
        return None

    def _remove_earlier(self, description: files.Description) -> None:
        """Delete an earlier recording's calls of this function. Those of others stay."""
        prefix = files.path_of(self._folder, description, "").stem
        for path in files.paths_of(self._folder, description.function):
            if path.name.startswith(prefix):
                path.unlink(missing_ok=True)

    def _write(
        self,
        description: files.Description,
        given: Mapping[str, Any],
        arrays: Mapping[str, Any],
        owner: Any,
    ) -> Path:
        has_room = sum(self._bytes.values()) < MOST_BYTES
        encoder = Encoder(MOST_ELEMENTS * has_room)
        encoder.windows = _windows([*arrays.values()], keeps_rows=owner is not None)
        description.arguments = {name: encoder.encode(x) for name, x in given.items()}
        encoder.room, encoder.windows = MOST_WEIGHTS * has_room, {}
        description.instance = encoder.encode(owner)
        self._written += 1
        path = files.path_of(self._folder, description, f"{os.getpid()}-{self._written}")
        self._bytes[path] = files.write(path, description, encoder.arrays)
        return path


def _parameters(frame: FrameType) -> Mapping[str, inspect.Parameter]:
    """Those of the function that a frame runs, if that can be found by its name."""
    first, *rest = frame.f_code.co_qualname.split(".")
    found = frame.f_globals.get(first)
    for part in rest:
        found = getattr(found, part, None)
    try:
        return _parameters_of(found)
    except (TypeError, ValueError):
        return {}


@lru_cache(maxsize=4096)
def _parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _arguments(frame: FrameType) -> tuple[Any, dict[str, Any]]:
    """A call's `self`, and those of its arguments that are not left at their defaults."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    given = {name: values[name] for name in names} | (values[keywords] if keywords else {})
    if rest and values[rest]:
        given[f"*{rest}"] = values[rest]
    is_method = "." in frame.f_code.co_qualname and names[:1] == ["self"]
    owner = given.pop("self") if is_method else None
    given.pop("cls", None)
    return owner, _without_defaults(given, _parameters(frame))


def _without_defaults(
    given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """So that a default which is edited later counts."""
    return {k: x for k, x in given.items() if k not in parameters or x is not parameters[k].default}


def _spelled(given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> str | None:
    """A constructor's arguments as they would be written, if they are literals."""
    if not all(literals.is_literal(x) and name.isidentifier() for name, x in given.items()):
        return None
    required = {
        k for k, p in parameters.items() if p.default is p.empty and p.kind < p.KEYWORD_ONLY
    }
    words = [repr(x) if name in required else f"{name}={x!r}" for name, x in given.items()]
    return ast.unparse(ast.parse(f"f({', '.join(words)})"))[2:-1]


def _concrete(x: Any) -> Any:
    """An array's values, or a complex one's sizes; None if it has only a shape."""
    values = adapter_for(framework_of_array(x)).concrete(x)
    return abs(values) if values is not None and dtype_of(x) in COMPLEX else values


def _is_under_autocast(x: Any) -> bool:
    is_torchs = framework_of_array(x) == "torch" and x.device.type in ("cpu", "cuda")
    return is_torchs and sys.modules["torch"].is_autocast_enabled(x.device.type)


def _peak(x: Any) -> float | None:
    """An array's largest size, which is NaN if an element is; None if it has only a shape."""
    if (values := _concrete(x)) is None:
        return None
    with np.errstate(all="ignore"):
        high, low = float(values.max()), float(values.min())
    return high if math.isnan(high) or low == -math.inf else max(high, -low)  # -inf is a mask


def _scores(peaks: list[float | None] | list[float]) -> dict[str, float]:
    known = [abs(x) for x in peaks if x is not None]
    if len(known) < len(peaks):
        return {"first": 0}
    if not all(map(math.isfinite, known)):
        return {"not finite": 0}
    smallest = -min((x for x in known if x), default=math.inf)
    return {"first": 1, "smallest": smallest} | {f"largest {n}": x for n, x in enumerate(known)}


def _windows(arrays: list[Any], keeps_rows: bool) -> dict[int, slice]:
    """For each size of axis that must be cut, a slice around the largest array's peak."""
    sizes = {int(n): int(n) for x in arrays for n in x.shape}
    rows = {int(x.shape[-1]) for x in arrays if len(x.shape) > 1 or len(sizes) == 1}

    def excess() -> bool:
        return sum(math.prod(sizes[n] for n in x.shape) for x in arrays) > MOST_ELEMENTS

    # A module's weights fix the length of its rows, and other functions' rows are cut last.
    for group, least in ((sizes.keys() - rows, 4), (() if keeps_rows else rows, 4)):
        while excess() and (larger := [n for n in group if sizes[n] > least]):
            old = max(larger, key=sizes.__getitem__)
            sizes[old] = (sizes[old] + 1) // 2
    if all(old == new for old, new in sizes.items()):
        return {}
    floats = [x for x in arrays if dtype_of(x) in FLOATS]
    peak: dict[int, int] = {}
    if (lead := _concrete(max(floats, key=lambda x: math.prod(x.shape)))) is not None:
        place = lead.argmax() if lead.max() >= -lead.min() else lead.argmin()
        peak = dict(
            zip(lead.shape, map(int, np.unravel_index(int(place), lead.shape)), strict=True)
        )
    starts = {old: min(peak.get(old, 0), old - new) for old, new in sizes.items()}
    return {old: slice(starts[old], starts[old] + new) for old, new in sizes.items()}
