"""The user's own code: which files hold it, what it mentions, and where it stands now."""

import inspect
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FrameType
from typing import Any

from stablab.graph.node import Origin

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_paths()["stdlib"]).resolve()
_FRAMEWORKS = {"numpy", "scipy", "torch", "jax", "jaxlib", "triton", "ml_dtypes", "opt_einsum"}
_FRAMEWORKS |= {"_pytest"}  # which rewrites each `assert` in a test file to call its own code
_ARRAY_API = {"array_api_compat", "array_api_extra"}  # wrappers, which libraries carry inside them


@cache
def is_users(filename: str) -> bool:
    """Whether a file may take blame: any but the frameworks', Python's and stablab's machinery."""
    if filename.startswith("<frozen"):
        return False
    path = Path(filename).resolve()
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "ops")
    if package := _installed_package(path):
        return package not in _FRAMEWORKS and _ARRAY_API.isdisjoint(path.parts)
    return not path.is_relative_to(_STANDARD_LIBRARY)


@cache
def is_library(filename: str) -> bool:
    """Whether a file is an installed library's that computes with NumPy, as SciPy does."""
    path = Path(filename).resolve()
    package = None if path.is_relative_to(_PACKAGE) else _installed_package(path)
    return package == "scipy" or not (package is None or package in _FRAMEWORKS)


@cache
def _shows_steps(filename: str) -> bool:
    return is_library(filename) and _ARRAY_API.isdisjoint(Path(filename).parts)


def _installed_package(path: Path) -> str | None:
    pairs = itertools.pairwise(path.parts)
    return next((x for folder, x in pairs if folder in ("site-packages", "dist-packages")), None)


@cache
def is_outside(filename: str) -> bool:
    """Whether it is an adapter's. Frames beyond one are its caller's, not the traced function's."""
    path = Path(filename).resolve()
    return path.name == "adapter.py" and path.parent.parent == _PACKAGE / "tracing"


def current_origin(call: str = "") -> Origin | None:
    """Where the innermost of the user's frames stands now; else that of a library's function."""
    frame: FrameType | None = sys._getframe(1)
    library: list[FrameType] = []
    while frame is not None and not is_users(file := frame.f_code.co_filename):
        if _shows_steps(file):
            library.append(frame)
        frame = None if is_outside(file) else frame.f_back
    if frame is None:
        if not library:
            return None
        frame = library[0]
    elif library:
        call = _name_of(library[-1])
    line, last_line, start, end = _positions(frame.f_code)[frame.f_lasti // 2]
    columns = (start, end) if line == last_line and start is not None and end is not None else None
    return Origin(frame.f_code.co_filename, line or frame.f_lineno, columns, call)


def _name_of(frame: FrameType) -> str:
    """A library's running function, as its users would name it: `scipy.stats.logpdf`."""
    package = [x for x in frame.f_globals.get("__name__", "").split(".") if x[:1] != "_"]
    return ".".join([*package, frame.f_code.co_name])


def at(origin: Origin | None) -> str:
    """A place such as " at losses.py:7", to follow a phrase; empty if the line is not known."""
    return f" at {Path(origin.file).name}:{origin.line}" if origin else ""


@cache
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that code mentions, with those of the functions inside it."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*inner)


def body_of(function: Any) -> Any:
    """What a call runs. A module's own `__call__` takes anything, and passes it to `forward`."""
    if hasattr(function, "forward"):
        return function.forward
    own = inspect.getattr_static(type(function), "__call__", None)
    is_instance = inspect.isfunction(own) and not hasattr(function, "__wrapped__")
    return function.__call__ if is_instance else function


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@contextmanager
def profiling(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Show `hook` every call and return, then give a profiler that was running its place back."""
    previous: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile
            previous.enable()
