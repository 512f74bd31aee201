"""How much of PyTorch the tracer covers: python benchmarks/coverage_torch.py [-v] [NAME ...]

Walks the public functions of each namespace. A function counts unless `EXCLUDED` gives a reason,
and one that no category claims counts as pointwise, so a new PyTorch cannot hide any. It is covered
if the exact value and gradient of its trace match PyTorch's float64, on benign inputs other than
those it was traced at. Where PyTorch has no gradient, the value alone decides. Where its
autograd disagrees, finite differences of its own values decide, at the same tolerance.
"""

import inspect
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F

from stablab.errors import StablabError
from stablab.formats import FLOAT64
from stablab.tracing.torch import ADAPTER
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program, cotangent_name, exact_gradients

SHAPE = (3, 4)
TOLERANCE = 1e-10
STEP = 2.0**-14
AUTOGRAD_FAULTS: dict[str, str] = {}
DOMAINS = ((-2.0, 2.0), (0.1, 0.9), (1.1, 3.0))  # the first on which PyTorch is finite is used

# Regular expressions for whole names. The first match decides.
EXCLUDED = {
    "in-place twin of a function that is counted": r".*_",
    "not mathematics: settings, compilation, files, queries": r"""
        (is|get|set|sym|parse|import|has|handle|autocast|profiler|prepare)_.* are_determ.* use_det.*
        assert_int_or_pair boolean_dispatch broadcast_shapes can_cast classproperty clear_autocast.*
        compile.* cond fork init_num_threads load merge_type.* numel promote_types result_type save
        thread_safe.* typename unify_type_list vmap wait while_loop Optional hash_tensor""",
    "random": r"""
        .*dropout.* .*seed bernoulli binomial multinomial normal poisson rand.* gumbel_softmax
        fractional_max_pool.*""",
    "makes a tensor": r"""
        .*_window arange as_tensor asarray empty.* eye from.* full.* linspace logspace ones.* range
        scalar_tensor tensor to_dlpack tri[lu]_indices zeros.* one_hot vander fill""",
    "moves, selects or sorts elements": r"""
        .*_copy .*_scatter .*split.* .*stack .*shuffle adjoint argsort argwhere as_strided
        block_diag broadcast_.* bucketize cartesian_prod cat chunk clone combinations concat.*
        constant_pad_nd diag diag_embed diagflat diagonal embedding.* flatten flip.* fold gather
        index_.* masked_.* meshgrid move(axis|dim) m?sort narrow nonzero.* pad permute put ravel
        repeat_interleave reshape roll rot90 scatter.* searchsorted select slice_inverse squeeze
        swap.* t take.* tile topk transpose tri[lu] unbind unflatten unfold unique.* unravel_index
        unsafe_chunk unsqueeze atleast_.* detach""",
    "for integers, complex numbers, sparse or quantised tensors": r"""
        bincount bitwise_.* gcd lcm complex imag polar view_as_.* i?stft resolve_.* sparse_.*
        (ds|hs|hsp|s|sp|sadd|sspadd)mm native_norm .*quantize.* q_.* int_repr choose_qparams.*
        fused_moving.* fbgemm_.*""",
    "a backend's entry point, or a step of distributed batch norm": r"""
        (cudnn|miopen|mkldnn)_.* batch_norm_.* (scaled_)?grouped_mm scaled_mm""",
    "matrix products and factorisations": r"""
        add(b?mm|mv|r) baddbmm bmm (chain_)?matmul mm mv einsum tensordot ger outer kron (bi)?linear
        cholesky.* (s?log)?det eig geqrf p?inverse lobpcg lstsq lu.* matrix_(exp|power|rank)
        or[gm]qr pca_lowrank qr solve svd.* symeig triangular_solve""",
    "convolution, pooling, resampling and recurrent layers": r"""
        conv.* .*pool.* affine_grid.* grid_sample.* interpolate upsample.* (gru|lstm|rnn).*""",
}
CATEGORIES = {
    "loss": r".*_loss .*cross_entropy.* kl_div",
    "normalisation": r".*(batch|group|instance|layer|rms|response)_norm normalize renorm",
    "activation": r"""
        .*elu6? glu hard.* silu mish sigmoid logsigmoid expit tanh(shrink)? threshold
        (log_)?soft(max|min) soft(plus|shrink|sign) .*attention.*""",
    "reduction": r"""
        all any allclose equal a?(max|min) aminmax arg(max|min) (nan)?(mean|median|sum|quantile)
        prod (std|var)(_mean)? (log)?cum.* logsumexp .*norm norm_except_dim [cp]?dist cross
        inner trace trap.* count_nonzero corrcoef cov cosine_similarity pairwise_distance kthvalue
        (v|vec)?dot mode hist.* segment_reduce diff gradient""",
    "pointwise": r".*",
}


