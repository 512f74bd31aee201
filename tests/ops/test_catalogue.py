"""What must hold for every op, whichever family it is in."""

import json

import pytest
from checks import TESTS, assert_exact, at_least, row_of

import stablab
from stablab.ops import CATALOGUE

KNOWN = json.loads((TESTS / "known_failures.json").read_text())
each_known_failure = pytest.mark.parametrize(
    "case", KNOWN, ids=lambda case: f"{case['target']}-{case['dtype']}-{case['quantity']}"
)


def measured(function, case, **options):
    options |= {"dtype": case["dtype"], "set": case.get("set")}
    if case["quantity"] == "value":
        return row_of(function(case["target"], grad=False, **options), output=case["output"])
    return row_of(function(case["target"], **options), "gradient", wrt=case["wrt"])


@each_known_failure
def test_a_known_failure_has_its_exact_values_and_verdict(case):
    row = measured(stablab.evaluate, case, at=case["inputs"])
    assert_exact(row.witness.exact, case["exact"], case["dtype"])
    assert at_least(row.verdict, case["verdict"])


@each_known_failure
def test_the_default_sweep_reaches_a_known_failures_verdict(case):
    assert at_least(measured(stablab.sweep, case).verdict, case["verdict"])


@pytest.mark.parametrize("op", CATALOGUE)
def test_the_stable_implementation_is_stable(op):
    for row in stablab.sweep(f"{op}:stable", samples=240).results:
        allowed = {"stable"} if row.quantity == "value" else {"stable", "inaccurate"}
        assert row.verdict in allowed, row.reproduce[:500]
