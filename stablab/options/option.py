"""An option, and the set of options that a command takes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from textwrap import fill
from types import SimpleNamespace
from typing import Any, NoReturn, Self, TypeVar, get_args

from stablab.errors import StablabError, unknown

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """A flag, a Python keyword and a study key, all of one name."""

    parse: Callable[[str, Any], Any]  # takes the name, and a Python value or a flag's text
    metavar: str | None  # None for a switch
    help: str
    default: Any = None  # as a user would give it
    repeatable: bool = False
    flag: str | None = ""  # its spelling, if that is not --name; None if Python alone has it
    control: bool = False  # a study key that says how to run or gate it, not what to measure

    @property
    def description(self) -> str:
        is_empty = self.default in (None, (), {})
        return self.help if is_empty else f"{self.help} Default: {self.default}."


class Values(SimpleNamespace):
    """Parsed options, as read-only attributes. `given` names those that the user gave."""

    given: frozenset[str]

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("options are read-only: use replace()")

    def replace(self, **parsed: Any) -> Self:
        return type(self)(**{**vars(self), **parsed})


class OptionSet:
    """The options of some TypedDicts, whose keys are annotated with an `Option` each.

    `elsewhere` says which commands take each option that is not in the set.
    """

    def __init__(
        self,
        *groups: type,
        elsewhere: Mapping[str, str],
        without: Collection[str] = (),
        **defaults: Any,
    ) -> None:
        hints = {k: get_args(x) for group in groups for k, x in group.__annotations__.items()}
        hints = {name: hint for name, hint in hints.items() if name not in without}
        self._types = {name: kind for name, (kind, _) in hints.items()}
        self._elsewhere = elsewhere
        self.options: dict[str, Option] = {name: option for name, (_, option) in hints.items()}
        self.options |= {k: replace(self.options[k], default=x) for k, x in defaults.items()}

    @property
    def controls(self) -> list[str]:
        return [name for name, option in self.options.items() if option.control]

    def parse(self, given: Mapping[str, Any]) -> Values:
        """Check and convert Python values, or the text of flags. None means the default."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - self.options.keys():
            if name in self._elsewhere:
                raise StablabError(f"{name} belongs to {self._elsewhere[name]}")
            raise unknown("option", name, self.options)
        raw = {name: given.get(name, option.default) for name, option in self.options.items()}
        parsed = {k: x if x is None else self.options[k].parse(k, x) for k, x in raw.items()}
        return Values(**parsed, given=frozenset(given))

    def documents(self, function: _Function) -> _Function:
        """A decorator that lists the options in a function's signature and docstring."""
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        lines = [inspect.getdoc(function) or "", "", "Keyword arguments:"]
        for name, option in self.options.items():
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            parameters.append(keyword.replace(default=option.default, annotation=self._types[name]))
            lines.append(fill(f"    {name}: {option.description}", 76, subsequent_indent=" " * 8))
        function.__dict__["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function
