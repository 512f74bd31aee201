"""The NumPy adapter. A trace is right if, replayed on fresh inputs, it gives the real call."""

import builtins
import copy
import functools
import inspect
import math
import runpy
import sys
from math import exp

import ml_dtypes
import numpy as np
import pytest
import scipy.special as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy import asarray
from scipy.special import logsumexp

from stablab.errors import StablabError, TraceError
from stablab.formats import FORMATS, convert, format_of
from stablab.graph.emulate import emulate, steps
from stablab.graph.gradients import AUTOGRAD, EXACT, differentiate
from stablab.graph.node import constant, toposort
from stablab.tracing.numpy import ADAPTER

POINTS = 3
# A case is source text. Its arguments are the names below that it mentions.
ARGUMENTS = {
    "x": lambda r: r.uniform(-2, 2, (POINTS, 5)),
    "y": lambda r: r.uniform(-2, 2, (POINTS, 5)),
    "p": lambda r: r.uniform(0.1, 0.9, (POINTS, 5)),
    "m": lambda r: r.uniform(-2, 2, (POINTS, 3, 5)),
    "t": lambda r: r.uniform(0.5, 2, (POINTS, 2, 3, 4)),
    "s": lambda r: r.uniform(0.5, 2, POINTS),
    "k": lambda r: r.integers(-3, 3, (POINTS, 3)),
    "n": lambda r: r.integers(1, 5, POINTS),
}

UNARY = """negative positive absolute fabs sign square sqrt cbrt reciprocal exp exp2 expm1 log log2
log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh floor ceil trunc rint
deg2rad rad2deg sinc i0 isnan isinf isfinite signbit modf frexp real conj"""
BINARY = """add subtract multiply divide power float_power hypot arctan2 maximum minimum fmax fmin
logaddexp logaddexp2 floor_divide remainder fmod divmod copysign heaviside less less_equal greater
greater_equal equal not_equal logical_and logical_or logical_xor isclose allclose array_equal"""
SPECIAL = """expit log_expit logit erf erfc erfcx erfinv erfcinv ndtr ndtri log_ndtr gammaln
loggamma gamma digamma entr i0 i1 i0e i1e softplus expm1 log1p exprel cosm1 exp10"""
SPECIAL_BINARY = "betaln beta xlogy xlog1py rel_entr kl_div huber"
REDUCTIONS = """np.sum np.prod np.mean np.var np.std np.max np.min np.ptp np.any np.all np.average
np.median np.count_nonzero np.nansum np.nanmean np.nanmax sp.logsumexp np.linalg.vector_norm"""
ALONG = """np.argmax np.argmin np.cumsum np.cumprod np.sort np.argsort np.flip np.linalg.norm
sp.softmax sp.log_softmax"""

