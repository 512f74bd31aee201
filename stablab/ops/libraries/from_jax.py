"""JAX's built-ins, with the signatures of the catalogue's ops."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def exp(x: Array) -> Array:
    return jnp.exp(x)


def softmax(x: Array, axis: int = -1) -> Array:
    return jax.nn.softmax(x, axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return jax.nn.log_softmax(x, axis)


def logsumexp(x: Array, axis: int = -1) -> Array:
    return jax.nn.logsumexp(x, axis)


def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


def softplus(x: Array) -> Array:
    return jax.nn.softplus(x)


def log_sigmoid(x: Array) -> Array:
    return jax.nn.log_sigmoid(x)


def _scan(
    accumulate: Callable[..., Array],
    start: int,
    x: Array,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Array:
    lanes = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, -1)
    if exclusive:
        lanes = jnp.concatenate([jnp.full_like(lanes[..., :1], start), lanes[..., :-1]], -1)
    result = jnp.moveaxis(accumulate(lanes, -1), -1, axis)
    return jnp.flip(result, axis) if reverse else result


def cumsum(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return _scan(jnp.cumsum, 0, x, axis, exclusive, reverse)


def cumprod(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return _scan(jnp.cumprod, 1, x, axis, exclusive, reverse)


def clip(x: Array, lo: float = -40, hi: float = 40) -> Array:
    return jnp.clip(x, lo, hi)


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def variance(x: Array, axis: int = -1) -> Array:
    return jnp.var(x, axis)


def layer_norm(x: Array, eps: float = 1e-5, axis: int = -1) -> Array:
    return jax.nn.standardize(x, axis, epsilon=eps)


def attention(q: Array, k: Array, v: Array) -> Array:
    width = max(q.shape[-1], v.shape[-1])  # it wants one for all three; zeros change nothing
    one_head = (
        jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])[..., None, :]
        for x in (q, k, v)
    )
    attended = jax.nn.dot_product_attention(*one_head, scale=q.shape[-1] ** -0.5)
    return attended[..., 0, : v.shape[-1]]


def orthogonal(a: Array, gain: float = 1) -> Array:
    if a.shape[-2] < a.shape[-1]:
        return orthogonal(a.mT, gain).mT
    q, r = jnp.linalg.qr(a)
    return gain * q * jnp.sign(jnp.diagonal(r, 0, -2, -1))[..., None, :]
