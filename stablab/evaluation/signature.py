"""Which of a function's parameters are arguments and which settings, and how to pass them."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.evaluation.targets import Target
from stablab.tracing.source import body_of

_UNNAMED = ("x", "y", "z", "w", "u", "v")
_NAMED_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Signature:
    """A target's parameters, as `inspect` shows them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        parameters = _parameters(target.function)
        self.named = {p.name: p for p in parameters or () if p.kind in _NAMED_KINDS}
        kinds = {p.kind for p in parameters or ()}
        self.unnamed = parameters is None or (
            Parameter.VAR_POSITIONAL in kinds and not self.required
        )
        self.any_setting = parameters is None or Parameter.VAR_KEYWORD in kinds

    @property
    def required(self) -> list[str]:
        return [name for name, p in self.named.items() if p.default is Parameter.empty]

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: p.default for name, p in self.named.items() if name not in self.required}

    def arguments(self, swept: Collection[str], settings: Collection[str]) -> list[str]:
        """The parameters without defaults, less the `settings`, plus those that are `swept`."""
        if self.unnamed:
            count = max([_UNNAMED.index(name) + 1 for name in swept if name in _UNNAMED] or [1])
            names = list(_UNNAMED[: max(count, getattr(self.target.function, "nin", 1))])
        else:
            names = [name for name in self.named if name in self.required or name in swept]
        for name in swept:
            if name not in names:
                choices = _UNNAMED if self.unnamed else self.named
                raise unknown("argument", name, choices, f" of {self.target.label}")
        return [name for name in names if name not in settings]

    def takes(self, setting: str) -> bool:
        return setting in self.named or self.any_setting

    def match(self, arguments: Sequence[str], settings: Collection[str]) -> list[str] | None:
        """This function's own names for another's arguments: the same ones, else by position."""
        if self.unnamed:
            return None
        free = [name for name in self.named if name not in settings]
        required = [name for name in self.required if name not in settings]
        if set(required) <= set(arguments) <= set(free):
            return list(arguments)
        if not len(required) <= len(arguments) <= len(free):
            raise StablabError(
                f"{self.target.label} takes ({', '.join(required)}), "
                f"but the arguments here are ({', '.join(arguments)})"
            )
        return free[: len(arguments)]

    def spreader(
        self, arguments: Sequence[str], settings: Mapping[str, Any]
    ) -> Callable[[Sequence[Any]], tuple[Sequence[Any], dict[str, Any]]]:
        """A function from the values of `arguments` to a call's positional and keyword ones."""
        own = {name: value for name, value in settings.items() if self.takes(name)}
        names = self.match(arguments, own)
        by_position = [p for p in self.named.values() if p.kind is Parameter.POSITIONAL_ONLY]
        in_order = (
            names is None
            or names
            == [p.name for p in self.named.values() if p.kind is not Parameter.KEYWORD_ONLY][
                : len(names)
            ]
        )

        def spread(arrays: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
            if in_order and not any(p.name in own for p in by_position):
                return arrays, own
            values = {**dict(zip(names or (), arrays, strict=True)), **own}
            return [values.pop(p.name, p.default) for p in by_position], values

        return spread


def _parameters(function: Callable[..., Any]) -> list[Parameter] | None:
    if isinstance(function, np.ufunc):
        return None
    try:
        return list(inspect.signature(body_of(function)).parameters.values())
    except (ValueError, TypeError):
        return None
