"""Saying what cannot be traced, in the same words for every framework."""

from stablab.errors import TraceError
from stablab.graph.node import Origin
from stablab.tracing.source import at

WAY_OUT = (
    "Pass --reference float64 for a verdict that is not certified, or --reference with an op or a "
    "function that can be traced."
)


class Unsupported(Exception):
    """A rule does not cover these arguments. The message, if any, follows the operation's name."""

    def after(self, name: str) -> str:
        return f"{name} {self}".rstrip()


def untraceable(what: str, origin: Origin | None) -> TraceError:
    if origin and origin.call and origin.call.rpartition(".")[2] not in what:
        what = f"{what} in {origin.call}"
    return TraceError(f"cannot trace {what}{at(origin)}. {WAY_OUT}")
