"""The exact value of a JAX call is JAX's own, at its edges too."""

from functools import partial

import mpmath
import numpy as np
import pytest
from checks import TESTS, assert_exact, row_of
from differential import FINITE, ROWS, assert_agrees, exact_values, function_of

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.scipy import special  # noqa: E402

import stablab  # noqa: E402
from stablab.errors import TraceError  # noqa: E402
from stablab.formats import FLOAT64  # noqa: E402
from stablab.graph.emulate import emulate  # noqa: E402
from stablab.graph.node import argument  # noqa: E402
from stablab.tracing.jax import ADAPTER, rules  # noqa: E402
from stablab.tracing.refusal import Unsupported  # noqa: E402
from stablab.truth.program import cotangent_name, exact_gradients  # noqa: E402

function_from = partial(function_of, np=np, jax=jax, jnp=jnp, lax=lax, special=special)

WHOLE = "k = jnp.clip(x, -1000, 1000).astype(int); "

WITH_INFINITIES = [
    "x.at[jnp.array([0, 0, 7, 2])].apply(lambda v: special.ndtr(v) / 3), x.at[9].apply(jnp.abs)",
    "x.at[(x > 0) * 3 + 1].apply(jnp.tanh), jax.vmap(lambda r: r.at[1].apply(jnp.exp))(x[None])",
    "*(x.astype(kind) for kind in ('i1', 'u1', 'i4', 'i8')), jnp.sqrt(x).astype('i1')",
    WHOLE + "k.astype('i1'), k.astype('u4'), k // -3, lax.div(k, 4), lax.rem(k, 4)",
    WHOLE + "k.at[0].min(3), k.at[k].max(2), k[:2] + jnp.array([5, 5]).at[0].min(3)",
    WHOLE + "x[k], x.at[k].get(mode='fill'), x.at[k].add(1), x.at[k].mul(2, mode='clip')",
    "a = jnp.where(x > 0, x, np.nan); jnp.sort(a), jnp.nanmax(a), jnp.fmax(a, 1), jnp.fmin(1, a)",
    "lax.rem(x, x[::-1]), special.logit(x), special.xlogy(0, abs(x))",
    "lax.scan(lambda total, v: (total + v, v), x[0], x[:0])[0]",
]
WITHOUT_INFINITIES = [
    "jnp.nanmedian(jnp.where(x > 0, x, np.nan)), lax.mul(x, x, out_dtype=jnp.int32)",
    "m = x.reshape(2, 2); jnp.linalg.cholesky(m), jax.scipy.linalg.cholesky(m)",
]


@pytest.mark.parametrize("case", WITH_INFINITIES + WITHOUT_INFINITIES)
def test_the_exact_value_is_jaxs(case):
    function, rows = function_from(case), ROWS if case in WITH_INFINITIES else FINITE
    with jax.enable_x64(True):
        assert_agrees(ADAPTER, function, rows, jax.jit(function))


def evaluated(name, x, dtype):
    pytest.importorskip("torch")  # which the file imports
    target = f"{TESTS / 'faults' / 'semantics.py'}:{name}"
    return row_of(stablab.evaluate(target, at={"x": x}, dtype=dtype, grad=False))


def test_an_applied_function_is_part_of_the_value():
    row = evaluated("scatter_apply", [2] + [0] * 15, "float16")
    assert_exact(row.witness.exact, [mpmath.tanh(2) ** 2], "float16")


def test_a_cast_to_integers_saturates():
    row = evaluated("saturating_cast", [100], "float32")
    assert (list(row.witness.exact), row.verdict) == (["31.75"], "stable")


def test_cholesky_of_one_triangle_has_the_gradient_that_jax_defines():
    def function(x):
        return (jax.scipy.linalg.cholesky(x) * np.arange(9).reshape(3, 3)).sum()

    x = np.array([[4, 1.2, 0.3], [0.7, 3, -0.4], [0.5, 0.2, 2]])
    trace = ADAPTER.trace(function, {"x": x})
    gradients = exact_gradients(trace.inputs, trace.outputs)
    (exact,) = exact_values(gradients, **{"x": x[None], cotangent_name(0): np.ones(1)})
    with jax.enable_x64(True):
        np.testing.assert_allclose(exact.near[0], jax.jit(jax.grad(function))(x), 1e-12)


def test_reduced_precision_is_a_cast_there_and_back():
    x = np.array([0.1, 1e5], np.float32)
    trace = ADAPTER.trace(lambda x: lax.reduce_precision(x, 5, 10), {"x": x})
    assert emulate(trace.outputs, {"x": x[None]})[0].tolist() == [[float(np.float16(0.1)), np.inf]]


@pytest.mark.parametrize(("stable", "right"), [(True, {1}), (False, {1, 3})])
def test_ties_in_every_key_may_come_in_any_order_unless_the_sort_is_stable(stable, right):
    def first(x):
        return lax.sort((x > 5, x, jnp.arange(4)), is_stable=stable, num_keys=2)[2][0]

    x = np.array([7.0, 1.0, 4.0, 1.0])
    (exact,) = exact_values(ADAPTER.trace(first, {"x": x}).outputs, x=x[None])
    assert {exact.closest(np.array([float(i)]), FLOAT64).near[0] for i in range(4)} == right


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("lax.reduce_or(x.astype(int), (0,))", "`reduce_or` on the bits of integers"),
        ("lax.reduce_precision(x, 5, 2)", "2 of mantissa"),
        ("lax.dot(x, x, preferred_element_type=jnp.int32)", "preferred_element_type=int32"),
        ("x.at[0].apply(lambda v: jnp.nextafter(v, 1))", "nextafter"),
        ("jnp.min(x.astype(int)[:0], initial=3)", "of no integers"),
    ],
)
def test_what_no_rule_follows_is_refused_by_name(case, named):
    with pytest.raises(TraceError, match=named):
        ADAPTER.trace(function_from(case), {"x": FINITE[0]})


@pytest.mark.parametrize("primitive", rules.RULES)
def test_every_rule_refuses_a_parameter_that_it_does_not_know(primitive):
    with pytest.raises(Unsupported, match="with new_mode="):
        rules.build(primitive, [argument("x", (), float)], {"new_mode": 1})
