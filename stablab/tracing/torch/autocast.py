"""Autocast by CUDA's rules, on the CPU too: that is where the model will run.

The lists are read from the header that PyTorch ships. While they are in force, they take the place
of the CPU's own kernels for autocast, so they act at the same level as CUDA's do.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stablab.errors import StablabError

LOWER, FLOAT32, UNLESS_DTYPE, PROMOTE, BANNED = (
    "lower",
    "float32",
    "unless dtype",
    "promote",
    "banned",
)
_POLICIES = {
    "LOWER_PRECISION_FP": LOWER,
    "FP32": FLOAT32,
    "FP32_SET_OPT_DTYPE": UNLESS_DTYPE,
    "DIFFERENT_REDISPATCH_SIGNATURE": FLOAT32,
    "PROMOTE": PROMOTE,
}
_KEY = "AutocastCPU"


@cache
def policies() -> dict[str, str]:
    """The policy of each operation on CUDA's lists, such as "pow.Tensor_Scalar"."""
    header = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
    if not header.exists():
        raise StablabError(f"autocast takes CUDA's lists from {header}, which is missing")
    text, found = header.read_text().replace("\\\n", ""), {"binary_cross_entropy": BANNED}
    for name, entries in re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", text):
        plain = (".".join(filter(None, x)) for x in re.findall(r" _\((\w+)(?:, (\w+))?\)", entries))
        if name in _POLICIES:
            found |= dict.fromkeys([*plain, *re.findall(r'"([\w.]+)"', entries)], _POLICIES[name])
    return found


@contextmanager
def cudas_rules() -> Iterator[None]:
    """Put them in the place of the CPU's. That takes milliseconds, so do it once for many calls."""
    own = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that kernels are replaced
            for name in {x.removeprefix("aten::") for x in own if x.startswith("aten::")} - {
                *policies()
            }:
                library.impl(name, torch.library.fallthrough_kernel, _KEY)
            for name, policy in policies().items():
                packet, _, overload = name.partition(".")
                operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(_kernel, operation, policy), _KEY)
        yield


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within `cudas_rules`, code may then turn it off as "cuda" or as "cpu"."""
    before = torch.is_autocast_enabled("cuda")
    with torch.autocast(device.type, dtype):
        torch.set_autocast_enabled("cuda", True)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", before)


def _kernel(operation: Callable[..., Any], policy: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    ):
        given = tree_leaves((args, kwargs))
        has_dtype = policy == UNLESS_DTYPE and any(isinstance(x, torch.dtype) for x in given)
        if has_dtype or not torch.is_autocast_enabled("cuda"):
            return operation(*args, **kwargs)
        if policy == BANNED:
            raise RuntimeError("binary_cross_entropy is unsafe to autocast, so CUDA refuses it")
        if policy == UNLESS_DTYPE:
            return operation(
                *args, **kwargs | ({"dtype": torch.float32} if _is_cast(args[0]) else {})
            )
        dtype = torch.get_autocast_dtype("cpu")
        if policy == PROMOTE:
            dtype = reduce(torch.promote_types, (x.dtype for x in given if _is_cast(x)), dtype)
        elif policy != LOWER:
            dtype = torch.float32
        args, kwargs = tree_map_only(_is_cast, lambda x: x.to(dtype), (args, kwargs))
        return operation(*args, **kwargs)


def _is_cast(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
