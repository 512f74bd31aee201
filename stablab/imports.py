"""Users' modules: telling them from installed ones, and keeping those of two folders apart."""

import dis
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, ModuleType

_INSTALLED = Path(sysconfig.get_paths()["stdlib"]).resolve(), Path(__file__).resolve().parent


def is_own(filename: str) -> bool:
    """Whether a file is the user's, which another machine cannot be expected to have."""
    if "site-packages" in filename or "dist-packages" in filename or filename.startswith("<frozen"):
        return False
    return not any(map(Path(filename).resolve().is_relative_to, _INSTALLED))


def split_target(spec: str) -> tuple[str, str]:
    """The file or module of a target, and the rest. Both may hold colons and parentheses."""
    found = re.fullmatch(r"(.*?\.py):+(.*)", spec, re.DOTALL)
    found = found or re.fullmatch(r"(.*?):+([^:(]*(?:\(.*)?)", spec, re.DOTALL)
    return (found[1], found[2]) if found else (spec, "")


def module_of(file: Path) -> tuple[Path, str]:
    """The folder from which a file is imported, and its dotted name there."""
    parts, folder = [file.stem] if file.stem != "__init__" else [], file.resolve().parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts, folder = [folder.name, *parts], folder.parent
    return folder, ".".join(parts)


def absolute_name(module: str | None, level: int, package: str | None) -> str:
    """The module that an import with `level` leading dots names, from within a package."""
    base = (package or "").rsplit(".", level - 1)[0] if level else ""
    return f"{base}.{module or ''}".strip(".")


def imports_of(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that a function's own import statements name, and their parents."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            parts = absolute_name(step.argval, level.argval, package).split(".")
            yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from imports_of(inner, package)


def import_roots() -> list[Path]:
    """The folders whose modules can be named as targets, beside the installed ones."""
    return [folder for folder in (Path.cwd(), Path.cwd() / "src") if folder.is_dir()]


def allow(folder: Path) -> None:
    """The folder's modules can be imported from now on, after the installed ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@contextmanager
def importing_from(folder: Path, first: str = "") -> Iterator[set[str]]:
    """Import from a folder, whose modules win over their namesakes. Yields those names.

    Those are in the user's other folders, as when an old and a new checkout are compared. The
    package `first` wins over an installed one too.
    """
    allow(folder)
    shared = {name for name in _names_in(folder) if _is_elsewhere(name, folder, name == first)}
    if not shared:
        yield shared
        return
    others = _take(shared)
    sys.path.insert(0, str(folder))
    try:
        yield shared
    finally:
        with suppress(ValueError):  # users' code may have changed the list
            sys.path.remove(str(folder))
        _take(shared)
        sys.modules.update(others)


def _names_in(folder: Path) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name if entry.is_dir() else entry.name.removesuffix(".py")
            is_module = entry.is_dir() or name != entry.name
            if is_module and name.isidentifier() and not name.startswith("__"):
                yield name


def _is_elsewhere(name: str, folder: Path, even_installed: bool) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return False
    place = next(iter(spec.submodule_search_locations or ()), str(spec.origin))
    return (even_installed or is_own(place)) and Path(place).absolute().parent.resolve() != folder


def _take(names: Collection[str]) -> dict[str, ModuleType]:
    return {k: sys.modules.pop(k) for k in list(sys.modules) if k.partition(".")[0] in names}