WITHOUT_CONDITIONS = [
    *(f"np.{name}(p)" for name in UNARY.split()),
    *(f"np.{name}(p, y)" for name in BINARY.split()),
    *(f"sp.{name}(p)" for name in SPECIAL.split()),
    *(f"sp.{name}(p, s)" for name in SPECIAL_BINARY.split()),
    *(
        f"{name}(t), {name}(t, axis=1), {name}(t, axis=(0, -1), keepdims=True)"
        for name in REDUCTIONS.split()
    ),
    *(f"{name}(t, axis=None), {name}(t, axis=0), {name}(t, axis=-1)" for name in ALONG.split()),
    *"""
    np.arccosh(1 + p), sp.polygamma(1, p), sp.gamma(x), sp.softmax(t, axis=(0, 2))
    -x + 2 * y - 1 / p, +x, abs(x), x**2, p**-0.5, 2**x, x // 0.3, x % 0.3, divmod(x, 0.7)
    x / np.sqrt(2), x * np.float32(3), x + np.arange(5), x * [1, 2, 3, 4, 5], np.ones(5) @ x
    (x > 0) * y, (x > 0) & ~(y > 0) | (x == y), (x > 0) ^ (y > 0), (x > 0) + (y > 0), 1 - (x > 0)
    np.ldexp(x, n), np.round(x, 1), x.round(), np.around(20 * x, -1), round(s), np.fix(x)
    np.clip(x, -1, 1), x.clip(min=0), np.clip(x, None, y), np.clip(k, 0, None), np.clip(x, -p, p)
    np.where(x > 0, x, 0), np.where(x > 0, 1.0, y), np.select([x > 1, x > 0], [x, y], 3)
    np.nan_to_num(np.where(x > 1, np.inf, np.where(x < -1, np.nan, x)), posinf=7)
    k // 2, k % 2, k >> 1, k << n, k & 1, k & n, k | n, k ^ 5, ~k, k**2, 2**n, 0.9**n, k / n
    x ** n, x * n, (k[:, None] == np.arange(5)) * m, np.eye(5)[k], k.astype(x.dtype), k.sum()
    m[np.arange(3), k], m[k], m[:, k], m[k, k], m[..., n], x[n], x[n - 5], m[None, k, 1:3]
    t[1, k, ::2], t[[0, 1, 1], :, k], t[:, k[:, None], k], x[[n, 0]], m[np.array([True] * 3), k]
    np.take(m, k, axis=1), m.take(k), np.take(x, 4 * k, mode="wrap"), np.take(x, [0, 0, 3])
    np.take_along_axis(m, k[:, None], 1), np.take_along_axis(m, np.argsort(m, 0), 0)
    x[np.argsort(y)], x[np.argmax(y)], np.choose(x > 0, [y, p]), np.searchsorted(np.sort(x), y)
    np.sum(m, axis=0, where=m > 0), np.max(m, 1, where=m > 0, initial=-1), m.sum(dtype=np.float64)
    np.mean(x, where=x > x.min()), m.var(1, ddof=1), m.std(axis=0, ddof=1), np.prod(x, initial=2)
    np.average(m, 1, p), np.average(x, weights=p, returned=True), np.median(x[1:]), np.mean(k)
    np.add.reduce(m), np.maximum.reduce(m, 1), np.logaddexp.reduce(x), np.hypot.reduce(m, axis=1)
    np.add.accumulate(m), np.maximum.accumulate(m, 1), np.logaddexp.accumulate(x)
    np.subtract.outer(x, y), np.maximum.reduce([x, y]), np.cumulative_sum(x, include_initial=True)
    logsumexp(m, axis=1, b=p), logsumexp(x, b=-p, return_sign=True), logsumexp([s, 0.0])
    np.diff(x), np.diff(m, 2, axis=0), np.diff(x, prepend=0), np.gradient(x)
    np.polyval([1, -2, 0.5], x), np.polyval(y, s), np.trapezoid(y, x), np.kron(x, y), np.cov(m)
    m @ x, x @ y, m @ m.T, t @ t.mT, np.dot(m, x), x.dot(y), np.dot(t, t[0].T), np.dot(s, x)
    np.inner(m, m), np.outer(x, m), np.vdot(m, m), np.vecdot(m, x), np.trace(t, 1, 1, 2)
    np.percentile(x, 30), np.quantile(t, [0, 0.4, 1], axis=1), np.trace(m), math.dist(x, y)
    tuple(np.correlate(x[:i], y[:4], mode) for mode in ("full", "same", "valid") for i in (2, 5))
    np.tensordot(t, t, 3), np.tensordot(m, t, (0, 1)), np.tensordot(t, t, ([0, 2], [0, 2]))
    np.einsum("ij,j", m, x), np.einsum("...k,...k->...", t, t), np.einsum("ij->ji", m)
    np.cross(x[:3], y[:3]), np.cross(m, m[::-1] + 1, axis=0), np.linalg.matrix_power(m[:, :3], 3)
    tuple(np.linalg.norm(m, order) for order in (None, "fro", 1, -1, np.inf))
    tuple(np.linalg.norm(m, order, 1, True) for order in (0, 1, 2, 3, np.inf, -np.inf))
    tuple(np.convolve(x, y[:i], mode) for mode in ("full", "same", "valid") for i in (2, 3))
    np.interp(x, [-1, 0, 1], p[:3]), np.linspace(0, s, 4), np.apply_along_axis(np.sum, 0, m)
    t[1], t[:, ::-1, 1], t[..., None, 0], t[[1, 0], :, [0, 2]], t.T, t.transpose(1, 0, 2), t.flat[3]
    t.reshape(4, -1), t.reshape((4, 6), order="F"), t.ravel(), t.flatten("F"), t[:1].squeeze()
    np.concatenate([x, [1.5], y]), np.stack([x, y], axis=1), np.vstack([m, x]), np.hstack([s, x])
    np.split(m, [1, 3], axis=1), np.broadcast_arrays(x, m), np.meshgrid(x, y), np.atleast_2d(s)
    np.roll(m, 2, 1), np.tile(x, 2), np.repeat(m, 2, 0), np.moveaxis(t, 0, -1), np.delete(x, 1)
    np.diag(x), np.diag(m), np.tril(m), np.triu(m, 1), np.pad(x, 1), np.pad(m, 1, "edge")
    np.append(x, s), np.insert(x, 0, 1.0), np.r_[0, x], np.c_[x, y], np.pad(x, 1, constant_values=s)
    np.lib.stride_tricks.sliding_window_view(x, 2).sum(-1), np.broadcast_to(x, (2, 5))
    np.zeros_like(x), np.ones_like(x, shape=2), np.full_like(x, s), np.full((2,), s), np.copy(x)
    x.astype(np.float32), x.astype(int), x.astype(bool), x.astype(float), copy.deepcopy(x)
    np.asarray(x), asarray(x, dtype=np.float64), np.array([s, 1, x[0]]), np.array([[s], [s]])
    np.array(x, ndmin=2), np.array([x, y], dtype=x.dtype), np.sum([x, y], axis=0), np.exp([s, s])
    np.float32(x), np.float64(s), x.dtype.type(s), x.dtype.type(0.1) * x, ml_dtypes.bfloat16(s)
    x + ml_dtypes.finfo(x.dtype).eps, x * x.size / len(x) * x.ndim, np.zeros(2, x.dtype) + s
    sum(x), max(x), min(s, 1) * s, max(s, x[0], 0.5) * s, sum(v * v for v in x), [v + 1 for v in x]
    math.exp(s), exp(s) * x, math.log(s, 3), math.hypot(s, s, 1), math.lgamma(s), math.floor(s)
    float(s) * x, s.item() + 1, x.tolist(), m.item(7), math.fsum(x), math.prod(x), int(s) + 1
    x if isinstance(x, np.ndarray) and np.isscalar(s) and isinstance(float(s), float) else None
    x[x > 0].sum(), np.sum(np.log(x[x > 0]) * s), np.mean(x[x > x.min()]), np.max(x[x < x.max()])
    np.sum(x[y > 0] * p[y > 0]), m[m[:, 0] > 0].sum(), np.sum(x[x > 0].astype(np.float64) ** 2)
    x += 1; x *= y; x /= 3; x **= 2; x
    v = x[1:]; v *= 2; x, v
    v = x[::2]; w = v[1:]; x[2] = s; w += 1; x, v, w
    v = m.T; v[0] = 0; w = m.reshape(-1); w[6] = s; m, v
    v = x.copy(); v[0] = 9; w = x[[0, 1]]; w *= 2; u = np.asarray(x); u[3] = 1; x, v, w
    x[0], x[1] = x[1], x[0]; x[1:] += x[:-1]; x
    v = s; v += 1; v, s
    x[x < 0] = 0; y[y > 0] *= 2; m[m[:, 0] > 0] = s; x, y, m
    v = np.empty_like(x); v[x > 0] = np.sqrt(x[x > 0]); v[~(x > 0)] = np.log1p(-x[~(x > 0)]); v
    v = np.zeros(3); v[0] = s; v[1:] = x[:2]; v += 1; w = np.array([1.0, 2.0]); w *= s; v, w
    v = np.ones((2, 5), x.dtype); v[1] = x; np.fill_diagonal(v, s); v[0].fill(2); v
    m[np.arange(3), k] -= 1; x[k] = y[:3]; p[n] = s; m, x, p
    np.add.at(x, k, y[:3]); np.add.at(y, [0, 0], s); np.put_along_axis(m, k[:, None], s, 1); x, y, m
    np.exp(x, out=x); np.add(x, y, y); np.sum(m, axis=0, out=p); x, y, p
    np.divide(y, x, out=np.zeros_like(x), where=x > 0), np.log(x, out=p, where=x > 0)
    x.sort(); np.copyto(y, x, where=x > 0); np.clip(p, 0.3, 0.6, out=p); x, y, p
    v = np.zeros_like(s); v[s > 1] = np.log(s[s > 1]); v, np.sum(x[x > 0] * float(s))
    v = np.arange(5.0); v *= x; v, sum(x[i] * i for i in np.arange(3)), np.array([1, 2, 3])[k]
    np.vectorize(math.erf)(x), np.apply_along_axis(lambda v: np.outer(v, v[1:]), 1, t)
    x * (np.array([200], np.uint8) * np.uint8(2)), np.linspace(0, 1, 5, dtype=x.dtype) * x
    logsumexp(m, 1, p), logsumexp(m, 1, None, True), np.gradient(m, axis=1), np.clip(x, None, None)
    np.compress(condition=[1, 0, 1], a=x), math.isclose(s, 1, rel_tol=0.3), round(s, 2)
    np.fill_diagonal(m, x); v = np.outer(x, y[:2]); np.fill_diagonal(v, p[:2], wrap=True); m, v
    import numpy as inner; from math import log; inner.array([log(s), s])
    v = np.linalg.inv(2 * np.eye(5)); {"first": v @ x, "second": (s, 1.0)}
    """.strip().splitlines(),
]

