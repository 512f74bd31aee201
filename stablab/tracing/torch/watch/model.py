"""A user's model with its example inputs. Only ever copies of them are run."""

import copy
import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stablab.errors import StablabError
from stablab.formats import FLOAT32, Format
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.torch.adapter import device_named, uncompiled
from stablab.tracing.torch.watch import masks, precision
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.ledger import Ledger, largest
from stablab.tracing.torch.watch.observer import Observer, is_float
from stablab.tracing.torch.watch.records import Call, Ending, Watched
from stablab.tracing.torch.watch.shadows import Lanes, row_errors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
VERSION = str(torch.__version__)


@dataclass(frozen=True)
class Setting:
    """One way to run a model."""

    format: Format
    autocast: bool = False
    keep: tuple[str, ...] = ()  # modules that stay in float32
    wide: tuple[str, ...] = ()  # those of them whose outputs do too
    input_gradients: bool = True  # for inputs that do not ask for one, to reach the first layers


class _Captured(BaseException):
    """Stops a run, whatever the model catches."""


def is_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Python's, NumPy's and PyTorch's generators, which are put back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Model:
    def __init__(self, module: torch.nn.Module, arguments: Arguments, device: str, seed: int):
        self.module, self.arguments, self.seed = module, arguments, seed
        self.device = device_named(device)
        self.has_loss = False
        self.no_backward: str | None = None  # why
        if any(map(torch.nn.parameter.is_lazy, chain(module.parameters(), module.buffers()))):
            raise StablabError("the model has lazy parameters: run it once before the audit")
        self._rehearse()

    def _rehearse(self) -> None:
        """In float32, to tell a model that a format breaks from one that never runs."""
        setting = Setting(FLOAT32)
        module, arguments, leaves = self._prepare(setting)
        with self._running():
            try:
                returned = self._forward(module, arguments, setting)
            except USER_EXCEPTIONS as error:
                raise StablabError(
                    f"the model raised {describe(error)} on its example inputs, in float32"
                ) from error
            if not floats_in(returned):
                raise StablabError("the model returned no floating-point tensor")
            self.has_loss = _loss_in(returned) is not None
            try:
                if not self._backward(returned, leaves):
                    self.no_backward = "no output depends on anything that takes a gradient"
            except USER_EXCEPTIONS as error:
                self.no_backward = f"in float32 it raised {describe(error)}"

    def copy_of(self, module: torch.nn.Module) -> torch.nn.Module:
        # Results that a module keeps, as weight_norm does, cannot be copied with their history.
        memo: dict[int, Any] = {
            id(x): x.detach().clone()
            for inner in module.modules()
            for x in tree_leaves([*vars(inner).values()])
            if isinstance(x, torch.Tensor) and not x.is_leaf
        }
        memo |= {id(p.grad): None for p in module.parameters() if p.grad is not None}
        try:
            return copy.deepcopy(module, memo)
        except USER_EXCEPTIONS as error:
            raise StablabError(f"cannot copy the model to cast it: {describe(error)}") from error

    def _prepare(self, setting: Setting) -> tuple[torch.nn.Module, Arguments, list[torch.Tensor]]:
        """A copy of the model and of its inputs, and the tensors that take gradients."""
        module = self.copy_of(self.module).to(self.device)
        precision.convert(module, setting.format, setting.autocast, setting.keep, setting.wide)
        leaves: list[torch.Tensor] = [p for p in module.parameters() if p.requires_grad]
        wide = setting.autocast or "" in setting.keep
        dtype = getattr(torch, "float32" if wide else setting.format.name)

        def prepared(given: torch.Tensor) -> torch.Tensor:
            tensor = precision.cast(given.detach().to(self.device, copy=True), dtype)
            wanted = given.requires_grad or (setting.input_gradients and not is_mask(given))
            if is_float(tensor) and wanted:
                leaves.append(tensor.requires_grad_())
            return tensor.clone()  # which the model may write to

        with torch.enable_grad():
            return module, tree_map_only(torch.Tensor, prepared, self.arguments), leaves

    @contextmanager
    def _running(self) -> Iterator[None]:
        with seeded(self.seed), torch.enable_grad(), uncompiled():
            yield

    def _forward(self, module: torch.nn.Module, arguments: Arguments, setting: Setting) -> Any:
        dtype = getattr(torch, setting.format.name)
        with torch.autocast(self.device.type, dtype) if setting.autocast else nullcontext():
            return module(*arguments[0], **arguments[1])

    def _backward(
        self, returned: Any, leaves: Sequence[torch.Tensor], observer: Observer | None = None
    ) -> list[torch.Tensor]:
        """From the loss, or else from a random direction of unit length in each output."""
        loss = _loss_in(returned)
        ends = [x for x in (floats_in(returned) if loss is None else [loss]) if x.requires_grad]
        if self.no_backward or not ends or not leaves:
            return []
        generator = torch.Generator().manual_seed(self.seed)
        drawn = [torch.randn(x.shape, generator=generator, device="cpu") for x in ends]
        weights = [
            (w / w.norm() if loss is None else torch.ones_like(w)).to(x)
            for w, x in zip(drawn, ends, strict=True)
        ]
        if observer is not None:
            for weight in weights:
                observer.give_gradient(weight)
        with observer or nullcontext():
            found = torch.autograd.grad(ends, leaves, weights, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    def watch(self, setting: Setting, tolerance: float, nudge: float | None = None) -> Watched:
        """A result that is not finite, or further than `tolerance` from its shadow, is repaired
        as it leaves its module. With `nudge`, the effect of so large a change of inputs is probed.
        """
        module, arguments, leaves = self._prepare(setting)
        attribution = Attribution(module)
        ledger = Ledger(setting.format, attribution.kinds, tolerance)
        observer = Observer(attribution, ledger, Lanes(nudge))
        originals = dict(chain(self.module.named_parameters(), self.module.named_buffers()))
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            observer.give(tensor, originals.get(name, tensor), weights=True)
        for new, old in zip(tree_leaves(arguments), tree_leaves(self.arguments), strict=True):
            observer.give(new, old, weights=False)
        try:
            with self._running():
                with observer:
                    returned = self._forward(module, arguments, setting)
                outputs = [x.detach() for x in floats_in(returned)]
                references = [observer.take(x) for x in outputs]
                gradients = self._backward(returned, leaves, observer)
        except USER_EXCEPTIONS as error:
            site = attribution.site_of(error)
            ledger.activity(site.call)
            raised = site, describe(error)
            return Watched(list(ledger.activities.values()), None, raised, observer.unchecked)
        for gradient in filter(is_float, gradients):
            observer.take_gradient(gradient)
        ending: Ending | None = _ending(outputs, gradients, references)
        if ledger.repaired:
            del module, leaves, returned, gradients
            ending = self._unrepaired(setting, references)
        return Watched(list(ledger.activities.values()), ending, None, observer.unchecked)

    def _unrepaired(
        self, setting: Setting, references: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> Ending | None:
        module, arguments, leaves = self._prepare(setting)
        with self._running(), suppress(*USER_EXCEPTIONS):  # it may well refuse its own NaN
            returned = self._forward(module, arguments, setting)
            outputs = [x.detach() for x in floats_in(returned)]
            return _ending(outputs, self._backward(returned, leaves), references)
        return None

    def arguments_of(self, call: Call, setting: Setting) -> Arguments | None:
        """What one call of a module is really given."""
        module, arguments, _ = self._prepare(setting)
        seen: list[Arguments] = []

        def capture(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append((args, kwargs))
            if len(seen) > call.number:
                raise _Captured

        with self._running(), torch.no_grad(), suppress(*USER_EXCEPTIONS):
            inner = module.get_submodule(call.module)
            inner.register_forward_pre_hook(capture, prepend=True, with_kwargs=True)
            with suppress(_Captured):
                self._forward(module, arguments, setting)
        if len(seen) <= call.number:
            return None
        return tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), seen[-1])


def as_arguments(inputs: Any) -> Arguments:
    """A tuple or list is passed by position, a mapping by name, and anything else as it is."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def _ending(
    outputs: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
    references: Sequence[tuple[torch.Tensor, torch.Tensor]],
) -> Ending:
    def error(output: torch.Tensor, reference: torch.Tensor, masked: torch.Tensor) -> float:
        if output.shape != reference.shape or not (output.isfinite() | masked).all():
            return math.inf
        scale = float(reference.masked_fill(masked, 0).abs().max())
        return float(row_errors(output, reference, masked, least_scale=scale).max())

    errors = [error(x, *pair) for x, pair in zip(outputs, references, strict=True)]
    finite = all(math.isfinite(largest(x)) for x in filter(is_float, gradients))
    return Ending(max(errors, default=0.0), finite)


def floats_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in floats_in(item)]
    return [value] if is_float(value) else []


def _loss_in(returned: Any) -> torch.Tensor | None:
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


def call_factory(factory: Callable[[], Any], label: str, seed: int) -> Any:
    try:
        with seeded(seed):
            return factory()
    except USER_EXCEPTIONS as error:
        raise StablabError(f"{label} raised {describe(error)}") from error
