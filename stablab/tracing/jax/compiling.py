"""Compiling each program once.

An eager `scan` or `cond` whose body is a local function is compiled again at every call, since JAX
knows the body by its identity. Called point by point, that would be nearly all of a study's time.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from jax._src import compiler

_MOST_PROGRAMS = 128
_programs: dict[tuple[Any, ...], Any] = {}  # the least recently used first


@contextmanager
def reusing_programs() -> Iterator[None]:
    """Let XLA's executables be found by the text of their programs."""
    compile_anew = compiler.backend_compile_and_load

    def compiled(backend: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> Any:
        if callbacks:  # which the text does not tell apart
            return compile_anew(backend, module, devices, options, callbacks)
        text = module.operation.get_asm(binary=True, enable_debug_info=False)
        key = hashlib.sha256(text).digest(), devices, options.SerializeAsString()
        found = _programs.pop(key, None) or compile_anew(backend, module, devices, options, ())
        _programs[key] = found
        if len(_programs) > _MOST_PROGRAMS:
            del _programs[next(iter(_programs))]
        return found

    with patch.object(compiler, "backend_compile_and_load", compiled):
        yield
