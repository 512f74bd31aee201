"""True derivatives, for a function that itself calls `jax.grad`, `jax.jvp` or the like.

Such a derivative is traced as the steps that JAX takes. Those would be wrong for a hand-written
rule, which may be the very fault, and for an approximation, whose steps are not its meaning.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add, or_
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from stablab.graph import build as b
from stablab.graph import formulas
from stablab.graph.gradients import EXACT, differentiate
from stablab.graph.node import Node, constant, toposort
from stablab.graph.primitives import ELEMENTWISE
from stablab.tracing.conventions import only_where, tie_in
from stablab.tracing.jax.meaning import mapped_axis_first

formula_p = Primitive("formula")  # an elementwise formula of the operands, with exact derivatives


def _formula_type(*operands: Any, formula: Callable[..., Node]) -> Any:
    return operands[0].update(shape=np.broadcast_shapes(*(x.shape for x in operands)))


def _formula_mapped(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    return formula_p.bind(*mapped_axis_first(operands, axes), **params), 0


def _formula_differentiated(
    primals: Sequence[Any], tangents: Sequence[Any], *, formula: Callable[..., Node]
) -> tuple[Any, Any]:
    terms = (
        t * formula_p.bind(*primals, formula=partial(_slope, formula, place))
        for place, t in enumerate(tangents)
        if not isinstance(t, ad.Zero)
    )
    return formula_p.bind(*primals, formula=formula), reduce(add, terms)


formula_p.def_abstract_eval(_formula_type)
batching.primitive_batchers[formula_p] = _formula_mapped
ad.primitive_jvps[formula_p] = _formula_differentiated


def _slope(formula: Callable[..., Node], place: int, *operands: Node) -> Node:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    step = constant(np.zeros(shape), operands[place].dtype)
    y = formula(*(x + step if n == place else x for n, x in enumerate(operands)))
    return differentiate([y], [b.number(1, y)], [step], EXACT)[0]


@contextmanager
def without_custom_rules(on_use: Callable[[Any], None]) -> Iterator[None]:
    """Give each `custom_jvp` and `custom_vjp` that is not JAX's the derivative of its forward.

    `on_use` is called with each that is differentiated.
    """
    call_jvp = jax.custom_jvp.__call__

    def replacing(call: Callable[..., Any]) -> Callable[..., Any]:
        def replaced(custom: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_hand_written(custom):
                return call(custom, *args, **kwargs)
            twin = jax.custom_jvp(custom.fun, custom.nondiff_argnums)
            twin.defjvp(partial(_true_rule, custom, on_use))
            return call_jvp(twin, *args, **kwargs)

        return replaced

    with (
        patch.object(jax.custom_jvp, "__call__", replacing(call_jvp)),
        patch.object(jax.custom_vjp, "__call__", replacing(jax.custom_vjp.__call__)),
    ):
        yield


def _is_hand_written(custom: Any) -> bool:
    rule = custom.jvp if isinstance(custom, jax.custom_jvp) else custom.bwd
    listed = inspect.getclosurevars(rule).nonlocals.get("jvps") if inspect.isfunction(rule) else ()
    parts = [custom.fun, rule, *(listed if isinstance(listed, tuple) else ())]
    modules = (getattr(x, "func", x).__module__ for x in parts if x is not None)
    return not all(str(name).startswith("jax.") for name in modules)


def _true_rule(custom: Any, on_use: Callable[[Any], None], *args: Any) -> tuple[Any, Any]:
    """The derivative of the forward's steps. At a tie they need not give it, so it is undefined."""
    *fixed, primals, tangents = args

    def call(function: Callable[..., Any], *varying: Any) -> Any:
        arguments = list(varying)
        for place, x in zip(custom.nondiff_argnums, fixed, strict=True):
            arguments.insert(place, x)
        return function(*arguments)

    on_use(custom)
    results = call(custom, *primals)
    _, slopes = jax.jvp(partial(call, custom.fun), tuple(primals), tuple(tangents))
    before = sum(jnp.sum(x.real) for x in jax.tree.leaves(primals) if _is_inexact(x))

    def unless_tied(y: Any, slope: Any) -> Any:
        if not _is_inexact(y):
            return slope
        whole = y.real + y.imag if jnp.iscomplexobj(y) else y
        operands = jax.lax.stop_gradient((whole, jnp.asarray(before, whole.dtype)))
        return slope * formula_p.bind(*operands, formula=_one_unless_tied)

    return results, jax.tree.map(unless_tied, results, slopes)


def _is_inexact(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _one_unless_tied(y: Node, before: Node) -> Node:
    """Ones, but no value at a tie in a step that `y` depends on and `before` does not."""
    varying = {x for x in toposort([before]) if x.op != "const"}
    steps = []
    for node in toposort([y], stop=varying.__contains__):
        if not varying.isdisjoint(node.args):
            varying.add(node)
            steps.append(node)
    ties = [tie for node in steps if (tie := tie_in(node)) is not None]
    if any(node.form not in ELEMENTWISE and node.op != "cast" for node in steps):
        ties = [formulas.any_of(b.flatten(tie), 0) for tie in ties]
    one = b.broadcast_to(b.number(1, y), y.shape)
    return only_where(~reduce(or_, ties), one) if ties else one
