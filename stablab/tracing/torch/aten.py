"""What an ATen operation does to memory, for the modes that see each one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stablab.tracing.torch.tensors import tensors_in

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class AtenMode(TorchDispatchMode):
    supports_higher_order_operators = True  # or torch.cond raises an error about the mode

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def is_higher_order(func: Any) -> bool:
    """Whether an operation takes functions, as `torch.cond` does, and so has no schema."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def name_of(func: Any) -> str:
    """The same for an operation and its in-place twin."""
    return func.overloadpacket.__name__.removesuffix("_")


def is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or name_of(func) in _UNDECLARED_VIEWS


def by_name(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((x.name for x in func._schema.arguments), args, strict=False)), **kwargs}


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    given = by_name(func, args, kwargs)
    names = [x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def made_by(returned: Any, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The new tensors. An operation may have both kinds: a result, and statistics to update."""
    return [x for x in tensors_in(returned) if not any(x is old for old in written)]
