"""Blame for an error that exact arithmetic does not remove: what changed the function."""

from collections.abc import Iterator, Sequence

from stablab.blame.causes import Culprit, number
from stablab.blame.evidence import Evidence
from stablab.blame.trail import Value
from stablab.graph.node import Node
from stablab.graph.primitives import Trait

_CLIPS = Trait.COMPARES | Trait.SELECTS
_LARGEST_EPSILON = 1e-2
_ELEMENTS = 64  # of each node, that are looked at
_CLIP, _KINK, _EPSILON, _BRANCH, _NOTHING = range(5)  # the likeliest first
_AT_A_KINK = "the slope that autograd picks at this kink"


def guard(evidence: Evidence) -> Culprit:
    output, failure = evidence.steps[0].result, evidence.failure
    suspects = [*_in_force(evidence), (_NOTHING, output.node, "this formula")]
    _, node, what = min(suspects, key=lambda suspect: suspect[0])
    result = "the gradient" if failure.of_gradient else "the result"
    digits = 6 if failure.error > abs(failure.exact) * 1e-4 else 17
    detail = (
        f"{what} makes {result} {number(output.exact, digits)} even in exact arithmetic, "
        f"not {number(failure.exact, digits)}"
    )
    return Culprit("guard-bias", node.origin, detail, node)


def kinks(evidence: Evidence) -> list[Culprit]:
    """The ties at which the library may pick another slope than the replica does."""
    failure = evidence.failure
    detail = (
        f"{_AT_A_KINK} makes the gradient {number(failure.computed)}, not {number(failure.exact)}"
    )
    nodes = dict.fromkeys(node for rank, node, _ in _in_force(evidence) if rank == _KINK)
    return [Culprit("guard-bias", node.origin, detail, node) for node in nodes]


def _in_force(evidence: Evidence) -> Iterator[tuple[int, Node, str]]:
    moving: set[Node] = set()
    for node in evidence.forward:
        if node.op != "input" and not moving.intersection(node.args):
            continue
        moving.add(node)
        fixed = [abs(c) for x in node.args if (c := x.number)]
        if node.op == "add" and fixed and fixed[0] <= _LARGEST_EPSILON:
            yield _EPSILON, node, f"adding {number(fixed[0])}"
        elif node.op == "where":
            yield _BRANCH, node, "this branch"
        elif _CLIPS in node.traits or node.op == "abs":
            for result in evidence.trail.values(node, range(min(node.size, _ELEMENTS))):
                operands = evidence.trail.step(result).operands
                free = [x.exact for x in operands if x.node in moving]
                if _CLIPS in node.traits and result.exact not in free:
                    yield _CLIP, node, "this clip"
                elif evidence.by_autograd and _is_tie(node, operands):
                    yield _KINK, node, _AT_A_KINK


def _is_tie(node: Node, operands: Sequence[Value]) -> bool:
    exact = [x.exact for x in operands]
    return exact[0] == 0 if node.op == "abs" else exact[0] in exact[1:]
