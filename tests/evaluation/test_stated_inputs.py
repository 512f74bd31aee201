"""--assume, and that a function is called at no input that the user ruled out."""

from fractions import Fraction

import numpy as np
import pytest
from checks import row_of

import stablab
from stablab import StablabError
from stablab.tracing.numpy.values import concrete

QUICK = {"dtype": "float32", "samples": 96}


def recorded(function):
    """The function of x, and the list of all that it is called with, traced or not."""
    calls = []

    def recording(x):
        calls.append(np.array(concrete(x), float))
        return function(x)

    return recording, calls


def branching(x):
    return np.log(1 + np.exp(x)) if np.all(x > 3) else np.sqrt(x + 1) - np.sqrt(x)


@pytest.mark.parametrize("command", [stablab.sweep, stablab.hunt, stablab.explain])
@pytest.mark.parametrize(
    "stated, is_allowed",
    [
        ({"range": {"x": (3, 200)}}, lambda x: (x >= 3) & (x <= 200)),
        ({"at": {"x": 100}}, lambda x: x == 100),
        ({"data": {"x": [3, 100, 2.5, np.inf]}}, lambda x: np.isin(x, [3, 100, 2.5])),
        ({"inputs": lambda rng: {"x": rng.choice([3.0, 100.0])}}, lambda x: np.isin(x, [3, 100])),
        ({"assume": "3 <= x < 200"}, lambda x: (x >= 3) & (x < 200)),
    ],
)
def test_a_function_is_called_only_where_the_user_said(command, stated, is_allowed):
    function, calls = recorded(branching)
    budget = {} if command is stablab.sweep else {"budget": 1}
    result = command(function, shape={"x": ()}, **QUICK, **stated, **budget)
    assert row_of(result).verdict == "unstable"
    assert all(is_allowed(x).all() for x in calls)


def test_an_op_as_the_reference_does_not_move_inputs_out_of_the_range():
    calls = []

    def attend(p, previous):
        calls.append(np.array(concrete(previous), float))
        return p * previous

    ranges = {"previous": (0.5, 1)}  # the op's own domain has them sum to at most 1
    with pytest.raises(StablabError, match="within --range and in the op's domain"):
        stablab.sweep(attend, reference="monotonic_attention", range=ranges, **QUICK)
    assert all((x >= 0.5).all() for x in calls)


def root(a, b, c):
    return -2 * c / (b + np.copysign(np.sqrt(b * b - 4 * a * c), b))


def test_an_assumption_is_decided_exactly():
    """In float64, b*b and 4*a*c round or underflow to the same number here."""
    rows = [(1, 2, 1 + 2**-52), (1e-200, 0, 1e-200), (0.25, 1 + 2**-52, 1 + 2**-51), (1, 5, 4)]
    data = dict(zip("abc", np.array(rows).T, strict=True))
    holds = [Fraction(b) ** 2 >= 4 * Fraction(a) * Fraction(c) for a, b, c in rows]
    row = row_of(stablab.sweep(root, data=data, assume="b*b >= 4*a*c", dtype="f64", grad=False))
    assert (row.undefined, row.points - row.excluded) == (0, sum(holds))


@pytest.mark.parametrize(
    "assume, holds",
    [
        ("x > 0", lambda x: (x > 0).all()),
        ("all(x > 0)", lambda x: (x > 0).all()),
        ("any(x != 0)", lambda x: x.any()),
        ("x[0] < x[1] and not max(abs(x)) > 100", lambda x: x[0] < x[1] and abs(x).max() <= 100),
        (["norm(x) > least", "np.sum(x) < 0"], lambda x: x @ x > 0.24 and x.sum() < 1e-9),
    ],
)
def test_other_draws_replace_those_that_are_ruled_out(assume, holds):
    calls = []

    def largest(x, least=0.5):
        calls.append(np.array(concrete(x), float))
        return np.max(x)

    row = row_of(stablab.sweep(largest, assume=assume, dtype="float32", samples=256, grad=False))
    assert row.excluded < row.points / 20 and all(map(holds, calls))


def test_an_assumption_about_a_whole_row_keeps_rows_whole():
    function, calls = recorded(np.exp)
    stablab.sweep(function, assume="sum(x) < 0", **QUICK, grad=False)
    assert {x.shape for x in calls} == {(8,)} and max(x.max() for x in calls) > 0


@pytest.mark.parametrize(
    "assume, message",
    [
        ("y > 0", "y is no argument"),
        ("x >", "not a Python expression"),
        ("x = 1", "not a Python expression"),
        ("x + 1", "must be a comparison"),
        ("1 < 2", "names none of the arguments"),
        ("x^2 < 1", r"x\*\*2"),
        ("x.__class__", "may hold only"),
        ("x[99] > 0", "IndexError"),
        ("x * x < 0", "none of the inputs tried"),
        (3, "must be an expression"),
    ],
)
def test_a_bad_assumption_names_its_fault(assume, message):
    with pytest.raises(StablabError, match=message):
        stablab.sweep(lambda x: np.exp(x), assume=assume, **QUICK)