def labels(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([2, 0, 3])


def signs(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([1.0, -1.0, 1.0], dtype=x.dtype)


def running(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.full((4,), 0.25, dtype=x.dtype), torch.full((4,), 1.5, dtype=x.dtype)


def attention(f: Any, x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> Any:
    square = y.T @ z
    weights = torch.cat([square, square.T, square / 2])
    return f(x, y, z, 4, 2, weights, None, None, None, False, 0.0, square, None)


# How to call a function, given three tensors of SHAPE. Others get the first of GUESSES that works.
CALLS: dict[str, Callable[..., Any]] = {
    r".*_polynomial_.*": lambda f, x, y, z: f(x, 5),
    r"polygamma": lambda f, x, y, z: f(2, x),
    r"mvlgamma multigammaln": lambda f, x, y, z: f(x.abs() + 1, 3),
    r"clamp clip": lambda f, x, y, z: f(x, -0.5, 0.7),
    r"where": lambda f, x, y, z: f(x > 0, y, z),
    r"threshold": lambda f, x, y, z: f(x, 0.2, -3.0),
    r"prelu": lambda f, x, y, z: f(x, y[0]),
    r"ldexp": lambda f, x, y, z: f(x, torch.arange(4)),
    r"(nan)?quantile": lambda f, x, y, z: f(x, 0.3, -1),
    r"kthvalue": lambda f, x, y, z: f(x, 2),
    r"corrcoef": lambda f, x, y, z: f(x)[0, 1],
    r"mode": lambda f, x, y, z: f(x).values,
    r"v?dot": lambda f, x, y, z: f(x[0], y[0]),
    r"cross": lambda f, x, y, z: f(x.T, y.T, dim=-1),
    r"cum(max|min|prod|sum) log(cum)?sumexp (log_)?soft(max|min)": lambda f, x, y, z: f(x, 1),
    r"frobenius_norm": lambda f, x, y, z: f(x, [0, 1]),
    r"histogramdd": lambda f, x, y, z: f(x, [2] * 4),
    r"segment_reduce": lambda f, x, y, z: f(x, "sum", lengths=torch.tensor([1, 2])),
    r"renorm": lambda f, x, y, z: f(x, 2, 0, 1.5),
    r"layer_norm": lambda f, x, y, z: f(x, [4], y[0], z[0]),
    r"native_layer_norm": lambda f, x, y, z: f(x, [4], y[0], z[0], 1e-5)[0],
    r"rms_norm": lambda f, x, y, z: f(x, [4], y[0]),
    r"group_norm": lambda f, x, y, z: f(x, 2, y[0], z[0]),
    r"native_group_norm": lambda f, x, y, z: f(x, y[0], z[0], 3, 4, 1, 2, 1e-5)[0],
    r"F.batch_norm": lambda f, x, y, z: f(x, *running(x), y[0], z[0]),
    r"batch_norm": lambda f, x, y, z: f(x, y[0], z[0], *running(x), True, 0.1, 1e-5, False),
    r"native_batch_norm": lambda f, x, y, z: f(x, y[0], z[0], None, None, True, 0.1, 1e-5)[0],
    r"F.instance_norm": lambda f, x, y, z: f(x[None]),
    r"instance_norm": lambda f, x, y, z: f(x[None], *[None] * 4, True, 0.1, 1e-5, False),
    r"local_response_norm": lambda f, x, y, z: f(x[None], 2, alpha=0.5),
    r"cross_entropy nll_loss multi_margin_loss": lambda f, x, y, z: f(x, labels(x)),
    r"linear_cross_entropy": lambda f, x, y, z: f(x, y.T @ z, labels(x)),
    r"multilabel_margin_loss": lambda f, x, y, z: f(x, torch.tensor([[3, 0, -1, 1]] * 3)),
    r"cosine_embedding_loss": lambda f, x, y, z: f(x, y, signs(x)),
    r"margin_ranking_loss": lambda f, x, y, z: f(x, y, signs(x)[:, None]),
    r"hinge_embedding_loss": lambda f, x, y, z: f(x, signs(x)[:, None]),
    r"torch.poisson_nll_loss": lambda f, x, y, z: f(x, y.abs(), True, True, 1e-8, 1),
    r"ctc_loss": lambda f, x, y, z: f(x.log_softmax(1)[:, None], torch.tensor([[2, 1]]), [3], [2]),
    r"multi_head_attention_forward": attention,
}
GUESSES: list[Callable[..., Any]] = [
    lambda f, x, y, z: f(x),
    lambda f, x, y, z: f(x, y),
    lambda f, x, y, z: f(x, y, z),
]


def covariance(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T + torch.eye(3, dtype=x.dtype)


def correlation_factor(x: torch.Tensor) -> torch.Tensor:
    return F.normalize(x[:, :3].tril(), dim=-1)


# A distribution's log_prob from tensors in (0.1, 0.9). Others take x, or x and y, and score z.
LOG_PROBS: dict[str, Callable[..., Any]] = {
    r"Bernoulli Geometric Poisson": lambda d, x, y, z: d(x).log_prob(z.round()),
    r"(Negative)?Binomial": lambda d, x, y, z: d(9, x).log_prob((9 * z).round()),
    r"Categorical": lambda d, x, y, z: d(logits=x).log_prob(labels(x)),
    r"OneHot.*": lambda d, x, y, z: d(x).log_prob(F.one_hot(labels(x), 4).to(x)),
    r"Multinomial": lambda d, x, y, z: d(20, x).log_prob((5 * z).round()),
    r"Dirichlet": lambda d, x, y, z: d(x).log_prob(z.softmax(-1)),
    r"LogisticNormal": lambda d, x, y, z: d(x[:, :3], y[:, :3]).log_prob(z.softmax(-1)),
    r"RelaxedBernoulli": lambda d, x, y, z: d(y[0, 0], x).log_prob(z),
    r"RelaxedOneHotCategorical": lambda d, x, y, z: d(y[0, 0], x).log_prob(z.softmax(-1)),
    r"Uniform": lambda d, x, y, z: d(-x, 1 + y).log_prob(z),
    r"Pareto": lambda d, x, y, z: d(x, y).log_prob(1 + z),
    r"GeneralizedPareto": lambda d, x, y, z: d(-x, y, x).log_prob(z),
    r"Independent": lambda d, x, y, z: d(D.Normal(x, y), 1).log_prob(z),
    r"MixtureSameFamily": lambda d, x, y, z: d(D.Categorical(y), D.Normal(x, y)).log_prob(z[:, 0]),
    r"TransformedDistribution": lambda d, x, y, z: d(D.Normal(x, y), D.TanhTransform()).log_prob(z),
    r"MultivariateNormal": lambda d, x, y, z: d(x[:, 0], covariance(y)).log_prob(z.T),
    r"LowRank.*": lambda d, x, y, z: d(x[:, 0], y[:, :2], x[:, 1]).log_prob(z.T),
    r"LKJCholesky": lambda d, x, y, z: d(3, x[0, 0]).log_prob(correlation_factor(z)),
    r"Wishart": lambda d, x, y, z: d(x[0, 0] + 4, covariance(y)).log_prob(covariance(z)),
}
LOG_PROB_GUESSES: list[Callable[..., Any]] = [
    lambda d, x, y, z: d(x, y).log_prob(z),
    lambda d, x, y, z: d(x).log_prob(z),
]


@dataclass(frozen=True)
class Entry:
    namespace: str
    name: str
    category: str
    function: Any


def matches(patterns: str, *names: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns.split() for name in names)


def walk(excluded: dict[str, list[str]]) -> Iterator[Entry]:
    spaces = {"torch": torch, "F": F, "special": torch.special, "linalg": torch.linalg}
    for namespace, module in spaces.items():
        for name, function in sorted(vars(module).items()):
            if name.startswith("_") or not inspect.isroutine(function):
                continue
            if namespace == "linalg" and not matches(".*norm cross vecdot", name):
                excluded["matrix products and factorisations"].append(f"linalg.{name}")
            elif reason := next((r for r, p in EXCLUDED.items() if matches(p, name)), None):
                excluded[reason].append(f"{namespace}.{name}")
            else:
                category = next(c for c, p in CATEGORIES.items() if matches(p, name))
                yield Entry(namespace, name, category, function)
    for name, kind in sorted(vars(D).items()):
        concrete = isinstance(kind, type) and issubclass(kind, D.Distribution)
        if concrete and kind.log_prob is not D.Distribution.log_prob:
            yield Entry("distributions", name, "distribution", kind)


def draw(rng: np.random.Generator, domain: tuple[float, float]) -> dict[str, np.ndarray]:
    return {name: rng.uniform(*domain, (2, *SHAPE)) for name in "xyz"}


def benign(entry: Entry, rng: np.random.Generator) -> tuple[Callable[..., Any], Any]:
    """A way to call the function, and two points at which its results are finite."""
    scores = entry.category == "distribution"
    table, guesses = (LOG_PROBS, LOG_PROB_GUESSES) if scores else (CALLS, GUESSES)
    names = (entry.name, f"{entry.namespace}.{entry.name}")
    for call in [c for patterns, c in table.items() if matches(patterns, *names)][:1] or guesses:

        def function(x: Any, y: Any, z: Any, call: Any = call) -> Any:
            return call(entry.function, x, y, z)

        for domain in DOMAINS[scores:]:
            batch = draw(rng, domain)
            try:
                computed = ADAPTER.run(function, batch)
            except StablabError:
                continue
            if not computed.raised and all(np.isfinite(x).all() for x in computed.values):
                return function, batch
    raise StablabError("this script does not know how to call it")


def check(entry: Entry) -> str | None:
    """Why the function is not covered, if it is not."""
    rng = np.random.default_rng(0)
    try:
        function, batch = benign(entry, rng)
        trace = ADAPTER.trace(function, {name: values[0] for name, values in batch.items()})
        if trace.conditions:
            fresh = ADAPTER.trace(function, {name: values[1] for name, values in batch.items()})
            pairs = zip(trace.conditions, fresh.conditions, strict=False)
            if not all(np.array_equal(old.answer, new.answer) for old, new in pairs):
                trace = fresh
    except StablabError as error:
        return str(error)
    point = {name: values[1:] for name, values in batch.items()}
    cotangents = [rng.uniform(0.5, 1.5, (1, *node.shape)) for node in trace.outputs]
    computed = ADAPTER.run(function, point, cotangents)
    point |= {cotangent_name(n): values for n, values in enumerate(cotangents)}
    checks = {"value": (trace.outputs, computed.values)}
    if computed.gradients and has_backward(function, point):
        gradients = exact_gradients(trace.inputs, trace.outputs)
        checks["gradient"] = (gradients, list(computed.gradients.values()))
    for quantity, (nodes, results) in checks.items():
        exact = enclose(Program(nodes), point, Goal(FLOAT64, max_bits=1280)).outputs
        for truth, result in zip(exact, results, strict=True):
            if np.allclose(truth.near, result, TOLERANCE, TOLERANCE):
                continue
            gap = f"its {quantity} differs by {np.abs(truth.near - result).max():.1e}"
            if quantity == "value" or not matches_differences(function, point, cotangents, exact):
                return gap
            AUTOGRAD_FAULTS[f"{entry.namespace}.{entry.name}"] = gap
    return None


def matches_differences(function: Any, point: Any, cotangents: Any, gradients: Any) -> bool:
    """Whether PyTorch's own values side with the exact gradient, against its autograd."""
    direction = draw(np.random.default_rng(1), (0.5, 1.0))
    offsets = STEP * np.arange(-3, 4).reshape(-1, 1, 1)
    line = {name: point[name] + offsets * direction[name][0] for name in direction}
    pairs = zip(ADAPTER.run(function, line).values, cotangents, strict=True)
    heights = sum((values * weights).reshape(len(offsets), -1).sum(1) for values, weights in pairs)
    slope = heights @ np.array([-1, 9, -45, 0, 45, -9, 1]) / (60 * STEP)
    exact = sum((g.near * d[0]).sum() for g, d in zip(gradients, direction.values(), strict=True))
    return bool(np.isclose(exact, slope, TOLERANCE, TOLERANCE))


def has_backward(function: Callable[..., Any], point: dict[str, np.ndarray]) -> bool:
    """PyTorch marks some special functions as not differentiable, instead of raising."""
    returned = function(*(torch.tensor(point[name][0], requires_grad=True) for name in "xyz"))
    return not isinstance(returned, torch.Tensor) or returned.requires_grad


def main(arguments: list[str]) -> None:
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)  # some distributions make their constants in it
    verbose, only = "-v" in arguments, set(arguments) - {"-v"}
    excluded: dict[str, list[str]] = defaultdict(list)
    results = {entry: check(entry) for entry in walk(excluded) if not only or entry.name in only}
    print(f"PyTorch {torch.__version__}")
    for key in ("namespace", "category"):
        print(f"\nCovered, by {key}")
        for group in dict.fromkeys(getattr(entry, key) for entry in results):
            reasons = [why for entry, why in results.items() if getattr(entry, key) == group]
            covered = reasons.count(None)
            print(f"  {group:14} {covered:3} of {len(reasons):3}  {covered / len(reasons):6.1%}")
    print("\nMissing")
    for entry, why in results.items():
        if why:
            why = why if verbose else re.sub(r" at \S+:\d+|\. Pass --reference.*", "", why)
            print(f"  {entry.namespace}.{entry.name} ({entry.category}): {why}")
    print("\nCovered, though PyTorch's autograd is off")
    for name, gap in AUTOGRAD_FAULTS.items():
        print(f"  {name}: {gap}")
    print("\nNot counted" + ("" if verbose else " (-v names them)"))
    for reason, names in excluded.items():
        print(f"  {len(names):3}  {reason}" + (f": {' '.join(names)}" if verbose else ""))


if __name__ == "__main__":
    main(sys.argv[1:])
