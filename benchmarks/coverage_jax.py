"""How much of JAX can be traced: python benchmarks/coverage_jax.py [PATTERN]

Walks the public functions of jax.numpy, jax.nn, jax.scipy.special and jax.scipy.stats. One is
covered if its certified value and gradient agree with JAX's own float64 on benign inputs. Where
JAX cannot differentiate for every argument, one that it can decides. Every
function counts unless EXCLUDED names it, so a new one that this script cannot call is missing.
"""

import inspect
import re
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

from stablab.errors import TraceError
from stablab.formats import FLOAT64
from stablab.graph.node import toposort
from stablab.tracing.jax import ADAPTER
from stablab.tracing.jax.running import outputs_of
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program, cotangent_name, exact_gradients

TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 1e-4  # attention casts float64 down inside
NAMESPACES = {
    "jax.numpy": jnp,
    "jax.nn": jax.nn,
    "jax.scipy.special": special,
    "jax.scipy.stats": stats,
}

EXCLUDED = {
    "makes an array from no float array": """arange bartlett blackman empty empty_like eye full
        fromfunction hamming hanning identity indices kaiser ones ones_like tri zeros zeros_like
        one_hot bernoulli""",
    "takes or gives only integers, booleans or indices": """bincount bitwise_and bitwise_count
        bitwise_invert bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
        diag_indices diag_indices_from gcd invert ix_ lcm left_shift mask_indices packbits
        ravel_multi_index right_shift tril_indices tril_indices_from triu_indices
        triu_indices_from unpackbits unravel_index argwhere flatnonzero nonzero lexsort
        argpartition digitize searchsorted isin histogram histogram2d histogramdd""",
    "only moves or selects elements": """append array array_split asarray astype atleast_1d
        atleast_2d atleast_3d block broadcast_arrays broadcast_to choose column_stack compress
        concat concatenate copy delete diag diagflat diagonal dsplit dstack expand_dims extract
        fill_diagonal flip fliplr flipud hsplit hstack insert matrix_transpose meshgrid moveaxis
        pad partition permute_dims place put put_along_axis ravel repeat reshape resize roll
        rollaxis rot90 split squeeze stack swapaxes take take_along_axis tile transpose tril
        trim_zeros triu unstack vsplit vstack""",
    "is a set operation": """intersect1d setdiff1d setxor1d union1d unique unique_all
        unique_counts unique_inverse unique_values""",
    "gives complex numbers": "roots sort_complex sph_harm_y wofz",
    "takes a function": "apply_along_axis apply_over_axes frompyfunc piecewise vectorize",
    "is about types, shapes, files or printing": """array_repr array_str broadcast_shapes can_cast
        einsum_path from_dlpack frombuffer fromfile fromiter fromstring get_printoptions
        iscomplexobj isdtype isrealobj isscalar issubdtype iterable load ndim printoptions
        promote_types result_type save savez set_printoptions shape size
        get_scaled_dot_general_config""",
    "needs a GPU's block-scaled formats": "scaled_matmul",
}

# Everything else in jax.numpy and jax.scipy.special is pointwise, and in jax.nn an activation.
REDUCTIONS = """all allclose amax amin any argmax argmin argsort array_equal array_equiv average
    convolve corrcoef correlate count_nonzero cov cross cumprod cumsum cumulative_prod
    cumulative_sum diff dot ediff1d einsum gradient histogram_bin_edges inner kron matmul matvec
    max mean median min nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin
    nanpercentile nanprod nanquantile nanstd nansum nanvar outer percentile poly polydiv polyfit
    polymul prod ptp quantile sort std sum tensordot trace trapezoid unwrap var vdot vecdot vecmat
    logsumexp logmeanexp dot_product_attention scaled_dot_general mode rankdata sem"""
NORMALISATIONS = "softmax log_softmax standardize"

X, Y, Z = np.random.default_rng(1).uniform(0.15, 0.85, (3, 4))
SQUARE = np.random.default_rng(2).uniform(0.15, 0.85, (4, 4))
SIGNED = np.array([-3.5, -0.6, 0.4, 2.5])
COUNTS = np.array([0, 1, 2, 3])

