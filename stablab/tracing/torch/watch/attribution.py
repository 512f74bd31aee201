"""Which module call, and which line, the operation that is running belongs to."""

import sys
from bisect import bisect_right
from functools import partial
from typing import Any

import torch

from stablab.graph.node import Origin
from stablab.tracing.source import current_origin
from stablab.tracing.torch.watch.records import Call, CallSite


class Attribution:
    """Hooks itself into `model` for good, so give it a copy."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.kinds: dict[str, str] = {}
        self.steps = 0
        self._last: CallSite | None = None
        self._raised: tuple[BaseException, Call] | None = None
        self._stack: list[Call] = []
        self._latest: dict[str, Call] = {}
        self._outside = current_origin()  # the line that asked for the audit
        self._node_numbers: list[int] = []
        self._node_makers: list[tuple[Call, Origin | None]] = []
        self.root = Call("", 0)
        for name, module in model.named_modules():
            self.kinds[name] = type(module).__name__
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, name: str, *_: Any) -> None:
        # A checkpointed call runs again in the backward pass, and is still the same call.
        again = torch._C._current_autograd_node() is not None
        if name not in self._latest:
            self._latest[name] = Call(name, 0)
        elif not again:
            self._latest[name] = Call(name, self._latest[name].number + 1)
        self._stack.append(self._latest[name])

    def _leave(self, *_: Any) -> None:
        call, error = self._stack.pop(), sys.exception()
        if error is not None and (self._raised is None or self._raised[0] is not error):
            self._raised = error, call

    def site(self, operation: str) -> CallSite:
        self.steps += 1
        node = torch._C._current_autograd_node()
        origin = current_origin()
        origin = None if origin == self._outside else origin
        if node is not None and not self._stack and self._node_makers:
            place = max(bisect_right(self._node_numbers, node._sequence_nr()) - 1, 0)
            call, forward = self._node_makers[place]
            self._last = CallSite(call, operation, origin or forward, True, self.steps)
            return self._last
        call = self._stack[-1] if self._stack else self.root
        # Autograd numbers its nodes in order, and has made this operation's already.
        number = torch.autograd._get_sequence_nr() - 1
        if node is None and (not self._node_numbers or number > self._node_numbers[-1]):
            self._node_numbers.append(number)
            self._node_makers.append((call, origin))
        self._last = CallSite(call, operation, origin, False, self.steps)
        return self._last

    def boundary(self, returning: bool) -> tuple[Call, CallSite]:
        """The call that is starting or returning, and the site of the one that passes values."""
        call = self._stack[-1]
        owner = call if returning else self._stack[-2] if len(self._stack) > 1 else self.root
        return call, CallSite(owner, "", None, False, self.steps)

    def site_of(self, error: BaseException) -> CallSite:
        if self._raised is not None and self._raised[0] is error:
            call = self._raised[1]
            if self._last is None or self._last.call is not call:
                return CallSite(call, "", None, False, self.steps)
        return self._last or CallSite(self.root, "", None, False, self.steps)
