"""Log-density of a mixture of unit normals, whose weights are given as probabilities."""

import jax
import jax.numpy as jnp


class Mixture:
    def __init__(self, count=3):
        self.means = jnp.arange(count)

    def component_log_probs(self, value):
        return -0.5 * (value - self.means) ** 2

    def log_prob(self, probs, value):
        log_weights = jax.nn.log_softmax(jnp.log(probs))
        return jax.nn.logsumexp(log_weights + self.component_log_probs(value))
