"""What the truth knows about an array of values, batch axis first."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablab.formats import Array, Format, Shape

KNOWN = np.int8(0)
BEYOND_RANGE = np.int8(1)  # a real number that rounds to infinity
INFINITE = np.int8(2)  # a pole, or an infinite slope
UNDEFINED = np.int8(3)
UNRESOLVED = np.int8(4)


@dataclass
class Exact:
    """A known value is `near + offset · ulp(near)`, to the tolerance asked for.

    At a kink a gradient is anything from this value up to `upper`.
    """

    near: Array
    offset: Array
    state: Array
    decimals: Array | None = None
    upper: "Exact | None" = None

    @classmethod
    def unresolved(cls, shape: Shape, decimals: bool = False) -> "Exact":
        texts = np.full(shape, "", object) if decimals else None
        return cls(np.full(shape, np.nan), np.zeros(shape), np.full(shape, UNRESOLVED), texts)

    @classmethod
    def _of(cls, fields: Iterable[Array]) -> "Exact":
        near, offset, state, *decimals = fields
        return cls(near, offset, state, decimals[0] if decimals else None)

    def _fields(self) -> list[Array]:
        return [
            self.near,
            self.offset,
            self.state,
            *([] if self.decimals is None else [self.decimals]),
        ]

    def map(self, move: Callable[[Array], Array]) -> "Exact":
        moved = self._of(map(move, self._fields()))
        moved.upper = self.upper and self.upper.map(move)
        return moved

    def __getitem__(self, key: Any) -> "Exact":
        return self.map(lambda x: x[key])

    def __setitem__(self, key: Any, other: "Exact") -> None:
        if other.upper and not self.upper:
            self.upper = self.map(np.copy)
        if self.upper:
            self.upper[key] = other.upper or other
        for mine, theirs in zip(self._fields(), other._fields(), strict=True):
            mine[key] = theirs

    def where(self, mask: Array, other: "Exact") -> "Exact":
        """This where `mask` holds, else `other`; of a band, its lower end."""
        pairs = zip(self._fields(), other._fields(), strict=True)
        return self._of(np.where(mask, x, y) for x, y in pairs)

    def error(self, computed: Array, fmt: Format) -> Array:
        """Computed less exact, in ulps."""
        with np.errstate(all="ignore"):
            return (computed - self.near) / fmt.ulp(self.near) - self.offset

    def like(self, values: Array) -> "Exact":
        """Floats that are exactly right, in the same form as this."""
        texts = None if self.decimals is None else np.char.mod("%.22g", values).astype(object)
        return Exact(values, np.zeros(values.shape), np.full(values.shape, KNOWN), texts)

    def closest(self, computed: Array, fmt: Format) -> "Exact":
        """Of each band of right answers, the one nearest to what was computed."""
        if self.upper is None:
            return self
        aim = np.where(np.isnan(computed), 0.0, computed)
        above_low = (aim > self.near) | (self.error(aim, fmt) > 0)
        below_high = (aim < self.upper.near) | (self.upper.error(aim, fmt) < 0)
        inside = above_low & below_high & (self.state < UNDEFINED)
        return self.like(aim).where(inside, self.upper.where(above_low, self))

    def texts(self) -> list[str]:
        assert self.decimals is not None
        named = np.where(self.state == UNRESOLVED, "unresolved", "undefined")
        return list(map(str, np.where(self.state <= BEYOND_RANGE, self.decimals, named).ravel()))


def band(sides: Sequence[Exact]) -> Exact:
    """From the least to the greatest of the sides that are defined."""
    low = high = sides[0]
    for side in sides[1:]:
        lower = (side.near < low.near) | (side.near == low.near) & (side.offset < low.offset)
        higher = (side.near > high.near) | (side.near == high.near) & (side.offset > high.offset)
        replaces = (low.state == UNDEFINED) | (side.state == UNRESOLVED)
        low, high = side.where(lower | replaces, low), side.where(higher | replaces, high)
    result = low.map(np.copy)
    result.upper = high.map(np.copy)
    return result
