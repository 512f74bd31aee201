"""The true derivative, for a `torch.autograd.grad` that would run a hand-written backward.

Any other gradient inside a function is traced as the steps that autograd takes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stablab.graph import build as b
from stablab.graph.formulas import any_of
from stablab.graph.gradients import EXACT, differentiate
from stablab.graph.node import Node, toposort
from stablab.tracing.conventions import only_where, tie_in
from stablab.tracing.torch.recording import TorchRecorder
from stablab.tracing.torch.tensors import is_plain, tensors_in


def grad(
    recording: TorchRecorder, func: Callable[..., Any], outputs: Any, inputs: Any, **options: Any
) -> Any:
    results, wrt = tensors_in(outputs), [recording.marks.get(id(x)) for x in tensors_in(inputs)]
    marks = [*filter(None, wrt)]
    if not wrt or marks != wrt or options["is_grads_batched"] or not all(map(is_plain, results)):
        return func(outputs, inputs, **options)
    with recording.state(paused=True):
        nodes = recording.nodes(results)
    steps = [x for x in toposort(nodes, stop=set(marks).__contains__) if x in recording.custom]
    if recording.as_written or not steps:
        return func(outputs, inputs, **options)
    returned = func(outputs, inputs, **options)  # recorded, since a later pass may read its steps
    with recording.state(paused=True), torch.set_grad_enabled(options["create_graph"]):
        given = recording.nodes(options["grad_outputs"])
        seeds = given if isinstance(given, list) else [given] * len(nodes)
        found = _at_marks(
            nodes, [g or b.number(1, y) for g, y in zip(seeds, nodes, strict=True)], marks
        )
        found = _unless_tied(found, [x for x in steps if recording.admit(x)])
        copies = tuple(g.clone() if isinstance(g, Tensor) else g for g in returned)
        for tensor, node in zip(copies, found, strict=True):
            recording.store(tensor, node)
    recording.custom.update(found)
    recording.has_custom_rule = True
    return copies


def _unless_tied(gradients: list[Node], steps: Sequence[Node]) -> list[Node]:
    """No value at a tie, where the steps of a smooth function need not give its derivative."""
    if not (ties := [b.flatten(tie) for step in steps if (tie := tie_in(step)) is not None]):
        return gradients
    is_clear = ~any_of(b.concatenate(ties), 0)
    return [g * only_where(is_clear, b.number(1, g)) for g in gradients]


def _at_marks(outputs: Sequence[Node], seeds: Sequence[Node], marks: Sequence[Node]) -> list[Node]:
    """The cotangents that reach these casts, which unlike inputs have operands of their own."""
    reached: dict[Node, Node] = {}
    differentiate(outputs, seeds, marks, EXACT | {"cast": lambda g, y, x: reached.setdefault(y, g)})
    return [reached.get(x) or b.number(0, x) for x in marks]
