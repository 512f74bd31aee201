"""Reading versioned documents, and writing files so that a failed write loses nothing."""

import json
import os
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from stablab.errors import StablabError

MAX_DOCUMENT_BYTES = 2**30

_Document = TypeVar("_Document")


def decode(raw: bytes) -> str:
    """A text file's content, in whichever common encoding it was saved."""
    from bs4.dammit import UnicodeDammit  # slow to import, and most commands read no text

    return UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def short_path(path: str | Path) -> Path:
    """The path from the working folder, if it lies inside that; else the path as it is."""
    whole, here = Path(path), Path.cwd()
    return whole.relative_to(here) if whole.is_relative_to(here) else whole


def cache_folder() -> Path:
    if own := os.environ.get("STABLAB_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stablab")


def remove_older(files: Iterable[Path], days: float) -> None:
    """Delete those of the cache's files that have not been touched for this long."""
    with suppress(OSError):
        for file in files:
            if time.time() - file.stat().st_mtime > days * 24 * 3600:
                file.unlink()


def as_json(document: Any) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:  # a file's name or a flag may hold bytes that are not UTF-8
        text = json.dumps(msgspec.to_builtins(document), ensure_ascii=False)
        return text.encode(errors="replace")


def read_document(file: Path, kind: type[_Document], what: str, key: str, newest: int) -> _Document:
    """JSON whose `key` holds its version. Keys that this release does not know are ignored."""
    try:
        if file.stat().st_size > MAX_DOCUMENT_BYTES:
            raise StablabError(f"{file} is over the limit of 1 GiB for a {what}")
        document: Any = msgspec.json.decode(decode(file.read_bytes()))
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
    except (msgspec.MsgspecError, RecursionError) as error:
        raise StablabError(f"{file} is not a stablab {what}: {error}") from error


def is_read_only(file: Path) -> bool:
    """Whether an existing file may not be written. Its mode binds root too."""
    write_bits = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return not (file.stat().st_mode & write_bits and os.access(file, os.W_OK))


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Write a file, keeping its links, owner, group and mode. A read-only file is refused.

    The file is replaced in one step. If a new file could not keep all of those, the old one is
    rewritten in place instead, and restored if that fails. Unless `durable`, it may be lost with
    the machine's power, which saves waiting for the disk.
    """
    try:
        if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
            path.write_bytes(content)
            return
        final = path.resolve()
        if not final.exists():
            final.parent.mkdir(parents=True, exist_ok=True)
            _replace(final, content, durable)
        elif is_read_only(final):
            raise StablabError(f"cannot write {path}: it is read-only")
        elif final.stat().st_nlink > 1:
            _rewrite(final, content)
        else:
            try:
                _replace(final, content, durable)
            except PermissionError:  # the file or its folder has another owner
                _rewrite(final, content)
    except OSError as error:
        raise StablabError(f"cannot write {path}: {error.strerror or error}") from error


def _replace(final: Path, content: bytes, durable: bool) -> None:
    draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            if final.exists():
                old, new = final.stat(), draft.stat()
                if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                    os.chown(draft, old.st_uid, old.st_gid)
                shutil.copystat(final, draft)  # the mode, and access lists
            _store(file, content, durable)
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def _rewrite(final: Path, content: bytes) -> None:
    old = final.read_bytes()
    try:
        with final.open("r+b") as file:
            _store(file, content)
    except BaseException:
        with final.open("r+b") as file:
            _store(file, old)
        raise


def _store(file: BinaryIO, content: bytes, durable: bool = True) -> None:
    file.write(content)
    file.truncate()
    file.flush()
    if durable:
        os.fsync(file.fileno())
