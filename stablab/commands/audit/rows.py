"""A watched run as rows of the result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stablab.commands.audit import underflow
from stablab.commands.audit.findings import (
    Finding,
    chief_finding,
    counted_births,
    described,
    needs_probing,
    tolerance,
)
from stablab.commands.audit.outputs import model_findings
from stablab.formats import FORMATS, Format
from stablab.results.audit import Mode, ModuleRow, Run
from stablab.results.rows import VERDICTS, jsonable
from stablab.tracing.torch.watch.model import Model, Setting
from stablab.tracing.torch.watch.precision import is_within
from stablab.tracing.torch.watch.records import Activity, Mismatch, Watched

_WORTH_A_LOSS_SCALE = 0.5  # the share of a module's gradients, all tiny, that one would save


@dataclass(frozen=True)
class AuditedRun:
    """One run of the model, with its rows and what the advice needs to know of it."""

    setting: Setting
    run: Run
    # The modules that fail, or in which a NaN or an inf is born: failures first, earliest first.
    suspects: dict[str, Finding]
    flows: list[tuple[str, str]]  # each module that passes values on, with the one that takes them
    unchecked: set[str]
    caveat: str | None  # about the reference


def audit_run(model: Model, setting: Setting) -> AuditedRun:
    fmt = setting.format
    mode: Mode = "autocast" if setting.autocast else "cast"
    watched = model.watch(setting, tolerance(fmt))
    if needs_probing(watched, fmt):
        watched.activities = model.probe(setting, tolerance(fmt))
    found = {a.name: chief_finding(a, watched, fmt) for a in watched.activities}
    if setting.input_gradients and any(_is_an_inputs(f, setting) for f in found.values() if f):
        return audit_run(model, replace(setting, input_gradients=False))
    for whole in model_findings(watched, fmt, [f for f in found.values() if f]):
        name = whole.site.call.module
        if name not in found:  # it runs no operation of its own
            kind = type(model.module.get_submodule(name)).__name__
            watched.activities.append(Activity(name, kind))
        found[name] = _graver(found.get(name), whole)
    room = underflow.room(
        max((_peak(a, True, fmt) or 0 for a in watched.activities), default=0), fmt
    )
    mismatches = watched.ending.mismatches if watched.ending else []
    rows = [_row(a, found[a.name], mismatches, fmt, mode, room) for a in watched.activities]
    suspects = [
        (row.module, finding)
        for row in rows
        if (finding := found[row.module]) and (row.verdict == "unstable" or row.nonfinite)
    ]
    suspects.sort(key=lambda pair: (pair[1].verdict != "unstable", pair[1].site.step))
    rows = _failures_in_order(rows, [name for name, _ in suspects])
    run = _run(watched, rows, fmt, mode, room)
    caveat = watched.ending.caveat if watched.ending else None
    flows = [
        (a.name, h.receiver)
        for a in watched.activities
        for h in a.handovers
        if h.receiver is not None and not h.site.backward
    ]
    return AuditedRun(setting, run, dict(suspects), flows, watched.unchecked, caveat)


def _graver(local: Finding | None, whole: Finding) -> Finding:
    """A finding of a module's own arithmetic says more, unless its verdict is milder."""
    if local is None or VERDICTS.index(local.verdict) < VERDICTS.index(whole.verdict):
        return whole
    return local


def _is_an_inputs(finding: Finding, setting: Setting) -> bool:
    """A kept module cannot round an example input's gradient to the format. Nothing needs it."""
    site = finding.site
    kept = any(is_within(site.call.module, outer) for outer in setting.keep)
    rounding_back = kept and site.backward and site.operation == "_to_copy"
    return rounding_back and "overflow" in finding.kinds and finding.receiver is None


def _failures_in_order(rows: Sequence[ModuleRow], order: Sequence[str]) -> list[ModuleRow]:
    """The rows, with the failing ones in the order in which they failed.

    A module may start before its child and fail after it, or fail only in the backward pass.
    """
    failing = [row for row in rows if row.verdict == "unstable"]
    by_time = iter(sorted(failing, key=lambda row: order.index(row.module)))
    return [next(by_time) if row.verdict == "unstable" else row for row in rows]


