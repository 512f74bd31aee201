"""What a call of one of JAX's own functions means, and the equations that say so in a jaxpr."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from stablab.graph import build as b
from stablab.graph.complex import Complex, partwise
from stablab.graph.node import Node
from stablab.tracing.refusal import untraceable
from stablab.tracing.source import current_origin

means_p = Primitive("means")  # operands: the result, then the formula's
unrounded_p = Primitive("unrounded")  # operands: a converted constant, then what it was


@dataclass(frozen=True)
class Meaning:
    """What a library call computes: a formula of its operands, giving a node or a tuple of them.

    It counts axes from the end, so that `vmap` may add some.
    """

    formula: Callable[..., Any]
    operands: tuple[Any, ...]
    steps_are_exact: bool = True  # if not, a `jax.grad` of those steps has no exact meaning
    is_elementwise: bool = False


Reader: TypeAlias = Callable[..., Meaning | None]  # from the arguments of a call


def mapped_axis_first(operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Operands under `vmap`, such that they broadcast with its axis in front."""
    rank = max(jnp.ndim(x) - (k is not None) for x, k in zip(operands, axes, strict=True))
    return [
        x if k is None else jnp.expand_dims(jnp.moveaxis(x, k, 0), range(1, rank + 2 - x.ndim))
        for x, k in zip(operands, axes, strict=True)
    ]


def _means_mapped(
    args: Sequence[Any], axes: Sequence[int | None], *, formula: Callable[..., Any], exact: bool
) -> tuple[list[Any], list[Any]]:
    (result, *operands), (axis, *operand_axes) = args, axes
    if axis is None:
        return [], []

    def mapped(*nodes: Node) -> Any:
        y, ends = formula(*nodes), (-result.ndim, axis - result.ndim)
        return partwise(b.moveaxis, y, *ends) if isinstance(y, Complex) else b.moveaxis(y, *ends)

    means_p.bind(result, *mapped_axis_first(operands, operand_axes), formula=mapped, exact=exact)
    return [], []


def _means_differentiated(*_: Any, formula: Any, exact: bool) -> tuple[list[Any], list[Any]]:
    if not exact:
        raise untraceable("a derivative of one of JAX's approximations", current_origin())
    return [], []


for _primitive in (means_p, unrounded_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *args, **params: [])
    _primitive.def_impl(lambda *args, **params: [])
batching.primitive_batchers[means_p] = _means_mapped
# A constant that `vmap` has spread is put back by the float64 trace instead.
batching.primitive_batchers[unrounded_p] = lambda args, axes: ([], [])
ad.primitive_jvps[means_p] = _means_differentiated
