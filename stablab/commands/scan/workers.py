"""Sharing a scan's functions among sandboxes, on this machine or on a cluster's workers."""

import os
import queue
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import cloudpickle

from stablab.commands.check.baseline import Recorded
from stablab.commands.scan.worker import Judged, judge
from stablab.errors import StablabError
from stablab.options.studyfile import SavedStudy
from stablab.parallel.cluster import cluster_pool
from stablab.parallel.isolation import Isolation
from stablab.parallel.pool import Pool

_MOST_UNASKED = 8  # workers, each of which loads a framework
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class Job:
    """One function to judge, with what its baseline holds."""

    study: SavedStudy
    file: str
    before: Recorded | None
    update: bool

    def run(self, isolation: Isolation) -> Judged:
        started, work = (
            time.monotonic(),
            partial(judge, self.study, self.file, self.before, self.update),
        )
        try:
            judged = isolation.call(work, self.study.controls["timeout"])
        except StablabError as error:  # a hang or a crash, which costs only this function
            judged = Judged.skipped(self.study.name, error)
        judged.outcome.seconds = time.monotonic() - started
        return judged


Runner: TypeAlias = Callable[[Sequence[Job]], Iterator[tuple[Job, Judged]]]


@contextmanager
def _sandbox(working_folder: str | None = None) -> Iterator[Isolation]:
    folder = tempfile.TemporaryDirectory(prefix="stablab-", ignore_cleanup_errors=True)
    with folder as scratch, Isolation(Path(scratch), working_folder) as isolation:
        yield isolation


@contextmanager
def locally(jobs: int | None) -> Iterator[Runner]:
    count = jobs or min(Pool.local().size, _MOST_UNASKED)
    with ExitStack() as stack:
        sandboxes = [stack.enter_context(_sandbox()) for _ in range(count)]
        idle: queue.LifoQueue[Isolation] = queue.LifoQueue()  # so that few jobs start few of them
        for isolation in sandboxes:
            idle.put(isolation)

        def run(job: Job) -> tuple[Job, Judged]:
            isolation = idle.get()
            try:
                return job, job.run(isolation)
            finally:
                idle.put(isolation)

        threads = ThreadPoolExecutor(count)
        try:
            yield lambda work: (
                x.result() for x in as_completed(threads.submit(run, j) for j in work)
            )
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            for isolation in sandboxes:
                isolation.kill()
            raise
        finally:
            threads.shutdown()


@contextmanager
def on_cluster(address: str) -> Iterator[Runner]:
    with cluster_pool(address) as pool:

        def run(work: Sequence[Job]) -> Iterator[tuple[Job, Judged]]:
            count = min(len(work), pool.size * _TASKS_PER_WORKER)
            parts = [work[start::count] for start in range(count)]
            tasks = [(cloudpickle.dumps(part), os.getcwd()) for part in parts]
            for part, answers in zip(
                parts, pool.map(_on_worker, tasks) if tasks else (), strict=True
            ):
                yield from zip(part, answers, strict=True)

        yield run


def _on_worker(jobs: bytes, folder: str) -> list[Judged]:
    if not os.path.isdir(folder):
        raise StablabError(
            f"a worker has no folder {folder}: a scan's workers must share its files"
        )
    with _sandbox(folder) as isolation:
        return [job.run(isolation) for job in cloudpickle.loads(jobs)]
