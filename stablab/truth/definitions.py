"""Every primitive outside a rung's core, defined by ones inside it.

The forms do not cancel, so that enclosures stay narrow. Where one branches, both branches hold
at the border, so an undecided test costs nothing. They are expanded after differentiation.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

from stablab.graph import build as b
from stablab.graph.build import (
    eq,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    number,
    sqrt,
    square,
    where,
)
from stablab.graph.node import Node, along, apply, constant
from stablab.truth import factorisations

_MAX_PRODUCT_POWER = 1024


def _whole_power(x: Node, n: int) -> Node:
    if n < 0:
        return 1 / _whole_power(x, -n)
    if n <= 1:
        return x if n else 1 + apply("clip", x, 0, 0)  # undefined only where x is
    squared = square(_whole_power(x, n // 2))
    return squared * x if n % 2 else squared


def _through_logs(x: Node, power: Node) -> Node:
    return exp(power * log(x))


def _through_core(x: Node, power: Node) -> Node:
    """A rung's own power takes a positive real base and a real exponent."""
    plain = (x > 0) & ~apply("isinf", x) & ~apply("isinf", power)
    core = apply("pow", where(plain, x, 1), power, core=True)
    return where(plain, core, _through_logs(where(plain, 1, x), power))


def _pow(x: Node, power: Node, of_size: Callable[[Node, Node], Node] = _through_logs) -> Node:
    fixed = power.number
    if fixed is not None and abs(fixed) <= _MAX_PRODUCT_POWER:
        if fixed.is_integer():
            return _whole_power(x, int(fixed))
        if (2 * fixed).is_integer():
            return _whole_power(sqrt(x), int(2 * fixed))
        return of_size(x, power)
    size = of_size(abs(x), power)
    signed = where(eq(floor(power / 2) * 2, power), size, -size)
    of_negative = where(eq(floor(power), power), signed, float("nan"))
    general = where(eq(power, 1), x, where(x < 0, of_negative, size))
    return where(eq(power, 0), _whole_power(x, 0), general)


def _odd(x: Node, of_size: Node) -> Node:
    return where(x < 0, -of_size, of_size)


def _round(x: Node) -> Node:
    # Not from floor(x), which an enclosure of a whole number leaves open.
    up = floor(x + 0.5)
    odd = floor(up / 2) * 2 < up
    return where(odd & eq(x + 0.5, up), up - 1, up)


def _asinh(x: Node) -> Node:
    size = log1p(abs(x) + square(x) / (1 + sqrt(1 + square(x))))
    return where(apply("isinf", x), x, _odd(x, size))


def _erfcx(x: Node) -> Node:
    return where(x < math.inf, exp(square(x)) * apply("erfc", x), 0)


def _atan2(y: Node, x: Node) -> Node:
    slope = y / (apply("hypot", x, y) + abs(x))
    turn = 2 * apply("atan", where(apply("isinf", y), apply("given", b.sign(y), x), slope))
    return where(x < 0, where(y < 0, -b.pi(x), b.pi(x)) - turn, turn)


def _log2(x: Node) -> Node:
    return log(x) / log(number(2, x))


def _log_ndtr(x: Node) -> Node:
    tail = apply("erfc", abs(x) / sqrt(number(2, x))) / 2
    return where(x < 0, log(tail), log1p(-tail))


def _reflected(x: Node) -> tuple[Node, Node]:
    """An argument above zero for the gamma functions, and π times x's distance to an integer."""
    return where(x > 0, x, 1 - x), b.pi(x) * (x - floor(x + 0.5))


def _lgamma(x: Node) -> Node:
    positive, angle = _reflected(x)
    value = apply("lgamma", positive, core=True)
    return where(x > 0, value, log(b.pi(x)) - log(abs(b.sin(angle))) - value)


def _integer(n: int, like: Node) -> Node:
    """Exactly, however long it is."""
    high, low = divmod(n, 2**52)
    return number(n, like) if abs(n) < 2**53 else _integer(high, like) * 2**52 + low


