"""The libraries' built-ins for the catalogue's ops.

Each library's module has a function for each of its ops, with the op's name and signature. It is
imported only when one of them is asked for.
"""

from collections.abc import Mapping
from importlib import import_module

from stablab.ops.op import Function

FRAMEWORKS = {"torch": "torch", "jax": "jax", "scipy": "numpy", "numpy": "numpy"}  # by library

# What each function calls.
CALLS: Mapping[str, Mapping[str, str]] = {
    "torch": {
        "exp": "torch.exp",
        "softmax": "torch.softmax",
        "log_softmax": "torch.log_softmax",
        "logsumexp": "torch.logsumexp",
        "cross_entropy": "F.cross_entropy",
        "categorical_from_logits": "torch.distributions.Categorical(logits=…)",
        "categorical_from_probs": "torch.distributions.Categorical(probs=…)",
        "sigmoid": "torch.sigmoid",
        "softplus": "F.softplus",
        "log_sigmoid": "F.logsigmoid",
        "binary_cross_entropy": "F.binary_cross_entropy_with_logits",
        "mse": "F.mse_loss",
        "cumsum": "torch.cumsum",
        "cumprod": "torch.cumprod",
        "clip": "torch.clamp",
        "gelu": "F.gelu",
        "l2_normalize": "F.normalize, with the square root of eps",
        "variance": "torch.var",
        "layer_norm": "F.layer_norm",
        "rms_norm": "F.rms_norm",
        "attention": "F.scaled_dot_product_attention",
        "squared_distance": "torch.cdist, squared",
        "orthogonal": "torch.linalg.qr",
    },
    "jax": {
        "exp": "jnp.exp",
        "softmax": "jax.nn.softmax",
        "log_softmax": "jax.nn.log_softmax",
        "logsumexp": "jax.nn.logsumexp",
        "sigmoid": "jax.nn.sigmoid",
        "softplus": "jax.nn.softplus",
        "log_sigmoid": "jax.nn.log_sigmoid",
        "cumsum": "jnp.cumsum",
        "cumprod": "jnp.cumprod",
        "clip": "jnp.clip",
        "gelu": "jax.nn.gelu(approximate=False)",
        "variance": "jnp.var",
        "layer_norm": "jax.nn.standardize",
        "attention": "jax.nn.dot_product_attention",
        "orthogonal": "jnp.linalg.qr",
    },
    "scipy": {
        "softmax": "scipy.special.softmax",
        "log_softmax": "scipy.special.log_softmax",
        "logsumexp": "scipy.special.logsumexp",
        "sigmoid": "scipy.special.expit",
        "softplus": "scipy.special.softplus",
        "log_sigmoid": "scipy.special.log_expit",
        "squared_distance": "scipy.spatial.distance.cdist(metric='sqeuclidean')",
        "orthogonal": "scipy.linalg.qr",
        "matrix_power": "scipy.linalg.fractional_matrix_power",
    },
    "numpy": {
        "exp": "np.exp",
        "logsumexp": "np.logaddexp.reduce",
        "softplus": "np.logaddexp(0, x)",
        "cumsum": "np.cumsum",
        "cumprod": "np.cumprod",
        "clip": "np.clip",
        "variance": "np.var",
        "orthogonal": "np.linalg.qr",
    },
}


def built_ins(op: str) -> dict[str, str]:
    """The libraries that have this op, each with what it calls."""
    return {library: calls[op] for library, calls in CALLS.items() if op in calls}


def load(op: str, library: str) -> Function:
    return getattr(import_module(f"{__name__}.from_{library}"), op)
