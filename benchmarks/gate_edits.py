"""How often the gate fails a harmful edit and passes a harmless one.

    python benchmarks/gate_edits.py [--verbose] [CASE...]

For each case in edits/, this records a baseline of the original, and then checks each edit
against it. The table has each run's exit code and time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from edits.labels import confirm, load_cases

EXPECTED = {"original": 0, "harmful": 1, "harmless": 0}


def check(case: dict, version: str, folder: str, verbose: bool) -> tuple[int, float]:
    """Save one version as k.py and run the gate on it; return the exit code and the seconds."""
    Path(folder, "k.py").write_text(case["sources"][version])
    flags = case["harmless"].get("flags", case["flags"]) if version == "harmless" else case["flags"]
    command = ["stablab", "check", "k.py:f", *flags.split(), "--baseline", "b.json"]
    if version == "original":
        command.append("--update-baseline")
    start = time.perf_counter()
    run = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if verbose:
        print(f"$ {' '.join(command)}  # {version}\n{run.stdout}", file=sys.stderr)
    return run.returncode, time.perf_counter() - start


def main() -> None:
    cases = load_cases()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help="default: all of them")
    parser.add_argument("--verbose", action="store_true", help="copy the gate's output to stderr")
    options = parser.parse_args()
    names = options.names or list(cases)
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"no case named {', '.join(unknown)}; choose from {', '.join(cases)}")
    for name in names:
        confirm(name, cases[name])

    right = dict.fromkeys(EXPECTED, 0)
    print(f"{'case':20}{'library':9}{'drops':10}" + "".join(f"{v:>12}" for v in EXPECTED))
    for name in names:
        case = cases[name]
        line = f"{name:20}{case['library']:9}{case['harmful']['drops']:10}"
        with tempfile.TemporaryDirectory() as folder:
            for version, expected in EXPECTED.items():
                code, seconds = check(case, version, folder, options.verbose)
                right[version] += code == expected
                line += f"{code:5}{' ' if code == expected else '!'}{seconds:4.0f} s"
        print(line, flush=True)
    print(f"\nharmful edits that exit 1:  {right['harmful']} of {len(names)}")
    print(f"harmless edits that exit 0: {right['harmless']} of {len(names)}")


if __name__ == "__main__":
    main()
