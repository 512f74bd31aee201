"""The formula of each ATen operation, by name.

A rule takes the operation's arguments, with nodes for tensors. It returns a node or plain numbers
for each output, which the recorder broadcasts and casts to what the real operation returned.
It names every argument that it handles, since the others are refused: `**options` receives none.
"""

from stablab.tracing.torch.rules import (
    backward,
    complex,
    fourier,
    indexing,
    layers,
    linalg,
    losses,
    pointwise,
    reductions,
)
from stablab.tracing.torch.rules.common import Rule, attempt

RULES: dict[str, Rule] = {
    **pointwise.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **layers.RULES,
    **losses.RULES,
    **fourier.RULES,
}
RULES |= backward.rules_beside(RULES)
COMPLEX_RULES = complex.rules_beside(RULES)

# Python-level functions that PyTorch decomposes with rounded or hidden steps.
DEFINITIONS: dict[object, Rule] = {
    **pointwise.DEFINITIONS,
    **layers.DEFINITIONS,
    **losses.DEFINITIONS,
}

# Operations whose decomposition in PyTorch is their exact formula.
DECOMPOSED = {
    "_weight_norm_interface",
    "addr",
    "isin",
    "multi_margin_loss",
    "renorm",
}

__all__ = ["COMPLEX_RULES", "DECOMPOSED", "DEFINITIONS", "RULES", "attempt"]
