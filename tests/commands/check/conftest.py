"""Fixtures that run the gate in a folder of sample functions."""

import shutil
from pathlib import Path

import pytest
from checks import FAULTS
from gate_runs import SOFTPLUS, runner, write_kernels

STUDY = 'baseline = "b.json"\ndtype = "float16"\nsamples = 128\n[[study]]\ntarget = "k.py:f"\n'


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    shutil.copytree(FAULTS, tmp_path, dirs_exist_ok=True)
    return runner(tmp_path, monkeypatch, capfd)


@pytest.fixture
def check(run):
    """Runs a saved study of k.py:f, with this body."""
    Path("stablab.toml").write_text(STUDY)

    def check(body, flags=""):
        write_kernels(f=SOFTPLUS.get(body, body))
        return run(f"check {flags}")

    return check
