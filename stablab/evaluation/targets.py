"""From a target's name to the function behind it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

from stablab.errors import StablabError, unknown
from stablab.evaluation import instances
from stablab.evaluation.instances import Instance
from stablab.evaluation.loading import load
from stablab.imports import split_target
from stablab.ops import CATALOGUE, libraries, op_named
from stablab.ops.op import Op
from stablab.options.declarations import TargetSpec
from stablab.storage import short_path
from stablab.tracing.frameworks import (
    NotInstalled,
    is_built_in,
    naming_the_extra,
)

_NAMING = "`stablab list` shows the ops; name your own function as FILE.py:FUNCTION."


@dataclass(frozen=True, eq=False)
class Target:
    """A function to study, under the label that results and commands use for it."""

    label: str
    function: Callable[..., Any]
    gradient: Callable[..., Any] | None = None  # hand-written, for NumPy
    op: Op | None = None
    framework: str | None = None  # None: to be detected
    spec: TargetSpec | None = None  # how the study names it, if it is the user's
    instance: Instance | None = None  # if one was created for it

    @property
    def is_built_in(self) -> bool:
        """Whether a library supplies it, which need not support every format."""
        if self.op is None:
            return is_built_in(self.function)
        return self.label.partition(":")[2] in libraries.built_ins(self.op.name)


def definition_of(op: Op) -> Target:
    return Target(op.name, op.definition, op=op, framework="numpy")


def find_targets(spec: TargetSpec | Target, calls: Path | None = None) -> list[Target]:
    """The targets that a spec names: every implementation of an op, or else one."""
    if isinstance(spec, Target):
        return [spec]
    if not isinstance(spec, str):
        return [_own_target(spec, calls)]
    head, colon, name = spec.partition(":")
    if head not in CATALOGUE and (colon or spec.endswith(".py")):
        return [_own_target(spec, calls)]
    try:
        op = op_named(head)
    except StablabError as error:
        raise error.reworded(f"{error} {_NAMING}") from None
    if name in libraries.built_ins(head):
        return [_built_in(op, name)]
    if colon and name not in op.implementations:
        choices = [*op.implementations, *libraries.built_ins(head)]
        if name in libraries.CALLS:
            raise StablabError(f"{name} has no built-in {head}. Choose from: {', '.join(choices)}.")
        raise unknown("implementation", name, choices, f" of {head}")
    return [
        Target(f"{head}:{key}", found.function, found.gradient, op, "numpy")
        for key, found in op.implementations.items()
        if key == name or not colon
    ]


def _built_in(op: Op, library: str) -> Target:
    with naming_the_extra():
        function = libraries.load(op.name, library)
    return Target(f"{op.name}:{library}", function, None, op, libraries.FRAMEWORKS[library])


def installed_built_ins(op: Op) -> tuple[list[Target], list[str]]:
    """The op's built-ins, and notes on those that there are not."""
    targets, notes = [], []
    for library in libraries.built_ins(op.name):
        try:
            targets.append(_built_in(op, library))
        except NotInstalled as error:
            notes.append(f"{op.name}:{library} is skipped: {error}")
    return targets, notes if targets or notes else [f"no library has a built-in {op.name}"]


def find_reference(spec: TargetSpec, calls: Path | None = None) -> Target:
    """An implementation of an op stands for the op's definition."""
    target = find_targets(spec, calls)[0]
    return definition_of(target.op) if target.op else target


def load_function(spec: str) -> Callable[..., Any]:
    """The function at `file.py:name` or `package.module:name`. The name may have dots."""
    return _load(spec, None)[0]


def _load(spec: str, calls: Path | None) -> tuple[Callable[..., Any], Instance | None]:
    place, name = split_target(spec)
    if not (place and name):
        raise StablabError(f"name the function too, as in {spec.rstrip(':')}:FUNCTION")
    steps, instance = instances.steps_of(name), None
    found: Any = load(place)
    for number, (part, arguments) in enumerate(steps):
        if not hasattr(found, part):
            names = [k for k, v in inspect.getmembers(found, callable) if not k.startswith("_")]
            raise unknown("function", part, names, f" in {place}")
        found, method = getattr(found, part), next((k for k, _ in steps[number + 1 :]), None)
        if arguments is not None or instances.is_needed(found, method):
            instance = instances.create(found, arguments, method, calls, f"{place}:{part}")
            found = instance.value
    if not callable(found):
        raise StablabError(f"{spec} is not a function but a {type(found).__name__}")
    return found, instance


def _own_target(spec: TargetSpec, calls: Path | None) -> Target:
    """The user's target. A class stands for its `apply`, if autograd's, or for an instance."""
    if isinstance(spec, str):
        label, (function, instance) = spec, _load(spec, calls)
    else:
        label, function, instance = label_of(spec), spec, None
        if instances.is_needed(spec, None):
            instance = instances.create(spec, None, None, calls, label)
            function = instance.value
    if isinstance(function, type) and hasattr(function, "forward"):
        function = _applying(function)
    return Target(label, function, getattr(function, "vjp", None), spec=spec, instance=instance)


def _applying(autograd: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, with the parameters of its `forward`, less the context."""
    signature = inspect.signature(autograd.forward)
    own = (x for x in autograd.__mro__ if not x.__module__.startswith("torch.autograd"))
    if not any("setup_context" in vars(x) for x in own):
        signature = inspect.signature(partial(autograd.forward, None))

    @wraps(autograd.forward)
    def apply(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords)
        given.apply_defaults()  # `apply` takes no keywords
        return autograd.apply(*given.args)

    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply


def label_of(function: Callable[..., Any]) -> str:
    """A name that the command line can load, where the function has one."""
    if isinstance(function, partial):
        return f"partial({label_of(function.func)})"
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # perhaps an inherited method
        return f"{label_of(owner)}.{function.__name__}"
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if not isinstance(name, str):
        return type(function).__name__
    body = getattr(function, "forward", function) if isinstance(function, type) else function
    code = getattr(inspect.unwrap(body), "__code__", None)
    if code is not None and (file := Path(code.co_filename).resolve()).is_file():
        if short_path(file) != file and "site-packages" not in file.parts:
            return f"{short_path(file)}:{name}"
        if function.__module__ not in sys.modules or "." not in function.__module__:
            return f"{file}:{name}"
    module = getattr(function, "__module__", None)
    return f"{module}:{name}" if module else name
