"""Whole commands as a user runs them: wall time, CPU time and peak memory.

    python benchmarks/command_speed.py [--every-float32] [--repeat N]

CPU time and memory are those of the command and its workers together. It needs psutil.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import mpmath
import numpy as np
import psutil

MANY = "sweep softplus:naive --dtype float32 --samples {} --no-grad --no-plot --jobs 1"
TIMES_MPMATH = {4_000_000: (50, 5), 40_000_000: (150, 1)}  # by samples: the target, and the runs
EVERY_FLOAT32 = "sweep exp:direct --dtype float32 --exhaustive --no-grad --no-plot"
TARGETS = {  # seconds
    "--help": 0.3,
    "eval softplus:naive --at x=12 --dtype float32": 1,
    "eval softplus:naive --at x=12": 1,
    "sweep softplus:naive --dtype float16 --exhaustive": 2,
    "sweep softmax": 5,
}
FLOAT32_SECONDS = 15 * 60
POLL = 0.05  # seconds between looks at memory
SAMPLED_CHUNKS = 200


@dataclass(order=True)
class Cost:
    wall: float
    cpu: float
    memory: float  # bytes


def run(arguments, folder):
    # An installed package has its bytecode cached, whatever this shell says.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = os.path.join(folder, "bytecode")
    environment["STABLAB_CACHE"] = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "stablab", *shlex.split(arguments)]
    before, start, peak, look_at = os.times(), time.perf_counter(), 0, 0.0
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        if (elapsed := time.perf_counter() - start) >= look_at:
            look_at = elapsed + max(POLL, min(elapsed / 20, 1))
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.002)
    wall, after = time.perf_counter() - start, os.times()
    if process.returncode:
        sys.exit(f"stablab {arguments} exited with {process.returncode}")
    return Cost(wall, sum(after[2:4]) - sum(before[2:4]), peak)


def mpmath_rate():
    """Points a second of a 50-digit softplus loop, on inputs like the truth benchmark's."""
    rng = np.random.default_rng(0)
    tiny_to_large = np.exp2(rng.uniform(-149, 13.28, 2048)) * rng.choice([-1, 1], 2048)
    inputs = np.append(rng.uniform(-1e4, 1e4, 2048), tiny_to_large).astype(np.float32).tolist()
    best = np.inf
    with mpmath.workdps(50):
        for _ in range(3):
            start = time.process_time()
            for x in inputs:
                float(mpmath.log(1 + mpmath.exp(mpmath.mpf(x))))
            best = min(best, time.process_time() - start)
    return len(inputs) / best


def estimated_cpu():
    """Of every float32, from evenly spread chunks."""
    from stablab.commands.sweep.sweeper import Sweeper
    from stablab.evaluation.evaluators import Evaluators
    from stablab.evaluation.resolve import resolve
    from stablab.options.study import Study

    sweeper = Sweeper(
        Evaluators(resolve(Study.of("exp:direct", dtype="float32", exhaustive=True, grad=False)))
    )
    sweeper.totals(0, 1)
    start = time.process_time()
    for place in np.linspace(1, len(sweeper.chunks) - 2, SAMPLED_CHUNKS).astype(int):
        sweeper.totals(place, place + 1)
    return (time.process_time() - start) / SAMPLED_CHUNKS * len(sweeper.chunks)


def show(arguments, target, cost, remark=""):
    cells = [f"`stablab {arguments}`", target, f"{cost.wall:.2f} s{remark}", f"{cost.cpu:.2f} s"]
    print("|", " | ".join([*cells, f"{cost.memory / 1e6:.0f} MB"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every-float32", action="store_true", help="run it, not estimate it")
    parser.add_argument("--repeat", type=int, default=3, help="the fastest run is shown")
    options = parser.parse_args()
    print("| Command | Target | Wall | CPU | Peak memory |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:

        def best(arguments):
            run(arguments, folder)  # fills the caches
            return min(run(arguments, folder) for _ in range(options.repeat))

        for arguments, seconds in TARGETS.items():
            show(arguments, f"{seconds:g} s", best(arguments))
        for samples, (times, runs) in TIMES_MPMATH.items():
            arguments = MANY.format(samples)
            cost, rate = max(run(arguments, folder) for _ in range(runs)), mpmath_rate()
            target = f"{times}× mpmath's {rate / 1e3:.0f}k points a second"
            show(arguments, target, cost, f", {samples / cost.wall / rate:.0f}×")
        target = f"{FLOAT32_SECONDS} s, 1 GB"
        if options.every_float32:
            show(EVERY_FLOAT32, target, run(EVERY_FLOAT32, folder))
        else:
            print(f"| `stablab {EVERY_FLOAT32}` | {target} | | about {estimated_cpu():.0f} s | |")


if __name__ == "__main__":
    main()
