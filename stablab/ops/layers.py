"""GELU, and a dense layer that ends in it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.inputs.argument import Argument
from stablab.ops.compensated import accurate_sum, product_terms
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.settings import require_number
from stablab.ops.sweeps import marking, up_to
from stablab.ops.tools import exactly, product, summed_like, widened

_GAUSSIAN_VANISHES = 40.0  # beyond this, exp(−x²/2) is 0 in float64


def _special(name: str, x: Array) -> Array:
    """SciPy has no half precision: it works in a wider format, and the result is rounded."""
    import scipy.special  # slow to import

    return getattr(scipy.special, name)(x).astype(x.dtype)


def gelu(x: Array) -> Array:
    return x * _special("erfc", -x / np.sqrt(exactly(2, x))) / 2


def erf_gelu(x: Array) -> Array:
    return x * (1 + _special("erf", x / np.sqrt(exactly(2, x)))) / 2


def tanh_gelu(x: Array) -> Array:
    inner = exactly(math.sqrt(2 / math.pi), x) * (x + exactly(0.044715, x) * x ** exactly(3, x))
    return x * ((1 + np.tanh(inner)) / 2)


def _tail(x: Array) -> tuple[Array, Array, Array]:
    """s = |x|, then Φ(−s) as a factor and exp(−s²/2), which alone can underflow."""
    size = np.minimum(np.abs(x), _GAUSSIAN_VANISHES)
    return size, _special("erfcx", size / math.sqrt(2)) / 2, np.exp(-size * size / 2)


def _gelu_slope(x: Array) -> Array:
    size, factor, gaussian = _tail(x)
    on_the_left = (factor - size / math.sqrt(2 * math.pi)) * gaussian
    return np.where(x < 0, on_the_left, 1 - on_the_left)


def stable_gelu(x: Array) -> Array:
    size, factor, gaussian = _tail(widened(x))
    return (np.maximum(widened(x), 0) - size * factor * gaussian).astype(x.dtype)


def stable_gelu_gradient(g: Array, x: Array) -> Array:
    return (widened(g) * _gelu_slope(widened(x))).astype(x.dtype)


def _dropout(x: Array, mask: Array, keep: float) -> Array:
    return x * mask.astype(x.dtype) / exactly(keep, x)


def _dense(x: Array, w: Array, bias: Array) -> Array:
    return product(w, x[..., None])[..., 0] + bias


def sequence_summary(
    x: Array, w: Array, bias: Array, mask_in: Array, mask_out: Array, keep: float = 0.9
) -> Array:
    require_number("keep", keep, 0, 1)
    if not keep:
        raise StablabError("keep must be above 0: dropout divides by it")
    # Dividing last keeps the truth of a sum that cancels cheap.
    z = product(w, (x * mask_in.astype(x.dtype))[..., None])[..., 0] / exactly(keep, x) + bias
    return _dropout(gelu(z), mask_out, keep)


def direct_sequence_summary(
    x: Array, w: Array, bias: Array, mask_in: Array, mask_out: Array, keep: float = 0.9
) -> Array:
    return _dropout(tanh_gelu(_dense(_dropout(x, mask_in, keep), w, bias)), mask_out, keep)


def _accurate_dense(x: Array, w: Array, bias: Array, mask_in: Array, keep: float) -> Array:
    """(w·(x·mask) + bias·keep)/keep, so that nothing is rounded before the terms cancel."""
    products = product_terms(widened(w), (widened(x) * mask_in)[..., None, :])
    offset = product_terms(widened(bias)[..., None], np.array(float(keep)))
    offset = np.broadcast_to(offset, (*products.shape[:-1], 2))
    return accurate_sum(np.concatenate([products, offset], -1)) / keep


def stable_sequence_summary(
    x: Array, w: Array, bias: Array, mask_in: Array, mask_out: Array, keep: float = 0.9
) -> Array:
    z = _accurate_dense(x, w, bias, mask_in, keep)
    return _dropout(stable_gelu(z), mask_out, keep).astype(x.dtype)


def stable_sequence_summary_gradient(
    g: Array, x: Array, w: Array, bias: Array, mask_in: Array, mask_out: Array, keep: float = 0.9
) -> tuple[Array, ...]:
    slope = _gelu_slope(_accurate_dense(x, w, bias, mask_in, keep))
    of_z = _dropout(widened(g), mask_out, keep) * slope
    of_x = _dropout(np.sum(of_z[..., None] * widened(w), -2), mask_in, keep)
    of_w = of_z[..., None] * _dropout(widened(x), mask_in, keep)[..., None, :]
    return summed_like(of_x, x), summed_like(of_w, w), summed_like(of_z, bias)


def _left_tail(request: Request) -> tuple[Arguments, Array]:
    x = -request.sizes(0.1, _GAUSSIAN_VANISHES)
    return {"x": request.column(x, "x")}, x


def _tail_marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"1 + erf rounds to 0": float(_special("ndtri", np.array(fmt.eps / 8)))}


def _large_activations(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0.1, 1e4)
    return {"x": up_to(request, "x", size)}, size


def _negative_bias(request: Request) -> tuple[Arguments, Array]:
    bias = -request.sizes(0.1, _GAUSSIAN_VANISHES)
    return {"bias": request.column(bias, "bias")}, bias


OPS = [
    Op(
        "gelu",
        "x·Φ(x)",
        gelu,
        {"x": Argument()},
        {
            "erf": Implementation(erf_gelu, "x(1 + erf(x/√2))/2"),
            "tanh": Implementation(tanh_gelu, "x(1 + tanh(√(2/π)(x + 0.044715x³)))/2"),
            "stable": Implementation(
                stable_gelu,
                "max(x, 0) − |x|·Φ(−|x|), by erfcx; widens to float64",
                stable_gelu_gradient,
            ),
        },
        [Sweep("x", _left_tail, _tail_marks)],
    ),
    Op(
        "sequence_summary",
        "gelu(w·(x·mask_in/keep) + bias)·mask_out/keep",
        sequence_summary,
        {
            "x": Argument((4,)),
            "w": Argument((3, 4)),
            "bias": Argument((3,)),
            "mask_in": Argument((4,), (0, 1), integer=True),
            "mask_out": Argument((3,), (0, 1), integer=True),
        },
        {
            "direct": Implementation(direct_sequence_summary, "as defined, with the tanh GELU"),
            "stable": Implementation(
                stable_sequence_summary,
                "a compensated dot product, and the stable GELU; widens to float64",
                stable_sequence_summary_gradient,
            ),
        },
        [
            Sweep("size of x", _large_activations, marking("cube overflows")),
            Sweep("bias", _negative_bias),
        ],
        long_rows=(),
    ),
]
