"""Infinities, untaken branches, ties, kinks and singularities. Expected values are closed forms."""

import numpy as np
import pytest
from truth_checks import gradients, values

from stablab.formats import FLOAT16, FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph.build import eq, exp, log, sin, sqrt, where
from stablab.graph.formulas import norm, smallest
from stablab.graph.node import along, apply, argument
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

INF, NAN = np.inf, np.nan


@pytest.fixture(
    params=[{"fmt": FLOAT16}, {"fmt": FLOAT32}, {"fmt": FLOAT64}, {"certify": True}],
    ids=["float16", "float32", "float64", "certified"],
)
def goal(request):
    return request.param


def assert_is(exact, expected):
    """NaN stands for undefined."""
    assert not (exact.state == UNRESOLVED).any()
    np.testing.assert_allclose(exact.near[0], expected, rtol=1e-5, atol=1e-9)


def first(x):
    return b.index(x, 0)


def median(x):
    return b.index(along("sort", x), x.size // 2)


def at_top(x):
    y = exp(x)
    return where(eq(y, b.reduce("max", y)), x, 0)


@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda x: first(along("softmax", x)), [1, -INF, 1], 0.5, [0.25, 0, -0.25]),
        (lambda x: first(x - log(b.reduce("sum", exp(x)))), [3, -INF], 0, [0, 0]),
        (lambda x: b.reduce("logsumexp", x + np.array([0, -INF])), [2, 5], 2, [1, 0]),
        (lambda x: b.reduce("logsumexp", where(x < 0, -INF, x)), [-1, 4], 4, [0, 1]),
        (lambda x: b.reduce("max", x), [-INF, -3, -INF], -3, [0, 1, 0]),
        (lambda x: b.maximum(log(x * x), -5), 0, -5, 0),
        (lambda x: where(x > 0, sqrt(x), 2 * x), -1, -2, 2),
        (lambda x: where(x > 1, 1 / x, x), 0, 0, 1),
        (lambda x: where(x > 0, where(log(x) > 1, sqrt(x), log(x)), x), -1, -1, 1),
        (lambda x: where((x > 0) & (log(x) > 1), 0, x), -1, -1, 1),
        (lambda x: where(apply("isnan", sqrt(x)), x, sqrt(x)), -4, -4, 1),
        (
            lambda x: where(exp(x**9) > 1, sqrt(x), 3 * x),
            -(2.0**-20),
            -3 * 2.0**-20,
            3,
        ),  # undecided at first
        (lambda x: first(where(x > 0, along("log_softmax", sqrt(x)), x)), [-1, -2], -1, [1, 0]),
        (lambda x: first(where(x > 0, along("softmax", sqrt(x)), x)), [-1, -2], -1, [1, 0]),
        (lambda x: first(where(x > 0, along("sort", sqrt(x)), x)), [-1, -2], -1, [1, 0]),
        (lambda x: first(where(x > 0, along("cumprod", sqrt(x)), x)), [-1, -2], -1, [1, 0]),
        (lambda x: x * apply("detach", x), 3, 9, 3),
        (lambda x: x - apply("detach", x), 3, 0, 1),
        (lambda x: b.reduce("prod", x), [0, 2, 3], 0, [6, 0, 0]),
        (lambda x: b.reduce("sum", along("cumprod", x)), [2, 0, 3], 2, [1, 8, 0]),
        (lambda x: b.reduce("sum", at_top(x)), [1, 3, 2], 3, [0, 1, 0]),
    ],
)
def test_masks_and_untaken_branches(function, x, value, gradient, goal):
    assert_is(values(function, [x], **goal), value)
    found = gradients(function, [x], **goal)
    assert_is(found, gradient)
    assert_is(found.upper or found, gradient)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: along("softmax", x), [-INF, -INF], [NAN, NAN]),
        (lambda x: along("log_softmax", x), [0, -INF], [0, -INF]),
        (lambda x: b.reduce("logsumexp", x), [-INF, -INF], -INF),
        (lambda x: x * log(x), 0, NAN),
        (lambda x: 1 / x, 0, NAN),
        (lambda x: x - x, INF, NAN),
        (lambda x: where(sqrt(x) > 1, 1, 2), -1, NAN),
        (lambda x: along("sort", x), [2, -INF, INF, 2], [-INF, 2, 2, INF]),
        (lambda x: along("sort", exp(x)), [1, 0, 1], [1, np.e, np.e]),
        (lambda x: along("sort", sqrt(x)), [1, -1], [NAN, NAN]),
        (lambda x: along("argsort", x), [2, 1, 2, 1], [1, 3, 0, 2]),
        (lambda x: along("argmax", x), [1, 2, 2], [1]),
        (lambda x: along("argmax", 1 + exp(x)), [-300, -200, -250], [1]),
        (lambda x: b.gather(x, x, 0), [-1, 0, 3], [3, -1, NAN]),
        (lambda x: along("cumsum", b.index(x, slice(0))), [1], []),
        (lambda x: exp(x) - b.reduce("max", exp(x)), [0, 1], [1 - np.e, 0]),
        (lambda x: exp(x) >= b.reduce("max", exp(x)), [1, 2], [0, 1]),
        (lambda x: eq(exp(x), smallest(exp(x))), [1, 2], [1, 0]),
        (lambda x: eq(exp(x), exp(x)), 1, 1),
    ],
)
def test_values_at_infinities_and_ties(function, x, expected, goal):
    assert_is(values(function, [x], **goal), expected)


