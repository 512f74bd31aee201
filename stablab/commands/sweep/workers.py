"""A sweep's chunks, evaluated by a pool of workers."""

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import closing, suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from stablab.commands.sweep.payload import behaviour, pack, versions
from stablab.commands.sweep.sweeper import Sweeper
from stablab.commands.sweep.totals import Totals
from stablab.errors import StablabError
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.parallel.cluster import cluster_pool
from stablab.parallel.pool import Pool
from stablab.parallel.serialize import loads
from stablab.tracing.calling import USER_EXCEPTIONS, describe

_MOST_CHUNKS = 32  # of a task: enough to hide the cost of sending it, and little to lose
_TASKS_PER_WORKER = 8


class _CannotShare(Exception):
    """Workers cannot do this study as this process would."""


def locally(sweeper: Sweeper, start: int, jobs: int) -> Iterator[Totals]:
    """The totals of the chunks from `start` on, in order, for as long as workers can give them."""
    if (pool := Pool.local(jobs)).size > 1:
        with suppress(_CannotShare, BrokenExecutor):
            yield from _share(sweeper, start, pool)


def on_cluster(sweeper: Sweeper, start: int, address: str) -> Iterator[Totals]:
    with cluster_pool(address) as pool:
        try:
            yield from _share(sweeper, start, pool)
        except _CannotShare as error:
            raise StablabError(f"the cluster cannot run this study: {error}") from error


def _share(sweeper: Sweeper, start: int, pool: Pool) -> Iterator[Totals]:
    tasks = list(_tasks(sweeper, start, pool.size))
    with closing(pool.map(_work, tasks)) as answers:
        for (first, stop, *_), answer in zip(tasks, answers, strict=True):
            if isinstance(answer, str):
                raise _CannotShare(answer)
            # A task that raised is redone here, so that the error is the one of a serial run.
            yield answer or sweeper.totals(first, stop)


def _tasks(sweeper: Sweeper, start: int, workers: int) -> Iterator[tuple[Any, ...]]:
    """The arguments of `_work`, for each run of chunks."""
    evaluators, chunks = sweeper.evaluators, sweeper.chunks[start:]
    if (payload := pack(evaluators)).content is None:
        raise _CannotShare(f"it cannot be pickled: {payload.error}")
    size = min(max(len(chunks) // (workers * _TASKS_PER_WORKER), 1), _MOST_CHUNKS)
    for fmt, alike in groupby(chunks, lambda chunk: chunk.fmt):
        stop, expected = start + len([*alike]), behaviour(evaluators.main(fmt))
        for first in range(start, stop, size):
            yield first, min(first + size, stop), payload.content, versions(evaluators), expected
        start = stop


def _work(
    start: int, stop: int, payload: bytes, wanted: dict[str, str], expected: str
) -> Totals | str | None:
    """In a worker: the totals; or why this worker cannot give them; or None after an error."""
    try:
        sweeper = _sweeper(payload)
        for name, version in wanted.items():
            if (own := versions(sweeper.evaluators).get(name)) != version:
                return f"a worker has {name} {own}, and this machine has {version}"
        if behaviour(sweeper.evaluators.main(sweeper.chunks[start].fmt)) != expected:
            return "the function gives other results on a worker than on this machine"
    except USER_EXCEPTIONS as error:
        return f"loading it on a worker raised {describe(error)}"
    try:
        return sweeper.totals(start, stop)
    except USER_EXCEPTIONS:
        return None


@lru_cache(maxsize=2)
def _sweeper(payload: bytes) -> Sweeper:
    return Sweeper(Evaluators(resolve(loads(payload))))
