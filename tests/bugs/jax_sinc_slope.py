"""The unnormalised sinc function."""

import jax.numpy as jnp


def bad(x):
    at_zero = x == 0
    safe = jnp.where(at_zero, 1, x)
    ratio = jnp.sin(safe) / safe
    return jnp.where(at_zero, 1, ratio)


def good(x):
    small = jnp.abs(x) < 1
    square = jnp.where(small, x, 0) ** 2
    near = jnp.ones_like(x)
    for n in range(18, 0, -2):
        near = 1 - near * square / (n * (n + 1))
    safe = jnp.where(small, 1, x)
    return jnp.where(small, near, jnp.sin(safe) / safe)
