"""Complex numbers, transforms and float8 in PyTorch: the truth against PyTorch's own float64."""

import numpy as np
import pytest
from checks import row_of
from differential import assert_same_with_gradients, function_of

import stablab

torch = pytest.importorskip("torch")

from stablab.tracing.torch import ADAPTER  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.array([[0.3, -1.7, 2.6, 0.55, 0.9, -0.45], [1.2, 0.45, -2.2, 0.1, -0.8, 3.4]])
COMPLEX = """
    1 - z * 2j, z / z.flip(0), 2 / z, z / x[:3], z**2, z**0.3, 2**z, z**z, z.sub(-z, alpha=2j)
    z.abs(), z.angle(), z.sgn(), z.exp(), z.log(), z.sqrt(), z.tanh(), z.acos(), z.sigmoid()
    z.real, z.imag, z.conj(), z.conj().imag, z.conj() * z, torch.view_as_real(z.conj_physical())
    torch.polar(x.abs(), x), torch.view_as_complex(x.view(3, 2)), x.to(z.dtype), z.double(), x * 1j
    z.sum(), z.mean(), z.cumsum(0), z.prod(), z.cumprod(0), z.var(), z.std(), z.norm(), z.norm(1)
    m = torch.outer(z, z + 1); m @ m.mH, m @ z, z.vdot(z), m.tril().trace()
    torch.cat([z, x]), z.roll(1), z[[2, 0]], z[x[:3].argmax()], F.pad(z, (1, 0), value=2)
    torch.where(x[:3] > 0, z, 1j), z.masked_fill(x[:3] > 0, 2j), z == z.flip(0), z.isfinite()
    y = z.clone(); y[0] = 1j; y.imag[1] = x[0]; y.conj()[2] = z[0]; y *= z; y, y.detach() * z
    z * torch.tensor([1j, 2, 0.1 + 3j], dtype=z.dtype), z.new_full((2,), 1j) + x[0]
    fft.fft(z), fft.ifft(z, 4, norm="ortho"), fft.fft(x), fft.rfft(x, 5), fft.irfft(z, 5)
    fft.hfft(z, norm="forward"), fft.ihfft(x), fft.fftshift(z), fft.fftfreq(5, 0.1, dtype=x.dtype)
    m = x.view(2, 3); fft.fft2(m), fft.irfft2(fft.rfft2(m) ** 2, (2, 3)), fft.hfft2(m * 1j)
    s = x.stft(4, 1, 4, w, normalized=True, return_complex=True); s, (s * s).istft(4, 1, 4, w)
    [f(6, periodic, dtype=x.dtype) * x for f in windows for periodic in (True, False)]
    m = z[[0, 1, 2, 0]].view(2, 2); m.inverse(), m.matrix_exp(), torch.linalg.solve(m, z[1:])
    F.conv1d(z.view(1, 3), z[:2].view(1, 1, 2)), F.fold(x.view(2, 3), (1, 4), (1, 2))
"""


@pytest.mark.parametrize("case", COMPLEX.strip().splitlines(), ids=str.strip)
def test_the_truth_is_pytorchs_own(case):
    kinds = ("hann", "hamming", "blackman", "bartlett", "kaiser")
    names = {"F": torch.nn.functional, "fft": torch.fft, "w": torch.hamming_window(4).double()}
    names["windows"] = [getattr(torch, f"{kind}_window") for kind in kinds]
    function = function_of(f"z = torch.complex(x[:3], x[3:]); {case.strip()}", torch=torch, **names)
    assert_same_with_gradients(ADAPTER, function, ROWS)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_a_cast_to_float8_rounds_and_saturates_as_pytorchs_does(name):
    def stored(x):
        small = (x.detach() * 70).to(getattr(torch, f"float8_{name}"))
        return small, small.double() * x, (x.detach() * 200).to(torch.float8_e4m3fn).clone().float()

    assert_same_with_gradients(ADAPTER, stored, ROWS)


def test_a_gradient_that_is_rounded_to_float8_is_blamed_on_the_cast():
    def stored(x):
        small = (x * 224).to(torch.float8_e4m3fn)
        return small.to(x.dtype) / 224

    result = stablab.evaluate(stored, at={"x": 1.0}, dtype="float16")
    row = row_of(result, "gradient")
    assert (row.witness.computed, float(row.witness.exact[0])) == ([224 * 2**-8], 1)
    assert "underflows to 0.00391 in float8_e4m3fn" in row.blame[0].detail
    assert not result.notes


def test_a_negative_zero_on_a_branch_cut_is_no_reason_to_refuse():
    found = stablab.evaluate(lambda z: torch.sqrt(z.conj()), at={"z": -4 + 0j}, dtype="float32")
    witness = row_of(found).witness
    assert (witness.computed, [*map(float, witness.exact)]) == ([0, -2], [0, 2])
