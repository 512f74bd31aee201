"""What the gate tells CI systems."""

import json
import re
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from gate_runs import QUICK, write_kernels
from markdown_it import MarkdownIt

NAMES = [
    "<img src=x onerror=a()> & ]]>",
    "[link](page) ![i](x) **b** `c` a|b \\",
    "100%0A,line=9::x\r\n::warning::\x1b[2J\x00 [/red] \uffff",
]
COMMENT = "# ``` </failure> <script> 5%0A [/bold]"


@pytest.mark.parametrize("name", NAMES)
def test_names_and_source_stay_text(run, monkeypatch, name):
    write_kernels("a,b.py", f=f"np.log1p(np.exp(x))  {COMMENT}")
    Path("s.toml").write_text(f'[[study]]\nname = {json.dumps(name)}\ntarget = "a,b.py:f"')
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    code, out, _ = run("check s.toml --dtype float16 --at x=12 --junit j.xml --markdown m.md")
    assert code == 1 and COMMENT in out and not {"\x1b", "\0", "\r"} & set(out)

    (command,) = (line for line in out.splitlines() if line.lstrip().startswith("::"))
    properties, _, message = command.removeprefix("::error ").partition("::")
    found = {k: unquote(v) for k, v in (item.split("=", 1) for item in properties.split(","))}
    assert (found["file"], found["line"]) == ("a,b.py", "3")
    assert found["title"].startswith(f"stablab: {name[:12]}") and COMMENT in unquote(message)

    suite = ElementTree.parse("j.xml").find("testsuite")
    assert suite.get("name").startswith(name[:12]) and COMMENT in suite.find(".//failure").text

    blocks = MarkdownIt().enable("table").parse(Path("m.md").read_text(encoding="utf-8"))
    inline = [part for block in blocks for part in block.children or ()]
    assert {part.type for part in inline} == {"text"}
    assert sum(part.content.startswith(name[:12]) for part in inline) == 3
    assert [COMMENT in block.content for block in blocks if block.type == "fence"] == [True]


def test_junit_counts_what_was_not_judged_as_errors(run):
    targets = "k.py:good k.py:naive k.py:undefined k.py:absent"
    _, out, _ = run(f"check {targets} {QUICK} --no-grad --junit reports/j.xml --markdown m.md")
    root = ElementTree.parse("reports/j.xml").getroot()
    counts = ["".join(x.get(k) for k in ("tests", "failures", "errors")) for x in (root, *root)]
    assert counts == ["412", "100", "110", "101", "101"]
    assert "1 study failed, 1 could not be run, 1 could not be judged, 1 passed." in out
    assert Path("m.md").read_text().startswith("## Numerical stability: error")
    assert "::error" not in out


def test_annotations_start_at_the_workspace_and_leave_json_alone(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    _, out, err = run("check k.py:naive --dtype float16 --at x=12 --json")
    assert json.loads(out)["gate"]["status"] == "failed"
    assert f",file={tmp_path.name}/k.py,line=9::" in err


def test_a_gate_has_colour_only_on_a_terminal_without_no_color(run, monkeypatch):
    def colours():
        out = run("check k.py:naive --dtype float16 --at x=12")[1]
        return re.findall(r"\x1b\[(?:\d+;)*3\d", out)

    assert not colours()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert colours()
    monkeypatch.setenv("NO_COLOR", "1")
    assert not colours()


def test_long_reasons_wrap_at_the_terminals_width(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    out = run("check k.py:good --at x=1e6 --dtype float16,float32")[1]
    assert "leave it out with --dtype" in " ".join(out.split())
    assert max(map(len, out.splitlines())) <= 80
