"""The few words that sum up a finding."""

import pytest
from checks import TESTS
from msgspec.structs import replace

from stablab.report import files
from stablab.report.findings import Finding
from stablab.results.rows import Region


@pytest.mark.parametrize(
    ("peak", "words"), [(9000.0, "at largest |x| ≥ 4988"), (3.0, "at a zero row of x")]
)
def test_a_zero_row_is_named_only_if_the_size_does_not_explain_the_failure(peak, words):
    row = files.load(TESTS / "released/e7c34a7/results/hunt").results[0]
    witness = replace(row.witness, inputs={"x": [[0.0, 0.0], [1.0, peak]]})
    row = replace(row, witness=witness, regions=[Region("largest |x|", [(4988.0, None)])])
    assert Finding([row]).symptom.endswith(words)
