"""Reading an error's trail: what kind of failure it is, and which steps to name.

The culprit is the step that leaves the format's range, or else the one at which the relative error
grows most. A loss of digits has two ends, and both are named: the step that rounded them away, and
the one that exposed it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from mpmath import mp

from stablab.blame.trail import TrailStep, Value
from stablab.graph.node import Node, Origin
from stablab.graph.primitives import ELEMENTWISE, PRIMITIVES, Trait
from stablab.truth.snapshot import EXTREME, Real

_SUBTRACTS_INSIDE = Trait.SINGULAR_AT_1 | Trait.CANCELS_INSIDE
_LONG_CHAIN, _LARGE_GROWTH = 16, 16


@dataclass(frozen=True)
class Culprit:
    """A step that is blamed, with the kind of failure and a sentence on it."""

    kind: str  # empty for a step that only goes with another's
    origin: Origin | None
    detail: str
    node: Node | None = None


def number(x: Real, digits: int = 6) -> str:
    """A number as "%g" would write it, at any size."""
    if not mp.isfinite(x) or x == 0 or 1e-300 < abs(x) < 1e300:
        return f"{float(x) + 0.0:.{digits}g}"
    if abs(mp.mag(x)) > EXTREME:
        return ("-" if x < 0 else "") + ("huge" if abs(x) > 1 else "tiny")
    return str(mp.nstr(mp.mpf(x), digits)).replace(".0e", "e")


def _apart(value: Value) -> tuple[str, str]:
    """The computed and the exact value, with enough digits to tell them apart."""
    digits = 6 if not 0 < value.error < 1e-4 else min(2 - int(math.log10(value.error)) + 1, 17)
    if value.node.dtype == bool:
        return str(bool(value.computed)), str(bool(value.exact))
    return number(value.computed, digits), number(value.exact, digits)


def spell(step: TrailStep) -> str:
    """The operation, on the numbers that it got."""
    op, operands = step.op, [x.computed for x in step.operands[:4]]
    if not operands:
        return "the input" if op == "input" else f"the constant {number(step.result.exact, 15)}"
    if op == "cast":
        return f"{_told_apart(operands)[0]} as {step.result.fmt.name}"
    if step.has(Trait.NORMWISE):
        rows, columns = step.result.node.args[0].shape[-2:]
        return f"{op} of a {rows} × {columns} matrix"
    if len(step.operands) > 3:
        return f"the {_running(step) or op} of {len(step.operands)} terms"
    return written(op, operands)


def _running(step: TrailStep) -> str | None:
    """The word for a step that accumulates along a lane: "sum" or "product"."""
    if step.result.node.form in ELEMENTWISE:
        return None
    return "sum" if step.has(Trait.ADDS) else "product" if step.has(Trait.PRODUCT) else None


def written(op: str, operands: Sequence[float]) -> str:
    """An operation as text, such as "1 - 0.5" or "log(0)"."""
    texts = _told_apart(operands)
    if symbol := PRIMITIVES[op].symbol:
        return (
            f" {symbol} ".join(texts)
            .replace("- -inf", "- (-inf)")
            .replace("+ -", "- ")
            .replace("- -", "+ ")
        )
    return f"{op}({', '.join(texts)})"


def _told_apart(numbers: Sequence[float]) -> list[str]:
    """The numbers, with enough digits to show that each differs from the others and from 1."""
    sizes = {1.0, *(abs(x) for x in numbers if math.isfinite(x))}
    digits = next(n for n in (6, 9, 17) if len({number(x, n) for x in sizes}) == len(sizes))
    return [number(x, digits) for x in numbers]


def classify(trail: Sequence[TrailStep]) -> list[Culprit]:
    """The chief culprit first. Where a NaN or an inf came from comes last, if it is elsewhere."""
    growths = list(map(_growth, trail, [*trail[1:], None]))
    place = max(range(len(trail)), key=lambda n: (growths[n], n))
    step, source = trail[place], trail[-1]
    sums = [s for s in trail if s.has(Trait.ADDS | Trait.PRODUCT)]
    births = _births(trail)
    if left := _first_out_of_range(trail, growths):
        found = [left]
    elif step.has(Trait.NORMWISE) and np.isfinite(step.numbers).all():
        found = _magnified(step, source)
    elif step is source and not math.isfinite(step.result.computed):
        found = []
    elif step is source and _running(step) and len(step.operands) > 2 and not _cancels(step):
        found = [_accumulation(step, len(step.operands))]
    elif len(sums) >= _LONG_CHAIN and growths[place] < _LARGE_GROWTH:
        found = [_accumulation(sums[0], len(sums))]
    elif (
        step is source and growths[place] < _LARGE_GROWTH and len(trail) > 1 and not _cancels(step)
    ):
        found = [_accumulation(trail[0], len(trail), "steps")]
    else:
        found = _loss(step, source)
    named = [x.node for x in found]
    found += [_culprit("", s, _not_a_number(s)) for s in births if s.result.node not in named]
    return [x if x.origin else replace(x, origin=_origin_after(x, trail)) for x in found]


def _culprit(kind: str, step: TrailStep, detail: str) -> Culprit:
    return Culprit(kind, step.result.node.origin, detail, step.result.node)


def _origin_after(culprit: Culprit, trail: Sequence[TrailStep]) -> Origin | None:
    """An input has no line of its own, so it takes that of the step that uses it."""
    nodes = [step.result.node for step in trail]
    users = nodes[: nodes.index(culprit.node)] if culprit.node in nodes else nodes
    return next((node.origin for node in reversed(users) if node.origin), None)


def _growth(step: TrailStep, inner: TrailStep | None) -> float:
    before = step.result if inner is None else inner.result
    if inner is None and step.op == "cast" and step.result.fmt.bits == 8:
        before = step.operands[0]  # beside float8's own eps, its rounding would seem no loss
    error = max(before.error if inner else 0, before.fmt.eps / 2)
    return min(step.result.error, 1) / min(error, 1)


def _births(trail: Sequence[TrailStep]) -> list[TrailStep]:
    """The first step to give an inf and the first to give a NaN, of those that spoil the result."""
    spoiled = [s for s in reversed(trail) if not math.isfinite(s.result.computed)]
    if not spoiled or spoiled[-1] is not trail[0]:
        return []
    first_nan = [s for s in spoiled[1:] if math.isnan(s.result.computed)][:1]
    return spoiled[:1] + ([] if math.isnan(spoiled[0].result.computed) else first_nan)


def _not_a_number(step: TrailStep) -> str:
    detail = f"{spell(step)} gives {number(step.result.computed)}"
    if any(x.truth.absent for x in step.operands):
        return f"{detail}: a branch that is not taken still passes back a zero gradient"
    return detail


def _first_out_of_range(trail: Sequence[TrailStep], growths: Sequence[float]) -> Culprit | None:
    """The first step to leave the range, unless that cost few digits and another cost many."""
    for step, growth in zip(trail, growths, strict=True):
        is_total = step.result.error == math.inf
        matters = growth > 2 and (step.result.error > 1 / 16 or growth**2 >= max(growths))
        if (is_total or matters) and (found := _running_out(step) or _out_of_range(step)):
            return found
    return None


def _out_of_range(step: TrailStep) -> Culprit | None:
    result, fmt = step.result, step.result.fmt
    if not (np.isfinite(step.numbers).all() and mp.isfinite(result.exact)):
        return None
    size, what = abs(result.exact), spell(step)
    if step.op not in ("const", "cast") and (text := number(result.exact))[-1].isdigit():
        what += f" = {text}"
    # Were an operand far off, this step would only be passing that on.
    sound = all(x.error < 1 / 2 for x in step.operands) or step.has(Trait.ADDS)
    is_beyond = math.isinf(result.computed) or (
        math.isnan(result.computed) and not fmt.has_infinity
    )
    if is_beyond and (size > fmt.max or (sound and size > fmt.max / 2)):
        if not sound and not step.numbers.all():
            return None
        limit = number(fmt.max)
        return _culprit("overflow", step, f"{what} overflows {fmt.name}, whose limit is {limit}")
    tiny = 0 < size < fmt.smallest_normal and abs(result.computed) <= fmt.smallest_normal
    exact_zero = step.has(Trait.LOGARITHM | _SUBTRACTS_INSIDE) or (
        step.has(Trait.ADDS) and _cancels(step)
    )
    if tiny and not exact_zero and max((x.error for x in step.operands), default=0) < result.error:
        flushed = result.computed == 0 and size >= fmt.smallest_subnormal
        fate = "is flushed" if flushed else "underflows"
        detail = f"{what} {fate} to {number(result.computed, 3)} in {fmt.name}"
        return _culprit("underflow", step, detail)
    return None


def _running_out(step: TrailStep) -> Culprit | None:
    """A sum or product may leave the range on its way to a result that is inside it."""
    result, fmt = step.result, step.result.fmt
    if not _running(step) or not all(x.error < 1 / 2 for x in step.operands):
        return None
    is_sum, running = _running(step) == "sum", step.operands[0].exact
    if is_sum and math.isfinite(result.computed):
        return None
    for count, term in enumerate(step.operands[1:-1], 2):
        running = running + term.exact if is_sum else running * term.exact
        start = f"the running {_running(step)} reaches {number(running)} after {count} terms"
        if abs(running) > fmt.max and not math.isfinite(result.computed):
            limit = number(fmt.max)
            return _culprit("overflow", step, f"{start}, above {fmt.name}'s limit of {limit}")
        if not is_sum and running and float(fmt.ulp(0)) / abs(running) > min(result.error, 1) / 4:
            return _culprit("underflow", step, f"{start}, which underflows in {fmt.name}")
    if (
        math.isinf(result.computed)
        and abs(result.exact) < fmt.max
        and np.isfinite(step.numbers).all()
    ):
        detail = (
            f"a partial {_running(step)} overflows {fmt.name}, whose limit is {number(fmt.max)}"
        )
        return _culprit("overflow", step, detail)
    return None


def _accumulation(step: TrailStep, count: int, what: str = "terms") -> Culprit:
    computed, exact = _apart(step.result)
    detail = f"rounding builds up over {count} {what}, to {computed} for {exact}"
    return _culprit("accumulation", step, detail)


def _cancels(step: TrailStep) -> bool:
    largest = np.abs(step.numbers).max(initial=0)
    return step.has(Trait.ADDS) and abs(step.result.exact) < largest / 4


def _absorbs(step: TrailStep) -> bool:
    if step.has(Trait.SATURATES):
        return bool(abs(abs(step.result.exact) - 1) < 1 / 16)
    sizes = sorted(abs(x.exact) for x in step.operands if x.exact)
    if step.has(Trait.ADDS) and len(sizes) > 1:
        return bool(sizes[0 if _cancels(step) else -2] < sizes[-1] / 16)
    return False


def _rounding(source: TrailStep) -> Culprit:
    computed = number(source.result.computed, 9 if source.result.fmt.precision < 53 else 17)
    detail = f"{spell(source)} rounds to {computed}"
    if not _absorbs(source):
        return _culprit("", source, detail)
    limit = -1 if source.result.exact < 0 else 1
    lost = "the smaller term" if source.has(Trait.ADDS) else f"its distance from {limit}"
    return _culprit("absorption", source, f"{detail}, which loses {lost}")


def _magnified(step: TrailStep, source: TrailStep) -> list[Culprit]:
    """A solve or a factorisation that makes much of small errors, and where those were made."""
    own = [x for x in step.operands if x.node is step.result.node.args[0]]
    rows, columns = own[0].node.shape[-2:]
    matrix = np.reshape([float(x.exact) for x in own[: rows * columns]], (rows, columns))
    outcome = "{} gives {} instead of {}".format(spell(step), *_apart(step.result))
    if math.isnan(step.result.computed):
        fault = "indefinite" if step.op == "cholesky" else "singular"
        outcome = f"{spell(step)} fails, since rounding has made that {fault}"
    if step.op not in ("eigh", "svd", "expm") and np.isfinite(matrix).all():
        condition = np.linalg.cond(matrix)
        size = number(condition, 2) if condition < 1e15 else "over 1e15"  # as far as float64 sees
        outcome += f"; its condition number is {size}"
    found = [_culprit("cancellation", step, outcome)]
    if source is step:
        return found
    return [*found, _culprit("", source, "the rounding errors that it magnifies are made here")]


def _loss(step: TrailStep, source: TrailStep) -> list[Culprit]:
    """Both ends of a loss of digits."""
    rounding = _rounding(source)
    outcome = "{} gives {} instead of {}".format(spell(step), *_apart(step.result))
    if step is source and not _cancels(step):
        return [replace(rounding, detail=outcome)]
    near_one = step.has(Trait.LOGARITHM) and not rounding.kind
    if _cancels(step) or step.has(_SUBTRACTS_INSIDE) or near_one:
        detail = f"nearly equal numbers cancel, so {outcome}"
        if not step.has(Trait.ADDS):
            detail = f"{outcome}, since only the last digits of its argument count here"
        exposure = _culprit("cancellation", step, detail)
        if step is source:
            lost = replace(rounding, detail="small terms vanish into the large ones first")
            return [exposure, lost] if rounding.kind else [exposure]
        return [exposure, rounding]
    why = "exposing the digits lost before"
    if step.has(Trait.PERIODIC):
        why = "since the whole periods in its argument left few digits for the rest"
    exposure = _culprit("absorption", step, f"{outcome}, {why}")
    return [rounding, exposure] if rounding.kind else [exposure, rounding]
