"""Optimizer steps, and the running quantities that training keeps beside them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.ops.compensated import accurate_sum
from stablab.ops.doubled import Doubled
from stablab.ops.op import LENGTH, Argument, Arguments, Implementation, Op, Request, Sweep
from stablab.ops.tools import exactly, marking, widened

LAST_STEP = 100_000  # beyond float16's range, as real runs are


def _check_rates(eps: float, **decays: float) -> None:
    for name, decay in decays.items():
        if not (isinstance(decay, int | float) and 0 <= decay < 1):
            raise StablabError(f"{name} must be at least 0 and below 1, but is {decay!r}")
    if not (isinstance(eps, int | float) and eps >= 0):
        raise StablabError(f"eps must be a number, 0 or more, but is {eps!r}")


def _beside(step: Array, grad: Array) -> Array:
    """One step count for each gradient of a batch, shaped to broadcast against it."""
    return np.reshape(step, step.shape + (1,) * (grad.ndim - step.ndim))


def _average(old: Array, new: Array, decay: float) -> Array:
    return old * exactly(decay, old) + new * (exactly(1, old) - exactly(decay, old))


def _float32_power(beta: float, step: Array, like: Array) -> Array:
    wide = _beside(step, like).astype(np.float32)
    return np.power(exactly(beta, wide), wide).astype(like.dtype)


def _format_power(beta: float, step: Array, like: Array) -> Array:
    return np.power(exactly(beta, like), _beside(step, like).astype(like.dtype))


def _bias(beta: float, step: Array, like: Array) -> Array:
    """1 − βᵗ in float64, without the cancellation of the first steps."""
    return -np.expm1(_beside(step, like) * (np.log(beta) if beta else -np.inf))


def _narrowed(like: Array, *arrays: Array) -> tuple[Array, ...]:
    return tuple(x.astype(like.dtype) for x in arrays)


def _amsgrad_with(power: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    def amsgrad(
        grad: Array,
        m: Array,
        v: Array,
        vhat: Array,
        step: Array,
        lr: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.99,
        eps: float = 1e-8,
    ) -> tuple[Array, ...]:
        _check_rates(eps, beta1=beta1, beta2=beta2)
        one = exactly(1, grad)
        rate = exactly(lr, grad) * np.sqrt(one - power(beta2, step, grad))
        rate = rate / (one - power(beta1, step, grad))
        m, v = _average(m, grad, beta1), _average(v, grad * grad, beta2)
        vhat = np.maximum(vhat, v)
        return -(rate * m / (np.sqrt(vhat) + exactly(eps, grad))), m, v, vhat

    return amsgrad


def _amsgrad_terms(
    grad: Array, v: Array, step: Array, lr: float, beta1: float, beta2: float
) -> tuple[Array, Array]:
    """The corrected rate, and √v′ from no square that could underflow."""
    rate = lr * np.sqrt(_bias(beta2, step, grad)) / _bias(beta1, step, grad)
    return rate, np.hypot(beta2**0.5 * np.sqrt(widened(v)), (1 - beta2) ** 0.5 * widened(grad))


def stable_amsgrad(
    grad: Array,
    m: Array,
    v: Array,
    vhat: Array,
    step: Array,
    lr: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.99,
    eps: float = 1e-8,
) -> tuple[Array, ...]:
    rate, root = _amsgrad_terms(grad, v, step, lr, beta1, beta2)
    new_m = _average(widened(m), widened(grad), beta1)
    new_v = _average(widened(v), np.square(widened(grad)), beta2)
    delta = -rate * (new_m / (np.maximum(root, np.sqrt(widened(vhat))) + eps))
    return _narrowed(grad, delta, new_m, new_v, np.maximum(widened(vhat), new_v))


def stable_amsgrad_gradient(
    g: tuple[Array, ...],
    grad: Array,
    m: Array,
    v: Array,
    vhat: Array,
    step: Array,
    lr: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.99,
    eps: float = 1e-8,
) -> tuple[Array, ...]:
    of_delta, of_m, of_v, of_vhat = map(widened, g)
    rate, fresh_root = _amsgrad_terms(grad, v, step, lr, beta1, beta2)
    root = np.maximum(fresh_root, np.sqrt(widened(vhat)))
    is_fresh, new_m = fresh_root == root, _average(widened(m), widened(grad), beta1)
    pull = of_delta * rate / (root + eps)
    to_m = of_m - pull
    to_vhat = of_vhat + np.where(new_m == 0, 0, new_m / root) * pull / (2 * (root + eps))
    to_v = of_v + np.where(is_fresh, to_vhat, 0)
    through_v = np.where(grad == 0, 0, 2 * (1 - beta2) * to_v * widened(grad))
    to_grad = (1 - beta1) * to_m + through_v
    return _narrowed(grad, to_grad, beta1 * to_m, beta2 * to_v, np.where(is_fresh, 0, to_vhat))


def _adamax_with(power: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    def adamax(
        grad: Array,
        m: Array,
        u: Array,
        step: Array,
        lr: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
    ) -> tuple[Array, ...]:
        _check_rates(eps, beta1=beta1, beta2=beta2)
        rate = exactly(lr, grad) / (exactly(1, grad) - power(beta1, step, grad))
        m, u = _average(m, grad, beta1), np.maximum(exactly(beta2, u) * u, np.abs(grad))
        return -(rate * (m / (u + exactly(eps, grad)))), m, u

    return adamax


def stable_adamax(
    grad: Array,
    m: Array,
    u: Array,
    step: Array,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
) -> tuple[Array, ...]:
    wide = widened(grad)
    new_m, new_u = _average(widened(m), wide, beta1), np.maximum(beta2 * widened(u), np.abs(wide))
    delta = -lr / _bias(beta1, step, grad) * (new_m / (new_u + eps))
    return _narrowed(grad, delta, new_m, new_u)


def _reachable_moment(arguments: Arguments, bound: Array, **state: Array) -> Arguments:
    """The first moment stays within what the second allows, and a run starts from zeros."""
    started = _beside(arguments["step"], arguments["grad"]) > 1
    state["m"] = np.clip(arguments["m"], -bound, bound)
    return {name: np.where(started, x, 0) for name, x in state.items()}


def _amsgrad_state(arguments: Arguments, request: Request) -> Arguments:
    v = request.fmt.round(arguments["v"])
    vhat = np.maximum(request.fmt.round(arguments["vhat"]), v)
    return _reachable_moment(arguments, np.sqrt(vhat), v=v, vhat=vhat)


def _adamax_state(arguments: Arguments, request: Request) -> Arguments:
    return _reachable_moment(arguments, arguments["u"], u=arguments["u"])


def _history(request: Request, size: Array, step: Array) -> Arguments:
    """The arguments at this step of a run whose gradients are of about this size."""

    def share(low: float) -> Array:
        return request.rng.uniform(low, 1, request.shape("grad"))

    size, steps = request.column(size, "grad"), request.column(step, "grad")
    warmed = 1 - request.settings["beta2"] ** (steps - 1.0)
    v = np.minimum(warmed * size**2 * share(0.5), request.fmt.max / 2)
    drawn = {
        "grad": size * request.column(request.signs(), "grad") * share(0.9),
        "m": size * (1 - request.settings["beta1"] ** (steps - 1.0)) * share(-1),
        "v": v,
        "vhat": v / share(0.5),
        "u": size * share(0.5),
        "step": request.column(step, "step"),
    }
    return {name: drawn[name] for name in request.shapes}


def _gradient_size(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1e-30, 1e4)
    return _history(request, size, request.rng.choice([1, 2, 10, 1000], request.count)), size


def _step_count(request: Request) -> tuple[Arguments, Array]:
    step = (LAST_STEP ** request.rng.random(request.count)).astype(np.int64)
    return _history(request, request.sizes(0.1, 10), step), step


def apply_updates(var: Array, updates: Array) -> Array:
    return var + np.sum(updates, -2)


def _in_turn(var: Array, updates: Array) -> Array:
    return np.concatenate([var[..., None, :], updates], -2)


def sequential_updates(var: Array, updates: Array) -> Array:
    return np.cumsum(_in_turn(var, updates), -2)[..., -1, :]


def kahan_updates(var: Array, updates: Array) -> Array:
    excess = np.zeros_like(var)
    for update in np.moveaxis(updates, -2, 0):
        owed = update - excess
        total = var + owed
        excess, var = (total - var) - owed, total
    return var


def stable_updates(var: Array, updates: Array) -> Array:
    return accurate_sum(np.swapaxes(widened(_in_turn(var, updates)), -1, -2)).astype(var.dtype)


def updates_gradient(g: Array, var: Array, updates: Array) -> tuple[Array, Array]:
    return g, np.broadcast_to(g[..., None, :], updates.shape)


def _steady_updates(request: Request, share: Array) -> Arguments:
    var = request.rng.uniform(1, 2, request.shape("var"))
    noise = request.rng.uniform(0.9, 1, request.shape("updates"))
    return {"var": var, "updates": var[..., None, :] * request.column(share, "updates") * noise}


def _update_size(request: Request) -> tuple[Arguments, Array]:
    share = request.sizes(request.fmt.eps / 256, 1)
    return _steady_updates(request, share), share


def _many_updates(request: Request) -> tuple[Arguments, Array]:
    share = request.fmt.eps * np.resize([1 / 4, 1 / 16, 1, 8], request.count)
    return _steady_updates(request, share), np.full(request.count, request.shapes["updates"][-2])


def _decay_at(n: int, decay: float, like: Array) -> Array:
    return np.minimum(exactly(decay, like), exactly(n, like) / exactly(n + 1, like))


def adaptive_max_norm(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    """b − a² has a recurrence of its own, which does not cancel."""
    _check_rates(eps, decay=decay)
    first, *later = np.moveaxis(np.log(norms + eps), axis, 0)
    means, variances = [first], [np.zeros_like(first)]
    for n, log in enumerate(later, 1):
        kept, gap = _decay_at(n, decay, norms), log - means[-1]
        means.append(kept * means[-1] + (1 - kept) * log)
        variances.append(kept * (variances[-1] + (1 - kept) * np.square(gap)))
    spread = np.sqrt(np.maximum(np.stack(variances, axis), eps))
    return np.exp(np.stack(means, axis) + std_factor * spread)


def max_norm_from_moments(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    logs = np.log(norms + exactly(eps, norms))
    history = [np.zeros_like(np.stack([np.take(logs, 0, axis)] * 2))]
    for n, powers in enumerate(
        np.moveaxis(np.stack([logs, np.square(logs)]), axis % logs.ndim + 1, 0)
    ):
        taken = exactly(1, norms) - _decay_at(n, decay, norms)
        history.append(history[-1] - (history[-1] - powers) * taken)
    mean, mean_square = np.stack(history[1:], axis % logs.ndim + 1)
    spread = np.sqrt(np.maximum(exactly(eps, norms), mean_square - np.square(mean)))
    return np.exp(mean + exactly(std_factor, norms) * spread)


def _log_moments(norms: Array, decay: float, eps: float) -> tuple[Array, Array, Doubled, Doubled]:
    """Along the first axis: each step's decay, gap from the last mean, mean and variance."""
    logs = (Doubled(norms) + eps).log()
    counts = np.arange(len(norms))
    ratios = Doubled(counts) / (counts + 1)
    decays = Doubled.where((ratios - decay).high < 0, ratios, decay)
    shares = 1 - decays
    gaps, means, variances = (Doubled(np.zeros(norms.shape)) for _ in range(3))
    means[0] = logs[0]
    for n in counts[1:]:
        gaps[n] = logs[n] - means[n - 1]
        move = shares[n] * gaps[n]
        means[n] = means[n - 1] + move
        variances[n] = decays[n] * (variances[n - 1] + move * gaps[n])
    return decays.high, gaps.high, means, variances


