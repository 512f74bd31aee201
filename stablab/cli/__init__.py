"""The command line: flags in, exit code out.

The commands are imported inside `main`, so that Ctrl-C is handled while they load.
"""

import sys
from typing import Any, NoReturn

from stablab.cli.exiting import Supervisor


def main(args: list[str] | None = None) -> NoReturn:
    """Without `args`, this is the whole program, and it also handles the interpreter's exit."""

    def command() -> None:
        from stablab.cli.commands import dispatch

        dispatch(args)

    supervisor = Supervisor()
    if args is None:
        supervisor.install()
    sys.exit(supervisor.run(command))


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module 'stablab.cli' has no attribute {name!r}")
    from stablab.cli.commands import app

    return app
