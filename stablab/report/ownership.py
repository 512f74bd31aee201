"""Telling the files that stablab wrote from users' own, which are never replaced or deleted."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stablab.errors import StablabError
from stablab.storage import write_atomically

PLOT_SOFTWARE = "stablab"  # in each plot's metadata
_START_BYTES = 2**16


@dataclass(frozen=True)
class FileKind:
    """A kind of file that stablab writes, recognised by how it starts."""

    name: str
    start: bytes  # a regular expression, which also matches what earlier releases wrote

    def matches(self, path: Path) -> bool:
        if not os.path.isfile(path):
            return False
        with suppress(OSError), path.open("rb") as stream:
            return re.match(self.start, stream.read(_START_BYTES), re.DOTALL) is not None
        return False

    def may_write(self, path: Path) -> bool:
        """Whether writing there loses nothing of the user's."""
        if os.path.isfile(path):
            return path.stat().st_size == 0 or self.matches(path)
        return not os.path.exists(path) or path.is_fifo() or path.is_char_device()

    def check(self, path: Path) -> None:
        """Raise a StablabError that names what is in the way of `write`, if anything is."""
        if not self.may_write(path):
            raise _in_the_way(path, f"a stablab {self.name}")
        parent = next(filter(os.path.exists, path.parents), None)
        if parent and not parent.is_dir():
            raise _in_the_way(parent, "a folder")

    def write(self, path: Path, content: bytes) -> None:
        self.check(path)
        write_atomically(path, content)

    def remove(self, path: Path) -> None:
        """Deletes the file if it is of this kind."""
        if self.matches(path):
            with suppress(OSError):
                path.unlink()


def _in_the_way(path: Path, expected: str) -> StablabError:
    return StablabError(f"{path} is not {expected}, so it is kept. Move it, or write elsewhere")