def _threshold(means: Doubled, variances: Doubled, std_factor: float, eps: float) -> Array:
    spread = Doubled.where(variances.high > eps, variances, eps).sqrt()
    return (means + spread * std_factor).exp().high


def stable_max_norm(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    _, _, means, variances = _log_moments(np.moveaxis(widened(norms), axis, 0), decay, eps)
    return np.moveaxis(_threshold(means, variances, std_factor, eps), 0, axis).astype(norms.dtype)


def stable_max_norm_gradient(
    g: Array,
    norms: Array,
    axis: int = -1,
    std_factor: float = 2,
    decay: float = 0.95,
    eps: float = 1e-8,
) -> Array:
    weights, lanes = (np.moveaxis(widened(x), axis, 0) for x in (g, norms))
    decays, gaps, means, variances = _log_moments(lanes, decay, eps)
    of_means = weights * _threshold(means, variances, std_factor, eps)
    of_variances = np.where(
        variances.high > eps, of_means * std_factor / (2 * np.sqrt(variances.high)), 0
    )
    to_logs, to_mean, to_variance = np.empty_like(lanes), 0.0, 0.0
    for n in reversed(range(len(lanes))):
        kept = decays[n]
        to_mean, to_variance = to_mean + of_means[n], kept * (to_variance + of_variances[n])
        to_logs[n] = (1 - kept) * (to_mean + 2 * to_variance * gaps[n])
        to_mean = to_mean - to_logs[n]
    return np.moveaxis(to_logs / (lanes + eps), 0, axis).astype(norms.dtype)


def _steady_norms(request: Request, size: Array, spread: Array) -> Arguments:
    noise = request.column(spread, "norms") * request.rng.uniform(-1, 1, request.shape("norms"))
    return {"norms": request.column(size, "norms") * (1 + noise)}


def _norm_spread(request: Request) -> tuple[Arguments, Array]:
    spread = request.sizes(request.fmt.eps, 0.9)
    return _steady_norms(request, np.full(request.count, 1000.0), spread), spread


def _norm_size(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1e-12, 1e4)
    return _steady_norms(request, size, np.full(request.count, 0.01)), size


def _with_eps(*cliffs: str) -> Callable[[Format, Mapping[str, Any]], dict[str, float]]:
    return lambda fmt, settings: {**marking(*cliffs)(fmt, settings), "eps": settings["eps"]}


SIZES = Argument(range=(0, 1e4))
STEP = Argument((), (1, LAST_STEP), integer=True)

OPS = [
    Op(
        "amsgrad",
        "Δ = −lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·m′/(√v̂′ + eps), with the new m, v and v̂ = max(v̂, v′)",
        _amsgrad_with(_format_power),
        {"grad": Argument(), "m": Argument(), "v": SIZES, "vhat": SIZES, "step": STEP},
        {
            "direct": Implementation(
                _amsgrad_with(_float32_power),
                "casts each setting to the format; βᵗ is worked out in float32, then cast",
            ),
            "stable": Implementation(
                stable_amsgrad,
                "expm1 for 1 − βᵗ, hypot for √v′; widens to float64",
                stable_amsgrad_gradient,
            ),
        },
        [
            Sweep(
                "size of gradient",
                _gradient_size,
                _with_eps("square underflows", "square overflows"),
            ),
            Sweep("step", _step_count),
        ],
        long_rows=(),
        constrain=_amsgrad_state,
    ),
    Op(
        "adamax",
        "Δ = −lr/(1 − β₁ᵗ)·m′/(u′ + eps), with the new m and u′ = max(β₂u, |grad|)",
        _adamax_with(_format_power),
        {"grad": Argument(), "m": Argument(), "u": SIZES, "step": STEP},
        {
            "direct": Implementation(
                _adamax_with(_format_power), "casts each setting, and the step, to the format"
            ),
            "running_power": Implementation(
                _adamax_with(_float32_power),
                "the same, but β₁ᵗ is worked out in float32, then cast",
            ),
            "stable": Implementation(stable_adamax, "expm1 for 1 − β₁ᵗ; widens to float64"),
        },
        [
            Sweep("size of gradient", _gradient_size, _with_eps("smallest normal")),
            Sweep("step", _step_count),
        ],
        long_rows=(),
        constrain=_adamax_state,
    ),
    Op(
        "apply_updates",
        "var + Σ updates: the weights after every step",
        apply_updates,
        {"var": Argument((2,)), "updates": Argument((LENGTH, 2))},
        {
            "sequential": Implementation(
                sequential_updates, "adds each update in turn, so small ones vanish"
            ),
            "kahan": Implementation(
                kahan_updates, "carries what each addition lost over to the next", updates_gradient
            ),
            "stable": Implementation(
                stable_updates, "a compensated sum; widens to float64", updates_gradient
            ),
        },
        [
            Sweep("update / weight", _update_size, marking("1 + x rounds to 1")),
            Sweep("number of steps", _many_updates, lengths=(16, 64, 256, 1024)),
        ],
        long_rows=(),
    ),
    Op(
        "adaptive_max_norm",
        "exp(a + std_factor·√max(eps, b − a²)), a and b the moving averages of log norm and its square",
        adaptive_max_norm,
        {"norms": SIZES},
        {
            "moments": Implementation(max_norm_from_moments, "as defined, so b − a² cancels"),
            "stable": Implementation(
                stable_max_norm,
                "a running variance of the logs; widens to pairs of float64",
                stable_max_norm_gradient,
            ),
        },
        [
            Sweep("relative spread of norms", _norm_spread),
            Sweep("size of norms", _norm_size, _with_eps()),
        ],
        long_rows=(32,),  # past the warm-up of the decay
    ),
]
