"""Values as bytes for another process, with the user's code inside as it now is in memory."""

import io
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from stablab import pickling
from stablab.errors import StablabError
from stablab.imports import imports_of, is_own

_PYTHON = sys.implementation.cache_tag


def dumps(value: Any, functions: list[FunctionType]) -> bytes:
    """Pickle a value, and then the user's modules that its functions import when they are called.

    The user's functions that it reaches are added to `functions`, even if pickling then fails.
    """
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


def loads(content: bytes) -> Any:
    reader = pickle.Unpickler(io.BytesIO(content))
    if (python := reader.load()) != _PYTHON:
        raise StablabError(f"the worker runs {_PYTHON}, and the code is for {python}")
    value = reader.load()
    while modules := reader.load():
        sys.modules.update(modules)
    return value


def stable_bytes(value: Any) -> bytes:
    """A value as bytes to hash, the same in every process: no addresses, and arrays in full."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if isinstance(value, CodeType):
        return stable_bytes((value.co_code, value.co_consts, value.co_names))
    if isinstance(value, dict):
        return stable_bytes(list(value.items()))
    if isinstance(value, set | frozenset):
        return stable_bytes(sorted(map(stable_bytes, value)))
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(stable_bytes, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode(errors="replace")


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
