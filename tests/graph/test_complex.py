"""Complex functions, Fourier transforms and float8 casts, against Arb and the libraries."""

import cmath
import operator

import numpy as np
import pytest
from arb_oracle import each, precision
from flint import acb, arb
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import fft as scipy_fft
from truth_checks import SEED, gradients, traced, values, wrong

from stablab.formats import FLOAT8, FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import fourier, rounding
from stablab.graph.complex_functions import FUNCTIONS, power
from stablab.graph.emulate import emulate
from stablab.graph.node import argument
from stablab.truth.exact import KNOWN, UNDEFINED

SAME_IN_CMATH = "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
BY_ARB = {
    **{name: getattr(acb, name) for name in SAME_IN_CMATH.split() if name != "log10"},
    "log10": lambda z: z.log() / arb(10).log(),
    "log2": lambda z: z.log() / arb(2).log(),
    "exp2": lambda z: acb(2) ** z,
    "expm1": acb.expm1,
    "log1p": acb.log1p,
    "rsqrt": acb.rsqrt,
    "reciprocal": lambda z: 1 / z,
    "sigmoid": lambda z: 1 / (1 + (-z).exp()),
}


def on_pairs(function):
    return lambda *xs: c.as_complex(function(*map(c.from_pairs, xs)))[0].pairs()


def pairs(z):
    return np.stack([np.real(z), np.imag(z)], -1)


def by_arb(function, *arrays):
    with precision(1500):
        found = each(lambda *zs: function(*map(acb, zs)), *(x.astype(object) for x in arrays))
        return np.stack([each(lambda z: z.real, found), each(lambda z: z.imag, found)], -1)


def hard_points(count=6):
    rng = np.random.default_rng(SEED)
    scaled = rng.standard_normal((count, 2)) * 10.0 ** rng.integers(-12, 3, (count, 2))
    beside_cuts = [-2 + 1e-30j, -2 - 1e-30j, 1e-30 + 2j, -1e-30 - 2j, 1 + 1e-20j, 2 - 1e-30j]
    return np.concatenate([scaled @ [1, 1j], beside_cuts, [0.6 + 0.8j, 1e-30 - 1e-30j]])


@pytest.mark.parametrize("name", BY_ARB)
def test_a_function_is_enclosed_beside_its_cuts_and_at_extremes(name):
    z = hard_points()
    found = values(on_pairs(FUNCTIONS[name]), pairs(z))
    assert not wrong(found, by_arb(BY_ARB[name], z), FLOAT32).any()
    assert (found.state < UNDEFINED).all()


@pytest.mark.parametrize("name", SAME_IN_CMATH.split())
def test_on_a_cut_the_value_and_the_slope_are_those_of_plus_zero(name):
    z = np.array([complex(-2, 0), complex(2, 0), complex(0, 2), complex(0, -2), 0.5, -0.5])
    function, step = np.vectorize(getattr(cmath, name)), np.where(z.imag, 1e-6j, 1e-6)
    found = values(on_pairs(FUNCTIONS[name]), pairs(z))
    np.testing.assert_allclose(found.near, pairs(function(z)), atol=1e-7)
    slope = (function(z + step) - function(z - step)) / (2 * step)
    found = gradients(on_pairs(FUNCTIONS[name]), pairs(z), cotangent=[1, 0])
    np.testing.assert_allclose(found.near, pairs(slope.conj()), atol=1e-6)


def test_the_conjugate_of_a_real_number_lies_below_the_cut():
    found = values(lambda x: FUNCTIONS["sqrt"](c.as_complex(x)[0].conj()).pairs(), [-4])
    assert found.near.tolist() == [[0, -2]]


@pytest.mark.parametrize("function", [operator.mul, operator.truediv, operator.sub, power])
def test_arithmetic_is_enclosed(function):
    z, w = hard_points(), hard_points()[::-1] / 8
    expected = by_arb(operator.pow if function is power else function, z, w)
    assert not wrong(values(on_pairs(function), pairs(z), pairs(w)), expected, FLOAT32).any()


def test_a_quotient_and_a_modulus_do_not_overflow_in_the_format():
    z, w = (c.from_pairs(argument(name, (2,), np.float32)) for name in "zw")
    batch = {"z": np.array([[3e30, 4e30]]), "w": np.array([[1e30, 2e30]])}
    quotient, size = emulate([(z / w).pairs(), abs(z)], batch)
    np.testing.assert_allclose([*quotient[0], size[0]], [2.2, -0.4, 5e30], rtol=1e-6)


@pytest.mark.parametrize("n", [1, 2, 7, 12, 45])
def test_a_transform_is_enclosed(n):
    rng = np.random.default_rng(SEED)
    z = rng.standard_normal((2, n, 2)) @ [1, 1j]
    z[1] = z[1] * 10.0 ** rng.integers(-20, 0, n) + 1e10
    with precision(600):
        spectra = np.array([acb.dft([*map(acb, row.tolist())]) for row in z])
    found = values(on_pairs(fourier.fft), pairs(z), fmt=FLOAT64)
    assert not wrong(found, by_arb(lambda x: x, spectra)).any()
    assert (found.state == KNOWN).all()


def test_the_spectrum_of_a_constant_is_exactly_zero_on_the_first_rung():
    found = values(lambda x: fourier.rfft(x).pairs(), np.full((1, 60), 0.375), max_bits=53)
    assert (found.state == KNOWN).all()
    assert found.near.ravel().tolist() == [22.5] + [0] * 61


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]),
    st.sampled_from([None, "ortho", "forward"]),
    st.sampled_from([None, (3, 4), (6, 9)]),
    st.permutations([0, 1]),
)
def test_transforms_follow_the_conventions_of_scipy(name, norm, sizes, axes):
    x = np.random.default_rng(0).standard_normal((5, 6, 2))
    takes_real = name in ("rfft", "ihfft")

    def transform(z):
        return getattr(fourier, f"{name}n")(z.real if takes_real else z, sizes, axes, norm)

    _, output, batch = traced(on_pairs(transform), [x])
    expected = getattr(scipy_fft, f"{name}n")(
        x[..., 0] if takes_real else x @ [1, 1j], sizes, axes, norm
    )
    np.testing.assert_allclose(emulate([output], batch)[0][0], pairs(expected), atol=1e-12)


@pytest.mark.parametrize("fmt", FLOAT8.values(), ids=FLOAT8)
def test_a_cast_to_float8_rounds_as_ml_dtypes_does(fmt):
    every = np.arange(256, dtype=np.uint8).view(fmt.dtype).astype(np.float32)
    every = np.unique(every[np.isfinite(every)])
    ties = (every[1:] + every[:-1]) / 2
    x = np.concatenate([every, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    found = values(lambda x: rounding.cast(x, fmt.dtype), x)
    assert np.array_equal(found.near, x.astype(fmt.dtype).astype(float))


def test_a_cast_to_float8_settles_inexact_ties_and_overflows_only_in_the_format():
    dtype = FLOAT8["float8_e4m3fn"].dtype

    def scaled(x):
        return b.cast(rounding.cast(x * (448 / b.number(3, x)), dtype), float)

    assert values(scaled, [2.25, 3, 6]).near.tolist() == [320, 448, 896]  # 336 is a tie
    assert gradients(lambda x: rounding.cast(x, dtype), [0.3, 1.0625]).near.tolist() == [1, 1]
    _, output, batch = traced(scaled, [6])
    assert np.isnan(emulate([output], batch)[0]).all()
