"""A Fourier transform is judged beside its signal's norm, which excuses no NaN."""

import numpy as np
from checks import row_of

import stablab


def test_a_round_trip_may_lose_an_element_that_is_small_beside_the_others():
    x = np.random.default_rng(0).uniform(-1e4, 1e4, 16) * (np.arange(16) % 3 > 0)
    found = stablab.evaluate(
        lambda x: np.fft.irfft(np.fft.rfft(x)), at={"x": x}, dtype="float32", grad=False
    )
    row = row_of(found)
    assert not any(map(float, row.witness.exact[::3]))
    assert max(map(abs, row.witness.computed[::3])) > 4e-4
    assert row.verdict != "unstable"


def test_the_root_of_an_empty_bin_has_a_nan_gradient():
    def magnitude(x):
        spectrum = np.fft.rfft(x)
        return np.sqrt(spectrum.real**2 + spectrum.imag**2)

    row = row_of(stablab.evaluate(magnitude, at={"x": [2.0] * 4}, dtype="float32"), "gradient")
    assert (row.verdict, row.kinds[0]) == ("unstable", "nan-gradient")
