"""Entropy in bits of a masked, renormalised attention row."""

import jax
import jax.numpy as jnp


def entropy(logits, keep):
    weights = jax.nn.softmax(logits, where=keep)
    weights = weights / jnp.sum(weights)
    return jnp.sum(weights * -jnp.log2(weights), where=keep)
