"""How long a sweep takes with default flags and one format, beyond the imports.

    python benchmarks/default_time.py [--dtype FORMAT] [TARGET...]

Without targets, it takes each op of the catalogue and each reported bug in tests/bugs.
"""

import argparse
import statistics
import time
from pathlib import Path

import stablab
from stablab.ops import CATALOGUE

BUGS = Path(__file__).resolve().parents[1] / "tests" / "bugs"
TARGET_SECONDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    bugs = [f"{file}:{name}" for file in sorted(BUGS.glob("*.py")) for name in ("bad", "good")]
    times = {}
    for target in options.targets or [*CATALOGUE, *bugs]:
        start = time.process_time()
        try:
            rows = stablab.sweep(target, dtype=options.dtype, jobs=1).results
            outcome = f"{max(row.points for row in rows):,} inputs"
        except stablab.StablabError as error:
            outcome = f"refused: {str(error)[:60]}"
        times[Path(target).name] = seconds = time.process_time() - start
        print(f"{seconds:6.1f} s  {Path(target).name}: {outcome}", flush=True)
    slowest = max(times, key=times.get)
    over = sum(seconds > TARGET_SECONDS for seconds in times.values())
    print(f"median {statistics.median(times.values()):.1f} s; {over} over {TARGET_SECONDS} s")
    print(f"slowest: {slowest}, {times[slowest]:.1f} s")


if __name__ == "__main__":
    main()
