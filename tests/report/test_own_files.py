"""stablab replaces and deletes only the files that it wrote."""

import io
import os
import shutil
from pathlib import Path

import pytest
from checks import TESTS
from gate_runs import runner
from markdown_it import MarkdownIt
from PIL import Image

import stablab
from stablab.report import files

EARLIER = TESTS / "earlier_outputs"  # written by release 0.1.0
QUICK = "--dtype float16 --samples 8 --no-grad --range x=0:1"
LOADS = "open('loaded', 'w').close()\ndef f(x):\n    return x / 2\n"
GATES = ["check loads.py:f", "compare loads.py:f k.py:good --fail-if-worse --no-plot"]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    (tmp_path / "loads.py").write_text(LOADS)
    return runner(tmp_path, monkeypatch, capfd)


def assert_refused_early(run, command, file, content=b"mine"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(content)
    code, _, err = run(command)
    assert (code, Path(file).read_bytes(), Path("loaded").exists()) == (2, content, False)
    assert f"{file} is not " in err


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "flag, content",
    [
        ("--junit", b"[[study]]\ntarget = 'exp'\n"),
        ("--junit", b'<?xml version="1.0"?><testsuites name="pytest tests"></testsuites>'),
        ("--markdown", LOADS.encode()),
        ("--markdown", b"## Numerical stability: notes\n\nMy own.\n"),
        ("--markdown", b"# Mine\n\n" + (EARLIER / "summary.md").read_bytes()),
    ],
    ids=["study", "pytest's", "code", "same heading", "quoted"],
)
def test_a_ci_report_never_replaces_a_users_file(run, gate, flag, content):
    assert_refused_early(run, f"{gate} {QUICK} {flag} mine", "mine", content)


@pytest.mark.parametrize(
    "flags", ["--junit .", "--markdown k.py/m.md", "--junit report --markdown ./report"]
)
def test_a_ci_report_that_cannot_be_written_is_refused_before_any_study(run, flags):
    assert (run(f"check loads.py:f {QUICK} {flags}")[0], Path("loaded").exists()) == (2, False)


@pytest.mark.parametrize("flag, name", [("--junit", "junit.xml"), ("--markdown", "summary.md")])
def test_a_ci_report_replaces_an_earlier_one_or_an_empty_file(run, flag, name):
    shutil.copy(EARLIER / name, "earlier")
    Path("empty").touch()
    for file in ("earlier", "empty"):
        for target in ("k.py:good", "k.py:absent", "k.py:naive --max-ulp 0", "k.py:good_too"):
            run(f"check {target} {QUICK} {flag} {file}")
            text = Path(file).read_text().replace("\\", "")
            assert target.split()[0] in text and "exp:direct" not in text


def test_a_ci_report_goes_into_a_pipe_or_after_the_output(run):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    code, out, _ = run(f"check k.py:good {QUICK} --junit pipe --markdown /dev/stdout")
    assert code == 0 and os.read(reader, 5) == b"<?xml"
    os.close(reader)
    assert 0 < out.index("k.py:good") < out.index("## Numerical stability: passed")


