"""The rarer special functions, which only the mpmath rung has, against Arb."""

import itertools
from functools import partial

import arb_oracle
import numpy as np
import pytest
from truth_checks import (
    FAST_RUNGS,
    SEED,
    gradients,
    is_finite,
    misses,
    on_rung,
    traced,
    values,
    wrong,
)

from stablab.formats import FLOAT32, FLOAT64
from stablab.graph import build as b
from stablab.graph.emulate import emulate
from stablab.graph.node import apply
from stablab.graph.primitives import SPECIAL
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED
from stablab.truth.multiprecision.rung import MpIntervals
from stablab.truth.program import Program

ORDERS = {"besselj": (0, 3), "bessely": (0, 1), "besselke": (0, 1), "airy": (0, 1)}
CASES = {op: partial(apply, op) for op in SPECIAL if op not in (*ORDERS, "unknown")}
CASES |= {f"{op} {n}": partial(apply, op, order=n) for op in ORDERS for n in ORDERS[op]}
each_case = pytest.mark.parametrize("name", CASES)

EXTREMES = [5e-324, 1e-30, 1, 1e22, FLOAT64.max]
ZEROS = [0.3725074107813666, 0.6165054856207162, 0.8935769662791675, 2.404825557695773]
RUNG = MpIntervals(96)


def drawn(name, count, stream):
    """Arguments from 1e-3 to 1e3, mostly inside the domain, and often near each other."""
    op = name.split()[0]
    rng = np.random.default_rng([SEED, stream, *name.encode()])
    arrays = 10 ** rng.uniform(-3, 3, (SPECIAL[op].arity, count))
    arrays[-1, ::3] = arrays[0, ::3] * rng.uniform(0.8, 1.3, len(arrays[0, ::3]))
    if op.startswith("betainc"):
        arrays[2] = 1 / (1 + arrays[1] / arrays[0] * np.exp(rng.normal(size=count)))
    if op.startswith("zeta"):
        arrays[0] = 1 + arrays[0] / 10
    if op in ("besselj", "airy", "si", "fresnels", "fresnelc", "dawsn"):
        arrays[0, ::2] *= -1
    return arrays


def is_slope(name):
    return name.endswith("_slope")


@each_case
def test_points_are_enclosed_and_resolved(name):
    arrays = drawn(name, 4 if is_slope(name) else 9, 0)
    if len(arrays) == 1:
        arrays = np.append(arrays, [*EXTREMES, *ZEROS, -1e22, -2.338107410459767])[None]
    _, output, batch = traced(CASES[name], *arrays)
    truth = arb_oracle.evaluate(output, batch, 1200 if len(arrays) == 1 else 600)
    assert is_finite(truth).mean() > 0.6
    for rung in (*FAST_RUNGS, RUNG):
        assert not misses(rung, on_rung(rung, Program([output]), batch), truth).any()
    exact = values(CASES[name], *arrays, fmt=FLOAT64)
    assert not (exact.state == UNRESOLVED).any()
    assert not wrong(exact, truth).any()


@each_case
def test_intervals_are_enclosed(name):
    first = drawn(name, 3 if is_slope(name) else 6, 1)
    rng = np.random.default_rng([SEED, 2, *name.encode()])
    last = first * (1 - 10 ** rng.uniform(-9, -3 if is_slope(name) else 0, first.shape) / 2)
    if len(first) == 1:  # around the first extremum of each that has one
        first, last = np.append(first, [0.5, 0.1, 2.5])[None], np.append(last, [2.5, 0.2, 5])[None]
    _, output, batch = traced(CASES[name], *first)
    found = on_rung(RUNG, Program([output]), batch, dict(zip(batch, last, strict=True)))
    shares = [(0.3,) * len(first), *itertools.product((0, 1), repeat=len(first))]
    for share in np.array(shares)[:, :, None]:
        inner = np.clip(first + share * (last - first), *np.sort([first, last], 0))
        truth = arb_oracle.evaluate(output, dict(zip(batch, inner, strict=True)), 300)
        assert is_finite(truth).any()
        assert not misses(RUNG, found, truth).any()


