"""Projections onto a set: an interval, or the simplex."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.scans import stable_cumsum
from stablab.ops.sweeps import marking, one_among
from stablab.ops.tools import clamp, widened

# Probability bounds that half precision cannot hold: they round to 0 and 1.
UNREPRESENTABLE = {"lo": 1e-10, "hi": 1 - 1e-7}
_HUGE_SCORE = 2.0**20


def _descending(x: Array) -> tuple[Array, Array]:
    """The last axis from largest to smallest, and the ranks 1, 2, … in the format."""
    return np.flip(np.sort(x, -1), -1), np.arange(1, x.shape[-1] + 1).astype(x.dtype)


def _threshold(x: Array, running_sum: Callable[..., Array]) -> Array:
    """τ along the last axis. Each number of leading terms gives a lower bound, and one gives τ."""
    ordered, ranks = _descending(x)
    terms = np.concatenate([np.full_like(x[..., :1], -1), ordered], -1)  # the −1 cancels early
    return np.max(running_sum(terms, -1)[..., 1:] / ranks, -1, keepdims=True)


def sparsemax(x: Array, axis: int = -1) -> Array:
    # A shift changes nothing. Huge scores need one, or the truth's enclosures lose sight of the 1;
    # others resolve faster without, since their ties stay exact.
    top = np.max(x, axis, keepdims=True)
    lanes = np.moveaxis(x - np.where(np.abs(top) > _HUGE_SCORE, top, 0), axis, -1)
    return np.moveaxis(np.maximum(lanes - _threshold(lanes, np.cumsum), 0), -1, axis)


def uncentered_sparsemax(x: Array, axis: int = -1) -> Array:
    lanes = np.moveaxis(x, axis, -1)
    ordered, ranks = _descending(lanes)
    sums = np.cumsum(ordered, -1)
    count = np.sum(1 + ranks * ordered > sums, -1, keepdims=True)
    last = (count - 1) % len(ranks)  # rounding can make the count 0, and the index then wraps
    threshold = (np.take_along_axis(sums, last, -1) - 1) / count.astype(x.dtype)
    return np.moveaxis(np.maximum(lanes - threshold, 0), -1, axis)


def centered_sparsemax(x: Array, axis: int = -1) -> Array:
    return uncentered_sparsemax(x - np.mean(x, axis, keepdims=True), axis)


def _above_threshold(x: Array, axis: int) -> Array:
    """x − τ in float64. A second pass, on small differences, finds the digits that τ lost."""
    lanes = np.moveaxis(widened(x), axis, -1)
    top = np.max(lanes, -1, keepdims=True)
    rough = lanes - (top + _threshold(lanes - top, np.cumsum))
    return np.moveaxis(rough - _threshold(rough, stable_cumsum), -1, axis)


def stable_sparsemax(x: Array, axis: int = -1) -> Array:
    return np.maximum(_above_threshold(x, axis), 0).astype(x.dtype)


def stable_sparsemax_gradient(g: Array, x: Array, axis: int = -1) -> Array:
    support = _above_threshold(x, axis) > 0
    total = np.sum(np.where(support, widened(g), 0), axis, keepdims=True)
    mean = total / np.sum(support, axis, keepdims=True)
    return np.where(support, widened(g) - mean, 0).astype(x.dtype)


def clip(x: Array, lo: float = -40, hi: float = 40) -> Array:
    if not all(isinstance(bound, Real) for bound in (lo, hi)) or not lo <= hi:
        raise StablabError(f"clip needs two numbers with lo ≤ hi, but lo = {lo!r} and hi = {hi!r}")
    return clamp(x, lo, hi)


def stable_clip_gradient(g: Array, x: Array, lo: float = -40, hi: float = 40) -> Array:
    return np.where((widened(x) >= lo) & (widened(x) <= hi), g, np.zeros_like(g))


def _common_offset(request: Request) -> tuple[Arguments, Array]:
    offset = request.sizes(0.1, 64 / request.fmt.eps) * request.signs()
    spread = request.rng.uniform(-1, 0, request.shape("x")) * request.column(np.sign(offset), "x")
    return {"x": request.column(offset, "x") + spread}, offset


def _one_masked(request: Request) -> tuple[Arguments, Array]:
    depth = request.sizes(1, 64 / request.fmt.eps)
    return {"x": one_among(request, "x", -request.column(depth, "x"), 0, 1)}, depth


def _past(bound: str, axis: str, **settings: float) -> Sweep:
    def draw(request: Request) -> tuple[Arguments, Array]:
        edge = float(np.clip(request.settings[bound], -request.fmt.max, request.fmt.max))
        gaps = request.sizes(float(request.fmt.ulp(edge)) / 4, max(abs(edge), 1)) * request.signs()
        x = request.fmt.round(np.clip(edge + gaps, -request.fmt.max, request.fmt.max))
        return {"x": request.column(x, "x")}, x - edge

    return Sweep(axis, draw, lambda fmt, settings: {"clip bound": 0}, settings)


OPS = [
    Op(
        "sparsemax",
        "max(x − τ, 0), with τ such that the sum is 1",
        sparsemax,
        {"x": Argument()},
        {
            "centered": Implementation(centered_sparsemax, "subtracts the mean, then sorts"),
            "uncentered": Implementation(uncentered_sparsemax, "sorts x as it is"),
            "stable": Implementation(
                stable_sparsemax,
                "subtracts the largest score, and refines τ once; widens to float64",
                stable_sparsemax_gradient,
            ),
        },
        [
            Sweep("common offset", _common_offset, marking("1 + x rounds to x")),
            Sweep("depth of the mask", _one_masked, marking("1 + x rounds to x")),
        ],
        long_rows=(64, 256, 1024),
    ),
    Op(
        "clip",
        "max(min(x, hi), lo)",
        clip,
        {"x": Argument()},
        {
            "min_max": Implementation(clip, "as defined, with the bounds rounded to the format"),
            "stable": Implementation(
                clip, "its gradient compares with the unrounded bounds", stable_clip_gradient
            ),
        },
        [
            _past("hi", "x − hi"),
            _past("lo", "x − lo"),
            _past("hi", "x − hi (hi near 1)", **UNREPRESENTABLE),
            _past("lo", "x − lo (lo near 0)", **UNREPRESENTABLE),
        ],
    ),
]
