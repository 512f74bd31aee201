"""A baseline guards every input that passed, and the gate excuses no NaN in silence."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checks import FAULTS, TESTS
from gate_runs import rulings, runner, write_kernels

from stablab.gate.checking import Gate
from stablab.isolation import Isolation
from stablab.report.files import load_any
from stablab.studyfile import SavedStudy

STUDY = "check k.py:f --baseline b.json"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    shutil.copytree(FAULTS, tmp_path, dirs_exist_ok=True)
    return runner(tmp_path, monkeypatch, capfd)


def become(function):
    """Make k.py:f a function of the samples, such as "guarded.py:acos", or an expression."""
    file, colon, name = function.partition(".py:")
    if colon:
        Path("k.py").write_text(Path(f"{file}.py").read_text() + f"\nf = {name}\n")
    else:
        write_kernels(f=function)


def edited(run, before, after, flags="--dtype float32 --samples 256", later=""):
    become(before)
    assert run(f"{STUDY} {flags} --update-baseline")[0] == 0
    assert run(f"{STUDY} {flags}")[0] == 0
    become(after)
    return run(f"{STUDY} {flags} {later}")


@pytest.mark.parametrize("name", ["entropy", "acos", "root", "sinc", "softplus"])
def test_dropping_a_guard_fails(run, name):
    outputs = "--junit j.xml --markdown m.md"
    code, out, _ = edited(run, f"guarded.py:{name}", f"unguarded.py:{name}", later=outputs)
    assert code == 1 and "computed nan" in out
    assert "<failure" in Path("j.xml").read_text() and "failed" in Path("m.md").read_text()


@pytest.mark.parametrize(
    "before, after, words",
    [
        ("np.log(np.abs(x) + 1e-3)", "np.log(np.abs(x))", "log(0) gives -inf"),
        ("1 / (x * x + 0.5)", "1 / (x * x)", "infinite at an input that passed"),
        ("np.exp(np.clip(x, -8, 8))", "np.exp(x)", "OUT OF RANGE"),
        ("np.abs(x)", "np.where(x < -5, np.nan, np.abs(x))", "NaN at an input that passed"),
        ("np.sign(x - 3.3)", "np.sign(x - 3.3) * (x - 2.5) / np.abs(x - 2.5)", "unlike the base"),
    ],
)
def test_a_finite_result_that_is_lost_fails(run, before, after, words):
    code, out, _ = edited(run, before, after)
    assert code == 1 and words in " ".join(out.split())


def test_a_new_raise_fails_unless_it_is_assumed_away(run):
    Path("strict.py").write_text(
        "import numpy as np\ndef root(x):\n"
        "    if np.any(x < 0): raise ValueError('negative')\n    return np.sqrt(x)\n"
    )
    code, out, _ = edited(run, "guarded.py:root", "strict.py:root")
    assert code == 1 and "raises at an input that passed" in " ".join(out.split())
    assert run(f"{STUDY} --dtype float32 --samples 256 --assume 'x >= 0'")[0] == 0


def test_a_programming_error_is_never_known(run):
    become("unguarded.py:softplus")
    flags = "--dtype float32 --samples 64"
    assert [run(f"{STUDY} {flags} {more}")[0] for more in ("--update-baseline", "")] == [1, 1]
    assert run(f"compare k.py:f k.py:softplus --fail-if-worse --no-plot {flags}")[0] == 1


@pytest.mark.parametrize("target", ["sinc", "entropy --range x=0:1"])
def test_a_singularity_fails_with_no_baseline(run, target):
    code, out, _ = run(f"check unguarded.py:{target} --dtype float32 --samples 64 --json")
    row = rulings(out)[0]["row"]
    assert (code, row["verdict"], row["kinds"][0]) == (1, "unstable", "singularity")
    assert row["witness"]["inputs"] == {"x": 0}


def test_undefined_points_fail_where_stated_until_assumed_away_or_recorded(run):
    check = "check unguarded.py:acos --dtype float32 --samples 256"
    stated = f"{check} --range x=-2:2"
    code, out, _ = run(stated)
    assert code == 1 and "--assume" in out
    assert [run(check)[0], run(f"{stated} --assume 'abs(x) <= 1'")[0]] == [0, 0]
    run(f"{check} --baseline b.json --update-baseline")
    steps = ("", "--update-baseline", "")
    assert [run(f"{stated} --baseline b.json {step}")[0] for step in steps] == [1, 0, 0]


def test_every_kind_of_output_shows_the_share(run, monkeypatch):
    Path("x.csv").write_text("x\n0.5\n-0.25\n2.5\n0.75\n")
    flags, share = "--dtype float32 --data x=x.csv", "ndefined at 25% of inputs"
    for command in ("sweep", "hunt --budget 1", "explain --budget 1", "fix --budget 1"):
        assert share in run(f"{command} unguarded.py:acos {flags}")[1], command
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    out = run(f"check unguarded.py:acos {flags} --junit j.xml --markdown m.md")[1]
    assert (
        share in out.partition("::error")[0]
        and share.replace("%", "%25") in out.partition("::error")[2]
    )
    Path("s.toml").write_text(
        '[[study]]\ntarget = "unguarded.py:acos"\ndtype = "f32"\ndata = {x = "x.csv"}\n'
    )
    run("run s.toml --out all --no-plot")
    run("report all")
    assert all(share in Path(name).read_text() for name in ("j.xml", "m.md", "all/index.html"))
    assert "25% undefined" in Path("all/README.md").read_text()


def test_a_known_failure_is_guarded_at_every_input_that_passed(run):
    code, out, _ = edited(
        run, "softplus.py:naive", "softplus.py:naive_with_hole", "--dtype float16", "--json"
    )
    assert code == 1 and 2 < rulings(out)[0]["row"]["witness"]["inputs"]["x"] < 3


@pytest.mark.parametrize("before", ["guarded.py:softplus", "np.logaddexp(x, 0) * x / x"])
def test_more_samples_do_not_turn_a_failure_of_changed_code_into_a_warning(run, before):
    window = "softplus.py:sound_with_window"
    assert edited(run, before, window, later="--samples 100000")[0] == 1


def test_more_samples_do_not_turn_unchanged_code_red(run):
    window = "softplus.py:sound_with_window"
    code, out, _ = edited(run, window, window, later="--samples 100000")
    assert code == 0 and "older fault" in " ".join(out.split())
    source = Path("k.py").read_text()
    renamed = source.replace("y = np", "# sound\n    out = np").replace("* y, y", "* out, out")
    Path("k.py").write_text(renamed)
    assert renamed != source and run(f"{STUDY} --dtype float32 --samples 100000")[0] == 0


def test_a_renamed_argument_keeps_its_rows(run):
    flags = "--dtype float16 --samples 256 --grad"
    become("softplus.py:naive")
    run(f"{STUDY} {flags} --range x=-20:20 --update-baseline")
    for power, code in ((1, 0), (2, 1)):
        body = f"np.log1p(np.exp(logits * {power}) ** (1 / {power}))"
        Path("k.py").write_text(f"import numpy as np\ndef f(logits):\n    return {body}\n")
        assert run(f"{STUDY} {flags} --range logits=-20:20")[0] == code


def test_a_new_cast_to_float32_is_worse_in_float64(run):
    cast = "np.tanh(x.astype(np.float32)).astype(x.dtype)"
    code, out, _ = edited(run, "np.tanh(x)", cast, "--dtype float64 --samples 64")
    assert code == 1 and "computes in float32" in " ".join(out.split())
    write_kernels(old="np.tanh(x)", new=cast)
    compare = "compare k.py:old k.py:new --fail-if-worse --dtype float64 --samples 64 --no-plot"
    assert run(compare)[0] == 1


def test_changed_data_and_changed_code_together_are_not_green(run):
    flags = "--dtype float16 --data x=x.csv"
    Path("x.csv").write_text("x\n1.5\n12.5\n")
    become("softplus.py:naive")
    run(f"{STUDY} {flags} --update-baseline")
    Path("x.csv").write_text("x\n2.5\n12.5\n")
    assert run(f"{STUDY} {flags}")[0] == 0
    become("softplus.py:naive_with_hole")
    assert run(f"{STUDY} {flags}")[0] in (1, 3)


@pytest.mark.parametrize(
    "flags",
    [
        "--exhaustive --range x=1:30",
        "--vary length=4,16",
        "--vary k=0.5,3",
        "--assume 'x < 15' --range x=full",
        "--shape x=scalar",
        "--inputs k.py:draw",
        "--reference k.py:f --set k=2 --grad --range x=0:10",
    ],
)
def test_a_baselines_inputs_are_drawn_again_for_changed_code(run, flags):
    def write(body):
        total = ".sum()" if "length" in flags else ""
        Path("k.py").write_text(
            f"import numpy as np\ndef f(x, k=1): return ({body}){total}\n"
            "def draw(rng): return {'x': rng.normal(size=3) * 8}"
        )

    flags = f"{STUDY} --dtype float16 {flags}" + " --samples 64" * ("exhaustive" not in flags)
    write("np.log1p(np.exp(k * x))")
    run(f"{flags} --update-baseline")
    write("np.log1p(np.exp(k * np.minimum(x, 60000)))")
    code, out, _ = run(f"{flags} --json")
    assert code == 0 and not any("replayed" in note for note in json.loads(out)["notes"])
    write("np.log1p(np.exp(k * x) * 1024 / 1024)")
    assert run(flags)[0] == 1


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


def test_updates_that_overlap_keep_both(run):
    def gate(target, dtype):
        options, controls = {"dtype": dtype, "samples": 16}, {"baseline": Path("b.json")}
        return Gate([SavedStudy(target, (target,), options, controls)], update=True)

    gates = [gate("k.py:good", "f16"), gate("k.py:good", "f32"), gate("k.py:naive", "f16")]
    for each in gates:
        each.judge(each.studies[0], Isolation(), "check")
    for each in gates:
        each.save()
    studies = json.loads(Path("b.json").read_text())["studies"]
    assert {name: len(x["rows"]) for name, x in studies.items()} == {
        "k.py:good": 2,
        "k.py:naive": 1,
    }


def test_writers_in_several_processes_lose_nothing(tmp_path):
    script = (
        "import sys, pathlib; from stablab.gate import baseline as b\n"
        "for n in range(25):\n"
        "    study = {f'{sys.argv[1]} {n}': b.Update(b.Recorded({}), [])}\n"
        "    b.update(pathlib.Path('b.json'), study)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, x], cwd=tmp_path) for x in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(json.loads((tmp_path / "b.json").read_text())["studies"]) == 75


def test_damaged_outcomes_are_an_error(run):
    edited(run, "np.tanh(x)", "np.tanh(x)")
    Path("b.json").write_text(Path("b.json").read_text().replace('"outcomes": "', '"outcomes": "A'))
    code, _, err = run(f"{STUDY} --dtype float32 --samples 256")
    assert code == 2 and "damaged" in err


def test_format_1_guards_its_inputs_against_nan_and_survives_an_update_of_others(run):
    shutil.copy(TESTS / "baseline_format_1.json", "b.json")
    flags = "--dtype float16 --samples 128"
    assert run(f"check k.py:good --baseline b.json {flags} --update-baseline")[0] == 0
    become("np.log1p(np.exp(x))")
    assert run(f"{STUDY} {flags}")[0] == 0
    become("np.log1p(np.exp(x)) + 0 * np.sqrt(x + 1)")
    code, out, _ = run(f"{STUDY} {flags} --json")
    assert code == 1 and rulings(out)[0]["row"]["witness"]["computed"] == ["nan"]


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
        for key in stored.keys() - {"gate"}:
            assert_holds(opened[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored


def test_an_element_that_overflowed_in_format_1_is_no_regression(run):
    entry = {"verdict": "unstable", "stable_at": [{"x": "[300,300]"}]}
    study = {"seed": 0, "samples": 1, "rows": {"k.py:f float16 value": entry}}
    Path("b.json").write_text(json.dumps({"baseline_format": 1, "studies": {"k.py:f": study}}))
    become("np.cumprod(x)")
    assert run(f"{STUDY} --dtype float16 --samples 1 --at x=[300,300]")[0] == 0


def test_a_reordering_that_flushes_other_steps_is_not_worse(run):
    pytest.importorskip("jax")

    def check(body, flags=""):
        Path("k.py").write_text(f"import jax.numpy as jnp\ndef f(x): return {body}")
        return run(f"{STUDY} --dtype float32 --range x=1e-37:1e-30 --samples 64 --no-grad {flags}")[
            0
        ]

    check("jnp.multiply(x, 64) / 64", "--update-baseline")
    assert [check(f"jnp.divide(x, {n}) * {n}") for n in (64, 2.0**24)] == [0, 1]


def test_a_mask_that_is_all_off_meets_zeros(run):
    def check(body, flags=""):
        Path("k.py").write_text(f"def f(p, on): return {body}")
        study = "--dtype float32 --range p=0:1 --integer on --range on=0:1 --samples 64 --no-grad"
        return run(f"{STUDY} {study} {flags}")[0]

    check("1 / (p.sum() + on.sum() + 1e-30)", "--update-baseline")
    assert check("1 / (p.sum() + on.sum())") == 1
