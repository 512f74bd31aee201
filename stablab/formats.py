"""Floating-point formats: rounding, ulps and neighbours.

Numbers travel as float64 arrays, which hold every value of every format exactly.
"""

import math
from collections.abc import Sequence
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
    """A binary floating-point format with subnormals. It need not follow IEEE 754."""

    name: str  # as NumPy or ml_dtypes spells it
    bits: int
    precision: int  # significant bits, with the implicit one
    max: float
    smallest_normal: float
    seed: int  # of its own stream of inputs, which baselines draw again, so it never changes
    aliases: tuple[str, ...] = ()
    has_infinity: bool = True  # without one, overflow gives NaN
    may_flush: bool = False  # whether kernels may take its subnormals for zero, as XLA's do

    @classmethod
    def ieee(cls, name: str, bits: int, precision: int, **facts: Any) -> "Format":
        """A format whose range follows from its bits, as in IEEE 754."""
        top = 2 ** (bits - precision - 1) - 1
        largest = (2 - 2.0 ** (1 - precision)) * 2.0**top
        return cls(name, bits, precision, largest, 2.0 ** (1 - top), **facts)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.is_in_numpy:
            return np.dtype(self.name)
        import ml_dtypes  # takes a second, so only when bfloat16 is used

        return np.dtype(getattr(ml_dtypes, self.name))

    @property
    def is_in_numpy(self) -> bool:
        return hasattr(np, self.name)

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.precision)

    @property
    def min_exponent(self) -> int:
        return math.frexp(self.smallest_normal)[1] - 1

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def is_narrow(self) -> bool:
        """Whether it is narrower than float32, in which libraries then compute and accumulate."""
        return self.bits < 32

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.eps

    def ulp(self, x: ArrayLike) -> Array:
        """The spacing of the format at `x`, never below that of its subnormals."""
        binade = (np.asarray(x, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        spacing = binade.clip(self.smallest_normal, 2.0**1023)
        spacing *= self.eps
        return spacing

    def round(self, x: ArrayLike) -> Array:
        """Round to nearest even, once. Library casts from float64 may pass through float32."""
        values = np.asarray(x, np.float64)
        if self.precision == 53:
            return values
        with np.errstate(all="ignore"):
            if self.name == "float32":  # which the processor does in one step
                return values.astype(np.float32).astype(np.float64)
            spacing = self.ulp(values)
            rounded = np.asarray(values / spacing)
            np.multiply(np.rint(rounded, out=rounded), spacing, out=rounded)
        if not max(rounded.max(initial=0), -rounded.min(initial=0)) <= self.max:
            overflow = np.copysign(np.inf, values) if self.has_infinity else np.nan
            return np.where(np.abs(rounded) > self.max, overflow, rounded)
        return rounded

    def cast(self, x: ArrayLike) -> Array:
        """`x` as an array of the format's own dtype."""
        with np.errstate(all="ignore"):
            is_native = self.name == "float32"
            return (np.asarray(x, np.float64) if is_native else self.round(x)).astype(self.dtype)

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


_RECORDS = (
    Format.ieee("float16", 16, 11, seed=0, aliases=("fp16", "f16", "half")),
    Format.ieee("bfloat16", 16, 8, seed=1, aliases=("bf16",), may_flush=True),
    Format.ieee("float32", 32, 24, seed=2, aliases=("fp32", "f32", "single"), may_flush=True),
    Format.ieee("float64", 64, 53, seed=3, aliases=("fp64", "f64", "double"), may_flush=True),
)
FORMATS = {fmt.name: fmt for fmt in _RECORDS}
FLOAT16, BFLOAT16 = FORMATS["float16"], FORMATS["bfloat16"]
FLOAT32, FLOAT64 = FORMATS["float32"], FORMATS["float64"]
DEFAULT_FORMATS = FLOAT16, BFLOAT16, FLOAT32, FLOAT64
# A function may store numbers in these, but is not studied in them.
_FLOAT8 = (
    Format("float8_e4m3fn", 8, 4, 448.0, 2.0**-6, seed=4, has_infinity=False),
    Format.ieee("float8_e5m2", 8, 3, seed=5),
    Format("float8_e4m3fnuz", 8, 4, 240.0, 2.0**-7, seed=6, has_infinity=False),
    Format("float8_e5m2fnuz", 8, 3, 57344.0, 2.0**-15, seed=7, has_infinity=False),
)
FLOAT8 = {fmt.name: fmt for fmt in _FLOAT8}


def format_named(name: str, suggested: Sequence[str] = (*FORMATS,)) -> Format:
    """The format with this name or alias. A prefix, as in "torch.float16", is ignored."""
    key = name.strip().lower().rpartition(".")[2]
    for fmt in FORMATS.values():
        if key in (fmt.name, *fmt.aliases):
            return fmt
    raise unknown("dtype", name, suggested)


def format_of(dtype: DTypeLike) -> Format | None:
    """The format with this dtype; None for integers and booleans."""
    return _format_of(np.dtype(dtype))


@cache
def _format_of(dtype: np.dtype[Any]) -> Format | None:
    return (FORMATS | FLOAT8).get(dtype.name) if dtype.isnative else None


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether a dtype is a format narrower than float32."""
    return bool((fmt := format_of(dtype)) and fmt.is_narrow)


def convert(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Cast to any dtype, rounding once."""
    array = np.asarray(values)
    if array.dtype == dtype:
        return array
    fmt = format_of(dtype)
    if fmt and not fmt.is_in_numpy and array.dtype != np.float32:
        return fmt.cast(array)  # ml_dtypes would round twice, through float32
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def without_repeats(x: Array) -> Array:
    """A broadcast array with length 1 along each axis that broadcasting made."""
    return x[..., *(slice(None) if stride else slice(1) for stride in x.strides)]


def spread(count: int, most: int) -> Array:
    """Up to `most` places among `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))
