"""What a function's source shows of its parameters. It is read, and never run."""

import ast
import inspect
import re
import textwrap
from contextlib import suppress
from types import FunctionType
from typing import Any

from stablab.hints.hint import LABEL, REAL, Hint
from stablab.inputs.argument import MAX_AXES
from stablab.tracing.source import is_users

_SIDE = 4


class Body:
    """A function's source, parsed once. It is empty if there is none."""

    def __init__(self, function: Any) -> None:
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        try:
            self._nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))]
        except (OSError, TypeError, SyntaxError, RecursionError):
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

    def asserted(self) -> dict[str, Hint]:
        """The ranks and the integers that Chex's assertions ask for."""
        expected = self._expected("assert_rank").items()
        ranks = {k: x for k, x in expected if isinstance(x, int) and x <= MAX_AXES}
        integers = [k for k, x in self._expected("assert_type").items() if x == "int"]
        # A rank does not say which axes go together, so all have one size.
        side = "n" if max(ranks.values(), default=0) < 2 else _SIDE
        return {
            name: Hint(
                "use",
                (LABEL, REAL) if name in integers else (),
                axes=(side,) * ranks[name] if name in ranks else None,
            )
            for name in (*ranks, *integers)
        }

    def _expected(self, assertion: str) -> dict[str, Any]:
        """For each name in a call such as `assertion([a, b], [1, 2])`, what is expected of it."""
        found: dict[str, Any] = {}
        for node in self._nodes:
            match node:
                case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [given, wanted]):
                    values = _items(given) if name == assertion else []
                    each = _items(wanted) * len(values)
                    pairs = zip(values, each, strict=False)
                    found |= {x.id: _choice(y) for x, y in pairs if isinstance(x, ast.Name)}
        return found


def _items(tree: ast.expr) -> list[ast.expr]:
    return tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]


def _choice(tree: ast.expr) -> Any:
    """A constant, a name, or the first of a set of them."""
    match tree:
        case ast.Set([first, *_]):
            return _choice(first)
        case ast.Constant(value) | ast.Name(value):
            return value
    return None
