"""The logistic function."""

import jax
import jax.numpy as jnp


def bad(x):
    return jax.nn.sigmoid(x)


def good(x):
    negative = jnp.where(x > 0, -x, x)
    tail = jax.nn.sigmoid(negative)
    return jnp.where(x > 0, 1 - tail, tail)
