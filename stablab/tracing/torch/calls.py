"""Watching the calls that the user writes, for what ATen operations do not show.

That is a call's name, the Python numbers in it, `detach`, values that leave PyTorch, and the
built-ins whose decomposition is not their definition.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, resolve_name

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.node import REAL, Node, as_boolean, constant
from stablab.tracing.numpy.values import concrete, has_tracers
from stablab.tracing.torch import derivatives
from stablab.tracing.torch.escapes import Outside
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.recording import TorchRecorder, in_custom_forward
from stablab.tracing.torch.rules import DEFINITIONS, attempt
from stablab.tracing.torch.tensors import has_memory, is_inexact, tensors_in, to_array

_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad
_SHORT_LIST = 32  # PyTorch reads a shorter list of tensors as a tuple of subscripts


@cache
def _name(func: Any) -> str:
    module = "torch.autograd" if func in (torch.autograd.grad, torch.autograd.backward) else "torch"
    name = resolve_name(func) or f"{module}.{getattr(func, '__name__', func)}"
    name = name.replace("torch.functional.", "torch.").replace("torch.nn.functional.", "F.")
    return name.replace("torch.Tensor.", "Tensor.").removesuffix(".__get__")


def _is_wrapped(tensor: Tensor) -> bool:
    """Under `vmap` or `torch.func.grad`, only the ATen operations see the real tensors."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _with_default_dtype(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A tensor made of Python's floats has the default dtype, though they are traced as float64."""
    if func in _CREATING and func is not Tensor.new_tensor and args and not kwargs.get("dtype"):
        return {**kwargs, "dtype": func(concrete(args[0])).dtype}
    return kwargs


