"""How often `fix` mends a faulty function, and how long it takes.

    python benchmarks/fixes.py [bugs] [hamming] [unseen] [kinds] [reports] [--only NAME]
                               [--budget SECONDS] [--show] [--diffs FOLDER]

A case is mended if its own row, in its own format and quantity, gets a better verdict and is no
longer unstable. The unseen functions are also put to `hunt` and `explain`.
"""

import argparse
import json
import runpy
import statistics
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import stablab
from stablab.results.rows import VERDICTS

HERE = Path(__file__).resolve().parent
BUGS = HERE.parent / "tests" / "bugs"


@dataclass
class Case:
    name: str
    target: str
    options: dict
    quantity: str = "value"
    culprits: list = field(default_factory=list)  # line numbers

    def worst(self, rows):
        own = [row for row in rows if row.quantity == self.quantity]
        return max(own, key=lambda row: VERDICTS.index(row.verdict))


def bugs():
    for case in json.loads((BUGS / "cases.json").read_text()):
        if case["verdict"] != "stable":
            options = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
            yield Case(case["name"], f"{BUGS / case['name']}.py:bad", options, case["quantity"])


def reports():
    folder = HERE / "reports"
    for case in json.loads((folder / "cases.json").read_text()):
        options = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
        options["domain"] = case.get("domains")
        name, quantity = case["target"].partition(".")[0], "gradient" if case["wrt"] else "value"
        yield Case(name, f"{folder}/{case['target']}", options, quantity)


def hamming():
    file = HERE / "hamming.py"
    for name, ranges in runpy.run_path(str(file))["RANGES"].items():
        yield Case(name, f"{file}:{name}", {"dtype": "float64", "range": ranges})


def listed(name):
    file = HERE / name
    module, lines = runpy.run_path(str(file)), file.read_text().splitlines()
    for name, (quantity, options) in module["CASES"].items():
        own = {line for _, _, line in module[name].__code__.co_lines() if line}
        culprits = [line for line in own if lines[line - 1].endswith("# culprit")]
        yield Case(name, f"{file}:{name}", options, quantity, culprits)


def diagnose(case):
    """Whether `hunt` finds the fault, and whether `explain` names a culprit line first."""
    found = case.worst(stablab.hunt(case.target, **case.options).results)
    rows = stablab.explain(case.target, **case.options).results
    blamed = [row for row in rows if row.quantity == case.quantity and row.blame]
    first = case.worst(blamed).blame[0].line if blamed else None
    return found.verdict in ("inaccurate", "unstable"), first in case.culprits


def measure(case, asked):
    wall, cpu = time.perf_counter(), time.process_time()
    result = stablab.fix(case.target, budget=asked.budget, **case.options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    before, fix = case.worst(result.results).verdict, result.fix
    after = case.worst(fix.results).verdict if fix else before
    mended = VERDICTS.index(after) < VERDICTS.index(before)
    record = {
        "mended": mended,
        "stable": mended and after == "stable",
        "without widening": mended and not fix.widened,
    }
    how = "; ".join(fix.rules) if fix else "; ".join(result.notes)
    if case.culprits and not asked.no_diagnosis:
        record["found by hunt"], record["blamed by explain"] = found = diagnose(case)
        how = f"hunt {found[0]}, explain {found[1]}; {how}"
    print(f"{case.name:27}{before:11}{after:11}{wall:5.1f} s {cpu:5.1f} s CPU  {how}", flush=True)
    if asked.show and fix:
        print(fix.diff)
    if asked.diffs and fix:
        asked.diffs.mkdir(parents=True, exist_ok=True)
        (asked.diffs / f"{case.name}.diff").write_text(fix.diff)
    return record, wall, cpu


def main():
    suites = {
        "bugs": bugs,
        "hamming": hamming,
        "reports": reports,
    }
    suites |= {name: partial(listed, f"{name}.py") for name in ("unseen", "kinds")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}; default: all")
    parser.add_argument("--only", action="append", help="cases with this in their name")
    parser.add_argument("--budget", type=float, help="for fix; raise it on a busy machine")
    parser.add_argument("--show", action="store_true", help="print each fix")
    parser.add_argument("--diffs", type=Path, help="save each diff in this folder")
    parser.add_argument("--no-diagnosis", action="store_true", help="skip hunt and explain")
    asked = parser.parse_args()
    for name in asked.suites or suites:
        cases = [c for c in suites[name]() if any(x in c.name for x in asked.only or [""])]
        if not cases:
            continue
        records, walls, cpus = zip(*(measure(case, asked) for case in cases), strict=True)
        counts = ", ".join(f"{sum(r[key] for r in records)} {key}" for key in records[0])
        print(
            f"{name}: of {len(cases)}, {counts}; median {statistics.median(walls):.1f} s "
            f"({statistics.median(cpus):.1f} s CPU), longest {max(walls):.1f} s\n"
        )


if __name__ == "__main__":
    main()
