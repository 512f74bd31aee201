"""The base of every command's result document."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec
from msgspec import Struct

from stablab.results.rows import VERDICTS, Row, Verdict
from stablab.storage import as_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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

    def plot(self, which: "str | Row | None" = None) -> "Figure":
        """Return a Matplotlib figure: by default, that of the chief finding.

        `which` is one of the rows, or the name of a picture: a format such as "float16",
        "formats", "float16-map" or "drift".

        Example:
            stablab.sweep("softplus").plot("formats").savefig("softplus.pdf")
        """
        from stablab.report import pictures

        return pictures.figure(cast(Any, self), which)

    def _repr_html_(self) -> str:
        from stablab.report import notebook

        return notebook.table(cast(Any, self))
