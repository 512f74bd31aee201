"""NumPy functions with no rule of their own: their Python source is traced like the user's."""

from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from stablab.errors import TraceError
from stablab.tracing.numpy.dispatch import ANY_OTHER, COMPLEX, Function, handles
from stablab.tracing.numpy.proxies import BUILTINS, ModuleProxy, proxy
from stablab.tracing.numpy.recording import recording
from stablab.tracing.numpy.values import tracers
from stablab.tracing.refusal import Unsupported


class _Globals(dict[str, Any]):
    """A module's names as seen through proxies, leaving the module itself alone."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({key: x for key, x in real.items() if key.startswith("__")})
        self.real = real

    def __missing__(self, name: str) -> Any:
        x = self.real[name] if name in self.real else BUILTINS[name]
        found = ModuleProxy(x) if x is np._core.numeric else proxy(x)  # type: ignore[attr-defined]
        self[name] = _rebound(x) if found is x and type(x) is FunctionType else found
        return self[name]


@cache
def _rebound(source: FunctionType) -> FunctionType:
    namespace = _Globals(source.__globals__)
    copy = FunctionType(source.__code__, namespace, None, source.__defaults__, source.__closure__)
    copy.__kwdefaults__ = source.__kwdefaults__
    return copy


@handles(ANY_OTHER, "")
@handles("average linalg.matrix_power linalg.multi_dot", COMPLEX + "np.")
def _through_source(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    source = getattr(function, "_implementation", None)
    floats = any(x.kind.kind not in "biu" and x.varies for x in tracers([args, kwargs]))
    if type(source) is not FunctionType or not floats:
        raise Unsupported
    state = recording()
    earlier = state.refusal
    try:
        return _rebound(source)(*args, **kwargs)
    except (TraceError, TypeError, AttributeError) as error:
        state.refusal = earlier  # to name the function that the user called, not a step of it
        raise Unsupported from error
