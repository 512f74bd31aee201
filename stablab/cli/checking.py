"""The gates: check, and compare --fail-if-worse."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from stablab.cli import flags
from stablab.cli.answers import check_folder, default_folder, present, save
from stablab.cli.output import complain, console, print_json, working, wrote

if TYPE_CHECKING:
    from stablab.cli.ci_reports import CiReports
    from stablab.outcome import Outcome
    from stablab.studyfile import SavedStudy

Named = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STUDIES.toml | TARGET]...",
        help="Default: stablab.toml, else [tool.stablab] in pyproject.toml.",
    ),
]


@flags.takes(*flags.SWEEP, *flags.GATE, "baseline", "update_baseline", "timeout", "json")
def check(
    named: Named = None,
    *,
    json: bool,
    update_baseline: bool,
    junit: Path | None,
    markdown: Path | None,
    **overrides: Any,
) -> None:
    """Does CI pass?

    Exits 0 if so, 1 if not, 2 on bad input, 3 if it could not be judged.
    Flags override the files. A study file runs the code that it names.

    \b
    Examples:
      stablab check losses.py:focal --dtype float16
      stablab check --baseline stablab-baseline.json --junit stability.xml
    """
    from stablab.cli.ci_reports import CiReports
    from stablab.gate.checking import Gate
    from stablab.isolation import Isolation
    from stablab.outcome import gate_document
    from stablab.report import gate as report
    from stablab.report.terminal import emit
    from stablab.result import joined
    from stablab.saved import overridden

    reports = CiReports(junit, markdown)
    gate = Gate([overridden(study, overrides) for study in _studies(named)], update_baseline)
    outcomes, screen = [], console(stderr=json)
    with Isolation() as isolation:
        for study in gate.studies:
            with working() as progress:
                outcomes.append(outcome := gate.judge(study, isolation, "check", progress))
            emit(report.study(outcome), screen)
            if outcome.error is not None:
                complain(
                    f"study {study.name!r}{f' of {study.file}' * bool(study.file)}: {outcome.error}"
                )
    emit(report.closing(outcomes), screen)
    if json:
        results = [outcome.result for outcome in outcomes if outcome.result]
        errors = {outcome.name: outcome.error for outcome in outcomes if outcome.error is not None}
        print_json({**joined("check", results, errors).to_dict(), "gate": gate_document(outcomes)})
    for path in gate.save():
        wrote(path, json)
    _conclude(outcomes, reports, json)


def gate_on_first(
    targets: list[str], options: dict[str, Any], out: Path | None, no_plot: bool, json: bool
) -> NoReturn:
    from stablab.cli.ci_reports import CiReports
    from stablab.gate.checking import Gate
    from stablab.isolation import Isolation
    from stablab.outcome import gate_document
    from stablab.report import gate as report
    from stablab.report.terminal import emit
    from stablab.saved import overridden
    from stablab.studyfile import SavedStudy

    reports = CiReports(options.pop("junit"), options.pop("markdown"))
    check_folder(targets, out, options["dtype"], no_plot)
    study = overridden(SavedStudy(" vs ".join(targets), tuple(targets)), options)
    with Isolation() as isolation, working() as progress:
        outcome = Gate([study]).judge(study, isolation, "compare", progress)
    if outcome.result is None:
        complain(outcome.error or "")
    else:
        if json:
            print_json({**outcome.result.to_dict(), "gate": gate_document([outcome])})
        else:
            present(outcome.result, json)
        save(outcome.result, out or default_folder(targets), no_plot, json)
        emit(["", *report.study(outcome, with_notes=False)], console(stderr=json))
    _conclude([outcome], reports, json)


def _studies(named: list[str] | None) -> list["SavedStudy"]:
    from stablab.studyfile import SavedStudy, default_file, distinct, read_studies

    words = list(dict.fromkeys(named or [str(default_file())]))
    files = [word for word in words if word.lower().endswith(".toml")]
    targets = [SavedStudy(word, (word,)) for word in words if word not in files]
    return distinct([*read_studies(files), *targets])


def _conclude(outcomes: Sequence["Outcome"], reports: "CiReports", json: bool) -> NoReturn:
    """Tell the CI system, and exit."""
    from stablab.outcome import exit_code
    from stablab.report import ci

    if os.environ.get("GITHUB_ACTIONS") == "true":
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
        for line in (line for outcome in outcomes for line in ci.annotations(outcome, workspace)):
            print(line, file=sys.stderr if json else sys.stdout)
    reports.write(outcomes)
    raise typer.Exit(exit_code(outcomes))
