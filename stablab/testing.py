"""The gate, for a test suite."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stablab.analysis.lab import Progress
from stablab.fenv import ieee_mode
from stablab.gate.hearing import Hearing
from stablab.gate.rules import Rules
from stablab.isolation import within
from stablab.outcome import Outcome
from stablab.report import gate, wording
from stablab.result import Result
from stablab.study import Study, TargetSpec

# A status and a line for each call, until the pytest plugin takes them.
summaries: deque[tuple[str, str]] = deque(maxlen=1000)


def assert_stable(
    target: TargetSpec | Sequence[TargetSpec],
    *,
    fail_on: str = "unstable",
    max_ulp: float | None = None,
    fail_if_worse: bool = False,
    timeout: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Sweep, and raise AssertionError with the witness and the blamed line if the gate fails.

    It also raises if the function could not be judged. The options are those of `sweep`, less its
    files. With `fail_if_worse`, it fails on a later target that is worse than the first instead.
    """
    __tracebackhide__ = True
    rules = Rules.of({"fail_on": fail_on, "max_ulp": max_ulp, "fail_if_worse": fail_if_worse})
    started = time.monotonic()
    outcome = within(timeout, partial(_hear, target, options, rules), progress)
    took = time.monotonic() - started
    summaries.append((outcome.status, f"{outcome.name}   {gate.counts(outcome)} in {took:.1f} s"))
    if faults := outcome.having("failed", "undecided"):
        lines = [f"{gate.subject(ruling, outcome)}: {ruling.reason}" for ruling in faults]
        if outcome.result and outcome.having("undecided"):  # they say why
            lines += [f"note: {gate.one_line(note)}" for note in outcome.result.notes]
        proofs = [gate.proof(ruling, outcome) for ruling in gate.chief_failures(outcome)]
        raise AssertionError("\n\n".join(["\n".join(lines), *proofs]))
    assert outcome.result is not None
    return outcome.result


@ieee_mode()
def _hear(
    target: Any, options: Mapping[str, Any], rules: Rules, progress: Progress | None
) -> Outcome:
    hearing = Hearing(Study.of(target, **options), rules, progress=progress)
    name, _ = wording.short_names(row.target for row in hearing.result.results)
    return Outcome(name=gate.one_line(name), result=hearing.result, rulings=hearing.rulings())
