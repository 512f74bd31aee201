"""The elementary functions of a complex array, with the branch cuts of C99.

The forms are Kahan's, which neither cancel nor overflow early. Exact arithmetic has one zero, so a
point on a cut takes the value that +0 gives, unless its zero is the constant -0.
"""

import math
from collections.abc import Callable
from functools import partial

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.complex import Complex, Number, join
from stablab.graph.node import Node, Operand, apply, constant

_MOST_PRODUCTS = 100  # a larger whole power goes through the logarithm, as NumPy's does


def _less(x: Operand, y: Operand) -> Node:
    """A test that is no kink: where it is tied, the branch that is taken has the right slope."""
    return apply("lt", x, y, at_point=True)


def _is_below(y: Node) -> Node:
    """Whether a point with this imaginary part lies below the real axis."""
    known = c.uniform(y)
    if known is not None:
        return constant(math.copysign(1, known) < 0)
    return _less(apply("atan2", y, -1), 0)  # which in emulation tells -0 from +0, as libraries do


def _signed(negative: Node, x: Node) -> Node:
    if negative.op == "const":
        return -x if negative.number else x
    return b.where(negative, -x, x)


def _is_origin(z: Complex) -> Node:
    return b.eq(z.real, 0, at_point=True) & b.eq(z.imag, 0, at_point=True)


def _angle(z: Complex, below: Node) -> Node:
    return _signed(below, apply("atan2", _signed(below, z.imag), z.real))


def angle(z: Complex) -> Node:
    """The argument, which is undefined at zero."""
    return _angle(z, _is_below(z.imag)) if c.is_zero(z.imag) else apply("atan2", z.imag, z.real)


def sign(z: Complex) -> Complex:
    """z/|z|, and 0 at zero."""
    zero = c.equal(z, 0)
    return c.where(zero, 0, z / abs(join(b.where(zero, 1, z.real), z.imag)))


def exp(z: Complex) -> Complex:
    if c.is_zero(z.real):
        return join(b.cos(z.imag), b.sin(z.imag))
    return c.polar(b.exp(z.real), z.imag)


def expm1(z: Complex) -> Complex:
    x, y = z.parts
    return join(b.expm1(x) * b.cos(y) - 2 * b.square(b.sin(y / 2)), b.exp(x) * b.sin(y))


def log(z: Complex) -> Complex:
    return join(b.log(abs(z)), angle(z))


def _log1p(z: Complex, below: Node) -> Complex:
    near = _less(abs(z.real) + abs(z.imag), 0.5)
    x, y = c.where(near, z, 0).parts
    size = b.where(near, b.log1p(x * (2 + x) + b.square(y)) / 2, b.log(abs(z + 1)))
    return join(size, _angle(z + 1, below))


def _sqrt(z: Complex, below: Node) -> Complex:
    left = _less(z.real, 0)
    larger = b.sqrt(apply("hypot", *z.parts) / 2 + _signed(left, z.real) / 2)
    smaller = z.imag / b.where(_is_origin(z), 1, 2 * larger)
    return c.where(left, join(smaller, larger).map(partial(_signed, below)), join(larger, smaller))


def sqrt(z: Complex) -> Complex:
    return _sqrt(z, _is_below(z.imag))


def _whole_power(z: Complex, n: int) -> Complex:
    if n < 0:
        return 1 / _whole_power(z, -n)
    if n <= 1:
        return z if n else z.map(lambda x: apply("clip", x, 0, 0)) + 1
    root = _whole_power(z, n // 2)
    return root * root * z if n % 2 else root * root


def power(base: Number, exponent: Number) -> Complex:
    """The principal value. That of zero is 0 if the exponent's real part is positive."""
    z, w = c.as_complex(base, exponent)
    fixed = c.uniform(w.real) if c.is_zero(w.imag) and w.size == 1 and w.ndim <= z.ndim else None
    if fixed is not None and fixed.is_integer() and abs(fixed) <= _MOST_PRODUCTS:
        return _whole_power(z, int(fixed))
    if fixed == 0.5:
        return sqrt(z)
    vanishes = c.equal(z, 0) & (w.real > 0)
    return c.where(vanishes, 0, exp(w * log(join(b.where(vanishes, 1, z.real), z.imag))))


def sinh(z: Complex) -> Complex:
    x, y = z.parts
    return join(apply("sinh", x) * b.cos(y), apply("cosh", x) * b.sin(y))


def cosh(z: Complex) -> Complex:
    x, y = z.parts
    return join(apply("cosh", x) * b.cos(y), apply("sinh", x) * b.sin(y))


def tanh(z: Complex) -> Complex:
    x, y = z.parts
    tanh_x, sech_squared = apply("tanh", x), 4 * b.sigmoid(2 * x) * b.sigmoid(-2 * x)
    divisor = b.square(tanh_x) + sech_squared * b.square(b.cos(y))
    return join(tanh_x / divisor, sech_squared * b.sin(y) * b.cos(y) / divisor)


def _roots(z: Complex) -> tuple[Complex, Complex]:
    """√(1 − z) and √(1 + z), each on the side of its cut that z's own side gives."""
    below = _is_below(z.imag)
    return _sqrt(1 - z, ~below), _sqrt(1 + z, below)


def asin(z: Complex) -> Complex:
    less, more = _roots(z)
    real = apply("atan2", z.real, (less * more).real)
    return join(real, apply("asinh", (less.conj() * more).imag))


def acos(z: Complex) -> Complex:
    less, more = _roots(z)
    real = 2 * apply("atan2", less.real, more.real)
    return join(real, apply("asinh", (more.conj() * less).imag))


def acosh(z: Complex) -> Complex:
    less, more = (_sqrt(z + n, _is_below(z.imag)) for n in (-1, 1))
    imag = 2 * apply("atan2", less.imag, more.real)
    return join(apply("asinh", (less.conj() * more).real), imag)


def atanh(z: Complex) -> Complex:
    below = _is_below(z.imag)
    return (_log1p(z, below) - _log1p(-z, ~below)) / 2


def _mirrored(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """An odd function's twin along the other axis, as sin is sinh's."""
    return lambda z: Complex(*function(Complex(z.imag, z.real)).parts[::-1])


def _log_of(base: int, z: Complex) -> Node:
    return b.log(b.number(base, z.real))


# By the name of the real primitive. `abs` and `angle` give a real node.
FUNCTIONS: dict[str, Callable[..., Complex | Node]] = {
    "neg": lambda z: -z,
    "abs": abs,
    "angle": angle,
    "sign": sign,
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
    "sqrt": sqrt,
    "rsqrt": lambda z: 1 / sqrt(z),
    "exp": exp,
    "exp2": lambda z: exp(z * _log_of(2, z)),
    "expm1": expm1,
    "log": log,
    "log2": lambda z: log(z) / _log_of(2, z),
    "log10": lambda z: log(z) / _log_of(10, z),
    "log1p": lambda z: _log1p(z, _is_below(z.imag)),
    "sigmoid": lambda z: 1 / (1 + exp(-z)),
    "sin": _mirrored(sinh),
    "cos": lambda z: cosh(Complex(z.imag, z.real)).conj(),
    "tan": _mirrored(tanh),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asin": asin,
    "acos": acos,
    "atan": _mirrored(atanh),
    "asinh": _mirrored(asin),
    "acosh": acosh,
    "atanh": atanh,
    "isnan": lambda z: apply("isnan", z.real) | apply("isnan", z.imag),
    "isinf": lambda z: apply("isinf", z.real) | apply("isinf", z.imag),
}
