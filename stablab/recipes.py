"""Storage formats for the operands of matrix products: scale, round, and multiply in float32."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from stablab.formats import FLOAT8, FLOAT32, Array, Format

E4M3, E5M2 = FLOAT8["float8_e4m3fn"], FLOAT8["float8_e5m2"]
E2M1 = Format("float4_e2m1fn", 4, 2, 6.0, 1.0, seed=8, has_infinity=False)
TF32 = Format.ieee("tf32", 19, 11, seed=9)
_EXPONENT_BITS = np.int32(0x7F80_0000)
_CHUNK = 2**16  # elements, which stay in the cache


@dataclass(frozen=True)
class Recipe:
    """How an operand is stored. Its blocks lie along the axis that the product sums over.

    Its scale is the largest size over the element's largest; or a power of two from that, by the
    OCP's rule ("floor") or rounded up; or that in e4m3, beside a float32 scale for the tensor.
    """

    name: str
    element: Format
    scale: Literal["none", "largest", "floor", "ceiling", "e4m3"]
    block: int | None  # None for the whole tensor
    summary: str


_RECIPES = (
    Recipe("float8_e4m3fn", E4M3, "largest", None, "e4m3, with one scale for each tensor"),
    Recipe("float8_e5m2", E5M2, "largest", None, "e5m2, with one scale for each tensor"),
    Recipe("mxfp8", E4M3, "ceiling", 32, "e4m3 in blocks of 32, with a power of two rounded up"),
    Recipe("mxfp4", E2M1, "floor", 32, "e2m1 in blocks of 32, with the OCP's power of two"),
    Recipe("nvfp4", E2M1, "e4m3", 16, "e2m1 in blocks of 16, with e4m3 scales and one in float32"),
    Recipe("tf32", TF32, "none", None, "10 fraction bits, rounded to nearest, with no scale"),
)
RECIPES = {recipe.name: recipe for recipe in _RECIPES}


def own_products(module: str) -> str:
    """The name, in a keep list, of a module's own products without its submodules'."""
    return f"{module}.forward" if module else "forward"


def alone(module: str, layers: Iterable[str]) -> str:
    """The name that keeps a layer, and none of these other layers with it."""
    has_others = not module or any(x.startswith(f"{module}.") for x in layers)
    return own_products(module) if has_others else module


class Quantised(NamedTuple):
    values: Array  # in float32, scaled back
    saturated: int  # elements that were clipped by more than rounding would move them
    flushed: int  # elements that became zero


def rounded(x: Array, fmt: Format) -> Array:
    """float32 numbers rounded to nearest even, as if the format's range had no top."""
    spacing = (x.view(np.int32) & _EXPONENT_BITS).view(np.float32)
    spacing = spacing.clip(fmt.smallest_normal, FLOAT32.max) * np.float32(fmt.eps)
    return np.rint(x / spacing) * spacing


def quantised(x: Array, recipe: Recipe) -> Quantised:
    """A float32 array as it is stored, with blocks along its last axis. The last may be short."""
    width, top = x.shape[-1], np.float32(recipe.element.max)
    rows, block = x.reshape(-1, width), recipe.block or width
    largest = np.maximum(rows.max(), -rows.min())
    values, saturated, flushed = np.empty(rows.shape, np.float32), 0, 0
    step = max(_CHUNK // width, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), step):
            part = np.pad(rows[start : start + step], [(0, 0), (0, -width % block)])
            blocks = part.reshape(len(part), -1, block)
            peaks = np.abs(blocks).max(axis=-1, keepdims=True) if recipe.block else largest
            scales = _scales(np.asarray(peaks), largest, recipe)
            elements = rounded(blocks / scales, recipe.element)
            saturated += int(np.count_nonzero(np.abs(elements) > top))
            flushed += int(np.count_nonzero(blocks) - np.count_nonzero(elements))
            stored = (elements.clip(-top, top) if recipe.scale != "none" else elements) * scales
            values[start : start + step] = stored.reshape(part.shape)[:, :width]
    return Quantised(values.reshape(x.shape), saturated, flushed)


def _scales(peaks: Array, largest: np.float32, recipe: Recipe) -> Array:
    least, top = np.float32(FLOAT32.smallest_normal), np.float32(recipe.element.max)
    match recipe.scale:
        case "none":
            return np.ones((), np.float32)
        case "largest":
            return np.maximum(peaks / top, least)
        case "e4m3":
            whole = np.maximum(largest / top / np.float32(E4M3.max), least)
            own = rounded(peaks / top / whole, E4M3).clip(E4M3.smallest_normal, E4M3.max)
            return own * whole
    fractions, exponents = np.frexp(peaks / top if recipe.scale == "ceiling" else peaks)
    exponents -= fractions == 0.5 if recipe.scale == "ceiling" else 1 + recipe.element.max_exponent
    return np.ldexp(np.float32(1), exponents.clip(-127, 127)) + 0 * peaks  # NaN, if a peak is
