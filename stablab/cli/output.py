"""Standard output holds the answer and nothing else; progress and messages go to standard error."""

import atexit
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_QUIET_SECONDS = 1.0  # a run this short shows no progress
_PLAIN_INTERVAL = 20.0  # seconds between lines of progress where there is no terminal


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")  # a log may hold nothing but ASCII
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def complain(message: str, label: str = "error") -> None:
    from stablab.report.wording import printable

    print(f"{label}: {printable(message)}", file=sys.stderr)


def wrote(what: object, json: bool = False) -> None:
    from stablab.report.wording import printable

    console(stderr=json).print(printable(f"Wrote {what}"), style="dim", soft_wrap=True)


def print_json(document: Any) -> None:
    from stablab.storage import as_json

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
    sys.stdout.write(as_json(document).decode() + "\n")
    sys.stdout.flush()
    atexit.register(os.dup2, 2, 1)  # it runs before users' own handlers, which may print


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Send output to standard error, that of compiled code and child processes too."""
    _flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(original, 1)
        os.close(original)


def _flush() -> None:
    import ctypes

    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        stream.flush()
    with suppress(OSError, TypeError):  # where there is no C library to be had this way
        ctypes.CDLL(None).fflush(None)


@contextmanager
def working() -> Iterator[Callable[[float, str], None]]:
    """Gives a progress callback. Meanwhile, what users' code prints goes to standard error."""
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    from stablab.report.wording import printable

    errors, started = console(stderr=True), time.monotonic()
    last_line = started
    parts = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    bar = Progress(
        *parts, console=errors, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    task = bar.add_task("", total=1)

    def report(done: float, what: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        if errors.is_terminal:
            bar.update(task, completed=done, description=printable(what))
            if now - started > _QUIET_SECONDS:
                bar.start()
        elif done < 1 and now - last_line > _PLAIN_INTERVAL:
            errors.print(f"{done:.0%} {printable(what)}")
            last_line = now

    try:
        with _output_to_standard_error():
            yield report
    finally:
        if bar.live.is_started:
            bar.stop()
