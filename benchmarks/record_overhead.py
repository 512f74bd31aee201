"""How much `stablab record` slows the example's training loop. It takes the number of steps."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

steps = int(sys.argv[1]) if sys.argv[1:] else 6000
with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(Path(__file__).parents[1] / "examples" / "training", folder, dirs_exist_ok=True)
    script = Path(folder, "train.py")
    script.write_text(script.read_text().replace("range(1, 6)", f"range(1, {steps + 1})"))
    seconds, printed = [], []
    for recorder in ([], ["-m", "stablab", "record"]):
        started = time.monotonic()
        command = [sys.executable, *recorder, script.name]
        printed.append(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
        seconds.append(time.monotonic() - started)
    stored = sum(file.stat().st_size for file in Path(folder, "stablab-calls").iterdir())
assert printed[0] == printed[1], "recording changed the program's results"
plain, recorded = seconds
print(f"{plain:.1f} s, recorded {recorded:.1f} s ({recorded / plain - 1:+.0%}); {stored >> 20} MiB")
