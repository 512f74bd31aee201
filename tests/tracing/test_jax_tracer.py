"""The JAX adapter: its graphs against JAX, NumPy and mpmath; its runs against plain calls."""

import math
import sys
from functools import partial

import ml_dtypes
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.scipy import special, stats  # noqa: E402

from stablab.errors import StablabError, TraceError  # noqa: E402
from stablab.formats import FLOAT32  # noqa: E402
from stablab.graph.emulate import emulate  # noqa: E402
from stablab.graph.gradients import EXACT, differentiate  # noqa: E402
from stablab.graph.node import REAL, constant, toposort  # noqa: E402
from stablab.tracing.jax import ADAPTER, JaxAdapter  # noqa: E402
from stablab.truth.ladder import Goal, enclose  # noqa: E402
from stablab.truth.program import Program, cotangent_name, exact_gradients  # noqa: E402

NARROW = [np.float16, ml_dtypes.bfloat16, np.float32]
MATRIX = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4))
INDICES = np.array([2, 0, 2])


def in_float64(trace, **arguments):
    """The outputs, then the gradient of their sum, with every node computed in float64."""
    for node in toposort(trace.outputs):
        if node.is_float:
            node.dtype = REAL
    ones = [constant(np.ones(y.shape)) for y in trace.outputs]
    gradient = differentiate(trace.outputs, ones, [trace.inputs["x"]], EXACT)
    point = {name: np.asarray(x, np.float64)[None] for name, x in arguments.items()}
    return [y[0] for y in emulate([*trace.outputs, *gradient], point)]


def traced(function, x, dtype=np.float64, answers=()):
    return ADAPTER.trace(function, {"x": np.asarray(x, dtype)}, answers)


def scanned(x, i):
    def step(carry, row):
        return carry * row + 0.1, jnp.sin(carry)

    last, rows = lax.scan(step, x[0], x, reverse=True)
    return (
        last + rows + lax.fori_loop(0, 3, lambda k, total: total * x[k] + k.astype(x.dtype), x[1])
    )


def branched(x, i):
    first = lax.cond(x[0, 0] > 0.5, jnp.log, jax.nn.gelu, x)
    return first + lax.switch(i[0], [jnp.sin, jnp.cos, special.ndtri], x)


def updated(x, i):
    rows = x.at[i].add(x).at[i[:2], 1].set(x[0, :2]).at[i + 1].max(x**2, mode="drop")
    return rows.at[1:, ::2].multiply(x[:2, :2], unique_indices=True).at[INDICES].min(x / 2)


def solved(x, i):
    root = jnp.linalg.cholesky(x @ x.T + jnp.eye(3))
    left = jax.scipy.linalg.solve_triangular(root, x, lower=True, trans=1)
    return left + lax.linalg.triangular_solve(root, x.T, lower=True).T


