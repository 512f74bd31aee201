"""How a command ends: whatever goes wrong is one line on standard error, and never exit code 1."""

import _thread
import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stablab import crashes
from stablab.errors import StablabError

ERROR, INTERRUPTED = 2, 130  # exit codes


class Supervisor:
    """Runs one command, and turns the way that it ends into an exit code."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._interrupted = False
        self._running = False
        self._reported = False

    def install(self) -> None:
        """Takes over Ctrl-C, and the errors that the interpreter would print by itself."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)
        sys.excepthook = lambda _, error, __: self._on_stray(error)
        sys.unraisablehook = lambda event: self._on_stray(event.exc_value)
        atexit.register(self._at_exit)  # first, so that it runs after users' handlers
        if sys.stderr is None:  # closed: keep the next file that is opened from taking its place
            _discard(2)
            sys.stderr = os.fdopen(2, "w")

    def run(self, command: Callable[[], None]) -> int:
        try:
            self._running = True
            try:
                code = _exit_code(command)
                _flush()
            finally:
                self._running = False
        except BaseException as error:
            with suppress(OSError, ValueError):
                _flush()
            return self._report(error)
        return self._report(KeyboardInterrupt()) if self._interrupted else code

    def _report(self, error: BaseException) -> int:
        # A library may have turned the KeyboardInterrupt into another error, as imports do.
        interrupted = self._interrupted or isinstance(error, KeyboardInterrupt)
        if not self._reported:
            self._reported = True
            with suppress(OSError, ValueError, MemoryError):
                _say("interrupted" if interrupted else f"error: {_message(error)}")
        return INTERRUPTED if interrupted else ERROR

    def _on_interrupt(self, *_: Any) -> None:
        if os.getpid() != self._pid:  # a fork, whose parent has the signal too and reports it
            os._exit(INTERRUPTED)
        self._interrupted = True
        if self._running:
            raise KeyboardInterrupt
        os._exit(self._report(KeyboardInterrupt()))

    def _on_stray(self, error: BaseException | None) -> None:
        """Report an exception that nothing can catch, such as one in `__del__` or at exit."""
        if isinstance(error, KeyboardInterrupt):
            import threading

            threading.Timer(0.01, _thread.interrupt_main).start()  # or it would be lost
        elif error is not None and not (self._interrupted or self._reported):
            with suppress(OSError, ValueError):
                _say(f"warning: {crashes.explain(error)}")

    def _at_exit(self) -> None:
        """Flush, since a failure of the interpreter's own last flush would print and exit 120."""
        try:
            _flush()
        except (OSError, ValueError) as error:
            os._exit(self._report(error))


def _exit_code(command: Callable[[], None]) -> int:
    if sys.stdout is None:
        raise StablabError("standard output is closed")
    try:
        command()
    except SystemExit as stop:
        cause = stop.__context__
        # Typer's Exit and its usage errors hold the code. Any other exit is a failure in disguise:
        # on a closed pipe, Typer and Rich exit with 1.
        if stop.code == INTERRUPTED:
            raise KeyboardInterrupt from None
        if not stop.code or stop.code == getattr(cause, "exit_code", None):
            return int(stop.code or 0)
        raise cause or stop from None
    return 0


def _message(error: BaseException) -> str:
    if isinstance(error, StablabError):
        text = str(error)
    elif isinstance(error, OSError) and error.filename is not None:  # such as a name too long
        text = f"{error.filename}: {error.strerror}"
    else:
        return "".join(filter(str.isprintable, crashes.explain(error)))
    from stablab.report.wording import printable

    return printable(text)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.set_inheritable(descriptor, True)
