"""A folder of results as a Markdown index, which a git host shows as the folder's front page."""

import re
from pathlib import Path
from urllib.parse import quote

from stablab.errors import StablabError
from stablab.report import files, overview, wording
from stablab.report.ownership import FileKind
from stablab.results.result import Result

INDEX_FILE = "README.md"
_SIGNATURE = "<!-- Written by `stablab run`, which overwrites it. -->"
_INDEX = FileKind("index", re.escape(_SIGNATURE.encode()))
_MARKS = {"stable": "✓", "inaccurate": "~", "undecided": "?", "unstable": "**✗**"}
_HEADING = """# Results

Each cell has the verdict on the value, then on the gradient: ✓ stable, ~ inaccurate, \
**✗** unstable, ? undecided. A failure also has its kind. `stablab report` on this folder makes a \
page with every plot, worst input and command.
"""


def write_index(folder: Path) -> Path | None:
    """Write the index of every result in the folder, unless its README is someone's own."""
    index = folder / INDEX_FILE
    if not _INDEX.may_write(index):
        return None
    results: dict[Path, Result] = {}
    for file in sorted(folder.glob(f"*/{files.RESULT_FILE}")):
        try:
            results[file.parent] = files.load(file)
        except StablabError:  # not ours, or from a newer release
            continue
    lines = [_SIGNATURE, _HEADING]
    for place, section in zip(results, overview.sections(list(results.values())), strict=True):
        lines += _section(section, place)
    _INDEX.write(index, "\n".join(lines).encode())
    return index


def _section(section: overview.Section, place: Path) -> list[str]:
    text, link = wording.markdown, quote(place.name)
    headings = [
        f"[{name}]({link}/{name}.png)" if files.PLOT.matches(place / f"{name}.png") else name
        for name in section.formats
    ]
    formula = f"{text(section.result.formula)} · " if section.result.formula else ""
    title = text(section.title) + wording.certification(section.result.results)
    lines = [f"## {title}", "", f"{formula}[result]({link}/{files.RESULT_FILE})", ""]
    lines += ["| " + " | ".join(["", *headings]) + " |", "|---" * (1 + len(headings)) + "|"]
    for name, cells in section.cells.items():
        shown = [_cell(cells[dtype]) if dtype in cells else "" for dtype in section.formats]
        lines.append("| " + " | ".join([text(name), *shown]) + " |")
    return [*lines, ""]


def _cell(cell: overview.Cell) -> str:
    marks = [
        _MARKS[row.verdict] for quantity in ("value", "gradient") if (row := cell.worst(quantity))
    ]
    worst = cell.worst()
    kinds = worst.kinds[:1] if worst and worst.verdict == "unstable" else []
    return " ".join([*marks, *map(wording.markdown, filter(None, [*kinds, cell.undefined]))])