PROGRAMS = {
    "jit and remat": lambda x, i: jax.jit(jax.checkpoint(lambda v: jax.nn.softplus(v) * 0.1))(x),
    "loops": scanned,
    "branches": branched,
    "vmap": lambda x, i: jax.vmap(jax.nn.softmax, 1, 1)(x) * jax.vmap(jax.nn.logsumexp, 1)(x),
    "nested vmap": lambda x, i: jax.vmap(
        lambda row: jax.vmap(lambda v: jnp.hypot(row, v), out_axes=1)(x[:, 0])
    )(x),
    "grad inside": lambda x, i: jax.grad(lambda v: jax.nn.logsumexp(v * v))(x),
    "products": lambda x, i: jnp.einsum("ab,cb,cd->da", x, x, x) + jnp.einsum("ab,ab->a", x, x),
    "gathers": lambda x, i: x[i, 1:] * x[INDICES, i] + jnp.take_along_axis(x, i[:, None], 1),
    "out of range": lambda x, i: (
        x.at[i + 1].get(mode="clip") + x.at[i + 1].get(mode="fill", fill_value=0.3) + x[-i]
    ),
    "scatters": updated,
    "windows": lambda x, i: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (i[0], i[1]), (2, 2)) ** 3, (i[1], i[2])
    ),
    "order": lambda x, i: jnp.sort(x)[:, :2] * lax.top_k(x, 2)[0] + jnp.argsort(-x)[:, 2:],
    "running": lambda x, i: (
        jnp.cumsum(x, 0) * lax.cummax(x, 1) + lax.cumlogsumexp(x, 1, reverse=True)
    ),
    "pad": lambda x, i: lax.pad(x, 0.5, [(1, -1, 1), (-1, 2, 0)]) * jnp.arange(5),
    "convolution": lambda x, i: jnp.convolve(x[0], x[1, :3], "same"),
    "pooling": lambda x, i: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 2), "SAME"),
    "solves": solved,
    "elimination": lambda x, i: (
        jnp.linalg.solve(x[:, 1:], x[:, 0]) + jnp.linalg.slogdet(x[:, :3])[1]
    ),
    "search": lambda x, i: jnp.interp(x[0], jnp.sort(x[1]), x[2]),
    "densities": lambda x, i: stats.t.logpdf(x, 3.0) + stats.beta.logpdf(x, 2.0, 3.5),
    "random": lambda x, i: x * jax.random.uniform(jax.random.key(0), (4,)),
    "integers": lambda x, i: x * ((i - 3) // 2 + i % 2 + i**2)[:, None],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_graph_agrees_with_jax(name):
    function = PROGRAMS[name]
    trace = ADAPTER.trace(function, {"x": MATRIX[::-1] / 2, "i": INDICES * 0})
    with jax.enable_x64(True):
        both = jax.jit(lambda x, i: (function(x, i), jax.grad(lambda v: function(v, i).sum())(x)))
        expected = both(MATRIX, INDICES)
    for found, wanted in zip(in_float64(trace, x=MATRIX, i=INDICES), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-13)


def upcast(x):
    return ((x.astype(jnp.float32) + 1e-12) * 0.999).astype(x.dtype)


def looped(x):
    for eps in (1e-12, 0.0, 3e-11):
        x = x + eps
    return x


WRITTEN = {
    "operator": (lambda x: (x + 1e-12) * 0.999, 1e-12 * 0.999),
    "jit": (jax.jit(lambda x: jnp.maximum(x, 1e-12)), 1e-12),
    "jit argument": (lambda x: jax.jit(lambda v, e: v + e.astype(v.dtype))(x, 1e-12), 1e-12),
    "carry": (lambda x: lax.fori_loop(0, 2, lambda k, total: total + x, 1e-12), 1e-12),
    "upcast": (upcast, 1e-12 * 0.999),
    "loop": (looped, 1e-12 + 3e-11),
    "where": (lambda x: jnp.where(x > 1, 0.0, 1e-12) + x, 1e-12),
    "asarray": (lambda x: x + jnp.asarray(1e-12, x.dtype), 1e-12),
    "list": (lambda x: jnp.sum(x + jnp.array([1e-12, 0.0], x.dtype)), 1e-12),
    "numpy": (lambda x: jnp.sum(x + np.array([0.1, 0.7])), 0.1 + 0.7),
    "full": (lambda x: jnp.full_like(x, -1e9), -1e9),
    "cond": (lambda x: lax.cond(x > 1, lambda: x, lambda: x + 1e-12), 1e-12),
    "setting": (lambda x: jax.nn.leaky_relu(x - 1, 0.1) + jnp.hypot(x, 0.3), 0.3 - 0.1),
    "library": (jax.nn.selu, 0.0),
    "returned": (lambda x: jnp.asarray(0.1, x.dtype), 0.1),
}


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.filterwarnings("ignore:overflow")
def test_constants_are_as_written(name, dtype):
    function, at_zero = WRITTEN[name]
    assert in_float64(traced(function, 0.5, dtype), x=0.0)[0] == at_zero


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_may_start_from_a_python_number(dtype, reverse):
    def discounted(x):
        return lax.scan(lambda total, r: (0.9 * total + r, total), 0.1, x, reverse=reverse)

    order = slice(None, None, -1 if reverse else 1)
    last, before, gradient = in_float64(traced(discounted, [0, 0], dtype), x=[1, 2][order])
    assert list(before[order]) == [0.1, 0.9 * 0.1 + 1]
    assert (last, list(gradient[order])) == (0.9 * (0.9 * 0.1 + 1) + 2, [1.9, 1])


def test_an_upcast_constant_is_as_written_in_float64():
    assert in_float64(traced(upcast, 0.5), x=0.0)[0] == 1e-12 * 0.999


@pytest.mark.parametrize("dtype", NARROW)
def test_finfo_stays_the_formats_own(dtype):
    def function(x):
        info = jnp.finfo(x.dtype)
        return jnp.clip(x, info.tiny, 1 - info.eps) + 0.0

    info = ml_dtypes.finfo(dtype)
    found = in_float64(traced(function, [0.5, 0.5], dtype), x=[0, 2])[0]
    assert list(found) == [float(info.tiny), 1 - float(info.eps)]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.floats(-1e30, 1e30), st.floats(-1e30, 1e30), st.sampled_from(NARROW))
