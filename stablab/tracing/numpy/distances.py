"""SciPy's distances between sets of points, which it computes in compiled code."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import sorting
from stablab.graph.indexing import pick_or
from stablab.graph.node import REAL, Node
from stablab.tracing.numpy.dispatch import Function, by_rule, handles
from stablab.tracing.numpy.special import relative_entropy
from stablab.tracing.numpy.values import concrete, known, lift, pack, wrap
from stablab.tracing.refusal import Unsupported

_PREFIX = "scipy.spatial.distance."


def _total(x: Node, w: Node | None = None) -> Node:
    return b.reduce("sum", x if w is None else w * x, -1)


def _mean(x: Node, w: Node | None = None) -> Node:
    return _total(x, w) / (x.shape[-1] if w is None else _total(w))


def _minkowski(u: Node, v: Node, p: float = 2, w: Node | None = None) -> Node:
    if w is None:
        return f.norm(u - v, p, -1)
    if p == math.inf:
        return f.norm(b.where(w > 0, u - v, 0), p, -1)
    return f.norm((u - v) * w ** (1 / b.number(p, w)), p, -1)


def _cosine(u: Node, v: Node, w: Node | None = None) -> Node:
    sizes = b.sqrt(_total(b.square(u), w)) * b.sqrt(_total(b.square(v), w))
    return 1 - _total(u * v, w) / sizes


def _correlation(u: Node, v: Node, w: Node | None = None) -> Node:
    return _cosine(u - b.expand_dims(_mean(u, w), -1), v - b.expand_dims(_mean(v, w), -1), w)


def _canberra(u: Node, v: Node, w: Node | None = None) -> Node:
    size = abs(u) + abs(v)
    return _total(abs(u - v) / b.where(size > 0, size, 1), w)


def _mahalanobis(u: Node, v: Node, VI: Node) -> Node:
    return f.root(f.einsum("...i,ij,...j->...", u - v, VI, u - v))


def _jensenshannon(u: Node, v: Node) -> Node:
    p, q = (x / b.expand_dims(_total(x), -1) for x in (u, v))
    return f.root(_total(relative_entropy(p, (p + q) / 2) + relative_entropy(q, (p + q) / 2)) / 2)


_METRICS: dict[str, Callable[..., Node]] = {
    "minkowski": _minkowski,
    "euclidean": _minkowski,
    "cityblock": partial(_minkowski, p=1),
    "chebyshev": partial(_minkowski, p=math.inf),
    "sqeuclidean": lambda u, v, w=None: _total(b.square(u - v), w),
    "seuclidean": lambda u, v, V: f.root(_total(b.square(u - v) / V)),
    "cosine": _cosine,
    "correlation": _correlation,
    "canberra": _canberra,
    "braycurtis": lambda u, v, w=None: _total(abs(u - v), w) / _total(abs(u + v), w),
    "hamming": lambda u, v, w=None: _mean(b.cast(~b.eq(u, v), REAL), w),
    "mahalanobis": _mahalanobis,
    "jensenshannon": _jensenshannon,
}


def _between(u: Node, v: Node, points: list[Node], metric: Any, options: dict[str, Any]) -> Node:
    """The distances along the last axis. All the `points` give a scale that is not stated."""
    if (name := str(metric).lower()) not in _METRICS:
        raise Unsupported(f"with metric={metric!r}")
    given = {
        k: known(x) if k == "p" else lift(x, REAL) for k, x in options.items() if x is not None
    }
    if name == "seuclidean" and "V" not in given:
        given["V"] = f.variance(b.concatenate(points), 0, ddof=1)
    if name == "mahalanobis" and "VI" not in given:
        raise Unsupported("with no VI=")
    return _METRICS[name](u, v, **given)


@by_rule
def _all_pairs(result: Any, XA: Any, XB: Any, metric: Any, **options: Any) -> Node:
    x, y = lift(XA, REAL), lift(XB, REAL)
    return _between(b.expand_dims(x, 1), y, [x, y], metric, options)


@by_rule
def _distinct_pairs(result: Any, X: Any, metric: Any, **options: Any) -> Node:
    x = lift(X, REAL)
    u, v = (b.index(x, rows) for rows in np.triu_indices(x.shape[0], 1))
    return _between(u, v, [x], metric, options)


@handles("cdist", _PREFIX)
def _cdist(function: Function, XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    if not callable(metric):
        return _all_pairs(function, XA, XB, metric, **options)
    return pack([[metric(u, v, **options) for v in pack(XB)] for u in pack(XA)]).astype(REAL)


@handles("pdist", _PREFIX)
def _pdist(function: Function, X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    if not callable(metric):
        return _distinct_pairs(function, X, metric, **options)
    x = pack(X)
    pairs = zip(*np.triu_indices(len(x), 1), strict=True)
    return pack([metric(x[i], x[j], **options) for i, j in pairs]).astype(REAL)


@handles("squareform", _PREFIX)
def _squareform(function: Function, X: Any, force: str = "no", checks: bool = True) -> Any:
    x = pack(X)
    value = function(x.value, force, False)
    if checks and x.ndim == 2 and not (np.all(x == x.T) and np.all(np.diagonal(x) == 0)):
        function(np.ones((2, 2)))  # raises SciPy's own error
    places = function(np.arange(1, x.size + 1).reshape(x.shape), force, False) - 1
    return wrap(pick_or(x.node, places, b.number(0, x.node)), value)


@handles("directed_hausdorff", "scipy.spatial._hausdorff.")
def _directed_hausdorff(function: Function, u: Any, v: Any, *seed: Any) -> Any:
    """SciPy shuffles the points, so any of several pairs at that distance may be the one named."""
    squares = _total(b.square(b.expand_dims(lift(u), 1) - lift(v)))
    nearest = f.smallest(squares, 1)
    row = sorting.sort(nearest, stable=False, descending=True, ranks=slice(1))[1]
    own = b.flatten(b.gather(squares, b.reshape(row, (1, 1)), 0))
    column = sorting.sort(own, stable=False, ranks=slice(1))[1]
    built = f.root(b.reduce("max", nearest)), b.reshape(row, ()), b.reshape(column, ())
    return wrap(built, function(*concrete((u, v)), *seed))