def _polygamma(x: Node, order: int) -> Node:
    positive, angle = _reflected(x)
    value = apply("polygamma", positive, order=order, core=True)
    # The derivatives of cot are polynomials in cot: P′(c)·(−1 − c²) follows P(c).
    coefficients = [0, 1]
    for _ in range(order):
        slope = [n * c for n, c in enumerate(coefficients)][1:]
        coefficients = [-p - q for p, q in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    cot = b.cos(angle) / b.sin(angle)
    poles = number(0, x)
    for coefficient in reversed(coefficients):
        poles = poles * cot + _integer(coefficient, x)
    return where(x > 0, value, (-1) ** order * value - b.pi(x) ** (order + 1) * poles)


def _parameter(a: Node, above: float = 0) -> Node:
    return (a > above) & (a < math.inf)


def _incomplete_gamma(op: str, at_infinity: float, a: Node, x: Node) -> Node:
    value = where(apply("isinf", x), at_infinity, apply(op, a, x, core=True))
    return where(_parameter(a) & (x >= 0), value, math.nan)


def _incomplete_beta(op: str, p: Node, q: Node, x: Node) -> Node:
    inside = _parameter(p) & _parameter(q) & (x >= 0) & (x <= 1)
    return where(inside, apply(op, p, q, x, core=True), math.nan)


def _zeta(op: str, s: Node, q: Node) -> Node:
    """With a whole `s` the sum exists between its poles below 0 too, but is not worked out."""
    between_poles = eq(floor(s), s) & (floor(q) < q)
    others = where(between_poles, apply("unknown", q), math.nan)
    return where(
        _parameter(s, 1), where(_parameter(q), apply(op, s, q, core=True), others), math.nan
    )


_WITH_PARAMETERS: dict[str, Callable[..., Node]] = {
    **{
        op: partial(_incomplete_gamma, op, limit)
        for op, limit in [("gammainc", 1), ("gammaincc", 0), ("gammainc_slope", 0)]
    },
    **{op: partial(_incomplete_beta, op) for op in ("betainc", "betainc_slope")},
    **{op: partial(_zeta, op) for op in ("zeta", "zeta_slope")},
}


def _around_pivot(x: Node, axis: int) -> tuple[Node, Node, Node]:
    """A largest element; each element's gap to it; and the others' exponentials of that, summed."""
    pivot = along("pivot", x, axis)
    top, is_top = b.gather(x, pivot, axis), eq(b.positions(x, axis), pivot)
    gaps = where(is_top, apply("given", 0, top), x - top)
    return top, gaps, along("sum", where(is_top, 0, exp(gaps)), axis)


def _logsumexp(x: Node, axis: int) -> Node:
    top, _, rest = _around_pivot(x, axis)
    return where(apply("isinf", top), top, top + log1p(rest))


def _softmax(x: Node, axis: int) -> Node:
    _, gaps, rest = _around_pivot(x, axis)
    return exp(gaps) * (1 / (1 + rest))


def _log_softmax(x: Node, axis: int) -> Node:
    _, gaps, rest = _around_pivot(x, axis)
    return gaps - log1p(rest)


def _logaddexp(p: Node, q: Node) -> Node:
    top = maximum(p, q)
    return where(apply("isinf", top), top, top + log1p(exp(-abs(p - q))))


DEFINITIONS: dict[str, Callable[..., Node]] = {
    "pow": _pow,
    "sign": lambda x: where(x < 0, -1.0, where(x > 0, 1.0, 0.0)),
    "rsqrt": lambda x: 1 / sqrt(x),
    "cbrt": lambda x: _odd(x, exp(log(abs(x)) / 3)),
    "hypot": lambda p, q: sqrt(square(p) + square(q)),
    "round": _round,
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "exp2": lambda x: exp(x * log(number(2, x))),
    "log2": _log2,
    "log10": lambda x: log(x) / log(number(10, x)),
    "logaddexp": _logaddexp,
    "sigmoid": lambda x: exp(minimum(x, 0)) / (1 + exp(-abs(x))),
    "softplus": lambda x: maximum(x, 0) + log1p(exp(-abs(x))),
    "tan": lambda x: b.sin(x) / b.cos(x),
    "asin": lambda x: 2 * apply("atan", x / (1 + sqrt(1 - x) * sqrt(1 + x))),
    "acos": lambda x: 4 * apply("atan", sqrt(1 - x) / (sqrt(number(2, x)) + sqrt(1 + x))),
    "atan2": _atan2,
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "tanh": lambda x: _odd(x, -expm1(-2 * abs(x)) / (2 + expm1(-2 * abs(x)))),
    "asinh": _asinh,
    "acosh": lambda x: log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1)),
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "erfcx": _erfcx,
    "erfinv": lambda x: apply("ndtri", (1 + x) / 2) / sqrt(number(2, x)),
    "log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
    "polygamma": _polygamma,
    **_WITH_PARAMETERS,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    **factorisations.DEFINITIONS,
}


def _top(x: Node, axis: int) -> Node:
    return b.gather(x, along("pivot", x, axis), axis)


def _plain_logsumexp(x: Node, axis: int) -> Node:
    top = _top(x, axis)
    return where(apply("isinf", top), top, top + log(along("sum", exp(x - top), axis)))


def _plain_softmax(x: Node, axis: int) -> Node:
    masks = [n for n in (1, 2) if x.op == "where" and x.args[n].number == -math.inf]
    scores = b.broadcast_to(x.args[3 - masks[0]], x.shape) if masks else x
    weights = exp(scores - _top(scores, axis))
    if masks:  # which then make no infinities
        weights = where(x.args[0], *(0 if n == masks[0] else weights for n in (1, 2)))
    return weights * (1 / along("sum", weights, axis))


def _plain_log_softmax(x: Node, axis: int) -> Node:
    gaps = x - _top(x, axis)
    return gaps - log(along("sum", exp(gaps), axis))


# The textbook's forms. They take fewer steps; but a result near zero loses its digits, and one
# may be undefined where the primitive has a value.
PLAIN: dict[str, Callable[..., Node]] = {
    "nothing": lambda: constant(0.0),
    "logsumexp": _plain_logsumexp,
    "softmax": _plain_softmax,
    "log_softmax": _plain_log_softmax,
}
# Definitions that bring an argument into the domain of the core primitive of the same name.
_ALWAYS = {"lgamma", "polygamma", *_WITH_PARAMETERS}


def define(node: Node, native: Collection[str], plain: bool = False) -> Node | None:
    """The node's definition, or None if a rung with these `native` functions evaluates it."""
    if plain and node.op in PLAIN:
        return PLAIN[node.op](*node.args, **node.params)
    if node.op not in DEFINITIONS or node.params.get("core"):
        return None
    if node.op == "pow" and node.op in native:
        return _pow(node.args[0], node.args[1], _through_core)
    if node.op in native and node.op not in _ALWAYS:
        return None
    return DEFINITIONS[node.op](*node.args, **node.params)
