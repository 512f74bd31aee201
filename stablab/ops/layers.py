"""GELU, a dense layer that ends in it, and attention."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.ops.compensated import accurate_sum, largest_exponent, product_terms, sum_in_two
from stablab.ops.exponentials import naive_softmax, shifted_softmax
from stablab.ops.op import LENGTH, Argument, Arguments, Implementation, Op, Request, Sweep
from stablab.ops.tools import exactly, marking, require_number, widened

_GAUSSIAN_VANISHES = 40.0  # beyond this, exp(−x²/2) is 0 in float64


def _special(name: str, x: Array) -> Array:
    """SciPy has no half precision: it works in a wider format, and the result is rounded."""
    import scipy.special  # slow to import

    return getattr(scipy.special, name)(x).astype(x.dtype)


def _product(x: Array, y: Array) -> Array:
    """`@` that stays in the format; NumPy's own turns bfloat16 into float32."""
    return (x @ y).astype(x.dtype)


def _transposed(x: Array) -> Array:
    if x.ndim < 2:
        raise StablabError(f"q, k and v must be matrices, but one has shape {x.shape}")
    return np.swapaxes(x, -1, -2)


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
    return _product(w, x[..., None])[..., 0] + bias


def sequence_summary(
    x: Array, w: Array, bias: Array, mask_in: Array, mask_out: Array, keep: float = 0.9
) -> Array:
    require_number("keep", keep, 0, 1)
    if not keep:
        raise StablabError("keep must be above 0: dropout divides by it")
    # Dividing last keeps the truth of a sum that cancels cheap.
    z = _product(w, (x * mask_in.astype(x.dtype))[..., None])[..., 0] / exactly(keep, x) + bias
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
    return _fitted((of_x, of_w, of_z), (x, w, bias))


def _fitted(gradients: tuple[Array, ...], arguments: tuple[Array, ...]) -> tuple[Array, ...]:
    """Each gradient in its argument's format, summed over the axes that broadcasting added."""

    def fit(gradient: Array, x: Array) -> Array:
        total = np.sum(gradient, tuple(range(gradient.ndim - x.ndim)))
        spread = tuple(axis for axis, length in enumerate(x.shape) if length == 1)
        return np.sum(total, spread, keepdims=True).astype(x.dtype)

    return tuple(map(fit, gradients, arguments))


def _root_of_depth(q: Array) -> Array:
    return np.sqrt(exactly(q.shape[-1], q))


def attention(q: Array, k: Array, v: Array) -> Array:
    return _product(naive_softmax(_product(q, _transposed(k)) / _root_of_depth(q)), v)


def attention_scaled_after(q: Array, k: Array, v: Array) -> Array:
    return _product(shifted_softmax(_product(q, _transposed(k)) / _root_of_depth(q)), v)


def attention_scaled_before(q: Array, k: Array, v: Array) -> Array:
    return _product(shifted_softmax(_product(q / _root_of_depth(q), _transposed(k))), v)


def _score_gaps(q: Array, k: Array) -> Array:
    """Each scaled score less its row's largest. The scores themselves keep twice the digits."""
    q_exponent, k_exponent = largest_exponent(q, -1), largest_exponent(k, (-2, -1))
    queries, keys = np.ldexp(q, -q_exponent), np.ldexp(k, -k_exponent)
    heads, rests = sum_in_two(product_terms(queries[..., None, :], keys[..., None, :, :]))
    gaps = (heads - np.max(heads, -1, keepdims=True)) + rests
    gaps = gaps - np.max(gaps, -1, keepdims=True)
    return np.ldexp(gaps / _root_of_depth(q), q_exponent + k_exponent)


def stable_attention(q: Array, k: Array, v: Array) -> Array:
    gaps = _score_gaps(widened(q), widened(k))
    values = _transposed(widened(v))[..., None, :, :]
    # A weight near 1 is kept as 1 + expm1, for values that cancel under nearly equal weights.
    near_one = gaps > -0.5
    parts = near_one.astype(np.float64), np.where(near_one, np.expm1(gaps), np.exp(gaps))
    terms = np.concatenate([part[..., None, :] * values for part in parts], -1)
    total = np.sum(np.exp(gaps), -1, keepdims=True)
    return (accurate_sum(terms) / total).astype(v.dtype)


def stable_attention_gradient(g: Array, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    gaps = _score_gaps(widened(q), widened(k))
    weights = naive_softmax(gaps)
    top = np.argmax(gaps, -1)[..., None, None]

    def from_top(rows: Array) -> Array:
        """For each query, every row less its favourite's: what the rows share has no effect."""
        each = np.broadcast_to(widened(rows)[..., None, :, :], (*gaps.shape, rows.shape[-1]))
        return each - np.take_along_axis(each, top, -2)

    gains = np.sum(widened(g)[..., None, :] * from_top(v), -1)
    of_scores = weights * (gains - np.sum(weights * gains, -1, keepdims=True))
    of_scores = of_scores / math.sqrt(q.shape[-1])
    of_q = np.sum(of_scores[..., None] * from_top(k), -2)
    of_k, of_v = _transposed(of_scores) @ widened(q), _transposed(weights) @ widened(g)
    return _fitted((of_q, of_k, of_v), (q, k, v))


def _left_tail(request: Request) -> tuple[Arguments, Array]:
    x = -request.sizes(0.1, _GAUSSIAN_VANISHES)
    return {"x": request.column(x, "x")}, x


def _tail_marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"1 + erf rounds to 0": float(_special("ndtri", np.array(fmt.eps / 8)))}


def _large_activations(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0.1, 1e4)
    return {"x": request.column(size, "x") * request.rng.uniform(-1, 1, request.shape("x"))}, size


def _negative_bias(request: Request) -> tuple[Arguments, Array]:
    bias = -request.sizes(0.1, _GAUSSIAN_VANISHES)
    return {"bias": request.column(bias, "bias")}, bias


def _large_scores(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0.1, 1e4)
    draws = {name: request.rng.uniform(-1, 1, request.shape(name)) for name in "qk"}
    return {name: request.column(size, name) * x for name, x in draws.items()}, size


def _shared_key(request: Request) -> tuple[Arguments, Array]:
    offset = request.sizes(0.1, 1 / request.fmt.eps)
    return {"k": request.column(offset, "k") + request.rng.normal(size=request.shape("k"))}, offset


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
    Op(
        "attention",
        "softmax(q kᵀ/√d) v",
        attention,
        {"q": Argument((1, 2)), "k": Argument((LENGTH, 2)), "v": Argument((LENGTH, 1))},
        {
            "scale_after": Implementation(attention_scaled_after, "divides the scores by √d"),
            "scale_before": Implementation(attention_scaled_before, "divides q by √d"),
            "stable": Implementation(
                stable_attention,
                "compensated scores and sums; widens to float64",
                stable_attention_gradient,
            ),
        },
        [
            Sweep("size of q and k", _large_scores, marking("square overflows")),
            Sweep("offset of the keys", _shared_key),
        ],
        long_rows=(64, 1024),
    ),
]
