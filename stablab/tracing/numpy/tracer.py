"""The object that the user's function sees: NumPy's and Python's interface on a traced array."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build, symmetric
from stablab.graph.node import apply
from stablab.tracing.numpy import masks
from stablab.tracing.numpy.dispatch import Function, dispatch, public_name, rule
from stablab.tracing.numpy.proxies import TracingDtype, proxy
from stablab.tracing.numpy.recording import ACTIVE, recording
from stablab.tracing.numpy.values import PYTHON_NUMBERS, Traced, TracedComplex, known, lift

_AS_FUNCTIONS = """all any argmax argmin argpartition argsort choose clip conj conjugate cumprod
cumsum diagonal dot max mean min nonzero prod ravel repeat round searchsorted squeeze std sum
swapaxes take trace var"""
_AS_PROPERTIES = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real, "imag": np.imag}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_DESCRIPTIONS = ("itemsize", "flags", "device")  # which hold for a selection of any length
_LEAVING = "the conversion to a plain {}"

rule(".detach", "")(lambda dtype, x: apply("detach", lift(x)))
rule(".matrix_power", "")(lambda dtype, x, exponent: build.matrix_power(lift(x), exponent=exponent))


class Tracer(Traced):
    """What a traced function gets in place of an array: the real values, with their node."""

    __array_priority__ = 100

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance(x, np.ndarray) answers as in the real call
        return type(self._value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = public_name(ufunc)
        if method == "__call__":
            return dispatch(name, ufunc, args, kwargs)
        return dispatch(f"ufunc.{method}", getattr(ufunc, method), args, kwargs, f"{name}.{method}")

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch(public_name(function), function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return proxy(np)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = np.array(known(self, _LEAVING.format("array")), dtype)
        array.flags.writeable = bool(copy)  # a write to it would not come back
        return array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._value, name)
        if name in _DESCRIPTIONS:
            return attribute
        if name in ("strides", "nbytes"):
            return getattr(self.value, name)
        if not callable(attribute):
            return getattr(known(self, f".{name}"), name)

        def method(x: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        return lambda *args, **kwargs: dispatch(f".{name}", method, (self, *args), kwargs)

    @property
    def dtype(self) -> Any:
        dtype = self._value.dtype
        return TracingDtype(dtype) if recording().casts_by_dtype else dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def size(self) -> int:
        return masks.count(self.selection) if self.selection else self.value.size

    @property
    def ndim(self) -> int:
        return self._value.ndim - (self.selection.rank - 1 if self.selection else 0)

    @property
    def base(self) -> Any:
        return self.view_of and self.view_of.root

    @property
    def flat(self) -> Any:
        flat = np.ravel(self)
        if not np.may_share_memory(flat.real, self.real):
            flat.flags.writeable = False
        return flat

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "flat"):
            recording().refuse(f"an assignment to .{name}")
        object.__setattr__(self, name, value)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        iter(self.value)  # a scalar raises here
        return (self[i] for i in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __getitem__(self, key: Any) -> Any:
        return dispatch("indexing", operator.getitem, (self, key), {}, "")

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch("assignment", operator.setitem, (self, key, value), {}, "")

    def __bool__(self) -> bool:
        bool(self.value)  # several elements raise here
        return bool(known(self if self.kind.kind == "b" else self != 0))

    def __index__(self) -> int:
        operator.index(self.value)  # a float raises here
        return operator.index(known(self))

    def __int__(self) -> int:
        return int(known(proxy(int)(self)))

    def __float__(self) -> float:
        return float(known(self, _LEAVING.format("float")))

    def __complex__(self) -> complex:
        return complex(known(self, _LEAVING.format("complex number")))

    def __hash__(self) -> int:
        hash(self.value)
        return hash(known(self, "a traced value as a key of a dict, set or cache"))

    def __round__(self, digits: int | None = None) -> Any:
        return dispatch("round", round, (self, digits), {})

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return known(self, "pickling").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy() if isinstance(self._value, np.ndarray) else self

    __copy__ = __deepcopy__

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.kind, order)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return dispatch(".astype", lambda x, to: x.astype(to, *args, **kwargs), (self, dtype), {})

    def _stablab_detach(self) -> Any:
        """Stop the gradient, where a catalogue op's library does."""
        return dispatch(".detach", np.copy, (self,), {}, "")

    def _stablab_matrix_power(self, exponent: float) -> Any:
        """The power of a positive definite matrix, which the catalogue needs and NumPy lacks."""
        return dispatch(
            ".matrix_power", symmetric.matrix_power, (self,), {"exponent": exponent}, ""
        )

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **kwargs: Any) -> None:
        self[...] = np.sort(self, axis, **kwargs)

    def partition(self, kth: Any, axis: int = -1, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, axis, **kwargs)

    def item(self, *place: Any) -> Any:
        if len(place) == 1 and not isinstance(place[0], tuple):
            return self.ravel()[place[0]].item()
        one = self[place[0] if len(place) == 1 else place] if place else self
        return dispatch(".item", lambda x: x.item(), (one,), {})

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()


class ComplexTracer(TracedComplex, Tracer):
    """The same interface on a traced complex array."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):
            getattr(self, name)[...] = value
        else:
            super().__setattr__(name, value)

    @property
    def flags(self) -> Any:
        return self.parts[0].flags  # type: ignore[attr-defined]


def _operator(name: str, ufunc: str, reflected: bool = False) -> Function:
    python = getattr(operator, f"__{name}__")

    def real(*values: Any) -> Any:
        try:
            return python(*values)
        except (OverflowError, ZeroDivisionError):  # the formula is the same where Python gives up
            if ACTIVE.get() is None or any(type(x) not in PYTHON_NUMBERS for x in values):
                raise
            return getattr(np, ufunc)(*(1.0 * x for x in values)).item()

    def method(self: Tracer, *others: Any) -> Any:
        for other in others:
            if other is None or isinstance(other, str) or recording().is_foreign(other):
                return NotImplemented
            if name == "mul" and isinstance(other, list | tuple) and isinstance(self, _INTEGERS):
                return NotImplemented  # a repeated list
        return dispatch(
            f"np.{ufunc}", real, (*others, self) if reflected else (self, *others), {}, ""
        )

    return method


def _in_place(name: str) -> Function:
    def method(self: Tracer, other: Any) -> Any:
        result = getattr(self, f"__{name}__")(other)
        if not isinstance(self._value, np.ndarray):
            return result
        if self.selection and result.selection:
            self.selection = result.astype(self.kind).selection
        else:
            self[...] = result
        return self

    return method


def _method(function: Function) -> Function:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _complete(define: Callable[[str, Any], None]) -> None:
    for name in _AS_FUNCTIONS.split():
        define(name, _method(getattr(np, name)))
    for name, function in _AS_PROPERTIES.items():
        define(name, property(_method(function)))  # type: ignore[arg-type]
    for name, ufunc in {**_UNARY, **_COMPARISONS, **_ARITHMETIC}.items():
        define(f"__{name}__", _operator(name, ufunc))
    for name, ufunc in _ARITHMETIC.items():
        define(f"__r{name}__", _operator(name, ufunc, reflected=True))
        define(f"__i{name}__", _in_place(name))


_INTEGERS = (int, np.integer)
_complete(partial(setattr, Tracer))
Traced.concrete_type, TracedComplex.concrete_type = Tracer, ComplexTracer
