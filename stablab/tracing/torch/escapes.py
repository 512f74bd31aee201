"""Following floats out of PyTorch and back, as through `.item()`, `math` or `.numpy()`.

Outside they are the NumPy tracer's values, and their steps join the same graph.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stablab.errors import TraceError
from stablab.graph import complex as c
from stablab.tracing.numpy.patching import patched
from stablab.tracing.numpy.recording import NumpyRecorder
from stablab.tracing.numpy.tracer import Tracer
from stablab.tracing.numpy.values import PYTHON_NUMBERS, Traced, each, known, lift_any, wrap
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.recording import TorchRecorder, in_custom_forward
from stablab.tracing.torch.tensors import (
    is_inexact,
    part_dtype,
    tensors_in,
    to_array,
    to_tensor,
)


class Outside(NumpyRecorder):
    """The part of a PyTorch trace that runs in Python and NumPy."""

    def __init__(self, inside: TorchRecorder) -> None:
        super().__init__()
        self._inside = inside
        self.questions, self.observed = inside.questions, inside.observed
        self._varies = inside._varies
        self.watches_calls = True  # no search by name finds the layers inside a module

    def error(self, what: str) -> TraceError:
        self._inside.refusal = self._inside.refusal or super().error(what)
        return self._inside.refusal

    def is_foreign(self, x: Any) -> bool:
        return isinstance(x, Tensor)

    def adopted(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of `float`, or of a function of `math` or NumPy, with tensors converted."""
        module = getattr(function, "__module__", None)
        takes_numbers = function in (float, complex) or module in ("math", "cmath")
        if not takes_numbers and module == "builtins":
            return args

        def converted(x: Any) -> Any:
            if type(x) in (list, tuple):
                return type(x)(map(converted, x))
            if not (isinstance(x, Tensor) and is_inexact(x)):
                return x
            return x.item() if takes_numbers else x.numpy()

        return converted(args)

    def left(self, method: Any, tensor: Tensor) -> Any:
        """What `item`, `tolist` or `numpy` gives. Autograd does not follow it."""
        node = self._inside.memory.read(tensor)
        node = node if in_custom_forward() else detached(node)
        self._inside.admit(node)
        values = to_array(tensor)
        values.flags.writeable = False  # a write to it would not come back
        with self._inside.state(paused=False):
            array = (
                wrap(c.from_pairs(node), values) if tensor.is_complex() else Tracer(node, values)
            )
            return array if method is Tensor.numpy else getattr(array, method.__name__)()

    def returned(self, arguments: Any) -> Any:
        """A call's arguments with tensors for traced values, which promote as numbers would."""
        floats = [x for x in tensors_in(arguments[0]) if is_inexact(x) and x.itemsize > 1]
        beside = torch.float64
        if floats and not any(x.ndim for x in floats):
            beside = reduce(torch.promote_types, map(part_dtype, floats))

        def converted(x: Traced) -> Any:
            is_number = type(x.value) in PYTHON_NUMBERS or isinstance(x.value, np.generic)
            if is_number and (x.kind.kind in "biu" or not x.varies):
                return known(x)
            if is_number:
                return self.as_tensor(x, beside.to_complex() if x.kind.kind == "c" else beside)
            return self.as_tensor(x)

        return each(converted, arguments)

    def as_tensor(self, x: Traced, dtype: torch.dtype | None = None) -> Tensor:
        with self._inside.state(paused=True):
            tensor = to_tensor(np.asarray(x.value)).to(dtype)
            self._inside.store(tensor, lift_any(x))
        return tensor

    @contextmanager
    def following(self, function: Callable[..., Any]) -> Iterator[None]:
        """Put proxies for `float`, `math` and NumPy where the function will look."""
        real = torch.from_numpy

        def from_numpy(x: Any) -> Tensor:
            return self.as_tensor(x) if isinstance(x, Traced) else real(x)

        with ExitStack() as undo:
            undo.enter_context(patched(function, self))
            undo.callback(setattr, torch, "from_numpy", real)
            torch.from_numpy = from_numpy  # type: ignore[assignment]
            # PyTorch takes only such an object for a tensor. `Calls` sees it before this would.
            undo.callback(delattr, Tracer, "__torch_function__")
            Tracer.__torch_function__ = classmethod(lambda *_: NotImplemented)  # type: ignore[attr-defined]
            yield
