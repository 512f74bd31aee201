"""A traced array's state: a node beside the concrete value, kept in step through views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from stablab.formats import FORMATS, Array, format_of
from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import rounding
from stablab.graph.complex import Complex
from stablab.graph.indexing import pick
from stablab.graph.node import BOOL, INT, REAL, Node, constant
from stablab.tracing.conventions import wrap_around
from stablab.tracing.numpy.recording import recording
from stablab.tracing.recorder import MOST_OBSERVED
from stablab.tracing.refusal import Unsupported

PYTHON_NUMBERS = (bool, int, float, complex)
# Set while NumPy takes the dtype of many results from the first, so that 0 and 0.0 differ.
TYPE_MATTERS: ContextVar[bool] = ContextVar("type matters", default=False)


@dataclass
class View:
    """An array whose memory belongs to `root`."""

    root: Traced
    seen: Node  # the root's node when the view's own was built
    locate: Callable[[], Array]  # flat positions in the root; a traced index makes it a condition
    found: Array | None = None

    @property
    def positions(self) -> Array:
        if self.found is None:
            self.found = self.locate()
        return self.found


@dataclass
class Selection:
    """`full[mask]`, not yet taken: its length would be a condition. The mask has full's rank."""

    full: Traced
    mask: Traced
    rank: int  # of the mask as the user wrote it


class Traced:
    """The value is an array, a NumPy scalar, or a Python number such as `math.exp` returns."""

    concrete_type: ClassVar[type[Traced]]  # the subclass that has NumPy's interface

    def __init__(self, node: Node, value: Any, selection: Selection | None = None) -> None:
        self._node, self._value, self.selection = node, value, selection
        self.view_of: View | None = None

    @property
    def node(self) -> Node:
        self._select()
        view = self.view_of
        if view and view.seen is not view.root._node:
            view.seen = view.root._node
            self._node = pick(view.seen, view.positions)
        return self._node

    @property
    def value(self) -> Any:
        self._select()
        return self._value

    @property
    def kind(self) -> np.dtype[Any]:
        return np.asarray(self._value).dtype

    @property
    def varies(self) -> bool:
        return self.selection is not None or recording().admit(self.node)

    def _select(self) -> None:
        if chosen := self.selection:
            self.selection = None
            mask = known(chosen.mask)
            mask = mask.reshape(mask.shape[: chosen.rank])
            self._node, self._value = b.index(chosen.full.node, mask), chosen.full.value[mask]

    def overwrite(self, node: Node) -> None:
        """Follow a write that has been made to the concrete value."""
        if view := self.view_of:
            root = view.root
            flat = b.assign(b.flatten(root._node), view.positions, node)
            root.overwrite(b.reshape(flat, root._node.shape))
        else:
            self._node = _observe(node, self._value)

    def share(self, source: Traced, move: Callable[[Array], Array]) -> None:
        """Become a view of `source`, if that is what NumPy made."""
        if isinstance(self._value, np.ndarray) and np.may_share_memory(self._value, source.value):
            outer, shape = source.view_of, source.node.shape
            root = outer.root if outer else source

            def locate() -> Array:
                return move(outer.positions if outer else numbered(shape))

            self.view_of = View(root, root._node, locate)
            if outer and outer.found is not None:
                self.view_of.found = locate()  # now, or a long chain of views would recurse


class NotReal(Unsupported):
    """A rule for real numbers met complex ones."""

    def __init__(self) -> None:
        super().__init__("with complex numbers")


class TracedComplex(Traced):
    """A complex array, as two traced real ones. Each part keeps its own views and selection."""

    concrete_type: ClassVar[type[TracedComplex]]

    def __init__(self, real: Traced, imag: Traced) -> None:
        self.parts, self.view_of = (real, imag), None

    @property
    def _value(self) -> Any:
        return combined(*(part._value for part in self.parts))

    @property
    def value(self) -> Any:
        """A new array each time, so a write to it is lost."""
        return combined(*(part.value for part in self.parts))

    @property
    def node(self) -> Node:
        raise NotReal

    @property
    def varies(self) -> bool:
        return any(part.varies for part in self.parts)

    @property
    def selection(self) -> Selection | None:
        real, imag = (part.selection for part in self.parts)
        return real and imag and replace(real, full=type(self)(real.full, imag.full))

    @selection.setter
    def selection(self, chosen: Any) -> None:
        for part, full in zip(self.parts, chosen.full.parts, strict=True):
            part.selection = replace(chosen, full=full)


def combined(real: Any, imag: Any) -> Any:
    if type(real) is float:
        return complex(real, imag)
    value = np.empty_like(real, np.result_type(real, 1j))
    value.real, value.imag = real, imag
    return value if isinstance(real, np.ndarray) else value[()]


def numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def graph_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    kind = np.dtype(dtype)
    if kind.kind in "iu":
        return INT
    if kind in (np.complex64, np.complex128):
        raise NotReal
    if kind != BOOL and not format_of(kind):
        raise Unsupported(f"with {kind} values")
    return kind


def dtype_of(value: Any) -> np.dtype[Any]:
    """The dtype that a node with this concrete value has."""
    return INT if type(value) is int else graph_dtype(np.asarray(value).dtype)


def part_dtype(value: Any) -> np.dtype[Any]:
    """As `dtype_of`; but for a complex value, the dtype of each part."""
    return dtype_of(np.real(value))


