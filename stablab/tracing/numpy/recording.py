"""The state of one trace: its nodes, its conditions and its refusal."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from stablab.errors import TraceError
from stablab.formats import Array
from stablab.graph.node import Node, Origin
from stablab.tracing.recorder import Recorder
from stablab.tracing.refusal import untraceable
from stablab.tracing.source import current_origin, is_users


class NumpyRecorder(Recorder):
    """The state of one trace of a NumPy function."""

    def __init__(self, answers: Sequence[Array] = ()) -> None:
        super().__init__(answers)
        self.casts_by_dtype = False  # the code may call `x.dtype.type`
        self.watches_calls = False  # from the start, as if a library had been seen
        self._call: str | None = None
        self._origin: Origin | None = None

    @contextmanager
    def calling(self, call: str) -> Iterator[None]:
        """New nodes are put down to the outermost call, which is the one that the user wrote."""
        if self._call is not None:
            yield
            return
        self._call, self._origin = call, current_origin(call)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self._call = None

    @property
    def in_rule(self) -> bool:
        return self._call is not None

    def is_foreign(self, x: Any) -> bool:
        """Whether it is another framework's array, whose own operators take traced values."""
        return False

    def adopted(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of a proxy's original, with any such arrays as traced values."""
        return args

    def origin(self) -> Origin | None:
        return current_origin() if self._call is None else self._origin

    def error(self, what: str) -> TraceError:
        return untraceable(what, current_origin(self._call or _library_call()))


def _library_call() -> str:
    """The Python function of another library that the user's code is calling, if there is one."""
    call = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            break
        package = [x for x in frame.f_globals.get("__name__", "").split(".") if x[:1] != "_"]
        if package[:1] != ["stablab"]:
            call = ".".join([*package, frame.f_code.co_name])
    return call


ACTIVE: ContextVar[NumpyRecorder | None] = ContextVar("recording", default=None)


def recording() -> NumpyRecorder:
    """The trace in progress. Outside one, a throwaway on which no question is recorded."""
    return ACTIVE.get() or _Idle()


class _Idle(NumpyRecorder):
    def admit(self, node: Node) -> bool:
        return False
