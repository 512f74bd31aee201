"""What is wrong with a model against the reference, and which module is the cause.

A module that passes on other values than the reference's module does is `unstable` if that does
harm. The model's outputs are `inaccurate` if their error is above the tolerance, and `unstable` if
it is above 50%, where not even the leading bit is right. Its gradient is `inaccurate` if the error
is above 50% of its length, and `unstable` above 200%, where even its length is wrong. Its direction
alone cannot fail it: that of a deep batch-normalised network is chaotic at initialisation, and such
networks train. An error from a near tie is `inaccurate` at worst, since either side is right.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stablab.commands.audit.findings import NO_DIGIT_RIGHT, Finding, percent, tolerance
from stablab.formats import Format
from stablab.results.rows import VERDICTS, Verdict
from stablab.tracing.torch.watch.recording import SUMS
from stablab.tracing.torch.watch.records import (
    Call,
    CallSite,
    Difference,
    Ending,
    Event,
    Mishap,
    Mismatch,
    Watched,
)

_NO_BIT_RIGHT = 0.5
_WORSE_THAN_REVERSED = 2.0
_GROWS_HERE = "earlier rounding errors grow large here"
_MODEL = CallSite(Call("", 0), "", None, False, 0)


def model_findings(watched: Watched, fmt: Format, local: Sequence[Finding]) -> list[Finding]:
    """Findings beyond the `local` ones, which are of each module's own arithmetic."""
    ending = watched.ending
    if ending is None:
        return []
    failures = [found.site for found in local if found.verdict == "unstable"]
    first_failure = min((site.step for site in failures if not site.backward), default=math.inf)
    findings = [
        _of_mismatch(mismatch, ending, fmt)
        for mismatch in ending.mismatches
        # After a failure the run has wrong values, and what it decides from them differs too.
        if mismatch.site.step < first_failure or (mismatch.cause and not mismatch.cause.from_data)
    ]
    if failures or any(found.verdict == "unstable" for found in findings):
        return findings
    ends = [*_of_outputs(watched, ending, fmt), *_of_gradient(watched, ending, fmt)]
    return findings + sorted(ends, key=lambda found: -VERDICTS.index(found.verdict))[:1]


def _events(difference: Difference | None, fmt: Format) -> list[Event]:
    if difference is None:
        return []
    mishap: Mishap = "tie" if difference.near_tie else "difference"
    return [Event(mishap, difference.site, fmt.name, difference.total, difference.count)]


def _of_mismatch(mismatch: Mismatch, ending: Ending, fmt: Format) -> Finding:
    cause, error = mismatch.cause, percent(mismatch.error)
    # Code may mean to differ by format, as with `finfo.tiny`, so only its outcome counts.
    effect = max(ending.error_beyond_ties, ending.gradient_error or 0)
    harmful = max(effect, ending.mismatch_effect if cause else 0) > tolerance(fmt)
    text = {
        "values": f"it passes on a result that is {error} off the float64 model's",
        "elements": f"{error} of the indices or flags that it passes on differ in float64",
        "shape": "it passes on a result of another shape than the float64 model's",
    }[mismatch.what]
    if cause is None:
        text += "; a constant or a branch may depend on the dtype"
    # An operation with no float64 version passes earlier rounding to the shadows, without a cause.
    certain = cause is not None or mismatch.what != "values" or mismatch.error > NO_DIGIT_RIGHT
    return Finding(
        "unstable" if harmful and certain else "inaccurate",
        ["mismatch"],
        cause.site if cause else mismatch.site,
        text if harmful else f"{text}. That does no harm yet",
        _events(cause, fmt),
    )


def _where_it_grows(watched: Watched, error: float, backward: bool) -> CallSite | None:
    """The first result that passes between modules with half of the final `error`."""
    sites = [
        handover.site
        for activity in watched.activities
        for handover in activity.handovers
        if handover.site.backward == backward and handover.accumulated >= min(error, 1) / 2
    ]
    return min(sites, key=lambda site: site.step, default=None)


def _of_outputs(watched: Watched, ending: Ending, fmt: Format) -> Iterator[Finding]:
    error = ending.error_beyond_ties
    if math.isinf(error):  # the model may pass on an inf that it was given
        error = ending.significant_error
    if error > tolerance(fmt):
        verdict: Verdict = "unstable" if ending.significant_error > _NO_BIT_RIGHT else "inaccurate"
        handovers = [h for a in watched.activities for h in a.handovers if not h.site.backward]
        last = max((h.site for h in handovers), key=lambda site: site.step, default=_MODEL)
        site = _where_it_grows(watched, error, backward=False) or last
        if math.isinf(error):
            text = "the model's outputs are not finite, or of another shape than in float64"
        elif ending.significant_error > tolerance(fmt):
            text = f"the model's outputs are off by {percent(error)} of their largest value"
            text += f"; {_GROWS_HERE}"
        else:
            text = "an output of the model is near zero, and its digits are lost to rounding"
        yield Finding(verdict, ["amplification"], site, text)
    elif ending.tie and ending.output_error > tolerance(fmt):
        size, is_mask = ending.output_error, ending.tie.site.operation in SUMS
        cause = "a mask covers a whole row" if is_mask else "a near tie falls the other way"
        effect = "in shape" if math.isinf(size) else f"by up to {percent(size)}"
        text = f"{cause}, so the outputs differ from float64's {effect}"
        text += f". Apart from that, their error is {percent(error)}"
        yield Finding("inaccurate", ["near-tie"], ending.tie.site, text, _events(ending.tie, fmt))


def _of_gradient(watched: Watched, ending: Ending, fmt: Format) -> Iterator[Finding]:
    error, worst = ending.gradient_error or 0, ending.worst_gradient_error
    if not ending.gradients_finite:
        return
    if (wrong := ending.wrong_constant) and worst > NO_DIGIT_RIGHT:
        text = f"it puts a gradient of the model off by {percent(worst)} of its length"
        site = replace(wrong.site, backward=True)
        yield Finding("unstable", ["mismatch"], site, text, _events(wrong, fmt))
    if error <= _NO_BIT_RIGHT:
        return
    text = f"the model's gradient is off by {percent(error)} of its length"
    handovers = [h for a in watched.activities for h in a.handovers if h.site.backward]
    if first := _where_it_grows(watched, error, backward=True):
        verdict: Verdict = "unstable" if error > _WORSE_THAN_REVERSED else "inaccurate"
        yield Finding(verdict, ["amplification"], first, f"{text}; {_GROWS_HERE}")
    elif handovers and not any("underflow" in h.causes for h in handovers):  # a loss scale's job
        # No error is large beside the gradients that came in, so the true one nearly cancels.
        last = max(handovers, key=lambda h: h.accumulated * h.site.call.gradient_in)
        yield Finding("inaccurate", ["ill-conditioned"], last.site, f"{text}, and is near zero")
