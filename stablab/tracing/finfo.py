"""Giving a function's float64 run the answers that `finfo` gave it in a narrower format.

Otherwise `clip(p, finfo(p.dtype).eps, 1)` would be another function in each.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any, TypeAlias
from unittest.mock import patch

from stablab.tracing.source import is_outside

Site: TypeAlias = tuple[tuple[CodeType, int], ...]  # each caller's code and line
_OWNERS = ("numpy", "torch", "jax.numpy")


@contextmanager
def recorded() -> Iterator[dict[Site, Any]]:
    """Collect what `finfo` answers in the block, by where it is called."""
    answers: dict[Site, Any] = {}
    with _intercepted(answers.setdefault):
        yield answers


@contextmanager
def replayed(answers: Mapping[Site, Any]) -> Iterator[None]:
    """Make `finfo` give these answers in the block, whatever dtype it is asked about."""
    with _intercepted(answers.get) if answers else ExitStack():
        yield


@contextmanager
def _intercepted(answer: Callable[[Site, Any], Any]) -> Iterator[None]:
    def wrapped(finfo: Callable[..., Any]) -> Callable[..., Any]:
        def ask(*args: Any, **keywords: Any) -> Any:
            own = finfo(*args, **keywords)
            return answer(site, own) if (site := _site()) else own

        return ask

    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _OWNERS)):
            stack.enter_context(patch.object(module, "finfo", wrapped(module.finfo)))
        yield


def _site() -> Site:
    """The frames that led to a call of `finfo`; none if JAX asks, which knows its own dtypes."""
    frame, frames = sys._getframe(2), []
    if _is_jax(frame.f_globals):
        return ()
    while frame.f_back and not is_outside(frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__"))
        # The frames between an adapter and the function differ from one kind of call to another.
        if not (_is_jax(frame.f_globals) or module.startswith("stablab.tracing")):
            frames.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(frames)


def _is_jax(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] == "jax"