WITH_CONDITIONS = """
    x if s > 1 else -x
    x * (s > 1 and x[0] < 0), np.sum(x) if np.all(p > 0.2) else s
    sum(x[i] for i in range(n)), x[:n].sum(), [1.0, 2.0, 3.0][int(s)] * x, sum([s] * n)
    np.sort(x[x > x.min()])[0], len(x[x > 0]) * s, np.cumsum(x[x > x.min()])[-1]
    x[np.where(x > 0)].sum(), np.sum(np.hanning(5)[k] * s), math.factorial(n) * s
    v = m[k[0]]; v *= 2; m
    v = m[k[0]]; m[:] = 1; v
    m[:, x > 0] = 0; m
    np.concatenate([x[x > 0], x[~(x > 0)]]) * y
    np.vectorize(lambda v: math.sqrt(v) if v > 0 else 0.0)(x)
    np.bincount(k + 3, x[:3], 6), max(s, 1e-12) * x, sorted(x)[1]
    x[np.nonzero([s > 1, 1])].sum()
    np.piecewise(x, [x < 0, x >= 0], [lambda v: -v, np.exp])
""".strip().splitlines()


def function_from(case):
    *steps, result = case.strip().split("; ")
    mentioned = compile("\n".join([*steps, result]), "case", "exec")
    names = [name for name in ARGUMENTS if name in names_in(mentioned)]
    body = "".join(f"    {line}\n" for line in [*steps, f"return {result}"])
    namespace = {
        "np": np,
        "sp": sp,
        "math": math,
        "ml_dtypes": ml_dtypes,
        "copy": copy,
        "exp": exp,
        "asarray": asarray,
        "logsumexp": logsumexp,
    }
    exec(compile(f"def f({', '.join(names)}):\n{body}", "case.py", "exec"), namespace)
    return namespace["f"]


