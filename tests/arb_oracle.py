"""An independent interpreter of graphs, on Arb's balls. A ball that is not finite says nothing."""

import itertools
import operator
from contextlib import contextmanager
from functools import reduce

import numpy as np
from flint import acb, arb, ctx

from stablab.graph.node import toposort
from stablab.graph.primitives import Form

NAN = arb.nan()


@contextmanager
def precision(bits):
    before, ctx.prec = ctx.prec, bits
    try:
        yield
    finally:
        ctx.prec = before


def _test(yes, no):
    return True if yes else False if no else None


def _pow(x, p):
    if p.is_integer() and abs(p) < 2**20:
        return x ** int(p.unique_fmpz()) if x.is_finite() else NAN
    if x.is_zero():
        return x if p > 0 else NAN
    if x < 0 and p.is_integer():
        return (p * (-x).log()).exp() * (1 if (p / 2).is_integer() else -1)
    return (p * x.log()).exp()


def _round(x):
    if (2 * x).is_integer() and not x.is_integer():
        return 2 * (x / 2 + 0.5).floor()
    return (x + 0.5).floor()


def _lgamma(x):
    return x.lgamma() if x > 0 else (arb.pi() / abs(x.sin_pi())).log() - (1 - x).lgamma()


def _polygamma(x, order):
    if order == 0:
        return x.digamma()
    if not x > -200:
        return NAN
    before = max(int((1 - x).mid().floor().unique_fmpz()), 0) if x < 1 else 0
    total = sum((x + n) ** (-order - 1) for n in range(before))
    with precision(min(ctx.prec, 800)):
        total += acb(order + 1).zeta(x + before).real
    return total * arb.fac_ui(order) * (-1) ** (order + 1)


def _erfcx(x):
    return (x * x).hypgeom_u(0.5, 0.5) / arb.pi().sqrt() if x > 1e3 else (x * x).exp() * x.erfc()


def _log_ndtr(x):
    tail = (abs(x) / arb(2).sqrt()).erfc() / 2
    return tail.log() if x < 0 else (-tail).log1p()


def _logaddexp(p, q):
    top, other = (p, q) if p.mid() > q.mid() else (q, p)
    return top + (other - top).exp().log1p()


def _scaled_bessel(x, order):
    return abs(x).bessel_i(order, scaled=True) * (x.sgn() if order else 1)


def _besselj(x, order):
    return abs(x).bessel_j(order) * (-1 if x < 0 and order % 2 else 1)


def _positive(function):
    return lambda *xs, **order: function(*xs, **order) if all(x > 0 for x in xs) else NAN


def _dawsn(x):
    return arb.pi().sqrt() / 2 * (-x * x).exp() * x.erfi()


