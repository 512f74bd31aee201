"""Kernels at large shapes, and the rule on the relative error."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import ROOT, row_of
from gate_runs import recorded_rows, rulings, write_kernels

import stablab
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.accuracy import mapped
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.patches import Patch, find_patch
from stablab.evaluation.resolve import resolve
from stablab.options.study import Study
from stablab.parallel.isolation import Isolation
from stablab.report import folders
from stablab.report.files import load
from stablab.testing import assert_stable

SHAPES = {"x": (96, 64), "w": (64, 80)}
KERNELS = """
import torch.utils.checkpoint
def product(x, w):
    return x @ w
def wide(x, w):
    parts = zip(x.float().split(4, 1), w.float().split(4))
    return sum(p @ q for p, q in parts).to(x.dtype)
def narrow(x, w):
    return sum(p @ q for p, q in zip(x.split(1, 1), w.split(1)))
def short_tile(x, w):
    return torch.cat([x[:-2] @ w, x[-2:, :8] @ w[:8]])
def coarse_tile(x, w):
    y = x @ w
    y[32:36] = y[32:36].to(torch.float8_e4m3fn).to(y.dtype)
    return y
def checkpointed(x, w):
    return torch.utils.checkpoint.checkpoint(lambda x: x @ w, x, use_reentrant=True)
def overwriting(x, w):
    y = x @ w
    x.mul_(1)
    return y
