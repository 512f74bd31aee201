"""Putting a model in a format, but for some modules that stay in float32."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stablab.errors import unknown
from stablab.formats import FLOAT32, Format
from stablab.recipes import own_products

_MARK = "_stablab_keeps_own_products"


def cast(values: Any, dtype: torch.dtype) -> Any:
    """The floating-point tensors among nested values."""
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )


def is_within(name: str, outer: str) -> bool:
    return outer in ("", name) or name.startswith(f"{outer}.")


def is_kept(name: str, keep: Collection[str]) -> bool:
    """Whether a storage format leaves this module's own products wide."""
    return own_products(name) in keep or any(is_within(name, outer) for outer in keep)


def outermost(names: Collection[str]) -> list[str]:
    return [n for n in names if not any(n != other and is_within(n, other) for other in names)]


def matching(model: torch.nn.Module, patterns: Iterable[str]) -> list[str]:
    """The modules with these names. One that starts with `*` stands for all that end alike."""
    names, found = [name for name, _ in model.named_modules(remove_duplicate=False)], list[str]()
    for pattern in patterns:
        own = [x for x in names if x == pattern or (pattern[:1] == "*" and x.endswith(pattern[1:]))]
        if not own:
            raise unknown("module", pattern, names)
        found += own
    return list(dict.fromkeys(found))


def with_tied(model: torch.nn.Module, names: Iterable[str]) -> list[str]:
    """These modules, and those that share weights with them and so must share their format."""
    kept = dict.fromkeys(names)
    while True:
        held = {id(p) for name in kept for p in model.get_submodule(name).parameters()}
        more = [
            name
            for name, module in model.named_modules()
            if not any(is_within(name, outer) for outer in kept)
            and any(id(p) in held for p in module.parameters(recurse=False))
        ]
        if not more:
            return outermost(kept)
        kept |= dict.fromkeys(more)


def kept_in(model: torch.nn.Module) -> dict[str, Any]:
    """The `forward` of each module that `convert` has kept, with `wide` as an attribute."""
    forwards = {name: vars(module).get("forward") for name, module in model.named_modules()}
    return {name: f for name, f in forwards.items() if getattr(f, "func", None) is _in_float32}


def mark(model: torch.nn.Module, keep: Collection[str], wide: Collection[str]) -> None:
    """Keep modules out of a storage format. `NAME.forward` keeps one without its submodules."""
    own = [x for x in keep if x.rpartition(".")[2] == "forward"]
    names = matching(model, (x.rpartition(".")[0] for x in own))
    convert(model, FLOAT32, True, [x for x in keep if x not in own], wide)
    for name in names:
        vars(model.get_submodule(name))[_MARK] = True


def marked_in(model: torch.nn.Module) -> list[str]:
    """What `mark` or `convert` has kept, as `is_kept` takes it."""
    own = [own_products(name) for name, module in model.named_modules() if _MARK in vars(module)]
    return [*kept_in(model), *own]


def convert(
    model: torch.nn.Module, fmt: Format, autocast: bool, keep: Iterable[str], wide: Collection[str]
) -> None:
    """Cast a model in place. Kept modules round their outputs again, except those in `wide`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names, wide = matching(model, keep), matching(model, wide)
    for name, earlier in kept_in(model).items():  # this call replaces an earlier one
        modules[name].forward = earlier.args[0]
    dtype = getattr(torch, fmt.name)
    names = outermost(names) if autocast else with_tied(model, names)
    kept = {inner for name in names for inner in modules[name].modules()}
    for module in model.modules():
        own = torch.float32 if autocast or module in kept else dtype
        module._apply(partial(cast, dtype=own), recurse=False)
        vars(module).pop(_MARK, None)
    for name in names:
        forward, back = modules[name].forward, None if autocast or name in wide else dtype
        wrapper: Any = update_wrapper(partial(_in_float32, forward, back), forward)
        modules[name].forward, wrapper.wide = wrapper, name in wide


def _in_float32(
    forward: Callable[..., Any], back: torch.dtype | None, /, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = cast((args, kwargs), torch.float32)
    devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    with ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        returned = forward(*args, **kwargs)
    return returned if back is None else cast(returned, back)
