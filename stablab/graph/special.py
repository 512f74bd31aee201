"""The rarer special functions: their gradient rules, and the libraries' forms of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from stablab.graph import build as b
from stablab.graph.formulas import betaln, xlogy
from stablab.graph.node import Node, apply


def _neighbours(y: Node, x: Node, sign: int) -> tuple[Node, Node]:
    """A Bessel function at the orders below and above. Order −1 is `sign` times order 1."""
    order = y.params["order"]
    below, above = (apply(y.op, x, order=abs(n)) for n in (order - 1, order + 1))
    return below if order or sign > 0 else -below, above


def _oscillating_bessel(g: Node, y: Node, x: Node) -> Node:
    below, above = _neighbours(y, x, -1)
    return g * ((below - above) / 2)


def _scaled_besselk(g: Node, y: Node, x: Node) -> Node:
    below, above = _neighbours(y, x, 1)
    return g * (y - (below + above) / 2)


def _airy(g: Node, y: Node, x: Node) -> Node:
    return g * (x * apply("airy", x, order=0) if y.params["order"] else apply("airy", x, order=1))


def _over(top: Node, x: Node) -> Node:
    """A quotient that tends to 1 where `x` vanishes."""
    return b.where(b.eq(x, 0), 1, top / x)


def _gammainc(g: Node, y: Node, a: Node, x: Node) -> tuple[Node, Node]:
    density = b.exp(xlogy(a - 1, x) - x - apply("lgamma", a))
    return g * apply("gammainc_slope", a, x), g * density


def _betainc(g: Node, y: Node, p: Node, q: Node, x: Node) -> tuple[Node, Node, Node]:
    density = b.exp(xlogy(p - 1, x) + xlogy(q - 1, -x, "log1p") - betaln(p, q))
    slopes = apply("betainc_slope", p, q, x), -apply("betainc_slope", q, p, 1 - x)
    return g * slopes[0], g * slopes[1], g * density


def _unknown(g: Node, y: Node, *operands: Node) -> list[Node]:
    return [g * apply("unknown", y) for _ in operands]


GRADIENTS: dict[str, Callable[..., Any]] = {
    "besselj": _oscillating_bessel,
    "bessely": _oscillating_bessel,
    "besselke": _scaled_besselk,
    "airy": _airy,
    "exp1": lambda g, y, x: -g * (b.exp(-x) / x),
    "expi": lambda g, y, x: g * (b.exp(x) / x),
    "si": lambda g, y, x: g * _over(b.sin(x), x),
    "ci": lambda g, y, x: g * (b.cos(x) / x),
    "fresnels": lambda g, y, x: g * b.sin(b.pi(x) / 2 * b.square(x)),
    "fresnelc": lambda g, y, x: g * b.cos(b.pi(x) / 2 * b.square(x)),
    "dawsn": lambda g, y, x: g * (1 - 2 * x * y),
    "spence": lambda g, y, x: -g * _over(b.log(x), x - 1),
    "gammainc": _gammainc,
    "gammaincc": lambda g, *nodes: _gammainc(-g, *nodes),
    "betainc": _betainc,
    "zeta": lambda g, y, s, q: (g * apply("zeta_slope", s, q), -g * s * apply("zeta", s + 1, q)),
    **dict.fromkeys(["gammainc_slope", "betainc_slope", "zeta_slope", "unknown"], _unknown),
}


def besselk(x: Node, order: int) -> Node:
    return apply("besselke", x, order=order) * b.exp(-x)


def expi(x: Node) -> Node:
    return b.where(x < 0, -apply("exp1", -x), apply("expi", x))


def expn(order: int, x: Node) -> Node:
    """By n·Eₙ₊₁(x) = e⁻ˣ − x·Eₙ(x). It cancels for large x, which costs only precision."""
    if order == 0:
        return b.where(x < 0, math.nan, b.exp(-x) / x)
    value = apply("exp1", x)
    for n in range(1, order):
        product = x * value
        value = (b.exp(-x) - (b.where(b.eq(x, 0), 0, product) if n == 1 else product)) / n
    return value


def sici(x: Node) -> tuple[Node, Node]:
    """For negative x, the libraries give the real part of the cosine integral."""
    return apply("si", x), apply("ci", abs(x))


def fresnel(x: Node) -> tuple[Node, Node]:
    return apply("fresnels", x), apply("fresnelc", x)


# Under the names that SciPy gives them.
FORMULAS: dict[str, Callable[..., Node]] = {
    **{
        name: partial(apply, name)
        for name in ("exp1", "dawsn", "spence", "gammainc", "gammaincc", "betainc", "zeta")
    },
    **{f"j{n}": partial(apply, "besselj", order=n) for n in (0, 1)},
    **{f"y{n}": partial(apply, "bessely", order=n) for n in (0, 1)},
    **{f"k{n}e": partial(apply, "besselke", order=n) for n in (0, 1)},
    **{f"k{n}": partial(besselk, order=n) for n in (0, 1)},
    "expi": expi,
}
