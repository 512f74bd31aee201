"""Recording a program's calls, and studying a function with them."""

import json
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from checks import row_of
from safetensors.numpy import save_file

import stablab
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.reach import beside_recorded
from stablab.evaluation.resolve import resolve
from stablab.inputs.calls import files
from stablab.options.study import Study

LIBRARY = """
import numpy as np

def softplus(x, sharpness=1.0):
    return np.log(1 + np.exp(sharpness * x))

def nll(probs, labels, weights):
    return -np.sum(weights["each"] * np.log(probs[np.arange(len(labels)), labels]))

class Scale:
    def __init__(self, size, gain=1.0):
        self.w = np.full(size, gain, np.float32)

    def __call__(self, x):
        return np.sum(self.w.astype(x.dtype) * x)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib.py").write_text(LIBRARY)
    yield tmp_path
    sys.modules.pop("lib", None)


def record(script, *words, **options):
    with open("main.py", "w") as file:
        file.write("import os, sys, numpy as np, lib\n" + textwrap.dedent(script))
    command = [sys.executable, "-m", "stablab", "record", *(words or ["main.py"])]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def kept(project, name, file="lib.py"):
    return files.read(project / "stablab-calls", str(project / file), name)


def test_the_program_runs_as_python_would_run_it(project):
    script = """
        import random
        np.random.seed(0), random.seed(0)
        print(lib.softplus(np.random.rand(3)), np.random.rand(), random.random())
        print(sys.argv, __name__, sys.path[0], input())
        sys.exit(7)
    """
    words = ["main.py", "--out", "x", "-m", "--help"]
    recorded = record(script, *words, input="typed")
    plain = subprocess.run([sys.executable, *words], capture_output=True, text=True, input="typed")
    assert (recorded.returncode, recorded.stdout) == (7, plain.stdout)
    assert recorded.stderr == "Recorded 1 call of 1 function in stablab-calls\n"


def test_a_few_calls_are_kept_and_the_most_extreme_is_among_them(project):
    record("for n in range(2000): lib.softplus(np.full(4, 9.5 if n == 1234 else np.sin(n)))")
    calls = kept(project, "softplus")
    assert 2 <= len(calls) <= 4 and calls[0].description.largest == 9.5


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("1 / 0", 1),
        ("os.abort()", -signal.SIGABRT),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_a_crash_or_an_interrupt_keeps_what_was_recorded(project, ending, code):
    assert record(f"lib.softplus(np.ones(3)); {ending}").returncode == code
    assert len(kept(project, "softplus")) == 1


def test_a_module_such_as_pytest_can_be_recorded(project):
    (project / "test_it.py").write_text(
        "import lib, numpy\ndef test(): lib.softplus(numpy.ones(2))"
    )
    assert record("", "-m", "pytest", "-q", "test_it.py").returncode == 0
    assert len(kept(project, "softplus")) == 1


def test_a_huge_call_is_cut_around_its_peak(project):
    record("x = np.zeros((3000, 500), 'f4'); x[2345, 17] = 5; lib.softplus(x)")
    (call,) = kept(project, "softplus")
    (x,) = call.decoder.arrays.values()
    assert x.max() == 5 and x.shape[1] == 500 and x.size <= 2**16


def test_recorded_calls_give_the_settings_and_decide_the_reach(project):
    record("lib.softplus(np.linspace(-1, 1, 100, dtype='f4'), sharpness=4.0)")
    options = {"calls": "stablab-calls", "grad": False, "samples": 512, "dtype": "float16,float32"}
    half, single = stablab.sweep("lib.py:softplus", **options).results
    # exp overflows from x = 11.09 / 4 in float16, and from 88.7 / 4, beyond 16, in float32.
    assert (half.reach, single.reach) == ("plausible", "extreme")
    assert 11.09 / 4 <= half.witness.inputs["x"] < 3.5 and "× your largest x" in half.beside_calls
    assert "--set sharpness=4.0 --calls stablab-calls" in half.reproduce


def test_recorded_calls_give_containers_labels_and_domains(project):
    record("""
        rng = np.random.default_rng(0)
        lib.nll(rng.dirichlet(np.ones(50), 20), rng.integers(50, size=20), {"each": rng.random(20)})
    """)
    result = stablab.sweep(
        "lib.py:nll", calls="stablab-calls", dtype="float32", samples=64, grad=False
    )
    found = {
        k: (x.shape, x.domain, x.shape_from) for k, x in result.arguments["lib.py:nll"].items()
    }
    assert found["probs"] == ([5, 8], "simplex", "recorded calls")
    assert found["labels"][:2] == ([5], "label") and found["weights[each]"][0] == [5]


def test_an_instance_is_restored_with_its_arrays_as_they_were(project):
    record("scale = lib.Scale(2, gain=3.0); scale.w += 1; scale(np.ones(2))")
    result = stablab.evaluate(
        "lib.py:Scale", calls="stablab-calls", at={"x": [1, 2]}, dtype="float32"
    )
    assert row_of(result).witness.computed == [12]
    assert result.settings["lib.py:Scale"]["self"].value == "Scale(2, gain=3.0)"


def test_nan_on_a_recorded_call_fails_a_gate(project):
    record("lib.nll(np.full((2, 3), -1.0), np.array([0, 1]), {'each': np.ones(2)})")
    with pytest.raises(AssertionError, match="undefined"):
        stablab.assert_stable("lib.py:nll", calls="stablab-calls", dtype="float32", samples=64)


def test_compiled_functions_run_and_jit_keeps_their_shapes(project):
    (project / "compiled.py").write_text(
        "import jax, torch\n"
        "@jax.jit\ndef centre(x): return x - x.mean(1, keepdims=True)\n"
        "def double(x): return 2 * x\n"
        "@torch.compile(backend='eager', fullgraph=True)\ndef square(x): return double(x) * x\n"
    )
    script = """
        import compiled, torch
        print(compiled.centre(np.ones((300, 3), 'f4')).sum(), compiled.square(torch.ones(2)))
    """
    assert record(script).stdout == "0.0 tensor([2., 2.])\n"
    result = stablab.sweep("compiled.py:centre", calls="stablab-calls", dtype="float32", samples=4)
    found = result.arguments["compiled.py:centre"]["x"]
    assert (found.shape, found.shape_from) == ([5, 3], "recorded calls")


def test_python_records_a_block_and_a_new_recording_replaces_only_its_own_functions(project):
    names = {}
    exec(compile(LIBRARY, project / "lib.py", "exec"), names)
    with stablab.record():
        names["softplus"](np.full(2, 5.0)), names["nll"](np.ones((1, 1)), [0], {"each": 1})
    with stablab.record():
        names["softplus"](np.ones(2))
    assert sys.getprofile() is None and len(kept(project, "nll")) == 1
    assert [call.description.largest for call in kept(project, "softplus")] == [1]


def test_the_calls_that_a_study_makes_are_not_recorded(project):
    names = {}
    exec(compile(LIBRARY, project / "lib.py", "exec"), names)
    with stablab.record():
        result = stablab.evaluate(names["softplus"], at={"x": 12}, dtype="float16", grad=False)
        names["softplus"](np.ones(2))
    assert result.verdict == "unstable"
    assert [call.description.largest for call in kept(project, "softplus")] == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"calls_format": 2}, "from a newer stablab"), ({"arguments": 3}, "is not a recorded call")],
)
def test_a_newer_or_damaged_file_is_refused(project, change, message):
    record("lib.softplus(np.ones(3))")
    (path,) = (project / "stablab-calls").iterdir()
    description = {"calls_format": 1, "function": "lib:softplus", "file": "lib.py", "arguments": {}}
    save_file({}, path, {"stablab": json.dumps(description | change)})
    with pytest.raises(stablab.StablabError, match=message):
        stablab.sweep("lib.py:softplus", calls="stablab-calls")


@pytest.mark.parametrize("name", ["os:system", "lib:np.os.system", "builtins:eval"])
def test_a_file_cannot_name_the_standard_library(name):
    from stablab.inputs.calls.values import CannotRestore, Decoder, Named

    with pytest.raises(CannotRestore):
        Decoder({}).decode(Named(name))
    assert Decoder({}).decode(Named("numpy:tanh")) is np.tanh


def test_a_timeout_stops_the_program_and_keeps_its_calls(project):
    script = "import time\nlib.softplus(np.ones(3))\ntime.sleep(100)"
    done = record(script, "--timeout", "1.5", "main.py")
    assert (done.returncode, "timeout of 1.5 s" in done.stderr) == (2, True)
    assert kept(project, "softplus")


def test_one_small_element_is_described_beside_the_smallest_recorded_one(project):
    record("lib.softplus(np.array([0.01, 1, 100], 'f4'))")
    study = Study.of("lib.py:softplus", calls="stablab-calls", dtype="float32")
    evaluators = Evaluators(resolve(study))
    space = evaluators.main(evaluators.formats[0]).space
    phrases = [beside_recorded(space, {"x": np.array([[x]])}) for x in (1e-4, 0.02)]
    assert phrases == ["1/100 of your smallest x", "your recorded sizes"]
