"""The Fourier transforms of NumPy and SciPy."""

from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import fourier
from stablab.graph.complex import Complex
from stablab.graph.node import Node
from stablab.tracing.numpy.dispatch import by_rule, handles
from stablab.tracing.numpy.values import known, lift, lift_complex, part_dtype
from stablab.tracing.refusal import Unsupported

_TRANSFORMS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


def _transform(name: str, result: Any, /, *args: Any, **options: Any) -> Complex | Node:
    x, *rest = args or (options.pop("a" if "a" in options else "x"),)
    options = {k: v for k, v in options.items() if k not in ("overwrite_x", "workers", "plan")}
    signal = lift_complex(x, result) if np.iscomplexobj(x) else lift(x, result)
    if name.endswith("2"):
        name = name.replace("2", "n")
        options |= {"axes": (-2, -1)} if len(rest) < 2 and "axes" not in options else {}
    return getattr(fourier, name)(signal, *known(rest[:3]), **known(options))


for _name in (name + axes for name in _TRANSFORMS for axes in ("", "2", "n")):
    for _prefix in ("np.fft.", "scipy.fft."):
        handles(_name, _prefix)(by_rule(partial(_transform, _name), part_dtype))


def _cosine_transform(
    is_inverse: bool,
    result: Any,
    x: Any,
    type: int = 2,
    n: Any = None,
    axis: int = -1,
    norm: str | None = None,
) -> Node:
    """The DCT of type 2, and that of type 3, which is its transpose and inverse."""
    lanes = b.moveaxis(lift(x, result), axis, -1)
    size = lanes.shape[-1] if n is None else known(n)
    if type not in (2, 3):
        raise Unsupported(f"of type {type}")
    bins, places = np.ogrid[:size, :size]
    matrix = 2 * fourier.roots_of_unity(bins * (2 * places + 1), 4 * size, result).real
    is_transposed, lengths = (type == 3) != is_inverse, b.number(2 * size, lanes)
    if norm == "ortho":
        matrix = matrix / b.sqrt(lengths * (1 + (bins == 0)))
    else:
        matrix = matrix / (1 + (bins == 0)) if is_transposed else matrix
        matrix = matrix / lengths if (norm == "forward") != is_inverse else matrix
    kept = slice(min(size, lanes.shape[-1]))
    weights = b.part(matrix if is_transposed else b.moveaxis(matrix, 0, 1), kept, 0)
    return b.moveaxis(f.matmul(b.part(lanes, kept, -1), weights), -1, axis)


handles("dct", "scipy.fft.")(by_rule(partial(_cosine_transform, False)))
handles("idct", "scipy.fft.")(by_rule(partial(_cosine_transform, True)))
