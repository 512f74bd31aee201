"""The audit command."""

from typing import Annotated, Any

import typer

from stablab.cli import flags
from stablab.cli.answers import OUT_HELP, default_folder, present_and_save, take_destination
from stablab.cli.flags import GATE_HELP
from stablab.cli.output import working
from stablab.options.declarations import AUDIT

Factory = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FACTORY", help="A function that returns (model, example_inputs)."
    ),
]


@flags.takes(
    AUDIT,
    "json",
    fail_on=GATE_HELP,
    out=OUT_HELP.format("audit-"),
)
def audit(factory: Factory, *, fail_on: str | None, json: bool, **options: Any) -> None:
    """Which layers of this PyTorch model break in low precision?

    Every operation is watched, forward and backward, against float64.

    \b
    Example:
      stablab audit examples/audit/outliers.py:build --dtype float8_e4m3fn
    """
    from stablab.api import unsaved_audit
    from stablab.commands.check.rules import Rules
    from stablab.results.gate import EXIT_CODES, Gate, worst_status

    rules = Rules.of({"fail_on": fail_on})
    destination = take_destination(options, default_folder([factory], "audit-"), AUDIT)
    options["out"] = destination.folder  # for the suspects' files
    with working() as progress:
        result = unsaved_audit(factory, None, AUDIT.parse({**options, "progress": progress}))
    status = worst_status([rules.status_of(row.verdict) for row in result.results] or ["undecided"])
    if fail_on is not None:
        result.gate = Gate(status)
    present_and_save(result, destination, json)
    if fail_on is not None:
        raise typer.Exit(EXIT_CODES.get(status, 0))
