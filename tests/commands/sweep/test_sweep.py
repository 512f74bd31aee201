"""The result document, and how users' functions and options are taken."""

import json
import math
from functools import partial

import mpmath
import numpy as np
import pytest
from checks import assert_exact, row_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.formats import FORMATS
from stablab.inputs import families, literals

QUICK = {"dtype": "float32", "samples": 300}


def softplus(x, beta=1.0):
    return np.log(1 + np.exp(beta * x)) / beta


def test_softmax_breaks_where_it_should():
    result = stablab.compare(
        "softmax:naive", "softmax:shifted", dtype="float16,bfloat16", samples=1000
    )
    naive = row_of(result, target="softmax:naive", dtype="float16")
    assert (naive.verdict, naive.kinds[0]) == ("unstable", "overflow")
    assert 9.5 < float(naive.where[0].removeprefix("largest logit ≥ ")) < 12
    assert row_of(result, target="softmax:shifted", dtype="float16").verdict == "stable"
    assert (
        row_of(result, "gradient", target="softmax:shifted", dtype="float16").verdict != "unstable"
    )
    long = row_of(result, target="softmax:shifted", dtype="bfloat16")
    assert (long.verdict, long.kinds[0]) == ("unstable", "accumulation")
    assert len(long.witness.inputs["x"]) > 256
    short = stablab.sweep("softmax:shifted", dtype="bfloat16", shape={"x": 8}, samples=1000)
    assert short.verdict != "unstable"


def test_the_document_is_strict_json_with_the_contracts_keys():
    document = stablab.sweep("softplus:naive", dtype="half", samples=500).to_dict()
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    assert (document["schema"], document["command"]) == (1, "sweep")
    value, gradient = document["results"]
    expected = {"target": "softplus:naive", "dtype": "float16", "output": 0, "wrt": None}
    expected |= {"simulated": False, "verdict": "unstable", "points": 500, "max_ulp": "inf"}
    assert value.items() >= expected.items()
    assert value["kinds"][:2] == ["overflow", "absorption"]
    assert value["witness"]["inputs"] == {"x": 11.09375}  # the first float16 above log(65520)
    assert_exact(value["witness"]["exact"], [mpmath.log1p(mpmath.exp(11.09375))], "float16")
    assert (gradient["output"], gradient["wrt"], gradient["simulated"]) == (None, "x", True)


def test_a_seed_fixes_the_results():
    first, again, other = (stablab.sweep(softplus, seed=seed, **QUICK) for seed in (3, 3, 4))
    assert first.to_dict() == again.to_dict() != other.to_dict()


def test_a_target_gets_the_same_inputs_alone_and_beside_others():
    alone = row_of(stablab.sweep("logsumexp:naive", **QUICK))
    together = row_of(stablab.sweep("logsumexp", **QUICK), target="logsumexp:naive")
    assert (alone.nonfinite, alone.witness) == (together.nonfinite, together.witness)


def test_eval_has_twenty_correct_digits():
    row = row_of(stablab.evaluate(softplus, dtype="float16", at={"x": -3}, set={"beta": 0.1}))
    with mpmath.workdps(50):
        beta = mpmath.mpf(0.1)
        assert (
            abs(mpmath.mpf(row.witness.exact[0]) * beta / mpmath.log1p(mpmath.exp(-3 * beta)) - 1)
            < 1e-20
        )


def test_a_constant_counts_in_full_though_the_format_loses_it():
    row = row_of(stablab.evaluate(lambda x: np.log(x + 1e-12), dtype="float16", at={"x": 0}))
    assert float(row.witness.exact[0]) == pytest.approx(math.log(1e-12))
    assert (row.verdict, row.kinds[0]) == ("unstable", "underflow")


def test_settings_become_arguments_and_arguments_settings():
    swept = stablab.sweep(softplus, range={"beta": (1, 2)}, **QUICK)
    assert [row.wrt for row in swept.results] == [None, "x", "beta"]
    fixed = stablab.evaluate(lambda x, y: x * y, dtype="float16", at={"x": 1}, set={"y": 0.1})
    assert [row.wrt for row in fixed.results] == [None, "x"]
    assert float(fixed.results[0].witness.exact[0]) == 0.1


@pytest.mark.parametrize("function", [np.expm1, partial(softplus, beta=2.0), lambda x: math.erf(x)])
def test_any_callable_will_do(function):
    row = row_of(stablab.sweep(function, range={"x": (0.5, 3)}, **QUICK))
    assert (row.verdict, row.points) == ("stable", 300)


