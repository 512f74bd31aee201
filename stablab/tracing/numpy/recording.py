"""The state of one trace: its nodes, its conditions and its refusal."""

import sys
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NoReturn

import numpy as np

from stablab.errors import TraceError
from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph.node import Node, Origin, ordered
from stablab.tracing.adapter import MAX_NODES, Condition
from stablab.tracing.source import current_origin, is_users

BITS = 53  # integers travel as float64 in the truth


class Unsupported(Exception):
    """A rule does not cover these arguments. The message, if any, says which."""


class Recording:
    def __init__(self, answers: Sequence[Array] = ()) -> None:
        self.answers = answers
        self.conditions: list[Condition] = []
        self.observed: dict[Node, Array] = {}
        self.varies: dict[Node, bool] = {}  # for every node so far: does it depend on an input?
        self.refusal: TraceError | None = None  # kept, because the function may catch it
        self.diverged = False  # a forced answer has contradicted the concrete values
        self.casts_by_dtype = False  # the code may call `x.dtype.type`
        self._formulas: dict[Hashable, int] = {}
        self._formula_of: dict[Node, int] = {}
        self._answered: dict[int, Array] = {}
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

    def formula(self, node: Node) -> int:
        """A number shared by nodes that compute the same thing, such as `x > 0` written twice."""
        for x in ordered([node], stop=self._formula_of.__contains__):
            params = tuple((name, np.asarray(v).tobytes()) for name, v in x.params.items())
            key = (x.op, x.shape, x.dtype, params, *map(self._formula_of.get, x.args))
            self._formula_of[x] = self._formulas.setdefault(key, len(self._formulas))
        return self._formula_of[node]

    def ask(self, node: Node, value: Array) -> Array:
        """Record that the trace depends on a boolean node, and give the answer to go on with."""
        answer = np.array(value, bool)
        if not self.admit(node):
            return answer
        # A question that was asked before keeps its answer, which may have been forced.
        question, negated = node, False
        while question.op in ("reshape", "not"):
            question, negated = question.args[0], negated ^ (question.op == "not")
        key = self.formula(question)
        if key in self._answered:
            return np.asarray(self._answered[key] ^ negated).reshape(node.shape)
        if len(self.conditions) < len(self.answers):
            forced = np.array(self.answers[len(self.conditions)], bool)
            if forced.size != node.size:
                self.refuse("a function that takes different paths on the same answers")
            self.diverged |= not np.array_equal(forced.ravel(), answer.ravel())
            answer = forced.reshape(node.shape)
        self.conditions.append(Condition(node, answer))
        self._answered[key] = answer ^ negated
        return answer.copy()

    def ask_integers(self, node: Node, value: Array) -> Array:
        """One condition on all the bits, so that any forced answer spells a number."""
        large = abs(b.expand_dims(node, -1)) >= 2.0**BITS
        numbers = value.astype(np.int64)[..., None]
        concrete = [(numbers >> np.arange(BITS + 1)) & 1, np.abs(numbers) >= 2**BITS]
        answer = self.ask(b.concatenate([bits(node), large], -1), np.concatenate(concrete, -1))
        if answer[..., -1].any():
            self.refuse(f"an integer beyond 2**{BITS}")
        return np.asarray(answer[..., :-1] @ PLACE_VALUES).astype(value.dtype)

    def refuse(self, what: str) -> NoReturn:
        origin = current_origin()
        call = self._call or _library_call()
        inside = f" in {call}" if call and call not in what else ""
        where = f" at {Path(origin.file).name}:{origin.line}" if origin else ""
        self.refusal = self.refusal or TraceError(
            f"cannot trace {what}{inside}{where}. "
            "Pass --reference with an op or a function that can be traced."
        )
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


PLACE_VALUES = np.append(2 ** np.arange(BITS), -(2**BITS))


def bits(x: Node) -> Node:
    """Two's complement along a new last axis, to be weighted with `PLACE_VALUES`."""
    halved = b.floor(b.expand_dims(b.cast(x, np.float64), -1) * 0.5 ** np.arange(BITS + 1))
    return halved > 2 * b.floor(halved * 0.5)


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recording() -> Recording:
    """The trace in progress. Outside one, a throwaway on which no question is recorded."""
    return ACTIVE.get() or _Idle()


class _Idle(Recording):
    def admit(self, node: Node) -> bool:
        return False
