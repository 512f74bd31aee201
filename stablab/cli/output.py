"""Standard output holds the answer and nothing else; progress and messages go to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

GATE_FAILED, BAD_INPUT, UNDECIDED = 1, 2, 3  # exit codes

_QUIET_SECONDS = 1.0  # a run this short shows no progress
_PLAIN_INTERVAL = 20.0  # seconds between lines of progress where there is no terminal


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def complain(message: str) -> None:
    from stablab.report.wording import printable

    print(f"error: {printable(message)}", file=sys.stderr)


def print_json(document: Any) -> None:
    import msgspec

    sys.stdout.write(msgspec.json.encode(document).decode() + "\n")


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
        elif now - last_line > _PLAIN_INTERVAL:
            errors.print(f"{done:.0%} {printable(what)}")
            last_line = now

    try:
        with redirect_stdout(sys.stderr):
            yield report
    finally:
        if bar.live.is_started:
            bar.stop()
