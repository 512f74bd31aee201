"""`--steps`: the rows of an update's states, with what its repetition shows."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace as copy_with

from stablab.commands.rows import located
from stablab.errors import StablabError
from stablab.evaluation import drift
from stablab.evaluation.drift import Drift
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.states import looks_like_an_update, states_of
from stablab.evaluation.witness import command, round_ulps
from stablab.formats import Array
from stablab.graph.node import toposort
from stablab.graph.primitives import ELEMENTWISE
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.results.result import Movement, Result
from stablab.results.rows import LOST_UPDATE, Blame, Row, Witness, jsonable, percent
from stablab.truth.ladder import Batch, batch_size

_MOST_WORK_UNASKED = 2**13  # of one step


def repeat(evaluators: Evaluators, result: Result) -> dict[int, Row]:
    """Add the states' movements to a result. Returns the rows that then change, by their places."""
    study = evaluators.problem.study
    if study.steps:
        return dict(_failures(evaluators, result, study.steps))
    reference = evaluators.main(evaluators.formats[0]).reference
    is_cheap = study.budget.steps and reference.work <= _MOST_WORK_UNASKED
    if is_cheap and looks_like_an_update(reference.function):
        with suppress(StablabError):  # nobody asked for it
            return dict(_failures(evaluators, result, study.budget.steps))
    return {}


def _evaluator(evaluators: Evaluators, place: int) -> Evaluator:
    return evaluators.get(evaluators.formats[place], DEFAULT_LENGTH)


def _failures(evaluators: Evaluators, result: Result, steps: int) -> Iterator[tuple[int, Row]]:
    widest = int(np.argmax([fmt.precision for fmt in evaluators.formats]))
    if not (states := states_of(_evaluator(evaluators, widest).reference.function)):
        raise StablabError(
            "--steps feeds outputs back into arguments, but no output looks like an argument's "
            "next value. Return it under the argument's name, or change the argument in place"
        )
    fed = ", ".join(f"{k} from output {n}" for k, n in states.items())
    result.notes.append(f"repeated {steps:,} times, taking {fed}; the other arguments stay fixed")
    places = {(x.target, x.dtype, x.output): n for n, x in enumerate(result.results)}
    for evaluator in (_evaluator(evaluators, n) for n in range(len(evaluators.formats))):
        if not batch_size(start := drift.starts(evaluator, states)):
            raise StablabError("--steps starts at typical inputs, but none satisfies --assume")
        measured = drift.measure(evaluator, states, start, steps)
        for function, drifts in zip(evaluator.functions, measured, strict=True):
            compensations = drift.compensations(drifts, evaluator.fmt.eps)
            for name, found in drifts.items():
                place = places[function.target.label, evaluator.fmt.name, states[name]]
                row, point = result.results[place], _worst(found)
                if name in compensations:
                    note = f"{name} holds only rounding errors, which is its job"
                    if note not in result.notes:
                        result.notes.append(note)
                    row = copy_with(row, kinds=[], where=[], regions=UNSET, blame=[], max_ulp=None)
                    yield place, copy_with(row, verdict="stable", reach=None)
                elif found.is_judged.any():
                    result.curves.movements.append(_movement(place, name, found, point))
                    if _fails(found).sum() > found.is_judged.sum() / 2:
                        inputs = {k: x[point] for k, x in start.items()}
                        yield place, _failing(row, evaluator, function, inputs, name, found)
                elif evaluators.problem.study.steps and row.verdict != "unstable":
                    why = f"the exact {name} does not stay finite"
                    row = copy_with(row, where=[why], regions=UNSET)
                    yield place, copy_with(row, verdict="undecided", reach="typical")


def _fails(found: Drift) -> Array:
    return found.is_lost | found.is_judged & ~np.isfinite(found.errors)


def _worst(found: Drift) -> int:
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(found.errors / found.sizes)
    return int(np.lexsort((shares, _fails(found), found.is_judged))[-1])


