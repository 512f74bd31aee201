"""What large graphs use, against Arb and NumPy: products, normwise balls, views and cones."""

import sys
from fractions import Fraction

import arb_oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_truth_random_graphs import inputs, random_function
from truth_checks import RUNGS, SEED, is_finite, misses, on_rung, rung_name, traced

from stablab.formats import BFLOAT16, FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph import formulas, sorting
from stablab.graph.blocks import in_blocks
from stablab.graph.cones import cone
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import along, constant, toposort
from stablab.graph.structure import groups
from stablab.truth import large
from stablab.truth.elements import confirmed, with_decimals
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNDEFINED, UNRESOLVED, Exact
from stablab.truth.float_intervals import summing_error
from stablab.truth.ladder import Goal
from stablab.truth.normwise import NormwiseBalls
from stablab.truth.program import Program, Schedule, cotangent_name, exact_gradients

NORMWISE = NormwiseBalls()
LIMITS = {"LARGE": 2, "_SMALL": 0, "_FEW_TERMS": 0}


def lower_the_limits(patch):
    """Treat every array as large, so that Arb can check the same code."""
    for module in [x for name, x in sys.modules.items() if name.startswith("stablab.")]:
        for name in LIMITS.keys() & vars(module).keys():
            patch.setattr(module, name, LIMITS[name])


@pytest.fixture
def all_large(monkeypatch):
    lower_the_limits(monkeypatch)


def operands(kind, rng):
    """Two points of a (2, 3, 8) and a (2, 8, 4) stack."""
    x, y = rng.normal(size=(2, 2, 3, 8)), rng.normal(size=(2, 2, 8, 4))
    if kind == "cancelling":
        x[..., 4:], y[..., 4:, :] = x[..., :4] * (1 + 2.0**-40), -y[..., :4, :]
    elif kind == "badly scaled":
        x, y = (v * 2.0 ** rng.integers(-200, 200, v.shape) for v in (x, y))
    elif kind == "underflowing":
        x, y = x * 2.0**-1060, y * 2.0 ** rng.integers(-50, 900, y.shape)
    elif kind == "overflowing on the way":
        x[..., 4:], y[..., 4:, :] = x[..., :4], -y[..., :4, :]
        x, y = x * 2.0**511, y * 2.0**512
    elif kind == "with zeros":
        x[:, 0, 1], y[:, 1, :, 2] = 0, 0
    return x, y


KINDS = [
    "plain",
    "cancelling",
    "badly scaled",
    "underflowing",
    "overflowing on the way",
    "with zeros",
]


@pytest.mark.parametrize("rung", [NORMWISE, *RUNGS[:-1]], ids=rung_name)
@pytest.mark.parametrize("kind", KINDS)
def test_a_product_is_enclosed(rung, kind):
    rng = np.random.default_rng([SEED, KINDS.index(kind)])
    _, output, batch = traced(b.stacked_product, *operands(kind, rng))
    others = {k: x * (1 + 1e-9 * rng.normal(size=x.shape)) for k, x in batch.items()}
    program, truth = Program([output]), arb_oracle.evaluate(output, batch, 4000)
    assert is_finite(truth).all()
    assert not misses(rung, on_rung(rung, program, batch), truth).any()
    wide = on_rung(rung, program, batch, others)
    for corner in (others, {"x0": batch["x0"], "x1": others["x1"]}):
        assert not misses(rung, wide, arb_oracle.evaluate(output, corner, 4000)).any()


def test_blas_keeps_to_the_bound_that_is_assumed_of_it():
    """A fast algorithm such as Strassen's would spoil the small rows and columns."""
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=(300, 1024)) * 2.0 ** rng.integers(-300, 300, (300, 1))
    y = rng.normal(size=(1024, 300)) * 2.0 ** rng.integers(-300, 300, 300)
    product = x @ y
    for row, column in rng.integers(300, size=(12, 2)):
        terms = [Fraction(p) * Fraction(q) for p, q in zip(x[row], y[:, column], strict=True)]
        error = abs(Fraction(product[row, column]) - sum(terms))
        assert error <= Fraction(summing_error(1024)) * sum(map(abs, terms)) / 4


