"""The gate, for a test suite."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Unpack

from stablab.commands.check.check import Check
from stablab.commands.check.rules import Rules
from stablab.fenv import ieee_mode
from stablab.options.declarations import ASSERT, AssertOptions, Progress, TargetSpec
from stablab.options.study import Study
from stablab.parallel.isolation import within
from stablab.report import gate, wording
from stablab.results.check import StudyCheck
from stablab.results.result import Result
from stablab.tested import note_untested

# A status and a line for each call, until the pytest plugin takes them.
summaries: deque[tuple[str, str]] = deque(maxlen=1000)


@ASSERT.documents
def assert_stable(
    target: TargetSpec | Sequence[TargetSpec], **options: Unpack[AssertOptions]
) -> Result:
    """Sweep, and raise AssertionError with the witness and the blamed line if the gate fails.

    It also raises if the function could not be judged. With `fail_if_worse`, it fails on a later
    target that is worse than the first instead.

    Example:
        stablab.assert_stable(softplus, dtype="float16", range={"x": (-1e4, 1e4)})
    """
    __tracebackhide__ = True
    given, started = ASSERT.parse(options), time.monotonic()
    work = partial(_check, Study.of_parsed(target, given), Rules.of(options))
    outcome = within(given.timeout, work, given.progress)
    note_untested(outcome.result.environment if outcome.result else {})
    took = time.monotonic() - started
    summaries.append((outcome.status, f"{outcome.name}   {gate.counts(outcome)} in {took:.1f} s"))
    if faults := outcome.having("failed", "undecided"):
        lines = [f"{gate.row_name(check, outcome)}: {check.reason}" for check in faults]
        if outcome.result and outcome.having("undecided"):  # they say why
            lines += [f"note: {gate.one_line(note)}" for note in outcome.result.notes]
        proofs = [gate.proof(check, outcome) for check in gate.chief_failures(outcome)]
        raise AssertionError("\n\n".join(["\n".join(lines), *proofs]))
    assert outcome.result is not None
    return outcome.result


@ieee_mode()
def _check(study: Study, rules: Rules, progress: Progress | None) -> StudyCheck:
    study_check = Check(study, rules, progress=progress)
    name, _ = wording.short_names(row.target for row in study_check.result.results)
    return StudyCheck(
        name=gate.one_line(name),
        result=study_check.result,
        checks=study_check.checks(),
        is_beside_first=rules.fail_if_worse,
    )
