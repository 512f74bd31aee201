"""A clamp that removes NaN and inf by changing the function, and the bias that it adds.

It is offered where the same function has no fix but the last resort, and is never written.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from stablab.commands.fix import masks
from stablab.commands.fix.comparison import ORIGINAL, Rewritten, results
from stablab.commands.fix.editing import Edit, apply
from stablab.commands.fix.moves import distances
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.source import Source
from stablab.commands.fix.template import DoesNotApply
from stablab.errors import StablabError
from stablab.evaluation.reach import TYPICAL
from stablab.evaluation.replay import Inputs
from stablab.evaluation.verdict import UNSTABLE
from stablab.formats import FLOAT64, Array
from stablab.results.result import Offer
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Goal, batch_size

# Each gentler one is tried first: how near a singularity an operand may come, and how large an
# exponent may be.
_LIMITS = ((1e-12, 80), (1e-7, 40), (1e-4, 20), (1e-2, 5))
_MOST_SITES, _SHARE = 4, 1 / 8
_ILL_CONDITIONED = 1 / 4  # the share of the failures that may stay inaccurate
_CHANGED = 2.0**-40  # of a result; a smaller difference is the rounding of constants


def offer(
    sampler: Sampler, source: Source, blamed: Collection[str], known: Sequence[Inputs]
) -> Offer | None:
    """The gentlest clamp after which all the `known` NaN and inf failures are finite."""
    studied = (x for x in known if sampler.is_studied(x.evaluator))
    failures = [y for x in studied if batch_size((y := _nonfinite_failures(sampler, x)).batch)]
    seen = set()
    for change, text in _clamped(source, blamed) if failures else ():
        if text not in seen:
            seen.add(text)
            rewrite = Rewritten(f"{source.name} (clamped)", source.load(text))
            with suppress(StablabError):
                is_finite = all(_is_finite(x, rewrite) for x in failures)
                if is_finite and all(_is_accurate(x, rewrite) for x in failures):
                    text = source.laid_out(text)
                    bias, changed, largest = _differences(sampler, rewrite, failures)
                    return Offer(
                        change=change,
                        source=source.module(text),
                        diff=source.diff(text),
                        failures=sum(batch_size(x.batch) for x in failures),
                        bias=bias,
                        changed=changed,
                        largest_change=largest,
                    )
    return None


def _nonfinite_failures(sampler: Sampler, inputs: Inputs) -> Inputs:
    rows = sampler.evaluate(inputs, again=True).of(ORIGINAL).values()
    fails = np.any([row.level == UNSTABLE for row in rows], axis=0)
    found = np.hstack(results(inputs, inputs.evaluator.functions[ORIGINAL]))
    return inputs.some(fails & ~np.isfinite(found).all(axis=1))


def _is_finite(inputs: Inputs, rewrite: Rewritten) -> bool:
    function = rewrite.on(inputs.evaluator)
    return function is not None and bool(np.isfinite(np.hstack(results(inputs, function))).all())


def _is_accurate(inputs: Inputs, rewrite: Rewritten) -> bool:
    """Whether most values are near their own exact ones, or the clamp only hides a cancellation."""
    function, fmt = rewrite.on(inputs.evaluator), inputs.evaluator.fmt
    assert function is not None
    (_, exact), (computed, _) = _exact_values(inputs, rewrite), results(inputs, function)
    size = np.nan_to_num(np.abs(exact)).max(axis=1, keepdims=True)
    is_off = np.abs(computed - exact) > fmt.eps**0.5 * size + fmt.smallest_normal
    return bool(is_off.any(axis=1).mean() <= _ILL_CONDITIONED)


def _clamped(source: Source, blamed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each change in words, with the new text: one step near the blame, and then all of them."""
    readings = source.readings(source.text)
    for margin, cap in _LIMITS:
        for reading in readings:
            distance = distances(reading, blamed)
            sites = sorted(reading.sites, key=distance.__getitem__)
            found = [x for site in sites for x in _clamps(reading, site, margin, cap)][:_MOST_SITES]
            together = {site: x for _, edit in found for site, x in edit.changes.items()}
            if len(together) > 1 and all(x.parent not in together for x in together):
                found.append((", and ".join(dict.fromkeys(x for x, _ in found)), Edit(together)))
            for change, edit in found:
                with suppress(DoesNotApply):
                    yield change, apply(reading, edit)


def _clamps(reading: Reading, site: Site, margin: float, cap: int) -> Iterator[tuple[str, Edit]]:
    make, op = reading.make, site.term.op
    for filling, array in masks.huge_fillings(reading, site):
        yield "fills with the format's lowest number", Edit({filling: make("lowest", array)})
    for edit in masks.saturating_cast(reading, site):
        yield "keeps a cast within its format's range", edit
    if (operand := masks.hazardous_operand(reading, site)) is None:
        return
    limits: tuple[float, ...]
    if op in ("exp", "expm1"):
        clamp, limits = "minimum", (cap,)
    elif op in ("sinh", "cosh", "asin", "acos", "atanh"):
        size = cap if op in ("sinh", "cosh") else 1 - margin
        clamp, limits = "clip", (-size, size)
    else:
        clamp, limits = "maximum", (margin - 1 if op == "log1p" else margin,)
    what = {"div": "a divisor", "pow": "a power's base"}.get(op, f"the operand of {op}")
    where = {"minimum": "at or below {}", "maximum": "at or above {}", "clip": "between {} and {}"}
    new = make(clamp, operand.term, *map(make.number, limits))
    yield f"keeps {what} {where[clamp].format(*limits)}", Edit({operand: new})


def _differences(
    sampler: Sampler, rewrite: Rewritten, failures: Sequence[Inputs]
) -> tuple[float | None, float, float]:
    """Between the exact values: the bias, the share of inputs that change, the largest change."""
    fresh = sampler.fresh(failures[0].evaluator.fmt, _SHARE)
    typical, changed, largest = [], [], 0.0
    for inputs in [*fresh, *failures]:
        old, new = _exact_values(inputs, rewrite)
        is_known = np.isfinite(old) & np.isfinite(new)
        old = np.where(is_known, old, 0)
        change = np.where(is_known, new, 0) - old
        largest = max(largest, float(np.abs(change).max(initial=0)))
        if any(inputs is x for x in fresh):
            changed.append((np.abs(change) > _CHANGED * np.abs(old)).any(axis=1))
            counts = is_known & (np.asarray(inputs.reach) == TYPICAL).reshape(-1, 1)
            typical.append(np.stack([old[counts], change[counts]]))
    values, changes = np.hstack(typical)
    size = float(np.sqrt(np.mean(values**2))) if len(values) else 0
    return float(changes.mean()) / size if size else None, float(np.hstack(changed).mean()), largest


def _exact_values(inputs: Inputs, rewrite: Rewritten) -> Iterator[Array]:
    """The original's and the rewrite's, as (points, elements), with NaN where there is none."""
    for function in (inputs.evaluator.functions[ORIGINAL], rewrite.on(inputs.evaluator)):
        if function is None:
            raise StablabError("the clamp does not run on longer rows")
        truth = function.formula.values(inputs.batch, Goal(FLOAT64, tolerance=1))
        known = (np.where(y.state == KNOWN, y.near, np.nan) for y in truth)
        yield np.hstack([y.reshape(len(y), -1) for y in known])
