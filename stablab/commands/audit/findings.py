"""What is wrong with a module, from what it did in one watched run.

A module is `unstable` if it raises; if it passes on a result that is further from its own work in
float64 than rounding its inputs explains; or if it passes on a NaN, an inf or a result that
underflows whole, and the model's outputs or gradients suffer. Lesser trouble is `inaccurate`.

A small error is explained by moving the inputs by several eps. One that leaves no digit right is
explained only by what a single eps does: the problem itself must be that ill-conditioned.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stablab.commands.rows import located
from stablab.formats import FLOAT32, FORMATS, Format
from stablab.results.rows import VERDICTS, Blame, Verdict
from stablab.tracing.torch.watch.records import Activity, CallSite, Event, Handover, Mishap, Watched

_INACCURATE = 10  # times eps
NO_DIGIT_RIGHT = 0.25
_FEW_STEPS = 8  # subnormals: a result below this has lost nearly all its digits
# How PyTorch and oneDNN say that this device cannot run an operation in this format.
_NO_KERNEL = ("not implemented for", "Unsupported dtype", "could not create a primitive")
_PLAIN_NAMES = {"lift_fresh": "the constant", "local_scalar_dense": "the number"}
_KINDS: dict[Mishap, str] = {
    "overflow": "overflow",
    "constant": "underflow",
    "underflow": "underflow",
    "invalid": "nan",
    "rounding": "rounding",
    "difference": "mismatch",
    "tie": "near-tie",
}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a module."""

    verdict: Verdict
    kinds: list[str]
    site: CallSite  # where it began to matter
    text: str
    events: Sequence[Event] = ()
    receiver: str | None = None  # of a result that the format cannot hold


def _eps(fmt: Format) -> float:
    """The format's eps, but at least float32's, which a `.float()` in float64 asks for."""
    return max(fmt.eps, FLOAT32.eps)


def tolerance(fmt: Format) -> float:
    """The relative error above which a result is wrong, as in the verdict on a function."""
    return max(20 * _eps(fmt), math.sqrt(_eps(fmt)))


def needs_probing(watched: Watched, fmt: Format) -> bool:
    """Whether some verdict depends on how much the inputs' rounding explains."""
    return any(
        handover.weighty > _INACCURATE * _eps(fmt) and not handover.nonfinite
        for activity in watched.activities
        for handover in activity.handovers
    )


def is_harmed(watched: Watched, fmt: Format) -> bool:
    ending = watched.ending
    return not (ending and ending.gradients_finite and ending.error_beyond_ties <= tolerance(fmt))


def counted_births(activity: Activity) -> list[Event]:
    """The events that make a NaN or inf, less those that float64 has too and that go nowhere."""
    escaped = {id(e) for h in activity.handovers if h.nonfinite for e in h.causes.values()}
    return [event for event in activity.births if not event.in_float64 or id(event) in escaped]


def chief_finding(activity: Activity, watched: Watched, fmt: Format) -> Finding | None:
    """The earliest of the worst. Among warnings, a NaN or an inf comes before lost digits."""
    return max(
        _findings(activity, watched, fmt),
        key=lambda found: (
            VERDICTS.index(found.verdict),
            found.verdict != "unstable" and any(event.count for event in found.events),
            -found.site.step,
        ),
        default=None,
    )


def _findings(activity: Activity, watched: Watched, fmt: Format) -> Iterator[Finding]:
    if watched.raised and watched.raised[0].call.module == activity.name:
        site, reason = watched.raised
        no_kernel = any(sign in reason for sign in _NO_KERNEL)
        yield Finding(
            "undecided" if no_kernel else "unstable", ["error"], site, f"it raised {reason}"
        )
    for handover in activity.handovers:
        if found := _of_handover(handover, fmt, is_harmed(watched, fmt)):
            yield found
    for event in counted_births(activity)[:1]:
        what = "an overflow" if event.mishap == "overflow" else "a NaN or inf"
        text = f"{what} inside it does no harm yet"
        yield Finding("inaccurate", [_KINDS[event.mishap]], event.site, text, [event])


