"""The NumPy adapter."""

# Imported for the handlers that they register.
from stablab.tracing.numpy import (  # noqa: F401
    borrowed,
    complex_linalg,
    complex_math,
    complex_moves,
    distances,
    distributions,
    elementwise,
    fourier,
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
