"""Where shortcuts to the truth go wrong, hang or never settle."""

from decimal import Decimal
from fractions import Fraction

import arb_oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import libmp
from test_truth_primitives import CASES
from truth_checks import (
    RUNGS,
    SEED,
    gradients,
    is_finite,
    misses,
    on_rung,
    rung_name,
    traced,
    values,
    whole_range,
    wrong,
)

from stablab.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS
from stablab.graph import build as b
from stablab.graph.build import cos, exp, log, sin, sqrt, square
from stablab.graph.formulas import mean, ndtr
from stablab.graph.node import along, apply
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNRESOLVED
from stablab.truth.ladder import PRECISIONS
from stablab.truth.multiprecision import elementary
from stablab.truth.multiprecision.rung import MpIntervals
from stablab.truth.program import Program


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softmax(x):
    weights = exp(x - b.reduce("max", x))
    return weights / b.reduce("sum", weights)


def one_pass_deviation(x):
    return sqrt(mean(square(x)) - square(mean(x)))


def certified(function, x, **goal):
    return Decimal(values(function, [x], fmt=FLOAT64, certify=True, **goal).texts()[0])


@pytest.mark.parametrize("rewrite", [False, True])
def test_two_precisions_that_agree_are_not_believed(rewrite):
    found = certified(lambda x: log(1 + exp(x)), -402.8, rewrite=rewrite)
    assert abs(found / Decimal.from_float(-402.8).exp() - 1) < 1e-20


@pytest.mark.parametrize("rung", RUNGS, ids=rung_name)
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (exp(x) - 1 - x) / square(x), 2.0**-80),  # mpmath.iv gives [0, 0]
        (lambda x: log(0.25 + x), 2.0**-100),  # mpmath gives 3e-30
        (lambda x: log(0.25 + x), 2.0**-400),
        (lambda x: apply("acosh", 1 + x), 2.0**-60),  # mpmath loses half its bits
        (lambda x: apply("acosh", 1 + x), 2.0**-120),
    ],
)
def test_traps_in_mpmath(rung, function, x):
    _, output, batch = traced(function, [x])
    truth = arb_oracle.evaluate(output, batch)
    assert not misses(rung, on_rung(rung, Program([output], rewrite=False), batch), truth).any()
    exact = values(function, [x], fmt=FLOAT64, rewrite=False)
    assert exact.state == KNOWN
    assert not wrong(exact, truth)


def test_a_tiny_term_added_to_a_result_with_guard_bits():
    """mpmath rounds such a sum as if the term were below the result's last bit."""
    _, output, batch = traced(lambda s, u: apply("zeta", s, 1.0) - u / 3, [133, 134], [2**-131] * 2)
    rung, truth = MpIntervals(128), arb_oracle.evaluate(output, batch, 600)
    assert is_finite(truth).all()
    assert not misses(rung, on_rung(rung, Program([output]), batch), truth).any()


@given(st.integers(130, 400), st.integers(130, 400), st.sampled_from([1, -1]))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_sums_of_long_operands_round_outward(gap, depth, sign):
    near_one = libmp.from_man_exp(2**gap - sign, -gap)
    term = libmp.from_man_exp(sign * (2**400 + 1), -400 - depth)
    low, high = elementary.add((near_one, near_one), (term, term), 64)
    exact = libmp.mpf_add(near_one, term)  # with no precision, it does not round
    assert libmp.mpf_le(low, exact) and libmp.mpf_le(exact, high)


def test_a_rewrite_settles_what_precision_cannot():
    def function(x):
        return log(1 - sigmoid(x))

    assert values(function, [1e30], rewrite=False).state == UNRESOLVED
    assert values(function, [1e30]).near == -1e30


def test_common_subexpressions_are_shared():
    assert values(lambda x: b.sign(sin(exp(x)) - sin(exp(b.cast(x, np.float32)))), [1.5]).near == 0


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("length", [3, 8])
def test_exact_operations_are_not_padded(fmt, length):
    rows = np.repeat(whole_range(fmt, 40, np.random.default_rng(SEED))[:, None], length, axis=1)
    assert (values(one_pass_deviation, rows, fmt=fmt).near == 0).all()


def test_an_undecided_comparison_takes_both_branches():
    def tie(x):
        return square(sqrt(x)) < x

    assert values(lambda x: b.where(tie(x), square(sqrt(x)), x), [2]).near == pytest.approx(2)
    assert values(lambda x: b.where(tie(x), 1, x), [2]).state == UNRESOLVED


