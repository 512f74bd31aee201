"""A sweep from end to end: from a study to its result."""

from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from stablab.commands import rows
from stablab.commands.assumed import assumed
from stablab.commands.skipping import in_accepted_formats
from stablab.commands.sweep.curves import Measured, curves, maps
from stablab.commands.sweep.drivers import add_drivers
from stablab.commands.sweep.planes import add_planes
from stablab.commands.sweep.schedule import all_totals, forks_formats
from stablab.commands.sweep.steps import repeat
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.notes import Note, sentences
from stablab.evaluation.resolve import resolve
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.parallel.forks import map_forked
from stablab.results.result import Curves, Result

# Rows, each with its target's place; notes; and the libraries' versions.
_Part: TypeAlias = tuple[list[tuple[int, Measured]], tuple[Note, ...], dict[str, str]]


def sweep(study: Study, command: str, progress: Progress | None = None) -> Result:
    """Run `eval`, `sweep` or `compare`."""

    def run(study: Study) -> Result:
        evaluators = Evaluators(resolve(study), whole=command == "eval")
        if command == "compare":
            evaluators.problem.check_comparable()
        result = result_of(Sweeper(evaluators), command, progress)
        for place, row in repeat(evaluators, result).items():
            result.results[place] = row
        return result

    return in_accepted_formats(run, study)


def result_of(sweeper: Sweeper, command: str, progress: Progress | None = None) -> Result:
    """Evaluate all of a sweeper's chunks, and write up what they found."""
    evaluators, formats, op = sweeper.evaluators, sweeper.formats, sweeper.evaluators.problem.op
    parts = []
    if forks_formats(sweeper):
        for part in map_forked(lambda fmt: _part(Sweeper(evaluators, [fmt]), None), formats):
            parts.append(part)
            if progress:
                progress(len(parts) / len(formats), formats[min(len(parts), len(formats) - 1)].name)
    else:
        parts.append(_part(sweeper, progress))
    found = sorted((entry for entries, _, _ in parts for entry in entries), key=lambda x: x[0])
    plotted = [] if command == "eval" else [x for _, x in found]
    return Result(
        command=command,
        formula=op.formula if op else None,
        environment={k: x for _, _, environment in parts for k, x in environment.items()},
        results=[x.row for _, x in found],
        **assumed(evaluators.problem),
        notes=[*evaluators.notes, *sentences(note for _, notes, _ in parts for note in notes)],
        curves=Curves(
            curves(plotted, "error"),
            curves(plotted, "magnitude"),
            curves(plotted, "diagnostic", op.diagnostic.label if op and op.diagnostic else ""),
            maps(plotted),
            planes=[replace(x.plane, row=n) for n, x in enumerate(plotted) if x.plane],
        ),
    )


def _part(sweeper: Sweeper, progress: Progress | None) -> _Part:
    evaluators, found = sweeper.evaluators, []
    with all_totals(sweeper, progress or (lambda done, what: None)) as totals:
        evaluators.forget_branches()
        for fmt in sweeper.formats:
            evaluator_of = partial(evaluators.of_case, fmt)
            measured = {
                key: Measured(rows.row(key, stats, evaluator_of), stats)
                for key, stats in totals.stats[fmt.name].items()
            }
            points = [x for x in totals.points if x.dtype == fmt.name]
            add_drivers(measured, points, evaluator_of)
            add_planes(measured, points, evaluator_of)
            found += [(evaluators.place_of(fmt, key), x) for key, x in measured.items()]
    return found, totals.notes, evaluators.environment()
