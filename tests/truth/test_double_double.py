"""The double-double rung against Arb: no enclosure may miss, and none may be needlessly wide."""

import zlib
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from flint import arb, ctx
from hypothesis import given, settings
from hypothesis import strategies as st

from stablab.formats import FLOAT64, FORMATS
from stablab.graph import build
from stablab.graph.node import argument
from stablab.truth.double_double import balls
from stablab.truth.double_double.error_free import two_sum
from stablab.truth.double_double.rung import DoubleDoubleBalls
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

RUNG = DoubleDoubleBalls()
F = {
    **RUNG.functions,
    **{f"polygamma {n}": partial(RUNG.functions["polygamma"], order=n) for n in range(5)},
}
COUNT = 150  # of each kind of operand


@pytest.fixture(autouse=True)
def _precise_and_quiet():
    before, ctx.prec = ctx.prec, 1400
    with np.errstate(all="ignore"):
        yield
    ctx.prec = before


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def points(*values):
    return RUNG.exact(np.array(values, float).ravel())


def joined(pieces):
    return tuple(np.concatenate(column) for column in zip(*pieces, strict=True))


def at(a, key):
    return tuple(part[key] for part in a)


def dress(rng, values, doublings=0, wide=True):
    """Balls near `values`: with and without tails, and with radii from nothing to vast."""
    hi, exponent = np.frexp(values)
    size = len(hi)
    depth = np.where(rng.random(size) < 0.7, 53, rng.integers(53, 450, size))
    lo = hi * rng.uniform(-1, 1, size) * 2.0**-depth * (rng.random(size) < 0.7)
    looseness = rng.choice([-450, -200, -106, -100, -80, -53, -30, -10, -2, 0, 3, 600], size)
    radius = rng.random(size) * 2.0**looseness * (rng.random(size) < 0.5 * wide)
    return balls.ball(*two_sum(hi, lo), radius, exponent.astype(np.int64) + doublings)


def operands(rng, wide=True):
    def signed(size):
        return size * rng.choice([-1, 1], COUNT)

    def tiny():
        return signed(2.0 ** rng.uniform(-70, 0, COUNT))

    plain = [
        rng.uniform(-1, 1, COUNT),
        rng.uniform(-8, 8, COUNT),
        rng.uniform(-80, 80, COUNT),
        rng.uniform(-1e4, 1e4, COUNT),
        signed(2.0 ** rng.uniform(-16, -10, COUNT)),
        signed(2.0 ** rng.uniform(-60, 60, COUNT)),
        signed(2.0 ** rng.uniform(-1074, 1023, COUNT)),
        rng.integers(-4, 5, COUNT) * 0.5,
        rng.integers(-2, 3, COUNT) + tiny(),
        rng.integers(-9, 9, COUNT) * np.log(2) / 8192 * (1 + tiny() ** 3),
        rng.integers(-99, 99, COUNT) * np.pi / 2,
    ]
    far = dress(rng, rng.uniform(-1, 1, COUNT), rng.integers(-5000, 5000, COUNT), wide)
    return joined([*(dress(rng, x, 0, wide) for x in plain), far])


def neighbours(rng, a):
    """Balls that nearly or wholly cancel `a`."""
    size = len(a[0])
    gap = a[0] * rng.normal(size=size) * 2.0 ** -rng.integers(45, 115, size)
    hi, lo = two_sum(a[0], a[1] + gap * (rng.random(size) < 0.8))
    return balls.ball(hi, lo, a[2] * rng.integers(0, 2, size), a[3])


def members(a, side):
    """The lower end (−1), centre (0) or upper end (1) of each ball, exactly."""
    columns = (part.tolist() for part in (a[0], a[1], a[2] * side if side else 0 * a[1], a[3]))
    return [(arb(h) + arb(t) + arb(r)) * arb((1, e)) for h, t, r, e in zip(*columns, strict=True)]


