"""Auditing whole models: planted faults are found where they are, and sound models pass."""

import copy
import json
import math
import random
import shlex
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rich.console import Console

import stablab
from stablab.cli import main
from stablab.report.audit import words
from stablab.report.audit.terminal import show
from stablab.report.index import write_index
from stablab.results.audit import Suspect

torch = pytest.importorskip("torch")
models = pytest.importorskip("audit_models")
nn, Apply, noise = torch.nn, models.Apply, models.noise

FILE = Path(models.__file__)
PLANTED = {
    "rmsnorm": ("overflow", "y.pow(2)"),
    "epsilon": ("underflow", "x.abs().sum(-1, keepdim=True) + self.eps"),
    "attention": ("overflow", "x @ x.mT"),
    "backward_only": ("overflow", "torch.exp(inner)"),
}
CURED_BY_AUTOCAST = {"rmsnorm", "backward_only"}  # CUDA's runs pow and exp in float32


@cache
def planted(name):
    return stablab.audit(getattr(models, name))


def half(*subject, **options):
    return stablab.audit(*subject, dtype="float16", mode="cast", **options)


def rows(result, dtype="float16"):
    return {row.module: row for row in result.results if row.dtype == dtype}


def failing(result):
    return [row.module for row in result.results if row.verdict == "unstable"]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def call(command):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        return stop.value.code, *capfd.readouterr()

    return call


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_module_alone_fails_and_its_expression_is_blamed(name):
    result = planted(name)
    assert failing(result) == ["suspect"]  # and nothing in bfloat16
    assert [row.module for row in result.results if row.nonfinite] == ["suspect"]
    blame = rows(result)["suspect"].blame[0]
    assert (blame.kind, blame.source[slice(*blame.columns)]) == PLANTED[name]
    under_autocast = None if name in CURED_BY_AUTOCAST else "suspect"
    assert [run.first_failure for run in result.runs] == ["suspect", under_autocast, None, None]


@pytest.mark.parametrize("name", PLANTED)
def test_corrected_twins_pass(name):
    result = stablab.audit(partial(getattr(models, name), fixed=True))
    assert result.verdict == "stable"


@pytest.mark.parametrize(
    ("name", "autocast"),
    [*((x, False) for x in PLANTED), *((x, True) for x in PLANTED if x not in CURED_BY_AUTOCAST)],
)
def test_the_advice_works_when_a_user_follows_it(name, autocast):
    advice = planted(name).runs[autocast].advice
    assert advice.verified and "suspect" in advice.keep and "last" not in advice.keep
    model, x = getattr(models, name)()
    expected = copy.deepcopy(model).double()(x.half().double())
    stablab.keep_in_float32(model, advice.keep, "float16", wide=advice.wide, autocast=autocast)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        output = model(x if autocast else x.half())
    output.float().mean().backward()
    assert output.dtype == torch.float16
    assert (output - expected).abs().max() < 0.03 * expected.abs().max()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    again = stablab.audit(model, x, dtype="float16", mode="autocast" if autocast else "cast")
    assert not failing(again)


