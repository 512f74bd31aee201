"""The fix command."""

from typing import Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import OUT_HELP, answer, default_folder
from stablab.cli.flags import Target
from stablab.options.declarations import FIX

NO_FIX = 1  # the exit code


@flags.takes(FIX, "json", without=["jobs", "libraries"], out=OUT_HELP.format("fix-"))
def fix(target: Target, *, json: bool, **options: Any) -> None:
    """What should I write instead?

    Prints a verified rewrite as a diff, which --write applies.
    Exits 1 if the function is faulty and none is found.

    \b
    Examples:
      stablab fix softplus:naive
      stablab fix examples/losses.py:softplus --dtype float16
    """
    result = answer(stablab.fix, target, options, json, default_folder([target], "fix-"))
    if result.fix is None and any(r.verdict in ("inaccurate", "unstable") for r in result.results):
        raise typer.Exit(NO_FIX)
