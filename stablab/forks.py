"""A few pieces of work side by side in forked processes, which start in milliseconds.

A joblib worker takes about a second to start, which is most of what a default sweep could save.
What a fork imports and caches is lost with it, so only a command that runs once asks for this.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

_Item, _Answer = TypeVar("_Item"), TypeVar("_Answer")

_allowed = ContextVar("forks allowed", default=False)


@contextmanager
def allowed(wanted: bool = True) -> Iterator[None]:
    token = _allowed.set(wanted)
    try:
        yield
    finally:
        _allowed.reset(token)


def available() -> bool:
    """Forking is unsafe beside other threads, which PyTorch and JAX have, and on macOS."""
    return (
        _allowed.get()
        and sys.platform == "linux"
        and len(os.sched_getaffinity(0)) > 1
        and threading.active_count() == 1
        and not {"torch", "jax"} & sys.modules.keys()
    )


def side_by_side(work: Callable[[_Item], _Answer], items: Sequence[_Item]) -> Iterator[_Answer]:
    """As `map`. What fails in a fork is redone here, so its error is that of a serial run."""
    if len(items) < 2 or not available():
        yield from map(work, items)
        return
    import multiprocessing

    context = multiprocessing.get_context("fork")
    forks, receivers = [], []

    def serve(item: _Item, sender: Any) -> None:
        _allowed.set(False)
        for receiver in receivers:  # so that sending fails if the parent is killed
            receiver.close()
        with suppress(BaseException):
            sender.send(work(item))

    try:
        for item in items:
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(receiver)
            with sender, suppress(OSError):
                (fork := context.Process(target=serve, args=(item, sender))).start()
                forks.append(fork)
        for item, receiver in zip(items, receivers, strict=True):
            try:
                answers = [receiver.recv()]
            except (EOFError, OSError):
                answers = []
            yield answers[0] if answers else work(item)
    finally:
        for fork in forks:
            fork.kill()
            fork.join()
        for receiver in receivers:
            receiver.close()
