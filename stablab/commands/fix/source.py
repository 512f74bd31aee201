"""The code that a target runs, as one text; and the target, files and module that a new text makes.

The text holds the outermost functions that ran, from any file of the project, one after another
and not indented. A candidate is another such text.
"""

import difflib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from stablab.commands.fix.copying import NewCode, Reachable
from stablab.commands.fix.files import (
    Definition,
    File,
    NoSource,
    compiled,
    first_line,
    is_installed,
)
from stablab.commands.fix.observing import Observed, Place, observe
from stablab.commands.fix.patching import lines_of, overwrite
from stablab.commands.fix.reading import Reading, Scope, parsed
from stablab.commands.fix.scopes import scope_of
from stablab.commands.fix.standalone import Standalone, free_names
from stablab.errors import StablabError
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.targets import Target
from stablab.imports import is_own, module_of, split_target
from stablab.storage import short_path
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.source import body_of, is_users
from stablab.truth.ladder import Batch

_MOST_EDITED = 6  # functions in which rewrites are sought


class Project:
    """The files that a fix may edit: the user's own, and those of the target's package."""

    def __init__(self, target: Target) -> None:
        body = target.function
        while isinstance(body, partial):
            body = body.func
        body = inspect.unwrap(getattr(body := body_of(body), "__func__", body))
        self.target, self.entry = target, body if inspect.isfunction(body) else None
        self.has = cache(self._has)

    def _has(self, file: str) -> bool:
        if not is_users(file) or file == "<string>":  # such as a dataclass's `__init__`
            return False
        if is_own(file) and not is_installed(file):
            return True
        return self.entry is not None and _package(file) == _package(
            self.entry.__code__.co_filename
        )


def _package(file: str) -> tuple[Path, str]:
    root, name = module_of(Path(file))
    return root, name.partition(".")[0]


