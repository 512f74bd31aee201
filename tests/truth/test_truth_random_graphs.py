"""Seeded random graphs against Arb, rich in what the rewrites look for."""

import arb_oracle
import numpy as np
import pytest
from truth_checks import (
    RUNGS,
    SEED,
    gradients,
    is_finite,
    misses,
    on_rung,
    rung_name,
    traced,
    values,
    whole_range,
    wrong,
)

from stablab.formats import FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph.node import along, apply, as_number, constant
from stablab.graph.patterns import as_graph
from stablab.graph.primitives import PRIMITIVES, SPECIAL, Form
from stablab.graph.rules import IDENTITIES
from stablab.truth.exact import UNRESOLVED
from stablab.truth.program import Program

MAPS = [
    op
    for op, p in PRIMITIVES.items()
    if p.form is Form.MAP and op not in ("polygamma", "where", "detach", "given", *SPECIAL)
]
LANES = [op for op, p in PRIMITIVES.items() if p.form in (Form.REDUCE, Form.LANE) and op != "pivot"]
SHAPES = (2, 2), (2,)


def random_function(number):
    def function(x, y):
        rng = np.random.default_rng([SEED, number])
        nodes = [x, y]

        def one(options):
            return options[rng.integers(len(options))]

        def operand():
            return one(nodes) if rng.random() < 0.85 else constant(one([0.0, 1.0, -1.0, 2.0, 0.3]))

        def rule(a):
            bound = {"a": a, "b": operand(), "c": constant(0.3), "axis": -one([1, a.ndim])}
            bound["m"] = along("max", one([a, x]), bound["axis"])
            return as_number(as_graph(one(IDENTITIES).pattern, bound))

        def elementwise(a):
            op = one(MAPS)
            return apply(op, a, *(operand() for _ in range(PRIMITIVES[op].arity - 1)))

        steps = [
            *[rule, elementwise] * 2,
            lambda a: apply(one(["add", "sub", "mul", "div"]), operand(), a),
            lambda a: b.where(operand() < operand(), *[a, operand()][:: one([1, -1])]),
            lambda a: along(one(LANES), a, rng.integers(a.ndim)),
            lambda a: b.reduce(one(["sum", "max", "logsumexp"]), b.exp(a) + x, one([0, 1])),
            lambda a: b.rearrange(
                one([np.transpose, np.flip, lambda v: np.broadcast_to(v, (2, 2))]), a
            ),
        ]
        nodes.append(x)
        for _ in range(rng.integers(2, 6)):
            nodes.append(one(steps)(nodes[-1]))
        return nodes[-1]

    return function


def inputs(number, count, extreme):
    rng = np.random.default_rng([SEED, 1, number])
    arrays = []
    for shape in SHAPES:
        x = rng.normal(0.5, 1, (count, *shape)) * 10.0 ** rng.integers(-2, 2, (count, *shape))
        far = whole_range(FLOAT32, x.size, rng).reshape(x.shape)
        arrays.append(np.where(rng.random(x.shape) < extreme, far, FLOAT32.round(x)))
    return arrays


def check_values(number):
    """Returns how many values Arb could check, and how many of them stayed unresolved."""
    function, arrays = random_function(number), inputs(number, 5, extreme=0.15)
    _, output, batch = traced(function, *arrays)
    truth = arb_oracle.evaluate(output, batch, 900)
    for rewrite in (False, True):
        program = Program([output], rewrite=rewrite)
        for rung in RUNGS[:-1]:
            missed = misses(rung, on_rung(rung, program, batch), truth)
            assert not missed.any(), (number, rung_name(rung), rewrite)
    exact = values(function, *arrays, max_bits=512)
    assert not wrong(exact, truth, FLOAT32).any(), number
    return is_finite(truth).sum(), (is_finite(truth) & (exact.state == UNRESOLVED)).sum()


def check_gradients(number):
    function, arrays = random_function(number), inputs(number, 2, extreme=0)
    _, output, batch = traced(function, *arrays)
    cotangent = np.random.default_rng(number).normal(size=(2, *output.shape))
    checked = unresolved = 0
    found = gradients(function, *arrays, fmt=FLOAT64, cotangent=cotangent, max_bits=1280)
    for name, exact in zip(batch, found, strict=True):
        truth = arb_oracle.slopes(output, batch, name, cotangent, 600)
        assert not wrong(exact, truth).any(), (number, name)
        checked += is_finite(truth).sum()
        unresolved += (is_finite(truth) & (exact.state == UNRESOLVED)).sum()
    return checked, unresolved


@pytest.mark.parametrize("check", [check_values, check_gradients])
def test_random_graphs(check):
    checked, unresolved = np.sum([check(number) for number in range(80)], axis=0)
    assert checked > 400
    assert unresolved < 0.05 * checked
