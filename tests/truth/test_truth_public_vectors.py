"""The IEEE 1788 interval vectors and NumPy's validation sets."""

import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import arb_oracle
import numpy as np
import pytest
from checks import ROOT
from flint import arb
from truth_checks import RUNGS, ends, on_rung, rung_name, traced, values

from stablab.formats import FORMATS
from stablab.graph import build as b
from stablab.graph.formulas import ceil
from stablab.graph.node import apply
from stablab.truth.enclosure import DOUBTFUL, REAL
from stablab.truth.exact import UNRESOLVED
from stablab.truth.program import Program

ITL = ROOT.parent / "shared/data/itf1788/libieeep1788_elem.itl"
VALIDATION_SETS = sorted(
    Path(np.__file__).parent.glob("_core/tests/data/umath-validation-set-*.csv")
)

SAME_NAME = "neg add sub mul div sqrt pow exp exp2 log log2 log10 sin cos tan asin acos atan atan2"
SAME_NAME += " sinh cosh tanh asinh acosh atanh sign floor abs"
RENAMED = {"sqr": "square", "roundTiesToEven": "round", "min": "minimum", "max": "maximum"}
OPERATIONS = {
    **{name: partial(apply, RENAMED.get(name, name)) for name in [*SAME_NAME.split(), *RENAMED]},
    **{f"pown {n}": lambda x, n=n: x**n for n in range(-8, 9)},
    "recip": lambda x: 1 / x,
    "fma": lambda x, y, z: x * y + z,
    "exp10": partial(apply, "pow", 10.0),
    "ceil": ceil,
    "trunc": b.truncate,
}


def number(text):
    return float.fromhex(text) if "x" in text.lower() else float(text)


@cache
def interval_vectors():
    """For each operation with bounded operands, an array of (case, operand or result, end)."""
    cases = defaultdict(list)
    for name, rest in re.findall(r"^\s*(\w+) (\[.*\]);", ITL.read_text(), re.MULTILINE):
        if not re.search(r"empty|nai|_|(entire|infinity).*=", rest):
            rest = rest.replace("entire", "-inf,inf")
            power = re.search(r" -?\d+(?= =)", rest)
            intervals = [
                [number(x) for x in pair.split(",")] for pair in re.findall(r"\[(.*?)\]", rest)
            ]
            cases[name + (power[0] if power else "")].append(intervals)
    return {name: np.array(found) for name, found in cases.items() if name in OPERATIONS}


@pytest.mark.skipif(not ITL.exists(), reason="the IEEE 1788 vectors are absent")
@pytest.mark.parametrize("rung", RUNGS, ids=rung_name)
def test_ieee_1788_vectors(rung):
    answered = 0
    for name, cases in interval_vectors().items():
        _, output, batch = traced(OPERATIONS[name], *cases[:, :-1, 0].T)
        other_ends = dict(zip(batch, cases[:, :-1, 1].T, strict=True))
        found = on_rung(rung, Program([output], rewrite=False), batch, other_ends)
        status = np.broadcast_to(found.statuses, len(cases))
        # Rounded outward, an end reaches the tightest one if it passes the float inside that.
        with np.errstate(over="ignore"):
            inner = np.nextafter(cases[:, -1], [np.inf, -np.inf])
        low, high = ends(rung, found)
        short = arb_oracle.each(lambda x, y, p, q: x >= arb(p) or y <= arb(q), low, high, *inner.T)
        missed = np.where(status <= REAL, short.astype(bool), status != DOUBTFUL)
        assert not cases[missed].tolist(), name
        answered += np.sum(status <= REAL)
    # The rest reach outside a domain, where this arithmetic declines to answer.
    assert answered > sum(map(len, interval_vectors().values())) / 2


@pytest.mark.skipif(len(VALIDATION_SETS) < 20, reason="this NumPy ships no validation sets")
def test_exactly_five_of_numpys_reference_results_are_misrounded():
    misrounded = set()
    for path in VALIDATION_SETS:
        op = path.stem.rpartition("-")[2].replace("arc", "a")
        rows = [(n, line.split(",")) for n, line in enumerate(path.read_text().splitlines(), 1)]
        for fmt in (FORMATS["float32"], FORMATS["float64"]):
            lines = {n: row[1:3] for n, row in rows if row[0] == f"np.{fmt.name}"}
            bits = np.array(
                [[int(x, 16) for x in row] for row in lines.values()], f"u{fmt.dtype.itemsize}"
            )
            with np.errstate(invalid="ignore"):
                x, reference = bits.reshape(-1, 2).view(fmt.dtype).astype(float).T
            exact = values(partial(apply, op), x, fmt=fmt, tolerance=1e-6)
            assert not (exact.state == UNRESOLVED).any()
            nearest = np.where(
                np.abs(exact.error(reference, fmt)) <= 0.5, reference, fmt.round(exact.near)
            )
            differs = (nearest != reference) & ~(np.isnan(nearest) & np.isnan(reference))
            misrounded |= {(op, n) for n, bad in zip(lines, differs, strict=True) if bad}
    assert misrounded == {("cos", 1008), ("exp", 210), ("log", 29), ("log", 94), ("sin", 1158)}
