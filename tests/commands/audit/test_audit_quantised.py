"""Audits in float8, the block formats and TF32."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import stablab  # noqa: E402
from stablab.errors import StablabError  # noqa: E402
from stablab.report import files, page  # noqa: E402

# Of one normal operand, by torchao; the last two are 6.02 dB for each significant bit, plus 7.44.
OF_ONE_OPERAND = {"mxfp8": 31.5, "mxfp4": 18.8, "nvfp4": 20.4, "float8_e5m2": 25.5, "tf32": 73.7}


def linear(inputs=128, outputs=128):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def test_a_normal_layer_has_the_noise_of_its_two_operands_and_passes():
    found = stablab.audit(lambda: (linear(), torch.randn(64, 128)), dtype=list(OF_ONE_OPERAND))
    for row, decibels in zip(found.results, OF_ONE_OPERAND.values(), strict=True):
        expected = pytest.approx(decibels - 10 * math.log10(2), abs=0.5)
        assert (row.verdict, row.sqnr, row.gradient_sqnr) == ("stable", expected, expected)


def planted(size):
    """The middle layer's input channel 5 is larger, and its weights are smaller to match."""

    def build():
        model = nn.Sequential(linear(), nn.LayerNorm(128), linear(), linear())
        with torch.no_grad():
            model[1].weight[5] *= size
            model[2].weight[:, 5] /= size
        return model, torch.randn(64, 128)

    return build


@pytest.mark.parametrize(("size", "verdict"), [(50, "stable"), (1e6, "unstable")])
def test_an_outlier_channel_ranks_its_layer_first_and_is_named(size, verdict):
    row = stablab.audit(planted(size), dtype="float8_e4m3fn").results[0]
    assert (row.module, row.verdict, row.outliers.channels) == ("2", verdict, [5])
    assert (row.flushed > 0.1) == (verdict == "unstable")


def test_the_advice_is_verified_and_can_be_followed(tmp_path):
    found = stablab.audit(planted(1e6), dtype="float8_e4m3fn", out=tmp_path)
    advice = found.runs[0].advice
    assert advice.verified and "2" in advice.keep
    assert advice.output_error < 0.1 < 0.3 < found.runs[0].output_error
    model, x = planted(1e6)()
    stablab.keep_in_float32(model, advice.keep, "float8_e4m3fn")
    assert stablab.audit(model, x, dtype="float8_e4m3fn").verdict == "stable"
    stored = files.load_any(tmp_path / "result.json")
    assert "input channel 5" in page.render([stored])
    assert (tmp_path / "float8_e4m3fn.png").exists()


def test_attention_convolutions_and_recurrent_layers_are_quantised_both_ways():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm = nn.Conv1d(32, 32, 3), nn.LSTM(32, 32)
            self.attention = nn.MultiheadAttention(32, 2, dropout=0.5)

        def forward(self, x):
            y = self.lstm(self.conv(x).mT)[0]
            return self.attention(y, y, y, need_weights=False)[0]

    rows = stablab.audit(lambda: (Mixed(), torch.randn(4, 32, 10)), dtype="mxfp8").results
    assert {row.module for row in rows} == {"conv", "lstm", "attention"}
    assert all(20 < row.sqnr < 40 and row.gradient_sqnr < 40 for row in rows)


def test_other_commands_say_that_only_audit_takes_a_storage_format():
    with pytest.raises(StablabError, match="mxfp4 is a storage format, which only `audit` takes"):
        stablab.sweep("softmax", dtype="mxfp4")
