"""The command line: flags in, exit code out."""

import sys
from typing import Annotated

import typer

from stablab.cli import auditing, checking, diagnosing, listing, measuring, reporting, running
from stablab.cli.output import BAD_INPUT, complain
from stablab.errors import StablabError
from stablab.version import VERSION

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("list")(listing.list_ops)
app.command("eval")(measuring.evaluate)
app.command("sweep")(measuring.sweep)
app.command("compare")(measuring.compare)
app.command("explain")(diagnosing.explain)
app.command("hunt")(diagnosing.hunt)
app.command("fix")(diagnosing.fix)
app.command("run")(running.run)
app.command("check")(checking.check)
app.command("report")(reporting.report)
app.command("audit")(auditing.audit)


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
      stablab sweep softmax
      stablab sweep losses.py:focal
    """


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="stablab")
    except StablabError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
    except OSError as error:  # such as a name that is too long, or a folder that may not be read
        if error.filename is None:
            raise
        complain(f"{error.filename}: {error.strerror}")
        sys.exit(BAD_INPUT)
