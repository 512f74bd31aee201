"""Tensors to and from NumPy arrays, bit for bit."""

from typing import Any

import numpy as np
import torch

from stablab.formats import FLOAT8, FORMATS, Array, format_of
from stablab.graph.node import BOOL, INT

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = {getattr(torch, name): fmt for name, fmt in (FORMATS | FLOAT8).items()}
_PARTS = {torch.complex32: torch.half, torch.complex64: torch.float, torch.complex128: torch.double}
_PLAIN = {*(getattr(torch, name) for name in FORMATS), *_INTEGERS, torch.bool}

# A complex tensor's nodes have the dtype of its parts.
NODE_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    **{dtype: fmt.dtype for dtype, fmt in _FLOATS.items()},
    **{dtype: _FLOATS[part].dtype for dtype, part in _PARTS.items()},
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
    if (fmt := _FLOATS.get(tensor.dtype)) and not fmt.is_in_numpy:
        return copy.view(getattr(torch, f"int{fmt.bits}")).numpy().view(fmt.dtype)
    return (copy.to(torch.complex64) if tensor.dtype == torch.complex32 else copy).numpy()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor with its parts along a last axis of 2. Any other is left as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def part_dtype(tensor: torch.Tensor) -> torch.dtype:
    return _PARTS.get(tensor.dtype, tensor.dtype)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_traceable(tensor: torch.Tensor) -> bool:
    """Whether nodes can stand for it: dense, and in a known dtype."""
    return tensor.dtype in NODE_DTYPES and tensor.layout == torch.strided and not tensor.is_nested


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is traceable, and is neither a mere shape nor one of autograd's symbolic zeros."""
    return is_traceable(tensor) and not (tensor.is_meta or tensor._is_zerotensor())


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is traceable, real, and in a dtype that PyTorch computes in."""
    return tensor.dtype in _PLAIN and is_traceable(tensor)
