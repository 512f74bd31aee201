"""The NumPy adapter."""

# Imported for the handlers that they register.
from stablab.tracing.numpy import (  # noqa: F401
    borrowed,
    distances,
    distributions,
    elementwise,
    indexing,
    libraries,
    linalg,
    ordering,
    products,
    reductions,
    scalars,
    shapes,
    special,
)
from stablab.tracing.numpy.adapter import NumpyAdapter

ADAPTER = NumpyAdapter()
