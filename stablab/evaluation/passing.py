"""How a problem's arrays reach a function: in containers, in another type, or as weights."""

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

    kind = "no-output"


@dataclass(frozen=True)
class Passing:
    """What lies between a batch's flat arguments and a call as the function's author writes it."""

    converted: Mapping[str, str] = field(default_factory=dict)  # to "boolean", "float" or "complex"
    templates: Mapping[str, Any] = field(default_factory=dict)  # where the names do not tell
    weights: Mapping[str, str] = field(default_factory=dict)  # each one's name in its module
    settings: Mapping[str, Any] = field(default_factory=dict)  # recorded or guessed
    changed: Sequence[str] = ()  # the outputs, if the function returns None

    @property
    def complex(self) -> frozenset[str]:
        """The arguments that a batch holds as pairs of parts."""
        return frozenset(name for name, dtype in self.converted.items() if dtype == "complex")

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
        is_flat = parameters == list(names)

        conversions: dict[str, Callable[[Any], Any]] = {
            "boolean": lambda x: x != 0,
            "float": lambda x: adapter.cast(x, fmt.dtype),
            "complex": lambda x: adapter.to_complex(x),
        }

        def converted(arrays: Sequence[Any]) -> Sequence[Any]:
            if not self.converted:
                return arrays
            dtypes = map(self.converted.get, names)
            return [conversions[k](x) if k else x for k, x in zip(dtypes, arrays, strict=True)]

        def arranged(arrays: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
            if is_flat:
                return spread(arrays)
            given = dict(zip(names, arrays, strict=True))
            return spread([trees.fill(template, given) for template in templates])

        def bound(*arrays: Any) -> Any:
            own = function
            if self.weights:
                weights = {path: arrays[names.index(k)] for k, path in self.weights.items()}
                own = adapter.with_weights(function, weights)
            positional, keywords = arranged(passed := converted(arrays))
            if (returned := own(*positional, **keywords)) is not None:
                return returned
            if not self.changed:
                raise ReturnsNothing("the function returned None, and changed no argument")
            return tuple(
                (passed if name in self.complex else arrays)[names.index(name)]
                for name in self.changed
            )

        if gradient := target.gradient:

            def vjp(cotangent: Any, *arrays: Any) -> Any:
                positional, keywords = arranged(converted(arrays))
                return gradient(cotangent, *positional, **keywords)

            bound.vjp = vjp  # type: ignore[attr-defined]
        bound.__wrapped__ = function  # type: ignore[attr-defined]
        return bound
