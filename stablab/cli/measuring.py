"""The commands that measure: eval, sweep and compare."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import stablab
from stablab import forks
from stablab.cli import flags
from stablab.cli.answers import check_folder, default_folder, present, save
from stablab.cli.checking import gate_on_first
from stablab.cli.flags import TARGET_HELP, Target
from stablab.cli.output import working
from stablab.errors import StablabError

Targets = Annotated[list[str], typer.Argument(metavar="TARGET TARGET...", help=TARGET_HELP)]


@flags.takes(*flags.FUNCTION, "shape", "json")
def evaluate(target: Target, *, json: bool, **options: Any) -> None:
    """At this input, what is computed and what is exact?

    \b
    Example:
      stablab eval softplus:naive --dtype float16 --at x=12
    """
    with working():
        result = stablab.evaluate(target, **options)
    present(result, json)


@flags.takes(*flags.SWEEP, "timeout", *flags.FILES, "json")
def sweep(target: Target, *, json: bool, out: Path | None, no_plot: bool, **options: Any) -> None:
    """Over extreme inputs, where do values and gradients go wrong?

    \b
    Examples:
      stablab sweep softmax
      stablab sweep losses.py:focal --dtype float16 --range logits=-50:50
    """
    _measure(stablab.sweep, [target], options, out, no_plot, json)


@flags.takes(*flags.SWEEP, "timeout", "fail_if_worse", *flags.GATE, *flags.FILES, "json")
def compare(
    targets: Targets, *, json: bool, out: Path | None, no_plot: bool, **options: Any
) -> None:
    """Which is better on the same inputs, and where?

    All are judged against one truth: that of --reference, or else of the first target.

    \b
    Example:
      stablab compare softmax:naive softmax:shifted --dtype float16
    """
    if options["fail_if_worse"]:
        gate_on_first(targets, options, out, no_plot, json)
    for name in ("fail_if_worse", *flags.GATE):
        if options.pop(name) not in (None, False):
            raise StablabError(f"--{name.replace('_', '-')} needs --fail-if-worse")
    _measure(stablab.compare, targets, options, out, no_plot, json)


def _measure(
    command: Callable[..., Any],
    targets: Sequence[str],
    options: dict[str, Any],
    out: Path | None,
    no_plot: bool,
    json: bool,
) -> None:
    """The answer is shown before the plots are drawn."""
    check_folder(targets, out, options["dtype"], no_plot)
    with forks.allowed(options["jobs"] is None, () if no_plot else ["stablab.report.plots"]):
        with working() as progress:
            result = command(*targets, progress=progress, **options)
        present(result, json)
        save(result, out or default_folder(targets), no_plot, json)
