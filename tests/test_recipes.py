"""Storage formats: rounding against gfloat, and block scaling against gfloat and torchao."""

import gfloat
import gfloat.formats as known
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stablab.recipes import E2M1, E4M3, E5M2, RECIPES, TF32, quantised, rounded

ELEMENTS = [
    (E4M3, known.format_info_ocp_e4m3),
    (E5M2, known.format_info_ocp_e5m2),
    (E2M1, known.format_info_ocp_e2m1),
    (TF32, known.format_info_binary16),  # which has its precision, from 2⁻¹⁴ on
]
X = np.random.default_rng(0).standard_normal((64, 128), np.float32)
X[:8] *= np.geomspace(1e-4, 1e3, 128, dtype=np.float32)


@pytest.mark.parametrize(("fmt", "info"), ELEMENTS, ids=lambda x: x.name)
def test_every_value_and_midpoint_rounds_as_in_gfloat(fmt, info):
    values = np.unique(gfloat.decode_ndarray(info, np.arange(2**info.k)))
    values = values[np.isfinite(values)]
    middles = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    x = np.concatenate([values, middles, *(np.nextafter(middles, y) for y in (-1e9, 1e9))])
    x = x[np.abs(x) >= (fmt is TF32) * 2.0**-14].astype(np.float32)
    assert np.array_equal(rounded(x, fmt), gfloat.round_ndarray(info, x.astype(float)))


def test_the_ocps_scale_is_gfloats():
    expected = [
        gfloat.quantize_block(known.format_info_mxfp4_e2m1, block, gfloat.compute_scale_amax)
        for block in X[:16].reshape(-1, 32).astype(float)
    ]
    assert np.array_equal(quantised(X[:16], RECIPES["mxfp4"]).values.reshape(-1, 32), expected)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_the_block_formats_are_torchaos(name):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    from torchao.prototype.mx_formats import nvfp4_tensor as nv

    x = torch.from_numpy(X)
    if name == "nvfp4":
        stored = nv.NVFP4Tensor.to_nvfp4(x, 16, nv.per_tensor_amax_to_scale(x.abs().max()))
    else:
        element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
        rule = mx.ScaleCalculationMode.RCEIL if name == "mxfp8" else mx.ScaleCalculationMode.FLOOR
        stored = mx.MXTensor.to_mx(x, element, 32, rule)
    expected = stored.dequantize(torch.float32).numpy()
    np.testing.assert_allclose(quantised(X, RECIPES[name]).values, expected, 1e-6)


def test_what_is_clipped_and_what_is_flushed_is_counted():
    found = quantised(np.float32([7.5, 6.5, 0.3, 0.2, 0]), RECIPES["mxfp4"])
    assert (found.values.tolist(), found.saturated, found.flushed) == ([6, 6, 0.5, 0, 0], 1, 1)


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from(list(RECIPES.values())),
    arrays(np.float32, (2, 37), elements=st.floats(-(2.0**60), 2.0**60, width=32)),
)
def test_no_element_moves_by_over_a_quarter_of_the_largest(recipe, x):
    error = np.abs(quantised(x, recipe).values - x)
    assert error.max() <= np.abs(x).max() / 4 + 2.0**-126
