"""The command line: flags in, exit code out.

The commands are imported inside `main`, so that Ctrl-C is handled while they load.
"""

import sys
from typing import NoReturn

from stablab.cli.exiting import Supervisor


def main(args: list[str] | None = None) -> NoReturn:
    """Run a command and exit. Without `args`, it also handles the interpreter's own exit."""

    def command() -> None:
        from stablab.cli.app import dispatch

        dispatch(args)

    supervisor = Supervisor()
    if args is None:
        supervisor.install()
    sys.exit(supervisor.run(command))
