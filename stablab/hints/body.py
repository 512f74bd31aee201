"""What a function's source shows of its parameters. It is read, and never run."""

import ast
import inspect
import re
import textwrap
from typing import Any


class Body:
    """A function's source, parsed once. It is empty if there is none."""

    def __init__(self, function: Any) -> None:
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
