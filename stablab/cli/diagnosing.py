"""The commands that search: explain, hunt and fix."""

from collections.abc import Callable
from typing import Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.answers import present
from stablab.cli.flags import Target
from stablab.cli.output import working

NO_FIX = 1  # the exit code
_BUDGET = "How long to search. Default: {}."
_SAMPLES = "Inputs of the sweep that it starts from. Default: {}."
_hunts = flags.takes(
    *flags.SEARCH, "json", budget=_BUDGET.format(10), samples=_SAMPLES.format(1024)
)


@_hunts
def explain(target: Target, *, json: bool, **options: Any) -> None:
    """Which line loses the accuracy, and how?

    Without --at, it looks for the simplest input that fails.

    \b
    Examples:
      stablab explain losses.py:focal --dtype float16
      stablab explain softplus:naive --dtype float16 --at x=12
    """
    _answer(stablab.explain, target, options, json)


@_hunts
def hunt(target: Target, *, json: bool, **options: Any) -> None:
    """What is the simplest failing input, and which range is safe?

    Your function is searched over every finite value, unless --range says otherwise.

    \b
    Examples:
      stablab hunt softplus:naive
      stablab hunt losses.py:focal --dtype float32 --range targets=0:1
    """
    _answer(stablab.hunt, target, options, json)


@flags.takes(
    *(name for name in (*flags.SEARCH, "write", "json") if name != "libraries"),
    budget=_BUDGET.format(30),
    samples=_SAMPLES.format(2048),
)
def fix(target: Target, *, json: bool, **options: Any) -> None:
    """What should I write instead?

    Prints a verified rewrite as a diff. Exits 1 if the function is faulty and none is found.

    \b
    Examples:
      stablab fix softplus:naive
      stablab fix losses.py:focal --range logits=-50:50 --write
    """
    result = _answer(stablab.fix, target, options, json)
    if result.fix is None and any(r.verdict in ("inaccurate", "unstable") for r in result.results):
        raise typer.Exit(NO_FIX)


def _answer(command: Callable[..., Any], target: str, options: dict[str, Any], json: bool) -> Any:
    with working() as progress:
        result = command(target, progress=progress, **options)
    present(result, json)
    return result
