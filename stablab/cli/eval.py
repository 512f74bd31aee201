"""The eval command."""

from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import answer
from stablab.cli.flags import Target
from stablab.options.declarations import EVAL


@flags.takes(EVAL, "json", without=["jobs"])
def evaluate(target: Target, *, json: bool, **options: Any) -> None:
    """At this input, what is computed and what is exact?

    \b
    Example:
      stablab eval softplus:naive --dtype float16 --at x=12
    """
    answer(stablab.evaluate, target, options, json)
