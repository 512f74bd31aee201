"""Results and their pictures on disk."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import msgspec

from stablab.errors import StablabError
from stablab.formats import FORMATS, Format
from stablab.options.option import Values
from stablab.options.parsers import PLOT_FORMATS, PlotFormat
from stablab.recipes import RECIPES, Recipe
from stablab.report import witness_files
from stablab.report.ownership import FileKind
from stablab.results.audit import Audit
from stablab.results.document import SCHEMA
from stablab.results.result import Result
from stablab.storage import as_json, read_document

RESULT_FILE = "result.json"

RESULT = FileKind("result", rb'\s*\{\s*"schema":\s*\d+,.*"environment":\s*\{\s*"stablab":')
# Release 0.1.0 did not sign its plots. A sweep's have these eight greys first in their palette.
PLOT = FileKind(
    "plot",
    rb"\x89PNG(.{0,200}tEXtSoftware\0stablab"
    rb"|.{33}PLTE\xff{3}\xf0{3}\xe4{3}\xbe{3}\x96{3}\x64{3}\x32{3}\0{3})"
    rb"|<\?xml.{0,999}<dc:title>stablab</dc:title>",
)
# An audit's are Matplotlib's, 1008 pixels wide at 96 to the inch, as a user's own may be too.
_UNSIGNED_PLOT = FileKind(
    "plot",
    rb"\x89PNG.{8}IHDR\0\0\x03\xf0.{17}tEXtSoftware\0Matplotlib.{0,99}pHYs\0\0\x0e\xc4",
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


@dataclass(frozen=True)
class Destination:
    """Where a result is saved, if anywhere, and the file type of its plots, if it gets any."""

    folder: Path | None
    plot_format: PlotFormat | None = None

    @classmethod
    def of(cls, options: Values, default: Path | None = None) -> Self:
        """The checked destination that a command's options ask for. Some commands have no plots."""
        plot_format = None if getattr(options, "no_plot", True) else options.plot_format
        return cls(options.out or default, plot_format).checked(options.dtype)

    def checked(self, formats: Iterable[Format | Recipe] = ()) -> Self:
        """Raise a StablabError, before a study runs, if a user's file is where it would write."""
        if self.folder:
            RESULT.check(self.folder / RESULT_FILE)
        if self.folder and self.plot_format:
            unsigned = _unsigned_plots(self.folder)
            for path in _plot_paths(self.folder, (x.name for x in formats), [self.plot_format]):
                if path not in unsigned:
                    PLOT.check(path)
        return self

    def save(self, result: Result | Audit, study_file: Path | None = None) -> list[Path]:
        """Write the result document, then its pictures. Returns what was written.

        `study_file` is recorded, as a path from the folder, to tell apart studies of one name.
        """
        if not (folder := self.folder):
            return []
        written = [folder / RESULT_FILE]
        replaces, unsigned = RESULT.matches(written[0]), _unsigned_plots(folder)
        if study_file and isinstance(result, Result):
            place = os.path.relpath(study_file.resolve(), folder.resolve())
            result = msgspec.structs.replace(result, study_file=place)
        if isinstance(result, Result):
            witness_files.move(result, folder)
        RESULT.write(written[0], as_json(result) + b"\n")
        if isinstance(result, Result) and replaces:
            witness_files.remove_others(result, folder)
        for path in unsigned:
            _UNSIGNED_PLOT.remove(path)
        if self.plot_format:
            written += _save_pictures(result, folder, self.plot_format)
        if replaces:  # so any other plot shows the earlier result
            for path in _plot_paths(folder, (*FORMATS, *RECIPES), PLOT_FORMATS):
                if path not in written:
                    PLOT.remove(path)
        return written


def saved_plot(folder: Path, name: str) -> Path | None:
    """The file of the picture with this name, in whichever type it was saved."""
    return next(filter(PLOT.matches, (folder / f"{name}.{x}" for x in PLOT_FORMATS)), None)


def _plot_paths(folder: Path, dtypes: Iterable[str], types: Iterable[PlotFormat]) -> list[Path]:
    names = [*(name for dtype in dtypes for name in (dtype, f"{dtype}-map")), "drift", "formats"]
    return [folder / f"{name}.{suffix}" for name, suffix in product(names, types)]


def _unsigned_plots(folder: Path) -> list[Path]:
    """The plots of the folder's result, if that is an audit by release 0.1.0."""
    if found := [x for k in FORMATS if _UNSIGNED_PLOT.matches(x := folder / f"{k}.png")]:
        with suppress(StablabError):
            result = load_any(folder / RESULT_FILE)
            if isinstance(result, Audit) and result.environment.get("stablab") == "0.1.0":
                return [x for x in found if any(run.dtype == x.stem for run in result.runs)]
    return []


def _save_pictures(result: Result | Audit, folder: Path, plot_format: PlotFormat) -> list[Path]:
    from stablab.report import pictures  # matplotlib is slow to import

    written = []
    for name, contents in pictures.of(result, plot_format):
        written.append(folder / f"{name}.{plot_format}")
        PLOT.write(written[-1], contents)
    return written
