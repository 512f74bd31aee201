"""The base of every command's result document."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from stablab.results.rows import VERDICTS, Verdict
from stablab.storage import as_json

SCHEMA = 1


class Document(Struct, kw_only=True):
    """What the documents of all commands share. Each has `results`, rows with a verdict."""

    schema: int = SCHEMA

    if TYPE_CHECKING:  # each kind declares its own rows, in their place among its keys
        results: Sequence[Any]

    @property
    def verdict(self) -> Verdict:
        """The worst of all rows."""
        return max((row.verdict for row in self.results), key=VERDICTS.index, default="undecided")

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(as_json(self))
