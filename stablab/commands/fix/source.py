"""A function's text in its file, and the module or the file that a new text makes."""

import ast
import csv
import inspect
import linecache
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from stablab.commands.fix.dialects import LIBRARIES, MODULES
from stablab.commands.fix.patching import lines_of, patched
from stablab.commands.fix.reading import Scope, imported
from stablab.errors import StablabError
from stablab.storage import is_read_only
from stablab.tracing.source import is_users

_numbers = count(1)


class NoSource(StablabError):
    """The target is not a plain Python function whose text can be read."""


class Source:
    """A function's definition and its file. `text` is not indented, and has the decorators."""

    def __init__(self, function: Callable[..., Any]) -> None:
        own = inspect.unwrap(function)
        if inspect.ismethod(own) or not isinstance(own, FunctionType):
            raise NoSource("it is not a plain function. Put its formula in one, and fix that")
        self.function, self.file = own, own.__code__.co_filename
        if not is_users(self.file):
            raise NoSource("it belongs to a library. Call it from a function, and fix that")
        linecache.checkcache(self.file)
        self.whole = "".join(linecache.getlines(self.file, own.__globals__))
        self.lines, self.tree = lines_of(self.whole), ast.parse(self.whole)
        self.definition = self._definition()
        self.first, self.last = _first_line(self.definition), self.definition.end_lineno or 0
        self.indent = re.match(r"[ \t]*", self.lines[self.first - 1])[0]  # type: ignore[index]
        if isinstance(self.definition, ast.Lambda):
            self.name = next((k for k, x in own.__globals__.items() if x is own), "function")
            parameters = ast.unparse(self.definition.args)
            self.text = (
                f"def {self.name}({parameters}):\n    return {ast.unparse(self.definition.body)}\n"
            )
        else:
            self.name = self.definition.name
            self.text = self._dedented(self.first, self.last, self.indent)
        self.outer = dict(own.__globals__)
        for name, cell in zip(own.__code__.co_freevars, own.__closure__ or (), strict=True):
            with suppress(ValueError):  # it was never assigned
                self.outer[name] = cell.cell_contents

    def _definition(self) -> ast.FunctionDef | ast.Lambda:
        code = self.function.__code__
        found = [
            tree
            for tree in ast.walk(self.tree)
            if isinstance(tree, ast.FunctionDef | ast.Lambda)
            and getattr(tree, "name", "<lambda>") == code.co_name
            and _first_line(tree) == code.co_firstlineno
        ]
        if len(found) != 1:
            raise NoSource("its source cannot be read. Define it with `def`, in a file")
        return found[0]

    def _dedented(self, first: int, last: int, indent: str = "") -> str:
        lines = (line.removeprefix(indent) for line in self.lines[first - 1 : last])
        return "".join(lines).rstrip("\n") + "\n"

    def scope(self, framework: str, arguments: dict[str, bool], settings: dict[str, Any]) -> Scope:
        """What the function's names mean. `arguments` says of each whether it holds integers."""
        libraries = {k: full for k, x in self.outer.items() if (full := _library_name(x))}
        local = {*self.function.__code__.co_varnames}
        libraries = {k: full for k, full in libraries.items() if k not in local}
        for alias, module in MODULES.items():
            if module not in libraries.values():
                free = (x for x in (alias, f"{alias}_") if x not in {*self.outer, *local})
                libraries[next(free)] = module
        parameters = inspect.signature(self.function).parameters
        values = {k: x for k, x in self.outer.items() if k not in local}
        values |= {k: p.default for k, p in parameters.items() if k not in arguments} | settings
        return Scope(
            framework,
            libraries,
            numbers={k: x for k, x in values.items() if isinstance(x, int | float)},
            settings=frozenset(parameters.keys() - arguments.keys()),
            taken=frozenset(self.outer),
            integers=frozenset(name for name, integer in arguments.items() if integer),
            helpers={x.name: x for x in self.tree.body if isinstance(x, ast.FunctionDef)},
        )

    def new_imports(self, text: str, scope: Scope) -> list[str]:
        own = {k for x in ast.walk(ast.parse(text)) if _is_import(x) for k in imported(x)}  # type: ignore[arg-type]
        new = (_free_names(ast.parse(text)) & scope.libraries.keys()) - self.outer.keys() - own
        return sorted(_import_line(name, scope.libraries[name]) for name in new)

    def module(self, text: str, scope: Scope) -> str:
        """The new text, after just what it needs of its file, so that no script runs again."""
        imports = self.new_imports(text, scope)
        values: list[str] = []
        statements: set[ast.stmt] = set()
        wanted, seen = sorted(_free_names(ast.parse(text))), {self.name}
        while wanted:
            if (name := wanted.pop()) in seen or name not in self.outer:
                continue
            seen.add(name)
            value, binders = self.outer[name], self._binders.get(name, [])
            if name in self.function.__code__.co_freevars:
                binders = []
            if isinstance(value, ModuleType):
                imports += _plain_imports(name, value, binders)
            elif binders and not any(map(_is_import, binders)):
                statements |= {*binders}
                wanted += [x for binder in binders for x in _free_names(binder)]
            else:
                line = _binding(name, value, binders, self.function.__globals__.get("__package__"))
                (imports if line.startswith("from ") else values).append(line)
        future = [
            ast.unparse(x) for x in self.tree.body if getattr(x, "module", "") == "__future__"
        ]
        needed = [x for x in self.tree.body if x in statements]
        blocks = [self._dedented(_first_line(x), x.end_lineno or 0) for x in needed]
        head = "\n".join([*future, *sorted({*imports}, key=lambda x: (x[0] == "f", x)), *values])
        return "\n\n".join(filter(None, [head and head + "\n", *blocks, text]))

    @cached_property
    def _binders(self) -> dict[str, list[ast.stmt]]:
        found: dict[str, list[ast.stmt]] = {}
        for statement in self.tree.body:
            for name in _bound_by(statement):
                found.setdefault(name, []).append(statement)
        return found

    def edited(self, text: str, scope: Scope) -> str:
        """The whole file, with the new text and the imports that it needs."""
        lines = list(self.lines)
        own = slice(self.first - 1, self.last)
        lines[own] = [patched(lines[own], self.text, text, lambda line: self.indent + line)]
        head = [x for x in self.tree.body if (x.end_lineno or 0) < self.first]
        imports = [x for x in head if _is_import(x) and getattr(x, "module", "") != "__future__"]
        opening = [x for x in head if _is_import(x)] or head[: bool(ast.get_docstring(self.tree))]
        comments = next((n for n, line in enumerate(lines) if not line.startswith("#")), 0)
        last = (opening[-1].end_lineno or 0) if opening else comments
        first = imports[0].lineno - 1 if imports else last
        new = self.new_imports(text, scope)
        for place, is_standard in ((last, False), (first, True)):
            lines[place:place] = [
                f"{x}\n" for x in new if x.startswith("import math") == is_standard
            ]
        return "".join(lines)

    @property
    def editable(self) -> bool:
        return isinstance(self.definition, ast.FunctionDef)

    def check_writable(self) -> None:
        if not self.editable:
            raise StablabError("--write cannot edit a lambda. Define the function with `def`")
        file = Path(self.file)
        if not file.is_file():
            why = "it is not a file"
        elif _is_installed(file.resolve()):
            why = "it belongs to an installed package. Copy the function into a file of your own"
        elif is_read_only(file):
            why = "it is read-only"
        else:
            return
        raise StablabError(f"--write cannot edit {file}: {why}")


