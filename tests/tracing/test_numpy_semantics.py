"""The exact value of a NumPy or SciPy call is the library's own, at its edges too."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.special as sp
from checks import TESTS, row_of
from differential import FINITE, ROWS, assert_agrees, exact_values, function_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.errors import TraceError
from stablab.formats import FLOAT64
from stablab.tracing.numpy import ADAPTER
from stablab.truth.exact import UNDEFINED

function_from = partial(function_of, np=np, sp=sp, math=math)

MASKED = "a = np.where(x > 0, x, np.nan); "
WHOLE = "k = np.clip(x, -1000, 1000).astype(int); "

WITH_INFINITIES = [
    "sp.softplus(x, where=x < 20, out=np.array(x)), np.clip(x, 0, 1, where=x < 2, out=-x)",
    "np.invert(x > 0, where=x < 1, out=x > 2), np.add(x > 0, x > 1, where=x < 9, out=np.ones(4))",
    "np.maximum.outer(x, x, where=x > 0, out=np.zeros((4, 4)))",
    MASKED + "np.nanmax(a), np.nanmin(a.reshape(2, 2), 1, keepdims=True), np.nanmax(a, initial=1)",
    MASKED + "np.nansum(a, where=x < 2), np.nanprod(a), np.nanmean(a), np.nancumsum(a)",
    MASKED + "np.nanstd(a), np.isnan(np.nanvar(a, ddof=3)), np.fmax.reduce(a), np.median(a)",
    MASKED + "np.sort(a), np.where(a != a, 0, a), a == a",
    "np.hypot.reduce(x[:1]), np.hypot.reduce(x, axis=()), np.hypot.reduce(x[:0])",
    "np.hypot.accumulate(x), np.hypot.reduce(x.reshape(2, 2), None, keepdims=True, initial=2)",
    WHOLE + "k.astype(np.int8), np.asarray(k, np.uint8), ~k.astype(np.uint8), k.astype('i1') > 200",
    WHOLE + "q = np.zeros(4, np.int8); q[:] = k; q, np.array([k[0], k[1]]).astype(np.uint16)",
    WHOLE + "n = k % 7 - 3; 8 >> n, -8 >> n, 8 << n, k // -3, np.fmod(k, 3), np.round(k, -1)",
    "y = np.where(x == 0, 0.5, x)[::-1]; x // y, x % y, np.fmod(x, y), *np.modf(x), *np.frexp(x)",
    "np.isclose(x, x[::-1]), np.isclose(x, x * 1, 0, -1), np.convolve([1, 2, 3, 4, 5], x)",
    "np.interp(x, [1], [2], 0, 5), np.interp(x, [0, 0, 1, 1], [2, 3, 4, 5])",
    "np.searchsorted(np.sort(x), x), np.searchsorted([0, 1, 1], x, 'right')",
    "np.linalg.norm(x[:0], np.inf), np.linalg.vector_norm(np.clip(x, -9, 9), ord=-1)",
    "sp.logsumexp(x, b=[1, 0, 2, 1]), *sp.logsumexp(x, return_sign=True)",
    "sp.logit(x), sp.xlogy(0, abs(x)), sp.xlog1py(0, abs(x)), sp.exprel(x), sp.kl_div(2, -abs(x))",
]
WITHOUT_INFINITIES = [
    MASKED + "sp.logsumexp(np.r_[a, 1], b=np.r_[x > 0, 1]), sp.logsumexp(x, b=0)",
    "np.linspace(x[0], x[1], 4, dtype=int), np.linspace(x[0], x[2:], 3, False, dtype=np.int32)",
    "np.linspace(x[0], x[1], 1), np.arange(0, 1, 0.25, float) * x",
    "np.linspace(0, 5, 4, True, False, int) * x, np.mean(x, dtype=int), np.cumsum(x, dtype=int)",
    "sp.gamma(np.clip(x, -99, 99)), sp.loggamma(x), sp.beta(abs(x) % 5, -0.25)",
    "np.vectorize(lambda v: v if v > 0 else 0)(x), np.vectorize(lambda v: max(v, 0))(x)",
    "np.apply_along_axis(lambda v: max(v[0], 0), 1, x[:, None])",
    "np.argsort(x), np.argsort(x > 0, stable=True), x[x.argpartition([1, -1])]",
    "k = x.astype(int); np.add.at(k, [0, 0], -1.6); k",
]


@pytest.mark.parametrize("case", WITH_INFINITIES + WITHOUT_INFINITIES)
def test_the_exact_value_is_the_librarys(case):
    assert_agrees(ADAPTER, function_from(case), ROWS if case in WITH_INFINITIES else FINITE)


@pytest.mark.parametrize(
    ("name", "x", "exact"),
    [
        ("masked_softplus", 30, ["30.0"]),
        ("all_nan_max", [-60, -70], ["undefined"]),
        ("integer_linspace", [-11.5, -2], ["-12.0", "-9.0", "-6.0", "-2.0"]),
    ],
)
def test_the_sample_functions_have_their_own_values(name, x, exact):
    pytest.importorskip("jax"), pytest.importorskip("torch")  # which the file imports
    target = f"{TESTS / 'faults' / 'semantics.py'}:{name}"
    result = stablab.evaluate(target, at={"x": x}, dtype="float32", grad=False)
    assert list(row_of(result).witness.exact) == exact


@pytest.mark.parametrize(
    ("case", "undefined"),
    [
        ("np.exp(x, where=x > 0)", [False, True, False]),
        ("np.searchsorted(x, [-5, 0, 5])", [False, True, False]),
        ("np.interp([-5, 0, 5], x, [1, 2, 3])", [False, True, False]),
    ],
)
def test_what_numpy_leaves_unspecified_is_undefined(case, undefined):
    x = np.array([1.0, -1.0, 2.0])
    (exact,) = exact_values(ADAPTER.trace(function_from(case), {"x": x}).outputs, x=x[None])
    assert list(exact.state[0] == UNDEFINED) == undefined


@pytest.mark.parametrize(
    ("case", "right"),
    [
        ("np.argsort(x)[0]", {1, 3}),
        ("x.argsort(kind='heapsort')[0]", {1, 3}),
        ("np.argsort(x, kind='mergesort')[0]", {1}),
        ("np.argsort(x, kind='stable')[0]", {1}),
        ("np.argsort(x, stable=True)[0]", {1}),
        ("np.argpartition(x, 3)[0]", {1, 2, 3}),
        ("np.argpartition(x, 2)[2]", {2}),
    ],
)
def test_ties_may_come_in_any_order_unless_the_sort_is_stable(case, right):
    x = np.array([7.0, 1.0, 4.0, 1.0])
    (exact,) = exact_values(ADAPTER.trace(function_from(case), {"x": x}).outputs, x=x[None])
    assert {exact.closest(np.array([float(i)]), FLOAT64).near[0] for i in range(4)} == right


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("np.quantile(x, 0.3, method='lower')", "np.quantile with method="),
        ("np.interp(x, [0, 1], [0, 1], period=2)", "np.interp with period="),
        ("np.subtract.reduce(x, where=x > 0, initial=0)", "np.subtract.reduce with where="),
        ("np.isnan(x, where=x > 0)", "np.isnan with where= and no out="),
        ("np.var(x, dtype=int)", "np.var with dtype=int64"),
        ("np.cumsum(x, out=np.zeros(4, int))", "out= of int64"),
        ("k = x.astype(int); np.add.at(k, [0, 0], x[0]); k", "converted to int64"),
        ("v = np.zeros(8); np.concatenate((x, x), 0, v); v", "out given by position"),
        ("np.ravel(np.outer(x, x).T, order='k')", "memory layout"),
        ("sp.polygamma(1.5, x)", "of order 1.5"),
    ],
)
def test_an_argument_that_no_rule_follows_is_refused_by_name(case, named):
    with pytest.raises(TraceError, match=named):
        ADAPTER.trace(function_from(case), {"x": FINITE[0]})


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.integers(-(2**40), 2**40), min_size=1, max_size=4),
    st.lists(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4"]), min_size=2, max_size=2),
)
def test_any_cast_between_integers_keeps_the_low_bits(numbers, kinds):
    function = function_from("x.astype(int).astype('{}').astype('{}')".format(*kinds))
    assert_agrees(ADAPTER, function, np.array([numbers], float))
