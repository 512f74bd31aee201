"""Checks that several test files share."""

from pathlib import Path

import mpmath
import numpy as np
import pytest

import stablab
from stablab.formats import FORMATS
from stablab.results.rows import VERDICTS

TESTS = Path(__file__).parent
ROOT = TESTS.parent
FAULTS = TESTS / "faults"


def public_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is absent")
    return path


def row_of(result, quantity="value", **fields):
    """The one row with this quantity and these fields."""
    fields["quantity"] = quantity
    (row,) = (r for r in result.results if all(getattr(r, k) == v for k, v in fields.items()))
    return row


def at_least(verdict, mildest):
    return verdict != "undecided" and VERDICTS.index(verdict) >= VERDICTS.index(mildest)


def assert_exact(found, expected, dtype):
    """Each decimal is within 1/100 ulp of the expected number."""
    with mpmath.workdps(60):
        for text, value in zip(found, expected, strict=True):
            ulp = mpmath.mpf(float(FORMATS[dtype].ulp(float(value))))
            assert abs(mpmath.mpf(text) - mpmath.mpf(value)) <= ulp / 100, (text, value)


def assert_defines(op, formula, at, **settings):
    """The op's truth in float64 is `formula`'s, which takes nested lists of mpmath numbers."""

    def precisely(value):
        if isinstance(value, list):
            return [precisely(item) for item in value]
        return value if isinstance(value, int) else mpmath.mpf(value)

    result = stablab.evaluate(f"{op}:stable", at=at, set=settings, dtype="float64", grad=False)
    with mpmath.workdps(120):
        expected = formula(**{name: precisely(x) for name, x in at.items()}, **settings)
        outputs = expected if isinstance(expected, tuple) else (expected,)
        for row, values in zip(result.results, outputs, strict=True):
            assert_exact(row.witness.exact, np.array(values, object).ravel(), "float64")
