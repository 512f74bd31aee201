"""The rarer special functions: their arities, and float64 kernels for emulation.

A `_slope` is the derivative for the first operand. `unknown` is a real number that has no formula.
"""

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


def _slope(kernel: Kernel, edge: float = 0) -> Kernel:
    def quotient(a: Array, *others: Array) -> Any:
        step = (a - edge) * _STEP
        near, far = (kernel(a + h, *others) - kernel(a - h, *others) for h in (step, 2 * step))
        return (8 * near - far) / (12 * step)

    return quotient


def _tail_slope(name: str) -> Kernel:
    """From the smaller tail, whose differences keep their digits."""
    lower, upper = from_scipy(name), from_scipy(f"{name}c")
    return lambda *xs: np.where(lower(*xs) < 0.5, _slope(lower)(*xs), -_slope(upper)(*xs))


SPECIAL: dict[str, tuple[Kernel, int]] = {
    "besselj": (from_scipy("jv"), 1),
    "bessely": (from_scipy("yv"), 1),
    "besselke": (from_scipy("kve"), 1),  # eˣK(x)
    "airy": (lambda x, order: from_scipy("airy", order)(x), 1),  # Ai; with `order` 1, Ai′
    "exp1": (from_scipy("exp1"), 1),
    "expi": (from_scipy("expi", positive=True), 1),
    "si": (from_scipy("sici", 0), 1),
    "ci": (from_scipy("sici", 1, positive=True), 1),
    "fresnels": (from_scipy("fresnel", 0), 1),
    "fresnelc": (from_scipy("fresnel", 1), 1),
    "dawsn": (from_scipy("dawsn"), 1),
    "spence": (from_scipy("spence"), 1),
    "gammainc": (from_scipy("gammainc"), 2),
    "gammaincc": (from_scipy("gammaincc"), 2),
    "betainc": (from_scipy("betainc"), 3),
    "zeta": (from_scipy("zeta"), 2),
    "gammainc_slope": (_tail_slope("gammainc"), 2),
    "betainc_slope": (_tail_slope("betainc"), 3),
    "zeta_slope": (_slope(from_scipy("zeta"), edge=1), 2),
    "unknown": (lambda x: x * np.nan, 1),
}
