"""The commands, by name."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from stablab.cli.audit import audit
from stablab.cli.check import check
from stablab.cli.compare import compare
from stablab.cli.eval import evaluate
from stablab.cli.explain import explain
from stablab.cli.fix import fix
from stablab.cli.help import GroupedCommand
from stablab.cli.hunt import hunt
from stablab.cli.list import list_ops
from stablab.cli.record import record
from stablab.cli.report import report
from stablab.cli.run import run
from stablab.cli.scan import scan
from stablab.cli.sweep import sweep
from stablab.fenv import ieee_mode
from stablab.version import VERSION


class _Group(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # which Typer would take for the user's wish to abort
            raise SystemExit(repr(error)) from error


app = typer.Typer(cls=_Group, no_args_is_help=True, rich_markup_mode=None)
for name, command in {
    "scan": scan,
    "record": record,
    "list": list_ops,
    "eval": evaluate,
    "sweep": sweep,
    "compare": compare,
    "explain": explain,
    "hunt": hunt,
    "fix": fix,
    "run": run,
    "check": check,
    "report": report,
    "audit": audit,
}.items():
    # What follows record's program belongs to that program.
    settings = {"allow_interspersed_args": name != "record"}
    app.command(name, cls=GroupedCommand, context_settings=settings)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"stablab {VERSION}")
        raise typer.Exit


@app.callback()
def _stablab(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find overflow, cancellation and NaN gradients before a training run does.

    \b
    Start with:
      stablab scan FOLDER
      stablab sweep softmax
      stablab sweep FILE.py:FUNCTION

    `stablab COMMAND --help` has examples, which run in stablab's checkout.
    """


@ieee_mode()
def dispatch(args: list[str] | None) -> None:
    """Runs the command that `args` name. Calling `app` itself would replace `sys.excepthook`."""
    get_command(app)(args, prog_name="stablab")
