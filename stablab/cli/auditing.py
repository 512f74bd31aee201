"""The audit command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import default_folder, name_files, present
from stablab.cli.output import print_json, working

Factory = Annotated[
    str,
    typer.Argument(metavar="FILE.py:FACTORY", help="It returns (model, example_inputs)."),
]


@flags.takes(
    *("mode", "device", "seed", "no_plot", "json"),
    dtype="Formats. Default: float16,bfloat16.",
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
    from stablab.gate.rules import Rules
    from stablab.outcome import EXIT_CODES, gravest
    from stablab.report.files import check_folder, save_pictures

    rules, folder = Rules.of({"fail_on": fail_on}), out or default_folder([factory], "audit-")
    check_folder(folder, options["dtype"], plot=not no_plot, audit=True)
    with working() as progress:  # the plots wait until the answer is shown
        result = stablab.audit(factory, out=folder, no_plot=True, progress=progress, **options)
    status = gravest([rules.status_of(row.verdict) for row in result.results] or ["undecided"])
    if json and fail_on is not None:
        print_json({**result.to_dict(), "gate": {"status": status}})
    else:
        present(result, json)
    name_files(folder, [] if no_plot else save_pictures(result, folder), json)
    if fail_on is not None:
        raise typer.Exit(EXIT_CODES.get(status, 0))
