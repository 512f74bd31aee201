"""The first rung: intervals with float64 ends, for formats up to float32.

An end that is NaN is unknown, so every comparison here is written to say "maybe" for NaN.
Where both ends are one array the interval is a point, and is evaluated once.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from stablab.formats import Array, Format
from stablab.truth.rung import Parts

# Relative errors that this rung assumes of NumPy and SciPy. Tests hold them to a quarter of it.
ROUNDING = 2.0**-52
ELEMENTARY = 2.0**-48
SPECIAL = 2.0**-40
# Covers the roundings of a radius that is a sum of up to 2^30 positive terms.
MARGIN = 1 + 2.0**-20
# Added to every inexact end, which covers underflow without touching slow subnormals.
_FLOOR = 2.0**-960
_HUGE = 2.0**1023
_LOW_BITS = np.int64(2**27 - 1)
# SciPy's polygamma is order! times a zeta. A larger factorial lifts its underflow above `_FLOOR`.
_MAX_ORDER = 20


def _padding(x: Array, error: float, exact: Array | None) -> Array:
    padding = np.abs(x)
    padding *= error
    padding += _FLOOR
    if exact is not None and exact.any():
        padding *= ~exact
    return padding


def _down(x: Array, error: float, exact: Array | None = None) -> Array:
    finite = x.clip(-np.inf, _HUGE)
    finite -= _padding(finite, error, exact)
    return finite


def _up(x: Array, error: float, exact: Array | None = None) -> Array:
    finite = x.clip(-_HUGE, np.inf)
    finite += _padding(finite, error, exact)
    return finite


def _rounded(low: Array, high: Array, exact: Array) -> Parts:
    if exact.all():
        return low, low
    return _down(low, ROUNDING, exact), _up(high, ROUNDING, exact)


def _is_point(a: Parts) -> Any:
    return np.True_ if a[0] is a[1] else a[0] == a[1]


def _is_zero(a: Parts) -> Array:
    return (a[0] == 0) & (a[1] == 0)


def _product_is_exact(x: Array, y: Array, product: Array) -> Array:
    """Two factors of at most 26 bits each multiply exactly, within the normal range."""
    size = np.abs(product)
    return (
        ((x.view(np.int64) | y.view(np.int64)) & _LOW_BITS == 0) & (size > _FLOOR) & (size < _HUGE)
    )


def _sum(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    return total, (total - x == y) & (total - y == x)


def add(a: Parts, b: Parts) -> Parts:
    low, low_exact = _sum(a[0], b[0])
    if a[0] is a[1] and b[0] is b[1]:
        return _rounded(low, low, low_exact)
    high, high_exact = _sum(a[1], b[1])
    return _down(low, ROUNDING, low_exact), _up(high, ROUNDING, high_exact)


def neg(a: Parts) -> Parts:
    low = -a[1]
    return low, low if a[0] is a[1] else -a[0]


def _corners(operation: np.ufunc, a: Parts, b: Parts) -> tuple[Array, Array]:
    ends = [(x[0],) if x[0] is x[1] else x for x in (a, b)]
    low, *others = (operation(x, y) for x in ends[0] for y in ends[1])
    high = low
    for corner in others:
        low, high = np.minimum(low, corner), np.maximum(high, corner)
    return low, high


def mul(a: Parts, b: Parts) -> Parts:
    low, high = _corners(np.multiply, a, b)
    exact = low == high
    if exact.any():
        points = _is_point(a) & _is_point(b)
        exact &= points & _product_is_exact(a[0], b[0], low) | _is_zero(a) | _is_zero(b)
    return _rounded(low, high, exact)


def div(a: Parts, b: Parts) -> Parts:
    low, high = _corners(np.divide, a, b)
    exact = low == high
    if exact.any():
        points = _is_point(a) & _is_point(b)
        exact &= points & _product_is_exact(low, b[0], a[0]) & (low * b[0] == a[0]) | _is_zero(a)
    return _rounded(low, high, exact)


def _smallest(a: Parts) -> Array:
    return np.maximum(a[0], -a[1]).clip(0, np.inf)


def absolute(a: Parts) -> Parts:
    if a[0] is a[1]:
        size = np.abs(a[0])
        return size, size
    return _smallest(a), np.maximum(-a[0], a[1])


def square(a: Parts) -> Parts:
    near, far = size = absolute(a)
    low = near * near
    exact = _is_point(size) & _product_is_exact(near, near, low) | (far == 0)
    low, high = _rounded(low, low if near is far else far * far, exact)
    return (low, high) if low is high else (np.maximum(low, 0), high)


def sqrt(a: Parts) -> Parts:
    low = np.sqrt(a[0])
    exact = _is_point(a) & _product_is_exact(low, low, a[0]) & (low * low == a[0]) | (a[1] == 0)
    low, high = _rounded(low, low if a[0] is a[1] else np.sqrt(a[1]), exact)
    return (low, high) if low is high else (np.maximum(low, 0), high)


def _ends(operation: Callable[..., Array], *operands: Parts) -> Parts:
    """A function that never falls as an operand rises, at each end."""
    low = operation(*(x[0] for x in operands))
    if all(x[0] is x[1] for x in operands):
        return low, low
    return low, operation(*(x[1] for x in operands))


def _rising(
    function: Callable[[Array], Array],
    a: Parts,
    exact_at: float = 0,
    error: float = ELEMENTARY,
    limits: tuple[float, float] | None = None,
) -> Parts:
    low, high = _ends(function, a)
    low, high = _down(low, error, a[0] == exact_at), _up(high, error, a[1] == exact_at)
    return (low, high) if limits is None else (low.clip(*limits), high.clip(*limits))


def _exp(x: Array) -> Array:
    """Underflow is slow, and the padding covers everything below e^−700."""
    return np.exp(x.clip(-700, np.inf))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x.clip(-700, 700)))


def _softplus(x: Array) -> Array:
    return x.clip(0, np.inf) + np.log1p(_exp(-np.abs(x)))


def _wave(function: np.ufunc, a: Parts) -> Parts:
    """The slope is at most 1, so the value at one end is within the width of every other."""
    value, exact = function(a[0]), a[0] == 0
    width = _up(a[1] - a[0], ROUNDING, a[0] == a[1])
    low, high = add(
        (_down(value, ELEMENTARY, exact), _up(value, ELEMENTARY, exact)), (-width, width)
    )
    return np.fmax(low, -1), np.fmin(high, 1)


def _scipy(name: str, *leading: int) -> Callable[[Array], Array]:
    import scipy.special

    return partial(getattr(scipy.special, name), *leading)


def _loosely(low: Array, high: Array) -> Parts:
    """Pad a function whose error is absolute near its zeros."""
    return _down(low - SPECIAL, SPECIAL), _up(high + SPECIAL, SPECIAL)


def lgamma(a: Parts) -> Parts:
    # SciPy's is infinite at subnormals, where the true value is near 740.
    first, last = _ends(lambda x: np.where(x < _FLOOR, np.nan, _scipy("gammaln")(x)), a)
    # It is convex, with its minimum of −0.1215 at 1.4616 and a slope below 0.01 near there.
    dips = ~((a[0] > 1.462) | (a[1] < 1.461))
    lowest = np.minimum(first, last)
    narrow = a[1] - a[0] < 1e-3
    return _loosely(
        np.where(dips, np.where(narrow, lowest - (a[1] - a[0]), -0.122), lowest),
        np.maximum(first, last),
    )


def _anything(like: Parts) -> Parts:
    return np.full(like[0].shape, -np.inf), np.full(like[0].shape, np.inf)


def polygamma(a: Parts, order: int) -> Parts:
    if order == 0:
        return _loosely(*_ends(_scipy("digamma"), a))
    if order > _MAX_ORDER:
        return _anything(a)
    first, last = _ends(_scipy("polygamma", order), a)
    return _down(np.minimum(first, last), SPECIAL), _up(np.maximum(first, last), SPECIAL)


def midpoint_and_radius(a: Parts) -> tuple[Array, Array]:
    if a[0] is a[1]:
        return a[0], np.zeros(1)
    mid = a[0] + (a[1] - a[0]) / 2
    return mid, np.maximum(a[1] - mid, mid - a[0]) * (1 + 2 * ROUNDING)


def around(mid: Array, radius: Array) -> Parts:
    exact = radius == 0
    if exact.all():
        return mid, mid
    return _down(mid - radius, ROUNDING, exact), _up(mid + radius, ROUNDING, exact)


def summing_error(terms: int) -> float:
    """γ: a sum of this many rounded products, in any order, errs by at most γ times Σ|product|."""
    return terms * ROUNDING / 2 * MARGIN


def matmul(a: Parts, b: Parts) -> Parts:
    """Rump's bound: mid(a)·mid(b) ± ((γ|mid a| + rad a)·|mid b| + (|mid a| + rad a)·rad b)."""
    (x, x_radius), (y, y_radius) = (
        midpoint_and_radius(_ends(lambda end: np.moveaxis(end, -1, 0), own)) for own in (a, b)
    )
    terms, x_size = x.shape[-1], np.abs(x)
    # The floor keeps γ|x| from underflowing, which a huge y would magnify.
    radius = (x_size * summing_error(terms) + (x_radius + _FLOOR * (x != 0))) @ np.abs(y)
    if y_radius.any():
        radius += (x_size + x_radius) @ y_radius
    radius += terms * _FLOOR
    radius *= MARGIN
    zero_rows = ((x == 0) & (x_radius == 0)).all(axis=-1, keepdims=True)
    zero_columns = ((y == 0) & (y_radius == 0)).all(axis=-2, keepdims=True)
    radius *= ~(zero_rows | zero_columns)
    product = x @ y
    radius[~np.isfinite(product)] = np.nan  # a partial sum may have overflowed
    return _ends(lambda end: np.moveaxis(end, 0, -1), around(product, radius))


