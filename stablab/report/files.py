"""Results and their pictures on disk."""

import os
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import get_args

import msgspec

from stablab.formats import FORMATS, Format
from stablab.recipes import RECIPES, Recipe
from stablab.report import witness_files
from stablab.report.ownership import FileKind, PlotFormat
from stablab.results.audit import Audit
from stablab.results.document import SCHEMA
from stablab.results.result import Result
from stablab.storage import as_json, read_document

RESULT_FILE = "result.json"

RESULT = FileKind("result", rb'\s*\{\s*"schema":\s*\d+,.*"environment":\s*\{\s*"stablab":')
# Release 0.1.0 did not sign its plots. A sweep's have these eight greys first in their palette,
# and an audit's are Matplotlib's, 1008 pixels wide at 96 to the inch.
PLOT = FileKind(
    "plot",
    rb"\x89PNG(.{0,200}tEXtSoftware\0stablab"
    rb"|.{33}PLTE\xff{3}\xf0{3}\xe4{3}\xbe{3}\x96{3}\x64{3}\x32{3}\0{3}"
    rb"|.{8}IHDR\0\0\x03\xf0.{17}tEXtSoftware\0Matplotlib.{0,99}pHYs\0\0\x0e\xc4)"
    rb"|<\?xml.{0,999}<dc:title>stablab</dc:title>",
)


def load(path: str | Path) -> Result:
    """A result document, or the one in a study's folder."""
    file = Path(path, RESULT_FILE) if Path(path).is_dir() else Path(path)
    return read_document(file, Result, "result", "schema", SCHEMA)


class _Header(msgspec.Struct):
    command: str = ""


def load_any(file: Path) -> Result | Audit:
    """The document of any command. An audit's rows are not those of the others."""
    if read_document(file, _Header, "result", "schema", SCHEMA).command == "audit":
        return read_document(file, Audit, "result", "schema", SCHEMA)
    return load(file)


def check_folder(
    folder: Path, formats: Iterable[Format | Recipe], plot: bool, kind: PlotFormat = "png"
) -> None:
    """Raise a StablabError, before a study runs, if a user's file is where it would write."""
    RESULT.check(folder / RESULT_FILE)
    for fmt in formats if plot else ():
        for picture in _pictures_of(folder, fmt.name, kind):
            PLOT.check(picture)


def _pictures_of(folder: Path, dtype: str, kind: PlotFormat) -> list[Path]:
    return [folder / f"{name}.{kind}" for name in (dtype, f"{dtype}-map", "drift", "formats")]


def save(
    result: Result | Audit,
    folder: Path,
    plot: bool = True,
    study_file: Path | None = None,
    kind: PlotFormat = "png",
) -> list[Path]:
    """The result document, then a picture for each format. Returns what was written.

    `study_file` is recorded, as a path from the folder, to tell apart studies of one name.
    """
    written = [folder / RESULT_FILE]
    replaces = RESULT.matches(written[0])
    if study_file and isinstance(result, Result):
        place = os.path.relpath(study_file.resolve(), folder.resolve())
        result = msgspec.structs.replace(result, study_file=place)
    if isinstance(result, Result):
        witness_files.move(result, folder)
    RESULT.write(written[0], as_json(result) + b"\n")
    if isinstance(result, Result) and replaces:
        witness_files.remove_others(result, folder)
    if plot:
        written += save_pictures(result, folder, kind)
    names = product((*FORMATS, *RECIPES), get_args(PlotFormat))
    for picture in {x for dtype, own in names for x in _pictures_of(folder, dtype, own)}:
        if replaces and picture not in written:  # it shows the earlier result
            PLOT.remove(picture)
    return written


def save_pictures(result: Result | Audit, folder: Path, kind: PlotFormat = "png") -> list[Path]:
    from stablab.report import pictures  # matplotlib is slow to import

    written = []
    for name, contents in pictures.of(result, kind):
        written.append(folder / f"{name}.{kind}")
        PLOT.write(written[-1], contents)
    return written
