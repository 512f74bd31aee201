"""Results and their pictures on disk."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from stablab.audit_result import Audit
from stablab.formats import FORMATS
from stablab.result import SCHEMA, Result
from stablab.storage import as_json, read_document, write_atomically

RESULT_FILE = "result.json"
_BESIDE_FOLDERS = ("README.md", "index.html")  # what `run` and `report` write


def folder_name(name: str) -> str:
    """One harmless path component."""
    safe = re.sub(r"[^\w.]+", "-", name.replace(".py:", ":")).encode()[:200].decode(errors="ignore")
    return safe.strip(".-") or "study"


def folder_names(names: Iterable[str]) -> list[str]:
    """A different folder for each name, even on a file system that ignores case."""
    taken = {name.casefold(): "" for name in _BESIDE_FOLDERS}
    for name in names:
        stem = folder = folder_name(name)
        number = 1
        while folder.casefold() in taken:
            folder = f"{stem}-{(number := number + 1)}"
        taken[folder.casefold()] = folder
    return list(filter(None, taken.values()))


def load(path: str | Path) -> Result:
    """A result document, or the one in a study's folder."""
    file = Path(path, RESULT_FILE) if Path(path).is_dir() else Path(path)
    return read_document(file, Result, "result", "schema", SCHEMA)


class _Header(msgspec.Struct):
    command: str = ""


def load_any(file: Path) -> Result | Audit:
    """The document of any command. An audit's rows are not those of the others."""
    if read_document(file, _Header, "result", "schema", SCHEMA).command == "audit":
        return read_document(file, Audit, "result", "schema", SCHEMA)
    return load(file)


def may_overwrite(file: Path, signature: str) -> bool:
    """Unless someone else wrote it."""
    if not file.is_file():
        return not file.exists()
    with file.open("rb") as stream:
        return signature.encode() in stream.read(1024)


def save(result: Result | Audit, folder: Path, plot: bool = True) -> list[Path]:
    """The result document, then a picture for each format. Returns what was written."""
    written = [folder / RESULT_FILE]
    replaces = os.path.isfile(written[0])
    write_atomically(written[0], as_json(result) + b"\n")
    if plot:
        written += save_pictures(result, folder)
    for picture in (folder / f"{dtype}.png" for dtype in FORMATS):
        if replaces and picture not in written:  # it shows the earlier result
            with suppress(OSError):
                picture.unlink()
    return written


def save_pictures(result: Result | Audit, folder: Path) -> list[Path]:
    from stablab.report import plots  # matplotlib is slow to import
    from stablab.report.audit import plot as ranges

    drawn = ranges.pictures(result) if isinstance(result, Audit) else plots.pictures(result)
    written = []
    for dtype, png in drawn:
        written.append(folder / f"{dtype}.png")
        write_atomically(written[-1], png)
    return written
