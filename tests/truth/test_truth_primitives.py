"""Every primitive, on every rung, against Arb."""

from functools import cache, partial

import arb_oracle
import numpy as np
import pytest
import scipy.special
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
from stablab.graph.emulate import emulate
from stablab.graph.node import along, apply
from stablab.graph.primitives import PRIMITIVES, Form
from stablab.graph.primitives import SPECIAL as RARER
from stablab.truth import enclosure, float_intervals
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED
from stablab.truth.program import Program

LANDMARKS = [0, 5e-324, 1e-300, 2.0**-80, 0.25 + 2.0**-54, 0.5, 1 - 2.0**-53, 1, 1 + 2.0**-52]
LANDMARKS += [1.4616321449683623, np.pi / 2, 2, 2.5, np.pi, 8, 26.6, 709.9, 1e22, FLOAT64.max]

CASES = {
    op: (partial(apply, op), primitive.arity)
    for op, primitive in PRIMITIVES.items()
    if primitive.form in (Form.MAP, Form.TEST) and op not in ("polygamma", *RARER)
}
CASES |= {
    f"polygamma {n}": (lambda x, n=n: apply("polygamma", x, order=n), 1) for n in (0, 1, 2, 5)
}
CASES |= {
    f"pow {p}": (lambda x, p=p: x**p, 1) for p in (0, 3, -2, 0.5, -1.5, 0.25, 0.3, 1025, 1e300)
}
CASES |= {
    op: (lambda x, y, op=op: apply(op, *[x < 0.5, y < x][: PRIMITIVES[op].arity]), 2)
    for op, primitive in PRIMITIVES.items()
    if primitive.form is Form.LOGIC
}
CASES |= {
    op: (lambda *xs, op=op: along(op, b.stack(xs)), 3)
    for op, primitive in PRIMITIVES.items()
    if primitive.form in (Form.REDUCE, Form.LANE) and op != "pivot"
}
CASES["gather"] = lambda *xs: b.gather(b.stack(xs), along("argsort", -b.stack(xs)) - 3, 0), 3
CASES["pi"] = lambda x: b.pi(x) * x, 1


def draws(rng, count):
    return np.concatenate([
        whole_range(FLOAT64, count, rng),
        whole_range(FLOAT32, count, rng),
        rng.uniform(-1, 1, count),
        rng.normal(size=count) * 10,
        rng.integers(-8, 9, count) / 2,
    ])  # fmt: skip


@cache
def at_points(name):
    function, arity = CASES[name]
    rng = np.random.default_rng([SEED, *name.encode()])
    pool = np.concatenate([LANDMARKS, np.negative(LANDMARKS), draws(rng, 5)])
    _, output, batch = traced(function, *(rng.permutation(pool) for _ in range(arity)))
    return output, batch, arb_oracle.evaluate(output, batch)


@cache
def over_intervals(name):
    """Ends from a few ulps to the whole range apart, and Arb's values at points between them."""
    function, arity = CASES[name]
    rng = np.random.default_rng([SEED, 1, *name.encode()])
    first = np.array([rng.permutation(draws(rng, 5)) for _ in range(arity)])
    nearby = first * (1 - 10 ** rng.uniform(-15, 0.5, first.shape) / 2)
    last = np.where(rng.random(first.shape) < 0.75, nearby, rng.permuted(first, axis=1))
    low, high = np.minimum(first, last), np.maximum(first, last)
    inner = [low / 2 + high / 2, *rng.choice([0, 1, -1, 1.4616321449683623, np.pi / 2], 2)]
    _, output, batch = traced(function, *first)
    truths = [
        arb_oracle.evaluate(output, dict(zip(batch, np.clip(x, low, high), strict=True)), 700)
        for x in [first, last, *inner]
    ]
    return output, batch, dict(zip(batch, last, strict=True)), truths


def culprits(batch, mask):
    return np.column_stack(list(batch.values()))[mask.reshape(len(mask), -1).any(axis=1)].tolist()


