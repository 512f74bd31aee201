"""The time and memory of `audit` on distilgpt2 in each storage format. Needs transformers.

python benchmarks/audit_formats.py [FORMAT…]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stablab.recipes import RECIPES
from stablab.report import files

FACTORY = f"{Path(__file__).resolve().parents[1]}/examples/audit/distilgpt2.py:build"

for name in sys.argv[1:] or RECIPES:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stablab", "audit", FACTORY, "--dtype", name]
        started, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen([*command, "--out", folder], stdout=quiet, stderr=quiet)
        _, _, usage = os.wait4(process.pid, 0)
        wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        (run,) = files.load_any(Path(folder, files.RESULT_FILE)).runs
        kept = len(run.advice.keep) if run.advice else 0
        print(
            f"{name:14}{wall:5.1f} s {cpu:5.1f} s CPU {usage.ru_maxrss / 2**20:5.2f} GiB  "
            f"{run.verdict}, output error {run.output_error}, {kept} kept wide",
            flush=True,
        )
