"""The check command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stablab.cli import flags
from stablab.cli.answers import save
from stablab.cli.output import complain, console, print_json, working, wrote
from stablab.options.declarations import GATE, STUDY, CommandLineOptions
from stablab.tested import note_untested

if TYPE_CHECKING:
    from stablab.options.studyfile import SavedStudy

Named = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STUDIES.toml | TARGET]...",
        help="Default: stablab.toml, else [tool.stablab] in pyproject.toml.",
    ),
]


@flags.takes(
    STUDY, "timeout", GATE, *CommandLineOptions.__annotations__, "out", without=["fail_if_worse"]
)
def check(
    named: Named = None,
    *,
    json: bool,
    update_baseline: bool,
    out: Path | None,
    junit: Path | None,
    markdown: Path | None,
    **overrides: Any,
) -> None:
    """Does CI pass?

    Exits 0 if so, 1 if not, 2 on bad input, 3 if it could not be judged.
    Flags override the files. A study file runs the code that it names.

    \b
    Examples:
      stablab check softplus:stable --dtype float16
      stablab check examples/ci/stablab.toml --junit stability.xml
    """
    from stablab.cli.ci_reports import CiReports
    from stablab.commands.check.gate import GateRun
    from stablab.parallel.isolation import Isolation
    from stablab.report import gate as report
    from stablab.report.files import Destination
    from stablab.report.terminal import emit
    from stablab.results.check import gate_of
    from stablab.results.result import combine_studies

    reports, destination = CiReports(junit, markdown), Destination(out).checked()
    gate = GateRun([study.overridden(overrides) for study in _studies(named)], update_baseline)
    outcomes, screen = [], console(stderr=json)
    with Isolation() as isolation:
        for study in gate.studies:
            with working() as progress:
                outcomes.append(outcome := gate.check_study(study, isolation, "check", progress))
            emit(report.study(outcome), screen)
            if outcome.error is not None:
                origin = f" of {study.file}" if study.file else ""
                complain(f"study {study.name!r}{origin}: {outcome.error}")
    emit(report.closing(outcomes), screen)
    results = [outcome.result for outcome in outcomes if outcome.result]
    errors = {outcome.name: outcome.error for outcome in outcomes if outcome.error is not None}
    combined = combine_studies("check", results, errors, gate_of(outcomes))
    note_untested(combined.environment)
    if json:
        print_json(combined)
    for path in gate.save():
        wrote(path, json)
    if results:
        save(combined, destination, json)
    reports.conclude(outcomes, json)


def _studies(named: list[str] | None) -> list["SavedStudy"]:
    from stablab.options.studyfile import SavedStudy, default_file, distinct, read_studies

    words = list(dict.fromkeys(named or [str(default_file())]))
    files = [word for word in words if word.lower().endswith(".toml")]
    targets = [SavedStudy(word, (word,)) for word in words if word not in files]
    return distinct([*read_studies(files), *targets])
