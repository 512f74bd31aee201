"""Monotonic attention: a scan that stops at each position with probability p."""

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.scans import log_space_cumprod
from stablab.ops.settings import axis_from_end
from stablab.ops.tools import clamp, widened
from stablab.truth.double_double.error_free import two_product, two_sum

_SMALLEST_DIVISOR = 1e-10


def _lanes(p: Array, previous: Array, axis: int) -> tuple[Array, Array]:
    if p.shape != previous.shape:
        raise StablabError(
            f"p and previous must have one shape, not {p.shape} and {previous.shape}"
        )
    return np.moveaxis(p, axis, -1), np.moveaxis(previous, axis, -1)


def _delayed(x: Array, steps: int = 1) -> Array:
    return np.concatenate([np.zeros_like(x[..., :steps]), x[..., :-steps]], -1)


def _carried(kept: Array, added: Array) -> Array:
    """q[i] = kept[i−1]·q[i−1] + added[i], along the last axis. Each pass doubles its reach."""
    q, link, span = added, _delayed(kept), 1
    while span < q.shape[-1]:
        q, link, span = q + link * _delayed(q, span), link * _delayed(link, span), 2 * span
    return q


def monotonic_attention(p: Array, previous: Array, axis: int = -1) -> Array:
    p, previous = _lanes(p, previous, axis)
    return np.moveaxis(p * _carried(1 - p, previous), -1, axis)


def recursive_attention(p: Array, previous: Array, axis: int = -1) -> Array:
    p, previous = _lanes(p, previous, axis)
    kept, q = 1 - p, [previous[..., 0]]
    for i in range(1, p.shape[-1]):
        q.append(kept[..., i - 1] * q[-1] + previous[..., i])
    return np.moveaxis(p * np.stack(q, -1), -1, axis)


def parallel_attention(p: Array, previous: Array, axis: int = -1) -> Array:
    p, previous = _lanes(p, previous, axis)
    passing = log_space_cumprod(1 - p, exclusive=True)
    sums = np.cumsum(previous / clamp(passing, _SMALLEST_DIVISOR, 1), -1)
    return np.moveaxis(p * passing * sums, -1, axis)


def _compensated(p: Array, added: Array) -> Array:
    """`_carried` with 1 − p kept. Its rounding errors obey the same recurrence, so add them."""
    kept, lost_in_kept = two_sum(1.0, -p)
    q = _carried(kept, added)
    products, lost_in_product = two_product(kept, q)
    sums, lost_in_sum = two_sum(_delayed(products), added)
    lost = (sums - q) + lost_in_sum + _delayed(lost_in_product + lost_in_kept * q)
    correction = _carried(kept, lost)
    return q + np.where(np.isfinite(correction), correction, 0)  # splitting overflows near 1e300


def stable_attention(p: Array, previous: Array, axis: int = -1) -> Array:
    stops, added = _lanes(widened(p), widened(previous), axis)
    return np.moveaxis(stops * _compensated(stops, added), -1, axis).astype(p.dtype)


def stable_attention_gradient(
    g: Array, p: Array, previous: Array, axis: int = -1
) -> tuple[Array, ...]:
    """The gradient of q is r[i] = g[i]·p[i] + (1 − p[i])·r[i+1]: the same scan, backwards."""
    stops, added = _lanes(widened(p), widened(previous), axis)
    weights = np.moveaxis(widened(g), axis, -1)
    backwards = _carried(np.roll(np.flip(1 - stops, -1), -1, -1), np.flip(weights * stops, -1))
    of_p = _carried(1 - stops, added) * (weights - np.flip(_delayed(backwards), -1))
    return tuple(np.moveaxis(x, -1, axis).astype(p.dtype) for x in (of_p, np.flip(backwards, -1)))


def _at_most_one(arguments: Arguments, request: Request) -> Arguments:
    """The previous step's attention is a distribution, less what has run off the end."""
    axis = axis_from_end(request.settings["axis"], len(request.shapes["previous"]))
    total = np.sum(arguments["previous"], axis, keepdims=True)
    return {**arguments, "previous": arguments["previous"] / np.maximum(total, 1)}


def _attending_last(request: Request) -> Array:
    previous = np.zeros(request.shape("previous"))
    previous[..., -1] = 1
    return previous


def _unlikely_to_pass(request: Request) -> tuple[Arguments, Array]:
    """The chance of passing every position before the attended one is about this."""
    steps = max(request.shapes["p"][-1] - 1, 1)
    chance = np.exp2(
        request.rng.uniform(max(steps * np.log2(request.fmt.eps), -70), 0, request.count)
    )
    p = np.full(request.shape("p"), 0.5)
    p[..., :-1] = 1 - request.column(chance ** (1 / steps), "p")
    p = request.fmt.round(p)
    passing = np.prod(1 - p[..., :-1], -1).reshape(request.count, -1)[:, 0]
    return {"p": p, "previous": _attending_last(request)}, passing


def _long_row(request: Request) -> tuple[Arguments, Array]:
    highest = request.column(np.resize([1, 0.5, 0.1, 0.001], request.count), "p")
    p = request.rng.uniform(0, highest, request.shape("p"))
    previous = request.rng.uniform(0, 1, request.shape("previous"))
    return {"p": p, "previous": previous}, np.full(request.count, request.shapes["p"][-1])


OPS = [
    Op(
        "monotonic_attention",
        "pᵢqᵢ, with qᵢ = (1 − pᵢ₋₁)qᵢ₋₁ + previousᵢ",
        monotonic_attention,
        {"p": Argument(range=(0, 1)), "previous": Argument(range=(0, 1))},
        {
            "recursive": Implementation(recursive_attention, "as defined"),
            "parallel": Implementation(
                parallel_attention,
                "p·c·cumsum(previous / clip(c, 1e-10, 1)), c the log-space cumprod of 1 − p",
            ),
            "stable": Implementation(
                stable_attention,
                "scans by doubling, and adds back each rounding error; widens to float64",
                stable_attention_gradient,
            ),
        },
        [
            Sweep(
                "chance of passing",
                _unlikely_to_pass,
                lambda fmt, settings: {"clip bound": _SMALLEST_DIVISOR},
            ),
            Sweep("row length", _long_row, lengths=(16, 32, 64, 128)),
        ],
        long_rows=(),
        constrain=_at_most_one,
    ),
]
