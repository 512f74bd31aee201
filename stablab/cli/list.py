"""The list command."""

from typing import Annotated

import typer

from stablab.cli import flags
from stablab.cli.output import console, print_json


@flags.takes("json")
def list_ops(
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help="An op to describe.")] = None,
    *,
    json: bool,
) -> None:
    """What is in the catalogue?

    \b
    Example:
      stablab list softmax
    """
    from stablab.ops import CATALOGUE, op_named
    from stablab.report import catalogue, terminal
    from stablab.results.document import SCHEMA
    from stablab.results.rows import jsonable

    ops = [op_named(op.partition(":")[0])] if op else list(CATALOGUE.values())
    if json:
        print_json(
            {"schema": SCHEMA, "command": "list", "ops": jsonable([*map(catalogue.describe, ops)])}
        )
        return
    terminal.emit(catalogue.details(ops[0]) if op else catalogue.overview(ops), console())