@pytest.mark.parametrize(
    ("function", "x", "low", "high"),
    [
        (abs, 0, -1, 1),
        (lambda x: b.maximum(x, 0), 0, 0, 1),
        (lambda x: apply("clip", x, -1, 2), 2, 0, 1),
        (lambda x: b.maximum(x, 0) + b.log1p(exp(-abs(x))), 0, 0.5, 0.5),
        (lambda x: b.maximum(x, 0) - b.maximum(-x, 0), 0, 1, 1),
        (lambda x: b.sign(x) * b.log1p(abs(x)), 0, 1, 1),
        (lambda x: b.maximum(exp(x), 1 + 2 * x), 0, 1, 2),
        (lambda x: b.reduce("max", x), [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]),
        (lambda x: b.reduce("max", exp(x)), [1, 1], [0, 0], [np.e, np.e]),
        (lambda x: b.reduce("sum", along("sort", x)), [1, 1, 1], [1] * 3, [1] * 3),
        (median, [1, 1, 1], [0] * 3, [1] * 3),
        (median, [2] * 7, [0] * 7, [1] * 7),
        (lambda x: first(b.gather(x, along("argmax", x), 0)), [5, 5], [0, 0], [1, 1]),
        (lambda x: where(eq(x, 0), 1, sin(x) / x), 0, 0, 0),
        (lambda x: where(eq(x, 0), 1, (exp(x) - 1) / x), 0, 0.5, 0.5),
        (lambda x: where(eq(x, 1), 1, log(x) / (x - 1)), 1, -0.5, -0.5),
        (lambda x: sqrt(x) * sqrt(x), 0, 1, 1),
        (lambda x: x * sqrt(x), 0, 0, 0),
        (lambda x: norm(x) ** 2, [0, 0], [0, 0], [0, 0]),
        (sqrt, 0, INF, INF),
        (lambda x: apply("acos", x), 1, -INF, -INF),
        (lambda x: apply("cbrt", x), 0, INF, INF),
        (lambda x: where(eq(x, 0), 0, x * log(x)), 0, -INF, -INF),
        (lambda x: sqrt(abs(x)), 0, -INF, INF),
        # Terms that diverge, though they are far below an ulp at every float.
        (lambda x: where(eq(x, 0), 0, x + 1e-30 * x * log(abs(x))), 0, -INF, -INF),
        (lambda x: where(eq(x, 1), 0, exp(x) - 1e-60 * (x - 1) * log(abs(x - 1))), 1, INF, INF),
        (lambda x: sin(x) + 1e-220 * sqrt(x), 0, INF, INF),
    ],
)
def test_gradients_lie_between_one_sided_limits(function, x, low, high, goal):
    found = gradients(function, [x], **goal)
    assert_is(found, low)
    assert_is(found.upper or found, high)
    assert ((found.state == INFINITE) == np.isinf(low)).all()


@pytest.mark.parametrize(
    ("function", "label", "x", "low", "high"),
    [
        (lambda t, x: where(eq(t, 1), 2 * x, 5 * x), 1, 3, 2, 2),
        (lambda t, x: where(eq(t, 1), 2 * x, 5 * x), 1, 0, 2, 2),  # the value does not jump here
        (lambda t, x: where(t >= 1, 2 * x, 5 * x), 1, 3, 2, 2),
        (lambda t, x: abs(b.sign(t)) * x, 0, 3, 0, 0),
        (lambda t, x: where(eq(t, 1), b.maximum(x, 0), -x), 1, 0, 0, 1),
        (lambda t, x: where(eq(t, 1) & (x < 9), b.maximum(x, 0), 0), 1, 0, 0, 1),
        (lambda t, x: where(eq(t, 1), x * sqrt(x) + x, 5 * x), 1, 0, 1, 1),
        (lambda t, x: b.floor(t) * (x * sqrt(x) + x), 2, 0, 2, 2),
        (lambda t, x: where(eq(t, 0), 0, t * log(x)), 0, 0, 0, 0),
        (lambda t, x: b.reduce("sum", where(eq(t, np.arange(2)), x, 0)), 1, [3, 4], [0, 1], [0, 1]),
        (lambda t, x: first(b.gather(x, along("argmax", t), 0)), [5, 5], [3, 4], [1, 0], [1, 0]),
    ],
)
def test_a_partial_derivative_holds_a_tested_argument_still(function, label, x, low, high, goal):
    _, found = gradients(function, [label], [x], **goal)
    assert_is(found, low)
    assert_is(found.upper or found, high)


