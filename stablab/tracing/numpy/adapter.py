"""Calling and tracing a NumPy function."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stablab.errors import StablabError
from stablab.fenv import users_mode
from stablab.formats import BFLOAT16, Array, format_of
from stablab.graph.complex import Complex
from stablab.graph.gradients import AUTOGRAD
from stablab.graph.node import Node, argument
from stablab.tracing.adapter import Computed, Trace
from stablab.tracing.calling import USER_EXCEPTIONS, numeric, run_each
from stablab.tracing.loops import loops_limited
from stablab.tracing.numpy.patching import patched
from stablab.tracing.numpy.recording import NumpyRecorder
from stablab.tracing.numpy.tracer import ComplexTracer, Tracer
from stablab.tracing.numpy.values import combined, concrete, graph_dtype, lift, lift_complex


@contextmanager
def _quietly() -> Iterator[None]:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _shape_as_array(x: Any) -> tuple[int, ...] | None:
    """The shape of nested lists of scalars; None for anything else."""
    if not isinstance(x, list):
        return (
            () if isinstance(x, int | float | complex) or getattr(x, "shape", None) == () else None
        )
    shapes = {_shape_as_array(item) for item in x}
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(x), *inner)


def _outputs(returned: Any) -> list[Any]:
    if isinstance(returned, np.ndarray | np.generic):
        return [returned]
    if isinstance(returned, Mapping):
        returned = tuple(returned.values())
    if isinstance(returned, tuple | list) and not _shape_as_array(returned):
        return [leaf for item in returned for leaf in _outputs(item)]
    return [returned]


def _fresh(x: Any) -> Any:
    """A 0-d argument becomes a scalar, so that `total = x; total += term` leaves `x` alone."""
    return x.copy() if x.ndim else x[()]


def _gradients(returned: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    parts = returned if isinstance(returned, tuple) else (returned,)
    if len(parts) != len(shapes):
        raise StablabError(f"vjp returned {len(parts)} gradients for {len(shapes)} float arguments")
    gradients = {name: numeric(part).copy() for name, part in zip(shapes, parts, strict=True)}
    for name, gradient in gradients.items():
        if gradient.shape != shapes[name]:
            raise StablabError(
                f"vjp returned shape {gradient.shape} for {name}, which has shape {shapes[name]}"
            )
    return gradients


def _output(leaf: Any) -> Node | Complex:
    dtype = (value := numeric(concrete(leaf))).dtype
    return lift_complex(leaf, value.real.dtype) if dtype.kind == "c" else lift(leaf, dtype)


class NumpyAdapter:
    name = "numpy"
    has_autograd = False
    compiles_each_shape = False
    import_seconds = 0.0
    promotes = (BFLOAT16,)
    gradient_rules = (AUTOGRAD,)

    def prepare(self, function: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
        return function

    def cast(self, x: Any, dtype: DTypeLike) -> Any:
        return x.astype(dtype)

    def to_complex(self, x: Any) -> Any:
        if x.dtype not in (np.float32, np.float64):
            raise TypeError(f"NumPy has no complex type with parts in {x.dtype}")
        parts = (x[..., n].copy()[()] for n in (0, 1))
        return ComplexTracer(*parts) if isinstance(x, Tracer) else combined(*parts)

    def concrete(self, x: Any) -> Any:
        return np.asarray(x)

    def to_numpy(self, x: Any) -> Array:
        return np.array(x)

    def from_numpy(self, values: Array, trainable: bool = False) -> Any:
        return _fresh(values)

    def weights(self, function: Callable[..., Any]) -> dict[str, Array]:
        return {}  # nothing says which attributes are trained

    def with_weights(
        self, function: Callable[..., Any], weights: Mapping[str, Any]
    ) -> Callable[..., Any]:
        return function

    @users_mode()
    @loops_limited()
    def run(
        self,
        function: Callable[..., Any],
        batch: Mapping[str, Array],
        cotangents: Sequence[Array] | None = None,
    ) -> Computed:
        """Gradients come from `function.vjp(cotangent, *arguments)`, if there is one."""
        columns = list(batch.values())
        vjp = getattr(function, "vjp", None)
        shapes = {name: x.shape[1:] for name, x in batch.items() if format_of(x.dtype)}

        def call(point: int) -> tuple[list[Array], dict[str, Array]]:
            returned = function(*[_fresh(x[point]) for x in columns])
            # Copied, because the function may return the same buffer each time.
            values = [numeric(leaf).copy() for leaf in _outputs(returned)]
            if vjp is None or cotangents is None:
                return values, {}
            seeds = tuple(_fresh(g[point]) for g in cotangents)
            arguments = [_fresh(x[point]) for x in columns]
            return values, _gradients(
                vjp(seeds[0] if len(seeds) == 1 else seeds, *arguments), shapes
            )

        with _quietly():
            return run_each(call, len(columns[0]) if columns else 1)

    def run_plainly(self, function: Callable[..., Any], batch: Mapping[str, Array]) -> Computed:
        return self.run(function, batch)

    @users_mode()
    def trace(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Array],
        answers: Sequence[Array] = (),
    ) -> Trace:
        state = NumpyRecorder(answers)
        values = {name: np.asarray(x) for name, x in arguments.items()}
        inputs = {
            k: state.add_input(argument(k, x.shape, graph_dtype(x.dtype)))
            for k, x in values.items()
        }
        try:
            with _quietly(), patched(function, state) as traceable:
                returned = traceable(
                    *(Tracer(inputs[name], _fresh(x)) for name, x in values.items())
                )
                results = [_output(leaf) for leaf in _outputs(returned)]
                outputs = [y.pairs() if isinstance(y, Complex) else y for y in results]
                for node in outputs:
                    state.admit(node)
        except USER_EXCEPTIONS:
            state.check()
            raise
        places = frozenset(n for n, y in enumerate(results) if isinstance(y, Complex))
        return replace(state.finish(inputs, outputs), complex_outputs=places)
