"""An audit judges the whole model against float64, which inherits none of the run's mistakes."""

import copy
import json
import math

import numpy as np
import pytest
from checks import TESTS
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.cli import main
from stablab.report.audit import words

torch = pytest.importorskip("torch")
models = pytest.importorskip("audit_models")
nn, Apply, noise = torch.nn, models.Apply, models.noise

FAULTS = TESTS / "faults/models.py"


def audit(*subject, dtype="bfloat16", **options):
    return stablab.audit(*subject, dtype=dtype, mode="cast", **options)


def findings(result):
    return {r.module: (r.verdict, *r.kinds) for r in result.results if r.verdict != "stable"}


def plain_error(model, x):
    """The output's error in bfloat16, by PyTorch alone."""
    computed = copy.deepcopy(model).bfloat16()(x.bfloat16()).detach()
    exact = copy.deepcopy(model).double()(x.double()).detach()
    return float((computed - exact).abs().max() / exact.abs().max())


def seeded(factory):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return factory()


def count(x):
    """0, 1, 2, … in the dtype of `x`. bfloat16 has every integer only up to 256."""
    return torch.arange(len(x), dtype=x.dtype)


def rows_at(x, places):
    return x[places.long().clamp(max=len(x) - 1)]


@pytest.mark.parametrize(
    ("name", "error", "expression"),
    [
        ("positions", 2.04, "torch.arange(4096, dtype=x.dtype).long()"),
        ("variance", 4.35, "(x * x).mean(-1) - x.mean(-1) ** 2"),
    ],
)
def test_the_listed_faults_fail_the_gate(name, error, expression, tmp_path, capfd):
    flags = "--dtype bfloat16 --mode cast --fail-on unstable --json --no-plot --out"
    with pytest.raises(SystemExit) as stop:
        main(["audit", f"{FAULTS}:{name}", *flags.split(), str(tmp_path)])
    (run,) = json.loads(capfd.readouterr().out)["runs"]
    assert (stop.value.code, run["verdict"], run["first_failure"]) == (1, "unstable", "0")
    assert run["output_error"] == pytest.approx(error, abs=0.005)
    blame = run["results"][0]["blame"][0]
    assert blame["source"][slice(*blame["columns"])] == expression
    assert (run["advice"]["keep"], run["advice"]["verified"]) == (["0"], True)


INHERITED = {
    "index": lambda x: rows_at(x, count(x)),
    "mask": lambda x: x * (count(x) == 301)[:, None],
    "remainder": lambda x: x * (count(x) % 2)[:, None],
    "in place": lambda x: x * count(x).remainder_(2)[:, None],
    "cumsum": lambda x: rows_at(x, torch.ones_like(x[:, 0]).cumsum(0)),
    "constant": lambda x: x * x.new_tensor(4001.7).cos(),
    "finfo": lambda x: x * 1e-4 / (1e-4 + torch.finfo(x.dtype).eps),
    "branch": lambda x: x if x.new_ones(()) + 1e-4 > 1 else -x,
    "item": lambda x: x.roll(int(x.new_ones(301).sum().item()), 0),
    "numpy": lambda x: x[np.minimum(count(x).float().numpy().astype(int), len(x) - 1)],
    "argmax": lambda x: nn.functional.one_hot((x + 3000).argmax(-1), 8).to(x.dtype),
    "comparison": lambda x: (x + 3000 > 3000.5).to(x.dtype) * x.abs().exp(),
    "hash": lambda x: rows_at(x, (x[:, 0] * 5000).long() % 64),
}


@pytest.mark.parametrize("name", INHERITED)
def test_a_wrong_decision_or_constant_is_its_modules_failure(name):
    model, x = seeded(lambda: models.around(Apply(INHERITED[name]), noise(600, 8)))
    result = audit(model, x)
    assert findings(result) == {"suspect": ("unstable", "mismatch")}
    assert result.runs[0].output_error == pytest.approx(plain_error(model, x))


def test_the_module_that_makes_an_index_is_named_and_so_is_a_later_fault():
    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(601, 8)
            self.register_buffer("places", torch.arange(600.0))

        def forward(self, x):
            return x + self.table(self.places.long())

    model = seeded(lambda: nn.Sequential(Embedded(), nn.Tanh(), Apply(INHERITED["mask"])))
    result = audit(model, noise(600, 8))
    assert findings(result) == dict.fromkeys(["0", "2"], ("unstable", "mismatch"))
    places = torch.arange(600.0)
    wrong = int((places.bfloat16() != places).sum())
    (blame,) = next(row.blame for row in result.results if row.module == "0")
    assert f"{wrong} of 600" in blame.detail


