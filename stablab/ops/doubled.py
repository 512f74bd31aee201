"""Arrays of about 106 bits, for the float64 implementations that have nothing wider to turn to.

Unlike the truth's balls they bound no error. They stay apart, so that the truth can judge them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double.error_free import ordered_sum, two_product, two_sum

_LOG_TWO = 0.6931471805599453, 2.3190468138462996e-17
_HALVINGS, _TERMS = 5, 13  # of exp: the series' argument is below 0.011


class Doubled:
    """`high + low`, where `high` is the sum rounded to float64. Plain numbers mix in."""

    __array_ufunc__ = None  # so that `array * doubled` reaches __rmul__

    def __init__(self, high: Any, low: Any = None) -> None:
        self.high = np.asarray(high, np.float64)
        self.low = np.zeros(self.high.shape) if low is None else np.asarray(low)

    @staticmethod
    def of(x: Any) -> Doubled:
        return x if isinstance(x, Doubled) else Doubled(x)

    @staticmethod
    def where(test: Array, chosen: Any, other: Any) -> Doubled:
        a, b = Doubled.of(chosen), Doubled.of(other)
        return Doubled(np.where(test, a.high, b.high), np.where(test, a.low, b.low))

    def __getitem__(self, key: Any) -> Doubled:
        return Doubled(self.high[key], self.low[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        value = Doubled.of(value)
        self.high[key], self.low[key] = value.high, value.low

    def __neg__(self) -> Doubled:
        return Doubled(-self.high, -self.low)

    def __add__(self, other: Any) -> Doubled:
        other = Doubled.of(other)
        high, error = two_sum(self.high, other.high)
        return Doubled(*two_sum(high, error + (self.low + other.low)))

    def __sub__(self, other: Any) -> Doubled:
        return self + -Doubled.of(other)

    def __rsub__(self, other: Any) -> Doubled:
        return -self + other

    def __mul__(self, other: Any) -> Doubled:
        other = Doubled.of(other)
        high, error = two_product(self.high, other.high)
        return Doubled(*ordered_sum(high, error + (self.high * other.low + self.low * other.high)))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Doubled:
        other = Doubled.of(other)
        high = self.high / other.high
        return Doubled(*ordered_sum(high, (self - other * high).high / other.high))

    def __rtruediv__(self, other: Any) -> Doubled:
        return Doubled(other) / self

    def __matmul__(self, other: Doubled) -> Doubled:
        terms = (self[..., k, None] * other[..., None, k, :] for k in range(self.high.shape[-1]))
        return sum(terms, Doubled(0))

    def transposed(self) -> Doubled:
        return Doubled(self.high.swapaxes(-1, -2), self.low.swapaxes(-1, -2))

    def scaled(self, doublings: Any) -> Doubled:
        return Doubled(np.ldexp(self.high, doublings), np.ldexp(self.low, doublings))

    def sqrt(self) -> Doubled:
        root = np.sqrt(self.high)
        rest = (self - Doubled(root) * root).high
        return Doubled(*ordered_sum(root, rest / np.where(root == 0, 1, 2 * root)))

    def exp(self) -> Doubled:
        x = Doubled.where(np.abs(self.high) > 2000, np.copysign(2000, self.high), self)
        doublings = np.nan_to_num(np.rint(x.high / _LOG_TWO[0]))
        small = (x - Doubled(*_LOG_TWO) * doublings).scaled(-_HALVINGS)
        less_one = Doubled(0)
        for n in range(_TERMS, 0, -1):
            less_one = (less_one + 1) * small / n
        for _ in range(_HALVINGS):
            less_one = less_one * (less_one + 2)
        return (less_one + 1).scaled(doublings.astype(np.int32))

    def log(self) -> Doubled:
        """One Newton step from float64's, so the error is absolute near 1."""
        doublings = np.frexp(self.high)[1]
        fraction = self.scaled(-doublings)
        guess = Doubled(np.log(fraction.high))
        return guess + (fraction * (-guess).exp() - 1) + Doubled(*_LOG_TWO) * doublings
