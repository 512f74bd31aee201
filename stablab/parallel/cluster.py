"""A pool on a Dask cluster."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import joblib

from stablab.errors import StablabError
from stablab.parallel.pool import Pool

CONNECT_SECONDS = 10
_SILENT_SECONDS = 1800  # joblib would wait for ever on a task that Dask has given up


@contextmanager
def cluster_pool(address: str) -> Iterator[Pool]:
    """The workers of the scheduler at this address. Losing it raises a StablabError."""
    with _connected(address) as client:
        backend = {"backend": "dask", "client": client, "wait_for_workers_timeout": 0}
        try:
            yield Pool(max(sum(client.nthreads().values()), 2), backend, _SILENT_SECONDS)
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