class Calls(TorchFunctionMode):
    """With `outside`, floats that leave PyTorch are followed; else they are refused."""

    def __init__(self, recording: TorchRecorder, outside: Outside | None = None) -> None:
        super().__init__()
        self.recording, self.outside = recording, outside

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if recording.paused:
            return func(*args, **kwargs)
        if self.outside and has_tracers((args, kwargs)):
            with recording.state(call=recording.call or _name(func)):
                kwargs = _with_default_dtype(func, args, kwargs)
                args, kwargs = self.outside.returned((args, kwargs))
        if any(map(_is_wrapped, tensors_in(args))):
            with recording.state(call="" if func in _DETACHING else _name(func)):
                return func(*args, **kwargs)
        with recording.state(call=recording.call or _name(func)):
            handler = Calls._define if func in DEFINITIONS else _HANDLERS.get(func)
            returned = handler(self, func, *args, **kwargs) if handler else func(*args, **kwargs)
            if recording.numbers:  # no operation took them as they were
                raise recording.escape()
        if not in_custom_forward():
            recording.grad_enabled = torch.is_grad_enabled()
        return returned

    def _define(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording = self.recording
        with recording.state(paused=True):
            operands = recording.nodes(args)
            settings = {key: recording.nodes(x) for key, x in kwargs.items() if key != "out"}
            # A backward pass reads the steps inside it, which are otherwise of no use.
            with recording.state(paused=not recording.has_backward):
                returned = func(*args, **kwargs)
            recording.hid_steps |= any(x.requires_grad for x in tensors_in(returned))
            results = attempt(DEFINITIONS[func], *operands, **settings)
            recording.store(returned, results, in_place=kwargs.get("out") is not None)
        return returned

    def _one_hot(self, func: Any, /, tensor: Tensor, num_classes: int = -1) -> Tensor:
        """Its checks of the labels' range would make a condition of each label."""
        with self.recording.state(paused=True):
            if num_classes < 0:
                with self.recording.state(paused=False):
                    num_classes = int(tensor.max()) + 1
            returned = func(tensor, num_classes)
            labels = b.expand_dims(self.recording.memory.read(tensor), -1)
            self.recording.store(returned, b.eq(labels, np.arange(num_classes)))
        return returned

    def _split(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`tensor_split` would read a tensor of places without a trace."""
        places = kwargs.pop("tensor_indices_or_sections", args[1] if len(args) > 1 else None)
        if not isinstance(places, Tensor):
            return func(*args, **kwargs)
        return func(args[0], self._leave(Tensor.tolist, places), *args[2:], **kwargs)

    def _detach(self, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        (base,) = tensors_in([*args, *kwargs.values()])
        with self.recording.state(paused=True):
            returned = func(*args, **kwargs)
            if has_memory(base):
                self.recording.memory.share(returned, base)
                if not in_custom_forward():
                    self.recording.memory.cut(returned)
        return returned

    def _set_data(self, func: Any, /, tensor: Tensor, source: Tensor) -> None:
        with self.recording.state(paused=True):
            old = self.recording.memory.read(tensor)
            func(tensor, source)
            self.recording.memory.repoint(tensor, source, old)

    def _truth(self, func: Any, /, tensor: Tensor) -> bool:
        with self.recording.state(paused=True):
            real = np.full(tensor.shape, func(tensor))
            number = self.recording.nodes(tensor)
            test = ~c.equal(number, 0) if tensor.is_complex() else as_boolean(number)
            return bool(self.recording.questions.ask(test, real).item())

    def _leave(self, func: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self.recording.state(paused=True):
            if self.outside and func in _FOLLOWED and is_inexact(tensor):
                func(tensor, *args, **kwargs)  # which may raise
                return self.outside.left(func, tensor)
            values = self.recording.reveal(tensor)
            if values.tobytes() != to_array(tensor).tobytes():
                tensor = torch.from_numpy(values)
            return func(tensor, *args, **kwargs)

    def _require(self, func: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self.recording.state(paused=True):
            if not tensor.requires_grad and has_memory(tensor):
                self.recording.marks[id(tensor)] = self.recording.memory.mark(tensor)
            return func(tensor, *args, **kwargs)

    def _ask_requires_grad(self, func: Any, /, tensor: Tensor) -> bool:
        self.recording.asked_requires_grad |= not (answer := func(tensor))
        return answer

    def _grad(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        return derivatives.grad(self.recording, func, *args, **kwargs)

    def _print(self, func: Any, /, *args: Any, **kwargs: Any) -> str:
        with self.recording.state(paused=True):
            return func(*args, **kwargs)

    def _create(self, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        given = args[1:] if func is Tensor.new_tensor else args
        data: Any = given[0] if given else kwargs.get("data", kwargs.get("obj"))
        if isinstance(data, Tensor):
            copies = func not in (torch.as_tensor, torch.asarray)
            returned = func(*args, **kwargs)
            if copies and not in_custom_forward():
                with self.recording.state(paused=True):
                    self.recording.memory.cut(returned)
            return returned
        with self.recording.state(paused=True):
            returned = func(*args, **kwargs)
            if tensors_in(data):
                self.recording.store(returned, self._literal(data, returned.is_complex()))
            elif is_inexact(returned) and np.size(data) == returned.numel() > 0:
                numbers = np.asarray(data, complex if returned.is_complex() else REAL)
                self.recording.store(returned, numbers.reshape(returned.shape))
        return returned

    def _literal(self, data: Any, is_complex: bool) -> Node | c.Complex:
        """Tensors in a list are copied as numbers, without their gradients."""

        def part(item: Any, which: int) -> Node:
            if isinstance(item, list | tuple):
                return b.stack([part(x, which) for x in item])
            number = self.recording.nodes(item)
            if is_complex:
                number = c.as_complex(number)[0].parts[which]
            node = b.reshape(number, ()) if isinstance(number, Node) else constant(number)
            return node if in_custom_forward() else detached(node)

        return c.join(part(data, 0), part(data, 1)) if is_complex else part(data, 0)

    def _subscript(self, func: Any, /, tensor: Tensor, key: Any, *value: Any) -> Any:
        if isinstance(key, tuple):
            key = tuple(map(self._stacked, key))
        elif isinstance(key, list) and len(key) >= _SHORT_LIST:
            key = self._stacked(key)
        subscripts = [x for x in tensors_in(key) if x.ndim == 0 and x.dtype == torch.int64]
        literal = value[0] if value and isinstance(value[0], int | float) else None
        with self.recording.state(subscripts=subscripts, literal=literal):
            return func(tensor, key, *value)

    def _stacked(self, part: Any) -> Any:
        """PyTorch would read the tensors in a list of indices without a trace."""
        if not (isinstance(part, list) and tensors_in(part)):
            return part
        if any(x.ndim for x in tensors_in(part)):
            raise self.recording.fail("with a list of tensors as the index")
        return self._create(torch.tensor, part)


_DETACHING = (Tensor.detach, Tensor.detach_, torch.detach, _DATA.__get__)
_LEAVING = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_SCALARS = (Tensor.item, Tensor.__float__, Tensor.__complex__, Tensor.__int__, Tensor.__index__)
_FOLLOWED = (Tensor.item, Tensor.tolist, Tensor.numpy)
_CREATING = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)

_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_DETACHING, Calls._detach),
    **dict.fromkeys([*_LEAVING, *_SCALARS], Calls._leave),
    **dict.fromkeys(_CREATING, Calls._create),
    **dict.fromkeys([Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero], Calls._truth),
    **dict.fromkeys([Tensor.__repr__, Tensor.__format__], Calls._print),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], Calls._subscript),
    **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], Calls._split),
    **dict.fromkeys([Tensor.requires_grad_, _REQUIRES_GRAD.__set__], Calls._require),
    torch.autograd.grad: Calls._grad,
    _REQUIRES_GRAD.__get__: Calls._ask_requires_grad,
    _DATA.__set__: Calls._set_data,
    F.one_hot: Calls._one_hot,
}


@contextmanager
def defining_helpers() -> Iterator[None]:
    """Show `Calls` the helpers of PyTorch's that are approximations written in Python."""
    module: Any = torch.distributions.von_mises
    fit = module._log_modified_bessel_fn
    module._log_modified_bessel_fn = lambda x, order=0: handle_torch_function(fit, (x,), x, order)
    try:
        yield
    finally:
        module._log_modified_bessel_fn = fit
