"""Running the gate as a team does, for the tests of the gate."""

import json
import shlex
from pathlib import Path

import pytest

from stablab.cli import main
from stablab.isolation import Isolation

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
