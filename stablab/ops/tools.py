"""Small pieces that the catalogue's functions and sweeps share."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format, format_of
from stablab.inputs.families import cliffs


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


def clamp(x: Array, low: float, high: float) -> Array:
    """`np.clip` that stays in the format; NumPy's own turns bfloat16 into float32."""
    return np.maximum(np.minimum(x, exactly(high, x)), exactly(low, x))


def marking(*names: str) -> Callable[[Format, Mapping[str, Any]], dict[str, float]]:
    """Marks for a sweep's plot: these cliffs of the format."""
    return lambda fmt, settings: {name: cliffs(fmt)[name] for name in names}


def require_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuse a setting that is not a finite number from `low` to `high`."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        limits = [(low, f" at least {low:g}"), (high, f" at most {high:g}")]
        wanted = " and".join(text for limit, text in limits if math.isfinite(limit))
        raise StablabError(
            f"{name} must be a finite number{wanted and ',' + wanted}, not {value!r}"
        )


def axis_from_end(axis: object, ndim: int) -> int:
    """The `axis` setting as a negative number, which stays right when a batch axis is added."""
    if not isinstance(axis, int) or not -ndim <= axis < ndim:
        raise StablabError(f"axis must be an integer from {-ndim} to {ndim - 1}, not {axis!r}")
    return axis % ndim - ndim
