"""Calling the real function on a batch, eagerly: adding `jit` would change its results.

An eager call costs about a millisecond, so batches go through `vmap`, which runs the same kernels
one after another. Sums may then add in another order, so for a function that has any, a batch of
one is a plain call: a replayed witness is exactly what the user gets.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.extend
import numpy as np
from jax._src.interpreters import batching
from jax._src.interpreters.batching import BatchTracer

from stablab.errors import StablabError
from stablab.formats import Array, convert, format_of
from stablab.tracing.adapter import Computed
from stablab.tracing.calling import USER_EXCEPTIONS, AlwaysRaises, leaves, numeric, run_each

# XLA compiles each primitive again for each shape, so every batch is cut or padded to one size.
CHUNK_POINTS = 4096
CHUNK_ELEMENTS = 2**18
MAX_PATHS = 64  # through Python `if`s, in a chunk; beyond that, calling each point is cheaper
_COMBINING = ("reduce", "dot", "cum", "conv_", "scatter", "scan", "while", "cond")

Call = Callable[[list[Any], list[Any]], tuple[list[Any], dict[str, Any]]]


def outputs_of(returned: Any) -> tuple[list[Any], frozenset[int]]:
    """The arrays that a function returned, and the places of the complex ones, now pairs of parts.

    Dicts keep their own order, where JAX would sort.
    """
    found = [x for leaf in leaves(returned) for x in jax.tree.leaves(leaf) or [leaf]]
    found = [x if isinstance(x, jax.Array) else numeric(x) for x in found]
    places = frozenset(n for n, x in enumerate(found) if x.dtype.kind == "c")
    for n in places:
        found[n] = jax.numpy.stack([found[n].real, found[n].imag], -1)
    return found, places


def run(
    function: Callable[..., Any], batch: Mapping[str, Array], cotangents: Sequence[Array] | None
) -> Computed:
    complex_outputs: set[int] = set()

    def with_real_outputs(*arguments: Any) -> list[Any]:
        outputs, places = outputs_of(function(*arguments))
        complex_outputs.update(places)
        return outputs

    computed = _run_real(with_real_outputs, batch, cotangents)
    return replace(computed, complex_outputs=frozenset(complex_outputs))


def run_plainly(function: Callable[..., Any], batch: Mapping[str, Array]) -> Computed:
    return _run_each(
        lambda arguments, _: (outputs_of(function(*arguments))[0], {}), [*batch.values()], []
    )


def _run_real(
    function: Callable[..., Any], batch: Mapping[str, Array], cotangents: Sequence[Array] | None
) -> Computed:
    arrays, weights = list(batch.values()), list(cotangents or ())

    def values(arguments: list[Any], _: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        return function(*arguments), {}

    # Where the bits are the same, one point reuses the kernels that the sweep compiled.
    mapped = len(arrays[0]) > 1 or _is_pointwise(function, arrays)
    mapped = mapped and not _convolves(function, arrays)
    if cotangents is None:
        return _run(values, arrays, [], mapped)
    with_gradients = partial(_differentiate, function, list(batch))
    with suppress(*USER_EXCEPTIONS):
        return (_run_mapped if mapped else _run_each)(with_gradients, arrays, weights)
    # Gradients may fail where values do not: a callback, `np.asarray`, a while loop.
    plain = _run(values, arrays, [], mapped)
    sound = next(i for i in range(len(arrays[0])) if i not in plain.raised)
    try:
        _run_each(with_gradients, *([x[sound, None] for x in xs] for xs in (arrays, weights)))
    except AlwaysRaises:
        return plain
    return _run_each(with_gradients, arrays, weights)


def _differentiate(
    function: Callable[..., Any], names: list[str], arguments: list[Any], cotangents: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    given = dict(zip(names, arguments, strict=True))

    def of_floats(floats: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        outputs = function(*(given | floats).values())
        return [y for y in outputs if format_of(y.dtype)], outputs

    floats = {name: x for name, x in given.items() if format_of(x.dtype)}
    varying, pull_back, outputs = jax.vjp(of_floats, floats, has_aux=True)
    weights = [w for w, y in zip(cotangents, outputs, strict=True) if format_of(y.dtype)]
    fitted = [
        jax.numpy.broadcast_to(w.astype(y.dtype), y.shape)
        for w, y in zip(weights, varying, strict=True)
    ]
    return outputs, pull_back(fitted)[0]


def _is_pointwise(function: Callable[..., Any], arrays: list[Array]) -> bool:
    """Whether neither the function nor its gradient combines elements of different places."""
    shape = arrays[0].shape[1:]

    def keeps_places(jaxpr: Any) -> bool:
        return all(map(keeps_places, jax.extend.core.subjaxprs(jaxpr))) and all(
            not eqn.primitive.name.startswith(_COMBINING)
            and all(y.aval.shape in (shape, ()) for y in eqn.outvars)
            for eqn in jaxpr.eqns
        )

    if any(x.shape[1:] != shape for x in arrays):
        return False
    with suppress(*USER_EXCEPTIONS):
        types = [jax.ShapeDtypeStruct(shape, x.dtype) for x in arrays]
        return keeps_places(jax.make_jaxpr(function)(*types).jaxpr)
    return False


def _convolves(function: Callable[..., Any], arrays: list[Array]) -> bool:
    """Whether it convolves. Under `vmap`, one point's inf would turn the others' to NaN."""

    def has_one(jaxpr: Any) -> bool:
        own = any(eqn.primitive.name.startswith("conv_") for eqn in jaxpr.eqns)
        return own or any(map(has_one, jax.extend.core.subjaxprs(jaxpr)))

    with suppress(*USER_EXCEPTIONS):
        types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays]
        return has_one(jax.make_jaxpr(function)(*types).jaxpr)
    return False


def _run(call: Call, arrays: list[Array], weights: list[Array], mapped: bool) -> Computed:
    if mapped:
        with suppress(*USER_EXCEPTIONS):
            return _run_mapped(call, arrays, weights)
    return _run_each(call, arrays, weights)


def _on_device(arrays: list[Array], rows: Any) -> list[Any]:
    canonical = jax.dtypes.canonicalize_dtype
    return [jax.device_put(np.array(convert(x[rows], canonical(x.dtype)))) for x in arrays]


def _run_each(call: Call, arrays: list[Array], weights: list[Array]) -> Computed:
    def at(point: int) -> tuple[list[Array], dict[str, Array]]:
        outputs, gradients = call(_on_device(arrays, point), _on_device(weights, point))
        return [numeric(y) for y in outputs], {k: numeric(g) for k, g in gradients.items()}

    return run_each(at, len(arrays[0]))


def _run_mapped(call: Call, arrays: list[Array], weights: list[Array]) -> Computed:
    count = len(arrays[0])
    elements = max(sum(x[0].size for x in [*arrays, *weights]), 1)
    size = min(CHUNK_POINTS, max(CHUNK_ELEMENTS // elements, 1))
    places, pieces = [], []
    for start in range(0, count, size):
        waiting = np.arange(start, min(start + size, count))
        for _ in range(MAX_PATHS):
            rows = np.resize(waiting, size)
            piece, agree = _follow_first(call, _on_device(arrays, rows), _on_device(weights, rows))
            done = np.flatnonzero(agree[: len(waiting)])
            places.append(waiting[done])
            pieces.append(jax.tree.map(lambda y, done=done: numeric(y)[done], piece))
            waiting = np.delete(waiting, done)
            if not len(waiting):
                break
        else:
            raise StablabError("too many paths to batch")
    order = np.argsort(np.concatenate(places))
    return Computed(*jax.tree.map(lambda *parts: np.concatenate(parts)[order], *pieces))


def _follow_first(call: Call, arrays: list[Any], weights: list[Any]) -> tuple[Any, Array]:
    """Map `call`, taking each Python `if` as the first point does. Says which points agree."""
    agree = np.ones(len(arrays[0]), bool)
    refuse = jax.core.Tracer.__bool__

    def decide(tracer: Any) -> bool:
        inner = tracer
        while hasattr(inner, "primal"):
            inner = inner.primal
        mapped = isinstance(inner, BatchTracer) and not isinstance(inner.val, jax.core.Tracer)
        if not mapped or inner.size != 1:
            return refuse(tracer)
        answers = np.asarray(inner.val).astype(bool).ravel()
        agree[answers != answers[0]] = False
        return bool(answers[0])

    with patch.object(jax.core.Tracer, "__bool__", decide), _refusing_prints():
        return jax.vmap(call)(arrays, weights), agree


@contextmanager
def _refusing_prints() -> Iterator[None]:
    """Refuse `jax.debug.print`, which under `vmap` takes minutes to compile."""

    def refuse(*_: Any, **__: Any) -> Any:
        raise StablabError("a function that prints is called point by point")

    rules = getattr(batching, "fancy_primitive_batchers", {})
    originals = {key: rule for key, rule in rules.items() if key.name.startswith("debug_")}
    rules.update(dict.fromkeys(originals, refuse))
    try:
        yield
    finally:
        rules.update(originals)
