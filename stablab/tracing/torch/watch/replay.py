"""One call of a module, cut out of its model so that the other commands can examine it."""

import inspect
import io
import keyword
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import torch

from stablab.formats import Array
from stablab.tracing.source import is_users
from stablab.tracing.torch.watch.arguments import Arguments, floats_in, is_mask
from stablab.tracing.torch.watch.precision import cast
from stablab.tracing.torch.watch.shadows import is_float


class Replay(torch.nn.Module):
    """The module as a function of the call's tensors. Its other arguments stay as they were."""

    def __init__(self, module: torch.nn.Module, given: dict[int | str, Any], free: dict[str, Any]):
        super().__init__()
        self.module = module.eval().cpu()  # a formula with dropout in it has no one truth
        self.given = given  # by position, then by name
        self.free = free  # from the name of an argument here to its key in `given`
        self.register_buffer("format", torch.zeros(()))  # which follows a cast

    def forward(self, *tensors: torch.Tensor) -> Any:
        values = cast(self.given, self.get_buffer("format").dtype)
        values |= zip(self.free.values(), tensors, strict=True)
        args = [values.pop(key) for key in self.given if isinstance(key, int)]
        outputs = floats_in(self.module(*args, **values))
        return outputs[0] if len(outputs) == 1 else outputs


def cut_out(module: torch.nn.Module, arguments: Arguments) -> tuple[Replay, dict[str, Array]]:
    """The call, and the values of its free arguments."""
    given: dict[int | str, Any] = dict([*enumerate(arguments[0]), *arguments[1].items()])
    keys = [k for k, x in given.items() if is_float(x) and x.isfinite().all() and not is_mask(x)]
    keys = keys or [k for k, x in given.items() if isinstance(x, torch.Tensor)][:1]
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    free: dict[str, Any] = {}
    for place, key in enumerate(keys):
        name = key if isinstance(key, str) else names[key] if key < len(names) else ""
        usable = name.isidentifier() and not keyword.iskeyword(name) and name not in free
        free[name if usable else f"x{place}"] = key
    arrays = {
        name: (given[key].double() if is_float(given[key]) else given[key].long()).numpy()
        for name, key in free.items()
    }
    return Replay(module, given | dict.fromkeys(keys), free), arrays


def as_tensors(arrays: dict[str, Array]) -> list[torch.Tensor]:
    return [torch.from_numpy(x.copy()) for x in arrays.values()]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file name, which blame needs
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(replay: Replay) -> bytes:
    """Pickle with the user's own classes inside, since their files may not be importable later."""
    file = io.BytesIO()
    with _users_code_by_value():
        _Pickler(file).dump((replay.module, replay.given, replay.free))
    return file.getvalue()


def load(path: Path) -> tuple[Any, ...]:
    """The arguments of `Replay`."""
    return pickle.loads(path.read_bytes())


@contextmanager
def _users_code_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    own = {
        module
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and inspect.ismodule(module)
        and module.__name__ == name
        and name not in already
        and not {"site-packages", "dist-packages"} & {*Path(file).parts}
        and Path(file).is_absolute()
        and is_users(file)
    }
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
