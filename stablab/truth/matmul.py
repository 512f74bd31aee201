"""Products of stacks of matrices, as (stack, rows, columns, points)."""

import math
from functools import partial
from typing import Any

import numpy as np

from stablab.truth import lanes
from stablab.truth.arithmetic import Arithmetic, may_be_absent
from stablab.truth.enclosure import (
    ABSENT,
    DOUBTFUL,
    PERHAPS_ABSENT,
    REAL,
    UNDEFINED,
    Enclosure,
    choose,
    join,
    with_status,
)

_BLOCK = 2**16  # products that exist at once


def matmul(arithmetic: Arithmetic, a: Enclosure, b: Enclosure) -> Enclosure:
    if (native := arithmetic.rung.functions.get("matmul")) is None:
        return _term_by_term(arithmetic, a, b)
    parts = native(a.parts, b.parts)
    if a.status is None and b.status is None:
        return Enclosure(parts)
    status = _status(a, b)
    if (absent := status == ABSENT).any():
        parts = choose(absent, arithmetic.zero.parts, parts)
    return with_status(parts, status)


def _status(a: Enclosure, b: Enclosure) -> Any:
    """Each result's status, from those of its row and its column.

    An infinite term leaves it doubtful, since that depends on the sign of the other factor.
    """

    def in_lanes(reduce: Any, test: Any) -> tuple[Any, Any]:
        return tuple(
            reduce(np.broadcast_to(test(x), x.shape if x.status is not None else (1,) * 4), axis)
            for x, axis in ((a, 2), (b, 1))
        )

    some, every = partial(np.any, keepdims=True), partial(np.all, keepdims=True)
    row_spares, column_spares = in_lanes(some, may_be_absent)
    row_fails, column_fails = in_lanes(some, lambda x: x.statuses >= UNDEFINED)
    all_absent = np.logical_or(*in_lanes(every, lambda x: x.statuses == ABSENT))
    maybe = np.logical_or(*in_lanes(every, may_be_absent)) | row_spares & column_spares
    conditions = [
        all_absent,
        row_fails & ~column_spares | column_fails & ~row_spares,
        np.logical_or(*in_lanes(some, lambda x: x.statuses > REAL)),
        maybe,
    ]
    return np.select(conditions, [ABSENT, UNDEFINED, DOUBTFUL, PERHAPS_ABSENT], REAL)


def _term_by_term(arithmetic: Arithmetic, a: Enclosure, b: Enclosure) -> Enclosure:
    """By the rung's own + and ×, a few rows at a time."""
    (stack, rows, _, _), columns = a.shape, b.shape[2]
    left = a.map(lambda x: x.transpose(2, 1, 0, 3)[:, :, :, None])
    right = b.map(lambda x: x.transpose(1, 0, 2, 3)[:, None])
    step = max(_BLOCK // math.prod(b.shape), 1)
    pieces = []
    for start in range(0, rows, step):
        some = left.at((slice(None), slice(start, start + step)))
        terms = arithmetic.apply("mul", some, right)
        total = lanes.total(arithmetic, terms.spread(terms.shape[:-1]))
        pieces.append(total.spread((1, some.shape[1], stack, columns)).at(0))
    return join(pieces).map(lambda x: x.swapaxes(0, 1))
