"""Blame and its explanation: the line, the kind, and the values of each step."""

import inspect
import json
import math

import numpy as np
import pytest
from checks import TESTS, row_of

import stablab
from stablab.cli import main

BUGS = json.loads((TESTS / "bugs" / "cases.json").read_text())
BUGS = [case for case in BUGS if case["verdict"] != "stable"]
KNOWN = json.loads((TESTS / "known_failures.json").read_text())


def at_its_witness(target, case):
    options = {"dtype": case["dtype"], "at": case["inputs"], "set": case.get("set")}
    if case["quantity"] == "value":
        result = stablab.evaluate(target, grad=False, **options)
        return row_of(result, output=case.get("output", 0))
    return row_of(stablab.evaluate(target, **options), "gradient", wrt=case["wrt"])


@pytest.mark.parametrize("case", BUGS, ids=lambda case: case["name"])
def test_a_reported_bug_has_its_cause_and_its_line(case):
    row = at_its_witness(f"{TESTS}/bugs/{case['name']}.py:bad", case)
    assert case["cause"] in row.kinds
    assert row.blame[0].line in case["culprit_lines"]


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: f"{case['target']}-{case['cause']}")
def test_a_known_failure_has_its_cause(case):
    assert case["cause"] in at_its_witness(case["target"], case).kinds


def explained(function, dtype="float32", quantity="value", **at):
    grad = None if quantity == "gradient" else False
    return row_of(stablab.explain(function, dtype=dtype, at=at or None, grad=grad), quantity)


def expression(entry):
    return entry.source[slice(*entry.columns)]


def softplus(x):
    return np.log(1 + np.exp(x))


def test_each_step_has_its_computed_and_exact_value():
    tail = math.exp(-20)
    power, total, result = explained(softplus, x=-20).steps
    assert [*map(expression, (power, total))] == ["np.exp(x)", "1 + np.exp(x)"]
    assert [float(x.exact) for x in (power, total, result)] == pytest.approx(
        [tail, 1 + tail, math.log1p(tail)], rel=1e-14, abs=0
    )
    assert (total.computed, result.computed) == (1, 0)
    assert (power.kind, total.kind) == (None, "absorption")
    assert (total.digits_lost, result.digits_lost) == (0, "all")


def test_it_finds_its_own_witness():
    row = explained(softplus, "float16")
    assert (row.witness.inputs, expression(row.blame[0])) == ({"x": 12}, "np.exp(x)")
    assert "exp(12) = 162755 overflows float16" in row.explanation


def test_an_exact_step_may_be_beyond_float64():
    power = explained(softplus, "float64", x=800).steps[0]
    assert (power.computed, power.exact[:7], power.exact[-5:]) == ("inf", "2.72637", "e+347")


def test_an_inner_inf_that_does_no_harm_is_not_blamed():
    def two_faults(x):
        vanishing = 1 / (1 + np.exp(x))
        return (x + 1e-6) - x + vanishing

    row = explained(two_faults, x=100)
    assert "overflow" not in row.kinds


@pytest.mark.parametrize(
    ("x", "kind", "partial"),
    [
        ([2.0**-13, 2.0**-13, 8192, 8192], "underflow", 2.0**-26),
        ([300, 300, 0.001], "overflow", 9e4),
    ],
)
def test_a_running_product_is_blamed_where_it_leaves_the_range(x, kind, partial):
    (blame,) = explained(lambda x: np.cumprod(x)[-1], "float16", x=x).blame
    assert blame.kind == kind
    assert f"reaches {partial:.6g} after 2 terms" in blame.detail


def test_an_ill_conditioned_problem_is_told_from_an_unstable_algorithm():
    def total(x):
        return x[0] + x[1] + x[2] + x[3]

    row = explained(total, "float16", x=[2048, 1, 1, -2048])
    assert (row.verdict, row.blame[0].kind) == ("inaccurate", "ill-conditioned")
    assert row.explanation.startswith("The algorithm is not at fault")
    assert explained(softplus, x=-20).explanation.startswith("The algorithm is at fault")


def test_a_sound_input_has_steps_and_no_blame():
    row = explained(softplus, x=1)
    assert (row.blame, [step.kind for step in row.steps]) == ([], [None] * 3)


def test_a_fault_inside_a_built_in_is_blamed_on_the_call():
    torch = pytest.importorskip("torch")
    row = explained(lambda x: 3 * torch.log_softmax(2 * x, -1), x=[0, -10])
    assert (expression(row.blame[0]), row.kinds) == ("torch.log_softmax(2 * x, -1)", ["absorption"])
    assert "inside torch.log_softmax" in row.explanation


def test_a_nan_gradient_is_followed_back_to_the_untaken_branch():
    torch = pytest.importorskip("torch")
    row = explained(lambda x: torch.where(x > 0, x, torch.exp(x)), quantity="gradient", x=96)
    assert [(expression(b), b.kind) for b in row.blame] == [
        ("torch.exp(x)", "overflow"),
        ("torch.exp(x)", "nan-gradient"),
    ]
    assert (row.steps[-1].backward, row.steps[-1].exact) == (True, "1")


def test_a_wrong_slope_at_a_kink_is_blamed_on_the_kink():
    torch = pytest.importorskip("torch")

    def shifted(x):
        return torch.relu(x) + torch.log1p(torch.exp(-x.abs()))

    row = explained(shifted, quantity="gradient", x=0)
    assert {expression(b) for b in row.blame} == {"torch.relu(x)", "x.abs()"}
    assert row.kinds == ["guard-bias"]


def torch_half_slope():
    torch = pytest.importorskip("torch")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    def function(x):
        y = torch.sin(x)
        return Square.apply(y) + 1

    return function


def jax_half_slope():
    jax = pytest.importorskip("jax")
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))

    def function(x):
        y = jax.numpy.sin(x)
        return square(y) + 1

    return function


@pytest.mark.parametrize("make", [torch_half_slope, jax_half_slope])
def test_a_wrong_hand_written_gradient_is_blamed_on_its_call(make):
    function = make()
    call, backward = explained(function, quantity="gradient", x=1).blame
    assert (call.line, call.kind) == (inspect.getsourcelines(function)[1] + 2, "guard-bias")
    assert "g * " in backward.source


def test_the_terminal_marks_the_culprit_beside_its_values(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(TESTS / "bugs")
    with pytest.raises(SystemExit, match="0"):
        main(["explain", "np_norm_tiny.py:bad", "--dtype", "float32", "--at", "x=[1e-30]"])
    lines = capsys.readouterr().out.splitlines()
    assert ["7", "squares", "=", "x", "*", "x"] in [line.split() for line in lines]
    assert [">", "x", "*", "x", "0", "1e-60", "all"] in [line.split() for line in lines]
    assert max(map(len, lines)) <= 80
