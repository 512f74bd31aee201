"""Publicly reported bugs, in the shape of the code that they came from."""

import json

import pytest
from checks import TESTS, assert_exact, row_of

import stablab

REAL = TESTS / "bugs" / "real"
CASES = json.loads((REAL / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_fault_has_its_exact_values_and_its_culprit(case):
    pytest.importorskip(case["framework"])
    options = {"dtype": case["dtype"], "at": case["inputs"], "domain": case.get("domains")}
    result = stablab.evaluate(
        f"{REAL / case['name']}.py:bad", grad=case["quantity"] == "gradient", **options
    )
    row = row_of(result, case["quantity"], wrt=case["wrt"])
    assert_exact(row.witness.exact, case["exact"], case["dtype"])
    assert row.verdict == case["verdict"]
    assert row.blame[0].line in case["culprit_lines"]
