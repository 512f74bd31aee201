"""The one interpreter that every rung shares: a program and its inputs, to enclosures."""

from collections.abc import Mapping

import numpy as np

from stablab.formats import Array
from stablab.graph.build import viewed
from stablab.graph.node import Node
from stablab.graph.primitives import Form
from stablab.truth import lanes
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.eigenvalues import eigh
from stablab.truth.enclosure import ABSENT, DOUBTFUL, REAL, Enclosure, join, select, with_status
from stablab.truth.expm import expm
from stablab.truth.matmul import matmul
from stablab.truth.matrix_power import matrix_power
from stablab.truth.preconditioners import preconditioners
from stablab.truth.program import Schedule


def interpret(
    schedule: Schedule,
    arithmetic: Arithmetic,
    inputs: Mapping[str, Enclosure],
    nudged: Mapping[str, Enclosure] | None = None,
    either_way: bool = False,
) -> tuple[list[Enclosure], Array]:
    """The outputs, and for each point whether a kink's comparison may be tied.

    With `nudged` inputs, each such comparison goes the way that it goes there, while values
    still come from `inputs`. That is the one-sided limit, exactly. With `either_way` it is left
    undecided, as is the order of ties in an unstable sort, so that the enclosures hold every side.
    """
    decided: dict[Node, Enclosure] = {}
    if nudged is not None and schedule.kinks:
        there, _ = interpret(Schedule.of(schedule.kinks), arithmetic, nudged)
        decided = dict(zip(schedule.kinks, there, strict=True))
    values: dict[Node, Enclosure] = {}
    tied = np.zeros(1, bool)
    with np.errstate(all="ignore"):
        for node, released in schedule.steps:
            if node.op == "input":
                value, ties = inputs[node.params["name"]], None
            else:
                value, ties = _evaluate(node, [values[arg] for arg in node.args], arithmetic)
            is_open = "kink" in node.params or (either_way and "any_order" in node.params)
            if ties is not None and is_open and ties.any():
                if decided:
                    value = select(ties, decided[node], value)
                else:
                    tied = tied | ties.reshape(-1, ties.shape[-1]).any(axis=0)
                if either_way:
                    value = _undecided(value, ties)
            values[node] = value
            for arg in released:
                del values[arg]
    return [values[node] for node in schedule.outputs], tied


def _undecided(decision: Enclosure, ties: Array) -> Enclosure:
    if decision.parts[0].dtype == bool:
        return Enclosure((decision.parts[0] & ~ties, decision.parts[1] | ties), decision.status)
    status = np.maximum(decision.statuses, np.where(ties, DOUBTFUL, REAL))
    return with_status(decision.parts, np.broadcast_to(status, decision.shape))


def _evaluate(
    node: Node, args: list[Enclosure], arithmetic: Arithmetic
) -> tuple[Enclosure, Array | None]:
    if node.op in ("lt", "le", "eq"):
        return arithmetic.compare(node.op, *args)
    if "axis" in node.params:
        return _along_axis(node, args, arithmetic)
    if node.form is Form.LEAF:
        value = _leaf(node, arithmetic)
    elif node.form is Form.MOVE:
        value = _move(node, args)
    elif node.op == "matmul":
        value = matmul(
            arithmetic, *(x.spread(y.shape) for x, y in zip(args, node.args, strict=True))
        )
    elif node.op == "matrix_power":
        value = matrix_power(arithmetic, *(x.spread(node.shape) for x in args), **node.params)
    elif node.op == "eigh":
        value = eigh(arithmetic, args[0].spread(node.args[0].shape), node.params["gram"])
    elif node.op == "solve":
        operand = args[0].spread(node.args[0].shape)
        value = preconditioners(arithmetic, operand, node.params["symmetric"])
    elif node.op == "expm":
        value = expm(arithmetic, args[0].spread(node.shape))
    elif node.form is Form.LOGIC:
        value = arithmetic.logic(node.op, *args)
    elif node.form is Form.TEST:
        value = arithmetic.classify(node.op, *args)
    elif node.op == "where":
        value = arithmetic.where(*args)
    elif node.op == "given":
        value = arithmetic.given(*args)
    elif "order" in node.params:
        value = arithmetic.apply(node.op, *args, order=node.params["order"])
    else:
        value = arithmetic.apply(node.op, *args)
    return value, None


def _leaf(node: Node, arithmetic: Arithmetic) -> Enclosure:
    if node.op == "const":
        return arithmetic.exact(node.params["value"][..., None])
    if node.op == "pi":
        return Enclosure(arithmetic.rung.pi())
    return Enclosure(arithmetic.zero.parts, np.array([ABSENT]))


def _move(node: Node, args: list[Enclosure]) -> Enclosure:
    whole = [x.spread(arg.shape) for x, arg in zip(args, node.args, strict=True)]
    if node.op == "reshape":
        return whole[0].map(lambda part: part.reshape(*node.shape, part.shape[-1]))
    if node.op == "view":
        return whole[0].map(lambda part: viewed(part, node, -1))
    flat = [x.map(lambda part: part.reshape(-1, part.shape[-1])) for x in whole]
    return join(flat).map(lambda part: part[node.params["index"]])


def _along_axis(
    node: Node, args: list[Enclosure], arithmetic: Arithmetic
) -> tuple[Enclosure, Array | None]:
    axis = node.ndim + node.params["axis"]
    operands = [
        x.spread((1,) * (node.ndim - arg.ndim) + arg.shape).map(lambda p: p.swapaxes(0, axis))
        for x, arg in zip(args, node.args, strict=True)
    ]
    if node.op in lanes.DECISIONS:
        ranks = {"used": node.params["any_order"]} if "any_order" in node.params else {}
        value, tied = lanes.DECISIONS[node.op](arithmetic, *operands, **ranks)
        ties = tied.swapaxes(0, axis)
    else:
        value, ties = lanes.VALUES[node.op](arithmetic, *operands), None
    return value.spread(value.shape[:-1]).map(lambda part: part.swapaxes(0, axis)), ties
