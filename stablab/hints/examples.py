"""The shapes and settings in a docstring's example. It is read, and never run."""

import ast
import doctest
import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablab.hints.hint import LABEL, MASKS, Hint
from stablab.inputs import literals

_SOURCE = "example"
_FILLED = {"rand", "randn", "ones", "zeros", "empty", "full", "random", "normal", "uniform"}
_LISTED = {"tensor", "Tensor", "array", "asarray", "as_tensor", "FloatTensor", "LongTensor"}
_LARGEST_FIXED = 4  # a larger axis is taken for one of any size
_UNREADABLE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    kind: str = "f"  # as NumPy's dtypes have it


def hints(function: Any, name: str, owner: type | None = None) -> dict[str, Hint]:
    """From the first call of `name`, or of an instance of `owner`, in their docstrings."""
    variables: dict[str, Any] = {}
    callees = {name}
    for statement in (x for item in (function, owner) for x in _statements(item)):
        match statement:
            case ast.Assign([ast.Name(variable)], value):
                if owner and isinstance(value, ast.Call) and _called(value) == owner.__name__:
                    callees.add(variable)
                with suppress(*_UNREADABLE):
                    variables[variable] = _value(value, variables)
        for call in (x for x in ast.walk(statement) if isinstance(x, ast.Call)):
            if _called(call) in callees and (found := _bound(function, call, variables)):
                return found
    return {}


def _statements(documented: Any) -> list[ast.stmt]:
    statements = []
    with suppress(ValueError):  # its indentation is not doctest's
        for example in doctest.DocTestParser().get_examples(str(documented.__doc__)):
            with suppress(SyntaxError, RecursionError, MemoryError):
                statements += ast.parse(example.source).body
    return statements


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _bound(function: Any, call: ast.Call, variables: dict[str, Any]) -> dict[str, Hint]:
    given: dict[str, Any] = {}
    with suppress(*_UNREADABLE):
        parameters = inspect.signature(function).parameters
        for name, tree in [*zip(parameters, call.args, strict=False)] + [
            (x.arg, x.value) for x in call.keywords
        ]:
            with suppress(*_UNREADABLE):
                given |= {name: _value(tree, variables)} if name else _value(tree, variables)
    return {name: _hint(value) for name, value in given.items()}


def _hint(value: Any) -> Hint:
    if not isinstance(value, _Array):
        return Hint(_SOURCE, values=(value,) if literals.is_literal(value) else ())
    axes = tuple(n if n <= _LARGEST_FIXED else f"of {n}" for n in value.shape)
    types = {"b": MASKS, "i": (LABEL,)}.get(value.kind, ())
    return Hint(_SOURCE, types, axes=axes if all(value.shape) else None, is_array=True)


def _value(tree: ast.expr, variables: dict[str, Any]) -> Any:
    match tree:
        case ast.Name(name) if name in variables:
            return variables[name]
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item, variables) for item in items)
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            sides = [x for x in (_value(left, variables), _value(right, variables))]  # noqa: C416
            if shapes := [x.shape for x in sides if isinstance(x, _Array)]:
                kind = "b" if isinstance(tree, ast.Compare) else "f"
                return _Array(np.broadcast_shapes(*shapes), kind)
        case ast.Call():
            return _array(tree, variables)
    return literals.parse(ast.unparse(tree))


def _array(call: ast.Call, variables: dict[str, Any]) -> _Array:
    name, args = _called(call), []
    for tree in (*call.args, *(x.value for x in call.keywords if x.arg in ("size", "shape"))):
        with suppress(*_UNREADABLE):  # such as a random key
            args.append(_value(tree, variables))
    sizes = next((x for x in reversed(args) if isinstance(x, tuple)), tuple(args))
    words = ast.unparse(ast.Tuple([x.value for x in call.keywords if x.arg == "dtype"]))
    words += name.lower()
    kind = "b" if "bool" in words else "i" if "int" in words or "long" in words else ""
    if name in _LISTED:
        listed = np.array(args[0])
        return _Array(listed.shape, kind or listed.dtype.kind)
    if name in _FILLED or name == "randint":
        return _Array(tuple(map(int.__index__, sizes)), kind or "f")
    if name == "eye":
        return _Array((int.__index__(args[0]),) * 2)
    own: _Array = _value(call.func.value, variables)  # type: ignore[attr-defined]
    if name in ("view", "reshape", "expand") and min(sizes) > 0:
        return _Array(tuple(map(int.__index__, sizes)), own.kind)
    if name == "unsqueeze":
        return _Array(np.expand_dims(np.broadcast_to(0, own.shape), args[0]).shape, own.kind)
    if name == "repeat":
        padded = (1,) * (len(sizes) - len(own.shape)) + own.shape
        return _Array(
            tuple(a * int.__index__(b) for a, b in zip(padded, sizes, strict=True)), own.kind
        )
    return _Array(own.shape, kind or ("f" if name in ("float", "double") else own.kind))
