"""Keeping tracebacks from users. This module loads before anything that could fail."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

TRACEBACK_VARIABLE = "STABLAB_TRACEBACK"
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: BaseException) -> str:
    """An unexpected exception as one line. If the environment asks for it, prints the traceback."""
    if os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0"):
        import traceback

        traceback.print_exception(error)
    message = " ".join(str(error).split())[:300]
    if isinstance(error, MemoryError):
        return f"out of memory: {message}" if message else "out of memory"
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
        return f"cannot write the output: {error.strerror}"
    place, step = "", error.__traceback__
    while step is not None:
        place = f" at {os.path.basename(step.tb_frame.f_code.co_filename)}:{step.tb_lineno}"
        step = step.tb_next
    what = f"{type(error).__name__}{place}"
    return (
        f"unexpected {f'{what}: {message}' if message else what}. "
        f"For a bug report, {TRACEBACK_VARIABLE}=1 shows the traceback"
    )


@contextmanager
def starting_workers() -> Iterator[None]:
    """Ctrl-C waits until the block ends, and never reaches the processes started within it.

    A terminal sends it to all of them, and each would print a traceback.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # joblib would start it, and that unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
