"""The general search: its algebra, series and regimes, and fixes that no named rule has."""

from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.commands.fix import algebra, editing, series
from stablab.commands.fix.elementwise import located
from stablab.commands.fix.emulation import PASSES, WRONG, Emulator, Points
from stablab.commands.fix.reading import Reading, Scope
from stablab.commands.fix.regimes import Regimes, shortlist
from stablab.commands.fix.rewriting import Alternative, Rewriter
from stablab.commands.fix.template import build
from stablab.commands.fix.terms import Terms
from stablab.commands.fix.tidying import added_operations
from stablab.formats import FLOAT16, FLOAT64
from stablab.graph.node import REAL, along, apply, argument

QUICK = {"samples": 128, "budget": 600}
FORMULAS = st.recursive(
    st.sampled_from(["a", "a", "b", "p", "1", "2", "0.5"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-**//"), inner).map("({0[0]} {0[1]} {0[2]})".format)
        | inner.map("(-{})".format)
    ),
    max_leaves=7,
)


def term_of(formula, make):
    leaves = {k: make.raw("name", key=k, name=k, scalar=False) for k in "abp"}
    return build(formula, leaves, make, {}), leaves


def rational(term, point):
    if term.op in ("name", "const"):
        return point.get(term.name, term.exact)
    a, b = (rational(x, point) for x in (term.args[0], term.args[-1]))
    if term.op in ("div", "pow"):
        return a / b if term.op == "div" else a**b
    return {"add": a + b, "sub": a - b, "mul": a * b, "square": a * a, "neg": -a}[term.op]


def fixed(function, **study):
    fix, space = stablab.fix(function, **study, **QUICK).fix, {}
    exec(fix.source, space)
    return space[function.__name__], fix


@settings(derandomize=True, deadline=None, max_examples=150)
@given(FORMULAS)
def test_reordering_factoring_and_distributing_keep_the_exact_value(formula):
    make, point = Terms(), {"a": Fraction(3, 7), "b": Fraction(-11, 5), "p": Fraction(13, 17)}
    term, _ = term_of(formula, make)
    try:
        expected = rational(term, point)
    except ZeroDivisionError:
        return
    steps = algebra.reorderings, algebra.factorings, algebra.distributions, algebra.over_one_divisor
    steps += (algebra.divided_through,)
    assert {rational(x, point) for step in steps for x in step(term, make)} <= {expected}


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (algebra.reorderings, "a * b / p", "a / p * b"),
        (algebra.reorderings, "a * b / a", "b"),
        (algebra.reorderings, "a * b - b * b + b * b", "a * b"),
        (algebra.factorings, "1 - a + a * exp(b)", "1 + a * (exp(b) - 1)"),
        (algebra.distributions, "(a - b) / (a * b)", "1 / b - 1 / a"),
        (algebra.divided_through, "a / (a * a + b * b)", "1 / (a + b * (b / a))"),
        (algebra.over_one_divisor, "1 / a - 1 / (a + 1)", "1 / (a * (a + 1))"),
    ],
)
def test_a_step_gives_the_form_that_a_person_would_write(step, before, after):
    make = Terms()
    assert term_of(after, make)[0] in step(term_of(before, make)[0], make)


@pytest.mark.parametrize(
    ("formula", "exact", "x"),
    [
        ("a * log1p(1 / a) - 1", lambda x: x * mp.log1p(1 / x) - 1, -9.0),
        ("sqrt(a * a + a) - a - 0.5", lambda x: mp.sqrt(x * x + x) - x - 0.5, 1e12),
        ("sqrt(a * a + 1) + a", lambda x: mp.sqrt(x * x + 1) + x, -20.0),
        ("sqrt(a + 2) - sqrt(a)", lambda x: mp.sqrt(x + 2) - mp.sqrt(x), 1e30),
        ("sin(a) / a - 1", lambda x: mp.sin(x) / x - 1, 1e-12),
    ],
)
def test_a_series_is_the_formula_wherever_its_test_holds(formula, exact, x):
    make = Terms()
    term, leaves = term_of(formula, make)
    inputs, taken = np.array([x, -x, 1 / x, 1.0]), np.zeros(4, bool)
    emulate = Emulator(FLOAT64, {leaves["a"]: inputs})
    for _, polynomial, test in series.expansions(term, leaves["a"], make):
        taken |= (holds := emulate(test))
        with mp.workprec(400):
            expected = [float(exact(mp.mpf(y))) for y in inputs[holds]]
        found = np.broadcast_to(emulate(polynomial), 4)[holds]
        assert found == pytest.approx(expected, rel=1e-15, abs=0)
    assert taken[0] and not taken[3]