def test_a_residual_stream_that_overflows_needs_only_its_projections_kept():
    class Block(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.wi, self.wo = nn.Linear(16, 16), nn.Linear(16, 16)
            self.wi.weight.data *= 1000
            self.wo.weight.data *= gain

        def forward(self, x):
            normed = nn.functional.rms_norm(x.float(), [16]).to(self.wi.weight.dtype)
            return x + self.wo(self.wi(normed))

    def build():
        norm = Apply(lambda x: nn.functional.rms_norm(x.float(), [16]))
        return nn.Sequential(*map(Block, (1, 400, 400)), norm), noise(4, 16)

    result = half(build)
    advice, layers = result.runs[0].advice, ["0.wo", "1.wo", "2.wo"]
    assert advice.verified and sorted(advice.keep) == sorted(advice.wide) == layers
    ((_, code),) = words.answers(result)[0].advice
    model, x = build()
    eval(code, {"stablab": stablab, "model": model})
    assert "['*.wo']" in code and model(x.half()).isfinite().all()


def test_a_fault_in_the_model_itself_is_named_by_its_class():
    console = Console(width=1000)
    with console.capture() as printed:
        show(half(models.RMSNorm(widen=False), 200 * noise(4, 16)), console)
    assert "first failure in RMSNorm.forward" in printed.get()
    assert ".float()" in printed.get() and "keep_in_float32" not in printed.get()


def test_advice_that_does_not_help_is_not_verified():
    slope_at_zero = Apply(lambda x: (x - x.detach()).square().sum(-1).sqrt())
    result = half(nn.Sequential(nn.Linear(16, 16), slope_at_zero), noise(4, 16))
    row, advice = rows(result)["1"], result.runs[0].advice
    assert (row.verdict, row.quantity, row.kinds) == ("unstable", "gradient", ["nan-gradient"])
    assert (advice.verified, advice.still_failing) == (False, ["1"])


def test_a_result_too_large_to_hand_on_keeps_its_receiver_too():
    model = nn.Sequential(Apply(lambda x: x * 1e5), nn.LayerNorm(16), nn.Linear(16, 16))
    result = half(model, noise(4, 16))
    advice = result.runs[0].advice
    assert failing(result) == ["0"]
    assert (advice.keep, advice.wide, advice.verified) == (["0", "1"], ["0"], True)


def test_a_hidden_overflow_is_a_warning_until_its_gradient_is_nan():
    row = rows(half(*models.hidden_overflow(50.0)))["suspect"]
    assert (row.verdict, row.kinds, row.nonfinite) == ("inaccurate", ["overflow"], 1)
    assert (row.max_abs, row.headroom) == (50**3, pytest.approx(65504 / 50**3))
    # 3x², the cube's slope, overflows from x = 147.8.
    assert not failing(half(*models.hidden_overflow(147.0)))
    assert failing(half(*models.hidden_overflow(148.0))) == ["suspect"]


@pytest.mark.parametrize("width", [16, 512])  # a large weight's shadows take a short cut
def test_a_weight_that_the_format_cannot_hold(width, tmp_path):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width), nn.LayerNorm(width))
    nn.init.constant_(model[1].weight[0, :1], 1e5)
    result = stablab.audit(model, noise(2, width) / 100, dtype="float16", out=tmp_path)
    assert [run.first_failure for run in result.runs] == ["1", "1"]
    assert rows(result)["1"].max_abs == 1e5
    assert not result.suspects  # `explain` would take the inf as given, and find nothing


def test_a_write_to_part_of_a_tensor_keeps_the_rest_of_its_history():
    def filled(x):
        out = x.new_zeros(8, 16)
        out[:4] = x * x
        out[4:] = x
        return out

    row = rows(half(Apply(filled), torch.full((4, 16), 300.0)))[""]
    assert (row.verdict, row.max_abs, row.nonfinite) == ("unstable", 300**2, 64)


def test_an_inf_that_the_next_module_absorbs_is_a_warning():
    result = half(nn.Sequential(Apply(lambda x: x * 1e5), nn.Tanh()), noise(4, 16))
    assert [row.verdict for row in result.results] == ["inaccurate", "stable"]


def test_the_first_unstable_row_is_the_first_failure_to_happen():
    model = nn.Sequential(models.Softplus(clamp=False), models.RMSNorm(widen=False))
    result = stablab.audit(model, 200 * noise(4, 16), dtype="float16")
    assert failing(result) == ["1", "0"]  # the first module fails only in the backward pass


def test_a_failure_under_autocast_alone_shows_in_the_rows():
    fill = Apply(lambda x: (x @ x.mT).masked_fill(x[:, :4] > 0, torch.finfo(x.dtype).min))
    result = stablab.audit(fill, noise(4, 16), dtype="float16")
    assert [run.verdict for run in result.runs] == ["stable", "unstable"]
    assert [(row.mode, row.kinds) for row in result.results] == [("autocast", ["error"])]


def test_local_error_is_a_modules_own():
    x = noise(4, 16).half()
    result = half(nn.Sequential(Apply(lambda x: x + 100), Apply(lambda x: x - 100)), x.float())
    exact = x.double() + 100
    errors = ((x + 100).double() - exact).abs().amax(-1) / exact.amax(-1)
    assert rows(result)["0"].local_error == pytest.approx(float(errors.max()), rel=1e-3)
    assert rows(result)["1"].local_error == 0


def test_lost_digits_fail_without_any_overflow():
    phase = Apply(lambda x: x * torch.arange(3000).to(x.dtype)[:, None].cos())
    row = rows(half(phase, noise(3000, 8)))[""]
    assert (row.verdict, row.kinds, row.nonfinite) == ("unstable", ["rounding"], 0)


def test_a_row_of_small_results_is_only_a_warning():
    x = noise(4, 16)
    x[0] = -4.5  # where 1 + tanh is 0 in float16
    assert half(models.Gelu(), x).verdict == "inaccurate"


