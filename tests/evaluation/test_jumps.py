"""A bisection's derivative is not its slope, and so is no truth for a gradient."""

import pytest
import torch

import stablab


def bisect_root(x):
    low, width = torch.zeros_like(x), 4.0
    for _ in range(30):
        width /= 2
        low = torch.where((low + width) ** 2 <= x, low + width, low)
    return low


def with_slope(factor):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.root = bisect_root(x)
            return ctx.root.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent / (factor * ctx.root)

    return lambda x: Root.apply(x)


def verdicts(function, **options):
    result = stablab.evaluate(function, dtype="float32", at={"x": [2.0, 3.0]}, **options)
    return [row.verdict for row in result.results], " ".join(result.notes)


@pytest.mark.parametrize("function", [with_slope(2), bisect_root])
def test_the_gradient_of_a_bisection_is_undecided_and_its_value_is_judged(function):
    found, notes = verdicts(lambda x: function(x) + x)
    assert found == ["stable", "undecided"] and "--reference in closed form" in notes


@pytest.mark.parametrize("factor, verdict", [(2, "stable"), (3, "unstable")])
def test_a_closed_form_judges_it(factor, verdict):
    assert verdicts(with_slope(factor), reference=lambda x: torch.sqrt(x))[0] == ["stable", verdict]


def test_a_straight_through_estimator_is_still_judged():
    assert verdicts(lambda x: x + (bisect_root(x) - x).detach()) == (["stable", "stable"], "")


def test_a_chain_of_decisions_with_a_true_slope_is_still_judged():
    def leaky(x):
        for _ in range(10):
            x = torch.where(x > 0, 0.9 * x + 0.1, 0.1 * x)
        return x

    assert verdicts(leaky) == (["stable", "stable"], "")
