"""The HTML page, in a real browser where there is one, and the index of a results folder."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from checks import TESTS

from stablab.cli import main
from stablab.report import files

STUDIES = """
dtype = ["float16", "float32"]
samples = 300

[[study]]
target = "softplus"

[[study]]
name = "<script>document.title = 'owned'</script> | *x*"
target = "kernel.py:f"
dtype = "float16"
no_plot = true
"""
KERNEL = (
    "import numpy as np\ndef f(x):\n    return np.log(np.exp(x))  # <img src=x onerror=alert(1)>\n"
)
# Uses the page in a frame as wide as a phone, then leaves what it saw in the title.
VISIT = """<iframe width="375" height="700" src="PAGE"></iframe>
<script>addEventListener("load", async () => {
  const frame = frames[0], page = frame.document, all = (what) => [...page.querySelectorAll(what)];
  const shown = (what) => all(what).filter((part) => part.checkVisibility());
  const seen = {title: page.title, first: page.querySelector(".finding").innerText};
  seen.findings = [shown(".finding").length];
  const moved = new Promise((done) => frame.addEventListener("hashchange", done));
  page.querySelector("nav .textbook").click();
  await moved;
  seen.findings.push(shown(".finding").length);
  all("details").forEach((part) => part.open = true);
  await Promise.all(all("img").map((plot) => {
    plot.loading = "eager";
    return new Promise((done) => plot.complete ? done() : plot.onload = plot.onerror = done);
  }));
  seen.narrowestPlot = Math.min(...all("img").map((plot) => plot.naturalWidth));
  seen.strayImages = all("img:not([src^=data])").length;
  seen.sideways = page.documentElement.scrollWidth - page.documentElement.clientWidth;
  const filter = page.getElementById("filter");
  filter.value = "kernel.py:f overflow";
  filter.dispatchEvent(new Event("input"));
  seen.findings.push(shown(".finding").length);
  document.title = JSON.stringify(seen);
})</script>"""


def stablab(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "studies.toml").write_text(STUDIES)
    (folder / "kernel.py").write_text(KERNEL)
    assert stablab("run", folder / "studies.toml", "--out", folder / "results") == 0
    (folder / "kernel.py").unlink()  # the page needs nothing but the result files
    assert stablab("report", folder / "results") == 0
    return folder / "results"


def test_the_page_is_self_contained_and_keeps_users_text_as_text(results):
    page = (results / "index.html").read_text()
    assert set(re.findall(r'<[^>]* (?:src|href)="(#|data:|[^"]*)', page)) == {"#", "data:"}
    assert all(
        x.select(".picture img") for x in BeautifulSoup(page, "html.parser").select(".finding")
    )
    assert "log(1 + eˣ)" in page
    assert "<img src=x" not in page
    assert "&lt;img src=x" in page


def test_on_a_phone_the_first_finding_is_open_and_nothing_scrolls_sideways(results, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("there is no chromium")
    page = tmp_path / "visit.html"
    stored = TESTS / "released/e7c34a7/results"
    others = [stored / name for name in ("audit", "explain", "fix")]  # tables, steps and a diff
    assert stablab("report", results, *others, "--out", tmp_path) == 0
    page.write_text(VISIT.replace("PAGE", "index.html"))
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags = [
        "headless",
        "dump-dom",
        "allow-file-access-from-files",
        "virtual-time-budget=9000",
        "disable-component-update",
        *quiet.split(),
    ]
    flags += [f"user-data-dir={tmp_path / 'profile'}"] + ["no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert (seen["title"], seen["strayImages"], seen["sideways"]) == ("stablab report", 0, 0)
    assert seen["narrowestPlot"] > 500
    assert seen["findings"] == [3, 5, 1]  # at first, with the textbook forms, and filtered
    assert "x * x" in seen["first"] and "keep_in_float32" in seen["first"]


def test_the_index_links_results_and_plots(results):
    index = (results / "README.md").read_text()
    assert "| naive | **✗** **✗** overflow | **✗** **✗** overflow |" in index
    assert "| stable | ✓ ✓ | ✓ ✓ |" in index
    assert r"## \<script\>document.title = 'owned'\</script\> \| \*x\*" in index
    lead = index.partition("\n## ")[0]
    assert "**1 finding to act on.**" in lead and "textbook forms: 2." in lead
    assert re.search(
        r"\| plausible \| \[f\].*kernel.py\\:3 \| overflow in float16.*stablab fix", lead
    )
    links = re.findall(r"\]\((.*?)\)", index)
    assert len(links) == 5
    assert all((results / link).is_file() for link in links)


def test_a_readme_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "s.toml").write_text('[[study]]\ntarget = "exp:direct"\ndtype = "f32"\nsamples = 9')
    assert stablab("run", tmp_path / "s.toml", "--out", tmp_path, "--no-plot") == 0
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_folder_without_results_is_an_error(tmp_path, capsys):
    assert stablab("report", tmp_path) == 2
    assert "no result.json" in capsys.readouterr().err


def test_a_target_that_is_skipped_in_one_format_leaves_a_gap(tmp_path):
    targets = "orthogonal:householder", "orthogonal:numpy"  # LAPACK has no float16
    options = "--dtype", "f16,f32", "--samples", 8, "--no-grad", "--out", tmp_path
    assert stablab("compare", *targets, *options) == 0
    assert stablab("report", tmp_path) == 0
    page = BeautifulSoup((tmp_path / "index.html").read_text(), "html.parser")
    assert [bool(cell.text) for cell in page.select(".cell")] == [True, True, False, True]


def test_a_result_of_schema_1_still_opens_whole(tmp_path):
    kept = TESTS / "result_schema_1.json"
    stored = json.loads(kept.read_text())
    stored["results"] = [row | {"certified": True} for row in stored["results"]]  # as all were
    assert files.load(kept).to_dict() == stored
    assert stablab("report", kept, "--out", tmp_path) == 0


@pytest.mark.parametrize(
    "place, value, message",
    [
        ("curves.error.0.row", 99, "row is missing"),
        ("curves.error.0.high", [], "differ in length"),
        ("curves.error.0.nonfinite", [999], "outside the lists"),
        ("results.0.dtype", "float8", "unknown format"),
        ("results.0.witness.index", 99, "outside the lists"),
        ("results.0.witness.exact.0", "1e", "no decimal"),
        ("results.0.witness.inputs.x", "ten", "not numbers"),
    ],
)
def test_a_result_that_contradicts_itself_is_refused(place, value, message, tmp_path, capsys):
    part = document = json.loads((TESTS / "result_schema_1.json").read_text())
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in path:
        part = part[key]
    part[last] = value
    (tmp_path / "result.json").write_text(json.dumps(document))
    assert stablab("report", tmp_path) == 2
    assert message in capsys.readouterr().err


def test_a_page_of_the_users_own_is_left_alone(tmp_path):
    shutil.copy((TESTS / "result_schema_1.json"), tmp_path / "result.json")
    assert [stablab("report", tmp_path) for _ in range(2)] == [0, 0]
    (tmp_path / "index.html").write_text("mine")
    assert (stablab("report", tmp_path), (tmp_path / "index.html").read_text()) == (2, "mine")


def test_the_page_says_when_the_blamed_code_has_changed(tmp_path, monkeypatch):
    def says_so():
        assert stablab("report") == 0
        return "code has changed" in Path("stablab-results/index.html").read_text()

    monkeypatch.chdir(tmp_path)
    Path("kernel.py").write_text(KERNEL)
    assert stablab("sweep", "kernel.py:f", "--dtype=f16", "--samples=32", "--no-plot") == 0
    Path("kernel.py").write_text(f"# moved down\n{KERNEL}")
    assert not says_so()
    Path("kernel.py").write_text("def f(x):\n    return x\n")
    assert says_so()


def test_run_finds_the_default_file_and_writes_where_sweep_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kernel.py").write_text(KERNEL)
    Path("stablab.toml").write_text('[[study]]\ntarget = "kernel.py:f"')
    flags = "--dtype=f16", "--samples=8", "--no-plot"
    assert (stablab("run", *flags), stablab("sweep", "kernel.py:f", *flags)) == (0, 0)
    assert {path.name for path in Path("stablab-results").iterdir()} == {"kernel-f", "README.md"}
    assert stablab("report", "--out", "page.html") == 0 and Path("page.html").is_file()
