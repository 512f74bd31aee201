"""Making arrays, casting them and moving their elements."""

import inspect
from typing import Any

import numpy as np

from stablab.formats import format_of
from stablab.graph import build as b
from stablab.graph.node import INT, Node, constant
from stablab.tracing.numpy.dispatch import Function, by_rule, handles
from stablab.tracing.numpy.masks import broadcast_selections, on_selections, selection_of
from stablab.tracing.numpy.values import (
    Traced,
    concrete,
    dtype_of,
    fixed,
    has_tracers,
    known,
    lift,
    pack,
    wrap,
)
from stablab.tracing.refusal import Unsupported

MOVES = """reshape ravel transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims
flip fliplr flipud roll rot90 tile repeat broadcast_to diagonal delete resize split array_split
hsplit vsplit dsplit unstack real diag diagflat tril triu linalg.diagonal linalg.matrix_transpose
lib.stride_tricks.sliding_window_view fft.fftshift fft.ifftshift""".split()  # noqa: SIM905


def _move(call: Function, operands: Any, *, fills_zeros: bool = False) -> Any:
    """Trace a rearrangement, by running `call` on the values and on their positions."""
    returned = call(*concrete(operands))

    def one(value: Any, move: Function) -> Any:
        for x in operands:
            if isinstance(x, Traced) and x.value is value:
                return x
        dtype = dtype_of(value)
        nodes = [lift(x, dtype) for x in operands]
        if fills_zeros:  # NumPy's zeros then point at position 0
            node = b.rearrange(lambda _, *arrays: move(*arrays), constant(0, dtype), *nodes)
        else:
            node = b.rearrange(move, *nodes)
        result = wrap(node, value)
        if len(operands) == 1 and isinstance(operands[0], Traced):
            result.share(operands[0], move)
        return result

    if isinstance(returned, tuple | list):
        return type(returned)(
            one(value, lambda *arrays, i=i: call(*arrays)[i]) for i, value in enumerate(returned)
        )
    return one(returned, call)


