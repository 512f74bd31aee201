"""SciPy's special functions."""

import math
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import special
from stablab.graph.build import Axes
from stablab.graph.node import REAL, Node, along, apply
from stablab.tracing import conventions
from stablab.tracing.numpy.dispatch import Function, by_rule, handles, rule
from stablab.tracing.numpy.elementwise import Formula, primitives, ufunc_handler, wide
from stablab.tracing.numpy.masks import on_selections, selection_of
from stablab.tracing.numpy.values import known, lift, pack
from stablab.tracing.refusal import Unsupported


def relative_entropy(x: Node, y: Node) -> Node:
    inside = (x > 0) & (y > 0)
    p, q = b.where(inside, x, 1), b.where(inside, y, 1)
    return b.where(inside, p * b.log(p / q), b.where(b.eq(x, 0) & (y >= 0), 0.0, math.inf))


def _kl_div(x: Node, y: Node) -> Node:
    entropy = relative_entropy(x, y)
    return b.where((x < 0) | (y < 0), entropy, entropy - x + y)


def gamma(x: Node) -> Node:
    """The gamma function, which has no value at the negative integers."""
    return conventions.only_where((x >= 0) | (b.floor(x) < x), f.gamma(x))


def _beta(x: Node, y: Node) -> Node:
    signs = b.sign(gamma(x)) * b.sign(gamma(y)) * b.sign(f.gamma(x + y))
    return b.exp(f.betaln(x, y)) * signs


def _poch(z: Node, m: Node) -> Node:
    signs = b.sign(gamma(z + m)) * b.sign(gamma(z))
    return b.exp(apply("lgamma", z + m) - apply("lgamma", z)) * signs


def _rgamma(x: Node) -> Node:
    pole = (x <= 0) & b.eq(b.floor(x), x)
    return b.where(pole, 0, 1 / f.gamma(b.where(pole, 1, x)))


def _binom(n: Node, k: Node) -> Node:
    return gamma(n + 1) * _rgamma(k + 1) * _rgamma(n - k + 1)


def _divided_by_power(formula: Formula, x: Node, power: Node) -> Node:
    """formula(power·x) / power, which is x where the power is 0."""
    zero = b.eq(power, 0)
    safe = b.where(zero, 1, power)
    return b.where(zero, x, formula(safe * b.where(zero, 0, x)) / safe)


def _pseudo_huber(delta: Node, r: Node) -> Node:
    zero = b.eq(delta, 0)
    loss = delta * b.square(r) / (apply("hypot", b.where(zero, 1, delta), r) + delta)
    return b.where(delta < 0, math.inf, loss)


def _exprel(x: Node) -> Node:
    zero = b.eq(x, 0)
    safe = b.where(zero, 1, x)
    return b.where(zero, 1 + x / 2, b.where(x < math.inf, b.expm1(safe) / safe, x))


def _huber(delta: Node, r: Node) -> Node:
    loss = b.where(abs(r) <= delta, b.square(r) / 2, delta * (abs(r) - delta / 2))
    return b.where(delta < 0, math.inf, loss)


_PRIMITIVES = primitives(
    "erf erfc erfcx erfinv ndtri log_ndtr i0e i1e expm1 log1p exp2 cbrt softplus",
    expit="sigmoid",
    gammaln="lgamma",
)
_FORMULAS: dict[str, Formula] = {
    **{name: formula for name, formula in special.FORMULAS.items() if name != "zeta"},
    "log_expit": lambda x: -b.softplus(-x),
    "logit": conventions.logit,
    "ndtr": f.ndtr,
    "erfcinv": lambda x: -apply("ndtri", x / 2) / b.sqrt(b.number(2, x)),
    "gamma": gamma,
    "loggamma": lambda x: conventions.only_where(x >= 0, apply("lgamma", x)),
    "psi": lambda x: apply("polygamma", x, order=0),
    "betaln": f.betaln,
    "beta": _beta,
    "xlogy": conventions.xlogy,
    "xlog1py": partial(conventions.xlogy, logarithm="log1p"),
    "entr": f.entr,
    "rel_entr": relative_entropy,
    "kl_div": _kl_div,
    "i0": lambda x: f.bessel(x, 0),
    "i1": lambda x: f.bessel(x, 1),
    "exp10": lambda x: b.number(10, x) ** x,
    "cosm1": lambda x: -2 * b.square(b.sin(x / 2)),
    "exprel": _exprel,
    "huber": _huber,
    "pseudo_huber": _pseudo_huber,
    "poch": _poch,
    "rgamma": _rgamma,
    "gammasgn": lambda x: b.sign(gamma(x)),
    "binom": _binom,
    "powm1": lambda x, y: b.where(x > 0, b.expm1(y * b.log(b.where(x > 0, x, 1))), x**y - 1),
    "boxcox": lambda x, power: _divided_by_power(b.expm1, b.log(x), power),
    "boxcox1p": lambda x, power: _divided_by_power(b.expm1, b.log1p(x), power),
    "inv_boxcox": lambda y, power: b.exp(_divided_by_power(b.log1p, y, power)),
    "inv_boxcox1p": lambda y, power: b.expm1(_divided_by_power(b.log1p, y, power)),
}


