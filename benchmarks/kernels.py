"""Kernels at their real sizes: the gate on ten seeds, the largest shapes, and the truth's speed.

python benchmarks/kernels.py gate|largest|truth [--seeds N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "examples" / "kernels"
GATED = {"cross_entropy": {"logits": "8,128256"}, "attention": dict.fromkeys("qkv", "4,1024,64")}
LARGEST = {
    "kernels.py:attention": dict.fromkeys("qkv", "1,8192,64"),
    "kernels.py:product": dict.fromkeys("ab", "4096,4096"),
}


def command(words, shapes):
    """The result document, the wall time, and the peak memory in GB of the largest process."""
    flags = [word for name, shape in shapes.items() for word in ("--shape", f"{name}={shape}")]
    with tempfile.TemporaryDirectory() as out:
        whole = [sys.executable, "-B", "-m", "stablab", *words, *flags, "--json", "--out", out]
        environment, start = {**os.environ, "STABLAB_CACHE": out}, time.perf_counter()
        with subprocess.Popen(
            whole, cwd=FOLDER, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            document = json.loads(process.stdout.read())
            usage = os.wait4(process.pid, 0)[2]
    return document, time.perf_counter() - start, usage.ru_maxrss / 1e6


def gate(seeds):
    for name, shapes in GATED.items():
        targets = [f"kernels.py:{name}{ending}" for ending in ("", "_narrow", "_wide")]
        for seed in range(seeds):
            words = ["compare", *targets, "--dtype", "bfloat16", "--fail-if-worse"]
            document, seconds, memory = command([*words, "--seed", str(seed)], shapes)
            (study,) = document["gate"]["studies"]
            bad = [x for x in study["rulings"] if x["status"] in ("failed", "undecided")]
            stopped = {(x["row"]["target"], x["status"]) for x in bad}
            outcome = "right" if stopped == {(targets[1], "failed")} else f"WRONG: {stopped}"
            print(f"{name}, seed {seed}: {outcome}, {seconds:.0f} s, {memory:.1f} GB", flush=True)


def largest(_):
    for target, shapes in LARGEST.items():
        document, seconds, memory = command(["sweep", target, "--dtype", "float32"], shapes)
        rows = [f"{row['verdict']} {row['relative_error']}" for row in document["results"]]
        print(f"{target}: {', '.join(rows)}; {seconds:.0f} s, {memory:.1f} GB", flush=True)


def truth(_):
    """Values and gradients, on one thread each, against the same function in float64."""
    import torch
    from threadpoolctl import threadpool_limits

    from stablab.evaluation.formula import Formula
    from stablab.formats import BFLOAT16, FLOAT16, FLOAT32
    from stablab.tracing.frameworks import adapter_for
    from stablab.truth.ladder import TOLERANCE, Goal
    from stablab.truth.program import cotangent_name

    attention = torch.nn.functional.scaled_dot_product_attention
    cases = {
        "attention": (attention, "qkv", (4, 1024, 64)),
        "attention, fused in PyTorch": (attention, "qkv", (1, 4, 1024, 64)),
        "causal attention, fused": (
            lambda *x: attention(*x, is_causal=True),
            "qkv",
            (1, 4, 1024, 64),
        ),
        "product": (torch.matmul, "ab", (1024, 1024)),
    }

    def measure(function, names, shape, fmt):
        rng = np.random.default_rng(0)
        batch = {name: fmt.round(rng.normal(size=(1, *shape))) for name in names}
        formula = Formula(function, adapter_for("torch"), fmt, batch)
        weights = fmt.round(rng.normal(size=(1, *formula.shapes[0])))
        point, goal = {**batch, cotangent_name(0): weights}, Goal(fmt)
        ours = theirs = np.inf
        for _ in range(6):  # in turns, so that other load meets both
            start = time.process_time()
            found = [*formula.values(point, goal), *formula.gradients(point, goal)]
            middle = time.process_time()
            tensors = [torch.tensor(x[0], requires_grad=True) for x in batch.values()]
            function(*tensors).backward(torch.tensor(weights[0]))
            ours, theirs = min(ours, middle - start), min(theirs, time.process_time() - middle)
        settled = min(np.mean(2 * x.radius <= TOLERANCE * fmt.ulp(x.near)) for x in found)
        return f"{ours:.2f} s, {ours / theirs:.1f}×, {settled:.3%} to 1/100 ulp"

    torch.set_num_threads(1)
    with threadpool_limits(1):
        for name, case in cases.items():
            for fmt in (FLOAT16, BFLOAT16, FLOAT32):
                print(f"{name}, {fmt.name}: {measure(*case, fmt)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["gate", "largest", "truth"])
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    {"gate": gate, "largest": largest, "truth": truth}[options.what](options.seeds)
