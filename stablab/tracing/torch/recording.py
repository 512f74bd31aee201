"""The state of one trace: its nodes, its conditions, and what could not be recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from stablab.errors import TraceError
from stablab.formats import Array
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import rounding
from stablab.graph.node import REAL, Node, Origin, apply, argument, constant, toposort
from stablab.tracing.recorder import MOST_OBSERVED, Recorder
from stablab.tracing.refusal import WAY_OUT
from stablab.tracing.source import at, current_origin
from stablab.tracing.torch.memory import Memory, behind_autograd, detached
from stablab.tracing.torch.tensors import (
    NODE_DTYPES,
    as_real,
    has_memory,
    is_traceable,
    tensors_in,
    to_array,
)


def in_custom_forward() -> bool:
    """Whether an `autograd.Function` is running. Only it and inference mode stop forward AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class TorchRecorder(Recorder):
    """The state of one trace of a PyTorch function."""

    def __init__(self, answers: Sequence[Array], has_backward: bool = False) -> None:
        super().__init__(answers)
        self.memory = Memory(self.unknown)
        self.paused = False
        self.call = ""  # what the user called
        self.operation = ""  # the ATen operation that it has come to
        self.grad_enabled = True  # outside any custom forward
        self.literal: float | None = None  # the number that this call rounds into a tensor
        self.subscripts: list[torch.Tensor] = []  # this call's `i` in x[i]
        self.numbers: list[tuple[float, Node]] = []  # that this call has read from tensors
        # The tensors that were made to require a gradient, by id.
        self.marks: dict[int, Node | None] = {}
        self.custom: set[Node] = set()  # what custom forwards have computed
        self.has_backward = has_backward  # whether autograd is known to run in the function
        self.hid_steps = False  # whether it may have saved a tensor that was not recorded
        self.as_written = False  # whether hand-written derivatives are followed, not replaced
        self.has_custom_rule = self.has_escape = self.asked_requires_grad = False
        self._unknown: dict[Node, TraceError] = {}

    @contextmanager
    def state(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    @property
    def tracked(self) -> bool:
        """Whether gradients flow here. A custom backward is judged against its forward's."""
        return self.grad_enabled if in_custom_forward() else torch.is_grad_enabled()

    def admit(self, node: Node) -> bool:
        before, varies = len(self._varies), super().admit(node)
        if in_custom_forward():
            self.custom.update(islice(reversed(self._varies), len(self._varies) - before))
        return varies

    def origin(self) -> Origin | None:
        return current_origin(self.call or self.operation)

    def error(self, what: str) -> TraceError:
        return self._error(f"because of {what}")

    def _error(self, why: str) -> TraceError:
        name = self.call or self.operation or "the result"
        if self.call and self.operation:
            name += f" ({self.operation})"
        where = at(current_origin())
        return TraceError(f"cannot trace {name}{where}{' ' + why if why else ''}. {WAY_OUT}")

    def fail(self, why: str = "") -> TraceError:
        self.refusal = self.refusal or self._error(why)
        return self.refusal

    def escape(self) -> TraceError:
        self.has_escape = True
        return self.fail("because it takes a number that depends on the inputs out of PyTorch")

    def unknown(self, tensor: torch.Tensor, why: str) -> Node:
        """A value without a formula. That is an error only if the result needs it."""
        shape = (*tensor.shape, *[2] * tensor.is_complex())
        node = argument("?", shape, NODE_DTYPES.get(tensor.dtype, REAL))
        self._unknown[node] = self._error(why)
        return self.add_input(node)

    def check(self, outputs: Sequence[Node] = ()) -> None:
        """Raise the refusal; first, if these or a condition need a value without a formula."""
        for node in toposort([*outputs, *(x.node for x in self.questions.conditions)]):
            if node in self._unknown:
                raise self._unknown[node]
        super().check()

    def nodes(self, value: Any) -> Any:
        """`value` with its tensors as nodes."""
        if isinstance(value, list | tuple):
            return [self.nodes(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        node = self.memory.read(value)
        return c.from_pairs(node) if value.is_complex() else node

    def reveal(self, tensor: torch.Tensor) -> Array:
        """A tensor's values for Python. Integers and booleans become conditions."""
        node, real = self.memory.read(tensor), to_array(tensor)
        if not self.admit(node):
            return real
        if node.is_float:
            raise self.escape()
        return self.questions.ask(node, real)

    def store(self, returned: Any, results: Any, *, in_place: bool = False) -> None:
        """Give each returned tensor its formula. `results` may be the reason that there is none."""
        why = results if isinstance(results, str) else ""
        formulas = [] if why else results if isinstance(results, list | tuple) else [results]
        for place, tensor in enumerate(tensors_in(returned)):
            if not is_traceable(tensor):
                raise self.fail(f"because it gives a {tensor.dtype}, {tensor.layout} tensor")
            if not has_memory(tensor):
                continue
            if place < len(formulas):
                node = self._observed(formulas[place], tensor)
            else:
                node = self.unknown(tensor, why)
            if in_place:
                self.memory.write(tensor, node, tracked=self.tracked)
            else:
                self.memory.bind(tensor, node if self.tracked else detached(node))

    def _observed(self, result: c.Number, tensor: torch.Tensor) -> Node:
        """The node for a tensor that holds a rule's result, whose real values are kept."""
        if tensor.is_complex():
            (number,) = c.as_complex(result, dtype=NODE_DTYPES[tensor.dtype])
            parts = [_fitted(x, tensor) for x in number.parts]
        else:
            parts = [_fitted(result, tensor)]
        for place, node in enumerate(parts):
            self.admit(node)
            if node.op != "input" and node.size <= MOST_OBSERVED:
                real = to_array(as_real(tensor)).reshape(*node.shape, len(parts))[..., place]
                self.observed.setdefault(node, real.astype(node.dtype))
        self.admit(whole := b.stack(parts, -1) if tensor.is_complex() else parts[0])
        return whole


@cache
def _saturation(dtype: torch.dtype) -> float | None:
    """What a cast to this dtype makes of a number beyond its range, if that is finite."""
    if dtype.itemsize > 1 or not dtype.is_floating_point:
        return None
    found = torch.tensor(1e30).to(dtype).float().item()
    return found if np.isfinite(found) else None


def _fitted(result: c.Number, tensor: torch.Tensor) -> Node:
    """A rule's result in the shape and dtype that the real operation returned."""
    shape, dtype = tuple(tensor.shape), NODE_DTYPES[tensor.dtype]
    if isinstance(result, c.Complex):
        result = ~c.equal(result, 0) if tensor.dtype == torch.bool else result.real
    if not isinstance(result, Node):
        values = np.trunc(result) if dtype.kind == "i" else result
        return constant(np.broadcast_to(values, shape), dtype)
    if result.dtype != dtype and (limit := _saturation(tensor.dtype)):
        result = behind_autograd(apply("clip", result, -limit, limit), result)
    node = rounding.cast(result, dtype)
    return b.reshape(node, shape) if node.size == tensor.numel() else b.broadcast_to(node, shape)