def _of_handover(handover: Handover, fmt: Format, harmed: bool) -> Finding | None:
    causes, backward = handover.causes, handover.site.backward
    what, held = "gradient" if backward else "result", FORMATS[handover.dtype]
    too_large = handover.largest > held.max
    too_small = not backward and 0 < handover.largest < _FEW_STEPS * held.smallest_subnormal

    def finding(verdict: Verdict, text: str, *mishaps: Mishap) -> Finding:
        events = sorted((causes[m] for m in mishaps if m in causes), key=lambda e: e.site.step)
        kinds = [_KINDS[event.mishap] for event in events] or [_KINDS[mishaps[-1]]]
        if backward and handover.nonfinite:
            kinds = [*(kind for kind in kinds if kind != "nan"), "nan-gradient"]
        # A forward event that harms only the gradient does so in the backward pass.
        site = next((e.site for e in events if e.site.backward == backward), handover.site)
        receiver = handover.receiver if too_large or too_small else None
        return Finding(verdict, list(dict.fromkeys(kinds)), site, text, events, receiver)

    small: Mishap = "constant" if "constant" in causes else "underflow"
    if handover.nonfinite or too_small:
        verdict: Verdict = "unstable" if harmed else "inaccurate"
        ending = "" if harmed else ", which does no harm yet"
        if not handover.nonfinite:
            text = f"it passes on a result no larger than {handover.largest:.3g}{ending}"
            return finding(verdict, text, "underflow")
        text = f"it passes on a {what} with NaN or inf in it{ending}"
        birth = causes.get("overflow") or causes["invalid"]
        if birth.in_float64:
            return finding(verdict, text, birth.mishap)
        if birth.mishap == "overflow":
            return finding(verdict, text, "constant", "overflow")
        return finding(verdict, text, small if small in causes else "rounding", "invalid")

    text = f"it passes on a {what} that is off by {percent(handover.error)} of its largest value"
    cause = _cause_of_error(causes)
    # An overflow is no rounding error, however sensitive the module is.
    error = handover.weighty if cause == "overflow" else handover.unexplained
    wrong = error > tolerance(fmt) or handover.beyond_one_eps > NO_DIGIT_RIGHT
    subnormal = max(handover.largest, handover.site.call.gradient_in) < held.smallest_normal
    if wrong and not (backward and (cause == "underflow" or subnormal)):  # a loss scale mends those
        return finding("unstable", text, cause)
    if error > _INACCURATE * _eps(fmt):
        return finding("inaccurate", text, cause)
    if handover.weighty > NO_DIGIT_RIGHT:
        text += "; rounding its inputs could do as much"
        return Finding("inaccurate", ["ill-conditioned"], handover.site, text)
    if handover.error > NO_DIGIT_RIGHT:
        text = f"a row of small results is off by {percent(handover.error)} of its largest value"
        return finding("inaccurate", text, "rounding")
    return None


def _cause_of_error(causes: dict[Mishap, Event]) -> Mishap:
    """An overflow, or else a constant that vanished, or else what came first."""
    if "overflow" in causes or "constant" in causes:
        return "overflow" if "overflow" in causes else "constant"
    underflow, drift = causes.get("underflow"), causes.get("rounding")
    first = underflow and (not drift or underflow.site.step < drift.site.step)
    return "underflow" if first else "rounding"


def percent(share: float) -> str:
    if share < 0.001:
        return "under 0.1%"
    return (
        f"{share:.1%}" if share < 0.1 else f"{share:,.0%}" if share < 1e4 else f"{100 * share:.1e}%"
    )


def _detail(event: Event) -> str:
    fmt = FORMATS[event.dtype]
    operation = event.site.operation.strip("_").replace("to_copy", "cast")
    operation = _PLAIN_NAMES.get(operation, operation)
    differs = f"{operation} differs from float64's"
    if event.size > 1 and event.count:
        differs += f" in {event.count:,} of {event.size:,.0f} elements"
    text = {
        "overflow": f"{operation} reaches {event.size:.6g}, and {fmt.name} ends at {fmt.max:.5g}",
        "invalid": f"{operation} gives NaN or inf",
        "constant": f"the constant {event.size:.3g} is 0 in {fmt.name}",
        "underflow": f"{operation} gives {event.size:.3g}, which is 0 in {fmt.name}",
        "rounding": f"the error first shows at {operation}: {percent(event.size)}",
        "difference": differs,
        "tie": differs,
    }[event.mishap]
    return f"in the backward pass, {text}" if event.site.backward else text


def described(finding: Finding) -> tuple[str, list[Blame]]:
    """An event with no line of the user's behind it, as in a bare Sequential, joins the text."""
    text, blame = finding.text, []
    for event in finding.events:
        origin = event.site.origin
        file, source, columns = located(origin) if origin else ("", "", None)
        if origin and source:
            kind = _KINDS[event.mishap]
            blame.append(Blame(file, origin.line, source, kind, columns, _detail(event)))
        else:
            text += f"; {_detail(event)}"
    return text, blame