def test_the_truth_is_rounded_once():
    # Through float64 this falls on a float16 tie, and then goes down.
    exact = values(lambda x: x + 2.0**-11 + 2.0**-70, [1], fmt=FLOAT16, certify=True)
    ulps = Fraction(exact.near[0] - 1) * 2**10 + Fraction(exact.offset[0])
    assert ulps == Fraction(1, 2) + Fraction(1, 2**60)


def test_a_subnormal_is_rounded_once():
    # At 53 bits this falls on a tie between two subnormals, and then goes down to the even one.
    least = FLOAT64.smallest_subnormal
    exact = values(lambda x: (x + 2.0**-70) * least, [2.5], fmt=FLOAT64, certify=True)
    assert exact.near == 3 * least


def test_constants_count_in_full_and_casts_do_nothing():
    exact = values(lambda x: (b.cast(x, np.float16) + 1e-12 - 1) * 1e12, [1], fmt=FLOAT16)
    assert exact.near == pytest.approx(1, abs=1e-5)


def test_the_range_ends_half_an_ulp_past_the_largest_value():
    exact = values(lambda x: 65504 + x, [15.99, 16, -131024], fmt=FLOAT16)
    assert exact.state.tolist() == [KNOWN, BEYOND_RANGE, BEYOND_RANGE]


@pytest.mark.parametrize(
    ("function", "x", "state", "near"),
    [
        (lambda x: exp(exp(x)), 1e8, BEYOND_RANGE, np.inf),
        (lambda x: exp(exp(x)), 1e10, BEYOND_RANGE, np.inf),
        (lambda x: -exp(exp(exp(exp(exp(x))))), 1e300, BEYOND_RANGE, -np.inf),
        (lambda x: exp(-exp(exp(x))), 1e300, KNOWN, 0),
        (lambda x: exp(exp(x)) * (x - 1e10), 1e10, KNOWN, 0),
        (lambda x: log(2 * exp(x)), 1e300, KNOWN, 1e300),
        (lambda x: apply("pow", x, x), 1e300, BEYOND_RANGE, np.inf),
        (lambda x: apply("pow", -1.0, x), 1e300, KNOWN, 1),
        (lambda x: x**1e300, 1 - 2.0**-53, KNOWN, 0),
        (lambda x: apply("erfc", x), 1e300, KNOWN, 0),
        (lambda x: apply("lgamma", exp(x)), 1e5, BEYOND_RANGE, np.inf),
        (lambda x: apply("ndtri", ndtr(x)), -1e5, KNOWN, -1e5),
        (lambda x: sin(exp(x)), 1e5, UNRESOLVED, np.nan),
        (lambda x: sin(exp(x)) / exp(x), 1e5, KNOWN, 0),
    ],
)
def test_towers_and_huge_arguments(function, x, state, near):
    exact = values(function, [x], fmt=FLOAT64, certify=True)
    np.testing.assert_equal((exact.state[0], exact.near[0]), (state, near))
    assert exact.texts()[0]


@pytest.mark.parametrize("name", CASES)
def test_no_argument_is_too_large_or_too_small(name):
    function, arity = CASES[name]

    def towering(x, y):
        high, higher = y * exp(x), y * exp(y * exp(x))
        return b.stack([function(*xs[:arity]) for xs in [(high, higher, y), (higher, high, y)]])

    x, y = (
        v.ravel() for v in np.meshgrid([-1e300, -1e9, -1400, 1400, 9e3, 1e9, 1e300], [-1.0, 1.0])
    )
    _, output, batch = traced(towering, x, y)
    truth = arb_oracle.evaluate(output, batch, 200)
    for rung in RUNGS[:-1]:
        assert not misses(rung, on_rung(rung, Program([output], rewrite=False), batch), truth).any()


@pytest.mark.parametrize(
    "name", ["exp", "sin", "atan", "erf", "erfcx", "ndtri", "lgamma", "polygamma 1", "i1e", "cbrt"]
)
def test_functions_return_at_the_precision_cap(name):
    x = [1e-300, 0.9, 40, 310, 1e300]
    _, output, batch = traced(lambda x: CASES[name][0](x / 3), x)
    rung = MpIntervals(PRECISIONS[-1])
    truth = arb_oracle.evaluate(output, batch, 3200)
    assert is_finite(truth).any()
    assert not misses(rung, on_rung(rung, Program([output]), batch), truth).any()


