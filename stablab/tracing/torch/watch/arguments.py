"""The tensors that a model takes and returns, wherever they are nested."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from stablab.errors import StablabError
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.torch.watch import masks
from stablab.tracing.torch.watch.shadows import is_float

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Place = tuple[Hashable, ...]  # the keys, indices and attribute names that lead to a tensor


def as_arguments(inputs: Any) -> Arguments:
    """A tuple or list is passed by position, a mapping by name, and anything else as it is."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def tensors_by_place(value: Any) -> dict[Place, torch.Tensor]:
    """The tensors in containers and in objects' attributes, in order."""
    seen: dict[int, Any] = {}

    def visit(item: Any, place: Place) -> Iterator[tuple[Place, torch.Tensor]]:
        if isinstance(item, torch.Tensor):
            yield place, item
        elif id(item) not in seen:
            seen[id(item)] = item
            for key, part in _parts(item).items():
                yield from visit(part, (*place, key))

    return dict(visit(value, ()))


def tensors_within(value: Any) -> list[torch.Tensor]:
    """Each one once."""
    return list({id(x): x for x in tensors_by_place(value).values()}.values())


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, type(torch)) or callable(value):  # a model is no data
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def copied(arguments: Arguments, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    """A deep copy, with `change(x)` in the place of each tensor."""
    memo = {id(tensor): change(tensor) for tensor in tensors_within(arguments)}
    try:
        return copy.deepcopy(arguments, memo)
    except USER_EXCEPTIONS as error:
        raise StablabError(f"cannot copy the example inputs: {describe(error)}") from error


def floats_in(value: Any) -> list[torch.Tensor]:
    """One that is there twice is listed twice, since a cast may copy it in one format only."""
    return list(filter(is_float, tensors_by_place(value).values()))


def loss_in(returned: Any) -> torch.Tensor | None:
    """What is named `loss`, or else a first output that is one number."""
    is_mapping = isinstance(returned, Mapping)
    named = returned.get("loss") if is_mapping else getattr(returned, "loss", None)
    found = floats_in(named) or floats_in(returned)
    return found[0] if found and found[0].numel() == 1 else None


def is_mask(tensor: torch.Tensor) -> bool:
    """Nobody differentiates one, and its gradient may well overflow."""
    if not is_float(tensor):
        return False
    ones_and_zeros = bool(((tensor == 0) | (tensor == 1)).all() and tensor.any())
    return ones_and_zeros or bool(masks.constant_of(tensor, given=True))
