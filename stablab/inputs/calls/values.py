"""Python values as JSON and arrays, and back, without pickle.

Restoring a value imports the classes and functions that it names, but calls none of them.
"""

import enum
import importlib
import math
import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from stablab.errors import StablabError
from stablab.formats import FORMATS, Array, convert
from stablab.tracing.calling import USER_EXCEPTIONS, as_pairs, describe, from_pairs
from stablab.tracing.frameworks import adapter_for, framework_of_array

_MOST_VALUES, _DEEPEST, _LONGEST_TEXT = 20_000, 40, 200
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Each complex dtype, with the format of its parts. Such an array is kept as pairs.
COMPLEX = {"complex64": "float32", "complex128": "float64"}
FLOATS = {*FORMATS, *COMPLEX}
_HARMLESS = {"builtins:float", "builtins:int", "builtins:bool", "builtins:abs"}
_HARMLESS_MODULES = {"math", "operator", "_operator"}


class Stored(Struct, tag="array", omit_defaults=True):
    """An array. Without a `key`, only its shape and type are known."""

    framework: Literal["numpy", "torch", "jax"]
    dtype: str  # one of FLOATS, "int64" or "bool"
    shape: list[Annotated[int, Meta(ge=0)]]
    key: str | None = None
    trainable: bool = False


class NotFinite(Struct, tag="float"):
    text: Literal["inf", "-inf", "nan"]


class Items(Struct, tag="items"):
    """A list, a tuple, a set, a complex number, or a named tuple of the class with this name."""

    kind: str
    items: list["Value"]


class Pairs(Struct, tag="dict"):
    pairs: list[tuple["Value", "Value"]]


class Named(Struct, tag="name"):
    """What can be imported, such as a function or a dtype, as `module:name`."""

    name: str


class Attributes(Struct, tag="object"):
    """An object. Without a `kind`, its class cannot be imported, and only its attributes count."""

    kind: str | None
    state: dict[str, "Value"]


class Unsaved(Struct, tag="unsaved"):
    """What could not be encoded, such as an open file, by the name of its type."""

    kind: str


Value: TypeAlias = (
    bool | int | float | str | Stored | NotFinite | Items | Pairs | Named | Attributes | Unsaved
) | None


class CannotRestore(StablabError):
    """A recorded value cannot be made again."""


def dtype_of(array: Any) -> str | None:
    """The name under which an array's type is recorded; None unless it holds numbers."""
    name = str(array.dtype).rpartition(".")[2]
    if name in FLOATS or name == "bool":
        return name
    return "int64" if name.startswith(("int", "uint")) else None


class Encoder:
    """Encodes values, and gathers their `arrays` for as long as those fit in `room` elements.

    An axis whose size is in `windows` is cut to that slice.
    """

    def __init__(self, room: int) -> None:
        self.room, self.arrays, self.windows = room, dict[str, Array](), dict[int, slice]()
        self._stored: dict[int, tuple[Any, Stored]] = {}  # holding each array keeps its id unique
        self._count = 0

    def encode(self, x: Any, inside: tuple[int, ...] = ()) -> Value:
        def inner(item: Any) -> Value:
            return self.encode(item, (*inside, id(x)))

        self._count += 1
        unsaved = Unsaved(type(x).__name__)
        if id(x) in inside or len(inside) > _DEEPEST or self._count > _MOST_VALUES:
            return unsaved
        if isinstance(x, np.generic) and x.dtype.kind in "biufc":
            x = x.item()
        if x is None or type(x) in (bool, int):
            return x
        if type(x) is float:
            return x if math.isfinite(x) else NotFinite(str(x))  # type: ignore[arg-type]
        if type(x) is complex:
            return Items("complex", [inner(x.real), inner(x.imag)])
        if type(x) is str:
            return x if len(x) <= _LONGEST_TEXT and x.isprintable() else unsaved
        if framework := framework_of_array(x):
            return self._array(x, framework) or unsaved
        if name := _name_of(x):
            return Named(name)
        if isinstance(x, Mapping):
            return Pairs([(inner(key), inner(item)) for key, item in x.items()])
        if isinstance(x, list | tuple | set | frozenset):
            base = next(name for name, kind in _SEQUENCES.items() if isinstance(x, kind))
            kind = _name_of(type(x)) if hasattr(x, "_fields") else base
            return Items(kind or base, [inner(item) for item in x])
        if type(x).__name__ == "device":  # the call is repeated wherever --device says
            return "cpu"
        kind = _name_of(type(x))
        if not hasattr(x, "__dict__") or isinstance(x, ModuleType):
            return unsaved
        if kind is None and callable(x) and inside:
            return unsaved
        return Attributes(kind, {name: inner(item) for name, item in vars(x).items()})

    def _array(self, x: Any, framework: str) -> Stored | None:
        if id(x) not in self._stored and (dtype := dtype_of(x)):
            trainable = type(x).__name__ == "Parameter" and bool(x.requires_grad)
            stored = Stored(framework, dtype, [*map(int, x.shape)], None, trainable)  # type: ignore[arg-type]
            adapter = adapter_for(framework)
            if (part := adapter.concrete(x)) is not None and self.windows and stored.shape:
                part = part[tuple(self.windows.get(n, slice(None)) for n in stored.shape)]
            if part is not None and math.prod(part.shape) <= self.room:
                values = adapter.to_numpy(part).astype(_on_disk(dtype), order="C")
                stored.key, stored.shape = str(len(self.arrays)), [*values.shape]
                self.arrays[stored.key], self.room = as_pairs(values), self.room - values.size
            self._stored[id(x)] = x, stored
        return self._stored.get(id(x), (None, None))[1]


def _on_disk(dtype: str) -> str:
    return "float32" if dtype in FORMATS and not FORMATS[dtype].is_in_numpy else dtype


