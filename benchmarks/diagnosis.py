"""How often `hunt` finds the reported bugs and `explain` names their lines.

    python benchmarks/diagnosis.py [--seeds 5] [--budget 10] [--real] [NAME…]

Each case is given only its ranges, shapes and domains. A hunt finds a bug if the case's own row
gets at least the case's verdict. An `unstable` verdict on a corrected function is printed with its
witness.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

import stablab
from stablab.commands.hunt.hunt import hunt
from stablab.options.declarations import SEARCH
from stablab.options.study import Study
from stablab.results.rows import VERDICTS

BUGS = Path(__file__).resolve().parents[1] / "tests" / "bugs"


def brief_hunt(target, budget, **options):
    """For the verdicts alone: nothing is shrunk, and no safe range is sought."""
    return hunt(Study.of_parsed(target, SEARCH.parse(options)), budget, brief=True)


def measured(command, case, function, **options):
    """The case's own row, and the CPU seconds that it took."""
    started = time.process_time()
    result = command(
        f"{case['folder'] / case['name']}.py:{function}",
        dtype=case["dtype"],
        range=case["ranges"],
        domain=case.get("domains"),
        shape=case["shapes"],
        grad=None if case["wrt"] else False,
        **options,
    )
    (row,) = (row for row in result.results if row.wrt == case["wrt"])
    return row, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--real", action="store_true", help="take the cases in tests/bugs/real")
    arguments = parser.parse_args()
    folder = BUGS / "real" if arguments.real else BUGS
    cases = [
        case | {"folder": folder}
        for case in json.loads((folder / "cases.json").read_text())
        if case["verdict"] != "stable" and any(n in case["name"] for n in arguments.names or [""])
    ]
    seeds, alarms, seconds = range(arguments.seeds), {}, []
    totals = np.zeros((len(seeds), 3), int)
    print(f"{'case':24}{'found':>7}{'blamed':>8}{'alarms':>8}{'CPU s':>7}   simplest input")
    for case in cases:
        before, times = totals.sum(axis=0), []
        for seed in seeds:
            options = {"seed": seed, "budget": arguments.budget}
            bad, took = measured(brief_hunt, case, "bad", **options)
            good, _ = measured(brief_hunt, case, "good", **options)
            told, _ = measured(stablab.explain, case, "bad", **options)
            totals[seed] += [
                bad.verdict != "undecided"
                and VERDICTS.index(bad.verdict) >= VERDICTS.index(case["verdict"]),
                any(blame.line in case["culprit_lines"] for blame in told.blame[:1]),
                good.verdict == "unstable",
            ]
            times.append(took)
            if good.verdict == "unstable" and case["name"] not in alarms:
                alarms[case["name"]], _ = measured(stablab.hunt, case, "good", **options)
        found, blamed, alarmed = totals.sum(axis=0) - before
        seconds += times
        inputs = told.reproduce.partition("--at ")[2].replace("--at ", "")[:48]
        counts = f"{found:7}{blamed:8}{alarmed:8}{statistics.median(times):7.1f}"
        print(f"{case['name']:24}{counts}   {inputs}", flush=True)
    print(f"\nOf {len(cases)} cases, for each seed:")
    for label, counts in zip(("found", "blamed first", "good but unstable"), totals.T, strict=True):
        print(f"  {label:18}{counts.tolist()}")
    print(f"Median search: {statistics.median(seconds):.1f} CPU seconds")
    for name, row in alarms.items():
        place = row.witness.index
        print(f"\n{name}: computed {row.witness.computed[place]}, exact {row.witness.exact[place]}")
        print(f"  at {row.reach} inputs")
        print(f"  {row.blame[0].detail if row.blame else ''}\n  {row.reproduce[:400]}")


if __name__ == "__main__":
    main()
