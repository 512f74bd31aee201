"""JAX's primitives on complex arrays, and its Fourier transforms. Rules are as in `rules`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import FftType

from stablab.graph import complex as c
from stablab.graph import fourier
from stablab.graph.complex import Complex
from stablab.graph.complex_functions import FUNCTIONS, power
from stablab.graph.node import BOOL, Node
from stablab.tracing.jax import rules
from stablab.tracing.refusal import Unsupported

# These only move or add elements, so their real rules serve for each part.
_PARTWISE = """copy name sharding_constraint reshard stage device_put optimization_barrier empty
stop_gradient select_n broadcast_in_dim reshape squeeze transpose rev tile slice split unstack stack
concatenate pad gather dynamic_slice dynamic_update_slice scatter scatter-add scatter-sub reduce_sum
cumsum reduce_window_sum""".split()  # noqa: SIM905
_BILINEAR = "dot_general", "conv_general_dilated"
_SAME_NAME = "abs atan atanh cos cosh exp exp2 expm1 log log1p neg sign sin sinh square tan tanh"
# On their branch cuts XLA takes -0 for +0, unlike C99.
_ONE_SIDED = "acos acosh asin asinh sqrt"
_TRANSFORMS = {
    FftType.FFT: fourier.fftn,
    FftType.IFFT: fourier.ifftn,
    FftType.RFFT: fourier.rfftn,
    FftType.IRFFT: fourier.irfftn,
}


def is_complex(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def part_dtype(dtype: Any) -> Any:
    """The dtype of a complex one's parts. Any other is left as it is."""
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def build(
    primitive: str, operands: Sequence[Any], params: Mapping[str, Any], out: Any, types: Any
) -> Sequence[Node | Complex]:
    """The results of an equation that takes or gives a complex array."""
    if primitive in RULES:
        return rules.build(primitive, operands, params, RULES, out=out, types=types)

    def real_rule(*parts: Node, **changed: Any) -> Sequence[Node]:
        real_out = out.update(dtype=part_dtype(out.dtype))
        return rules.build(primitive, parts, {**params, **changed}, out=real_out, types=types)

    if primitive == "scatter-mul" and params["unique_indices"]:
        z, indices, factors = operands
        ones = c.as_complex(np.ones(z.shape), dtype=z.dtype)[0]
        setting = {**params, "update_jaxpr": None}
        return [z * build("scatter", [ones, indices, factors], setting, out, types)[0]]
    if primitive in _BILINEAR:
        rule = partial(real_rule, preferred_element_type=part_dtype(out.dtype))
        return [c.multilinear(lambda *parts: rule(*parts)[0], *operands)]
    if primitive not in _PARTWISE or (primitive == "scatter" and params["update_jaxpr"]):
        raise Unsupported("of complex numbers")
    if (fill := params.get("fill_value")) is None:
        return c.partwise(real_rule, *operands)
    z, indices = operands
    fills = zip(z.parts, (fill.real, fill.imag), strict=True)
    return [c.join(*(real_rule(x, indices, fill_value=own)[0] for x, own in fills))]


def _convert(x: Node | Complex, *, out: Any, types: Sequence[Any]) -> Node | Complex:
    if is_complex(out.dtype) or not isinstance(x, Complex):
        return c.as_complex(x, dtype=part_dtype(out.dtype))[0]
    if out.dtype == BOOL:
        return ~c.equal(x, 0)
    return rules.convert(x.real, part_dtype(types[0].dtype), out.dtype)


def _one_sided(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda z: function(z + 0)


def _equal(z: Complex, w: Complex) -> Node:
    return ~FUNCTIONS["isnan"](z) if z is w else c.equal(z, w)  # type: ignore[operator]


def _cumprod(z: Complex, *, axis: int, reverse: bool) -> Complex:
    flip = partial(c.rearrange, lambda a: np.flip(a, axis))
    return flip(c.cumprod(flip(z), axis)) if reverse else c.cumprod(z, axis)


RULES: dict[str, Callable[..., Any]] = {
    **{name: rules.plain(FUNCTIONS[name]) for name in _SAME_NAME.split()},
    **{name: _one_sided(FUNCTIONS[name]) for name in _ONE_SIDED.split()},
    "rsqrt": FUNCTIONS["rsqrt"],
    "logistic": FUNCTIONS["sigmoid"],
    "complex": c.join,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z, input_dtype: c.as_complex(z)[0].conj(),
    "convert_element_type": _convert,
    "iota": lambda dimension, out: rules.RULES["iota"](dimension=dimension, out=out),
    "means": rules.RULES["means"],
    "add": lambda z, w: z + w,
    "add_any": lambda z, w: z + w,
    "sub": lambda z, w: z - w,
    "mul": lambda z, w: z * w,
    "div": lambda z, w: z / w,
    "pow": power,
    "integer_pow": lambda z, y: power(z, y),
    "eq": _equal,
    "ne": lambda z, w: ~_equal(z, w),
    "reduce_prod": lambda z, axes: c.prod(z, axes) if axes else z,
    "cumprod": _cumprod,
    "fft": lambda x, fft_type, fft_lengths: _TRANSFORMS[fft_type](x, fft_lengths),
}
