"""Complex numbers, Fourier transforms, float8 and inner derivatives in JAX."""

import cmath

import ml_dtypes
import numpy as np
import pytest
from differential import exact_values, function_of

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.scipy import signal, special  # noqa: E402

from stablab.formats import FLOAT32  # noqa: E402
from stablab.graph.node import toposort  # noqa: E402
from stablab.tracing.calling import as_pairs  # noqa: E402
from stablab.tracing.jax import ADAPTER  # noqa: E402
from stablab.truth.exact import KNOWN, UNDEFINED  # noqa: E402
from stablab.truth.ladder import Goal, enclose  # noqa: E402
from stablab.truth.program import Program, cotangent_name, exact_gradients  # noqa: E402

X = np.array([0.3, -1.7, -0.6, 2.2, 0.9, 0.4, -1.3, -0.8])  # as z, one in each quadrant
NAMES = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, "signal": signal, "special": special}
CASES = {
    "arithmetic": "z * z.conj() + 2.5j, abs(z), jnp.angle(z), z / (z + 0.1j), z**-2, z**z",
    "functions": "jnp.exp(z), jnp.log10(z), jnp.sqrt(z), jnp.tanh(z), jnp.arccos(z), jnp.sinc(z)",
    "arrays": "z @ z, jnp.prod(z), z.at[1:3].mul(2j), z.at[np.array([3, 7])].get(fill_value=1j, "
    "mode='fill'), lax.scan(lambda total, v: (total * v + 1, total), 1j, z)[1]",
    "transforms": "jnp.fft.ifft(z, 6, norm='ortho'), jnp.fft.irfft(z, 7), "
    "jnp.fft.rfft2(x.reshape(2, 4)), signal.stft(x, nperseg=4)[2]",
    "orders": "jnp.partition(x, 3), jnp.unique(jnp.floor(x), size=6, fill_value=0)",
    "gradients": "jax.grad(lambda v: jax.nn.gelu(v) @ special.ndtr(v))(x), "
    "jax.grad(lambda v: lax.reduce_window(v**3, -np.inf, lax.max, (3,), (2,), 'SAME').sum())(x), "
    "jax.grad(lambda v: jnp.linalg.solve(v[:4].reshape(2, 2), v[4:6]).sum())(x)",
}


def truth(nodes, **batch):
    return enclose(Program(nodes), batch, Goal(FLOAT32, max_bits=256)).outputs


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_jaxs_own(name):
    function = function_of(f"z = lax.complex(x[:4], x[4:]); {CASES[name]}", **NAMES)
    trace = ADAPTER.trace(function, {"x": X})
    weights = [np.random.default_rng(0).normal(size=y.shape) for y in trace.outputs]

    def as_real(x):
        return [jnp.stack([y.real, y.imag], -1) if y.dtype.kind == "c" else y for y in function(x)]

    def with_gradient(x):
        values, pull_back = jax.vjp(as_real, x)
        return [*values, *pull_back(weights)]

    with jax.enable_x64(True):
        expected = jax.jit(with_gradient).lower(X).compile({"xla_backend_optimization_level": 0})(X)
    nodes = [*trace.outputs, *exact_gradients(trace.inputs, trace.outputs)]
    batch = {cotangent_name(n): w[None] for n, w in enumerate(weights)}
    for found, own in zip(truth(nodes, x=X[None], **batch), expected, strict=True):
        np.testing.assert_allclose(found.near[0], own, 1e-7, 1e-9)


def test_a_real_number_on_a_branch_cut_is_above_it():
    functions = {jnp.sqrt: cmath.sqrt, jnp.log: cmath.log, jnp.arccosh: cmath.acosh}
    trace = ADAPTER.trace(lambda x: [f(x + 0j) for f in functions], {"x": X})
    for found, f in zip(truth(trace.outputs, x=X[None]), functions.values(), strict=True):
        np.testing.assert_allclose(found.near[0], as_pairs(np.array([*map(f, X)])), 1e-7)


def test_xla_takes_minus_zero_for_plus_zero_in_a_root_but_not_in_a_logarithm():
    def function(x):
        return jnp.sqrt(z := jnp.conj(x + 0j)), jnp.log(z)

    found = truth(ADAPTER.trace(function, {"x": np.float32(-4)}).outputs, x=np.array([-4.0]))
    for exact, own in zip(found, function(jnp.float32(-4)), strict=True):
        np.testing.assert_allclose(exact.near[0], as_pairs(np.array(own)), 1e-6)