def test_a_formula_is_found_in_a_graph_with_its_operands():
    x = argument("x", (4,), REAL)
    total = along("sum", x)
    output = apply("exp", total * total) / (x - 2)
    make = Terms()
    formula, leaves = term_of("exp(square(a)) / (b - 2)", make)
    assert [*located(formula, [output])] == [(output, {leaves["a"]: total, leaves["b"]: x})]
    assert not [*located(term_of("exp(square(a)) / (b - 3)", make)[0], [output])]


def test_regimes_mend_an_overflow_that_no_single_order_can():
    make = Terms()
    formula, leaves = term_of("a * b / p", make)
    columns = np.repeat([[512.0, 512, 1024], [2**-10, 512, 2**-10], [3, 5, 2]], 8, axis=0).T
    given = dict(zip(leaves.values(), columns, strict=True))
    given[leaves["a"]][12:16], given[leaves["b"]][12:16] = 512, 2**-10
    points = Points.of(formula, FLOAT16, given, np.ones(24))
    assert [*points.before[[0, 8, 16]]] == [WRONG, PASSES, PASSES]
    rewriter = Rewriter(formula, make, [points])
    rewriter.run(100, lambda: True)
    alternatives = shortlist(rewriter.alternatives, points.weight)
    assert all(x.grades.any() for x in alternatives)
    best = Regimes(formula, make, [points], False).best(alternatives, 2)[-1]
    assert len(best.tests) == 1
    assert [*points.values(best.term)[[0, 8, 12, 16]]] == [256, 512, 512, 7.5]


def test_several_small_steps_find_a_form_that_no_rule_names():
    make = Terms()
    formula, leaves = term_of("log(1 - p + p * exp(a))", make)
    sizes = np.geomspace(1e-14, 1e-4, 32)
    given = {leaves["p"]: np.full(32, 0.3), leaves["a"]: sizes}
    rewriter = Rewriter(formula, make, [points := Points.of(formula, FLOAT64, given, np.ones(32))])
    rewriter.run(400, lambda: True)
    best = min(rewriter.alternatives, key=lambda x: (x.grades.sum(), x.size))
    assert points.before.all()
    assert best.term is term_of("log1p(p * expm1(a))", make)[0]


def test_an_operand_that_cancels_out_still_gives_its_shape():
    def offset(x, y):
        return x + y - x

    function, _ = fixed(offset, dtype="float64", range={"x": (-1e20, 1e20)})
    assert function(np.full(3, 1e20), 2.0).tolist() == [2, 2, 2]


@pytest.mark.parametrize("gradients", [True, False])
def test_only_a_second_where_keeps_the_gradient_of_a_regime_finite(gradients):
    torch = pytest.importorskip("torch")
    scope = Scope("torch", {"torch": "torch"}, {}, frozenset(), frozenset())
    reading = Reading("def f(x):\n    return torch.sqrt(x * x + 1) - x\n", scope)
    site, inputs = reading.returns[0], [1e9, 1e12, 0, -1e9, -1e12]  # the conjugate is 1/0 below 0
    given = {reading.arguments["x"]: np.array(inputs)}
    points = Points.of(site.term, FLOAT64, given, np.ones(len(inputs)))
    conjugate = build("1 / (sqrt(x * x + 1) + x)", reading.arguments, reading.make, {})
    forms = [Alternative(x, ("form",), points.grades(x), 4) for x in (site.term, conjugate)]
    best = Regimes(site.term, reading.make, [points], gradients).best(forms, 1)[-1]
    exec(
        editing.apply(reading, editing.Edit({site: best.term}, best.names)),
        space := {"torch": torch},
    )
    x = torch.tensor(inputs, dtype=torch.float64, requires_grad=True)
    (y := space["f"](x)).sum().backward()
    assert y.tolist() == pytest.approx([5e-10, 5e-13, 1, 2e9, 2e12], rel=1e-15, abs=0)
    assert (x.grad[2:].tolist() == pytest.approx([-1, -2, -2])) == gradients


def test_a_short_fix_of_what_is_plausible_comes_before_a_longer_one_of_everything():
    def root(x, y):
        return x - np.sqrt(x * x - y)

    study = {"dtype": "float64", "range": {"x": (0, 1e9), "y": (-1, 1)}}
    function, fix = fixed(root, **study)
    assert function(1e9, 0.5) == pytest.approx(2.5e-10, rel=1e-15, abs=0)
    assert all(row.verdict == "stable" or row.reach == "extreme" for row in fix.results)
    assert "isfinite" not in fix.source


def test_length_is_counted_in_new_operations_and_not_in_lines():
    old = "def f(x):\n    a = x * x\n    b = np.sum(a)\n    return np.sqrt(b)\n"
    assert added_operations(old, "def f(x):\n    return np.linalg.norm(x)\n") == 1
    assert added_operations(old, old.replace("np.sqrt(b)", "np.sqrt(b) if b > 0 else b")) == 2
