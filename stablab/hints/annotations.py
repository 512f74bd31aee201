"""What annotations say: jaxtyping's shapes, typed arrays, containers, and plain numbers."""

import ast
import inspect
import re
from contextlib import suppress
from typing import Any

from stablab.hints import names
from stablab.hints.body import Body
from stablab.hints.hint import ANY_AXES, FORMAT, Hint
from stablab.tracing.calling import USER_EXCEPTIONS

_SOURCE = "annotation"
_ARRAY = re.compile(r"Tensor|Array|ndarray|Numeric")
_SHAPED = re.compile(r"\b([A-Z][A-Za-z]+)\d*\[[^\]]*, *['\"]([^'\"]*)['\"]\]")
_DTYPES = {
    "integer": r"(Long|Int)Tensor|(dtype|NDArray)\[(\w+\.)?(u?int|signedint)|^(U?Int|Integer)$",
    "boolean": r"BoolTensor|(dtype|NDArray)\[(\w+\.)?bool|^Bool$",
    "float": r"(Float|Double|Half)Tensor|(dtype|NDArray)\[(\w+\.)?float|^B?Float$",
    "complex": r"(dtype|NDArray)\[(\w+\.)?complex|^Complex$",
}
_VALUES: dict[str, tuple[Any, ...]] = {
    "float": (0.5, 1.0, 2.0),
    "int": (3, 2, 8, 1),
    "bool": (False, True),
    "device": ("cpu",),
    "dtype": (FORMAT,),
}
_CONTAINER = re.compile(r"^(optional\[)?([\w.]+\.)?(list|sequence|iterable|tuple|dict|mapping)\[")


def hints(function: Any, body: Body | None = None) -> dict[str, Hint]:
    found, body = {}, body or Body(function)
    for name, text in _texts(function).items():
        if hint := _of_arrays(text, name, body) if _ARRAY.search(text) else _setting(text, name):
            found[name] = hint
    return found


def _texts(function: Any) -> dict[str, str]:
    """Each annotation as text, with its aliases resolved if all of them can be."""
    for resolve in (True, False):
        with suppress(*USER_EXCEPTIONS):
            parameters = inspect.signature(function, eval_str=resolve).parameters.values()
            written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
            return {
                name: x if isinstance(x, str) else inspect.formatannotation(x)
                for name, x in written.items()
            }
    return {}


def _of_arrays(text: str, name: str, body: Body) -> Hint:
    shaped = _SHAPED.search(text)
    dtypes = [k for k, x in _DTYPES.items() if re.search(x, shaped[1] if shaped else text)]
    axes = tuple(map(_axis, shaped[2].split())) if shaped else None
    items: tuple[str, ...] = ()
    if container := _CONTAINER.match(text.lower()):
        count = 2
        if container[3] == "tuple" and "..." not in text:
            count = len(_ARRAY.findall(text))
        is_table = container[3] in ("dict", "mapping")
        items = body.keys_used(name) or ("a", "b") if is_table else (*map(str, range(count)),)
    return Hint(_SOURCE, (), dtypes[0] if len(dtypes) == 1 else None, axes, items, is_array=True)


def _axis(word: str) -> int | str:
    word = word.rpartition("=")[2].lstrip("#?")
    if word.isdecimal() and len(word) < 10:
        return int(word)
    return ANY_AXES if word[:1] in ("*", ".") else word


def _setting(text: str, name: str) -> Hint | None:
    if choices := re.search(r"Literal(\[.*?\])", text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return Hint(_SOURCE, values=tuple(ast.literal_eval(choices[1])))
    words = re.findall(r"\w+", text)
    if words == ["complex"]:
        return Hint(_SOURCE, dtype="complex", axes=())
    values = next((x for kind, x in _VALUES.items() if kind in words), ())
    if _CONTAINER.match(text.lower()):
        is_pair = "tuple[" in text.lower()
        count = text.count(",") + 1 if "..." not in text else 2
        return Hint(_SOURCE, values=tuple((x,) * count for x in values)) if is_pair else None
    usual = names.usual_values(name)
    return Hint(_SOURCE, values=(*usual, *values)) if values else None
