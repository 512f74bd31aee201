"""Complex arithmetic."""

import numpy as np

from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking
from stablab.ops.tools import summed_like
from stablab.tracing.calling import as_pairs


def complex_division(a: Array, b: Array) -> Array:
    return a / b


def naive_division(a: Array, b: Array) -> Array:
    return a * b.conj() / (b.real**2 + b.imag**2)


def _exponent(z: Array) -> Array:
    return np.frexp(np.maximum(np.abs(z.real), np.abs(z.imag)))[1]


def _scaled(z: Array, exponent: Array) -> Array:
    """z·2ᵉ, part by part, so that one part's overflow does not make the other NaN."""
    scaled = np.array(z)
    scaled.real, scaled.imag = np.ldexp(z.real, exponent), np.ldexp(z.imag, exponent)
    return scaled


def stable_division(a: Array, b: Array) -> Array:
    above, below = _exponent(a), _exponent(b)
    return _scaled(naive_division(_scaled(a, -above), _scaled(b, -below)), above - below)


def stable_gradient(cotangent: Array, a: Array, b: Array) -> tuple[Array, ...]:
    """g / conj(b) and −g·conj(a / b²). The cotangent and the gradients are pairs of parts."""
    g, below = cotangent[..., 0] + 1j * cotangent[..., 1], _exponent(b)
    weight, above, unit = _exponent(g), _exponent(a), _scaled(b, -below).conj()
    by_a = naive_division(_scaled(g, -weight), unit)
    by_b = -naive_division(by_a * _scaled(a, -above).conj(), unit)
    found = _scaled(by_a, weight - below), _scaled(by_b, weight + above - 2 * below)
    return tuple(summed_like(as_pairs(x), as_pairs(z)) for x, z in zip(found, (a, b), strict=True))


def _without_zero_divisors(arguments: Arguments, request: Request) -> Arguments:
    is_zero = ~request.fmt.round(arguments["b"]).any(axis=-1, keepdims=True)
    return {**arguments, "b": np.where(is_zero, 1, arguments["b"])}


def _common_size(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.smallest_normal, request.fmt.max / 8)

    def of_that_size(name: str) -> Array:
        angles = request.rng.uniform(-np.pi, np.pi, request.shape(name)[:-1])
        return request.column(size, name) * np.stack([np.cos(angles), np.sin(angles)], -1)

    return {name: of_that_size(name) for name in "ab"}, size


OPS = [
    Op(
        name="complex_division",
        formula="a / b",
        definition=complex_division,
        arguments=dict.fromkeys("ab", Argument.of_kind("complex")),
        implementations={
            "naive": Implementation(naive_division, "a·conj(b) / |b|², with the square formed"),
            "stable": Implementation(
                stable_division, "each operand scaled by a power of two first", stable_gradient
            ),
        },
        sweeps=[
            Sweep("modulus of both", _common_size, marking("square underflows", "square overflows"))
        ],
        long_rows=(),
        constrain=_without_zero_divisors,
    )
]
