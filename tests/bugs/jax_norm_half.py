"""Euclidean length of a vector."""

import jax
import jax.numpy as jnp


def bad(x):
    return jnp.linalg.norm(x)


def good(x):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    total = jnp.sum(wide * wide)
    root = jax.lax.sqrt(jnp.where(total > 0, total, 1))
    return jnp.where(total > 0, root, 0).astype(x.dtype)