def _observe(node: Node, value: Any) -> Node:
    state = recording()
    state.admit(node)
    if (
        node.args
        and node.size <= MOST_OBSERVED
        and not (type(value) is int and abs(value) >= 2**63)
    ):
        state.observed[node] = np.array(value)
    return node


def wrap(built: Any, value: Any) -> Any:
    """Pair what a rule built with what NumPy returned, in NumPy's dtype."""
    if isinstance(value, tuple | list):
        parts = (wrap(*pair) for pair in zip(built, value, strict=True))
        return getattr(value, "_make", type(value))(parts)  # a named tuple is made in its own way
    if isinstance(built, Complex):
        parts = (x.copy() if isinstance(x, np.ndarray) else x for x in (value.real, value.imag))
        return TracedComplex.concrete_type(*map(wrap, built.parts, parts))
    node, dtype = lift(built), dtype_of(value)
    if dtype == INT and node.is_float:  # whole already: truncating could only leave it undecided
        node = Node("cast", (node,), node.shape, INT)
    node = b.broadcast_to(b.cast(node, dtype), np.shape(value))
    if dtype == INT and not recording().admit(node):  # as computed, wrapping round and all
        node = lift(value)
    if node in recording().observed:  # an operand, passed through
        return Traced.concrete_type(node, value)
    return Traced.concrete_type(_observe(node, value), value)


def tracers(x: Any) -> Iterator[Traced]:
    if isinstance(x, Traced):
        yield x
    elif isinstance(x, list | tuple):
        for item in x:
            yield from tracers(item)
    elif isinstance(x, dict):
        yield from tracers(list(x.values()))


def has_tracers(x: Any) -> bool:
    return next(tracers(x), None) is not None


def each(convert: Callable[[Traced], Any], x: Any) -> Any:
    if isinstance(x, Traced):
        return convert(x)
    if isinstance(x, list):
        return [each(convert, item) for item in x]
    if isinstance(x, tuple):
        return tuple(each(convert, item) for item in x)
    if isinstance(x, dict):
        return {key: each(convert, item) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*each(convert, (x.start, x.stop, x.step)))
    return x


def concrete(x: Any) -> Any:
    """The values inside, for the real call beside a rule. They must not reach the graph."""
    return each(lambda traced: traced.value, x)


def known(x: Any, use: str = "a float where a fixed number is needed") -> Any:
    """The values inside, safe to build on: each integer or boolean becomes a condition."""

    def settle(traced: Traced) -> Any:
        value, state = traced.value, recording()
        if not (traced.varies and np.size(value)):
            return value
        if isinstance(traced, TracedComplex) or traced.node.is_float:
            state.refuse(use)
        answer = state.questions.ask(traced.node, np.asarray(value))
        if type(value) in PYTHON_NUMBERS:
            return answer.item()
        return answer if isinstance(value, np.ndarray) else answer[()]

    return each(settle, x)


def lift(x: Any, dtype: DTypeLike | None = None) -> Node:
    """Anything array-like as a node. A constant keeps its full value, whatever the dtype."""
    kind = None if dtype is None else graph_dtype(dtype)
    if isinstance(x, Traced):
        node = x.node
        if dtype is not None and kind == node.dtype == INT and type(x.value) is not int:
            node = wrap_around(node, x.kind, np.dtype(dtype))
    elif isinstance(x, Node):
        node = x
    elif has_tracers(x):
        kind = dtype_of(concrete(x)) if kind is None else kind
        node = b.stack([lift(item, kind if dtype is None else dtype) for item in x])
    elif type(x) is int and float(x) != x:
        node = constant(float(x)) + lift(x - int(float(x)), REAL)
    elif type(x) is int:
        node = constant(float(x), INT if kind is None else kind)
    elif isinstance(x, np.ma.MaskedArray):
        raise Unsupported("with a masked array")
    else:
        own = dtype_of(x)
        written = not isinstance(x, np.ndarray | np.generic) and kind and kind.name in FORMATS
        node = constant(x, kind if written else own)
    return node if kind is None else rounding.cast(node, kind)


def lift_complex(x: Any, dtype: DTypeLike) -> Complex:
    """Anything array-like as a complex array whose parts have this dtype."""
    if isinstance(x, TracedComplex):
        return Complex(*(part.node for part in x.parts)).cast(dtype)
    if has_tracers(x) and not isinstance(x, Traced):
        return c.partwise(b.stack, [lift_complex(item, dtype) for item in x])
    return c.as_complex(x if np.iscomplexobj(concrete(x)) else lift(x, dtype), dtype=dtype)[0]


def lift_any(x: Any) -> Node | Complex:
    try:
        return lift(x)
    except NotReal:
        return lift_complex(x, part_dtype(np.asarray(concrete(x))))


def fixed(value: Any) -> Any:
    """A plain array as a traced constant, so that traced values can be written into it."""
    return wrap(lift_any(value), value)


def pack(x: Any) -> Any:
    """Anything array-like, such as a list of traced values, as one traced array."""
    return x if isinstance(x, Traced) else wrap(lift_any(x), np.array(concrete(x)))


def first_of_many(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make the call whose dtype `np.vectorize` and `np.apply_along_axis` give to every result."""
    token = TYPE_MATTERS.set(True)
    try:
        return pack(function(*args, **kwargs))
    finally:
        TYPE_MATTERS.reset(token)


def snapshot(x: Traced) -> Any:
    """`x` as it is now, out of reach of later writes."""
    return Traced.concrete_type(x.node, np.array(x.value))
