"""Scaled dot-product attention."""

import math

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import LENGTH, Argument
from stablab.ops.compensated import accurate_sum, product_terms, sum_in_two
from stablab.ops.exponentials import naive_softmax, shifted_softmax
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking, up_to
from stablab.ops.tools import exactly, largest_exponent, product, summed_like, transposed, widened


def _as_columns(rows: Array) -> Array:
    if rows.ndim < 2:
        raise StablabError(f"q, k and v must be matrices, but one has shape {rows.shape}")
    return transposed(rows)


def _root_of_depth(q: Array) -> Array:
    return np.sqrt(exactly(q.shape[-1], q))


def attention(q: Array, k: Array, v: Array) -> Array:
    return product(naive_softmax(product(q, _as_columns(k)) / _root_of_depth(q)), v)


def attention_scaled_after(q: Array, k: Array, v: Array) -> Array:
    return product(shifted_softmax(product(q, _as_columns(k)) / _root_of_depth(q)), v)


def attention_scaled_before(q: Array, k: Array, v: Array) -> Array:
    return product(shifted_softmax(product(q / _root_of_depth(q), _as_columns(k))), v)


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
    values = _as_columns(widened(v))[..., None, :, :]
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
    of_k, of_v = transposed(of_scores) @ widened(q), transposed(weights) @ widened(g)
    return summed_like(of_q, q), summed_like(of_k, k), summed_like(of_v, v)


def _large_scores(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0.1, 1e4)
    return {name: up_to(request, name, size) for name in "qk"}, size


def _shared_key(request: Request) -> tuple[Arguments, Array]:
    offset = request.sizes(0.1, 1 / request.fmt.eps)
    return {"k": request.column(offset, "k") + request.rng.normal(size=request.shape("k"))}, offset


OPS = [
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
