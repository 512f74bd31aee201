"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import sorting
from stablab.graph.node import REAL, Node, along, apply, as_number
from stablab.tracing.torch.rules.common import Rule, fused

Dims: TypeAlias = int | Sequence[int] | None


def _over(formula: Rule) -> Rule:
    """No dimensions means all of them."""
    return lambda x, dim=None, keepdim=False: formula(x, None if dim == [] else dim, keepdim)


def _lanes(x: Node) -> Node:
    return x if x.ndim else b.reshape(x, (1,))


def _along(op: str) -> Rule:
    return lambda x, dim: along(op, _lanes(x), dim)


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


def _variance(x: Node, dim: Dims = None, correction: float | None = None) -> Node:
    return f.variance(x, dim or None, ddof=1 if correction is None else correction)


def _deviation(x: Node, dim: Dims = None, correction: float | None = None) -> Node:
    return f.root(_variance(x, dim, correction))


def _with_mean(spread: Rule) -> Rule:
    return lambda x, dim=None, correction=None: (spread(x, dim, correction), f.mean(x, dim or None))


def _logsumexp(x: Node, dim: Dims) -> Node:
    return b.reduce("logsumexp", x if x.is_float else b.cast(x, REAL), dim or None)


def _norm(x: Node, order: float | None = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    return f.norm(x, 2 if order is None else order, dim or None, keepdim)


def _ranked(
    x: Node, dim: int, ranks: slice, descending: bool = False, stable: bool = False
) -> tuple[Node, Node]:
    """The values and indices at `ranks`. NaN counts as the largest."""
    x = as_number(_lanes(x))
    if not x.is_float:
        return sorting.sort(x, dim, stable=stable, descending=descending, ranks=ranks)
    missing = apply("isnan", x)
    keys = b.where(missing, math.inf, x)
    values, indices = sorting.sort(keys, dim, stable=stable, descending=descending, ranks=ranks)
    rank = b.part(b.broadcast_to(b.positions(x, dim), x.shape), ranks, dim)
    from_top = rank if descending else x.shape[dim] - 1 - rank
    nan = along("sum", b.where(missing, x, 0), dim)  # unlike a constant, it leads back to its cause
    return b.where(from_top < along("sum", missing, dim), nan, values), indices


def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Node, Node]:
    return _ranked(x, dim, slice(None), descending, bool(stable))


def _topk(
    x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Node]:
    found = _ranked(x, dim, slice(k), descending=largest)
    if sorted or k < 2:
        return found
    order = sorting.shuffle(found[0], [k], dim)
    return [b.gather(result, order, dim) for result in found]


def _median(x: Node, dim: int | None = None) -> tuple[Node, Node]:
    """The median, which unlike the other order statistics is NaN if any element is."""
    x, dim = (b.flatten(x), 0) if dim is None else (_lanes(x), dim)
    middle = (x.shape[dim] - 1) // 2
    return sorting.sort(x, dim, stable=False, ranks=slice(middle, middle + 1))


def _nanmedian(x: Node, dim: int | None = None) -> tuple[Node, Node]:
    x, dim = (b.flatten(x), 0) if dim is None else (_lanes(x), dim)
    missing = apply("isnan", x)
    middle = b.cast(b.maximum(along("sum", ~missing, dim) - 1, 0) / 2, int)
    value = b.gather(along("sort", b.where(missing, math.inf, x), dim), middle, dim)
    return _any_place(x, ~missing & b.eq(x, value, at_point=True), dim)


def _mode(x: Node, dim: int = -1) -> tuple[Node, Node]:
    """The smallest of the commonest values."""
    x = b.moveaxis(_lanes(x), dim, -1)
    own, others = b.expand_dims(x, -1), b.expand_dims(x, -2)
    equal, smaller = (b.total(apply(op, others, own, at_point=True), -1) for op in ("eq", "lt"))
    merit = equal * x.shape[-1] - smaller
    return _any_place(x, merit, -1)


def _any_place(x: Node, merit: Node, dim: int) -> tuple[Node, Node]:
    """An element of the greatest `merit`, whichever it is, and its index."""
    _, place = sorting.sort(as_number(merit), dim, stable=False, descending=True, ranks=slice(1))
    return b.gather(x, place, dim), place


def _running(op: str, x: Node, dim: int) -> tuple[Node, Node]:
    x = _lanes(x)
    values = f.running(op, x, dim)
    return values, f.running("maximum", b.where(b.eq(values, x), b.positions(x, dim), 0), dim)


def _searchsorted(
    edges: Node, x: Any, right: bool = False, side: str | None = None, sorter: Node | None = None
) -> Node:
    if sorter is not None:
        edges = b.gather(edges, sorter, -1)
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
    "aminmax": lambda x, dim=None: (_smallest(x, dim), _largest(x, dim)),
    "argmax": _argmax,
    "argmin": _argmin,
    "max": _extreme("maximum", _largest, _argmax),
    "min": _extreme("minimum", _smallest, _argmin),
    **dict.fromkeys(["all", "_is_all_true"], lambda x, dim=None: f.all_of(x, dim)),
    **dict.fromkeys(["any", "_is_any_true"], lambda x, dim=None: f.any_of(x, dim)),
    "count_nonzero": _over(lambda x, *where: b.total(b.cast(x, bool), *where)),
    "logsumexp": _logsumexp,
    "_softmax": _along("softmax"),
    "_log_softmax": _along("log_softmax"),
    "sort": _sort,
    "topk": _topk,
    "kthvalue": lambda x, k, dim=-1: _ranked(x, dim, slice(k - 1, k)),
    "median": _median,
    "nanmedian": _nanmedian,
    "mode": _mode,
    "cummax": partial(_running, "maximum"),
    "cummin": partial(_running, "minimum"),
    "searchsorted": _searchsorted,
    "bucketize": lambda x, edges, right=False: _searchsorted(edges, x, right),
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
