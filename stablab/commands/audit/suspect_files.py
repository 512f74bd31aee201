"""A suspect's folder: its loader, its pickle and its arrays. No file of the user's is replaced."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.storage import write_atomically

LOADER_FILE, _PICKLE_FILE = "suspect.py", "module.pickle"
_LOADER = '''"""One call of a module, saved by `stablab audit`."""

from pathlib import Path

from stablab.tracing.torch.watch.replay import Replay, load


class Suspect(Replay):
    def forward({parameters}):
        return super().forward({arguments})


module = Suspect(*load(Path(__file__).with_name("module.pickle")))
'''
# Arrays and pickles cannot be signed, so the loader ends with a line of this form for each.
_CHECKSUM = re.compile(r"# sha256 ([0-9a-f]{64}) ([\w.]+)\n")


def write_suspect(
    folder: Path, arguments: Iterable[str], pickled: bytes, arrays: Mapping[str, Array]
) -> None:
    """Write a suspect's files, in place of an earlier one's. `arrays` are by file name.

    Raises `StablabError`, and changes nothing, if some other file is in the way.
    """
    contents = {_PICKLE_FILE: pickled} | {name: _as_npy(x) for name, x in arrays.items()}
    checksums = "".join(f"# sha256 {_digest(x)} {name}\n" for name, x in contents.items())
    contents = {LOADER_FILE: (_loader(arguments) + checksums).encode()} | contents
    try:
        earlier = _written_earlier(folder)
        for name in contents:
            if name not in earlier and os.path.lexists(folder / name):
                raise StablabError(f"{folder / name} is in the way, and is not as stablab wrote it")
        for name in earlier - contents.keys():
            (folder / name).unlink()
    except OSError as error:
        raise StablabError(f"cannot write {folder}: {error.strerror or error}") from error
    for name, content in contents.items():
        write_atomically(folder / name, content)


def _loader(arguments: Iterable[str]) -> str:
    names = list(arguments)
    return _LOADER.format(parameters=", ".join(["self", *names]), arguments=", ".join(names))


def _as_npy(values: Array) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _written_earlier(folder: Path) -> set[str]:
    """The files of an earlier suspect that nobody has changed since."""
    loader = folder / LOADER_FILE
    text = loader.read_text("utf-8", errors="replace") if loader.is_file() else ""
    call = re.search(r"super\(\)\.forward\(([\w, ]+)\)", text)
    arguments = call[1].split(", ") if call else []
    if _CHECKSUM.sub("", text) != _loader(arguments):
        return set()
    digests = {name: digest for digest, name in _CHECKSUM.findall(text)}
    if digests:
        present = [name for name in digests if (folder / name).is_file()]
        names = [name for name in present if _digest((folder / name).read_bytes()) == digests[name]]
    else:  # release 0.1.0 wrote no checksums
        names = [_PICKLE_FILE, *(f"{x}{end}" for x in arguments for end in (".npy", ".part.npy"))]
    return {LOADER_FILE, *(name for name in names if (folder / name).is_file())}
