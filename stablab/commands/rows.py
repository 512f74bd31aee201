"""From statistics to the rows of the result document."""

import linecache
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from pathlib import Path

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace as copy_with

from stablab.blame.blame import culprits
from stablab.blame.causes import Culprit
from stablab.blame.evidence import Failure
from stablab.blame.nans import first_infinity, without_value
from stablab.commands import regions
from stablab.evaluation.accuracy import Accuracy, rtol_of
from stablab.evaluation.allowances import HARMLESS
from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.reach import EXTREME, TYPICAL, beside_recorded
from stablab.evaluation.reference import Quantity
from stablab.evaluation.regression import FailingPoint
from stablab.evaluation.stats import ROW_LENGTH, UNDEFINED_AT, Stats, WorstCase, collect
from stablab.evaluation.undefined import arguments_of, with_limit
from stablab.evaluation.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.evaluation.witness import round_ulps, witness
from stablab.formats import Format, spread
from stablab.graph.node import Origin
from stablab.results.rows import (
    REACHES,
    VERDICTS,
    Blame,
    Region,
    Row,
    Tolerances,
    Undefined,
    jsonable,
)
from stablab.storage import short_path
from stablab.truth.elements import with_decimals
from stablab.truth.exact import KNOWN, UNDEFINED, Exact
from stablab.truth.ladder import Goal

_MAX_EXPLAINED = 4  # failures of a row whose kinds are worked out
# Of a large graph's witness: the elements that mpmath confirms, and its operations for each.
_CONFIRMED_OTHERS, _MOST_FOR_OTHERS, _MOST_FOR_THE_WORST, _MOST_FOR_A_FAILURE = (
    3,
    2**11,
    2**15,
    2**18,
)
_OF_THE_WITNESS = ("reach", "beside_calls", "kinds", "witness", "reproduce", "blame", "exception")
_NO_CAUSE = ("", "exception", "ill-conditioned")  # kinds that do not name a step's fault
_PACKAGE_PARENT = Path(__file__).resolve().parents[2]


def row(key: Key, stats: Stats, evaluator_of: Callable[[WorstCase], Evaluator]) -> Row:
    """A result's row, with its witness certified, replayed and blamed."""
    (place, quantity), worst = key, stats.witness
    evaluator = evaluator_of(worst)
    function = evaluator.functions[place]
    exact = _nearest(evaluator, quantity, worst, certify=True)
    example = stats.cases.get(UNDEFINED_AT)
    shown, command = witness(evaluator, function, quantity, worst, exact)

    failures = [f for f in stats.cases.values() if f.level in (INACCURATE, UNSTABLE)]
    # Long rows and large graphs are slow to follow.
    failures = [f for f in failures if f is worst or not (f.long_row or f.exact)]
    failures.sort(key=lambda case: case.rank, reverse=True)
    explained = [
        explain_case(evaluator_of(f), key, f, exact if f is worst else None)
        for f in _varied(failures)
    ]
    kinds = [x.kind for found in explained for x in found if x.kind not in ("", "exception")]
    if stats.level == UNSTABLE and not evaluator.reference.is_certified:
        kinds = [kind for kind in kinds if kind != "ill-conditioned"]  # or it would seem the cause
    elif stats.ill_conditioned:
        kinds.append("ill-conditioned")
    where, found = _where(stats, evaluator.reference.is_certified)
    # Each of an op's sweeps may meet another of a row's kinds. The first region is the one shown.
    if found and len({*kinds} - {"ill-conditioned"}) > 1:
        case = stats.failure_at(found[0].axis, found[0].edges)
        if case and not (case.long_row or case.exact):
            at_edge = (x.kind for x in explain_case(evaluator_of(case), key, case))
            if kind := next((x for x in at_edge if x not in _NO_CAUSE), ""):
                found[0].kind = kind
                kinds.append(kind)
    ulps = stats.bins["ulps", ""]
    middle = np.searchsorted(np.cumsum(ulps["count"]), stats.judged / 2)
    return Row(
        target=function.target.label,
        dtype=evaluator.fmt.name,
        quantity="gradient" if quantity.is_gradient else "value",
        output=None if quantity.is_gradient else quantity.place,
        wrt=quantity.wrt,
        simulated=quantity.is_gradient and function.simulated,
        verdict=VERDICTS[stats.level],
        certified=evaluator.reference.is_certified,
        reach=None if stats.level == STABLE else REACHES[worst.reach],
        beside_calls=_beside_calls(evaluator, worst) if stats.level != STABLE else UNSET,
        points=stats.points,
        unresolved=stats.unresolved,
        excluded=stats.excluded,
        nonfinite=stats.nonfinite,
        undefined=stats.undefined,
        max_ulp=jsonable(round_ulps(ulps["greatest ulp"][-1])) if stats.judged else None,
        median_ulp=jsonable(round_ulps(ulps["greatest ulp"][middle])) if stats.judged else None,
        relative_error=jsonable(_figure(stats.accuracy.relative_error)),
        bias=_figure(stats.accuracy.bias),
        allclose=_tolerances(stats.accuracy, function.precision(quantity.output)),
        kinds=list(dict.fromkeys(kinds)),
        witness=shown,
        reproduce=command,
        where=where,
        regions=found or UNSET,
        blame=_blame(explained[0]) if explained and stats.level != UNDECIDED else [],
        undefined_at=_undefined(evaluator_of(example), key, example, stats) if example else UNSET,
        exception=worst.raised.reason if worst.raised and worst.is_bug else UNSET,
    )