# Functions that do not take X, Y, Z for their required parameters: a call, and its arguments.
CALLS = {
    "acosh arccosh": (None, 1 + X),
    "clip": (None, X, Y / 2, Z),
    "where": (lambda f, x, y: f(x > y, x, y), X, Y),
    "select": (lambda f, x, y: f([x > y, x < 0.5], [x, y]), X, Y),
    "full_like": (None, X, Y[0]),
    "ldexp": (None, X, COUNTS),
    "interp": (None, X, np.sort(Y), Z),
    "einsum": (lambda f, a, x: f("ij,j", a, x), SQUARE, X),
    "trace matvec tensordot": (lambda f, a: f(a) if f is jnp.trace else f(a, a), SQUARE),
    "vecmat": (None, X, SQUARE),
    "cov corrcoef": (None, SQUARE),
    "cross": (None, X[:3], Y[:3]),
    "quantile nanquantile percentile nanpercentile": (lambda f, x: f(x, 0.3), X),
    "polyfit": (lambda f, x, y: f(x, y, 1), X, Y),
    "dot_product_attention": (None, *(SQUARE.reshape(2, 2, 4) ** k for k in (1, 2, 3))),
    "scaled_dot_general": (lambda f, a: f(a, a, (((1,), (0,)), ((), ())), a.dtype), SQUARE),
    "log1mexp": (None, 2 * X),
    "multigammaln": (lambda f, x: f(x, 3), 2 + X),
    "polygamma expn": (lambda f, x: f(2, x), X),
    "bessel_jn": (lambda f, x: f(x, v=2), X),
    "zeta": (None, 2 + X, Y),
    "comb": (None, 3 + X, Y),
    "bernoulli.pmf bernoulli.logpmf bernoulli.cdf": (None, COUNTS % 2, Y),
    "betabinom.pmf betabinom.logpmf": (None, COUNTS, COUNTS + 2, X, Y),
    "binom.pmf binom.logpmf nbinom.pmf nbinom.logpmf": (None, COUNTS, COUNTS + 2, X),
    "geom.pmf geom.logpmf poisson.pmf poisson.logpmf poisson.cdf": (None, COUNTS + 1, X),
    "multinomial.pmf multinomial.logpmf": (lambda f, p: f(COUNTS, 6, p / p.sum()), X),
    "dirichlet.pdf dirichlet.logpdf": (lambda f, x, a: f(x / x.sum(), a), X, Y),
    "multivariate_normal.pdf multivariate_normal.logpdf": (
        lambda f, x, mean, a: f(x, mean, a @ a.T + jnp.eye(4)),
        X,
        Y,
        SQUARE,
    ),
    "pareto.cdf pareto.logcdf pareto.logpdf pareto.logsf pareto.pdf pareto.sf": (None, 1 + X, Y),
    " ".join(f"truncnorm.{k}" for k in ("cdf", "logcdf", "logpdf", "logsf", "pdf", "sf")): (
        None,
        X,
        -Y,
        1 + Z,
    ),
}


def by_name(table):
    return {name: value for names, value in table.items() for name in names.split()}


def public_functions(module, prefix=""):
    for name, value in sorted(vars(module).items()):
        if name.startswith("_") or inspect.isclass(value):
            continue
        if module is stats and isinstance(value, ModuleType):
            yield from public_functions(value, f"{name}.")
        elif callable(value):
            yield prefix + name, value


def category_of(namespace, name):
    if name in NORMALISATIONS.split():
        return "normalisation"
    if name in REDUCTIONS.split():
        return "reduction"
    return {"jax.nn": "activation", "jax.scipy.stats": "distribution"}.get(namespace, "pointwise")


