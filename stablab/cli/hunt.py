"""The hunt command."""

from typing import Any

import stablab
from stablab.cli import flags
from stablab.cli.answers import answer
from stablab.cli.flags import Target
from stablab.options.declarations import SEARCH


@flags.takes(SEARCH, "json", without=["jobs"])
def hunt(target: Target, *, json: bool, **options: Any) -> None:
    """What is the simplest failing input, and which range is safe?

    Your function is searched over every finite value, unless --range says otherwise.

    \b
    Examples:
      stablab hunt softplus:naive
      stablab hunt examples/losses.py:softplus --dtype float32 --range x=0:100
    """
    answer(stablab.hunt, target, options, json)