def _movement(place: int, name: str, found: Drift, point: int) -> Movement:
    def shares(distances: Array) -> list[float | None]:
        own = distances[1:, point] / (found.sizes[point] or 1)
        return [float(f"{x:.3g}") if np.isfinite(x) else None for x in own]

    exact, computed = shares(found.movement), shares(found.progress)
    return Movement(
        place, name, found.marks[1:].tolist(), exact, computed, found.radius is not None
    )


def _failing(
    row: Row, evaluator: Evaluator, function: BoundFunction, inputs: Batch, name: str, found: Drift
) -> Row:
    """The row with its worst trajectory as the witness, unless one step fails already."""
    point, steps, fmt = _worst(found), int(found.marks[-1]), evaluator.fmt
    kinds = [LOST_UPDATE] if found.is_lost[point] else []
    if (row.verdict, row.reach) == ("unstable", "typical"):
        return copy_with(row, kinds=[*row.kinds, *kinds])
    computed, exact = found.computed[-1, point], found.exact[-1, point]
    with np.errstate(all="ignore"):
        errors = np.where(np.isfinite(computed), np.abs(computed - exact), np.inf)
        ulps = [jsonable(round_ulps(x)) for x in errors / fmt.ulp(exact)]
    radii = np.zeros(len(exact)) if found.radius is None else found.radius[point]
    texts = [_certain_digits(*pair) for pair in zip(exact, radii, strict=True)]
    arguments = {k: x for k, x in inputs.items() if k not in evaluator.problem.weights}
    settings, worst = evaluator.space.settings, int(errors.argmax())
    shown = jsonable(arguments), jsonable(dict(settings)), None, worst, jsonable(computed)
    kept = max(found.progress[-1, point] / found.movement[-1, point], 0) if kinds else 0
    outcome = (
        f"makes {percent(kept) if kept else 'none'} of its movement" if kinds else "is not finite"
    )
    where = f"after {steps:,} steps, {name} {outcome}"
    return copy_with(
        row,
        verdict="unstable",
        certified=found.radius is not None,
        reach="typical",
        beside_calls="your recorded sizes" if evaluator.space.samples else row.beside_calls,
        max_ulp=max(ulps, key=float),
        kinds=list(dict.fromkeys([*kinds, *row.kinds])),
        witness=Witness(*shown, texts, ulps, steps=steps),
        reproduce=f"{command(evaluator, function, arguments, [], settings)} --steps {steps}",
        where=[where],
        regions=UNSET,
        blame=[*_blame(function, row, name, found, worst)] if kinds else [],
    )


def _certain_digits(value: float, radius: float) -> str:
    if not radius:
        return repr(float(value))
    place = Decimal(10) ** int(np.ceil(np.log10(2 * radius)))
    return f"{Decimal(value).quantize(place.normalize()):g}" if abs(value) > place else "0"


def _blame(
    function: BoundFunction, row: Row, name: str, found: Drift, element: int
) -> Iterator[Blame]:
    """The last step that computes the state, which is where it is rounded."""
    if not (formula := function.optional_formula):
        return
    nodes = toposort([formula.root.trace.outputs[row.output or 0]])[::-1]
    computing = (
        x.origin for x in nodes if x.form in ELEMENTWISE and x.op not in ("cast", "detach")
    )
    if origin := next(filter(None, computing), None):
        point, (file, source, columns) = _worst(found), located(origin)
        first, *_, last = found.exact[:, point, element]
        state, change = found.computed[-1, point, element], abs(last - first) / found.marks[-1]
        half = float(function.fmt.ulp(state)) / 2
        detail = (
            f"{name} should change by {change:.2g} a step on average, but at {state:.3g} a change "
            f"below {half:.2g} rounds away. Keep {name} in a wider format, or compensate the sum"
        )
        yield Blame(file, origin.line, source, LOST_UPDATE, columns, detail)
