"""Bytes on disk. A file is either as it was or complete, whatever interrupts the write."""

import codecs
import json
import os
import shutil
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stablab.errors import StablabError

MAX_DOCUMENT_BYTES = 2**30

_Document = TypeVar("_Document")


def decoded(raw: bytes) -> str:
    """UTF-8; or UTF-16 with its mark, as Windows shells redirect output. Raises UnicodeError."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if wide else "utf-8-sig")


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
        document: Any = msgspec.json.decode(decoded(file.read_bytes()))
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
    """A link stays a link, and a file keeps its permissions."""
    try:
        if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
            path.write_bytes(content)
            return
        final = path.resolve()
        draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                if final.exists():
                    shutil.copymode(final, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StablabError(f"cannot write {path}: {error.strerror or error}") from error
