"""The state of one trace: its nodes, its conditions and its refusal."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

import numpy as np

from stablab.errors import TraceError
from stablab.formats import Array
from stablab.graph.node import Node, Origin, ordered
from stablab.tracing.adapter import MAX_NODES
from stablab.tracing.questions import Questions
from stablab.tracing.refusal import untraceable
from stablab.tracing.source import current_origin, is_users


class Recording:
    def __init__(self, answers: Sequence[Array] = ()) -> None:
        self.questions = Questions(answers, self.admit, self.refuse)
        self.observed: dict[Node, Array] = {}
        self.varies: dict[Node, bool] = {}  # for every node so far: does it depend on an input?
        self.refusal: TraceError | None = None  # kept, because the function may catch it
        self.casts_by_dtype = False  # the code may call `x.dtype.type`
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

    def admit(self, node: Node) -> bool:
        """Stamp and count the new nodes behind `node`. Returns whether it depends on an input."""
        if node not in self.varies:
            origin = current_origin() if self._call is None else self._origin
            for fresh in ordered([node], stop=self.varies.__contains__):
                if fresh.op == "input":
                    self.refuse("a value kept from an earlier call")
                fresh.origin = fresh.origin or origin
                self.varies[fresh] = any(self.varies[arg] for arg in fresh.args)
            if len(self.varies) > MAX_NODES:
                self.refuse(f"more than {MAX_NODES:,} operations")
        return self.varies[node]

    def refuse(self, what: str) -> NoReturn:
        origin = current_origin(self._call or _library_call())
        self.refusal = self.refusal or untraceable(what, origin)
        raise self.refusal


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


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recording() -> Recording:
    """The trace in progress. Outside one, a throwaway on which no question is recorded."""
    return ACTIVE.get() or _Idle()


class _Idle(Recording):
    def admit(self, node: Node) -> bool:
        return False
