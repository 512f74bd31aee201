"""Mapping a function over a few items, each in a fork of this process.

A pool's worker takes about a second to start, which is most of what a short job could save. A fork
starts at once and needs no function pickled, but is safe only while there is one thread.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any, TypeVar

from stablab.parallel.pool import follow_parent
from stablab.tracing.frameworks import EXTRAS

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")
# None forbids forks. Otherwise these modules are imported while the forks work.
_forking = ContextVar[Sequence[str] | None]("forking", default=None)
_users_code_ran = threading.Event()


@contextmanager
def forks_allowed(needed_next: Sequence[str] = ()) -> Iterator[None]:
    """Let `map_forked` fork, and import the modules `needed_next` while it waits.

    What a fork imports and caches is lost with it, so only a command that runs once asks for this.
    """
    token = _forking.set(needed_next)
    try:
        yield
    finally:
        _forking.reset(token)


def forbid_forks() -> None:
    """Note that users' code is about to load. It may start threads, which a fork would lack."""
    _users_code_ran.set()


def can_fork() -> bool:
    """Whether forking is allowed and safe. It is not beside other threads, or on macOS."""
    return (
        _forking.get() is not None
        and not _users_code_ran.is_set()
        and sys.platform == "linux"
        and len(os.sched_getaffinity(0)) > 1
        and threading.active_count() == 1
        and sys.modules.keys().isdisjoint(EXTRAS)
    )


def map_forked(work: Callable[[_Item], _Answer], items: Sequence[_Item]) -> Iterator[_Answer]:
    """Map with a fork for each item, if `can_fork`. What fails in a fork is redone here."""
    if len(items) < 2 or not can_fork():
        yield from map(work, items)
        return
    import multiprocessing

    context, parent = multiprocessing.get_context("fork"), os.getpid()
    forks, receivers = [], []

    def serve(item: _Item, sender: Any) -> None:
        _forking.set(None)
        follow_parent(parent)
        with suppress(BaseException):
            sender.send(work(item))

    gc.freeze()  # or each fork's collector would touch, and so copy, every inherited object
    try:
        for item in items:
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(receiver)
            with sender, suppress(OSError):
                (fork := context.Process(target=serve, args=(item, sender))).start()
                forks.append(fork)
        for module in _forking.get() or ():
            import_module(module)
        for item, receiver in zip(items, receivers, strict=True):
            try:
                answers = [receiver.recv()]
            except (EOFError, OSError):
                answers = []
            yield answers[0] if answers else work(item)
    finally:
        gc.unfreeze()
        for fork in forks:
            fork.kill()
            fork.join()
        for receiver in receivers:
            receiver.close()
