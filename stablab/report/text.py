"""Text for the terminal, in which users' names and source stay text."""

from rich.text import Text

from stablab.report import wording


def text(*pieces: str | tuple[str, str]) -> Text:
    return Text.assemble(
        *(
            (wording.printable(p), "") if isinstance(p, str) else (wording.printable(p[0]), p[1])
            for p in pieces
        )
    )
