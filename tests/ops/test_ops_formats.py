"""The exponentials, losses, scans and projections compute in their format, faults included."""

import json

import numpy as np
import pytest
from checks import TESTS
from op_runs import gradient, run

from stablab.formats import FORMATS
from stablab.ops import categoricals, exponentials, losses, monotonic, projections, scans, sigmoids

FAMILIES = (exponentials, categoricals, sigmoids, losses, scans, monotonic, projections)
OPS = {op.name: op for family in FAMILIES for op in family.OPS}
KNOWN = json.loads((TESTS / "known_failures.json").read_text())
KNOWN = [case for case in KNOWN if case["target"].partition(":")[0] in OPS]


def outputs_of(returned):
    return returned if isinstance(returned, tuple) else (returned,)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_implementation_returns_its_format(op):
    at = {k: np.ones(spec.shape_at(3), int) for k, spec in op.arguments.items()}
    for name in op.implementations:
        for dtype in FORMATS:
            outputs = outputs_of(run(f"{op.name}:{name}", at, dtype))
            assert {y.dtype.name for y in outputs} == {dtype}, name


@pytest.mark.parametrize(
    "case",
    # The rest of the gradients are simulated, so there is no function to call.
    [c for c in KNOWN if c["quantity"] == "value" or c["target"] != "cumprod:log_space"],
    ids=lambda case: f"{case['target']}-{case['dtype']}-{case['quantity']}",
)
def test_a_known_failure_is_reproduced(case):
    target, at, dtype = case["target"], case["inputs"], case["dtype"]
    if case["quantity"] == "value":
        found = outputs_of(run(target, at, dtype, **case.get("set", {})))[case["output"]]
    else:
        found = gradient(target, np.ones(len(case["observed"])), at, dtype)
    # A logarithm's last bit differs between processors.
    np.testing.assert_allclose(
        np.ravel(found).astype(float), np.array(case["observed"], float), 2 * FORMATS[dtype].eps
    )
