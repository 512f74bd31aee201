"""How often `fix` mends code as it is really written: methods, modules, helpers and scans.

    python benchmarks/fixes_in_place.py [real] [repo] [--only NAME] [--budget SECONDS] [--diffs DIR]

`real` takes the reported bugs of tests/bugs/real, with their ranges, shapes and domains. A case is
mended if its own quantity is no longer unstable, and the printed module is right at the reported
input, to the square root of the format's epsilon.

`repo` copies a repository (--repo), records its train.py and scans its trainlib. It runs the `fix`
command that the scan offers for each finding, with --write, and then train.py and the scan again.
A finding is mended if the second scan finds its function unstable in no format at typical or
plausible inputs; nor at extreme ones, if it was listed for those. It is clear if nothing is left.
"""

import argparse
import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stablab
from stablab.report.findings import findings

ROOT = Path(__file__).resolve().parents[1]
REAL, EXAMPLE = ROOT / "tests" / "bugs" / "real", ROOT / "examples" / "training"


def at_reported_input(case, source):
    """Whether the module's `bad` gives the case's exact values."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "fixed.py").write_text(source)
        rows = stablab.evaluate(
            f"{file}:bad", at=case["inputs"], dtype=case["dtype"], integer=case.get("integers", ())
        ).results
    row = next(x for x in rows if (x.quantity, x.wrt) == (case["quantity"], case["wrt"]))
    exact = np.array(case["exact"], float)
    error = np.abs(np.array(row.witness.computed, float) - exact)
    return bool((error <= np.finfo(case["dtype"]).eps ** 0.5 * np.abs(exact).max()).all())


def real(asked):
    cases = json.loads((REAL / "cases.json").read_text())
    outcomes = []
    for case in (x for x in cases if is_wanted(x["name"], asked)):
        study = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
        study |= {"domain": case.get("domains"), "integer": case.get("integers")}
        started = time.process_time()
        result = stablab.fix(f"{REAL / case['name']}.py:bad", budget=asked.budget, **study)
        seconds, fix = time.process_time() - started, result.fix
        own = [x for x in (fix or result).results if x.quantity == case["quantity"]]
        is_gone = bool(fix) and all(x.verdict != "unstable" for x in own)
        is_right = bool(fix) and at_reported_input(case, fix.source)
        outcomes.append(is_gone and is_right)
        word = "mended" if outcomes[-1] else "partly" if is_right else "missed"
        how = "; ".join(fix.rules if fix else result.notes)
        print(f"{case['name']:22}{word:8}{seconds:5.1f} s CPU  {how}", flush=True)
        keep(fix and fix.diff, case["name"], asked)
    print(f"real: {sum(outcomes)} of {len(outcomes)} mended\n")


def run(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)


def scanned():
    return stablab.scan("trainlib", calls="stablab-calls")


def repo(asked):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(asked.repo, Path(folder) / "repo", copy_function=shutil.copyfile)
        for path in (copy, *copy.rglob("*/")):
            path.chmod(0o755)
        with contextlib.chdir(copy):
            run("-m", "stablab", "record", "train.py").check_returncode()
            found = [x for x in findings(scanned()) if is_wanted(x.name, asked)]
            for finding in found:
                offered(finding, asked)
            print(f"train.py exits with {run('train.py').returncode}")
            confirm(found, scanned())


def offered(finding, asked):
    if finding.fix_command is None:
        print(f"{finding.name:22}no command is offered for {finding.kind}", flush=True)
        return
    budget = ["--budget", str(asked.budget)] if asked.budget else []
    started = time.monotonic()
    done = run("-m", *shlex.split(finding.fix_command), *budget, "--write", "--json")
    document = json.loads(done.stdout or "{}")
    fix = document.get("fix") or {}
    how = "; ".join(fix.get("rules") or document.get("notes") or [f"exit {done.returncode}"])
    print(f"{finding.name:22}{time.monotonic() - started:5.1f} s  {how}", flush=True)
    keep(fix.get("diff"), f"repo_{finding.name}", asked)


def confirm(found, after):
    mended = clear = 0
    for finding in found:
        rows = [x for x in after.results if x.target == finding.row.target]
        left = [x for x in rows if x.verdict == "unstable"]
        near = [x for x in left if x.reach != "extreme" or finding.row.reach == "extreme"]
        mended += bool(rows) and not near
        clear += bool(rows) and not left
        words = ", ".join(dict.fromkeys(f"{x.dtype} {x.quantity} ({x.reach})" for x in left))
        print(f"{finding.name:22}{'mended' if rows and not near else 'missed':8}{words}")
    print(f"repo: of {len(found)} findings, {mended} mended, {clear} clear\n")


def is_wanted(name, asked):
    return any(x in name for x in asked.only or [""])


def keep(diff, name, asked):
    if diff and asked.diffs:
        asked.diffs.mkdir(parents=True, exist_ok=True)
        (asked.diffs / f"{re.sub(r'[^A-Za-z0-9]+', '_', name)}.diff").write_text(diff)


def main():
    suites = {"real": real, "repo": repo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}; default: all")
    parser.add_argument("--only", action="append", help="cases with this in their name")
    parser.add_argument("--budget", type=float, help="for fix; raise it on a busy machine")
    parser.add_argument("--diffs", type=lambda x: Path(x).resolve(), help="where diffs are saved")
    parser.add_argument("--repo", type=Path, default=EXAMPLE, help="the repository to copy")
    asked = parser.parse_args()
    for name in asked.suites or suites:
        suites[name](asked)


if __name__ == "__main__":
    main()
