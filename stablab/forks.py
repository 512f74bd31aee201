"""A few pieces of work side by side in forked processes, which start in milliseconds.

A joblib worker takes about a second to start, which is most of what a default sweep could save.
What a fork imports and caches is lost with it, so only a command that runs once asks for this,
and only while it has run nothing but the catalogue.
"""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_allowed = ContextVar("forks allowed", default=False)
_users_code_ran = threading.Event()
_needed_next = ContextVar[Sequence[str]]("modules to import while forks work", default=())


@contextmanager
def allowed(wanted: bool = True, needed_next: Sequence[str] = ()) -> Iterator[None]:
    """This process imports the modules `needed_next` while it waits for its forks."""
    tokens = _allowed.set(wanted), _needed_next.set(needed_next)
    try:
        yield
    finally:
        _allowed.reset(tokens[0])
        _needed_next.reset(tokens[1])


def forbid() -> None:
    """Users' code is about to load. It may start threads, such as OpenMP's, that a fork lacks."""
    _users_code_ran.set()


def available() -> bool:
    """Forking is unsafe beside other threads, which PyTorch and JAX have, and on macOS."""
    return (
        _allowed.get()
        and not _users_code_ran.is_set()
        and sys.platform == "linux"
        and len(os.sched_getaffinity(0)) > 1
        and threading.active_count() == 1
        and not {"torch", "jax"} & sys.modules.keys()
    )


@cache
def follow(parent: int) -> None:
    """In a child process: leave Ctrl-C to the parent, and end with it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()


def side_by_side(work: Callable[[_Item], _Answer], items: Sequence[_Item]) -> Iterator[_Answer]:
    """As `map`. What fails in a fork is redone here, so its error is that of a serial run."""
    if len(items) < 2 or not available():
        yield from map(work, items)
        return
    import multiprocessing

    context, parent = multiprocessing.get_context("fork"), os.getpid()
    forks, receivers = [], []

    def serve(item: _Item, sender: Any) -> None:
        _allowed.set(False)
        follow(parent)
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
        for module in _needed_next.get():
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