def test_a_partial_derivative_holds_the_other_elements_still(goal):
    def mean_of_nonzero(x):
        return b.reduce("sum", x) / b.reduce("sum", where(eq(x, 0), 0.0, 1.0))

    found = gradients(mean_of_nonzero, [[0, 2, 0, 7]], **goal)[:, [1, 3]]
    assert_is(found, [0.5, 0.5])
    assert_is(found.upper, [0.5, 0.5])


def test_a_norm_at_zero_admits_the_unit_ball(goal):
    found = gradients(norm, [[0, 0, 0]], **goal)
    assert (found.near < -0.999).all()
    assert (found.upper.near > 0.999).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: where(eq(x, 0), 0, x * x * sin(1 / x)),  # oscillates
        lambda x: x - x * sqrt(x) ** 0.01,  # rises to 1, very slowly
        lambda x: x - x * sqrt(x) ** 0.0002,  # so slowly that it looks like a logarithm
        lambda x: where(eq(x, 0), 0, x + 1e-30 * x * log(-log(x))),
    ],
)
def test_a_limit_that_does_not_settle_is_not_guessed(function, goal):
    assert gradients(function, [0], **goal).state == UNRESOLVED


def test_a_kink_among_too_many_inputs_is_undefined():
    x = np.ones((2, Goal.most_nudged + 1))
    x[1, 0] = 2
    found = gradients(lambda x: b.reduce("max", x), x)
    assert (found.state == [[UNDEFINED], [KNOWN]]).all()


def test_kinks_beyond_the_work_allowed_are_undefined_and_poles_stay():
    x = [[1, 1, 0], [2, 2, 0], [3, 3, 0], [1, 2, 0]]
    found = gradients(lambda x: b.reduce("max", x) + sqrt(b.index(x, 2)), x, limit_work=36)
    assert found.state[:, :2].tolist() == [[KNOWN] * 2, *[[UNDEFINED] * 2] * 2, [KNOWN] * 2]
    assert (found.near[0, :2].tolist(), found.upper.near[0, :2].tolist()) == ([0, 0], [1, 1])
    assert (found.near[:, 2] == INF).all()


def test_a_one_sided_pole_stays_infinite_beyond_the_work_allowed():
    found = gradients(lambda x: b.reduce("sum", sqrt(b.maximum(x, 0))), [[0, 4]], limit_work=1)
    assert (found.near[0, 0], found.upper.near[0, 0]) == (0, INF)


def test_a_limit_beyond_mpmaths_ration_is_not_guessed():
    def ratio(x):
        return where(eq(x, 0), 1, (exp(x) - 1) / x)

    weights = np.arange(1.0, 5)
    found = gradients(ratio, np.zeros(4), fmt=FLOAT64, cotangent=weights, limit_work=64)
    assert found.state.tolist() == [KNOWN, KNOWN, UNRESOLVED, UNRESOLVED]
    np.testing.assert_allclose(found.near[:2], weights[:2] / 2)


def test_the_closest_answer_in_a_band():
    found = gradients(abs, [0, 0, 0, 5])
    closest = found.closest(np.array([0.25, 3, -2, 0]), FLOAT32)
    assert closest.near.tolist() == [0.25, 1, -1, 1]


@pytest.mark.parametrize(("test", "expected"), [("isnan", [0, 0, 1, 0]), ("isinf", [1, 1, 0, 0])])
def test_a_pole_is_infinite_and_not_nan(goal, test, expected):
    top, bottom = [[1, -2, 0, 1]], [[0, 0, 0, 3]]
    assert_is(values(lambda x, y: apply(test, x / y), top, bottom, **goal), expected)
    assert_is(values(lambda x, y: x / y, top, bottom, **goal), [NAN, NAN, NAN, 1 / 3])
    assert_is(values(lambda x, y: apply("isnan", x / y * y), top, bottom, **goal), [1, 1, 1, 0])


def test_integers_longer_than_a_float64_keep_every_bit(goal):
    n = argument("n", (), np.int64)
    batch = {"n": np.array([2**53 + 1, -(2**62) - 3, -(2**63), 2**63 - 1, 6])}
    found = enclose(Program([n - 4 * b.floor(n / 4)]), batch, Goal(**{"fmt": FLOAT32, **goal}))
    assert found.outputs[0].near.tolist() == [1, 1, 0, 3, 2]
