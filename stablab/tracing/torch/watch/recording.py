"""What a watched run keeps for the reference: its draws, decisions and what modules pass on."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from stablab.tracing.torch import aten
from stablab.tracing.torch.watch.arguments import Place, tensors_by_place
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.decisions import Decision
from stablab.tracing.torch.watch.records import CallSite


@dataclass(frozen=True)
class MaskedValues:
    """A tensor's values, with the mask constants that are among them."""

    tensor: torch.Tensor
    masks: Sequence[float] = ()


@dataclass(frozen=True)
class RandomDraw:
    """A random operation."""

    arguments: dict[str, Any]  # by name; kept only where its result is a function of them
    results: list[torch.Tensor]


@dataclass(frozen=True)
class Boundary:
    """The arguments of a module's call, or what it returned, as their shadows have them."""

    site: CallSite  # its call is the one that hands them over
    values: dict[Place, MaskedValues]


@dataclass
class RunRecord:
    sites: dict[Hashable, CallSite] = field(
        default_factory=dict
    )  # of the next four tables' entries
    draws: dict[Hashable, RandomDraw] = field(default_factory=dict)
    decisions: dict[Hashable, Decision] = field(default_factory=dict)
    # Numbers that pass to or from Python, where no shadow follows them.
    numbers: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    # Sums in which a mask constant has absorbed a whole row of scores.
    masked_sums: dict[Hashable, MaskedValues] = field(default_factory=dict)
    boundaries: dict[Hashable, Boundary] = field(default_factory=dict)


NUMBER_OPERATIONS = ("_local_scalar_dense", "lift_fresh")  # `x.item()` and `torch.tensor(…)`
SUMS = ("add", "sub")


def _normal_about(new: Mapping[str, Any], draw: RandomDraw) -> torch.Tensor:
    old = draw.arguments
    standard = (draw.results[0].double() - old.get("mean", 0)) / old.get("std", 1)
    return new.get("mean", 0) + new.get("std", 1) * standard.nan_to_num(0.0, 0.0, 0.0)


def _dropout(new: Mapping[str, Any], draw: RandomDraw) -> torch.Tensor:
    scale = 1 / (1 - new["p"]) if new["train"] is not False and new["p"] < 1 else 1
    return new["input"] * draw.results[1] * scale


def _leaky(new: Mapping[str, Any], draw: RandomDraw) -> torch.Tensor:
    return new["self"] * draw.results[0]


# Random operations that pass their operands on. Each has the place of that result, and a function
# that gives it for new operands and the same draw.
_FUNCTIONS_OF_DRAWS: dict[
    str, tuple[int, Callable[[Mapping[str, Any], RandomDraw], torch.Tensor]]
] = {
    "native_dropout": (0, _dropout),
    "normal": (0, _normal_about),
    "rrelu_with_noise": (-1, _leaky),
}


def is_random(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if any(argument.name == "dropout_p" for argument in func._schema.arguments):  # attention
        return bool(aten.by_name(func, args, kwargs).get("dropout_p"))
    if aten.name_of(func) == "rrelu_with_noise":
        return bool(aten.by_name(func, args, kwargs).get("training"))
    return torch.Tag.nondeterministic_seeded in func.tags


def draw_of(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: list[torch.Tensor]
) -> RandomDraw:
    """A copy of what a random operation gave. One that overwrites its operand is only a draw."""
    passes_on = aten.name_of(func) in _FUNCTIONS_OF_DRAWS and not any(
        x is results[0] for x in args[:1]
    )
    named = aten.by_name(func, args, kwargs) if passes_on else {}
    return RandomDraw(*tree_map_only(torch.Tensor, torch.clone, (named, results)))


def redrawn(
    draw: RandomDraw, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The results of the same draw for other operands."""
    results = list(draw.results)
    if draw.arguments:
        place, function = _FUNCTIONS_OF_DRAWS[aten.name_of(func)]
        results[place] = function(aten.by_name(func, args, kwargs), draw)
    return results


class Keys:
    """Names operations alike in two runs, although each format has casts and kernels of its own."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def next(self, site: CallSite) -> Hashable:
        where = site.call.module, site.call.number, site.backward, site.operation, site.origin
        self._counts[where] += 1
        return where, self._counts[where]


def hook_boundaries(
    model: torch.nn.Module,
    attribution: Attribution,
    visit: Callable[[Hashable, CallSite, dict[Place, torch.Tensor]], None],
) -> None:
    """Calls `visit` with the tensors that each module is given, and with those that it returns."""

    def hook(returning: bool, _: Any, *passed: Any) -> None:
        if torch._C._current_autograd_node() is None:  # or else a checkpoint repeats the call
            call, site = attribution.boundary(returning)
            with _disable_current_modes(), torch.no_grad():
                tensors = tensors_by_place(passed[-1] if returning else passed)
                visit((call.module, call.number, returning), site, tensors)

    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            if module is not model:
                module.register_forward_pre_hook(partial(hook, False), with_kwargs=True)
            module.register_forward_hook(partial(hook, True), prepend=True)
