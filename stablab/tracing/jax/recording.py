"""Making the jaxpr, with what a plain one forgets.

With `jit` off, every library function runs as Python and loops unroll. A profile hook sees those
that have a definition return, and adds a `means` equation: "that result is this formula of these
operands". It also sees Python floats before JAX rounds them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jax._src.lax import lax
from jax._src.numpy.indexing import NDIndexer
from jax._src.numpy.util import promote_args_inexact
from jax.extend.core import Literal

from stablab.formats import FLOAT8, Array, format_of
from stablab.tracing.jax import derivatives
from stablab.tracing.jax.complex import part_dtype
from stablab.tracing.jax.definitions import APPROXIMATIONS, COMPLEX_READERS, IRRATIONALS, READERS
from stablab.tracing.jax.meaning import Meaning, means_p, unrounded_p
from stablab.tracing.jax.origins import Site, code_of, locate
from stablab.tracing.jax.running import outputs_of
from stablab.tracing.refusal import untraceable
from stablab.tracing.source import current_origin, is_users, profiling

MAX_QUESTIONS = 100

_CONVERT, _CONSTANT = code_of(lax._convert_element_type), code_of(lax._const)
_SCAN, _UNIQUE = code_of(jax.lax.scan), code_of(jnp.unique)
_WATCHED = {id(code) for code in (*READERS, *APPROXIMATIONS, _CONVERT, _CONSTANT, _SCAN, _UNIQUE)}
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_CACHE_KEY = jax.make_user_context()  # keeps our jaxprs apart from those that really run


@dataclass
class Jaxpr:
    """The jaxpr returns the questions that Python asked, then the function's outputs."""

    jaxpr: Any = None
    answers: list[Array] = field(default_factory=list)
    stopped: bool = False  # at a question with no answer yet, which is then the only output
    calls: dict[FrameType, list[Any]] = field(default_factory=dict)  # watched, and now running
    irrationals: dict[int, tuple[Any, float]] = field(default_factory=dict)  # by the array's id
    complex_outputs: frozenset[int] = frozenset()


class _Unanswered(BaseException):  # passes through the user's `except Exception`
    pass


def record(
    function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
) -> Jaxpr:
    # With `jit` off, Python numbers reach a jitted function as they are, and have no `.dtype`;
    # and a scan's first carry, if it is one, is not promoted to the type of the later ones.
    try:
        with suppress(AttributeError, TypeError), jax.disable_jit():
            return _record(function, arguments, answers)
    except ValueError as error:
        if "disable_jit" not in str(error):  # which a scan of no steps refuses
            raise
    return _record(function, arguments, answers)


def _record(
    function: Callable[..., Any], arguments: Mapping[str, Array], answers: Sequence[Array]
) -> Jaxpr:
    recording = Jaxpr()
    questions: list[Any] = []

    def ask(tracer: Any) -> Array:
        if len(questions) == MAX_QUESTIONS:
            raise untraceable(f"over {MAX_QUESTIONS} branches on values", current_origin())
        questions.append(tracer.astype(bool))
        if len(questions) > len(answers):
            raise _Unanswered
        answer = np.asarray(answers[len(questions) - 1], bool).reshape(tracer.shape)
        recording.answers.append(answer)
        return answer

    def body(*tracers: Any) -> list[Any]:
        try:
            with _answering(tracers[0]._trace, ask, recording), profiling(_watcher(recording)):
                returned = function(*tracers)
        except _Unanswered:
            recording.stopped = True
            return questions
        outputs, recording.complex_outputs = outputs_of(returned)
        return [*questions, *outputs]

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments.values()]
    try:
        with _CACHE_KEY(object()):
            recording.jaxpr = jax.make_jaxpr(body)(*shapes)
    except _NEEDS_VALUES as error:
        _, origin = locate(_frames_of(error))
        what = f"a conversion to a Python or NumPy value ({type(error).__name__})"
        raise untraceable(what, origin) from None
    return recording


