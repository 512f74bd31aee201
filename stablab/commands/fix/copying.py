"""A copy of a target in which some functions have other code. The original is left as it is.

Only the objects through which the target reaches those functions are copied: closures, wrappers,
instances, classes and modules. All else, such as a model's weights, is shared.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, new_class
from typing import Any

from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.source import content_of, names_in

_PLAIN = (int, float, complex, str, bytes, type(None))
_OF_A_FUNCTION = ("__defaults__", "__kwdefaults__", "__dict__")
_LABELS = ("__qualname__", "__module__", "__doc__", "__annotations__")


@dataclass(frozen=True)
class NewCode:
    """What replaces a function's code, with the globals that it needs and its module lacks."""

    code: CodeType
    imports: Mapping[str, Any]


class Reachable:
    """The objects that a target can reach. `is_project` says of a file whether to look inside."""

    def __init__(self, target: Any, is_project: Callable[[str], bool]) -> None:
        self.target, self._is_project = target, is_project
        self.functions: list[FunctionType] = []  # the project's
        self.parts: dict[int, tuple[Any, ...]] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._classes: dict[type, bool] = {}
        self._kept, waiting = [target], [target]  # an id is unique only while its object lives
        while waiting:
            if id(value := waiting.pop()) not in self.parts:
                self.parts[id(value)] = parts = self._parts(value)
                self._kept.append(value)
                for part in (x for x in parts if type(x) not in _PLAIN):
                    self._holders[id(part)].append(id(value))
                    waiting.append(part)

    def is_module(self, value: Any) -> bool:
        """Whether it is one of the project's modules."""
        file = isinstance(value, ModuleType) and vars(value).get("__file__")
        return bool(file) and self._is_project(str(file))

    def globals_of(self, function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
        """The globals that a function may read, also as `utils.f`: each with its namespace."""
        if not self._is_project(function.__code__.co_filename):
            return
        names, spaces = sorted(names_in(function.__code__)), [function.__globals__]
        spaces += [
            vars(x) for x in map(content_of, function.__closure__ or ()) if self.is_module(x)
        ]
        for space in spaces:
            for name in (x for x in names if x in space):
                yield space, name
                if self.is_module(x := space[name]) and all(vars(x) is not y for y in spaces):
                    spaces.append(vars(x))

    def _is_class(self, kind: type) -> bool:
        """Whether a class has one of the project's functions, or inherits one."""
        if kind not in self._classes:
            members = (x for base in kind.__mro__ for x in vars(base).values())
            self._classes[kind] = any(map(self._is_member, members))
        return self._classes[kind]

    def _is_member(self, member: Any) -> bool:
        if isinstance(member, FunctionType) and self._is_project(member.__code__.co_filename):
            return True
        if isinstance(member, property):
            return self._is_member(member.fget)
        is_wrapper = not isinstance(member, type) and hasattr(type(member), "__get__")
        inner = getattr(member, "__wrapped__", None) if is_wrapper else None
        return inner is not None and self._is_member(inner)

    def _parts(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is FunctionType:
            if self._is_project(value.__code__.co_filename):
                self.functions.append(value)
            own = [getattr(value, name) for name in _OF_A_FUNCTION]
            named = [space[name] for space, name in self.globals_of(value)]
            return *own, *(value.__closure__ or ()), *named
        if kind in (list, tuple):
            return tuple(value)
        if kind is dict:
            return tuple(value.values())
        if kind is CellType:
            return (content_of(value),)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is property:
            return value.fget, value.fset, value.fdel
        if kind in (staticmethod, classmethod):
            return (value.__func__,)
        if isinstance(value, type):
            return (*value.__bases__, *vars(value).values()) if self._is_class(value) else ()
        is_holder = callable(value) or isinstance(value, dict | list | tuple)
        return _reduced(value) if is_holder or self._is_class(kind) else ()

    def holding(self, functions: list[FunctionType]) -> set[int]:
        """The ids of the objects that reach one of these functions."""
        found, waiting = set(), [*map(id, functions)]
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                waiting += self._holders[key]
        return found

    def copy(self, new_code: Callable[[CodeType], NewCode | None]) -> Any:
        """The target, with other code in each function for which `new_code` has some."""
        changes = {x: new for x in self.functions if (new := new_code(x.__code__))}
        return _Copier(self, changes).copy(self.target)


def _reduced(value: Any) -> tuple[Any, ...]:
    """An object as pickle sees it: a maker, its arguments, a state, items and pairs."""
    try:
        found = value.__reduce_ex__(4)
    except USER_EXCEPTIONS:
        return ()
    if isinstance(found, str):
        return ()
    make, arguments, state, items, pairs = (*found, None, None, None)[:5]
    return make, arguments, state, [*(items or ())], [*(pairs or ())]


class _Copier:
    def __init__(self, reachable: Reachable, changes: Mapping[FunctionType, NewCode]) -> None:
        self.reachable, self.changes = reachable, changes
        self._holding = reachable.holding([*changes])
        self._copies: dict[int, Any] = {}
        self._modules: dict[int, ModuleType] = {}  # by the namespace that they copy

    def copy(self, value: Any) -> Any:
        if id(value) not in self._holding:
            return value
        if id(value) not in self._copies:
            new = self._made(value, self.reachable.parts[id(value)])
            self._copies.setdefault(id(value), new)
        return self._copies[id(value)]

    def _made(self, value: Any, parts: tuple[Any, ...]) -> Any:
        """A mutable copy is noted before it is filled, since its parts may lead back to it."""
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is CellType:
            cell = self._copies[id(value)] = CellType()
            cell.cell_contents = self.copy(parts[0])
            return cell
        if kind in (list, tuple):
            return kind(map(self.copy, parts))
        if kind is dict:
            return dict(zip(value, map(self.copy, parts), strict=True))
        if kind in (MethodType, property, staticmethod, classmethod):
            return kind(*map(self.copy, parts))
        return self._class(value) if isinstance(value, type) else self._instance(value, *parts)

    def _module(self, space: dict[str, Any]) -> ModuleType:
        if id(space) not in self._modules:
            module = self._modules[id(space)] = ModuleType(str(space.get("__name__")))
            vars(module).update(space)
        return self._modules[id(space)]

    def _function(self, old: FunctionType) -> FunctionType:
        change = self.changes.get(old, NewCode(old.__code__, {}))
        named = [*self.reachable.globals_of(old)]
        space = vars(self._module(old.__globals__)) if named or change.imports else old.__globals__
        space.update(change.imports)
        cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
        empty = []
        for name, cell in cells.items():
            is_module = self.reachable.is_module(content := content_of(cell))
            if is_module:
                cells[name] = CellType(self._module(vars(content)))
            elif id(cell) in self._holding:
                if id(cell) not in self._copies:
                    empty.append((self._copies.setdefault(id(cell), CellType()), content))
                cells[name] = self._copies[id(cell)]
        closure = tuple(cells[name] for name in change.code.co_freevars)
        new = self._copies[id(old)] = FunctionType(change.code, space, old.__name__, None, closure)
        for cell, content in empty:
            cell.cell_contents = self.copy(content)
        for name in _LABELS:
            setattr(new, name, getattr(old, name))
        for name in _OF_A_FUNCTION:
            setattr(new, name, self.copy(getattr(old, name)))
        for home, name in named:
            is_module = self.reachable.is_module(value := home[name])
            own = self._module(vars(value)) if is_module else self.copy(value)
            vars(self._module(home))[name] = own
        return new

    def _class(self, old: type) -> type:
        """A subclass. Its copied bases come after the old class, where `super()` looks."""
        subclass = self._subclass(old)
        for name, member in vars(old).items():
            if id(member) in self._holding:
                type.__setattr__(subclass, name, self.copy(member))
        return subclass

    def _subclass(self, old: type) -> type:
        bases = [self.copy(x) for x in old.__bases__ if id(x) in self._holding]
        if id(old) not in self._copies:  # a method of a base may have named it
            labels = {"__module__": old.__module__, "__qualname__": old.__qualname__}
            self._copies[id(old)] = new_class(
                old.__name__, (old, *bases), None, lambda x: x.update(labels, __slots__=())
            )
        return self._copies[id(old)]

    def _instance(
        self, old: Any, make: Any, arguments: Any, state: Any, items: Any, pairs: Any
    ) -> Any:
        make, arguments = self.copy(make), self.copy(arguments)
        if id(old) in self._copies:  # its class has led back to it
            return self._copies[id(old)]
        new = self._copies[id(old)] = make(*arguments)
        if (state := self.copy(state)) is not None and hasattr(new, "__setstate__"):
            new.__setstate__(state)
        elif state is not None:
            for part in state if isinstance(state, tuple) else [state]:  # a dict, and slots
                for name, value in (part or {}).items():
                    object.__setattr__(new, name, value)
        for item in self.copy(items):
            new.append(item)
        for key, value in self.copy(pairs):
            new[key] = value
        return new
