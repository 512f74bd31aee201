"""Matrices of enclosed finite reals, for the primitives that iterate on any rung."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stablab.formats import FLOAT64, Array
from stablab.truth.arithmetic import Arithmetic, is_infinite, trouble
from stablab.truth.enclosure import DOUBTFUL, REAL, UNDEFINED, Enclosure, choose
from stablab.truth.lanes import fold
from stablab.truth.rung import Parts, Rung


class Reals:
    """Enclosed finite reals, with operators. A matrix is (rows, columns, points)."""

    def __init__(self, rung: Rung, parts: Parts) -> None:
        self.rung, self.parts = rung, parts

    def like(self, x: Any) -> "Reals":
        if isinstance(x, Reals):
            return x
        return Reals(self.rung, self.rung.exact(np.atleast_1d(np.asarray(x, float))))

    def apply(self, op: str, *others: Any) -> "Reals":
        operands = (self.like(x).parts for x in others)
        return Reals(self.rung, self.rung.functions[op](self.parts, *operands))

    def __add__(self, other: Any) -> "Reals":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Reals":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Reals":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Reals":
        return self.apply("div", other)

    def __neg__(self) -> "Reals":
        return self.apply("neg")

    def __abs__(self) -> "Reals":
        return self.apply("abs")

    def __len__(self) -> int:
        return len(self.parts[0])

    def __matmul__(self, other: "Reals") -> "Reals":
        return (self.transposed()[:, :, None] * other[:, None]).fold("add")

    def __getitem__(self, key: Any) -> "Reals":
        return Reals(self.rung, tuple(part[key] for part in self.parts))

    def __setitem__(self, key: Any, value: "Reals") -> None:
        for part, new in zip(self.parts, value.parts, strict=True):
            part[key] = new

    def copy(self) -> "Reals":
        return Reals(self.rung, tuple(part.copy() for part in self.parts))

    def transposed(self) -> "Reals":
        return Reals(self.rung, tuple(part.swapaxes(0, 1) for part in self.parts))

    def fold(self, op: str) -> "Reals":
        """Along the first axis, which goes."""
        function = self.rung.functions[op]
        folded = fold(lambda x, y: Enclosure(function(x.parts, y.parts)), Enclosure(self.parts))
        return Reals(self.rung, folded.parts)[0]

    def exceeds(self, other: Any) -> Array:
        """Where that is certain."""
        below, equal, _ = self.rung.order(self.parts, self.like(other).parts)
        return ~(below | equal)

    def at_most(self, other: Any) -> Array:
        """Where that is certain."""
        return ~self.rung.order(self.parts, self.like(other).parts)[2]

    def unless(self, mask: Array, other: Any) -> "Reals":
        return Reals(self.rung, choose(mask, self.like(other).parts, self.parts))

    def hull(self, other: "Reals") -> "Reals":
        return Reals(self.rung, self.rung.hull(self.parts, other.parts))

    def give_or_take(self, bound: "Reals") -> "Reals":
        return self + bound.hull(-bound)

    def roughly(self) -> Array:
        """Floats near the middle. Nothing may rest on them."""
        return self.rung.measure(self.parts, FLOAT64)[0]

    def centre(self) -> "Reals":
        return Reals(self.rung, self.rung.centre(self.parts))


def on_matrices(
    function: Callable[..., Enclosure], arithmetic: Arithmetic, operands: Sequence[Enclosure]
) -> Enclosure:
    """Apply a function of (rows, columns, matrices) to operands of (…, rows, columns, points).

    Its result may be doubtful, which a rung that knows equal values is then asked about.
    """
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    flat = [
        x.spread(shape[:-1], shape[-1]).map(
            lambda part: np.moveaxis(part, (-3, -2), (0, 1)).reshape(*shape[-3:-1], -1)
        )
        for x in operands
    ]
    found = function(*flat)
    found = found.spread(found.shape[:-1], flat[0].shape[-1]).map(
        lambda part: np.moveaxis(part.reshape(*part.shape[:2], *shape[:-3], -1), (0, 1), (-3, -2))
    )
    arithmetic.note_undecided(np.atleast_1d(found.statuses == DOUBTFUL))
    return found


def inherited(status: Any, *operands: Enclosure) -> Any:
    """A result's status, unless some element of an operand is no real number."""
    for x in operands:
        if x.status is not None:
            own = np.where(is_infinite(x.status), UNDEFINED, trouble(x)).max(axis=(0, 1))
            status = np.where(own == REAL, status, own)
    return status
