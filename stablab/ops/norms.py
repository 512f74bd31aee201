"""Variance, and the layers that divide by a length or a spread."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.formats import Array, Format
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.scans import sum_of_others
from stablab.ops.settings import require_number
from stablab.ops.sweeps import marking, one_among
from stablab.ops.tools import exactly, largest_exponent, narrowed, widened


def _mean(x: Array, axis: int) -> Array:
    return np.mean(x, axis, keepdims=True)


def _epsilon(eps: float, like: Array) -> Array:
    require_number("eps", eps, 0)
    return exactly(eps, like)


def _rescaled(x: Array, eps: float, axis: int) -> tuple[Array, Array, Array]:
    """x/2ᵉ and eps/4ᵉ, with e such that no square that matters leaves the range, and e."""
    require_number("eps", eps, 0)
    exponent = largest_exponent(x, axis, eps**0.5)
    return np.ldexp(x, -exponent), np.ldexp(float(eps), -2 * exponent), exponent


def l2_normalize(x: Array, eps: float = 1e-12, axis: int = -1) -> Array:
    return x / np.sqrt(np.maximum(np.sum(x * x, axis, keepdims=True), _epsilon(eps, x)))


def direct_l2_normalize(x: Array, eps: float = 1e-12, axis: int = -1) -> Array:
    squares = np.maximum(np.sum(x * x, axis, keepdims=True), _epsilon(eps, x))
    return x * np.reciprocal(np.sqrt(squares))


def stable_l2_normalize(x: Array, eps: float = 1e-12, axis: int = -1) -> Array:
    scaled, floor, _ = _rescaled(widened(x), eps, axis)
    squares = np.sum(scaled * scaled, axis, keepdims=True)
    return (scaled / np.sqrt(np.maximum(squares, floor))).astype(x.dtype)


def _direction_gradient(g: Array, x: Array, guard: Array | float, axis: int) -> Array:
    """Of x/√(Σx² + guard). Each element's own terms cancel, so they are left out."""
    square = np.sum(x * x, axis, keepdims=True) + guard
    return (g * (sum_of_others(x * x, axis) + guard) - x * sum_of_others(g * x, axis)) / square**1.5


def stable_l2_normalize_gradient(g: Array, x: Array, eps: float = 1e-12, axis: int = -1) -> Array:
    scaled, floor, exponent = _rescaled(widened(x), eps, axis)
    floored = np.sum(scaled * scaled, axis, keepdims=True) < floor
    free = _direction_gradient(widened(g), scaled, 0, axis)
    return np.ldexp(np.where(floored, widened(g) / np.sqrt(floor), free), -exponent).astype(x.dtype)


def rms_norm(x: Array, eps: float = 1e-6, axis: int = -1) -> Array:
    return x / np.sqrt(_mean(x * x, axis) + _epsilon(eps, x))


def stable_rms_norm(x: Array, eps: float = 1e-6, axis: int = -1) -> Array:
    scaled, guard, _ = _rescaled(widened(x), eps, axis)
    return (scaled / np.sqrt(_mean(scaled * scaled, axis) + guard)).astype(x.dtype)


def stable_rms_norm_gradient(g: Array, x: Array, eps: float = 1e-6, axis: int = -1) -> Array:
    scaled, guard, exponent = _rescaled(widened(x), eps, axis)
    count = x.shape[axis]
    gradient = _direction_gradient(widened(g), scaled, count * guard, axis) * count**0.5
    return np.ldexp(gradient, -exponent).astype(x.dtype)


def _deviations(x: Array, axis: int) -> Array:
    """x − mean. Starting from the first element keeps a constant row's truth cheap."""
    gaps = x - np.take(x, [0], axis)
    return gaps - _mean(gaps, axis)


def _corrected_deviations(x: Array, axis: int) -> Array:
    """x − mean in float64. The second mean takes out the rounding of the first."""
    exponent = largest_exponent(widened(x), axis)
    scaled = np.ldexp(widened(x), -exponent)
    rough = scaled - _mean(scaled, axis)
    return np.ldexp(rough - _mean(rough, axis), exponent)


def variance(x: Array, axis: int = -1) -> Array:
    return np.mean(np.square(_deviations(x, axis)), axis)


def one_pass_variance(x: Array, axis: int = -1) -> Array:
    return np.mean(x * x, axis) - np.square(np.mean(x, axis))


def two_pass_variance(x: Array, axis: int = -1) -> Array:
    return np.mean(np.square(x - _mean(x, axis)), axis)


def welford_variance(x: Array, axis: int = -1) -> Array:
    values = np.moveaxis(x, axis, 0)
    mean = values[0]
    squares = np.zeros_like(mean)
    for seen in range(1, len(values)):
        value = values[seen]
        gap = value - mean
        mean = mean + gap / exactly(seen + 1, x)
        squares = squares + gap * (value - mean)
    return squares / exactly(len(values), x)


