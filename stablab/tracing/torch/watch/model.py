"""A user's model with its example inputs. Only ever copies of them are run."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from stablab.errors import StablabError
from stablab.formats import FLOAT32, FLOAT64, Format
from stablab.recipes import Recipe
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.torch.adapter import compiler_is_loaded, device_named, uncompiled
from stablab.tracing.torch.autocast import autocast, cudas_rules
from stablab.tracing.torch.devices import plain_attention, tensors_follow
from stablab.tracing.torch.tensors import is_plain
from stablab.tracing.torch.watch import precision
from stablab.tracing.torch.watch.arguments import (
    Arguments,
    Place,
    as_arguments,
    copied,
    floats_in,
    is_mask,
    loss_in,
    tensors_by_place,
    tensors_within,
)
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.comparison import Results
from stablab.tracing.torch.watch.effects import shares_of, squared_effects
from stablab.tracing.torch.watch.ending import NoReferenceError, ending_of
from stablab.tracing.torch.watch.ledger import NUDGE, Ledger
from stablab.tracing.torch.watch.observer import Observer
from stablab.tracing.torch.watch.quantising import Noise, QuantisedRun, Quantiser, unfused
from stablab.tracing.torch.watch.recording import MaskedValues, RunRecord, hook_boundaries
from stablab.tracing.torch.watch.records import Activity, Call, Watched
from stablab.tracing.torch.watch.reference import Guidance, ReferenceRun
from stablab.tracing.torch.watch.shadows import Lanes, is_float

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
    def __init__(self, module: torch.nn.Module, inputs: Any, device: str, seed: int) -> None:
        self.module, self.arguments, self.seed = module, as_arguments(inputs), seed
        self.device = device_named(device)
        self.has_loss = False
        self.no_backward: str | None = None  # why
        if any(map(torch.nn.parameter.is_lazy, chain(module.parameters(), module.buffers()))):
            raise StablabError("the model has lazy parameters: run it once before the audit")
        could_turn_off = compiler_is_loaded()
        self._rehearse()
        if compiler_is_loaded() and not could_turn_off:  # the model loaded it; later runs differ
            self._rehearse()

    def setting(self, fmt: Format, autocast: bool) -> Setting:
        """What the user has kept in float32 stays so."""
        kept = precision.kept_in(self.module)
        return Setting(fmt, autocast, tuple(kept), tuple(n for n in kept if kept[n].wide))

    @property
    def kept(self) -> list[str]:
        return precision.marked_in(self.module)

    def quantise(self, recipe: Recipe, keep: Sequence[str], shares: bool) -> QuantisedRun:
        """Run in float32 with quantised products, but for those of the modules in `keep`.

        With `shares`, it also estimates each layer's share of the outputs' error.
        """
        setting, noise = Setting(FLOAT32), Noise()
        module, arguments, leaves = self._prepare(setting)
        try:
            with self._running(), unfused(), torch.no_grad():
                exact = floats_in(self._forward(module, copied(arguments, torch.clone), setting))
            quantiser = Quantiser(module, recipe, keep)
            with self._running(), unfused():
                with quantiser:
                    returned = self._forward(module, arguments, setting)
                ends = floats_in(returned) if shares else []
                effects = squared_effects(ends, quantiser.errors, self.seed)
                quantiser.errors.clear()
                gradients = self._backward(returned, leaves, quantiser)
        except USER_EXCEPTIONS as error:
            raise StablabError(f"in {recipe.name}, the model raised {describe(error)}") from error
        for own, right in zip(floats_in(returned), exact, strict=False):
            if own.shape == right.shape:
                noise.add(own, right)
        for name, share in shares_of(effects, len(quantiser.layers), noise.error).items():
            quantiser.layers[name].error_share = share
        is_finite = all(x.sum().isfinite() for x in gradients if x is not None)
        return QuantisedRun(quantiser.layers, [*quantiser.kept], noise, is_finite)

    def _rehearse(self) -> None:
        """Run in float32, to tell a model that a format breaks from one that never runs."""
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
            if any(x.isnan().any() for x in floats_in(returned)):
                self._refuse_given_nan()
            self.has_loss = loss_in(returned) is not None
            try:
                if not self._backward(returned, leaves):
                    self.no_backward = "no output depends on anything that takes a gradient"
            except USER_EXCEPTIONS as error:
                self.no_backward = f"in float32 it raised {describe(error)}"

    def _refuse_given_nan(self) -> None:
        """Refuse a NaN that the model is given, since it would hide every later failure."""
        given = [("an example input", x) for x in floats_in(self.arguments)]
        for name, x in chain(given, self.module.named_parameters(), self.module.named_buffers()):
            if is_float(x) and (x.isnan() | x.isposinf()).any():
                raise StablabError(f"{name} holds NaN or inf, so the model gives NaN in float32")

    @torch.inference_mode(False)
    def copy_of(self, module: torch.nn.Module) -> torch.nn.Module:
        # Results that a module keeps, as weight_norm does, cannot be copied with their history.
        memo: dict[int, Any] = {
            id(x): x.detach().clone()
            for inner in module.modules()
            for x in tensors_within(vars(inner))
            if not x.is_leaf
        }
        memo |= {id(p.grad): None for p in module.parameters() if p.grad is not None}
        try:
            twin = copy.deepcopy(module, memo)
        except USER_EXCEPTIONS as error:
            raise StablabError(f"cannot copy the model to cast it: {describe(error)}") from error
        for weight in twin.parameters():
            if not weight.is_leaf:  # TorchScript's copies lead back to the originals
                weight.detach_().requires_grad_()
        return twin

    @torch.inference_mode(False)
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
            return module, copied(self.arguments, prepared), leaves

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Alike whatever the caller has turned on, and whatever ran before."""
        with (
            seeded(self.seed),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.jit.optimized_execution(False),  # copies share graphs made for another format
            uncompiled(),
            plain_attention(self.device),
            tensors_follow(self.device),
        ):
            yield

    def _forward(self, module: torch.nn.Module, arguments: Arguments, setting: Setting) -> Any:
        dtype = getattr(torch, setting.format.name)
        if not setting.autocast:
            return module(*arguments[0], **arguments[1])
        with cudas_rules(), autocast(self.device, dtype):
            return module(*arguments[0], **arguments[1])

    def _backward(
        self,
        returned: Any,
        leaves: Sequence[torch.Tensor],
        mode: Observer | ReferenceRun | Quantiser | None = None,
    ) -> list[torch.Tensor | None]:
        """Run backward from the loss, or else from a random unit direction in each output."""
        loss = loss_in(returned)
        ends = [x for x in (floats_in(returned) if loss is None else [loss]) if x.requires_grad]
        if self.no_backward or not ends or not leaves:
            return []
        # Not the factory's seed, or the direction would be its random input. A norm ignores that.
        generator = torch.Generator().manual_seed(self.seed ^ 0x5EED)
        drawn = [torch.randn(x.shape, generator=generator, device="cpu") for x in ends]
        weights = [
            (w / w.norm() if loss is None else torch.ones_like(w)).to(x)
            for w, x in zip(drawn, ends, strict=True)
        ]
        if isinstance(mode, Observer):
            for weight in weights:
                mode.give_gradient(weight)
        with mode or nullcontext():
            return list(torch.autograd.grad(ends, leaves, weights, allow_unused=True))

    def watch(self, setting: Setting, tolerance: float) -> Watched:
        """Runs the model operation by operation beside its shadows, and then the reference.

        A result that is not finite, or further than `tolerance` from its shadow, is repaired as it
        leaves its module.
        """
        watched, real, shadows, recording = self._observe(setting, tolerance, Lanes(None))
        if real is not None:
            run_reference = partial(self._reference, setting, recording, tolerance)
            watched.ending = ending_of(real, shadows, run_reference, tolerance)
        return watched

    def probe(self, setting: Setting, tolerance: float) -> list[Activity]:
        """The activities of `watch`, with what rounding each module's inputs explains."""
        lanes = Lanes(NUDGE * setting.format.eps)
        return self._observe(setting, tolerance, lanes)[0].activities

    def _observe(
        self, setting: Setting, tolerance: float, lanes: Lanes
    ) -> tuple[Watched, Results | None, dict[Place, MaskedValues], RunRecord]:
        """Also returns the model's unrepaired results, unless it raises, and their shadows."""
        module, arguments, leaves = self._prepare(setting)
        attribution = Attribution(module)
        ledger = Ledger(setting.format, attribution.kinds, tolerance)
        observer = Observer(attribution, ledger, lanes)
        hook_boundaries(module, attribution, observer.record_boundary)
        originals = dict(chain(self.module.named_parameters(), self.module.named_buffers()))
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            observer.give(tensor, originals.get(name, tensor), weights=True)
        for new, old in zip(tensors_within(arguments), tensors_within(self.arguments), strict=True):
            observer.give(new, old, weights=False)
        real, shadows, raised = None, {}, None
        try:
            with self._running():
                with observer:
                    returned = self._forward(module, arguments, setting)
                outputs = _outputs(returned)
                shadows = {place: observer.take(x) for place, x in outputs.items() if is_float(x)}
                real = Results(outputs, self._backward(returned, leaves, observer))
        except USER_EXCEPTIONS as error:
            site = attribution.site_of(error)
            if not ledger.repaired and self._unwatched(setting) is not None:
                where = site.call.module or type(module).__name__
                raise StablabError(
                    f"cannot watch {where}: it raises only while watched, with {describe(error)}"
                ) from error
            ledger.activity(site.call)
            raised = site, describe(error)
        if real is not None:
            for gradient in filter(is_float, real.gradients):
                observer.take_gradient(gradient)
            if ledger.repaired:
                del module, leaves, returned, real
                real = self._unwatched(setting)
        watched = Watched(list(ledger.activities.values()), None, raised, observer.unchecked)
        return watched, real, shadows, observer.recording

    def _unwatched(self, setting: Setting) -> Results | None:
        """None if the model raises."""
        module, arguments, leaves = self._prepare(setting)
        with self._running(), suppress(*USER_EXCEPTIONS):  # it may well refuse its own NaN
            returned = self._forward(module, arguments, setting)
            return Results(_outputs(returned), self._backward(returned, leaves))
        return None

    def _reference(
        self, watched: Setting, recording: RunRecord, tolerance: float, guidance: Guidance
    ) -> tuple[Results, ReferenceRun]:
        """The model in float64; or in float32 if it raises, as `self.linear(x.float())` does."""
        reasons = []
        for fmt in (FLOAT64, FLOAT32):
            setting = Setting(fmt, input_gradients=watched.input_gradients)
            module, arguments, leaves = self._prepare(setting)
            attribution, dtype = Attribution(module), getattr(torch, fmt.name)
            reference = ReferenceRun(attribution, recording, dtype, tolerance, guidance)
            hook_boundaries(module, attribution, reference.compare)
            try:
                with self._running():
                    with reference:
                        returned = self._forward(module, arguments, setting)
                    gradients = (
                        [] if guidance == "free" else self._backward(returned, leaves, reference)
                    )
            except USER_EXCEPTIONS as error:
                reasons.append(f"in {fmt.name} the model raised {describe(error)}")
                continue
            if not reference.shares_draws:
                raise NoReferenceError(f"the model draws other random numbers in {fmt.name}")
            return Results(_outputs(returned), gradients), reference
        raise NoReferenceError(reasons[0])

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


def _outputs(returned: Any) -> dict[Place, torch.Tensor]:
    return {place: x.detach() for place, x in tensors_by_place(returned).items() if is_plain(x)}


def call_factory(factory: Callable[[], Any], label: str, seed: int) -> Any:
    try:
        with seeded(seed):
            return factory()
    except USER_EXCEPTIONS as error:
        raise StablabError(f"{label} raised {describe(error)}") from error
