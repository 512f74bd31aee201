"""Updates that are repeated, against closed forms of their trajectories."""

import json
import shlex
from pathlib import Path

import mpmath
import numpy as np
import pytest
from checks import ROOT, row_of
from gate_runs import runner

import stablab
from stablab.commands.sweep.sweep import sweep
from stablab.errors import StablabError
from stablab.formats import FLOAT64
from stablab.options.budget import SCAN_BUDGET
from stablab.options.study import Study
from stablab.tracing.frameworks import adapter_for
from stablab.truth.trajectories import Trajectory

UPDATES = ROOT / "experiments" / "updates.py"


def repeated(function, steps=1000, dtype="bfloat16", **at):
    return stablab.evaluate(function, at=at, steps=steps, dtype=dtype, grad=False)


def test_an_average_that_never_moves_loses_its_updates():
    result = repeated(f"{UPDATES}:ema", average=1, weights=2)
    row = row_of(result)
    assert (row.verdict, row.kinds, row.certified) == ("unstable", ["lost-update"], True)
    assert (row.witness.computed, row.witness.steps) == ([1], 1000)
    with mpmath.workdps(40):
        decay, rest = mpmath.mpf(0.999), mpmath.mpf(1 - 0.999)
        expected = decay**1000 + 2 * rest * (1 - decay**1000) / (1 - decay)
        assert abs(mpmath.mpf(row.witness.exact[0]) - expected) < 1e-10
    assert "DECAY * average" in row.blame[0].source
    assert "taking average from output 0" in result.notes[-1]
    assert shlex.split(row.reproduce)[-2:] == ["--steps", "1000"]


@pytest.mark.parametrize(
    ("name", "dtype", "more"),
    [
        ("ema", "float32", {}),
        ("ema_float32_copy", "bfloat16", {}),
        ("ema_kahan", "bfloat16", {"lost": 0}),
    ],
)
def test_the_usual_cures_pass(name, dtype, more):
    result = repeated(f"{UPDATES}:{name}", dtype=dtype, average=1, weights=2, **more)
    assert result.verdict == "stable"
    (movement,) = result.curves.movements
    assert movement.computed[-1] == pytest.approx(movement.exact[-1], rel=0.05)


def test_an_average_that_stalls_once_it_has_converged_passes():
    def average(x, target):
        return (x + (target - x) / 32).astype(x.dtype)

    result = repeated(average, x=0.25, target=1.9921875)
    (movement,) = result.curves.movements
    assert result.verdict == "stable" and movement.certified
    assert 0.05 < movement.exact[-1] - movement.computed[-1] < 0.1


@pytest.mark.parametrize(
    ("update", "closed_form"),
    [
        (lambda x: x + (3 - x) / 8, lambda x, n: 3 + (x - 3) * mpmath.mpf(7 / 8) ** n),
        (lambda x: x / (1 + x), lambda x, n: x / (1 + n * x)),
        (lambda x: np.sqrt(x * x + 1), lambda x, n: mpmath.sqrt(x * x + n)),
        (lambda x: x * 1.03125, lambda x, n: x * mpmath.mpf(1.03125) ** n),
    ],
)
def test_the_radius_holds_the_exact_state_and_stays_small(update, closed_form):
    state, radius = last_state(update, 500)
    with mpmath.workdps(60):
        assert abs(closed_form(mpmath.mpf(0.3), 500) - state) <= radius < 1e-11 * abs(state)


@pytest.mark.parametrize(
    "update", [lambda x: 3.9 * x * (1 - x), lambda x: np.where(x * 3 < 0.9, x + 1, x - 0.1)]
)
def test_chaos_or_a_jump_has_no_radius(update):
    assert last_state(update, 200)[1] == np.inf


def last_state(update, steps):
    start = {"x": np.array([0.3], FLOAT64.dtype)}
    trace = adapter_for("numpy", "cpu").trace(update, {"x": start["x"][0, ...]})
    trajectory = Trajectory(trace.inputs, {"x": trace.outputs[0]})
    path = trajectory.approximate(start, steps)
    return path["x"][-1].item(), trajectory.radii(start, path)["x"].item()


def test_a_trajectory_that_cannot_be_verified_is_marked():
    def update(x):
        return (x + x.mean() / 1024).astype(x.dtype)

    row = row_of(repeated(update, x=[1, 1.5]))
    assert (row.kinds, row.certified) == (["lost-update"], False)


def test_a_function_with_no_state_is_refused():
    with pytest.raises(StablabError, match="no output looks like an argument's next value"):
        repeated(lambda x: x.sum(), x=[1, 2])


def test_the_gate_the_baseline_and_the_plot(tmp_path, monkeypatch, capfd):
    run = runner(tmp_path, monkeypatch, capfd)
    study = f"{UPDATES}:weight_decay --steps 1000 --samples 16 --no-grad --reach typical --dtype"
    assert [run(f"check {study} {x}")[0] for x in ("float32", "bfloat16")] == [0, 1]
    gate = f"check {study} bfloat16 --baseline b.json"
    assert [run(x)[0] for x in (f"{gate} --update-baseline", gate)] == [0, 0]
    Path("b.json").write_text(Path("b.json").read_text().replace('d": true', 'd": false'))
    assert run(gate)[0] == 1
    assert "lost-update" in run(f"sweep {study} bfloat16 --out out")[1]
    assert json.loads(Path("out/result.json").read_text())["curves"]["movements"]
    assert Path("out/drift.png").exists()


def test_jax_is_repeated_too():
    jnp = pytest.importorskip("jax.numpy")
    row = row_of(repeated(lambda x: x + jnp.sin(x) / 1024, x=1))
    assert (row.kinds, row.witness.computed) == (["lost-update"], [1])


@pytest.mark.parametrize(("name", "kinds"), [("decay", ["lost-update"]), ("block", [])])
def test_a_scans_budget_repeats_only_what_is_named_as_an_update(name, kinds, tmp_path):
    (tmp_path / "f.py").write_text(f"def {name}(x):\n    return (x - x / 1024).astype(x.dtype)\n")
    study = Study.of(f"{tmp_path}/f.py:{name}", dtype="bfloat16", grad=False, reach="typical")
    assert row_of(sweep(study.replace(budget=SCAN_BUDGET), "scan")).kinds == kinds
