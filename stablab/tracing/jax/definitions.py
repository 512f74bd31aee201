"""What JAX's own functions mean, where their steps say something else or say it badly.

Functions are known by their code objects, so a user's function of the same name is never taken
for one. Any other library function is an identity of the primitives that it calls.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax._src.lax import other as lax_other
from jax._src.scipy import special as inner_special
from jax.scipy import special

from stablab.graph import build as b
from stablab.graph import formulas
from stablab.graph import linalg as matrices
from stablab.graph import special as rarer
from stablab.graph.complex import Complex, as_real_matrix, from_real_matrix, partwise
from stablab.graph.complex_functions import FUNCTIONS
from stablab.graph.node import Node, along, apply
from stablab.tracing import conventions
from stablab.tracing.jax import linalg
from stablab.tracing.jax.meaning import Meaning, Reader
from stablab.tracing.jax.origins import code_of
from stablab.tracing.jax.special import expn


def _pointwise(formula: str | Callable[..., Any], arity: int = 1, exact: bool = True) -> Reader:
    function = partial(apply, formula) if isinstance(formula, str) else formula
    return lambda *args: Meaning(function, args[:arity], exact, is_elementwise=True)


def _from_the_end(x: Any, axis: Any) -> list[int]:
    listed = range(np.ndim(x)) if axis is None else np.atleast_1d(axis)
    return sorted(int(k) % x.ndim - x.ndim for k in listed) if np.ndim(x) else []


def _lanes(op: str) -> Reader:
    def read(x: Any, axis: Any, where: Any) -> Meaning | None:
        axes = _from_the_end(x, axis)
        if where is not None or len(axes) != 1:
            return None
        return Meaning(lambda node: along(op, node, axes[0]), (x,))

    return read


def _logsumexp(
    x: Any, axis: Any, weights: Any, keepdims: bool, return_sign: bool, where: Any
) -> Meaning | None:
    axes = _from_the_end(x, axis)
    if weights is not None or return_sign or where is not None or not axes:
        return None
    return Meaning(lambda node: b.reduce("logsumexp", node, axes, keepdims), (x,))


def _gelu_tanh(x: Node) -> Node:
    return x * (0.5 * (1 + apply("tanh", b.sqrt(2 / b.pi(x)) * (x + 0.044715 * x**3))))


def _gelu(x: Any, approximate: bool) -> Meaning:
    formula = _gelu_tanh if approximate else lambda v: v * formulas.ndtr(v)
    return Meaning(formula, (x,), False, is_elementwise=True)


def _normal_log_density(x: Node) -> Node:
    return -(b.square(x) + b.log(2 * b.pi(x))) / 2


def _bessel_orders(z: Any, v: int, n_iter: int) -> Meaning:
    def formula(x: Node) -> Node:
        return b.stack([apply("besselj", x, order=n) for n in range(v + 1)], -1)

    return Meaning(formula, (z,), False)


def _as_real(formula: Callable[..., Node]) -> Callable[..., Complex]:
    """A function of complex matrices, by that of the real ones that behave as they do."""
    return lambda *operands: from_real_matrix(formula(*map(as_real_matrix, operands)))


def _complex_solve(a: Any, y: Any) -> Meaning:
    solve = _as_real(matrices.solve)
    if np.ndim(y) > 1:
        return Meaning(solve, (a, y))
    return Meaning(lambda *zs: partwise(b.index, solve(*zs), (..., 0)), (a, y[:, None]))


_READERS: dict[Any, Any] = {
    **linalg.READERS,
    jnp.fmax: _pointwise(partial(formulas.ignoring_nan, "maximum"), 2),
    jnp.fmin: _pointwise(partial(formulas.ignoring_nan, "minimum"), 2),
    jnp.log2: _pointwise("log2"),
    jnp.log10: _pointwise("log10", exact=False),
    jnp.hypot: _pointwise("hypot", 2),
    jnp.sinc: _pointwise(formulas.sinc),
    jnp.isinf: _pointwise("isinf"),
    jnp.signbit: _pointwise(lambda x: x < 0),
    jnp.ldexp: _pointwise(lambda x, power: x * apply("exp2", power), 2),
    lax_other.logaddexp: _pointwise("logaddexp", 2),
    lax_other.logaddexp2: _pointwise(formulas.logaddexp2, 2),
    jax.nn.softplus: _pointwise("softplus"),
    jax.nn.celu: _pointwise(formulas.celu, 2),
    jax.nn.gelu: _gelu,
    jax.nn.softmax: _lanes("softmax"),
    jax.nn.log_softmax: _lanes("log_softmax"),
    jax.nn.logsumexp: _logsumexp,
    special.ndtr: _pointwise(formulas.ndtr, exact=False),
    special.ndtri: _pointwise("ndtri", exact=False),
    special.log_ndtr: _pointwise("log_ndtr", exact=False),
    special.erfcx: _pointwise("erfcx"),  # its steps are hidden behind an exact custom derivative
    special.betaln: _pointwise(formulas.betaln, 2, exact=False),
    special.xlogy: _pointwise(conventions.xlogy, 2),
    special.xlog1py: _pointwise(partial(conventions.xlogy, logarithm="log1p"), 2),
    special.logit: _pointwise(conventions.logit),
    special.dawsn: _pointwise("dawsn", exact=False),
    special.spence: _pointwise("spence", exact=False),
    special.expi: _pointwise(rarer.expi, exact=False),
    special.expn: _pointwise(expn, 2, exact=False),
    special.sici: _pointwise(rarer.sici, exact=False),
    special.fresnel: _pointwise(rarer.fresnel, exact=False),
    inner_special._bessel_jn: _bessel_orders,  # of one number: `bessel_jn` maps it
    inner_special._norm_logpdf: _pointwise(_normal_log_density, exact=False),
}
READERS: dict[object, Reader] = {code_of(function): read for function, read in _READERS.items()}
# With complex operands, any other function is taken as its steps.
COMPLEX_READERS: dict[object, Reader] = {
    code_of(jnp.log2): _pointwise(FUNCTIONS["log2"]),
    code_of(jnp.log10): _pointwise(FUNCTIONS["log10"]),
    code_of(jnp.linalg.solve): _complex_solve,
    code_of(jax.scipy.linalg.expm): lambda a, *_: Meaning(_as_real(matrices.expm), (a,), False),
}

# The special functions whose steps are identities. The rest are series and rational fits, which
# would trace without complaint and give a false truth.
_IDENTITIES = (
    "beta boxcox boxcox1p comb digamma entr erf erfc erfinv expit factorial gamma gammaln gammasgn "
    "i0 i0e i1 i1e kl_div log_softmax loggamma multigammaln poch polygamma rel_entr softmax "
    "zeta betainc gammainc gammaincc exp1 bessel_jn"
)
APPROXIMATIONS = {
    code: f"jax.scipy.special.{name}"
    for name, function in vars(special).items()
    if callable(function) and name not in _IDENTITIES.split()
    if (code := code_of(function)) and code not in READERS
} | {code_of(jax.scipy.stats.poisson.entropy): "jax.scipy.stats.poisson.entropy"}

# Constants that JAX's own code writes, by their float64 value.
IRRATIONALS: Mapping[float, Callable[[Node], Node]] = {
    math.pi: b.pi,
    2 * math.pi: lambda like: 2 * b.pi(like),
    math.pi / 2: lambda like: b.pi(like) / 2,
    math.pi / 180: lambda like: b.pi(like) / 180,
    180 / math.pi: lambda like: 180 / b.pi(like),
    2 / math.sqrt(math.pi): lambda like: 2 / b.sqrt(b.pi(like)),
    -2 / math.sqrt(math.pi): lambda like: -2 / b.sqrt(b.pi(like)),
    math.sqrt(math.pi) / 2: lambda like: b.sqrt(b.pi(like)) / 2,
    1 / math.log(2): lambda like: 1 / b.log(b.number(2, like)),
    math.log(2): lambda like: b.log(b.number(2, like)),
}
