"""A fix goes on taking the integer arrays and Python numbers that the original took."""

import math

import numpy as np
import pytest

import stablab
from stablab.commands.fix import dialects, moves
from stablab.commands.fix.callers import Callers
from stablab.commands.fix.reading import Reading, Scope
from stablab.commands.fix.widening import Widening, widenings
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS
from stablab.graph.patterns import Rule
from stablab.options.study import Study

QUICK = {"samples": 128, "budget": 600}


def fixed(function, **study):
    fix, space = stablab.fix(function, **study, **QUICK).fix, {}
    exec(fix.source, space)
    return space[function.__name__], fix


def test_a_widened_function_takes_integers_and_numbers(monkeypatch):
    def cubed_over(x):
        return x**3 / (np.exp(x) + x)

    monkeypatch.setattr("stablab.commands.fix.general.formulas", lambda *_: [])
    function, fix = fixed(cubed_over, dtype="float16", range={"x": (1, 100)})
    expected = [n**3 / (math.exp(n) + n) for n in (1, 2, 3, 4)]
    assert fix.widened and not fix.assumes
    assert function(np.arange(1, 5)) == pytest.approx(expected, rel=1e-14)
    assert [function(2.0), function(3)] == pytest.approx(expected[1:3], rel=1e-14)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_every_widening_keeps_each_format_and_does_not_truncate_integers(framework):
    alias = {"numpy": "np", "torch": "torch", "jax": "jnp"}[framework]
    library = pytest.importorskip(dialects.MODULES[alias])
    scope = Scope(framework, dialects.MODULES, {}, frozenset(), frozenset())
    line = "return x * x / (3 * x)"
    reading = Reading(f"def f(x):\n    {line}\n", scope)
    wides = Widening(FLOAT32), Widening(FLOAT32, FLOAT16), Widening(FLOAT64)
    texts = [step.text for wide in wides for step in widenings(reading, [line], wide)]
    assert len(texts) > 4
    for text in texts:
        exec(text, space := {alias: library})
        assert space["f"](library.arange(1, 3)).tolist() == pytest.approx([1 / 3, 2 / 3]), text
        if framework != "torch":
            assert float(space["f"](2.0)) == pytest.approx(2 / 3), text
        for name in ("float16", "bfloat16"):
            dtype = getattr(library, name, FORMATS[name].dtype)
            assert space["f"](library.ones(2, dtype=dtype)).dtype == dtype, text


def test_an_argument_is_converted_where_algebra_would_wrap_it():
    def log_total(x):
        return np.log(np.sum(np.exp(x)))

    function, fix = fixed(log_total, dtype="float32", shape={"x": 2}, range={"x": (1, 1000)})
    assert not fix.assumes
    for x in (np.uint8([1, 2]), [1, 2]):
        assert function(x) == pytest.approx(math.log(math.e + math.e**2))
    assert function(np.float16([1, 2])).dtype == np.float16


def test_a_python_number_beside_a_tensor_keeps_its_digits():
    torch = pytest.importorskip("torch")

    def distance(x, y):
        return torch.sqrt(x * x + y * y)

    ranges = dict.fromkeys("xy", (1, 1e4))
    function, fix = fixed(distance, dtype="float16", range=ranges, grad=False)
    assert not fix.assumes
    x = torch.tensor([0.3], dtype=torch.float64)
    assert function(x, 0.4).item() == pytest.approx(0.5, rel=1e-15, abs=0)
    assert function(torch.tensor([3]), torch.tensor([4])).item() == 5


INTEGERS, UNSIGNED = "an integer array", "an unsigned integer array"
FLOAT, INT, LIST = "a Python float", "a Python int", "a list"


@pytest.mark.parametrize(
    ("rewrite", "kinds"),
    [
        (lambda x: np.expm1(x), []),
        (lambda x: np.expm1(x).astype(np.result_type(x)), [INTEGERS, UNSIGNED, INT, LIST]),
        (lambda x: np.expm1(x * x.dtype.type(1)), [FLOAT, INT, LIST]),
        (lambda x: np.expm1(np.multiply(x, np.float32(1))), [FLOAT, INT]),
        (lambda x: -np.expm1(-x) * np.exp(x), [UNSIGNED, LIST]),
    ],
    ids=["sound", "truncates", "raises", "loses digits", "wraps"],
)
def test_each_way_of_breaking_a_caller_is_noticed(rewrite, kinds):
    evaluators = Evaluators(resolve(Study.of(lambda x: np.exp(x) - 1, dtype="float32")))
    broken = Callers(evaluators.main(evaluators.formats[0])).broken(rewrite)
    assert [call.kind.words for call in broken] == kinds


