"""exp, the softmax family, the sigmoids, and the losses built on them."""

import numpy as np
import pytest
from checks import assert_defines
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import exp, fsum, log
from op_runs import assert_gradient_is_exact, columns, gradient, run

import stablab
from stablab.errors import StablabError
from stablab.formats import FORMATS

ROW = [0.3, -1.25, 2.5, 30.0, -40.0]
TABLE = [[0.3, -1.25, 2.5], [1.5, 0.75, -0.5]]
TREE = {
    "x": [[0.5, -1.5], [2.0, 0.25], [-0.75, 1.0]],
    "w": [[0.1, 0.7], [-1.2, 0.4], [0.9, -0.3], [1.5, 0.6]],
    "bias": [0.2, -0.1, 0.4, -0.8],
    "labels": [0, 2, 4],
}
# Five classes are leaves 5 to 9 of a heap. Each step is (the node's row in w, the bit).
PATHS = {0: [(1, 1), (0, 0)], 2: [(2, 1), (0, 1)], 4: [(3, 1), (1, 0), (0, 0)]}


def softmax(x):
    return [exp(v) / fsum(map(exp, x)) for v in x]


def log_softmax(x):
    return [log(p) for p in softmax(x)]


def softplus(v):
    return log(1 + exp(v))


def cross_entropy(logits, labels, reduction="mean", axis=-1):
    rows = columns(logits) if axis == 0 else logits
    losses = [-log_softmax(row)[label] for row, label in zip(rows, labels, strict=True)]
    return {"none": losses, "sum": fsum(losses), "mean": fsum(losses) / len(losses)}[reduction]


def from_probs(probs):
    return [log(v / fsum(probs)) for v in probs], [v / fsum(probs) for v in probs]


def binary_cross_entropy(logits, targets):
    chances = [1 / (1 + exp(-z)) for z in logits]
    return [-t * log(p) - (1 - t) * log(1 - p) for p, t in zip(chances, targets, strict=True)]


def hsigmoid(x, w, bias, labels):
    def step(row, node, bit):
        z = row[0] * w[node][0] + row[1] * w[node][1] + bias[node]
        return softplus(z) - bit * z

    return [fsum(step(row, *s) for s in PATHS[k]) for row, k in zip(x, labels, strict=True)]


def mse(x, y):
    return fsum((a - b) ** 2 for a, b in zip(x, y, strict=True)) / len(x)


CASES = [
    ("exp", lambda x: [exp(v) for v in x], {"x": ROW}, {}),
    ("softmax", softmax, {"x": ROW}, {}),
    ("softmax", lambda x, axis: columns(map(softmax, columns(x))), {"x": TABLE}, {"axis": 0}),
    ("log_softmax", log_softmax, {"x": ROW}, {}),
    (
        "log_softmax",
        lambda x, axis: columns(map(log_softmax, columns(x))),
        {"x": TABLE},
        {"axis": 0},
    ),
    ("logsumexp", lambda x: log(fsum(map(exp, x))), {"x": ROW}, {}),
    (
        "logsumexp",
        lambda x, axis: [log(exp(a) + exp(b)) for a, b in columns(x)],
        {"x": TABLE},
        {"axis": 0},
    ),
    ("cross_entropy", cross_entropy, {"logits": TABLE, "labels": [2, 1]}, {}),
    ("cross_entropy", cross_entropy, {"logits": TABLE, "labels": [0, 0]}, {"reduction": "sum"}),
    (
        "cross_entropy",
        cross_entropy,
        {"logits": TABLE, "labels": [1, 0, 1]},
        {"reduction": "none", "axis": 0},
    ),
    (
        "categorical_from_logits",
        lambda logits: (log_softmax(logits), softmax(logits)),
        {"logits": ROW},
        {},
    ),
    ("categorical_from_probs", from_probs, {"probs": [0.25, 3.0, 1e-9, 0.5]}, {}),
    (
        "categorical_from_probs",
        lambda probs, axis: tuple(map(columns, columns(map(from_probs, columns(probs))))),
        {"probs": [[0.25, 0.5, 0.1], [0.5, 0.125, 0.7]]},
        {"axis": 0},
    ),
    ("sigmoid", lambda x: [1 / (1 + exp(-v)) for v in x], {"x": ROW}, {}),
    ("softplus", lambda x: [softplus(v) for v in x], {"x": [*ROW, 0.0]}, {}),
    ("log_sigmoid", lambda x: [-softplus(-v) for v in x], {"x": [*ROW, 0.0]}, {}),
    (
        "binary_cross_entropy",
        binary_cross_entropy,
        {"logits": ROW, "targets": [0.0, 0.3, 0.9, 1.0, 1.0]},
        {},
    ),
    ("hsigmoid", hsigmoid, TREE, {}),
    ("mse", mse, {"x": ROW, "y": [0.1, 2.0, 2.5, -3.0, 0.7]}, {}),
]
each_case = pytest.mark.parametrize(
    ("op", "formula", "at", "chosen"), CASES, ids=[f"{case[0]}-{case[3]}" for case in CASES]
)


