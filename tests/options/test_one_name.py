"""An option has one name and one effect as a flag, a study key and a Python keyword."""

import json
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from gate_runs import runner

import stablab

SOURCE = """import numpy as np
def f(x):
    return np.sqrt(np.abs(x)) * 0.3 + x / 3
def step(x):
    return x * (1 - 2**-13)
def rough(x):
    return f(x) * (1 + 2**-8)
"""
QUICK = {"dtype": "float16", "samples": 16, "no_grad": True}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "own.py").write_text(SOURCE)
    return runner(tmp_path, monkeypatch, capfd)


def as_flags(options):
    words = []
    for name, value in options.items():
        words.append(f"--{name.replace('_', '-')}")
        if isinstance(value, dict):
            words += [f"{key}={item}" for key, item in value.items()]
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)


def save_study(target, options):
    Path("stablab.toml").write_text(tomli_w.dumps({"study": [{"target": target, **options}]}))


@pytest.mark.parametrize(
    "option",
    [
        {"calls": "calls"},
        {"domain": {"x": "simplex"}},
        {"assume": "x > 3"},
        {"reach": "typical"},
        {"reference": "float64"},
        {"steps": 512},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_changes_the_rows_in_one_way(run, option):
    with stablab.record(out="calls"):
        runpy.run_path(str(Path("own.py").resolve()))["f"](np.arange(3.0))
    options, target = QUICK | option, "own.py:step" if "steps" in option else "own.py:f"
    rows = stablab.sweep(target, **options).to_dict()["results"]
    assert rows != stablab.sweep(target, **QUICK).to_dict()["results"]
    by_flag = run(f"sweep {target} {as_flags(options)} --no-plot --json")[1]
    assert json.loads(by_flag)["results"] == rows
    save_study(target, options)
    by_key = json.loads(run("run --no-plot --json")[1])["results"]
    assert by_key == [{**row, "study": target} for row in rows]


@pytest.mark.parametrize("ratio, code", [(2, 1), (100, 0)])
def test_max_ratio_decides_each_gate_alike(run, ratio, code):
    targets = ["own.py:f", "own.py:rough"]
    options = QUICK | {"fail_if_worse": True, "max_ratio": ratio}
    assert run(f"compare {shlex.join(targets)} {as_flags(options)} --no-plot")[0] == code
    save_study(targets, options)
    assert run("check")[0] == code
    if code:
        with pytest.raises(AssertionError, match="relative error"):
            stablab.assert_stable(targets, **options)
    else:
        stablab.assert_stable(targets, **options)


def test_plots_are_svg_by_flag_key_or_keyword(run):
    options = QUICK | {"plot_format": "svg"}
    stablab.sweep("own.py:f", out="keyword", **options)
    run(f"sweep own.py:f {as_flags(options)} --out flag")
    save_study("own.py:f", options)
    run("run --out key")
    found = {path.as_posix() for path in Path().rglob("float16.*")}
    assert found == {f"{x}/float16.svg" for x in ("keyword", "flag", "key/own-f")}
