"""Earlier scans' verdicts, each kept for as long as nothing that it depends on has changed."""

import hashlib
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from stablab.commands.scan.worker import Judged
from stablab.errors import StablabError
from stablab.parallel.serialize import stable_bytes
from stablab.storage import as_json, cache_folder, write_atomically

_KEPT_SECONDS = 30 * 24 * 3600
_LARGEST_HASHED = 2**24  # bytes; a larger file is known by its size and time


class _Entry(msgspec.Struct):
    digests: list[str]  # of `judged.files`
    judged: Judged


def path_for(*facts: Any) -> Path:
    """The file for a study with these facts, in this folder and with these libraries."""
    digest = hashlib.sha256(stable_bytes([*facts, os.getcwd(), _installation()]))
    return cache_folder() / "scans" / f"{digest.hexdigest()[:32]}.json"


@cache
def _installation() -> list[Any]:
    """What changes when stablab is edited, or when any package is installed or removed."""
    own = sorted(Path(__file__).parents[2].rglob("*.py"))
    libraries = [x for x in map(Path, sys.path) if x.name.endswith("-packages") and x.is_dir()]
    settings = {
        k: x for k, x in os.environ.items() if k.startswith(("JAX", "XLA", "TORCH", "PYTHONPATH"))
    }
    return [sys.version, settings, [x.stat().st_mtime_ns for x in (*own, *libraries)]]


def digest_of(file: str | Path) -> str:
    try:
        status = os.stat(file)
        if status.st_size > _LARGEST_HASHED or not os.path.isfile(file):
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:24]
    except OSError:
        return "absent"


def load(path: Path) -> Judged | None:
    with suppress(OSError, msgspec.MsgspecError):
        entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
        if entry.digests == [digest_of(file) for file in entry.judged.files]:
            return entry.judged
    return None


def store(path: Path, judged: Judged, since: float) -> None:
    """Keep a verdict, unless one of its files has been edited `since` the scan began."""
    with suppress(OSError, StablabError):  # a cache that cannot be written costs only time
        present = [file for file in judged.files if os.path.exists(file)]
        if judged.files and all(os.stat(file).st_ctime < since for file in present):
            entry = _Entry([digest_of(file) for file in judged.files], judged)
            write_atomically(path, as_json(entry), durable=False)


def remove_old() -> None:
    for path in (cache_folder() / "scans").glob("*.json"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