def tanh(x):
    return apply("tanh", x)


def smaller_root(row):
    p, q = b.index(row, 0), b.index(row, 1)
    return (-p + sqrt(square(p) - 4 * q)) / 2


CANCELLING = {
    "sqrt(x+1) - sqrt(x)": lambda x: sqrt(x + 1) - sqrt(x),
    "sqrt(x²+1) - x": lambda x: sqrt(x * x + 1) - x,
    "(1 - cos x)/x²": lambda x: (1 - cos(x)) / x**2,
    "(x - sin x)/x³": lambda x: (x - sin(x)) / x**3,
    "(exp x - 1 - x)/x²": lambda x: (exp(x) - 1 - x) / x**2,
    "log(1 - sigmoid x)": lambda x: log(1 - sigmoid(x)),
    "log(1 - exp x/(1 + exp x))": lambda x: log(1 - exp(x) / (1 + exp(x))),
    "logit(sigmoid x)": lambda x: log(sigmoid(x) / (1 - sigmoid(x))),
    "log(1 + exp x) - x": lambda x: log(1 + exp(x)) - x,
    "log(exp x - 1)": lambda x: log(exp(x) - 1),
    "1 - tanh²": lambda x: 1 - tanh(x) ** 2,
    "log(1 - tanh²)": lambda x: log(1 - tanh(x) ** 2),
    "tanh from exp": lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)),
    "cosh - sinh": lambda x: apply("cosh", x) - apply("sinh", x),
    "log(x+1) - log(x)": lambda x: log(x + 1) - log(x),
    "log(x + sqrt(x²+1))": lambda x: log(x + sqrt(x * x + 1)),
    "1/x - 1/tan x": lambda x: 1 / x - 1 / apply("tan", x),
    "1/(x+1) - 1/x": lambda x: 1 / (x + 1) - 1 / x,
    "sin(x+1) - sin(x)": lambda x: sin(x + 1) - sin(x),
    "atan(x+1) - atan(x)": lambda x: apply("atan", x + 1) - apply("atan", x),
    "cbrt(x+1) - cbrt(x)": lambda x: apply("cbrt", x + 1) - apply("cbrt", x),
    "log(1 - ndtr x)": lambda x: log(1 - ndtr(x)),
    "log(1 - (1 + erf x)/2)": lambda x: log(1 - 0.5 * (1 + apply("erf", x))),
}
CANCELLING_ROWS = {
    "log(1 - softmax)": lambda x: log(1 - softmax(x)),
    "log1p(-softmax)": lambda x: b.log1p(-along("softmax", x)),
    "entropy": lambda x: b.reduce("sum", -softmax(x) * log(softmax(x))),
    "quadratic formula": smaller_root,
    "one-pass deviation": one_pass_deviation,
}


def sweep(name, fmt, count):
    """The share of values, and of gradients, left unresolved."""
    rng = np.random.default_rng(SEED)
    if name in CANCELLING:
        function, x = CANCELLING[name], whole_range(fmt, count, rng)
    else:
        function, x = CANCELLING_ROWS[name], whole_range(fmt, count // 2 * 3, rng).reshape(-1, 3)
        x[:2] = x[:2, :1]  # constant rows
    _, output, batch = traced(function, x)
    exact = values(function, x, fmt=fmt)
    assert not wrong(exact, arb_oracle.evaluate(output, batch, 1200), fmt).any()
    slopes = gradients(function, x, fmt=fmt, cotangent=rng.normal(size=output.shape))
    return [np.mean(found.state == UNRESOLVED) for found in (exact, slopes)]


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("name", [*CANCELLING, *CANCELLING_ROWS])
def test_cancelling_formulas_resolve_over_the_whole_range(name, fmt):
    assert max(sweep(name, fmt, {FLOAT64: 24, FLOAT32: 60}.get(fmt, 100))) < 0.01


def test_a_tiny_value_with_the_longest_mantissa_can_be_printed():
    rung = MpIntervals(16384)
    (text,) = rung.decimals(rung.functions["exp"](rung.exact(np.array([-5000.0]))), 22)
    assert abs(Decimal(text) / Decimal(-5000).exp() - 1) < 1e-20