def test_a_hard_coded_format_does_not_reach_the_reference():
    model = Apply(lambda x: rows_at(x, torch.arange(600).bfloat16()))
    assert findings(audit(model, noise(600, 8), dtype="float32")) == {"": ("unstable", "mismatch")}


def test_a_wrong_index_in_the_backward_pass_alone():
    class Reordered(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return rows_at(gradient, count(gradient))

    result = audit(*seeded(lambda: models.around(Apply(Reordered.apply), noise(600, 8))))
    assert findings(result) == {"suspect": ("unstable", "mismatch")}
    assert result.results[1].quantity == "gradient"


def test_a_difference_that_reaches_nothing_is_a_warning():
    log = Apply(lambda x: x.relu().clamp_min(torch.finfo(x.dtype).tiny).log())
    result = audit(nn.Sequential(log, Apply(torch.exp)), noise(4, 16))
    assert findings(result) == {"0": ("inaccurate", "mismatch")}


@pytest.mark.parametrize(("offset", "verdict"), [(4, None), (300, "inaccurate"), (4e3, "unstable")])
def test_an_error_that_no_one_module_makes(offset, verdict, tmp_path):
    model = nn.Sequential(Apply(lambda x: x + offset), Apply(lambda x: x - offset), nn.Flatten())
    result = audit(model, noise(16, 8), out=tmp_path, no_plot=True)
    assert findings(result) == ({"1": (verdict, "amplification")} if verdict else {})
    assert result.runs[0].output_error == pytest.approx(plain_error(model, noise(16, 8)))
    if verdict == "unstable":
        advice = result.runs[0].advice
        assert (sorted(advice.keep), advice.wide, advice.verified) == (["0", "1"], ["0"], True)
        assert not result.suspects  # `explain` would find module 1 exact


def test_a_gradient_that_no_one_module_spoils():
    # The offset leaves each row constant, and the slope of a norm there is 1/√eps.
    spoiled = nn.Sequential(Apply(lambda x: x + 1e4), nn.LayerNorm(16, elementwise_affine=False))
    model = models.Sum(nn.Identity(), nn.Sequential(spoiled, Apply(lambda x: x / 50)))
    result = audit(model, noise(4, 16))
    assert result.runs[0].output_error < 0.05 and result.runs[0].gradient_error > 2
    assert [(r.quantity, r.kinds) for r in result.results if r.verdict == "unstable"] == [
        ("gradient", ["amplification"])
    ]


def test_the_gradient_error_is_that_of_pytorchs_own_gradients():
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Apply(torch.sum)))

    def gradient(dtype):
        twin, x = copy.deepcopy(model).to(dtype), noise(4, 8).to(dtype).requires_grad_()
        parts = torch.autograd.grad(twin(x), [*twin.parameters(), x])
        return torch.cat([part.double().flatten() for part in parts])

    exact = gradient(torch.float64)
    error = float((gradient(torch.bfloat16) - exact).norm() / exact.norm())
    assert audit(model, noise(4, 8)).runs[0].gradient_error == pytest.approx(error)


def test_a_near_tie_is_a_warning_and_hides_no_fault():
    x = noise(600, 8)
    x[0, :2] = torch.tensor([5, 5.001])  # the same number in bfloat16
    pick = Apply(lambda x: nn.functional.one_hot(x.argmax(-1), 8).to(x.dtype))
    result = audit(nn.Sequential(pick), x)
    assert findings(result) == {"0": ("inaccurate", "near-tie")}
    assert result.runs[0].output_error == 1
    faulty = audit(nn.Sequential(pick, Apply(INHERITED["index"])), x)
    assert findings(faulty) == {"1": ("unstable", "mismatch")}


def test_a_near_tie_may_take_another_branch_or_give_another_shape():
    x = torch.linspace(1.001, 2, 16)
    branch = audit(Apply(lambda x: x if x[0] > 1 else -x), x)
    selection = audit(Apply(lambda x: x[x > 1]), x)
    assert findings(branch) == findings(selection) == {"": ("inaccurate", "near-tie")}
    assert words.ending(selection.runs[0]) == "other shape"


