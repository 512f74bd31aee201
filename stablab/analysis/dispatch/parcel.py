"""A study as bytes for another process, with the user's code inside as it now is in memory."""

import hashlib
import io
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from stablab import pickling
from stablab.analysis.bench import Bench
from stablab.errors import StablabError
from stablab.fenv import flushes_subnormals
from stablab.imports import imports_of, is_own
from stablab.tracing.calling import USER_EXCEPTIONS, describe

if TYPE_CHECKING:
    from stablab.analysis.lab import Lab

_PYTHON = sys.implementation.cache_tag


@dataclass(frozen=True)
class Parcel:
    content: bytes | None
    functions: list[FunctionType]  # the user's own that the study can reach
    problem: str = ""  # why there is no content


def pack(lab: "Lab") -> Parcel:
    """If the code holds what cannot be pickled, such as a lock, workers load it by its name."""
    setup, study = lab.setup, lab.setup.study
    loaded = {t.label: t.function for t in (*setup.targets, setup.reference) if t.op is None}

    def in_memory(spec: Any) -> Any:
        return loaded.get(spec, spec) if isinstance(spec, str) else spec

    whole = replace(
        study,
        target=tuple(map(in_memory, study.target)),
        reference=in_memory(study.reference),
        inputs=None if study.inputs is None else setup.generator,
    )
    functions: list[FunctionType] = []
    for version in (whole, study):
        try:
            return Parcel(_pickled((type(lab), version, lab.identities), functions), functions)
        except USER_EXCEPTIONS as error:
            problem = describe(error)
    return Parcel(None, functions, problem)


def unpack(content: bytes) -> "Lab":
    reader = pickle.Unpickler(io.BytesIO(content))
    if (python := reader.load()) != _PYTHON:
        raise StablabError(f"the worker runs {_PYTHON}, and the code is for {python}")
    make, study, identities = reader.load()
    while modules := reader.load():
        sys.modules.update(modules)
    return make(study, identities=identities)


def behaviour(bench: Bench) -> str:
    """A digest of what the targets return on a few inputs, and of the truth there."""
    digest = hashlib.sha256(repr((sorted(bench.units.values()), flushes_subnormals())).encode())
    for subject in bench.subjects:
        digest.update(f"{subject.adapter.name} {subject.stacks}".encode())
        for values in subject.on_examples.values:
            digest.update(repr(values.tolist()).encode())
    return digest.hexdigest()


def spelled(value: Any) -> bytes:
    """The same in every process: with no addresses, and with arrays in full."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if isinstance(value, CodeType):
        return spelled((value.co_code, value.co_consts, value.co_names))
    if isinstance(value, dict):
        return spelled(list(value.items()))
    if isinstance(value, set | frozenset):
        return spelled(sorted(map(spelled, value)))
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(spelled, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode(errors="replace")


def _pickled(value: Any, functions: list[FunctionType]) -> bytes:
    """The value, then the user's modules that its functions import only when they are called."""
    modules = _users_modules()
    imported: dict[str, ModuleType] = {}

    class Pickler(pickling.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, FunctionType) and is_own(item.__code__.co_filename):
                functions.append(item)
                for name in imports_of(item.__code__, item.__globals__.get("__package__")):
                    if name in modules:
                        imported[name] = modules.pop(name)
            return super().reducer_override(item)

    file = io.BytesIO()
    with _by_value(list(modules.values())):
        pickler = Pickler(file)
        pickler.dump(_PYTHON)
        pickler.dump(value)
        while imported:
            found = dict(imported)
            imported.clear()
            pickler.dump(found)
        pickler.dump({})
    return file.getvalue()


def _users_modules() -> dict[str, ModuleType]:
    def is_users(module: ModuleType) -> bool:
        names = vars(module)  # getattr would wake a lazy module
        if names.get("__file__") is None:  # perhaps a folder without an __init__.py
            return any(map(is_own, names.get("__path__") or ()))
        return str(names["__file__"]).endswith(".py") and is_own(str(names["__file__"]))

    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get("__name__") == name and is_users(module)
    }


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [m for m in modules if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