def _frames_of(error: BaseException) -> Site:
    frames, step = [], error.__traceback__
    while step is not None:
        frames.append((step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    return tuple(frames[::-1])


@contextmanager
def _answering(trace: Any, ask: Callable[[Any], Array], recording: Jaxpr) -> Iterator[None]:
    """Let `ask` decide the `if`s and boolean masks of this trace, as values would eagerly."""
    refuse, parse = DynamicJaxprTracer.__bool__, NDIndexer.from_raw_indices

    def ours(x: Any) -> bool:
        return isinstance(x, DynamicJaxprTracer) and x._trace is trace

    def decide(tracer: Any) -> bool:
        # A loop inside a function that has a definition is no part of the formula.
        asked = ours(tracer) and tracer.size == 1 and not recording.calls
        return bool(ask(tracer)) if asked else refuse(tracer)

    def parse_masks(indices: Any, *args: Any, **options: Any) -> Any:
        known = jax.tree.map(lambda x: ask(x) if ours(x) and x.dtype == bool else x, indices)
        return parse(known, *args, **options)

    with (
        patch.object(DynamicJaxprTracer, "__bool__", decide),
        patch.object(NDIndexer, "from_raw_indices", staticmethod(parse_masks)),
    ):
        yield


def _watcher(recording: Jaxpr) -> Callable[[FrameType, str, Any], None]:
    calls = recording.calls

    def hook(frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if id(code) not in _WATCHED:
            return
        if code is _SCAN:
            if event == "call":  # unrolled, it would hand its body Python numbers, not arrays
                frame.f_locals["init"] = jax.tree.map(lax.asarray, frame.f_locals["init"])
        elif code is _UNIQUE:
            if event == "call" and frame.f_locals["size"] is None:
                frame.f_locals["size"] = _count_unique(frame.f_locals)
        elif event == "call":
            if code in APPROXIMATIONS:
                raise untraceable(APPROXIMATIONS[code], current_origin())
            names = code.co_varnames[
                : code.co_argcount + code.co_kwonlyargcount * (code in READERS)
            ]
            calls[frame] = [frame.f_locals[name] for name in names]
        elif event == "return":
            args = calls.pop(frame)
            if code is _CONSTANT:
                if isinstance(args[1], float) and args[1] in IRRATIONALS:
                    recording.irrationals[id(result)] = result, args[1]
            elif isinstance(result, tuple) and code in READERS:
                if meaning := _read(code, args):
                    for place, part in enumerate(result):
                        _note_meaning(part, _one_of(meaning, place))
            elif not isinstance(result, jax.core.Tracer):
                return
            elif code is _CONVERT and _is_statistics_constant(frame, args[0]):
                means_p.bind(result, result, formula=IRRATIONALS[args[0]], exact=True)
            elif code is _CONVERT:
                _note_conversion(result, args[0])
            elif meaning := _read(code, args):
                _note_meaning(result, meaning)

    return hook


def _count_unique(given: Mapping[str, Any]) -> int | None:
    """The size of `jnp.unique`'s result, which depends on values, and so is asked as a mask is."""
    if not isinstance(x := given["ar"], jax.core.Tracer):
        return None
    axis, equal_nan = given["axis"], given["equal_nan"]
    most = x.size if axis is None else x.shape[axis]
    _, counts = jnp.unique(x, return_counts=True, axis=axis, equal_nan=equal_nan, size=most)
    return len(counts[counts > 0])


def _read(code: CodeType, args: Sequence[Any]) -> Meaning | None:
    meaning = READERS[code](*args)
    if not (meaning and any(map(jnp.iscomplexobj, meaning.operands))):
        return meaning
    if code not in COMPLEX_READERS and not meaning.steps_are_exact:
        raise untraceable(f"{code.co_name} of complex numbers", current_origin())
    return COMPLEX_READERS[code](*args) if code in COMPLEX_READERS else None


def _one_of(meaning: Meaning, place: int) -> Meaning:
    return replace(meaning, formula=lambda *nodes: meaning.formula(*nodes)[place])


def _is_statistics_constant(frame: FrameType, value: Any) -> bool:
    """Whether `value` is an irrational that a density wrote itself, not one of its arguments."""
    if not isinstance(value, float) or value not in IRRATIONALS:
        return False
    while (caller := frame.f_back) and not is_users(caller.f_code.co_filename):
        if caller.f_globals["__name__"].startswith("jax._src.scipy.stats."):
            return frame.f_code is not promote_args_inexact.__code__
        frame = caller
    return False


def _note_conversion(result: Any, source: Any) -> None:
    if isinstance(source, DynamicJaxprTracer):
        fixed = isinstance(source.val, Literal) and source is not result
    else:
        fixed = not isinstance(source, jax.core.Tracer | int)
    if not fixed or result.dtype.name in FLOAT8:  # whose rounding is part of the formula
        return
    if all(format_of(part_dtype(x.dtype)) for x in (result, jax.typeof(source))):
        unrounded_p.bind(result, source)


def _note_meaning(result: Any, meaning: Meaning) -> None:
    kind = result.dtype if format_of(part_dtype(result.dtype)) else None
    operands = [jnp.asarray(x) for x in meaning.operands]
    if kind is not None:
        operands = [lax._convert_element_type(x, kind) for x in operands]
        for converted, x in zip(operands, meaning.operands, strict=True):
            _note_conversion(converted, x)  # the hook does not see its own calls
    if meaning.is_elementwise and not meaning.steps_are_exact:
        # It may yet be differentiated. A hook cannot return another array, so this one is changed.
        exact = derivatives.formula_p.bind(*operands, formula=meaning.formula)
        if getattr(exact, "_trace", None) is result._trace and exact.shape == result.shape:
            for slot in type(result).__slots__:
                setattr(result, slot, getattr(exact, slot))
            return
    means_p.bind(result, *operands, formula=meaning.formula, exact=meaning.steps_are_exact)
