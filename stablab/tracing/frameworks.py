"""Which framework a function is written in, and that framework's adapter."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.tracing.adapter import Adapter
from stablab.tracing.source import content_of, is_users, names_in

_BY_PACKAGE = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "numpy": "numpy", "scipy": "numpy"}
EXTRAS = ("torch", "jax")  # optional, slow to import, and with threads of their own
FRAMEWORKS = (*EXTRAS, "numpy")  # likeliest first: the extras use NumPy too, for constants
_ARRAY_TYPES = (("torch", "Tensor"), ("numpy", "ndarray"), ("jax", "Array"))


@cache
def adapter_for(framework: str, device: str = "cpu", autocast: bool = False) -> Adapter:
    with naming_the_extra():
        package = importlib.import_module(f"stablab.tracing.{framework}")
    if autocast and framework == "torch":
        return importlib.import_module(f"{package.__name__}.under_autocast").AutocastAdapter(device)
    if device == "cpu":
        return package.ADAPTER
    if framework == "numpy":
        raise StablabError(
            f"--device {device} needs a PyTorch or JAX target; NumPy runs on the CPU"
        )
    return type(package.ADAPTER)(device)


def device_settings(frameworks: Collection[str], device: str) -> dict[str, str]:
    """The switches of an accelerator that change its results."""
    if "torch" not in frameworks or device == "cpu":
        return {}
    from stablab.tracing.torch.devices import precision_settings

    return precision_settings(device)


class NotInstalled(StablabError):
    """An optional framework is missing."""


@contextmanager
def naming_the_extra() -> Iterator[None]:
    """Turn a failure to find PyTorch or JAX, by whatever import, into how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if (extra := _BY_PACKAGE.get(package)) not in EXTRAS or sys.modules.get(package):
            raise
        raise NotInstalled(
            f"{extra} is not installed. It is stablab's '{extra}' extra: "
            f"run pip install '.[{extra}]' in stablab's checkout, or pip install {extra}"
        ) from error


def is_built_in(function: Callable[..., Any]) -> bool:
    """Whether it belongs to one of the libraries, and not to their user."""
    if inspect.ismethod(function) or hasattr(function, "forward"):  # it may hold anyone's code
        return False
    module = getattr(function, "__module__", None) or type(function).__module__
    return module.partition(".")[0] in _BY_PACKAGE and not any(
        isinstance(x, FunctionType) and is_users(x.__code__.co_filename)
        for x in _referenced(function, set())
    )


def candidates(function: Callable[..., Any]) -> list[str]:
    """The frameworks to try, likeliest first: those it names, then those its file imports."""
    named = {_framework_of(value) for value in _referenced(function, set())}
    imported = {
        _framework_of(x) for x in getattr(inspect.unwrap(function), "__globals__", {}).values()
    }
    for framework in EXTRAS:
        if framework in named:
            return [framework]
    likely = [f for found in (named, imported) for f in FRAMEWORKS if f in found]
    loaded = [framework for framework in FRAMEWORKS if sys.modules.get(framework)]
    return list(dict.fromkeys([*likely, "numpy", *loaded]))


def why_miscomputed(function: Callable[..., Any], dtype: str) -> str | None:
    """Why the function's results in a format would show a simulator's faults, and not its own."""
    if os.environ.get("TRITON_INTERPRET") != "1" or "triton" not in sys.modules:
        return None
    packages = (type(x).__module__.partition(".")[0] for x in _referenced(function, set()))
    if "triton" not in packages:
        return None
    from stablab.tracing.torch.triton_interpreter import computes_in

    return None if computes_in(dtype) else "Triton's interpreter computes wrongly in it"


def _framework_of(value: Any) -> str | None:
    if isinstance(value, ModuleType):
        modules = [value.__name__]
    else:
        modules = [getattr(value, "__module__", None), *(c.__module__ for c in type(value).__mro__)]  # type: ignore[list-item]
    packages = (name.partition(".")[0] for name in modules if isinstance(name, str))
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), None)


def _referenced(value: Any, seen: set[int]) -> Iterator[Any]:
    """The value, and whatever the user's code behind it names."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inner: list[Any] = []
    if isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
        names = names_in(value.__code__)
        inner = [value.__globals__[name] for name in names if name in value.__globals__]
        inner += [
            sys.modules.get(name) or ModuleType(name)
            for name in names
            if name.partition(".")[0] in FRAMEWORKS
        ]
        inner += map(content_of, value.__closure__ or ())
        inner += [*value.__annotations__.values(), *(value.__defaults__ or ())]
    elif isinstance(value, type):
        inner = [sys.modules.get(base.__module__) for base in value.__mro__]
    elif callable(value) and not isinstance(value, FunctionType):
        inner = [inspect.getattr_static(value, name, None) for name in ("__call__", "__wrapped__")]
    for item in inner:
        yield from _referenced(item, seen)


def instance_of(module_class: type, /, *args: Any, **keywords: Any) -> Any:
    """An instance with the same random weights in every run, so that a witness can be repeated.

    Its dropout is turned off, since a random result has no exact value.
    """
    state, torch = np.random.get_state(), sys.modules.get("torch")
    try:
        np.random.seed(0)
        with torch.random.fork_rng(devices=[]) if torch else nullcontext():
            if torch:
                torch.default_generator.manual_seed(0)
            return without_dropout(module_class(*args, **keywords))
    finally:
        np.random.set_state(state)


def without_dropout(instance: Any) -> Any:
    torch = sys.modules.get("torch")
    for module in instance.modules() if torch and isinstance(instance, torch.nn.Module) else ():
        rates = (name for name, x in vars(module).items() if isinstance(x, float))
        if "drop" in " ".join([type(module).__name__, *rates]).lower():
            module.training = False
    return instance


def framework_of_array(value: Any) -> str | None:
    """The framework whose array this is, if it is one."""
    for framework, name in _ARRAY_TYPES:
        if isinstance(value, getattr(sys.modules.get(framework), name, ())):
            return framework
    return None


@contextmanager
def single_threaded() -> Iterator[None]:
    """Hold PyTorch to one thread. How it splits an array among threads changes last bits."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
