"""The sweep command."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import OUT_HELP, default_folder, present_and_save, take_destination
from stablab.cli.flags import Target
from stablab.cli.output import working
from stablab.options.declarations import SWEEP


@flags.takes(SWEEP, "json", out=OUT_HELP.format(""))
def sweep(target: Target, *, json: bool, **options: Any) -> None:
    """Over extreme inputs, where do values and gradients go wrong?

    \b
    Examples:
      stablab sweep softmax
      stablab sweep examples/losses.py:softplus --dtype float16 --range x=-50:50
    """
    sweep_and_save(stablab.sweep, [target], options, json)


def sweep_and_save(
    command: Callable[..., Any], targets: Sequence[str], options: dict[str, Any], json: bool
) -> None:
    """Run a sweep, show its answer, and only then draw its plots."""
    from stablab.parallel.forks import forks_allowed

    destination = take_destination(options, default_folder(targets))
    needed_next = ["stablab.report.pictures"] if destination.plot_format else []
    with forks_allowed(needed_next) if options["jobs"] is None else nullcontext():
        with working() as progress:
            result = command(*targets, progress=progress, **options)
        present_and_save(result, destination, json)
