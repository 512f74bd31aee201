"""A round trip through float8. Its rounding is part of the formula, so its scaling is judged."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.formats import FLOAT8, Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Diagnostic, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking
from stablab.ops.tools import clamp, exactly, largest_exponent, widened, without_gradient

E4M3 = FLOAT8["float8_e4m3fn"]
SCALINGS = ("tensor", "row", "block", "mx-floor", "mx-ceiling")
ROUNDINGS = ("nearest", "stochastic")
_LEVELS = 256  # of the random bits


def _grouped(x: Array, scaling: str, block: int) -> Array:
    """A row for each scale."""
    if scaling not in SCALINGS:
        raise unknown("scaling", scaling, SCALINGS)
    length = {"tensor": x.size, "row": x.shape[-1] if x.ndim else 1}.get(scaling, block)
    if not (isinstance(length, int) and length > 0) or (
        scaling != "tensor" and x.shape[-1] % length
    ):
        raise StablabError(f"block must divide the length of a row, but is {block!r}")
    return x.reshape(-1, length)


def _factors(rows: Array, scaling: str) -> Array:
    """What brings each row's largest size to the top of float8's range."""
    peaks = np.max(np.abs(rows), axis=-1, keepdims=True)
    if scaling == "mx-floor":
        return np.exp2(exactly(E4M3.max_exponent, rows) - np.floor(np.log2(peaks)))
    if scaling == "mx-ceiling":
        return np.exp2(-np.ceil(np.log2(peaks / exactly(E4M3.max, rows))))
    return exactly(E4M3.max, rows) / peaks


def _round_trip(rows: Array, factors: Array, bits: Array, rounding: str) -> Array:
    if rounding not in ROUNDINGS:
        raise unknown("rounding", rounding, ROUNDINGS)
    y = rows * factors
    if rounding == "stochastic":
        binade = np.floor(np.log2(np.maximum(np.abs(y), exactly(E4M3.smallest_normal, y))))
        shift = ((bits.reshape(y.shape) + 0.5) / _LEVELS - 0.5) * E4M3.eps
        y = y + np.exp2(binade) * shift.astype(y.dtype)
    return clamp(y, -E4M3.max, E4M3.max).astype(E4M3.dtype).astype(rows.dtype) / factors


def _guarded(rows: Array, scaling: str) -> Array:
    """The factors; but a row of zeros has those of ones."""
    return _factors(np.where(np.any(rows != 0, axis=-1, keepdims=True), rows, 1), scaling)


def quantize(
    x: Array, bits: Array, scaling: str = "tensor", rounding: str = "nearest", block: int = 4
) -> Array:
    rows = without_gradient(_grouped(x, scaling, block))
    stored = _round_trip(rows, _guarded(rows, scaling), bits, rounding)
    return stored.reshape(x.shape) + (x - without_gradient(x))


def naive_quantize(
    x: Array, bits: Array, scaling: str = "tensor", rounding: str = "nearest", block: int = 4
) -> Array:
    rows = _grouped(x, scaling, block)
    return _round_trip(rows, _factors(rows, scaling), bits, rounding).reshape(x.shape)


def stable_quantize(
    x: Array, bits: Array, scaling: str = "tensor", rounding: str = "nearest", block: int = 4
) -> Array:
    exponents = largest_exponent(rows := widened(_grouped(x, scaling, block)), -1)
    rows = np.ldexp(rows, -exponents)
    stored = _round_trip(rows, _guarded(rows, scaling), bits, rounding)
    return np.ldexp(stored, exponents).astype(x.dtype).reshape(x.shape)


def straight_through(cotangent: Array, x: Array, bits: Array, **settings: Any) -> Array:
    return cotangent


def relative_error(outputs: list[Array], inputs: Arguments, settings: Mapping[str, Any]) -> Array:
    """Against the input, on average: 1 if all is flushed to zero."""
    y, x = (v.reshape(len(v), -1) for v in (outputs[0], inputs["x"]))
    return np.mean(np.abs(y - x) / np.where(x == 0, 1, np.abs(x)), axis=1)


def _with_an_outlier(request: Request) -> tuple[Arguments, Array]:
    ratio = request.sizes(1, 1e8)
    x = request.rng.normal(size=request.shape("x")) * request.column(1e4 / 8 / ratio, "x")
    x.reshape(request.count, -1)[:, 0] = request.rng.uniform(5e3, 1e4, request.count)
    return {"x": x}, ratio


def _tiny(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.smallest_normal, 1)
    return {"x": request.rng.uniform(-1, 1, request.shape("x")) * request.column(size, "x")}, size


OPS = [
    Op(
        "quantize",
        "float8_e4m3fn(s·x) / s, with an s for each tensor, row or block",
        quantize,
        {"x": Argument((2, 8)), "bits": Argument((2, 8), (0, _LEVELS - 1), integer=True)},
        {
            "naive": Implementation(naive_quantize, "s = 448 / max|x|", straight_through),
            "stable": Implementation(
                stable_quantize,
                "a power of two is taken out first, and zeros are guarded; widens to float64",
                straight_through,
            ),
        },
        [
            Sweep("outlier over the rest", _with_an_outlier),
            Sweep("largest size", _tiny, marking("smallest normal")),
        ],
        long_rows=(),
        diagnostic=Diagnostic("mean |y − x| / |x|", relative_error),
    )
]
