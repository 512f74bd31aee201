"""Saving a suspect module with its real inputs, for a command that has certified truth."""

import shlex
from pathlib import Path

import numpy as np

from stablab.commands.audit.findings import Finding
from stablab.commands.audit.rows import AuditedRun, audit_run
from stablab.commands.audit.suspect_files import LOADER_FILE, write_suspect
from stablab.errors import StablabError
from stablab.formats import Array
from stablab.results.audit import Suspect
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.torch.watch import replay
from stablab.tracing.torch.watch.model import Model, Setting

_SMALL_ENOUGH = 64  # elements
_WORTH_CUTTING = 1024
_FURTHER = 8  # how far beyond the real inputs a sweep looks, where they do no harm yet
_SWEPT_ELEMENTS = 2**15


def save_suspect(model: Model, audited: AuditedRun, folder: Path) -> Suspect:
    """Save a run's chief suspect. Raises `StablabError`, with the reason, if it cannot be."""
    name, finding = next(iter(audited.suspects.items()))
    if any(event.site.operation == "cast" for event in finding.events):
        raise StablabError("the format cannot hold a weight or an input, so no formula is at fault")
    if "amplification" in finding.kinds:
        raise StablabError("the error builds up across modules, so no one formula is at fault")
    arguments = model.arguments_of(finding.site.call, audited.setting)
    if arguments is None:
        raise StablabError("its inputs could not be caught")
    call, arrays = replay.cut_out(model.copy_of(model.module.get_submodule(name)), arguments)
    if not arrays:
        raise StablabError("it takes no tensor")
    try:
        pickled = replay.dumps(call)
    except USER_EXCEPTIONS as error:
        raise StablabError(f"pickling it raised {describe(error)}") from error
    fmt = audited.setting.format
    part = _cut_down(call, arrays, Setting(fmt), finding, model.seed)
    files = {key: folder / f"{key}.npy" for key in arrays}
    parts = files if part is arrays else {key: folder / f"{key}.part.npy" for key in arrays}
    saved = {files[key].name: arrays[key] for key in arrays}
    write_suspect(folder, arrays, pickled, saved | {parts[key].name: part[key] for key in arrays})

    harmless = finding.verdict != "unstable"
    words = ["stablab", "sweep" if harmless else "explain", f"{folder / LOADER_FILE}:module"]
    words += ["--dtype", fmt.name]
    for key, values in part.items():
        if values.dtype.kind == "i":
            words += ["--integer", key, "--at", f"{key}=@{parts[key]}"]
        elif harmless and (reach := min(_FURTHER * float(np.abs(values).max()), fmt.max)):
            shape = ",".join(map(str, values.shape)) or "scalar"
            words += ["--range", f"{key}=-{reach:.3g}:{reach:.3g}", "--shape", f"{key}={shape}"]
        else:
            words += ["--at", f"{key}=@{parts[key]}"]
    if harmless:
        words += ["--samples", str(max(_SWEPT_ELEMENTS // max(_size(part), 64), 16))]
    inputs = {key: str(file) for key, file in files.items()}
    return Suspect(module=name, dtype=fmt.name, inputs=inputs, reproduce=shlex.join(words))


def _size(arrays: dict[str, Array]) -> int:
    return sum(values.size for values in arrays.values())


def _cut_down(
    call: replay.Replay, arrays: dict[str, Array], setting: Setting, finding: Finding, seed: int
) -> dict[str, Array]:
    """The inputs, halved while the finding stays, since certified truth is slow on a batch."""

    def persists(part: dict[str, Array]) -> bool:
        try:
            found = audit_run(Model(call, replay.as_tensors(part), "cpu", seed), setting)
        except StablabError:  # the module takes no such shape
            return False
        own = found.suspects.get("module")
        return own is not None and (own.verdict, own.kinds) == (finding.verdict, finding.kinds)

    if _size(arrays) <= _WORTH_CUTTING:
        return arrays
    first = next(iter(arrays))
    for axis in range(arrays[first].ndim):
        while _size(arrays) > _SMALL_ENOUGH and (length := arrays[first].shape[axis]) > 1:
            halves = (
                {
                    key: x.take(half, axis) if x.shape[axis : axis + 1] == (length,) else x
                    for key, x in arrays.items()
                }
                for half in np.array_split(np.arange(length), 2)
            )
            if (smaller := next(filter(persists, halves), None)) is None:
                break
            arrays = smaller
    return arrays
