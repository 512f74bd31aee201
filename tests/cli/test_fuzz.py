"""A few cases of each fuzzer. The long runs are made by hand, with fuzz.py."""

import pytest
from fuzz import PARSERS, READERS, outcomes


@pytest.mark.parametrize("reader", READERS)
def test_damaged_input_is_taken_or_refused_with_a_message(reader):
    found = list(outcomes(reader, range(8 if reader in PARSERS else 25)))
    assert [case for case in found if case[2] not in range(4)] == []
    assert ({0} if reader == "hints" else {0, 2}) <= {code for _, _, code in found}


def test_the_fuzzer_notices_an_internal_error(monkeypatch):
    monkeypatch.setattr("stablab.inputs.tables.read", lambda *_: 1 / 0)
    ((_, _, code),) = outcomes("csv", [0])
    assert "Traceback" in code and "ZeroDivisionError" in code