def test_a_rewrite_is_refused_if_no_conversion_mends_a_caller(monkeypatch):
    def gap(x):
        return np.exp(x) - 1

    planted = {"sub": [Rule("planted", "exp(a) - 1", "cast(expm1(a), dtype(a))")]}
    monkeypatch.setattr(moves, "_BY_OP", moves.defaultdict(list, planted))
    monkeypatch.setattr(moves.guards, "PROCEDURES", {})
    monkeypatch.setattr("stablab.commands.fix.fix.tidied", lambda old, new, _: new)
    monkeypatch.setitem(dialects.AS_FLOATS, "numpy", ["np.asarray(A)"])
    monkeypatch.setattr("stablab.commands.fix.search.widenings", lambda *_: [])
    monkeypatch.setattr("stablab.commands.fix.general.formulas", lambda *_: [])
    result = stablab.fix(gap, dtype="float32", range={"x": (-1, 1)}, **QUICK)
    assert result.fix is None
    assert "no longer works where x is an integer array" in result.notes[0]


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda x, y, c=2.0: np.sum(np.multiply(x, y)) / c, set()),
        (lambda x, y, c=2.0: np.sum(np.multiply(x, y) / c), {"c is an array"}),
        (
            lambda x, y, c=2.0: np.sum(np.multiply(x, y)) / c + 0 * np.max(np.abs(x)),
            {"x and y are each empty"},
        ),
        (
            lambda x, y, c=2.0: (np.sum(np.multiply(x, y)) / c).astype(
                np.result_type(np.asarray(x), 1.0)
            ),
            {"x is in a narrower format than the rest"},
        ),
    ],
    ids=["sound", "setting inside a sum", "maximum of nothing", "rounds to the first's format"],
)
def test_other_shapes_and_mixed_formats_are_tried(rewrite, words):
    evaluators = Evaluators(
        resolve(Study.of(lambda x, y, c=2.0: np.sum(x * y) / c, dtype="float32"))
    )
    assert {*map(str, Callers(evaluators.main(evaluators.formats[0])).broken(rewrite))} == words


def test_a_function_of_integers_alone():
    result = stablab.fix("softmax:naive", dtype="float16", samples=8, budget=0.1, integer="x")
    assert result.results[0].points


def test_a_result_that_is_cast_back_to_integers_breaks_its_callers():
    def cosine(x, y):
        return np.sum(x * y) / np.sqrt(np.sum(x * x) * np.sum(y * y))

    def truncated(x, y):
        return cosine(x, y).astype(np.result_type(x, y))

    evaluators = Evaluators(resolve(Study.of(cosine, dtype="float32")))
    callers = Callers(evaluators.main(FLOAT32))
    assert "x and y are each an integer array" in map(str, callers.broken(truncated))
    assert not callers.broken(cosine)


def test_a_python_number_that_now_promotes_the_result_is_noted():
    def step(x, h):
        return np.sin(x + h) - np.sin(x)

    def by_angle_addition(x, h):
        return np.cos(x) * np.sin(h) - 2 * np.sin(x) * np.sin(h / 2) ** 2

    callers = Callers(Evaluators(resolve(Study.of(step, dtype="float32"))).main(FLOAT32))
    assert "h is a Python float" in map(str, callers.promoted(by_angle_addition))
    assert not callers.promoted(step)


def test_an_integer_mask_that_now_promotes_the_result_is_noted():
    torch = pytest.importorskip("torch")

    def overlap(x, y):
        return torch.sum(x * y)

    def widened(x, y):
        return torch.sum(x.double() * y).to(torch.result_type(x, 1.0 * y))

    evaluators = Evaluators(resolve(Study.of(overlap, dtype="float16")))
    callers = Callers(evaluators.main(evaluators.formats[0]))
    assert "y is an integer array" in map(str, callers.promoted(widened))
