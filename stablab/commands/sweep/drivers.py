"""The driver of a fault: the quantity that best tells its failing inputs from the others.

A sweep plots errors against each input's largest element, which often explains nothing. Once a row
is blamed, the quantities of the blamed steps are tried on the same inputs. The best is its axis.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from stablab.blame import quantities
from stablab.commands import regions
from stablab.commands.rows import located
from stablab.commands.sweep.curves import Measured
from stablab.commands.sweep.points import KeptPoints, by_length, joined
from stablab.evaluation.bins import Bins
from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.stats import CURVE_BITS, LARGEST_INPUT, Errors, WorstCase, reach_bins
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.formats import Array
from stablab.graph.node import Node, toposort
from stablab.imports import split_target
from stablab.results.rows import VERDICTS, Region
from stablab.truth.ladder import Batch, concatenate

_EXPLAINS = 0.35  # the least score of a driver that is given a region
_BY_CHANCE = 1e-5  # and the greatest chance that so many failures would fall in that anyway
_MOST_SPANS = 2  # a region of the largest input that has more says little
_AS_GOOD = 0.07  # a plainer quantity or region is preferred if its score is this close


class _Fit(NamedTuple):
    """How well a quantity tells the failures apart, if only those from `low` to `high` count."""

    score: float = 0
    is_chance: bool = True
    low: float = -np.inf
    high: float = np.inf


def add_drivers(
    measured: Mapping[Key, Measured],
    parts: Sequence[KeptPoints],
    evaluator_of: Callable[[WorstCase], Evaluator],
) -> None:
    """Give one format's failing rows their drivers: as axes, and as regions if they have any."""
    axes: dict[str, Array] = {}
    swept = {axis for x in measured.values() for _, axis in x.stats.bins}
    for key, measurement in measured.items():
        is_explained = any(x.axis != LARGEST_INPUT for x in measurement.row.regions or ())
        if measurement.stats.level not in (INACCURATE, UNSTABLE) or is_explained:
            continue
        witness = measurement.stats.witness
        groups = by_length(parts, witness, key)
        if witness.length not in groups:
            continue
        groups[witness.length] = groups.pop(witness.length)  # last, as the witness itself is
        points, evaluator = joined([*groups.values()]), evaluator_of(witness)
        candidates = _all_candidates(measurement, key, groups, evaluator_of)
        if not (found := _driver(measurement, points.errors[key], *candidates)):
            continue
        measurement.driver, x, region = found
        steps = _blamed_steps(measurement, evaluator, key)
        marks = quantities.marks(steps, witness.point, measurement.driver, evaluator.fmt)
        # One of the sweep's axes, or another row's driver, may be something else of that name.
        measurement.driver = next(
            name
            for name in _names(measurement.driver, measurement.row.target)
            if name not in swept and np.array_equal(axes.setdefault(name, x), x, equal_nan=True)
        )
        if region:
            region = replace(region, axis=measurement.driver)
            measurement.row = replace(measurement.row, where=[region.describe()], regions=[region])
        elif measurement.row.regions:
            bins = {
                k: b
                for (use, k), b in measurement.stats.bins.items()
                if use == "error" and k in swept
            }
            measurement.row = replace(
                measurement.row, where=regions.share(bins, measurement.row.verdict), regions=UNSET
            )
        for other in (k for k in points.errors if k[1] == key[1]):
            measured[other].stats.bins["error", measurement.driver] = points.errors[other].along(x)
            measured[other].stats.bins["reach", measurement.driver] = reach_bins(x, points.reach)
            measured[other].stats.marks[measurement.driver] = marks


def _names(driver: str, target: str) -> Iterator[str]:
    """Ever more specific names for a driver's axis."""
    specific = f"{driver} in {split_target(target)[1] or target}"
    return chain([driver, specific], (f"{specific} ({n})" for n in count(2)))


def _driver(
    measurement: Measured,
    errors: Errors,
    of_arguments: dict[str, Array],
    of_steps: dict[str, Array],
) -> tuple[str, Array, Region | None] | None:
    """The plainest of the best candidates, with its values and its region.

    If none explains the failures, it is the chief blamed step's operand, with no region.
    """
    if not (fails := errors.judged & (errors.level >= measurement.stats.level)).any():
        return None
    candidates = of_arguments | of_steps
    fits = {k: _fit(x[:-1], errors.judged, fails, x[-1]) for k, x in candidates.items()}
    for axis in _best({k: x for k, x in fits.items() if x.score >= _EXPLAINS and not x.is_chance}):
        if region := _region(axis, candidates[axis], fits[axis], errors, measurement.stats.level):
            return axis, candidates[axis][:-1], region
    if not of_steps or any(len(x.spans) <= _MOST_SPANS for x in measurement.row.regions or ()):
        return None
    axis = next(iter(of_steps))
    return axis, candidates[axis][:-1], None


def _best(fits: Mapping[str, _Fit]) -> list[str]:
    best = max((fit.score for fit in fits.values()), default=0)
    return [name for name, fit in fits.items() if fit.score >= best - _AS_GOOD]


