"""A fixed function as one module that runs: with what it needs of its project, and no script."""

import ast
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from stablab.commands.fix.editing import Text
from stablab.commands.fix.files import File, NoSource, first_line, is_import
from stablab.commands.fix.reading import imported
from stablab.commands.fix.scopes import library_name
from stablab.imports import absolute_name


class Standalone:
    """Gathers the statements behind some names. `edited` has the new text of each edited file."""

    def __init__(self, edited: Mapping[str, str], is_project: Callable[[str], bool]) -> None:
        self._edited, self._is_project = edited, is_project
        self._imports: set[str] = set()
        self._values: list[str] = []
        self._blocks: list[str] = []
        self._files: dict[str, _Module] = {}
        self._owners: dict[str, object] = {}  # of the result's names, so that none has two

    def text(self, *last: str) -> str:
        future = sorted(x for x in self._imports if "__future__" in x)
        others = sorted(self._imports - {*future}, key=lambda x: (x[0] == "f", x))
        head = "\n".join([*future, *others, *self._values])
        return "\n\n".join(filter(None, [head and head + "\n", *self._blocks, *last]))

    def add_names(self, file: File, names: set[str], own: Mapping[str, Any] | None = None) -> None:
        """Define these globals of a file. Those in `own` are a closure's, and have these values."""
        module = self._module(file.path, file.namespace)
        for name in sorted(names):
            if own and name in own:
                self._add_value(module, name, own[name])
            else:
                self._add(module, name)

    def _module(self, path: str, namespace: Mapping[str, Any]) -> "_Module":
        if path not in self._files:
            text = self._edited.get(path) or File(path, namespace).text
            module = self._files[path] = _Module(text, namespace)
            future = (x for x in module.tree.body if getattr(x, "module", "") == "__future__")
            self._imports.update(map(ast.unparse, future))
        return self._files[path]

    def _claim(self, module: "_Module", name: str, owner: object) -> str:
        """What the result calls a file's global: the same, unless another file has that name."""
        own = name
        while self._owners.setdefault(own, owner) != owner:
            own += "_"
        module.names[name] = own
        return own

    def _add(self, module: "_Module", name: str) -> None:
        binders = module.binders.get(name, [])
        if name in module.names or not (binders or name in module.namespace):
            return
        if not binders or name not in module.namespace or any(map(is_import, binders)):
            self._add_imported(module, name, [x for x in binders if is_import(x)])
            return
        self._claim(module, name, (module, name))
        for statement in (x for x in binders if x not in module.copied):
            module.copied.add(statement)
            for other in sorted(free_names(statement) | {*_bound_by(statement)}):
                self._add(module, other)
            self._blocks.append(module.source_of(statement))

    def _add_imported(self, module: "_Module", name: str, binders: list[ast.stmt]) -> None:
        value, binder = module.namespace.get(name), next(reversed(binders), None)
        if self._is_own(value):  # `utils.f` gets the `f` that is copied
            wanted = sorted(module.attributes_of(name) & vars(value).keys())
            members = ", ".join(f"{k}={self._copied(value, k)}" for k in wanted)
            self._imports.add("import types")
            own = self._claim(module, name, (module, name))
            self._blocks.append(f"{own} = types.SimpleNamespace({members})\n")
        elif isinstance(binder, ast.ImportFrom):
            home = absolute_name(binder.module, binder.level, module.namespace.get("__package__"))
            theirs = next(x.name for x in binder.names if (x.asname or x.name) == name)
            if self._is_own(other := sys.modules.get(home)):
                module.names[name] = self._copied(other, theirs)
            else:
                own = self._claim(module, name, f"{home}.{theirs}")
                self._imports.add(f"from {home} import {_as(theirs, own)}")
        elif isinstance(binder, ast.Import):
            own = self._claim(module, name, full := imported(binder)[name])
            # `import scipy.special` binds `scipy`, so it stays.
            aliases = [x for y in binders if isinstance(y, ast.Import) for x in y.names]
            inner = (x.name for x in aliases if not x.asname and x.name.startswith(f"{name}."))
            lines = [f"import {x}" for x in inner] if own == name else []
            self._imports.update(lines or [f"import {_as(full, own)}"])
        else:
            self._add_value(module, name, value)

    def _is_own(self, value: Any) -> bool:
        path = isinstance(value, ModuleType) and vars(value).get("__file__")
        return bool(path) and str(path).endswith(".py") and self._is_project(str(path))

    def _copied(self, home: Any, name: str) -> str:
        self._add(module := self._module(home.__file__, vars(home)), name)
        return module.names.get(name, name)

    def _add_value(self, module: "_Module", name: str, value: Any) -> None:
        """A line that gives a name its value, where the file has none that can be copied."""
        if isinstance(value, ModuleType):
            own = self._claim(module, name, value.__name__)
            self._imports.add(f"import {_as(value.__name__, own)}")
            return
        own = self._claim(module, name, (module, name))
        if isinstance(value, float) and not math.isfinite(value):
            self._values.append(f"{own} = float('{value}')")
        elif _is_literal(value):
            self._values.append(f"{own} = {value!r}")
        else:
            full = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
            home, _, theirs = (library_name(value) or full).rpartition(".")
            if getattr(sys.modules.get(home), theirs, None) is not value or home == "__main__":
                raise NoSource(f"it uses {name}, which cannot be written as source")
            self._imports.add(f"from {home} import {_as(theirs, own)}")


