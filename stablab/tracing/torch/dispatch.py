"""Recording ATen operations: each runs for real, and its rule builds the nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.formulas import all_of
from stablab.graph.indexing import wrapped
from stablab.graph.node import Node, as_boolean, constant
from stablab.tracing.torch import arguments, aten
from stablab.tracing.torch.memory import address, detached
from stablab.tracing.torch.recording import TorchRecorder, in_custom_forward
from stablab.tracing.torch.rules import COMPLEX_RULES, DECOMPOSED, RULES, attempt
from stablab.tracing.torch.rules.counting import REWRITTEN
from stablab.tracing.torch.rules.indexing import (
    MOVES,
    RESAMPLINGS,
    fills_a_mask,
    moved,
    moved_parts,
    resampled,
)
from stablab.tracing.torch.tensors import (
    NODE_DTYPES,
    has_memory,
    is_plain,
    is_traceable,
    tensors_in,
    to_array,
    to_tensor,
)

_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
# The argument with the masks, in operations whose shapes depend on a mask's values.
_MASK_AT = {"index": 1, "index_put": 1, "masked_select": 1, "masked_scatter": 1, "nonzero": 0}
_OF_SHAPES = {"is_same_size", "_has_same_storage_numel", "_efficientzerotensor"}
_NO_FORMULA = "because there is no formula for it"
_RANDOM = "because it is random (for dropout, call .eval() on the module)"


class Operations(aten.AtenMode):
    def __init__(self, recording: TorchRecorder) -> None:
        super().__init__()
        self.recording = recording
        self.subscript: Node | None = None  # of the `select` that comes next

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.recording.paused:
            return func(*args, **kwargs)
        if aten.is_higher_order(func):
            raise self.recording.fail(f"because it uses the operator {func.name()}")
        self.recording.has_backward |= _in_backward()
        name = func.overloadpacket.__name__
        if name in _OF_SHAPES:
            return func(*args, **kwargs)
        if func.namespace == "prims" and hasattr(func, "impl_aten"):
            return self._follow(func.impl_aten, args, kwargs)
        # In inference mode, `var` arrives with its old argument `unbiased`, in the place of `dim`.
        has_rule = name in RULES and all(x.name != "unbiased" for x in func._schema.arguments)
        if not has_rule and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return self._follow(func.decompose, args, kwargs)
        if name in REWRITTEN:
            returned = self._follow(REWRITTEN[name], args, kwargs)
            if returned is not NotImplemented:
                return returned
        with self.recording.state(paused=True, operation=f"{func.namespace}.{name}"):
            if func.namespace == "aten" and name in _SPECIAL:
                return _SPECIAL[name](self, func, *args, **kwargs)
            return self._record(func, list(args), kwargs)

    def _follow(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        with self.recording.state(paused=False), self:
            return function(*args, **kwargs)

    def _record(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recording, schema = self.recording, func._schema
        name = aten.name_of(func) if func.namespace == "aten" else ""
        if aten.is_view(func):
            return self._view(func, name, args, kwargs)
        if name in _MASK_AT and not (name == "index_put" and fills_a_mask(*args[:3])):
            args[_MASK_AT[name]] = self._settled(args[_MASK_AT[name]], name == "nonzero")
        outs = {argument.name for argument in schema.arguments if argument.is_out}
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT | outs}
        operands = recording.nodes(args)
        settings = {key: recording.nodes(value) for key, value in options.items()}
        if recording.numbers:
            self._put_numbers(operands, settings)
        flat = _flat([*operands, *settings.values()])
        known = [x for x in _flat([*map(_parts, flat)]) if isinstance(x, Node)]
        written = aten.written_by(func, args, kwargs)
        results: Any = self._decomposed(name, func, args, options) if name in DECOMPOSED else None

        returned = func(*args, **kwargs)

        made = aten.made_by(returned, written)
        outputs = made or written
        gives_complex = any(x.is_complex() for x in outputs)
        is_complex = gives_complex or any(isinstance(x, c.Complex | complex) for x in flat)
        rules = COMPLEX_RULES if is_complex else RULES
        if not outputs and returned is not None and any(map(recording.admit, known)):
            raise recording.fail()
        if name in aten.UNINITIALISED:  # any value that is not overwritten shows
            results = np.nan if returned.is_floating_point() or gives_complex else 0
            returned.fill_(results)
        elif torch.Tag.nondeterministic_seeded in func.tags and name not in RULES:
            results = _RANDOM
        elif all(x.op == "const" and not x.is_float for x in known) and _are_integers(outputs):
            results = [to_array(tensor) for tensor in outputs]
        elif name == "scalar_tensor" and _is_no_gradient(operands[0], returned):
            results = b.nothing(constant(0, NODE_DTYPES[returned.dtype]))
        elif name in MOVES:
            results = attempt(moved_parts if is_complex else moved, func, operands, settings)
        elif name in RESAMPLINGS:
            results = attempt(resampled, func, operands[0], args, options)
        elif name in rules and is_traceable(outputs[0]):
            given = aten.by_name(func, operands, settings)
            results = attempt(arguments.call, rules[name], func, args, given, outputs[0])
        elif results is None:
            results = _NO_FORMULA + (" on complex numbers" if is_complex else "")
        recording.store(outputs, results, in_place=not made)
        if made:
            recording.store(written, _NO_FORMULA, in_place=True)
        return returned

    def _put_numbers(self, operands: list[Any], settings: dict[str, Any]) -> None:
        """Put nodes for the arguments that were tensors until this call read them as numbers."""
        while self.recording.numbers:
            value, node = self.recording.numbers.pop()
            slots: list[tuple[Any, Any]] = [(operands, n) for n in range(len(operands))]
            slots += [(settings, key) for key in settings]
            found = [(own, k) for own, k in slots if type(own[k]) is float and own[k] == value]
            if len(found) != 1:
                raise self.recording.escape()
            found[0][0][found[0][1]] = node

    def _decomposed(self, name: str, func: Any, args: list[Any], options: Any) -> list[Node]:
        from torch._decomp import decomposition_table

        pure: Any = getattr(getattr(torch.ops.aten, name), func._overloadname, None)
        formula = (
            decomposition_table.get(pure)
            or decomposition_table[getattr(torch.ops.aten, name).default]
        )
        with self.recording.state(observed={}):  # the kernel never computes these steps
            return self.recording.nodes(tensors_in(self._follow(formula, args, options)))

    def _view(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recording, base = self.recording, args[0]
        returned = func(*args, **kwargs)
        drift = None
        if name == "select" and self.subscript is not None:
            _, axis, real = args
            length = base.shape[axis]
            drift = (wrapped(self.subscript, length) - real % length) * base.stride(axis)
            self.subscript = None
        # Autograd detaches what it saves, inside a call. TorchScript's calls have no name.
        detaches = name == "detach" and not recording.call and not in_custom_forward()
        for view in tensors_in(returned):
            if has_memory(view) and has_memory(base) and address(view) == address(base):
                recording.memory.share(view, base, drift)
                if detaches or (view is not base and not recording.tracked):
                    recording.memory.cut(view)
        return returned

    def _settled(self, index: Any, any_dtype: bool) -> Any:
        """Masks as constants that hold the answers to their conditions."""
        if isinstance(index, list | tuple):
            return [self._settled(item, any_dtype) for item in index]
        if index is None or not (any_dtype or index.dtype in (torch.bool, torch.uint8)):
            return index
        test = as_boolean(self.recording.memory.read(index))
        return to_tensor(self.recording.questions.ask(test, to_array(index != 0)), index.device)

    def _item(self, func: Any, tensor: torch.Tensor) -> Any:
        node = self.recording.memory.read(tensor)
        if any(tensor is x for x in self.recording.subscripts) and self.recording.admit(node):
            self.subscript = node
            return func(tensor)
        if tensor.is_floating_point() and self.recording.admit(node):
            self.recording.numbers.append((value := func(tensor), detached(b.reshape(node, ()))))
            return value
        return self.recording.reveal(tensor).item()

    def _check_errors(self, func: Any, *args: Any, **kwargs: Any) -> None:
        if not self.recording.questions.is_forced:
            func(*args, **kwargs)

    def _equal(self, func: Any, first: torch.Tensor, second: torch.Tensor) -> bool:
        if first.shape != second.shape:
            return False
        equal = c.equal if first.is_complex() or second.is_complex() else b.eq
        same = all_of(equal(*self.recording.nodes([first, second])))
        return bool(self.recording.questions.ask(same, np.array(func(first, second))))

    def _allclose(self, func: Any, *args: Any, **kwargs: Any) -> bool:
        close = self._follow(torch.ops.aten.isclose.default, args, kwargs)
        return bool(
            self.recording.questions.ask(all_of(self.recording.nodes(close)), to_array(close.all()))
        )

    def _fresh(self, func: Any, tensor: torch.Tensor) -> torch.Tensor:
        """The number in `x[key] = 1e-12` arrives as a tensor, already rounded."""
        if self.recording.literal is not None and tensor.ndim == 0 and tensor.is_floating_point():
            self.recording.store(tensor, self.recording.literal)
        return func(tensor)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "_linalg_check_errors": Operations._check_errors,
    "_local_scalar_dense": Operations._item,
    "allclose": Operations._allclose,
    "equal": Operations._equal,
    "lift_fresh": Operations._fresh,
}


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _is_no_gradient(value: Any, tensor: torch.Tensor) -> bool:
    """Whether it is the zero that autograd sends down a branch that is not taken."""
    return value == 0 and tensor.is_floating_point() and _in_backward()


def _parts(x: Any) -> Any:
    return [*x.parts] if isinstance(x, c.Complex) else x


def _flat(values: Any) -> list[Any]:
    return [x for item in values for x in _flat(item)] if isinstance(values, list) else [values]


def _are_integers(tensors: Sequence[torch.Tensor]) -> bool:
    return all(is_plain(x) and not x.is_floating_point() for x in tensors)
