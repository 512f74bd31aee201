"""Reverse-mode gradients, as more nodes of the same graph.

A rule maps the cotangent `g`, the node `y` and its operands to one cotangent for each operand.
`AUTOGRAD` holds the formulas that PyTorch evaluates. `EXACT` replaces those that cancel, divide
by zero or average over ties, and is what the truth differentiates with.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import TypeAlias

import numpy as np

from stablab.formats import Shape
from stablab.graph import build as b
from stablab.graph import linalg_gradients, sorting, special
from stablab.graph.build import cos, eq, exp, log, number, sigmoid, sin, sqrt, square, where
from stablab.graph.indexing import senders, wrapped
from stablab.graph.node import LARGE, Node, along, apply, as_number, stamp, toposort

GradientRule: TypeAlias = Callable[..., Node | Sequence[Node | None] | None]

rsqrt = partial(apply, "rsqrt")


def _only(taken: Node, g: Node) -> Node:
    return where(taken, g, b.nothing(g))


def _pow(g: Node, y: Node, x: Node, power: Node) -> tuple[Node, Node]:
    fixed = power.number
    less_one = power - 1
    if fixed is not None and np.isfinite(fixed) and Fraction(fixed - 1) == Fraction(fixed) - 1:
        less_one = number(fixed - 1, y)
    to_base = _flattened(y, x, g * (power * x**less_one))
    return (
        to_base if fixed else _only(~eq(power, 0), to_base),
        _only(~(eq(x, 0) & (power >= 0)), g * (y * log(x))),
    )


def _flattened(y: Node, size: Node, slope: Node) -> Node:
    """Inside a norm, PyTorch gives 0 for the infinite slope of a root at zero.

    The truth does not: `Simplifier` drops the mark.
    """
    return _only(size > 0, slope) if y.params.get("flat_at_zero") else slope


def _shared_at_ties(g: Node, loser: Node, winner: Node) -> tuple[Node, Node]:
    share = where(eq(loser, winner), g / 2, g)
    return _only(loser <= winner, share), _only(winner <= loser, share)


def _either(first: Node, g: Node) -> tuple[Node, Node]:
    return _only(first, g), where(first, b.nothing(g), g)


def _clip(g: Node, y: Node, x: Node, low: Node, high: Node) -> tuple[Node, Node, Node]:
    above = b.maximum(x, low) > high
    return _only((x >= low) & ~above, g), _only((x < low) & ~above, g), _only(above, g)


def _gaussian(x: Node) -> Node:
    return 2 / sqrt(b.pi(x)) * exp(-square(x))


def _log_ndtr(g: Node, y: Node, x: Node) -> Node:
    return g * exp(-(y + square(x) / 2)) / sqrt(2 * b.pi(x))


def _i1e(g: Node, y: Node, x: Node) -> Node:
    slope = apply("i0e", x) - y * (b.sign(x) + 1 / x)
    return g * where(eq(x, 0), 0.5, slope)


def _take(g: Node, y: Node, *args: Node) -> list[Node | None]:
    """Each element's cotangent is the sum over the places that it went to."""
    index = y.params["index"].ravel()
    cotangents: list[Node | None] = []
    start = 0
    for arg in args:
        table = senders(index - start, arg.size)
        start += arg.size
        if (table < 0).all():
            cotangents.append(None)
            continue
        sources = (g, b.nothing(g)) if (table < 0).any() else (g,)
        table[table < 0] = y.size  # which points at `nothing`
        copies = Node("take", sources, table.shape, g.dtype, {"index": table})
        cotangents.append(
            b.reshape(b.total(copies, -1) if table.shape[1] > 1 else copies, arg.shape)
        )
    return cotangents


def _view(g: Node, y: Node, x: Node) -> Node:
    axes = y.params["axes"]
    kept = [axis for axis in axes if axis is not None]
    repeated = [place for place, axis in enumerate(axes) if axis is None and y.shape[place] > 1]
    summed = b.reshape(b.total(g, repeated) if repeated else g, [x.shape[axis] for axis in kept])
    return b.moveaxis(summed, range(len(kept)), kept)


def _matmul(g: Node, y: Node, p: Node, q: Node) -> tuple[Node, Node]:
    return b.stacked_product(g, b.moveaxis(q, 1, 2)), b.stacked_product(b.moveaxis(p, 1, 2), g)


def _gather(g: Node, y: Node, x: Node, indices: Node) -> tuple[Node, None]:
    axis = y.params["axis"]
    length = x.shape[axis]
    picks, weights = (b.expand_dims(b.moveaxis(v, axis, -1), -2) for v in (indices, g))
    hit = eq(wrapped(picks, length), np.arange(length)[:, None])
    return b.moveaxis(b.total(_only(hit, weights), -1), -1, axis), None


