"""The example project, from the command line and from pytest."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from checks import ROOT
from gate_runs import runner

import stablab


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    shutil.copytree(ROOT / "examples" / "ci", tmp_path, dirs_exist_ok=True)
    return runner(tmp_path, monkeypatch, capfd)


def break_softplus():
    source = Path("kernels.py").read_text()
    stable = "np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))"
    Path("kernels.py").write_text(source.replace(stable, "np.log1p(np.exp(x))"))


@pytest.mark.parametrize("seed", [0, 11])
def test_the_example_goes_red_with_an_input_that_overflows(run, seed):
    assert run(f"check --seed {seed}")[0] == 0
    break_softplus()
    code, out, _ = run(f"check --seed {seed} --dtype float16")
    x = float(re.search(r"stablab eval kernels.py:softplus .* --at x=(\S+)", out)[1])
    assert code == 1 and x > np.log(65504)


def test_the_plugin_loads_by_itself_and_sums_up_the_examples_test(run):
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert "stablab.pytest_plugin" in entry_points["pytest11"].values()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}

    def tested():
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout

    code, out = tested()
    assert code == 0 and re.search("numerical stability =+\npassed +kernels.py:softplus", out)
    break_softplus()
    code, out = tested()
    assert code == 1 and re.search("numerical stability =+\nfailed +kernels.py:softplus", out)
    assert re.search(r"(?s)at x = \d.*kernels.py:\d+.*return np.log1p\(np.exp\(x\)\)", out)


def test_a_known_failure_that_starts_earlier_is_a_regression(run):
    recorded, source = Path("stablab-baseline.json").read_bytes(), Path("kernels.py").read_text()
    earlier = "np.sinh(x) ** 2 / (2 * np.cosh(x / 2)) ** 2"
    Path("kernels.py").write_text(source.replace("np.sinh(x / 2) ** 2", earlier))
    code, out, _ = run("check --dtype float16 --seed 2 --json")
    studies = json.loads(out)["gate"]["studies"]
    assert (code, [s["status"] for s in studies]) == (1, ["passed", "passed", "failed"])
    assert "an input that passed" in studies[2]["rulings"][0]["reason"]
    assert Path("stablab-baseline.json").read_bytes() == recorded


def test_assert_stable_returns_the_result_or_says_why_not():
    def naive(x):
        return np.log1p(np.exp(x))

    assert stablab.assert_stable(naive, dtype="float16", at={"x": 1}).verdict == "stable"
    with pytest.raises(AssertionError, match=r"(?s)x = 12.*example\.py:\d+.*np\.exp\(x\)"):
        stablab.assert_stable(naive, dtype="float16", at={"x": 12})
    with pytest.raises(AssertionError, match="could not be judged"):
        stablab.assert_stable(lambda x: np.log(-1 - x * x), dtype="float16", samples=8)
    with pytest.raises(AssertionError, match=r"(?s)float16 value: skipped.*cannot hold"):
        stablab.assert_stable(lambda x: x + x, dtype="float16,float32", at={"x": 1e6})


def test_the_plugin_is_light_and_sums_up(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys, stablab\n"
        "def test_light(): assert 'numpy' not in sys.modules\n"
        "def test_it(): stablab.assert_stable('softplus:stable', dtype='half', samples=8)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stablab.pytest_plugin"]
    alone = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert done.returncode == 0 and "passed    softplus:stable" in done.stdout
