"""Chunks measured in other processes, through joblib: on this machine, or on a Dask cluster."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import joblib

from stablab.analysis.dispatch.parcel import behaviour, pack, unpack
from stablab.analysis.dispatch.survey import Survey
from stablab.analysis.plan import Chunk
from stablab.crashes import starting_workers
from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.forks import follow
from stablab.tracing.calling import USER_EXCEPTIONS, describe

if TYPE_CHECKING:
    from stablab.analysis.lab import Lab

_MOST_CHUNKS = 32  # of a task: enough to hide the cost of sending it, and little to lose
_TASKS_PER_WORKER = 8
CONNECT_SECONDS = 10
_SILENT_SECONDS = 1800  # joblib would wait for ever on a task that Dask has given up

_ONE_AT_A_TIME = threading.Lock()  # tracing patches modules, and a Dask worker may have threads


class Task(NamedTuple):
    """A plain tuple, since joblib scatters other objects, and they are lost with their worker."""

    parcel: bytes
    start: int  # among the lab's chunks
    stop: int
    versions: dict[str, str]
    behaviour: str
    parent: int | None  # the process that a local worker should not outlive


class Unsent(Exception):
    """Workers cannot do this study as this process would."""


def locally(lab: "Lab", start: int, jobs: int) -> Iterator[Survey]:
    """Surveys of the chunks from `start` on, in order. They stop early if workers cannot go on."""
    try:
        yield from _share(lab, start, jobs, os.getpid(), {"backend": "loky"})
    except (Unsent, BrokenExecutor):
        return


def on_cluster(lab: "Lab", start: int, address: str) -> Iterator[Survey]:
    with _connected(address) as client:
        workers = max(sum(client.nthreads().values()), 2)
        backend = {"backend": "dask", "client": client, "wait_for_workers_timeout": 0}
        try:
            yield from _share(lab, start, workers, None, backend, _SILENT_SECONDS)
        except Unsent as error:
            raise StablabError(f"the cluster cannot run this study: {error}") from error
        except (CancelledError, OSError, RuntimeError) as error:
            if client.status == "running":
                raise
            raise StablabError(f"the cluster at {address} was lost") from error
        except joblib.parallel.TimeoutError as error:
            raise StablabError(
                f"the cluster at {address} sent no result for {_SILENT_SECONDS // 60} minutes"
            ) from error


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
        from distributed.comm import resolve_address
    except ImportError as error:
        raise StablabError("--cluster needs Dask: pip install 'stablab[dask]'") from error
    try:
        resolve_address(address)  # a client with a malformed one takes 20 s to give up
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise StablabError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    logs = logging.getLogger("distributed.client"), logging.getLogger("distributed.utils")
    for log in logs:
        log.addFilter(_has_no_traceback)
    try:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError as error:
            raise StablabError(f"the cluster at {address} has no workers") from error
        yield client
    finally:
        client.close()
        for log in logs:
            log.removeFilter(_has_no_traceback)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """A lost scheduler gets one message of ours instead."""
    return not record.exc_info


def _share(
    lab: "Lab",
    start: int,
    workers: int,
    parent: int | None,
    backend: dict[str, Any],
    timeout: float | None = None,
) -> Iterator[Survey]:
    tasks = list(_tasks(lab, start, workers, parent))
    with joblib.parallel_config(**backend):
        if parent and joblib.effective_n_jobs(workers) == 1:
            raise Unsent("this process may not start others")
        # Dask decides its own number of workers, and joblib would take 1 to mean none.
        parallel = joblib.Parallel(
            min(workers, max(len(tasks), 2)), return_as="generator", batch_size=1, timeout=timeout
        )
        with starting_workers():
            answers = parallel(joblib.delayed(_work)(*task) for task in tasks)
    try:
        for task, answer in zip(tasks, answers, strict=True):
            if isinstance(answer, str):
                raise Unsent(answer)
            # A task that raised is redone here, so that the error is the one of a serial run.
            yield answer or lab.survey(task.start, task.stop)
    finally:
        with warnings.catch_warnings(action="ignore"):  # that unfinished tasks are dropped
            answers.close()


def _tasks(lab: "Lab", start: int, workers: int, parent: int | None) -> Iterator[Task]:
    parcel = pack(lab)
    if parcel.content is None:
        raise Unsent(f"it cannot be pickled: {parcel.problem}")
    chunks: Sequence[Chunk] = lab.chunks[start:]
    size = min(max(len(chunks) // (workers * _TASKS_PER_WORKER), 1), _MOST_CHUNKS)
    versions = lab.versions
    for fmt, alike in groupby(chunks, lambda chunk: chunk.fmt):
        stop, expected = start + len([*alike]), behaviour(lab.bench(fmt, lab.length))
        for first in range(start, stop, size):
            yield Task(parcel.content, first, min(first + size, stop), versions, expected, parent)
        start = stop


@ieee_mode()
def _work(*parts: Any) -> Survey | str | None:
    """In a worker: the survey; or why this worker cannot make it; or None if measuring raised."""
    task = Task(*parts)
    if task.parent == os.getppid():
        follow(task.parent)
    with _ONE_AT_A_TIME:
        try:
            lab = _lab(task.parcel)
            for name, version in task.versions.items():
                if (own := lab.versions.get(name)) != version:
                    return f"a worker has {name} {own}, and this machine has {version}"
            if behaviour(lab.bench(lab.chunks[task.start].fmt, lab.length)) != task.behaviour:
                return "the function gives other results on a worker than on this machine"
        except USER_EXCEPTIONS as error:
            return f"loading it on a worker raised {describe(error)}"
        try:
            return lab.survey(task.start, task.stop)
        except USER_EXCEPTIONS:
            return None


_lab = lru_cache(maxsize=2)(unpack)
