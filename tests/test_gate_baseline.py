"""Baselines, through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from checks import TESTS
from gate_runs import SOFTPLUS, rulings, runner, write_kernels

FILE = Path("b.json")
STUDY = 'baseline = "b.json"\ndtype = "float16"\nsamples = 128\n[[study]]\ntarget = "k.py:f"\n'


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    run = runner(tmp_path, monkeypatch, capfd)
    Path("stablab.toml").write_text(STUDY)

    def check(body, flags=""):
        write_kernels(f=SOFTPLUS.get(body, body))
        return run(f"check {flags}")

    return check


def recorded_rows():
    return json.loads(FILE.read_text())["studies"]["k.py:f"]["rows"]


@pytest.mark.parametrize("seed", [0, 7])
@pytest.mark.parametrize(
    "body, code, status",
    [
        ("naive", 0, "known"),
        ("halves", 0, "known"),
        ("earlier", 1, "failed"),
        ("good", 0, "improved"),
    ],
)
def test_a_kept_file_of_format_1(check, body, code, status, seed):
    shutil.copy(TESTS / "baseline_format_1.json", FILE)
    before = FILE.read_bytes()
    found, out, err = check(body, f"--seed {seed} --json")
    assert (found, rulings(out)[0]["status"]) == (code, status)
    assert ("--update-baseline" in err) == (status == "improved")
    assert FILE.read_bytes() == before


def test_an_update_repeats_itself_and_locks_an_improvement_in(check):
    assert check("naive", "--update-baseline")[0] == 0
    first = FILE.read_bytes()
    assert (check("naive", "--update-baseline")[0], FILE.read_bytes()) == (0, first)
    check("good", "--update-baseline")
    assert [row["verdict"] for row in recorded_rows().values()] == ["stable"]
    assert check("naive")[0] == 1


def test_a_new_failure_is_not_known(check):
    check("naive", "--update-baseline")
    code, out, _ = check("naive", "--dtype float16,float32")
    assert code == 1 and "k.py:f float32 value: unstable, and not in the baseline" in out
    assert check("naive", "k.py:f other.py:f --baseline b.json --dtype float16")[0] == 2
    write_kernels("other.py", f=SOFTPLUS["naive"])
    assert check("naive", "other.py:f --baseline b.json --dtype float16 --samples 64")[0] == 1


@pytest.mark.parametrize("seed", range(3))
def test_recorded_inputs_are_replayed_whatever_the_seed(check, seed):
    """One sample finds neither needle."""
    needles = "np.where((x == 77) | (x == {}), x * 1000 / 1000, x)"
    entry = {"verdict": "unstable", "witnesses": [{"x": "77"}], "stable_at": [{"x": "333"}]}
    study = {"seed": 0, "samples": 1, "rows": {"k.py:f float16 value": entry}}
    FILE.write_text(json.dumps({"baseline_format": 1, "studies": {"k.py:f": study}}))
    flags = f"--samples 1 --seed {seed} --json"
    assert rulings(check(needles.format(77), flags)[1])[0]["status"] == "known"
    code, out, _ = check(needles.format(333), flags)
    assert (code, rulings(out)[0]["row"]["witness"]["inputs"]) == (1, {"x": 333})


@pytest.mark.parametrize("seed", range(3))
def test_inputs_that_pass_by_luck_are_not_recorded(check, seed):
    """This variance is right on most constant rows, and far from 0 on the others."""
    flags = f"--dtype float32 --shape x=6 --range x=1e3:1e4 --no-grad --seed {seed}"
    check("np.sum(x * x / 6) - np.sum(x / 6) ** 2", f"{flags} --update-baseline")
    assert check("np.mean(x * x) - np.mean(x) ** 2", flags)[0] == 0
    assert check("np.mean((x + 1e6) ** 2) - np.mean(x + 1e6) ** 2", flags)[0] == 1


def test_an_excess_of_ulps_is_known_until_it_doubles(check):
    # Against x itself, at 1: each 2^-10 is an ulp.
    flags = "--at x=1 --reference r.py:f --max-ulp 1 --no-grad"
    write_kernels("r.py", f="x * 1")
    assert check("x + 3 / 1024", f"{flags} --update-baseline")[0] == 0
    assert [check(f"x + {n} / 1024", flags)[0] for n in (3, 5, 6)] == [0, 0, 1]


def test_a_row_that_is_no_longer_measured_is_undecided(check):
    check("x + x, x * 3", "--update-baseline")
    code, out, _ = check("x + x")
    assert code == 3 and "value 1: in the baseline, but no longer measured" in out
    assert [check("x + x", flags)[0] for flags in ("--update-baseline", "")] == [0, 0]


def test_rows_that_flags_leave_out_are_neither_missed_nor_dropped(check):
    check("x + x", "--update-baseline --grad --dtype float16,float32")
    rows = recorded_rows()
    assert len(rows) == 4
    for flags in ("--no-grad", "--no-grad --update-baseline", "--update-baseline"):
        assert (check("x + x", flags)[0], recorded_rows()) == (0, rows)


def test_a_baseline_never_excuses_what_cannot_be_judged(check):
    check("naive", "--update-baseline")
    rows = recorded_rows()
    assert [check("undefined", flags)[0] for flags in ("", "--update-baseline", "")] == [1, 3, 1]
    assert check("missing(x)", "--update-baseline")[0] == 2
    assert recorded_rows() == rows


def test_a_baseline_works_from_any_folder(check, tmp_path, monkeypatch):
    check("naive", "--update-baseline")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    code, out, _ = check("good", "../stablab.toml --json")
    assert (code, rulings(out)[0]["status"]) == (0, "known")


@pytest.mark.parametrize("flags", ["", "--update-baseline"])
@pytest.mark.parametrize(
    "content, message",
    [
        ('{"baseline_format": 3, "studies": []}', "newer stablab"),
        ('{"baseline_format":1,"studies":{"s":{"seed":0,"samples":0,"rows":{}}}}', "samples"),
        ('{"schema": 1}', "not a stablab baseline"),
        ("<<<<<<< HEAD\n{}", "not a stablab baseline"),
    ],
)
def test_a_newer_or_broken_file_is_refused_and_left_alone(check, content, message, flags):
    FILE.write_text(content)
    code, _, err = check("good", flags)
    assert (code, FILE.read_text()) == (2, content) and message in err


def test_a_regression_outside_a_narrower_range_is_not_replayed(check):
    check("naive", "--update-baseline --no-grad")
    code, out, _ = check("earlier", "--range x=-5:5 --no-grad --json")
    assert (code, rulings(out)[0]["status"]) == (0, "improved")
    assert "no longer fit" in json.loads(out)["notes"][0]


def test_a_missed_witness_is_no_improvement_and_a_lucky_seed_no_regression(check):
    def needle(flags):
        body = "np.where(x == 77, x * 1000 / 1000, x)"
        return rulings(check(body, f"--no-grad --range x=76:78 --json {flags}")[1])

    blind = next(
        flags
        for flags in (f"--samples 1 --seed {seed}" for seed in range(30))
        if not needle(f"{flags} --update-baseline")
    )
    assert needle("--samples 512")[0]["status"] == "warning"
    needle("--samples 512 --update-baseline")
    assert needle(f"{blind} --update-baseline")[0]["status"] == "known"
    assert recorded_rows()["k.py:f float16 value"]["witnesses"] == [{"x": "77"}]


@pytest.mark.parametrize("inputs", ["--data x=rows.npy", "--shape x=300 --samples 64"])
def test_long_inputs_keep_a_baseline_small(check, inputs):
    rows = np.random.default_rng(0).normal(size=(24, 300)) * np.linspace(0.1, 6, 24)[:, None]
    np.save("rows.npy", rows)
    softmax, flags = "np.exp(x) * {0} / np.sum(np.exp(x) * {0})", f"{inputs} --no-grad --json"
    check(softmax.format(1), f"{flags} --update-baseline")
    assert FILE.stat().st_size < 2500
    found = [rulings(check(softmax.format(factor), flags)[1])[0]["status"] for factor in (1, 256)]
    assert found == ["known", "failed"]


def test_a_failure_that_needs_a_long_row_is_recorded_and_replayed(check):
    """A running sum of ones stalls at 256 in bfloat16. Eight samples hold no long row."""
    flags = "--dtype bfloat16 --range x=1:1 --no-grad --json"
    check("np.cumsum(x)[-1]", f"{flags} --samples 200 --update-baseline")
    (witness,) = recorded_rows()["k.py:f bfloat16 value"]["witnesses"]
    assert int(witness["row length"]) > 256
    for body, status in (("np.cumsum(x)[-1]", "known"), ("x[0] * len(x)", "improved")):
        assert rulings(check(body, f"{flags} --samples 8")[1])[0]["status"] == status


def test_keys_from_a_later_release_are_ignored_and_permissions_kept(check):
    document = json.loads((TESTS / "baseline_format_1.json").read_text())
    document["studies"]["k.py:f"]["rows"]["k.py:f float16 value"]["new"] = 1
    FILE.write_text(json.dumps(document))
    FILE.chmod(0o600)
    assert [check("earlier", flags)[0] for flags in ("", "--update-baseline")] == [1, 0]
    assert FILE.stat().st_mode & 0o777 == 0o600


def test_a_limit_that_was_kept_at_the_update_is_not_lifted(check):
    flags = "--at x=1 --reference r.py:f --no-grad --max-ulp"
    write_kernels("r.py", f="x * 1")
    for limit in (4, 1):  # kept then; or exceeded, but raised since
        check("x + 3 / 1024", f"{flags} {limit} --update-baseline")
        assert [check(f"x + {n} / 1024", f"{flags} 4")[0] for n in (4, 5)] == [0, 1]


def test_every_value_of_a_varied_setting_is_guarded(check):
    """The first overflows from 11.1 when k is 1, the second from 2.8; neither when k is 0.1."""

    def checked(body, flags=""):
        Path("v.py").write_text(
            f"import numpy as np\ndef f(x, k=1): return np.log1p(np.exp({body}))"
        )
        study = "v.py:f --dtype float16 --samples 256 --vary k=0.1,1 --range x=0:20 --no-grad"
        return check("x", f"{study} --baseline b.json {flags}")[0]

    checked("x * k", "--update-baseline")
    (row,) = json.loads(FILE.read_text())["studies"]["v.py:f"]["rows"].values()
    assert row["witnesses"][0]["set k"] == "1"
    assert [checked(body) for body in ("k * x", "4 * x * k * k", "x * max(k, 1)")] == [0, 1, 1]


def test_a_witness_that_has_become_unstable_fails_though_the_sweep_misses_it(check):
    entry = {"verdict": "inaccurate", "witnesses": [{"x": "77"}]}
    study = {"seed": 0, "samples": 1, "rows": {"k.py:f float16 value": entry}}
    FILE.write_text(json.dumps({"baseline_format": 1, "studies": {"k.py:f": study}}))
    code, out, _ = check("np.where(x == 77, x * 1000 / 1000, x)", "--samples 1 --json")
    assert (code, rulings(out)[0]["row"]["witness"]["inputs"]) == (1, {"x": 77})
