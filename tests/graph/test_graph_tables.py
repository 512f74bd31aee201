"""Each interpreter has a row for each primitive, and each rewrite is an identity."""

import itertools

import arb_oracle
import numpy as np
import pytest
from test_truth_linalg import CASES as LINALG_CASES
from test_truth_primitives import CASES
from test_truth_special import CASES as SPECIAL_CASES
from truth_checks import RUNGS, gradients, is_finite, traced, values, wrong

from stablab.formats import FLOAT64
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, EXACT, differentiate
from stablab.graph.node import along, argument, as_number, constant, of_matrices, toposort
from stablab.graph.patterns import as_graph
from stablab.graph.primitives import PRIMITIVES, Form, Trait
from stablab.graph.rules import IDENTITIES, RULES
from stablab.graph.simplify import Simplifier
from stablab.graph.structure import groups
from stablab.truth import lanes
from stablab.truth.definitions import DEFINITIONS
from stablab.truth.exact import UNRESOLVED
from stablab.truth.program import Program
from stablab.truth.rung import CORE, WHOLE_ARRAYS

each_rule = pytest.mark.parametrize("rule", IDENTITIES, ids=lambda rule: rule.name)


def of_form(*forms):
    return {op for op, primitive in PRIMITIVES.items() if primitive.form in forms}


def test_every_table_has_its_rows():
    computed = of_form(Form.MAP, Form.TEST, Form.LOGIC, Form.REDUCE, Form.LANE, Form.MATRIX)
    assert {op for op, primitive in PRIMITIVES.items() if primitive.kernel} == computed
    indices = {op for op, primitive in PRIMITIVES.items() if primitive.gives_indices}
    numeric = of_form(Form.MAP, Form.MOVE, Form.REDUCE, Form.LANE, Form.MATRIX)
    assert AUTOGRAD.keys() == EXACT.keys() == numeric - indices
    built_in = {"where", "given", "cast", "detach", "reshape", "take", "view"}
    built_in |= {"matmul", "matrix_power", "expm"}
    assert CORE.union(DEFINITIONS, lanes.VALUES, lanes.DECISIONS, built_in) == numeric
    assert RUNGS[-1].functions.keys() >= CORE
    assert all(rung.functions.keys() <= CORE.union(DEFINITIONS, WHOLE_ARRAYS) for rung in RUNGS)
    tested_apart = {"pivot", "matmul", "matrix_power", "unknown"}
    assert {
        name.split()[0] for name in CASES | SPECIAL_CASES | LINALG_CASES
    } >= computed - tested_apart


@pytest.mark.parametrize("name", CASES)
def test_autograd_and_exact_rules_agree(name):
    function, arity = CASES[name]
    rng = np.random.default_rng(0)
    arrays = rng.choice([1, 1, 1, 4, -1], (arity, 12)) * rng.uniform(0.1, 0.9, (arity, 12))
    inputs, output, batch = traced(function, *arrays)
    output = as_number(output)
    seed = constant(rng.normal(size=output.shape))
    found = [
        emulate(differentiate([output], [seed], list(inputs.values()), rules), batch)
        for rules in (AUTOGRAD, EXACT)
    ]
    np.testing.assert_allclose(*found, rtol=1e-8, atol=1e-14)


def sides(rule):
    def side(pattern):
        bound = {"c": constant(0.3), "axis": -1}
        return lambda a, b, m: as_graph(pattern, {**bound, "a": a, "b": b, "m": m})

    return side(rule.pattern), side(rule.replacement)


def operands(pool):
    pairs = np.array(list(itertools.product(pool, repeat=2)))
    return pairs, pairs[:, ::-1], np.roll(pairs[:, :1], 1 + len(pool))


@each_rule
def test_both_sides_of_a_rule_are_equal(rule):
    arrays = operands([-9.5, -0.4, 0, 1e-9, 0.9])
    nodes = [traced(side, *arrays)[1:] for side in sides(rule)]
    before, after = np.broadcast_arrays(*(arb_oracle.evaluate(*pair, 400) for pair in nodes))
    assert is_finite(before).sum() >= 10
    np.testing.assert_array_equal(is_finite(before), is_finite(after))
    assert arb_oracle.each(lambda x, y: x.overlaps(y), before, after).all()


