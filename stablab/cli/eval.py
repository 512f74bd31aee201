"""The eval command."""

from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import present
from stablab.cli.flags import Target
from stablab.cli.output import working
from stablab.options.declarations import EVAL


@flags.takes(EVAL, "json", without=["jobs"])
def evaluate(target: Target, *, json: bool, **options: Any) -> None:
    """At this input, what is computed and what is exact?

    \b
    Example:
      stablab eval softplus:naive --dtype float16 --at x=12
    """
    with working():
        result = stablab.evaluate(target, **options)
    present(result, json)
