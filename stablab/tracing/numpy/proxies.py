"""Proxies for the functions, types and modules that NumPy's protocols do not reach."""

import math
import sys
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from stablab.tracing.numpy.dispatch import HANDLERS, RULED, dispatch, public_name
from stablab.tracing.numpy.recording import ACTIVE
from stablab.tracing.numpy.values import Traced, concrete, first_of_many, has_tracers, pack
from stablab.tracing.source import is_library

MODULES = {*RULED, "math", "cmath", "scipy", "scipy.spatial", "ml_dtypes"}
BUILTINS = {"float": float, "int": int, "complex": complex, "max": max, "min": min, "type": type}

_DISPATCHER = type(np.sum)
_CALLABLES = (type, np.ufunc, _DISPATCHER, FunctionType, BuiltinFunctionType)
_EXTENSIONS = (
    "cython_function_or_method",
    "fused_cython_function",
    "fortran",
    "_Function",
)  # types' names
# These give traced constants even when no argument is traced.
_MAKERS = """array asarray asanyarray ascontiguousarray copy zeros ones empty full eye identity tri
arange linspace logspace geomspace zeros_like ones_like empty_like full_like float16 float32"""
_ALWAYS = {*(f"np.{name}" for name in _MAKERS.split()), "ml_dtypes.bfloat16"}
_ON_ITERABLES = (max, min, math.fsum)


class Proxy:
    """Calls its original, unless a trace has to see the call."""

    def __init__(self, original: Any) -> None:
        self._original, self._name = original, public_name(original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self._original
        if (state := ACTIVE.get()) is None:
            return original(*concrete(args), **concrete(kwargs))
        args = state.adopted(original, args)
        if original in _ON_ITERABLES and len(args) == 1 and not isinstance(args[0], Traced):
            args = (list(args[0]),)
        # A rule makes the real call too, in which a library must get real arrays.
        is_real = state.in_rule and is_library(sys._getframe(1).f_code.co_filename)
        if (is_real or self._name not in _ALWAYS) and not has_tracers((args, kwargs)):
            return original(*args, **kwargs)
        if isinstance(original, np.ufunc):  # which sorts out `out`, and then dispatches itself
            return original(*map(_packed, args), **kwargs)
        return dispatch(self._name, original, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self._original, type):  # how NumPy reads it as a dtype
            return np.dtype(self._original)
        attribute = getattr(self._original, name)
        if isinstance(self._original, np.ufunc) and name in ("reduce", "accumulate", "outer"):
            return lambda *args, **kwargs: attribute(*map(_packed, args), **kwargs)
        return attribute

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._original)

    def __subclasscheck__(self, subclass: Any) -> bool:
        return issubclass(original_of(subclass), self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | original_of(other)

    def __ror__(self, other: Any) -> Any:
        return other | self._original

    def __eq__(self, other: object) -> bool:
        return bool(self._original == original_of(other))

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class _Type(Proxy):
    """`type`, which gives a traced array's class in the real call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Traced | TracingDtype):
            return args[0].__class__
        return type(*args, **kwargs)


def _packed(x: Any) -> Any:
    return pack(x) if has_tracers(x) else x


def original_of(x: Any) -> Any:
    return x._original if isinstance(x, Proxy) else x


class ModuleProxy:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = proxy(getattr(self._module, name))
        if type(found) in (Proxy, ModuleProxy):
            setattr(self, name, found)
        return found


class TracingDtype:
    """A dtype whose `type` can be called on traced values, and keeps constants in full."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.type = dtype, proxy(dtype.type)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # so that isinstance(x.dtype, np.dtype) holds
        return type(self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __str__(self) -> str:
        return str(self.dtype)


class _Joiner:
    """`np.r_[...]` and `np.c_[...]`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not has_tracers(parts) or any(isinstance(x, str | slice) for x in parts):
            return self._original[key]
        dtype = self._original[concrete(parts)].dtype
        join = np.hstack if self._original is np.r_ else np.column_stack
        return join([proxy(np.asarray)(x, dtype) for x in parts])


class _Vectorize(np.vectorize):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not has_tracers(args) or self.signature or self.excluded or kwargs:
            return super().__call__(*args, **kwargs)
        arrays = np.broadcast_arrays(*map(pack, args))
        function, firsts = proxy(self.pyfunc), (x.flat[0] for x in arrays)
        dtype = self.otypes[0] if self.otypes else first_of_many(function, *firsts).kind
        points = zip(*(x.ravel().tolist() for x in arrays), strict=True)
        return pack([function(*point) for point in points]).reshape(arrays[0].shape).astype(dtype)


def proxy(x: Any) -> Any:
    """What the user's code should find in place of `x` during a trace: mostly `x` itself."""
    if x is np.r_ or x is np.c_:
        return _Joiner(x)
    if x is np.vectorize:
        return _Vectorize
    if type(x) is np.vectorize:
        twin = object.__new__(_Vectorize)
        vars(twin).update(vars(x))
        return twin
    if type(x) is ModuleType:
        return _module_stand_in(x) if x.__name__ in MODULES else x
    if x is type:
        return _TYPE
    if is_compiled(x):
        return _known_proxy(x)
    if type(x) not in _CALLABLES or (type(x) is FunctionType and not _may_have_rule(x)):
        return x
    return _callable_stand_in(x) if type(x) is not type or _is_scalar_type(x) else x


def is_compiled(x: Any) -> bool:
    """Whether it is a compiled function that cannot take a traced array, even a constant one."""
    if type(x) is BuiltinFunctionType:
        return is_library(getattr(sys.modules.get(x.__module__), "__file__", None) or "<frozen>")
    return type(x).__name__ in _EXTENSIONS


def _may_have_rule(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("numpy", "scipy", "sklearn")


def _is_scalar_type(kind: type) -> bool:
    return kind in (float, int, complex) or issubclass(kind, np.generic)


@cache
def _module_stand_in(module: ModuleType) -> ModuleProxy:
    return ModuleProxy(module)


@cache
def _known_proxy(original: Any) -> Proxy:
    return Proxy(original)


def _callable_stand_in(x: Any) -> Any:
    if type(x) is BuiltinFunctionType and not isinstance(x.__self__, ModuleType | None):
        return x  # a bound method
    name = public_name(x)
    special = name.startswith("scipy.special.") and type(x) is not FunctionType
    return _known_proxy(x) if name in HANDLERS or special or type(x) is _DISPATCHER else x


_TYPE = _Type(type)
