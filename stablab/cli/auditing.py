"""The audit command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import stablab
from stablab.cli import flags
from stablab.cli.output import console, print_json, working
from stablab.errors import unknown

_FAILING = {"unstable": ("unstable",), "inaccurate": ("inaccurate", "unstable")}

Factory = Annotated[
    str,
    typer.Argument(metavar="FILE.py:FACTORY", help="It returns (model, example_inputs)."),
]
Formats = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="FORMATS", help="Formats. Default: float16,bfloat16."),
]
Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode", metavar="MODES", help="cast (the whole model), autocast. Default: both."
    ),
]
FailOn = Annotated[
    str | None,
    typer.Option(
        "--fail-on", metavar="VERDICT", help="Exit 1 on this or worse: unstable or inaccurate."
    ),
]


@flags.takes("device", "seed", *flags.FILES, "json")
def audit(
    factory: Factory,
    dtype: Formats = None,
    mode: Modes = None,
    fail_on: FailOn = None,
    *,
    json: bool,
    out: Path | None,
    no_plot: bool,
    **options: Any,
) -> None:
    """Which layers of this PyTorch model break in low precision?

    Every operation is watched, forward and backward, against float64.

    \b
    Example:
      stablab audit model.py:build --dtype float16 --fail-on unstable
    """
    from stablab.report import files
    from stablab.report.audit.terminal import show
    from stablab.report.terminal import text

    if fail_on is not None and fail_on.lower() not in _FAILING:
        raise unknown("verdict", fail_on, _FAILING, " for --fail-on")
    name = Path(factory).name.replace(".py:", ":")
    folder = out or Path("stablab-results", files.folder_name(f"audit-{name}"))
    with working() as progress:
        result = stablab.audit(
            factory, dtype=dtype, mode=mode, out=folder, progress=progress, **options
        )
    if json:
        print_json(result)
    else:
        show(result, console())
    written = ", ".join(path.name for path in files.save(result, folder, plot=not no_plot))
    console(stderr=json).print(text((f"\nWrote {written} to {folder}", "dim")), soft_wrap=True)
    if fail_on is not None:
        verdicts = {row.verdict for row in result.results}
        if verdicts.intersection(_FAILING[fail_on.lower()]):
            raise typer.Exit(1)
        if result.verdict == "undecided":
            raise typer.Exit(3)
