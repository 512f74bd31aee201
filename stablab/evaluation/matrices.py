"""What a formula's linear algebra means for the verdict.

LAPACK promises the exact result for a matrix that is off by rounding beside its norm. Where that
matrix is an argument, this is the problem's conditioning, and no fault. Where the function made it
first, as the normal equations make AᵀA, it gets no such allowance.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from stablab.evaluation import allowances
from stablab.formats import FLOAT32, FLOAT64, Array, Format, format_of
from stablab.graph import fourier
from stablab.graph.emulate import emulate
from stablab.graph.linalg import LARGEST_EXPONENT
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import Form, Trait
from stablab.graph.structure import groups
from stablab.tracing.adapter import Trace
from stablab.truth.ladder import Batch, batch_size

# Steps through which an argument is still the matrix: it is moved, scaled, shifted or symmetrised.
_DIRECT = {"cast", "detach", "given", "where", "neg", "add", "sub", "mul", "div"}


class Matrices:
    """The solves and factorisations of one trace."""

    def __init__(self, trace: Trace, steps: list[Node]) -> None:
        self._trace, self._steps = trace, steps

    @classmethod
    def of(cls, trace: Trace) -> "Matrices | None":
        return cls(trace, steps) if (steps := _steps(trace.outputs)) else None

    @cached_property
    def sources(self) -> list[str]:
        """The arguments of two axes or more from which their matrices are made."""
        inputs = (x for x in toposort([step.args[0] for step in self._steps]) if x.op == "input")
        return [x.params["name"] for x in inputs if x.is_float and x.ndim >= 2]

    @cached_property
    def moved_by_norm(self) -> set[str]:
        """The arguments that are such matrices. Cholesky's and triangular steps ignore scaling."""
        steps = (x for x in self._steps if x.op != "cholesky" and not x.params.get("triangle"))
        return {name for step in steps for name in _direct(step.args[0])[0]}

    def groups(self, of_gradients: bool) -> list[Array | None]:
        """Labels of the elements that share a norm, for each array that such a step feeds."""
        trace = self._trace
        floats = {name: x for name, x in trace.inputs.items() if x.is_float}
        scalars = [name for name, x in trace.inputs.items() if x.size == 1]
        after = [y for y in trace.outputs if _steps([y])]
        inputs, outputs = groups(trace.inputs, after, ignoring=scalars)
        labels = dict(zip(after, outputs, strict=True))
        if of_gradients:
            labels = {x: inputs[x.params["name"]] for x in toposort(after) if x.op == "input"}
        found = (labels.get(x) for x in (floats.values() if of_gradients else trace.outputs))
        return [None if x is None else x.ravel() for x in found]

    def are_ill_posed(self, batch: Batch, fmt: Format, drawn: Collection[str]) -> Array:
        """The points at which rounding a drawn matrix decides what kind of answer there is."""
        found = np.zeros(batch_size(batch), bool)
        for step in self._limited:
            operand = step.args[0]
            if any(x.op == "input" and x.params["name"] in drawn for x in toposort([operand])):
                a = emulate([operand], batch)[0].astype(float)
                eps = max((format_of(step.dtype) or FLOAT64).eps, min(fmt.eps, FLOAT32.eps))
                found |= _is_ill_posed(step, a, eps).reshape(len(found), -1).any(axis=1)
        return found

    @cached_property
    def _limited(self) -> list[Node]:
        """One output of each step that has no answer for some arguments."""
        inverted = set(toposort(x for x in self._steps if Trait.INVERTS in x.traits))
        steps = (
            x
            for x in self._steps
            if x.op == "expm" or (_direct(x.args[0])[1] and (x.op == "pinv" or x in inverted))
        )
        return [*{(x.op, x.args[0]): x for x in steps}.values()]


def transformed(trace: Trace) -> set[str]:
    """The arguments that are signals. A Fourier transform makes the same promise as LAPACK."""
    return {name for x in fourier.signals(trace.outputs) for name in _direct(x)[0]}


def _steps(outputs: Sequence[Node]) -> list[Node]:
    return [x for x in toposort(outputs) if Trait.NORMWISE in x.traits]


def _direct(operand: Node) -> tuple[set[str], bool]:
    """The arguments that reach a node directly, and whether nothing else does."""
    nodes = toposort([operand], stop=lambda x: x.form is not Form.MOVE and x.op not in _DIRECT)
    ends = {operand, *(arg for x in nodes for arg in x.args)}.difference(nodes)
    others = toposort(x for x in ends if x.op != "input")
    names = {x.params["name"] for x in ends if x.op == "input" and x.is_float}
    return names, not any(x.op == "input" for x in others)


def _is_ill_posed(step: Node, a: Array, eps: float) -> Array:
    with np.errstate(all="ignore"):
        largest = np.abs(a).max(axis=(-2, -1), keepdims=True)
        if step.op == "expm":
            return largest > LARGEST_EXPONENT
        if step.op == "cholesky":
            roots = np.sqrt(np.abs(np.diagonal(a, 0, -2, -1)))
            a = a / roots[..., None] / roots[..., None, :]
        else:
            a = a / largest
        sizes = np.linalg.svd(np.nan_to_num(a, posinf=0, neginf=0), compute_uv=False)
        if step.op == "pinv":
            cutoff = step.params["rtol"] * sizes[..., :1], step.params["atol"] / largest[..., 0]
            return allowances.may_be_cut_off(sizes, np.fmax(*cutoff), eps)
    return allowances.is_singular(sizes, eps) & np.isfinite(largest[..., 0, 0])