def merged(runs: Sequence[AuditedRun]) -> list[ModuleRow]:
    """One format's rows: each module's worse mode, or else its first."""
    worst: dict[str, ModuleRow] = {}
    for row in (row for audited in runs for row in audited.run.results):
        if VERDICTS.index(row.verdict) > VERDICTS.index(worst.setdefault(row.module, row).verdict):
            worst[row.module] = row
    order = [r.module for audited in runs for r in audited.run.results if r.verdict == "unstable"]
    return _failures_in_order(list(worst.values()), order)


def _peak(activity: Activity, backward: bool, fmt: Format) -> float | None:
    return activity.peaks.get((backward, fmt.name), (None,))[0]


def _row(
    activity: Activity,
    finding: Finding | None,
    mismatches: Sequence[Mismatch],
    fmt: Format,
    mode: Mode,
    room: int,
) -> ModuleRow:
    peaks = [(size, FORMATS[dtype]) for (_, dtype), (size, _) in activity.peaks.items()]
    size, held = max(peaks, key=lambda peak: peak[0] / peak[1].max, default=(None, None))
    values, gradients = activity.exponents
    shift = underflow.saving_shift(gradients, fmt, room)
    errors = [
        math.inf if h.nonfinite else h.error for h in activity.handovers if not h.site.backward
    ]
    if finding and "mismatch" in finding.kinds:
        errors += [m.error for m in mismatches if m.site.call.module == activity.name]
    row = ModuleRow(
        module=activity.name,
        type=activity.kind,
        dtype=fmt.name,
        mode=mode,
        verdict="stable",
        max_abs=size,
        headroom=jsonable(held and (held.max / size if size else math.inf)),
        nonfinite=sum(event.count for event in counted_births(activity)),
        local_error=jsonable(max(errors, default=None)),
        max_value=_peak(activity, False, fmt),
        max_gradient=_peak(activity, True, fmt),
        median_value=underflow.median(values),
        median_gradient=underflow.median(gradients),
        value_underflow=underflow.share_lost(values, fmt),
        gradient_underflow=underflow.share_lost(gradients, fmt),
        loss_scale=2.0**shift if gradients else None,
    )
    lost = row.gradient_underflow or 0
    saved = lost - (underflow.share_lost(gradients, fmt, shift) or 0)
    if finding:
        row.verdict, row.kinds = finding.verdict, finding.kinds
        row.quantity = "gradient" if finding.site.backward else "value"
        row.explanation, row.blame = described(finding)
    elif held and size and size > held.max:
        row.verdict, row.kinds, row.quantity = "inaccurate", ["overflow"], "value"
        row.explanation = f"in float64 it reaches {size:.3g}; a failure elsewhere hides that"
    elif saved > _WORTH_A_LOSS_SCALE and (row.max_gradient or 0) < fmt.smallest_normal:
        row.verdict, row.kinds, row.quantity = "inaccurate", ["underflow"], "gradient"
        row.explanation = f"{lost:.0%} of its gradients round to zero without a loss scale"
    return row


def _run(watched: Watched, rows: list[ModuleRow], fmt: Format, mode: Mode, room: int) -> Run:
    gradients: Counter[int] = sum((a.exponents[True] for a in watched.activities), Counter())
    shift, ending = underflow.saving_shift(gradients, fmt, room), watched.ending
    return Run(
        dtype=fmt.name,
        mode=mode,
        verdict=max((row.verdict for row in rows), key=VERDICTS.index, default="stable"),
        first_failure=next((row.module for row in rows if row.verdict == "unstable"), None),
        output_error=jsonable(ending and ending.output_error),
        gradient_error=ending.gradient_error if ending and ending.gradients_finite else None,
        gradients_finite=ending.gradients_finite if ending else None,
        gradient_underflow=underflow.share_lost(gradients, fmt),
        loss_scale=2.0**shift if gradients else None,
        scaled_underflow=underflow.share_lost(gradients, fmt, shift),
        results=rows,
    )
