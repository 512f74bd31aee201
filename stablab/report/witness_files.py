"""The files of large witnesses, beside a saved result."""

import hashlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stablab.errors import StablabError
from stablab.results.result import Result
from stablab.results.rows import Example, Row, Undefined, is_stored
from stablab.storage import write_atomically

_NAME = re.compile(r"witness-([0-9a-f]{12})\.npz")


def _holders(result: Result) -> Iterator[Row | Undefined | Example]:
    """All that has a witness and its command."""
    rulings = result.gate.rulings if result.gate else []
    for row in (*result.results, *(check.row for check in rulings)):
        yield from (row, *(row.failures or ()))
        if row.undefined_at:
            yield row.undefined_at


def move(result: Result, folder: Path) -> None:
    """Copy the witnesses' files to the folder, and make the result name them there."""

    def moved(value: Any) -> Any:
        if isinstance(value, list) and any(map(is_stored, value)):
            return [*map(moved, value)]
        if not is_stored(value):
            return value
        file, _, key = value[1:].rpartition(":")
        if not (copy := folder / Path(file).name).exists():
            try:
                write_atomically(copy, Path(file).read_bytes())
            except OSError as error:
                raise StablabError(f"cannot read {file}: {error.strerror}") from error
        return f"@{copy}:{key}"

    for holder in _holders(result):
        if (witness := holder.witness) and (files := witness.files):
            witness.inputs = {name: moved(x) for name, x in witness.inputs.items()}
            witness.cotangent = moved(witness.cotangent)
            words = shlex.split(holder.reproduce or "")
            for file in files:
                words = [x.replace(f"@{file}:", f"@{folder / Path(file).name}:") for x in words]
            holder.reproduce = shlex.join(words)


def remove_others(result: Result, folder: Path) -> None:
    """Delete the witnesses of an earlier result. Each is known by the digest in its name."""
    kept = {Path(file).name for x in _holders(result) if x.witness for file in x.witness.files}
    for file in folder.glob("witness-*.npz"):
        named = _NAME.fullmatch(file.name)
        if (
            named
            and file.name not in kept
            and hashlib.sha256(file.read_bytes()).hexdigest().startswith(named[1])
        ):
            file.unlink()