def test_normwise_balls_enclose_random_graphs(all_large):
    checked = 0
    for number in range(80):
        _, output, batch = traced(random_function(number), *inputs(number, 4, extreme=0.1))
        truth = arb_oracle.evaluate(output, batch, 900)
        found = on_rung(NORMWISE, Program([output]), batch)
        assert not misses(NORMWISE, found, truth).any(), number
        checked += (is_finite(truth) & (np.abs(found.parts[2]) < 1e-6)).sum()
    assert checked > 400


def attention(q, k, v, causal=False):
    scores = formulas.matmul(q, b.moveaxis(k, -1, -2)) / 2
    if causal:
        scores = b.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    return formulas.matmul(along("softmax", scores), v)


def by_weights(q, k, v):
    """Causal attention with no infinity in it, which Arb can differentiate."""
    weights = b.exp(formulas.matmul(q, b.moveaxis(k, -1, -2)) / 2) * np.tri(3)
    return formulas.matmul(weights / along("sum", weights), v)


def holds(exact, truth):
    known = (exact.state == KNOWN) & is_finite(truth)
    with arb_oracle.precision(2000):
        gaps = arb_oracle.each(lambda x, near: abs(x - near), truth, exact.near)
        slack = exact.radius + np.abs(exact.offset) * FLOAT64.ulp(exact.near) + 1e-100
        return known.all() and not arb_oracle.each(lambda x, y: x > y, gaps, slack).any()


@pytest.mark.parametrize("scale", [1, 30, 1e-4])
@pytest.mark.parametrize("fmt", [BFLOAT16, FLOAT32, FLOAT64], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients_are_enclosed(all_large, fmt, scale, causal):
    rng = np.random.default_rng(SEED)
    arrays = fmt.round(rng.normal(size=(3, 1, 3, 2)) * scale)
    nodes, output, batch = traced(lambda *x: attention(*x, causal), *arrays)
    assert "matmul" in {node.op for node in toposort([output])}
    same = traced(by_weights, *arrays)[1] if causal else output
    cotangent = fmt.round(rng.normal(size=(1, 3, 2)))
    (value,) = large.enclose(Program([output]), batch, Goal(fmt)).outputs
    assert holds(value, arb_oracle.evaluate(same, batch, 900))
    assert (value.radius < fmt.ulp(np.abs(value.near).max())).all()
    program = Program(exact_gradients(nodes, [output]), kinks=True)
    found = large.enclose(program, {**batch, cotangent_name(0): cotangent}, Goal(fmt)).outputs
    for name, exact in zip(batch, found, strict=True):
        assert holds(exact, arb_oracle.slopes(same, batch, name, cotangent, 1500)), name


def test_states_of_a_large_product(all_large):
    def product(x, y):
        return formulas.matmul(b.log(x), y)

    x, y = [[[1, 2], [-1, 2], [0, 2], [1e30, 1e30]]], [[[1, 3e38], [1, 3e38]]]
    _, output, batch = traced(product, x, y)
    (found,) = large.enclose(Program([output]), batch, Goal(FLOAT32)).outputs
    assert found.state[0, [0, 1, 3]].tolist() == [
        [KNOWN, KNOWN],
        [UNDEFINED, UNDEFINED],
        [KNOWN, BEYOND_RANGE],
    ]
    assert found.near[0, 2].tolist() == [-np.inf, -np.inf]


def test_a_tie_leaves_only_the_gradients_that_depend_on_it_undefined(all_large):
    x, w = [[[1, -1], [2, 1]]], [[[3, 1], [3, -1]]]  # the first row's first product is 0
    nodes, output, batch = traced(lambda x, w: b.maximum(formulas.matmul(x, w), 0), x, w)
    program = Program(exact_gradients(nodes, [output]), kinks=True)
    batch[cotangent_name(0)] = np.ones((1, 2, 2))
    of_x, of_w = large.enclose(program, batch, Goal(BFLOAT16)).outputs
    assert of_x.state[0].tolist() == [[UNDEFINED, UNDEFINED], [KNOWN, KNOWN]]
    assert of_w.state[0].tolist() == [[UNDEFINED, KNOWN], [UNDEFINED, KNOWN]]
    assert (of_x.near[0, 1].tolist(), of_w.near[0, :, 1].tolist()) == ([4, 2], [3, 0])


def test_a_large_unstable_sort_is_undefined_only_where_its_used_ranks_tie(all_large):
    def two_largest(x):
        return sorting.sort(x, stable=False, descending=True, ranks=slice(2))[1]

    _, output, batch = traced(two_largest, [[[1, 1, 5, 3], [3, 1, 5, 3]]])
    (found,) = large.enclose(Program([output]), batch, Goal(FLOAT32)).outputs
    assert found.near[0, 0].tolist() == [2, 3]
    assert found.state[0].tolist() == [[KNOWN, KNOWN], [UNDEFINED, UNDEFINED]]


@st.composite
def contractions(draw):
    sizes = {name: draw(st.integers(1, 3)) for name in "abcde"}
    terms = draw(st.lists(st.text("abcde", max_size=4), min_size=2, max_size=3))
    used = sorted(set("".join(terms)))
    result = "".join(draw(st.permutations(used))[: draw(st.integers(0, len(used)))])
    shapes = []
    for term in terms:
        broadcast = draw(st.sets(st.sampled_from("abcde"), max_size=1))
        shapes.append([1 if name in broadcast else sizes[name] for name in term])
    return f"{','.join(terms)}->{result}", shapes


@settings(max_examples=120, derandomize=True, deadline=None)
@given(contractions())
def test_a_contraction_by_products_and_its_gradient_are_numpys(case):
    (subscripts, shapes), rng = case, np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape).astype(float) for shape in shapes]
    expected = np.einsum(subscripts, *arrays)
    weights, change = rng.integers(-9, 9, expected.shape), rng.integers(-9, 9, shapes[0])
    with pytest.MonkeyPatch.context() as patch:
        lower_the_limits(patch)
        batch = (x[None] for x in arrays)
        nodes, output, batch = traced(lambda *x: formulas.einsum(subscripts, *x), *batch)
        slopes = differentiate([output], [constant(weights, float)], [nodes["x0"]], AUTOGRAD)
        value, slope = emulate([output, *slopes], batch)
    np.testing.assert_array_equal(value[0], expected)
    assert (slope[0] * change).sum() == (np.einsum(subscripts, change, *arrays[1:]) * weights).sum()