def _first(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The array argument, which may have been passed by name, and the positional rest."""
    if args:
        return args[0], args[1:]
    return kwargs.pop(next(iter(inspect.signature(function).parameters))), ()


@handles(MOVES)
def move_one(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    x, rest = _first(function, args, kwargs)
    if selection_of(x) and (function is np.real or (function is np.ravel and x.ndim == 1)):
        return x
    rest, options = known((rest, kwargs))
    if any(isinstance(v, str) and v.upper() in ("A", "K") for v in (*rest, *options.values())):
        raise Unsupported("with an order that depends on the memory layout")
    zeros = function in (np.diag, np.diagflat, np.tril, np.triu)
    return _move(lambda a: function(a, *rest, **options), [x], fills_zeros=zeros)


@handles("concatenate stack hstack vstack dstack column_stack")
def _join(function: Function, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    parts, rest = _first(function, args, kwargs)
    if len(rest) > 1:
        raise Unsupported("with out given by position")
    joined = _move(lambda *arrays: function(arrays, *known(rest), **known(kwargs)), list(parts))
    return joined if dtype is None else joined.astype(dtype)


@handles("atleast_1d atleast_2d atleast_3d")
def _at_least(function: Function, *arrays: Any) -> Any:
    moved = tuple(
        x if function is np.atleast_1d and selection_of(x) else _move(function, [x]) for x in arrays
    )
    return moved[0] if len(moved) == 1 else moved


@handles("broadcast_arrays meshgrid")
def _broadcast(function: Function, *arrays: Any, **kwargs: Any) -> Any:
    if function is np.broadcast_arrays and (lazy := broadcast_selections(arrays)):
        return lazy
    blanks = [np.broadcast_to(0, lift(x).shape) for x in arrays]
    return tuple(
        _move(lambda a, i=i: function(*blanks[:i], a, *blanks[i + 1 :], **kwargs)[i], [x])
        for i, x in enumerate(arrays)
    )


@handles("compress")
def _compress(function: Function, condition: Any, a: Any, axis: Any = None) -> Any:
    return _move(lambda x: function(known(condition), x, axis), [a])


@handles("append")
def _append(function: Function, arr: Any, values: Any, axis: Any = None) -> Any:
    return _move(lambda old, new: function(old, new, axis), [arr, values])


@handles("insert")
def _insert(function: Function, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    places = known(obj)
    return _move(lambda old, new: function(old, places, new, axis), [arr, values])


@handles("pad")
def _pad(function: Function, array: Any, pad_width: Any, mode: Any = "constant", **kw: Any) -> Any:
    width = known(pad_width)
    if mode == "constant":
        fill = kw.get("constant_values", 0)
        return _move(lambda a, v: function(a, width, constant_values=v), [array, fill])
    if mode not in ("edge", "reflect", "symmetric", "wrap") or kw:
        raise Unsupported(f"with mode={mode!r}")
    return _move(lambda a: function(a, width, mode), [array])


@handles("shape may_share_memory shares_memory common_type")
def _describe(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*concrete(args), **concrete(kwargs))


@handles("result_type iscomplexobj isrealobj can_cast")
def _describe_type(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    whole = [chosen.full if (chosen := selection_of(x)) else x for x in args]
    return _describe(function, *whole, **kwargs)


@handles("size ndim")
def _count(function: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(a, Traced) and not (args or kwargs):
        return getattr(a, function.__name__)
    return _describe(function, a, *args, **kwargs)


@handles("imag")
def _imag(function: Function, val: Any) -> Any:
    return fixed(function(concrete(val)))


def convert(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any call that gives the same numbers in another container or dtype."""
    value = function(concrete(x), *args, **kwargs)
    if isinstance(x, Traced) and value is x.value:
        return x
    node = b.reshape(lift(x, getattr(value, "dtype", dtype_of(value))), np.shape(value))
    result = wrap(node, value)
    if isinstance(x, Traced):
        result.share(x, lambda positions: positions.reshape(node.shape))
    return result


handles(".astype", "")(on_selections(convert))
handles("astype")(on_selections(convert))
handles(".item", "")(convert)


@handles("array asarray asanyarray ascontiguousarray asfortranarray copy")
def _array(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    x, rest = _first(function, args, kwargs)
    if has_tracers(x):
        return (convert if kwargs.get("ndmin") else on_selections(convert))(
            function, x, *rest, **kwargs
        )
    value = function(x, *rest, **kwargs)
    if isinstance(x, np.ndarray) and np.may_share_memory(value, x):
        return value  # writes have to reach the original
    return wrap(lift(x, value.dtype), value)


def require_finite(x: Any) -> None:
    """Raise as NumPy does for an array with an infinity or a NaN."""
    if not np.isfinite(pack(x)).all():
        np.asarray_chkfinite(np.nan)


@handles("asarray_chkfinite")
def _finite_array(function: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
    require_finite(x := convert(np.asarray, a, *args, **kwargs))
    return x


@handles("zeros ones eye identity tri empty")
def _create(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__.endswith("_like"):
        model, args = _first(function, args, kwargs)
        value = function(concrete(model), *known(args), **known(kwargs))
    else:
        value = function(*known(args), **known(kwargs))
    dtype_of(value)  # other dtypes stay plain arrays
    if function.__name__.startswith("empty"):
        value[...] = 0
    return fixed(value)


@handles("arange linspace logspace geomspace")
def _sequence(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if function is np.linspace and has_tracers(args[:2]):
        return _linspace(function, *args, **kwargs)
    args, kwargs = known((args, kwargs))
    value = function(*args, **kwargs)
    wide = function(*args, **{key: x for key, x in kwargs.items() if key != "dtype"})
    if not isinstance(value, np.ndarray):
        raise Unsupported("with retstep=")
    if format_of(value.dtype) and wide.shape == value.shape:
        return wrap(constant(wide, value.dtype), value)  # float16 cannot count past 2048
    return fixed(value)


@by_rule
def _linspace(
    result: Any, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Node:
    working = np.linspace(concrete(start), concrete(stop), 1).dtype
    first, last, count = lift(start, working), lift(stop, working), known(num)
    steps = np.arange(count).reshape((-1,) + (1,) * max(first.ndim, last.ndim))
    parts = max(count - endpoint, 1)
    # Dividing last keeps a whole number exact, so that its floor can be decided.
    offsets = (last - first) * steps / parts if result == INT else (last - first) / parts * steps
    points = b.where((steps == parts) & endpoint, last, offsets + first)
    return b.floor(points) if result == INT else points


@handles("full")
def _full(function: Function, shape: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    value = function(known(shape), concrete(fill_value), *args, **kwargs)
    return wrap(lift(fill_value, value.dtype), value)


def like(handler: Function) -> Function:
    """An array like a selection is a selection too, unless it is given another shape."""
    lazily = on_selections(handler)
    return lambda *args, **kwargs: (handler if "shape" in kwargs else lazily)(*args, **kwargs)


def _full_like(function: Function, a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    value = function(concrete(a), concrete(fill_value), *known(args), **known(kwargs))
    return wrap(lift(fill_value, value.dtype), value)


handles("zeros_like ones_like empty_like")(like(_create))
handles("full_like")(like(_full_like))
