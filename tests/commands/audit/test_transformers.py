"""Code from a real library, unchanged."""

import mpmath
import numpy as np
import pytest
from checks import assert_exact, row_of

import stablab

pytest.importorskip("torch")
pytest.importorskip("transformers")


def by_erf(x):
    return x * mpmath.ncdf(x)


def by_tanh(x, scale=(2 / np.pi) ** 0.5):
    return x * (1 + mpmath.tanh(scale * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("gelu", by_erf),
        ("gelu_python", by_erf),
        ("gelu_new", by_tanh),
        ("gelu_fast", lambda x: by_tanh(x, 0.7978845608)),
        ("gelu_pytorch_tanh", by_tanh),
        ("quick_gelu", lambda x: x * mpmath.sigmoid(1.702 * x)),
    ],
)
def test_gelu_variants(name, formula):
    from transformers.activations import ACT2FN

    at = [-4, -0.5, 2.25]
    result = stablab.evaluate(ACT2FN[name], at={"input": at}, dtype="float32")
    with mpmath.workdps(40):
        assert_exact(row_of(result).witness.exact, [formula(mpmath.mpf(x)) for x in at], "float32")
        slopes = [mpmath.diff(formula, x) for x in at]
    assert_exact(row_of(result, "gradient").witness.exact, slopes, "float32")


def test_the_cube_in_new_gelu_gives_a_nan_gradient_in_float16():
    result = stablab.sweep("transformers.activations:NewGELUActivation", dtype="float16")
    row = row_of(result, "gradient")
    assert row.verdict == "unstable"
    assert {"overflow", "nan-gradient"} <= {*row.kinds}
    assert "torch.pow(input, 3.0)" in row.blame[0].source


def test_rms_norm_is_the_catalogues_and_its_upcast_protects_float16():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    at = {"hidden_states": [300, -12, 5.5, 40]}
    own, by_op = (
        row_of(stablab.evaluate(LlamaRMSNorm(4), at=at, dtype="float16", reference=reference))
        for reference in (None, "rms_norm")
    )
    assert_exact(own.witness.exact, by_op.witness.exact, "float16")
    assert_exact(own.witness.exact[:1], ["1.980572881817491051794612"], "float16")
    swept = stablab.sweep(LlamaRMSNorm(8), dtype="float16", samples=400, grad=False)
    assert swept.verdict == "stable"


def test_rotary_embeddings():
    from transformers.models.llama import modeling_llama as llama

    rotary = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=4, num_attention_heads=2))

    def rotated(q, position):
        return llama.apply_rotary_pos_emb(q, q, *rotary(q, position))[0]

    at = {"q": [[[[0.5, 2]]]], "position": [[1864]]}
    result = stablab.evaluate(rotated, at=at, integer="position", dtype="float32")
    with mpmath.workdps(40):  # a head of two has the one frequency 1
        turned = mpmath.mpc(0.5, 2) * mpmath.expj(1864)
        assert_exact(row_of(result).witness.exact, [turned.real, turned.imag], "float32")
    assert result.verdict == "stable"
