"""Getting every chunk measured: here or by workers, from the start or from a checkpoint."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate

from stablab.commands.sweep.sweeper import Sweeper
from stablab.commands.sweep.totals import Totals
from stablab.parallel import forks, pool
from stablab.tracing.frameworks import adapter_for

_TRIAL_SECONDS = 0.5  # of work in this process, from which the rest is estimated
_WORKER_SECONDS = 2.0  # to start a worker, before it loads a framework
_MOST_FORKED_SAMPLES = 2**16
_MOST_DATA_BYTES = 2**24  # every task carries the user's data


@contextmanager
def all_totals(sweeper: Sweeper, report: Callable[[float, str], None]) -> Iterator[Totals]:
    """The totals of all the chunks. A checkpoint is kept until the block has ended."""
    chunks, checkpoint = sweeper.chunks, None
    inputs = [0, *accumulate(chunk.count for chunk in chunks)]
    if sweeper.study.exhaustive and len(chunks) > len(sweeper.formats):
        from stablab.commands.sweep.checkpoint import Checkpoint

        checkpoint = Checkpoint(sweeper.evaluators, len(chunks))
    totals = checkpoint.load() if checkpoint else Totals()
    resumed = f", resumed at {inputs[totals.chunks] / inputs[-1]:.0%}" if totals.chunks else ""

    def report_progress() -> None:
        name = chunks[min(totals.chunks, len(chunks) - 1)].fmt.name
        unsaved = f" ({checkpoint.error})" if checkpoint and checkpoint.error else ""
        report(inputs[totals.chunks] / inputs[-1], name + resumed + unsaved)

    try:
        report_progress()
        with closing(_parts(sweeper, totals.chunks, inputs)) as parts:
            for part in parts:
                totals += part
                if checkpoint:
                    checkpoint.save_if_due(totals)
                report_progress()
        yield totals
    except BaseException:
        if checkpoint and totals.chunks:
            checkpoint.save(totals)
        raise
    if checkpoint:
        checkpoint.remove()


def _parts(sweeper: Sweeper, done: int, inputs: list[int]) -> Generator[Totals, None, None]:
    """The totals of the chunks from `done` on. `inputs` counts those before each chunk."""
    study, end = sweeper.study, len(sweeper.chunks)
    jobs = study.jobs or 1
    if study.cluster and done < end:
        from stablab.commands.sweep.workers import on_cluster

        yield from on_cluster(sweeper, done, study.cluster)
        return
    if study.jobs is None and _may_start_workers(sweeper):
        first, spent = done, 0.0
        while done < end and jobs == 1:
            started = time.thread_time()
            part = sweeper.totals(done, done + 1)
            spent, done = spent + time.thread_time() - started, done + 1
            yield part
            if spent >= _TRIAL_SECONDS:
                rate = spent / (inputs[done] - inputs[first])
                jobs = _workers_worth_starting(
                    sweeper, rate * (inputs[end] - inputs[done]), end - done
                )
    if jobs > 1 and end - done > 1:
        from stablab.commands.sweep.workers import locally

        for part in locally(sweeper, done, jobs):
            done += part.chunks
            yield part
    for place in range(done, end):
        yield sweeper.totals(place, place + 1)


def forks_formats(sweeper: Sweeper) -> bool:
    """Whether each format gets a fork of its own. A larger sweep is better shared by chunks."""
    study = sweeper.study
    large = study.exhaustive or study.data or study.samples > _MOST_FORKED_SAMPLES
    automatic = study.jobs is None and study.cluster is None
    several = len(sweeper.formats) > 1
    return automatic and several and not large and forks.can_fork() and _may_start_workers(sweeper)


def _may_start_workers(sweeper: Sweeper) -> bool:
    """Whether workers may help: not on a GPU, nor within another pool's worker.

    Nor for a large graph: BLAS has threads of its own, and each worker would need all the memory.
    """
    study, processes = sweeper.study, sys.modules.get("multiprocessing")
    return (
        not sweeper.evaluators.whole
        and not any(sweeper.evaluators.main(x).reference.is_large for x in sweeper.formats)
        and study.device == "cpu"
        and sum(x.nbytes for x in study.data.values()) <= _MOST_DATA_BYTES
        and threading.current_thread() is threading.main_thread()
        and not (processes and processes.parent_process())
        and "PYTEST_XDIST_WORKER" not in os.environ
    )


def _workers_worth_starting(sweeper: Sweeper, seconds: float, chunks: int) -> int:
    """The number of workers worth starting: each needs work for twice its start-up time."""
    frameworks = set(sweeper.evaluators.frameworks.values())
    start_up = _WORKER_SECONDS + sum(adapter_for(name).import_seconds for name in frameworks)
    if (wanted := min(int(seconds / (2 * start_up)), chunks)) < 2:
        return 1
    return min(wanted, pool.Pool.local().size)
