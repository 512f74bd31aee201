"""The hunt: what it finds, how far it shrinks, and which range it calls safe."""

import json
import math

import numpy as np
import pytest
from checks import TESTS, at_least, row_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.cli import main
from stablab.commands.hunt.hunt import hunt
from stablab.commands.hunt.shrink import simplicity
from stablab.formats import FLOAT16, FLOAT32, FLOAT64
from stablab.options.declarations import SEARCH
from stablab.options.study import Study

CASES = {case["name"]: case for case in json.loads((TESTS / "bugs" / "cases.json").read_text())}
AMPLE = 600  # seconds, so that only the count of work ends a search


def softplus(x):
    return np.log(1 + np.exp(x))


def length(x):
    return np.sqrt(np.sum(x * x))


def near_a_point(x):
    gap = np.tanh((x * x - 1387.5625) / 7)  # 37.25²
    return (np.exp(gap) - 1) / gap


def near_a_curve(x, y):
    gap = np.tanh(x * y - 1)
    return (np.exp(gap) - 1) / gap


def hunted(function, dtype, **options):
    return row_of(stablab.hunt(function, dtype=dtype, grad=False, budget=AMPLE, **options))


@pytest.fixture(scope="module")
def half_softplus():
    return hunted(softplus, "float16")


def test_every_half_precision_value_is_tried(half_softplus):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        last = values[np.isfinite(np.exp(values))].max()
    assert (half_softplus.proven, half_softplus.points) == (True, len(values))
    assert half_softplus.safe_range == {"x": [(-65504, last)]}


def test_distinct_failures_are_each_shrunk(half_softplus):
    overflow, absorption = half_softplus.failures
    assert (overflow.verdict, overflow.kinds[0]) == ("unstable", "overflow")
    assert overflow.witness.inputs == half_softplus.witness.inputs == {"x": 12}  # e¹¹ < 65504
    assert (absorption.verdict, absorption.kinds[0]) == ("inaccurate", "absorption")
    assert absorption.witness.inputs["x"] in range(-9, 0)


@pytest.mark.parametrize(("fmt", "simplest"), [(FLOAT32, 89), (FLOAT64, 800)], ids=["32", "64"])
def test_an_edge_is_the_last_value_that_works(fmt, simplest):
    row = hunted(softplus, fmt.name)
    ((low, high),) = row.safe_range["x"]
    with np.errstate(over="ignore"):
        at_edge = np.exp(np.array([high, fmt.step(high, 1)], fmt.dtype))
    assert np.isfinite(at_edge).tolist() == [True, False]
    assert (low, row.proven, row.witness.inputs) == (-fmt.max, False, {"x": simplest})


def test_a_vector_shrinks_to_few_round_numbers():
    row = hunted(length, "float16", range={"x": (0, 6e4)}, shape={"x": 4}, seed=1)
    overflows = [x.witness.inputs["x"] for x in row.failures if x.kinds[0] == "overflow"]
    assert overflows == [[300, 0, 0, 0], [200, 200, 0, 0]]  # in a square, and in the sum


def test_the_safe_range_of_a_vector_holds_at_its_corner():
    row = hunted(length, "float16", range={"x": (1, 6e4)}, shape={"x": 4})
    assert row.safe_range == {"x": [(1, 100)]}  # the limit is √(65504 / 4) = 128
    assert row.proven is False


def test_a_failure_only_on_long_rows_leaves_no_safe_range():
    def running_mean(x):
        return np.cumsum(x)[-1] / len(x)  # 2048 + 1 is 2048 in float16

    row = hunted(running_mean, "float16", range={"x": (1, 2)})
    assert (row.verdict, row.safe_range) == ("unstable", {"x": []})


def test_a_range_of_ordinary_numbers_is_preferred_to_one_of_tiny_numbers():
    def kl(mu, logvar):
        return -0.5 * (1 + logvar - mu**2 - np.exp(logvar))

    (_, (low, high)) = hunted(kl, "float32").safe_range["logvar"]
    assert low < 1 and 10 < high < math.log(FLOAT32.max)


def brief_hunt(target, options):
    return hunt(Study.of_parsed(target, SEARCH.parse(options)), AMPLE, brief=True)


def test_a_safe_range_withstands_another_hunt():
    def logit_gap(p, q):
        return np.log(p / (1 - p)) - np.log(q / (1 - q))

    row = hunted(logit_gap, "float32", range={"p": (0, 1), "q": (0, 1)})
    inside = {name: only for name, (only,) in row.safe_range.items()}
    again = brief_hunt(logit_gap, {"dtype": "float32", "range": inside, "seed": 1})
    assert (row.verdict, row_of(again).verdict) == ("unstable", "inaccurate")


