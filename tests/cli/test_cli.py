"""The command line, as a user meets it."""

import io
import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from checks import ROOT
from PIL import Image
from typer.main import get_command

from stablab.cli import main
from stablab.cli.app import app
from stablab.evaluation.targets import find_targets

KERNELS = """
import numpy as np

def softplus(x, beta=1.0):
    return np.log(1 + np.exp(beta * x)) / beta  # [bold]not markup[/bold]

def pick(logits, label):
    return -np.log(np.exp(logits) / np.sum(np.exp(logits)))[label]

def raises(x):
    raise KeyError("no such layer")

def untraceable(x):
    return np.linalg.eigvals(np.diag(x))

def product(a, b):
    return a @ b
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("def f(x:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        return (stop.value.code, *capfd.readouterr())

    return run


@pytest.mark.parametrize(
    "command, message",
    [
        ("sweep softmx", "Did you mean 'softmax'?"),
        ("list softmx", "Did you mean 'softmax'?"),
        ("sweep softmx:naive", "Did you mean 'softmax'?"),
        ("sweep softmax:shiftd", "Did you mean 'shifted'?"),
        ("sweep kernels.py:pick --range logit=0:1", "Did you mean 'logits'?"),
        ("sweep softmax --dtype flaot16", "Did you mean 'float16'?"),
        ("sweep softmax --set axes=0", "Did you mean 'axis'?"),
        ("sweep kernels.py:softplus --set bta=2", "Did you mean 'beta'?"),
        ("sweep kernels.py:softpls", "Did you mean 'softplus'?"),
        ("sweep softmax --range x=5:-5", "reversed"),
        ("sweep softmax --range x=5", "LOW:HIGH"),
        ("sweep softmax --range 1:2", "NAME=LOW:HIGH"),
        ("sweep softmax --shape x=4,0", "positive lengths"),
        ("eval softmax --at x=[1,2] --shape x=3", "has shape (2,)"),
        ("eval softmax --at x=[[1,2],[3]]", "equal length"),
        ("eval softmax", "--at x="),
        ("eval softmax --at x=[1,2] --cotangent [1,2,3]", "shape (2,)"),
        (f"eval exp --at x=1 --cotangent {10**400}", "--cotangent must be"),
        (f"sweep clip --vary hi=1,{10**400}", "list of finite numbers"),
        ("sweep kernels.py:pick --integer label --range label=inf:inf", "no integer label"),
        ("eval exp --at x=1e9 --dtype float16", "cannot hold"),
        ("sweep kernels.py:product --shape a=2,3 --shape b=4", "a: (2, 3), b: (4,)"),
        ("sweep softmax --samples 0", "samples must be"),
        ("sweep absent.py:f", "no such file: absent.py"),
        ("sweep kernel.py:softplus", "Did you mean 'kernels.py'?"),
        ("sweep kernels.py::softpls", "Did you mean 'softplus'?"),
        ("sweep planck", "op 'planck'. `stablab list` shows"),
        ("report", "no such file or folder: stablab-results"),
        (f"check exp --baseline {'b' * 300}", "File name too long"),
        ("sweep kernels.py", "name the function"),
        ("sweep softmax --data x=absent.npy", "absent.npy"),
        ("sweep broken.py:f", "SyntaxError"),
        ("sweep kernels.py:raises", "KeyError: 'no such layer' (kernels.py:11)"),
        ("sweep kernels.py:untraceable", "kernels.py:14"),
        ("sweep kernels.py:softplus --reference logsumexp", "returns shapes"),
        ("compare kernels.py:softplus", "two targets"),
        ("compare kernels.py:softplus --fail-if-worse", "two targets"),
        ("sweep softmax --at x=[1,2] --range x=1:2", "both --at and --range"),
        ("sweep softmax --range x=1:2 --range x=1:3", "gives x twice"),
        ("sweep softmax --vary length=4,8 --shape x=4", "nothing else may fix them"),
        ("sweep softmax --inputs kernels.py:raises", "--inputs function raised KeyError"),
        ("sweep softmax --inputs numpy:ndim", "must return a dict"),
        ("eval kernels.py:pick --at logits=[1,2] --at label=0.5 --integer label", "holds integers"),
    ],
)
def test_bad_input_exits_2_with_one_clear_message(run, command, message):
    code, out, err = run(command)
    assert (code, out) == (2, "")
    assert message in err
    assert err.count("error:") == 1
    assert "Traceback" not in err


def test_a_sweep_prints_the_grid_within_80_columns_and_writes_plots(run, tmp_path):
    code, out, _ = run("sweep softplus --samples 500")
    assert code == 0
    assert out.splitlines()[2].split() == ["float16", "bfloat16", "float32", "float64"]
    assert "x ≥ 11.09" in out
    assert max(map(len, out.splitlines())) <= 80
    folder = tmp_path / "stablab-results" / "softplus"
    assert json.loads((folder / "result.json").read_text())["command"] == "sweep"
    pictures = [Image.open(io.BytesIO(file.read_bytes())) for file in folder.glob("*[0-9].png")]
    assert len(pictures) == 4 and (folder / "formats.png").exists()
    for picture in pictures:
        assert (213, 94, 0) in {colour for _, colour in picture.convert("RGB").getcolors()}


def test_users_source_is_shown_as_text_with_the_culprit_marked(run):
    _, out, _ = run("eval kernels.py:softplus --dtype fp16 --at x=12 --no-grad")
    lines = out.splitlines()
    place = next(n for n, line in enumerate(lines) if "[bold]not markup[/bold]" in line)
    marked = [c for c, mark in zip(lines[place], lines[place + 1], strict=False) if mark == "^"]
    assert "".join(marked) == "np.exp(beta * x)"


@pytest.mark.parametrize(
    "options",
    [
        "kernels.py:softplus --set beta=2 --dtype bf16",
        "kernels.py:softplus --reference softplus --dtype float16",
        "kernels.py:pick --integer label --shape label=scalar --dtype float32",
        "softmax:shifted --dtype bfloat16",
        "clip:min_max --dtype float16",
        "cumprod:direct --set exclusive=true --dtype float64",
    ],
)
def test_reproduce_replays_every_witness_exactly(run, options):
    for row in json.loads(run(f"sweep {options} --samples 240 --no-plot --json")[1])["results"]:
        code, out, _ = run(row["reproduce"].removeprefix("stablab") + " --json")
        (again,) = (r for r in json.loads(out)["results"] if r["wrt"] == row["wrt"])
        assert (code, again["verdict"]) == (0, row["verdict"])
        for key in ("inputs", "computed", "exact", "cotangent"):
            assert again["witness"][key] == row["witness"][key]


def test_an_input_can_come_from_a_file(run, tmp_path):
    np.save(tmp_path / "x.npy", np.array([0, np.log(3)]))
    row = json.loads(run("eval softmax:stable --dtype double --at x=@x.npy --json")[1])["results"][
        0
    ]
    assert row["witness"]["computed"] == pytest.approx([0.25, 0.75])


def test_help_has_whole_sentences_and_each_command_an_example(run):
    listed = run("--help")[1].partition("Commands:")[2].strip().splitlines()
    assert len(listed) == len(app.registered_commands)
    for line in listed:
        assert line.endswith((".", "?")) and not line.endswith("...")
        name = line.split()[0]
        out = run(f"{name} --help")[1]
        assert f"stablab {name} " in out.partition("Example")[2]
        assert max(map(len, out.splitlines())) <= 80
        assert out.partition("Other:")[2].split()[0] == "--help"  # each flag has a heading


def test_the_examples_in_the_help_parse_and_name_what_exists(monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, command in get_command(app).commands.items():
        for line in command.help.partition("Example")[2].strip().splitlines()[1:]:
            given = command.make_context(name, shlex.split(line)[2:]).params
            for target in filter(None, [given.get("target"), *given.get("targets", ())]):
                assert find_targets(target)
            assert all(map(os.path.exists, re.findall(r"examples/[\w./]+", line)))


@pytest.mark.parametrize("command", ["eval", "explain", "hunt", "fix", "check"])
def test_each_command_saves_the_document_that_it_prints(run, tmp_path, command):
    words = f"{command} kernels.py:softplus --dtype float16 --at x=1 --no-grad --json"
    document = json.loads(run(words + " --out saved" * (command != "fix"))[1])
    (file,) = tmp_path.rglob("result.json")
    assert file.parent.name == ("fix-kernels-softplus" if command == "fix" else "saved")
    assert json.loads(file.read_text()) == document
    assert document.keys() >= {"schema", "command", "environment", "results", "arguments", "notes"}


def test_a_gates_decision_is_saved(run, tmp_path):
    flags = "--dtype float16 --at x=12 --fail-if-worse --no-plot --out saved"
    assert run(f"compare softplus:stable softplus:naive {flags}")[0] == 1
    assert json.loads((tmp_path / "saved/result.json").read_text())["gate"]["status"] == "failed"


def test_list_describes_the_catalogue(run):
    assert "naive, shifted, via_logsumexp, stable" in run("list")[1]
    assert "clip(x, lo=-40, hi=40)" in run("list clip")[1]
    assert json.loads(run("list clip --json")[1])["ops"][0]["settings"] == {"lo": -40, "hi": 40}


@pytest.mark.parametrize(
    "command, unwanted",
    [
        ("--help", "numpy"),
        ("eval softmax --at x=[1,2] --dtype float32", "torch jax matplotlib ml_dtypes"),
    ],
)
def test_heavy_libraries_load_only_when_needed(command, unwanted):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import stablab.__main__"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *command.split()], capture_output=True, text=True, check=True
    )
    assert not set(unwanted.split()) & set(done.stdout.splitlines()[-1].split())


def test_separate_regions_name_their_separate_causes(run, tmp_path):
    source = "import numpy as np\ndef f(x):\n    return x**3 / (np.exp(x) - 1)"
    (tmp_path / "ratio.py").write_text(source)
    out = run("sweep ratio.py:f --dtype float16 --samples 256 --no-grad --no-plot")[1]
    line = out.partition("Where it breaks\n")[2].splitlines()[0]
    assert "underflow" in line and "overflow" in line


def test_a_module_class_has_the_same_weights_in_every_run(run, tmp_path):
    torch = pytest.importorskip("torch")
    source = "import torch\nclass Net(torch.nn.Linear):\n"
    source += "    def __init__(self):\n        super().__init__(2, 1)\n"
    (tmp_path / "net.py").write_text(source)
    answers = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        answers.append(run("eval net.py:Net --dtype float32 --at input=[1,2] --no-grad")[:2])
        assert torch.equal(torch.get_rng_state(), state)
    assert answers[0] == answers[1] and answers[0][0] == 0


def test_the_shell_can_complete_a_command(run, monkeypatch):
    asking = {"_STABLAB_COMPLETE": "complete_bash", "COMP_WORDS": "stablab che", "COMP_CWORD": "1"}
    for name, value in asking.items():
        monkeypatch.setenv(name, value)
    assert run("")[1].split() == ["check"]


def test_help_gives_the_searches_own_defaults(run):
    for command, budget, samples in [("hunt", 10, 1024), ("fix", 30, 2048)]:
        out = " ".join(run(f"{command} --help")[1].split())
        assert f"search. Default: {budget}." in out and f"format. Default: {samples}." in out


def test_an_implementation_keeps_its_colour_and_a_users_function_is_blue(run, tmp_path):
    def colours(command):
        assert run(f"{command} --dtype float16 --samples 32 --no-grad --out o")[0] == 0
        picture = Image.open(tmp_path / "o" / "float16.png").convert("RGB")
        return {colour for _, colour in picture.getcolors()}

    vermilion, blue, purple = (213, 94, 0), (0, 114, 178), (204, 121, 167)
    assert colours("sweep softmax:via_logsumexp") & {vermilion, blue, purple} == {purple}
    assert colours("sweep kernels.py:softplus") & {vermilion, blue, purple} == {blue}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_reaches_every_output(run, tmp_path):
    (tmp_path / "caf\udce9.py").write_text(KERNELS)
    study = "caf\udce9.py:softplus --dtype float16 --samples 32"
    assert "caf\\xe9.py:5" in run(f"sweep {study}")[1]
    code, out, _ = run(f"check {study} --json --junit j.xml --markdown m.md")
    assert (code, json.loads(out)["results"][0]["target"]) == (1, "caf?.py:softplus")
    assert run("report")[0] == 0
