"""Errors whose message is meant for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class StablabError(Exception):
    """Bad usage or input. The command line prints the message alone and exits 2."""


class TraceError(StablabError):
    """The function runs, but its formula could not be recorded."""


def unknown(what: str, name: str, choices: Iterable[str], where: str = "") -> StablabError:
    """An error for a name that is not among `choices`, with the nearest one that is."""
    names = list(choices)
    message = f"unknown {what} {name!r}{where}."
    if nearest := get_close_matches(name, names, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if not names:
        message += " There are none."
    elif len(names) <= 12:
        message += f" Choose from: {', '.join(names)}."
    return StablabError(message)
