"""Named rewrite rules, written as two Python expressions, and the matcher that applies them.

In a pattern a letter matches anything; but `c` only a positive constant (in `fix`, any Python
number), `n` only a whole constant, and `m` only what is one number along the axis that the rule's
reductions share. Commutative operations match in either order. A replacement may use `leads(a)`,
which is true at each lane's first largest element.
"""

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from stablab.graph.build import positions
from stablab.graph.node import REAL, Expression, Node, along, apply, constant
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, Trait

Pattern: TypeAlias = str | float | tuple[Any, ...]  # a variable, a number, or (op, *operands)
Bindings: TypeAlias = dict[str, Any]  # nodes by variable, and "axis"

OPERATORS: dict[type, str] = {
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
_COMMUTATIVE = {op for op, primitive in PRIMITIVES.items() if Trait.COMMUTES in primitive.traits}
_Built = TypeVar("_Built")


class Use(Flag):
    """Who applies a rule."""

    TRUTH = auto()
    FIX = auto()
    SEARCH = auto()  # a step of the general search in `fix`, too small to be offered alone


@dataclass(frozen=True)
class Rule:
    """A rewrite from one pattern to another. `when`, `near` and `folds` are for `fix` alone.

    `when` is where the two sides are equal. The printed code tests it, and keeps the left side
    elsewhere; a condition on a setting becomes an assumption instead. `near` is where the left side
    needs the rewrite, and is tested in place of `when` if rounding makes the right side worse
    elsewhere. For a sum it defaults to where the terms cancel.
    """

    name: str
    before: str
    after: str
    when: str = ""
    near: str = ""
    folds: bool = False  # other rules see the left side as the right, wherever it stands
    use: Use = Use.FIX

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
                return (OPERATORS[type(operator)], read(left), read(right))
            case ast.Call(ast.Name(op), operands):
                return (op, *map(read, operands))
        raise ValueError(f"not a pattern: {source}")

    return read(ast.parse(source, mode="eval").body)


def instantiate(
    pattern: Pattern,
    bound: Bindings,
    number: Callable[[float], _Built],
    operation: Callable[..., _Built],
) -> _Built:
    """Build a pattern from its leaves up, with `operation(op, *operands)` for each step."""
    if isinstance(pattern, str):
        return bound[pattern]
    if isinstance(pattern, float):
        return number(pattern)
    return operation(pattern[0], *(instantiate(x, bound, number, operation) for x in pattern[1:]))


def as_graph(
    pattern: Pattern, bound: Bindings, finish: Callable[[Node], Node] = lambda x: x
) -> Node:
    """Build a pattern as nodes, passing each new one through `finish`."""

    def operation(op: str, x: Node, *others: Node) -> Node:
        if op == "leads":
            places, first = positions(x, bound["axis"]), along("argmax", x, bound["axis"])
            return finish(apply("eq", finish(places), finish(first)))
        is_elementwise = PRIMITIVES[op].form in ELEMENTWISE
        return finish(apply(op, x, *others) if is_elementwise else along(op, x, bound["axis"]))

    return instantiate(pattern, bound, lambda value: finish(constant(value, REAL)), operation)


def matches(pattern: Pattern, node: Expression, bound: Bindings) -> Iterator[Bindings]:
    """Every way to extend `bound` so that the pattern is the node, whatever the conditions."""
    if isinstance(pattern, str):
        if bound.get(pattern, node) is node:
            yield {**bound, pattern: node}
    elif isinstance(pattern, float):
        if node.number == pattern:
            yield bound
    elif pattern[0] == node.op:
        if (axis := node.axis) is not None:
            if bound.get("axis", axis) != axis:
                return
            bound = {"axis": axis, **bound}
        yield from _match_all(pattern[1:], node.args, bound)
        if node.op in _COMMUTATIVE:
            yield from _match_all(pattern[1:], node.args[::-1], bound)


def _match_all(
    patterns: tuple[Pattern, ...], nodes: tuple[Expression, ...], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for partial in matches(patterns[0], nodes[0], bound):
        yield from _match_all(patterns[1:], nodes[1:], partial)


def _conditions_hold(bound: Bindings) -> bool:
    if "c" in bound and not 0 < (bound["c"].number or 0) < math.inf:
        return False
    if "m" in bound:
        axis, lane, offset = bound["axis"], bound["a"], bound["m"]
        return lane.ndim >= -axis and (offset.ndim < -axis or offset.shape[axis] == 1)
    return True
