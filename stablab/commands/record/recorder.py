"""Watching a program's calls through Python's profile hook, which changes none of its objects.

NumPy is not imported here, so that a script may still set its environment before it imports that.
"""

import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from stablab.errors import StablabError
from stablab.imports import is_own
from stablab.plurals import counted

if TYPE_CHECKING:
    from stablab.commands.record.keeper import Keeper

_FREE_SECONDS = 2.0  # spent on looking at every call, before the calls are sampled
_SHARE = 0.04  # of the program's time that is spent on that afterwards
_STUDYING = ("stablab.tracing.", "stablab.evaluation.")
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CallRecorder:
    """Hands the calls of the project's functions, or of the packages `only`, to a `Keeper`."""

    def __init__(self, folder: Path, only: Sequence[str], roots: Sequence[Path]) -> None:
        self.folder, self._only, self._roots = folder.resolve(), only, roots
        self._shown = folder
        self.keeper: Keeper | None = None
        self.problem: str | None = None  # the first thing that could not be recorded
        self._due: dict[tuple[str, int], float] = {}  # when each function is next looked at
        self._spent, self._lock = 0.0, threading.Lock()

    def hook(self) -> Callable[[FrameType, str, Any], None]:
        watched: dict[str, bool] = {}

        def profile(frame: FrameType, event: str, _: Any) -> None:
            if event == "call":
                file = frame.f_code.co_filename
                if (is_watched := watched.get(file)) is None:
                    is_watched = watched[file] = self._is_watched(frame)
                if is_watched:
                    self._on_call(frame)

        return profile

    def _is_watched(self, frame: FrameType) -> bool:
        file, module = frame.f_code.co_filename, f"{frame.f_globals.get('__name__')}."
        if not file.endswith(".py"):
            return False
        if self._only:
            return any(module.startswith(f"{package}.") for package in self._only)
        return is_own(file) and any(map(Path(file).resolve().is_relative_to, self._roots))

    def _on_call(self, frame: FrameType) -> None:
        code, started = frame.f_code, time.perf_counter()
        key = code.co_filename, code.co_firstlineno
        if started < self._due.get(key, 0) and code.co_name != "__init__":
            return
        if (
            "<" in code.co_qualname
            or code.co_flags & _RESUMED
            or not code.co_flags & inspect.CO_OPTIMIZED
        ):
            self._due[key] = float("inf")  # no target can name it
            return
        if _is_studied(frame) or not self._lock.acquire(blocking=False):
            return
        try:
            self._keep(frame)
        except Exception as error:  # the program must go on as it would have
            self.problem = self.problem or f"{code.co_qualname}: {error}"
        finally:
            self._lock.release()
        cost = time.perf_counter() - started
        self._spent += cost
        # Each function gets an equal part of the share, so that a busy one starves no other.
        wait = cost * len(self._due) / _SHARE if self._spent > _FREE_SECONDS else 0
        self._due[key] = started + wait

    def _keep(self, frame: FrameType) -> None:
        if self.keeper is None:
            has_floats = any(isinstance(x, float) for x in frame.f_locals.values())
            if not (has_floats or hasattr(sys.modules.get("numpy"), "test")):
                return
            from stablab.commands.record.keeper import Keeper

            self.keeper = Keeper(self.folder, self._roots[0])
        self.keeper.consider(frame)

    def stop(self) -> None:
        """Keep nothing more, though threads that are still running keep their hook."""
        self._lock.acquire(timeout=10)

    def summary(self) -> list[str]:
        """What was recorded, and what went wrong, as sentences."""
        calls, functions = self.keeper.counts() if self.keeper else (0, 0)
        where = f"in {', '.join(self._only)}" if self._only else "of this project"
        lines = [f"No function {where} was called with floats, so nothing was recorded."]
        if calls:
            own = f"{counted(calls, 'call')} of {counted(functions, 'function')}"
            lines = [f"Recorded {own} in {self._shown}"]
        if self.problem:
            lines.append(f"warning: could not record {self.problem}")
        return lines


def _is_studied(frame: FrameType | None) -> bool:
    """Whether stablab made the call, as `assert_stable` does. Its inputs are no real ones."""
    while frame and not str(frame.f_globals.get("__name__")).startswith(_STUDYING):
        frame = frame.f_back
    return frame is not None


def check_folder(folder: Path) -> None:
    """Raise, before the program runs, if the calls could not be written."""
    existing = next(x for x in (folder.resolve(), *folder.resolve().parents) if x.exists())
    if not existing.is_dir():
        raise StablabError(
            f"{existing} is not a folder, so it is kept. Move it, or write elsewhere"
        )


@contextmanager
def recording(folder: Path, only: Sequence[str], *roots: Path) -> Iterator[CallRecorder]:
    """Record the calls of this thread, and of those that start meanwhile."""
    check_folder(folder)
    recorder = CallRecorder(folder, only, [Path.cwd().resolve(), *roots])
    hook, previous, inherited = recorder.hook(), sys.getprofile(), threading.getprofile()
    threading.setprofile(hook)
    sys.setprofile(hook)
    try:
        yield recorder
    finally:
        if sys.getprofile() is not hook:
            recorder.problem = recorder.problem or "the later calls: a profiler took over"
        sys.setprofile(previous if callable(previous) else None)
        threading.setprofile(inherited)
        recorder.stop()
