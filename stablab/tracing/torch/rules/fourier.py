"""Fourier transforms, their frequencies and their windows."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import fourier
from stablab.graph.complex import Complex
from stablab.graph.node import REAL, Node, Operand, constant
from stablab.tracing.torch.rules.common import Rule


def _norm(normalization: int, forward: bool) -> str:
    """NumPy's name for ATen's division by 1, by √n or by n."""
    names = ("backward", "ortho", "forward")
    return names[normalization if forward else 2 - normalization]


def _of_complex(x: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Complex:
    transform = fourier.fftn if forward else fourier.ifftn
    return transform(x, None, dim, _norm(normalization, forward))


def _of_real(x: Node, dim: Sequence[int], normalization: int, onesided: bool) -> Complex:
    return (fourier.rfftn if onesided else fourier.fftn)(x, None, dim, _norm(normalization, True))


def _to_real(x: Complex, dim: Sequence[int], normalization: int, length: int) -> Node:
    return fourier.irfftn(x, [None] * (len(dim) - 1) + [length], dim, _norm(normalization, False))


def _frequencies(real: bool, n: int, d: float = 1.0) -> Node:
    counts = np.arange(n // 2 + 1) if real else np.fft.ifftshift(np.arange(n) - n // 2)
    return constant(counts, REAL) / n / d


def _window(shape: Callable[..., Node]) -> Rule:
    """`shape` takes the places, the period and the window's own settings."""

    def rule(length: int, periodic: bool = True, *settings: float) -> Operand:
        return shape(np.arange(length), length - (not periodic), *settings) if length > 1 else 1

    return rule


def _cosines(places: np.ndarray, period: int) -> Node:
    return fourier.roots_of_unity(places, period, REAL).real


def _hamming(places: np.ndarray, period: int, alpha: float = 0.54, beta: float = 0.46) -> Node:
    return alpha - beta * _cosines(places, period)


def _blackman(places: np.ndarray, period: int) -> Node:
    return (42 - 50 * _cosines(places, period) + 8 * _cosines(2 * places, period)) / 100


def _kaiser(places: np.ndarray, period: int, beta: float = 12.0) -> Node:
    height = b.sqrt(constant(4 * places * (period - places), REAL)) / period
    return f.bessel(beta * height, 0) / f.bessel(constant(beta, REAL), 0)


RULES: dict[str, Rule] = {
    "fft_fftfreq": partial(_frequencies, False),
    "fft_rfftfreq": partial(_frequencies, True),
    "hann_window": _window(partial(_hamming, alpha=0.5, beta=0.5)),
    "hamming_window": _window(_hamming),
    "blackman_window": _window(_blackman),
    "bartlett_window": _window(lambda places, n: constant(n - abs(2 * places - n), REAL) / n),
    "kaiser_window": _window(_kaiser),
}

TRANSFORMS: dict[str, Rule] = {"_fft_c2c": _of_complex, "_fft_r2c": _of_real, "_fft_c2r": _to_real}