def test_python_conditions_follow_the_exact_values():
    def branchy(x):
        if x + 1 == 1:  # true in float32 for a tiny x, but exactly only at 0
            return x * 0
        return 1 / x

    row = row_of(stablab.evaluate(branchy, dtype="float32", at={"x": 2**-30}))
    assert (row.witness.computed, float(row.witness.exact[0])) == ([0], 2**30)


def test_a_gradient_at_a_python_branch_comes_from_the_limits():
    def ratio(x):
        return 1.0 + 0 * x if x == 0 else np.expm1(x) / x

    row = row_of(stablab.evaluate(ratio, dtype="float32", at={"x": 0}), "gradient")
    assert_exact(row.witness.exact, [0.5], "float32")
    assert row.verdict == "unstable"


def test_masks_are_followed_in_a_sweep():
    def entropy(p):
        return -np.sum(p[p > 0] * np.log(p[p > 0]))

    row = row_of(stablab.sweep(entropy, range={"p": (0, 1)}, grad=False, **QUICK))
    assert (row.verdict, row.unresolved, row.excluded) == ("stable", 0, 0)


def test_a_generator_supplies_the_inputs():
    def simplex(rng):
        return {"p": rng.dirichlet(np.ones(5)), "label": rng.integers(5)}

    result = stablab.sweep(lambda p, label: -np.log(p[label]), inputs=simplex, **QUICK)
    assert [row.wrt for row in result.results] == [None, "p"]
    assert sum(row_of(result).witness.inputs["p"]) == pytest.approx(1, abs=1e-6)
    assert (result.verdict, row_of(result).excluded) == ("stable", 0)


def test_a_position_dependent_function_is_not_taken_one_number_at_a_time():
    row = row_of(stablab.sweep(lambda x: x * np.arange(len(x), dtype=x.dtype), **QUICK))
    assert (row.verdict, len(row.witness.inputs["x"])) == ("stable", 8)


def test_several_outputs_and_a_given_cotangent():
    at, weights = {"x": [2, 3]}, [[1, 10], 100]
    result = stablab.evaluate(
        lambda x: (x * x, np.sum(x)), dtype="float32", at=at, cotangent=weights
    )
    assert [row.output for row in result.results] == [0, 1, None]
    assert [float(x) for x in row_of(result, "gradient").witness.exact] == [104, 160]


def test_a_wider_output_is_judged_unrounded_and_noted():
    result = stablab.evaluate(lambda x: x / np.sqrt(2), dtype="float16", at={"x": [1]})
    assert row_of(result).max_ulp == 0
    assert "returns float64, judged unrounded, for inputs in float16" in result.notes[0]


def test_a_format_that_cannot_hold_the_input_is_reported_and_skipped():
    result = stablab.evaluate("exp:direct", dtype="float16,float32", at={"x": -1e5})
    assert {row.dtype for row in result.results} == {"float32"}
    assert result.notes == ["float16 is skipped: it cannot hold x = -100000, beyond ±65504"]


def test_an_untraceable_function_is_judged_through_a_reference():
    def opaque(values):
        return np.frombuffer(np.exp(values).tobytes(), values.dtype)

    with pytest.raises(stablab.StablabError, match="--reference"):
        stablab.sweep(opaque, **QUICK)
    assert stablab.sweep(opaque, reference="exp", **QUICK).verdict == "stable"


