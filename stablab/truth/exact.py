"""What the truth knows about an array of values, batch axis first."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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

    Where a sort leaves the order of ties open, this is the stable order's value. `others` has, for
    each element, None or an `Exact` of the values that the orders give. An element is `unlisted`
    if there are too many to list, and then no finite value counts as an error.

    Where a factorisation leaves signs or a basis free, this is one choice's value. An element is
    right with `either_sign`, or else `unlisted` if other choices change its size.

    The values of a large graph are known to within their `radius`, whatever that is.
    """

    near: Array
    offset: Array
    state: Array
    decimals: Array | None = None
    upper: "Exact | None" = None
    others: Array | None = None
    unlisted: Array | None = None
    radius: Array | None = None
    either_sign: Array | None = None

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
        moved.others = None if self.others is None else move(self.others)
        moved.unlisted = None if self.unlisted is None else move(self.unlisted)
        moved.radius = None if self.radius is None else move(self.radius)
        moved.either_sign = None if self.either_sign is None else move(self.either_sign)
        return moved

    def __getitem__(self, key: Any) -> "Exact":
        return self.map(lambda x: x[key])

    def __setitem__(self, key: Any, other: "Exact") -> None:
        if other.upper and not self.upper:
            self.upper = self._of(map(np.copy, self._fields()))
        if self.upper:
            self.upper[key] = other.upper or other
        for mine, theirs in zip(self._fields(), other._fields(), strict=True):
            mine[key] = theirs
        self.others = _assigned(self.others, key, other.others, None, self.near.shape)
        self.unlisted = _assigned(self.unlisted, key, other.unlisted, False, self.near.shape)
        self.radius = _assigned(self.radius, key, other.radius, 0.0, self.near.shape)
        self.either_sign = _assigned(
            self.either_sign, key, other.either_sign, False, self.near.shape
        )

    def where(self, mask: Array, other: "Exact") -> "Exact":
        """This where `mask` holds, else `other`; of a band, its lower end."""
        pairs = zip(self._fields(), other._fields(), strict=True)
        chosen = self._of(np.where(mask, x, y) for x, y in pairs)
        if self.radius is not None or other.radius is not None:
            chosen.radius = np.where(mask, self.radii, other.radii)
        return chosen

    @property
    def radii(self) -> Array | float:
        return 0.0 if self.radius is None else self.radius

    def error(self, computed: Array, fmt: Format) -> Array:
        """Computed less exact, in ulps. With a radius, the least that this can be."""
        with np.errstate(all="ignore"):
            ulp = fmt.ulp(self.near)
            error = (computed - self.near) / ulp - self.offset
            if self.radius is not None:
                least = np.maximum(np.abs(error) * ulp - self.radius, 0)
                error = np.copysign(least / fmt.ulp(np.abs(self.near) + self.radius), error)
        if self.unlisted is None:
            return error
        return np.where(self.unlisted & np.isfinite(computed), 0.0, error)

    def like(self, values: Array) -> "Exact":
        """Floats that are exactly right, in the same form as this."""
        texts = None if self.decimals is None else np.char.mod("%.22g", values).astype(object)
        return Exact(values, np.zeros(values.shape), np.full(values.shape, KNOWN), texts)

    def closest(self, computed: Array, fmt: Format) -> "Exact":
        """The right answer nearest to what was computed, in each band or list."""
        if self.either_sign is not None:
            return self._signed_as(computed).closest(computed, fmt)
        if self.others is not None and self.upper is None:
            computed = np.broadcast_to(computed, self.near.shape).ravel()
            return self._chosen(lambda x, places: x._distance(computed[places]))
        if self.upper is None:
            return self
        low, high = self._of(self._fields()), self._of(self.upper._fields())
        aim = np.where(np.isnan(computed), 0.0, computed)
        above_low = (aim > low.near) | (low.error(aim, fmt) > 0)
        below_high = (aim < high.near) | (high.error(aim, fmt) < 0)
        inside = above_low & below_high & (self.state < UNDEFINED)
        nearest = self.like(aim).where(inside, high.where(above_low, low))
        nearest.unlisted = self.unlisted
        return nearest

    def _signed_as(self, computed: Array) -> "Exact":
        assert self.either_sign is not None
        flips = self.either_sign & (np.sign(computed) * np.sign(self.near) < 0)
        near, offset = (np.where(flips, -x, x) for x in (self.near, self.offset))
        signed = replace(self, near=near, offset=offset, either_sign=None)
        if self.decimals is not None:
            signed.decimals = self.decimals.copy()
            signed.decimals[flips] = [f"-{x}".removeprefix("--") for x in self.decimals[flips]]
        return signed

    def depends_on_order(self) -> Array:
        """Where another order of tied elements, or another free choice, may give another value."""
        listed = (
            np.zeros(self.near.shape, bool) if self.others is None else self.others.astype(bool)
        )
        return np.any([x for x in (listed, self.unlisted, self.either_sign) if x is not None], 0)

    def as_band(self) -> "Exact":
        """These values, with everything between those of different orders counted as right."""
        if self.either_sign is not None:  # a gradient is a sum of terms that each have a sign
            unlisted = self.either_sign | (False if self.unlisted is None else self.unlisted)
            return replace(self, unlisted=unlisted, either_sign=None).as_band()
        if self.others is None or self.upper is not None:
            return self
        low = self._chosen(lambda x, _: x.near)
        low.upper = self._chosen(lambda x, _: -x.near)
        low.others = self.others.copy()
        return low

    def change_in_any_order(self, after: "Exact", fmt: Format) -> Array:
        """The most that one order's value moves, where both list the same orders; else 0."""
        change = np.zeros(self.near.shape)
        if self.others is None or after.others is None:
            return change
        for place in map(tuple, np.argwhere(self.others.astype(bool) & after.others.astype(bool))):
            old, new = self.others[place], after.others[place]
            if len(old.near) == len(new.near):
                with np.errstate(all="ignore"):
                    rests = new.offset * fmt.ulp(new.near) - old.offset * fmt.ulp(old.near)
                    moved = np.abs((new.near - old.near) + rests)
                change[place] = moved.max(initial=0, where=np.isfinite(moved))
        return change

    def _chosen(self, cost: Callable[["Exact", Array], Array]) -> "Exact":
        """The listed value of least `cost`, which is given values and their elements' places."""
        assert self.others is not None
        chosen = self._of(x.flatten() for x in self._fields())
        places = np.flatnonzero(self.others.astype(bool))
        if len(places):
            lists = self.others.ravel()[places]
            listed = self._of(map(np.concatenate, zip(*(x._fields() for x in lists), strict=True)))
            owners = np.repeat(places, [len(x.near) for x in lists])
            order = np.lexsort((cost(listed, owners), owners))
            chosen[places] = listed[order[np.searchsorted(owners, places)]]
        chosen.unlisted = None if self.unlisted is None else self.unlisted.flatten()
        return chosen.map(lambda x: x.reshape(self.near.shape))

    def _distance(self, computed: Array) -> Array:
        """A NaN or an infinity is nearest to a value that is not an ordinary number either."""
        with np.errstate(all="ignore"):
            unlike = np.where(self.near == computed, 0, 1 + (self.state == KNOWN))
            return np.where(np.isfinite(computed), np.abs(self.near - computed), unlike)

    def texts(self) -> list[str]:
        assert self.decimals is not None
        named = np.where(self.state == UNRESOLVED, "unresolved", "undefined")
        return list(map(str, np.where(self.state <= BEYOND_RANGE, self.decimals, named).ravel()))


def _assigned(
    whole: Array | None, key: Any, part: Array | None, default: Any, shape: Shape
) -> Array | None:
    """An optional field after `whole[key] = part`."""
    if whole is None and part is not None:
        whole = np.full(shape, default)
    if whole is not None:
        whole[key] = default if part is None else part
    return whole


def band(sides: Sequence[Exact]) -> Exact:
    """The band from the least to the greatest of the sides that are defined."""
    low = high = sides[0]
    for side in [*sides[1:], *(x.upper for x in sides if x.upper)]:
        lower = (side.near < low.near) | (side.near == low.near) & (side.offset < low.offset)
        higher = (side.near > high.near) | (side.near == high.near) & (side.offset > high.offset)
        replaces = (low.state == UNDEFINED) | (side.state == UNRESOLVED)
        low, high = side.where(lower | replaces, low), side.where(higher | replaces, high)
    result, upper = (Exact._of(map(np.copy, x._fields())) for x in (low, high))
    result.upper = upper
    if unlisted := [x.unlisted for x in sides if x.unlisted is not None]:
        result.unlisted = np.any(unlisted, axis=0)
    return result
