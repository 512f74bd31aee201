"""Running a model with the operands of every matrix product quantised, forward and backward."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from stablab.graph.node import Origin
from stablab.recipes import Recipe, quantised
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.torch.watch.arguments import Arguments, copied, floats_in
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.effects import ProductError
from stablab.tracing.torch.watch.precision import is_kept

# The place of each operand, and its axis that is summed over.
_OPERANDS = {
    **dict.fromkeys(["mm", "bmm"], ((0, -1), (1, -2))),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm"], ((1, -1), (2, -2))),
    **dict.fromkeys(["mv", "dot"], ((0, -1), (1, -1))),
    "addmv": ((1, -1), (2, -1)),
    "convolution": ((0, 1), (1, 1)),
    "convolution_backward": ((0, 1), (1, 1), (2, 1)),
}
_OUTLYING = 16  # times the median channel's largest size; normal data reaches about 2
_MOST_NAMED = 4
_CHUNK = 2**20  # elements that are widened at once


@dataclass
class Noise:
    """Sums of squares: of what should have come out, and of its errors."""

    signal: float = 0.0
    error: float = 0.0

    def add(self, found: Tensor, exact: Tensor) -> None:
        pairs = (x.detach().reshape(-1).split(_CHUNK) for x in (found, exact))
        for own, right in zip(*pairs, strict=True):
            counts = right.isfinite()  # a mask's infinities are no signal
            self.signal += float(right.where(counts, 0).norm(dtype=torch.float64)) ** 2
            self.error += float((own - right).where(counts, 0).norm(dtype=torch.float64)) ** 2

    @property
    def sqnr(self) -> float:
        """In decibels: inf if there is no error, and -inf for a NaN or an inf."""
        if not self.error < math.inf or (self.error and not self.signal):
            return -math.inf
        return 10 * math.log10(self.signal / self.error) if self.error else math.inf


@dataclass(frozen=True, order=True)
class Product:
    """One matrix product's result, against the same product of unquantised operands."""

    sqnr: float
    size: int = field(compare=False)
    origin: Origin | None = field(compare=False)


@dataclass(frozen=True, order=True)
class Outliers:
    ratio: float  # of the first one's largest size to the median channel's
    operand: str
    channels: tuple[int, ...]


@dataclass
class Layer:
    """A module that runs matrix products of its own."""

    kind: str
    output: Noise = field(default_factory=Noise)  # of the whole module, on the same inputs
    forward: list[Product] = field(default_factory=list)
    backward: list[Product] = field(default_factory=list)
    outliers: list[Outliers] = field(default_factory=list)
    elements: int = 0  # of the forward operands, as the next two are
    saturated: int = 0
    flushed: int = 0
    error_share: float | None = None  # of the model's squared output error


@dataclass
class QuantisedRun:
    layers: dict[str, Layer]
    kept: list[str]  # the layers that were not quantised
    outputs: Noise  # against a plain run's
    gradients_finite: bool


