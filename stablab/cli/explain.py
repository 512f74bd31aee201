"""The explain command."""

from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import answer
from stablab.cli.flags import Target
from stablab.options.declarations import SEARCH


@flags.takes(SEARCH, "json", without=["jobs"])
def explain(target: Target, *, json: bool, **options: Any) -> None:
    """Which line loses the accuracy, and how?

    Without --at, it looks for the simplest input that fails.

    \b
    Examples:
      stablab explain examples/losses.py:softplus --dtype float16
      stablab explain softplus:naive --dtype float16 --at x=12
    """
    answer(stablab.explain, target, options, json)
