"""Refusing settings that an op cannot take."""

import math
from numbers import Real
from typing import Any

from stablab.errors import StablabError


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