def names_in(code):
    return set(code.co_names).union(*(names_in(c) for c in code.co_consts if inspect.iscode(c)))


def batch_for(function, dtype=np.float64):
    random = np.random.default_rng(1)
    drawn = {name: draw(random) for name, draw in ARGUMENTS.items()}
    return {
        name: convert(drawn[name], dtype) if drawn[name].dtype == float else drawn[name]
        for name in inspect.signature(function).parameters
    }


def at(batch, point):
    return {name: x[point] for name, x in batch.items()}


def only(batch, point):
    return {name: x[point : point + 1] for name, x in batch.items()}


def assert_close(found, expected, eps):
    assert len(found) == len(expected)
    for ours, real in zip(found, expected, strict=True):
        assert ours.shape == real.shape
        assert ours.dtype == real.dtype or ours.dtype.kind == real.dtype.kind == "i"
        ours, real = ours.astype(float), real.astype(float)
        scale = np.max(np.abs(real[np.isfinite(real)]), initial=1)
        np.testing.assert_allclose(ours, real, rtol=0, atol=8 * eps * scale)


@pytest.mark.parametrize("case", WITHOUT_CONDITIONS, ids=str.strip)
def test_a_trace_replays_as_the_real_call_in_every_format(case):
    function = function_from(case)
    for fmt in FORMATS.values():
        batch = batch_for(function, fmt.dtype)
        try:
            real = ADAPTER.run(function, batch).values
        except StablabError:
            assert fmt.name == "bfloat16"  # which NumPy and SciPy do not take everywhere
            continue
        trace = ADAPTER.trace(function, at(batch, 0))
        assert not trace.conditions
        eps = max([fmt.eps, *(format_of(x.dtype).eps for x in real if format_of(x.dtype))])
        assert_close(emulate(trace.outputs, batch), real, eps)
        observed = {node: np.asarray(x)[None] for node, x in trace.observed.items()}
        values = dict(steps(trace.outputs, only(batch, 0), observed.get))
        seen = [np.broadcast_to(values[y], (1, *y.shape)) for y in trace.outputs]
        assert_close(seen, [x[:1] for x in real], 0)