def assert_encloses(result, truths, *inputs):
    hi, lo, radius, _ = result
    assert (hi + lo == hi).all() and (radius >= 0).all()
    size = np.abs(hi) + radius
    assert ((size == 0) | (size == np.inf) | (size >= 0.499) & (size <= 1.001)).all()
    lows, highs = members(result, -1), members(result, 1)
    for n, (low, truth, high) in enumerate(zip(lows, truths, highs, strict=True)):
        assert truth.is_finite() or radius[n] == np.inf, [at(x, n) for x in inputs]
        assert not (truth < low or truth > high), [at(x, n) for x in (result, *inputs)]


def sharply(function, x):
    """With only as many bits as it takes to make Arb's own ball negligible."""
    for bits in (160, 480, 1400, 7000):
        with ctx.workprec(bits):
            value = function(x)
        if value.rel_accuracy_bits() >= 130:
            break
    return value


def good_bits(result):
    return -np.log2(result[2] / np.abs(result[0]))


BINARY = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": lambda x, y: x if x > y else y,
    "minimum": lambda x, y: x if x < y else y,
}
# The reference; the lower edge of the domain; and a range with the bits that it must keep.
UNARY = {
    "neg": (lambda x: -x, None, (1e-300, 1e300, 106)),
    "abs": (abs, None, (1e-300, 1e300, 106)),
    "square": (lambda x: x * x, None, (1e-300, 1e300, 106)),
    "sqrt": (arb.sqrt, 0, (1e-320, 1e300, 102)),
    "floor": (arb.floor, None, (1, 1e300, 106)),
    "exp": (arb.exp, None, (1e-320, 1e4, 87)),
    "expm1": (arb.expm1, None, (1e-320, 1e4, 76)),
    "log": (arb.log, 0, (1e-320, 1e300, 76)),
    "log1p": (arb.log1p, -1, (1e-320, 1e300, 76)),
    "sin": (arb.sin, None, (1e-320, 1e308, 88)),
    "cos": (arb.cos, None, (1e-320, 1e308, 88)),
    "atan": (arb.atan, None, (1e-320, 1e308, 88)),
    "erf": (arb.erf, None, (1e-320, 1e308, 84)),
    "erfc": (arb.erfc, None, (1e-320, 1e3, 80)),
    "ndtri": (lambda p: -(2 * p).erfcinv() * arb(2).sqrt(), 0, (1e-320, 0.49, 76)),
    "erfinv": (arb.erfinv, -1, (1e-320, 0.99, 65)),
    "i0e": (lambda x: abs(x).bessel_i(0, scaled=True), None, (1e-320, 1e308, 85)),
    "i1e": (lambda x: abs(x).bessel_i(1, scaled=True) * x.sgn(), None, (1e-320, 1e308, 85)),
    "lgamma": (arb.lgamma, 0, (1e-320, 1e308, 70)),
    "polygamma 0": (arb.digamma, 0, (1e-320, 1e308, 70)),
    "polygamma 1": (lambda x: arb(2).zeta(x), 0, (1e-320, 1e308, 80)),
    "polygamma 4": (lambda x: -24 * arb(5).zeta(x), 0, (1e-320, 1e308, 70)),
}


def pairs(name, wide=True):
    rng = seeded(name)
    a = at(operands(rng, wide), slice(None, None, 2))
    shuffled = at(a, rng.permutation(len(a[0])))
    near = neighbours(rng, a)
    flipped = balls.mul(near, points(rng.choice([-1, 1], len(a[0]))))
    return joined([a, a]), joined([shuffled, flipped])


@pytest.mark.parametrize("name", BINARY)
def test_arithmetic_encloses_every_corner(name):
    a, b = pairs(name)
    if name == "div":
        a, b = (at(x, ~RUNG.order(b, points(0))[1]) for x in (a, b))
    # Operations take shortcuts where a whole array has no tails, or no points.
    inexact, short = a[2] > 0, (a[1] == 0) & (b[1] == 0)
    for group in (inexact, short, ~(inexact | short)):
        x, y = at(a, group), at(b, group)
        result = F[name](x, y)
        for left, right in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            assert_encloses(result, map(BINARY[name], members(x, left), members(y, right)), x, y)


