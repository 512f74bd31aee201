"""SciPy's special functions."""

import math
from functools import partial
from typing import Any

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import special
from stablab.graph.build import Axes
from stablab.graph.node import Node, along, apply
from stablab.tracing.numpy.dispatch import handles, rule
from stablab.tracing.numpy.elementwise import Formula, primitives, ufunc_handler, wide
from stablab.tracing.numpy.values import known, lift


def _relative_entropy(x: Node, y: Node) -> Node:
    inside = (x > 0) & (y > 0)
    p, q = b.where(inside, x, 1), b.where(inside, y, 1)
    return b.where(inside, p * b.log(p / q), b.where(b.eq(x, 0) & (y >= 0), 0.0, math.inf))


def _away_from_zero(x: Node, formula: Formula, at_zero: Any) -> Node:
    zero = b.eq(x, 0)
    return b.where(zero, at_zero, formula(b.where(zero, 1, x)))


_PRIMITIVES = primitives(
    "erf erfc erfcx erfinv ndtri log_ndtr i0e i1e expm1 log1p exp2 cbrt softplus",
    expit="sigmoid",
    gammaln="lgamma",
)
_FORMULAS: dict[str, Formula] = {
    **{name: formula for name, formula in special.FORMULAS.items() if name != "zeta"},
    "log_expit": lambda x: -b.softplus(-x),
    "logit": f.logit,
    "ndtr": f.ndtr,
    "erfcinv": lambda x: -apply("ndtri", x / 2) / b.sqrt(b.number(2, x)),
    "gamma": f.gamma,
    "loggamma": lambda x: apply("given", apply("lgamma", x), b.log(x)),
    "psi": lambda x: apply("polygamma", x, order=0),
    "betaln": f.betaln,
    "beta": lambda x, y: (
        b.exp(f.betaln(x, y)) * math.prod(b.sign(f.gamma(v)) for v in (x, y, x + y))
    ),
    "xlogy": f.xlogy,
    "xlog1py": lambda x, y: f.xlogy(x, y, "log1p"),
    "entr": lambda x: b.where(x < 0, -math.inf, -f.xlogy(x, x)),
    "rel_entr": _relative_entropy,
    "kl_div": lambda x, y: _relative_entropy(x, y) - x + y,
    "i0": lambda x: f.bessel(x, 0),
    "i1": lambda x: f.bessel(x, 1),
    "exp10": lambda x: b.number(10, x) ** x,
    "cosm1": lambda x: -2 * b.square(b.sin(x / 2)),
    "exprel": lambda x: _away_from_zero(x, lambda v: b.expm1(v) / v, 1 + x / 2),
    "huber": lambda d, r: b.where(abs(r) <= d, b.square(r) / 2, d * (abs(r) - d / 2)),
}


for _name, _formula in _PRIMITIVES.items():
    handles(_name, "scipy.special.")(ufunc_handler(_formula))
for _name, _formula in _FORMULAS.items():
    handles(_name, "scipy.special.")(ufunc_handler(wide(_formula)))


@rule("polygamma", "scipy.special.")
def _polygamma(dtype: Any, n: Any, x: Any) -> Node:
    return apply("polygamma", lift(x, dtype), order=int(known(n)))


@rule("logsumexp", "scipy.special.")
def _logsumexp(
    result: Any, a: Any, axis: Axes = None, keepdims: bool = False, **options: Any
) -> Any:
    x, weights = lift(a, result), options.pop("b", None)
    signed = options.pop("return_sign", False)
    if weights is None:
        size = b.reduce("logsumexp", x, axis, keepdims)
        return (size, b.number(1, x)) if signed else size
    w = lift(weights, result)
    # Any shift is right. SciPy's passes over terms of no weight, which must then not overflow.
    weighty = b.where(b.eq(w, 0), -math.inf, x)
    top = apply("detach", b.reduce("max", weighty, axis, keepdims=True))
    x = b.where(b.eq(w, 0) & (x > top), top, x)
    total = b.reduce("sum", w * b.exp(x - top), axis, keepdims)
    size = b.log(abs(total) if signed else total) + b.reshape(top, total.shape)
    return (size, b.sign(total)) if signed else size


def _normalised(op: str, result: Any, x: Any, axis: Axes = None) -> Node:
    node = lift(x, result)
    axes = b.axes_of(node, axis)
    if len(axes) == 1:
        return along(op, node, axes[0])
    ends = range(-len(axes), 0)
    moved = b.moveaxis(node, axes, ends)
    lanes = b.reshape(moved, (*moved.shape[: node.ndim - len(axes)], f.count(node, axes)))
    return b.moveaxis(b.reshape(along(op, lanes), moved.shape), ends, axes)


for _name in ("softmax", "log_softmax"):
    rule(_name, "scipy.special.")(partial(_normalised, _name))
