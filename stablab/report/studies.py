"""Studies as the TOML file that `check` runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from stablab.imports import split_target
from stablab.options.studyfile import SavedStudy
from stablab.report.ownership import FileKind

_HEADER = "# Written by `stablab scan --save`. Delete this line to keep a scan from replacing it.\n"
STUDIES = FileKind("study file of a scan", rb"# Written by `stablab scan --save`")


def write(path: Path, studies: Sequence[SavedStudy]) -> None:
    def from_here(file: str | Path) -> str:
        return Path(os.path.relpath(Path(file).resolve(), path.resolve().parent)).as_posix()

    def table(study: SavedStudy) -> dict[str, Any]:
        place, name = split_target(study.targets[0])
        target = f"{from_here(place)}:{name}" if place.endswith(".py") else study.targets[0]
        controls = {k: x for k, x in study.controls.items() if k not in ("timeout", "baseline")}
        values = {"name": study.name, "target": target, **study.options, **controls}
        return {k: from_here(x) if isinstance(x, Path) else x for k, x in values.items()}

    tables = [f"\n[[study]]\n{tomli_w.dumps(table(study))}" for study in studies]
    STUDIES.write(path, "".join([_HEADER, *tables]).encode(errors="replace"))
