"""Errors whose message is meant for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Literal, Self, TypeAlias

# Why a function cannot be judged. A scan groups the functions that it skips by this.
ErrorKind: TypeAlias = Literal[
    "private",
    "script",
    "timeout",
    "crash",
    "side-effect",
    "import",
    "unreadable",
    "fixed-precision",
    "trace",
    "random",
    "constructor",
    "raises",
    "no-output",
    "no-input",
    "model",
    "other",
]


class StablabError(Exception):
    """Bad usage or input. The command line prints the message alone and exits 2."""

    kind: ErrorKind = "other"

    def of_kind(self, kind: ErrorKind) -> Self:
        """This error, marked with the kind of obstacle that it reports."""
        self.kind = kind
        return self

    def reworded(self, message: str) -> Self:
        """This error, with its type and details, under another message."""
        self.args = (message,)
        return self


class TraceError(StablabError):
    """The function runs, but its formula could not be recorded."""

    kind: ErrorKind = "trace"


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Put a target's label in front of any error that the block raises."""
    try:
        yield
    except StablabError as error:
        if not str(error).startswith(label):
            error.reworded(f"{label}: {error}")
        raise


def suggestion(name: str, choices: list[str]) -> str:
    """A sentence on the nearest choice, if one is near. Among many, chance likeness is common."""
    nearest = get_close_matches(name, choices, n=1, cutoff=0.5 if len(choices) <= 12 else 0.6)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def unknown(what: str, name: str, choices: Iterable[str], where: str = "") -> StablabError:
    """An error for a name that is not among `choices`, with the nearest one that is."""
    names = list(choices)
    message = f"unknown {what} {name!r}{where}.{suggestion(name, names)}"
    if not names:
        message += " There are none."
    elif len(names) <= 12:
        message += f" Choose from: {', '.join(names)}."
    return StablabError(message)
