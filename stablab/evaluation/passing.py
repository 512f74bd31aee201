"""How a problem's arrays reach a function: in containers, as booleans, or as a module's weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stablab.errors import StablabError
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import Target
from stablab.formats import Format
from stablab.hints.hint import FORMAT
from stablab.inputs import trees
from stablab.tracing.adapter import Adapter


class ReturnsNothing(StablabError):
    """The function returned None, and no argument is known to be its output."""


@dataclass(frozen=True)
class Passing:
    """What lies between a batch's flat arguments and a call as the function's author writes it."""

    converted: Mapping[str, str] = field(default_factory=dict)  # masks: "boolean" or "float"
    templates: Mapping[str, Any] = field(default_factory=dict)  # where the names do not tell
    weights: Mapping[str, str] = field(default_factory=dict)  # each one's name in its module
    settings: Mapping[str, Any] = field(default_factory=dict)  # recorded or guessed
    changed: Sequence[str] = ()  # the outputs, if the function returns None

    def parameters(self, names: Sequence[str]) -> list[str]:
        """The parameters that these arguments fill."""
        return list(dict.fromkeys(trees.root_of(k) for k in names if k not in self.weights))

    def bind(
        self,
        target: Target,
        adapter: Adapter,
        fmt: Format,
        names: Sequence[str],
        settings: Mapping[str, Any],
    ) -> Callable[..., Any]:
        """The target in one format, as a function that takes `names` by position."""
        function, parameters = adapter.prepare(target.function, fmt.dtype), self.parameters(names)
        assumed = {
            k: adapter.prepare(x, fmt.dtype) for k, x in self.settings.items() if callable(x)
        }
        if formats := [name for name, x in self.settings.items() if x is FORMAT]:
            assumed |= dict.fromkeys(formats, adapter.from_numpy(fmt.cast([])).dtype)
        spread = Signature(target).spreader(parameters, {**self.settings, **assumed, **settings})
        spelled = trees.templates_of(k for k in names if k not in self.weights)
        templates = [self.templates.get(name, spelled[name]) for name in parameters]
        is_flat = parameters == list(names) and not self.converted

        def arranged(arrays: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
            if is_flat:
                return spread(arrays)
            given = dict(zip(names, arrays, strict=True))
            for name, dtype in self.converted.items():
                x = given[name]
                given[name] = x != 0 if dtype == "boolean" else adapter.cast(x, fmt.dtype)
            return spread([trees.fill(template, given) for template in templates])

        def bound(*arrays: Any) -> Any:
            own = function
            if self.weights:
                weights = {path: arrays[names.index(k)] for k, path in self.weights.items()}
                own = adapter.with_weights(function, weights)
            positional, keywords = arranged(arrays)
            if (returned := own(*positional, **keywords)) is not None:
                return returned
            if not self.changed:
                raise ReturnsNothing("the function returned None, and changed no argument")
            return tuple(arrays[names.index(name)] for name in self.changed)

        if gradient := target.gradient:

            def vjp(cotangent: Any, *arrays: Any) -> Any:
                positional, keywords = arranged(arrays)
                return gradient(cotangent, *positional, **keywords)

            bound.vjp = vjp  # type: ignore[attr-defined]
        bound.__wrapped__ = function  # type: ignore[attr-defined]
        return bound