@pytest.mark.parametrize("case", WITHOUT_CONDITIONS, ids=str.strip)
def test_gradients_of_a_trace_match_finite_differences_of_the_real_call(case):
    function, random, step = function_from(case), np.random.default_rng(2), 1e-6
    batch = batch_for(function)
    trace = ADAPTER.trace(function, at(batch, 0))
    # Rounding to a narrower format is a staircase to finite differences.
    smooth = [
        i
        for i, output in enumerate(trace.outputs)
        if output.is_float and all(x.dtype.itemsize in (1, 8) for x in toposort([output]))
    ]
    weights = [random.normal(size=trace.outputs[i].shape) for i in smooth]
    ways = {name: random.normal(size=x.shape) for name, x in batch.items() if x.dtype == float}

    def loss(distance):
        moved = {
            name: x + distance * ways[name] if name in ways else x for name, x in batch.items()
        }
        values = ADAPTER.run(function, moved).values
        parts = (
            (values[i] * w).reshape(POINTS, -1).sum(1) for i, w in zip(smooth, weights, strict=True)
        )
        return sum(parts, np.zeros(POINTS))

    expected = (loss(step) - loss(-step)) / (2 * step)
    outputs, wrt = [trace.outputs[i] for i in smooth], [trace.inputs[name] for name in ways]
    for rules in (AUTOGRAD, EXACT):
        gradients = emulate(differentiate(outputs, list(map(constant, weights)), wrt, rules), batch)
        slopes = (
            (g * ways[name]).reshape(POINTS, -1).sum(1)
            for g, name in zip(gradients, ways, strict=True)
        )
        np.testing.assert_allclose(sum(slopes, np.zeros(POINTS)), expected, rtol=1e-5, atol=1e-6)


def trace_for(function, start, wanted):
    """Trace at `start`, overruling one condition at a time until all hold at `wanted`."""
    answers = []
    while True:
        trace = ADAPTER.trace(function, start, answers)
        holding = [x[0] for x in emulate([c.node for c in trace.conditions], wanted)]
        wrong = [i for i, c in enumerate(trace.conditions) if (c.answer != holding[i]).any()]
        if not wrong:
            return trace
        assert wrong[0] >= len(answers)
        answers = holding[: wrong[0] + 1]


