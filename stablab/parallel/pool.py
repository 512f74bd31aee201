"""A pool of worker processes, which maps a function over items and keeps their order.

Workers come from joblib, on this machine or on a Dask cluster.
"""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from stablab.crashes import starting_workers
from stablab.fenv import ieee_mode

_Answer = TypeVar("_Answer")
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
        follow_parent(parent)
    with _one_at_a_time:
        return function(*task)


@cache
def follow_parent(parent: int) -> None:
    """In a child process: leave Ctrl-C to the parent, and end with it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()
