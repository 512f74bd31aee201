"""What running on an accelerator needs beyond moving the arguments there."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Following(TorchFunctionMode):
    """Moves a CPU tensor to the device where it meets one from there, as a global's may."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        places = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        name = getattr(func, "__name__", "")
        writes_on_cpu = name.endswith("_") and not name.endswith("__") and args[0].is_cpu
        if places == {"cpu", self._device.type} and not writes_on_cpu:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self._device), (args, kwargs))
        return func(*args, **(kwargs or {}))


def tensors_follow(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else _Following(device)


def plain_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Only the CPU's fused attention has a formula here, and runs in float64."""
    return nullcontext() if device.type == "cpu" else sdpa_kernel(SDPBackend.MATH)


def precision_settings(device: str) -> dict[str, str]:
    """The switches that let a CUDA kernel compute in less than its operands' precision."""
    if not device.startswith("cuda"):
        return {}
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    found = {
        "matmul float32 precision": matmul.fp32_precision,
        "convolution float32 precision": cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        "float16 reduced-precision reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16 reduced-precision reduction": matmul.allow_bf16_reduced_precision_reduction,
    }
    return {name: str(value).lower() for name, value in found.items()}