@pytest.mark.parametrize("name", [name for name in CASES if not is_slope(name)])
def test_gradients_match_difference_quotients_and_kernels_match_values(name):
    arrays = [[2.5, 1.25], [0.75, 3.5], [0.375, 0.9]][: SPECIAL[name.split()[0]].arity]
    _, output, batch = traced(CASES[name], *arrays)
    found = gradients(CASES[name], *arrays, fmt=FLOAT64)
    for argument, exact in zip(batch, found if len(arrays) > 1 else [found], strict=True):
        truth = arb_oracle.slopes(output, batch, argument, np.ones(2), 400)
        assert is_finite(truth).all() and (exact.state == KNOWN).all()
        assert not wrong(exact, truth).any()
    np.testing.assert_allclose(*emulate([output], batch), values(CASES[name], *arrays).near, 1e-6)


@pytest.mark.parametrize("name", ["airy 0", "airy 1"])
@pytest.mark.parametrize("bits", [96, 512])
def test_airy_far_to_the_left(name, bits):
    _, output, batch = traced(CASES[name], [-150, -200, -650, -1e4, -1e22, -1e300])
    rung, truth = MpIntervals(bits), arb_oracle.evaluate(output, batch)
    assert is_finite(truth).all()
    found = on_rung(rung, Program([output]), batch)
    assert not misses(rung, found, truth).any()
    assert (rung.measure(found.parts, FLOAT64)[2] < 0.01)[:-1].all()


@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc", "zeta"])
def test_extreme_parameters_are_right_or_unresolved(name):
    pools = [[5e-324, 1.5, 1e300], [1e-300, 3, 1e300], [1e-300, 1 - 2.0**-53]]
    arrays = np.array(list(itertools.product(*pools[: SPECIAL[name].arity]))).T
    _, output, batch = traced(CASES[name], *arrays)
    exact = values(CASES[name], *arrays, max_bits=256)
    assert (exact.state == KNOWN).sum() >= 3
    assert not wrong(exact, arb_oracle.evaluate(output, batch, 200), FLOAT32).any()


@each_case
def test_a_tower_of_exponentials_ends(name):
    arity = SPECIAL[name.split()[0]].arity
    for sign in (1, -1):
        exact = values(lambda x, s=sign: CASES[name](*[b.exp(s * b.exp(x))] * arity), [1e10])
        assert exact.state[0] in (UNRESOLVED, UNDEFINED)


@pytest.mark.parametrize(
    ("name", "at", "state", "value"),
    [
        ("bessely 0", [0], INFINITE, -np.inf), ("besselke 1", [0], INFINITE, np.inf),
        ("exp1", [0], INFINITE, np.inf), ("exp1", [np.inf], KNOWN, 0),
        ("exp1", [-1], UNDEFINED, None), ("besselj 0", [0], KNOWN, 1),
        ("si", [-np.inf], KNOWN, -np.pi / 2), ("fresnelc", [np.inf], KNOWN, 0.5),
        ("spence", [0], KNOWN, np.pi**2 / 6), ("spence", [1], KNOWN, 0),
        ("gammainc", [2, 0], KNOWN, 0), ("gammaincc", [2, np.inf], KNOWN, 0),
        ("gammainc", [-1, 2], UNDEFINED, None), ("betainc", [2, 3, 1], KNOWN, 1),
        ("betainc", [2, 3, 1.5], UNDEFINED, None), ("zeta", [0.5, 1], UNDEFINED, None),
        ("zeta", [2, -0.5], UNRESOLVED, None),
    ],
)  # fmt: skip
def test_the_edges_of_domains(name, at, state, value):
    exact = values(CASES[name], *([x] for x in at), fmt=FLOAT64)
    assert exact.state[0] == state
    assert value is None or exact.near[0] == value


def test_a_second_derivative_for_a_parameter_is_unresolved():
    by_order, _ = gradients(CASES["gammainc_slope"], [2.5], [1.5], max_bits=128)
    assert by_order.state[0] == UNRESOLVED