@each_rule
def test_both_sides_of_a_rule_have_the_same_domain(rule):
    arrays = operands([-np.inf, -2, -1, 0, 0.5, np.inf, np.nan])
    before, after = (values(side, *arrays, rewrite=False, max_bits=128) for side in sides(rule))
    shape = (len(arrays[0]), -1)
    states = np.broadcast_arrays(before.state.reshape(shape), after.state.reshape(shape))
    nears = np.broadcast_arrays(before.near.reshape(shape), after.near.reshape(shape))
    decided = states[0] != UNRESOLVED
    if "softmax" in rule.after or "logsumexp" in rule.after:
        # Beside +inf, an element that is undefined or +inf too leaves the whole lane undefined.
        decided &= ~(arrays[0] == np.inf).any(axis=1, keepdims=True)
    np.testing.assert_array_equal(states[0][decided], states[1][decided])
    np.testing.assert_allclose(nears[0][decided], nears[1][decided], rtol=1e-8, atol=1e-40)


@each_rule
def test_a_rule_fires_among_the_others(rule):
    _, output, _ = traced(sides(rule)[0], *operands([1, 2]))
    others = [other for other in IDENTITIES if other is not rule]

    def outline(rules):
        return [node.op for node in toposort(Simplifier(rules)([output]))]

    assert outline(IDENTITIES) != outline(others)


@each_rule
def test_a_rule_keeps_the_gradient(rule):
    before = sides(rule)[0]
    arrays = [[0.7, -0.2], [1.5, 2.5]], [[0.3, 2.0], [-1.0, 4.0]], [[0.4], [-3.0]]
    _, output, batch = traced(before, *arrays)
    cotangent = np.random.default_rng(0).normal(size=(2, *output.shape))
    found = gradients(before, *arrays, fmt=FLOAT64, cotangent=cotangent)
    for name, exact in zip(batch, found, strict=True):
        truth = arb_oracle.slopes(as_number(output), batch, name, cotangent, 600)
        assert not wrong(exact, truth).any()


def test_no_rule_is_in_the_table_twice():
    assert len({(rule.before, rule.after) for rule in RULES}) == len(RULES)


def test_a_shift_that_varies_along_the_lane_is_kept():
    x, shift = argument("x", (3, 3), float), argument("shift", (3,), float)
    for axis, operand in [(-1, "sub"), (0, "input")]:
        (result,) = Program([along("softmax", x - shift, axis)]).outputs
        (softmax,) = [node for node in toposort([result]) if node.op == "softmax"]
        assert softmax.args[0].op == operand


MAPS = [op for op in sorted(of_form(Form.MAP)) if op not in ("where", "given", "cast", "unknown")]


def measured_traits(op):
    """What a primitive's kernel shows of itself in float16."""
    primitive = PRIMITIVES[op]
    sizes = np.array([2.0**-24, 2.0**-12, 0.3, 0.9, 1.5, 7.5, 30.5, 300.5, 6e4, 65504])
    arrays = [x.ravel() for x in np.meshgrid(*[[*sizes, *-sizes]] * primitive.arity)]
    order = {"order": 1} if op in ("polygamma", "airy") or op.startswith("bessel") else {}
    with np.errstate(all="ignore"):
        y, swapped = (primitive.kernel(*x, **order) for x in (arrays, arrays[::-1]))
    found = {
        Trait.OVERFLOWS: (np.isfinite(y) & (np.abs(y) > 65520)).any(),
        Trait.UNDERFLOWS: ((y != 0) & (np.abs(y) < 2.0**-30)).any(),
        Trait.COMMUTES: primitive.arity == 2 and np.array_equal(y, swapped, equal_nan=True),
        Trait.SELECTS: primitive.arity > 1 and np.any([y == x for x in arrays], axis=0).all(),
    }
    return {trait for trait, holds in found.items() if holds}


@pytest.mark.parametrize("op", MAPS)
def test_a_primitive_declares_the_traits_that_its_kernel_shows(op):
    assert {trait for trait in measured_traits(op) if trait not in PRIMITIVES[op].traits} == set()


def test_a_primitive_may_have_several_outputs():
    a, values = argument("a", (3, 2), float), np.random.default_rng(0).normal(size=(4, 3, 2))
    factors = Simplifier()(of_matrices("qr", [a], (3, 2), (2, 2), complete=False))
    q, r = emulate(factors, {"a": values})
    np.testing.assert_allclose(q @ r, values)
    assert [len(np.unique(labels)) for labels in groups({"a": a}, factors)[1]] == [1, 1]
