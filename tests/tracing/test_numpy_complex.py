"""Complex numbers, transforms and float8 in NumPy: the truth against the library's own float64."""

import cmath

import ml_dtypes
import numpy as np
import pytest
import scipy
from differential import function_of
from scipy.fft import dct, idct

from stablab.formats import FLOAT64
from stablab.tracing.numpy import ADAPTER
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

ROWS = np.array([[0.3, -1.7, 2.6, 0.55, 0.9, -0.45], [1.2, 0.45, -2.2, 0.1, -0.8, 3.4]])
FUNCTIONS = """sqrt log log2 log10 log1p exp exp2 expm1 sin cos tan sinh cosh tanh arcsin arccos
arctan arcsinh arccosh arctanh sign square reciprocal abs angle"""
CASES = """
    z * 2j + 1, 1 - z, z / z[::-1], 2 / z, z / x[:3], z**2, z**-3, z**0.3, 2**z, z**z, -z, x * 1j
    z.real, z.imag, z.conj(), np.angle(z, deg=True), np.round(z / 7, 1), x.astype(complex)
    z.sum(), z.mean(), z.cumsum(), z.prod(), z.cumprod(), z.var(), z.std(), np.diff(z)
    np.linalg.norm(z), np.linalg.norm(z, 1), scipy.linalg.norm(z), np.average(z, weights=x[:3])
    m @ m.conj().T, m @ z, np.vdot(z, z + 1), np.trace(m), np.einsum("ij,j", m, z), np.tril(m)
    np.convolve(z, x), np.correlate(z, z[:2]), np.kron(z, z), np.polyval(x, z), np.polyval(z, x)
    np.concatenate([z, x]), np.roll(z, 1), z[[2, 0]], z[x[:3].argmax()], np.pad(z, 1), np.r_[z, 1j]
    np.where(x[:3] > 0, z, 1j), z == z[::-1], np.isfinite(z), np.isclose(z, z + 1e-6), z.any()
    y = z.copy(); y[0] = 1j; y.imag[1] = x[0]; v = y[1:]; v *= z[0]; y[x[:3] > 1] = 0; y, v
    y = np.zeros(2, complex); y += x[:2]; y.real = x[4:]; y, np.array([[z[0], 1], [x[0], 2j]])
    complex(x[0], x[1]), complex(z[0]) ** 2, z[0].item() * 2, abs(z.tolist()[1]), float(x[0]) * 1j
    cmath.exp(z[0]), cmath.sqrt(x[1]), cmath.log(z[1], 3), cmath.polar(z[2]), cmath.rect(*x[:2])
    np.emath.sqrt(x), np.emath.log(x), np.emath.power(x, 0.3), np.emath.arccos(x), np.unwrap(4 * x)
    np.linalg.solve(m, z), np.linalg.inv(m), scipy.linalg.expm(m), scipy.linalg.solve(m, m.T)
    np.linalg.svdvals(m), np.linalg.eigvalsh(m), np.linalg.eigvalsh(m, "U"), scipy.linalg.norm(m, 2)
    tuple(np.linalg.norm(a, n) for a in (m, m.real) for n in (2, -2, "nuc"))
    np.linalg.pinv(m[:2]), np.linalg.matrix_power(m, -2), np.linalg.cond(m.real, 1)
    scipy.special.logsumexp(z), np.linalg.cholesky(m @ m.conj().T)
    fft.fft(z), fft.ifft(z, 4, norm="ortho"), fft.fft(x), fft.rfft(x, 5)
    fft.irfft(z), fft.irfft(z, 5), fft.ifftn(m)
    fft.hfft(z, norm="forward"), fft.ihfft(x), fft.fftshift(z), fft.fftfreq(6, 0.1) * x
    a = x.reshape(2, 3); fft.fft2(a), fft.rfft2(a), fft.irfft2(fft.rfft2(a) ** 2, (2, 3))
    scipy.fft.fft(x, 7), scipy.fft.irfft(z, workers=1), scipy.fft.hfft2(m), scipy.fft.fftshift(x)
    [f(x, t, 5, norm=n) for f in (dct, idct) for t in (2, 3) for n in (None, "ortho")]
    signal.stft(x, nperseg=4)[2], signal.istft(signal.stft(x, nperseg=4)[2] ** 2, nperseg=4)[1]
    signal.spectrogram(x, nperseg=4)[2], signal.welch(x, nperseg=4)[1], signal.periodogram(x)[1]
    signal.hilbert(x), signal.fftconvolve(x, z), signal.ShortTimeFFT(np.hanning(4), 2, 1).stft(x)
"""


def assert_is_numpys(function, rows):
    for x in rows[:, None]:
        trace, real = ADAPTER.trace(function, {"x": x[0]}), ADAPTER.run(function, {"x": x})
        assert trace.complex_outputs == real.complex_outputs
        truth = enclose(Program(trace.outputs), {"x": x}, Goal(FLOAT64, max_bits=2048))
        pairs = zip(truth.outputs, real.values, strict=True)
        for place, (exact, computed) in enumerate(pairs):
            np.testing.assert_allclose(
                exact.near, computed.astype(float), 1e-11, 1e-13, err_msg=f"output {place}"
            )


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=str.strip)
def test_the_truth_is_the_librarys_own(case):
    start = "z = x[:3] + 1j * x[3:]; m = np.outer(z, x[1:4]) + np.diag(z + 1)"
    names = {"np": np, "fft": np.fft, "scipy": scipy, "cmath": cmath, "dct": dct, "idct": idct}
    names |= {"signal": scipy.signal} if "signal" in case else {}
    assert_is_numpys(function_of(f"{start}; {case.strip()}", **names), ROWS)


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_a_function_has_numpys_branch_cuts(name):
    """The points lie in each quadrant, on both axes, and just to either side of them."""
    parts = [-2.5, -0.6, -1e-30, 0, 1e-30, 0.6, 2.5]
    points = [(re, im) for re in parts for im in parts if max(abs(re), abs(im)) > 0.1]
    function = getattr(np, name)
    assert_is_numpys(lambda x: function(ADAPTER.to_complex(x)), np.array([points]))


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_a_cast_to_float8_rounds_as_ml_dtypes_does(name):
    small = getattr(ml_dtypes, f"float8_{name}")

    def stored(x):
        return (x * 64).astype(small).astype(float) * x, np.asarray(x / 99, small), small(x[0])

    assert_is_numpys(stored, np.vstack([ROWS, [17, 19, 0, 1.125, -1.375, 2**-10] / np.array(64)]))
