"""An unfinished survey on disk, under a name that changes with anything that could change it."""

import hashlib
import inspect
import io
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from stablab.analysis.dispatch.parcel import behaviour, pack, spelled
from stablab.analysis.dispatch.survey import Survey
from stablab.analysis.tally import Key, Tally
from stablab.errors import StablabError
from stablab.storage import write_atomically

if TYPE_CHECKING:
    from stablab.analysis.lab import Lab

SAVE_EVERY = 2.0  # seconds
_KEPT_SECONDS = 30 * 24 * 3600
_SUFFIX = ".checkpoint"
_WHERE_IT_RUNS = ("jobs", "cluster")

_Stored = tuple[int, list[tuple[str, Key, Tally]], tuple[str, ...]]


def folder() -> Path:
    if own := os.environ.get("STABLAB_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stablab")


class Checkpoint:
    """The file is a SHA-256 of the rest, then MessagePack with arrays in NumPy's own format."""

    def __init__(self, lab: "Lab", chunks: int) -> None:
        digest = hashlib.sha256()
        for fact in (chunks, *_facts(lab)):
            digest.update(hashlib.sha256(spelled(fact)).digest())
        self.path = folder() / f"{digest.hexdigest()[:32]}{_SUFFIX}"
        self.problem: str | None = None  # why the last write failed
        self._settings = lab.setup.study.set
        self._saved_at = time.monotonic()

    def load(self) -> Survey:
        """An empty survey, unless the file is there and whole."""
        try:
            raw = self.path.read_bytes()
            if raw[:32] != hashlib.sha256(raw[32:]).digest():
                return Survey()
            chunks, rows, notes = msgspec.msgpack.decode(raw[32:], type=_Stored, dec_hook=_array)
        except (OSError, ValueError, msgspec.MsgspecError):
            return Survey()
        tallies: dict[str, dict[Key, Tally]] = {}
        for name, key, tally in rows:
            tallies.setdefault(name, {})[key] = _with_settings(tally, self._settings)
        return Survey(chunks, tallies, notes)

    def save_if_due(self, survey: Survey) -> None:
        if time.monotonic() - self._saved_at >= SAVE_EVERY:
            self.save(survey)

    def save(self, survey: Survey) -> None:
        """A run that cannot be saved goes on all the same."""
        rows = [
            (name, key, _with_settings(tally, {}))
            for name, tallies in survey.tallies.items()
            for key, tally in tallies.items()
        ]
        body = msgspec.msgpack.encode((survey.chunks, rows, survey.notes), enc_hook=_stored)
        try:
            write_atomically(self.path, hashlib.sha256(body).digest() + body)
            self.problem = None
        except StablabError as error:
            self.problem = str(error)
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        """And those of runs that were given up long ago."""
        with suppress(OSError):
            self.path.unlink(missing_ok=True)
            for other in self.path.parent.glob(f"*{_SUFFIX}*"):  # drafts too
                if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                    other.unlink()


def _with_settings(tally: Tally, settings: Any) -> Tally:
    """Settings may be any objects, so they are not stored; an exhaustive run has only one set."""
    findings = {k: replace(f, settings=settings) for k, f in tally.findings.items()}
    return replace(tally, findings=findings)


def _stored(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _array(kind: type, stored: bytes) -> Any:
    return np.load(io.BytesIO(stored), allow_pickle=False)


def _facts(lab: "Lab") -> Iterator[Any]:
    setup, study = lab.setup, lab.setup.study
    yield [getattr(study, f.name) for f in fields(study) if f.name not in _WHERE_IT_RUNS]
    yield lab.identities, lab.versions
    code = [function.__code__ for function in pack(lab).functions]
    files = {each.co_filename for each in code}
    for target in (*setup.targets, setup.reference):
        with suppress(TypeError, ValueError):
            files.add(inspect.getfile(inspect.unwrap(target.function)))
    yield sorted(set(map(spelled, code)))
    for file in sorted(files):
        with suppress(OSError):  # a notebook's cell has no file
            yield Path(file).read_bytes()
    # A closure or a module's weights can change while the source stays as it is.
    for fmt in lab.formats:
        bench = lab.bench(fmt, lab.length)
        yield behaviour(bench)
        for subject in (*bench.subjects, bench.reference):
            if formula := subject.optional_formula:
                yield formula.outline()
