"""Rotation vector of a quaternion (w, x, y, z)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rotation(NamedTuple):
    q: jax.Array

    def log(self):
        w, axis = self.q[0], self.q[1:]
        size_sq = axis @ axis
        near = size_sq < 1e-5
        size = jnp.sqrt(jnp.where(near, 1.0, size_sq))
        series = 2 / w - 2 * size_sq / (3 * w**3)
        return axis * jnp.where(near, series, 2 * jnp.arctan2(size, w) / size)

    def guarded_log(self):
        w, axis = self.q[0], self.q[1:]
        size_sq = axis @ axis
        near = size_sq < 1e-5
        size = jnp.sqrt(jnp.where(near, 1.0, size_sq))
        w_near = jnp.where(near, w, 1.0)
        series = 2 / w_near - 2 * size_sq / (3 * w_near**3)
        return axis * jnp.where(near, series, 2 * jnp.arctan2(size, w) / size)


def bad(q):
    return Rotation(q).log()


def good(q):
    return Rotation(q).guarded_log()