def _from_the_end(op: str, x: Node, axis: int) -> Node:
    return b.flip(b.cast(along(op, b.widen(b.flip(x, axis)), axis), x.dtype), axis)


def _product_before(x: Node, axis: int) -> Node:
    return b.shift(along("cumprod", x, axis), 1, axis)


def _prod_without_division(g: Node, y: Node, x: Node) -> Node:
    axis = y.params["axis"]
    return g * (_product_before(x, axis) * b.flip(_product_before(b.flip(x, axis), axis), axis))


def _cumprod_without_division(g: Node, y: Node, x: Node) -> Node:
    axis = y.params["axis"]
    later = b.recurrence(b.shift(b.flip(x, axis), 1, axis), b.flip(g, axis), axis)
    return b.flip(later, axis) * b.shift(y, 1, axis)


def _has_zero(y: Node, x: Node) -> Node:
    return along("max", eq(x, 0), y.params["axis"]) > 0


def _prod(g: Node, y: Node, x: Node) -> Node:
    return where(_has_zero(y, x), _prod_without_division(g, y, x), g * (y / x))


def _cumprod(g: Node, y: Node, x: Node) -> Node:
    divided = _from_the_end("cumsum", y * g, y.params["axis"]) / x
    return where(_has_zero(y, x), _cumprod_without_division(g, y, x), divided)


def _max(g: Node, y: Node, x: Node) -> Node:
    top = b.cast(eq(x, y), g.dtype)
    return g / b.total(top, y.params["axis"], keepdims=True) * top


def _at(op: str, x: Node, axis: int) -> Node:
    return eq(b.positions(x, axis), along(op, x, axis))


def _sort(g: Node, y: Node, x: Node) -> Node:
    axis = y.params["axis"]
    return b.gather(g, along("argsort", along("argsort", x, **y.params), axis), axis)


def _softmax(g: Node, y: Node, x: Node) -> Node:
    wide, p = b.widen(g), b.widen(y)
    return p * (wide - along("sum", wide * p, y.params["axis"]))


def _log_softmax(g: Node, y: Node, x: Node) -> Node:
    return b.widen(g) - exp(b.widen(y)) * along("sum", b.widen(g), y.params["axis"])


def _softmax_exactly(g: Node, y: Node, x: Node) -> Node:
    # The weights sum to 1, so the largest one's cotangent can be taken out before it cancels.
    axis = y.params["axis"]
    return _softmax(g - b.gather(g, along("pivot", x, axis), axis), y, x)


def _log_softmax_exactly(g: Node, y: Node, x: Node) -> Node:
    # The gradient sums to 0, which gives the element that would cancel from the others.
    axis = y.params["axis"]
    top = _at("pivot", x, axis)
    others = where(top, b.nothing(g), g - along("softmax", x, axis) * along("sum", g, axis))
    return where(top, -along("sum", others, axis), others)


def _matrix_power(g: Node, y: Node, a: Node, *directions: Node) -> list[Node]:
    # Σ g·y is symmetric in the cotangent and the directions, so one can take another's place.
    others = [directions[:n] + directions[n + 1 :] for n in range(len(directions))]
    return [b.matrix_power(a, *kept, g, **y.params) for kept in (directions, *others)]


