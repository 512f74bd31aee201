"""Comparisons of values that are equal and inexact. Expected values are closed forms."""

import numpy as np
import pytest
from checks import TESTS, assert_exact, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from truth_checks import gradients, values

import stablab
from stablab.formats import FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.build import exp, log, maximum, minimum, sqrt
from stablab.graph.node import along, apply
from stablab.graph.sorting import sort
from stablab.truth.exact import KNOWN
from stablab.truth.fingerprints import PRIME, Fingerprinted
from stablab.truth.float_intervals import FloatIntervals

GOALS = [{"fmt": FLOAT32, "max_bits": 106}, {"fmt": FLOAT64, "max_bits": 106}, {"certify": True}]
X, R, T = 0.125, np.exp(0.125), np.tanh(0.125)


def clip(x, low=0.8, high=1.2):
    return apply("clip", x, low, high)


def value_loss(x):
    value = apply("tanh", x)
    return maximum(b.square(value - 2), b.square(0.1 + clip(value - 0.1, -0.2, 0.2) - 2))


def rounded(x):
    return x + apply("detach", apply("round", x) - x)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: minimum(exp(x), clip(exp(x))), R),
        (
            lambda x: minimum(exp(x) * b.sin(x), b.sin(x) * clip(exp(x))),
            R * (np.sin(X) + np.cos(X)),
        ),
        (lambda x: maximum(-0.3 * exp(x), -(clip(exp(x)) * 0.3)), -0.3 * R),
        (lambda x: minimum(exp(x), exp(clip(x, -0.2, 0.2))), R),
        (lambda x: b.reduce("max", b.stack([exp(x), clip(exp(x))])), R),
        (lambda x: x + abs(exp(x) - clip(exp(x))), 1),
        (lambda x: b.where(b.eq(exp(x), clip(exp(x))), 3 * x, 0), 3),
        (value_loss, 2 * (T - 2) * (1 - T * T)),
    ],
)
def test_equal_branches_have_one_gradient(function, slope, goal):
    found = gradients(function, [X], **goal)
    np.testing.assert_allclose([found.near, (found.upper or found).near], slope, rtol=1e-9)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: along("argmax", exp(x)), [1, 2, 2], [1]),
        (lambda x: along("argsort", along("softmax", x)), [2, 1, 2, 1], [1, 3, 0, 2]),
        (lambda x: along("argsort", b.cos(x) / 3), [1, -1, 1], [0, 1, 2]),
        (lambda x: sqrt(f.mean(b.square(log(x))) - b.square(f.mean(log(x)))), [3, 3, 3], 0),
        (lambda x: b.total(exp(x)) < b.total(b.flip(exp(x), 0)), [1, 2, 3], 0),
    ],
)
def test_equal_inexact_values_tie(function, x, expected, goal):
    assert values(function, [x], **goal).near[0].tolist() == expected


def test_values_that_only_look_equal_do_not_tie():
    found = values(lambda x: exp(x) < exp(x) + exp(-x), [10, 100, 1000])
    assert found.near.tolist() == [1, 1, 1]


def test_any_order_of_inexact_ties_is_right():
    found = values(lambda x: sort(along("softmax", x), stable=False)[1], [[2, 1, 2]])
    assert found.closest(np.array([[1.0, 2, 0]]), FLOAT32).near.tolist() == [[1, 2, 0]]


@pytest.mark.parametrize(
    ("function", "x", "low", "high"),
    [
        (lambda x: maximum(rounded(x), 1), 1.25, 0, 1),
        (lambda x: clip(rounded(x), -2, 2), 1.75, 0, 1),
        (lambda x: abs(rounded(x)), 0.25, -1, 1),
        (lambda x: b.reduce("max", rounded(x)), [1.25, 0.75, 0.25], [0, 0, 0], [1, 1, 0]),
        (lambda x: clip(rounded(x), -2, 2), 1.25, 1, 1),
        (lambda x: maximum(y := 2 * x - apply("detach", x), 0) - maximum(-y, 0), 0, 2, 2),
    ],
)
def test_either_operand_may_win_a_tie_that_no_nudge_breaks(function, x, low, high):
    found = gradients(function, [x])
    assert (found.state == KNOWN).all()
    assert [found.near[0].tolist(), (found.upper or found).near[0].tolist()] == [low, high]


def test_ties_in_several_steps_may_all_be_won_by_one_element():
    found = gradients(lambda x: b.reduce("max", clip(rounded(x), -4, 4)), [[4.25] * 8])
    shared = np.full((1, 8), 1 / 8)  # as PyTorch and JAX share it
    assert not found.closest(shared, FLOAT32).error(shared, FLOAT32).any()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(*[st.floats(allow_nan=False, allow_infinity=False)] * 2)
def test_fingerprints_are_residues_of_exact_fractions(x, y):
    def residue(value):
        top, bottom = value.as_integer_ratio()
        return top * pow(bottom, -1, PRIME)

    rung = Fingerprinted(FloatIntervals())
    p, q = residue(x), residue(y)
    expected = {"sub": p - q, "mul": p * q, **({"div": p * pow(q, -1, PRIME)} if q % PRIME else {})}
    for op, value in expected.items():
        with np.errstate(all="ignore"):
            found = rung.functions[op](*(rung.exact(np.array([v])) for v in (x, y)))
        assert found[-1].item() == value % PRIME


def test_the_gradients_of_the_clipped_ratio_and_the_hidden_pole():
    pytest.importorskip("torch")

    def gradient(name, x):
        target = f"{TESTS}/faults/semantics.py:{name}"
        return row_of(stablab.evaluate(target, at={"x": x}, dtype="float32"), "gradient")

    ratio = gradient("clipped_ratio", X)
    assert ratio.verdict == "stable"
    assert_exact(ratio.witness.exact, [R], "float32")
    assert gradient("hidden_pole", 0.0).witness.exact in (["undefined"], ["unresolved"])
