"""The record command."""

from typing import Annotated, Any

import typer

from stablab.cli import flags
from stablab.options.declarations import RECORD
from stablab.options.parsers import seconds

Program = Annotated[
    list[str], typer.Argument(metavar="SCRIPT.py [ARG]...", help="As you would give it to python.")
]
Module = Annotated[bool, typer.Option("-m", help="Run a module, as in: -m pytest tests.")]


@flags.takes(RECORD, timeout="Stop the program after this long, keeping what was recorded.")
def record(
    program: Program, module: Module = False, *, timeout: str | None, **options: Any
) -> None:
    """Which inputs do my functions really get?

    Runs a program, and keeps a few calls of each numerical function.
    It exits as the program does. Other commands take the calls with --calls.

    \b
    Examples:
      stablab record examples/training/train.py
      stablab record -m pytest examples/ci
    """
    from stablab.commands.record.program import start

    given = RECORD.parse(options)
    start(program, module, given.out, given.only, timeout and seconds("timeout", timeout))
