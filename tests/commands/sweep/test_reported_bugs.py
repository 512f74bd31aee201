"""Publicly reported NumPy bugs, judged with no reference written."""

import json

import pytest
from checks import TESTS, assert_exact, at_least, public_data, row_of

import stablab

CASES = json.loads((TESTS / "bugs" / "cases.json").read_text())
CASES = {case["name"]: case for case in CASES if case["framework"] == "numpy"}


def target(name, version):
    return f"{TESTS / 'bugs' / name}.py:{version}"


def at_witness(name, version):
    case = CASES[name]
    return row_of(stablab.evaluate(target(name, version), dtype=case["dtype"], at=case["inputs"]))


def swept(name, version):
    case = CASES[name]
    options = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
    return row_of(stablab.sweep(target(name, version), grad=False, **options))


@pytest.mark.parametrize("name", CASES)
def test_the_fault_shows_at_its_witness(name):
    row, case = at_witness(name, "bad"), CASES[name]
    assert_exact(row.witness.exact, case["exact"], case["dtype"])
    assert [str(x) for x in row.witness.computed] == case["observed"]
    assert at_least(row.verdict, case["verdict"])


@pytest.mark.parametrize("name", CASES)
def test_the_correction_has_the_same_truth_and_is_stable(name):
    row, case = at_witness(name, "good"), CASES[name]
    assert_exact(row.witness.exact, case["exact"], case["dtype"])
    assert row.verdict == "stable"


@pytest.mark.parametrize("name", CASES)
def test_a_sweep_finds_the_fault_unaided(name):
    assert at_least(swept(name, "bad").verdict, CASES[name]["verdict"])


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"np_vector_angle"}))
def test_a_sweep_does_not_condemn_the_correction(name):
    assert swept(name, "good").verdict in ("stable", "inaccurate")


def test_the_corrected_angle_is_condemned_only_where_its_products_underflow():
    good = target("np_vector_angle", "good")
    assert swept("np_vector_angle", "good").kinds[0] == "underflow"
    square = stablab.evaluate(good, dtype="float64", at={"u": [1e-170, 0, 0], "v": [0, 1, 0]})
    assert row_of(square).witness.computed == [0]
    assert_exact(row_of(square).witness.exact, ["1.5707963267948966192313"], "float64")
    ranges, shapes = dict.fromkeys("uv", (1e-60, 1)), dict.fromkeys("uv", 3)
    result = stablab.sweep(good, dtype="float64", range=ranges, shape=shapes, grad=False)
    assert result.verdict in ("stable", "inaccurate")


def test_an_ill_conditioned_problem_shows_in_ulps_but_is_stable():
    row = at_witness("np_logit_half", "bad")
    assert (row.verdict, row.kinds) == ("stable", ["ill-conditioned"])
    assert row.max_ulp > 1000


def test_real_logits_give_the_counts_of_blanchard_higham_and_higham():
    logits = public_data("mnist-logits/presoftmax.npy")
    result = stablab.sweep("logsumexp", dtype="float16,bfloat16", data={"x": logits}, grad=False)
    counts = {(row.target, row.dtype): (row.nonfinite, row.points) for row in result.results}
    assert counts["logsumexp:naive", "float16"] == (475, 2500)
    assert counts["logsumexp:shifted", "float16"] == (0, 2500)
    assert counts["logsumexp:naive", "bfloat16"] == (0, 2500)
