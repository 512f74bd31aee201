"""A folder of results as a Markdown index, which a git host shows as the folder's front page."""

import re
from pathlib import Path
from urllib.parse import quote

from stablab.errors import StablabError
from stablab.report import files, overview, wording
from stablab.report.ownership import FileKind
from stablab.report.triage import Card, headline, triage
from stablab.results.result import Result, split_studies

INDEX_FILE = "README.md"
_SIGNATURE = "<!-- Written by `stablab run`, which overwrites it. -->"
_INDEX = FileKind("index", re.escape(_SIGNATURE.encode()))
_MARKS = overview.MARKS | {"unstable": "**✗**"}
_MOST_FINDINGS = 40
_LEGEND = """`stablab report` on this folder makes a page with each finding's source, input, \
picture and fix.

Below, each cell has the verdict on the value, then on the gradient: ✓ stable, ~ inaccurate, \
**✗** unstable, ? undecided. A failure also has its kind.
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
    lines = [_SIGNATURE, "# Results", "", *_lead(results), _LEGEND]
    for place, section in zip(results, overview.sections(list(results.values())), strict=True):
        lines += _section(section, place)
    _INDEX.write(index, "\n".join(lines).encode())
    return index


def _lead(results: dict[Path, Result]) -> list[str]:
    """The findings to act on, as a table, and a count of the others."""
    studies = [(place, x) for place, result in results.items() for x in split_studies(result)]
    places = {id(study): place for place, study in studies}
    groups = triage([study for _, study in studies])
    lines = [f"**{headline(groups, list(results.values()))}.**", ""]
    pressing = [
        entry
        for group, own in groups.items()
        for entry in own
        if group.is_pressing and isinstance(entry, Card)
    ]
    if pressing:
        lines += ["| Reach | Function | Finding | Fix |", "|---|---|---|---|"]
        lines += [_finding(x, places[id(x.results[0])]) for x in pressing[:_MOST_FINDINGS]]
        rest = len(pressing) - _MOST_FINDINGS
        lines += ["", f"And {rest} more.", ""] if rest > 0 else [""]
    others = [f"{x.heading}: {len(own)}." for x, own in groups.items() if not x.is_pressing]
    return [*lines, " ".join(others), ""] if others else lines


def _finding(entry: Card, place: Path) -> str:
    text, picture = wording.markdown, files.saved_plot(place, entry.row.dtype)
    file = picture.name if picture else files.RESULT_FILE
    name = f"[{text(entry.name)}]({quote(place.name)}/{file}) {text(entry.place)}".rstrip()
    what = f"{entry.headline}{wording.certification([entry.row])}: {entry.symptom}"
    stable = entry.stable_form and entry.stable_form.target
    fix = entry.remedy or stable or entry.fix_command or ""
    return f"| {entry.row.reach or ''} | {name} | {text(what)} | {text(fix)} |"


def _section(section: overview.Section, place: Path) -> list[str]:
    text, link = wording.markdown, quote(place.name)
    headings = [
        f"[{name}]({link}/{picture.name})" if (picture := files.saved_plot(place, name)) else name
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
    marks = (_MARKS[row.verdict] for row in cell.shown)
    return " ".join([*marks, *map(wording.markdown, cell.remarks)])
