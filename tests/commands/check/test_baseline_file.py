"""The baseline file: its formats, its updates, and what a release stored."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checks import TESTS
from gate_runs import CHECK, become, edited, recorded_rows, rulings, runner

from stablab.commands.check.gate import GateRun
from stablab.options.studyfile import SavedStudy
from stablab.parallel.isolation import Isolation
from stablab.report.files import load_any

FILE = Path("b.json")


def write_format_1(entry):
    study = {"seed": 0, "samples": 1, "rows": {"k.py:f float16 value": entry}}
    FILE.write_text(json.dumps({"baseline_format": 1, "studies": {"k.py:f": study}}))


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


def test_format_1_guards_its_inputs_against_nan_and_survives_an_update_of_others(run):
    shutil.copy(TESTS / "baseline_format_1.json", "b.json")
    flags = "--dtype float16 --samples 128"
    assert run(f"check k.py:good --baseline b.json {flags} --update-baseline")[0] == 0
    become("np.log1p(np.exp(x))")
    assert run(f"{CHECK} {flags}")[0] == 0
    become("np.log1p(np.exp(x)) + 0 * np.sqrt(x + 1)")
    code, out, _ = run(f"{CHECK} {flags} --json")
    assert code == 1 and rulings(out)[0]["row"]["witness"]["computed"] == ["nan"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "entry, needle, status",
    [
        ({"verdict": "unstable", "stable_at": [{"x": "333"}]}, 77, "known"),
        ({"verdict": "unstable", "stable_at": [{"x": "333"}]}, 333, "failed"),
        ({"verdict": "inaccurate"}, 77, "failed"),
    ],
)
def test_the_inputs_of_format_1_are_replayed_whatever_the_seed(check, entry, needle, status, seed):
    """One sample finds neither needle."""
    write_format_1({**entry, "witnesses": [{"x": "77"}]})
    body = f"np.where((x == 77) | (x == {needle}), x * 1000 / 1000, x)"
    code, out, _ = check(body, f"--samples 1 --seed {seed} --json")
    found = rulings(out)[0]
    assert (code, found["status"]) == (int(status == "failed"), status)
    assert found["row"]["witness"]["inputs"] == {"x": needle}


def test_an_element_that_overflowed_in_format_1_is_no_regression(check):
    write_format_1({"verdict": "unstable", "stable_at": [{"x": "[300,300]"}]})
    assert check("np.cumprod(x)", "--samples 1 --at x=[300,300]")[0] == 0


def test_a_kept_file_of_format_2_draws_its_inputs_again(run):
    """If this fails, a change to the input families has cut every user's baseline loose."""
    shutil.copy(TESTS / "baseline_format_2.json", "b.json")
    shutil.copy(TESTS / "baseline_format_2.toml", "stablab.toml")
    code, out, _ = run("check --json")
    assert code == 0 and not any("replayed" in note for note in json.loads(out)["notes"])


@pytest.mark.parametrize("release", sorted(x.name for x in (TESTS / "released").iterdir()))
def test_what_a_release_stored_still_opens(release, tmp_path, monkeypatch, capfd):
    shutil.copytree(TESTS / "released" / release, tmp_path, dirs_exist_ok=True)
    run = runner(tmp_path, monkeypatch, capfd)
    assert [run("check")[0], run("report results")[0]] == [0, 0]
    files = sorted(Path("results").glob("*/result.json"))
    page = Path("results/index.html").read_text()
    assert all(name in page for name in ("softplus", "variance", "soft abs", 'id="audit0"'))
    for file in files:
        assert_holds(load_any(file).to_dict(), json.loads(file.read_text()))


