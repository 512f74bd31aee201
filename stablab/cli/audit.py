"""The audit command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import default_folder, name_files, present
from stablab.cli.output import working
from stablab.options.declarations import AUDIT

Factory = Annotated[
    str,
    typer.Argument(metavar="FILE.py:FACTORY", help="It returns (model, example_inputs)."),
]


@flags.takes(
    AUDIT,
    "json",
    fail_on="Exit 1 on this or worse: unstable or inaccurate.",
    out="Where files go. Default: stablab-results/audit-<name>.",
)
def audit(
    factory: Factory,
    *,
    fail_on: str | None,
    json: bool,
    out: Path | None,
    no_plot: bool,
    **options: Any,
) -> None:
    """Which layers of this PyTorch model break in low precision?

    Every operation is watched, forward and backward, against float64.

    \b
    Example:
      stablab audit model.py:build --dtype float16 --fail-on unstable
    """
    from stablab.commands.check.rules import Rules
    from stablab.report.files import check_folder, save_pictures
    from stablab.results.gate import EXIT_CODES, Gate, worst_status

    rules, folder = Rules.of({"fail_on": fail_on}), out or default_folder([factory], "audit-")
    check_folder(folder, AUDIT.parse(options).dtype, plot=not no_plot)
    with working() as progress:  # the plots wait until the answer is shown
        result = stablab.audit(factory, out=folder, no_plot=True, progress=progress, **options)
    status = worst_status([rules.status_of(row.verdict) for row in result.results] or ["undecided"])
    if fail_on is not None:
        result.gate = Gate(status)
    present(result, json)
    name_files(folder, [] if no_plot else save_pictures(result, folder), json)
    if fail_on is not None:
        raise typer.Exit(EXIT_CODES.get(status, 0))