def test_numbers_too_small_to_count_as_unstable_are_no_safe_range():
    row = hunted(lambda x: np.exp(x) - 1, "bfloat16", range={"x": (-1, 1)})
    (_, below), (above, _) = row.safe_range["x"]
    assert below < -(2.0**-9) and above > 2.0**-9  # nearer to 0, exp(x) rounds to 1


@pytest.mark.parametrize("seed", range(2))
def test_a_needle_at_one_point_is_found(seed):
    options = {"dtype": "float64", "range": {"x": (2, 1e4)}, "grad": False, "seed": seed}
    assert stablab.sweep(near_a_point, **options).verdict != "unstable"
    row = row_of(stablab.hunt(near_a_point, budget=AMPLE, **options))
    assert row.verdict == "unstable"
    assert row.witness.inputs["x"] == pytest.approx(37.25, abs=1e-6)
    (_, below), (above, _) = row.safe_range["x"]
    assert 37.2499 < below < 37.25 < above < 37.2501


@pytest.mark.parametrize("seed", range(2))
def test_a_needle_along_a_curve_is_found(seed):
    ranges = {"x": (3.3, 900), "y": (0.0007, 0.23)}
    options = {"dtype": "float64", "range": ranges, "grad": False, "seed": seed}
    assert stablab.sweep(near_a_curve, **options).verdict != "unstable"
    row = row_of(brief_hunt(near_a_curve, options))
    assert row.verdict == "unstable"
    assert math.prod(row.witness.inputs.values()) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("name", ["np_variance_moments", "np_column_sum", "np_softmax_entropy"])
def test_a_reported_bug_is_found_and_its_correction_is_not_accused(name):
    case = CASES[name]
    options = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
    options |= {"grad": None if case["wrt"] else False}
    bad, good = (
        row_of(brief_hunt(f"{TESTS}/bugs/{name}.py:{which}", options), case["quantity"])
        for which in ("bad", "good")
    )
    assert at_least(bad.verdict, case["verdict"])
    assert good.verdict in ("stable", "inaccurate")


def test_a_stable_function_is_safe_wherever_it_is_defined():
    row = hunted(np.log, "float32")
    assert (row.verdict, row.failures) == ("stable", [])
    assert row.safe_range == {"x": [(FLOAT32.smallest_subnormal, FLOAT32.max)]}


def test_a_seed_fixes_the_answer():
    first, again = (
        stablab.hunt(length, dtype="float16", shape={"x": 2}, grad=False, seed=3, budget=AMPLE)
        for _ in range(2)
    )
    assert first.to_dict() == again.to_dict()


def test_a_spent_budget_proves_nothing_and_says_so():
    result = stablab.hunt(softplus, dtype="float16", grad=False, budget=1e-9)
    assert (result.verdict, result.results[0].proven) == ("unstable", False)
    assert "budget" in result.notes[-1]


@pytest.mark.parametrize("budget", [0, -1, "soon", math.nan, True])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(stablab.StablabError, match="budget must be a positive number"):
        stablab.hunt(softplus, budget=budget)


def test_only_hunt_has_its_keys():
    (row,) = stablab.sweep(softplus, dtype="float16", grad=False, samples=8).to_dict()["results"]
    assert not row.keys() & {"safe_range", "proven", "failures", "steps", "explanation"}


def test_round_numbers_are_simpler():
    ascending = FLOAT32.round([0, 1, -1, 2, 12, 20, 0.1, 300, 1e-8, 9e-8, 1.5, 37.25])
    costs = simplicity(FLOAT32, ascending[:, None]).tolist()
    assert costs == sorted(costs)


@settings(derandomize=True, deadline=None, max_examples=4)
@given(st.integers(2, 99))
def test_a_threshold_shrinks_to_the_first_whole_number_past_it(whole):
    gain = FLOAT16.max / (whole - 0.5)

    def amplified(x):
        return x * gain / gain

    row = hunted(amplified, "float16", range={"x": (1, 1000)}, samples=64)
    assert row.witness.inputs == {"x": whole}


def test_the_terminal_gives_the_range_and_the_simplest_input(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main(["hunt", "softplus:naive", "--dtype", "float16", "--range", "x=-1:100", "--no-grad"])
    lines = capsys.readouterr().out.splitlines()
    assert "  float16  value  -1 ≤ x ≤ 11.086  proven" in lines
    assert "Safe range   free of unstable inputs only: some may be inaccurate" in lines
    assert "  at x = 12" in lines
    assert max(map(len, lines)) <= 80


def test_a_range_that_there_was_no_time_for_is_not_called_searched(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["hunt", f"{__file__}:length", "--dtype", "float16", "--no-grad", "--budget", "1e-9"])
    out = capsys.readouterr().out
    assert "float16  value  unknown: time ran out" in out
    assert "searched" not in out