def assert_holds(opened, stored):
    """All that was stored is there, beside any newer keys."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(opened[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored


def test_keys_from_a_later_release_are_ignored_and_permissions_kept(check):
    document = json.loads((TESTS / "baseline_format_1.json").read_text())
    document["studies"]["k.py:f"]["rows"]["k.py:f float16 value"]["new"] = 1
    FILE.write_text(json.dumps(document))
    FILE.chmod(0o600)
    assert [check("earlier", flags)[0] for flags in ("", "--update-baseline")] == [1, 0]
    assert FILE.stat().st_mode & 0o777 == 0o600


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


def test_damaged_outcomes_are_an_error(run):
    edited(run, "np.tanh(x)", "np.tanh(x)")
    Path("b.json").write_text(Path("b.json").read_text().replace('"outcomes": "', '"outcomes": "A'))
    code, _, err = run(f"{CHECK} --dtype float32 --samples 256")
    assert code == 2 and "damaged" in err


def test_an_update_repeats_itself_and_locks_an_improvement_in(check):
    assert check("naive", "--update-baseline")[0] == 0
    first = FILE.read_bytes()
    assert (check("naive", "--update-baseline")[0], FILE.read_bytes()) == (0, first)
    check("good", "--update-baseline")
    assert [row["verdict"] for row in recorded_rows().values()] == ["stable"]
    assert check("naive")[0] == 1


def test_updates_that_overlap_keep_both(run):
    def gate(target, dtype):
        options, controls = {"dtype": dtype, "samples": 16}, {"baseline": Path("b.json")}
        return GateRun([SavedStudy(target, (target,), options, controls)], update=True)

    gates = [gate("k.py:good", "f16"), gate("k.py:good", "f32"), gate("k.py:naive", "f16")]
    for each in gates:
        each.check_study(each.studies[0], Isolation(), "check")
    for each in gates:
        each.save()
    studies = json.loads(Path("b.json").read_text())["studies"]
    assert {name: len(x["rows"]) for name, x in studies.items()} == {
        "k.py:good": 2,
        "k.py:naive": 1,
    }


def test_writers_in_several_processes_lose_nothing(tmp_path):
    script = (
        "import sys, pathlib; from stablab.commands.check import baseline as b\n"
        "for n in range(25):\n"
        "    study = {f'{sys.argv[1]} {n}': b.Update(b.Recorded({}), [])}\n"
        "    b.update(pathlib.Path('b.json'), study)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, x], cwd=tmp_path) for x in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(json.loads((tmp_path / "b.json").read_text())["studies"]) == 75


def test_a_baseline_works_from_any_folder(check, tmp_path, monkeypatch):
    check("naive", "--update-baseline")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    code, out, _ = check("good", "../stablab.toml --json")
    assert (code, rulings(out)[0]["status"]) == (0, "known")


@pytest.mark.parametrize("inputs", ["--data x=rows.npy", "--shape x=300 --samples 64"])
def test_long_inputs_keep_a_baseline_small(check, inputs):
    rows = np.random.default_rng(0).normal(size=(24, 300)) * np.linspace(0.1, 6, 24)[:, None]
    np.save("rows.npy", rows)
    softmax, flags = "np.exp(x) * {0} / np.sum(np.exp(x) * {0})", f"{inputs} --no-grad --json"
    check(softmax.format(1), f"{flags} --update-baseline")
    assert FILE.stat().st_size < 2500
    found = [rulings(check(softmax.format(factor), flags)[1])[0]["status"] for factor in (1, 256)]
    assert found == ["known", "failed"]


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


def test_rows_that_are_gone_are_named(run):
    def studies(dtype, *names):
        tables = "".join(f'[[study]]\nname = "{x}"\ntarget = "guarded.py:{x}"\n' for x in names)
        head = f'baseline = "b.json"\nsamples = 16\ndtype = "{dtype}"\n'
        Path("stablab.toml").write_text(head + tables)

    studies("float32", "root", "acos")
    run("check --update-baseline")
    studies("float16", "root")
    code, out, err = run("check --json --junit j.xml --markdown m.md")
    gone = {name: [f"guarded.py:{name} float32 value"] for name in ("root", "acos")}
    assert (code, json.loads(out)["gate"]["unchecked"]) == (0, gone)
    for text in (err, Path("j.xml").read_text(), Path("m.md").read_text().replace("\\", "")):
        assert all(rows[0] in " ".join(text.split()) for rows in gone.values())


def test_a_relative_error_that_no_format_has_is_refused(check):
    check("good", "--update-baseline")
    damaged = re.sub(r'(?<="relative_error": )[^,]+', "5e-324", Path("b.json").read_text())
    Path("b.json").write_text(damaged)
    code, _, error = check("good")
    assert code == 2 and "relative_error" in error
