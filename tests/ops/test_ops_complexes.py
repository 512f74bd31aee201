"""Complex division, against mpmath and where the square of the divisor leaves the range."""

import mpmath
import pytest
from checks import assert_exact, row_of

import stablab


@pytest.mark.parametrize("size", [1.0, 2.0**-80, 2.0**70])
def test_complex_division_needs_its_operands_scaled(size):
    a, b, g = (3 + 7j) * size, (0.375 - 11j) * size, 2 - 5j
    options = {"at": {"a": a, "b": b}, "dtype": "float32", "cotangent": [g.real, g.imag]}
    naive, stable = (
        stablab.evaluate(f"complex_division:{x}", **options) for x in ("naive", "stable")
    )
    assert row_of(naive).verdict == ("stable" if size == 1 else "unstable")
    with mpmath.workdps(40):
        a, b = mpmath.mpc(a), mpmath.mpc(b)
        expected = [a / b, g / b.conjugate(), -g * (a / b**2).conjugate()]
        for row, z in zip(stable.results, expected, strict=True):
            assert_exact(row.witness.exact, [z.real, z.imag], "float32")
            assert row.verdict == "stable"
