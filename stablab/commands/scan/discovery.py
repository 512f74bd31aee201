"""From the files, folders and modules of a scan to its targets. Nothing is imported."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from stablab.commands.scan import syntax
from stablab.commands.scripts import MAX_BYTES, parse, top_level, why_not_import
from stablab.errors import StablabError, suggestion
from stablab.imports import absolute_name, import_roots, module_of
from stablab.ops import CATALOGUE
from stablab.storage import short_path

MOST_FILES = 20_000
_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError)
_OTHER_FOLDERS = {"build", "dist", "node_modules", "site-packages", "test", "tests", "__pycache__"}
_OTHER_FILES = {"setup.py", "conftest.py", "__main__.py"}


@dataclass(frozen=True)
class Found:
    """A numerical function, method or class; or, without a `name`, a file that cannot be read."""

    place: str  # a module's name, or else its file
    name: str
    file: Path
    calls: frozenset[str] = frozenset()
    why_skip: StablabError | None = None
    is_autograd: bool = False

    @property
    def target(self) -> str:
        return f"{self.place}:{self.name}" if self.name else self.place

    @property
    def own_name(self) -> str:
        return self.name.rpartition(".")[2]


class CallGraph:
    """Which functions call which, as far as their names show it."""

    def __init__(self, functions: Collection[Found]) -> None:
        by_name = defaultdict(list)
        for function in functions:
            by_name[function.own_name].append(function)
        self._direct: dict[Found, set[Found]] = defaultdict(set)
        for caller in functions:
            for named in (by_name[name] for name in caller.calls):
                for callee in [x for x in named if x.file == caller.file] or named:
                    self._direct[callee].add(caller)

    def callers_of(self, function: Found) -> set[Found]:
        """Those that call it, themselves or through others."""
        reached, waiting = {function}, [function]
        while waiting:
            waiting += (new := self._direct[waiting.pop()] - reached)
            reached |= new
        return reached - {function}


def discover(places: Sequence[str]) -> list[Found]:
    wanted: dict[Path, set[str] | None] = {}  # each file, with the names to take or None for all
    for place in places:
        for file, names in _files_of(place):
            earlier = wanted.get(file, set())
            wanted[file] = None if names is None or earlier is None else earlier | names
            if len(wanted) > MOST_FILES:
                raise StablabError(f"{place} has over {MOST_FILES:,} files. Name a part of it")
    return [found for file, names in wanted.items() for found in _in_file(file, names)]


def _files_of(place: str) -> Iterator[tuple[Path, set[str] | None]]:
    path = Path(place)
    is_module = not path.exists() and not place.endswith(".py")
    if is_module and (found := find_module(place)):
        path = found.parent if found.name == "__init__.py" else found
        yield from _exported(found, place, set())
    if path.is_dir():
        yield from ((file.resolve(), None) for file in _in_folder(path))
    elif path.is_file() and path.suffix == ".py":
        yield path.resolve(), None
    elif path.exists():
        raise StablabError(f"{place} is not a Python file, a folder or a module with source")
    elif ":" in place:
        raise StablabError(
            f"scan takes files, folders and modules. For {place}, use `stablab sweep`"
        )
    else:
        others = [str(x) for x in path.parent.glob("*") if x.is_dir() or x.suffix == ".py"]
        hint = suggestion(place, others)
        raise StablabError(f"no such file, folder or module: {place}.{hint}".rstrip("."))


def _in_folder(folder: Path) -> Iterator[Path]:
    """Its Python files, but for tests, hidden folders and environments."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if name not in _OTHER_FOLDERS and not name.startswith(".")
            if not any(Path(parent, name, x).exists() for x in ("pyvenv.cfg", "conda-meta"))
        )
        for name in sorted(names):
            is_test = name.startswith(("test_", ".")) or name.endswith("_test.py")
            is_source = name.endswith(".py") and Path(parent, name).is_file()
            if is_source and not is_test and name not in _OTHER_FILES:
                yield Path(parent, name)


def find_module(name: str) -> Path | None:
    """The file or folder that importing this name would load."""
    folders, found = [*filter(None, sys.path), *map(str, import_roots())], None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders) if part.isidentifier() else None
        if spec is None and found is None and part.isidentifier():  # perhaps an editable install
            finders = (x for x in sys.meta_path if hasattr(x, "find_spec"))
            spec = next(filter(None, (x.find_spec(part, None) for x in finders)), None)
        if spec is None:
            return None
        folders = [*(spec.submodule_search_locations or ())]
        found = Path(spec.origin) if spec.has_location and spec.origin else None
        found = found or (Path(folders[0]) if folders else None)
    return found


def _exported(
    file: Path, module: str, seen: set[Path], wanted: set[str] | None = None
) -> Iterator[tuple[Path, set[str]]]:
    """The public names that a module only imports from the rest of its package, where they are."""
    try:
        statements = list(top_level((tree := parse(file)).body))
        is_front = file.name == "__init__.py" or not syntax.definitions(tree)
    except _UNREADABLE:
        return
    for node in (x for x in statements if isinstance(x, ast.ImportFrom) and (is_front or wanted)):
        own = module if file.name == "__init__.py" else module.rpartition(".")[0]
        source = absolute_name(node.module, node.level, own)
        names = {x.name for x in node.names if wanted is None or (x.asname or x.name) in wanted}
        names = {name for name in names if not name.startswith("_")}
        is_ours = source.partition(".")[0] == module.partition(".")[0]
        if names and is_ours and (other := find_module(source)) and other.suffix == ".py":
            yield other.resolve(), names
            if other not in seen:
                yield from _exported(other, source, seen | {file}, names)


def _in_file(file: Path, names: set[str] | None) -> Iterable[Found]:
    place = _place_of(file)
    try:
        definitions = syntax.definitions(tree := parse(file))
        why = why_not_import(file, tree)
    except _UNREADABLE as error:
        unreadable = StablabError(f"it cannot be read: {error}").of_kind("unreadable")
        return [Found(str(short_path(file)), "", file, why_skip=unreadable)]
    script = StablabError(why).of_kind("script") if why else None
    saves = StablabError("it writes a file, with torch.save").of_kind("side-effect")
    return [
        Found(place, x.name, file, x.calls, script or (saves if x.saves else None), x.is_autograd)
        for x in {own.name: own for own in definitions}.values()
        if names is None or "*" in names or x.name.partition(".")[0] in names
    ]


def _place_of(file: Path) -> str:
    """The file's module, if that name leads to it from here; else its path."""
    names = [module_of(file)[1]]
    names += [
        ".".join(file.relative_to(root.resolve()).with_suffix("").parts).removesuffix(".__init__")
        for root in import_roots()[::-1]
        if file.is_relative_to(root.resolve()) and _imports_relatively(file)
    ]
    for name in names:
        if name not in CATALOGUE and (found := find_module(name)) and found.resolve() == file:
            return name
    return str(short_path(file))


def _imports_relatively(file: Path) -> bool:
    return b"from ." in file.read_bytes()[:MAX_BYTES] if os.access(file, os.R_OK) else False
