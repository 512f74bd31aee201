"""The round trip through float8, against gfloat."""

import gfloat
import gfloat.formats as known
import numpy as np
import pytest
from checks import assert_exact, row_of

import stablab

X = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32).astype(float)
X[0, 0] = 1e5


def evaluated(name, x=X, bits=0, dtype="float32", **settings):
    at = {"x": x, "bits": np.full(np.shape(x), bits)}
    return row_of(
        stablab.evaluate(f"quantize:{name}", at=at, set=settings, dtype=dtype, grad=False)
    )


@pytest.mark.parametrize(
    ("scaling", "length", "scale"),
    [
        ("tensor", 16, lambda peak: peak / 448),
        ("row", 8, lambda peak: peak / 448),
        ("block", 4, lambda peak: peak / 448),
        ("mx-floor", 4, lambda peak: 2 ** np.floor(np.log2(peak)) / 256),
        ("mx-ceiling", 4, lambda peak: 2 ** np.ceil(np.log2(peak / 448))),
    ],
)
def test_each_scaling(scaling, length, scale):
    scales = scale(np.abs(rows := X.reshape(-1, length)).max(axis=1, keepdims=True))
    expected = gfloat.round_ndarray(known.format_info_ocp_e4m3, rows / scales, sat=True) * scales
    row = evaluated("stable", scaling=scaling)
    assert_exact(row.witness.exact, expected.ravel(), "float32")
    assert row.verdict == "stable"


def test_stochastic_rounding_is_right_on_average():
    x = np.array([448, *[17.25] * 256])  # between 16 and 18
    row = evaluated("stable", x, [128, *range(256)], rounding="stochastic")
    assert {*row.witness.computed[1:]} == {16, 18} and np.mean(row.witness.computed[1:]) == 17.25


@pytest.mark.parametrize("x", [[2e-3, -1e-3, 0, 0], [0, 0, 0, 0]])
def test_a_tiny_largest_size_overflows_the_naive_scale(x):
    verdicts = [evaluated(name, x, dtype="float16").verdict for name in ("naive", "stable")]
    assert verdicts == ["unstable", "stable"]
