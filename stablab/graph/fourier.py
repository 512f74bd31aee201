"""Discrete Fourier transforms, with NumPy's arguments. The roots of unity are exact.

A transform is split by the prime factors of its length, as Cooley and Tukey's is. Differences are
taken before any product, so what vanishes by symmetry, as on a constant signal, is exactly zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.complex import Complex, partwise
from stablab.graph.indexing import pad
from stablab.graph.node import REAL, Node, check_table, constant, toposort

Signal = Complex | Node
_SIGNAL = "signal"  # the parameter of a cast that only marks a transform's operand


def roots_of_unity(powers: Array, n: int, dtype: np.dtype[Any]) -> Complex:
    """exp(2πi·powers/n), from one table of sines over a quarter turn."""
    angles = np.stack([4 * powers + n, 4 * powers]) % (4 * n)  # a quarter turn is n
    folded = n - np.abs(angles % (2 * n) - n)
    needed, places = np.unique(folded, return_inverse=True)
    steps = constant(needed, REAL)
    sines = b.where(needed == n, 1, b.sin(b.pi(steps) * steps / (2 * n)))
    table = b.cast(b.concatenate([sines, -sines]), dtype)
    places = places.reshape(angles.shape) + len(needed) * (angles > 2 * n)
    return Complex(b.index(table, places[0]), b.index(table, places[1]))


def _part(z: Complex, piece: slice) -> Complex:
    return partwise(b.part, z, piece, -1)


def _of_prime_length(z: Complex, sign: int) -> Complex:
    n = z.shape[-1]
    first, up = _part(z, slice(1)), _part(z, slice(1, n // 2 + 1))
    if n == 2:
        return partwise(b.concatenate, [first + up, first - up], -1)
    check_table(f"a Fourier transform of the prime length {n:,}", n // 2, n // 2)
    down, counts = _part(z, slice(None, n // 2, -1)), np.arange(1, n // 2 + 1)
    cosines, sines = roots_of_unity(sign * np.outer(counts, counts), n, z.dtype).parts
    # The cosines of each row sum to -1/2, which brings in the first element.
    even, odd = ((up - first) + (down - first)) @ cosines, (up - down) @ sines
    odd = Complex(-odd.imag, odd.real)
    pieces = [partwise(b.total, z, -1, True), even + odd, partwise(b.flip, even - odd, -1)]
    return partwise(b.concatenate, pieces, -1)


def _radix(n: int) -> int:
    """A prime factor. Odd ones go first, so that a real signal's middle bin stays exactly real."""
    odd = n // (n & -n)
    return 2 if odd == 1 else next(p for p in range(3, odd + 1, 2) if odd % p == 0)


def _transform(z: Complex, sign: int) -> Complex:
    """Σ z[j]·exp(sign·2πi·jk/n) along the last axis."""
    *lanes, n = z.shape
    if n == 1:
        return z
    radix = _radix(n)
    if radix == n:
        return _of_prime_length(z, sign)
    rest = n // radix
    columns = c.rearrange(lambda a: a.reshape(*lanes, radix, rest).mT, z)
    twiddles = roots_of_unity(sign * np.outer(np.arange(rest), np.arange(radix)), n, z.dtype)
    rows = c.rearrange(lambda a: a.mT, _of_prime_length(columns, sign) * twiddles)
    return c.rearrange(lambda a: a.mT.reshape(*lanes, n), _transform(rows, sign))


def _marked(x: Node) -> Node:
    return Node("cast", (x,), x.shape, x.dtype, {_SIGNAL: True})


def signals(outputs: Sequence[Node]) -> list[Node]:
    """The arrays that are transformed on the way to these nodes."""
    return [x for x in toposort(outputs) if _SIGNAL in x.params]


def _lanes(x: Signal, n: int, axis: int) -> Complex:
    """`axis` moved to the end, and cut or padded with zeros to the length `n`."""
    z = partwise(b.moveaxis, c.as_complex(x)[0].map(b.widen), axis, -1).map(_marked)
    widths = [(0, 0, 0)] * (z.ndim - 1) + [(0, n - z.shape[-1], 0)]
    return z if n == z.shape[-1] else partwise(pad, z, b.number(0, z.real), widths)


def _finished(y: Node, n: int, axis: int, norm: str | None, inverse: bool) -> Node:
    if norm == "ortho":
        y = y / b.sqrt(b.number(n, y))
    elif (norm == "forward") != inverse:
        y = y / n
    return b.moveaxis(y, -1, axis)


def fft(
    x: Signal, n: int | None = None, axis: int = -1, norm: str | None = None, inverse: bool = False
) -> Complex:
    n = x.shape[axis] if n is None else n
    spectrum = _transform(_lanes(x, n, axis), 1 if inverse else -1)
    return partwise(_finished, spectrum, n, axis, norm, inverse)


def ifft(x: Signal, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    return fft(x, n, axis, norm, inverse=True)


def rfft(
    x: Node, n: int | None = None, axis: int = -1, norm: str | None = None, inverse: bool = False
) -> Complex:
    whole = fft(x, n, axis, norm, inverse)
    return partwise(b.part, whole, slice(whole.shape[axis] // 2 + 1), axis)


def ihfft(x: Node, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    return rfft(x, n, axis, norm, inverse=True)


def hfft(
    x: Signal, n: int | None = None, axis: int = -1, norm: str | None = None, inverse: bool = False
) -> Node:
    """The real transform of a Hermitian signal, from its first half."""
    n = 2 * (x.shape[axis] - 1) if n is None else n
    half = _lanes(x, n // 2 + 1, axis)
    # The imaginary parts of the bins that are their own mirror images are ignored.
    half = Complex(half.real, b.where(2 * np.arange(n // 2 + 1) % n == 0, 0, half.imag))
    mirrored = _part(half, slice((n - 1) // 2, 0, -1)).conj()
    whole = partwise(b.concatenate, [half, mirrored], -1)
    return _finished(_transform(whole, 1 if inverse else -1).real, n, axis, norm, inverse)


def irfft(x: Signal, n: int | None = None, axis: int = -1, norm: str | None = None) -> Node:
    return hfft(x, n, axis, norm, inverse=True)


def _over_axes(last: Callable[..., Any], others: Callable[..., Complex]) -> Callable[..., Any]:
    """The n-dimensional form of `last`, which goes first unless its result is real."""

    def transform(
        x: Signal,
        s: Sequence[int | None] | None = None,
        axes: Sequence[int] | None = None,
        norm: str | None = None,
    ) -> Signal:
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        lengths = [None] * len(axes) if s is None else s
        steps = [
            (last if place == len(axes) else others, x.shape[axis] if n == -1 else n, axis)
            for place, (n, axis) in enumerate(zip(lengths, axes, strict=True), 1)
        ]
        for step, n, axis in steps if last in (hfft, irfft) else steps[::-1]:
            x = step(x, n, axis, norm)
        return x

    return transform


fftn, ifftn = _over_axes(fft, fft), _over_axes(ifft, ifft)
rfftn, irfftn = _over_axes(rfft, fft), _over_axes(irfft, ifft)
hfftn, ihfftn = _over_axes(hfft, fft), _over_axes(ihfft, ifft)


def frames(x: Node, length: int, hop: int) -> Node:
    """Windows of the last axis, as (…, frames, length): a short-time transform's operand."""
    view = np.lib.stride_tricks.sliding_window_view
    return b.rearrange(lambda a: view(a, length, -1)[..., ::hop, :], x)
