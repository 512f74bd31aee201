"""The gate's exit codes: what is worse, what is not, and what cannot be judged."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from gate_runs import QUICK, SOFTPLUS, rulings, write_kernels

PICKY = """
import numpy as np

def picky(x):
    if x.dtype.name == "float16":
        raise TypeError("no kernel")
    return x + x
"""


@pytest.mark.parametrize(
    "names, code",
    [
        ("good", 0),
        ("naive good", 1),
        ("absent good", 2),
        ("undefined good", 3),
        ("undefined naive", 1),
        ("naive undefined", 1),
        ("naive absent undefined", 2),
    ],
)
def test_two_wins_over_one_and_one_over_three(run, names, code):
    targets = " ".join(f"k.py:{name}" for name in names.split())
    found, out, _ = run(f"check {targets} {QUICK} --no-grad --json")
    assert found == code
    each = {"good": "passed", "naive": "failed", "absent": "error", "undefined": "undecided"}
    statuses = [study["status"] for study in json.loads(out)["gate"]["studies"]]
    assert statuses == [each[name] for name in names.split()]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "no stablab.toml"),
        ("k.py:good --fail-on unstabel", "Did you mean 'unstable'?"),
        ("k.py:good --max-ulp -1", "max_ulp must be"),
        ("k.py:good --max-ulp nan", "max_ulp must be"),
        ("k.py:good --update-baseline", "needs --baseline"),
        ("k.py:good --baseline none.json", "Create it with --update-baseline"),
        ("k.py:good --junit k.py/j.xml", "is not a folder"),
    ],
)
def test_bad_usage(run, flags, message):
    code, _, err = run(f"check {flags} {QUICK}")
    assert code == 2 and message in err


def test_pyproject_is_the_second_choice_and_flags_override_it(run):
    table = 'target = "k.py:{}"\ndtype = "float16"\nsamples = 64\n'
    Path("pyproject.toml").write_text("[[tool.stablab.study]]\n" + table.format("naive"))
    assert [run(f"check {flags}")[0] for flags in ("", "--range x=-1:1")] == [1, 0]
    Path("stablab.toml").write_text("[[study]]\n" + table.format("good"))
    assert run("check")[0] == 0


def test_fail_on_and_max_ulp(run):
    # 1 + e^-12 rounds to 1, so 6.144e-6 comes out as 0: 103 of float16's least steps, 2^-24.
    command = "check k.py:tail_lost --dtype float16 --at x=-12 --no-grad"
    flags = ("", "--fail-on inaccurate", "--max-ulp 104", "--max-ulp 102")
    assert [run(f"{command} {flag}")[0] for flag in flags] == [0, 1, 0, 1]


def test_simulated_gradients_gate_a_users_function_only_with_grad(run):
    write_kernels(f="np.where(x > 0, x, np.exp(x))")  # backward, 0 * inf
    command = "check k.py:f --dtype float16 --at x=20"
    code, out, _ = run(command)
    assert code == 0 and "only with --grad" in out
    assert [run(f"{command} {flag}")[0] for flag in ("--grad", "--no-grad")] == [1, 0]


def test_the_catalogues_gradients_always_gate(run):
    _, out, _ = run("check softplus:naive --dtype float16 --at x=20 --json")
    assert {r["row"]["quantity"]: r["status"] for r in rulings(out)}["gradient"] == "failed"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "first, later", [("naive", "naive"), ("halves", "naive"), ("good", "good_too")]
)
def test_equal_or_last_bit_different_code_is_never_worse(run, first, later, seed):
    flags = f"{QUICK} --seed {seed} --fail-if-worse --fail-on inaccurate --no-plot"
    assert run(f"compare k.py:{first} k.py:{later} {flags}")[0] == 0


@pytest.mark.parametrize("seed", range(2))
def test_luck_amid_cancellation_is_not_worse(run, seed):
    write_kernels(a="np.mean(x * x) - np.mean(x) ** 2", b="np.sum(x * x / 6) - np.sum(x / 6) ** 2")
    flags = f"--dtype float32 --samples 128 --shape x=6 --no-grad --seed {seed} --no-plot"
    for pair in ("k.py:a k.py:b", "k.py:b k.py:a"):
        code, out, _ = run(f"compare {pair} {flags} --fail-if-worse --json")
        assert (code, [r["row"]["verdict"] for r in rulings(out)]) == (0, ["unstable"] * 2)


@pytest.mark.parametrize(
    "first, later, reason",
    [
        ("good", "naive", "unstable, where k.py:good is stable"),
        ("naive", "earlier", "unstable at an input that k.py:naive passes"),
    ],
)
def test_worse_comes_with_the_input_that_proves_it(run, first, later, reason):
    flags = "--dtype float16 --samples 256 --no-grad --no-plot --fail-if-worse --json"
    code, out, _ = run(f"compare k.py:{first} k.py:{later} {flags}")
    ruling = rulings(out)[-1]
    assert (code, ruling["reason"]) == (1, reason)
    at = {"np": np, "x": np.float16(ruling["row"]["witness"]["inputs"]["x"])}
    with np.errstate(all="ignore"):
        assert np.isfinite(eval(SOFTPLUS[first], at)) and np.isinf(eval(SOFTPLUS[later], at))


def test_a_witness_of_another_verdict_drops_the_regions_of_the_first(run):
    flags = "--dtype float32 --samples 256 --no-grad --json"
    write_kernels("m.py", f="np.log(1 + np.exp(-np.abs(x))) * x / np.sqrt(x * x)")  # inf at 1e-30
    code, out, _ = run(f"check m.py:f {flags} --fail-on inaccurate")
    (swept,), shown = json.loads(out)["results"], rulings(out)[0]["row"]
    assert (code, swept["verdict"], shown["verdict"]) == (1, "unstable", "inaccurate")
    assert swept["regions"] and not shown["where"] and "regions" not in shown


def test_a_slip_from_stable_to_inaccurate_is_worse(run):
    flags = "--dtype float16 --at x=-9 --no-grad --no-plot"
    assert run(f"compare k.py:good k.py:tail_lost {flags} --fail-if-worse")[0] == 1
    code, _, err = run(f"compare k.py:good k.py:tail_lost {flags} --max-ulp 1")
    assert code == 2 and "--max-ulp needs --fail-if-worse" in err


@pytest.mark.parametrize(
    "command",
    [
        "check k.py:good --at x=1e6",
        "check k.py:good --range x=1e5:1e6 --samples 8",
        "check k.py:good --at x=1e6 --baseline b.json --update-baseline",
        "compare k.py:good k.py:good_too --at x=1e6 --fail-if-worse --no-plot",
    ],
)
def test_a_skipped_format_is_undecided(run, command):
    code, out, _ = run(f"{command} --dtype float16,float32 --json")
    assert (code, {r["row"]["dtype"] for r in rulings(out)}) == (3, {"float16"})
    assert run(f"{command} --dtype float32")[0] == 0


@pytest.mark.parametrize("dtype", ["", "--dtype float16,float32"])
def test_a_format_that_the_function_refuses_does_not_pass(run, dtype):
    Path("p.py").write_text(PICKY)
    code, out, err = run(f"check p.py:picky --samples 8 {dtype}")
    assert code in (2, 3) and "float16" in out + err


def test_exhaustive_has_default_formats_of_its_own(run):
    write_kernels(f="x / 4")
    code, out, _ = run("check k.py:f --exhaustive --range x=1:64 --no-grad --jobs 1 --json")
    found = {row["dtype"] for row in json.loads(out)["results"]}
    assert (code, found) == (0, {"float16", "bfloat16"})


def test_a_kernel_without_the_gradient_that_is_asked_for_is_undecided(run):
    write_kernels(
        "v.py", f="x + x", opaque="np.frombuffer((x + x).tobytes(), x.dtype).reshape(x.shape)"
    )
    with open("v.py", "a") as file:
        file.write("f.vjp = lambda g, x: g + g\n")
    flags = f"{QUICK} --range x=1:2 --cotangent ones"
    check = f"check v.py:opaque --reference v.py:f {flags}"
    compare = f"compare v.py:f v.py:opaque --fail-if-worse --no-plot {flags}"
    commands = (check, f"{check} --grad", compare, f"{compare} --no-grad")
    assert [run(command)[0] for command in commands] == [0, 3, 3, 0]


@pytest.mark.parametrize("pair", ["k.py:naive k.py:good", "k.py:earlier k.py:naive"])
def test_better_is_not_worse(run, pair):
    assert run(f"compare {pair} {QUICK} --no-plot --fail-if-worse")[0] == 0


def test_compare_gates_only_when_asked(run):
    command = f"compare k.py:good k.py:naive {QUICK} --no-plot"
    assert [run(command + flag)[0] for flag in ("", " --fail-if-worse")] == [0, 1]


def test_json_names_the_studies_that_could_not_be_run(run):
    errors = json.loads(run(f"check k.py:good k.py:absent {QUICK} --json")[1])["errors"]
    assert list(errors) == ["k.py:absent"] and "unknown function" in errors["k.py:absent"]


def test_a_baseline_that_no_file_can_be_named_is_bad_input(run):
    Path("s.toml").write_text('[[study]]\ntarget = "k.py:good"\nbaseline = "a\\u0000"')
    code, _, err = run("check s.toml")
    assert code == 2 and "baseline must name a file" in err


@pytest.fixture
def checkouts(monkeypatch):
    """Two folders with the same file names, of which only the new one overflows."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder, body in (("old", "good"), ("new", "naive")):
        Path(folder, "parts").mkdir(parents=True)
        write_kernels(f"{folder}/parts/deep.py", f=SOFTPLUS[body])
        Path(folder, "shallow.py").write_text("from parts.deep import f")
        Path(folder, "top.py").write_text("import shallow\ndef f(x): return shallow.f(x)")
        Path(folder, "late.py").write_text("def f(x):\n  import shallow\n  return shallow.f(x)")
        Path(folder, "s.toml").write_text(f'[[study]]\nname = "{folder}"\ntarget = "shallow:f"')
    yield
    for name in ("shallow", "parts", "parts.deep"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "command, code",
    [
        ("compare old/top.py:f new/top.py:f --fail-if-worse --no-plot", 1),
        ("compare new/top.py:f old/top.py:f --fail-if-worse --no-plot", 0),
        ("compare old/late.py:f new/top.py:f --fail-if-worse --no-plot", 1),
        ("compare old/top.py:f new/late.py:f --fail-if-worse --no-plot", 2),
        ("check old/top.py:f new/top.py:f", 1),
        ("check old/s.toml new/s.toml", 1),
    ],
)
def test_each_folder_gets_its_own_modules(run, checkouts, command, code):
    found, _, err = run(f"{command} {QUICK}")
    assert found == code and ("top of the file" in err) == (code == 2)
