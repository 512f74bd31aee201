"""The scan command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from stablab.cli import flags
from stablab.cli.answers import OUT_HELP, RESULTS
from stablab.cli.flags import GATE_HELP
from stablab.cli.output import console, print_json, working, wrote
from stablab.options.declarations import SCAN
from stablab.tested import note_untested

Places = Annotated[
    list[str], typer.Argument(metavar="FILE|FOLDER|MODULE...", help="Such as src or optax.losses.")
]


@flags.takes(
    SCAN,
    "junit",
    "markdown",
    "json",
    out=OUT_HELP.format("scan-"),
    samples="Inputs to draw for each format. Default: fewer for a costlier function.",
    reference="With float64, trace nothing. By default, only what cannot be traced is judged so.",
    fail_on=GATE_HELP,
    timeout="Skip a function that takes longer. Default: 120.",
)
def scan(
    places: Places, *, json: bool, junit: Path | None, markdown: Path | None, **options: Any
) -> None:
    """Which functions here are unsafe?

    Exits 0, unless --fail-on or --baseline makes it a gate. The functions run in a sandbox.

    \b
    Examples:
      stablab scan examples/losses.py
      stablab scan examples/ci/kernels.py --fail-on unstable --save studies.toml
    """
    from stablab.cli.ci_reports import CiReports
    from stablab.commands.scan.scan import scan as run
    from stablab.report import folders, gate, scan_files
    from stablab.report import scan as view
    from stablab.report.terminal import emit

    reports, given = CiReports(junit, markdown), SCAN.parse(options)
    name = " ".join(
        [
            "scan",
            *(Path(place).resolve().stem if Path(place).exists() else place for place in places),
        ]
    )
    folder = given.out or folders.for_scan(RESULTS, name)
    scan_files.check(folder, given.save)
    with working() as progress:
        found = run(places, given.replace(progress=progress))
    note_untested(found.result.environment)
    found.result.name, screen = name, console(stderr=json)
    emit(view.lines(found.result, given.fail_on, found.reused, screen.width), screen)
    if found.result.gate:
        emit(gate.of_scan(found.outcomes), screen)
    if json:
        print_json(found.result)
    for path in (*scan_files.save(found.result, found.studies, folder, given.save), *found.written):
        wrote(path, json)
    reports.conclude(found.outcomes, json, is_gate=bool(found.result.gate))
