"""Lists, tuples and dicts of arrays. Each array is a leaf, with a name such as `grads[0]`."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stablab.errors import StablabError


@dataclass(frozen=True)
class Leaf:
    """The place of an array in a template, which is a tree with these in place of its arrays."""

    name: str


def root_of(name: str) -> str:
    """The parameter that a leaf belongs to."""
    return name.partition("[")[0]


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """A new tree of `function(name, leaf)`. Named tuples and dataclasses are containers too."""

    def inner(key: Any, item: Any) -> Any:
        return map_leaves(function, item, f"{name}[{key}]")

    if isinstance(tree, dict):
        return {key: inner(key, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(inner, tree._fields, tree))
    if isinstance(tree, list | tuple):
        return type(tree)(inner(*pair) for pair in enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Leaf):
        copy = object.__new__(type(tree))
        for field in dataclasses.fields(tree):
            object.__setattr__(copy, field.name, inner(field.name, getattr(tree, field.name)))
        return copy
    return function(name, tree)


def fill(template: Any, arrays: Mapping[str, Any]) -> Any:
    return map_leaves(lambda _, x: arrays[x.name] if isinstance(x, Leaf) else x, template)


def templates_of(names: Iterable[str]) -> dict[str, Any]:
    """For each parameter, the template that the leaves' names spell. Numbers make a list."""
    roots: dict[str, Any] = {}
    for name in names:
        *path, last = root_of(name), *re.findall(r"\[(.*?)\]", name)
        branch = roots
        for key in path:
            branch = branch.setdefault(key, {}) if isinstance(branch, dict) else branch
        if not isinstance(branch, dict) or last in branch:
            raise StablabError(f"{root_of(name)} is given both as an array and as several")
        branch[last] = Leaf(name)
    return {root: _with_lists(tree, root) for root, tree in roots.items()}


def _with_lists(tree: Any, name: str) -> Any:
    if isinstance(tree, Leaf):
        return tree
    items = {key: _with_lists(item, f"{name}[{key}]") for key, item in tree.items()}
    if not all(map(str.isdecimal, items)):
        return items
    if missing := [n for n in range(len(items)) if str(n) not in items]:
        raise StablabError(f"{name}[{missing[0]}] is missing, though a later item is given")
    return [items[str(n)] for n in range(len(items))]