@contextmanager
def unfused() -> Iterator[None]:
    """Attention and recurrent layers as plain matrix products."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


class Quantiser(TorchDispatchMode):
    """Hooks itself into `model` for good. The modules in `keep` are not quantised."""

    def __init__(self, model: torch.nn.Module, recipe: Recipe, keep: Collection[str]) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        self.kept: dict[str, None] = {}
        self.errors: dict[int, ProductError] = {}  # forward, by the number of the autograd node
        self._newest_node = torch.autograd._get_sequence_nr() - 1
        self._recipe, self._keep, self._is_paused = recipe, keep, False
        self._attribution = Attribution(model)
        self._weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
        self._calls: list[tuple[Arguments, Tensor] | None] = []  # each with the random state
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter, with_kwargs=True)
                module.register_forward_hook(partial(self._leave, name), always_call=True)

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        call = None
        if not self._is_paused and torch._C._current_autograd_node() is None:
            with self._paused(), suppress(*USER_EXCEPTIONS):
                call = copied((args, kwargs), lambda x: x.detach().clone()), torch.get_rng_state()
        self._calls.append(call)

    def _leave(self, name: str, module: Any, args: Any, returned: Any) -> None:
        """Run the module again, not quantised."""
        if not (call := self._calls.pop()) or name not in self.layers:
            return
        with self._paused(), torch.random.fork_rng([]), suppress(*USER_EXCEPTIONS):
            torch.set_rng_state(call[1])
            exact = module.forward(*call[0][0], **call[0][1])
            for pair in zip(floats_in(returned), floats_in(exact), strict=True):
                self.layers[name].output.add(*pair)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        site, operands = self._attribution.site(name), _OPERANDS.get(name, ())
        module = site.call.module
        # Autograd has made this operation's node already, if it gets one.
        earlier, self._newest_node = self._newest_node, torch.autograd._get_sequence_nr() - 1
        if not operands or not all(_can_be_quantised(args[n]) for n, _ in operands):
            return func(*args, **kwargs)
        if is_kept(module, self._keep):
            self.kept[module] = None
            return func(*args, **kwargs)
        layer = self.layers.setdefault(module, Layer(self._attribution.kinds[module]))
        stored = list(args)
        for place, axis in operands:
            x = args[place].detach().movedim(axis, -1)
            found = quantised(x.float().cpu().numpy(), self._recipe)
            stored[place] = torch.from_numpy(found.values).to(x).movedim(-1, axis)
            if not site.backward:
                layer.elements += x.numel()
                layer.saturated += found.saturated
                layer.flushed += found.flushed
                layer.outliers += self._outliers(x)
        options = {key: x for key, x in kwargs.items() if key != "out"}
        exact = getattr(torch.ops.aten, name)(*args, **options)
        result = func(*stored, **kwargs)
        for pair in zip(floats_in(result), floats_in(exact), strict=True):
            (noise := Noise()).add(*pair)
            if site.backward:
                layer.backward.append(Product(noise.sqnr, pair[0].numel(), site.origin))
            else:  # one large channel must not hide that the others are lost
                axis = 1 if name == "convolution" else -1
                typical = _of_median_channel(*pair, axis)
                layer.forward.append(
                    Product(min(noise.sqnr, typical), pair[0].numel(), site.origin)
                )
                if self._newest_node > earlier:
                    error = (pair[0] - pair[1]).where(pair[1].isfinite(), 0).detach()
                    self.errors[self._newest_node] = ProductError(module, error, axis)
        return result

    def _outliers(self, x: Tensor) -> Sequence[Outliers]:
        """The channels whose sizes set the scale. The last axis is that of the input channels."""
        is_weight = x.untyped_storage().data_ptr() in self._weights
        axes = {"weight's input": -1, "weight's output": 0} if is_weight else {"input": -1}
        found = []
        for operand, axis in axes.items() if x.ndim > 1 else ():
            others = [n for n in range(x.ndim) if n != axis % x.ndim]
            peaks = torch.maximum(x.amax(others), -x.amin(others)).float()
            ratios, channels = (peaks / peaks[peaks > 0].nanmedian()).sort(descending=True)
            if named := channels[ratios > _OUTLYING][:_MOST_NAMED].tolist():
                found.append(Outliers(float(ratios[0]), operand, tuple(named)))
        return found


def _can_be_quantised(x: Tensor) -> bool:
    return x.is_floating_point() and x.layout == torch.strided and x.numel() > 0


def _of_median_channel(found: Tensor, exact: Tensor, axis: int) -> float:
    if exact.ndim < 2:
        return math.inf
    signal, error = (
        x.detach().movedim(axis, -1).flatten(0, -2).norm(dim=0, dtype=torch.float64)
        for x in (exact, found - exact)
    )
    ratios = (signal / error)[(signal > 0) & signal.isfinite()].nan_to_num(0, math.inf)
    return float(20 * ratios.median().log10()) if len(ratios) else math.inf
