"""Audits in float8, the block formats and TF32."""

import io
import math

import pytest
from rich.console import Console

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import stablab  # noqa: E402
from stablab.errors import StablabError  # noqa: E402
from stablab.report import files, page  # noqa: E402
from stablab.report.audit import terminal, words  # noqa: E402

# Of one normal operand, by torchao; the last two are 6.02 dB for each significant bit, plus 7.44.
OF_ONE_OPERAND = {"mxfp8": 31.5, "mxfp4": 18.8, "nvfp4": 20.4, "float8_e5m2": 25.5, "tf32": 73.7}


def linear(inputs=128, outputs=128):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def printed(audit):
    terminal.show(audit, console := Console(file=io.StringIO(), width=80))
    return console.file.getvalue()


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
def test_an_outlier_channel_is_named_and_its_layer_is_first_if_it_fails(size, verdict):
    found = stablab.audit(planted(size), dtype="float8_e4m3fn")
    row = next(x for x in found.results if x.outliers or verdict == "unstable")
    assert "Outliers in 2: input channel 5 (" in printed(found)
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


class Branches(nn.Module):
    """Equally noisy layers, whose squared errors reach the output as 1 : 4 : 16."""

    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.a, self.b, self.c, self.unused = (linear() for _ in range(4))
        self.call = call

    def forward(self, x):
        self.unused(x)
        return self.a(x) + 2 * self.b(x) + 4 * self.call(self.c, x)


def branches(*how):
    return lambda: (Branches(*how), torch.randn(64, 128))


def checkpointed(layer, x):
    return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("how", [(), (checkpointed,)])
def test_layers_are_sorted_by_their_share_of_the_output_error(how):
    rows = stablab.audit(branches(*how), dtype="float8_e4m3fn").results
    assert [row.module for row in rows] == ["c", "b", "a", "unused"]
    assert [row.error_share for row in rows] == pytest.approx([16 / 21, 4 / 21, 1 / 21, 0], rel=0.2)


def test_a_layer_without_a_gradient_gets_no_share_and_the_others_do_not_take_it():
    build = branches(torch.no_grad()(lambda layer, x: layer(x)))
    found = stablab.audit(build, dtype="float8_e4m3fn")
    shares = [(row.module, row.error_share) for row in found.results]
    assert shares[:2] == [("c", None), ("b", pytest.approx(4 / 21, rel=0.2))]
    assert "for an estimated" not in printed(found)


def test_the_next_step_can_be_followed_and_gives_the_error_that_it_estimates():
    torch.manual_seed(0)
    model, x = branches()()
    found = stablab.audit(model, x, dtype="float8_e4m3fn")
    ((sentence, code),) = words.answers(found)[0].advice
    assert code in printed(found)
    eval(code)
    (after,) = stablab.audit(model, x, dtype="float8_e4m3fn").runs
    estimate = float(sentence.partition("estimated ")[2].partition(". ")[0])
    assert (after.kept, after.output_error) == (["c"], pytest.approx(estimate, rel=0.15))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = linear()

    def forward(self, x):
        return self.query(x) @ x.mT


@pytest.mark.parametrize(
    ("keep", "kept", "said"),
    [
        ("*0.forward", ["0"], "1 of 1, and 1 kept wide"),
        ("0", ["0.query", "0"], "2 layers kept wide, and not judged: 0.query, 0."),
    ],
)
def test_a_module_is_kept_with_or_without_its_submodules_and_that_is_said(keep, kept, said):
    model, x = nn.Sequential(Attention()), torch.randn(64, 128)
    stablab.keep_in_float32(model, "*query.forward", "mxfp8")  # which the next call replaces
    found = stablab.audit(stablab.keep_in_float32(model, keep, "mxfp8"), x, dtype="mxfp8")
    assert found.runs[0].kept == kept
    assert {row.module for row in found.results} == {"0", "0.query"} - {*kept}
    assert said in printed(found) and "kept wide, and not judged" in page.render([found])


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_table_never_splits_a_name(dtype):
    model, names = nn.Sequential(), ["short", "encoder_layer_" * 4, "decoder_layer_" * 7]
    for name in names:
        model.add_module(name, linear())
    lines = printed(stablab.audit(model, 1e3 * torch.randn(8, 128), dtype=dtype)).splitlines()
    assert {*names} <= {line.split()[0] for line in lines if line.startswith("  ")}
    assert all(len(line) <= 80 for line in lines if " stable " in line)


def test_the_table_shows_the_noise_behind_the_verdict():
    model = nn.Sequential(nn.Linear(128, 128))
    with torch.no_grad():  # one output channel hides, in `sqnr`, that the others are lost
        model[0].weight[0] *= 1e6
    found = stablab.audit(model, torch.randn(64, 128), dtype="float8_e4m3fn")
    (row,) = found.results
    assert row.product_sqnr < 16 < 22 < row.sqnr
    assert f"UNSTABLE  {row.product_sqnr}" in printed(found)


def test_rows_have_one_shape_and_the_picture_says_what_it_shows():
    def build():
        return nn.Sequential(*(linear(32, 32) for _ in range(25))), torch.randn(32, 32)

    found = stablab.audit(build, dtype="float8_e4m3fn")
    assert all(row["outliers"] is None for row in found.to_dict()["results"])
    picture, error = found.plot(), words.number(found.runs[0].output_error)
    assert picture.title == f"float8_e4m3fn: no layer fails, and the output error is {error}"
    assert any("The first 24 of 25" in x.get_text() for x in picture.texts)


def test_the_advice_keeps_a_failing_product_without_the_layers_that_pass():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(64, 64)

        def forward(self, x):
            scales = torch.ones(64).index_fill(0, torch.tensor([0]), 1e6)
            y = self.inner(x)
            return (y * scales) @ (y / scales).T

    torch.manual_seed(0)
    result = stablab.audit(torch.nn.Sequential(Block()), (torch.randn(32, 64),), dtype="mxfp4")
    advice = result.runs[0].advice
    assert advice.keep == ["0.forward"] and advice.verified
