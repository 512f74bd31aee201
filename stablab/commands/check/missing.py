"""What a study should have measured, and did not. A gate cannot pass on it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.exhaustive import why_too_many
from stablab.formats import FORMATS, Format
from stablab.results.gate import CheckResult
from stablab.results.rows import Row

_NAME = re.compile(rf"(.*) ({'|'.join(FORMATS)}) (value|gradient) ?(.*)", re.DOTALL)


def name_of(row: Row, spelling: str) -> str:
    """A row's name in a baseline, such as "losses.py:focal float16 gradient logits"."""
    which = f"gradient {row.wrt}" if row.wrt else f"value {row.output}".removesuffix(" 0")
    return f"{spelling} {row.dtype} {which}"


def is_asked_for(name: str, evaluators: Evaluators) -> bool:
    """Whether a baseline's row is of a format and a quantity that this run measures."""
    parts = _NAME.fullmatch(name)
    if parts is None or FORMATS[parts[2]] not in evaluators.formats:
        return False
    return parts[3] == "value" or evaluators.problem.study.grad is not False


def skipped(evaluators: Evaluators, rows: Sequence[Row]) -> Iterator[CheckResult]:
    """Each target without a row in a format. --exhaustive has default formats of its own."""
    measured = {(row.target, row.dtype) for row in rows}
    formats = [
        fmt
        for fmt in evaluators.problem.study.dtype
        if fmt in evaluators.formats or _was_meant(evaluators, fmt)
    ]
    for label in dict.fromkeys(target.label for target in evaluators.problem.targets):
        for fmt in (fmt for fmt in formats if (label, fmt.name) not in measured):
            reason = "skipped, so it was not judged. If that is meant, leave it out with --dtype"
            yield CheckResult("undecided", reason, _unmeasured(label, fmt.name, "value", ""))


def _was_meant(evaluators: Evaluators, fmt: Format) -> bool:
    return bool(evaluators.problem.why_skip(fmt)) or not why_too_many(evaluators.problem, fmt)


def gone(names: Iterable[str]) -> Iterator[CheckResult]:
    """An undecided check for each of a baseline's rows that this run did not produce."""
    reason = "in the baseline, but no longer measured. If that is meant, update the baseline"
    for parts in filter(None, map(_NAME.fullmatch, names)):
        yield CheckResult("undecided", reason, _unmeasured(*parts.groups()))


def _unmeasured(target: str, dtype: str, quantity: str, which: str) -> Row:
    is_value = quantity == "value"
    return Row(
        target=target,
        dtype=dtype,
        quantity="value" if is_value else "gradient",
        output=(int(which) if which.isdecimal() else 0) if is_value else None,
        wrt=None if is_value else which,
        simulated=False,
        verdict="undecided",
        reach=None,
        points=0,
        unresolved=0,
        excluded=0,
        nonfinite=0,
        undefined=0,
        max_ulp=None,
        median_ulp=None,
        kinds=[],
        witness=None,
        reproduce=None,
    )
