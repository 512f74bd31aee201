"""Balls as a rung of the ladder: the first one for float64."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from stablab.formats import FLOAT64, Array, Format
from stablab.truth.double_double import balls, exponentials, special, trig
from stablab.truth.double_double.error_free import exponent_of, power_of_two
from stablab.truth.double_double.series import PI, constant
from stablab.truth.rung import Parts


def _to_float(x: Array, exponent: Array) -> Array:
    """x·2^exponent, rounded once."""
    if exponent.size and exponent.min() >= -1022 and exponent.max() <= 1023:
        return x * power_of_two(exponent)
    first = exponent.clip(-500, 500)
    return x * power_of_two(first) * power_of_two((exponent - first).clip(-1022, 1023))


def _nearest(a: Parts) -> tuple[Array, Array]:
    """The nearest float64, and what it leaves of the centre, without the exponent."""
    near, rest = _to_float(a[0], a[3]), a[1]
    if (subnormal := (np.abs(near) <= FLOAT64.smallest_normal) & (a[0] != 0)).any():
        hi, lo, _, exponent = (part[subnormal] for part in a)
        # In units of the smallest subnormal, where `lo` may break a tie of `hi`.
        scale = power_of_two((exponent + 1074).clip(-500, 500))
        whole = np.rint(hi * scale)
        whole += np.rint((hi * scale - whole) + lo * scale)
        near[subnormal], rest = whole * FLOAT64.smallest_subnormal, rest.copy()
        rest[subnormal] = (hi - whole / scale) + lo
    return near, rest


class DoubleDoubleBalls:
    bits = 106
    functions: Mapping[str, Callable[..., Parts]] = {
        "add": balls.add,
        "sub": balls.sub,
        "mul": balls.mul,
        "div": balls.div,
        "neg": balls.neg,
        "abs": balls.absolute,
        "square": balls.square,
        "sqrt": balls.sqrt,
        "floor": balls.floor,
        "maximum": balls.maximum,
        "minimum": balls.minimum,
        "exp": exponentials.exp,
        "expm1": exponentials.expm1,
        "log": exponentials.log,
        "log1p": exponentials.log1p,
        "sin": trig.sin,
        "cos": trig.cos,
        "atan": trig.atan,
        "erf": special.erf,
        "erfc": special.erfc,
        "erfinv": special.erfinv,
        "ndtri": special.ndtri,
        "lgamma": special.lgamma,
        "polygamma": special.polygamma,
        "i0e": partial(special.scaled_bessel, order=0),
        "i1e": partial(special.scaled_bessel, order=1),
    }

    def exact(self, values: Array) -> Parts:
        return balls.exact(values)

    def pi(self) -> Parts:
        return constant(PI)

    def anything(self, like: Parts) -> Parts:
        return balls.anything(like)

    def hull(self, a: Parts, b: Parts) -> Parts:
        return balls.hull(a, b)

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        return balls.order(a, b)

    def centre(self, a: Parts) -> Parts:
        return balls.ball(a[0], a[1], np.zeros(a[0].shape), a[3])

    def keys(self, a: Parts) -> Array:
        """Complex numbers sort by their real parts first."""
        keys = np.empty(a[0].shape, np.complex128)
        keys.real = _to_float(a[0], a[3]).clip(-FLOAT64.max, FLOAT64.max)
        keys.imag = a[1]
        if (outside := (a[3] < -1073) | (a[3] > 1024)).any():
            keys.imag = np.where(outside, np.sign(a[0]) * (a[3] + 2.0**20) + a[0], a[1])
        return keys

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        def per_ulp(size: Array) -> Array:
            """The exponent of 2^exponent in ulps, at size·2^exponent."""
            subnormal = a[3] - (fmt.min_exponent + 1)
            return np.minimum(-exponent_of(size), subnormal) + fmt.precision

        near, rest = _nearest(a)
        offset = rest * power_of_two(per_ulp(np.abs(a[0])).clip(-500, 500))
        # A ball that reaches zero is measured in subnormal ulps. Only a point has no width.
        least = balls.smallest(a)
        shift = np.where(least > 0, per_ulp(least), a[3] + (fmt.precision - fmt.min_exponent - 1))
        return near, offset, _to_float(a[2], np.maximum(shift, -500) + 1)

    def centred(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        near, offset, _ = self.measure(a, fmt)
        return near, offset, _to_float(a[2], a[3])
