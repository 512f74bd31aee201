"""Running products and sums."""

from collections.abc import Callable

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking, one_among
from stablab.ops.tools import clamp, format_in, widened
from stablab.truth.double_double.error_free import two_sum

_NO_EXPONENT = -1e9  # the exponent of a zero, far below any product's


def scan(
    accumulate: Callable[..., Array],
    start: float,
    x: Array,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Array:
    """`accumulate` along an axis, with TensorFlow's `exclusive` and `reverse`."""
    for name, value in (("exclusive", exclusive), ("reverse", reverse)):
        if value not in (True, False):
            raise StablabError(f"{name} must be true or false, not {value!r}")
    lanes = np.moveaxis(np.flip(x, axis) if reverse else x, axis, -1)
    if exclusive:
        lanes = np.concatenate([np.full_like(lanes[..., :1], start), lanes[..., :-1]], -1)
    result = np.moveaxis(accumulate(lanes, axis=-1), -1, axis)
    return np.flip(result, axis) if reverse else result


def cumsum(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return scan(np.cumsum, 0, x, axis, exclusive, reverse)


def cumsum_gradient(
    g: Array, x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    return cumsum(g, axis, exclusive, not reverse)


def sum_of_others(x: Array, axis: int) -> Array:
    """For each element, the sum of the others, with no subtraction."""
    return cumsum(x, axis, exclusive=True) + cumsum(x, axis, exclusive=True, reverse=True)


def _compensated(lanes: Array) -> Array:
    """Running sums along the last axis, plus the running sums of what rounding took from them."""
    sums = np.cumsum(lanes, -1)
    lost = two_sum(cumsum(lanes, exclusive=True), lanes)[1]
    return np.where(np.isfinite(sums), sums + np.cumsum(lost, -1), sums)


def stable_cumsum(
    x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    def accumulate(lanes: Array, axis: int) -> Array:
        sums = _compensated(lanes)
        room = 2.0 * 2 ** lanes.shape[-1].bit_length()  # a sum that overflows may come back
        return np.where(np.isfinite(sums), sums, _compensated(lanes / room) * room)

    return scan(accumulate, 0, widened(x), axis, exclusive, reverse).astype(x.dtype)


def stable_cumsum_gradient(
    g: Array, x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    return stable_cumsum(g, axis, exclusive, not reverse)


def cumprod(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return scan(np.cumprod, 1, x, axis, exclusive, reverse)


def cumprod_gradient(
    g: Array, x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    products = cumprod(x, axis, exclusive, reverse)
    return cumsum(products * g, axis, exclusive, not reverse) / x


def cumprod_gradient_without_nan(
    g: Array, x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    return np.where(x == 0, np.zeros_like(x), cumprod_gradient(g, x, axis, exclusive, reverse))


def log_space_cumprod(
    x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    logs = np.log(clamp(x, format_in(x).smallest_normal, 1))
    return np.exp(cumsum(logs, axis, exclusive, reverse))


def _split(x: Array, exponent: Array | float = 0.0) -> tuple[Array, Array]:
    """x·2^exponent as a fraction and an exponent, neither of which can overflow."""
    fraction, own = np.frexp(x)
    return fraction, np.where(x == 0, _NO_EXPONENT, exponent + own)


def _scaled(fraction: Array, exponent: Array) -> Array:
    return np.ldexp(fraction, np.clip(exponent, -3000, 3000).astype(np.int32))


def _running_product(x: Array) -> tuple[Array, Array]:
    """Along the last axis. Blocks are short enough that no product of fractions underflows."""
    fractions, exponents = _split(x)
    exponents = np.cumsum(exponents, -1)
    carried, extra = np.ones_like(x[..., :1]), np.zeros_like(x[..., :1])
    for start in range(0, x.shape[-1], 512):
        block = np.s_[..., start : start + 512]
        products = carried * np.cumprod(fractions[block], -1)
        fractions[block] = products
        exponents[block] += extra
        carried, extra = _split(products[..., -1:], extra)
    return fractions, exponents


def stable_cumprod(
    x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    def accumulate(lanes: Array, axis: int) -> Array:
        return _scaled(*_running_product(lanes))

    return scan(accumulate, 1, widened(x), axis, exclusive, reverse).astype(x.dtype)


def stable_cumprod_gradient(
    g: Array, x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    """(product before i)·r[i], with r[i] = g[i] + x[i+1]·r[i+1]: no division, so zeros are fine."""
    weights, factors = (
        np.moveaxis(widened(np.flip(v, axis) if reverse else v), axis, -1) for v in (g, x)
    )
    if exclusive:
        weights = np.concatenate([weights[..., 1:], np.zeros_like(weights[..., :1])], -1)
    later, later_exponent = _split(weights)
    link, link_exponent = _split(np.roll(factors, -1, -1))
    span = 1
    while span < factors.shape[-1]:  # doubling: each r takes in twice as many terms
        head, tail = np.s_[..., :-span], np.s_[..., span:]
        term, term_exponent = link[head] * later[tail], link_exponent[head] + later_exponent[tail]
        top = np.maximum(later_exponent[head], term_exponent)
        total = _scaled(later[head], later_exponent[head] - top) + _scaled(
            term, term_exponent - top
        )
        later[head], later_exponent[head] = _split(total, top)
        link[head], link_exponent[head] = _split(
            link[head] * link[tail], link_exponent[head] + link_exponent[tail]
        )
        span *= 2
    shifted = np.concatenate([np.ones_like(factors[..., :1]), factors[..., :-1]], -1)
    before, before_exponent = _running_product(shifted)
    result = np.moveaxis(_scaled(before * later, before_exponent + later_exponent), -1, axis)
    return (np.flip(result, axis) if reverse else result).astype(x.dtype)


def _long_rows(*lowest: float) -> Callable[[Request], tuple[Arguments, Array]]:
    """Rows take turns to be uniform from each of these up to 1."""

    def draw(request: Request) -> tuple[Arguments, Array]:
        low = request.column(np.resize(lowest, request.count), "x")
        rows = request.rng.uniform(low, 1, request.shape("x"))
        return {"x": rows}, np.full(request.count, request.shapes["x"][-1])

    return draw


def _cancelling_ends(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1, 64 / request.fmt.eps)
    terms = request.rng.uniform(0.5, 1, request.shape("x"))
    terms[..., :1], terms[..., -1:] = request.column(size, "x"), -request.column(size, "x")
    return {"x": terms}, size


def _one_small_factor(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0, 1) * (request.rng.random(request.count) > 0.05)
    return {"x": one_among(request, "x", request.column(size, "x"), 0.5, 1)}, size


def _all_factors(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.smallest_subnormal**0.25, 4)
    return {"x": request.column(size, "x") * request.rng.uniform(0.9, 1, request.shape("x"))}, size


OPS = [
    Op(
        "cumsum",
        "the running sum",
        cumsum,
        {"x": Argument()},
        {
            "sequential": Implementation(cumsum, "adds one term at a time", cumsum_gradient),
            "stable": Implementation(
                stable_cumsum,
                "adds back each rounding error; widens to float64",
                stable_cumsum_gradient,
            ),
        },
        [
            Sweep("row length", _long_rows(0, 0.5, 0.9, 0.999), lengths=(16, 64, 256, 1024, 4096)),
            Sweep("cancelling pair", _cancelling_ends, marking("1 + x rounds to x")),
        ],
    ),
    Op(
        "cumprod",
        "the running product",
        cumprod,
        {"x": Argument()},
        {
            "direct": Implementation(
                cumprod, "its gradient divides by x, and is NaN at a zero", cumprod_gradient
            ),
            "divide_no_nan": Implementation(
                cumprod, "the same, with gradient 0 where x is 0", cumprod_gradient_without_nan
            ),
            "log_space": Implementation(log_space_cumprod, "exp cumsum log clip(x, tiny, 1)"),
            "stable": Implementation(
                stable_cumprod,
                "keeps exponents apart, and never divides; widens to float64",
                stable_cumprod_gradient,
            ),
        },
        [
            Sweep("smallest factor", _one_small_factor, marking("smallest normal")),
            Sweep("size of all factors", _all_factors, lambda fmt, settings: {"upper clip": 1}),
            Sweep("row length", _long_rows(0.5, 0.9, 0.99, 0.999), lengths=(16, 64, 256, 1024)),
        ],
        long_rows=(),
    ),
]
