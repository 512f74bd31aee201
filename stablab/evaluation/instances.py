"""Instances for targets such as `RMSNorm(8)._norm`: from literals, recorded calls, or a guess."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from stablab.errors import StablabError
from stablab.fenv import users_mode
from stablab.hints import annotations, examples, names
from stablab.inputs import literals
from stablab.inputs.calls import files
from stablab.inputs.calls.values import Attributes
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.frameworks import instance_of, without_dropout

_MOST_GUESSES = 24


@dataclass(frozen=True)
class Instance:
    """An object, with the text of the arguments that made it, if they are literals."""

    value: Any
    arguments: str | None
    source: str  # "flag" if the user wrote them, "recorded calls" or "guess"


def steps_of(name: str) -> list[tuple[str, str | None]]:
    """Each part of a dotted name, with the text of its arguments if it is called."""

    def steps(tree: ast.expr) -> list[tuple[str, str | None]]:
        match tree:
            case ast.Name(part):
                return [(part, None)]
            case ast.Attribute(owner, part):
                return [*steps(owner), (part, None)]
            case ast.Call(ast.Name() | ast.Attribute() as callee, args, keywords):
                *earlier, (part, _) = steps(callee)
                return [*earlier, (part, ", ".join(map(ast.unparse, [*args, *keywords])))]
        raise SyntaxError

    if "(" not in name:
        return [(part, None) for part in name.split(".")]
    try:
        return steps(ast.parse(name.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise StablabError(
            f"{name} is not a name, or an instance such as 'RMSNorm(8, eps=1e-5)'"
        ) from None


def is_needed(found: Any, method: str | None) -> bool:
    """Whether it is a class that must be instantiated for this method, or to be called."""
    if not isinstance(found, type) or inspect.ismethod(getattr(found, "apply", None)):
        return False
    if method is None:
        return hasattr(found, "forward") or inspect.isfunction(found.__call__)
    # A method that takes no `self` is static, though its author may not have said so.
    member = inspect.getattr_static(found, method, None)
    return inspect.isfunction(member) and "self" in inspect.signature(member).parameters


def create(
    maker: Any, arguments: str | None, method: str | None, calls: Path | None, label: str
) -> Instance:
    """An instance from these arguments; else as it was recorded; else from guessed ones."""
    if recorded := _recorded(maker, arguments, method, calls):
        return recorded
    failures = []
    for text in _guesses(maker) if arguments is None else [arguments]:
        try:
            made = _call(maker, text)
        except StablabError:
            raise
        except USER_EXCEPTIONS as error:
            failures.append(f"{label}({text}) raised {describe(error)}")
        else:
            return Instance(made, text, "guess" if text and arguments is None else "flag")
    if arguments is not None:
        raise StablabError(f"creating {failures[0]}")
    why = f"creating {failures[0]}" if failures else "its arguments cannot be guessed"
    raise StablabError(
        f"{label} is a class, and {why}. Give its arguments, as in "
        f"'{label}(8, eps=1e-5)', or use --calls"
    ).of_kind("constructor")


def _call(maker: Any, text: str) -> Any:
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError(text)
        args = [literals.parse(ast.unparse(x)) for x in call.args]
        keywords = {str(x.arg): literals.parse(ast.unparse(x.value)) for x in call.keywords}
    except (ValueError, SyntaxError, RecursionError):
        raise StablabError(
            f"the arguments of an instance must be Python literals, unlike ({text}). "
            "Create it in a file, and name it there"
        ) from None
    with users_mode():
        return instance_of(maker, *args, **keywords)


def _recorded(
    maker: Any, arguments: str | None, method: str | None, folder: Path | None
) -> Instance | None:
    if folder is None or not isinstance(maker, type):
        return None
    method = method or ("forward" if hasattr(maker, "forward") else "__call__")
    calls: list[files.Call] = []
    with suppress(TypeError, OSError):  # it has no file
        calls = files.read(folder, inspect.getfile(maker), f"{maker.__qualname__}.{method}")
    for call in (x for x in calls if arguments in (None, x.description.constructor)):
        text, state = call.description.constructor, call.description.instance
        with suppress(*USER_EXCEPTIONS):  # the class has changed since, or cannot be restored
            if text is not None:
                made = call.decoder.updated(_call(maker, text), state)
            elif isinstance(state, Attributes):
                made = call.decoder.instance(state, maker)
            else:
                continue
            return Instance(without_dropout(made), text, "recorded calls")
    return None


def _guesses(maker: Any) -> Iterator[str]:
    """Arguments to try: those of the docstring's example, then usual ones for their names."""
    try:
        parameters = inspect.signature(maker).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    required += [p for p in parameters if p.default is p.empty and p.kind is p.KEYWORD_ONLY]
    shown, annotated = examples.hints(maker, maker.__name__), annotations.hints(maker)
    choices = []
    for p in required:
        hints = (x.get(p.name) for x in (shown, annotated))
        values = [value for hint in hints if hint for value in hint.values]
        is_array = any(x[p.name].is_array for x in (shown, annotated) if p.name in x)
        if not is_array and (not values or (p.name not in shown and type(values[0]) is int)):
            values = [*names.sizes(p.name), *values]
        prefix = f"{p.name}=" if p.kind is p.KEYWORD_ONLY else ""
        choices.append([f"{prefix}{value!r}" for value in values])
    return islice(map(", ".join, product(*choices)), _MOST_GUESSES)
