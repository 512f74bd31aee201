"""What is said of a fix, the same on the terminal and on the page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stablab.report import hunt, wording
from stablab.results.result import Fix, NoFix, Offer, Result
from stablab.results.rows import REACHES, Row

OFFER = "An alternative that changes the function"
FIGURES = "Numbers are the largest error in ulps, on the same inputs."
PARTLY = "partly fixed"


class Fact(NamedTuple):
    """A labelled sentence. Its tone is "plain", "caution" or "fault"."""

    label: str
    words: str
    tone: str = "plain"


def outcome(before: Sequence[Row], fix: Fix) -> str:
    """How far the fix goes: "fixed", "fixed for plausible inputs" or "partly fixed"."""
    if not (left := _at_fault(fix.results, before)):
        return "fixed"
    if _nearest(left) > _nearest(_at_fault(before, before)):
        return f"fixed for {REACHES[_nearest(left) - 1]} inputs"
    return PARTLY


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
        yield Fact("Next", f"{when}`stablab hunt` with the same flags gives the range that is safe")


def without_a_fix(result: Result) -> Iterator[Fact]:
    why = result.no_fix or NoFix("nothing could be judged", out_of_time=False)
    yield Fact("Why", why.reason)
    yield Fact("Next", _next_step(result.results, why))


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
    return f"{wording.worst_error(row)}{', ill-conditioned' * explained}"


def listed(words: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _at_fault(rows: Sequence[Row], before: Sequence[Row]) -> list[Row]:
    """Those with the verdict that a fix of `before` is to be rid of."""
    verdict = "unstable" if any(row.verdict == "unstable" for row in before) else "inaccurate"
    return [row for row in rows if row.verdict == verdict]


def _nearest(rows: Sequence[Row]) -> int:
    """The nearest reach among the rows, as a place in REACHES."""
    return min((REACHES.index(row.reach) if row.reach else 0 for row in rows), default=0)


def _next_step(rows: Sequence[Row], why: NoFix) -> str:
    if not (failing := _at_fault(rows, rows)):
        return "give a --range in which the function is defined"
    ranged = all(map(hunt.has_safe_range, failing))
    flags = "the --range that you need"
    if why.out_of_time:  # each format takes its share of the time
        several = len({row.dtype for row in rows}) > 1
        flags = f"a larger --budget, or only the {'--dtype and ' * several}--range that you need"
    return (
        f"{'keep the inputs in the safe range below, or ' * ranged}run fix again with {flags}. "
        "`stablab explain` shows each step, for a rewrite by hand"
    )


def _evidence(fix: Fix) -> str:
    shapes = f", also at {fix.other_shapes} other shape{'s' * (fix.other_shapes > 1)}"
    others = listed(fix.other_formats, "or") if fix.other_formats else ""
    formats = f", nor in a spot check of {others}" if others else ""
    return (
        f"the same exact function{shapes * bool(fix.other_shapes)}; better on "
        f"{fix.fresh_inputs:,} fresh inputs and under a hunt; worse on none of them, "
        f"nor at other signs, sizes and infinities{formats}"
    )
