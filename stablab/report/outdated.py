"""Whether the code that a stored row blames has changed since it was measured."""

import linecache
import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from stablab.imports import split_target
from stablab.results.result import Fix
from stablab.results.rows import Row


def is_outdated(row: Row, fixes: Iterable[Fix]) -> bool:
    """Whether its blamed line is gone from its file, or was moved by a fix that is now there."""
    if not (row.blame and (blame := row.blame[0]).source and (lines := _lines(blame.file))):
        return False
    if lines[blame.line - 1 : blame.line] == [blame.source] or not _is_defined_here(row):
        return False
    return blame.source not in lines or any(added_lines(fix) <= {*lines} for fix in fixes)


def added_lines(fix: Fix) -> set[str]:
    """The lines that a fix adds, stripped."""
    lines = fix.diff.split("\n")
    return {x[1:].strip() for x in lines if x.startswith("+") and not x.startswith("+++ ")}


def _is_defined_here(row: Row) -> bool:
    """Whether a blamed row's target is found from this folder.

    A result's paths are relative, so in another project they may lead to unrelated files.
    """
    (place, name), blamed = split_target(row.target), row.blame[0].file
    module = place.replace(".", "/") + ".py"
    files = [blamed, place, *(f"{root}/{module}" for root in PurePath(blamed).parents)]
    outermost = re.escape(re.split(r"[.(]", name)[0])
    definition = re.compile(rf"((def|class) +{outermost}\b|{outermost} *=)")
    return any(definition.match(line) for file in files for line in _lines(file))


def _lines(file: str) -> list[str]:
    """A source file's lines, stripped; none if it cannot be found from here."""
    if not (file.endswith(".py") and os.path.isfile(file)):
        return []
    linecache.checkcache(file)
    return [line.strip() for line in linecache.getlines(file)]