def _is_installed(file: Path) -> bool:
    """Whether a package manager put it there. An editable install's source lies elsewhere."""
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    # `pip install --target` uses any folder, and lists what it wrote in a RECORD there.
    return any(
        row[:1] == [file.relative_to(folder).as_posix()]
        for folder in file.parents
        for record in folder.glob("*.dist-info/RECORD")
        for row in csv.reader(record.read_text("utf-8", "replace").splitlines())
    )


def load(module: str, name: str) -> Callable[..., Any]:
    """Run a module's text, in a way that lets blame quote its lines."""
    file = f"<fix {next(_numbers)}>"
    linecache.cache[file] = (len(module), None, lines_of(module), file)
    namespace: dict[str, Any] = {"__name__": "__fix__"}
    exec(compile(module, file, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _first_line(tree: ast.stmt | ast.Lambda) -> int:
    return min(x.lineno for x in (tree, *getattr(tree, "decorator_list", ())))


def _is_import(tree: ast.AST) -> bool:
    return isinstance(tree, ast.Import | ast.ImportFrom)


def _free_names(tree: ast.AST) -> set[str]:
    """The names that code reads from outside, as its parameters' defaults do."""
    names = [x for x in ast.walk(tree) if isinstance(x, ast.Name)]
    own = {x.id for x in names if isinstance(x.ctx, ast.Store)}
    own |= {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)}
    heads = (x for x in ast.walk(tree) if isinstance(x, ast.arguments))
    early = {x.id for head in heads for x in ast.walk(head) if isinstance(x, ast.Name)}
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


def _library_name(value: Any) -> str | None:
    if isinstance(value, ModuleType):
        return value.__name__
    home = getattr(value, "__module__", None) or type(value).__module__
    name = getattr(value, "__name__", None) if callable(value) else None
    if isinstance(name, str) and getattr(sys.modules.get("scipy.special"), name, None) is value:
        home = "scipy.special"  # its ufuncs do not say where they live
    known = isinstance(home, str) and home.partition(".")[0] in LIBRARIES
    return f"{home}.{name}" if known and isinstance(name, str) else None


def _import_line(name: str, module: str) -> str:
    return f"import {module}" + (f" as {name}" if name != module else "")


def _plain_imports(name: str, module: ModuleType, binders: list[ast.stmt]) -> list[str]:
    """The lines that import a module. `import scipy.special` binds `scipy`, so it stays."""
    imports = [x for binder in binders if isinstance(binder, ast.Import) for x in binder.names]
    own = [x for x in imports if (x.asname or x.name.partition(".")[0]) == name]
    return [ast.unparse(ast.Import([x])) for x in own] or [_import_line(name, module.__name__)]


def _binding(name: str, value: Any, binders: list[ast.stmt], package: str | None) -> str:
    """A line that gives a name its value, where the file has none that can be copied."""
    for binder in binders[-1:]:
        if isinstance(binder, ast.ImportFrom):
            parents = (package or "").rsplit(".", binder.level - 1)[:1] if binder.level else []
            home = ".".join(filter(None, [*parents, binder.module]))
            own = [x for x in binder.names if (x.asname or x.name) == name]
            return ast.unparse(ast.ImportFrom(home, own, 0))
    if isinstance(value, float) and not math.isfinite(value):
        return f"{name} = float('{value}')"
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        full = (
            _library_name(value)
            or f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
        )
        home, _, own_name = full.rpartition(".")
        if getattr(sys.modules.get(home), own_name, None) is not value or home == "__main__":
            raise NoSource(f"it uses {name}, which cannot be written as source") from None
        return f"from {home} import {own_name}" + (f" as {name}" if name != own_name else "")
    return f"{name} = {value!r}"
