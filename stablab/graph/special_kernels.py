"""Float64 kernels of special functions and of their slopes, from SciPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from stablab.formats import Array

Kernel: TypeAlias = Callable[..., Any]

_STEP = 2.0**-11  # near the fifth root of float64's epsilon


def from_scipy(name: str, part: int | None = None, positive: bool = False) -> Kernel:
    def kernel(*arrays: Array, **order: int) -> Any:
        import scipy.special  # slow to import, and most graphs do without

        result = getattr(scipy.special, name)(*order.values(), *arrays)
        result = result if part is None else result[part]
        return np.where(arrays[-1] < 0, np.nan, result) if positive else result

    return kernel


def slope(kernel: Kernel, edge: float = 0) -> Kernel:
    def quotient(a: Array, *others: Array) -> Any:
        step = (a - edge) * _STEP
        near, far = (kernel(a + h, *others) - kernel(a - h, *others) for h in (step, 2 * step))
        return (8 * near - far) / (12 * step)

    return quotient


def tail_slope(name: str) -> Kernel:
    """The slope of a distribution function, from its smaller tail, which keeps its digits."""
    lower, upper = from_scipy(name), from_scipy(f"{name}c")
    return lambda *xs: np.where(lower(*xs) < 0.5, slope(lower)(*xs), -slope(upper)(*xs))
