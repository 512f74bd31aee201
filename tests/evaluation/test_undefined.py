"""NaN and exceptions where the formula has no value: singularities, and undefined points."""

import math

import mpmath
import numpy as np
import pytest
from checks import FAULTS, TESTS, assert_exact, row_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.graph.nans import nan_sources
from stablab.tracing.frameworks import adapter_for

MISSING = float("nan")


def value_at(function, dtype="float32", **at):
    integers = [name for name in at if name in ("keep", "label")]
    return row_of(stablab.evaluate(function, at=at, dtype=dtype, grad=False, integer=integers))


def masked_softmax(x, keep):
    scores = np.where(keep > 0, x, -np.inf)
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def masked_entropy(x, keep):
    scores = np.where(keep > 0, x, -np.inf)
    logp = scores - np.log(np.sum(np.exp(scores)))
    return -np.sum(np.exp(logp) * logp)


def correlation(x, y):
    return np.mean((x - x.mean()) * (y - y.mean())) / (x.std() * y.std())


SINGULAR = [
    (lambda x: np.sin(x) / x, {"x": 0}, 1),
    (lambda x: (1 - np.cos(x)) / (x * x), {"x": 0}, 0.5),
    (lambda x: np.log(x) / (x - 1), {"x": 1}, 1),
    (lambda x: 1 / x - 1 / np.expm1(x), {"x": 0}, 0.5),
    (lambda x: math.sin(x) / float(x), {"x": 0}, 1),
    (lambda x: np.maximum(x, 0) * np.log(np.maximum(x, 0)), {"x": -3}, 0),
    (lambda x: np.expm1(np.maximum(x, 0)) / np.maximum(x, 0), {"x": -3}, 1),
    (lambda x: -np.sum(x * np.log(x)), {"x": [0, 0.5, 0.5, 0]}, mpmath.log(2)),
    (lambda x: x * np.log(x) + (1 - x) * np.log1p(-x), {"x": 1}, 0),
    (lambda x, y: (np.exp(x) - np.exp(y)) / (x - y), {"x": 0.5, "y": 0.5}, mpmath.exp(0.5)),
    (lambda x, y: x * np.log(y), {"x": 0, "y": 0}, 0),
    (masked_entropy, {"x": [1, 1, 5], "keep": [1, 1, 0]}, mpmath.log(2)),
]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("case", range(len(SINGULAR)))
def test_nan_at_a_finite_limit_is_a_singularity(case, dtype):
    function, at, limit = SINGULAR[case]
    row = value_at(function, dtype, **at)
    assert (row.verdict, row.kinds, row.undefined) == ("unstable", ["singularity"], 0)
    # The limits above are worked out in float64, so only a narrower format can check them.
    assert_exact(row.witness.exact, [limit], "float32")


def test_a_masked_block_of_an_online_softmax_is_a_singularity():
    pytest.importorskip("jax")
    logits, keep = [1.0, -2.0, 0.5, 0.0, 3.0, 2.5, -1.0, 4.0], [0, 0, 0, 0, 1, 1, 0, 1]
    row = value_at(f"{TESTS}/bugs/real/jax_online_xent.py:bad", logits=logits, keep=keep, label=5)
    assert (row.verdict, row.kinds) == ("unstable", ["singularity"])
    assert "jnp.exp(peak - top)" in row.blame[0].source
    loss = mpmath.log(sum(mpmath.exp(x) for x in (3, 2.5, 4))) - 2.5
    assert_exact(row.witness.exact, [loss], "float32")


@pytest.mark.parametrize(
    "function, at",
    [
        (lambda x: np.log(x), {"x": -1}),
        (lambda x: math.log(x), {"x": -1}),
        (lambda x: x / np.abs(x), {"x": 0}),
        (lambda x: np.sin(x) / (x * x), {"x": 0}),
        (lambda x: x * np.inf, {"x": 0}),
        (lambda x: x / np.linalg.norm(x), {"x": [0, 0, 0]}),
        (lambda x: np.maximum(x, 0) / np.maximum(x, 0).sum(), {"x": [-1, -2, -3]}),
        (lambda x: np.maximum(x, 0) / np.maximum(x, 0).sum(), {"x": [-1, 0, -3]}),
        (lambda x, y: x / y, {"x": 0, "y": 0}),
        (correlation, {"x": [0, 0, 0], "y": [0, 0, 0]}),
        (lambda x, y: x / np.sqrt(y + x * x), {"x": 0, "y": 0}),
        (lambda x: x[0] / np.sqrt(x[1] + x[0] * x[0]), {"x": [0, 0]}),
        (lambda x, y: np.log(x) - np.log(y), {"x": 0, "y": 0}),
        (lambda x, keep: np.sum(x * keep) / np.sum(keep), {"x": [1, 2], "keep": [0, 0]}),
        (masked_softmax, {"x": [1, 2, 3], "keep": [0, 0, 0]}),
    ],
)
def test_nan_with_no_limit_is_undefined(function, at):
    row = value_at(function, **at)
    assert (row.verdict, row.undefined, row.undefined_at.stated) == ("undecided", 1, 1)
    assert set(row.witness.exact) == {"undefined"}


def test_a_limit_that_only_seems_to_settle_is_not_shown_as_exact():
    row = value_at(lambda x: np.sin(x) / x + 1e-30 * np.log(np.abs(x)), x=0)
    assert row.witness.exact == ["undefined"]


