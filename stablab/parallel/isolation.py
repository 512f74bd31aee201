"""A process to run studies in, so that a hang or a crash in a user's code stays there.

Only another process can stop a function that is stuck in C, or outlive one that calls `_exit`.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from stablab import crashes
from stablab.errors import StablabError
from stablab.options.parsers import seconds
from stablab.parallel import sandbox
from stablab.tracing.calling import describe
from stablab.tracing.source import is_users

_Answer = TypeVar("_Answer")
_GRACE = 1.0  # seconds for the process to say where it is stuck, or to end by itself
_FAILED = "Failed: "  # starts the stack file if the process ended with an exception
# stablab is imported first, so that a timeout counts the study alone.
_START = f"""
import sys
stack_file, sys.path[:] = sys.argv[1], sys.argv[3:]
from stablab import crashes
try:
    import stablab.api, stablab.commands.check.gate
    stablab.parallel.isolation.serve()
except BaseException as error:
    with open(stack_file, "w", errors="replace") as stack:
        stack.write({_FAILED!r} + crashes.explain(error))
    sys.exit(2)
"""


class Isolation:
    """Another process to call functions in. It starts on first use, and again if it ends.

    With a `scratch` folder it is a sandbox, which writes nowhere else and prints nothing. It
    works in `folder`, or else where this process does.
    """

    def __init__(self, scratch: Path | None = None, folder: str | None = None) -> None:
        self._scratch, self._folder = scratch, folder
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop(_GRACE * (kind is None))

    def kill(self) -> None:
        """End the process from another thread, so that a call which is waiting for it raises."""
        if process := self._process:
            _kill_group(process.pid)

    def call(
        self,
        work: Callable[..., _Answer],
        timeout: Any = None,
        progress: Callable[[float, str], None] | None = None,
    ) -> _Answer:
        """Return `work(progress=…)` from the other process. Any failure is a StablabError."""
        from stablab.pickling import Pickler

        limit = None if timeout is None else seconds("timeout", timeout)
        try:
            Pickler(job := io.BytesIO()).dump(work)
        except Exception as error:
            raise StablabError(
                f"a timeout needs a function that can be sent to another process: {error}"
            ) from error
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # it has ended, which the reader reports
            _send(process.stdin, (self._folder or os.getcwd(), sys.path, limit, job.getvalue()))
        deadline = None
        while True:
            try:
                wait = deadline and max(deadline - time.monotonic(), 0)
                kind, content = self._messages.get(timeout=wait)
            except queue.Empty:
                kind, content = "late", None
            if kind == "started":
                deadline = limit and time.monotonic() + limit + _GRACE
            elif kind == "progress":
                if progress:
                    progress(*content)
            elif kind == "done":
                return content
            elif kind == "error":
                raise StablabError(content)
            elif kind == "unreadable":
                self._stop(0)
                raise StablabError(f"its result could not be read: {content}")
            else:
                raise self._why_it_ended(process, limit, late=kind == "late")

    def _start(self) -> "subprocess.Popen[bytes]":
        handle, name = tempfile.mkstemp(prefix="stablab-", dir=self._scratch)
        os.close(handle)
        self._stack_file = Path(name)
        self._messages: queue.Queue[tuple[str, Any]] = queue.Queue()
        self._process = process = subprocess.Popen(
            [
                sys.executable,
                "-u",
                "-c",
                _START,
                name,
                str(self._scratch or ""),
                *map(str, sys.path),
            ],
            env={**os.environ, **sandbox.environment(self._scratch)} if self._scratch else None,
            stderr=subprocess.DEVNULL if self._scratch else None,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that its own workers can be stopped with it
        )
        threading.Thread(target=_relay, args=(process.stdout, self._messages), daemon=True).start()
        return process

    def _why_it_ended(
        self, process: "subprocess.Popen[bytes]", limit: float | None, late: bool
    ) -> StablabError:
        stack = self._stack_file.read_text(errors="replace") if self._stack_file.exists() else ""
        self._stop(0 if late else _GRACE)
        if stack.startswith(_FAILED):
            return _crash(f"failed: {stack.removeprefix(_FAILED)}")
        frames = re.findall(r'File "(.+)", line (\d+)', stack)
        lines = (
            f" at {Path(file).name}:{n}" for file, n in frames if file[0] != "<" and is_users(file)
        )
        where = next(lines, "")
        if late or stack.startswith("Timeout"):
            why = f"it did not finish within the timeout of {limit:g} s, and was stopped{where}"
            return StablabError(why).of_kind("timeout")
        if (code := process.returncode) < 0:
            return _crash(f"was ended by a signal{where}: {signal.strsignal(-code)}")
        return _crash(f"exited with code {code} before the study was done")

    def _stop(self, patience: float) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        assert process.stdin is not None
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if patience:
                    _send(process.stdin, None)
                    process.wait(patience)
        finally:
            _kill_group(process.pid)
            process.wait()
            with contextlib.suppress(OSError):
                process.stdin.close()
            self._stack_file.unlink(missing_ok=True)


def within(
    timeout: Any, work: Callable[..., _Answer], progress: Callable[[float, str], None] | None = None
) -> _Answer:
    """Return `work(progress=…)`, from another process if there is a timeout."""
    if timeout is None:
        return work(progress=progress)
    with Isolation() as isolation:
        return isolation.call(work, timeout, progress)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _relay(pipe: IO[bytes], messages: "queue.Queue[Any]") -> None:
    try:
        with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
    except Exception as error:  # the reader would otherwise wait for ever
        messages.put(("unreadable", crashes.explain(error)))
    messages.put(("ended", None))


def _crash(how: str) -> StablabError:
    return StablabError(f"the process that ran it {how}").of_kind("crash")


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def serve() -> None:
    """The other process. Users' code gets no input, and its output goes to standard error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    stack_file, scratch = sys.argv[1:3]
    del sys.argv[1:]
    if scratch:
        sandbox.confine(Path(scratch))
    jobs: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        _relay(requests, jobs)
        Path(stack_file).unlink(missing_ok=True)
        _kill_group(os.getpid())  # nobody is left to want the answer

    threading.Thread(target=listen, daemon=True).start()
    with open(stack_file, "w") as stack:
        faulthandler.enable(stack)
        while (job := jobs.get()) and job != ("ended", None):
            folder, sys.path[:], limit, work = job
            os.chdir(folder)
            _send(replies, _attempt(work, limit, stack, lambda *m: _send(replies, m)))


def _attempt(
    job: bytes, limit: float | None, stack: IO[str], tell: Callable[[str, Any], None]
) -> tuple[str, Any]:
    try:
        tell("started", None)
        if limit:  # its watchdog is a C thread, which needs nothing from the interpreter
            faulthandler.dump_traceback_later(limit, file=stack, exit=True)
        return "done", pickle.loads(job)(progress=lambda *news: tell("progress", news))
    except StablabError as error:
        return "error", str(error)
    except Exception as error:  # users' exceptions are caught earlier, so it is ours
        return "error", crashes.explain(error)
    except BaseException as error:
        return "error", f"the study was stopped by {describe(error)}"
    finally:
        faulthandler.cancel_dump_traceback_later()