def _name_of(x: Any) -> str | None:
    """The name by which it can be imported again, if it has one and may be."""
    if isinstance(x, enum.Enum):
        owner = _name_of(type(x))
        return owner and f"{owner}.{x.name}"
    if type(x).__name__.lower().endswith("dtype"):
        return f"{type(x).__module__.partition('.')[0]}:{str(x).rpartition('.')[2]}"
    module = str(getattr(x, "__module__", ""))
    for own in (getattr(x, key, "") for key in ("__qualname__", "__name__") if callable(x)):
        found: Any = sys.modules.get(module)
        for part in str(own).split("."):
            found = getattr(found, part, None)
        if found is x and _may_import(f"{module}:{own}"):
            return f"{module}:{own}"
    return None


def _may_import(name: str) -> bool:
    """Whether a file may name it. The standard library holds `os.system` and the like."""
    package = name.partition(":")[0].partition(".")[0]
    is_refused = package == "__main__" or package in sys.stdlib_module_names
    return not is_refused or name in _HARMLESS or package in _HARMLESS_MODULES


class Decoder:
    """Restores the values of one call. Arrays that were one object are one again."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays, self._restored = arrays, dict[str, Any]()

    def decode(self, value: Value, keep_stored: bool = False) -> Any:
        """The value. With `keep_stored`, its arrays stay as `Stored`."""

        def inner(item: Value) -> Any:
            return self.decode(item, keep_stored)

        match value:
            case Stored():
                return value if keep_stored else self._array(value)
            case NotFinite(text):
                return float(text)
            case Named(name):
                return _imported(name)
            case Pairs(pairs):
                return OrderedDict((inner(key), inner(item)) for key, item in pairs)
            case Items(kind, items):
                return _sequence(kind, [*map(inner, items)])
            case Attributes(kind):
                return self.instance(value, _class(kind) if kind else SimpleNamespace, keep_stored)
            case Unsaved(kind):
                raise CannotRestore(f"it needs a {kind}, which could not be recorded")
        return value

    def instance(self, value: Attributes, kind: type, keep_stored: bool = False) -> Any:
        """An object with the recorded attributes, but for those that could not be recorded."""
        try:
            made = kind() if kind is SimpleNamespace else object.__new__(kind)
        except TypeError as error:
            raise CannotRestore(f"it needs a {kind.__name__}, which cannot be restored") from error
        saved = {name: x for name, x in value.state.items() if not isinstance(x, Unsaved)}
        vars(made).update({name: self.decode(x, keep_stored) for name, x in saved.items()})
        return made

    def updated(self, live: Any, value: Value) -> Any:
        """A new object, with the recorded arrays and training modes in place of its own."""
        entries: list[tuple[Any, Value]] = []
        match value:
            case Stored(key=str()) if list(getattr(live, "shape", [None])) == value.shape:
                return self._array(value)
            case Attributes(state=state) if hasattr(live, "__dict__"):
                entries = [(k, x) for k, x in state.items() if k in vars(live)]
            case Pairs(pairs) if isinstance(live, dict):
                entries = [(k, x) for k, x in pairs if isinstance(k, str) and k in live]
            case Items(items=items) if isinstance(live, list) and len(live) == len(items):
                entries = list(enumerate(items))
        for key, item in entries:
            own = live if isinstance(live, dict | list) else vars(live)
            is_mode = key == "training" and isinstance(item, bool)
            own[key] = item if is_mode else self.updated(own[key], item)
        return live

    def numbers(self, stored: Stored) -> Array | None:
        """An array's values, as int64 or float64; a complex one's as pairs."""
        if stored.key is None:
            return None
        shape = (*stored.shape, 2) if stored.dtype in COMPLEX else tuple(stored.shape)
        if stored.key not in self.arrays or self.arrays[stored.key].shape != shape:
            raise CannotRestore("one of its arrays is missing from the file")
        return self.arrays[stored.key].astype(float if stored.dtype in FLOATS else np.int64)

    def _array(self, stored: Stored) -> Any:
        if stored.key is None or (values := self.numbers(stored)) is None:
            raise CannotRestore(f"the values of an array of shape {stored.shape} were not recorded")
        if stored.key not in self._restored:
            if stored.dtype in COMPLEX:
                typed = from_pairs(values).astype(stored.dtype)
            else:
                dtype = FORMATS[stored.dtype].dtype if stored.dtype in FORMATS else np.int64
                typed = values.astype(bool) if stored.dtype == "bool" else convert(values, dtype)
            adapter = adapter_for(stored.framework)
            self._restored[stored.key] = adapter.from_numpy(typed, stored.trainable)
        return self._restored[stored.key]


def _sequence(kind: str, items: list[Any]) -> Any:
    if kind == "complex" and [*map(type, items)] == [float, float]:
        return complex(*items)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if not issubclass(named := _class(kind), tuple):
        raise CannotRestore(f"{kind} is no named tuple")
    return tuple.__new__(named, items)


def _class(name: str) -> type:
    if not isinstance(found := _imported(name), type):
        raise CannotRestore(f"{name} is no class")
    return found


def _imported(name: str) -> Any:
    module, _, own = name.partition(":")
    try:
        found = importlib.import_module(module) if _may_import(name) else None
        for part in own.split("."):  # a module's own imports are not its to give
            found = None if isinstance(inner := getattr(found, part, None), ModuleType) else inner
    except USER_EXCEPTIONS as error:
        why = f"importing {module} raised {describe(error)}"
        raise CannotRestore(why).of_kind("import") from error
    if found is None or not _may_import(f"{getattr(found, '__module__', None) or module}:{own}"):
        raise CannotRestore(f"it needs {name}, which cannot be imported")
    return found
