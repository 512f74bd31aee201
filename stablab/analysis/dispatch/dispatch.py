"""Getting every chunk measured: here or by workers, from the start or from a checkpoint."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

from stablab import forks
from stablab.analysis.dispatch.survey import Survey

if TYPE_CHECKING:
    from stablab.analysis.lab import Lab

_TRIAL_SECONDS = 0.5  # of work in this process, from which the rest is estimated
_WORKER_SECONDS, _FRAMEWORK_SECONDS = 2.0, 4.0  # to start a worker; more, to load PyTorch or JAX
_MOST_FORKED_SAMPLES = 2**16
_MOST_DATA_BYTES = 2**24  # every task carries the user's data


@contextmanager
def surveyed(lab: "Lab", report: Callable[[float, str], None]) -> Iterator[Survey]:
    """The survey of all the lab's chunks. A checkpoint is kept until the block has ended."""
    chunks, checkpoint = lab.chunks, None
    inputs = [0, *accumulate(chunk.count for chunk in chunks)]
    if lab.setup.study.exhaustive and len(chunks) > len(lab.formats):
        from stablab.analysis.dispatch.checkpoint import Checkpoint

        checkpoint = Checkpoint(lab, len(chunks))
    survey = checkpoint.load() if checkpoint else Survey()
    resumed = f", resumed at {inputs[survey.chunks] / inputs[-1]:.0%}" if survey.chunks else ""

    def report_progress() -> None:
        name = chunks[min(survey.chunks, len(chunks) - 1)].fmt.name
        unsaved = f" ({checkpoint.problem})" if checkpoint and checkpoint.problem else ""
        report(inputs[survey.chunks] / inputs[-1], name + resumed + unsaved)

    try:
        report_progress()
        with closing(_parts(lab, survey.chunks, inputs)) as parts:
            for part in parts:
                survey += part
                if checkpoint:
                    checkpoint.save_if_due(survey)
                report_progress()
        yield survey
    except BaseException:
        if checkpoint and survey.chunks:
            checkpoint.save(survey)
        raise
    if checkpoint:
        checkpoint.remove()


def _parts(lab: "Lab", done: int, inputs: list[int]) -> Generator[Survey, None, None]:
    """`inputs` holds how many come before each chunk."""
    study, end = lab.setup.study, len(lab.chunks)
    jobs = study.jobs or 1
    if study.cluster and done < end:
        from stablab.analysis.dispatch.workers import on_cluster

        yield from on_cluster(lab, done, study.cluster)
        return
    if study.jobs is None and _may_start_workers(lab):
        first, spent = done, 0.0
        while done < end and jobs == 1:
            lab.bench(lab.chunks[done].fmt, lab.length)  # its imports are no part of the rate
            started = time.thread_time()
            part = lab.survey(done, done + 1)
            spent, done = spent + time.thread_time() - started, done + 1
            yield part
            if spent >= _TRIAL_SECONDS:
                rate = spent / (inputs[done] - inputs[first])
                jobs = _jobs_that_pay(lab, rate * (inputs[end] - inputs[done]), end - done)
    if jobs > 1 and end - done > 1:
        from stablab.analysis.dispatch.workers import locally

        for part in locally(lab, done, jobs):
            done += part.chunks
            yield part
    for place in range(done, end):
        yield lab.survey(place, place + 1)


def forks_formats(lab: "Lab") -> bool:
    """Whether each format gets a fork of its own. A larger sweep is better shared by chunks."""
    study = lab.setup.study
    large = study.exhaustive or study.data or study.samples > _MOST_FORKED_SAMPLES
    automatic = study.jobs is None and study.cluster is None
    several = len(lab.formats) > 1
    return automatic and several and not large and forks.available() and _may_start_workers(lab)


def _may_start_workers(lab: "Lab") -> bool:
    """Not on a GPU, and not from another pool's worker, whose siblings have the other cores."""
    study, processes = lab.setup.study, sys.modules.get("multiprocessing")
    return (
        not lab.whole
        and study.device == "cpu"
        and sum(x.nbytes for x in study.data.values()) <= _MOST_DATA_BYTES
        and threading.current_thread() is threading.main_thread()
        and not (processes and processes.parent_process())
        and "PYTEST_XDIST_WORKER" not in os.environ
    )


def _jobs_that_pay(lab: "Lab", seconds: float, chunks: int) -> int:
    """As many as have twice their own start-up's worth of work each, and save it twice over."""
    frameworks = {"torch", "jax"} & {framework for _, framework in lab.identities}
    start_up = _WORKER_SECONDS + _FRAMEWORK_SECONDS * len(frameworks)
    if (wanted := min(int(seconds / (2 * start_up)), chunks)) < 2:
        return 1
    from joblib import cpu_count

    return min(wanted, cpu_count())
