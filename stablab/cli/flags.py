"""Turning declared options into a command's flags."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from stablab.errors import StablabError
from stablab.options import parsers
from stablab.options.declarations import COMMAND_LINE
from stablab.options.option import Option, OptionSet

Command: TypeAlias = Callable[..., None]
TARGET_HELP = (
    "An op (softmax), one implementation (softmax:naive), your function (losses.py:focal) or an "
    "instance ('layers.py:RMSNorm(8)')."
)
GATE_HELP = "Be a gate, and fail on this or worse: unstable or inaccurate."
Target = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]


def takes(
    *wanted: OptionSet | str, without: Collection[str] = (), **helps: str
) -> Callable[[Command], Command]:
    """A decorator that gives a command the flags of these sets and names.

    The command gets them as keywords, with None for one that was not given. Those in `helps` get
    that text, for a meaning of the command's own.
    """
    options: dict[str, Option] = {}
    for item in (*wanted, *helps):
        own = {item: COMMAND_LINE.options[item]} if isinstance(item, str) else item.options
        options |= {k: x for k, x in own.items() if x.flag is not None and k not in options}
    options = {name: option for name, option in options.items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            command(**given | {k: _value(k, option, given[k]) for k, option in options.items()})

        own = inspect.signature(command).parameters.values()
        parameters = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        parameters += [_parameter(k, x, helps.get(k, x.description)) for k, x in options.items()]
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(name: str, option: Option, text: str) -> inspect.Parameter:
    kind: Any = list[str] if option.repeatable else Path if option.parse is parsers.path else str
    spelling = option.flag or f"--{name.replace('_', '-')}"
    flag = typer.Option(spelling, metavar=option.metavar, help=text, show_default=False)
    annotation: Any = Annotated[(kind if option.metavar else bool) | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _value(flag: str, option: Option, given: Any) -> Any:
    """A flag's value as Python takes it. Its NAME=VALUE items become a dict."""
    if not (given and str(option.metavar).startswith("NAME=")):
        return None if given == [] else given
    values: dict[str, str] = {}
    for item in given:
        name, equals, value = item.partition("=")
        if not equals or not name.strip():
            raise StablabError(f"--{flag} takes {option.metavar}, not {item!r}")
        if values.setdefault(name.strip(), value) != value:
            raise StablabError(f"--{flag} gives {name} twice")
    return values
