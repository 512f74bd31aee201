"""The share of modules' public functions that a scan judged.

python benchmarks/scan_rates.py RESULT MODULE...
"""

import importlib
import inspect
import sys

from stablab.report.files import load

result = load(sys.argv[1])
verdicts: dict[str, set[str]] = {}
for row in result.results:
    verdicts.setdefault(row.target, set()).add(row.verdict)
judged = {target for target, found in verdicts.items() if found != {"undecided"}}

for name in sys.argv[2:]:
    members = inspect.getmembers(importlib.import_module(name), callable)
    package = name.partition(".")[0]
    public = {
        own: f"{inspect.unwrap(x).__module__}:{getattr(inspect.unwrap(x), '__name__', own)}"
        for own, x in members
        if not own.startswith("_") and not inspect.isclass(x)
        if getattr(x, "__module__", "").startswith(package)
    }
    missed = [own for own, target in public.items() if target not in judged]
    print(f"{name}: {len(public) - len(missed)} of {len(public)} judged; not {', '.join(missed)}")