def test_a_scan_with_a_local_body_is_compiled_once(monkeypatch):
    def function(x):
        return lax.scan(lambda total, v: (total * v + 0.731, None), x[0], x)[0]

    batch = {"x": np.ones((1, 2), np.float32)}
    ADAPTER.run(function, batch)
    monkeypatch.setattr("jax._src.compiler.backend_compile_and_load", None)
    assert ADAPTER.run(function, batch).values[0] == pytest.approx(2.462)


def test_a_complex_argument_and_output_are_pairs_of_parts():
    def function(x):
        return x[0], ADAPTER.to_complex(x) ** 2

    x, weights = np.array([[3, 4]], np.float32), [np.zeros(1), np.array([[0.0, 1.0]])]
    computed = ADAPTER.run(function, {"x": x}, weights)
    assert computed.complex_outputs == ADAPTER.trace(function, {"x": x[0]}).complex_outputs == {1}
    assert computed.values[1].tolist() == [[-7, 24]]
    assert computed.gradients["x"].tolist() == [[8, 6]]  # of the imaginary part, 2ab


def test_a_complex_constant_is_read_as_it_is_written():
    trace = ADAPTER.trace(lambda x: x * (0.1 + 1e-60j), {"x": np.float32(1)})
    assert exact_values(trace.outputs, x=np.ones(1))[0].near.tolist() == [[0.1, 1e-60]]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_cast_to_float8_rounds(dtype):
    def function(x):
        return x.astype(dtype).astype(x.dtype) * jnp.asarray(0.7).astype(dtype).astype(x.dtype)

    trace = ADAPTER.trace(function, {"x": X.astype(np.float32)})
    expected = X.astype(dtype).astype(float) * float(dtype(0.7))
    assert (truth(trace.outputs, x=X[None])[0].near[0] == expected).all()


def test_unique_asks_how_many_there_are():
    x = np.array([2.0, -1.0, 2.0])
    trace = ADAPTER.trace(lambda x: jnp.unique(x).mean(), {"x": x})
    assert trace.conditions[0].answer.tolist() == [True, True, False]
    assert truth(trace.outputs, x=x[None])[0].near == 0.5


def softplus(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x)))


# Both rules are right, but have no derivative of their own.
with_jvp, with_vjp = jax.custom_jvp(softplus), jax.custom_vjp(softplus)
with_jvp.defjvps(lambda t, y, x: t * lax.stop_gradient(jax.nn.sigmoid(x)))
with_vjp.defvjp(
    lambda x: (with_vjp(x), lax.stop_gradient(x)), lambda x, g: (g * jax.nn.sigmoid(x),)
)


@pytest.mark.parametrize(
    "second",
    [
        jax.vmap(jax.grad(jax.grad(with_jvp))),
        jax.vmap(jax.grad(jax.grad(jax.checkpoint(with_vjp)))),
        lambda x: jnp.diag(jax.hessian(lambda v: with_jvp(v).sum())(x)),
    ],
    ids=["custom_jvp", "custom_vjp", "hessian"],
)
def test_a_second_derivative_is_that_of_the_forward_and_undefined_at_its_ties(second):
    x = np.array([[-3.0, 0.5], [0.0, 20.0]])
    trace = ADAPTER.trace(second, {"x": x[0]})
    (found,) = truth(trace.outputs, x=x)
    assert trace.has_custom_rule
    assert not truth(trace.as_written.outputs, x=x)[0].near.any()
    # At 0 the steps of `softplus` would give -1/4, not 1/4.
    assert found.state[1, 0] == UNDEFINED
    assert (found.state[0] == KNOWN).all()
    np.testing.assert_allclose(found.near[0], 1 / (2 * np.cosh(x[0] / 2)) ** 2, 1e-7)


def test_jaxs_own_rules_are_followed():
    trace = ADAPTER.trace(jax.grad(jax.grad(jax.nn.softplus)), {"x": np.float64(0)})
    assert not trace.has_custom_rule
    assert "logaddexp" in {node.op for node in toposort(trace.outputs)}
    assert truth(trace.outputs, x=np.zeros(1))[0].near == pytest.approx(0.25)
