"""How often `--reference float64` gives the certified verdict, on functions that can be traced.

    python benchmarks/float64_agreement.py [--samples N] [TARGET...]

Without targets, it takes each implementation in the catalogue, and both forms of each reported bug
in tests/bugs. A row is a target's value or gradient in one format, and counts if both runs have it.
"""

import argparse
from collections import Counter
from pathlib import Path

import stablab
from stablab.ops import CATALOGUE
from stablab.results.rows import VERDICTS

BUGS = Path(__file__).resolve().parents[1] / "tests" / "bugs"
FORMATS = ["float16", "bfloat16", "float32"]


def verdicts(target, samples, **options):
    """By row. Each format is a study of its own, since a function may refuse only some."""
    found = {}
    for dtype in FORMATS:
        try:
            result = stablab.sweep(target, dtype=dtype, samples=samples, jobs=1, **options)
        except stablab.StablabError as error:
            found[dtype] = str(error)
        else:
            found[dtype] = {(x.output, x.wrt): x.verdict for x in result.results if not x.simulated}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--samples", type=int, default=512)
    options = parser.parse_args()
    bugs = [f"{file}:{name}" for file in sorted(BUGS.glob("*.py")) for name in ("bad", "good")]
    ops = [f"{op}:{name}" for op in CATALOGUE for name in CATALOGUE[op].implementations]
    groups = {"given": options.targets} if options.targets else {"bugs": bugs, "catalogue": ops}
    for group, targets in groups.items():
        pairs, refused = Counter(), 0
        for target in targets:
            certified = verdicts(target, options.samples)
            own = verdicts(target, options.samples, reference="float64")
            for dtype in (x for x in FORMATS if isinstance(certified[x], dict)):
                if isinstance(own[dtype], str):
                    refused += 1
                    print(f"{Path(target).name} {dtype}: refused: {own[dtype][-200:]}", flush=True)
                    continue
                for row in (x for x in certified[dtype] if x in own[dtype]):
                    pairs[pair := (certified[dtype][row], own[dtype][row])] += 1
                    if pair[0] != pair[1]:
                        print(f"{Path(target).name} {dtype} {row}: {' → '.join(pair)}", flush=True)
        report(group, pairs, refused)


def report(group, pairs, refused):
    same, rows = sum(pairs[x, x] for x in VERDICTS), pairs.total()
    print(f"\n{group}: {same} of {rows} rows agree; {refused} studies were refused")
    print(f"{'certified ↓, float64 →':24}" + "".join(f"{x:>12}" for x in VERDICTS))
    for certified in VERDICTS:
        print(f"{certified:24}" + "".join(f"{pairs[certified, x]:12}" for x in VERDICTS))


if __name__ == "__main__":
    main()