@pytest.mark.parametrize("case", WITH_CONDITIONS, ids=str.strip)
def test_forced_answers_give_the_trace_of_another_input(case):
    function = function_from(case)
    batch = batch_for(function)
    for point in range(POINTS):
        trace = trace_for(function, at(batch, 0), only(batch, point))
        assert trace.conditions
        real = ADAPTER.run(function, only(batch, point)).values
        assert_close(emulate(trace.outputs, only(batch, point)), real, 1e-15)


def test_a_while_loop_runs_as_often_as_it_is_told():
    def halve(s):
        while s > 1:
            s = s / 2
        return s

    trace = ADAPTER.trace(halve, {"s": np.array(0.5)}, [np.array(True)] * 3)
    assert [bool(c.answer) for c in trace.conditions] == [True, True, True, False]
    assert emulate(trace.outputs, {"s": np.array([6.0])})[0] == [0.75]


def test_a_forced_branch_survives_values_that_its_test_would_have_kept_out():
    def guarded(s, x, n):
        return math.log(s) + int(1 / float(s)) + x[n] if s > 0 and n < 2 else 0.0

    start = {"s": np.array(0.0), "x": np.ones(2), "n": np.array(9)}
    trace = ADAPTER.trace(guarded, start, [np.array(True)] * 2)
    wanted = {"s": np.array([1.0]), "x": np.array([[5.0, 7.0]]), "n": np.array([1])}
    assert emulate(trace.outputs, wanted)[0] == [8]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_any_view_reads_and_writes_as_numpy_does(data):
    first = data.draw(hnp.basic_indices((3, 5), min_dims=1, allow_newaxis=True))
    second = data.draw(hnp.basic_indices(np.empty((3, 5))[first].shape))

    def function(m):
        view = m[first]
        view[second] *= 3
        m += 1
        return m, view

    batch = batch_for(function)
    trace = ADAPTER.trace(function, at(batch, 0))
    assert_close(emulate(trace.outputs, batch), ADAPTER.run(function, batch).values, 0)


@pytest.mark.parametrize(
    "case",
    [
        "x + 1e-12",
        "np.maximum(x, 1e-12)",
        "x + np.asarray(1e-12, dtype=x.dtype)",
        "x + np.array([1e-12], x.dtype)",
        "x + np.float16(1e-12)",
        "x + x.dtype.type(1e-12)",
        "np.sqrt(np.full_like(x, 1e-12, shape=()))",
        "x[0] = 1e-12; x",
        "x[x < 0] = 1e-12; x",
        "np.where(x > 0, x, 1e-12)",
    ],
)
def test_a_constant_keeps_its_full_value_in_float16(case):
    trace = ADAPTER.trace(function_from(case), {"x": np.ones(2, np.float16)})
    constants = [node for node in toposort(trace.outputs) if node.op == "const"]
    assert [node.dtype for node in constants if 1e-12 in node.params["value"]] == [np.float16]
    assert trace.outputs[0].dtype == np.float16


@pytest.mark.parametrize(
    ("case", "name", "exact"),
    [("np.sum(x)", "bfloat16", 4096), ("np.sum(np.stack([x, x], 1), axis=0)[0]", "float16", 4096)],
)
def test_a_sum_stalls_in_the_graph_where_it_does_in_numpy(case, name, exact):
    function, batch = function_from(case), {"x": np.ones((1, exact), FORMATS[name].dtype)}
    replayed = emulate(ADAPTER.trace(function, at(batch, 0)).outputs, batch)[0]
    assert replayed == ADAPTER.run(function, batch).values[0] == 2 ** FORMATS[name].precision


