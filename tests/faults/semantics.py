"""Library calls that stablab reads differently from the library."""

import jax.numpy as jnp
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F


def masked_softplus(x):
    return scipy.special.softplus(x, where=x < 20, out=np.array(x))


def all_nan_max(x):
    return np.exp(np.nanmax(np.where(x > -50, x, np.nan)))


def integer_linspace(x):
    return np.linspace(x[0], x[1], 4, dtype=int) * 1.0


def scatter_apply(x):
    return (jnp.asarray(x).at[0].apply(jnp.tanh) ** 2).sum()


def saturating_cast(x):
    return (x * 4).astype(jnp.int8).astype(x.dtype) / 4


def by_frequency(x):
    return F.embedding(torch.tensor([0, 0, 1]), x[:, None], scale_grad_by_freq=True)


def integer_sum(x):
    return x + x.sum(dtype=torch.int64) * 1e-3


def router(x):
    weights, experts = torch.topk(torch.relu(x), 2)
    return (weights.softmax(-1) * torch.arange(x.shape[-1], dtype=x.dtype)[experts]).sum()


def clipped_ratio(x):
    ratio = x.exp()
    return torch.minimum(ratio, ratio.clamp(0.8, 1.2))


def rms_norm(x):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def hidden_pole(x):
    return np.where(x == 0, 0.0, x + 1e-30 * x * np.log(np.abs(x)))
