"""The fix command."""

from typing import Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import answer
from stablab.cli.flags import Target
from stablab.options.declarations import FIX

NO_FIX = 1  # the exit code


@flags.takes(FIX, "json", without=["jobs", "libraries"])
def fix(target: Target, *, json: bool, **options: Any) -> None:
    """What should I write instead?

    Prints a verified rewrite as a diff. Exits 1 if the function is faulty and none is found.

    \b
    Examples:
      stablab fix softplus:naive
      stablab fix losses.py:focal --range logits=-50:50 --write
      stablab fix 'layers.py:RMSNorm(64)' --calls stablab-calls
    """
    result = answer(stablab.fix, target, options, json)
    if result.fix is None and any(r.verdict in ("inaccurate", "unstable") for r in result.results):
        raise typer.Exit(NO_FIX)
