"""The speed of certified truth, beside a 50-digit mpmath loop, an Arb loop and bare NumPy.

    python benchmarks/truth_speed.py [--dtype float32 ...] [--range default ...] [--elements N]

Rates are points (rows, for the row workloads) per second of process CPU time.
"""

import argparse
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, product

import flint
import mpmath
import numpy as np

from stablab.formats import FORMATS
from stablab.graph import build as b
from stablab.graph.node import along, argument
from stablab.truth.exact import BEYOND_RANGE, KNOWN, UNRESOLVED
from stablab.truth.ladder import Goal, enclose
from stablab.truth.limits import true_gradients
from stablab.truth.program import Program, cotangent_name, exact_gradients

RANGES = ("moderate", "default", "full")
LOOP_ELEMENTS = 2048
MPMATH_DIGITS, ARB_BITS = 50, 169
REPEAT_BELOW = 0.2  # seconds; anything quicker is timed three times and the best is kept


@dataclass(frozen=True)
class Workload:
    """`value` and `gradient` take a library, a row and its cotangent, as lists of numbers.

    NumPy's "numbers" are whole columns, so one formula serves all three libraries.
    """

    length: int
    graph: Callable
    value: Callable
    gradient: Callable


class Arb:
    exp, log = flint.arb.exp, flint.arb.log


def softmax(lib, x, g=None):
    powers = [lib.exp(v) for v in x]
    total = sum(powers)
    return [v / total for v in powers]


def softmax_gradient(lib, x, g):
    weights = softmax(lib, x)
    mean = sum(map(operator.mul, weights, g))
    return [w * (c - mean) for w, c in zip(weights, g, strict=True)]


def softplus_gradient(lib, x, g):
    power = lib.exp(x[0])
    return [g[0] * power / (1 + power)]


def variance(lib, x, g):
    mean = sum(x) / len(x)
    return [sum(v * v for v in x) / len(x) - mean * mean]


def variance_gradient(lib, x, g):
    mean, factor = sum(x) / len(x), 2 * g[0] / len(x)
    return [factor * (v - mean) for v in x]


def cumprod(lib, x, g=None):
    return list(accumulate(x, operator.mul))


def cumprod_gradient(lib, x, g):
    later = [g[-1]]
    for v, c in zip(x[:0:-1], g[-2::-1], strict=True):
        later.append(c + v * later[-1])
    return [later[-1], *map(operator.mul, later[-2::-1], cumprod(lib, x[:-1]))]


WORKLOADS = {
    "softplus": Workload(
        1,
        lambda x: b.log(1 + b.exp(x)),
        lambda lib, x, g: [lib.log(1 + lib.exp(x[0]))],
        softplus_gradient,
    ),
    "softmax": Workload(
        16, lambda x: b.exp(x) / b.reduce("sum", b.exp(x)), softmax, softmax_gradient
    ),
    "variance": Workload(
        64,
        lambda x: b.reduce("sum", x * x) / 64 - (b.reduce("sum", x) / 64) ** 2,
        variance,
        variance_gradient,
    ),
    "cumprod": Workload(64, lambda x: along("cumprod", x), cumprod, cumprod_gradient),
}


def draw(rng, fmt, span, shape):
    """Moderate is uniform in ±100. Full is uniform over the format's values, so in magnitude.

    Default is ±1e4: half of the rows uniform, and half uniform over the format's values there.
    """
    if span == "moderate":
        return fmt.round(rng.uniform(-100, 100, shape))
    last = int(fmt.ordinal(fmt.round(1e4) if span == "default" else fmt.max))
    spread = fmt.at_ordinal(rng.integers(-last, last, shape, endpoint=True))
    if span == "full":
        return spread
    uniform = fmt.round(rng.uniform(-1e4, 1e4, shape))
    return np.where(rng.random((shape[0], 1)) < 0.5, spread, uniform)


def timed(work):
    best = np.inf
    for _ in range(3):
        start = time.process_time()
        result = work()
        best = min(best, time.process_time() - start)
        if best > REPEAT_BELOW:
            break
    return result, best


