"""Changing a user's text without losing anything else in it: comments, margins, line endings."""

import difflib
import io
import tokenize
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from stablab.errors import StablabError
from stablab.storage import write_atomically

_NOT_CODE = {tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT}


def lines_of(text: str) -> list[str]:
    """A text's lines as Python counts them. `str.splitlines` also breaks at a form feed."""
    return io.StringIO(text, newline="").readlines()


def _blocks(old: str, new: str) -> Iterator[tuple[bool, slice, slice]]:
    """Whether each run of lines is unchanged, and its place in both texts."""
    matcher = difflib.SequenceMatcher(None, lines_of(old), lines_of(new), autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        yield tag == "equal", slice(start, end), slice(new_start, new_end)


def patched(stored: Sequence[str], old: str, new: str, store: Callable[[str], str]) -> str:
    """The new text, with the `stored` form of unchanged lines. New lines go through `store`."""
    lines = lines_of(new)
    return "".join(
        "".join(stored[before] if same else map(store, lines[after]))
        for same, before, after in _blocks(old, new)
    )


def _tokens(text: str) -> list[tokenize.TokenInfo]:
    return list(tokenize.generate_tokens(io.StringIO(text).readline))


def with_comments(old: str, new: str) -> str:
    """The new text. Each comment that it lost is put above the statement now in its place."""
    lines, tokens = lines_of(new), _tokens(new)
    comments = [x for x in _tokens(old) if x.type == tokenize.COMMENT]
    lost = Counter(x.string for x in comments) - Counter(x.string for x in tokens)
    first_rows: dict[int, int] = {}  # of each logical line, by its last row; both count from 0
    first = None
    for token in tokens:
        if token.type not in _NOT_CODE and first is None:
            first = token.start[0] - 1
        if token.type == tokenize.NEWLINE and first is not None:
            first_rows[token.start[0] - 1], first = first, None
    above = [""] * len(lines)
    for same, before, after in _blocks(old, new):
        row = first_rows[min((n for n in first_rows if n >= after.start), default=max(first_rows))]
        margin = lines[row].removesuffix(lines[row].lstrip())
        for comment in comments:
            if not same and before.start < comment.start[0] <= before.stop and lost[comment.string]:
                lost[comment.string] -= 1
                above[min(row, after.start)] += f"{margin}{comment.string}\n"
    return "".join(a + b for a, b in zip(above, lines, strict=True))


def overwrite(files: Mapping[str, tuple[str, str]]) -> None:
    """Replace each file's old text with its new one; or else leave them all as they were."""
    contents = {Path(file): _contents(file, *texts) for file, texts in files.items()}
    written: list[Path] = []
    try:
        for path, (_, new) in contents.items():
            write_atomically(path, new)
            written.append(path)
    except BaseException:  # an interrupt too
        for path in written:
            write_atomically(path, contents[path][0])
        raise


def _contents(file: str, old: str, new: str) -> tuple[bytes, bytes]:
    """A file's bytes now, and with the new text. Unchanged lines keep theirs."""
    try:
        data = Path(file).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        stored = lines_of(data.decode(encoding))
        is_as_read = "".join(line.rstrip("\r\n") + "\n" for line in stored) == old
    except (OSError, SyntaxError, UnicodeError):
        is_as_read = False
    if not is_as_read:
        raise StablabError(f"{file} changed while the fix was sought, so it is kept")
    endings = Counter(line.removeprefix(line.rstrip("\r\n")) for line in stored)
    ending = endings.most_common(1)[0][0] or "\n"
    text = patched(stored, old, new, lambda line: line.replace("\n", ending))
    # Only a string literal that was printed anew can hold what the encoding lacks.
    return data, text.encode(encoding, "backslashreplace")
