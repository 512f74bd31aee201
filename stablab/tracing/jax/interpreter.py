"""From a recorded jaxpr to the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from stablab.errors import TraceError
from stablab.formats import FLOAT8, Array, format_of
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph.complex import Complex
from stablab.graph.emulate import emulate
from stablab.graph.node import BOOL, INT, Node, Origin, apply, argument, constant, stamp, toposort
from stablab.tracing.adapter import MAX_NODES, Condition, Trace
from stablab.tracing.jax import complex as complex_rules
from stablab.tracing.jax.complex import is_complex, part_dtype
from stablab.tracing.jax.constants import ConstantUse
from stablab.tracing.jax.definitions import IRRATIONALS
from stablab.tracing.jax.origins import Site, locate
from stablab.tracing.jax.recording import Jaxpr
from stablab.tracing.jax.rules import RULES, build, select
from stablab.tracing.refusal import Unsupported, untraceable

# Primitives that only call a jaxpr, and the parameter that holds it. A custom derivative is
# left behind: the truth is the derivative of the forward.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclass(frozen=True)
class _Bits:
    """A constant that a node cannot hold: a random key, or the bits drawn from one."""

    value: Any


# An error travels as a value, and is raised only if an output needs it.
Value = Node | Complex | _Bits | TraceError


class Interpreter:
    def __init__(self, recording: Jaxpr, recovered: Mapping[int, Array]) -> None:
        self.recording = recording
        self.recovered = recovered
        self.uses: list[ConstantUse] = []
        self.inputs: dict[str, Node] = {}
        self.steps = 0

    def results(self, arguments: Mapping[str, Array]) -> list[Value]:
        avals = self.recording.jaxpr.in_avals
        self.inputs = {
            name: argument(name, aval.shape, _kind(aval.dtype))
            for name, aval in zip(arguments, avals, strict=True)
        }
        results = self._call(self.recording.jaxpr, list(self.inputs.values()))
        return self._as_written(results, "return", (), None)

    def trace(self, arguments: Mapping[str, Array]) -> Trace:
        nodes = [_node(value) for value in self.results(arguments)]
        answers = self.recording.answers
        conditions = [Condition(*pair) for pair in zip(nodes, answers, strict=False)]
        outputs, places = nodes[len(answers) :], self.recording.complex_outputs
        for pairs in (outputs[n] for n in places):  # which were stacked outside the user's code
            stamp(pairs, next((x.origin for x in toposort([pairs])[::-1] if x.origin), None))
        return Trace(self.inputs, outputs, conditions, complex_outputs=places)

    def _call(self, closed: Any, operands: Sequence[Value], callers: Site = ()) -> list[Value]:
        """An inner jaxpr's tracebacks stop where it was called; `callers` are the rest."""
        jaxpr = getattr(closed, "jaxpr", closed)
        fixed = [self._constant(x, jax.typeof(x)) for x in getattr(closed, "consts", ())]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(map(id, variables), [*fixed, *operands], strict=True))

        def read(atom: Any) -> Value:
            if id(atom) not in values and isinstance(atom, Literal):
                return self._constant(atom.val, atom.aval)
            return values[id(atom)]

        for eqn in jaxpr.eqns:
            name, args = eqn.primitive.name, [read(atom) for atom in eqn.invars]
            if name == "unrounded":
                values[id(eqn.invars[0])] = _retyped(args[1], eqn.invars[0].aval.dtype)
            elif name == "means":
                (values[id(eqn.invars[0])],) = self._apply(eqn, args[1:], eqn.invars[:1], callers)
            else:
                results = self._apply(eqn, args, eqn.outvars, callers)
                values.update(zip(map(id, eqn.outvars), results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Value:
        kind = _kind(aval.dtype)
        if kind is None:
            return _Bits(value)
        if id(value) in self.recording.irrationals:
            value = IRRATIONALS[self.recording.irrationals[id(value)][1]](constant(0, kind))
        if is_complex(aval.dtype):
            return c.as_complex(value, dtype=kind)[0]
        return value if isinstance(value, Node) else constant(value, kind)

    def _as_written(
        self, args: Sequence[Value], primitive: str, site: Site, origin: Origin | None
    ) -> list[Value]:
        """The operands, with rounded constants put back as they were written."""

        def written(x: Any, *role: int) -> Any:
            if isinstance(x, Complex):
                parts = [written(part, *role, n) for n, part in enumerate(x.parts)]
                return x if tuple(parts) == x.parts else Complex(*parts)
            if not (isinstance(x, Node) and x.op == "const" and x.is_float):
                return x
            value = self.recovered.get(len(self.uses), x.params["value"])
            self.uses.append(ConstantUse(site, (primitive, *role), x, origin))
            return constant(value, x.dtype)

        return [written(x, position) for position, x in enumerate(args)]

    def _apply(
        self, eqn: Any, args: list[Value], targets: Sequence[Any], callers: Site
    ) -> list[Value]:
        name, avals = eqn.primitive.name, [target.aval for target in targets]
        if name == "convert_element_type" and _is_float_constant(args[0], avals[0].dtype):
            return [_retyped(args[0], avals[0].dtype)]
        traceback = eqn.source_info.traceback
        frames = (*zip(*traceback.raw_frames(), strict=True), *callers) if traceback else callers
        if name in _CALLS:
            return self._call(eqn.params[_CALLS[name]], args, frames)
        site, origin = locate(frames)
        self.steps += 1
        if self.steps > MAX_NODES:
            raise untraceable(f"over {MAX_NODES:,} operations", origin)
        if name == "cond":
            branches = [self._call(branch, args[1:], frames) for branch in eqn.params["branches"]]
            return [_choose(args[0], cases, origin) for cases in zip(*branches, strict=True)]
        args = self._as_written(args, name, site, origin)
        if failure := next((x for x in args if isinstance(x, TraceError)), None):
            return [failure] * len(avals)
        if name == "scan":
            return self._scan(args, avals, frames, origin, **eqn.params)
        try:
            if name == "custom_linear_solve":
                return self._linear_solve(args, frames, origin, **eqn.params)
            return self._build(eqn, args, avals, frames, origin)
        except TraceError as error:  # from a jaxpr that the rule called
            return [error] * len(avals)
        except Unsupported as reason:
            if avals and not eqn.effects and all(map(_is_whole_constant, args)):
                results = _evaluate(eqn, args)
                return [self._constant(y, aval) for y, aval in zip(results, avals, strict=True)]
            return [untraceable(reason.after(f"`{name}`"), origin)] * len(avals)

    def _scan(
        self, args: list[Value], avals: list[Any], frames: Site, origin: Origin | None, **loop: Any
    ) -> list[Value]:
        """Unrolled. It is met only where the function could not be recorded with `jit` off."""
        start, count = loop["num_consts"], loop["num_carry"]
        fixed, carry, stacked = args[:start], args[start : start + count], args[start + count :]
        rows = {}
        for i in range(loop["length"])[:: -1 if loop["reverse"] else 1]:
            row = [_moved(partial(b.index, key=i), [x], origin) for x in stacked]
            results = self._call(loop["jaxpr"], [*fixed, *carry, *row], frames)
            carry, rows[i] = results[:count], results[count:]
        if not rows:
            return [*carry, *(self._constant(np.zeros(x.shape), x) for x in avals[count:])]
        columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
        return [*carry, *(_moved(lambda *xs: b.stack(xs), column, origin) for column in columns)]

    def _linear_solve(
        self, args: list[Value], frames: Site, origin: Origin | None, **params: Any
    ) -> list[Value]:
        """Its `solve` gives the value. The gradient is that of the x for which `matvec(x)` is y."""
        jaxprs = params["jaxprs"]
        ends = pairwise([*accumulate(params["const_lengths"], initial=0), None])
        of_matvec, _, of_solve, _, right = (args[start:stop] for start, stop in ends)

        def detached(values: Sequence[Value]) -> list[Value]:
            return [_moved(partial(apply, "detach"), [x], origin) for x in values]

        of_solve = detached(of_solve)
        found = detached(self._call(jaxprs.solve, [*of_solve, *right], frames)[: len(right)])
        products = self._call(jaxprs.matvec, [*of_matvec, *found], frames)
        triples = zip(right, products, detached(products), strict=True)
        right = [_moved(lambda y, p, fixed: y - (p - fixed), triple, origin) for triple in triples]
        return self._call(jaxprs.solve, [*of_solve, *right], frames)

    def _build(
        self, eqn: Any, args: list[Any], avals: list[Any], frames: Site, origin: Origin | None
    ) -> list[Value]:
        kinds = [_kind(aval.dtype) for aval in avals]
        name, params = eqn.primitive.name, dict(eqn.params)
        types = [x.aval for x in eqn.invars]
        has_complex = any(is_complex(aval.dtype) for aval in (*types, *avals))
        if not (name in RULES or has_complex) or any(isinstance(x, _Bits) for x in args):
            raise Unsupported
        if any(kind is None for kind in kinds):
            raise Unsupported(f"to {avals[0].dtype}")
        if params.get("update_jaxpr") is not None:
            update = ClosedJaxpr(params["update_jaxpr"], params["update_consts"])
            params["update_jaxpr"] = lambda *nodes: _node(self._call(update, nodes, frames)[0])
        rule = complex_rules.build if has_complex else build
        built = rule(name, args, params, out=avals[0], types=types)
        is_fixed = all(map(_is_whole_constant, args))

        def fitted(x: Any, aval: Any) -> Node:
            x = b.broadcast_to(b.cast(x, _kind(aval.dtype)), aval.shape)
            # Folded, so that fixed indices are known to be fixed.
            return stamp(_folded(x, aval.dtype) if is_fixed else x, origin)

        return [
            c.partwise(fitted, *c.as_complex(x), y) if is_complex(y.dtype) else fitted(x, y)
            for x, y in zip(built, avals, strict=True)
        ]


def _kind(dtype: Any) -> Any:
    """The dtype of a node that holds such values, or their parts; None if none can."""
    if not isinstance(dtype := part_dtype(dtype), np.dtype):
        return None
    if dtype == BOOL or format_of(dtype):
        return dtype
    return INT if dtype.kind in "iu" and dtype != np.uint64 else None


def _node(value: Value, origin: Origin | None = None) -> Any:
    if isinstance(value, TraceError):
        raise value
    if isinstance(value, _Bits):
        raise untraceable("random bits or keys as values", origin)
    return value


def _moved(move: Callable[..., Node], values: Sequence[Value], origin: Origin | None) -> Value:
    """A rearrangement of real arrays, or of complex ones."""
    arrays = [_node(x, origin) for x in values]
    if any(isinstance(x, Complex) for x in arrays):
        return c.partwise(lambda *parts: stamp(move(*parts), origin), *arrays)
    return stamp(move(*arrays), origin)


def _is_float_constant(x: Value, dtype: Any) -> bool:
    """Whether converting `x` to `dtype` leaves it a constant, to be read as it was written."""
    if isinstance(x, Complex):
        return is_complex(dtype) and all(_is_float_constant(part, dtype) for part in x.parts)
    fmt = format_of(part_dtype(dtype)) if isinstance(dtype, np.dtype) else None
    return fmt is not None and fmt.name not in FLOAT8 and isinstance(x, Node) and x.op == "const"


def _is_whole_constant(x: Value) -> bool:
    return isinstance(x, _Bits) or (isinstance(x, Node) and x.op == "const" and not x.is_float)


def _folded(x: Node, dtype: Any) -> Node:
    return x if x.is_float else constant(emulate([x], {})[0][0].astype(dtype), x.dtype)


def _retyped(x: Value, dtype: Any) -> Value:
    if is_complex(dtype) and isinstance(x, Node | Complex):
        parts = x.parts if isinstance(x, Complex) else (x, constant(np.zeros(x.shape)))
        return Complex(*(_node(_retyped(part, part_dtype(dtype))) for part in parts))
    if not isinstance(x, Node):
        return x
    return constant(x.params["value"], dtype) if x.op == "const" else b.cast(x, dtype)


def _choose(index: Value, cases: Sequence[Value], origin: Origin | None) -> Value:
    if isinstance(index, Node) and index.op == "const":
        return cases[int(index.params["value"])]
    try:
        return _moved(select, [index, *cases], origin)
    except TraceError as error:
        return error


def _evaluate(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Let JAX work out an integer constant that has no rule, such as random bits."""
    operands = [
        x.value if isinstance(x, _Bits) else x.params["value"].astype(atom.aval.dtype)
        for x, atom in zip(args, eqn.invars, strict=True)
    ]
    results = eqn.primitive.bind(*operands, **eqn.params)
    return results if eqn.primitive.multiple_results else [results]
