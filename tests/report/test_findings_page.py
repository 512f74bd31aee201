"""The onsets in docs/findings.md are those in results/."""

import re

from checks import ROOT

from stablab.formats import DEFAULT_FORMATS
from stablab.report.files import load


def test_each_onset_is_a_region_of_the_saved_results():
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    lines = re.findall(r"^\| `((\w+):\w+)` \| (.*) \| (.*)" + r" \| (.*)" * 4 + r" \|$", page, re.M)
    assert len(lines) > 30
    for target, op, fault, axis, *cells in lines:
        quantity = "gradient" if fault.startswith("gradient:") else "value"
        rows = [x for x in load(ROOT / "results" / op).results if x.verdict == "unstable"]
        for fmt, cell in zip(DEFAULT_FORMATS, cells, strict=True):
            own = [
                x for x in rows if (x.target, x.dtype, x.quantity) == (target, fmt.name, quantity)
            ]
            found = {x.describe() for row in own for x in row.regions or () if x.axis == axis}
            assert f"{axis} {cell}" in found if found else cell == ("other" if own else "—"), target