@pytest.mark.filterwarnings("ignore:overflow")
def test_any_two_constants_survive(low, high, dtype):
    trace = traced(lambda x: jnp.where(x > 0, high, low) * x, [1, 1], dtype)
    assert list(in_float64(trace, x=[-1, 1])[0]) == [-low, high]


def gelu_tanh(x):
    return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3))) / 2


gamma_q = partial(mpmath.gammainc, regularized=True)
beta_i = partial(mpmath.betainc, regularized=True)

DEFINED = {
    "log_ndtr": (special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), -11.0),
    "ndtr": (special.ndtr, mpmath.ncdf, -3.0),
    "ndtri": (special.ndtri, lambda p: mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1), 0.125),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), 11.0),
    "betaln": (partial(special.betaln, b=9.5), lambda x: mpmath.log(mpmath.beta(x, 9.5)), 8.5),
    "zeta": (partial(special.zeta, 3), partial(mpmath.zeta, 3), 1.5),
    "chi2": (partial(stats.chi2.sf, df=5), lambda x: gamma_q(2.5, x / 2), 3.0),
    "gammainc": (partial(special.gammainc, 4), lambda x: 1 - gamma_q(4, x), 3.0),
    "gammaincc": (partial(special.gammaincc, 0.5), partial(gamma_q, 0.5), 3.0),
    "betainc": (partial(special.betainc, 0.3, 4), partial(beta_i, 0.3, 4, 0), 0.25),
    "mirrored betainc": (partial(special.betainc, 3, 0.7), partial(beta_i, 3, 0.7, 0), 0.25),
    "any zeta": (partial(special.zeta, 2.5), partial(mpmath.zeta, 2.5), 1.5),
    "gamma cdf by shape": (partial(stats.gamma.cdf, 3), lambda a: 1 - gamma_q(a, 3), 2.25),
    "any betainc": (partial(special.betainc, 0.3, 0.7), partial(beta_i, 0.3, 0.7, 0), 0.25),
    "dawsn": (special.dawsn, lambda x: x * mpmath.hyp1f1(1, 1.5, -x * x), 1.5),
    "spence": (special.spence, lambda x: mpmath.polylog(2, 1 - x), 0.375),
    "expi": (lambda x: special.expi(jnp.stack([x, x]))[0], mpmath.ei, -1.5),
    "exp1": (special.exp1, mpmath.e1, 1.5),
    "expn": (partial(special.expn, 3), partial(mpmath.expint, 3), 1.5),
    "sici": (lambda x: special.sici(x)[1], mpmath.ci, 1.5),
    "fresnel": (lambda x: special.fresnel(x)[0], mpmath.fresnels, 1.5),
    "bessel_jn": (lambda x: special.bessel_jn(x, v=2)[2], partial(mpmath.besselj, 2), 1.5),
    "gelu": (jax.nn.gelu, gelu_tanh, -2.0),
    "exact gelu": (partial(jax.nn.gelu, approximate=False), lambda x: x * mpmath.ncdf(x), -6.0),
    "celu at its joint": (jax.nn.celu, lambda x: x if x > 0 else mpmath.expm1(x), 0.0),
    "softplus at a tie": (jax.nn.softplus, lambda x: mpmath.log1p(mpmath.exp(x)), 0.0),
    "hypot at a tie": (lambda x: jnp.hypot(x, 2), lambda x: mpmath.hypot(x, 2), 2.0),
    "log10": (jnp.log10, mpmath.log10, 3.0),
    "sinc": (jnp.sinc, mpmath.sincpi, 0.25),
    "lax.round": (lambda x: lax.round(x) * x, lambda x: -3 * x, -2.5),
    "copysign": (lambda x: jnp.copysign(x, -x), lambda x: -x, 3.0),
}


