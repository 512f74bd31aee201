"""A file of the project, its functions' texts, and the file that new texts make."""

import ast
import csv
import linecache
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from types import CodeType
from typing import Any

from stablab.commands.fix.observing import Place
from stablab.commands.fix.patching import lines_of, patched
from stablab.errors import StablabError
from stablab.storage import is_read_only

_numbers = count(1)
_USUAL_WIDTH, _MOST_WIDTH = 88, 120  # characters


class NoSource(StablabError):
    """The target runs no Python function whose text can be read."""


class File:
    """A module's text, as it was when the search began, and its globals."""

    def __init__(self, path: str, namespace: Mapping[str, Any]) -> None:
        self.path, self.namespace = path, namespace
        linecache.checkcache(path)
        self.text = "".join(linecache.getlines(path, dict(namespace)))
        self.lines = lines_of(self.text)
        try:
            self.tree = ast.parse(self.text)
        except SyntaxError:  # it has changed since it was imported
            self.tree = ast.Module([], [])

    def definition(self, place: Place) -> "Definition | None":
        found = [
            tree
            for tree in ast.walk(self.tree)
            if isinstance(tree, ast.FunctionDef | ast.Lambda)
            and getattr(tree, "name", "<lambda>") == place.name.rpartition(".")[2]
            and first_line(tree) == place.line
        ]
        return Definition(self, place, found[0]) if len(found) == 1 else None

    def excerpt(self, first: int, last: int, indent: str = "") -> str:
        lines = (line.removeprefix(indent) for line in self.lines[first - 1 : last])
        return "".join(lines).rstrip("\n") + "\n"

    def edited(self, texts: Mapping["Definition", str], imports: Collection[str]) -> str:
        """The whole file, with these functions' new texts and these import lines."""
        lines = list(self.lines)
        for own in sorted(texts, key=lambda x: -x.first):
            if own.is_lambda:
                lines.append(own.stand_in(texts[own]))
            else:
                span = slice(own.first - 1, own.last)
                lines[span] = [patched(lines[span], own.text, texts[own], own.indented)]
        start = min(x.first for x in texts)
        head = [x for x in self.tree.body if (x.end_lineno or 0) < start]
        own_imports = [x for x in head if is_import(x) and getattr(x, "module", "") != "__future__"]
        opening = [x for x in head if is_import(x)] or head[: bool(ast.get_docstring(self.tree))]
        comments = next((n for n, line in enumerate(lines) if not line.startswith("#")), 0)
        end = (opening[-1].end_lineno or 0) if opening else comments
        places = []
        for line in imports:
            package = re.split(r"[ .]", line)[1]
            kin = [x for x in own_imports if isinstance(x, ast.Import) and _names(x, package)]
            if package == "math" and own_imports:
                places.append((own_imports[0].lineno - 1, line))
            else:
                places.append((kin[-1].end_lineno or 0 if kin else end, line))
        for place, line in sorted(places, reverse=True):
            lines.insert(place, f"{line}\n")
        return "".join(lines)

    def check_writable(self) -> None:
        file = Path(self.path)
        if not file.is_file():
            why = "it is not a file"
        elif is_installed(self.path):
            why = (
                "it belongs to an installed package, as site-packages or a .dist-info folder "
                "shows. Work in a checkout of it, or copy the function into a file of your own"
            )
        elif is_read_only(file):
            why = "it is read-only"
        else:
            return
        raise StablabError(f"--write cannot edit {file}: {why}")


@dataclass(eq=False)
class Definition:
    """A function in its file. A lambda is shown as a `def`, which its file does not get."""

    file: File
    place: Place
    tree: ast.FunctionDef | ast.Lambda
    closure: Collection[str] = ()

    @property
    def is_lambda(self) -> bool:
        return isinstance(self.tree, ast.Lambda)

    @property
    def first(self) -> int:
        return first_line(self.tree)

    @property
    def last(self) -> int:
        return self.tree.end_lineno or 0

    @cached_property
    def name(self) -> str:
        if isinstance(self.tree, ast.FunctionDef):
            return self.tree.name
        codes = ((k, getattr(x, "__code__", None)) for k, x in self.file.namespace.items())
        own = (k for k, x in codes if isinstance(x, CodeType) and Place.of(x) == self.place)
        return next(own, "function")

    @cached_property
    def _indent(self) -> str:
        line = self.file.lines[self.first - 1]
        return line.removesuffix(line.lstrip(" \t"))

    @property
    def width(self) -> int:
        """How long a line of its text may be: as long as its file's are, within reason."""
        longest = max(len(line.rstrip()) for line in self.file.lines)
        return min(max(longest, _USUAL_WIDTH), _MOST_WIDTH) - len(self._indent)

    def indented(self, line: str) -> str:
        return self._indent + line if line.strip() else line

    @cached_property
    def text(self) -> str:
        """With its decorators, and not indented."""
        if isinstance(self.tree, ast.Lambda):
            parameters, body = ast.unparse(self.tree.args), ast.unparse(self.tree.body)
            return f"def {self.name}({parameters}):\n    return {body}\n"
        return self.file.excerpt(self.first, self.last, self._indent)

    def contains(self, other: "Definition") -> bool:
        return other is not self and any(x is other.tree for x in ast.walk(self.tree))

    def stand_in(self, text: str) -> str:
        """A lambda's new text, within a function that gives it the same closure."""
        body = "".join(f"    {line}" for line in lines_of(text))
        return f"\ndef _lambda_{self.first}({', '.join(self.closure)}):\n{body}"

    def code_in(self, module: CodeType) -> CodeType:
        """Its code, out of its edited file's."""
        if self.is_lambda:
            return _codes(module, f"_lambda_{self.first}.<locals>.{self.name}")[0]
        return _codes(module, self.place.name)[self._namesakes_before]

    @cached_property
    def _namesakes_before(self) -> int:
        module = compile(self.file.text, self.file.path, "exec", dont_inherit=True)
        return sum(x.co_firstlineno < self.first for x in _codes(module, self.place.name))


def _codes(module: CodeType, name: str) -> list[CodeType]:
    def inside(code: CodeType) -> Iterator[CodeType]:
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            yield inner
            yield from inside(inner)

    found = (x for x in inside(module) if x.co_qualname == name)
    return sorted(found, key=lambda x: x.co_firstlineno)


def compiled(text: str) -> CodeType:
    """An edited file's code, under a name by which blame can quote its lines."""
    name = f"<fix {next(_numbers)}>"
    linecache.cache[name] = (len(text), None, lines_of(text), name)
    return compile(text, name, "exec", dont_inherit=True)


@cache
def is_installed(path: str) -> bool:
    """Whether a package manager put it there. An editable install's source lies elsewhere."""
    file = Path(path).resolve()
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    # `pip install --target` uses any folder, and lists what it wrote in a RECORD there.
    return any(
        row[:1] == [file.relative_to(folder).as_posix()]
        for folder in file.parents
        for record in folder.glob("*.dist-info/RECORD")
        for row in csv.reader(record.read_text("utf-8", "replace").splitlines())
    )


def first_line(tree: ast.stmt | ast.Lambda) -> int:
    return min(x.lineno for x in (tree, *getattr(tree, "decorator_list", ())))


def is_import(tree: ast.AST) -> bool:
    return isinstance(tree, ast.Import | ast.ImportFrom)


def _names(statement: ast.Import, package: str) -> bool:
    return any(x.name.partition(".")[0] == package for x in statement.names)
