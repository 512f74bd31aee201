"""Reductions, scans and sorting."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.build import Axes
from stablab.graph.node import BOOL, REAL, Node, along, apply, constant
from stablab.tracing.numpy.dispatch import Function, by_rule, handles, public_name, rule
from stablab.tracing.numpy.masks import selection_of
from stablab.tracing.numpy.values import known, lift, pack, wrap
from stablab.tracing.refusal import Unsupported

_HALF = np.dtype(np.float16)

# For each ufunc: its reduction, the primitive that joins `initial`, and its neutral element.
_FOLDS: dict[str, tuple[Callable[..., Node], str, float]] = {
    "np.add": (partial(b.reduce, "sum"), "add", 0),
    "np.multiply": (partial(b.reduce, "prod"), "mul", 1),
    "np.maximum": (partial(b.reduce, "max"), "maximum", -math.inf),
    "np.minimum": (f.smallest, "minimum", math.inf),
    "np.logaddexp": (partial(b.reduce, "logsumexp"), "logaddexp", -math.inf),
    "np.logical_or": (f.any_of, "or", 0),
    "np.logical_and": (f.all_of, "and", 1),
}


def _fold(
    ufunc: str,
    result: Any,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Node:
    reduction, join, neutral = _FOLDS[ufunc]
    if out is not None:
        raise Unsupported("with out given by position")
    x = lift(a, result)
    if where is not True:
        if math.isinf(neutral) and not x.is_float:
            neutral = math.copysign(2.0**53, neutral)
        x = b.where(lift(where), x, neutral)
    folded = reduction(x, known(axis), keepdims)
    return folded if initial is None else apply(join, lift(initial, result), folded)


def _without_dtype(ufunc: str) -> Function:
    return lambda result, a, axis=None, *args, **kwargs: _fold(
        ufunc, result, a, axis, None, *args, **kwargs
    )


def _divided(total: Node, count: Node | float) -> Node:
    """NumPy divides by the count as an integer, which half precision may not hold."""
    wide = b.cast(total, REAL) if total.dtype.itemsize == 2 else total
    return b.cast(wide / lift(count, wide.dtype), total.dtype)


def _sum_and_count(x: Node, axis: Axes, keepdims: bool, where: Any) -> tuple[Node, Any]:
    if where is True:
        return b.reduce("sum", x, axis, keepdims), f.count(x, axis)
    chosen = b.broadcast_to(lift(where), x.shape)
    total = b.reduce("sum", b.where(chosen, x, 0), axis, keepdims)
    return total, b.reduce("sum", chosen, axis, keepdims)


def _mean(
    result: Any,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Node:
    x = lift(a, np.float32 if result == _HALF and dtype is None else result)
    return b.cast(_divided(*_sum_and_count(x, axis, keepdims, where)), result)


def _var(
    result: Any,
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float = 0,
) -> Node:
    x = lift(a, result)
    gaps = x - _divided(*_sum_and_count(x, axis, True, where))
    if where is not True:
        gaps = b.where(lift(where), gaps, 0)
    total, count = _sum_and_count(b.square(gaps), axis, keepdims, where)
    free = count - (ddof or correction)
    return _divided(total, max(free, 0) if where is True else b.maximum(free, 0))


_MASKABLE: dict[str, Function] = {
    "sum": partial(_fold, "np.add"),
    "prod": partial(_fold, "np.multiply"),
    "max amax": _without_dtype("np.maximum"),
    "min amin": _without_dtype("np.minimum"),
    "any": _without_dtype("np.logical_or"),
    "all": _without_dtype("np.logical_and"),
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **kwargs: f.root(_var(*args, **kwargs)),
}


def _of_selections(build: Function) -> Function:
    """Reducing all of `x[mask]` is reducing `x` with `where=mask`."""

    def handler(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        chosen = selection_of(args[0]) if len(args) == 1 else None
        if not chosen or kwargs.keys() - {"dtype", "ddof", "initial"}:
            return by_rule(build)(function, *args, **kwargs)
        values = np.asarray(chosen.full.value)
        selected = values[np.broadcast_to(chosen.mask.value, values.shape)]
        needs_one = function.__name__.endswith(("max", "min")) and "initial" not in kwargs
        value = function(values if needs_one and not selected.size else selected, **known(kwargs))
        return wrap(build(value.dtype, chosen.full, where=chosen.mask, **kwargs), value)

    return handler


for _names, _build in _MASKABLE.items():
    handles(_names)(_of_selections(_build))


def _skipping_nan(build: Function) -> Function:
    return lambda result, a, *args, **kwargs: build(
        result, a, *args, where=~apply("isnan", lift(a)), **kwargs
    )


for _name in ("sum", "prod", "max amax", "min amin", "mean", "var", "std"):
    rule(f"nan{_name.split()[0]}")(_skipping_nan(_MASKABLE[_name]))


@rule("ptp")
def _ptp(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return b.reduce("max", lift(a), axis, keepdims) - f.smallest(lift(a), axis, keepdims)


@rule("argmax")
def _argmax(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return b.reduce("argmax", lift(a), axis, keepdims)


@rule("argmin")
def _argmin(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return b.reduce("argmax", -lift(a), axis, keepdims)


@rule("count_nonzero")
def _count_nonzero(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    return b.reduce("sum", lift(a, BOOL), axis, keepdims)


@rule("average")
def _average(
    result: Any,
    a: Any,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x = lift(a, result)
    if weights is None:
        mean, scale = _mean(result, x, axis, keepdims=keepdims), lift(f.count(x, axis), result)
    else:
        w = lift(weights, result)
        if w.shape != x.shape:
            w = b.reshape(w, (w.size,) + (1,) * (x.ndim - 1 - int(axis) % x.ndim))
            w = b.broadcast_to(w, x.shape)
        scale = b.reduce("sum", w, axis, keepdims)
        mean = b.reduce("sum", x * w, axis, keepdims) / scale
    return (mean, scale) if returned else mean


def _lanes(x: Node, axis: int | None) -> tuple[Node, int]:
    return (b.flatten(x), 0) if axis is None or not x.ndim else (x, axis)


def _sorted_lanes(x: Node, axis: Axes, keepdims: bool) -> Node:
    lanes = b.as_lanes(x, axis)
    return along("sort", b.reshape(lanes, (*b.reduced_shape(x, axis, keepdims), lanes.shape[-1])))


@rule("median")
def _median(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    lanes = _sorted_lanes(lift(a), axis, keepdims)
    count = lanes.shape[-1]
    return _mean(result, b.part(lanes, slice((count - 1) // 2, count // 2 + 1), -1), -1)


def _quantile(
    whole: int, result: Any, a: Any, q: Any, axis: Axes = None, *, keepdims: bool = False
) -> Node:
    lanes, levels = _sorted_lanes(lift(a, result), axis, keepdims), np.asarray(known(q), float)
    last = lanes.shape[-1] - 1

    def one(level: float) -> Node:
        below = min(math.floor(Fraction(level) * last / whole), last)
        low, high = (b.index(lanes, (..., min(i, last))) for i in (below, below + 1))
        return low + (high - low) * b.cast(constant(level) * last / whole - below, result)

    stacked = b.stack([one(level) for level in levels.ravel()])
    return b.reshape(stacked, levels.shape + lanes.shape[:-1])


rule("quantile")(partial(_quantile, 1))
rule("percentile")(partial(_quantile, 100))


def _scan(op: str, result: Any, a: Any, axis: int | None = None, dtype: Any = None) -> Node:
    x, axis = _lanes(lift(a, result), axis)
    return along(op, x, axis) if x.size else x


def _scan_from_neutral(
    op: str, result: Any, x: Any, *, axis: Any = None, include_initial: bool = False, **kwargs: Any
) -> Node:
    scanned = _scan(op, result, x, axis, **kwargs)
    if not include_initial:
        return scanned
    shape = list(scanned.shape)
    shape[axis or 0] = 1
    return b.concatenate([constant(np.full(shape, op == "cumprod"), result), scanned], axis or 0)


for _name in ("sum", "prod"):
    rule(f"cum{_name}")(partial(_scan, f"cum{_name}"))
    rule(f"cumulative_{_name}")(partial(_scan_from_neutral, f"cum{_name}"))


@rule("sort")
def _sort(result: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    return along("sort", *_lanes(lift(a), axis))


@rule("argsort")
def _argsort(result: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    return along("argsort", *_lanes(lift(a), axis))


@rule("searchsorted")
def _searchsorted(result: Any, a: Any, v: Any, side: str = "left") -> Node:
    below = apply("lt" if side == "left" else "le", lift(a), b.expand_dims(lift(v), -1))
    return b.reduce("sum", below, -1)


@rule("bincount")
def _bincount(result: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Node:
    length = known(np.maximum(np.max(x) + 1, minlength))
    hits = b.eq(lift(x), constant(np.arange(length)[:, None]))
    return b.reduce("sum", b.where(hits, lift(1 if weights is None else weights, result), 0), -1)


def _steps(ufunc: np.ufunc, a: Any, axis: int, dtype: Any) -> list[Any]:
    """Each partial result along an axis, one call at a time."""
    lanes = np.moveaxis(a.astype(dtype), axis, 0)
    results = [lanes[0]]
    for lane in lanes[1:]:
        results.append(ufunc(results[-1], lane))
    return results


@handles("reduce", "ufunc.")
def _reduce(function: Any, array: Any, **options: Any) -> Any:
    name = public_name(function.__self__)

    def build(result: Any, a: Any, axis: Any = 0, keepdims: bool = False, **rest: Any) -> Any:
        if name in _FOLDS:
            return _fold(name, result, a, axis, keepdims=keepdims, **rest)
        if rest.keys() - {"dtype"} or (keepdims and axis is None):
            raise Unsupported("with these arguments")
        last = _steps(function.__self__, a.ravel() if axis is None else a, axis or 0, result)[-1]
        return np.expand_dims(last, axis) if keepdims else last

    return by_rule(build)(function, array, **options)


@handles("accumulate", "ufunc.")
def _accumulate(function: Any, array: Any, **options: Any) -> Any:
    op = {np.add: "cumsum", np.multiply: "cumprod"}.get(function.__self__)

    def build(result: Any, a: Any, axis: int = 0, dtype: Any = None) -> Any:
        if op:
            return _scan(op, result, a, axis)
        return np.stack(_steps(function.__self__, a, axis, result), axis)

    return by_rule(build)(function, array, **options)


@handles("outer", "ufunc.")
def _outer(function: Any, x: Any, y: Any, **options: Any) -> Any:
    return function.__self__(np.reshape(x, np.shape(x) + (1,) * np.ndim(y)), y, **options)


@handles("apply_along_axis")
def _apply_along_axis(
    function: Function, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    lanes, axis = np.moveaxis(arr, axis, -1), axis % arr.ndim
    results = pack([func1d(lane, *args, **kwargs) for lane in lanes.reshape(-1, arr.shape[axis])])
    inner = range(results.ndim - 1)
    results = results.reshape(lanes.shape[:-1] + results.shape[1:])
    return np.moveaxis(results, [arr.ndim - 1 + i for i in inner], [axis + i for i in inner])
