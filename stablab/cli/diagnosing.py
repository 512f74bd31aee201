"""The commands that diagnose: explain and hunt."""

from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.measuring import Target
from stablab.cli.output import console, print_json, working

_FLAGS = (*flags.FUNCTION, "range", "shape", "data", "inputs", "samples", "budget", "json")


@flags.takes(*_FLAGS)
def explain(target: Target, *, json: bool, **options: Any) -> None:
    """Which line loses the accuracy, and how?

    Without --at, it looks for the simplest input that fails.

    \b
    Examples:
      stablab explain losses.py:focal --dtype float16
      stablab explain softplus:naive --dtype float16 --at x=12
    """
    with working() as progress:
        result = stablab.explain(target, progress=progress, **options)
    if json:
        print_json(result)
    else:
        from stablab.report.explanation import show

        show(result, console())


@flags.takes(*_FLAGS)
def hunt(target: Target, *, json: bool, **options: Any) -> None:
    """What is the simplest failing input, and which range is safe?

    Your function is searched over every finite value, unless --range says otherwise.

    \b
    Examples:
      stablab hunt softplus:naive
      stablab hunt losses.py:focal --dtype float32 --range targets=0:1
    """
    with working() as progress:
        result = stablab.hunt(target, progress=progress, **options)
    if json:
        print_json(result)
    else:
        from stablab.report.hunting import show

        show(result, console())
