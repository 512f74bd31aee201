"""Nodes: one primitive applied to arrays of known shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from stablab.errors import TraceError
from stablab.formats import FLOAT32, Shape, format_of
from stablab.graph.primitives import PRIMITIVES, Form, Trait

BOOL = np.dtype(bool)
INT = np.dtype(np.int64)
REAL = np.dtype(np.float64)
# An array of more elements is moved and multiplied as a whole, never through a table of places.
LARGE = 2**15
MAX_STEP_ELEMENTS = 2**26
_USUAL_COST = 32  # a factorisation that costs more is large at a smaller size


def check_table(what: str, rows: int, columns: int) -> None:
    """Refuse a table for a step that is over the limit, before it takes up the memory."""
    if (size := rows * columns) > MAX_STEP_ELEMENTS:
        raise TraceError(
            f"{what} needs a step of {size:,} elements, over the limit of {MAX_STEP_ELEMENTS:,}. "
            "Give it a smaller --shape, or pass --reference float64"
        )


@dataclass(frozen=True)
class Origin:
    """The user's expression that a node came from."""

    file: str
    line: int
    columns: tuple[int, int] | None = None  # UTF-8 offsets, if the expression is on one line
    call: str = ""  # the library function, such as "np.linalg.norm"


class Expression(Protocol):
    """What can be sorted and matched: a node, or a term of the source that `fix` reads."""

    op: str
    args: tuple[Any, ...]

    @property
    def axis(self) -> Any: ...

    @property
    def number(self) -> float | None: ...


_Tree = TypeVar("_Tree", bound=Expression)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One primitive applied to other nodes.

    `dtype` is what the real code computes in; the truth ignores it, but for booleans.
    """

    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: np.dtype[Any]
    params: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    __array_ufunc__ = None  # so that `array * node` reaches __rmul__

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operations(self) -> int:
        """Its elements; for a matrix product, the products that it adds up, and so on."""
        if Trait.NORMWISE in self.traits:
            return sum(x.size for x in self.args) * self.args[0].shape[-1]
        return self.size * self.args[0].shape[-1] if self.op == "matmul" else self.size

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def form(self) -> Form:
        return PRIMITIVES[self.op].form

    @property
    def axis(self) -> int | None:
        return self.params.get("axis")

    @property
    def number(self) -> float | None:
        """The number that a constant holds, if it holds only one."""
        return float(self.params["value"].item()) if self.op == "const" and self.size == 1 else None

    @property
    def traits(self) -> Trait:
        return PRIMITIVES[self.op].traits

    @property
    def is_float(self) -> bool:
        return format_of(self.dtype) is not None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __pow__(self, other: Operand) -> Node:
        return apply("pow", self, other)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


Operand: TypeAlias = Node | ArrayLike


def argument(name: str, shape: Shape, dtype: DTypeLike) -> Node:
    return Node("input", (), tuple(shape), np.dtype(dtype), {"name": name})


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """The truth uses `value` in full; evaluation in a format rounds it to `dtype`."""
    array = np.asarray(value)
    kind = array.dtype if dtype is None else np.dtype(dtype)
    exact = array.astype(BOOL if kind == BOOL else REAL)
    return Node("const", (), array.shape, kind, {"value": exact})


def promote(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The widest float among `dtypes`, else an integer, else a boolean."""
    kinds = set(dtypes)
    floats = [fmt for kind in kinds if (fmt := format_of(kind))]
    if not floats:
        return BOOL if kinds == {BOOL} else INT
    widest = max(floats, key=lambda fmt: fmt.bits)
    return (FLOAT32 if len(floats) > 1 and widest.is_narrow else widest).dtype


def as_nodes(operands: Sequence[Operand]) -> list[Node]:
    """Plain numbers become constants, in the dtype of the nodes beside them."""
    known = [x.dtype for x in operands if isinstance(x, Node)]
    shared = promote(known) if known else None
    if shared is None or not format_of(shared):
        shared = None
    return [x if isinstance(x, Node) else constant(x, shared) for x in operands]


def as_number(x: Node, dtype: DTypeLike = INT) -> Node:
    return apply("where", x, constant(1, dtype), constant(0, dtype)) if x.dtype == BOOL else x


def as_boolean(x: Operand) -> Node:
    node = x if isinstance(x, Node) else constant(x)
    return node if node.dtype == BOOL else ~apply("eq", node, 0)


def apply(op: str, *operands: Operand, **params: Any) -> Node:
    """An elementwise primitive. Operands broadcast, and booleans and numbers convert."""
    primitive = PRIMITIVES[op]
    dtype: np.dtype[Any] = BOOL
    if primitive.form is Form.LOGIC:
        args = [as_boolean(x) for x in operands]
    elif op == "where":
        branches = as_nodes(operands[1:])
        dtype = promote(x.dtype for x in branches)
        if dtype != BOOL:
            branches = [as_number(x, dtype) for x in branches]
        args = [as_boolean(operands[0]), *branches]
    else:
        args = [as_number(x) for x in as_nodes(operands)]
        dtype = promote(x.dtype for x in args)
        if primitive.form is Form.TEST:
            dtype = BOOL
        elif dtype == INT and not primitive.keeps_integers:
            dtype = REAL
    shapes = {x.shape for x in args}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return Node(op, tuple(args), shape, dtype, params)


def along(op: str, x: Node, axis: int = -1, **params: Any) -> Node:
    """A primitive that works along one axis. A reduction keeps that axis, with length 1."""
    primitive, x = PRIMITIVES[op], as_number(x)
    axis = axis % x.ndim - x.ndim  # counted from the end, so leading axes may come and go
    shape = list(x.shape)
    if primitive.form is Form.REDUCE:
        shape[axis] = 1
    dtype = INT if primitive.gives_indices else x.dtype
    return Node(op, (x,), tuple(shape), dtype, {"axis": axis, **params})


def of_matrices(op: str, operands: Sequence[Node], *shapes: Shape, **params: Any) -> list[Node]:
    """A primitive on the last two axes. Each output is a node, which `output` tells apart."""
    places = [{"output": n} if len(shapes) > 1 else {} for n in range(PRIMITIVES[op].outputs)]
    return [
        Node(op, tuple(operands), shape, operands[0].dtype, params | place)
        for shape, place in zip(shapes, places, strict=True)
    ]


def toposort(outputs: Iterable[_Tree], stop: Callable[[_Tree], bool] | None = None) -> list[_Tree]:
    """Every node that `outputs` need, operands first; but none at or beyond a `stop`."""
    order: list[_Tree] = []
    seen: set[_Tree] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not (stop and stop(node)):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def is_large(nodes: Iterable[Node]) -> bool:
    """Whether a graph has a step that is too large to be evaluated one number at a time."""
    return any(x.operations * max(PRIMITIVES[x.op].cost // _USUAL_COST, 1) > LARGE for x in nodes)


def stamp(node: Node, origin: Origin | None) -> Node:
    """Give `origin` to a new node, and to the new nodes that it was built from."""
    if origin is not None:
        for fresh in toposort([node], stop=lambda x: x.origin is not None or x.op == "input"):
            fresh.origin = origin
    return node
