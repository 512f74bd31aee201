"""From a target's name to the function behind it."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from stablab.errors import StablabError, suggestion, unknown
from stablab.fenv import users_mode
from stablab.imports import allow, importing_from, imports_of
from stablab.ops import CATALOGUE, libraries, op_named
from stablab.ops.op import Op
from stablab.options.declarations import TargetSpec
from stablab.parallel import pool
from stablab.storage import short_path
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.frameworks import (
    EXTRAS,
    NotInstalled,
    instance_of,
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

    @property
    def is_built_in(self) -> bool:
        """Whether a library supplies it, which need not support every format."""
        if self.op is None:
            return is_built_in(self.function)
        return self.label.partition(":")[2] in libraries.built_ins(self.op.name)


def definition_of(op: Op) -> Target:
    return Target(op.name, op.definition, op=op, framework="numpy")


def find_targets(spec: TargetSpec | Target) -> list[Target]:
    """The targets that a spec names: every implementation of an op, or else one."""
    if isinstance(spec, Target):
        return [spec]
    if not isinstance(spec, str):
        return [_own_target(spec, label_of(spec), spec)]
    head, colon, name = spec.partition(":")
    if head not in CATALOGUE and (colon or spec.endswith(".py")):
        return [_own_target(spec, spec, load_function(spec))]
    try:
        op = op_named(head)
    except StablabError as error:
        raise StablabError(f"{error} {_NAMING}") from None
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


def find_reference(spec: TargetSpec) -> Target:
    """An implementation of an op stands for the op's definition."""
    target = find_targets(spec)[0]
    return definition_of(target.op) if target.op else target


def load_function(spec: str) -> Callable[..., Any]:
    """The function at `file.py:name` or `package.module:name`. The name may have dots."""
    place, colon, name = spec.rpartition(":")
    place = place.removesuffix(":")  # pytest's habit of two
    if not colon or not name or not place:
        raise StablabError(f"name the function too, as in {spec.rstrip(':')}:FUNCTION")
    is_file = place.endswith(".py") or os.sep in place
    pool.forbid_forks()
    try:
        with naming_the_extra(), users_mode():
            found: Any = _run_file(Path(place)) if is_file else _import(place)
    except StablabError:
        raise
    except USER_EXCEPTIONS as error:
        raise StablabError(f"importing {place} raised {describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            names = [k for k, v in inspect.getmembers(found, callable) if not k.startswith("_")]
            raise unknown("function", part, names, f" in {place}")
        found = getattr(found, part)
    if not callable(found):
        raise StablabError(f"{spec} is not a function but a {type(found).__name__}")
    return found


def _own_target(spec: TargetSpec, label: str, function: Callable[..., Any]) -> Target:
    """The user's target. A class stands for its `apply`, if autograd's, or for an instance."""
    if isinstance(function, type) and hasattr(function, "forward"):
        try:
            static = inspect.ismethod(getattr(function, "apply", None))
            function = function.apply if static else instance_of(function)  # type: ignore[attr-defined]
        except USER_EXCEPTIONS as error:
            raise StablabError(
                f"{label} is a class, and creating it raised {describe(error)}. Name an instance"
            ) from error
    return Target(label, function, getattr(function, "vjp", None), spec=spec)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        others = [str(file) for file in path.parent.glob("*.py")]
        raise StablabError(f"no such file: {path}.{suggestion(str(path), others)}".rstrip("."))
    path, source = path.resolve(), path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        module, code = ModuleType(name), compile(source, path, "exec")
        module.__file__ = str(path)
        with importing_from(path.parent) as shared:
            _refuse_late_imports(path, code, shared)
            sys.modules[name] = module
            try:
                exec(code, vars(module))
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name]


def _refuse_late_imports(path: Path, code: CodeType, shared: set[str]) -> None:
    """Raise if a function imports one of the `shared` names, which another folder has too."""
    functions = (inner for inner in code.co_consts if isinstance(inner, CodeType) and shared)
    if late := shared & {name for inner in functions for name in imports_of(inner, None)}:
        raise StablabError(
            f"{path} imports {min(late)} inside a function, where it would get another folder's "
            "module of that name. Import it at the top of the file"
        )


def _import(name: str) -> ModuleType:
    allow(Path.cwd())
    package = name.partition(".")[0]
    if package not in EXTRAS and importlib.util.find_spec(package) is None:
        raise unknown("op or module", name, CATALOGUE)
    return importlib.import_module(name)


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
