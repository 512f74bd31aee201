"""Whether a file is a script, which importing would run, as far as its source shows."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from stablab.imports import is_own

MAX_BYTES = 2**22
# What modules call as they are imported, to set themselves up.
_SETTING_UP = re.compile(
    r"_*(register\w*|def[jv]\w*|\w*filter\w*|warn|update|extend|append|insert|add\w*|set\w*|use"
    r"|basicConfig|\w*seed\w*|enable\w*|disable\w*|globals|locals|vars|getattr|hasattr|range|zip"
    r"|enumerate|items|keys|values|len|isinstance|get|pop|remove|sort\w*|suppress|catch_\w+)"
)
_RUNNING = re.compile(r"main|train\w*|run\w*|fit|parse_(known_)?args|input")


def why_not_import(file: Path, tree: ast.Module) -> str | None:
    """An installed module is made to be imported. One of the user's may be a script."""
    if not is_own(str(file)) or file.name == "__init__.py":
        return None
    if (line := script_line(tree, file.with_name("__init__.py").exists())) is None:
        return None
    return f"{file.name} is a script with no main guard: importing it would run line {line}"


def parse(file: Path) -> ast.Module:
    """Raises OSError, SyntaxError or ValueError."""
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes(), file.name)
    except (RecursionError, MemoryError) as error:
        raise ValueError("it is nested too deeply") from error


def top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that run on import, also those inside `if`, `try` and `with`."""
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            yield from top_level(statement.orelse)
        elif isinstance(statement, ast.If | ast.Try | ast.With):
            for part in (statement, *getattr(statement, "handlers", ())):
                for block in ("body", "orelse", "finalbody"):
                    yield from top_level(getattr(part, block, []))
        else:
            yield statement


def script_line(tree: ast.Module, in_package: bool = False) -> int | None:
    """The first line at which importing the file would do a program's work, if there is one.

    A package's modules are mostly made to be imported, so only clearer signs count there.
    """
    own = {
        x.name for x in tree.body if isinstance(x, ast.FunctionDef) and not x.name.startswith("_")
    }

    def is_work(call: ast.Call) -> bool:
        is_own = (name := called(call)) in own and not isinstance(call.func, ast.Attribute)
        is_clear = name in ("print", "backward", "step", "sleep") or _RUNNING.fullmatch(name)
        return bool(is_own or is_clear or not in_package) and not _SETTING_UP.fullmatch(name)

    for statement in top_level(tree.body):
        calls = [x for x in ast.walk(statement) if isinstance(x, ast.Call)]
        match statement:
            case ast.While():
                return statement.lineno
            case ast.For() if any(map(is_work, calls)):
                return statement.lineno
            case ast.Expr(ast.Call() as call) if is_work(call):
                return statement.lineno
            case ast.Assign(value=ast.Lambda()):
                continue
            case ast.Assign() | ast.AnnAssign() if any(
                _RUNNING.fullmatch(called(x)) for x in calls
            ):
                return statement.lineno
    return None


def called(call: ast.Call) -> str:
    inner = called(call.func) if isinstance(call.func, ast.Call) else ""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", inner)
