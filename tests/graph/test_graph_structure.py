import numpy as np
import pytest

from stablab.graph import build as b
from stablab.graph.node import along, argument
from stablab.graph.structure import groups, largest_by_group

X, BIAS = argument("x", (2, 3), float), argument("bias", (3,), float)


def partition(labels):
    first = {}
    return [-1 if n < 0 else first.setdefault(n, len(first)) for n in labels.ravel().tolist()]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b.exp(X) * X, [0, 1, 2, 3, 4, 5]),
        (along("softmax", X), [0, 0, 0, 1, 1, 1]),
        (along("cumsum", X, 0), [0, 1, 2, 0, 1, 2]),
        (X + BIAS, [0, 1, 2, 0, 1, 2]),
        (X * b.flip(X, 1), [0, 1, 0, 2, 3, 2]),
        (along("softmax", X) + BIAS, [0] * 6),
        (b.gather(X, along("argsort", X), -1), [0, 0, 0, 1, 1, 1]),
        (b.assign(X, (0, 0), 1.0), [-1, 0, 1, 2, 3, 4]),
    ],
)
def test_outputs_that_share_inputs_share_a_label(output, expected):
    inputs, (labels,) = groups({"x": X, "bias": BIAS}, [output])
    assert partition(labels) == expected
    np.testing.assert_array_equal(labels[labels >= 0], inputs["x"][labels >= 0])


def test_an_ignored_input_links_nothing():
    inputs, (labels,) = groups({"x": X, "bias": BIAS}, [X + BIAS], ignoring=["bias"])
    assert partition(labels) == list(range(6))
    assert inputs["bias"].tolist() == [-1] * 3


def test_a_long_chain_is_one_group():
    x = argument("x", (500,), float)
    shuffled = b.index(x, np.random.default_rng(0).permutation(500))
    _, (labels,) = groups(
        {"x": x}, [b.index(shuffled, slice(1, None)) - b.index(shuffled, slice(-1))]
    )
    assert set(partition(labels)) == {0}


@pytest.mark.parametrize(
    ("labels", "wanted", "expected"),
    [([4, 0, 4], [0, 4, 2, -1, 9], [7, 3, 0, 0, 0]), ([2, 0, 1], [2, 0, 1], [1, 7, 3])],
)
def test_largest_by_group(labels, wanted, expected):
    found = largest_by_group(np.array([[1.0, 7, 3]]), np.array(labels), np.array(wanted))
    assert found.tolist() == [expected]