def test_githubs_step_summary_is_appended_to(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    Path("summary").write_text("<p>Built</p>")
    assert [run(f"check k.py:good {QUICK} --markdown summary")[0] for _ in range(2)] == [0, 0]
    page = MarkdownIt().render(Path("summary").read_text())
    assert page.startswith("<p>Built</p>") and page.count("<h2>Numerical stability") == 2


def users_png():
    Image.new("P", (4, 4)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_study(file="s.toml", name="study", target="loads.py:f"):
    keys = "dtype = 'float16'\nsamples = 8\nno_grad = true"
    Path(file).write_text(f"[[study]]\nname = '{name}'\ntarget = '{target}'\n{keys}")


def stored(root="stablab-results"):
    """Each folder's first target."""
    found = Path(root).glob("*/result.json")
    return {file.parent.name: files.load(file).results[0].target for file in found}


@pytest.mark.parametrize(
    "name, content",
    [("result.json", b'{"schema": 1, "results": []}'), ("float16.png", users_png())],
    ids=["result", "plot"],
)
@pytest.mark.parametrize(
    "command, folder",
    [
        (f"sweep loads.py:f {QUICK} --out mine", "mine"),
        (f"sweep loads.py:f {QUICK}", "stablab-results/loads-f"),
        (f"compare loads.py:f exp {QUICK} --out mine", "mine"),
        (f"compare loads.py:f exp {QUICK} --out mine --fail-if-worse", "mine"),
        ("run s.toml --out mine", "mine/study"),
        ("audit loads.py:f --out mine", "mine"),
    ],
)
def test_a_users_file_in_the_way_of_a_result_is_named_first(run, command, folder, name, content):
    write_study()
    assert_refused_early(run, command, f"{folder}/{name}", content)


def test_python_keeps_a_users_result(run):
    Path("result.json").write_text("[1]")
    with pytest.raises(stablab.StablabError, match=r"result\.json is not a stablab result"):
        stablab.sweep("loads.py:f", dtype="float16", samples=8, out=".")
    assert Path("result.json").read_text() == "[1]" and not Path("loaded").exists()


def test_only_stablabs_plots_are_replaced_or_deleted(run):
    earlier = {"result.json": "result.json", "float16.png": "sweep.png", "float64.png": "sweep.png"}
    Path("out").mkdir()
    for name, source in earlier.items():
        shutil.copy(EARLIER / source, f"out/{name}")
    Path("out/float32.png").write_bytes(users_png())
    assert run(f"sweep k.py:good {QUICK} --out out")[0] == 0
    assert sorted(os.listdir("out")) == ["float16.png", "float32.png", "result.json"]
    assert Image.open("out/float16.png").info["Software"] == "stablab"
    assert run("sweep k.py:naive --dtype float32 --samples 8 --out out --no-plot")[0] == 0
    assert sorted(os.listdir("out")) == ["float32.png", "result.json"]
    assert Path("out/float32.png").read_bytes() == users_png()
    assert files.load("out").results[0].target == "k.py:naive"


def test_an_audit_replaces_its_own_files_and_no_other_models(run):
    pytest.importorskip("torch")
    for folder in ("old", "new"):
        Path(folder).mkdir()
        shutil.copy(TESTS / "audit_models.py", f"{folder}/m.py")
    for folder in ("old", "old", "new"):
        assert run(f"audit {folder}/m.py:rmsnorm --dtype float16 --mode cast")[0] == 0
    names = {
        file.parent.name: files.load_any(file).name
        for file in Path("stablab-results").glob("*/result.json")
    }
    assert names == {"audit-m-rmsnorm": "old/m.py:rmsnorm", "audit-m-rmsnorm-2": "new/m.py:rmsnorm"}


def test_targets_whose_folders_have_one_name_keep_a_result_each(run, tmp_path):
    for file in ("old/f.py", "new/f.py", "exp.py"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text("g = direct = lambda x: x / 2")
    whole = f"{tmp_path}/new/f.py:g"
    for target in ("old/f.py:g", "new/f.py:g", "./old/f.py:g", whole):
        assert run(f"sweep {target} {QUICK} --no-plot")[0] == 0
    assert stored() == {"f-g": "./old/f.py:g", "f-g-2": whole}
    shutil.rmtree("stablab-results/f-g")
    run(f"sweep new/f.py:g {QUICK} --no-plot")
    assert stored() == {"f-g-2": "new/f.py:g"}

    shutil.rmtree("stablab-results")
    shutil.copytree(EARLIER, "stablab-results/exp-direct")
    sweeps = [f"sweep {target}" for target in ("exp.py:direct", "exp:direct", "exp")]
    for command in [*sweeps, "compare old/f.py:g new/f.py:g", "compare new/f.py:g old/f.py:g"] * 2:
        assert run(f"{command} {QUICK} --no-plot")[0] == 0
    assert stored() == {
        "exp-direct": "exp:direct",
        "exp-direct-2": "exp.py:direct",
        "exp": "exp:direct",
        "f-g-vs-f-g": "old/f.py:g",
        "f-g-vs-f-g-2": "new/f.py:g",
    }


def test_studies_whose_folders_have_one_name_keep_a_result_each(run):
    write_study("a.toml", "a loss", "k.py:good")
    write_study("b.toml", "a-loss", "k.py:good")
    write_study("c.toml", "a loss", "k.py:good")
    for file in "abcba":
        assert run(f"run {file}.toml --no-plot")[0] == 0
    write_study("c.toml", "a loss", "k.py:naive")  # it is still the same study
    Path("a.toml").rename("moved.toml")
    assert (run("run c.toml --no-plot")[0], run("run moved.toml --no-plot")[0]) == (0, 0)
    assert stored() == {"a-loss": "k.py:good", "a-loss-2": "k.py:good", "a-loss-3": "k.py:naive"}


def test_an_unsigned_plot_is_stablabs_only_beside_the_audit_that_drew_it(run):
    drawn = (EARLIER / "audit.png").read_bytes()  # as any Matplotlib figure of that size begins
    assert_refused_early(run, f"sweep loads.py:f {QUICK} --out mine", "mine/float16.png", drawn)
    shutil.copy(TESTS / "released/e7c34a7/results/audit/result.json", "mine")
    Path("mine/drift.png").write_bytes(drawn)
    assert run(f"sweep k.py:good {QUICK} --out mine --no-plot")[0] == 0
    assert sorted(os.listdir("mine")) == ["drift.png", "result.json"]


def test_fix_answers_where_it_cannot_save_unless_it_was_asked_to(run):
    Path("stablab-results").write_text("mine")
    code, out, err = run(f"fix k.py:good {QUICK}")
    assert code == 0 and "k.py:good" in out and "not saved" in err
    assert run(f"fix k.py:good {QUICK} --out stablab-results/fix")[0] == 2


def test_the_index_links_plots_of_either_type(run):
    write_study(target="k.py:good")
    assert run("run s.toml --plot-format svg")[0] == 0
    assert "(study/float16.svg)" in Path("stablab-results/README.md").read_text()
