"""Tensors to and from NumPy arrays, bit for bit."""

from typing import Any

import numpy as np
import torch

from stablab.formats import BFLOAT16, FORMATS, Array, format_of
from stablab.graph.node import BOOL, INT

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

NODE_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    **{getattr(torch, name): fmt.dtype for name, fmt in FORMATS.items()},
    **dict.fromkeys(_INTEGERS, INT),
    torch.bool: BOOL,
}


def to_tensor(values: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    array = np.array(values, order="C")
    if format_of(array.dtype) is BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_array(tensor: torch.Tensor) -> Array:
    """A copy, so later writes do not show, and the tensor can still be resized."""
    copy = tensor.detach().clone().cpu()
    if tensor.dtype == torch.bfloat16:
        return copy.view(torch.int16).numpy().view(BFLOAT16.dtype)
    return copy.numpy()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a node can stand for it: dense, real, and in a known dtype."""
    return tensor.dtype in NODE_DTYPES and tensor.layout == torch.strided and not tensor.is_nested
