"""From JAX's tracebacks to the user's line and the library function called there."""

import inspect
from functools import cache
from itertools import takewhile
from types import CodeType, ModuleType
from typing import Any, TypeAlias

import jax
import jax.scipy.linalg
import jax.scipy.signal
import jax.scipy.special
import jax.scipy.stats
from jax._src.source_info_util import Traceback

from stablab.graph.node import Origin
from stablab.tracing.source import is_outside, is_users

Site: TypeAlias = tuple[tuple[CodeType, int], ...]  # code and instruction offsets, innermost first


def code_of(function: Any) -> CodeType | None:
    """The Python code behind `jit`, `custom_jvp` and ufuncs."""
    inner = getattr(function, "_func", function)
    return getattr(inspect.unwrap(inner), "__code__", None)


@cache
def public_names() -> dict[CodeType, str]:
    modules: dict[str, ModuleType] = {
        "lax": jax.lax,
        "jnp.linalg": jax.numpy.linalg,
        "jnp.fft": jax.numpy.fft,
        "jax.scipy.linalg": jax.scipy.linalg,
        "jax.scipy.signal": jax.scipy.signal,
        "jax.scipy.special": jax.scipy.special,
        "jax.nn": jax.nn,
        "jnp": jax.numpy,
    }
    for name, module in vars(jax.scipy.stats).items():
        if isinstance(module, ModuleType):
            modules[f"jax.scipy.stats.{name}"] = module
    return {
        code: f"{prefix}.{name}"
        for prefix, module in modules.items()
        for name, function in vars(module).items()
        if callable(function) and (code := code_of(function)) and code.co_name == name
    }


def locate(frames: Site) -> tuple[Site, Origin | None]:
    """The user's own frames, and where the innermost of them stands."""
    frames = tuple(takewhile(lambda frame: not is_outside(frame[0].co_filename), frames))
    users = [i for i, (code, _) in enumerate(frames) if is_users(code.co_filename)]
    if not users:
        return (), None
    code, instruction = frames[users[0]]
    line, start, last_line, end = Traceback.code_addr2location(code, instruction)
    names = public_names()
    call = next((names[inner] for inner, _ in frames[: users[0]][::-1] if inner in names), "")
    columns = (start, end) if line == last_line and start >= 0 else None
    return tuple(frames[i] for i in users), Origin(code.co_filename, line, columns, call)
