"""Calling, differentiating and tracing PyTorch functions."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from stablab.errors import StablabError, TraceError
from stablab.fenv import users_mode
from stablab.formats import Array, convert
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import Node, argument, constant, toposort
from stablab.tracing.adapter import Computed, Trace
from stablab.tracing.calling import (
    USER_EXCEPTIONS,
    AlwaysRaises,
    as_pairs,
    leaves,
    numeric,
    run_each,
)
from stablab.tracing.loops import loops_limited
from stablab.tracing.numpy.values import Traced
from stablab.tracing.torch.calls import Calls, defining_helpers
from stablab.tracing.torch.devices import plain_attention, tensors_follow
from stablab.tracing.torch.dispatch import Operations
from stablab.tracing.torch.escapes import Outside
from stablab.tracing.torch.recording import TorchRecorder
from stablab.tracing.torch.tensors import (
    NODE_DTYPES,
    as_real,
    is_inexact,
    is_plain,
    is_traceable,
    to_array,
    to_tensor,
)

_WORTH_THREADS = 2**15  # elements: PyTorch's own grain size


class _Needs(NamedTuple):
    """What a function has shown that its trace needs.

    Each costs time or changes what the function sees, so it waits for a trace that lacked it.
    """

    uncompiled: bool  # the function itself may load the compiler
    escapes: bool = False  # to follow floats out of PyTorch
    gradients: bool = False  # arguments that require them
    all_steps: bool = False  # those inside a built-in too, for a backward pass to read

    def after(self, recording: TorchRecorder, error: BaseException | None = None) -> "_Needs":
        # As `functional.hessian` does, it may have detached an argument for requiring none.
        took_its_own = recording.asked_requires_grad and bool(recording.marks)
        gradients = self.gradients or took_its_own or _lacks_gradient(error)
        all_steps = self.all_steps or (recording.hid_steps and recording.has_backward)
        escapes = self.escapes or recording.has_escape
        return _Needs(compiler_is_loaded(), escapes, gradients, all_steps)


class TorchAdapter:
    name = "torch"
    has_autograd = True
    compiles_each_shape = False
    import_seconds = 4.0
    promotes = ()
    gradient_rules = (AUTOGRAD,)

    def __init__(self, device: str = "cpu") -> None:
        self.device = device_named(device)

    @torch.inference_mode(False)
    def prepare(self, function: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
        """The callable for one format: modules in it are copied, cast and moved to the device."""
        if isinstance(function, torch.nn.Module):
            try:
                module = copy.deepcopy(function)
            except USER_EXCEPTIONS as error:
                name = type(function).__name__
                raise StablabError(f"cannot copy the module {name} to cast it: {error}") from error
            return module._apply(partial(self._converted, getattr(torch, np.dtype(dtype).name)))
        if isinstance(function, MethodType) and isinstance(function.__self__, torch.nn.Module):
            return MethodType(function.__func__, self.prepare(function.__self__, dtype))
        if isinstance(function, partial):
            parts = [function.func, *function.args, *function.keywords.values()]
            ready = [self.prepare(part, dtype) for part in parts]
            if any(new is not old for new, old in zip(ready, parts, strict=True)):
                split = 1 + len(function.args)
                keywords = dict(zip(function.keywords, ready[split:], strict=True))
                return partial(ready[0], *ready[1:split], **keywords)
        return function

    def _converted(self, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        """As `Module.to`, but that a complex weight stays complex, in float32 at least."""
        if tensor.is_complex():
            return tensor.to(self.device, torch.promote_types(dtype, torch.float32).to_complex())
        return tensor.to(self.device, dtype if tensor.is_floating_point() else None)

    def cast(self, x: Any, dtype: DTypeLike) -> Any:
        return x.to(getattr(torch, np.dtype(dtype).name))

    def to_complex(self, x: Any) -> Any:
        return torch.view_as_complex(x)

    def concrete(self, x: Any) -> Any:
        is_real = (
            type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta and is_traceable(x)
        )
        is_traced = torch.jit.is_tracing() or torch._C._functorch.is_functorch_wrapped_tensor(x)
        return x.detach() if is_real and not is_traced else None

    def to_numpy(self, x: Any) -> Array:
        return to_array(x)

    def from_numpy(self, values: Array, trainable: bool = False) -> Any:
        return torch.nn.Parameter(to_tensor(values)) if trainable else to_tensor(values)

    def weights(self, function: Callable[..., Any]) -> dict[str, Array]:
        module = getattr(function, "__self__", function)
        if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            return {}
        lazy = torch.nn.parameter.UninitializedParameter
        trained = [(k, x) for k, x in module.named_parameters() if not isinstance(x, lazy)]
        return {name: to_array(x) for name, x in trained if x.requires_grad and is_plain(x)}

    def with_weights(
        self, function: Callable[..., Any], weights: Mapping[str, Any]
    ) -> Callable[..., Any]:
        module: Any = getattr(function, "__self__", function)
        named = dict(module.named_parameters(remove_duplicate=False))
        new = {id(named[name]): x for name, x in weights.items()}  # so that tied ones stay tied
        for name, old in named.items():
            owner, _, own = name.rpartition(".")
            module.get_submodule(owner)._parameters[own] = new.get(id(old), old)
        return function

    @torch.inference_mode(False)  # the caller's would hide every gradient
    @users_mode()
    @loops_limited()
    def run(
        self,
        function: Callable[..., Any],
        batch: Mapping[str, Array],
        cotangents: Sequence[Array] | None = None,
    ) -> Computed:
        """Gradients are empty where the function has no backward."""
        count = max((len(values) for values in batch.values()), default=1)
        columns = {name: to_tensor(values, self.device) for name, values in batch.items()}

        def call(point: int) -> tuple[list[Array], dict[str, Array]]:
            try:
                returned = function(*(x[point].clone() for x in columns.values()))
            except RuntimeError as error:
                if not _lacks_gradient(error):
                    raise
                returned = function(*(_differentiable(x[point].clone()) for x in columns.values()))
            return [_result(leaf) for leaf in leaves(returned)], {}

        largest = max((values.size // count for values in batch.values()), default=0)
        with _threads_for(largest), torch.enable_grad(), tensors_follow(self.device):
            if cotangents is None:
                return run_each(call, count)
            backward = _Backward(function, columns, cotangents)
            try:
                computed = run_each(backward, count)
            except AlwaysRaises as error:
                return replace(run_each(call, count), backward_error=error.reason)
        if not backward.connected and self._is_opaque(function, batch, computed):
            computed.gradients = {}
        return computed

    def run_plainly(self, function: Callable[..., Any], batch: Mapping[str, Array]) -> Computed:
        return self.run(function, batch)

    @torch.inference_mode(False)
    @users_mode()
    def trace(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Array],
        answers: Sequence[Array] = (),
    ) -> Trace:
        trace, needs = self._with_needs(function, arguments, answers)
        if trace.has_custom_rule:
            recording = TorchRecorder(answers, needs.all_steps)
            recording.as_written = True
            with suppress(TraceError):
                written = self._trace(recording, function, arguments, needs)
                trace.as_written = None if written.conditions else written
        return trace

    def _with_needs(
        self, function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
    ) -> tuple[Trace, _Needs]:
        needs = _Needs(uncompiled=compiler_is_loaded())
        while True:
            recording = TorchRecorder(answers, needs.all_steps)
            try:
                trace = self._trace(recording, function, arguments, needs)
            except USER_EXCEPTIONS as error:
                if (more := needs.after(recording, error)) == needs:
                    raise
            else:
                if (more := needs.after(recording)._replace(uncompiled=needs.uncompiled)) == needs:
                    return trace, needs
            needs = more

    def _trace(
        self,
        recording: TorchRecorder,
        function: Callable[..., Any],
        arguments: Mapping[str, Array],
        needs: _Needs,
    ) -> Trace:
        outside = Outside(recording) if needs.escapes else None
        tensors = [to_tensor(values, self.device) for values in arguments.values()]
        inputs = {
            name: argument(name, tuple(tensor.shape), NODE_DTYPES[tensor.dtype])
            for name, tensor in zip(arguments, tensors, strict=True)
        }
        for tensor, node in zip(tensors, inputs.values(), strict=True):
            recording.memory.bind(tensor, recording.add_input(node))
        try:
            with (
                uncompiled(),
                defining_helpers(),
                plain_attention(self.device),
                tensors_follow(self.device),
                torch.enable_grad(),
                outside.following(function) if outside else nullcontext(),
                Calls(recording, outside),
                Operations(recording),
            ):
                returned = function(*map(_differentiable, tensors) if needs.gradients else tensors)
                if outside:
                    returned = [
                        outside.as_tensor(x) if isinstance(x, Traced) else x
                        for x in leaves(returned)
                    ]
        except USER_EXCEPTIONS:
            recording.check()
            raise
        outputs = [_output(recording, leaf) for leaf in leaves(returned)]
        recording.check(outputs)
        trace = recording.finish(inputs, outputs)
        kinds = (_result(leaf).dtype.kind for leaf in leaves(returned))
        trace.complex_outputs = frozenset(n for n, kind in enumerate(kinds) if kind == "c")
        trace.has_custom_rule = recording.has_custom_rule
        return trace

    def _is_opaque(
        self, function: Callable[..., Any], batch: Mapping[str, Array], computed: Computed
    ) -> bool:
        """Tells a kernel that has no backward from a formula whose gradient is zero."""
        point = next(i for i in range(len(computed.raised) + 1) if i not in computed.raised)
        try:
            trace, needs = self._with_needs(function, {k: x[point] for k, x in batch.items()}, ())
        except TraceError:
            return True
        seeds = [argument("seed", y.shape, y.dtype) for y in trace.outputs]
        wrt = [x for x in trace.inputs.values() if x.is_float]
        return needs.escapes or not set(seeds).isdisjoint(
            toposort(differentiate(trace.outputs, seeds, wrt, AUTOGRAD))
        )


def _lacks_gradient(error: BaseException | None) -> bool:
    """Whether the function differentiates an argument, which its caller was to have allowed."""
    return isinstance(error, RuntimeError) and "not require grad" in str(error)


def _differentiable(x: torch.Tensor) -> torch.Tensor:
    return x.requires_grad_(is_inexact(x))


class _Backward:
    """The outputs and gradients at each point of a batch."""

    def __init__(
        self,
        function: Callable[..., Any],
        columns: Mapping[str, torch.Tensor],
        cotangents: Sequence[Array],
    ) -> None:
        self.function, self.columns, self.cotangents = function, columns, cotangents
        self.connected = False  # whether autograd reached an output at any point
        self._accumulates = False  # as `.backward()` does, which alone some functions allow
        self._cast: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, point: int) -> tuple[list[Array], dict[str, Array]]:
        try:
            return self._at(point)
        except RuntimeError as error:
            if self._accumulates or ".grad()" not in str(error):  # a reentrant checkpoint's refusal
                raise
        self._accumulates = True
        return self._at(point)

    def _at(self, point: int) -> tuple[list[Array], dict[str, Array]]:
        given = {name: column[point] for name, column in self.columns.items()}
        wrt = {name: x.requires_grad_() for name, x in given.items() if x.is_floating_point()}
        outputs = leaves(self._call([*given.values()]))
        values = [_result(leaf) for leaf in outputs]
        outputs = [as_real(x) if isinstance(x, torch.Tensor) else x for x in outputs]
        live = [i for i, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
        found: Sequence[torch.Tensor | None] = [None] * len(wrt)
        if live and wrt:
            self.connected = True
            # What torch.autograd.grad calls, less its checks, which import SymPy.
            found = torch.autograd.graph._engine_run_backward(
                tuple(outputs[i] for i in live),
                tuple(self._cotangent(i, outputs[i], point) for i in live),
                False,  # retain_graph
                False,  # create_graph
                () if self._accumulates else tuple(wrt.values()),
                allow_unreachable=True,
                accumulate_grad=self._accumulates,
            )
            if self._accumulates:
                found = [x.grad for x in wrt.values()]
        return values, {
            name: to_array(torch.zeros_like(x) if gradient is None else gradient.to_dense())
            for (name, x), gradient in zip(wrt.items(), found, strict=True)
        }

    def _call(self, leaves: list[torch.Tensor]) -> Any:
        """On copies, which it may overwrite; unless it wants leaves, to take their gradients."""
        try:
            return self.function(*(x.clone() for x in leaves))
        except RuntimeError as error:
            if "requires_grad flags of leaf" not in str(error):
                raise
        return self.function(*leaves)

    def _cotangent(self, place: int, output: torch.Tensor, point: int) -> torch.Tensor:
        key = (place, output.dtype)
        if key not in self._cast:
            values = convert(self.cotangents[place], NODE_DTYPES[output.dtype])
            self._cast[key] = to_tensor(values, output.device)
        return self._cast[key][point]


def _result(leaf: Any) -> Array:
    if not isinstance(leaf, torch.Tensor):
        return numeric(leaf)
    if not is_traceable(leaf):
        raise StablabError(
            f"the function returned a {leaf.dtype}, {leaf.layout} tensor, "
            "not a dense array of numbers"
        ).of_kind("no-output")
    return to_array(leaf)


def _output(recording: TorchRecorder, leaf: Any) -> Node:
    values = _result(leaf)
    return (
        recording.memory.read(leaf)
        if isinstance(leaf, torch.Tensor)
        else constant(as_pairs(values))
    )


def device_named(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise StablabError(f"unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type != "cpu":
        backend: Any = getattr(torch, device.type, None)
        found = backend.device_count() if hasattr(backend, "device_count") else 0
        if (device.index or 0) >= found:
            raise StablabError(
                f"device {name!r} is not available: PyTorch {torch.__version__} "
                f"finds {found or 'no'} {device.type} device{'' if found == 1 else 's'}"
            )
    return device


@contextmanager
def _threads_for(size: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1 if size < _WORTH_THREADS else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def uncompiled() -> AbstractContextManager[Any]:
    """A context in which `torch.compile` runs the Python that it was given, for tracing."""
    if compiler_is_loaded():
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