for _name, _formula in _PRIMITIVES.items():
    handles(_name, "scipy.special.")(ufunc_handler(_formula))
for _name, _formula in _FORMULAS.items():
    handles(_name, "scipy.special.")(ufunc_handler(wide(_formula)))


@rule("zeta", "scipy.special.")
def _zeta(dtype: Any, x: Any, q: Any = None) -> Node:
    s = lift(x, REAL)
    if q is None and not np.all(pack(x) > 1):
        raise Unsupported("of 1 or less")
    return apply("zeta", s, lift(1 if q is None else q, REAL))


@rule("polygamma", "scipy.special.")
def _polygamma(dtype: Any, n: Any, x: Any) -> Node:
    order = known(n)
    if int(order) != order or order < 0:
        raise Unsupported(f"of order {order}")
    return apply("polygamma", lift(x, dtype), order=int(order))


def on_listed_selections(handler: Function) -> Function:
    """A reduction across a list of selections is elementwise, so it keeps them lazy."""

    def reducing(function: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            type(a) not in (list, tuple)
            or args
            or kwargs != {"axis": 0}
            or not all(map(selection_of, a))
        ):
            return handler(function, a, *args, **kwargs)
        return on_selections(lambda _, *items: handler(function, items, axis=0))(function, *a)

    return reducing


@handles("logsumexp", "scipy.special.")
@on_listed_selections
@by_rule
def _logsumexp(
    result: Any,
    a: Any,
    axis: Axes = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    weights = None if b is None else lift(b, result)
    size, sign = _log_total(lift(a, result), weights, axis, keepdims, return_sign)
    return (size, sign) if return_sign else size


def _log_total(
    x: Node, w: Node | None, axis: Axes, keepdims: bool, signed: bool
) -> tuple[Node, Node]:
    if w is None:
        size = b.reduce("logsumexp", x, axis, keepdims)
        return size, b.cast(size > -math.inf, x.dtype)
    # Any shift is right. SciPy's passes over terms of no weight, which must then not overflow.
    weighty = b.where(b.eq(w, 0), -math.inf, x)
    top = apply("detach", b.reduce("max", weighty, axis, keepdims=True))
    top = b.where(apply("isinf", top), 0, top)
    x = b.where(b.eq(w, 0) & (apply("isnan", x) | (x > top)), top, x)
    total = b.reduce("sum", w * b.exp(x - top), axis, keepdims)
    return b.log(abs(total) if signed else total) + b.reshape(top, total.shape), b.sign(total)


def _normalised(op: str, result: Any, x: Any, axis: Axes = None) -> Node:
    node = lift(x, result)
    axes = b.axes_of(node, axis)
    if len(axes) == 1:
        return along(op, node, axes[0])
    shape = (*b.reduced_shape(node, axes), *(node.shape[i] for i in axes))
    return b.moveaxis(
        b.reshape(along(op, b.as_lanes(node, axes)), shape), range(-len(axes), 0), axes
    )


for _name in ("softmax", "log_softmax"):
    rule(_name, "scipy.special.")(partial(_normalised, _name))