def _figure(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")


def _tolerances(accuracy: Accuracy, fmt: Format) -> Tolerances | None:
    if not (accuracy.count and 2 * accuracy.atol < 1e300):
        return None
    upwards = Context(2, ROUND_CEILING).create_decimal_from_float
    return Tolerances(float(upwards(rtol_of(fmt))), float(upwards(2 * accuracy.atol)))


def with_witness(found: Row, failure: FailingPoint) -> Row:
    """The row with another failing input as its witness, and with that input's verdict."""
    evaluation, key, level = failure.evaluation, failure.key, failure.level
    case = WorstCase.at(evaluation, key, failure.point, level, failure.element)
    stats = replace(collect(evaluation)[key], cases={0: case})
    own = row(key, stats, lambda _: evaluation.evaluator)
    found = copy_with(found, **{name: getattr(own, name) for name in _OF_THE_WITNESS})
    if level == STABLE:  # a NaN or an inf whose truth is out of range, so it has no verdict
        function = evaluation.evaluator.functions[key[0]]
        steps = _without_value(function, key[1], case) or first_infinity(function, case.point)
        return copy_with(found, kinds=[], blame=_blame(steps))
    assert own.witness is not None
    max_ulp = max(found.max_ulp or 0, own.witness.ulp[failure.element] or 0, key=float)
    if VERDICTS[level] != found.verdict:  # these told where it had the other verdict
        found = copy_with(found, where=[], regions=UNSET)
    return copy_with(found, verdict=VERDICTS[level], max_ulp=max_ulp)


def _beside_calls(evaluator: Evaluator, case: WorstCase) -> str | UnsetType:
    if not (evaluator.space.samples and evaluator.space.drawn) or case.reach == EXTREME:
        return UNSET
    if case.reach == TYPICAL:
        return "your recorded values"
    return beside_recorded(evaluator.space, case.point)


def _undefined(evaluator: Evaluator, key: Key, case: WorstCase, stats: Stats) -> Undefined:
    function, quantity, names = evaluator.functions[key[0]], key[1], evaluator.space.domains
    exact = Exact.unresolved(case.computed.shape, decimals=True)
    exact.state[...] = UNDEFINED
    if case.judged.any():
        exact = _nearest(evaluator, quantity, case, certify=True)
    shown, command = witness(evaluator, function, quantity, case, exact)
    found = _without_value(function, quantity, case)
    causes = arguments_of([x.node for x in found if x.node]) or names
    arguments = [name for name in names if name in causes]
    return Undefined(stats.deliberate, stats.stated, arguments, shown, command, _blame(found))


def _without_value(function: BoundFunction, quantity: Quantity, case: WorstCase) -> list[Culprit]:
    element = None if quantity.is_gradient else (quantity.place, case.place)
    return without_value(function, case.point, element, case.raised)


def _varied(failures: Sequence[WorstCase]) -> list[WorstCase]:
    """The worst of each verdict, then the next worst."""
    leaders = [f for n, f in enumerate(failures) if n == 0 or f.level != failures[n - 1].level]
    others = [f for f in failures if not any(f is leader for leader in leaders)]
    return [*leaders, *others][:_MAX_EXPLAINED]


def _nearest(evaluator: Evaluator, quantity: Quantity, case: WorstCase, certify: bool) -> Exact:
    """Of a case's right answers, the one nearest to what was computed."""
    if case.exact:
        return _confirmed(evaluator, quantity, case, case.exact) if certify else case.exact
    reference, goal = evaluator.reference, Goal(evaluator.fmt, certify)
    truth = reference.cached_truth(case.point, goal, quantity.is_gradient)
    exact = truth[quantity.place].map(np.ravel).closest(case.computed, evaluator.fmt)
    if quantity.is_gradient or case.is_bug:
        return exact
    singular = case.judged & np.isnan(case.computed)
    return with_limit(reference, case.point, quantity.place, singular, exact)


def _confirmed(evaluator: Evaluator, quantity: Quantity, case: WorstCase, exact: Exact) -> Exact:
    """A large graph's values with their decimals: by mpmath, for a few that are cheap enough."""
    exact = with_decimals(exact.map(np.copy), evaluator.fmt)
    most = dict.fromkeys(spread(len(exact.near), _CONFIRMED_OTHERS).tolist(), _MOST_FOR_OTHERS)
    most[case.element] = _MOST_FOR_A_FAILURE if case.level == UNSTABLE else _MOST_FOR_THE_WORST
    for n, operations in most.items():
        array = quantity.is_gradient, quantity.place
        element, known = replace(case, element=n).place, exact[n : n + 1]
        if known.state[0] == KNOWN and (formula := evaluator.reference.formula):
            exact[n : n + 1] = formula.element(case.point, *array, element, known, operations)
    return exact


def explain_case(
    evaluator: Evaluator, key: Key, case: WorstCase, exact: Exact | None = None
) -> list[Culprit]:
    """The steps to blame for a failing case, the chief one first."""
    return culprits(evaluator.functions[key[0]], failure_of(evaluator, key[1], case, exact))


def failure_of(
    evaluator: Evaluator, quantity: Quantity, case: WorstCase, exact: Exact | None = None
) -> Failure:
    exact = exact or _nearest(evaluator, quantity, case, certify=False)
    computed, true = (float(x[case.element]) for x in (case.computed, exact.near))
    return Failure(
        case.point,
        quantity.is_gradient,
        quantity.place,
        case.place,
        computed,
        true,
        raised=case.raised,
        ill_conditioned=case.level == INACCURATE and case.ratio <= HARMLESS,
    )


def located(origin: Origin) -> tuple[str, str, tuple[int, int] | None]:
    """The file's short name, the line without its indent, and the expression's place in that."""
    line = linecache.getline(origin.file, origin.line).rstrip()
    indent = len(line) - len(line.lstrip())
    columns = None
    if origin.columns and line:
        start, end = (
            len(line.encode()[:n].decode(errors="ignore")) - indent for n in origin.columns
        )
        columns = start, end
    return _shown(origin.file), line.strip(), columns


def _blame(found: Iterable[Culprit]) -> list[Blame]:
    entries: list[Blame] = []
    for culprit in found:
        if culprit.origin is not None:
            file, source, columns = located(culprit.origin)
            earlier = (entry.kind for entry in entries if entry.kind != "ill-conditioned")
            kind = culprit.kind or next(earlier, "built-in")
            entries.append(Blame(file, culprit.origin.line, source, kind, columns, culprit.detail))
    return entries


def _shown(file: str) -> str:
    """The path from the working folder; or for the catalogue's files, from stablab's."""
    path = short_path(file)
    if path.is_relative_to(_PACKAGE_PARENT):
        path = path.relative_to(_PACKAGE_PARENT)
    return path.as_posix()


def _where(stats: Stats, is_certified: bool) -> tuple[list[str], list[Region]]:
    """Where a row has its verdict: in words, and as regions if those explain it."""
    if stats.level == UNDECIDED and stats.unresolved and not is_certified:
        share = f"{stats.unresolved} of {stats.points} inputs" if stats.points > 1 else "this input"
        return [f"its float64 run is NaN or too noisy at {share}"], []
    if stats.level == UNDECIDED:
        return [stats.why_undecided or ""], []
    if stats.level not in (INACCURATE, UNSTABLE) or stats.points == 1:
        return [], []
    if length := stats.shortest.get(stats.level, stats.witness.long_row):
        region = Region(ROW_LENGTH, [(float(length), None)])
        return [f"only on long rows: {region.describe()}"], [region]
    axes = {axis: bins for (use, axis), bins in stats.bins.items() if use == "error"}
    found = regions.find(axes, VERDICTS[stats.level])
    return [x.describe() for x in found] or regions.share(axes, VERDICTS[stats.level]), found
