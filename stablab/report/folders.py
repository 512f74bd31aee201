"""The default folder of a result: named after its study, and never another study's."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stablab.errors import StablabError
from stablab.imports import split_target
from stablab.ops import CATALOGUE
from stablab.report.files import RESULT, RESULT_FILE
from stablab.results.document import SCHEMA
from stablab.storage import read_document

_BESIDE_FOLDERS = ("readme.md", "index.html")  # what `run` and `report` write
_LONGEST = 80  # characters of a name that is made of targets, before their places are left out


@dataclass(frozen=True)
class ResultSource:
    """What a result is of. A command's targets have no `name` or `file`; a saved study has."""

    title: str  # for the folder's name
    targets: Sequence[str]
    name: str | None = None
    file: Path | None = None


class _Row(msgspec.Struct):
    target: str = ""


class _Stored(msgspec.Struct):
    """What a result document says about its source."""

    command: str
    results: list[_Row]
    name: str | None = None
    study_file: str | None = None


def folder_name(name: str) -> str:
    """One harmless path component."""
    safe = re.sub(r"[^\w.]+", "-", name.replace(".py:", ":")).encode()[:200].decode(errors="ignore")
    return safe.strip(".-") or "study"


def _stem(source: ResultSource) -> str:
    """A study's own name is kept whole. One that is made of long targets keeps their functions."""
    if source.name or len(folder_name(source.title)) <= _LONGEST:
        return folder_name(source.title)
    return folder_name(folder_name(re.sub(r"[^\s:]+:(?=\S)", "", source.title))[:_LONGEST])


def choose(root: Path, sources: Iterable[ResultSource]) -> list[Path]:
    """For each source, the folder of its earlier result, or else the first that has none.

    Where names collide, they get -2, -3 and so on, also on a file system that ignores case.
    """
    present = sorted(os.listdir(root) if root.is_dir() else (), key=lambda name: (len(name), name))
    taken, chosen = set(_BESIDE_FOLDERS), []
    for source in sources:
        stem = _stem(source)
        earlier = (
            name
            for name in present
            if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) and _is_of(root / name, source)
        )
        free = (name for name in _numbered(stem) if not RESULT.matches(root / name / RESULT_FILE))
        name = next(n for n in itertools.chain(earlier, free) if n.casefold() not in taken)
        taken.add(name.casefold())
        chosen.append(root / name)
    return chosen


def for_scan(root: Path, name: str) -> Path:
    """The folder of this scan's earlier result, or else the first that has none."""

    def is_free(folder: Path) -> bool:
        with suppress(StablabError):
            stored = read_document(folder / RESULT_FILE, _Stored, "result", "schema", SCHEMA)
            return (stored.command, stored.name) == ("scan", name)
        return True

    return next(filter(is_free, (root / own for own in _numbered(folder_name(name)))))


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))


def _is_of(folder: Path, source: ResultSource) -> bool:
    """Whether the folder holds an earlier result of this source."""
    try:
        stored = read_document(folder / RESULT_FILE, _Stored, "result", "schema", SCHEMA)
    except StablabError:
        return False
    if source.name and stored.name:
        if stored.name != source.name:
            return False
        if source.file and stored.study_file and os.path.isfile(folder / stored.study_file):
            return source.file.samefile(folder / stored.study_file)
    labels = (
        [stored.name or ""] if stored.command == "audit" else [r.target for r in stored.results]
    )
    found = [_canonical(label) for label in dict.fromkeys(labels)]
    asked = [_canonical(target) for target in source.targets]
    # An op's name stands for its implementations, and the first target gives the truth.
    known = {*found, *(label.partition(":")[0] for label in found)}
    return known.issuperset(asked) and asked[0] in (found[0], found[0].partition(":")[0])


def _canonical(target: str) -> str:
    """The same for every spelling of a file's path, and as JSON holds it."""
    place, name = split_target(target)
    if place not in CATALOGUE and (place.endswith(".py") or os.sep in place) and "\0" not in place:
        target = f"{os.path.realpath(place)}:{name}"
    return target.encode(errors="replace").decode()