@pytest.mark.parametrize("name", CASES)
def test_every_rung_encloses_points(name):
    output, batch, truth = at_points(name)
    assert is_finite(truth).sum() >= 6
    program = Program([output], rewrite=False)
    for rung in RUNGS:
        missed = misses(rung, on_rung(rung, program, batch), truth)
        assert not culprits(batch, missed), rung_name(rung)


@pytest.mark.parametrize("name", CASES)
def test_every_rung_encloses_intervals(name):
    output, batch, other_ends, truths = over_intervals(name)
    program = Program([output], rewrite=False)
    for rung in RUNGS[:-1]:
        found = on_rung(rung, program, batch, other_ends)
        for truth in truths:
            assert not culprits(batch, misses(rung, found, truth)), rung_name(rung)


@pytest.mark.parametrize("name", [name for name in CASES if name.split()[0] in RUNGS[-1].functions])
def test_arguments_as_long_as_the_precision(name):
    function, arity = CASES[name]
    rng = np.random.default_rng([SEED, 3, *name.encode()])
    heads = np.concatenate([[0, 0.25, 0.5, 1, -1, 2], rng.uniform(0, 40, 4), draws(rng, 1)])
    tails = rng.normal(size=len(heads)) * 2.0 ** -rng.integers(1, 500, len(heads))
    _, output, batch = traced(lambda x, y: function(*[x + y / 3, y / 7 - x][:arity]), heads, tails)
    truth, program = arb_oracle.evaluate(output, batch, 1400), Program([output], rewrite=False)
    for rung in RUNGS:
        missed = misses(rung, on_rung(rung, program, batch), truth)
        assert not culprits(batch, missed), rung_name(rung)


@pytest.mark.parametrize("name", CASES)
def test_the_ladder_resolves_every_point(name):
    _, batch, truth = at_points(name)
    exact = values(CASES[name][0], *batch.values(), fmt=FLOAT64)
    assert not culprits(batch, exact.state == UNRESOLVED)
    assert not culprits(batch, wrong(exact, truth))


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_agrees_on_values_domains_and_infinities(name):
    function, arity = CASES[name]
    pool = [-np.inf, -2.25, -0.375, 0.125, 0.75, 3.5, np.inf]
    arrays = [x.ravel() for x in np.meshgrid(*[pool] * arity)]
    if arity > 1 or name.startswith(("pow", "polygamma", "lgamma")):
        # Conventions such as atan2(inf, inf) and lgamma(-inf) are not limits.
        keep = np.isinf(arrays).sum(axis=0) <= (arity > 1)
        arrays = [x[keep] for x in arrays]
    _, output, batch = traced(function, *arrays)
    (computed,) = emulate([b.as_number(output)], batch)
    exact = values(function, *arrays, fmt=FLOAT64)
    agree = np.isclose(exact.near, computed, rtol=1e-12, atol=0, equal_nan=True)
    if name == "pow":  # a negative base has a power only at whole exponents
        agree |= (arrays[0] == -np.inf) & (exact.state == UNDEFINED)
    assert not culprits(batch, ~agree)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"detach", "given", "pow 1e+300"}))
def test_gradients_match_difference_quotients(name):
    function, arity = CASES[name]
    rng = np.random.default_rng([SEED, 2, *name.encode()])
    pool = np.concatenate([rng.uniform(0, 1, 3), rng.uniform(1, 9, 3), -rng.uniform(0, 2, 2)])
    arrays = [rng.permutation(pool) for _ in range(arity)]
    _, output, batch = traced(function, *arrays)
    output = b.as_number(output)
    cotangent = rng.normal(size=(len(pool), *output.shape))
    found = gradients(function, *arrays, fmt=FLOAT64, cotangent=cotangent)
    for argument, exact in zip(batch, found if arity > 1 else [found], strict=True):
        truth = arb_oracle.slopes(output, batch, argument, cotangent, 600)
        assert is_finite(truth).any()
        assert (exact.state[is_finite(truth)] != UNRESOLVED).all()
        assert not culprits(batch, wrong(exact, truth))


