"""Tensors to and from NumPy arrays, bit for bit."""

from typing import Any

import numpy as np
import torch

from stablab.formats import FORMATS, Array, format_of
from stablab.graph.node import BOOL, INT

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_BEYOND_NUMPY = {getattr(torch, k): fmt for k, fmt in FORMATS.items() if not fmt.is_in_numpy}

NODE_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    **{getattr(torch, name): fmt.dtype for name, fmt in FORMATS.items()},
    **dict.fromkeys(_INTEGERS, INT),
    torch.bool: BOOL,
}


def to_tensor(values: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    array = np.array(values, order="C")
    if (fmt := format_of(array.dtype)) and not fmt.is_in_numpy:
        bits = torch.from_numpy(array.view(f"int{fmt.bits}"))
        return bits.view(getattr(torch, fmt.name)).to(device)
    return torch.from_numpy(array).to(device)


def to_array(tensor: torch.Tensor) -> Array:
    """A copy, so later writes do not show, and the tensor can still be resized."""
    copy = tensor.detach().clone().cpu()
    if fmt := _BEYOND_NUMPY.get(tensor.dtype):
        return copy.view(getattr(torch, f"int{fmt.bits}")).numpy().view(fmt.dtype)
    return copy.numpy()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a node can stand for it: dense, real, and in a known dtype."""
    return tensor.dtype in NODE_DTYPES and tensor.layout == torch.strided and not tensor.is_nested
