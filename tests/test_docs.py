"""The docs' commands and code run, and print what the docs say."""

import re
import shlex
import shutil

import pytest
from checks import ROOT, row_of

import stablab
from stablab.cli import main
from stablab.ops import CATALOGUE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_print_the_lines_shown(page, tmp_path, monkeypatch, capfd):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    sessions = re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", "".join(blocks(page, "console")), re.M)
    assert len(sessions) >= 2
    for command, shown in sessions:
        program, *words = shlex.split(command, comments=True)
        if program == "cp":
            shutil.copy(*words)
            continue
        with pytest.raises(SystemExit) as stop:
            main(words)
        assert stop.value.code == command.endswith("# exits 1"), command
        printed = iter(capfd.readouterr().out.splitlines())
        for line in shown.splitlines():
            assert line in printed, (command, line)


def test_the_python_page_prints_what_its_comments_say(capsys):
    source = "".join(blocks("docs/python.md", "python"))
    exec(compile(source, "python.md", "exec"), {})
    printed = capsys.readouterr().out.splitlines()
    assert set(re.findall(r"^print.*  # (.*)", source, re.M)) <= set(printed)


def test_a_new_op_is_one_entry(monkeypatch):
    names = {}
    exec(compile(blocks("docs/architecture.md", "python")[0], "versine.py", "exec"), names)
    monkeypatch.setitem(CATALOGUE, "versine", names["VERSINE"])
    result = stablab.sweep("versine", dtype="float32", samples=300)
    assert row_of(result, target="versine:naive").verdict == "unstable"
    assert row_of(result, target="versine:stable").verdict == "stable"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_op_has_findings_an_experiment_and_a_gate():
    findings = (ROOT / "docs" / "findings.md").read_text()
    experiments = "".join(file.read_text() for file in (ROOT / "experiments").glob("*.toml"))
    for op in CATALOGUE:
        assert f"### {op}\n" in findings
        assert f'target = "{op}"' in experiments
        assert f'target = "{op}"' in (ROOT / "stablab.toml").read_text()