CAUSAL = torch.ones(8, 8).triu(1).bool()
MASKS = {
    "-inf": lambda s: s.masked_fill(CAUSAL, -math.inf),
    "finfo.min": lambda s: s + CAUSAL.to(s.dtype) * torch.finfo(s.dtype).min,
    "-1e9": lambda s: s + CAUSAL.to(s.dtype) * -1e9,
    "-1e4": lambda s: s + (CAUSAL * -1e4).to(s.dtype),
    "log": lambda s: s + (~CAUSAL).to(s.dtype).log(),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks_are_not_findings(mask):
    result = half(nn.Sequential(Apply(MASKS[mask]), nn.Softmax(-1)), 10 * noise(8, 8))
    assert result.verdict == "stable"
    assert min(row.headroom for row in result.results) > 1000


def test_a_mask_does_not_hide_an_overflow_beside_it():
    masked = Apply(lambda s: (s.masked_fill(CAUSAL, -math.inf) * 1e4).softmax(-1))
    assert failing(half(masked, 10 * noise(8, 8))) == [""]


def test_gradient_underflow_and_the_loss_scale_that_saves_it():
    model = nn.Sequential(Apply(lambda x: x * 3), Apply(lambda x: (x * 2.0**-15).sum() * 2.0**-15))
    row = rows(half(model, noise(4, 16)))["0"]
    # Its gradient is 3·2⁻³⁰ throughout, and what is below 2⁻²⁵ rounds to zero.
    assert (row.verdict, row.gradient_underflow, row.loss_scale) == ("inaccurate", 1, 16)


def test_a_slope_is_not_counted_as_a_gradient():
    row = rows(half(Apply(lambda x: (x.pow(3) * 2.0**-20).sum()), torch.full((8,), 16.0)))[""]
    assert row.max_gradient == 768 * 2.0**-20  # not 3x² = 768, which no loss scale would scale


def test_dropout_is_no_error_and_nothing_of_the_users_changes():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.5, batch_first=True)
    model = nn.Sequential(layer, nn.BatchNorm1d(6), nn.ReLU(inplace=True))
    x = noise(2, 6, 16)
    before = copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    result = stablab.audit(model, x)
    assert result.verdict == "stable"
    assert max(run.output_error for run in result.runs) < 0.05
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert all(p.grad is None for p in model.parameters()) and not x.requires_grad
    for name, tensor in model.state_dict().items():
        assert tensor.dtype == before[name].dtype and torch.equal(tensor, before[name])
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


def test_tensors_inside_an_object_are_copied_and_cast():
    batch = SimpleNamespace(x=noise(4, 16))
    result = half(nn.Sequential(Apply(lambda b: b.x.mul_(2)), nn.Linear(16, 4)), batch)
    assert result.verdict == "stable"
    assert rows(result)["0"].max_value == 2 * float(noise(4, 16).abs().max())
    assert torch.equal(batch.x, noise(4, 16))


@pytest.mark.parametrize("context", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_modes_hide_nothing(context):
    with context():
        result = half(models.backward_only)
    assert result.results == planted("backward_only").runs[0].results


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_carries_no_format_into_the_next_run():
    model = torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.GELU()))
    assert stablab.audit(model, noise(4, 16)).verdict == "stable"


@pytest.mark.parametrize("after", [nn.Identity(), nn.Tanh()])
def test_a_nan_from_outside_pytorch_is_a_failure(after):
    def outside(x):
        return torch.from_numpy(np.where(x.detach().numpy() > 0, math.nan, 1))

    assert failing(half(nn.Sequential(Apply(outside), after), noise(4, 16)))


def test_what_only_the_watching_breaks_is_not_the_models_failure():
    def shy(x):
        assert not torch._C._len_torch_dispatch_stack()
        return x * 2

    with pytest.raises(stablab.StablabError, match="cannot watch 1"):
        half(nn.Sequential(nn.Tanh(), Apply(shy)), noise(4, 16))


def test_a_higher_order_operator_is_one_operation():
    cond = Apply(lambda x: torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    result = half(nn.Sequential(Apply(torch.detach), cond), noise(4, 16))
    assert result.verdict == "stable" and any("unknown: cond" in note for note in result.notes)


def test_the_docs_list_every_key():
    docs = (FILE.parents[1] / "docs/reference.md").read_text()
    document = planted("rmsnorm").to_dict()
    run = document["runs"][0]
    keys = {*document, *run, *run["advice"], *run["results"][0], *Suspect.__struct_fields__}
    assert [key for key in keys if f"`{key}`" not in docs] == []


def test_checkpointing_changes_no_finding():
    model, x = models.backward_only()
    row = rows(half(models.Checkpointed(model), x))["inner.suspect"]
    assert (row.verdict, row.kinds) == ("unstable", ["overflow", "nan-gradient"])


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 2**16), st.floats(-2, 2), st.sampled_from(["float16", "bfloat16"]))
def test_library_layers_never_fail_on_values_that_fit(seed, decades, dtype):
    def factory():
        layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 1), nn.Sigmoid()
        return nn.Sequential(*layers), 10**decades * torch.randn(3, 16)

    assert not failing(stablab.audit(factory, dtype=dtype, mode="cast", seed=seed))


