"""Reach: where a row has its verdict, and what a gate makes of that."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks import row_of

import stablab
from stablab.cli import main

QUICK = {"dtype": "float32", "samples": 256, "grad": False}


def norm(x):
    return np.sqrt(np.sum(x * x))


def softplus(x):
    return np.log(1 + np.exp(x))


def sharp(x):
    return np.exp(200 * x) / (1 + np.exp(200 * x))


@pytest.mark.parametrize(
    ("function", "reach", "low", "high"),
    [
        (sharp, "typical", 88.7 / 200, 5),
        (softplus, "plausible", 88.7, 1e4),
        (norm, "extreme", 0, 1e-19),
    ],
)
def test_the_witness_comes_from_the_nearest_reach(function, reach, low, high):
    for command in (stablab.sweep, stablab.explain):
        row = row_of(command(function, **QUICK))
        assert (row.verdict, row.reach) == ("unstable", reach)
        assert low < np.abs(row.witness.inputs["x"]).max() <= high


def test_a_stable_row_has_no_reach_and_a_given_input_is_typical():
    assert row_of(stablab.sweep(np.tanh, **QUICK)).reach is None
    assert row_of(stablab.evaluate(norm, at={"x": [1e-30]}, dtype="float32")).reach == "typical"


@pytest.mark.parametrize(("ends", "reach"), [("1e-30:1", "plausible"), ("-10:10", "extreme")])
def test_a_stated_range_is_plausible_to_its_own_ends(ends, reach):
    assert row_of(stablab.sweep(norm, range={"x": ends}, **QUICK)).reach == reach


def test_a_wholly_masked_row_is_extreme():
    def masked(x, mask):
        return torch.softmax(x + mask.to(x.dtype).log(), -1).nan_to_num(0)

    row = row_of(stablab.sweep(masked, dtype="float32", samples=256), "gradient")
    assert (row.verdict, row.reach) == ("unstable", "extreme")
    assert not any(row.witness.inputs["mask"])


@pytest.mark.parametrize(
    "options", [{"reach": "extreme"}, {"range": {"x": "full"}}, {"max_ulp": 1e30}]
)
def test_a_gate_fails_at_extreme_inputs_only_when_asked(options):
    assert stablab.assert_stable(norm, **QUICK).verdict == "unstable"
    with pytest.raises(AssertionError, match="unstable"):
        stablab.assert_stable(norm, **QUICK, **options)


def test_a_nearer_reach_keeps_every_command_from_further_inputs():
    seen = []

    def watched(x):
        seen.extend(np.abs(x[x != 0]).tolist() if type(x) is np.ndarray else [])
        return norm(x)

    for command, more in ((stablab.sweep, {}), (stablab.hunt, {"budget": 0.5})):
        assert command(watched, reach="plausible", **QUICK, **more).verdict == "stable"
    assert min(seen) >= 0.99e-6 and max(seen) <= 1e4
    assert stablab.assert_stable(softplus, reach="typical", **QUICK).verdict == "stable"


def test_a_milder_verdict_within_reach_fails_a_strict_gate():
    def capped(x):
        return np.log(1 + np.exp(-np.abs(x))) + np.where(np.abs(x) > 1e6, x * x / x - x, 0)

    options = {**QUICK, "range": {"x": "-inf:1"}}
    assert row_of(stablab.assert_stable(capped, **options)).reach == "extreme"
    with pytest.raises(AssertionError, match="value: inaccurate"):
        stablab.assert_stable(capped, fail_on="inaccurate", **options)


def test_worse_is_worse_at_any_reach():
    with pytest.raises(AssertionError, match="unstable"):
        stablab.assert_stable(
            [np.hypot, lambda x, y: np.sqrt(x * x + y * y)], fail_if_worse=True, dtype="float32"
        )


def test_a_baseline_keeps_its_domains_when_a_guard_is_dropped(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def check(body, *flags):
        (tmp_path / "m.py").write_text(f"import numpy as np\ndef f(v):\n    return {body}\n")
        with pytest.raises(SystemExit) as stop:
            main(["check", "m.py:f", "--dtype=float32", "--samples=64", "--json", *flags])
        return stop.value.code, json.loads(capfd.readouterr().out)["arguments"]["m.py:f"]["v"][
            "domain"
        ]

    assert check("np.sqrt(np.maximum(v, 0))", "--baseline=b.json", "--update-baseline") == (
        0,
        "real",
    )
    assert check("np.sqrt(v)") == (0, "positive")
    assert check("np.sqrt(v)", "--baseline=b.json") == (1, "real")


def test_a_function_of_directions_keeps_its_usual_size_at_small_inputs():
    def info_nce(q, k):
        logits = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).T / 0.07
        return F.cross_entropy(logits, torch.arange(len(q)))

    q = 1e-6 * np.array([[1, 0.1, 0], [0, 1, 0.1], [0.1, 0, 1]])
    result = stablab.evaluate(info_nce, at={"q": q, "k": q}, dtype="float32")
    assert result.verdict == "inaccurate"
