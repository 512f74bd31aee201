"""Judging one function of a scan, inside the sandbox."""

import ast
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from stablab.commands.check.baseline import Recorded, Update
from stablab.commands.check.gate import check_here
from stablab.commands.record.keeper import MOST_WEIGHTS
from stablab.commands.scripts import parse, why_not_import
from stablab.commands.skipping import in_accepted_formats
from stablab.errors import ErrorKind, StablabError, TraceError
from stablab.evaluation import instances
from stablab.evaluation.targets import Target, find_targets
from stablab.fenv import ieee_mode
from stablab.imports import absolute_name, is_own, split_target
from stablab.options.budget import SCAN_BUDGET
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.options.studyfile import SavedStudy
from stablab.parallel import sandbox
from stablab.results.check import StudyCheck
from stablab.results.result import Result
from stablab.tracing.frameworks import adapter_for, candidates
from stablab.tracing.refusal import WAY_OUT

_DENIED = re.compile(r"Permission denied|cannot be opened|open file failed")
_STOPPED = re.compile(r"a scan stops this: (.*?)( \([^()]*\))?$")

_folders: set[Path] = set()  # the working one, and those of the files that are scanned
_scripts: set[str] = set()  # of the reasons in `sandbox.stopped`, those for importing a script
_data_files: set[str] = set()  # the user's that this process has read, other than source


@dataclass
class Judged:
    """What a worker found of one function."""

    outcome: StudyCheck  # with an error if it is skipped
    update: Update | None = None
    files: list[str] = field(default_factory=list)  # that it depends on; none if it is not reusable

    @classmethod
    def skipped(cls, name: str, why: StablabError) -> "Judged":
        return cls(StudyCheck(name=name, error=str(why), error_kind=why.kind))


@ieee_mode()
def judge(
    study: SavedStudy, file: str, before: Recorded | None, update: bool, progress: Progress | None
) -> Judged:
    _folders.update([Path.cwd(), Path(file).parent])
    _watch_files()
    sandbox.stopped.clear()
    error: StablabError | None = None
    try:
        judged = _judge(study, before, update)
        notes = judged.outcome.result.notes if judged.outcome.result else []
        error = next((StablabError(note) for note in notes if _DENIED.search(note)), None)
    except StablabError as raised:
        error = raised
    except sandbox.Stopped as stopped:
        error = StablabError(str(stopped))
    if why := _why_stopped(str(error or "")) or error:
        judged = Judged.skipped(study.name, why)
    if judged.outcome.error_kind != "import":  # a failed import leaves no sign of its files
        judged.files = sorted({*_sources(file), *_data_files})
    return judged


def _why_stopped(message: str) -> StablabError | None:
    """What the sandbox stopped, if anything. An error's message may be the only sign of it."""
    if sandbox.stopped:
        kind: ErrorKind = "script" if sandbox.stopped[0] in _scripts else "side-effect"
        return StablabError(f"stopped: {sandbox.stopped[0]}").of_kind(kind)
    if stopped := _STOPPED.search(message):
        return StablabError(f"stopped on import: {stopped[1]}").of_kind("side-effect")
    if _DENIED.search(message):
        return StablabError("stopped: it writes a file from compiled code").of_kind("side-effect")
    return None


def _judge(study: SavedStudy, before: Recorded | None, update: bool) -> Judged:
    asked = Study.of(list(study.targets), **study.options).replace(budget=SCAN_BUDGET, jobs=1)
    (target,) = find_targets(study.targets[0], asked.calls)
    target = replace(target, label=_with_arguments(target))
    adapter = adapter_for(asked.framework or candidates(target.function)[0])
    if (count := sum(x.size for x in adapter.weights(target.function).values())) > MOST_WEIGHTS:
        why = f"it has {count:,} weights, which is work for `stablab audit`"
        raise StablabError(why).of_kind("model")
    if asked.grad is None and not (adapter.has_autograd or target.gradient):
        asked = asked.replace(grad=False)  # nobody runs a simulated gradient
    found: list[Judged] = []

    def run(accepted: Study) -> Result:
        saved = replace(study, spellings={target.label: study.name})
        found.append(Judged(*check_here(saved, before, update, "scan", None, accepted)))
        assert found[-1].outcome.result is not None
        return found[-1].outcome.result

    def unlabelled(error: StablabError) -> str:
        return str(error).removeprefix(target.label).lstrip(": ")

    asked = asked.replace(target=(target,), given=asked.given - {"dtype"})
    try:
        in_accepted_formats(run, asked)
    except TraceError as refusal:
        why = unlabelled(refusal).removesuffix(WAY_OUT).rstrip(". ")
        if not (fallback := asked.against_float64()).dtype:
            raise TraceError(f"{why}. Its float64 run can judge only narrower formats") from None
        try:
            in_accepted_formats(run, fallback).notes.insert(0, why)
        except StablabError as error:
            kind = error.kind if error.kind == "fixed-precision" else refusal.kind
            raise StablabError(f"{why}; and {unlabelled(error)}").of_kind(kind) from error
    except StablabError as error:
        error.reworded(unlabelled(error))
        raise
    return found[-1]


def _with_arguments(target: Target) -> str:
    """The target's name with its instance's arguments written out, so that it replays as it is."""
    place, name = split_target(target.label)
    if not (target.instance and target.instance.arguments) or "(" in name:
        return target.label
    first, *rest = (part for part, _ in instances.steps_of(name))
    return ".".join([f"{place}:{first}({target.instance.arguments})", *rest])


@cache
def _watch_files() -> None:
    """Stop the import of a script, whoever asks for it; and note the data that is read."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(args[0], "co_name", "") == "<module>":
            file = args[0].co_filename
            # Code from elsewhere, such as on PYTHONPATH, is a library's.
            is_near = any(map(Path(file).resolve().is_relative_to, _folders))
            is_users = file.endswith(".py") and is_own(file) and is_near
            if is_users and (tree := _tree(file)) and (why := why_not_import(Path(file), tree)):
                _scripts.add(why)
                sandbox.stopped.append(why)
                raise sandbox.Stopped(why)
        elif event == "open" and isinstance(args[0], str) and not args[0].endswith((".py", ".pyc")):
            path = Path(args[0]).resolve()
            if path.is_relative_to(Path.cwd()) and is_own(str(path)) and not path.is_dir():
                _data_files.add(str(path))

    sys.addaudithook(hook)


@cache
def _tree(file: str) -> ast.Module | None:
    with suppress(OSError, SyntaxError, ValueError):
        return parse(Path(file))
    return None


def _sources(start: str) -> set[str]:
    """This file, those of the user's that it imports, and so on; with their packages' own files."""
    files = {k: x for k, module in [*sys.modules.items()] if (x := _file_of(module))}
    packages = {file: vars(sys.modules[k]).get("__package__") or "" for k, file in files.items()}
    found, waiting, parents = {start}, [start], set[str]()
    while waiting:
        file = waiting.pop()
        names = _imported(_tree(file) or ast.Module([], []), packages.get(file, ""))
        if names & {"importlib", "runpy"}:  # so there is no telling which
            return {start, *files.values()}
        for name in (*names, f"{packages.get(file)}."):
            parents |= {x for k, x in files.items() if name.startswith(f"{k}.")}
            if name in files and files[name] not in found:
                found.add(files[name])
                waiting.append(files[name])
    return found | parents


def _file_of(module: Any) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return str(Path(file).resolve()) if isinstance(file, str) and _is_own(file) else None


_is_own = cache(is_own)


def _imported(tree: ast.Module, package: str) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = absolute_name(node.module, node.level, package)
            names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return names
