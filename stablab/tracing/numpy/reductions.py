"""Reductions and scans."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from stablab.formats import format_of, is_narrow
from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.build import Axes
from stablab.graph.node import BOOL, REAL, Node, along, apply, constant
from stablab.tracing import conventions
from stablab.tracing.numpy.dispatch import Function, by_rule, handles, public_name, rule, takes_out
from stablab.tracing.numpy.masks import selection_of
from stablab.tracing.numpy.values import first_of_many, known, lift, pack, wrap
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
    wide = b.cast(total, REAL) if is_narrow(total.dtype) else total
    return b.cast(wide / lift(count, wide.dtype), total.dtype)


def _sum_and_count(x: Node, axis: Axes, keepdims: bool, where: Any) -> tuple[Node, Any]:
    if where is True:
        return b.reduce("sum", x, axis, keepdims), f.count(x, axis)
    chosen = b.broadcast_to(lift(where), x.shape)
    total = b.reduce("sum", b.where(chosen, x, 0), axis, keepdims)
    return total, b.reduce("sum", chosen, axis, keepdims)


def mean(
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
    if not format_of(result):  # NumPy then truncates the mean and the squares, but not the data
        raise Unsupported(f"with dtype={np.dtype(dtype)}")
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
    "mean": mean,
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


def _skipping_nan(build: Function, needs_numbers: bool) -> Function:
    """With `needs_numbers`, a lane that has no more numbers than `ddof` is NaN."""

    def skipping(
        result: Any, a: Any, axis: Axes = None, *args: Any, where: Any = True, **kwargs: Any
    ) -> Node:
        x = lift(a)
        numbers = ~apply("isnan", x)
        numbers = numbers if where is True else numbers & lift(where)
        value = build(result, a, axis, *args, where=numbers, **kwargs)
        if not needs_numbers or not x.is_float or kwargs.get("initial") is not None:
            return value
        count = b.reshape(b.reduce("sum", numbers, known(axis)), value.shape)
        if spent := kwargs.get("ddof") or kwargs.get("correction"):
            return conventions.only_where(count > spent, value)
        nan = b.reduce("sum", x, known(axis))  # unlike a constant, it leads back to its cause
        return b.where(count > 0, value, value + b.reshape(nan, value.shape))

    return skipping


for _name in ("sum", "prod", "mean"):
    rule(f"nan{_name}")(_skipping_nan(_MASKABLE[_name], needs_numbers=False))
for _name in ("max amax", "min amin", "var", "std"):
    rule(f"nan{_name.split()[0]}")(_skipping_nan(_MASKABLE[_name], needs_numbers=True))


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
        average, scale = mean(result, x, axis, keepdims=keepdims), lift(f.count(x, axis), result)
    else:
        w = lift(weights, result)
        if w.shape != x.shape:
            w = b.reshape(w, (w.size,) + (1,) * (x.ndim - 1 - int(axis) % x.ndim))
            w = b.broadcast_to(w, x.shape)
        scale = b.reduce("sum", w, axis, keepdims)
        average = b.reduce("sum", x * w, axis, keepdims) / scale
    return (average, scale) if returned else average


def lanes_of(x: Node, axis: int | None) -> tuple[Node, int]:
    return (b.flatten(x), 0) if axis is None or not x.ndim else (x, axis)


def _scan(op: str, result: Any, a: Any, axis: int | None = None, dtype: Any = None) -> Node:
    x, axis = lanes_of(lift(a, result), axis)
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


@rule("bincount")
def _bincount(result: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Node:
    length = known(np.maximum(np.max(x) + 1, minlength))
    hits = b.eq(lift(x), constant(np.arange(length)[:, None]))
    return b.reduce("sum", b.where(hits, lift(1 if weights is None else weights, result), 0), -1)


def _fold_by_steps(
    ufunc: np.ufunc,
    result: Any,
    a: Any,
    axis: Axes = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
) -> Node:
    """A reduction that has no primitive, one call of the ufunc at a time."""
    x = pack(a).astype(result)
    axes = b.axes_of(x.node, known(axis))
    shape = b.reduced_shape(x.node, axes)
    lanes = list(np.moveaxis(x, axes, range(len(axes))).reshape(f.count(x.node, axes), *shape))
    if initial is None and not lanes:
        initial = ufunc.identity
    if initial is not None:
        lanes.insert(0, np.full_like(x, initial, shape=shape))
    last = lift(reduce(ufunc, lanes))
    if ufunc is np.hypot and initial is None and len(lanes) == 1:
        last = abs(last)  # NumPy starts from the identity, which leaves any other ufunc's alone
    return b.reshape(last, b.reduced_shape(x.node, axes, keepdims))


@handles("reduce", "ufunc.")
def _reduce(function: Any, array: Any, **options: Any) -> Any:
    name = public_name(function.__self__)

    def build(result: Any, a: Any, axis: Any = 0, **rest: Any) -> Node:
        if name in _FOLDS:
            return _fold(name, result, a, axis, **rest)
        return _fold_by_steps(function.__self__, result, a, axis, **rest)

    return by_rule(build)(function, array, **options)


@handles("accumulate", "ufunc.")
def _accumulate(function: Any, array: Any, **options: Any) -> Any:
    op = {np.add: "cumsum", np.multiply: "cumprod"}.get(function.__self__)

    def build(result: Any, a: Any, axis: int = 0, dtype: Any = None) -> Any:
        if op:
            return _scan(op, result, a, axis)
        return np.stack(
            list(accumulate(np.moveaxis(a.astype(result), axis, 0), function.__self__)), axis
        )

    return by_rule(build)(function, array, **options)


@handles("outer", "ufunc.")
@takes_out
def _outer(function: Any, x: Any, y: Any, **options: Any) -> Any:
    return function.__self__(np.reshape(x, np.shape(x) + (1,) * np.ndim(y)), y, **options)


@handles("apply_along_axis")
def _apply_along_axis(
    function: Function, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    lanes, axis = np.moveaxis(arr, axis, -1), axis % arr.ndim
    head, *others = lanes.reshape(-1, arr.shape[axis])
    first = first_of_many(func1d, head, *args, **kwargs)
    results = pack([first, *(func1d(lane, *args, **kwargs) for lane in others)]).astype(first.kind)
    inner = range(results.ndim - 1)
    results = results.reshape(lanes.shape[:-1] + results.shape[1:])
    return np.moveaxis(results, [arr.ndim - 1 + i for i in inner], [axis + i for i in inner])
