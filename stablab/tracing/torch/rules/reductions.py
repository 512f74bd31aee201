"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import sorting
from stablab.graph.node import Node, along, apply, as_number
from stablab.tracing.torch.rules.common import Rule, fused

Dims: TypeAlias = int | Sequence[int] | None


def _over(formula: Rule) -> Rule:
    """No dimensions means all of them."""
    return lambda x, dim=None, keepdim=False: formula(x, None if dim == [] else dim, keepdim)


def _lanes(x: Node) -> Node:
    return x if x.ndim else b.reshape(x, (1,))


def _along(op: str) -> Rule:
    return lambda x, dim, *_: along(op, _lanes(x), dim)


_largest = _over(partial(b.reduce, "max"))
_smallest = _over(lambda x, *where: f.smallest(as_number(x), *where))
_argmax = _over(partial(b.reduce, "argmax"))
_argmin = _over(lambda x, *where: b.reduce("argmax", -x, *where))


def _extreme(op: str, value: Rule, place: Rule) -> Rule:
    def rule(x: Node, dim: Node | int | None = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Node):
            return apply(op, x, dim)
        return value(x, dim, keepdim), place(x, dim, keepdim)

    return rule


def _variance(
    x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Node:
    return f.variance(x, dim or None, keepdim, 1 if correction is None else correction)


def _deviation(x: Node, dim: Dims = None, **options: Any) -> Node:
    return f.root(_variance(x, dim, **options))


def _with_mean(spread: Rule) -> Rule:
    return lambda x, dim=None, **options: (spread(x, dim, **options), f.mean(x, dim or None))


def _norm(x: Node, order: float | None = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    return f.norm(x, 2 if order is None else order, dim or None, keepdim)


def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Node, Node]:
    return sorting.sort(as_number(_lanes(x)), dim, stable=bool(stable), descending=descending)


def _topk(
    x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Node]:
    found = sorting.sort(_lanes(x), dim, stable=False, descending=largest, ranks=slice(k))
    if sorted or k < 2:
        return found
    order = sorting.shuffle(found[0], [k], dim)
    return [b.gather(result, order, dim) for result in found]


def _kthvalue(x: Node, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Node, Node]:
    return sorting.sort(_lanes(x), dim, stable=False, ranks=slice(k - 1, k))


def _median(x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    x, dim = (b.flatten(x), 0) if dim is None else (_lanes(x), dim)
    return _kthvalue(x, (x.shape[dim] + 1) // 2, dim)


def _nanmedian(x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    x, dim = (b.flatten(x), 0) if dim is None else (_lanes(x), dim)
    missing = apply("isnan", x)
    middle = b.cast(b.maximum(along("sum", ~missing, dim) - 1, 0) / 2, int)
    value = b.gather(along("sort", b.where(missing, math.inf, x), dim), middle, dim)
    return _any_place(x, ~missing & b.eq(x, value), dim)


def _mode(x: Node, dim: int = -1, keepdim: bool = False) -> tuple[Node, Node]:
    x = b.moveaxis(_lanes(x), dim, -1)
    counts = b.total(b.eq(b.expand_dims(x, -1), b.expand_dims(x, -2)), -1)
    return _any_place(x, counts, -1)


def _any_place(x: Node, merit: Node, dim: int) -> tuple[Node, Node]:
    """An element of the greatest `merit`, whichever it is, and its index."""
    _, place = sorting.sort(as_number(merit), dim, stable=False, descending=True, ranks=slice(1))
    return b.gather(x, place, dim), place


def _running(op: str, x: Node, dim: int) -> tuple[Node, Node]:
    x = _lanes(x)
    values = f.running(op, x, dim)
    return values, f.running("maximum", b.where(b.eq(values, x), b.positions(x, dim), 0), dim)


def _searchsorted(
    edges: Node, x: Any, right: bool = False, side: str | None = None, **options: Any
) -> Node:
    if options.get("sorter") is not None:
        edges = b.gather(edges, options["sorter"], -1)
    points = b.expand_dims(x, -1) if isinstance(x, Node) else np.array([x])
    edges = b.expand_dims(edges, -2) if edges.ndim > 1 else edges
    return b.total(edges <= points if right or side == "right" else edges < points, -1)


def _histc(x: Node, bins: int = 100, low: Any = 0, high: Any = 0) -> Node:
    if low == high:
        low, high = f.smallest(x), b.reduce("max", x)
        flat = b.eq(low, high)
        low, high = b.where(flat, low - 1, low), b.where(flat, high + 1, high)
    else:
        low, high = b.number(low, x), b.number(high, x)
    row = b.flatten(x)
    slot = b.minimum(b.floor((row - low) * bins / (high - low)), bins - 1)
    return b.total(b.eq(slot, np.arange(bins)[:, None]) & (row <= high), -1)


RULES: dict[str, Rule] = {
    "sum": _over(b.total),
    "nansum": _over(lambda x, *where: b.total(b.where(apply("isnan", x), 0, x), *where)),
    "mean": _over(f.mean),
    "amax": _largest,
    "amin": _smallest,
    "aminmax": lambda x, **where: (_smallest(x, **where), _largest(x, **where)),
    "argmax": _argmax,
    "argmin": _argmin,
    "max": _extreme("maximum", _largest, _argmax),
    "min": _extreme("minimum", _smallest, _argmin),
    **dict.fromkeys(["all", "_is_all_true"], lambda x, dim=None, *_: f.all_of(x, dim)),
    **dict.fromkeys(["any", "_is_any_true"], lambda x, dim=None, *_: f.any_of(x, dim)),
    "count_nonzero": _over(lambda x, *where: b.total(b.cast(x, bool), *where)),
    "logsumexp": _over(partial(b.reduce, "logsumexp")),
    "_softmax": _along("softmax"),
    "_log_softmax": _along("log_softmax"),
    "sort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": _median,
    "nanmedian": _nanmedian,
    "mode": _mode,
    "cummax": partial(_running, "maximum"),
    "cummin": partial(_running, "minimum"),
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, **options: _searchsorted(edges, x, **options),
    **fused(
        {
            "prod": _over(partial(b.reduce, "prod")),
            "cumsum": _along("cumsum"),
            "cumprod": _along("cumprod"),
            "logcumsumexp": lambda x, dim: f.running("logaddexp", _lanes(x), dim),
            "histc": _histc,
            "var": _variance,
            "std": _deviation,
            "var_mean": _with_mean(_variance),
            "std_mean": _with_mean(_deviation),
            "norm": _norm,
            "linalg_vector_norm": _norm,
            "dist": lambda x, y, order=2: _norm(x - y, order),
        }
    ),
}
