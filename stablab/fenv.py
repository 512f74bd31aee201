"""The processor's floating-point mode: the user's for the user's code, and IEEE's for ours.

`torch.set_flush_denormal(True)`, or loading a library built with -ffast-math, makes the whole
thread treat subnormals as zero. The enclosures of the truth are wrong in that mode.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ENVIRONMENT_BYTES = 256  # more than any platform's fenv_t

_C = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_thread = threading.local()  # `users` holds the user's mode while ours is in force


def _current() -> Any:
    _C.fegetenv(mode := ctypes.create_string_buffer(_ENVIRONMENT_BYTES))
    return mode


# On Linux, FE_DFL_ENV. Elsewhere, the mode in which stablab was imported stands for it.
_DEFAULT = ctypes.c_void_p(-1) if sys.platform == "linux" else _current()


def _switch(mode: Any) -> Any:
    """Set a mode, and return the one that was in force."""
    before = _current()
    _C.fesetenv(mode)
    return before


@contextmanager
def ieee_mode() -> Iterator[None]:
    """A context for stablab's own work. Afterwards the thread is as the user's code left it."""
    if getattr(_thread, "users", None) is not None:
        yield
        return
    _thread.users = _switch(_DEFAULT)
    try:
        yield
    finally:
        _switch(_thread.users)
        _thread.users = None


@contextmanager
def users_mode() -> Iterator[None]:
    """A context for the user's code. A mode that it sets holds for its later calls."""
    if (mode := getattr(_thread, "users", None)) is None:
        yield
        return
    ours, _thread.users = _switch(mode), None
    try:
        yield
    finally:
        _thread.users = _switch(ours)


@users_mode()
def flushes_subnormals() -> bool:
    """Whether the user's code runs with subnormals flushed to zero."""
    return sys.float_info.min / 2 == 0