def _region(axis: str, x: Array, fit: _Fit, sampled: Errors, level: int) -> Region | None:
    """The region of a fit. The last of `x` is the witness's, which the sample may have missed."""
    errors = Errors(*map(np.append, sampled, (True, level, np.nan, False)))
    fails = errors.judged & (errors.level >= level)
    inside = fails & (x >= fit.low) & (x <= fit.high)
    inside[-1] = not np.isnan(x[-1])
    low, high = float(x[inside].min()), float(x[inside].max())
    if fit.low == -np.inf and fit.high == np.inf:
        region = regions.along(axis, errors.along(x), VERDICTS[level])
    elif low == high == 0:
        region = Region(axis, [(low, high)])
    else:
        region = Region(axis, [(low, None) if fit.high == np.inf else (None, high)])
    if not (region and region.edges):
        return None
    return replace(region, elsewhere=int((fails & ~inside).sum()))


def _all_candidates(
    measurement: Measured,
    key: Key,
    groups: Mapping[int | None, KeptPoints],
    evaluator_of: Callable[[WorstCase], Evaluator],
) -> list[dict[str, Array]]:
    """The quantities of the arguments and of the blamed steps: at each point, then the witness."""
    witness, found = measurement.stats.witness, []
    for length, points in groups.items():
        evaluator, batch = evaluator_of(dataclasses.replace(witness, length=length)), points.batch
        if length == witness.length:
            batch = concatenate([batch, {name: witness.point[name] for name in batch}])
        found.append(_candidates(evaluator, _blamed_steps(measurement, evaluator, key), batch))
    merged = (
        {k: np.concatenate([x[k] for x in parts]) for k in parts[0] if all(k in x for x in parts)}
        for parts in zip(*found, strict=True)
    )
    return [{name: _finite(x) for name, x in group.items() if _varies(x)} for group in merged]


def _candidates(
    evaluator: Evaluator, steps: Sequence[Node], batch: Batch
) -> list[dict[str, Array]]:
    used = {x.params["name"] for x in toposort(steps) if x.op == "input"}
    names = [k for k in evaluator.space.wrt if k not in evaluator.problem.weights]
    names = [k for k in names if k in used] or names
    return [quantities.of_arguments(batch, names), quantities.of_steps(steps, batch)]


def _blamed_steps(measurement: Measured, evaluator: Evaluator, key: Key) -> list[Node]:
    """The nodes of the blamed expressions on the witness's way, the chief one's first."""
    formula = evaluator.functions[key[0]].optional_formula if measurement.row.blame else None
    if not formula or formula.is_large:
        return []
    path, witness = formula.root, measurement.stats.witness
    if witness.length == evaluator.space.length:
        path, _ = next(formula.paths_as_computed(witness.point), (path, None))
    nodes = toposort((path.trace.as_written or path.trace).outputs)
    blamed = [(x.line, x.file, x.source, x.columns) for x in measurement.row.blame]
    lines = {x.line for x in measurement.row.blame}
    places = {
        x.origin: (x.origin.line, *located(x.origin))
        for x in nodes
        if x.origin and x.origin.line in lines
    }
    ranks = {origin: blamed.index(place) for origin, place in places.items() if place in blamed}
    ranked = [(ranks[x.origin], x) for x in nodes if x.origin in ranks]
    return [node for _, node in sorted(ranked, key=lambda pair: pair[0])]


def _varies(x: Array) -> bool:
    finite = x[np.isfinite(x)] / 2
    return bool(len(finite) and np.ptp(finite) > np.abs(finite).max() / 10)


def _finite(x: Array) -> Array:
    """The values, with each infinity at the end of the finite ones."""
    finite = x[np.isfinite(x)]
    return x.clip(finite.min(), finite.max()) + 0.0


def _fit(x: Array, judged: Array, fails: Array, witness: float) -> _Fit:
    """The better of the region of all the failures, and one side that holds most, and the witness.

    The score is the correlation between failing and lying in the region: 1 if they are the same.
    """
    known, total, failed = judged & ~np.isnan(x), float(judged.sum()), float(fails.sum())
    columns = {"count": None, "count failed": fails[known]}
    bins = Bins.of(x[known], CURVE_BITS, {**columns, "least x": x[known], "greatest x": x[known]})
    tried, hit = bins["count"], bins["count failed"]

    def best(inside: Array, hits: Array, allowed: Array | bool = True) -> tuple[_Fit, int]:
        spread = np.sqrt(inside * (total - inside) * failed * (total - failed)).clip(1)
        scores = (hits * total - inside * failed) / spread - _AS_GOOD * (hits < failed)
        scores = scores * (allowed & (hits > failed / 2) & (inside < tried.sum()))
        n = int(scores.argmax())
        ways = _log_ways(inside[n], hits[n]) + _log_ways(total - inside[n], failed - hits[n])
        return _Fit(float(scores[n]), ways - _log_ways(total, failed) > math.log(_BY_CHANCE)), n

    if not (runs := regions.runs(hit > 0)):
        return _Fit()
    whole, _ = best(
        sum(tried[a : b + 1].sum() for a, b in runs) * np.ones(1), hit.sum(keepdims=True)
    )
    below, last = best(tried.cumsum(), hit.cumsum(), bins["greatest x"] >= witness)
    above, first = best(tried[::-1].cumsum(), hit[::-1].cumsum(), bins["least x"][::-1] <= witness)
    fits = [
        whole._replace(score=whole.score - _AS_GOOD * (len(runs) - 1)),
        below._replace(high=bins["greatest x"][last]),
        above._replace(low=bins["least x"][::-1][first]),
    ]
    return max(fits, key=lambda fit: fit.score)


def _log_ways(count: float, chosen: float) -> float:
    """The logarithm of a binomial coefficient."""
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
