"""Floating-point formats: rounding, ulps and neighbours.

Numbers travel as float64 arrays, which hold every value of every format exactly.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from stablab.errors import unknown

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

_EXPONENT_BITS = np.int64(0x7FF0_0000_0000_0000)


@dataclass(frozen=True)
class Format:
    name: str
    precision: int  # bits, with the implicit one
    max_exponent: int

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # takes a second, so only when bfloat16 is used

        return np.dtype(getattr(ml_dtypes, self.name))

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.precision)

    @property
    def max(self) -> float:
        return (2 - self.eps) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.eps

    def ulp(self, x: ArrayLike) -> Array:
        """The spacing of the format at `x`, never below that of its subnormals."""
        binade = (np.asarray(x, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return np.clip(binade, self.smallest_normal, 2.0**1023) * self.eps

    def round(self, x: ArrayLike) -> Array:
        """Round to nearest even, once. Library casts from float64 may pass through float32."""
        values = np.asarray(x, np.float64)
        if self.precision == 53:
            return values
        spacing = self.ulp(values)
        with np.errstate(all="ignore"):
            rounded = np.rint(values / spacing) * spacing
        return np.where(np.abs(rounded) > self.max, np.copysign(np.inf, values), rounded)

    def cast(self, x: ArrayLike) -> Array:
        """`x` as an array of the format's own dtype."""
        with np.errstate(all="ignore"):
            return self.round(x).astype(self.dtype)

    def ordinal(self, x: ArrayLike) -> Array:
        """The position of each value among all of the format's, with zero at 0."""
        values = np.asarray(x, np.float64)
        bits = np.abs(values).astype(self.dtype).view(f"i{self.dtype.itemsize}").astype(np.int64)
        return np.where(values < 0, -bits, bits)

    def at_ordinal(self, position: ArrayLike) -> Array:
        positions = np.asarray(position, np.int64)
        bits = np.abs(positions).astype(f"i{self.dtype.itemsize}")
        size = bits.view(self.dtype).astype(np.float64)
        return np.where(positions < 0, -size, size)

    def step(self, x: ArrayLike, ulps: ArrayLike) -> Array:
        """Move finite values by a whole number of ulps, stopping at the ends of the range."""
        last = int(self.ordinal(self.max))
        here, moves = np.clip(self.ordinal(x), -last, last), np.asarray(ulps, np.int64)
        room = last - np.abs(here)  # outward; limited first, or float64's ordinals would wrap
        moves = np.where(here > 0, np.minimum(moves, room), np.maximum(moves, -room))
        moved = self.at_ordinal(np.clip(here + moves, -last, last))
        return np.where(np.isfinite(x), moved, x)

    def inside(self, low: float, high: float) -> tuple[float, float] | None:
        """The first and last finite values in a closed range, or None if it holds none."""
        first, last = (float(self.round(np.clip(end, -self.max, self.max))) for end in (low, high))
        if first < low:
            first = float(self.step(first, 1))
        if last > high:
            last = float(self.step(last, -1))
        return (first, last) if low <= first <= last <= high else None

    def shortest(self, x: float) -> str:
        """The shortest decimal that rounds to this value of the format."""
        if not np.isfinite(x):
            return str(float(x))
        if x == int(x) and abs(x) < 1e6:
            return f"{x:.0f}"
        if self.precision == 53:
            return repr(float(x))
        texts = [f"{x:.{digits}g}" for digits in range(1, self.precision // 3 + 3)]
        return texts[int(np.argmax(self.round([*map(float, texts)]) == x))]


FLOAT16 = Format("float16", 11, 15)
BFLOAT16 = Format("bfloat16", 8, 127)
FLOAT32 = Format("float32", 24, 127)
FLOAT64 = Format("float64", 53, 1023)
FORMATS = {fmt.name: fmt for fmt in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}

_ALIASES = {
    **dict.fromkeys(["fp16", "f16", "half"], FLOAT16),
    "bf16": BFLOAT16,
    **dict.fromkeys(["fp32", "f32", "single"], FLOAT32),
    **dict.fromkeys(["fp64", "f64", "double"], FLOAT64),
}


def format_named(name: str) -> Format:
    key = name.strip().lower().rpartition(".")[2]  # "torch.float16" names a format too
    if found := FORMATS.get(key) or _ALIASES.get(key):
        return found
    raise unknown("dtype", name, FORMATS)


def format_of(dtype: DTypeLike) -> Format | None:
    """The format with this dtype; None for integers and booleans."""
    return _format_of(np.dtype(dtype))


@cache
def _format_of(dtype: np.dtype[Any]) -> Format | None:
    return FORMATS.get(dtype.name) if dtype.isnative else None


def convert(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Cast to any dtype, rounding once."""
    array = np.asarray(values)
    if array.dtype == dtype:
        return array
    if format_of(dtype) is BFLOAT16 and array.dtype != np.float32:
        return BFLOAT16.cast(array)
    with np.errstate(all="ignore"):
        return array.astype(dtype)