@pytest.mark.parametrize("name", DEFINED)
def test_built_ins_have_their_mathematical_meaning(name):
    function, definition, x = DEFINED[name]
    with mpmath.workdps(60):
        expected = [float(definition(mpmath.mpf(x))), float(mpmath.diff(definition, x))]
    found = in_float64(traced(function, x, np.float32), x=x)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_only_the_librarys_pi_is_exact(dtype):
    def has_pi(function):
        return any(node.op == "pi" for node in toposort(traced(function, 1, dtype).outputs))

    assert has_pi(stats.norm.logpdf) and has_pi(stats.cauchy.cdf) and has_pi(jnp.deg2rad)
    assert has_pi(partial(stats.vonmises.logpdf, kappa=2.0))
    assert has_pi(partial(stats.multivariate_normal.logpdf, mean=0.0, cov=2.0))
    assert not has_pi(lambda x: x * jnp.pi + stats.laplace.logpdf(x, math.pi))


def test_a_users_function_is_not_known_by_its_name():
    @jax.jit
    def softplus(x):
        return 3 * x

    assert in_float64(traced(softplus, 1), x=2.0) == [6, 3]


@jax.custom_vjp
def wrong_backward(x):
    return x * x


wrong_backward.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))


@jax.custom_jvp
def wrong_tangent(x):
    return x * x


wrong_tangent.defjvps(lambda g, y, x: g * x)


@pytest.mark.parametrize("function", [wrong_backward, wrong_tangent])
def test_a_custom_derivative_is_run_but_not_believed(function):
    assert in_float64(traced(function, 1), x=3.0) == [9, 6]
    computed = ADAPTER.run(function, {"x": np.array([3.0, 5.0])}, [np.ones(2)])
    assert list(computed.gradients["x"]) == [3, 5]


def test_stop_gradient_is_honoured():
    assert in_float64(traced(lambda x: x * lax.stop_gradient(x), 1), x=3.0) == [9, 3]


def test_nodes_carry_the_users_line_columns_and_call():
    def function(x):
        return 2 * jnp.linalg.norm(x)

    line = function.__code__.co_firstlineno + 1
    nodes = toposort(traced(function, [1, 2], np.float16).outputs)
    root = next(node for node in nodes if node.op == "sqrt")
    origin = root.origin
    assert (origin.file, origin.line, origin.columns) == (__file__, line, (19, 37))
    assert (origin.call, root.dtype) == ("jnp.linalg.norm", np.float16)


def test_comparing_with_itself_asks_for_nan():
    assert traced(lambda x: x != x, 1).outputs[0].op == "isnan"


def forked(x):
    if x > 1:
        return x * 0.1
    return x * x


def test_python_branches_become_conditions():
    trace = traced(forked, 2, np.float16)
    assert [bool(c.answer) for c in trace.conditions] == [True]
    assert list(emulate([trace.conditions[0].node], {"x": np.array([0.5, 3])})[0]) == [False, True]
    assert in_float64(trace, x=3.0)[0] == 3 * 0.1
    assert in_float64(traced(forked, 2, answers=[np.array(False)]), x=3.0)[0] == 9


def test_masks_and_while_loops_become_conditions():
    trace = traced(lambda x: x.at[x < 0].set(0.0)[x != 2].sum(), [-1, 2, 3])
    assert [list(c.answer) for c in trace.conditions] == [[1, 0, 0], [1, 0, 1]]
    assert in_float64(trace, x=[-4, 2, 5])[0] == 5
    halved = traced(lambda x: lax.while_loop(lambda v: v > 1, lambda v: v / 2, x), 3)
    assert [bool(c.answer) for c in halved.conditions] == [True, True, False]


def called_back(x):
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(np.negative, result, x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (called_back, "pure_callback"),
        (lambda x: special.hyp1f1(1.0, 2.5, x), "hyp1f1"),
        (lambda x: special.polygamma(x.astype(int), x), "polygamma"),
        (lambda x: jnp.nextafter(x, 2), "nextafter"),
        (lambda x: jnp.frexp(x), "jnp.frexp"),
        (lambda x: jnp.maximum(x + 1j, 0), "`max` of complex numbers"),
        (lambda x: math.exp(x), "conversion"),
        (lambda x: np.asarray(x), "conversion"),
        (jax.grad(lambda x: special.bessel_jn(x, v=1)[1]), "derivative"),
    ],
)
def test_what_cannot_be_traced_is_named(function, named):
    before = sys.getprofile()
    with pytest.raises(TraceError, match=rf"{named}.* at test_jax_tracer\.py:\d+.*--reference"):
        traced(function, 0.5)
    assert sys.getprofile() is before


def test_unused_operations_do_no_harm():
    def function(x):
        jax.debug.print("{}", jnp.nextafter(x, 2))
        return 2 * x

    assert in_float64(traced(function, 1), x=3.0) == [6, 2]


