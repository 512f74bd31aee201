"""Optimizer steps, and what becomes of them when they are added to the weights."""

from collections.abc import Callable

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import LENGTH, Argument
from stablab.ops.compensated import accurate_sum
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.settings import require_number
from stablab.ops.sweeps import marking
from stablab.ops.tools import exactly, narrowed, transposed, widened

LAST_STEP = 100_000  # beyond float16's range, as real runs are


def _check_settings(lr: float, beta1: float, beta2: float, eps: float) -> None:
    require_number("lr", lr)
    require_number("eps", eps, 0)
    for name, beta in (("beta1", beta1), ("beta2", beta2)):
        require_number(name, beta, 0, 1)
        if beta == 1:
            raise StablabError(f"{name} must be below 1, or the average never moves")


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
        _check_settings(lr, beta1, beta2, eps)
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
    return narrowed(grad, delta, new_m, new_v, np.maximum(widened(vhat), new_v))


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
    return narrowed(grad, to_grad, beta1 * to_m, beta2 * to_v, np.where(is_fresh, 0, to_vhat))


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
        _check_settings(lr, beta1, beta2, eps)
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
    return narrowed(grad, delta, new_m, new_u)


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
    return accurate_sum(transposed(widened(_in_turn(var, updates)))).astype(var.dtype)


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
                marking("square underflows", "square overflows", setting="eps"),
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
            Sweep("size of gradient", _gradient_size, marking("smallest normal", setting="eps")),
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
]