def test_an_indeterminate_form_is_a_singularity_against_a_reference_too():
    reference = f"{FAULTS}/guarded.py:sinc"
    result = stablab.evaluate(f"{FAULTS}/unguarded.py:sinc", at={"x": 0}, reference=reference)
    assert {row.kinds[0] for row in result.results if not row.wrt} == {"singularity"}


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.floats(-3, 3, width=16), min_size=1, max_size=12))
def test_the_count_is_that_of_the_samples_outside_the_domain(samples):
    data = {"x": [*samples, 0.5, math.nan]}
    row = row_of(stablab.sweep(lambda x: np.arccos(x), data=data, dtype="float32", grad=False))
    outside = sum(abs(x) > 1 for x in samples)
    assert (row.verdict, row.undefined, row.excluded) == ("stable", outside, outside + 1)


def raises(x):
    if np.any(x < 0):
        raise ValueError("x is negative")
    return np.sqrt(x)


def asserts(x):
    assert np.all(x >= 0)
    return np.sqrt(x)


def returns_nan(x):
    return math.nan if x < 0 else np.sqrt(x)


def fills(x, fill=MISSING):
    return np.where(x < 0, fill, np.sqrt(x))


def guards_its_singularity(x):
    return np.where(x < 0, np.nan, np.sqrt(np.abs(x)))


def calls_an_assertion(x):
    np.testing.assert_(np.all(x >= 0))
    return np.sqrt(x)


@pytest.mark.parametrize(
    "function", [raises, asserts, calls_an_assertion, returns_nan, fills, guards_its_singularity]
)
def test_a_deliberate_raise_or_nan_is_counted_and_does_not_fail(function):
    options = {"dtype": "float32", "grad": False}
    row = row_of(stablab.assert_stable(function, data={"x": [4, -1.0, -2]}, **options))
    assert (row.undefined, row.undefined_at.deliberate) == (2, 2)
    assert value_at(function, x=-1).undefined_at.deliberate == 1


def test_a_nan_inside_a_library_is_not_deliberate():
    jnp = pytest.importorskip("jax.numpy")
    row = value_at(lambda x: jnp.nanmax(jnp.log(x)), x=[-1, -2])
    assert (row.undefined, row.undefined_at.deliberate) == (1, 0)


def test_a_domain_error_of_a_library_counts_as_its_nan_would():
    torch = pytest.importorskip("torch")

    def loss(p):
        return torch.nn.functional.binary_cross_entropy(p, torch.ones_like(p))

    with pytest.raises(AssertionError, match="undefined at 50% of inputs"):
        stablab.assert_stable(loss, data={"p": [0.5, 1.5]}, dtype="float32")


@pytest.mark.parametrize(
    "slip, error",
    [
        (lambda x: x.no_such_method(), "AttributeError"),
        (lambda x: {}["key"], "KeyError"),
        (lambda x: np.ones(2) + np.ones(3), "ValueError"),
        (lambda x: np.exp(x, 1, 2), "TypeError"),
    ],
)
def test_a_programming_error_in_one_branch_is_unstable(slip, error):
    def branches(x):
        return x if x < 5 else slip(x)

    row = row_of(stablab.sweep(branches, dtype="float32", samples=64, grad=False))
    assert (row.verdict, row.undefined) == ("unstable", 0) and row.exception.startswith(error)
    assert value_at(branches, **row.witness.inputs).verdict == "unstable"


@pytest.mark.parametrize(
    "stated, fails",
    [
        ({}, False),
        ({"range": {"x": "full"}}, False),
        ({"range": {"y": (0, 1)}}, False),
        ({"at": {"y": 1}}, False),
        ({"range": {"x": (-2, 2)}}, True),
        ({"at": {"x": 2}}, True),
        ({"data": {"x": [0.5, 2]}}, True),
        ({"inputs": lambda rng: {"x": rng.normal(size=8)}}, True),
        ({"range": {"x": (-2, 2)}, "assume": "abs(x) <= 1"}, False),
        ({"data": {"x": [0.5, math.nan]}}, False),
    ],
)
def test_undefined_points_fail_a_gate_if_their_cause_was_stated(stated, fails):
    def angle(x, y):
        return np.arccos(x) + np.abs(y)

    options = {"dtype": "float32", "samples": 64, "grad": False, **stated}
    if fails:
        with pytest.raises(AssertionError, match=r"(?s)undefined .*--assume.*np\.arccos"):
            stablab.assert_stable(angle, **options)
    else:
        assert stablab.assert_stable(angle, **options).verdict == "stable"


def test_a_name_error_for_arrays_is_not_hidden_by_trying_scalars():
    def rows(x):
        return x if x.ndim == 0 else missing(x)  # noqa: F821

    with pytest.raises(stablab.StablabError, match="NameError"):
        stablab.sweep(rows, dtype="float32", samples=8)


def test_a_nan_from_a_flushed_input_does_not_fail_a_gate():
    jnp = pytest.importorskip("jax.numpy")
    data = {"t": [1e-40, 0.5], "p": [0.0, 0.5]}
    result = stablab.assert_stable(lambda t, p: t * jnp.log(p), data=data, dtype="f32", grad=False)
    assert row_of(result).undefined == 1


def test_a_nan_beside_an_overflow_is_mentioned():
    result = stablab.evaluate(lambda x: x * x * x - x * x, at={"x": 300}, dtype="half", grad=False)
    assert result.results[0].undefined == 0 and "gives NaN" in result.notes[0]


def test_a_nan_in_a_branch_that_is_not_taken_is_no_source():
    def mixed(x):
        return np.where(x > 0, np.log(x), x / x)[::-1]

    trace = adapter_for("numpy").trace(mixed, {"x": np.ones(3)})
    sources = nan_sources(trace.outputs, {"x": np.array([[-1.0, 1.0, 0.0]])})
    assert [[node.op for node in sources.of(0, n)] for n in range(3)] == [["div"], [], []]