def test_the_check_notices_a_miss():
    output, batch, truth = at_points("exp")
    planted = Program([output * (1 + 2.0**-40)])
    assert all(misses(rung, on_rung(rung, planted, batch), truth).any() for rung in RUNGS)
    assert wrong(
        values(lambda x: b.exp(x) * (1 + 2.0**-52), *batch.values(), fmt=FLOAT64), truth
    ).any()


@pytest.mark.parametrize("rung", RUNGS, ids=rung_name)
@pytest.mark.parametrize(
    ("op", "outside"),
    [
        ("sqrt", [-5e-324, -1]), ("log", [-5e-324]), ("log2", [-1]), ("log1p", [-1 - 2.0**-52]),
        ("asin", [1 + 2.0**-52, -2]), ("acos", [-1 - 2.0**-52, 2]), ("acosh", [1 - 2.0**-53, -3]),
        ("atanh", [1 + 2.0**-52]), ("ndtri", [-5e-324, 1.5]), ("erfinv", [1 + 2.0**-52]),
    ],
)  # fmt: skip
def test_no_rung_gives_a_number_outside_a_domain(rung, op, outside):
    _, output, batch = traced(lambda x: apply(op, x), outside)
    assert np.all(on_rung(rung, Program([output]), batch).statuses >= enclosure.DOUBTFUL)


@pytest.mark.parametrize(
    ("op", "at", "limit"),
    [
        ("log", 0, -np.inf), ("log10", 0, -np.inf), ("log1p", -1, -np.inf), ("atanh", 1, np.inf),
        ("ndtri", 0, -np.inf), ("erfinv", 1, np.inf), ("lgamma", 0, np.inf), ("lgamma", -3, np.inf),
    ],
)  # fmt: skip
def test_poles_are_signed_infinities(op, at, limit):
    exact = values(lambda x: apply(op, x), [at])
    assert (exact.state[0], exact.near[0]) == (INFINITE, limit)


def test_a_polygamma_of_high_order_reflects_exactly():
    _, output, batch = traced(lambda x: apply("polygamma", x, order=24), [-0.3, -7.6])
    rung = RUNGS[-1]
    truth = arb_oracle.evaluate(output, batch)
    assert is_finite(truth).all()
    assert not misses(rung, on_rung(rung, Program([output]), batch), truth).any()


@pytest.mark.parametrize(("order", "x"), [(20, 1e16), (50, 5e6), (120, 400), (171, 64)])
def test_a_polygamma_whose_factors_leave_float64s_range(order, x):
    _, output, batch = traced(lambda x: apply("polygamma", x, order=order), [x])
    truth = arb_oracle.evaluate(output, batch, 400)
    assert is_finite(truth).all()
    unreflected = Program([apply("polygamma", *output.args, order=order, core=True)])
    for rung in RUNGS[:-1]:
        assert not misses(rung, on_rung(rung, unreflected, batch), truth).any()


@pytest.mark.parametrize("op", ["logsumexp", "max", "sum"])
def test_an_infinity_does_not_hide_an_undefined_neighbour(op):
    exact = values(lambda x: along(op, b.stack([-b.log(x), b.sqrt(x - 1)])), [0])
    assert exact.state == UNDEFINED


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (lambda x: apply("log2", x), [8, 2.0**-1074, 1, 2.0**1023], [3, -1074, 0, 1023]),
        (lambda x: apply("log10", x), [1, 1000, 1e22, 999], [0, 3, 22, 2]),
        (lambda x: apply("exp2", x), [0, 3, 40], [1, 8, 2.0**40]),
        (lambda x: apply("cbrt", x), [27, -8, 0, 1e15], [3, -2, 0, 1e5]),
        (lambda x: apply("pow", 10.0, x), [0, 2, 15], [1, 100, 1e15]),
        (lambda x: x**0.25, [81, 1, 0], [3, 1, 0]),
        (lambda x: x / apply("pow", 10.0, b.floor(apply("log10", x))), [100, 3000], [1, 3]),
        (lambda x: apply("round", b.square(b.sqrt(x))), [2, 3], [2, 3]),
    ],
)
def test_representable_results_are_exact(function, inputs, expected):
    exact = values(lambda x: b.floor(function(x)), inputs, fmt=FLOAT64)
    assert (exact.state == KNOWN).all()
    assert exact.near.tolist() == expected


