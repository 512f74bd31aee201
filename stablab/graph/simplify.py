"""Rebuild a graph as the same exact function: no casts, nothing computed twice, rules applied."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from stablab.formats import Shape
from stablab.graph import build as b
from stablab.graph.emulate import compute
from stablab.graph.node import REAL, Node, along, apply, constant, toposort
from stablab.graph.patterns import Rule, as_graph
from stablab.graph.primitives import ELEMENTWISE, Form


class Simplifier:
    """Rewrites graphs by some rules. `expand` may replace a node by its definition."""

    def __init__(
        self,
        rules: Iterable[Rule] = (),
        *,
        keep_detach: bool = False,
        expand: Callable[[Node], Node | None] = lambda node: None,
    ) -> None:
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            self._rules[rule.pattern[0]].append(rule)
        self._identities = {"cast"} if keep_detach else {"cast", "detach"}
        self._expand = expand
        self._by_content: dict[Hashable, Node] = {}
        self._done: dict[Node, Node] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        for node in toposort(outputs, stop=self._done.__contains__):
            args = tuple(self._done[arg] for arg in node.args)
            dtype = REAL if node.is_float else node.dtype
            params = {k: v for k, v in node.params.items() if k != "flat_at_zero"}  # autograd's
            self._done[node] = self._make(Node(node.op, args, node.shape, dtype, params))
        return [self._done[node] for node in outputs]

    def _make(self, node: Node) -> Node:
        """The final form of a node whose operands are final."""
        if node in self._done:
            return self._done[node]
        if node.op in self._identities:
            return node.args[0]
        if node.op in ("neg", "reshape", "take") and all(arg.op == "const" for arg in node.args):
            folded = compute(node, [arg.params["value"][None] for arg in node.args])[0]
            return self._share(constant(folded, node.dtype))
        if node.op == "reshape":
            return self._share(b.reshape(node.args[0], node.shape))
        if (compact := self._compact(node)) is not None:
            return compact
        for rule in self._rules.get(node.op, ()):
            if bound := rule.match(node):
                return self._fit(as_graph(rule.replacement, bound, self._make), node.shape)
        if (definition := self._expand(node)) is not None:
            return self._fit(self([definition])[0], node.shape)
        return self._share(node)

    def _compact(self, node: Node) -> Node | None:
        """Move broadcasts and reshapes outward, so that patterns meet their operands directly."""
        if node.form in ELEMENTWISE:
            args = tuple(self._unbroadcast(arg) for arg in node.args)
            if len(args) == 1 and args[0].op == "reshape":
                inner = args[0].args[0]
                result = self._make(replace(node, args=(inner,), shape=inner.shape))
                return self._fit(self._make(b.reshape(result, args[0].shape)), node.shape)
            if args != node.args:
                shape = np.broadcast_shapes(*(arg.shape for arg in args))
                return self._fit(self._make(replace(node, args=args, shape=shape)), node.shape)
            return self._given_last(node)
        if node.form in (Form.REDUCE, Form.LANE):
            lanes = _without_padding(node.args[0])
            if lanes is not node.args[0] and lanes.ndim >= -node.params["axis"]:
                return self._fit(self._make(along(node.op, lanes, **node.params)), node.shape)
        return None

    def _given_last(self, node: Node) -> Node | None:
        """f(given(x, other)) as given(f(x), other), so that one rewrite does not hide the next."""
        variables = [arg for arg in node.args if arg.op != "const"]
        if node.form is not Form.MAP or node.op in ("where", "given"):
            return None
        if [arg.op for arg in variables] != ["given"]:
            return None
        x, other = variables[0].args
        inner = apply(
            node.op, *(x if arg.op == "given" else arg for arg in node.args), **node.params
        )
        return self._fit(self._make(apply("given", self._make(inner), other)), node.shape)

    def _unbroadcast(self, node: Node) -> Node:
        if node.op == "const" and node.ndim and node.size:
            first = node.params["value"].flat[0]
            if np.all(node.params["value"] == first):
                return self._share(constant(first, node.dtype))
        if node.op == "take" and len(node.args) == 1 and node.size > node.args[0].size:
            core = node.params["index"]
            for axis in range(core.ndim):
                if np.all(core == core.take([0], axis)):
                    core = core.take([0], axis)
            if np.array_equal(core.ravel(), np.arange(node.args[0].size)):
                return self._unbroadcast(self._make(b.reshape(node.args[0], core.shape)))
        if node.op == "view" and node.size > node.args[0].size:
            axes = node.params["axes"]
            if [axis for axis in axes if axis is not None] == [*range(node.args[0].ndim)]:
                shape = [1 if axis is None else node.args[0].shape[axis] for axis in axes]
                return self._unbroadcast(self._make(b.reshape(node.args[0], shape)))
        return _without_padding(node)

    def _fit(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        trimmed = self._make(b.reshape(node, node.shape[max(node.ndim - len(shape), 0) :]))
        return self([b.broadcast_to(trimmed, shape)])[0]

    def _share(self, node: Node) -> Node:
        params = tuple(
            (name, value.tobytes() if isinstance(value, np.ndarray) else value)
            for name, value in node.params.items()
        )
        key = (node.op, node.args, node.shape, node.dtype, params)
        shared = self._by_content.setdefault(key, node)
        self._done[shared] = shared
        return shared


def _without_padding(node: Node) -> Node:
    """See through a reshape that only adds or drops leading axes of length 1."""
    if node.op == "reshape":
        short, long = sorted([node.shape, node.args[0].shape], key=len)
        if long[len(long) - len(short) :] == short:
            return node.args[0]
    return node