@each_case
def test_a_definition_is_its_formula(op, formula, at, chosen):
    assert_defines(op, formula, at, **chosen)


@each_case
def test_a_hand_written_gradient_is_the_exact_one(op, formula, at, chosen):
    assert_gradient_is_exact(f"{op}:stable", at, chosen)


@pytest.mark.parametrize("name", ["clipped", "unclipped"])
def test_shipped_hsigmoid_is_right_on_ordinary_inputs(name):
    expected = np.array(hsigmoid(**TREE), float)
    np.testing.assert_allclose(run(f"hsigmoid:{name}", TREE), expected, rtol=1e-14)


def test_a_broadcast_argument_gets_the_sum_of_its_gradients():
    assert_gradient_is_exact("mse:stable", {"x": TABLE, "y": [0.5, 1.0, -2.0]})
    assert_gradient_is_exact("binary_cross_entropy:stable", {"logits": TABLE, "targets": [0.25]})


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "sparsemax"])
def test_a_masked_logit_changes_nothing_for_the_others(op, dtype):
    plain, masked, target = {"x": [0.5, 1.0]}, {"x": [0.5, 1.0, -np.inf]}, f"{op}:stable"
    expected = run(target, plain, dtype)
    weights = [1.0, -2.0, 0.0] if expected.ndim else 1.0
    tail = {"log_softmax": [-np.inf], "logsumexp": []}.get(op, [0])
    assert run(target, masked, dtype).ravel().tolist() == [*expected.ravel().tolist(), *tail]
    slopes = gradient(target, weights[:2] if expected.ndim else weights, plain, dtype)
    assert gradient(target, weights, masked, dtype).tolist() == [*slopes.tolist(), 0]


def test_the_logsumexp_of_a_fully_masked_row_is_minus_infinity():
    assert run("logsumexp:stable", {"x": [[-np.inf] * 2, [3, -np.inf]]}).tolist() == [-np.inf, 3]


def test_losses_cope_with_masked_logits():
    at = {"logits": [[1.0, -np.inf, 1.0]], "labels": [0]}
    assert run("cross_entropy:stable", at) == pytest.approx(np.log(2))
    assert gradient("cross_entropy:stable", 1.0, at).tolist() == [[-0.5, 0, 0.5]]
    at = {"logits": [-np.inf, np.inf, -np.inf], "targets": [0, 1, 1]}
    assert run("binary_cross_entropy:stable", at).tolist() == [0, 0, np.inf]


def test_a_probability_of_zero_has_a_gradient_while_its_log_is_unused():
    weights = ([0.0, 0.0], [1.0, 0.0])  # the first p is a / (a + b)
    assert gradient("categorical_from_probs:stable", weights, {"probs": [0, 2]}).tolist() == [
        0.5,
        0,
    ]


def test_a_mean_loss_is_finite_though_one_rows_overflows():
    at = {"logits": [[1e308, -1e308], [0, -1000]], "labels": [1, 0]}
    assert run("cross_entropy:stable", at) == 1e308


def test_a_probabilitys_gradient_survives_a_ratio_that_underflows():
    weights, at = ([1.0, 0.0], [0.0, 0.0]), {"probs": [2.0**-1000, 2.0**100]}
    slopes = gradient("categorical_from_probs:stable", weights, at)
    assert slopes.tolist() == [2.0**1000, -(2.0**-100)]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=9))
def test_the_stable_categorical_is_a_distribution(logits):
    log_p, p = run("categorical_from_logits:stable", {"logits": logits})
    assert p.sum() == pytest.approx(1, abs=1e-15)
    np.testing.assert_allclose(np.exp(log_p), p, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize(
    ("op", "at", "chosen", "message"),
    [
        ("cross_entropy", {"logits": TABLE, "labels": [0, 3]}, {}, "from 0 to 2"),
        ("cross_entropy", {"logits": TABLE, "labels": [0, -1]}, {}, "from 0 to 2"),
        ("cross_entropy", {"logits": TABLE, "labels": [0]}, {}, "one for each row"),
        ("cross_entropy", {"logits": TABLE, "labels": [0, 1]}, {"reduction": "avg"}, "reduction"),
        ("cross_entropy", {"logits": TABLE, "labels": [0, 1]}, {"axis": 2}, "from -2 to 1"),
        ("hsigmoid", {**TREE, "labels": [0, 1, 5]}, {}, "from 0 to 4"),
        ("hsigmoid", {**TREE, "bias": [0.0]}, {}, "their shapes are"),
    ],
)
def test_bad_input_is_named(op, at, chosen, message):
    with pytest.raises(StablabError, match=message):
        stablab.evaluate(op, at=at, set=chosen, dtype="float32")
