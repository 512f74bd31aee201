"""Running sums and products, monotonic attention, and the projections."""

import math
from fractions import Fraction
from itertools import accumulate, product

import numpy as np
import pytest
from checks import assert_defines, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import fprod, fsum
from op_runs import assert_gradient_is_exact, columns, run

import stablab
from stablab.errors import StablabError

ROW = [0.3, -1.25, 2.5, 0.7, 2.1]
TABLE = [[0.3, -1.25, 2.5], [0.9, 0.75, -0.5]]
ATTENTION = {"p": [0.1, 0.75, 1.0, 0.3, 0.6], "previous": [0.4, 0.1, 0.0, 0.3, 0.2]}
DIRECTIONS = [{"exclusive": e, "reverse": r} for e, r in product([False, True], repeat=2)]


def running(combine):
    def formula(x, exclusive=False, reverse=False, axis=-1):
        if axis == 0:
            return columns(formula(column, exclusive, reverse) for column in columns(x))
        places = range(len(x))
        return [combine(x[i + exclusive :] if reverse else x[: i + 1 - exclusive]) for i in places]

    return formula


def monotonic_attention(p, previous, axis=-1):
    """The chance of starting at some j, passing everything up to i, and stopping there."""
    if axis == 0:
        return columns(map(monotonic_attention, columns(p), columns(previous)))
    return [
        p[i] * fsum(previous[j] * fprod(1 - v for v in p[j:i]) for j in range(i + 1))
        for i in range(len(p))
    ]


def sparsemax(x, axis=-1):
    """Michelot's method: drop whatever is below the threshold, until nothing is."""
    if axis == 0:
        return columns(map(sparsemax, columns(x)))
    support = x
    while min(support) <= (threshold := (sum(support) - 1) / len(support)):
        support = [v for v in support if v > threshold]
    return [max(v - threshold, 0) for v in x]


def clip(x, lo=-40, hi=40):
    return [lo if v < lo else hi if v > hi else v for v in x]


CASES = [
    *(
        case
        for op, formula in (("cumsum", running(fsum)), ("cumprod", running(fprod)))
        for case in (
            *((op, formula, {"x": ROW}, chosen) for chosen in DIRECTIONS),
            (op, formula, {"x": TABLE}, {"axis": 0, "reverse": True}),
        )
    ),
    ("cumprod", running(fprod), {"x": [2.0, 0.0, 3.0]}, {}),
    ("monotonic_attention", monotonic_attention, ATTENTION, {}),
    ("monotonic_attention", monotonic_attention, {"p": [0.3], "previous": [0.9]}, {}),
    (
        "monotonic_attention",
        monotonic_attention,
        {
            "p": [[0.1, 0.5], [0.7, 0.2], [0.4, 0.9]],
            "previous": [[0.5, 0.1], [0.2, 0.8], [0.3, 0.1]],
        },
        {"axis": 0},
    ),
    ("sparsemax", sparsemax, {"x": ROW}, {}),
    ("sparsemax", sparsemax, {"x": TABLE}, {"axis": 0}),
    ("clip", clip, {"x": [-50.0, 0.1, 41.0]}, {}),
    ("clip", clip, {"x": ROW}, {"lo": 0.5, "hi": 2.2}),
]
each_case = pytest.mark.parametrize(
    ("op", "formula", "at", "chosen"), CASES, ids=[f"{case[0]}-{case[3]}" for case in CASES]
)


@each_case
def test_a_definition_is_its_formula(op, formula, at, chosen):
    assert_defines(op, formula, at, **chosen)


@each_case
def test_a_hand_written_gradient_is_the_exact_one(op, formula, at, chosen):
    assert_gradient_is_exact(f"{op}:stable", at, chosen)


@pytest.mark.parametrize("chosen", DIRECTIONS, ids=str)
@pytest.mark.parametrize("target", ["cumsum:sequential", "cumprod:direct", "cumprod:divide_no_nan"])
def test_a_shipped_gradient_is_right_away_from_zeros(target, chosen):
    assert_gradient_is_exact(target, {"x": ROW}, chosen)


def test_shipped_forms_are_right_on_ordinary_inputs():
    at = {**ATTENTION, "p": [0.1, 0.75, 0.5, 0.3, 0.6]}
    for name in ("recursive", "parallel"):
        expected = np.array(monotonic_attention(**at), float)
        np.testing.assert_allclose(run(f"monotonic_attention:{name}", at), expected, rtol=1e-14)
    for name in ("centered", "uncentered"):
        np.testing.assert_allclose(run(f"sparsemax:{name}", {"x": ROW}), sparsemax(ROW), rtol=1e-14)


def test_a_running_sum_comes_back_from_overflow():
    found = run("cumsum:stable", {"x": [1e308, 1e308, -1e308, -1e308, 3]})
    assert found.tolist() == [1e308, math.inf, 1e308, 0, 3]


def test_stable_attention_keeps_what_one_minus_p_rounds_away():
    p, length = 2.0**-55, 1025  # 1 − p rounds to 1
    at = {"p": [p] * length, "previous": [1] + [0] * (length - 1)}
    assert run("monotonic_attention:stable", at)[-1] == float(p * (1 - Fraction(p)) ** 1024)


def test_sparsemax_sees_a_tiny_score_one_below_the_largest():
    found = run("sparsemax:stable", {"x": [1, 2.0**-500, 2.0**-600]})
    assert found.tolist() == [1, 2.0**-501, 0]


@pytest.mark.parametrize(("dtype", "score"), [("float32", 1e20), ("float64", 1e154)])
def test_huge_tied_scores_share_their_gradient(dtype, score):
    at = {"x": [score, score]}
    result = stablab.evaluate("sparsemax:stable", at=at, dtype=dtype, cotangent=[1, 0])
    row = row_of(result, "gradient")
    assert (row.verdict, [float(v) for v in row.witness.exact]) == ("stable", [0.5, -0.5])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20))
def test_the_stable_cumsum_and_sparsemax_agree_with_rational_arithmetic(x):
    exact = [Fraction(v) for v in x]
    for op, expected in (("cumsum", list(accumulate(exact))), ("sparsemax", sparsemax(exact))):
        found = run(f"{op}:stable", {"x": x})
        np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-15, atol=2e-16)


@pytest.mark.parametrize(
    ("op", "at", "chosen", "message"),
    [
        ("clip", {"x": ROW}, {"lo": 2, "hi": 1}, "lo ≤ hi"),
        ("clip", {"x": ROW}, {"lo": "low"}, "two numbers"),
        ("cumsum", {"x": ROW}, {"reverse": "no"}, "true or false"),
        ("monotonic_attention", {**ATTENTION, "p": [0.5]}, {}, "one shape"),
        ("monotonic_attention", ATTENTION, {"axis": 1}, "from -1 to 0"),
    ],
)
def test_bad_input_is_named(op, at, chosen, message):
    with pytest.raises(StablabError, match=message):
        stablab.evaluate(op, at=at, set=chosen, dtype="float32")
