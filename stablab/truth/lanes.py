"""Reductions, scans and sorting of enclosures, from elementwise operations alone.

Here the lanes run along the first axis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stablab.formats import FLOAT64, Array
from stablab.truth.arithmetic import Arithmetic, failing, may_be_absent, trouble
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

Combine: TypeAlias = Callable[[Enclosure, Enclosure], Enclosure]
_FEW_TERMS = 2**13  # are added in pairs, so that a count stays a whole number


def fold(combine: Combine, x: Enclosure) -> Enclosure:
    """Pairwise, so that the width grows with the logarithm of the length."""
    while (length := x.shape[0]) > 1:
        half = length // 2
        pairs = combine(x.at(slice(half)), x.at(slice(half, 2 * half)))
        pairs = pairs.spread(pairs.shape[:-1])
        x = join([pairs, x.at(slice(-1, None))]) if length % 2 else pairs
    return x


def scan(combine: Combine, x: Enclosure) -> Enclosure:
    """Every prefix's fold, in twice the work of one."""
    length = x.shape[0]
    if length <= 1:
        return x
    pairs = combine(x.at(slice(0, length - 1, 2)), x.at(slice(1, None, 2)))
    odds = scan(combine, pairs.spread(pairs.shape[:-1]))
    pieces = [x.at(slice(1)), odds]
    if length > 2:
        pieces.append(combine(odds.at(slice((length - 1) // 2)), x.at(slice(2, None, 2))))
    places = np.concatenate([[0], np.arange(1, length, 2), np.arange(2, length, 2)])
    return join(pieces).at(np.argsort(places))


def _pick(x: Enclosure, indices: Array) -> Enclosure:
    return x.map(lambda part: np.take_along_axis(part, indices, 0))


def _lane_trouble(x: Enclosure) -> Any:
    return REAL if x.status is None else trouble(x).max(axis=0, keepdims=True)


def _indices(arithmetic: Arithmetic, x: Enclosure, found: Array, unsure: Array) -> Enclosure:
    arithmetic.note_undecided(unsure)
    status = np.maximum(_lane_trouble(x), np.where(unsure, DOUBTFUL, REAL))
    return with_status(arithmetic.exact(found).parts, status)


def pivot(arithmetic: Arithmetic, x: Enclosure) -> Enclosure:
    """Some largest element. One that may be undefined comes first, or an infinity would hide it."""
    found = np.argmax(arithmetic.keys(x), axis=0, keepdims=True)
    if x.status is not None:
        found = np.where(_lane_trouble(x), np.argmax(x.status, axis=0, keepdims=True), found)
    return arithmetic.exact(found)


def argmax(arithmetic: Arithmetic, x: Enclosure) -> tuple[Enclosure, Array]:
    """The first largest element, and where another may tie with it."""
    found = np.argmax(arithmetic.keys(x), axis=0, keepdims=True)
    _, equal, above = arithmetic.order(x, _pick(x, found))
    place = np.arange(x.shape[0]).reshape(-1, *(1,) * (found.ndim - 1))
    others: Array = place != found
    unsure: Any = (others & above | (place < found) & equal).any(axis=0, keepdims=True)
    tied: Any = (others & equal).any(axis=0, keepdims=True)
    return _indices(arithmetic, x, found, unsure), tied


def argsort(
    arithmetic: Arithmetic, x: Enclosure, used: tuple[int, int | None] = (0, None)
) -> tuple[Enclosure, Array]:
    """The stable order, and where an element at one of the `used` ranks may tie."""
    found = np.argsort(arithmetic.keys(x), axis=0, kind="stable")
    ranked = _pick(x, found)
    _, equal, above = arithmetic.order(ranked.at(slice(-1)), ranked.at(slice(1, None)))
    unsure: Any = (above | equal & (found[:-1] > found[1:])).any(axis=0, keepdims=True)
    tied: Any = equal[max(used[0] - 1, 0) : used[1]].any(axis=0, keepdims=True)
    return _indices(arithmetic, x, found, unsure), tied


def sort(arithmetic: Arithmetic, x: Enclosure) -> Enclosure:
    """In any order, the k-th smallest lies between the least from k on and the greatest up to k."""
    ranked = _pick(x, np.argsort(arithmetic.keys(x), axis=0, kind="stable"))
    if arithmetic.order(ranked.at(slice(-1)), ranked.at(slice(1, None)))[2].any():
        backwards = slice(None, None, -1)
        least = scan(partial(arithmetic.apply, "minimum"), ranked.at(backwards)).at(backwards)
        ranked = arithmetic.hull(least, scan(partial(arithmetic.apply, "maximum"), ranked))
    failed = _lane_trouble(x)
    return with_status(ranked.parts, np.where(failed, failed, ranked.statuses))


def gather(arithmetic: Arithmetic, x: Enclosure, indices: Enclosure) -> Enclosure:
    near, _, width = arithmetic.rung.measure(indices.parts, FLOAT64)
    length = x.shape[0]
    inside = (near >= -length) & (near < length)
    picked = _pick(x, np.where(inside, near, 0).astype(np.int64))
    failed = np.where(width == 0, np.where(inside, REAL, UNDEFINED), DOUBTFUL)
    failed = np.where(trouble(indices), trouble(indices), failed)
    if x.status is None:
        return failing(picked, failed, np.False_, np.False_)
    absent, maybe = (m.all(axis=0, keepdims=True) for m in (x.status == ABSENT, may_be_absent(x)))
    return failing(picked, failed, absent, maybe)


def total(arithmetic: Arithmetic, x: Enclosure) -> Enclosure:
    """The sum; in one step if the rung has one, and the terms are many real numbers."""
    native = arithmetic.rung.functions.get("sum")
    if native is None or x.parts[0].size <= _FEW_TERMS or np.max(x.statuses) > REAL:
        return fold(partial(arithmetic.apply, "add"), x)
    if x.status is None:
        return Enclosure(native(x.parts))
    top = x.status.max(axis=0, keepdims=True)
    absent, maybe = (top == ABSENT) & (x.status.min(axis=0) == ABSENT), top < REAL
    status = np.where(absent, ABSENT, np.where(maybe, PERHAPS_ABSENT, REAL))
    return with_status(choose(absent, arithmetic.zero.parts, native(x.parts)), status)


def _by(walk: Callable[[Combine, Enclosure], Enclosure], op: str) -> Callable[..., Enclosure]:
    return lambda arithmetic, x: walk(partial(arithmetic.apply, op), x)


VALUES: dict[str, Callable[..., Enclosure]] = {
    "sum": total,
    "prod": _by(fold, "mul"),
    "max": _by(fold, "maximum"),
    "cumsum": _by(scan, "add"),
    "cumprod": _by(scan, "mul"),
    "sort": sort,
    "pivot": pivot,
    "gather": gather,
}
DECISIONS: dict[str, Callable[..., tuple[Enclosure, Array]]] = {
    "argmax": argmax,
    "argsort": argsort,
}
