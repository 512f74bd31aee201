"""The gate: what turns it red, what must not, and what it tells CI."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import stablab
from stablab.cli import main
from stablab.gate import baseline
from stablab.gate.checking import hear
from stablab.studyfile import SavedStudy

EXAMPLE = Path(__file__).parents[1] / "examples" / "ci"
REGRESSIONS = {
    "np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))": "np.log1p(np.exp(x))",
    "np.sinh(x / 2) ** 2": "np.sinh(x) ** 2 / (2 * np.cosh(x / 2)) ** 2",
}
UNRULY = """
import ctypes, os, sys
import numpy as np

def fine(x): return x + x
def prints(x):
    print("python"); os.write(1, b"descriptor"); ctypes.CDLL(None).puts(b"C")
    return x + x
def mutates(x):
    x *= 2
    return x
def wider(x): return x.astype(np.float64) * 2
def shape(x): return np.sum(x)
def text(x): return "x"
def raises_sometimes(x):
    if (x > 100).any(): raise ValueError("too large")
    return x + x
def exits(x): sys.exit(0)
def vanishes(x): os._exit(0)
def aborts(x): os.kill(os.getpid(), 9)
def random(x): return x + np.random.rand(*x.shape).astype(x.dtype)
def stuck_in_c(x): return sum(range(10**15))
def undefined(x): return np.log(-1 - x * x)
def naive(x): return np.log1p(np.exp(x))  # ``` <b>&[bold]
"""


def good(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def naive(x):
    return np.log1p(np.exp(x))


def halves(x):
    return np.log1p(np.exp(x / 2) ** 2)


def earlier(x):
    return np.log1p(np.exp(x) * 64 / 64)


def needle(x):
    return np.where(x == 77, x * 1000 / 1000, x)


def softmax(x):
    return np.exp(x) / np.sum(np.exp(x))


def softmax_earlier(x):
    return np.exp(x) * 256 / np.sum(np.exp(x) * 256)


def heard(*functions, before=None, update=False, controls=None, **options):
    options = {"dtype": "float16", "samples": 512, **options}
    names = {f"{Path(__file__).resolve()}:{f.__name__}": "f" for f in functions}
    study = SavedStudy("s", tuple(names), options, controls or {}, None, names)
    return hear(study, before, update)


def statuses(*functions, **options):
    return [ruling.status for ruling in heard(*functions, **options)[0].rulings]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "k.py").write_text(UNRULY)
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_ACTIONS", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        return (stop.value.code, *capfd.readouterr())

    return run


def test_the_example_goes_green_then_red(run, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    recorded = (tmp_path / "stablab-baseline.json").read_bytes()
    code, out, _ = run("check --dtype float16 --seed 1")
    assert (code, "\x1b" in out) == (0, False), out
    source = (tmp_path / "kernels.py").read_text()
    for old, new in REGRESSIONS.items():
        source = source.replace(old, new)
    (tmp_path / "kernels.py").write_text(source)
    code, out, _ = run("check --dtype float16 --seed 2 --json")
    studies = json.loads(out)["gate"]["studies"]
    assert (code, [s["status"] for s in studies]) == (1, ["failed", "passed", "failed"])
    assert "an input that passed" in studies[2]["rulings"][0]["reason"]
    assert (tmp_path / "stablab-baseline.json").read_bytes() == recorded


def test_verdicts_limits_and_simulated_gradients():
    assert statuses(naive) == ["failed", "warning"]
    assert statuses(naive, grad=True) == ["failed", "failed"]
    mild = {"range": {"x": (-5, 5)}, "grad": False}
    assert statuses(naive, **mild) == ["passed"]
    assert statuses(naive, **mild, controls={"max_ulp": 0.1}) == ["failed"]
    for fail_on, status in (("unstable", "passed"), ("inaccurate", "failed")):
        options = {"dtype": "float32", "at": {"x": [0, -20]}, "grad": False}
        study = SavedStudy("s", ("log_softmax:shifted",), options, {"fail_on": fail_on})
        assert hear(study)[0].status == status


@pytest.mark.parametrize(
    ("first", "later", "status"),
    [
        (good, naive, "failed"),
        (naive, good, "passed"),
        (naive, halves, "passed"),
        (naive, earlier, "failed"),
        (earlier, naive, "passed"),
    ],
)
def test_worse_than_the_first(first, later, status):
    names = tuple(f"{Path(__file__).resolve()}:{f.__name__}" for f in (first, later))
    study = SavedStudy("s", names, {"dtype": "float16", "samples": 512}, {"fail_if_worse": True})
    outcome, _ = hear(study)
    assert outcome.status == status
    for ruling in outcome.having("failed"):
        x = np.float16(ruling.row.witness.inputs["x"])
        with np.errstate(all="ignore"):
            assert np.isfinite(first(x)) and not np.isfinite(later(x))


def test_a_baseline_knows_failures_and_sees_changes():
    _, before = heard(naive, update=True, grad=False)
    found = {
        f: statuses(f, before=before, seed=5, grad=False) for f in (naive, halves, earlier, good)
    }
    assert found == {naive: ["known"], halves: ["known"], earlier: ["failed"], good: ["improved"]}
    narrower = {"range": {"x": (-5, 5)}, "grad": False}
    assert statuses(earlier, before=before, **narrower) == ["improved"]


def test_a_missed_witness_is_no_improvement_and_a_lucky_seed_no_regression():
    drawn = {"grad": False, "range": {"x": (76, 78)}, "samples": 1}
    missing = next(n for n in range(30) if statuses(needle, seed=n, **drawn) == ["passed"])
    _, failing = heard(needle, update=True, **{**drawn, "samples": 512})
    failing.seed, failing.samples = missing, 1
    outcome, kept = heard(needle, before=failing, update=True, seed=missing, **drawn)
    assert outcome.rulings[0].status == "known"
    assert kept.rows["f float16 value"].witnesses == [{"x": "77"}]
    _, blind = heard(needle, update=True, seed=missing, **drawn)
    assert statuses(needle, before=blind, **{**drawn, "samples": 512}) == ["warning"]


@pytest.mark.parametrize("from_data", [False, True])
def test_long_inputs_keep_a_baseline_small(tmp_path, from_data):
    rows = np.random.default_rng(0).normal(size=(24, 300)) * np.linspace(0.1, 6, 24)[:, None]
    options = {"data": {"x": rows}} if from_data else {"shape": {"x": 300}, "samples": 64}
    _, before = heard(softmax, update=True, grad=False, **options)
    baseline.write(path := tmp_path / "b.json", {"s": before})
    assert path.stat().st_size < 2500
    before = baseline.read(path)["s"]
    assert statuses(softmax, before=before, grad=False, **options) == ["known"]
    assert statuses(softmax_earlier, before=before, grad=False, **options) == ["failed"]


def test_the_first_format_of_baseline_still_opens(tmp_path):
    entry = {"verdict": "unstable", "witnesses": [{"x": "12"}], "stable_at": [{"x": "9"}], "new": 1}
    study = {"seed": 0, "samples": 512, "rows": {"f float16 value": entry}}
    (path := tmp_path / "b").write_text(json.dumps({"baseline_format": 1, "studies": {"s": study}}))
    assert statuses(earlier, before=baseline.read(path)["s"], grad=False) == ["failed"]
    path.write_text('{"baseline_format": 2}')
    with pytest.raises(stablab.StablabError, match="newer stablab"):
        baseline.read(path)


def test_unruly_functions_each_get_a_report(run, tmp_path):
    expected = {
        "prints": "passed",
        "mutates": "passed",
        "wider": "passed",
        "raises_sometimes": "failed",
        "shape": "returns shapes",
        "text": "not an array of real numbers",
        "exits": "SystemExit",
        "random": "different results",
        "vanishes": "exited with code 0",
        "aborts": "signal",
        "stuck_in_c": "timeout of 2 s, and was stopped at k.py:",
        "fine": "passed",
    }
    (tmp_path / "stablab.toml").write_text(
        'dtype="float16"\nsamples=64\nreference="k.py:fine"\n'
        + "".join(
            f'[[study]]\ntarget="k.py:{name}"\n' + "timeout=2\n" * ("stuck" in name)
            for name in expected
        )
    )
    code, out, err = run("check --json")
    assert code == 2 and "Traceback" not in err and "descriptor" in err
    for study, part in zip(json.loads(out)["gate"]["studies"], expected.values(), strict=True):
        assert part in (study["error"] or study["status"]), study["name"]


def test_exit_codes_and_reports_keep_names_as_text(run, tmp_path, monkeypatch):
    name = "<b>a|b</b>\n::error::[red]\x1b"
    (tmp_path / "s.toml").write_text(f'[[study]]\nname={json.dumps(name)}\ntarget="k.py:naive"')
    quick = "--dtype float16 --samples 64"
    assert run(f"check k.py:undefined {quick}")[0] == 3
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    code, out, _ = run(f"check s.toml k.py:undefined {quick} --junit j.xml --markdown m.md")
    assert code == 1 and "[red]\\x1b" in out
    commands = [line for line in out.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == 2 and all(c.startswith("::error title=") for c in commands)
    assert "file=k.py,line=24::" in commands[0]
    suites = ElementTree.parse("j.xml").getroot()
    assert (suites.get("failures"), suites.get("errors")) == ("1", "1")
    assert "<b>&[bold]" in suites.find(".//failure").text
    page = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    html = page.render(Path("m.md").read_text())
    assert "<b>" not in html and "<td>&lt;b&gt;a|b&lt;/b&gt;" in html


def test_compare_gates_only_when_asked(run):
    command = "compare softplus:stable softplus:naive --dtype float16 --samples 64 --no-plot --json"
    assert run(command)[0] == 0
    code, out, _ = run(f"{command} --fail-if-worse")
    assert (code, json.loads(out)["gate"]["status"]) == (1, "failed")


def test_a_baseline_is_recorded_and_used(run):
    command = "check k.py:naive --dtype float16 --samples 64 --baseline b.json"
    assert [run(command + flag)[0] for flag in ("", " --update-baseline", "")] == [2, 0, 0]


def test_run_keeps_finished_studies_inside_out(run, tmp_path):
    text = '[[study]]\nname="../a"\ntarget="k.py:prints"\n[[study]]\ntarget="k.py:vanishes"'
    (tmp_path / "s.toml").write_text(text)
    code, out, _ = run("run s.toml --dtype float16 --samples 8 --out o --no-plot --json")
    assert (code, json.loads(out)["results"][0]["study"]) == (2, "../a")
    assert json.loads((tmp_path / "o/a/result.json").read_text())["name"] == "../a"


def test_sweep_keeps_json_alone_and_times_out(run):
    _, out, err = run("sweep k.py:prints --dtype float16 --samples 8 --no-plot --json")
    assert json.loads(out)["command"] == "sweep" and "descriptor" in err
    code, _, err = run("sweep k.py:stuck_in_c --timeout 0.2")
    assert code == 2 and "timeout" in err


def test_assert_stable():
    assert stablab.assert_stable(good, dtype="float16", samples=64).results[0].verdict == "stable"
    with pytest.raises(AssertionError, match=r"(?s)x = 12.*test_gate\.py:\d+.*np\.exp\(x\)"):
        stablab.assert_stable(naive, dtype="float16", at={"x": 12})
    with pytest.raises(AssertionError, match="could not be judged"):
        stablab.assert_stable(lambda x: np.log(-1 - x * x), dtype="float16", samples=8)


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


def test_no_color_and_completion(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    command = "eval k.py:naive --dtype float16 --at x=12"
    assert "31m" in run(command)[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in run(command)[1]
    asking = {"_STABLAB_COMPLETE": "complete_bash", "COMP_WORDS": "stablab che", "COMP_CWORD": "1"}
    for name, value in asking.items():
        monkeypatch.setenv(name, value)
    assert run("")[1].split() == ["check"]
