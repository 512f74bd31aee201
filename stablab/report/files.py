"""Writing results. A file is either as it was or complete, whatever interrupts the write."""

import os
import re
from pathlib import Path

import msgspec

from stablab.errors import StablabError
from stablab.result import Result

RESULT_FILE = "result.json"


def folder_name(name: str) -> str:
    """One harmless path component."""
    return re.sub(r"[^\w.]+", "-", name).strip(".-")[:100] or "study"


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StablabError(f"cannot write {path}: {error.strerror or error}") from error


def save(result: Result, folder: Path, plot: bool = True) -> list[Path]:
    """The result document, then a picture for each format. Returns what was written."""
    written = [folder / RESULT_FILE]
    write_atomically(written[0], msgspec.json.encode(result) + b"\n")
    if plot:
        from stablab.report.plots import pictures  # matplotlib is slow to import

        for dtype, png in pictures(result):
            written.append(folder / f"{dtype}.png")
            write_atomically(written[-1], png)
    return written