AUTOGRAD: dict[str, GradientRule] = {
    "add": lambda g, y, p, q: (g, g),
    "sub": lambda g, y, p, q: (g, -g),
    "mul": lambda g, y, p, q: (g * q, g * p),
    "div": lambda g, y, p, q: (g / q, -g * (y / q)),
    "pow": _pow,
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: g * b.sign(x),
    "sign": lambda g, y, x: None,
    "square": lambda g, y, x: g * (2 * x),
    "sqrt": lambda g, y, x: _flattened(y, x, g / (2 * y)),
    "rsqrt": lambda g, y, x: -0.5 * g * y**3,
    "cbrt": lambda g, y, x: g / (3 * square(y)),
    "hypot": lambda g, y, p, q: [_flattened(y, y, g * (x / y)) for x in (p, q)],
    "floor": lambda g, y, x: None,
    "round": lambda g, y, x: None,
    "maximum": lambda g, y, p, q: _shared_at_ties(g, q, p),
    "minimum": lambda g, y, p, q: _shared_at_ties(g, p, q),
    "clip": _clip,
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * log(number(2, y)),
    "expm1": lambda g, y, x: g * (y + 1),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * log(number(2, y))),
    "log10": lambda g, y, x: g / (x * log(number(10, y))),
    "log1p": lambda g, y, x: g / (x + 1),
    "logaddexp": lambda g, y, p, q: (g / (1 + exp(q - p)), g / (1 + exp(p - q))),
    "sigmoid": lambda g, y, x: g * (1 - y) * y,
    "softplus": lambda g, y, x: g * sigmoid(x),
    "sin": lambda g, y, x: g * cos(x),
    "cos": lambda g, y, x: g * -sin(x),
    "tan": lambda g, y, x: g * (1 + square(y)),
    "asin": lambda g, y, x: g * rsqrt(1 - square(x)),
    "acos": lambda g, y, x: g * -rsqrt(1 - square(x)),
    "atan": lambda g, y, x: g / (square(x) + 1),
    "atan2": lambda g, y, p, q: (
        g * q * (1 / (square(p) + square(q))),
        g * -p * (1 / (square(p) + square(q))),
    ),
    "sinh": lambda g, y, x: g * apply("cosh", x),
    "cosh": lambda g, y, x: g * apply("sinh", x),
    "tanh": lambda g, y, x: g * (1 - square(y)),
    "asinh": lambda g, y, x: g * rsqrt(square(x) + 1),
    "acosh": lambda g, y, x: g * rsqrt(square(x) - 1),
    "atanh": lambda g, y, x: g / (1 - square(x)),
    "erf": lambda g, y, x: g * _gaussian(x),
    "erfc": lambda g, y, x: -g * _gaussian(x),
    "erfcx": lambda g, y, x: g * (2 * x * y - 2 / sqrt(b.pi(x))),
    "erfinv": lambda g, y, x: g * (sqrt(b.pi(x)) / 2 * exp(square(y))),
    "ndtri": lambda g, y, x: g * (sqrt(2 * b.pi(x)) * exp(square(y) / 2)),
    "log_ndtr": _log_ndtr,
    "lgamma": lambda g, y, x: g * apply("polygamma", x, order=0),
    "polygamma": lambda g, y, x: g * apply("polygamma", x, order=y.params["order"] + 1),
    "i0e": lambda g, y, x: g * (apply("i1e", x) - b.sign(x) * y),
    "i1e": _i1e,
    **special.GRADIENTS,
    "where": lambda g, y, test, p, q: (None, *_either(test, g)),
    "cast": lambda g, y, x: g,
    "detach": lambda g, y, x: None,
    "given": lambda g, y, x, other: (g, None),
    "reshape": lambda g, y, x: b.reshape(g, x.shape),
    "take": _take,
    "view": _view,
    "gather": _gather,
    "sum": lambda g, y, x: g,
    "prod": _prod,
    "max": _max,
    "logsumexp": lambda g, y, x: g * exp(x - y),
    "cumsum": lambda g, y, x: _from_the_end("cumsum", g, y.params["axis"]),
    "cumprod": _cumprod,
    "sort": _sort,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "matmul": _matmul,
    "matrix_power": _matrix_power,
    **linalg_gradients.AUTOGRAD,
}

EXACT: dict[str, GradientRule] = {
    **AUTOGRAD,
    "abs": lambda g, y, x: where(x < 0, -g, g),
    "maximum": lambda g, y, p, q: _either(q < p, g),
    "minimum": lambda g, y, p, q: _either(p < q, g),
    "expm1": lambda g, y, x: g * exp(x),
    "logaddexp": lambda g, y, p, q: (g * sigmoid(p - q), g * sigmoid(q - p)),
    "sigmoid": lambda g, y, x: g * (y * sigmoid(-x)),
    "tanh": lambda g, y, x: g * (4 * sigmoid(2 * x) * sigmoid(-2 * x)),
    "log_ndtr": lambda g, y, x: g * (sqrt(2 / b.pi(x)) / apply("erfcx", -x / sqrt(number(2, x)))),
    "i0e": lambda g, y, x: g * (apply("i1e", x) - where(x < 0, -y, y)),
    "prod": _prod_without_division,
    "cumprod": _cumprod_without_division,
    "max": lambda g, y, x: _only(_at("argmax", x, y.params["axis"]), g),
    "logsumexp": lambda g, y, x: g * along("softmax", x, y.params["axis"]),
    "softmax": _softmax_exactly,
    "log_softmax": _log_softmax_exactly,
    **linalg_gradients.EXACT,
}


