"""An unfinished sweep on disk, under a name that changes with anything that could change it."""

import hashlib
import inspect
import io
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stablab.commands.sweep.payload import behaviour, pack, versions
from stablab.commands.sweep.totals import Totals
from stablab.errors import StablabError
from stablab.evaluation.evaluator import Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.notes import Note
from stablab.evaluation.stats import Stats
from stablab.options.declarations import STUDY
from stablab.parallel.serialize import stable_bytes
from stablab.storage import cache_folder, remove_older, write_atomically

SAVE_EVERY = 2.0  # seconds
_KEPT_DAYS = 30
_SUFFIX = ".checkpoint"

_Stored = tuple[int, list[tuple[str, Key, Stats]], tuple[Note, ...]]


class Checkpoint:
    """The file of one sweep: a SHA-256, then MessagePack with arrays in NumPy's own format."""

    def __init__(self, evaluators: Evaluators, chunks: int) -> None:
        digest = hashlib.sha256()
        for fact in (chunks, *_facts(evaluators)):
            digest.update(hashlib.sha256(stable_bytes(fact)).digest())
        self.path = cache_folder() / f"{digest.hexdigest()[:32]}{_SUFFIX}"
        self.error: str | None = None  # why the last write failed
        self._settings = evaluators.problem.study.set
        self._saved_at = time.monotonic()

    def load(self) -> Totals:
        """The saved totals; empty ones unless the file is there and whole."""
        try:
            raw = self.path.read_bytes()
            if raw[:32] != hashlib.sha256(raw[32:]).digest():
                return Totals()
            chunks, rows, notes = msgspec.msgpack.decode(raw[32:], type=_Stored, dec_hook=_array)
        except (OSError, ValueError, msgspec.MsgspecError):
            return Totals()
        stats: dict[str, dict[Key, Stats]] = {}
        for name, key, part in rows:
            stats.setdefault(name, {})[key] = _with_settings(part, self._settings)
        return Totals(chunks, stats, notes)

    def save_if_due(self, totals: Totals) -> None:
        if time.monotonic() - self._saved_at >= SAVE_EVERY:
            self.save(totals)

    def save(self, totals: Totals) -> None:
        """Save the totals. A run that cannot be saved goes on all the same."""
        rows = [
            (name, key, _with_settings(part, {}))
            for name, stats in totals.stats.items()
            for key, part in stats.items()
        ]
        body = msgspec.msgpack.encode((totals.chunks, rows, totals.notes), enc_hook=_stored)
        try:
            write_atomically(self.path, hashlib.sha256(body).digest() + body)
            self.error = None
        except StablabError as error:
            self.error = str(error)
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        """Delete the file, and those of runs that were given up long ago."""
        with suppress(OSError):
            self.path.unlink(missing_ok=True)
        remove_older(self.path.parent.glob(f"*{_SUFFIX}*"), _KEPT_DAYS)  # drafts too


def _with_settings(part: Stats, settings: Any) -> Stats:
    """The statistics with these settings, which are not stored since they may be any objects."""
    cases = {k: replace(f, settings=settings) for k, f in part.cases.items()}
    return replace(part, cases=cases)


def _stored(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _array(kind: type, stored: bytes) -> Any:
    return np.load(io.BytesIO(stored), allow_pickle=False)


def _facts(evaluators: Evaluators) -> Iterator[Any]:
    problem, study = evaluators.problem, evaluators.problem.study
    yield [getattr(study, name) for name in STUDY.options if name not in STUDY.controls]
    yield [(x.label, name) for x, name in evaluators.frameworks.items()], versions(evaluators)
    code = [function.__code__ for function in pack(evaluators).functions]
    files = {each.co_filename for each in code}
    for target in (*problem.targets, problem.reference):
        with suppress(TypeError, ValueError):
            files.add(inspect.getfile(inspect.unwrap(target.function)))
    yield sorted(set(map(stable_bytes, code)))
    for file in sorted(files):
        with suppress(OSError):  # a notebook's cell has no file
            yield Path(file).read_bytes()
    # A closure or a module's weights can change while the source stays as it is.
    for fmt in evaluators.formats:
        evaluator = evaluators.main(fmt)
        yield behaviour(evaluator)
        for function in (*evaluator.functions, evaluator.reference.function):
            if formula := function.optional_formula:
                yield formula.outline()
