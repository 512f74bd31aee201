"""The manual's commands and code run and print what it says, and it names all that is public.

A `console` block is run, and must print its lines in order; "…" stands for lines left out. A `sh`
block names files of the reader's or takes minutes, so it only goes through the real parser.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from checks import ROOT, row_of
from typer.main import get_command

import stablab
from stablab.cli import main
from stablab.cli.app import app
from stablab.inputs.kinds import KINDS
from stablab.ops import CATALOGUE
from stablab.recipes import RECIPES
from stablab.results import result, rows

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = get_command(app).commands
WORD_LIMIT = 19_000

# The pages with console blocks, by the folder of examples/ that they run in.
SESSIONS = {
    "training": ["README.md", "docs/scan.md"],
    "kernels": ["docs/kernels.md"],
    "ci": ["docs/ci.md"],
    "audit": ["docs/audit.md"],
    ".": ["docs/study.md"],
}
# Each takes over 10 s, so they are run only with STABLAB_SLOW_DOCS=1.
SLOW = ("stablab fix trainlib.", "stablab compare kernels.py:attention")


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def session(page):
    """Each command of a page's console blocks, with the lines shown under it."""
    text = "".join(blocks(page, "console")).replace("\\\n", "")
    found = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", text, re.M)
    return [(command, [x for x in shown.splitlines() if x != "…"]) for command, shown in found]


def run(*words):
    if words[0] == "record":  # the recorded program takes the place of its process
        return subprocess.run([sys.executable, "-m", "stablab", *words], check=False).returncode
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code


def steady(line):
    """A line without a recorded call's value: a busy machine records other calls."""
    return re.sub(r"exact \S+ on your recorded", "exact, on your recorded", line)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def undocumented(names):
    """Those of `names` that are no whole word of the reference's code spans."""
    spans = " ".join(re.findall(r"`([^`]+)`", prose(DOCS / "reference.md")))
    return sorted(set(names) - set(re.findall(r"[\w-]+", spans)))


@pytest.mark.parametrize("folder", SESSIONS)
def test_the_commands_print_the_lines_shown(folder, tmp_path, monkeypatch, capfd):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path / "examples" / folder)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / "cache"))
    steps = [step for page in SESSIONS[folder] for step in session(page)]
    if not os.environ.get("STABLAB_SLOW_DOCS"):
        steps = [step for step in steps if not step[0].startswith(SLOW)]
        if not steps:
            pytest.skip("needs STABLAB_SLOW_DOCS=1")
    outputs = {}
    for command, shown in steps:
        if command not in outputs:
            code = run(*shlex.split(command, comments=True)[1:])
            outputs[command] = capfd.readouterr()
            assert code == command.endswith("# exits 1"), outputs[command]
        printed = map(steady, outputs[command].out.splitlines())
        for line in map(steady, shown):
            assert line in printed, f"{line!r} is not in\n{outputs[command].out}"


def test_every_console_block_is_run():
    listed = {ROOT / page for pages in SESSIONS.values() for page in pages}
    assert {page for page in PAGES if session(page)} == listed


def test_the_parser_takes_every_command():
    text = "".join(x for page in PAGES for x in blocks(page, "(?:sh|console|yaml)"))
    start = r"^(?:\$ |\w+=\w+ |.*bin/| *- (?:run: )?)?stablab "
    commands = re.findall(start + "(.*)", text.replace("\\\n", ""), re.M)
    assert len(commands) > 30
    for command in commands:
        name, *words = shlex.split(command, comments=True)
        COMMANDS[name].make_context(name, words)


def test_the_study_file_is_read(tmp_path, monkeypatch):
    (text,) = blocks("docs/ci.md", "toml")
    shutil.copytree(ROOT / "examples" / "ci", tmp_path, dirs_exist_ok=True)
    (tmp_path / "stablab.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    assert run("run", "--samples", "32", "--no-plot") == 0
    (study,) = tomllib.loads(text)["study"]
    assert (tmp_path / "stablab-results" / study["name"] / "result.json").exists()


def test_python_prints_what_its_comments_say(capsys):
    source = "".join(blocks("docs/study.md", "python"))
    exec(compile(source, "study.md", "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*  # (.*)", source, re.M)


def test_the_pytest_example_passes():
    names = {}
    exec(compile(blocks("docs/ci.md", "python")[0], "ci.md", "exec"), names)
    names["test_softplus"]()


def test_a_new_op_is_one_entry(monkeypatch):
    names = {}
    exec(compile(blocks("docs/how-it-works.md", "python")[0], "versine.py", "exec"), names)
    monkeypatch.setitem(CATALOGUE, "versine", names["VERSINE"])
    found = stablab.sweep("versine", dtype="float32", samples=300)
    assert row_of(found, target="versine:naive").verdict == "unstable"
    assert row_of(found, target="versine:stable").verdict == "stable"


def test_the_reference_has_every_command_and_flag_and_no_other():
    options = [x for command in [get_command(app), *COMMANDS.values()] for x in command.params]
    spelt = {flag for x in options for flag in (*x.opts, *x.secondary_opts)}
    flags = {flag for flag in spelt if flag.startswith("--")} | {"--help"}
    assert undocumented([*COMMANDS, *flags]) == []
    assert set(re.findall(r"--[a-z][\w-]*", prose(DOCS / "reference.md"))) <= flags


def test_the_reference_has_every_public_name_and_key():
    documents = [result.Result, result.Curves, result.Fix, result.Offer, result.NoFix]
    documents += [result.ArgumentInfo, result.SettingInfo, result.Skipped]
    documents += [rows.Row, rows.Witness, rows.Blame, rows.Step]
    keys = [key for document in documents for key in document.__struct_encode_fields__]
    assert undocumented([*stablab.__all__, *keys, *KINDS, *rows.REACHES, *rows.VERDICTS]) == []
    assert [name for name in RECIPES if f"`{name}`" not in prose(DOCS / "audit.md")] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_code_names_only_pages_that_exist():
    files = [x for folder in ("stablab", "examples") for x in (ROOT / folder).rglob("*.*")]
    texts = [x.read_text(encoding="utf-8") for x in files if x.suffix in (".py", ".md", ".html")]
    named = {name for text in texts for name in re.findall(r"docs/([\w-]+\.md)", text)}
    assert named and named <= {page.name for page in PAGES}


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) < WORD_LIMIT


def test_every_op_has_findings_an_experiment_and_a_gate():
    findings = (DOCS / "findings.md").read_text(encoding="utf-8")
    experiments = "".join(file.read_text() for file in (ROOT / "experiments").glob("*.toml"))
    for op in CATALOGUE:
        assert re.search(rf"\b{op}\b", findings), op
        assert f'target = "{op}"' in experiments
        assert f'target = "{op}"' in (ROOT / "stablab.toml").read_text()
