"""Saved studies: the `[[study]]` tables of a TOML file, or of `[tool.stablab]`."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stablab.errors import StablabError, unknown
from stablab.imports import importing_from, split_target
from stablab.ops import CATALOGUE
from stablab.options.declarations import COMMAND_LINE, STUDY
from stablab.options.parsers import switch
from stablab.storage import decode

MAX_BYTES = 2**24
# For the commands that run a study, rather than for the measurement.
CONTROL_KEYS = tuple(name for name in COMMAND_LINE.controls if name not in STUDY.options)
_SHARED_KEYS = (*STUDY.options, *CONTROL_KEYS)


@dataclass(frozen=True)
class SavedStudy:
    """A study as its file has it, with paths from the working folder. It is parsed when it runs."""

    name: str
    targets: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # for `Study.of`
    controls: Mapping[str, Any] = field(default_factory=dict)
    file: Path | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)  # of the targets, in the file

    @property
    def command(self) -> str:
        return "compare" if len(self.targets) > 1 else "sweep"

    def overridden(self, flags: Mapping[str, Any]) -> "SavedStudy":
        """This study with the given flags in place of its own keys. Tables are merged by name."""
        options, controls = dict(self.options), dict(self.controls)
        for key, value in flags.items():
            own = controls if key in CONTROL_KEYS else options
            if isinstance(value, dict) and isinstance(own.get(key), dict):
                own[key] = {**own[key], **value}
            elif value is not None:
                own[key] = value
        return replace(self, options=options, controls=controls)

    def own_imports(self) -> AbstractContextManager[object]:
        """A context in which the modules beside the file can be named as targets."""
        return importing_from(self.file.resolve().parent if self.file else Path.cwd())


def default_file() -> Path:
    """`stablab.toml`, else `pyproject.toml`, in the working directory."""
    for path in map(Path, ("stablab.toml", "pyproject.toml")):
        if path.is_file():
            return path
    raise StablabError(
        "there is no stablab.toml or pyproject.toml here. Name a study file or a target"
    )


def read_studies(paths: Iterable[str | Path]) -> list[SavedStudy]:
    """Every study of these files, in order."""
    files = {Path(path).resolve(): Path(path) for path in paths}
    return distinct(study for file in files.values() for study in _read(file))


def distinct(studies: Iterable[SavedStudy]) -> list[SavedStudy]:
    """The studies, if their names differ. Results and baselines know a study by its name alone."""
    seen: dict[str, SavedStudy] = {}
    for study in studies:
        if (first := seen.setdefault(study.name, study)) is not study:
            places = dict.fromkeys(str(s.file or "the command line") for s in (first, study))
            raise StablabError(
                f"two studies are named {study.name!r}, in {' and '.join(places)}. "
                "Give each a name of its own"
            )
    return list(seen.values())


def _read(file: Path) -> list[SavedStudy]:
    document = _parse(file)
    if file.name == "pyproject.toml" or "tool" in document:
        tools = document.get("tool")
        document = tools.get("stablab") if isinstance(tools, dict) else None  # type: ignore[assignment]
        if not isinstance(document, dict):
            raise StablabError(f"{file} has no [[tool.stablab.study]] table")
    _check_keys(document, ("study", *_SHARED_KEYS), f" in {file}")
    tables = document.pop("study", [])
    tables = [tables] if isinstance(tables, dict) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise StablabError(f"{file} has no [[study]] table")
    return [_study(file, number, document, table) for number, table in enumerate(tables, 1)]


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise StablabError(
                f"{file} is over the limit of {MAX_BYTES >> 20} MiB for a study file"
            )
        return tomllib.loads(decode(raw).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise StablabError(f"cannot read {file}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise StablabError(f"{file} is not valid TOML: {error}") from error


def _check_keys(table: Mapping[str, Any], valid: tuple[str, ...], where: str) -> None:
    for key in table:
        if key not in valid and key in COMMAND_LINE.options and key != "progress":
            raise StablabError(f"{key}{where} is for a whole run, so give it as a flag")
        if key not in valid:
            error = unknown("key", key.lower(), valid, where)
            raise StablabError(str(error).replace(repr(key.lower()), repr(key), 1))


def _study(file: Path, number: int, shared: dict[str, Any], table: dict[str, Any]) -> SavedStudy:
    where = f"study {table.get('name', number)!r} of {file}"
    _check_keys(table, ("name", "target", *_SHARED_KEYS), f" in {where}")
    values = {**_switched(shared, str(file)), **_switched(table, where)}
    written = values.get("target")
    written = [written] if isinstance(written, str) else written
    if not (written and isinstance(written, list) and all(isinstance(x, str) for x in written)):
        raise StablabError(f'{where} needs a target, such as "losses.py:focal", or a list of them')
    name = values.get("name", " vs ".join(written))
    if not isinstance(name, str) or not name.strip():
        raise StablabError(f"the name of {where} must be text, and not empty")
    values = _with_paths_from(file.parent, values)
    targets = tuple(_function_from(file.parent, target) for target in written)
    return SavedStudy(
        name,
        targets,
        {key: values[key] for key in STUDY.options if key in values},
        {key: values[key] for key in CONTROL_KEYS if key in values},
        file,
        dict(zip(targets, written, strict=True)),
    )


def _switched(table: dict[str, Any], where: str) -> dict[str, Any]:
    """The table with `no_grad` spelled as `grad`, so that either overrides the other."""
    try:
        no_grad, _ = (switch(key, table.get(key, False)) for key in ("no_grad", "no_plot"))
        if no_grad and table.get("grad"):
            raise StablabError("both grad and no_grad are given")
    except StablabError as error:
        raise StablabError(f"{where}: {error}") from error
    rest = {key: value for key, value in table.items() if key != "no_grad"}
    return {**rest, "grad": False} if no_grad else rest


def _with_paths_from(folder: Path, values: dict[str, Any]) -> dict[str, Any]:
    def moved(value: Any, always: bool) -> Any:
        if isinstance(value, str) and (always or value.startswith("@")):
            return f"@{folder / os.path.expanduser(value.removeprefix('@'))}"
        return value

    values = dict(values)
    for key in ("at", "data"):
        if isinstance(values.get(key), dict):
            values[key] = {name: moved(x, key == "data") for name, x in values[key].items()}
    for key in ("reference", "inputs"):
        if isinstance(values.get(key), str):
            values[key] = _function_from(folder, values[key])
    for key in ("baseline", "calls"):
        if isinstance(values.get(key), str):
            values[key] = folder / values[key]
    return values


def _function_from(folder: Path, spec: str) -> str:
    place, name = split_target(spec)
    if place not in CATALOGUE and (place.endswith(".py") or os.sep in place):
        return f"{folder / place}:{name}".removesuffix(":")
    return spec