@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(0, 2**16), st.integers(1, 2), st.sampled_from([0, 0.2]))
def test_a_mixture_of_experts_never_fails_and_is_not_stable_when_far(seed, k, dropout):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model, x = models.Experts(k, dropout), torch.randn(400, 16)
    result = audit(model, x)
    assert set(findings(result).values()) <= {("inaccurate", "near-tie")}
    if not dropout:
        error = plain_error(model, x)
        assert result.runs[0].output_error == pytest.approx(error)
        assert (result.verdict == "stable") == (error <= 20 * 2**-7)


SOUND = {
    "draws": lambda x: torch.normal(x, x.abs()) + torch.randn_like(x) * torch.rand_like(x),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rrelu": lambda x: nn.functional.rrelu(x, training=True),
    "floor in place": lambda x: (x * 8).floor_() / 64 + x,
    "bits": lambda x: (x.float().view(torch.int32) & -8192).view(torch.float32).to(x.dtype),
    "complex": lambda x: torch.fft.fft(x.float()).real.to(x.dtype),
    "float32 buckets": lambda x: rows_at(x, (torch.arange(1, 65).log() / math.log(2))),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_is_stable(name):
    result = audit(*seeded(lambda: models.around(Apply(SOUND[name]), noise(64, 8))))
    assert result.verdict == "stable" and len(result.notes) == 1  # that there is no loss


@pytest.mark.parametrize("name", ["fused dropout", "rrelu", "draws"])
def test_a_random_operation_does_not_hide_an_earlier_error(name):
    model = nn.Sequential(Apply(lambda x: x + 4e3), Apply(lambda x: x - 4e3), Apply(SOUND[name]))
    assert audit(model, noise(64, 8)).runs[0].first_failure == "1"


@pytest.mark.parametrize("loss", [torch.sum, torch.mean, lambda x: x.square().mean()])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_loss_that_is_constant_by_symmetry_fails_nothing(loss, dtype):
    norms = nn.LayerNorm(32), nn.Linear(32, 32), nn.LayerNorm(32)
    model = nn.Sequential(*norms, Apply(loss))
    seeded(norms[1].reset_parameters)
    assert audit(model, noise(128, 32), dtype=dtype).verdict != "unstable"


def test_an_explicit_float32_step_is_no_fault_in_float64():
    softmax = Apply(lambda x: x.float().softmax(-1).to(x.dtype))
    assert audit(softmax, noise(4, 16), dtype="float64").verdict == "stable"


def test_an_inf_that_was_given_may_be_returned():
    x = noise(4, 16)
    x[0, 0] = math.inf
    assert audit(Apply(lambda x: x.flip(0)), x).verdict == "stable"


def test_a_model_that_raises_in_float64_is_compared_with_float32():
    weight = noise(8, 8)
    model = Apply(lambda x: rows_at(x, count(x @ weight)))
    result = stablab.audit(model, noise(600, 8), dtype="bfloat16", mode="autocast")
    assert findings(result) == {"": ("unstable", "mismatch")}
    assert any("compared with float32" in note for note in result.notes)


def test_a_model_that_does_not_repeat_is_not_blamed_for_it():
    generator = np.random.default_rng(0)
    jitter = Apply(lambda x: x + torch.from_numpy(generator.normal(size=8)).to(x.dtype))
    result = audit(jitter, noise(4, 8))
    assert result.verdict == "stable" and any("two runs" in note for note in result.notes)


def save_suspect(folder):
    return audit(models.rmsnorm, dtype="float16", out=folder, no_plot=True)


@pytest.mark.parametrize("name", ["suspect.py", "module.pickle", "x.npy"])
@pytest.mark.parametrize("over_a_suspect", [False, True])
def test_a_suspect_never_replaces_a_users_file(name, over_a_suspect, tmp_path):
    if over_a_suspect:
        save_suspect(tmp_path)
    (folder := tmp_path / "float16").mkdir(exist_ok=True)
    with (folder / name).open("ab") as file:
        file.write(b"# mine\n")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = save_suspect(tmp_path)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert not result.suspects and any(f"{name} is in the way" in note for note in result.notes)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_suspect_replaces_an_earlier_one(checksums, tmp_path):
    audit(models.attention, dtype="float16", out=tmp_path, no_plot=True)
    folder = tmp_path / "float16"
    if not checksums:  # as release 0.1.0 wrote it
        loader = folder / "suspect.py"
        loader.write_text(loader.read_text().partition("# sha256")[0])
    (folder / "mine.npy").write_text("mine")
    assert save_suspect(tmp_path).suspects
    assert np.load(folder / "x.npy").shape == (4, 16)
    names = {path.name for path in folder.iterdir()}
    assert names == {"suspect.py", "module.pickle", "x.npy", "mine.npy"}
