"""What is said of a fix, the same on the terminal and on the page."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from stablab.plurals import counted
from stablab.report import hunt, wording
from stablab.results.result import Fix, NoFix, Offer, Result
from stablab.results.rows import REACHES, Row

OFFER = "An alternative that changes the function"
FIGURES = "Numbers are the largest error in ulps, on the same inputs."


class Outcome(Enum):
    """What a search for a fix came to."""

    FIXED = "fix found"
    PARTLY = "partial fix found"
    NO_FIX = "no verified fix"


class Fact(NamedTuple):
    """A labelled sentence. Its tone is "plain", "caution" or "fault"."""

    label: str
    words: str
    tone: str = "plain"
    has_code: bool = False  # between backticks, so none of its words may be a user's


def outcome(before: Sequence[Row], fix: Fix) -> Outcome:
    """A fix is partial if it leaves a failure as bad as the worst of these, at inputs as near."""
    left = _at_fault(fix.results, before)
    if not any(row.simulated for row in before):
        left = [row for row in left if not row.simulated]
    reaches = (REACHES.index(row.reach or "extreme") for row in _at_fault(before, before))
    is_partial = left and _nearest(left) <= min(reaches, default=0)
    return Outcome.PARTLY if is_partial else Outcome.FIXED


def extent(before: Sequence[Row], fix: Fix) -> str:
    """How far the fix goes: "fixed", "fixed for plausible inputs" or "partly fixed"."""
    if outcome(before, fix) is Outcome.PARTLY:
        return "partly fixed"
    nearest = _nearest(_at_fault(fix.results, before))
    return f"fixed for {REACHES[nearest - 1]} inputs" if nearest else "fixed"


def facts(before: Sequence[Row], fix: Fix) -> Iterator[Fact]:
    """The rules behind a fix, what it assumes, the evidence for it, and what it leaves."""
    yield Fact("Rules", "; ".join(fix.rules))
    if fix.assumes:
        yield Fact("Assumes", "; ".join(fix.assumes), "caution")
    yield Fact("Verified", _evidence(fix))
    left = _at_fault(fix.results, before)
    for row in left or [x for x in fix.results if x.verdict == "inaccurate"]:
        if row.witness:
            at = (f"{k} = {wording.values(x, row.dtype)}" for k, x in row.witness.inputs.items())
            reach = f" ({row.reach})" if row.reach else ""
            still = f"{row.dtype} {wording.quantity(row, before)}, at {', '.join(at)}{reach}"
            yield Fact(row.verdict.capitalize(), still, "fault")
    if left:
        when = "" if fix.written else "with this change made, "
        advice = f"{when}`stablab hunt` with the same flags gives the range that is safe"
        yield Fact("Next", advice, has_code=True)


def without_a_fix(result: Result) -> Iterator[Fact]:
    why = result.no_fix or NoFix("nothing could be judged", out_of_time=False)
    yield Fact("Why", why.reason)
    yield Fact("Next", _next_step(result.results, why), has_code=True)


def of_offer(offer: Offer) -> Iterator[Fact]:
    effect = f"it {offer.change}. All {offer.failures} inputs tried that gave NaN or inf are finite"
    yield Fact("Effect", effect)
    typical = "" if offer.bias is None else f"{offer.bias:+.2g} of the RMS on typical inputs; "
    bias = (
        f"{typical}values change at {offer.changed:.1%} of a sweep's inputs, by up to "
        f"{offer.largest_change:.2g}. Where it acts, no gradient passes through it"
    )
    yield Fact("Bias", bias, "caution")


def error(row: Row) -> str:
    """A row's figure in the table of before and after."""
    explained = row.verdict == "stable" and "ill-conditioned" in row.kinds
    return wording.worst_error(row) + (", ill-conditioned" if explained else "")


def _at_fault(rows: Sequence[Row], before: Sequence[Row]) -> list[Row]:
    """Those with the verdict that a fix of `before` is to be rid of."""
    verdict = "unstable" if any(row.verdict == "unstable" for row in before) else "inaccurate"
    return [row for row in rows if row.verdict in (verdict, "unstable")]


def _nearest(rows: Sequence[Row]) -> int:
    """The nearest reach among the rows, as a place in REACHES."""
    return min((REACHES.index(row.reach) if row.reach else 0 for row in rows), default=0)


def _next_step(rows: Sequence[Row], why: NoFix) -> str:
    if not (failing := _at_fault(rows, rows)):
        return "give a --range in which the function is defined"
    ranged = all(map(hunt.has_safe_range, failing))
    avoid = "keep the inputs in the safe range below, or " if ranged else ""
    flags = "the --range that you need"
    if why.out_of_time:  # each format takes its share of the time
        needed = "--dtype and --range" if len({row.dtype for row in rows}) > 1 else "--range"
        flags = f"a larger --budget, or only the {needed} that you need"
    return (
        f"{avoid}run fix again with {flags}. "
        "`stablab explain` shows each step, for a rewrite by hand"
    )


def _evidence(fix: Fix) -> str:
    shapes = f", also at {counted(fix.other_shapes, 'other shape')}" if fix.other_shapes else ""
    others = wording.listed(fix.other_formats, "or")
    formats = f", nor in a spot check of {others}" if others else ""
    return (
        f"the same exact function{shapes}; better on "
        f"{fix.fresh_inputs:,} fresh inputs and under a hunt; worse on none of them, "
        f"nor at other signs, sizes and infinities{formats}"
    )
