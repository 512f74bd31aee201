"""What a function's names mean, from its module and from the calls of it that were seen."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from stablab.commands.fix.dialects import LIBRARIES, MODULES
from stablab.commands.fix.observing import Observed, is_array
from stablab.commands.fix.reading import Scope, dotted
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.source import names_in


def scope_of(
    tree: ast.FunctionDef | ast.Lambda, seen: Observed, framework: str, path: tuple[int | str, ...]
) -> Scope:
    """The scope of a function that has no helpers yet."""
    code, given = seen.code, {k: x for call in reversed(seen.calls) for k, x in call.items()}
    local = {*code.co_varnames, *code.co_cellvars}
    outer = {**seen.globals, **{k: given.get(k) for k in code.co_freevars}}
    libraries = {k: full for k, x in outer.items() if k not in local and (full := library_name(x))}
    for alias, module in MODULES.items():
        if module not in libraries.values():
            free = (x for x in (alias, f"{alias}_") if x not in {*outer, *local})
            libraries[next(free)] = module
    named = names_in(code) - local
    values = {k: x for k, x in outer.items() if k in named} | given
    arrays = {k for k in given if seen.is_array(k)}
    objects = {k for k, x in values.items() if k not in arrays and _is_object(x)}
    attributes = dict(
        _attributes(
            tree,
            {
                k: values[k]
                for k in objects
                if libraries.get(k, "").partition(".")[0] not in LIBRARIES
            },
        )
    )
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    numbers = {k: x for k, x in (values | attributes).items() if isinstance(x, int | float)}
    held = {k: x for k, x in (given | attributes).items() if is_array(x)}
    return Scope(
        framework,
        libraries,
        numbers={k: x for k, x in numbers.items() if k not in arrays},
        settings=frozenset({*parameters} - arrays - objects | attributes.keys() & numbers.keys()),
        taken=frozenset(outer),
        integers=frozenset(k for k, x in held.items() if "float" not in str(x.dtype)),
        helpers={},
        path=path,
        file=code.co_filename,
        objects=frozenset(objects),
        attributes=frozenset(attributes),
    )


def _is_object(value: Any) -> bool:
    """Whether it is neither an array nor a plain setting: `self`, say, or a list of arrays."""
    if type(value) in (list, tuple):
        return any(is_array(x) or _is_object(x) for x in value)
    return not (is_array(value) or isinstance(value, int | float | str | None))


def _attributes(tree: ast.AST, objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The numbers and arrays that the code reads from objects, under names such as `self.eps`."""
    names = (dotted(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute))
    for name in dict.fromkeys(filter(None, names)):
        root, *steps = name.split(".")
        with suppress(*USER_EXCEPTIONS):
            value = objects[root]
            for step in steps:
                value = None if is_array(value) else getattr(value, step)
            if is_array(value) or isinstance(value, int | float):
                yield name, value


def library_name(value: Any) -> str | None:
    """The full name of a module, or of a function of one of the array libraries."""
    if isinstance(value, ModuleType):
        return value.__name__
    home = getattr(value, "__module__", None) or type(value).__module__
    name = getattr(value, "__name__", None) if callable(value) else None
    for module in MODULES.values() if isinstance(name, str) else ():
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is value:
            home = module  # and not the private one that defines it
    known = isinstance(home, str) and home.partition(".")[0] in LIBRARIES
    return f"{home}.{name}" if known and isinstance(name, str) else None
