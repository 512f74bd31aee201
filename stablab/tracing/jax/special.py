"""Special functions of fixed orders. Their closed forms run on the truth's fast rungs."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

from stablab.graph import build as b
from stablab.graph import special
from stablab.graph.node import Node, apply
from stablab.tracing.refusal import Unsupported

MAX_ORDER = 200  # a closed form has about this many terms

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def _fixed(node: Node) -> Fraction | None:
    """The one exact number in a node, if plain arithmetic on constants gives it."""
    if node.op == "const":
        value = node.number
        return Fraction(value) if value is not None and math.isfinite(value) else None
    if node.op in ("cast", "reshape", "take", "view") and len(node.args) == 1:
        return _fixed(node.args[0])
    if node.op not in (*_ARITHMETIC, "div"):
        return None
    if (right := _fixed(node.args[1])) is None or (left := _fixed(node.args[0])) is None:
        return None
    if node.op == "div":
        return left / right if right else None
    return _ARITHMETIC[node.op](left, right)


def _whole(node: Node, least: int, what: str = "a fixed whole number") -> int:
    order = _fixed(node)
    if order is None or order.denominator != 1 or not least <= order <= MAX_ORDER:
        raise Unsupported(f"of an order that is not {what}")
    return int(order)


def closed_or(primitive: str, closed_form: Callable[..., Node]) -> Callable[..., Node]:
    def formula(*operands: Node) -> Node:
        try:
            return closed_form(*operands)
        except Unsupported:
            return apply(primitive, *operands)

    return formula


def expn(order: Node, x: Node) -> Node:
    return special.expn(_whole(order, 0), x)


def polygamma(order: Node, x: Node) -> Node:
    return apply("polygamma", x, order=_whole(order, 0))


def zeta(power: Node, x: Node) -> Node:
    order = _whole(power, 2) - 1
    factorial = math.prod(range(2, order + 1), start=b.number((-1) ** (order + 1), x))
    return apply("polygamma", x, order=order) / factorial


def upper_gamma(order: Node, x: Node) -> Node:
    """Q(a, x), by Q(a + 1, x) = Q(a, x) + xᵃe⁻ˣ/Γ(a + 1) from Q(0, x) = 0 or Q(½, x) = erfc √x."""
    steps, half = divmod(_whole(order * 2, 1, "a fixed multiple of ½"), 2)
    series = b.number(1 if steps else 0, x)
    for k in range(steps - 1, 0, -1):
        series = 1 + series * x / (k + half / 2)
    tail = series * b.exp(-x)
    if half:
        tail = apply("erfc", b.sqrt(x)) + tail * 2 * b.sqrt(x / b.pi(x))
    return b.where(x < 0, math.nan, b.where(apply("isinf", x), 0, tail))


def incomplete_beta(p: Node, q: Node, x: Node) -> Node:
    """I(p, q; x), which is a finite sum if `q` is whole; and by symmetry, if `p` is."""
    try:
        result = _beta_sum(p, _whole(q, 1), x)
    except Unsupported:
        result = 1 - _beta_sum(q, _whole(p, 1), 1 - x)
    return b.where((x < 0) | (x > 1) | (p <= 0) | (q <= 0), math.nan, result)


def _beta_sum(p: Node, terms: int, x: Node) -> Node:
    series = b.number(1, x)
    for k in range(terms - 1, 0, -1):
        series = 1 + series * (1 - x) * (p + (k - 1)) / k
    return x**p * series