def test_the_document_the_gate_and_the_printed_command(run):
    code, out, _ = run(f"audit {FILE}:rmsnorm --dtype fp16 --json --no-plot")
    document = json.loads(out, parse_constant=pytest.fail)
    assert (code, document["schema"], document["command"]) == (0, 1, "audit")
    assert [row["module"] for row in document["results"]] == ["first", "suspect", "last"]
    keys = {"module", "dtype", "verdict", "max_abs", "headroom", "nonfinite", "local_error"}
    assert keys <= document["results"][0].keys()
    (suspect,) = document["suspects"]
    assert (np.load(suspect["inputs"]["x"]) == models.rmsnorm()[1].half().numpy()).all()
    code, out, _ = run(suspect["reproduce"].removeprefix("stablab "))
    assert code == 0 and "UNSTABLE" in out and "y.pow(2)" in out

    gate = "--dtype fp16 --mode cast --no-plot --fail-on"
    code, out, _ = run(f"audit {FILE}:rmsnorm {gate} unstable --json")
    assert (code, json.loads(out)["gate"]) == (1, {"status": "failed"})
    assert run(f"audit {FILE}:hidden_overflow {gate} unstable")[0] == 0
    code, out, _ = run(f"audit {FILE}:hidden_overflow {gate} inaccurate")
    assert code == 1 and "not certified" in out
    assert all(len(line) <= 80 for line in out.splitlines() if "stablab" not in line)


def test_a_large_input_is_cut_down_for_its_command(run):
    model, x = models.attention()
    (suspect,) = half(model, x, out="found").suspects
    assert np.load("found/float16/x.part.npy").size < np.load(suspect.inputs["x"]).size == x.numel()
    code, out, _ = run(suspect.reproduce.removeprefix("stablab "))
    assert code == 0 and "UNSTABLE" in out


def test_the_page_takes_audits_alone_or_with_sweeps(run):
    Path("odd.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.Sequential()\n"
        "    model.add_module('<b>$x^', torch.nn.Linear(4, 4))\n"
        "    return model, (torch.ones(4),)\n"
    )
    assert run("audit odd.py:build --dtype float16 --out all/model")[0] == 0
    assert Image.open("all/model/float16.png").width > 800
    assert run("report all/model")[0] == 0
    page = Path("all/model/index.html").read_text()
    assert "Range by depth" in page and "&lt;b&gt;$x^" in page and "<b>$" not in page
    run("sweep softplus:naive --dtype float16 --samples 32 --no-plot --out all/op")
    assert run("report all")[0] == 0
    page = Path("all/index.html").read_text()
    assert "Audit of odd.py:build" in page and "softplus:naive" in page
    assert "softplus" in write_index(Path("all")).read_text()


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (lambda: nn.ReLU(), {}, r"must return \(model, example_inputs\)"),
        (lambda: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda: (nn.Linear(3, 3), torch.ones(4)), {}, "on its example inputs"),
        (lambda: (Apply(torch.argmax), torch.ones(4)), {}, "no floating-point tensor"),
        (lambda: (nn.Tanh(), torch.zeros(4) / 0), {}, "an example input holds NaN"),
        (nn.ReLU(), {}, "needs its example inputs"),
        (models.rmsnorm, {"mode": "amp"}, "unknown mode"),
        (models.rmsnorm, {"mode": "autocast", "dtype": "float32"}, "not float32"),
        (models.rmsnorm, {"device": "abacus"}, "unknown device"),
    ],
)
def test_bad_input_is_named(subject, options, message):
    with pytest.raises(stablab.StablabError, match=message):
        stablab.audit(subject, **options)


def test_a_picture_that_belongs_to_no_earlier_result_is_kept(run):
    Path("mine").mkdir()
    Path("mine/float64.png").write_text("mine")
    code, out, _ = run(f"audit {FILE}:rmsnorm --dtype fp16 --mode cast --out mine")
    assert code == 0 and "Wrote result.json and 1 plot to mine" in out
    assert {path.name for path in Path("mine").glob("*.png")} == {"float16.png", "float64.png"}
