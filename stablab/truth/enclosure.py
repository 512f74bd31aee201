"""An array of enclosed values, with a status for those that are not plain real numbers.

The batch axis is last, so that reductions along short rows are long vector operations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stablab.formats import Array, Shape
from stablab.truth.rung import Parts

# In this order, so that the status of a result is usually the largest of its operands'.
PERHAPS_ABSENT = np.int8(-2)  # a real number, which may be such a zero as the next
ABSENT = np.int8(-1)  # the zero of an untaken branch
REAL = np.int8(0)
PLUS_INFINITY = np.int8(1)  # exactly: a mask, or log(0) negated
MINUS_INFINITY = np.int8(2)
DOUBTFUL = np.int8(3)  # at this precision it may be any of these
UNDEFINED = np.int8(4)
POLE = np.int8(5)  # as 1/0: undefined too, having no sign, but `isinf` holds and not `isnan`


class Enclosure(NamedTuple):
    """A boolean's parts are (certainly, possibly). No status means REAL throughout."""

    parts: Parts
    status: Array | None = None

    @property
    def statuses(self) -> Any:
        return REAL if self.status is None else self.status

    @property
    def shape(self) -> Shape:
        shape = self.parts[0].shape
        return shape if self.status is None else np.broadcast_shapes(shape, self.status.shape)

    def map(self, move: Callable[[Array], Array]) -> "Enclosure":
        """Move the elements of every part alike. Parts that are one array stay so."""
        moved: dict[int, Array] = {}
        for part in self.parts:
            if id(part) not in moved:
                moved[id(part)] = move(part)
        parts = tuple(moved[id(part)] for part in self.parts)
        return Enclosure(parts, None if self.status is None else move(self.status))

    def spread(self, shape: Shape, batch: int | None = None) -> "Enclosure":
        full = (*shape, self.shape[-1] if batch is None else batch)
        return self.map(lambda x: x if x.shape == full else np.broadcast_to(x, full))

    def at(self, key: Any) -> "Enclosure":
        return self.map(lambda x: x[key])


def with_status(parts: Parts, status: Any) -> Enclosure:
    return Enclosure(parts, np.atleast_1d(status) if np.any(status) else None)


def choose(mask: Array, chosen: Parts, other: Parts) -> Parts:
    picked: dict[tuple[int, int], Array] = {}
    for x, y in zip(chosen, other, strict=True):
        if (id(x), id(y)) not in picked:
            picked[id(x), id(y)] = np.where(mask, x, y)
    return tuple(picked[id(x), id(y)] for x, y in zip(chosen, other, strict=True))


def select(
    mask: Array, chosen: Enclosure, other: Enclosure, way: Callable[..., Parts] = choose
) -> Enclosure:
    parts = way(mask, chosen.parts, other.parts)
    if chosen.status is None and other.status is None:
        return Enclosure(parts)
    return with_status(parts, np.where(mask, chosen.statuses, other.statuses))


def join(pieces: Sequence[Enclosure]) -> Enclosure:
    """Concatenate along the first axis."""
    if len(pieces) == 1:
        return pieces[0]
    rest = np.broadcast_shapes(*(x.shape[1:] for x in pieces))
    full = [x.spread((x.shape[0], *rest[:-1]), rest[-1]) for x in pieces]
    parts = tuple(np.concatenate(column) for column in zip(*(x.parts for x in full), strict=True))
    if all(x.status is None for x in full):
        return Enclosure(parts)
    return Enclosure(parts, np.concatenate([np.broadcast_to(x.statuses, x.shape) for x in full]))
