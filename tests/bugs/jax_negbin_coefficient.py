"""Log of the negative binomial coefficient for a whole number of successes."""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln


def bad(count, successes=4):
    top = gammaln(count + successes)
    bottom = gammaln(count + 1)
    return top - bottom - math.lgamma(successes)


def good(count, successes=4):
    total = jnp.zeros_like(count)
    for i in range(1, successes):
        total = total + jnp.log1p(count / i)
    return total