@pytest.mark.parametrize("name", UNARY)
def test_functions_enclose_both_ends_and_the_centre(name):
    reference, edge, _ = UNARY[name]
    a = operands(seeded(name))
    if edge is not None:
        a = joined([a, balls.neg(a)])
        below, equal, _ = RUNG.order(a, points(edge))
        a = at(a, ~(below | equal))
    if name in ("ndtri", "erfinv"):
        a = at(a, ~np.logical_or(*RUNG.order(a, points(1))[1:]))
    result = F[name](a)
    bounded = np.isfinite(result[2])
    assert bounded.mean() > 0.6
    a, result = at(a, bounded), at(result, bounded)
    for side in (-1, 0, 1):
        moved = (a[2] > 0) | (side == 0)
        x, found = at(a, moved), at(result, moved)
        assert_encloses(found, map(partial(sharply, reference), members(x, side)), x)


@pytest.mark.parametrize("name", UNARY)
def test_functions_keep_their_relative_accuracy(name):
    low, high, bits = UNARY[name][2]
    rng = seeded(name)
    sizes = np.exp(
        rng.uniform(np.log([low, max(low, 1e-6)]), np.log([high, min(high, 20)]), (2000, 2))
    )
    signs = rng.choice([-1, 1], sizes.shape) if UNARY[name][1] is None else 1
    assert good_bits(F[name](points(sizes * signs))).min() >= bits


def test_reduction_by_quarter_turns_at_the_top_of_every_binade():
    """The partial products are longest there, so a sum that is not quite exact shows."""
    tops = seeded("tops").uniform(0.97, 1, (4, 1024)) * 2.0 ** np.arange(1024)
    nearest_to_a_quarter_turn = 6381956970095103 * 2.0**797
    a = points(*tops.ravel(), 0.993832755848087 * 2**12, nearest_to_a_quarter_turn)
    result = F["cos"](a)
    assert_encloses(result, (sharply(arb.cos, x) for x in members(a, 0)), a)
    assert good_bits(result).min() > 80


def test_hull_holds_both_operands():
    a, b = pairs("hull")
    for x in (a, b):
        for side in (-1, 1):
            assert_encloses(RUNG.hull(a, b), members(x, side), a, b)


def test_order_never_denies_what_is_possible():
    a, b = pairs("order")
    for other in (b, points(0), points(-1)):
        answers = RUNG.order(a, other)
        other = tuple(np.broadcast_to(part, a[0].shape) for part in other)
        ends = [members(x, side) for x in (a, other) for side in (-1, 1)]
        for below, equal, above, a_low, a_high, b_low, b_high in zip(*answers, *ends, strict=True):
            assert below or a_low >= b_high
            assert equal or a_low > b_high or a_high < b_low
            assert above or a_high <= b_low


def test_order_of_points_is_exact():
    a, b = pairs("points", wide=False)
    a, b = (at(x, (a[2] == 0) & (b[2] == 0)) for x in (a, b))
    truths = [(x < y, x == y, x > y) for x, y in zip(members(a, 0), members(b, 0), strict=True)]
    assert np.array_equal(np.transpose(RUNG.order(a, b)), truths)


def test_exact_operations_are_not_padded():
    rng = seeded("exact")
    values = rng.normal(size=300) * 2.0 ** rng.integers(-1070, 1020, 300)
    x, three, one, zero = points(values), points(3), points(1), points(0)
    nudge = F["mul"](points(FLOAT64.ulp(values)), points(2.0**-100))
    for found, expected in [
        (F["sub"](x, x), zero),
        (F["div"](F["mul"](x, three), three), x),
        (F["div"](F["square"](x), x), x),
        (F["sqrt"](F["square"](x)), F["abs"](x)),
        (F["sub"](F["add"](x, nudge), x), nudge),
        (F["mul"](RUNG.anything(x), zero), zero),
        (F["maximum"](F["neg"](F["exp"](three)), zero), zero),
        (RUNG.hull(x, x), x),
        (F["exp"](zero), one),
        (F["log"](one), zero),
        *((F[name](zero), zero) for name in ("expm1", "log1p", "sqrt", "floor", "abs", "square")),
        *((F[name](zero), zero) for name in ("sin", "atan", "erf", "erfinv", "i1e")),
        *((F[name](zero), one) for name in ("cos", "erfc", "i0e")),
        (F["lgamma"](points(1, 2)), zero),
        (F["ndtri"](points(0.5)), zero),
    ]:
        below, equal, above = RUNG.order(found, expected)
        assert equal.all() and not (below | above).any()


