"""What a function's source shows of its parameters. It is read, and never run."""

import ast
import inspect
import re
import textwrap
from contextlib import suppress
from types import FunctionType
from typing import Any

from stablab.tracing.source import is_users


class Body:
    """A function's source, parsed once. It is empty if there is none."""

    def __init__(self, function: Any) -> None:
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        try:
            self._nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))]
        except (OSError, TypeError, SyntaxError):
            self._nodes = []

    def keys_used(self, parameter: str) -> tuple[str, ...]:
        """The keys by which it reads a parameter, if it reads it as a dict."""
        keys, is_table = [], False
        for node in self._nodes:
            match node:
                case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if name == parameter:
                    keys.append(key)
                case ast.Call(ast.Attribute(ast.Name(name), "values" | "items" | "keys")):
                    is_table |= name == parameter
        plain = [key for key in dict.fromkeys(keys) if re.fullmatch(r"[^\W\d][\w./-]*", key)]
        return tuple(plain or (("a", "b") if is_table else ()))

    def receiver_of(self, parameter: str) -> tuple[FunctionType, str] | None:
        """The function that a parameter is only passed to, and its name there."""
        uses = [x for x in self._nodes if isinstance(x, ast.Name) and x.id == parameter]
        for call in (x for x in self._nodes if isinstance(x, ast.Call) and len(uses) == 1):
            callee = self._value_of(call.func)
            if not (isinstance(callee, FunctionType) and is_users(callee.__code__.co_filename)):
                continue
            if not any(isinstance(x, ast.Starred) for x in call.args):
                with suppress(TypeError):  # it does not take these arguments
                    keywords = {x.arg: x.value for x in call.keywords if x.arg}
                    given = inspect.signature(callee).bind_partial(*call.args, **keywords).arguments
                    if name := next((k for k, x in given.items() if x is uses[0]), None):
                        return callee, name
        return None

    def _value_of(self, tree: ast.expr) -> Any:
        """What a global name, or a module's attribute, stands for; without its decorators."""
        value = None
        match tree:
            case ast.Name(name):
                value = self._globals.get(name)
            case ast.Attribute(owner, name) if inspect.ismodule(module := self._value_of(owner)):
                value = vars(module).get(name)
        return inspect.unwrap(value) if isinstance(value, FunctionType) else value