"""
LARGE = "--shape x=96,64 --shape w=64,80 --dtype bfloat16 --samples 4"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def compare(run):
    Path("m.py").write_text(KERNELS)
    return lambda name, flags="": run(f"compare m.py:product m.py:{name} {LARGE} --out o {flags}")


def test_a_narrow_sum_fails_on_its_relative_error_and_a_wide_one_passes(compare):
    code, out, _ = compare("narrow", "--fail-if-worse --reach typical --no-plot --json")
    (failure,) = [x for x in rulings(out) if x["status"] == "failed" and not x["row"]["wrt"]]
    assert code == 1
    assert "× the first target's, over the limit of 2×" in failure["reason"]
    assert compare("narrow", "--fail-if-worse --reach typical --no-plot --max-ratio 8")[0] == 0
    code, out, _ = compare("wide", "--fail-if-worse --no-plot")
    assert code == 0
    assert "Typical, in bfloat16" in out
    assert max(len(line) for line in out.splitlines() if "stablab eval" not in line) <= 80


def test_a_bad_tile_edge_is_found_shown_and_repeated(compare, run):
    compare("short_tile")
    result = load("o")
    row = row_of(result, target="m.py:short_tile")
    assert (row.verdict, row.reach) == ("unstable", "typical")
    assert row.witness.place // 80 >= 94
    errors = np.array(next(x for x in result.curves.maps if result.results[x.row] is row).errors)
    assert errors[-1].min() > 10 * errors[:-1].max()
    assert Path("o/bfloat16-map.png").exists()

    (file,) = row.witness.files
    assert Path(file).parent == Path("o")
    x, w = (np.load(file)[name].astype(float) for name in "xw")
    exact = float(row.witness.exact[row.witness.index])
    assert exact == pytest.approx((x @ w).flat[row.witness.place], rel=1e-13)
    for own in (row, row_of(result, "gradient", target="m.py:short_tile", wrt="w")):
        again = json.loads(run(shlex.join(shlex.split(own.reproduce)[1:]) + " --json")[1])
        (same,) = [x for x in again["results"] if x["wrt"] == own.wrt]
        listed = dict(zip(same["witness"]["elements"], same["witness"]["computed"], strict=True))
        assert same["verdict"] == own.verdict != "stable"
        assert listed[own.witness.place] == own.witness.computed[own.witness.index]

    Path("o/witness-000000000000.npz").write_text("a user's own")
    compare("wide", "--seed 1 --no-plot")
    assert not Path(file).exists()
    assert Path("o/witness-000000000000.npz").exists()


def test_a_coarse_tile_fails_though_the_whole_array_dilutes_it(compare):
    flags = "--fail-if-worse --reach typical --no-grad --samples 8 --max-ratio 2"
    code, out, _ = compare("coarse_tile", flags)
    result, where = load("o"), "at index 32 to 35 on axis 0"
    first, second = (row.relative_error for row in result.results)
    assert second < 2 * max(first, 2**-8)
    assert code == 1
    assert re.search(rf"error of 0\.02\d {where} is", " ".join(out.split()))
    assert re.search(
        rf"of coarse_tile .*{where} \(0\.02\d against 0\.001\d\)$", result.plot().title
    )
    assert [file.name for file in Path("o").glob("*.png")] == ["bfloat16-map.png"]
    assert compare("coarse_tile", f"{flags} --max-ratio 5 --no-plot")[0] == 0
    assert "the gate passes" in load("o").plot().title


def test_a_patch_is_found_whole_amid_noise_and_noise_alone_has_none():
    errors = np.random.default_rng(0).lognormal(0, 0.3, (64, 48))
    assert find_patch(errors, 3, 16) is None
    errors[5:23, 41:] *= 10
    assert find_patch(errors, 3, 16) == (patch := Patch(slice(5, 23), slice(41, 48)))
    assert (
        patch.indices((2, 128, 1, 190), (2, 4))
        == "index 10 to 45 on axis 1 and 164 to 189 on axis 3"
    )


def test_the_map_of_a_kernel_that_is_worse_all_over_says_that_it_fails(compare):
    compare("narrow", "--fail-if-worse --reach typical --no-grad --no-plot")
    assert load("o").plot("bfloat16").title == "In bfloat16, the value of narrow fails the gate"


@pytest.mark.parametrize(("error", "code"), [("2e-3", 0), ("8e-3", 1), ("np.nan", 1)])
def test_an_error_is_worse_only_if_the_first_target_makes_none_of_its_size(run, error, code):
    """At 100 an error of 2e-3 is inaccurate, and at 0.01 it is unstable."""
    x = np.random.default_rng(0).uniform(1, 2, (1, 40000)).astype(np.float32)
    x[0, :2] = 100, 0.01
    np.save("x.npy", x)
    off = "np.where(np.arange(x.size) == {}, x + np.float32({}), x)"
    write_kernels(exact="x * 1", f=off.format(0, "2e-3"), g=off.format(1, error))
    flags = "--data x=x.npy --dtype float32 --no-grad --no-plot --fail-if-worse --max-ratio 100"
    found = run(f"compare k.py:f k.py:g --reference k.py:exact {flags} --json")
    assert [x["verdict"] for x in json.loads(found[1])["results"]] == ["inaccurate", "unstable"]
    assert found[0] == code
    assert "1 no worse than the first target" in " ".join(found[2].split())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_has_the_gradients_of_the_plain_function(compare):
    assert compare("checkpointed", "--fail-if-worse --reach typical --no-plot")[0] == 0
    figures = [(row.wrt, row.relative_error) for row in load("o").results]
    assert figures[3:] == figures[:3]


def test_a_backward_that_raises_is_named(compare):
    code, out, _ = compare("overwriting", "--fail-if-worse --reach typical --no-plot --json")
    assert code == 3
    assert "modified by an inplace operation" in rulings(out)[-1]["reason"]


def test_a_folder_is_named_after_the_functions_of_long_targets(tmp_path):
    targets = [f"{'package.' * 8}module:{name}" for name in ("plain", "fused")]
    (folder,) = folders.choose(tmp_path, [folders.ResultSource(" vs ".join(targets), targets)])
    assert folder.name == "plain-vs-fused"


def test_the_figures_are_numpys():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=(2, *shape)).astype(np.float16) for shape in SHAPES.values())

    def truncating(x, w):
        return (x.astype(np.float32) @ w.astype(np.float32) * np.float32(0.999)).astype(x.dtype)

    options = {"data": {"x": x, "w": w}, "dtype": "float16", "no_grad": True}
    row = row_of(stablab.sweep(truncating, reference=lambda x, w: x @ w, **options))
    exact, computed = x.astype(float) @ w.astype(float), truncating(x, w).astype(float)
    error = computed - exact
    assert row.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact), 0.01)
    assert row.bias == pytest.approx(error.mean() / np.sqrt(np.mean(exact**2)), 0.01)
    assert np.allclose(computed, exact, row.allclose.rtol, row.allclose.atol / 2)


def test_the_tolerances_pass_against_the_first_target_and_no_far_smaller_ones_do():
    x = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float16)
    targets = [lambda x: np.sum(x.astype(np.float32)).astype(x.dtype), lambda x: np.cumsum(x)[-1]]
    row = stablab.compare(targets, data={"x": x}, dtype="float16", no_grad=True).results[1]
    first, second = (np.array([*map(f, x)], float) for f in targets)
    assert np.allclose(second, first, row.allclose.rtol, row.allclose.atol)
    assert not np.allclose(second, first, row.allclose.rtol, row.allclose.atol / 4)


def test_a_row_without_typical_inputs_has_no_figures():
    row = row_of(stablab.sweep("exp:direct", exhaustive=True, dtype="float16", no_grad=True))
    assert (row.relative_error, row.bias, row.allclose) == (None, None, None)


def off_by(share):
    return lambda x: (x.astype(np.float64) * (1 + share * 2.0**-23)).astype(x.dtype)


@pytest.mark.parametrize("seed", range(4))
def test_an_exact_first_target_counts_as_half_an_eps_on_any_seed(seed):
    options = {"dtype": "float32", "samples": 8, "seed": seed, "fail_if_worse": True}
    assert_stable([off_by(0), off_by(0.7)], **options)
    with pytest.raises(AssertionError, match="relative error"):
        assert_stable([off_by(0), off_by(1.4)], **options)


def test_a_ratio_at_the_limit_only_warns(run):
    write_kernels(
        f="x * 1", g="x.astype('f4') * np.where(x > 0, 1 + 2**-10 * 2**0.5, 1).astype('f4')"
    )
    command = (
        "compare k.py:f k.py:g --dtype float16 --samples 8 --no-grad --no-plot --fail-if-worse"
    )
    assert {run(f"{command} --seed {seed} --max-ratio 2")[0] for seed in range(3)} == {0}
    assert run(f"{command} --max-ratio 1.5 --out o")[0] == 1
    assert load("o").plot("float16").title == "g  ·  Fails the gate in float16"
    assert "max_ratio must be a number from 1 up" in run(f"{command} --max-ratio 0.5")[2]


def test_a_baseline_guards_the_relative_error(run):
    check = "check k.py:f --baseline b.json --dtype float16 --samples 64 --shape x=256 --no-grad"
    check += " --reach typical"
    write_kernels(f="np.sum(x.astype(np.float32)).astype(x.dtype)")
    assert run(f"{check} --update-baseline")[0] == 0
    assert [x["relative_error"] for x in recorded_rows().values()] == [0.00049]
    write_kernels(f="np.sum(x[::-1].astype(np.float32)).astype(x.dtype)")
    assert run(check)[0] == 0
    write_kernels(f="np.cumsum(x)[-1]")
    code, out, _ = run(check)
    assert code == 1
    assert "× the baseline's" in " ".join(out.split())


def test_larger_shapes_get_fewer_inputs_unless_samples_says():
    def planned(rows, **options):
        shape = {"x": (rows, 64), "w": (64, 80)}
        study = Study.of(lambda x, w: x @ w, shape=shape, dtype="float32", **options)
        return sum(chunk.count for chunk in Sweeper(Evaluators(resolve(study))).chunks)

    assert 2 <= planned(9600) < planned(96) / 10 < 400
    assert planned(9600, samples=500) == 500


@pytest.mark.parametrize("command", ["evaluate", "explain", "hunt", "fix", "audit"])
def test_every_command_takes_a_timeout(command, monkeypatch):
    calls = []

    def call(_, work, timeout, progress):
        calls.append(timeout)
        raise stablab.StablabError("too late")

    monkeypatch.setattr(Isolation, "call", call)
    with pytest.raises(stablab.StablabError, match="too late"):
        getattr(stablab, command)("softplus:naive", timeout=3)
    assert calls == [3]


def test_a_search_in_another_process_gives_the_same_rows():
    options = {"dtype": "float16", "at": {"x": 12}}
    here, there = (stablab.explain("softplus:naive", timeout=t, **options) for t in (None, 60))
    assert here.results == there.results


def test_float64_is_left_out_where_it_would_take_too_long():
    shape = {"x": (512, 512), "w": (512, 512)}
    options = {"shape": shape, "no_grad": True, "samples": 1}
    result = stablab.sweep(lambda x, w: torch.mm(x, w), dtype="float32,float64", **options)
    assert [row.dtype for row in result.results] == ["float32"]
    assert any(note.startswith("float64 is skipped") for note in result.notes)
    with pytest.raises(stablab.StablabError, match="would take too long"):
        stablab.sweep(lambda x, w: torch.mm(x, w), dtype="float64", **options)


def test_a_missing_shift_is_found_and_blamed_at_a_large_shape():
    def softmax(x):
        weights = torch.exp(x)
        return weights / weights.sum(-1, keepdim=True)

    found = stablab.sweep(softmax, shape={"x": (64, 1024)}, dtype="float32", samples=2)
    row = row_of(found)
    assert (row.verdict, row.reach, row.kinds[0]) == ("unstable", "plausible", "overflow")
    assert row.blame[0].source == "weights = torch.exp(x)"


def test_a_large_convolution_and_its_gradients_are_stable():
    def convolution(x, w):
        return torch.nn.functional.conv2d(x, w, padding=1, groups=2)

    shape = {"x": (2, 8, 12, 12), "w": (6, 4, 3, 3)}
    rows = stablab.sweep(convolution, shape=shape, dtype="float32", samples=4).results
    assert [row.verdict for row in rows] == ["stable"] * 3
    assert all(0 < row.relative_error < 1e-6 for row in rows)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_a_triton_kernel_is_judged_in_the_interpreter(tmp_path):
    targets = [f"triton_softmax.py:{name}" for name in ("reference", "softmax", "softmax_unmasked")]
    flags = "--shape x=2,200 --dtype float16,bfloat16 --samples 4 --no-grad --no-plot --json"
    done = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "stablab",
            "compare",
            *targets,
            *flags.split(),
            "--out",
            tmp_path,
        ],
        cwd=ROOT / "examples" / "kernels",
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        check=True,
    )
    result = json.loads(done.stdout)
    errors = [row["relative_error"] for row in result["results"] if row["dtype"] == "float16"]
    assert max(errors[:2]) < 2**-11 < 0.05 < errors[2]
    in_bfloat16 = [row["verdict"] for row in result["results"] if row["dtype"] == "bfloat16"]
    assert in_bfloat16[1:2] == ["stable"] or "Triton's interpreter" in result["notes"][0]


def test_a_witness_of_several_outputs_replays_without_a_cache(run, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / "a file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("m.py").write_text("import torch\ndef f(x):\n    return torch.exp(x), x.sum()\n")
    found = stablab.sweep("m.py:f", shape={"x": 5000}, dtype="float32", samples=2, reach="typical")
    row = row_of(found, "gradient")
    again = json.loads(run(shlex.join(shlex.split(row.reproduce)[1:]) + " --json")[1])
    assert len(row.witness.files) == 1
    assert again["results"][-1]["witness"]["computed"] == row.witness.computed


def test_a_softmax_that_rounding_the_inputs_flips_too_is_not_unstable():
    """Rounding the scores to bfloat16 is as rounding q a little, so it is backward stable."""

    def attention(q, k, v):
        return torch.softmax(q @ k.mT, -1) @ v

    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=(2, 256, 16)) * 2000 for name in "qkv"}
    row = row_of(stablab.sweep(attention, data=data, dtype="bfloat16", no_grad=True))
    assert (row.verdict, row.kinds[0]) == ("inaccurate", "ill-conditioned")


def test_fix_asks_for_a_smaller_shape():
    with pytest.raises(stablab.StablabError, match="smaller --shape"):
        stablab.fix("softmax:naive", shape={"x": (64, 1024)}, dtype="float16")


@pytest.mark.parametrize(("beyond", "code"), [(0, 1), (20, 0)])
def test_one_inaccurate_element_of_a_large_array_is_worse_only_at_typical_inputs(run, beyond, code):
    error = f"(x == x.max()) * (x.max() > {beyond}) * 2e-4"
    write_kernels(f="x - x.mean()", g=f"((x - x.mean()) * (1 + {error})).astype(x.dtype)")
    flags = "--shape x=40000 --dtype float32 --samples 4 --no-grad --no-plot --fail-if-worse"
    found = run(f"compare k.py:f k.py:g {flags} --max-ratio 100 --json")
    assert json.loads(found[1])["results"][1]["verdict"] == "inaccurate"
    assert found[0] == code


def test_a_map_has_the_two_longest_axes_wherever_they_stand():
    error = np.zeros((1, 2, 40, 3, 8))
    error[0, 1, 39, 2, 5] = 7
    grid = mapped(error.reshape(1, -1), error.shape[1:])
    assert grid.norms.shape == (40, 8) and grid.norms[39, 5] == grid.norms.sum() == 7


def test_a_wrong_backward_is_blamed_when_its_function_is_the_target():
    torch = pytest.importorskip("torch")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * x

        @staticmethod
        def backward(ctx, cotangent):
            return 3 * ctx.x * cotangent

    _, gradient = stablab.sweep(Square, dtype="float32", samples=32).results
    assert [x.source for x in gradient.blame] == ["return 3 * ctx.x * cotangent"]
