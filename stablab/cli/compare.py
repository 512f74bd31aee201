"""The compare command."""

from typing import Annotated, Any, NoReturn

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import OUT_HELP, default_folder, present_and_save, take_destination
from stablab.cli.flags import TARGET_HELP
from stablab.cli.output import complain, console, working
from stablab.cli.sweep import sweep_and_save
from stablab.errors import StablabError
from stablab.options.declarations import GATE, SWEEP
from stablab.tested import note_untested

Targets = Annotated[list[str], typer.Argument(metavar="TARGET TARGET...", help=TARGET_HELP)]


@flags.takes(SWEEP, GATE, "junit", "markdown", "json", out=OUT_HELP.format(""))
def compare(targets: Targets, *, json: bool, **options: Any) -> None:
    """Which is better on the same inputs, and where?

    All are judged against one truth: that of --reference, or else of the first target.

    \b
    Examples:
      stablab compare softmax:naive softmax:shifted --dtype float16
      stablab compare softplus:naive softplus:stable --fail-if-worse
    """
    if options["fail_if_worse"]:
        _gate_on_first(targets, options, json)
    for name in (*GATE.options, "junit", "markdown"):
        if options.pop(name) is not None:
            raise StablabError(f"--{name.replace('_', '-')} needs --fail-if-worse")
    sweep_and_save(stablab.compare, targets, options, json)


def _gate_on_first(targets: list[str], options: dict[str, Any], json: bool) -> NoReturn:
    from stablab.cli.ci_reports import CiReports
    from stablab.commands.check.gate import GateRun
    from stablab.options.studyfile import SavedStudy
    from stablab.parallel.isolation import Isolation
    from stablab.report import gate as report
    from stablab.report.terminal import emit
    from stablab.results.check import gate_of

    reports = CiReports(options.pop("junit"), options.pop("markdown"))
    destination = take_destination(options, default_folder(targets))
    study = SavedStudy(" vs ".join(targets), tuple(targets)).overridden(options)
    with Isolation() as isolation, working() as progress:
        outcome = GateRun([study]).check_study(study, isolation, "compare", progress)
    if outcome.result is None:
        complain(outcome.error or "")
    else:
        note_untested(outcome.result.environment)
        outcome.result.gate = gate_of([outcome])
        present_and_save(outcome.result, destination, json)
        emit(["", *report.study(outcome, with_notes=False)], console(stderr=json))
    reports.conclude([outcome], json)
