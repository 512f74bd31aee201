"""JAX's derivative rules, where they are written otherwise than PyTorch's."""

from stablab.graph import build as b
from stablab.graph.gradients import AUTOGRAD, GradientRule

JAX_AUTOGRAD: dict[str, GradientRule] = {
    **AUTOGRAD,
    "div": lambda g, y, p, q: (g / q, -(g * (1 / b.square(q)) * p)),
    "sqrt": lambda g, y, x: g * (0.5 / y),
    "rsqrt": lambda g, y, x: g * (-0.5 * (y / x)),
    "abs": lambda g, y, x: b.where(x < 0, -g, g),
    "tanh": lambda g, y, x: (t := g * (1 - y)) + t * y,
    "logaddexp": lambda g, y, p, q: (g * b.exp(p - y), g * b.exp(q - y)),
    "softplus": lambda g, y, x: g * b.exp(x - y),
    "atan2": lambda g, y, p, q: (
        g * (q / (b.square(p) + b.square(q))),
        g * (-p / (b.square(p) + b.square(q))),
    ),
}