class Source:
    """The project's functions that a target runs."""

    def __init__(self, function: BoundFunction) -> None:
        self.target, self.project = function.target, Project(function.target)
        self.adapter, self.framework = function.adapter, function.adapter.name
        self._reachable = Reachable(self.target.function, self.project.has)
        self._function, self._files = function, dict[str, File]()
        self.observe([])

    def observe(self, batches: Sequence[Batch]) -> None:
        """Find the functions that run on the target's examples, and on these inputs."""
        self.seen = self._observed(self._function, batches)
        for place, seen in self.seen.items():
            if place.file not in self._files:
                self._files[place.file] = File(place.file, seen.globals)
        found = (self._files[place.file].definition(place) for place in self.seen)
        ran = [x for x in found if x and not (x.is_lambda and self._is_nested(x))]
        self.definitions = [x for x in ran if not any(y.contains(x) for y in ran)]
        if not self.definitions:
            raise NoSource(
                "its source cannot be read. Define it with `def`, in a file"
                if self.project.entry and is_users(self.project.entry.__code__.co_filename)
                else "it belongs to a library. Call it from a function, and fix that"
            )
        for definition in self.definitions:
            definition.closure = self.seen[definition.place].code.co_freevars
        entry = self.project.entry and Place.of(self.project.entry.__code__)
        self.definitions.sort(key=lambda x: x.place != entry)  # before its decorators' wrappers
        self.name, self.text = self.definitions[0].name, _joined(x.text for x in self.definitions)
        self.scopes = self._scopes(ran)
        self._edited = [*self.scopes]

    def _observed(self, function: BoundFunction, batches: Sequence[Batch]) -> dict[Place, Observed]:
        def run(own: BoundFunction) -> None:
            for batch in (function.examples, *batches):
                with suppress(StablabError):
                    own.call(batch)

        # A copy runs its Python again, where `jax.jit` would remember the original's.
        with suppress(*USER_EXCEPTIONS):
            copy = function.rewritten("", self._reachable.copy(lambda code: NewCode(code, {})))
            if seen := observe(partial(run, copy), self.project.has):
                return seen
        return observe(partial(run, function), self.project.has)

    def _is_nested(self, definition: Definition) -> bool:
        outer = definition.place.name.rpartition(".<locals>")[0]
        return any(x.name == outer and x.file == definition.place.file for x in self.seen)

    def _scopes(self, ran: Sequence[Definition]) -> dict[Definition, Scope]:
        scopes = {}
        for number, outer in enumerate(self.definitions):
            for own in (x for x in ran if x is outer or outer.contains(x)):
                inner = own.place.name.removeprefix(outer.place.name).split(".")
                path: tuple[int | str, ...] = (number, *filter(str.isidentifier, inner))
                scopes[own] = scope_of(own.tree, self.seen[own.place], self.framework, path)
        for own, scope in scopes.items():
            called = (x for x in scopes if own.place in self.seen[x.place].callers)
            scope.helpers.update({x.name: scopes[x] for x in reversed([*called])})
        return scopes

    def focus(self, blamed: Collection[str]) -> None:
        """Seek rewrites in the functions that have these lines, and in those that call them."""

        def is_blamed(own: Definition) -> bool:
            lines = {*map(str.strip, own.file.lines[own.first - 1 : own.last])}
            for inner in filter(own.contains, self.scopes):
                lines -= {*map(str.strip, lines_of(inner.text))}
            return not lines.isdisjoint(blamed)

        found = [*filter(is_blamed, self.scopes)] or [*self.scopes]
        callers = {place for x in found for place in self.seen[x.place].callers}
        found += [x for x in reversed(self.scopes) if x.place in callers and x not in found]
        self._edited = found[:_MOST_EDITED]

    def readings(self, text: str) -> list[Reading]:
        """One for each function in which rewrites are sought, the blamed ones first."""
        return [Reading(text, self.scopes[x]) for x in self._edited]

    def entry(self, text: str) -> Reading:
        """The reading of the function that the target's arguments go to."""
        return Reading(text, self.scopes[self.definitions[0]])

    def function_at(self, place: Place) -> Callable[..., Any] | None:
        return next((x for x in self._reachable.functions if Place.of(x.__code__) == place), None)

    def changed(self, text: str) -> dict[Definition, str]:
        """The new text of each function that has one."""
        pairs = zip(self.definitions, _split(text), strict=True)
        return {own: new for own, new in pairs if new != own.text}

    def _imports(self, own: Definition, text: str) -> dict[str, str]:
        """The modules that a new text names and its file lacks, by those names."""
        scopes = [x for k, x in self.scopes.items() if k is own or own.contains(k)]
        known = {k: x for scope in scopes for k, x in scope.libraries.items()}
        new = (free_names(parsed(text)) & known.keys()) - self.scopes[own].taken
        return {name: known[name] for name in new}

    def new_imports(self, text: str, file: File | None = None) -> list[str]:
        changed = {k: x for k, x in self.changed(text).items() if file in (None, k.file)}
        found = (item for own, new in changed.items() for item in self._imports(own, new).items())
        return sorted({f"import {x}" + (f" as {k}" if k != x else "") for k, x in found})

    def files(self, text: str) -> dict[File, str]:
        """The new text of each file that has one."""
        changed = self.changed(text)
        return {
            file: file.edited(
                {k: x for k, x in changed.items() if k.file is file}, self.new_imports(text, file)
            )
            for file in dict.fromkeys(x.file for x in changed)
        }

    def load(self, text: str, reachable: Reachable | None = None) -> Callable[..., Any]:
        """A copy of the target, or of another caller, that runs this text."""
        modules = {file: compiled(new) for file, new in self.files(text).items()}
        changes = {}
        for own in self.changed(text):
            imports: dict[str, Any] = {}
            exec("\n".join(self.new_imports(text, own.file)), {}, imports)
            changes[own.place] = NewCode(own.code_in(modules[own.file]), imports)
        return (reachable or self._reachable).copy(lambda code: changes.get(Place.of(code)))

    def laid_out(self, text: str) -> str:
        """The same code, with the original's comments and layout."""
        from stablab.commands.fix.layout import restored  # libcst is slow to import

        pairs = zip(self.definitions, _split(text), strict=True)
        return _joined(
            restored(own.text, new, own.width) if new != own.text else new for own, new in pairs
        )

    def diff(self, text: str) -> str:
        changed, label = self.changed(text), self.target.label
        if self.target.op or any(x.is_lambda for x in changed):
            pairs = [(label, _joined(x.text for x in changed), _joined(changed.values()))]
        else:
            pairs = [(str(short_path(k.path)), k.text, x) for k, x in self.files(text).items()]
        diffs = (difflib.unified_diff(lines_of(a), lines_of(b), k, k) for k, a, b in pairs)
        return "".join(line for diff in diffs for line in diff)

    def check_writable(self, text: str | None = None) -> None:
        """Raise unless a text can be written; with none, unless some function can be."""
        errors = []
        for own in (definitions := self.changed(text) if text else self.definitions):
            try:
                if own.is_lambda:
                    raise StablabError(
                        "--write cannot edit a lambda. Define the function with `def`"
                    )
                own.file.check_writable()
            except StablabError as error:
                errors.append(error)
        if errors and (text or len(errors) == len(definitions)):
            raise errors[0]

    def write(self, text: str) -> list[str]:
        """Edit all the files, or none. Returns their paths."""
        self.check_writable(text)
        files = self.files(text)
        overwrite({file.path: (file.text, new) for file, new in files.items()})
        return [file.path for file in files]

    def module(self, text: str) -> str:
        """One module with the new text, and with what the target needs of the project."""
        edited = {file.path: new for file, new in self.files(text).items()}
        entry, own = self.definitions[0], _split(text)[0]
        if entry.is_lambda or "<locals>" in entry.place.name:
            with suppress(NoSource):  # else it comes with the function that makes it
                module, call = Standalone(edited, self.project.has), self.seen[entry.place].calls[0]
                closure = {k: call[k] for k in entry.closure if k in call}
                if _is_function(self.target):
                    module.add_names(entry.file, free_names(parsed(own)) - {entry.name}, closure)
                    alias = self._spec_name not in (None, entry.name)
                    return module.text(own, *[f"{self._spec_name} = {entry.name}\n"] * alias)
        module = Standalone(edited, self.project.has)
        try:
            for file, name in self._roots(self.changed(text)):
                module.add_names(file, {name})
        except NoSource:  # something that it needs has no statement of its own
            return edited.get(entry.file.path) or next(iter(edited.values()))
        return module.text()

    @property
    def _spec_name(self) -> str | None:
        """The global by which the user named the target."""
        if not isinstance(spec := self.target.spec, str):
            return None
        return split_target(spec)[1].partition("(")[0].partition(".")[0]

    def _roots(self, changed: Collection[Definition]) -> Iterator[tuple[File, str]]:
        """The globals that a module must define: the target's own, and the edited ones."""
        entry = self.definitions[0]
        if self._spec_name:
            yield entry.file, self._spec_name
        owner = type(getattr(self.target.function, "__self__", self.target.function))
        if entry.file.namespace.get(owner.__name__) is owner:
            yield entry.file, owner.__name__
        elif self._reachable.is_module(home := sys.modules.get(owner.__module__)):  # it inherits
            yield File(vars(home)["__file__"], vars(home)), owner.__name__
        for own in (entry, *changed):
            yield own.file, own.name if own.is_lambda else own.place.name.partition(".")[0]


def _is_function(target: Target) -> bool:
    return inspect.isfunction(inspect.unwrap(target.function))


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(texts)


def _split(text: str) -> list[str]:
    lines = lines_of(text)
    return ["".join(lines[first_line(x) - 1 : x.end_lineno]) for x in parsed(text).body]