class _Module:
    def __init__(self, text: str, namespace: Mapping[str, Any]) -> None:
        self.text, self.namespace, self.tree = Text(text), namespace, ast.parse(text)
        self.names: dict[str, str] = {}  # in the result
        self.copied: set[ast.stmt] = set()
        self.binders: dict[str, list[ast.stmt]] = {}
        for statement in self.tree.body:
            for name in _bound_by(statement):
                self.binders.setdefault(name, []).append(statement)

    def attributes_of(self, name: str) -> set[str]:
        found = (x for x in ast.walk(self.tree) if isinstance(x, ast.Attribute))
        return {x.attr for x in found if isinstance(x.value, ast.Name) and x.value.id == name}

    def source_of(self, statement: ast.stmt) -> str:
        """Its text, with the result's names for the file's globals."""
        whole, start = "".join(self.text.lines), self.text.place(first_line(statement))
        start = self.text.span(statement)[0] if statement.col_offset else start
        text, outer = whole[start : self.text.span(statement)[1]], free_names(statement)
        outer |= {*_bound_by(statement)}
        names = [x for x in ast.walk(statement) if isinstance(x, ast.Name) and x.id in outer]
        for tree in sorted(names, key=self.text.span, reverse=True):
            if (new := self.names.get(tree.id, tree.id)) != tree.id:
                first, last = (n - start for n in self.text.span(tree))
                text = text[:first] + new + text[last:]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            word = "def" if isinstance(statement, ast.FunctionDef) else "class"
            text = text.replace(
                f"{word} {statement.name}", f"{word} {self.names[statement.name]}", 1
            )
        rest = whole[self.text.span(statement)[1] :].partition("\n")[0]
        return text + (rest if rest.lstrip().startswith("#") else "") + "\n"


def _as(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"


def _is_literal(value: Any) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def free_names(tree: ast.AST) -> set[str]:
    """The names that code reads from outside, as its parameters' defaults do."""
    if isinstance(tree, ast.Module | ast.ClassDef):  # whose functions have locals of their own
        return {name for part in ast.iter_child_nodes(tree) for name in free_names(part)}
    names = [x for x in ast.walk(tree) if isinstance(x, ast.Name)]
    if not isinstance(tree, ast.FunctionDef):
        return {x.id for x in names if isinstance(x.ctx, ast.Load)}
    own = {x.id for x in names if isinstance(x.ctx, ast.Store)}
    own |= {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)}
    own |= {k for x in ast.walk(tree) if is_import(x) for k in imported(x)}  # type: ignore[arg-type]
    early = {x.id for x in ast.walk(tree.args) if isinstance(x, ast.Name)}
    return {x.id for x in names} - own | early


def _bound_by(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            yield name
        case ast.Import() | ast.ImportFrom():
            yield from imported(statement)
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
            for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
                yield from (x.id for x in ast.walk(target) if isinstance(x, ast.Name))
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "defvjp" | "defjvp" | "defjvps"))):
            yield name
