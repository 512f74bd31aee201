"""Loading a user's file or module."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType

from stablab.errors import StablabError, suggestion, unknown
from stablab.fenv import users_mode
from stablab.imports import allow, import_roots, importing_from, imports_of, module_of
from stablab.ops import CATALOGUE
from stablab.parallel import forks
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.frameworks import EXTRAS, naming_the_extra


def load(place: str) -> ModuleType:
    """The module at `file.py` or `package.module`."""
    is_file = place.endswith(".py") or os.sep in place
    forks.forbid_forks()
    try:
        with naming_the_extra(), users_mode():
            return _run_file(Path(place)) if is_file else _import(place)
    except StablabError:
        raise
    except USER_EXCEPTIONS as error:
        why = f"importing {place} raised {describe(error)}"
        raise StablabError(why).of_kind("import") from error


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        others = [str(file) for file in path.parent.glob("*.py")]
        raise StablabError(f"no such file: {path}.{suggestion(str(path), others)}".rstrip("."))
    path, source = path.resolve(), path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    code = compile(source, path, "exec")
    if within := _package_of(path, code):
        with importing_from(within[0], first=within[1].partition(".")[0]) as shared:
            _refuse_late_imports(path, code, shared)
            return importlib.import_module(within[1])
    module = ModuleType(name)
    module.__file__ = str(path)
    with importing_from(path.parent) as shared:
        _refuse_late_imports(path, code, shared)
        sys.modules[name] = module
        try:
            exec(code, vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return module


def _package_of(path: Path, code: CodeType) -> tuple[Path, str] | None:
    """The folder to import it from and its name there, if the file imports its own package."""
    root, name = module_of(path)
    package = ".".join(path.parent.parts[1:])  # as if every folder above it were one
    relative = set(imports_of(code, package)) - set(imports_of(code, None))
    if "." in name or path.stem == "__init__":
        imports_it = relative or name.partition(".")[0] in imports_of(code, None)
        return (root, name) if imports_it else None
    return (root.parent, f"{root.name}.{name}") if relative else None


def _refuse_late_imports(path: Path, code: CodeType, shared: set[str]) -> None:
    """Raise if a function imports one of the `shared` names, which another folder has too."""
    functions = (inner for inner in code.co_consts if isinstance(inner, CodeType) and shared)
    if late := shared & {name for inner in functions for name in imports_of(inner, None)}:
        raise StablabError(
            f"{path} imports {min(late)} inside a function, where it would get another folder's "
            "module of that name. Import it at the top of the file"
        )


def _import(name: str) -> ModuleType:
    for folder in import_roots():
        allow(folder)
    package = name.partition(".")[0]
    if package not in EXTRAS and importlib.util.find_spec(package) is None:
        raise unknown("op or module", name, CATALOGUE)
    return importlib.import_module(name)
