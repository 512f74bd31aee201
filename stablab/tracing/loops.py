"""Stopping a `while` loop that never ends, as when a tolerance is below the format's precision."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from stablab.errors import StablabError
from stablab.tracing.source import is_outside, is_users
from stablab.tracing.syntax import in_while_loop

MAX_LOOP_SECONDS = 5.0  # of CPU time, in one call
_CHECK_EVERY = 0.25


class EndlessLoop(StablabError):
    """A `while` loop in the user's code ran past the limit."""


class _Interrupt(BaseException):
    """The signal to leave a loop. It is no Exception, so that nothing else handles it."""


@contextmanager
def loops_limited() -> Iterator[None]:
    """Raise EndlessLoop if a loop never ends. It works only in the main thread, on Unix."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (in_main_thread and hasattr(signal, "setitimer")):
        yield
        return
    since: dict[FrameType, float] = {}

    def check(_: int, frame: FrameType | None) -> None:
        nonlocal since
        now = time.thread_time()
        since = {looping: since.get(looping, now) for looping in _looping_frames(frame)}
        for looping, start in since.items():
            if now - start >= MAX_LOOP_SECONDS:
                raise _Interrupt(_describe(looping))

    handler = signal.signal(signal.SIGVTALRM, check)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_EVERY, _CHECK_EVERY)
    try:
        yield
    except _Interrupt as interrupt:
        raise EndlessLoop(str(interrupt)) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)


def _looping_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The user's frames that stand in a `while` loop, as far out as stablab's call of them."""
    while frame is not None and not is_outside(frame.f_code.co_filename):
        file = frame.f_code.co_filename
        if is_users(file) and in_while_loop(file, frame.f_lineno or 0):
            yield frame
        frame = frame.f_back


def _describe(frame: FrameType) -> str:
    code = frame.f_code
    values = ((name, frame.f_locals.get(name)) for name in code.co_varnames[: code.co_argcount])
    shown = ", ".join(f"{name} = {' '.join(str(value).split())[:60]}" for name, value in values)
    return (
        f"the loop at {Path(code.co_filename).name}:{frame.f_lineno} was still running after "
        f"{MAX_LOOP_SECONDS:g} s" + (f", with {shown}" if shown else "")
    )
