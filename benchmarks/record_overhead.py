"""How much `stablab record` slows the example's training loop, in CPU time.

python benchmarks/record_overhead.py [SECONDS]
"""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "training"


def run(folder: str, steps: int, *recorder: str) -> tuple[float, bytes]:
    """The CPU seconds that so many steps take, and what they print."""
    source = (EXAMPLE / "train.py").read_text()
    Path(folder, "train.py").write_text(source.replace("range(1, 6)", f"range(1, {steps + 1})"))
    before, command = os.times(), [sys.executable, *recorder, "train.py"]
    printed = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    return sum(os.times()[2:4]) - sum(before[2:4]), printed


wanted = float(sys.argv[1]) if sys.argv[1:] else 60.0
with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    steps = 1000
    plain, expected = run(folder, steps)
    while plain < wanted:
        steps = math.ceil(steps * 1.1 * wanted / plain)
        plain, expected = run(folder, steps)
    recorded, printed = run(folder, steps, "-m", "stablab", "record")
    stored = sum(file.stat().st_size for file in Path(folder, "stablab-calls").iterdir())
assert printed == expected, "recording changed the program's results"
print(
    f"{steps:,} steps: {plain:.1f} s, recorded {recorded:.1f} s "
    f"({recorded / plain - 1:+.0%}); {stored >> 20} MiB"
)
