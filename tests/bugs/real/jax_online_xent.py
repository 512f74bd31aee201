"""Cross-entropy over a filtered vocabulary, one tile of logits at a time."""

import jax
import jax.numpy as jnp


def _tiled(update, logits, keep, label):
    scores = jnp.where(keep > 0, logits, -jnp.inf)
    start = jnp.array(-jnp.inf, logits.dtype), jnp.zeros((), logits.dtype)
    (peak, total), _ = jax.lax.scan(update, start, scores.reshape(-1, 4))
    return (peak - scores[label]) + jnp.log(total)


def bad(logits, keep, label):
    def update(carry, tile):
        peak, total = carry
        top = jnp.maximum(peak, tile.max())
        total = total * jnp.exp(peak - top) + jnp.exp(tile - top).sum()
        return (top, total), None

    return _tiled(update, logits, keep, label)


def good(logits, keep, label):
    def update(carry, tile):
        peak, total = carry
        top = jnp.maximum(peak, tile.max())
        shift = jnp.where(jnp.isneginf(top), 0.0, top)
        total = total * jnp.exp(peak - shift) + jnp.exp(tile - shift).sum()
        return (top, total), None

    return _tiled(update, logits, keep, label)
