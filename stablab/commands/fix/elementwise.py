"""Elementwise terms: their steps and operands, their graphs, and where a trace computes them."""

import math
from collections.abc import Iterator, Sequence

from stablab.commands.fix.terms import Term, Terms, value_of
from stablab.graph.node import REAL, Node, apply, argument, constant, toposort
from stablab.graph.patterns import Pattern, matches
from stablab.graph.primitives import PRIMITIVES, Form

# The operations that a formula is made of. Anything else is one of its operands.
OPERATIONS = {
    op
    for op, primitive in PRIMITIVES.items()
    if primitive.form is Form.MAP and op not in ("where", "cast", "detach", "given", "polygamma")
}


def is_constant(term: Term) -> bool:
    return term.is_scalar and math.isfinite(value_of(term))


def is_operation(term: Term) -> bool:
    return term.op in OPERATIONS and not term.is_scalar


def operations(term: Term) -> list[Term]:
    """A formula's steps, operands first."""
    return toposort([term], stop=lambda x: not is_operation(x))


def operands(term: Term) -> list[Term]:
    """What a formula is a function of."""
    used = (x for step in operations(term) for x in step.args) if is_operation(term) else [term]
    return [x for x in dict.fromkeys(used) if not (is_operation(x) or is_constant(x))]


def located(formula: Term, outputs: list[Node]) -> Iterator[tuple[Node, dict[Term, Node]]]:
    """Each node of a graph that computes the formula, with the nodes of its operands."""
    make, nodes = Terms(), toposort(outputs)
    terms: dict[Node, Term] = {}
    for node in nodes:
        args = [terms[x] for x in node.args]
        if node.op == "rsqrt":
            terms[node] = make("div", make.number(1), make("sqrt", *args))
        elif node.op in OPERATIONS:
            terms[node] = make(node.op, *args)
        elif node.number is not None and math.isfinite(node.number):
            terms[node] = make.number(node.number)
        else:
            terms[node] = make.raw("name", key=node, scalar=False)
    node_of = {term: node for node, term in reversed(terms.items())}
    names: dict[Term, str] = {}

    def pattern(term: Term) -> Pattern:
        if is_operation(term):
            return term.op, *map(pattern, term.args)
        return names.setdefault(term, str(len(names)))

    wanted, own = pattern(formula), operands(formula)
    for term, node in node_of.items():
        for bound in matches(wanted, term, {}):
            constants = (x for x in names if is_constant(x))
            if all(_is_about(value_of(x), value_of(bound[names[x]])) for x in constants):
                if all(bound[names[x]] in node_of for x in own):
                    yield node, {x: node_of[bound[names[x]]] for x in own}
                break


def _is_about(written: float, traced: float) -> bool:
    return math.isclose(written, traced, rel_tol=0.01)  # a library may round it to the format


def as_graph(term: Term, inputs: Sequence[Term]) -> tuple[Node, list[Node]]:
    """A term of primitives as a graph, and its arguments, which are named by their places."""
    nodes = {x: argument(str(n), (), REAL) for n, x in enumerate(inputs)}
    for step in toposort([term], stop=lambda x: x in inputs or is_constant(x)):
        args = (nodes[x] if x in nodes else constant(value_of(x), REAL) for x in step.args)
        nodes[step] = apply(step.op, *args)
    root = nodes[term] if term in nodes else constant(value_of(term), REAL)
    return root, [nodes[x] for x in inputs]