def test_outputs_keep_their_order_and_dtype():
    def function(x, n):
        return {"z": x * n.astype(x.dtype), "a": (x > 1, x.astype(jnp.float32))}

    batch = {"x": np.array([1, 2], ml_dtypes.bfloat16), "n": np.array([3, 4])}
    computed = ADAPTER.run(function, batch, [np.ones(2), np.ones(2), np.full(2, 10.0)])
    trace = ADAPTER.trace(function, {name: x[0, ...] for name, x in batch.items()})
    dtypes = [ml_dtypes.bfloat16, bool, np.float32]
    assert [y.dtype for y in computed.values] == [y.dtype for y in trace.outputs] == dtypes
    assert [list(y) for y in computed.values] == [[3, 8], [False, True], [1, 2]]
    assert {name: list(g) for name, g in computed.gradients.items()} == {"x": [13, 14]}


def test_narrow_formats_are_not_promoted_by_x64():
    for dtype in (np.float64, np.float32):
        computed = ADAPTER.run(lambda x: x / np.sqrt(2), {"x": np.ones(1, dtype)})
        assert computed.values[0].dtype == dtype
    assert not jax.enable_x64.value


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda x: jnp.log(1 + jnp.exp(x)), np.float16), (forked, np.float32)],
)
def test_a_batch_gives_the_bits_of_single_calls(function, dtype):
    calls = []
    x = np.linspace(-14, 14, 5000).astype(dtype)
    computed = ADAPTER.run(lambda v: calls.append(v) or function(v), {"x": x}, [np.ones(len(x))])
    assert len(calls) <= 4
    for i in range(0, len(x), 227):
        value, gradient = jax.value_and_grad(function)(jnp.asarray(x[i]))
        found = [computed.values[0][i], computed.gradients["x"][i]]
        np.testing.assert_array_equal(found, [value, gradient])


@pytest.mark.parametrize("function", [jnp.tanh, jnp.linalg.norm])
def test_a_batch_of_one_gives_the_bits_of_a_plain_call(function):
    for x in np.random.default_rng(0).uniform(1, 5, (20, 3)).astype(np.float32):
        computed = ADAPTER.run(function, {"x": x[None]})
        np.testing.assert_array_equal(computed.values[0][0], function(x))


def test_the_reported_bug_in_sinc_has_its_certified_gradient():
    def sinc(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 1, jnp.sin(safe) / safe)

    x, ones = np.array([2.0**-13], np.float32), np.ones(1)
    trace = traced(sinc, x[0], np.float32)
    program = Program(exact_gradients(trace.inputs, trace.outputs))
    (exact,) = enclose(program, {"x": ones * x, cotangent_name(0): ones}, Goal(FLOAT32)).outputs
    assert exact.near[0] == pytest.approx(-4.069010410603369e-5, rel=1e-7)
    assert ADAPTER.run(sinc, {"x": x}, [ones]).gradients["x"][0] == 0


def test_points_that_raise_are_reported():
    def function(x):
        if x < 0:
            raise ValueError("negative")
        return 2 * x

    computed = ADAPTER.run(function, {"x": np.array([-1.0, 3.0])}, [np.ones(2)])
    assert list(computed.raised) == [0] and "negative" in computed.raised[0].reason
    assert (computed.values[0][1], computed.gradients["x"][1]) == (6, 2)
    with pytest.raises(StablabError, match="negative"):
        ADAPTER.run(function, {"x": np.array([-1.0, -3.0])}, [np.ones(2)])


@pytest.mark.parametrize("function", [called_back, lambda x: -np.asarray(x)])
def test_opaque_functions_give_values_without_gradients(function):
    computed = ADAPTER.run(function, {"x": np.array([1, 2], np.float32)}, [np.ones(2)])
    assert (list(computed.values[0]), computed.gradients) == ([-1, -2], {})


@pytest.mark.parametrize("function", [lambda x: None, lambda x: "text"])
def test_what_is_not_an_array_is_refused(function):
    with pytest.raises(StablabError, match="not an array of numbers"):
        ADAPTER.run(function, {"x": np.ones(2)}, [np.ones(2)])


@pytest.mark.parametrize("device", ["cuda:99", "cpu:x", "abacus", ""])
def test_a_missing_device_is_a_clear_error(device):
    with pytest.raises(StablabError, match="JAX has no device"):
        JaxAdapter(device)
