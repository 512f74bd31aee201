"""Planted faults are caught, and good code is left alone."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from checks import row_of

import stablab

IEEE = ["float16", "float32", "float64"]


def with_gradient(function, vjp):
    def copy(x):
        return function(x)

    copy.vjp = vjp
    return copy


def verdict(function, quantity="value", **options):
    options.setdefault("dtype", "float32")
    run = stablab.evaluate if "at" in options else stablab.sweep
    return row_of(run(function, **options), quantity)


def test_a_slightly_wrong_derivative_is_caught():
    right = with_gradient(np.sin, lambda g, x: g * np.cos(x))
    wrong = with_gradient(np.sin, lambda g, x: g * np.cos(x) * 1.01)
    options = {"range": {"x": (-3, 3)}, "samples": 300}
    assert verdict(right, "gradient", **options).verdict == "stable"
    row = verdict(wrong, "gradient", **options)
    assert (row.verdict, row.kinds[0], row.simulated) == ("unstable", "guard-bias", False)


@pytest.mark.parametrize("dtype", IEEE)
def test_an_error_of_a_hundred_ulps_is_caught(dtype):
    def off(x):
        y = np.exp(x)
        return y + 100 * np.spacing(y)

    row = verdict(off, reference="exp", dtype=dtype, range={"x": (-1, 1)}, samples=200, grad=False)
    assert row.verdict in ("inaccurate", "unstable")
    assert 98 < row.median_ulp < 102


@pytest.mark.parametrize("dtype", IEEE)
def test_a_sign_flipped_optimizer_step_is_unstable(dtype):
    def step(grad, v, lr=1e-3):
        return -lr * grad / (np.sqrt(v) + 1e-3)

    options = {"dtype": dtype, "range": {"grad": (-1, 1), "v": (0, 1)}, "samples": 200}
    assert verdict(lambda grad, v: -step(grad, v), reference=step, **options).verdict == "unstable"


@pytest.mark.parametrize("dtype", IEEE)
def test_an_all_zero_gradient_of_a_long_mean_is_unstable(dtype):
    mse = with_gradient(lambda x: np.mean((x - 0.25) ** 2), lambda g, x: np.zeros_like(x))
    at = {"x": np.random.default_rng(0).normal(size=256)}
    assert verdict(mse, "gradient", dtype=dtype, at=at).verdict == "unstable"


@pytest.mark.parametrize("dtype", IEEE)
def test_a_masked_logit_does_not_excuse_garbage_beside_it(dtype):
    def garbage(x):
        right = x - np.max(x) - np.log(np.sum(np.exp(x - np.max(x))))
        return right + np.array([0.5, -0.5, 0], x.dtype)

    at = {"x": [1, 0.5, -np.finfo(dtype).max / 2]}
    assert verdict(garbage, reference="log_softmax", dtype=dtype, at=at).verdict == "unstable"


def test_two_pass_variance_of_a_constant_row_is_stable():
    def variance(x):
        return np.mean((x - np.mean(x)) ** 2)

    row = verdict(variance, at={"x": [0.1] * 7}, dtype="float64")
    assert float(row.witness.exact[0]) == 0 < row.witness.computed[0]
    assert row.verdict != "unstable"


def test_a_long_dot_product_with_cancelling_terms_is_not_condemned():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 2000)).astype(np.float32)
    x[-1] -= np.dot(x, y) / y[-1]
    row = verdict(lambda x, y: np.sum(x * y), at={"x": x, "y": y}, grad=False)
    assert row.max_ulp > 1e4
    assert row.verdict != "unstable"
    assert "ill-conditioned" in row.kinds


def test_autograds_zero_at_a_false_kink_is_a_bug():
    row = verdict(
        lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-np.abs(x))), "gradient", at={"x": 0}
    )
    assert (row.verdict, row.witness.computed, float(row.witness.exact[0])) == (
        "unstable",
        [0],
        0.5,
    )


@pytest.mark.parametrize(
    "slope, expected", [(0, "stable"), (0.3, "stable"), (1, "stable"), (-1, "unstable")]
)
def test_anything_between_the_one_sided_limits_is_right(slope, expected):
    relu = with_gradient(
        lambda x: np.maximum(x, 0), lambda g, x: g * np.where(x == 0, slope, x > 0)
    )
    assert verdict(relu, "gradient", at={"x": 0}).verdict == expected


def test_a_true_infinite_slope_warns_but_a_nan_gradient_fails():
    root = verdict(np.sqrt, "gradient", at={"x": 0})
    assert (root.verdict, root.kinds) == ("inaccurate", ["singular-gradient"])
    length = verdict(lambda x: np.sqrt(np.sum(x * x)), "gradient", at={"x": [0, 0]})
    assert length.verdict == "unstable"
    assert "nan-gradient" in length.kinds


def test_what_is_outside_the_domain_or_the_range_is_excluded_with_its_gradient():
    result = stablab.evaluate(
        lambda x: np.exp(x) * np.sqrt(x), dtype="float16", at={"x": [-1, 1, 20]}
    )
    for row in result.results:
        assert (row.verdict, row.points, row.excluded, row.nonfinite) == ("stable", 3, 2, 0)
    assert row_of(result).witness.exact[0] == "undefined"
    assert float(row_of(result).witness.exact[2]) == pytest.approx(math.exp(20) * math.sqrt(20))


def test_nothing_to_judge_is_undecided():
    row = verdict(np.log, range={"x": (-2, -1)}, samples=50, grad=False)
    assert (row.verdict, row.excluded, row.max_ulp, row.median_ulp) == ("undecided", 50, None, None)


def test_an_unresolved_truth_is_undecided():
    row = verdict(lambda x: np.floor(np.sin(x) ** 2 + np.cos(x) ** 2), at={"x": 0.7}, grad=False)
    assert (row.verdict, row.unresolved, row.witness.exact) == ("undecided", 1, ["unresolved"])


def test_an_inf_within_the_slack_of_overflow_is_excluded():
    row = verdict(lambda x: x * 1.5 / 1.5, dtype="float16", at={"x": [1, 65504]}, grad=False)
    assert (row.verdict, row.excluded) == ("stable", 1)
    assert verdict(lambda x: x * 1.5 / 1.5, dtype="float16", at={"x": 6e4}).verdict == "unstable"


@pytest.mark.parametrize("dtype, expected", [("float32", "stable"), ("float16", "unstable")])
def test_flushing_subnormal_results_is_allowed_outside_float16(dtype, expected):
    def flushed(x):
        y = x / 4
        return np.where(np.abs(y) < np.finfo(x.dtype).tiny, 0, y)

    at = {"x": float(np.finfo(dtype).tiny) * 2}
    assert verdict(flushed, reference=lambda x: x / 4, dtype=dtype, at=at).verdict == expected


@pytest.mark.parametrize("dtype, expected", [("float32", "inaccurate"), ("float16", "unstable")])
def test_trouble_at_subnormal_inputs_only_warns_outside_float16(dtype, expected):
    at = {"x": float(np.finfo(dtype).smallest_subnormal)}
    assert verdict(lambda x: x * (1 / x), dtype=dtype, at=at).verdict == expected


@pytest.mark.parametrize("dtype, size", [("float32", 1e20), ("float64", 1e154)])
def test_a_tie_between_huge_inputs_has_its_true_gradient(dtype, size):
    def sparsemax(x):
        return np.maximum(x - np.maximum(np.max(x) - 1, (x[0] + x[1] - 1) / 2), 0)

    row = verdict(sparsemax, "gradient", dtype=dtype, at={"x": [size, size]}, cotangent=[1, 0])
    assert [float(x) for x in row.witness.exact] == [0.5, -0.5]


def test_a_finite_limit_beyond_the_range_is_excluded_not_singular():
    steep = with_gradient(lambda x: 1e6 * np.sqrt(x) * np.sqrt(x), lambda g, x: g * np.inf)
    row = verdict(steep, "gradient", dtype="float16", at={"x": [0]})
    assert (row.excluded, row.kinds, float(row.witness.exact[0])) == (1, [], 1e6)


# At 1.5 the identity's slack is 2 ulps and eps·scale is 1.5, so the thresholds are 20 and 70 ulps;
# √eps·row is 48 ulps in float16 and 4,344 in float32.
@pytest.mark.parametrize(
    "dtype, ulps, expected",
    [
        ("float16", 20, "stable"),
        ("float16", 21, "inaccurate"),
        ("float16", 70, "inaccurate"),
        ("float16", 71, "unstable"),
        ("float32", 4344, "inaccurate"),
        ("float32", 4345, "unstable"),
    ],
)
def test_the_thresholds_are_where_the_rule_puts_them(dtype, ulps, expected):
    def off(x):
        return x + ulps * np.spacing(x)

    assert verdict(off, reference=lambda x: x, dtype=dtype, at={"x": 1.5}).verdict == expected


@pytest.mark.parametrize("error, expected", [(0.49, "stable"), (0.51, "inaccurate")])
def test_a_quarter_of_the_result_is_too_much_however_ill_conditioned(error, expected):
    options = {"reference": lambda x, y: x - y, "dtype": "float16", "at": {"x": 2048, "y": 2046}}
    row = verdict(lambda x, y: x - y + error, **options)
    assert (row.verdict, row.kinds[0]) == (expected, "ill-conditioned")


@pytest.mark.parametrize("unresolved, expected", [(1, "stable"), (2, "undecided")])
def test_more_than_one_percent_unresolved_is_undecided(unresolved, expected):
    data = {"x": np.where(np.arange(100) < unresolved, 0.7, 0)}
    row = verdict(lambda x: np.floor(np.sin(x) ** 2 + np.cos(x) ** 2), data=data, grad=False)
    assert (row.verdict, row.unresolved) == (expected, unresolved)


def test_a_mask_leaves_the_finite_gradients_to_be_judged():
    options = {"dtype": "float32", "at": {"x": [0, -np.inf, 0]}, "cotangent": [1, 0, 0]}
    good = verdict("log_softmax:stable", "gradient", **options)
    assert (good.verdict, [float(x) for x in good.witness.exact]) == ("stable", [0.5, 0, -0.5])
    assert verdict("log_softmax:log_of_softmax", "gradient", **options).verdict == "unstable"
    scaled = stablab.evaluate(lambda x, w: x * w, dtype="float32", at={"x": [1, -np.inf], "w": 2})
    assert row_of(scaled, "gradient", wrt="w").excluded == 1


@pytest.mark.parametrize("error, expected", [(0, "inaccurate"), (1e-5, "unstable")])
def test_a_whole_row_in_a_tail_may_lose_its_digits_but_not_be_wrong(error, expected):
    """In float32, 1 + tanh(-15) is 0 and not 1.9e-13. Ordinary results are near 1."""

    def gate(x):
        return 1 + np.tanh(x + np.mean(x))

    row = verdict(lambda x: gate(x) + error, reference=gate, at={"x": [-7, -8, -9]}, grad=False)
    assert float(row.witness.exact[0]) == pytest.approx(2 / (1 + math.exp(30)))
    assert row.verdict == expected


def test_a_row_with_no_digit_right_is_inaccurate_though_rounding_explains_it():
    def centred(x):
        return x - np.mean(x)

    options = {"reference": centred, "dtype": "float16", "at": {"x": [1024] * 4}, "grad": False}
    row = verdict(lambda x: centred(x) + 0.01, **options)
    assert (row.verdict, row.kinds[0]) == ("inaccurate", "ill-conditioned")


def test_one_nan_where_the_truth_is_unresolved_is_undecided():
    def one(x):
        return np.floor(np.sin(x) ** 2 + np.cos(x) ** 2)

    options = {"reference": one, "data": {"x": np.append(np.zeros(199), 0.7)}, "grad": False}
    row = verdict(lambda x: np.where(x > 0, np.nan, one(x)), **options)
    assert (row.verdict, row.unresolved) == ("undecided", 1)


def test_a_fast_rung_that_is_wrong_stops_the_sweep(monkeypatch):
    faulty = SimpleNamespace(**{**vars(np), "exp": lambda x: np.exp(x) * 1.001})
    monkeypatch.setattr("stablab.truth.float_intervals.np", faulty)
    with pytest.raises(RuntimeError, match="two rungs of the truth disagree"):
        verdict(np.exp, range={"x": (1, 2)}, samples=64, grad=False)


def test_a_mask_of_minus_infinity_is_judged_as_a_very_low_logit_is():
    def mean_under_softmax(w, x):
        weights = np.exp(x - x.max())
        return np.sum(w * weights) / np.sum(weights)

    for low in (-1e4, -math.inf):
        at = {"w": [1, 1.001, 1.002, 5], "x": [0.1, 0.2, 0.3, low]}
        rows = stablab.evaluate(mean_under_softmax, at=at, dtype="float32", grad=True).results
        (row,) = (x for x in rows if x.wrt == "x")
        assert (
            row.max_ulp > 100 and row.verdict == "stable"
        )  # the weights' own rounding explains it
