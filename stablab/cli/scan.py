"""The scan command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from stablab.cli import flags
from stablab.cli.answers import RESULTS
from stablab.cli.output import console, print_json, working, wrote
from stablab.options.declarations import SCAN

Places = Annotated[
    list[str], typer.Argument(metavar="FILE|FOLDER|MODULE...", help="Such as src or optax.losses.")
]


@flags.takes(
    SCAN,
    "junit",
    "markdown",
    "json",
    out="For the result and the report. Default: stablab-results/scan-<name>.",
    samples="Inputs to draw for each format. Default: fewer for a costlier function.",
    reference="Only float64: trace nothing. Default: that, for what cannot be traced.",
    fail_on="Be a gate, and fail on this verdict: unstable or inaccurate.",
    timeout="Skip a function that takes longer. Default: 120.",
)
def scan(
    places: Places, *, json: bool, junit: Path | None, markdown: Path | None, **options: Any
) -> None:
    """Which functions here are unsafe?

    Exits 0, unless --fail-on or --baseline makes it a gate. The functions run in a sandbox.

    \b
    Examples:
      stablab scan src
      stablab scan trainlib --calls stablab-calls --fail-on unstable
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
    found.result.name, screen = name, console(stderr=json)
    emit(view.lines(found.result, given.fail_on, found.reused, screen.width), screen)
    if found.result.gate:
        emit(gate.of_scan(found.outcomes), screen)
    if json:
        print_json(found.result)
    for path in (*scan_files.save(found.result, found.studies, folder, given.save), *found.written):
        wrote(path, json)
    reports.conclude(found.outcomes, json, is_gate=bool(found.result.gate))