MOVES = [
    lambda x: x.transpose(2, 0, 1),
    lambda x: np.broadcast_to(x[:, None], (2, 5, 3, 4)),
    lambda x: x[::-1, 1:, ::2],
    lambda x: x.reshape(6, 4).T,
    lambda x: x[..., [0, 0, 3]],
    lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, 2),
]


@pytest.mark.parametrize("move", MOVES)
def test_a_large_move_and_its_gradient_are_numpys(all_large, move):
    places = np.arange(24).reshape(2, 3, 4)
    weights = np.random.default_rng(0).normal(size=move(places).shape)
    nodes, output, batch = traced(lambda x: b.rearrange(move, x) + b.rearrange(move, x), [places])
    slopes = differentiate([output], [constant(weights)], [*nodes.values()], AUTOGRAD)
    value, slope = emulate([output, *slopes], batch)
    np.testing.assert_array_equal(value[0], 2 * move(places))
    expected = np.bincount(move(places).ravel(), 2 * weights.ravel(), 24)
    np.testing.assert_allclose(slope.ravel(), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_give_the_same_results_and_never_the_whole_scores(all_large, monkeypatch, causal):
    rng = np.random.default_rng(0)
    nodes, output, batch = traced(
        lambda *x: attention(*x, causal), *rng.normal(size=(3, 1, 2, 19, 2))
    )
    seed = constant(rng.normal(size=output.shape))
    outputs = [output, *differentiate([output], [seed], [*nodes.values()], AUTOGRAD)]
    expected = emulate(outputs, batch)
    monkeypatch.setattr("stablab.graph.blocks._BLOCK", 100)
    monkeypatch.setattr("stablab.graph.blocks._FEWEST_ROWS", 1)
    blocked, first = in_blocks(outputs)
    assert max(x.size for x in toposort(blocked) if x.op != "const") < 100
    assert Schedule.of(blocked, first).peak_size < 0.6 * Schedule.of(outputs).peak_size
    exact = large.enclose(Program(outputs), batch, Goal(FLOAT32)).outputs
    for found in (emulate(outputs, batch), [x.near for x in exact]):
        np.testing.assert_allclose(found, expected, atol=1e-13)


AFTER_AN_OUTER_PRODUCT = [
    lambda z: b.total(z, 0),
    lambda z: b.total(z),
    lambda z: b.reduce("max", z, 0),
    lambda z: b.total(z * b.moveaxis(z, 0, 1), 1),
    lambda z: b.total(b.square(z - b.total(z, 0)), 1),
    lambda z: b.total(along("softmax", z, 0) * along("cumsum", z, 1), 1),
    lambda z: b.total(formulas.matmul(z, b.moveaxis(z, 0, 1)), 1),
    lambda z: b.total(b.reshape(z, (3, 3, 9)), (0, 2)),
    lambda z: b.gather(z, along("argmax", z, 1), 1),
    lambda z: b.gather(z, along("argmax", b.total(z, 1, keepdims=True), 0), 0),
]


@pytest.mark.parametrize("rest", AFTER_AN_OUTER_PRODUCT)
def test_blocks_keep_the_value_whatever_follows(all_large, monkeypatch, rest):
    arrays = np.random.default_rng(0).normal(size=(2, 1, 9))
    _, output, batch = traced(lambda x, y: rest(b.expand_dims(x, 1) * y), *arrays)
    expected = emulate([output], batch)
    monkeypatch.setattr("stablab.graph.blocks._BLOCK", 20)
    monkeypatch.setattr("stablab.graph.blocks._FEWEST_ROWS", 1)
    assert in_blocks([output])[1]
    np.testing.assert_allclose(emulate([output], batch), expected, atol=1e-13)


def test_large_graphs_link_the_same_elements(monkeypatch):
    def labels(number):
        nodes, output, _ = traced(random_function(number), *inputs(number, 1, extreme=0))
        own, (result,) = groups(nodes, [output])
        return [x.tolist() for x in (*own.values(), result)]

    expected = [labels(number) for number in range(60)]
    lower_the_limits(monkeypatch)
    assert [labels(number) for number in range(60)] == expected


def test_a_cone_computes_its_element(all_large):
    rng = np.random.default_rng(SEED)
    cases = [traced(random_function(n), *inputs(n, 1, extreme=0)) for n in range(60)]
    cases.append(traced(lambda *x: attention(*x, True), *rng.normal(size=(3, 1, 2, 4, 3))))
    for nodes, output, batch in cases:
        seed = constant(rng.normal(size=output.shape))
        slopes = differentiate([output], [seed], [*nodes.values()], AUTOGRAD) * output.is_float
        for node in (output, *slopes):
            element = int(rng.integers(node.size))
            part = cone(node, element, 10**6)
            (found,) = emulate([part.output], part.inputs_from(batch))
            np.testing.assert_allclose(found.item(), emulate([node], batch)[0].flat[element], 1e-9)


def test_a_cone_has_only_what_its_element_needs():
    _, output, batch = traced(formulas.matmul, np.ones((1, 300, 200)), np.ones((1, 200, 100)))
    parts = cone(output, 7, 1000).inputs_from(batch)
    assert [x.shape for x in parts.values()] in (
        [(1, 1, 200), (1, 200, 1)],
        [(1, 200, 1), (1, 1, 200)],
    )
    assert cone(output, 7, 100) is None


def test_mpmath_confirms_an_element_and_refuses_a_wrong_one():
    x = FLOAT32.round(np.random.default_rng(0).normal(size=(2, 1, 64, 64)))
    _, output, batch = traced(formulas.matmul, *x)
    (whole,) = large.enclose(Program([output]), batch, Goal(FLOAT32)).outputs
    known = whole.map(lambda part: part.ravel()[65:66])
    exact = sum(Fraction(p) * Fraction(q) for p, q in zip(x[0, 0, 1], x[1, 0, :, 1], strict=True))
    (text,) = confirmed(output, batch, 65, known, FLOAT32, 1000).texts()
    assert abs(Fraction(text) / exact - 1) < 1e-20
    known.near = known.near + 1e-9
    with pytest.raises(RuntimeError, match="disagree"):
        confirmed(output, batch, 65, known, FLOAT32, 1000)


def test_only_the_digits_within_the_radius_are_printed():
    near, radius = np.array([1.23456789, 3e-13, -2.5, np.nan]), np.array([2e-5, 1e-11, 0, 0])
    states = np.array([KNOWN, KNOWN, KNOWN, UNRESOLVED])
    texts = with_decimals(Exact(near, np.zeros(4), states, radius=radius), FLOAT32).texts()
    assert texts == ["1.2346e+0", "0e-10", "-2.500000000000000000000e+0", "unresolved"]
