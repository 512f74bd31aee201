"""What a call of one of JAX's own functions means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Meaning:
    """What a library call computes: a formula of its operands, giving a node or a tuple of them.

    It counts axes from the end, so that `vmap` may add some.
    """

    formula: Callable[..., Any]
    operands: tuple[Any, ...]
    steps_are_exact: bool = True  # if not, a `jax.grad` of those steps has no exact meaning


Reader: TypeAlias = Callable[..., Meaning | None]  # from the arguments of a call
