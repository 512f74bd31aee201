"""Making and moving complex arrays. A move is made on each part, so that views stay views."""

from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.tracing.numpy import shapes
from stablab.tracing.numpy.dispatch import COMPLEX, HANDLERS, Function, handles
from stablab.tracing.numpy.masks import on_selections, selection_of
from stablab.tracing.numpy.values import (
    Traced,
    TracedComplex,
    concrete,
    fixed,
    has_tracers,
    known,
    lift_complex,
    part_dtype,
    wrap,
)
from stablab.tracing.refusal import Unsupported


def parts_of(x: Any, dtype: Any) -> tuple[Any, Any]:
    """The parts of anything array-like, as traced arrays of a real dtype."""
    return _convert(lambda a: np.asarray(a, np.result_type(dtype, 1j)), x).parts


def common_part(*operands: Any) -> np.dtype[Any]:
    """The dtype of each part of a result that is computed from these operands."""
    whole = (chosen.full if (chosen := selection_of(x)) else x for x in operands)
    values = [np.asarray(x) if isinstance(x, list | tuple) else x for x in concrete([*whole])]
    return np.empty(0, np.result_type(*values, 1j)).real.dtype


def _joined(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return type(real)(map(_joined, real, imag))
    return TracedComplex.concrete_type(real, imag)


@on_selections
def _convert(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any call that gives the same numbers in another container or dtype."""
    value = function(given := concrete(x), *args, **kwargs)
    if value is given and isinstance(x, Traced | np.ndarray):
        return x if isinstance(x, Traced) else fixed(value)
    if np.asarray(value).dtype == bool:
        return x != 0
    if not np.iscomplexobj(value):
        return shapes.convert(function, x.real, *args, **kwargs)
    return wrap(c.partwise(b.reshape, lift_complex(x, part_dtype(value)), np.shape(value)), value)


handles(".astype .item np.astype np.complex64 np.complex128", COMPLEX)(_convert)


@handles("array asarray asanyarray ascontiguousarray asfortranarray copy", COMPLEX + "np.")
def _array(function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, np.ndarray) and not has_tracers(x):
        value = function(x, *args, **kwargs)
        return value if np.may_share_memory(value, x) else fixed(value)
    return _convert(function, x, *args, **kwargs)


@handles("complex", COMPLEX)
def _complex(function: Function, real: Any = 0, imag: Any = 0) -> Any:
    x, y = (c.partwise(b.reshape, lift_complex(v, float), ()) for v in (real, imag))
    return wrap(x + c.Complex(-y.imag, y.real), function(*concrete((real, imag))))


@handles("zeros ones eye identity empty", COMPLEX + "np.")
def _create(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    made = np.zeros if function is np.empty else function
    return fixed(made(*known(args), **known(kwargs)))


@handles("full", COMPLEX + "np.")
def _full(function: Function, shape: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    value = function(known(shape), concrete(fill_value), *args, **kwargs)
    return wrap(lift_complex(fill_value, part_dtype(value)), value)


@handles("zeros_like ones_like empty_like full_like", COMPLEX + "np.")
@shapes.like
def _create_like(function: Function, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    made = np.zeros_like if function is np.empty_like else function
    value = made(concrete(a), *concrete(args), **concrete(kwargs))
    if function is not np.full_like or not np.iscomplexobj(value):
        return fixed(value)
    return wrap(lift_complex(args[0] if args else kwargs["fill_value"], part_dtype(value)), value)


@handles("real imag", COMPLEX + "np.")
def _part(function: Function, val: Any) -> Any:
    return val.parts[function is np.imag]


def on_each_part(name: str) -> Function:
    """The handler of a function that moves or adds up the elements of its first argument."""

    def handler(function: Function, z: Any, /, *args: Any, **kwargs: Any) -> Any:
        if added := kwargs.keys() & {"initial", "constant_values"}:
            raise Unsupported(f"of complex numbers with {added.pop()}=")
        dtype = kwargs.pop("dtype", None)
        if dtype is not None and np.dtype(dtype).kind != "c":
            raise Unsupported(f"of complex numbers with dtype={np.dtype(dtype)}")
        if dtype is not None or not isinstance(z, TracedComplex):
            z = _convert(np.asarray, z, dtype)
        if not isinstance(z, TracedComplex):
            raise Unsupported("with these complex arguments")
        return _joined(*(HANDLERS[name](function, part, *args, **kwargs) for part in z.parts))

    return handler


for _name in ("indexing", *(f"np.{x}" for x in (*shapes.MOVES, "pad", "take_along_axis"))):
    if _name != "np.real":
        handles([_name], COMPLEX)(on_each_part(_name))


@handles("atleast_1d atleast_2d atleast_3d", COMPLEX + "np.")
def _at_least(function: Function, *arrays: Any) -> Any:
    moved = tuple(
        _joined(*map(function, x.parts)) if isinstance(x, TracedComplex) else function(x)
        for x in arrays
    )
    return moved[0] if len(moved) == 1 else moved


@handles("broadcast_arrays meshgrid", COMPLEX + "np.")
def _broadcast(function: Function, *arrays: Any, **kwargs: Any) -> Any:
    packed = [_convert(np.asarray, x) if np.iscomplexobj(x) else x for x in arrays]
    real, imag = (
        function(*(x.parts[n] if isinstance(x, TracedComplex) else x for x in packed), **kwargs)
        for n in (0, 1)
    )
    return tuple(
        _joined(p, q) if isinstance(x, TracedComplex) else p
        for x, p, q in zip(packed, real, imag, strict=True)
    )


@handles("concatenate stack hstack vstack dstack column_stack", COMPLEX + "np.")
def _join(function: Function, arrays: Any, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    part = common_part(*map(np.asarray, concrete([*arrays])))
    sides = zip(*(parts_of(x, part) for x in arrays), strict=True)
    joined = _joined(*(function(side, *args, **kwargs) for side in sides))
    return joined if dtype is None else joined.astype(dtype)


@handles("append", COMPLEX + "np.")
def _append(function: Function, arr: Any, values: Any, axis: Any = None) -> Any:
    part = common_part(*map(np.asarray, concrete([arr, values])))
    sides = zip(parts_of(arr, part), parts_of(values, part), strict=True)
    return _joined(*(function(old, new, axis) for old, new in sides))


@handles("assignment", COMPLEX)
def _set(function: Function, x: Any, key: Any, value: Any) -> None:
    if not isinstance(x, TracedComplex):
        raise Unsupported("of complex numbers to a real array")
    # Copied first, since the value may be a view of the part that is written first.
    new = _convert(np.array, value, x.kind)
    for part, own in zip(x.parts, new.parts, strict=True):
        function(part, key, own)


@handles("at", COMPLEX + "ufunc.")
def _at(function: Any, x: Any, key: Any, value: Any) -> None:
    if function.__self__ not in (np.add, np.subtract) or not isinstance(x, TracedComplex):
        raise Unsupported("with complex numbers")
    for part, own in zip(x.parts, parts_of(value, common_part(x)), strict=True):
        function(part, key, own)