def test_pi():
    assert_encloses(RUNG.pi(), [arb.pi()])
    assert good_bits(RUNG.pi()) > 104


def test_exponents_saturate_soundly():
    tiny, huge = F["exp"](points(-1e300, -6e10)), F["exp"](points(1e300, 6e10))
    for _ in range(70):
        tiny, huge = F["square"](tiny), F["square"](huge)
    near, _, width = RUNG.measure(tiny, FLOAT64)
    assert (near == 0).all() and (width > 0).all() and (width < 1e-100).all()
    assert RUNG.order(tiny, points(0))[2].all()
    assert np.isinf(huge[2]).all() and np.isinf(F["mul"](tiny, huge)[2]).all()


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_measure_agrees_with_fractions(fmt):
    rng = seeded(fmt.name)
    subnormals = dress(rng, rng.uniform(-1, 1, 300), rng.integers(-1080, -1015, 300))
    a = joined([at(operands(rng), slice(0, -COUNT, 5)), subnormals])
    a = at(a, (a[2] < 0.01) & (a[3] > -2000))
    for *ball, near, offset, width in zip(*a, *RUNG.measure(a, fmt), strict=True):
        hi, lo, radius = (Fraction(x) * Fraction(2) ** int(ball[3]) for x in ball[:3])
        assert near == float(hi + lo)
        rest = (hi + lo - Fraction(near)) / Fraction(float(fmt.ulp(near)))
        assert offset == pytest.approx(float(rest), abs=1e-12)
        ulps = 2 * radius / Fraction(float(fmt.ulp(float(abs(hi + lo) - radius))))
        assert ulps * Fraction(999, 1000) <= width <= max(ulps * Fraction(201, 100), 1e-100)
        assert (width == 0) == (radius == 0)


def test_keys_sort_points():
    a = operands(seeded("keys"), wide=False)
    a = at(a, (a[3] > -1000) | (a[3] < -1080))
    ranked = members(at(a, np.argsort(RUNG.keys(a))), 0)
    assert all(x <= y for x, y in pairwise(ranked))


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
STEPS = st.tuples(st.sampled_from(["add", "sub", "mul", "div"]), FLOATS.filter(bool))


@given(FLOATS, st.lists(STEPS, min_size=1, max_size=6))
@settings(derandomize=True, deadline=None, max_examples=150)
def test_a_chain_of_operations_encloses_its_exact_result(start, steps):
    found, truth = points(start), Fraction(start)
    with np.errstate(all="ignore"):
        for name, operand in steps:
            found = F[name](found, points(operand))
            truth = BINARY[name](truth, Fraction(operand))
    hi, lo, radius = (Fraction(part.item()) for part in found[:3])
    scale = Fraction(2) ** found[3].item() if hi or radius else 1
    assert abs(truth - (hi + lo) * scale) <= radius * scale


@pytest.mark.parametrize("spread", [1e-300, 30, 1e4, 1e300])
def test_float64_softmax_is_settled_without_mpmath(spread):
    rows = seeded("softmax").uniform(-spread, spread, (40, 5))
    x = argument("x", (5,), FLOAT64.dtype)
    program = Program([build.exp(x) / build.reduce("sum", build.exp(x))])
    found = enclose(program, {"x": rows}, Goal(FLOAT64))
    exact = found.outputs[0]
    assert (found.bits == RUNG.bits).all() and (exact.state == KNOWN).all()
    for row, nears, offsets in zip(rows.tolist(), exact.near.tolist(), exact.offset, strict=True):
        powers = [(arb(v) - max(row)).exp() for v in row]
        for power, near, offset in zip(powers, nears, offsets, strict=True):
            ulps = (power / sum(powers) - near) / float(FLOAT64.ulp(near))
            assert abs(ulps - float(offset)) < 0.01
