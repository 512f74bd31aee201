"""Blame for what no graph shows: the inside of a library's call, or a hand-written backward."""

import math
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from stablab.blame.causes import Culprit, number
from stablab.blame.evidence import Evidence
from stablab.blame.replicas import is_as_computed
from stablab.errors import StablabError
from stablab.evaluation.formula import cotangents_of, in_format
from stablab.evaluation.function import BoundFunction
from stablab.formats import FLOAT32, FLOAT64
from stablab.graph.emulate import compute
from stablab.graph.node import Node, Origin
from stablab.graph.primitives import Form, Trait
from stablab.tracing.source import current_origin, is_users, profiling
from stablab.truth.ladder import Batch

_CUSTOM_MODULES = ("torch.autograd.function", "jax._src.custom_derivatives")
_SUSPECTS = 3
_WHY = {
    "guard-bias": ", in any format",
    "overflow": ", as if something overflowed inside it",
    "underflow": ", as if something underflowed inside it",
}


def seen_to_fail(evidence: Evidence) -> list[Culprit]:
    """A call whose real result is far from what its real operands should give."""
    values = evidence.replica.values
    for step in evidence.steps if evidence.replica.observed else ():
        result, node = step.result, step.result.node
        if not node.args or result.error < 16 * result.fmt.eps:
            continue
        with np.errstate(all="ignore"):
            due = np.broadcast_to(compute(node, [values[x] for x in node.args]), (1, *node.shape))
        if abs(float(due.flat[result.element]) - result.exact) < result.gap / 16:
            arguments = _arguments(evidence, [x for x in values if x.origin == node.origin])
            kind = _kind(evidence, result.computed, float(result.exact), arguments)
            detail = _outcome(_name(node), result.computed, result.exact, kind)
            return [Culprit(kind, node.origin, detail, node)]
    return []


def suspects(evidence: Evidence) -> list[Culprit]:
    """The calls that may hold the fault when no replica fails, the largest first."""
    failure = evidence.failure
    calls: dict[Origin, list[Node]] = {}
    for node in evidence.forward:
        if node.origin and node in evidence.values and node.form not in (Form.LEAF, Form.MOVE):
            calls.setdefault(node.origin, []).append(node)
    ranked = sorted(
        calls.values(), key=lambda own: sum(Trait.TRANSPARENT not in x.traits for x in own)
    )[::-1]
    ranked = [
        own for own in ranked if any(Trait.TRANSPARENT not in x.traits for x in own)
    ] or ranked[:1]
    found: list[Culprit] = []
    for own in ranked[:_SUSPECTS]:
        arguments = _arguments(evidence, own)
        kind = "" if found else _kind(evidence, failure.computed, failure.exact, arguments)
        what = ("the library's gradient of " if evidence.by_autograd else "") + _name(own[-1])
        what += " may be why the function" if len(ranked) > 1 else ""
        detail = _outcome(what, failure.computed, failure.exact, kind)
        found.append(Culprit(kind, own[-1].origin, detail, own[-1]))
    return found


def custom_backward(evidence: Evidence) -> list[Culprit]:
    """The replica has the forward's own derivative, which the real call may never have run."""
    failure, function = evidence.failure, evidence.function
    if not (evidence.by_autograd and function.adapter.has_autograd):
        return []
    if is_as_computed(evidence.replica.result(failure.element), failure.computed, failure.exact):
        return []
    if not (origins := _custom_origins(function, evidence.point)):
        return []
    inputs = [float(np.abs(evidence.point[name]).max()) for name in function.wrt]
    kind = _kind(evidence, failure.computed, failure.exact, inputs)
    detail = _outcome("this call's hand-written gradient", failure.computed, failure.exact, kind)
    made = [Culprit("", origin, "that gradient is made here") for origin in origins[1:]]
    return [Culprit(kind, origins[0], detail), *made]


def _name(node: Node) -> str:
    return node.origin.call if node.origin and node.origin.call else "this call"


def _outcome(what: str, computed: float, exact: float, kind: str) -> str:
    return f"{what} gives {number(computed)} instead of {number(exact)}{_WHY.get(kind, '')}"


def _arguments(evidence: Evidence, call: Sequence[Node]) -> list[float]:
    outside = [x for node in call for x in node.args if x not in call and x.op != "const"]
    return [evidence.values[x].computed for x in outside if x in evidence.values]


def _kind(evidence: Evidence, computed: float, exact: float, arguments: Sequence[float]) -> str:
    """What a call's result and arguments give away; else nothing."""
    if _is_the_same_in_another_format(evidence):
        return "guard-bias"
    fmt, largest = evidence.function.fmt, max((abs(x) for x in arguments if x), default=1)
    lost = computed == 0 or not math.isfinite(computed)
    if 0 < abs(exact) < fmt.smallest_normal or (lost and largest < fmt.smallest_normal**0.5):
        return "underflow"
    return "overflow" if math.isinf(computed) or (lost and largest > fmt.max**0.5) else ""


def _is_the_same_in_another_format(evidence: Evidence) -> bool:
    """Whether the error stays in another format, so that rounding is not its cause."""
    function, failure, point = evidence.function, evidence.failure, evidence.point
    other = FLOAT32 if function.fmt is FLOAT64 else FLOAT64
    # A narrower format would lose a small result just as well.
    if not math.isfinite(failure.error) or (other is FLOAT32 and not failure.computed):
        return False
    wrt = function.wrt[failure.place] if failure.of_gradient else None
    weights = [other.cast(x) for x in cotangents_of(point, len(function.shapes))] if wrt else None
    with suppress(StablabError, KeyError):
        again = function.adapter.run(
            function.callable, in_format(point, function.names, other), weights
        )
        result = float(np.ravel(again.of(failure.place, wrt))[failure.element])
        return abs(result - failure.computed) <= failure.error / 8
    return False


def _custom_origins(function: BoundFunction, point: Batch) -> list[Origin]:
    """The user's call of a function with a hand-written derivative, then that derivative.

    The derivative is the user's code that runs only when gradients are asked for.
    """
    calls: list[Origin | None] = []  # None where the target is that function itself
    returns: dict[bool, dict[Any, Origin]] = {False: {}, True: {}}

    for with_gradients, returned in returns.items():

        def watch(frame: FrameType, event: str, _: Any, returned: Any = returned) -> None:
            code, caller = frame.f_code, frame.f_back
            if event == "return" and is_users(code.co_filename):
                returned[code] = Origin(code.co_filename, frame.f_lineno)
            elif event == "call" and frame.f_globals.get("__name__") in _CUSTOM_MODULES:
                while caller and caller.f_code.co_name == "reraise_with_filtered_traceback":
                    caller = caller.f_back
                is_entry = code.co_name in ("apply", "__call__")
                if is_entry and caller and is_users(caller.f_code.co_filename):
                    calls.extend(filter(None, [current_origin()]))
                elif is_entry and returned is returns[False]:
                    calls.append(None)

        try:
            with profiling(watch):
                function.call(point, with_gradients)
        except StablabError:
            return []
    backward = [origin for code, origin in returns[True].items() if code not in returns[False]]
    # A backward pass calls `apply` too, from wherever the user called stablab.
    if not (calls and backward):
        return []
    return [*filter(None, calls[:1]), backward[-1]]
