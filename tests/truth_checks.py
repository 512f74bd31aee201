"""Driving the truth from tests, and holding its answers against Arb's."""

import os

import numpy as np
from arb_oracle import balls, each, precision
from flint import arb
from mpmath import libmp

from stablab.formats import FLOAT32, FLOAT64, FORMATS
from stablab.graph.node import argument
from stablab.truth import enclosure
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNRESOLVED
from stablab.truth.interpreter import interpret
from stablab.truth.ladder import Goal, enclose, fast_rungs
from stablab.truth.limits import tested_arguments, true_gradients
from stablab.truth.multiprecision.rung import MpIntervals
from stablab.truth.program import Program, cotangent_name, exact_gradients

SEED = int(os.environ.get("STABLAB_TEST_SEED", "0"))  # another seed draws other cases
FAST_RUNGS = list({type(r): r for fmt in FORMATS.values() for r in fast_rungs(fmt)}.values())
RUNGS = [*FAST_RUNGS, MpIntervals(64), MpIntervals(128), MpIntervals(512)]


def rung_name(rung):
    return f"{type(rung).__name__}-{rung.bits}"


def traced(function, *arrays):
    """The inputs' nodes, the output's, and the batch, for arrays with the batch axis first."""
    batch = {f"x{n}": np.array(x, float) for n, x in enumerate(arrays)}
    inputs = {name: argument(name, x.shape[1:], float) for name, x in batch.items()}
    return inputs, function(*inputs.values()), batch


def values(function, *arrays, fmt=FLOAT32, rewrite=True, **goal):
    _, output, batch = traced(function, *arrays)
    return enclose(Program([output], rewrite=rewrite), batch, Goal(fmt, **goal)).outputs[0]


def gradients(function, *arrays, fmt=FLOAT32, cotangent=1.0, **goal):
    inputs, output, batch = traced(function, *arrays)
    program = Program(exact_gradients(inputs, [output]), kinks=True)
    seeds = np.broadcast_to(np.array(cotangent, float), (len(arrays[0]), *output.shape))
    found = true_gradients(
        lambda points, wanted: enclose(program, points, wanted),
        {**batch, cotangent_name(0): seeds},
        list(inputs),
        Goal(fmt, **goal),
        tested=tested_arguments([output]),
    )
    return found[0] if len(found) == 1 else found


def on_rung(rung, program, batch, other_ends=None, plain=False):
    """One rung's enclosures, batch axis first. Inputs reach to `other_ends` if given."""
    arithmetic = Arithmetic(rung)
    with np.errstate(all="ignore"):
        inputs = {name: arithmetic.exact(np.moveaxis(x, 0, -1)) for name, x in batch.items()}
        for name, x in (other_ends or {}).items():
            inputs[name] = arithmetic.hull(inputs[name], arithmetic.exact(np.moveaxis(x, 0, -1)))
    schedule = program.schedule(rung, plain)
    (output, *_), _ = interpret(schedule, arithmetic, inputs)
    count = len(next(iter(batch.values())))
    return output.spread(schedule.outputs[0].shape, count).map(lambda x: np.moveaxis(x, -1, 0))


def _from_mpmath(x):
    if not x[1]:
        return arb(libmp.to_float(x))
    return arb((int(-x[1] if x[0] else x[1]), int(x[2])))


def _ball_end(side):
    return lambda hi, lo, radius, n: (arb(hi) + arb(lo) + side * arb(radius)) * arb((1, int(n)))


def _normwise_end(side):
    return lambda mid, relative, more: arb(mid) + side * (arb(relative) * abs(mid) + arb(more))


_ENDS = {
    "FloatIntervals": lambda low, high: (balls(low), balls(high)),
    "NormwiseBalls": lambda *parts: [each(_normwise_end(side), *parts) for side in (-1, 1)],
    "DoubleDoubleBalls": lambda *parts: [each(_ball_end(side), *parts) for side in (-1, 1)],
    "MpIntervals": lambda x: [each(lambda ends, n=n: _from_mpmath(ends[n]), x) for n in (0, 1)],
}


def ends(rung, found):
    with precision(20_000):
        return _ENDS[type(rung).__name__](*found.parts)


def misses(rung, found, truth):
    """Where an enclosure certainly leaves out Arb's ball, or denies that it is a real number."""
    status = np.broadcast_to(found.statuses, truth.shape)
    outside = each(lambda low, high, x: x < low or x > high, *ends(rung, found), truth).astype(bool)
    denied = (status > enclosure.REAL) & (status != enclosure.DOUBTFUL)
    return is_finite(truth) & (denied | outside & (status <= enclosure.REAL))


def is_finite(truth):
    return each(arb.is_finite, truth).astype(bool)


def wrong(exact, truth, fmt=FLOAT64):
    """Where the ladder's answer is not Arb's, to a hundredth of an ulp."""

    def one(x, near, offset, ulp, state):
        if state == BEYOND_RANGE:
            return x * float(np.sign(near)) < fmt.max
        if state != KNOWN:
            return state != UNRESOLVED
        return abs((x - near) / ulp - offset) > 0.01

    with precision(2400):
        found = each(one, truth, exact.near, exact.offset, fmt.ulp(exact.near), exact.state)
    return is_finite(truth) & found.astype(bool)


def whole_range(fmt, count, rng, signed=True):
    """Evenly among the format's finite values."""
    last = int(fmt.ordinal(fmt.max))
    return fmt.at_ordinal(rng.integers(-last if signed else 0, last, count, endpoint=True))