@pytest.mark.parametrize(
    "case", ["np.arange(2050, dtype=x.dtype)", "np.arange(2050).astype(x.dtype)"]
)
def test_a_count_stays_exact_where_the_format_cannot_hold_it(case):
    trace = ADAPTER.trace(function_from(case), {"x": np.ones(2, np.float16)})
    assert toposort(trace.outputs)[0].params["value"][-1] == 2049
    assert emulate(trace.outputs, {})[0][0, -1] == 2048


@pytest.mark.parametrize(
    ("case", "x", "expected"),
    [
        ("((x - x.mean()) / (x.std() + 0.25))[0]", [3, 3], [2, -2]),
        ("np.linalg.norm(x, 3) + x[0]", [0, 0], [1, 0]),
        ("np.linalg.norm(x, 0.5)", [0, -2], [0, -1]),
    ],
)
def test_a_norm_or_deviation_of_zero_has_the_finite_gradient_that_pytorch_gives(case, x, expected):
    batch = {"x": np.array([x], float)}
    trace = ADAPTER.trace(function_from(case), at(batch, 0))
    gradient = differentiate(trace.outputs, [constant(1.0)], [trace.inputs["x"]], AUTOGRAD)
    np.testing.assert_allclose(emulate(gradient, batch)[0][0], expected)


def test_huber_is_infinite_for_a_negative_width():
    batch = {"x": np.array([[-1.0, 1.0, 4.0]])}
    trace = ADAPTER.trace(function_from("sp.huber(x, 3.0)"), at(batch, 0))
    assert emulate(trace.outputs, batch)[0].tolist() == [[np.inf, 2.5, 4.5]]


def test_nodes_point_at_the_users_expression_and_keep_what_it_returned():
    def function(x):
        y = np.exp(x) + 1
        y[0] = 0
        return np.std(y)

    trace = ADAPTER.trace(function, {"x": np.zeros(2)})
    nodes = toposort(trace.outputs)
    power, total = (next(node for node in nodes if node.op == op) for op in ("exp", "add"))
    line = function.__code__.co_firstlineno + 1
    assert (power.origin.file, power.origin.line, power.origin.call) == (__file__, line, "np.exp")
    assert (power.origin.columns, total.origin.columns) == ((12, 21), (12, 25))
    assert (total.origin.call, trace.outputs[0].origin.call) == ("", "np.std")
    assert trace.observed[total].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("np.linalg.eigvals(np.outer(x, x))", "np.linalg.eigvals"),
        ("np.roots(x).real", "np.roots"),
        ("sp.jv(0, x)", "scipy.special.jv"),
        ("np.nextafter(x, 1)", "np.nextafter"),
        ("np.unique(m, axis=0)", "np.unique with axis="),
        ("np.sort(x * 1j).real", "np.sort with complex numbers"),
        ("x.view(np.int64)", ".view"),
        ("x.tobytes()", ".tobytes"),
        ("v = np.hanning(5); v[:] = x; v", "plain array"),
        ("v = np.hanning(5); v += x; v", "a write"),
        ("np.fromiter(x, float)", "plain float"),
        ("import statistics; statistics.fmean(x)", "statistics.fmean"),
        ("np.take(x, [9], None, None, 'clip')", "np.take with these arguments"),
        ("np.maximum.at(x, [0], s); x", "trace np.maximum.at at"),
        ("{s: 1}[s]", "key"),
        ("np.ravel(m.T, order='K')", "memory layout"),
    ],
)
def test_what_cannot_be_traced_is_refused_even_if_the_function_catches_it(case, named):
    inner = function_from(case)

    def careless(*arguments):
        try:
            return inner(*arguments)
        except Exception:
            return 0.0

    with pytest.raises(TraceError, match=r"at case\.py:\d.*--reference") as refusal:
        ADAPTER.trace(careless, at(batch_for(inner), 0))
    assert named in str(refusal.value)


def test_a_trace_has_a_limit(monkeypatch):
    monkeypatch.setattr("stablab.tracing.recorder.MAX_NODES", 50)
    with pytest.raises(TraceError, match="more than 50 operations"):
        ADAPTER.trace(lambda x: sum(x), {"x": np.ones(60)})


