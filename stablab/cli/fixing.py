"""The fix command."""

from typing import Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.measuring import Target
from stablab.cli.output import console, print_json, working

NO_FIX = 1  # the exit code
_FUNCTION = [name for name in flags.FUNCTION if name != "libraries"]


@flags.takes(*_FUNCTION, "range", "shape", "data", "inputs", "samples", "budget", "write", "json")
def fix(target: Target, *, json: bool, **options: Any) -> None:
    """What should I write instead?

    Prints a verified rewrite as a diff. Exits 1 if the function is faulty and none is found.

    \b
    Examples:
      stablab fix softplus:naive
      stablab fix losses.py:focal --range logits=-50:50 --write
    """
    with working() as progress:
        result = stablab.fix(target, progress=progress, **options)
    if json:
        print_json(result)
    else:
        from stablab.report.fix import show

        show(result, console())
    if result.fix is None and any(r.verdict in ("inaccurate", "unstable") for r in result.results):
        raise typer.Exit(NO_FIX)
