"""`--reference float64`: its verdicts, its mark in every report, and what it refuses."""

import json
from pathlib import Path
from xml.etree import ElementTree as ET

import mpmath
import numpy as np
import pytest
from checks import row_of
from gate_runs import runner

import stablab
from stablab.errors import StablabError, TraceError

SOURCE = """import numpy as np
from scipy.ndimage import uniform_filter1d as mean
from scipy.special import struve

def f(x):
    return 1 - np.cos(struve(0 * x, x))

def sound(x):
    return 2 * np.sin(struve(0 * x, x) / 2) ** 2

def traced(x):
    return 2 * np.sin(x / 2) ** 2

def narrow(x):
    return mean(x.astype(np.float32), 3)

def narrow_inside(x):
    return mean(x.astype(np.float32), 3).astype(x.dtype)

def wide(x):
    return mean(np.exp(x.astype(np.float64) / 9e3), 3)

def wide_inside(x):
    return wide(x).astype(x.dtype)
"""
QUICK = "--dtype float32 --samples 64 --range x=1e-5:1"
STUDY = {"dtype": "float32", "samples": 64, "reference": "float64"}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "c.py").write_text(SOURCE)
    return runner(tmp_path, monkeypatch, capfd)


def test_it_tells_a_fault_from_its_cure_and_the_witness_replays(run):
    bad, good = (
        row_of(stablab.sweep(f"c.py:{name}", range={"x": (1e-5, 1)}, **STUDY))
        for name in ("f", "sound")
    )
    assert (bad.verdict, bad.certified, good.verdict) == ("unstable", False, "stable")
    assert "UNSTABLE (not certified)" in run(bad.reproduce.removeprefix("stablab"))[1]


def test_a_cancellation_in_float64_is_not_taken_for_a_fixed_precision(run):
    row = row_of(stablab.evaluate("c.py:f", at={"x": 2**-14}, dtype="float32", reference="float64"))
    with mpmath.workdps(40):
        exact = float(1 - mpmath.cos(mpmath.struveh(0, 2**-14)))
    assert row.witness.computed == [0]
    assert float(row.witness.exact[0]) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("narrow", "given float64, it returns float32"),
        ("narrow_inside", "no more accurate than float32"),
        ("wide", "the same float64 numbers"),
        ("wide_inside", "always its float64 ones, rounded"),
    ],
)
def test_a_fixed_precision_is_refused(run, name, finding):
    with pytest.raises(StablabError, match=f"in a fixed precision: .*{finding}"):
        stablab.sweep(f"c.py:{name}", **STUDY)


def test_an_infinity_in_float64_is_out_of_range_but_a_nan_may_hide_a_fault():
    def ratio(x):
        return np.exp(x) / np.exp(x)

    assert row_of(stablab.sweep(np.exp, **STUDY)).verdict == "stable"
    row = row_of(stablab.sweep(ratio, range={"x": (1e3, 1e4)}, **STUDY))
    assert (row.verdict, row.unresolved) == ("undecided", row.points)


def test_float64_itself_is_not_judged(run):
    with pytest.raises(StablabError, match="cannot judge float64 itself"):
        stablab.sweep("c.py:f", dtype="float64", reference="float64")


@pytest.mark.parametrize("command", [stablab.sweep, stablab.hunt, stablab.fix])
def test_a_refusal_names_the_step_the_line_and_the_way_out(run, command):
    with pytest.raises(TraceError, match=r"struve at c\.py:6\..*--reference float64"):
        command("c.py:f", dtype="float32")


def test_a_sweep_is_marked_in_the_terminal_the_plot_and_the_page(run):
    _, shown, _ = run(f"sweep c.py:f {QUICK} --reference float64 --out results/f")
    assert "UNSTABLE (not certified)" in shown
    assert "exact" not in shown
    figure = stablab.sweep("c.py:f", **STUDY).plot()
    assert "in float32 (not certified)" in figure.title
    rows = json.loads(Path("results/f/result.json").read_text())["results"]
    assert [row["certified"] for row in rows] == [False]
    run("report results")
    assert "(not certified)" in Path("results/index.html").read_text()


def test_a_gate_takes_it_only_when_told_to_and_says_so(run, monkeypatch):
    code, shown, errors = run(f"check c.py:sound {QUICK}")
    assert code == 2
    assert "--reference" in shown + errors
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    code, shown, _ = run(f"check c.py:sound {QUICK} --reference float64 --junit j --markdown m")
    assert code == 0
    assert "It is not certified" in shown
    assert "::notice title=stablab%3A c.py%3Asound" in shown
    assert "not certified" in Path("m").read_text()
    assert ET.parse("j").find(".//property").attrib == {"name": "certified", "value": "false"}


def test_a_row_that_loses_its_certificate_fails_its_baseline(run):
    check = f"check c.py:traced {QUICK} --baseline b.json"
    assert run(f"{check} --update-baseline")[0] == 0
    code, shown, _ = run(f"{check} --reference float64")
    assert code == 1
    assert "not certified, unlike the baseline" in " ".join(shown.split())
    run(f"{check} --reference float64 --update-baseline")
    assert '"certified":false' in Path("b.json").read_text().replace(" ", "")
    assert run(f"{check} --reference float64")[0] == 0


def test_a_scan_falls_back_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / ".cache"))
    Path("d.py").write_text(SOURCE.partition("def narrow_inside")[0])
    result = stablab.scan("d.py", dtype="float32", samples=64, jobs=1)
    certified = {x.target: x.certified for x in result.results}
    assert certified == {"d:f": False, "d:sound": False, "d:traced": True}
    assert "d:f: cannot trace scipy.special.struve at d.py:6" in result.notes
    (skipped,) = result.skipped
    assert "uniform_filter1d at d.py:15; and it computes in a fixed precision" in skipped.reason
