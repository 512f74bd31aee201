"""Named rewrite rules, written as two Python expressions, and the matcher that applies them.

In a pattern `a` and `b` match anything, `c` a positive constant, and `m` anything that is one
number along the axis that the rule's reductions share. Symmetric operations match in
either order. A replacement may use `leads(a)`, which is true at each lane's first largest element.
"""

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from stablab.graph.build import positions
from stablab.graph.node import REAL, Node, along, apply, constant, scalar_value
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES

Pattern: TypeAlias = str | float | tuple[Any, ...]  # a variable, a number, or (op, *operands)
Bindings: TypeAlias = dict[str, Any]  # nodes by variable, and "axis"

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Eq: "eq",
    ast.BitOr: "or",
}
_COMMUTATIVE = {"add", "mul", "eq", "maximum", "minimum", "logaddexp"}


@dataclass(frozen=True)
class Rule:
    name: str
    before: str
    after: str

    @cached_property
    def pattern(self) -> tuple[Any, ...]:
        pattern = parse(self.before)
        assert isinstance(pattern, tuple)
        return pattern

    @cached_property
    def replacement(self) -> Pattern:
        return parse(self.after)

    def match(self, node: Node) -> Bindings | None:
        return next(filter(_conditions_hold, matches(self.pattern, node, {})), None)


def parse(source: str) -> Pattern:
    def read(tree: ast.expr) -> Pattern:
        match tree:
            case ast.Name(name):
                return name
            case ast.Constant(int() | float() as value):
                return float(value)
            case ast.UnaryOp(ast.USub(), operand):
                inner = read(operand)
                return -inner if isinstance(inner, float) else ("neg", inner)
            case ast.UnaryOp(ast.Invert(), operand):
                return ("not", read(operand))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return (_OPERATORS[type(operator)], read(left), read(right))
            case ast.Call(ast.Name(op), operands):
                return (op, *map(read, operands))
        raise ValueError(f"not a pattern: {source}")

    return read(ast.parse(source, mode="eval").body)


def instantiate(
    pattern: Pattern, bound: Bindings, finish: Callable[[Node], Node] = lambda node: node
) -> Node:
    """Build a pattern as nodes, passing each new one through `finish`."""
    if isinstance(pattern, str):
        return bound[pattern]
    if isinstance(pattern, float):
        return finish(constant(pattern, REAL))
    op, *operands = pattern
    args = [instantiate(operand, bound, finish) for operand in operands]
    if op == "leads":
        places, first = positions(args[0], bound["axis"]), along("argmax", args[0], bound["axis"])
        return finish(apply("eq", finish(places), finish(first)))
    if PRIMITIVES[op].form in ELEMENTWISE:
        return finish(apply(op, *args))
    return finish(along(op, args[0], bound["axis"]))


def matches(pattern: Pattern, node: Node, bound: Bindings) -> Iterator[Bindings]:
    """Every way to extend `bound` so that the pattern is the node, whatever the conditions."""
    if isinstance(pattern, str):
        if bound.get(pattern, node) is node:
            yield {**bound, pattern: node}
    elif isinstance(pattern, float):
        if scalar_value(node) == pattern:
            yield bound
    elif pattern[0] == node.op:
        if "axis" in node.params:
            if bound.get("axis", node.params["axis"]) != node.params["axis"]:
                return
            bound = {"axis": node.params["axis"], **bound}
        yield from _match_all(pattern[1:], node.args, bound)
        if node.op in _COMMUTATIVE:
            yield from _match_all(pattern[1:], node.args[::-1], bound)


def _match_all(
    patterns: tuple[Pattern, ...], nodes: tuple[Node, ...], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for partial in matches(patterns[0], nodes[0], bound):
        yield from _match_all(patterns[1:], nodes[1:], partial)


def _conditions_hold(bound: Bindings) -> bool:
    if "c" in bound and not 0 < (scalar_value(bound["c"]) or 0) < math.inf:
        return False
    if "m" in bound:
        axis, lane, offset = bound["axis"], bound["a"], bound["m"]
        return lane.ndim >= -axis and (offset.ndim < -axis or offset.shape[axis] == 1)
    return True
