"""Short texts that ask for unbounded work, as the fuzzer found them."""

import numpy as np
import pytest

import stablab
from stablab.commands.scan.discovery import discover
from stablab.evaluation.inference.choices import hints_of
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import find_targets
from stablab.inputs import literals


@pytest.mark.parametrize(
    "condition, message",
    [
        ("x < 9**9**9", "an integer is over the limit"),
        ("x < 1 << 10**12", "an integer is over the limit"),
        ("x < sum([0] * 10**10)", "a list is over the limit"),
        ("0 < x" + " + x" * 600, "cannot compile it"),
        ("sum(x, axis=0, axis=0) > 0", "cannot compile it"),
    ],
    ids=range(5),
)
def test_an_assumption_cannot_ask_for_a_value_of_any_size(condition, message):
    with pytest.raises(stablab.StablabError, match=message):
        stablab.evaluate("exp:direct", at={"x": 1}, assume=condition, dtype="float16")


def test_an_assumptions_integers_stay_exact():
    condition = "x * (3**40 - (3**40 - 2)) == 1 << 2"
    options = {"assume": condition, "dtype": "float16", "samples": 8, "data": {"x": [[1], [2]]}}
    assert stablab.sweep("exp:direct", **options).results[0].witness.inputs["x"] == 2


@pytest.mark.parametrize("text", ["[[0]*9999]*9999", "[[]]*10000000000", "[0]*999+[0]*19999999"])
def test_the_repeats_of_a_literal_are_limited_together(text):
    with pytest.raises(ValueError, match="over the limit"):
        literals.parse(text)


def test_a_nested_call_in_a_literal_is_read_once():
    with pytest.raises(ValueError, match="not a number"):
        literals.parse("complex(" * 60 + "1" + ", 1)" * 60)


@pytest.mark.parametrize("shape", ["99999, 99999", "n, " * 99, "9" * 5000], ids=range(3))
def test_a_hinted_shape_that_cannot_be_tried_is_left_out(shape):
    def f(x, y):
        return np.exp(x) + y

    f.__doc__ = f"x: of shape [{shape}]\ny: of shape [2, 3]"
    f.__annotations__ = {"x": f"Float[Array, '{shape.replace(',', '')} 99999999']"}
    hints = hints_of(Signature(*find_targets(f)))
    assert [[x.axes for x in hints[name] if x.axes] for name in "xy"] == [[], [(2, 3)]]


def test_no_finite_example_is_sought_beside_a_fixed_infinity(monkeypatch):
    monkeypatch.delattr("stablab.inputs.families.of_one_sign")  # the last resort of that search
    result = stablab.evaluate("softmax:stable", at={"x": [0, -np.inf]}, dtype="float16", grad=False)
    assert result.results[0].witness.computed == [1, 0]


def test_a_scan_finds_a_long_sum_and_lists_what_is_nested_too_deeply(tmp_path):
    (tmp_path / "long.py").write_text("def f(x):\n    return x" + " + x" * 600)
    (tmp_path / "deep.py").write_text("def f(x):\n    return x" + ".exp()" * 400)
    deep, long = discover([str(tmp_path)])
    assert (long.name, long.why_skip) == ("f", None)
    assert str(deep.why_skip).startswith("it cannot be read")