def example(namespace, name, function):
    if name in by_name(CALLS):
        call, *arguments = by_name(CALLS)[name]
        return (lambda *args: call(function, *args)) if call else function, arguments
    if isinstance(function, jnp.ufunc):
        return function, [X, Y][: function.nin]
    parameters = inspect.signature(function).parameters.values()
    required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    return function, [SIGNED if namespace == "jax.nn" else X, Y, Z, X / 2][:required]


def fault(function, arrays):
    """Why the function is not covered; or None."""
    arguments = {f"x{k}": np.asarray(x) for k, x in enumerate(arrays)}
    trace = ADAPTER.trace(function, arguments)
    weights = [np.linspace(1, 2, y.size).reshape(y.shape) for y in trace.outputs]
    batch = {name: x[None] for name, x in arguments.items()}
    narrowed = any(node.dtype == np.float32 for node in toposort(trace.outputs))
    tolerance = FLOAT32_TOLERANCE if narrowed else TOLERANCE

    def compare(nodes, expected, quantity):
        inputs = {name: x.astype(float) for name, x in batch.items()}
        inputs |= {cotangent_name(k): w[None] for k, w in enumerate(weights)}
        exact = enclose(Program(nodes), inputs, Goal(FLOAT64, max_bits=1280)).outputs
        for truth, found in zip(exact, expected, strict=True):
            if (truth.state != KNOWN).any():
                return f"no certified {quantity}"
            if not np.allclose(found, truth.near[0], rtol=tolerance, atol=tolerance / 1000):
                return f"{quantity} differs by {np.max(np.abs(found - truth.near[0])):.1g}"
        return None

    arrays = list(arguments.values())
    floats = [k for k, x in enumerate(arrays) if x.dtype == float]
    slopes = dict(zip(floats, exact_gradients(trace.inputs, trace.outputs), strict=True))
    # JAX has no derivative for some arguments, such as the orders of betainc.
    for wrt in (floats, *([k] for k in floats)):
        with suppress(TypeError, ValueError, NotImplementedError):
            values, gradients = jax_float64(function, arrays, weights, wrt)
            break
    else:
        return "traces, but JAX cannot compile or differentiate it"
    return compare(trace.outputs, values, "value") or (
        compare([slopes[k] for k in wrt], gradients, "gradient") if wrt else None
    )


def jax_float64(function, arrays, weights, wrt):
    """Values and gradients under one `jit`, which compiles far less than eager calls would."""

    def weighted(*args):
        outputs = outputs_of(function(*args))
        return sum(jnp.sum(w * y) for w, y in zip(weights, outputs, strict=True)), outputs

    with jax.enable_x64(True):
        gradients, values = jax.jit(jax.grad(weighted, wrt, has_aux=True))(*arrays)
    return [np.asarray(y, float) for y in values], [np.asarray(g) for g in gradients]


def main(pattern=""):
    warnings.simplefilter("ignore")
    reasons = {name: reason for reason, names in EXCLUDED.items() for name in names.split()}
    excluded, faults, groups = defaultdict(list), {}, defaultdict(list)
    for namespace, module in NAMESPACES.items():
        for name, function in public_functions(module):
            full = f"{namespace}.{name}"
            if not re.search(pattern, full):
                continue
            if name in reasons and full != "jax.nn.identity":
                excluded[reasons[name]].append(name)
                continue
            try:
                faults[full] = fault(*example(namespace, name, function))
            except TraceError as error:
                faults[full] = re.split(r" in | at |\. Pass", str(error))[0]
            except Exception as error:
                faults[full] = f"{type(error).__name__}: {str(error)[:80]}"
            groups[0, namespace].append(full)
            groups[1, category_of(namespace, name)].append(full)
    for (_, group), names in sorted(groups.items()):
        covered = sum(faults[name] is None for name in names)
        print(f"{group:20} {covered:4} of {len(names):4}  {covered / len(names):6.1%}")
    print("\nMissing")
    for name, reason in faults.items():
        if reason:
            print(f"  {name}: {reason}")
    print("\nNot counted")
    for reason, names in excluded.items():
        print(f"  {reason} ({len(names)}): {', '.join(names)}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