def truth_of(workload, fmt, gradient):
    """A function from a batch to its exact values, and the precision that each point needed."""
    x = argument("x", (workload.length,), fmt.dtype)
    y = workload.graph(x)
    program = Program(exact_gradients({"x": x}, [y]), kinks=True) if gradient else Program([y])

    def truth(rows, cotangents):
        passes = []

        def one_pass(batch, goal):
            passes.append(enclose(program, batch, goal))
            return passes[-1]

        if gradient:
            batch = {"x": rows, cotangent_name(0): cotangents.reshape(len(rows), *y.shape)}
            exact = true_gradients(one_pass, batch, ["x"], Goal(fmt))[0]
        else:
            exact = one_pass({"x": rows}, Goal(fmt)).outputs[0]
        return exact.map(lambda part: part.reshape(len(rows), -1)), passes[0].bits

    return truth, y.size


def loop(lib, number, formula, rows, cotangents):
    return [
        [
            float(v)
            for v in formula(lib, list(map(number, row)), weights and list(map(number, weights)))
        ]
        for row, weights in zip(rows, cotangents, strict=True)
    ]


def share_wrong(values, exact, fmt):
    """Points with an element that is off by more than an ulp, among those with a known truth."""
    with np.errstate(all="ignore"):
        off = (exact.state == KNOWN) & ~(np.abs(exact.error(values, fmt)) <= 1)
        off |= (exact.state == BEYOND_RANGE) & (fmt.round(values) != np.sign(exact.near) * np.inf)
    return off.any(axis=1).mean()


def measure(name, gradient, fmt, span, elements):
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    formula = workload.gradient if gradient else workload.value
    truth, outputs = truth_of(workload, fmt, gradient)
    count = max(elements // workload.length, 1)
    rows = draw(rng, fmt, span, (count, workload.length))
    cotangents = fmt.round(rng.normal(size=(count, outputs)))
    few = min(LOOP_ELEMENTS // workload.length, count)
    # A first look builds the tables, and keeps a case that needs mpmath from taking minutes.
    truth(rows[:2], cotangents[:2])
    _, first_look = timed(lambda: truth(rows[:few], cotangents[:few]))
    count = int(np.clip(few * elements / 2**19 / first_look, few, count))
    (exact, bits), seconds = timed(lambda: truth(rows[:count], cotangents[:count]))
    listed = rows[:few].tolist(), cotangents[:few].tolist() if gradient else [None] * few
    with mpmath.workdps(MPMATH_DIGITS):
        plain, mpmath_seconds = timed(lambda: loop(mpmath, mpmath.mpf, formula, *listed))
    with flint.ctx.workprec(ARB_BITS):
        _, arb_seconds = timed(lambda: loop(Arb, flint.arb, formula, *listed))
    columns = [list(np.ascontiguousarray(x.T)) for x in (rows, cotangents)]
    with np.errstate(all="ignore"):
        _, numpy_seconds = timed(lambda: formula(np, *columns))
    rate, slow, arb = count / seconds, few / mpmath_seconds, few / arb_seconds
    unresolved = (exact.state == UNRESOLVED).any(axis=1)
    shares = [rung & ~unresolved for rung in (bits == 53, bits == 106, bits > 106)]
    return [
        f"{name} gradient" if gradient else name,
        fmt.name,
        span,
        *map(short, (rate, slow, arb, len(rows) / numpy_seconds, rate / slow, rate / arb)),
        *(percent(share.mean()) for share in (*shares, unresolved)),
        percent(share_wrong(np.array(plain), exact[:few], fmt)),
    ]


def short(value):
    scale, suffix = next(x for x in ((1e6, "M"), (1e3, "k"), (1, "")) if value >= x[0] or not x[1])
    return f"{float(f'{value / scale:.3g}'):g}{suffix}"


def percent(share):
    return f"{100 * share:.3g}%"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dtype", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--range", nargs="+", choices=RANGES, default=RANGES)
    parser.add_argument("--elements", type=int, default=2**18, help="inputs for each case")
    options = parser.parse_args()
    headings = ["Work", "Format", "Range", "stablab", "mpmath", "Arb", "NumPy", "× mpmath", "× Arb"]
    headings += ["float64", "dbl-dbl", "mp rung", "open", "mp wrong"]
    widths = [17, *(8 for _ in headings[1:])]

    def show(cells):
        print("|", " | ".join(map(str.ljust, cells, widths)), "|", flush=True)

    show(headings)
    show(["-" * width for width in widths])
    for dtype, span, name, gradient in product(
        options.dtype, options.range, options.workload, (False, True)
    ):
        show(measure(name, gradient, FORMATS[dtype], span, options.elements))


if __name__ == "__main__":
    main()