def _spread(low, high):
    """Magnitudes evenly in their exponent."""
    return lambda rng, n: np.exp(rng.uniform(np.log(low), np.log(high), n))


def _between(low, high):
    return lambda rng, n: rng.uniform(low, high, n)


ANY_SIZE = _spread(5e-324, 1e308)
ELEMENTARY, SPECIAL = float_intervals.ELEMENTARY, float_intervals.SPECIAL
ASSUMED = {
    "exp": (np.exp, ELEMENTARY, [_between(-745, 709), _spread(1e-20, 1)]),
    "expm1": (np.expm1, ELEMENTARY, [_between(-40, 709), _between(-1, 1), _spread(1e-300, 1)]),
    "log": (np.log, ELEMENTARY, [ANY_SIZE, _between(0.5, 2), _between(1 - 1e-9, 1 + 1e-9)]),
    "log1p": (np.log1p, ELEMENTARY, [ANY_SIZE, _between(-1, 1)]),
    **{
        op: (
            getattr(np, op),
            ELEMENTARY,
            [ANY_SIZE, lambda rng, n: rng.integers(1, 10**6, n) * np.pi / 2],
        )
        for op in ("sin", "cos")
    },
    "atan": (np.arctan, ELEMENTARY, [ANY_SIZE, _between(-4, 4)]),
    "tanh": (np.tanh, ELEMENTARY, [ANY_SIZE, _between(-20, 20)]),
    "erf": (scipy.special.erf, SPECIAL, [ANY_SIZE, _between(-6, 6)]),
    "erfc": (scipy.special.erfc, SPECIAL, [_between(-6, 6), _between(6, 28)]),
    "ndtri": (
        scipy.special.ndtri,
        SPECIAL,
        [_spread(5e-324, 1), _between(0, 1), _between(0.5, 0.5 + 1e-9)],
    ),
    "lgamma": (scipy.special.gammaln, SPECIAL, [_spread(1e-288, 1e305), _between(0, 15)]),
    "polygamma 0": (scipy.special.digamma, SPECIAL, [_spread(1e-288, 1e308), _between(0, 15)]),
    **{
        f"polygamma {n}": (
            partial(scipy.special.polygamma, n),
            SPECIAL,
            [_spread(1e-40, 1e60), _between(0, 15)],
        )
        for n in (1, 2, 5)
    },
    "polygamma 20": (partial(scipy.special.polygamma, 20), SPECIAL, [_spread(1e-12, 1e17)]),
}


@pytest.mark.parametrize("name", ASSUMED)
def test_libraries_keep_to_a_quarter_of_the_assumed_error(name):
    library, bound, families = ASSUMED[name]
    rng = np.random.default_rng(SEED)
    x = np.concatenate([draw(rng, 150) for draw in families])
    op, *order = name.split()
    _, output, batch = traced(partial(apply, op, **({"order": int(order[0])} if order else {})), x)
    truth = arb_oracle.evaluate(output, batch, 200)
    floor = 1.0 if name in ("lgamma", "polygamma 0") else 2.0**-900  # absolute near their zeros
    with arb_oracle.precision(200):
        errors = arb_oracle.each(
            lambda t, y: float((abs(t - y) / (abs(t) + floor)).upper()), truth, library(x)
        )
    assert errors.astype(float).max() <= bound / 4