formats = st.sampled_from(list(FORMATS.values()))
ends = st.floats(allow_nan=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(formats, ends, ends, st.sampled_from([(), (1,), (5,), (2, 3)]))
def test_drawn_inputs_are_values_of_the_format_within_the_range(fmt, first, second, shape):
    low, high = sorted([first, second])
    if fmt.inside(low, high) is None:
        return
    domains = dict.fromkeys("xy", families.Domain(shape, low, high))
    rng = np.random.default_rng(0)
    for batch in (families.draw(rng, fmt, domains, 64, [0.3]), families.benign(fmt, domains)):
        for x in batch.values():
            assert ((x >= low) & (x <= high) & np.isfinite(x) & (fmt.round(x) == x)).all()


def test_the_families_include_the_hard_cases():
    fmt, domains = FORMATS["float32"], dict.fromkeys("xy", families.Domain((8,)))
    batch = families.draw(np.random.default_rng(0), fmt, domains, 4096, [40.0])
    x, spread = batch["x"], np.ptp(batch["x"], axis=1)
    assert {0, 1, -1, 1e4, -1e4, fmt.smallest_subnormal, 40, float(fmt.step(40, 1))} <= set(x.flat)
    assert (x == 0).all(axis=1).any()
    assert ((spread == 0) & (x[:, 0] != 0)).any()
    assert ((spread > 0) & (spread < np.abs(x).min(axis=1) * 1e-5)).any()
    assert set(np.argmax(x[(x != 0).sum(axis=1) == 1] != 0, axis=1)) == set(range(8))
    assert ((x == batch["y"]).all(axis=1) & (spread > 0)).any()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(formats, st.lists(st.tuples(st.floats(), st.integers(1, 9)), min_size=1, max_size=4))
def test_inputs_written_for_a_command_read_back_the_same(fmt, runs):
    values = fmt.round(np.repeat(*map(list, zip(*runs, strict=True))))
    np.testing.assert_array_equal(fmt.round(literals.parse(literals.write(values, fmt))), values)


def test_a_setting_can_be_the_axis():
    def guarded(x, eps):
        return np.log(x + eps)

    steps = [1e-12, 1e-10, 1e-4, 1e-2]
    result = stablab.sweep(
        guarded, dtype="float16", range={"x": (0, 1)}, vary={"eps": steps}, samples=400
    )
    row = row_of(result)
    assert (row.verdict, row.points, row.where) == ("unstable", 400, ["eps ≤ 1e-10"])
    assert (result.curves.error[0].axis, result.curves.error[0].x) == ("eps", steps)
    assert "--set eps=1e-1" in row.reproduce


def test_the_length_can_be_the_axis():
    options = {"dtype": "bfloat16", "range": {"x": (1, 2)}, "samples": 60, "grad": False}
    result = stablab.sweep(lambda x: np.sum(x), vary={"length": "4,16,2048"}, **options)
    assert result.curves.error[0].x == [4, 16, 2048]
    assert len(row_of(result).witness.inputs["x"]) == 2048


def test_a_format_that_a_function_refuses_is_skipped_unless_it_was_asked_for():
    def picky(x):
        if x.dtype == np.float16:
            raise TypeError("no half precision")
        return x * x

    result = stablab.sweep(picky, samples=50)
    assert {row.dtype for row in result.results} == {"bfloat16", "float32", "float64"}
    assert result.notes[0].startswith("float16 is skipped")
    with pytest.raises(stablab.StablabError, match=r"does not run in float16.*no half precision"):
        stablab.sweep(picky, dtype="float16,float32", samples=50)


def test_a_timeout_keeps_the_line_to_blame():
    def local(x):
        return np.log(1 + np.exp(x))

    row = row_of(stablab.sweep(local, dtype="float16", samples=50, timeout=300))
    assert row.blame[0].source == "return np.log(1 + np.exp(x))"


def test_a_range_is_never_ignored_in_silence():
    with pytest.raises(stablab.StablabError, match="both --inputs and --range"):
        stablab.sweep(softplus, inputs=lambda rng: {"x": rng.random(3)}, range={"x": (50, 60)})
    with pytest.raises(stablab.StablabError, match="both --inputs and --set"):
        stablab.sweep(softplus, inputs=lambda rng: {"beta": rng.random()}, set={"beta": 2})
    options = {"dtype": "float32", "samples": 16, "grad": False}
    result = stablab.sweep("monotonic_attention:stable", range={"previous": (0.5, 1)}, **options)
    assert "previous is outside its range" in result.notes[0]  # it must sum to at most 1
    assert not stablab.sweep("softmax:stable", range={"x": (0.5, 1)}, **options).notes


def test_a_function_that_narrows_inside_is_judged_and_the_line_is_named():
    def fused(x):
        return np.log(np.mean(np.exp(x.astype(np.float16)))).astype(x.dtype)

    result = stablab.evaluate(fused, at={"x": [0.1, 0.2]}, dtype="f16,f64", grad=False)
    assert [row.verdict == "stable" for row in result.results] == [True, False]
    (note,) = result.notes
    assert f"narrows to float16 at test_sweep.py:{fused.__code__.co_firstlineno + 1}" in note
    assert note.endswith("leave out inputs in float64")
