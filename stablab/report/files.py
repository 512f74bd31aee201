"""Results on disk. A file is either as it was or complete, whatever interrupts the write."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stablab.audit_result import Audit
from stablab.errors import StablabError
from stablab.result import SCHEMA, Result

RESULT_FILE = "result.json"
MAX_DOCUMENT_BYTES = 2**30
_BESIDE_FOLDERS = ("README.md", "index.html")  # what `run` and `report` write

_Document = TypeVar("_Document")


def folder_name(name: str) -> str:
    """One harmless path component."""
    safe = re.sub(r"[^\w.]+", "-", name).encode()[:200].decode(errors="ignore")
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


def read_document(file: Path, kind: type[_Document], what: str, key: str, newest: int) -> _Document:
    """JSON whose `key` holds its version. Keys that this release does not know are ignored."""
    try:
        if file.stat().st_size > MAX_DOCUMENT_BYTES:
            raise StablabError(f"{file} is over the limit of 1 GiB for a {what}")
        raw = file.read_bytes()
        # Windows shells redirect output as UTF-16, and editors add a mark.
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        document: Any = msgspec.json.decode(raw.decode(encoding))
        version = document.get(key) if isinstance(document, dict) else None
        if not isinstance(version, int):
            raise StablabError(f"{file} is not a stablab {what}: it has no {key!r} number")
        if version > newest:
            raise StablabError(
                f"{file} is a {what} from a newer stablab: its {key} is {version}, and this "
                f"release reads up to {newest}. Upgrade stablab"
            )
        return msgspec.convert(document, kind)
    except OSError as error:
        raise StablabError(f"cannot read {file}: {error.strerror or error}") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise StablabError(f"{file} is not a stablab {what}: {error}") from error


def write_atomically(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
            path.write_bytes(content)
            return
        final = path.resolve()  # a link stays a link
        draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StablabError(f"cannot write {path}: {error.strerror or error}") from error


def save(result: Result | Audit, folder: Path, plot: bool = True) -> list[Path]:
    """The result document, then a picture for each format. Returns what was written."""
    written = [folder / RESULT_FILE]
    write_atomically(written[0], msgspec.json.encode(result) + b"\n")
    if plot:
        from stablab.report import plots  # matplotlib is slow to import
        from stablab.report.audit import plot as ranges

        drawn = ranges.pictures(result) if isinstance(result, Audit) else plots.pictures(result)
        for dtype, png in drawn:
            written.append(folder / f"{dtype}.png")
            write_atomically(written[-1], png)
    return written
