"""Running and tracing JAX functions on a device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from stablab.errors import StablabError
from stablab.fenv import users_mode
from stablab.formats import Array, convert, format_of
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD
from stablab.tracing.adapter import Computed, Trace
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.jax import running
from stablab.tracing.jax.compiling import reusing_programs
from stablab.tracing.jax.constants import ConstantUse, recover
from stablab.tracing.jax.derivatives import without_custom_rules
from stablab.tracing.jax.gradients import JAX_AUTOGRAD
from stablab.tracing.jax.interpreter import Interpreter
from stablab.tracing.jax.recording import Jaxpr, record
from stablab.tracing.loops import loops_limited


class JaxAdapter:
    name = "jax"
    has_autograd = True
    compiles_each_shape = True
    import_seconds = 4.0
    promotes = ()
    gradient_rules = (JAX_AUTOGRAD, AUTOGRAD)

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        if device != "cpu":  # looking starts JAX's threads, which a plain import should not do
            _device_named(device)

    def prepare(self, function: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
        """A module that is a pytree, as Equinox's and NNX's are, is cast to the format."""
        weights = self.weights(function)
        with jax.enable_x64(True):
            cast = {k: jax.numpy.asarray(convert(x, np.dtype(dtype))) for k, x in weights.items()}
        return self.with_weights(function, cast) if weights else function

    def cast(self, x: Any, dtype: DTypeLike) -> Any:
        return x.astype(dtype)

    def to_complex(self, x: Any) -> Any:
        return jax.lax.complex(x[..., 0], x[..., 1])

    def concrete(self, x: Any) -> Any:
        known = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
        return None if known is None else np.asarray(known)  # JAX's own steps would be traced

    def to_numpy(self, x: Any) -> Array:
        return np.array(x)

    def from_numpy(self, values: Array, trainable: bool = False) -> Any:
        return jax.numpy.asarray(values)

    def weights(self, function: Callable[..., Any]) -> dict[str, Array]:
        leaves = jax.tree.leaves_with_path(getattr(function, "__self__", function))
        floats = [(k, x) for k, x in leaves if isinstance(x, jax.Array) and format_of(x.dtype)]
        return {_weight_name(path): np.array(x) for path, x in floats}

    def with_weights(
        self, function: Callable[..., Any], weights: Mapping[str, Any]
    ) -> Callable[..., Any]:
        module = jax.tree.map_with_path(
            lambda path, x: weights.get(_weight_name(path), x),
            getattr(function, "__self__", function),
        )
        return getattr(module, function.__name__) if hasattr(function, "__self__") else module

    @users_mode()
    @loops_limited()
    def run(
        self,
        function: Callable[..., Any],
        batch: Mapping[str, Array],
        cotangents: Sequence[Array] | None = None,
    ) -> Computed:
        with self._session(batch), reusing_programs():
            return running.run(function, batch, cotangents)

    @users_mode()
    def run_plainly(self, function: Callable[..., Any], batch: Mapping[str, Array]) -> Computed:
        with self._session(batch), reusing_programs():
            return running.run_plainly(function, batch)

    @users_mode()
    def trace(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Array],
        answers: Sequence[Array] = (),
    ) -> Trace:
        replaced: list[Any] = []
        with self._session(arguments):
            with without_custom_rules(replaced.append):
                trace = _trace(function, arguments, answers)
            trace.has_custom_rule = bool(replaced)
            # With conditions, the hand-written rules would ask other questions than were answered.
            if replaced and not trace.conditions:
                with suppress(*USER_EXCEPTIONS):
                    written = _trace(function, arguments, ())
                    trace.as_written = None if written.conditions else written
            return trace

    @contextmanager
    def _session(self, arguments: Mapping[str, Array]) -> Iterator[None]:
        # Narrow formats keep the user's own setting. With x64 on, `x / np.sqrt(2)` and
        # `x + jnp.zeros(3)` would compute in float64, and hide the faults that the user meets.
        x64 = jax.enable_x64.value or _has_float64(arguments)
        with jax.enable_x64(x64), jax.default_device(_device_named(self.device)):
            yield


def _weight_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _device_named(name: str) -> Any:
    platform, _, position = name.partition(":")
    with suppress(RuntimeError):
        devices = jax.devices(platform) if platform else []
        if (position or "0").isdecimal() and int(position or 0) < len(devices):
            return devices[int(position or 0)]
    found = ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())
    raise StablabError(f"JAX has no device {name!r} here. It has: {found}.")


def _has_float64(arguments: Mapping[str, Array]) -> bool:
    return any(x.dtype == np.float64 for x in arguments.values())


def _trace(
    function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
) -> Trace:
    recording = _record_answering(function, arguments, answers)
    recovered = {}
    if not _has_float64(arguments):
        uses = _interpret(recording, arguments).uses
        recovered = recover(uses, _unrounded(function, arguments, recording.answers))
    return Interpreter(recording, recovered).trace(arguments)


def _interpret(recording: Jaxpr, arguments: Mapping[str, Array]) -> Interpreter:
    interpreter = Interpreter(recording, {})
    interpreter.results(arguments)
    return interpreter


def _record_answering(
    function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
) -> Jaxpr:
    """A jaxpr holds no values, so stop at each new question, work it out and start again."""
    point = {name: np.asarray(x)[None] for name, x in arguments.items()}
    while (recording := record(function, arguments, answers)).stopped:
        question = Interpreter(recording, {}).trace(arguments).outputs
        answers = [*recording.answers, emulate(question, point)[0][0]]
    return recording


def _unrounded(
    function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
) -> list[ConstantUse]:
    """The constants of the same path in float64; or, if it refuses that, with only x64 on."""
    wide = {k: x.astype(np.float64) if format_of(x.dtype) else x for k, x in arguments.items()}
    with jax.enable_x64(True):
        for attempt in (wide, arguments):
            with suppress(*USER_EXCEPTIONS):
                return _interpret(_record_answering(function, attempt, answers), attempt).uses
    return []
