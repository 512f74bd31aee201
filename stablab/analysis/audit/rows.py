"""A watched run as rows of the result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stablab.analysis.audit import underflow
from stablab.analysis.audit.findings import (
    NUDGE,
    Finding,
    chief_finding,
    counted_births,
    described,
    needs_probing,
    tolerance,
)
from stablab.audit_result import Mode, ModuleRow, Run
from stablab.formats import FORMATS, Format
from stablab.result import VERDICTS, plain
from stablab.tracing.torch.watch.model import Model, Setting
from stablab.tracing.torch.watch.records import Activity, Watched

_MOST = 0.5  # of a module's gradients: a warning, if all are tiny and a loss scale saves so many


@dataclass(frozen=True)
class Judged:
    setting: Setting
    run: Run
    # The modules that fail, or in which a NaN or an inf is born: failures first, earliest first.
    suspects: dict[str, Finding]
    unchecked: set[str]


def judge(model: Model, setting: Setting) -> Judged:
    fmt = setting.format
    mode: Mode = "autocast" if setting.autocast else "cast"
    watched = model.watch(setting, tolerance(fmt))
    if needs_probing(watched, fmt):
        watched = model.watch(setting, tolerance(fmt), NUDGE * fmt.eps)
    found = {a.name: chief_finding(a, watched, fmt) for a in watched.activities}
    room = underflow.room(
        max((_peak(a, True, fmt) or 0 for a in watched.activities), default=0), fmt
    )
    rows = [
        _row(activity, found[activity.name], fmt, mode, room) for activity in watched.activities
    ]
    suspects = [
        (row.module, finding)
        for row in rows
        if (finding := found[row.module]) and (row.verdict == "unstable" or row.nonfinite)
    ]
    suspects.sort(key=lambda pair: (pair[1].verdict != "unstable", pair[1].site.step))
    rows = _failures_in_order(rows, [name for name, _ in suspects])
    return Judged(setting, _run(watched, rows, fmt, mode, room), dict(suspects), watched.unchecked)


def _failures_in_order(rows: Sequence[ModuleRow], order: Sequence[str]) -> list[ModuleRow]:
    """Failing rows trade places, so that the first of them is the first failure to happen.

    A module may start before its child and fail after it, or fail only in the backward pass.
    """
    failing = [row for row in rows if row.verdict == "unstable"]
    by_time = iter(sorted(failing, key=lambda row: order.index(row.module)))
    return [next(by_time) if row.verdict == "unstable" else row for row in rows]


def merged(runs: Sequence[Judged]) -> list[ModuleRow]:
    """One format's rows: each module's worse mode, or else its first."""
    worst: dict[str, ModuleRow] = {}
    for row in (row for judged in runs for row in judged.run.rows):
        if VERDICTS.index(row.verdict) > VERDICTS.index(worst.setdefault(row.module, row).verdict):
            worst[row.module] = row
    order = [r.module for judged in runs for r in judged.run.rows if r.verdict == "unstable"]
    return _failures_in_order(list(worst.values()), order)


def _peak(activity: Activity, backward: bool, fmt: Format) -> float | None:
    return activity.peaks.get((backward, fmt.name), (None,))[0]


def _row(
    activity: Activity, finding: Finding | None, fmt: Format, mode: Mode, room: int
) -> ModuleRow:
    peaks = [(size, FORMATS[dtype]) for (_, dtype), (size, _) in activity.peaks.items()]
    size, held = max(peaks, key=lambda peak: peak[0] / peak[1].max, default=(None, None))
    activations, gradients = activity.exponents
    shift = underflow.saving_shift(gradients, fmt, room)

    def error(backward: bool) -> float | None:
        own = [h for h in activity.handovers if h.site.backward == backward]
        return max((math.inf if h.nonfinite else h.error for h in own), default=None)

    row = ModuleRow(
        module=activity.name,
        type=activity.kind,
        dtype=fmt.name,
        mode=mode,
        verdict="stable",
        max_abs=size,
        headroom=plain(held and (held.max / size if size else math.inf)),
        held_in=held.name if held else None,
        nonfinite=sum(event.count for event in counted_births(activity)),
        local_error=plain(error(backward=False)),
        gradient_error=plain(error(backward=True)),
        max_activation=_peak(activity, False, fmt),
        max_gradient=_peak(activity, True, fmt),
        typical_activation=underflow.median(activations),
        typical_gradient=underflow.median(gradients),
        activation_underflow=underflow.share_lost(activations, fmt),
        gradient_underflow=underflow.share_lost(gradients, fmt),
        loss_scale=2.0**shift if gradients else None,
    )
    lost = row.gradient_underflow or 0
    saved = lost - (underflow.share_lost(gradients, fmt, shift) or 0)
    if finding:
        row.verdict, row.kinds = finding.verdict, finding.kinds
        row.phase = "backward" if finding.site.backward else "forward"
        row.finding, row.blame = described(finding)
    elif held and size and size > held.max:
        row.verdict, row.kinds = "inaccurate", ["overflow"]
        row.finding = f"in float64 it reaches {size:.3g}; a failure elsewhere hides that"
    elif saved > _MOST and (row.max_gradient or 0) < fmt.smallest_normal:
        row.verdict, row.kinds, row.phase = "inaccurate", ["underflow"], "backward"
        row.finding = f"{lost:.0%} of its gradients round to zero without a loss scale"
    return row


def _run(watched: Watched, rows: list[ModuleRow], fmt: Format, mode: Mode, room: int) -> Run:
    gradients: Counter[int] = sum((a.exponents[True] for a in watched.activities), Counter())
    shift, ending = underflow.saving_shift(gradients, fmt, room), watched.ending
    return Run(
        dtype=fmt.name,
        mode=mode,
        verdict=max((row.verdict for row in rows), key=VERDICTS.index, default="stable"),
        first_failure=next((row.module for row in rows if row.verdict == "unstable"), None),
        output_error=plain(ending and ending.output_error),
        gradients_finite=ending.gradients_finite if ending else None,
        gradient_underflow=underflow.share_lost(gradients, fmt),
        loss_scale=2.0**shift if gradients else None,
        scaled_underflow=underflow.share_lost(gradients, fmt, shift),
        rows=rows,
    )
