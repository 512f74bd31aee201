"""The authority among the rungs: arrays of mpmath intervals at a chosen precision."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpmath import libmp as mp
from mpmath import mp as context

from stablab.formats import Array, Format
from stablab.truth.multiprecision import elementary as fn
from stablab.truth.multiprecision import incomplete, special, tabulated
from stablab.truth.multiprecision.elementary import ROUGH_BITS, Interval, Real, magnitude
from stablab.truth.rung import Parts

_PRINTABLE_MAGNITUDE = 3_000_000  # about 1e±900000, which Python's Decimal still reads


def _each(function: Callable[..., Any], *arrays: Array, results: int = 1) -> Any:
    return np.frompyfunc(function, len(arrays), results)(*arrays)


def _point(value: float) -> Interval:
    exact = mp.from_float(value)
    return exact, exact


def _to_float(x: Real) -> float:
    if not -1080 < (size := magnitude(x)) <= 1024:
        return math.copysign(0.0 if size < 0 else math.inf, -1 if x[0] else 1)
    if -1074 < size < -1021:  # a subnormal has fewer bits, and must not be rounded twice
        x = mp.mpf_pos(x, int(size) + 1074, fn.NEAREST)
    return mp.to_float(x, rnd=fn.NEAREST)


def _order(a: Interval, b: Interval) -> tuple[bool, bool, bool]:
    lowest, highest = mp.mpf_cmp(a[0], b[1]), mp.mpf_cmp(a[1], b[0])
    return lowest < 0, lowest <= 0 <= highest, highest > 0


def _centre(a: Interval, bits: int) -> Real:
    return a[0] if a[0] == a[1] else mp.mpf_shift(mp.mpf_add(*a, bits + 2), -1)


def _smallest_magnitude(a: Interval) -> float:
    return min(map(magnitude, a)) if a[0][0] == a[1][0] else -math.inf


class MpIntervals:
    def __init__(self, bits: int) -> None:
        self.bits = bits
        rules = fn.FUNCTIONS | special.FUNCTIONS | tabulated.FUNCTIONS | incomplete.FUNCTIONS
        self.functions = {op: partial(self._apply, rule) for op, rule in rules.items()}

    def _apply(self, function: Callable[..., Interval], *args: Parts, **params: int) -> Parts:
        bits = self.bits
        return (_each(lambda *xs: function(*xs, bits, **params), *(x[0] for x in args)),)

    def exact(self, values: Array) -> Parts:
        return (_each(_point, values),)

    def pi(self) -> Parts:
        return (_each(lambda _: fn.pi(self.bits), np.zeros(1)),)

    def anything(self, like: Parts) -> Parts:
        return (_each(lambda _: fn.ANYTHING, like[0]),)

    def hull(self, a: Parts, b: Parts) -> Parts:
        return (_each(fn.hull, a[0], b[0]),)

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        below, equal, above = _each(_order, a[0], b[0], results=3)
        return below.astype(bool), equal.astype(bool), above.astype(bool)

    def centre(self, a: Parts) -> Parts:
        def one(x: Interval) -> Interval:
            middle = _centre(x, self.bits) if max(map(magnitude, x)) < math.inf else mp.fzero
            return middle, middle

        return (_each(one, a[0]),)

    def keys(self, a: Parts) -> Array:
        return _each(lambda x: context.make_mpf(x[1]), a[0])

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        def ulp_exponent(size: float) -> int:
            return int(max(size, fmt.min_exponent + 1)) - fmt.precision

        def one(x: Interval) -> tuple[float, float, float]:
            width = mp.mpf_sub(x[1], x[0], ROUGH_BITS, fn.UP)
            if magnitude(width) == math.inf:
                return math.nan, 0.0, math.inf
            centre = _centre(x, self.bits)
            near = _to_float(centre)
            ulps = _to_float(mp.mpf_shift(width, -ulp_exponent(_smallest_magnitude(x))))
            if math.isinf(near):
                return near, 0.0, ulps
            rounded = mp.from_float(near)
            rest = mp.mpf_shift(mp.mpf_sub(centre, rounded, 53), -ulp_exponent(magnitude(rounded)))
            return near, _to_float(rest), ulps

        near, offset, width = _each(one, a[0], results=3)
        return near.astype(float), offset.astype(float), width.astype(float)

    def decimals(self, a: Parts, digits: int) -> Array:
        """Each value with as many of `digits` as its enclosure vouches for."""

        def one(x: Interval) -> str:
            size = _smallest_magnitude(x)
            if size < -_PRINTABLE_MAGNITUDE:
                return "0"
            width = magnitude(mp.mpf_sub(x[1], x[0], ROUGH_BITS, fn.UP))
            if size > _PRINTABLE_MAGNITUDE or (size > 0 and width >= size):
                return "-inf" if x[0][0] else "inf"
            known = digits if width == -math.inf else (size - min(width, size)) * 3 // 10
            # Python refuses to print the integers that a mantissa of 16,384 bits leads to.
            centre = mp.mpf_pos(_centre(x, self.bits), 4 * digits + 32, mp.round_nearest)
            return mp.to_str(centre, int(min(max(known, 1), digits)))

        return _each(one, a[0])
