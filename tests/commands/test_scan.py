"""Scanning files and packages: what is found, what is stopped, and what is written."""

import ast
import json
import shutil
import socket
import subprocess
import sys
import textwrap
from xml.etree import ElementTree as ET

import pytest
from checks import ROOT

import stablab
from stablab.cli import main
from stablab.commands.scan import syntax
from stablab.commands.scan.discovery import CallGraph, discover
from stablab.commands.scripts import script_line
from stablab.parallel.sandbox import landlock_version

QUICK = ["--dtype=float32", "--samples=1024", "--jobs=1"]
FAULTY = """
    import numpy as np
    from .helpers import _lift

    def softplus(x):
        return np.log(_lift(x))

    def twice(x):
        return 2 * softplus(x)

    def norm(x):
        return np.sqrt(np.sum(x * x))

    def sound(x):
        return np.tanh(x)

    def greet(name: str) -> str:
        return "hello " + name
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("COLUMNS", "80")

    def write(**sources):
        for name, source in sources.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source))
            if path.parent != tmp_path:
                (path.parent / "__init__.py").touch()

    write(
        pkg__losses=FAULTY,
        pkg__helpers="import numpy as np\ndef _lift(x):\n    return 1 + np.exp(x)",
    )
    return write


def run(capfd, *words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code, capfd.readouterr().out


def test_findings_are_ranked_by_reach_with_one_for_each_line(project, capfd, tmp_path):
    code, out = run(capfd, "scan", "pkg", *QUICK, "--save=s.toml", "--junit=j.xml")
    lines = out.splitlines()
    assert code == 0 and max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if ".py:" in line] == [
        "pkg/helpers.py:3",
        "pkg/losses.py:12",
    ]
    assert "    stablab fix pkg.losses:twice --dtype float32" in lines
    assert lines[0] == "At plausible inputs" and "Only at extreme inputs" in lines
    assert "Judged 4 functions: 2 unstable, 1 unstable only at extreme inputs, 1 passed." in out
    document = json.loads((tmp_path / "stablab-results/scan-pkg/result.json").read_text())
    assert document["skipped"] == [
        {
            "target": "pkg.helpers:_lift",
            "reason": "it is private, and judged through pkg.losses:softplus",
            "kind": "private",
        }
    ]
    assert "pkg/helpers.py:3" in (tmp_path / "stablab-results/scan-pkg/index.html").read_text()
    assert ET.parse("j.xml").getroot().get("failures") == "2"
    code, out = run(capfd, "check", "s.toml")
    assert code == 1 and "2 studies failed, 2 passed." in out


def test_a_helpers_callers_are_followed_through_classes_but_not_to_namesakes(project):
    helper = "def _half(x):\n    return x / 2\n"
    project(
        one=helper + "class Loss:\n    def forward(self, x):\n        return _half(x)\n"
        "def loss(x):\n    return 2 * Loss()(x)",
        two=helper + "def other(x):\n    return _half(x)",
    )
    found = discover(["one.py", "two.py"])
    assert {x.name for x in CallGraph(found).callers_of(found[0])} == {"Loss", "loss"}


def test_an_autograd_function_is_found_with_those_that_apply_it(project):
    project(
        ops="""
        import torch
        def _slope(x): return 2 * x
        class Base(torch.autograd.Function):
            @classmethod
            def forward(cls, ctx, x): return x * x
            @staticmethod
            def backward(ctx, grad): return _slope(grad)
        class Derived(Base): ...
        _square = Base.apply
        def derived(x): return Derived.apply(x)
        def aliased(x): return _square(x)
        def table(frame): return frame.apply(len)
        """,
        front="from ops import Base\ndef imported(x):\n    return Base.apply(x)",
    )
    found = {x.name: x for x in discover(["ops.py", "front.py"])}
    graph, wrappers = CallGraph(found.values()), {"derived", "aliased", "imported"}
    assert found.keys() == {"_slope", "Base", *wrappers}
    assert [name for name, x in found.items() if x.is_autograd] == ["Base"]
    assert {x.name for x in graph.callers_of(found["Base"])} == wrappers
    assert {x.name for x in graph.callers_of(found["_slope"])} == {"Base", *wrappers}


def test_a_recorded_helper_is_left_to_its_callers_only_if_they_are_recorded(project):
    project(
        shifted="""
        import numpy as np
        def _normalise(x): return np.exp(x) / np.sum(np.exp(x))
        def softmax(x): return _normalise(x - np.max(x))
        def _lift(x): return np.exp(x) / (1 + np.exp(x))
        def never_called(x): return _lift(np.tanh(x))
        """,
        train="import numpy as np, shifted\nx = np.linspace(-9, 9, 8)\n"
        "shifted.softmax(x), shifted._lift(x)",
    )
    subprocess.run([sys.executable, "-m", "stablab", "record", "train.py"], check=True)
    result = stablab.scan("shifted.py", calls="stablab-calls", dtype="float16", samples=64, jobs=1)
    assert [(x.target, x.kind) for x in result.skipped] == [("shifted:_normalise", "private")]
    assert {x.target for x in result.results if x.verdict == "unstable"} == {"shifted:_lift"}


def test_a_narrow_terminal_loses_no_word(project, capfd):
    name, helpers = "softplus_" + "of_a_long_name_" * 3, [f"_helper_{n}_of_many" for n in range(12)]
    source = "".join(f"def {x}(x):\n    return x + 0\n" for x in helpers)
    source += f"def {name}(x):\n    return np.log(1 + np.exp({'('.join(helpers)}(x{')' * 14}"
    project(long=f"import numpy as np\n{source}")
    out = run(capfd, "scan", "long.py", *QUICK)[1]
    words = " ".join(out.split())
    assert "…" not in out and f"{name} overflow in float32" in words
    assert f"{', '.join(helpers[:8])} and 4 more" in words
    assert all(len(x) <= 80 for x in out.splitlines() if "stablab fix" not in x)


def test_a_wrapper_of_compiled_code_is_found_if_it_shows_that_it_takes_arrays():
    source = (
        "import numpy as np\nfrom . import _core\n"
        "def converts(u):\n    return _core.run(np.asarray(u))\n"
        "def documents(u):\n    'u : array_like'\n    return _core.run(u)\n"
        "def other(u):\n    return _core.run(u)\n"
    )
    assert [x.name for x in syntax.definitions(ast.parse(source))] == ["converts", "documents"]


def test_a_second_scan_reuses_what_has_not_changed(project, capfd):
    project(other="import numpy as np\ndef half(x):\n    return x / 2")
    first = run(capfd, "scan", "pkg", "other.py", *QUICK, "--json")[1]
    assert run(capfd, "scan", "pkg", "other.py", *QUICK, "--json")[1] == first
    assert "5 unchanged" in " ".join(run(capfd, "scan", "pkg", "other.py", *QUICK)[1].split())
    project(pkg__helpers="import numpy as np\ndef _lift(x):\n    return 2 + np.tanh(x)")
    out = " ".join(run(capfd, "scan", "pkg", "other.py", *QUICK)[1].split())
    assert "1 unchanged" in out and "At plausible inputs" not in out


def test_a_failed_import_is_named_and_tried_again(project, tmp_path, capfd):
    project(needy__ops="import numpy as np\ndef half(x):\n    return x / 2")
    (tmp_path / "needy" / "__init__.py").write_text("import an_absent_library")
    assert "an_absent_library" in run(capfd, "scan", "needy/ops.py", *QUICK)[1]
    (tmp_path / "needy" / "__init__.py").write_text("")
    assert "Judged 1 function" in run(capfd, "scan", "needy/ops.py", *QUICK)[1]


def test_a_baseline_passes_known_faults_and_notices_a_function_that_breaks(project, capfd):
    gate = ["scan", "pkg", *QUICK, "--baseline=b.json"]
    assert run(capfd, "scan", "pkg", *QUICK, "--fail-on=unstable")[0] == 1
    assert run(capfd, *gate, "--update-baseline")[0] == run(capfd, *gate)[0] == 0
    project(pkg__losses=FAULTY.replace("np.tanh(x)", "np.sinh(x) / np.cosh(x)"))
    assert run(capfd, *gate)[0] == 1
    project(pkg__losses=FAULTY.replace("np.tanh(x)", "np.tanh(y)"))
    assert run(capfd, *gate)[0] == 2


def test_nothing_harmful_happens_and_each_is_listed(project, tmp_path):
    (tmp_path / "precious.txt").write_text("mine")
    server = socket.create_server(("127.0.0.1", 0))
    server.settimeout(0)
    effects = {
        "writes": "open('precious.txt', 'w')",
        "deletes": "os.remove('precious.txt')",
        "moves": "shutil.move('precious.txt', 'gone.txt')",
        "saves": "np.save('made.npy', x)",
        "starts": "subprocess.run(['touch', 'made.txt'])",
        "connects": f"socket.create_connection({server.getsockname()})",
        "swallows": "quietly()",
        "hangs": "time.sleep(100)",
        "crashes": "os.abort()",
        "exits": "os._exit(0)",
    }
    if landlock_version():
        effects["compiled"] = "assert ctypes.CDLL(None).unlink(b'precious.txt') == 0"
    header = "import ctypes, os, shutil, socket, subprocess, time\nimport numpy as np\n"
    header += "def quietly():\n    try: os.mkdir('made')\n    except BaseException: pass\n"
    project(
        risky=header
        + "".join(f"def {k}(x):\n    {v}\n    return x * 2\n" for k, v in effects.items()),
        script="def f(x):\n    return x * 2\nprint(f(1), file=open('made.txt', 'w'))",
        uses_script="import script\ndef g(x):\n    return x * 3",
        on_import="log = open('made.log', 'w')\ndef h(x):\n    return x * 4",
        broken="def f(:",
        refuses="def r(x):\n    raise ValueError('np.trace stopped')\n    return x * 5",
        zlast="def fine(x):\n    return x / 2",
    )
    shutil.rmtree("pkg")
    before = sorted(tmp_path.iterdir())
    result = stablab.scan(".", dtype="float32", samples=8, timeout=4, jobs=1)
    assert [x for x in sorted(tmp_path.iterdir()) if x.name != ".cache"] == before
    assert (tmp_path / "precious.txt").read_text() == "mine"
    with server, pytest.raises(BlockingIOError):
        server.accept()
    assert [row.target for row in result.results] == ["zlast:fine"]
    reasons = {x.target.rpartition(":")[2]: x.reason for x in result.skipped}
    assert reasons.keys() == {*effects, "f", "g", "h", "r", "broken.py"}
    kinds = {x.target.rpartition(":")[2]: x.kind for x in result.skipped}
    assert kinds == dict.fromkeys([*effects, "h"], "side-effect") | {
        "hangs": "timeout",
        "crashes": "crash",
        "exits": "crash",
        "f": "script",
        "g": "script",
        "r": "raises",
        "broken.py": "unreadable",
    } | ({"compiled": "raises"} if "compiled" in effects else {})
    assert all(reasons[name].startswith("stopped") for name in [*effects][:7])
    assert (
        "timeout" in reasons["hangs"]
        and "no main guard" in reasons["f"]
        and "no main guard" in reasons["g"]
    )


@pytest.mark.parametrize(
    ("source", "is_script"),
    [
        ("for step in range(9):\n    train(step)", True),
        ("main()", True),
        ("args = parser.parse_args()", True),
        ("with open('x') as f:\n    print(f.read())", True),
        ("if __name__ == '__main__':\n    main()", False),
        ("TABLE = np.linspace(0, 1)\nwarnings.filterwarnings('ignore')\nf.defvjp(a, b)", False),
        ("for name in ('a', 'b'):\n    setattr(C, name, 1)", False),
    ],
)
def test_a_script_is_told_from_a_module_by_its_source(source, is_script):
    assert (script_line(ast.parse(source)) is not None) == is_script


def test_in_a_package_only_a_call_of_the_files_own_function_is_work():
    sources = (f"def logpdf(x): ...\n{call}(1)" for call in ("logpdf", "norm.logpdf"))
    assert [script_line(ast.parse(x), in_package=True) for x in sources] == [2, None]


def test_a_module_stands_for_its_files_and_for_what_it_exports(project):
    project(
        exporter__core="def scale(x):\n    return x * 2\ndef other(x):\n    return x * 3",
        exporter__api="from .core import scale",
    )
    assert [x.target for x in discover(["exporter.api"])] == ["exporter.core:scale"]
    with pytest.raises(stablab.StablabError, match="Did you mean 'pkg'"):
        discover(["pgk"])


def test_with_nothing_to_judge_a_scan_says_so_and_a_gate_does_not_pass(project, capfd):
    project(words="def greet(name: str):\n    return name.upper()")
    code, out = run(capfd, "scan", "words.py")
    assert code == 0 and "there is no numerical function in words.py" in out
    assert run(capfd, "scan", "words.py")[0] == 0  # its own result is not in the way
    assert run(capfd, "scan", "words.py", "--fail-on=unstable")[0] == 2


def test_a_cluster_gives_the_same_rows(project, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"dtype": "float32", "samples": 64}
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        there = stablab.scan("pkg/helpers.py", cluster=cluster.scheduler_address, **options)
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / ".other"))
    assert there.results and there.results == stablab.scan("pkg/helpers.py", **options).results


def test_a_users_file_is_never_replaced(project, capfd, tmp_path):
    (tmp_path / "s.toml").write_text("# mine")
    assert run(capfd, "scan", "pkg", "--save=s.toml")[0] == 2
    assert (tmp_path / "s.toml").read_text() == "# mine"


def test_the_example_repository_from_its_recorded_calls(project, tmp_path):
    shutil.copytree(ROOT / "examples" / "training", tmp_path, dirs_exist_ok=True)
    subprocess.run([sys.executable, "-m", "stablab", "record", "train.py"], check=True)
    places = ["trainlib/utils.py", "trainlib/sound.py", "trainlib/optim.py"]
    result = stablab.scan(
        places, calls="stablab-calls", dtype="bfloat16", fail_on="unstable", jobs=1
    )
    assert result.skipped == [] and any(x.endswith(":WideRMSNorm(64)") for x in result.arguments)
    failed = {
        study.name.partition(":")[2] for study in result.gate.studies if study.status != "passed"
    }
    lose_updates = {"adam_step", "ema_update"}
    assert failed == {"l2_normalize", "global_grad_norm", *lose_updates}
