"""Blame for what no graph shows: the inside of a library's call, or a hand-written backward."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from stablab.analysis.causes import Culprit, number
from stablab.analysis.formula import cotangents_of
from stablab.analysis.subject import Subject
from stablab.analysis.trail import Value
from stablab.errors import StablabError
from stablab.formats import FLOAT32, FLOAT64, Format
from stablab.graph.node import Node, Origin
from stablab.graph.primitives import Form
from stablab.tracing.source import current_origin, is_users
from stablab.truth.ladder import Batch

# A call made of one of these computes what the graph does, and so does its derivative.
_PLAIN = {"add", "sub", "mul", "neg", "sum", "where", "cast", "detach", "square"}
_CUSTOM_MODULES = ("torch.autograd.function", "jax._src.custom_derivatives")
_SUSPECTS = 3


def is_the_same_in_another_format(
    subject: Subject,
    point: Batch,
    wrt: str | None,
    place: int,
    element: int,
    wrong: float,
    error: float,
) -> bool:
    """If so, rounding is not the cause: the function is not the formula."""
    other = FLOAT32 if subject.fmt is FLOAT64 else FLOAT64
    if other is FLOAT32 and not wrong:  # a narrower format would lose as much
        return False
    arguments = {
        k: point[k] if point[k].dtype.kind == "i" else other.cast(point[k]) for k in subject.names
    }
    weights = [other.cast(x) for x in cotangents_of(point, len(subject.shapes))] if wrt else None
    with suppress(StablabError, KeyError):
        result = subject.adapter.run(subject.function, arguments, weights).of(place, wrt)
        return bool(abs(float(np.ravel(result)[element]) - wrong) <= error / 8)
    return False


def kind_from_symptom(computed: float, exact: float, operands: Sequence[float], fmt: Format) -> str:
    """What a built-in's result and arguments give away; else nothing."""
    sizes = [abs(x) for x in operands if x]
    large, small = max(sizes, default=0), max(sizes, default=1) ** 2 < fmt.smallest_normal
    lost = computed == 0 or not math.isfinite(computed)
    if 0 < abs(exact) < fmt.smallest_normal or (lost and small):
        return "underflow"
    if math.isinf(computed) or (lost and large * large > fmt.max):
        return "overflow"
    return ""


def custom_backward(subject: Subject, point: Batch) -> list[Origin]:
    """The user's call of a function with a hand-written derivative, then that derivative.

    The derivative is the user's code that runs only when gradients are asked for.
    """
    calls: list[Origin] = []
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

        previous = sys.getprofile()
        sys.setprofile(watch)
        try:
            subject.call(point, with_gradients)
        except StablabError:
            return []
        finally:
            sys.setprofile(previous)
    backward = [origin for code, origin in returns[True].items() if code not in returns[False]]
    # A backward pass calls `apply` too, from wherever the user called stablab.
    return [calls[0], backward[-1]] if calls and backward else []


def suspect_calls(
    nodes: Sequence[Node], values: dict[Node, Value]
) -> list[tuple[Node, list[float]]]:
    """The last node and the arguments of each call that may be at fault, the largest call first."""
    calls: dict[Origin, list[Node]] = {}
    for node in nodes:
        if node.origin and node in values and node.form not in (Form.LEAF, Form.MOVE):
            calls.setdefault(node.origin, []).append(node)
    ranked = sorted(calls.values(), key=lambda own: sum(x.op not in _PLAIN for x in own))[::-1]
    suspects = [own for own in ranked if any(x.op not in _PLAIN for x in own)] or ranked[:1]

    def arguments(own: Sequence[Node]) -> list[float]:
        outside = [x for node in own for x in node.args if x not in own and x.op != "const"]
        return [values[x].computed for x in outside if x in values]

    return [(own[-1], arguments(own)) for own in suspects[:_SUSPECTS]]


def inside(node: Node, kind: str, what: str, computed: float, exact: float) -> Culprit:
    """`what` has a place for the call's name."""
    call = node.origin.call if node.origin and node.origin.call else "this call"
    why = {
        "guard-bias": ", in any format",
        "overflow": ": something overflows inside it",
        "underflow": ": something underflows inside it",
    }
    detail = f"{what.format(call)} gives {number(computed)} for {number(exact)}{why.get(kind, '')}"
    return Culprit(kind, node.origin, detail, node)
