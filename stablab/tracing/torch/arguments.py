"""An ATen operation's arguments on their way to its rule: converted as the kernel converts them.

An argument that the rule does not take is refused by name, unless it cannot change the result.
"""

import inspect
import math
from functools import cache
from typing import Any

import numpy as np
import torch

from stablab.graph import build as b
from stablab.graph.complex import Complex
from stablab.graph.node import INT, Node, constant
from stablab.tracing.conventions import wrap_around
from stablab.tracing.refusal import Unsupported
from stablab.tracing.torch import aten
from stablab.tracing.torch.rules.common import Rule
from stablab.tracing.torch.tensors import NODE_DTYPES

# These choose an algorithm, or a shape or dtype that the recorder reads from the real result.
NO_EFFECT = {
    *("keepdim", "size", "dtype", "out_int32", "out_dtype", "half_to_float"),
    *("sparse", "sparse_grad", "check_errors", "compute_mode", "unroll_dim"),
    *("non_blocking", "generator"),
}
# An integer kernel truncates these before it uses them.
_IN_THE_RESULTS_DTYPE = {"alpha", "beta", "value", "threshold", "start", "end"}
_CONDITIONS = {"condition", "mask"}


def call(
    rule: Rule, func: Any, real: list[Any], given: dict[str, Any], output: torch.Tensor
) -> Any:
    """The rule's result. `real` holds the positional arguments, and `given` all, with nodes."""
    schema = {argument.name: argument for argument in func._schema.arguments}
    if output.is_complex() or any(isinstance(x, Complex) for x in given.values()):
        return _bound(rule, schema, len(real), given)
    given = {name: _converted(name, x, func, output) for name, x in given.items()}
    for name, tensor in zip(schema, real, strict=False):
        if isinstance(tensor, torch.Tensor) and _is_cast_first(name, func, given, output):
            given[name] = _cast(given[name], tensor.dtype, output.dtype)
    if aten.name_of(func) == "bitwise_not" and output.dtype == torch.uint8:
        return 255 - given["self"]  # rules see every integer as signed
    return _bound(rule, schema, len(real), given)


def _bound(rule: Rule, schema: dict[str, Any], by_position: int, given: dict[str, Any]) -> Any:
    count, keywords = _parameters(rule)
    positional = [given.pop(name) for name in list(given)[: min(by_position, count)]]
    for name in given.keys() - keywords - NO_EFFECT:
        if isinstance(given[name], Node | Complex) or given[name] != schema[name].default_value:
            raise Unsupported(f"with its argument `{name}`")
    return rule(*positional, **{name: x for name, x in given.items() if name in keywords})


@cache
def _parameters(rule: Rule) -> tuple[int, set[str]]:
    """How many arguments a rule takes by position, and which it takes by name."""
    parameters = inspect.signature(rule).parameters.values()
    count = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return 2**8 if takes_any else count, names


def _converted(name: str, x: Any, func: Any, output: torch.Tensor) -> Any:
    dtype = NODE_DTYPES[output.dtype]
    if dtype == INT and name in _IN_THE_RESULTS_DTYPE:
        if isinstance(x, Node):
            return b.cast(x, INT)
        return math.trunc(x) if isinstance(x, float) and math.isfinite(x) else x
    promoted = torch.Tag.pointwise in func.tags and output.is_floating_point()
    if not promoted or name in _CONDITIONS or not isinstance(x, Node) or x.dtype == dtype:
        return x
    return constant(x.params["value"], dtype) if x.op == "const" else b.cast(x, dtype)


def _is_cast_first(name: str, func: Any, given: dict[str, Any], output: torch.Tensor) -> bool:
    """`x.sum(dtype=d)` is `x.to(d).sum()`, and so is a sum into an `out` of integers."""
    if aten.name_of(func) == "copy":
        return name == "src"
    has_dtype = any(argument.name == "dtype" for argument in func._schema.arguments)
    to_integers = not output.is_floating_point()
    return name == "self" and has_dtype and (given.get("dtype") is not None or to_integers)


def _cast(x: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if x.dtype == INT == NODE_DTYPES[target]:
        return wrap_around(x, *(np.dtype(str(d).removeprefix("torch.")) for d in (source, target)))
    return (
        x if target.itemsize == 1 and target.is_floating_point else b.cast(x, NODE_DTYPES[target])
    )
