"""The sweep command."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import check_folder, default_folder, present_and_save
from stablab.cli.flags import OUT_HELP, Target
from stablab.cli.output import working
from stablab.options.declarations import SWEEP


@flags.takes(SWEEP, "json", out=OUT_HELP)
def sweep(target: Target, *, json: bool, out: Path | None, no_plot: bool, **options: Any) -> None:
    """Over extreme inputs, where do values and gradients go wrong?

    \b
    Examples:
      stablab sweep softmax
      stablab sweep losses.py:focal --dtype float16 --range logits=-50:50
    """
    sweep_and_save(stablab.sweep, [target], options, out, no_plot, json)


def sweep_and_save(
    command: Callable[..., Any],
    targets: Sequence[str],
    options: dict[str, Any],
    out: Path | None,
    no_plot: bool,
    json: bool,
) -> None:
    """Run a sweep, show its answer, and only then draw its plots."""
    from stablab.parallel.pool import forks_allowed

    check_folder(targets, out, options["dtype"], no_plot)
    needed_next = () if no_plot else ["stablab.report.plots"]
    with forks_allowed(needed_next) if options["jobs"] is None else nullcontext():
        with working() as progress:
            result = command(*targets, progress=progress, **options)
        present_and_save(result, out or default_folder(targets), no_plot, json)
