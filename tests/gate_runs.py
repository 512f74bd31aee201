"""Running the gate as a team does, for the tests of the gate."""

import json
import shlex
from pathlib import Path

import pytest

from stablab.cli import main
from stablab.parallel.isolation import Isolation

CHECK = "check k.py:f --baseline b.json"
QUICK = "--dtype float16 --samples 64"
SOFTPLUS = {
    "good": "np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))",
    "good_too": "np.logaddexp(0, x)",
    "tail_lost": "np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x)))",
    "naive": "np.log1p(np.exp(x))",
    "halves": "np.log1p(np.exp(x / 2) ** 2)",
    "earlier": "np.log1p(np.exp(x) * 64 / 64)",
    "undefined": "np.log(-1 - x * x)",
}


def write_kernels(file="k.py", **bodies):
    functions = (f"def {name}(x):\n    return {body}\n" for name, body in bodies.items())
    Path(file).write_text("import numpy as np\n" + "".join(functions))


def rulings(document):
    """Those of the first study that did not simply pass."""
    return json.loads(document)["gate"]["studies"][0]["rulings"]


def runner(folder, monkeypatch, capfd):
    """Studies run in this process, which saves starting another for each command."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(
        Isolation, "call", lambda _, work, timeout, progress: work(progress=progress)
    )
    for name in ("GITHUB_ACTIONS", "GITHUB_WORKSPACE", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    write_kernels(**SOFTPLUS)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        return (stop.value.code, *capfd.readouterr())

    return run


def become(function):
    """Make k.py:f a function of the samples, such as "guarded.py:acos", or an expression."""
    file, colon, name = function.partition(".py:")
    if colon:
        Path("k.py").write_text(Path(f"{file}.py").read_text() + f"\nf = {name}\n")
    else:
        write_kernels(f=function)


def edited(run, before, after, flags="--dtype float32 --samples 256", later=""):
    become(before)
    assert run(f"{CHECK} {flags} --update-baseline")[0] == 0
    assert run(f"{CHECK} {flags}")[0] == 0
    become(after)
    return run(f"{CHECK} {flags} {later}")


def recorded_rows():
    return json.loads(Path("b.json").read_text())["studies"]["k.py:f"]["rows"]
