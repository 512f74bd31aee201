"""Array helpers that the catalogue's functions share."""

import numpy as np

from stablab.formats import Array, Format, format_of


def exactly(value: float, like: Array) -> Array:
    """A constant that a definition's truth keeps exact through `np.sqrt` and the like."""
    return np.full_like(like, value, shape=())


def without_gradient(x: Array) -> Array:
    """What `detach` is to a framework: the simulated gradient does not flow through it."""
    return getattr(x, "_stablab_detach", lambda: x)()


def format_in(x: Array) -> Format:
    fmt = format_of(x.dtype)
    assert fmt is not None
    return fmt


def widened(x: Array) -> Array:
    return x.astype(np.float64)


def narrowed(like: Array, *arrays: Array) -> tuple[Array, ...]:
    return tuple(x.astype(like.dtype) for x in arrays)


def transposed(x: Array) -> Array:
    return np.swapaxes(x, -1, -2)


def product(x: Array, y: Array) -> Array:
    """`@` that stays in the format; NumPy's own turns bfloat16 into float32."""
    return (x @ y).astype(x.dtype)


def clamp(x: Array, low: float, high: float) -> Array:
    """`np.clip` that stays in the format; NumPy's own turns bfloat16 into float32."""
    return np.maximum(np.minimum(x, exactly(high, x)), exactly(low, x))


def summed_like(gradient: Array, x: Array) -> Array:
    """The gradient of an argument that was broadcast, in that argument's shape and format."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.reshape(np.sum(gradient, axes), x.shape).astype(x.dtype)


def largest_exponent(x: Array, axis: int | tuple[int, ...], at_least: float = 0) -> Array:
    """The e for which `np.ldexp(x, -e)` is just below 1 at its largest."""
    return np.frexp(np.maximum(np.max(np.abs(x), axis, keepdims=True), at_least))[1]