def _first_slope(function):
    """A central difference, whose own error is far below the radius that it is given."""

    def slope(a, *others):
        step = a * arb(2) ** (-ctx.prec // 3)
        quotient = (function(a + step, *others) - function(a - step, *others)) / (2 * step)
        return quotient * (1 + arb(0, 1) * arb(2) ** (-ctx.prec // 2))

    return slope


_gammainc = _positive(lambda a, x: x.gamma_lower(a, regularized=1))
_betainc = _positive(lambda a, b, x: x.beta_lower(a, b, regularized=1) if x <= 1 else NAN)
_zeta = _positive(lambda s, q: acb(s).zeta(q).real if s > 1 else NAN)


def _and(p, q):
    return _test(p is True and q is True, p is False or q is False)


def _not(p):
    return _test(p is False, p is True)


ELEMENTWISE = {
    **{op: getattr(operator, op) for op in ["add", "sub", "mul", "neg", "abs"]},
    **{op: getattr(arb, op) for op in ["sqrt", "rsqrt", "floor", "exp", "expm1", "log", "log1p"]},
    **{op: getattr(arb, op) for op in ["sin", "cos", "tan", "asin", "acos", "atan", "erfinv"]},
    **{op: getattr(arb, op) for op in ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]},
    "div": operator.truediv,
    "pow": _pow,
    "sign": arb.sgn,
    "square": lambda x: x * x,
    "cbrt": lambda x: x if x.is_zero() else abs(x).root(3) * x.sgn(),
    "hypot": lambda p, q: (p * p + q * q).sqrt(),
    "round": _round,
    "maximum": arb.max,
    "minimum": arb.min,
    "clip": lambda x, low, high: x.max(low).min(high),
    "exp2": lambda x: _pow(arb(2), x),
    "log2": lambda x: x.log_base(2),
    "log10": lambda x: x.log_base(10),
    "logaddexp": _logaddexp,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "softplus": lambda x: _logaddexp(x, arb(0)),
    "atan2": lambda y, x: arb.atan2(y, x) if y != 0 or x != 0 else NAN,
    "erf": arb.erf,
    "erfc": arb.erfc,
    "erfcx": _erfcx,
    "ndtri": lambda p: -arb(2).sqrt() * (2 * p).erfcinv(),
    "log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
    "polygamma": _polygamma,
    "i0e": lambda x: _scaled_bessel(x, 0),
    "i1e": lambda x: _scaled_bessel(x, 1),
    "besselj": _besselj,
    "bessely": _positive(lambda x, order: x.bessel_y(order)),
    "besselke": _positive(lambda x, order: x.bessel_k(order, scaled=True)),
    "airy": lambda x, order: x.airy()[order],
    "exp1": _positive(lambda x: x.expint(1)),
    "expi": _positive(arb.ei),
    "si": arb.si,
    "ci": _positive(arb.ci),
    "fresnels": arb.fresnel_s,
    "fresnelc": arb.fresnel_c,
    "dawsn": _dawsn,
    "spence": lambda x: acb(1 - x).polylog(2).real if x >= 0 else NAN,
    "gammainc": _gammainc,
    "gammaincc": _positive(lambda a, x: x.gamma_upper(a, regularized=1)),
    "betainc": _betainc,
    "zeta": _zeta,
    "gammainc_slope": _first_slope(_gammainc),
    "betainc_slope": _first_slope(_betainc),
    "zeta_slope": _first_slope(_zeta),
    "where": lambda test, p, q: NAN if test is None else p if test else q,
    "cast": lambda x: x,
    "detach": lambda x: x,
    "given": lambda x, other: x if other.is_finite() else NAN,
    "lt": lambda p, q: _test(p < q, p >= q),
    "le": lambda p, q: _test(p <= q, p > q),
    "eq": lambda p, q: _test(p == q, p != q),
    "isnan": lambda x: _test(False, x.is_finite()),
    "isinf": lambda x: _test(False, x.is_finite()),
    "and": _and,
    "or": lambda p, q: _not(_and(_not(p), _not(q))),
    "not": _not,
}


def _argsort(lane):
    order = sorted(range(len(lane)), key=lambda n: lane[n].mid())
    sure = all(lane[m] < lane[n] or lane[m] == lane[n] for m, n in itertools.pairwise(order))
    return order if sure and all(x.is_finite() for x in lane) else None


def _argmax(lane):
    top = max(range(len(lane)), key=lambda n: lane[n].mid())
    sure = all(n == top or x < lane[top] or x == lane[top] for n, x in enumerate(lane))
    return [arb(top) if sure and lane[top].is_finite() else NAN]


def _log_softmax(lane):
    return [-reduce(_logaddexp, [other - x for other in lane]) for x in lane]


def _in_order(lane, pick):
    order = _argsort(lane)
    return [NAN] * len(lane) if order is None else [pick(n) for n in order]


LANES = {
    "sum": lambda lane: [sum(lane)],
    "prod": lambda lane: [reduce(operator.mul, lane)],
    "max": lambda lane: [reduce(arb.max, lane)],
    "argmax": _argmax,
    "logsumexp": lambda lane: [reduce(_logaddexp, lane)],
    "cumsum": itertools.accumulate,
    "cumprod": lambda lane: itertools.accumulate(lane, operator.mul),
    "sort": lambda lane: _in_order(lane, lane.__getitem__),
    "argsort": lambda lane: _in_order(lane, arb),
    "softmax": lambda lane: [x.exp() for x in _log_softmax(lane)],
    "log_softmax": _log_softmax,
}


def each(function, *arrays):
    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def balls(values):
    values = np.asarray(values)
    return values if values.dtype == object else each(arb, values.astype(float))


def _node(node, args, inputs):
    if node.op == "input":
        return balls(inputs[node.params["name"]])
    if node.op == "const":
        value = node.params["value"]
        return value.astype(object) if value.dtype == bool else balls(value)
    if node.op in ("pi", "nothing"):
        return np.array(arb.pi() if node.op == "pi" else arb(0), object)
    if node.op == "reshape":
        return args[0].reshape(node.shape)
    if node.op == "take":
        return np.concatenate([x.ravel() for x in args])[node.params["index"]]
    if node.op == "view":
        axes = node.params["axes"]
        moved = args[0].transpose([axis for axis in axes if axis is not None])
        lengths = [1 if axis is None else args[0].shape[axis] for axis in axes]
        return np.broadcast_to(moved.reshape(lengths), node.shape)
    if node.op == "matmul":
        return (args[0][..., None] * args[1][:, None]).sum(axis=2)
    if node.op == "gather":
        places = each(lambda n: int(n.unique_fmpz()) if n.is_finite() else 0, args[1]).astype(int)
        picked = np.take_along_axis(args[0], places, node.params["axis"])
        return each(ELEMENTWISE["given"], picked, args[1])
    if node.op in LANES:
        lanes = np.moveaxis(args[0], node.params["axis"], -1)
        rows = [list(LANES[node.op](list(lane))) for lane in lanes.reshape(-1, lanes.shape[-1])]
        result = np.array(rows, object).reshape(*lanes.shape[:-1], -1)
        return np.moveaxis(result, -1, node.params["axis"])

    def one(*xs):
        # Arb bounds some functions of anything, as in sin(nan) = [-1, 1].
        if node.form is Form.MAP and node.op != "where" and not all(x.is_finite() for x in xs):
            return NAN
        return ELEMENTWISE[node.op](*xs, **node.params)

    return each(one, *args)


def _at_point(order, inputs):
    values = {}
    for node in order:
        values[node] = np.asarray(_node(node, [values[x] for x in node.args], inputs), object)
    return values[order[-1]]


def evaluate(output, batch, bits=2400):
    """The output's balls, batch axis first. A boolean is 0 or 1."""
    order = toposort([output])
    with precision(bits):
        points = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        result = np.stack([_at_point(order, point) for point in points])
    return each(lambda x: NAN if x is None else arb(int(x)) if isinstance(x, bool) else x, result)


def slopes(output, batch, name, cotangent, bits=1400):
    """Σ cotangent·output's derivatives by one-sided differences, to about 2^-(bits/3).

    Where the two sides disagree the ball is not finite.
    """
    result = np.empty(batch[name].shape, object)

    def total(values):
        y = evaluate(output, {**batch, name: values}, bits) * balls(cotangent)
        return y.reshape(len(y), -1).sum(axis=1)

    def between(left, right):
        slack = (1 + abs(left)) * arb(2) ** (-bits // 3)
        return left.union(right) + slack * arb(0, 1) if abs(left - right) < slack else NAN

    with precision(bits), np.errstate(all="ignore"):
        step, here = arb(2) ** (-bits // 2), total(balls(batch[name]))
        for place in np.ndindex(batch[name].shape[1:]):
            sides = []
            for signed in (-step, step):
                moved = balls(batch[name])
                moved[:, *place] += np.array(signed, object)
                sides.append((total(moved) - here) / np.array(signed, object))
            result[:, *place] = each(between, *sides)
    return result
