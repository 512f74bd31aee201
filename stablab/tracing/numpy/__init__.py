"""The NumPy adapter."""

# Imported for the handlers that they register.
from stablab.tracing.numpy import (  # noqa: F401
    borrowed,
    elementwise,
    indexing,
    ordering,
    products,
    reductions,
    scalars,
    shapes,
    special,
)
from stablab.tracing.numpy.adapter import NumpyAdapter

ADAPTER = NumpyAdapter()
