"""How often `fix` comes within a bit of the better form that Herbie's benchmark suite gives.

    python benchmarks/herbie.py BENCHMARKS.json [--part tuning|held-out] [--only N] [--diffs DIR]

The file lists float64 formulas, each with its `ranges` and `target_bits`. Bits are the mean of
log2(1 + ulps of error) over inputs that are uniform among the floats in the ranges, with NaN as 64.
Ulps are counted between floats, and the exact values come from mpmath, not from stablab. Every
third benchmark is held out: the search was written without a look at those.
"""

import argparse
import ast
import json
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import mpmath as mp
import numpy as np

import stablab
from stablab.formats import FLOAT64

POINTS, PRECISION = 1024, 4400  # bits enough for a sum of products of any two floats
EXACT = SimpleNamespace(
    **{name: getattr(mp, name) for name in dir(mp) if hasattr(np, name)}
    | {f"arc{x}": getattr(mp, f"a{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    | {"abs": abs, "arctan2": mp.atan2, "maximum": max, "minimum": min}
    | {"cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x))}
    | {"exp": lambda x: mp.exp(capped(x)), "sinh": lambda x: mp.sinh(capped(x))}
    | {"cosh": lambda x: mp.cosh(capped(x))}
)


def capped(x):
    """An exponent whose power mpmath can hold, and that is as far beyond any float's."""
    return max(min(x, 10**18), -(10**18))


def exact(code, point):
    """The formula's value as a float; NaN if it has none."""
    try:
        with mp.workprec(PRECISION):
            value = eval(code, {"np": EXACT, **{k: mp.mpf(float(x)) for k, x in point.items()}})
            return float(value) if isinstance(value, mp.mpf) else np.nan
    except (ZeroDivisionError, OverflowError, TypeError, ValueError):
        return np.nan


def sample(case):
    """Inputs at which the formula has a finite value, and those values."""
    rng, code = np.random.default_rng(0), compile(case["formula"], "formula", "eval")
    ends = {name: FLOAT64.ordinal(x) for name, x in case["ranges"].items()}
    points, values = [], []
    for _ in range(100 * POINTS):
        point = {k: FLOAT64.at_ordinal(rng.integers(*x, endpoint=True)) for k, x in ends.items()}
        if np.isfinite(value := exact(code, point)):
            points.append(point)
            values.append(value)
        if len(points) == POINTS:
            break
    return {k: np.array([point[k] for point in points]) for k in ends}, np.array(values)


def bits(source, inputs, values):
    space = {}
    exec(source, space)
    with np.errstate(all="ignore"):
        computed = np.broadcast_to(space["f"](**inputs), values.shape)
    ulps = abs(FLOAT64.ordinal(computed).astype(object) - FLOAT64.ordinal(values).astype(object))
    return float(np.where(np.isnan(computed), 64, np.log2(1 + ulps.astype(float))).mean())


def measure(number, case, folder, asked):
    source = f"import numpy as np\n\n\ndef f({', '.join(case['ranges'])}):\n"
    source += f"    return {ast.unparse(ast.parse(case['formula']))}\n"
    file = folder / f"herbie_{number}.py"
    file.write_text(source)
    ranges = {name: tuple(ends) for name, ends in case["ranges"].items()}
    wall, cpu = time.perf_counter(), time.process_time()
    result = stablab.fix(f"{file}:f", dtype="float64", range=ranges, budget=asked.budget)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    inputs, values = sample(case)
    before, fix = bits(source, inputs, values), result.fix
    after = bits(fix.source, inputs, values) if fix else before
    reached = after <= case["target_bits"] + 1
    how = "; ".join(fix.rules if fix else result.notes[:1])
    print(
        f"{number:3} {'ok  ' if reached else 'MISS'} {before:5.1f} -> {after:4.1f} bits, target "
        f"{case['target_bits']:4.1f} {wall:5.1f} s {cpu:5.1f} s CPU  {how}",
        flush=True,
    )
    if fix and asked.diffs:
        (asked.diffs / f"herbie_{number}.diff").write_text(fix.diff)
    return reached, wall, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--part", choices=["tuning", "held-out"], help="default: both")
    parser.add_argument("--only", type=int, nargs="+", help="the benchmarks at these places")
    parser.add_argument("--budget", type=float, help="for fix; raise it on a busy machine")
    parser.add_argument("--diffs", type=Path, help="a folder to save each fix in")
    asked = parser.parse_args()
    cases = [*enumerate(json.loads(asked.file.read_text()))]
    for part in [asked.part] if asked.part else ["tuning", "held-out"]:
        own = [(n, x) for n, x in cases if (n % 3 == 2) == (part == "held-out")]
        own = [(n, x) for n, x in own if not asked.only or n in asked.only]
        if not own:
            continue
        with tempfile.TemporaryDirectory() as folder:
            records = [measure(n, case, Path(folder), asked) for n, case in own]
        reached, walls, cpus = zip(*records, strict=True)
        print(
            f"{part}: {sum(reached)} of {len(own)} within a bit; median "
            f"{statistics.median(walls):.1f} s ({statistics.median(cpus):.1f} s CPU), "
            f"longest {max(walls):.1f} s\n"
        )


if __name__ == "__main__":
    main()