def test_a_value_kept_from_an_earlier_trace_is_refused():
    kept = []

    def function(x):
        kept.append(x)
        return x + kept[0]

    ADAPTER.trace(function, {"x": np.ones(2)})
    with pytest.raises(TraceError, match="earlier call"):
        ADAPTER.trace(function, {"x": np.ones(2)})


def test_a_table_cached_during_a_trace_serves_later_calls():
    table = functools.cache(lambda: np.ones(2) / 4)
    function = lambda x: np.sum(x * table()) + table()[0]  # noqa: E731
    batch = {"x": np.array([[1.0, 2.0]])}
    for _ in range(2):
        assert emulate(ADAPTER.trace(function, at(batch, 0)).outputs, batch)[0] == [1]
        assert ADAPTER.run(function, batch).values[0] == [1]


def test_helpers_are_traced_wherever_they_live_and_put_back(tmp_path, monkeypatch):
    (tmp_path / "np_helpers.py").write_text(
        "from math import exp\n"
        "import numpy\n"
        "class Scale:\n"
        "    def __call__(self, s): return numpy.array([float(s)])\n"
        "def grow(s, power=exp): return power(s) + exp(s)\n"
    )
    (tmp_path / "main.py").write_text(
        "import np_helpers\n"
        "scale = np_helpers.Scale()\n"
        "def f(s, fail):\n"
        "    return scale(np_helpers.grow(s)) * (1 // fail)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    function = runpy.run_path(tmp_path / "main.py")["f"]
    helpers = sys.modules.pop("np_helpers")
    before = (dict(vars(helpers)), helpers.grow.__defaults__, builtins.__import__)
    trace = ADAPTER.trace(functools.partial(function, fail=1), {"s": np.array(1.0)})
    assert emulate(trace.outputs, {"s": np.zeros(1)})[0] == [[2]]
    with pytest.raises(ZeroDivisionError):
        ADAPTER.trace(functools.partial(function, fail=0), {"s": np.array(1.0)})
    assert vars(helpers).keys() == before[0].keys()
    assert all(vars(helpers)[name] is x for name, x in before[0].items())
    assert helpers.grow.__defaults__ is before[1] and builtins.__import__ is before[2]


@pytest.mark.parametrize("function", [np.exp, functools.partial(logsumexp, axis=0), np.linalg.norm])
def test_a_library_function_can_be_the_target(function):
    batch = {"x": np.array([[1.0, 2.0], [3.0, -4.0]])}
    trace = ADAPTER.trace(function, at(batch, 0))
    assert_close(
        emulate(trace.outputs, batch), [np.array([function(x) for x in batch["x"]])], 1e-16
    )


def test_run_works_on_copies_and_reports_the_points_that_raise():
    def function(x, s):
        x *= 2
        return [math.sqrt(s), x[0] / 0]

    batch = {"x": np.ones((2, 2)), "s": np.array([4.0, -1.0])}
    computed = ADAPTER.run(function, batch)
    np.testing.assert_array_equal(computed.values, [[[2, np.inf], [np.nan, np.nan]]])
    assert list(computed.raised) == [1] and "ValueError" in computed.raised[1].reason
    assert (batch["x"] == 1).all()


def test_run_takes_gradients_from_vjp():
    def function(x, n, s):
        return x * s, n * s

    batch = {"x": np.array([[1.0, 2.0]]), "n": np.array([3]), "s": np.array([5.0])}
    cotangents = [np.array([[1.0, 10.0]]), np.array([100.0])]
    assert not ADAPTER.run(function, batch, cotangents).gradients
    function.vjp = lambda g, x, n, s: (g[0] * s, g[0] @ x + g[1] * n)
    gradients = ADAPTER.run(function, batch, cotangents).gradients
    assert {name: g.tolist() for name, g in gradients.items()} == {"x": [[5, 50]], "s": [321]}
    function.vjp = lambda g, x, n, s: g[0]
    with pytest.raises(StablabError, match="1 gradients for 2 float arguments"):
        ADAPTER.run(function, batch, cotangents)
