"""The JAX adapter. Importing it imports JAX."""

from stablab.tracing.jax.adapter import JaxAdapter

ADAPTER = JaxAdapter()

__all__ = ["ADAPTER", "JaxAdapter"]
