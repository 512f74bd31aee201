"""What rules share."""

from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Number
from typing import Any, TypeAlias

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph.node import Node, Operand, constant
from stablab.tracing.refusal import Unsupported

Rule: TypeAlias = Callable[..., Any]


def attempt(rule: Rule, *operands: Any, **settings: Any) -> Any:
    """A rule's results, or why it has none, in words that follow "cannot trace f at line".

    The real call accepted these arguments.
    """
    try:
        return rule(*operands, **settings)
    except Unsupported as error:
        return str(error)
    except (TypeError, ValueError, LookupError) as error:  # must not pass for the user's own
        return f"with these arguments ({type(error).__name__}: {error})"


def fused(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Rules of kernels that work in float32 inside when given half precision."""

    def wide(x: Any) -> Any:
        return b.widen(x) if isinstance(x, Node) else x

    def widened(rule: Rule) -> Rule:
        @wraps(rule)
        def run(*args: Any, **kwargs: Any) -> Any:
            return rule(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})

        return run

    return {name: widened(rule) for name, rule in rules.items()}


def is_number(x: Any, value: float) -> bool:
    return isinstance(x, Number) and x == value


def scaled(x: Node, factor: Operand | None) -> Node:
    return x if factor is None or is_number(factor, 1) else x * factor


def fixed(x: Operand, what: str) -> Array:
    """The values of an argument that decides the formula's structure."""
    node = x if isinstance(x, Node) else constant(x)
    if node.op != "const":
        raise Unsupported(f"because {what} is not a constant")
    return node.params["value"]
