"""stablab replaces and deletes only the files that it wrote."""

import os
import shutil
from pathlib import Path

import pytest
from checks import TESTS
from gate_runs import runner
from markdown_it import MarkdownIt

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