def stable_variance(x: Array, axis: int = -1) -> Array:
    scaled, _, exponent = _rescaled(_corrected_deviations(x, axis), 0, axis)
    return np.squeeze(np.ldexp(_mean(scaled * scaled, axis), 2 * exponent), axis).astype(x.dtype)


def stable_variance_gradient(g: Array, x: Array, axis: int = -1) -> Array:
    weight = np.expand_dims(widened(g), axis) * (2 / x.shape[axis])
    return (weight * _corrected_deviations(x, axis)).astype(x.dtype)


def layer_norm(x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    return rms_norm(_deviations(x, axis), eps, axis)


def one_pass_layer_norm(x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    mean = _mean(x, axis)
    return (x - mean) / np.sqrt(_mean(x * x, axis) - mean * mean + _epsilon(eps, x))


def two_pass_layer_norm(x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    return rms_norm(x - _mean(x, axis), eps, axis)


def stable_layer_norm(x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    return stable_rms_norm(_corrected_deviations(x, axis), eps, axis).astype(x.dtype)


def stable_layer_norm_gradient(g: Array, x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    weights, deviations = _corrected_deviations(g, axis), _corrected_deviations(x, axis)
    return stable_rms_norm_gradient(weights, deviations, eps, axis).astype(x.dtype)


def batch_renorm(
    mean: Array,
    variance: Array,
    avg_mean: Array,
    avg_std: Array,
    weight: Array,
    eps: float = 1e-3,
    decay: float = 0.99,
    rmin: float | None = None,
    rmax: float | None = None,
    dmax: float | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Rearranged so that eps never cancels: σ′² − eps comes from σ′ − √eps."""
    require_number("decay", decay, 0, 1)
    floor = np.sqrt(_epsilon(eps, mean))
    std = np.sqrt(variance + exactly(eps, mean))
    mixed_std = avg_std + (1 - weight) * std
    r, d = _limited(std / mixed_std, (weight * mean - avg_mean) / mixed_std, rmin, rmax, dmax)
    kept = exactly(decay, mean)
    new_weight = kept * weight + (1 - kept)
    new_mean = (kept * avg_mean + (1 - kept) * mean) / new_weight
    own_excess = variance / (std + floor) if eps else std
    excess = (kept * (avg_std - weight * floor) + (1 - kept) * own_excess) / new_weight
    return r, d, new_mean, excess * (excess + 2 * floor)


def _limited(
    r: Array, d: Array, rmin: float | None, rmax: float | None, dmax: float | None
) -> tuple[Array, Array]:
    if rmin is not None:
        require_number("rmin", rmin, 0)
        r = np.maximum(r, exactly(rmin, r))
    if rmax is not None:
        require_number("rmax", rmax, rmin or 0)
        r = np.minimum(r, exactly(rmax, r))
    if dmax is not None:
        require_number("dmax", dmax, 0)
        d = np.minimum(np.maximum(d, exactly(-dmax, d)), exactly(dmax, d))
    return r, d


def direct_batch_renorm(
    mean: Array,
    variance: Array,
    avg_mean: Array,
    avg_std: Array,
    weight: Array,
    eps: float = 1e-3,
    decay: float = 0.99,
    rmin: float | None = None,
    rmax: float | None = None,
    dmax: float | None = None,
) -> tuple[Array, Array, Array, Array]:
    def ema(average: Array, value: Array) -> Array:
        return average - (average - value) * exactly(1 - decay, mean)

    one, guard = exactly(1, mean), _epsilon(eps, mean)
    std = np.sqrt(variance + guard)
    mixed_mean, mixed_std = avg_mean + (one - weight) * mean, avg_std + (one - weight) * std
    r, d = _limited(std / mixed_std, (mean - mixed_mean) / mixed_std, rmin, rmax, dmax)
    new_weight = ema(weight, one)
    return r, d, ema(avg_mean, mean) / new_weight, np.square(ema(avg_std, std) / new_weight) - guard


def stable_batch_renorm(
    mean: Array,
    variance: Array,
    avg_mean: Array,
    avg_std: Array,
    weight: Array,
    eps: float = 1e-3,
    decay: float = 0.99,
    rmin: float | None = None,
    rmax: float | None = None,
    dmax: float | None = None,
) -> tuple[Array, ...]:
    batch = widened(mean), widened(variance)
    state = widened(avg_mean), widened(avg_std), widened(weight)
    return narrowed(mean, *batch_renorm(*batch, *state, eps, decay, rmin, rmax, dmax))


def _whole_row(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.smallest_subnormal**0.6, request.fmt.max**0.6)
    return {"x": one_among(request, "x", 1, -1, 1) * request.column(size, "x")}, size


def _offset_row(request: Request) -> tuple[Arguments, Array]:
    offset = request.sizes(0.1, 4 / request.fmt.eps)
    return {"x": request.column(offset, "x") + request.rng.normal(size=request.shape("x"))}, offset


def _square_marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    guard = {"√eps": settings["eps"] ** 0.5} if settings.get("eps") else {}
    return {**marking("square underflows", "square overflows")(fmt, settings), **guard}


def _first_batch(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.eps * 1e-6, 1e4)
    empty = dict.fromkeys(["avg_mean", "avg_std", "weight"], np.zeros(()))
    mean = request.rng.normal(size=request.shape("mean")) * request.column(np.sqrt(size), "mean")
    return {"mean": mean, "variance": request.column(size, "variance"), **empty}, size


def _after_steps(request: Request) -> tuple[Arguments, Array]:
    """The state that this many like batches leave."""
    steps = np.rint(request.sizes(1, 1e4))
    weight = request.column(1 - request.settings["decay"] ** steps, "weight")
    mean, std = (request.rng.uniform(0.5, 2, request.shape("mean")) for _ in range(2))
    drift = 1 + request.rng.normal(0, 0.05, (2, *request.shape("mean")))
    state = {"avg_mean": weight * mean, "avg_std": weight * std, "weight": weight}
    return {"mean": mean * drift[0], "variance": std**2 * drift[1], **state}, steps


def _consistent_averages(arguments: Arguments, request: Request) -> Arguments:
    """Averages start at 0 with their weight, and no σ in them is below √eps."""
    weight = arguments["weight"]
    least = weight * request.settings["eps"] ** 0.5
    return {
        "avg_mean": np.where(weight > 0, arguments["avg_mean"], 0),
        "avg_std": np.where(weight > 0, np.maximum(arguments["avg_std"], least), 0),
    }


ROW = {"x": Argument()}
SIZE = Sweep("largest element", _whole_row, _square_marks)
OFFSET = Sweep(
    "mean / spread", _offset_row, lambda fmt, settings: {"mean² hides the spread": fmt.eps**-0.5}
)
SCALED = "scales by a power of two first; widens to float64"
CORRECTED = "corrects the mean with a second one, and scales; widens to float64"

OPS = [
    Op(
        "l2_normalize",
        "x / √max(Σx², eps)",
        l2_normalize,
        ROW,
        {
            "direct": Implementation(direct_l2_normalize, "x·rsqrt(max(Σx², eps))"),
            "stable": Implementation(stable_l2_normalize, SCALED, stable_l2_normalize_gradient),
        },
        [SIZE],
    ),
    Op(
        "variance",
        "mean (x − mean x)²",
        variance,
        ROW,
        {
            "one_pass": Implementation(one_pass_variance, "E[x²] − E[x]²"),
            "two_pass": Implementation(two_pass_variance, "as defined"),
            "welford": Implementation(welford_variance, "a running mean and sum of squares"),
            "stable": Implementation(stable_variance, CORRECTED, stable_variance_gradient),
        },
        [OFFSET, SIZE],
        long_rows=(64, 256),
    ),
    Op(
        "layer_norm",
        "(x − mean) / √(variance + eps)",
        layer_norm,
        ROW,
        {
            "one_pass": Implementation(one_pass_layer_norm, "the variance as E[x²] − E[x]²"),
            "two_pass": Implementation(two_pass_layer_norm, "as defined"),
            "stable": Implementation(stable_layer_norm, CORRECTED, stable_layer_norm_gradient),
        },
        [OFFSET, SIZE],
    ),
    Op(
        "rms_norm",
        "x / √(mean x² + eps)",
        rms_norm,
        ROW,
        {
            "direct": Implementation(rms_norm, "as defined"),
            "stable": Implementation(stable_rms_norm, SCALED, stable_rms_norm_gradient),
        },
        [SIZE],
    ),
    Op(
        "batch_renorm",
        "the corrections r and d, and the new moving mean and variance",
        batch_renorm,
        {
            "mean": Argument(),
            "variance": Argument(range=(0, 1e4)),
            "avg_mean": Argument(),
            "avg_std": Argument(range=(0, 1e4)),
            "weight": Argument(range=(0, 1)),
        },
        {
            "direct": Implementation(direct_batch_renorm, "the new variance as σ′² − eps"),
            "stable": Implementation(
                stable_batch_renorm, "averages σ − √eps, so eps never cancels; widens to float64"
            ),
        },
        [
            Sweep("first variance", _first_batch, marking(setting="eps")),
            Sweep("steps taken", _after_steps),
        ],
        long_rows=(),
        constrain=_consistent_averages,
    ),
]
