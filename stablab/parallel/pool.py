"""A pool of worker processes, which maps a function over items and keeps their order.

Workers come from joblib, on this machine or on a Dask cluster. One takes about a second to start,
which is most of what a short job could save, so `map_forked` forks them where that is safe.
"""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from stablab.crashes import starting_workers
from stablab.fenv import ieee_mode
from stablab.tracing.frameworks import EXTRAS

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")
# None forbids forks. Otherwise these modules are imported while the forks work.
_forking = ContextVar[Sequence[str] | None]("forking", default=None)
_users_code_ran = threading.Event()
_one_at_a_time = threading.Lock()  # tracing patches modules, and a Dask worker may have threads


@dataclass(frozen=True)
class Pool:
    """A number of workers, and how joblib reaches them."""

    size: int
    backend: Mapping[str, Any]  # for joblib
    timeout: float | None = None  # seconds without a result

    @classmethod
    def local(cls, jobs: int | None = None) -> "Pool":
        """Up to `jobs` workers, or one for each core. Its size is 1 if none may be started."""
        import joblib

        with joblib.parallel_config(backend="loky"):
            return cls(joblib.effective_n_jobs(jobs or -1), {"backend": "loky"})

    def map(
        self, function: Callable[..., _Answer], tasks: Sequence[tuple[Any, ...]]
    ) -> Generator[_Answer, None, None]:
        """Yield `function(*task)` for each task, in order.

        Give plain values: joblib scatters other objects, and they are lost with their worker.
        """
        import joblib

        work = joblib.delayed(partial(_work, function, os.getpid()))
        with joblib.parallel_config(**self.backend):
            # Dask decides its own number of workers, and joblib would take 1 to mean none.
            jobs = min(self.size, max(len(tasks), 2))
            run = joblib.Parallel(jobs, return_as="generator", batch_size=1, timeout=self.timeout)
            with starting_workers():
                answers = run(work(*task) for task in tasks)
        try:
            for answer in answers:  # noqa: UP028 (`yield from` would close it with a warning)
                yield answer
        finally:
            with warnings.catch_warnings(action="ignore"):  # that unfinished tasks are dropped
                answers.close()


@ieee_mode()
def _work(function: Callable[..., _Answer], parent: int, *task: Any) -> _Answer:
    if parent == os.getppid():
        _follow(parent)
    with _one_at_a_time:
        return function(*task)


@cache
def _follow(parent: int) -> None:
    """In a child process: leave Ctrl-C to the parent, and end with it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()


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
        _follow(parent)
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
