"""From a call on traced arrays to its handler, by the function's public name."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from stablab.tracing.numpy.recording import ACTIVE, recording
from stablab.tracing.numpy.values import (
    NotReal,
    Traced,
    TracedComplex,
    concrete,
    dtype_of,
    each,
    known,
    lift,
    pack,
    tracers,
    wrap,
)
from stablab.tracing.refusal import Unsupported

Function: TypeAlias = Callable[..., Any]

# A handler takes the real function and then its arguments.
HANDLERS: dict[str, Function] = {}
ANY_OTHER = "np.*"  # the key of the handler for NumPy functions that have none of their own
COMPLEX = "complex "  # before the key of a handler for complex numbers
_TAKE_OUT: set[Function] = set()

_NOT_GIVEN = np._NoValue
# The modules whose functions have rules.
RULED = """numpy numpy.linalg numpy.fft scipy.special scipy.linalg scipy.fft
scipy.spatial.distance""".split()  # noqa: SIM905


@cache
def public_name(function: Function) -> str:
    name = getattr(function, "__name__", repr(function))
    for module in RULED:
        if module in sys.modules and vars(sys.modules[module]).get(name) is function:
            return f"{module.replace('numpy', 'np')}.{name}"
    module = getattr(function, "__module__", None) or "builtins"
    return name if module == "builtins" else f"{module.replace('numpy', 'np', 1)}.{name}"


def handles(names: str | Iterable[str], prefix: str = "np.") -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        for name in names.split() if isinstance(names, str) else names:
            HANDLERS[prefix + name] = handler
        return handler

    return register


def takes_out(handler: Function) -> Function:
    """Mark a handler that is given `out=`. Any other's result is written to all of `out`."""
    _TAKE_OUT.add(handler)
    return handler


def _lacking(error: Exception) -> Unsupported:
    """The refusal of arguments that a rule does not take, by name if Python gave one."""
    keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    return Unsupported(f"with {keyword[1]}=" if keyword else "with these arguments")


def real_call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except np.linalg.LinAlgError:
        if not (args and np.ndim(a := args[0]) > 1 and recording().questions.is_forced):
            raise
    identity = np.zeros_like(a) + np.eye(np.shape(a)[-2], np.shape(a)[-1], dtype=bool)
    return function(identity, *args[1:], **kwargs)


def by_rule(rule: Function, read: Function = dtype_of) -> Function:
    """A handler that makes the real call, then `rule(dtype that came back, *arguments)`."""

    def handler(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        value = real_call(function, concrete(args), concrete(kwargs))
        dtype = read(value[0] if isinstance(value, tuple) else value)
        try:
            return wrap(rule(dtype, *args, **kwargs), value)
        except (TypeError, ValueError, IndexError) as error:
            raise _lacking(error) from error  # NumPy took these arguments, so the lack is ours

    return handler


def rule(names: str, prefix: str = "np.") -> Callable[[Function], Function]:
    def register(build: Function) -> Function:
        handles(names, prefix)(by_rule(build))
        return build

    return register


def dispatch(
    name: str,
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: str | None = None,
) -> Any:
    state = ACTIVE.get()
    if state is None:  # a traced constant that the user's code has cached
        return _on_known_values(name, function, args, kwargs)
    with state.calling(name if call is None else call):
        try:
            given = {key: x for key, x in kwargs.items() if x is not _NOT_GIVEN}
            return _by_handler(name, function, args, given)
        except Unsupported as lack:
            what = lack.after(call or name)
        return _on_known_values(what, function, args, kwargs)


def _by_handler(name: str, function: Function, args: Sequence[Any], kwargs: Any) -> Any:
    """The handler for real numbers is tried first, since many things can make a result complex."""
    other = HANDLERS.get(COMPLEX + name)
    if other is None or not any(isinstance(x, TracedComplex) for x in tracers([args, kwargs])):
        try:
            return _with_out(HANDLERS.get(name) or HANDLERS[ANY_OTHER], function, args, {**kwargs})
        except NotReal:
            if other is None:
                raise
    return _with_out(other, function, args, kwargs)


def _with_out(handler: Function, function: Function, args: Sequence[Any], kwargs: Any) -> Any:
    out = kwargs.pop("out", None)
    if isinstance(out, tuple) and len(out) == 1:
        out = out[0]
    if out is None:
        return _handle(handler, function, args, kwargs)
    target = writable(out)
    if handler in _TAKE_OUT:
        return _handle(handler, function, args, {**kwargs, "out": target})
    result = _handle(handler, function, args, kwargs)
    if (
        target.kind.kind in "biu" and pack(result).kind.kind not in "biu"
    ):  # NumPy may convert at any step
        raise Unsupported(f"of floats with an out= of {target.kind}")
    target[...] = result
    return out


def _handle(handler: Function, function: Function, args: Sequence[Any], kwargs: Any) -> Any:
    try:
        return handler(function, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise _lacking(error) from error  # the handler does not take them


def writable(x: Any) -> Any:
    if not isinstance(x, Traced):
        raise Unsupported("with a write into an array that the trace does not follow")
    return x


def _on_known_values(
    what: str, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Make a call that has no rule, on constants and on integers taken as conditions."""
    arrays = [x for x in tracers([args, kwargs]) if isinstance(x.value, np.ndarray)]
    settled = {id(x): known(x, what) for x in tracers([args, kwargs])}  # a copy, if it varies
    settled_args, settled_kwargs = each(lambda x: settled[id(x)], (args, kwargs))
    before = [settled[id(x)].tobytes() for x in arrays]
    result = function(*settled_args, **settled_kwargs)
    for x, old in zip(arrays, before, strict=True):
        if settled[id(x)].tobytes() != old:
            _follow_write(x, settled[id(x)])
    return result


def _follow_write(x: Traced, new: Any) -> None:
    if isinstance(x, TracedComplex):
        for part, own in zip(x.parts, (new.real, new.imag), strict=True):
            _follow_write(part, own)
    else:
        x.value[...] = new
        x.overwrite(lift(x.value))