class FloatIntervals:
    bits = 53
    functions: Mapping[str, Callable[..., Parts]] = {
        "add": add,
        "sub": lambda a, b: add(a, neg(b)),
        "mul": mul,
        "div": div,
        "neg": neg,
        "abs": absolute,
        "square": square,
        "sqrt": sqrt,
        "floor": partial(_ends, np.floor),
        "maximum": partial(_ends, np.maximum),
        "minimum": partial(_ends, np.minimum),
        "exp": partial(_rising, _exp, limits=(0, np.inf)),
        # Neither enlarges the relative error of the functions inside it.
        "sigmoid": partial(_rising, _sigmoid, error=2 * ELEMENTARY, limits=(0, 1)),
        "softplus": partial(
            _rising, _softplus, exact_at=np.nan, error=3 * ELEMENTARY, limits=(0, np.inf)
        ),
        "expm1": partial(_rising, np.expm1, limits=(-1, np.inf)),
        "log": partial(_rising, np.log, exact_at=1),
        "log1p": partial(_rising, np.log1p),
        "sin": partial(_wave, np.sin),
        "cos": partial(_wave, np.cos),
        "atan": partial(_rising, np.arctan),
        "tanh": partial(_rising, np.tanh, limits=(-1, 1)),
        "erf": lambda a: _rising(_scipy("erf"), a, error=SPECIAL, limits=(-1, 1)),
        "erfc": lambda a: _rising(
            lambda x: _scipy("erfc")(-x), neg(a), error=SPECIAL, limits=(0, 2)
        ),
        "ndtri": lambda a: _rising(_scipy("ndtri"), a, exact_at=0.5, error=SPECIAL),
        "lgamma": lgamma,
        "polygamma": polygamma,
        "matmul": matmul,
    }

    def exact(self, values: Array) -> Parts:
        return values, values

    def pi(self) -> Parts:
        return np.array([np.pi]), np.array([np.nextafter(np.pi, 4)])

    def anything(self, like: Parts) -> Parts:
        return _anything(like)

    def hull(self, a: Parts, b: Parts) -> Parts:
        return np.minimum(a[0], b[0]), np.maximum(a[1], b[1])

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        return ~(a[0] >= b[1]), ~((a[0] > b[1]) | (a[1] < b[0])), ~(a[1] <= b[0])

    def centre(self, a: Parts) -> Parts:
        return self.exact(np.nan_to_num(a[0] / 2 + a[1] / 2))

    def keys(self, a: Parts) -> Array:
        return a[1]

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        width = a[1] - a[0]
        return a[0] + width / 2, np.zeros(width.shape), width / fmt.ulp(_smallest(a))

    def centred(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        mid, radius = midpoint_and_radius(a)
        return mid, np.broadcast_to(0.0, mid.shape), np.broadcast_to(radius, mid.shape)