def _any_winner(wins: Node, axis: int) -> Node:
    """True at one element of each lane: any of those at which `wins` holds."""
    ranked = sorting.sort(as_number(~wins), axis, stable=False, ranks=slice(1))
    return eq(b.positions(wins, axis), ranked[1])


def _is_larger(p: Node, q: Node) -> Node:
    """Whether `p` counts as the larger, which at a tie it may or may not."""
    return b.index(_any_winner(b.stack([q < p, p < q], -1), -1), (..., 0))


def _clip_either_way(g: Node, y: Node, x: Node, low: Node, high: Node) -> tuple[Node, Node, Node]:
    to_high, inside = _either(_is_larger(b.maximum(x, low), high), g)
    return *_either(_is_larger(x, low), inside), to_high


def _max_either_way(g: Node, y: Node, x: Node) -> Node:
    axis = y.params["axis"]
    return _only(_any_winner(_at("argmax", x, axis) | ~(x < y), axis), g)


# Behind a `detach`, as in a straight-through estimator, operands can be equal all around a point
# and still have different gradients. No nudge breaks such a tie, so either operand may win it.
AFTER_DETACH: dict[str, GradientRule] = {
    "abs": lambda g, y, x: where(_is_larger(x, number(0, x)), g, -g),
    "maximum": lambda g, y, p, q: _either(_is_larger(p, q), g),
    "minimum": lambda g, y, p, q: _either(_is_larger(q, p), g),
    "clip": _clip_either_way,
    "max": _max_either_way,
}


def exact_rules(outputs: Sequence[Node]) -> dict[str, GradientRule]:
    """`EXACT`, with `AFTER_DETACH` for the nodes that depend on a `detach`."""
    after: set[Node] = set()
    for node in toposort(outputs):
        if node.op == "detach" or not after.isdisjoint(node.args):
            after.add(node)

    def rule(g: Node, y: Node, *args: Node) -> Node | Sequence[Node | None] | None:
        return (AFTER_DETACH if y in after else EXACT)[y.op](g, y, *args)

    return EXACT | dict.fromkeys(AFTER_DETACH, rule)


def differentiate(
    outputs: Sequence[Node],
    cotangents: Sequence[Node],
    wrt: Sequence[Node],
    rules: dict[str, GradientRule],
) -> list[Node]:
    """The gradient of Σ cotangent·output for each of `wrt`.

    A gradient's node has the origin of the forward node that it came from.
    """
    order = toposort(outputs)
    varies = set(wrt)
    for node in order:
        if node.is_float and any(arg in varies for arg in node.args):
            varies.add(node)
    pending: dict[Node, Node] = {}

    def send(node: Node, cotangent: Node, source: Node) -> None:
        fitted = b.cast(_fit(cotangent, node.shape), node.dtype)
        joined = pending[node] + fitted if node in pending else fitted
        pending[node] = stamp(joined, source.origin)

    for node, cotangent in zip(outputs, cotangents, strict=True):
        if node in varies:
            send(node, cotangent, node)

    def send_back(node: Node, g: Node) -> None:
        results = rules[node.op](g, node, *node.args)
        results = results if isinstance(results, Sequence) else [results]
        for arg, result in zip(node.args, results, strict=True):
            if result is not None and arg in varies and arg.size:
                send(arg, result, node)

    # Each of a large array's many slices would otherwise cost a cotangent of its whole size.
    slices: dict[Node, list[Node]] = {}
    for node in reversed(order):
        if parts := slices.pop(node, []):
            index = np.concatenate([part.params["index"].ravel() for part in parts])
            joined = Node("take", (node,), index.shape, node.dtype, {"index": index})
            joined.origin = parts[0].origin
            send_back(joined, b.concatenate([b.flatten(pending.pop(part)) for part in parts]))
        if node not in pending or not node.args:
            continue
        if node.op == "take" and len(node.args) == 1 and node.args[0].size > LARGE:
            slices.setdefault(node.args[0], []).append(node)
        else:
            send_back(node, pending.pop(node))
    return [pending.get(x) or b.broadcast_to(number(0, x), x.shape) for x in wrt]


def _fit(g: Node, shape: Shape) -> Node:
    """Sum a cotangent over the axes that its node was broadcast along, or spread it out."""
    extra = max(g.ndim - len(shape), 0)
    padded = ((1,) * extra + shape)[max(len(shape) - g.ndim, 0) :]
    if axes := [axis for axis, n in enumerate(g.shape) if n != 1 and padded[axis] == 1]:
        g = b.total(g, axes, keepdims=True)
    return b.broadcast_to(b.reshape(g, g.shape[extra:]), shape)
