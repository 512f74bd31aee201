"""How much of a layer is pruned at each step."""

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.settings import require_number
from stablab.ops.sweeps import marking
from stablab.ops.tools import clamp, exactly, widened


def sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    require_number("begin", begin)
    require_number("end", end)
    require_number("initial", initial, 0, 1)
    require_number("target", target, 0, 1)
    require_number("exponent", exponent, 0)
    if begin >= end:
        raise StablabError(f"begin must be less than end, but they are {begin:g} and {end:g}")
    if not exponent:
        raise StablabError("exponent must be above 0")
    x = widened(step)  # a late end does not fit in float16
    progress = clamp((x - begin) / (exactly(end, x) - begin), 0, 1)
    return initial + (exactly(target, x) - initial) * (1 - (1 - progress) ** exponent)


def direct_sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    progress = clamp((step - exactly(begin, step)) / exactly(end - begin, step), 0, 1)
    remaining = (1 - progress) ** exactly(exponent, step)
    return exactly(initial - target, step) * remaining + exactly(target, step)


def stable_sparsity_schedule(
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    progress = clamp((widened(step) - begin) / (end - begin), 0, 1)
    remaining = clamp((end - widened(step)) / (end - begin), 0, 1) ** exponent
    done = np.where(progress < 0.5, -np.expm1(exponent * np.log1p(-progress)), 1 - remaining)
    return (initial * remaining + target * done).astype(step.dtype)


def stable_sparsity_schedule_gradient(
    g: Array,
    step: Array,
    begin: float = 0,
    end: float = 100,
    initial: float = 0,
    target: float = 0.5,
    exponent: float = 3,
) -> Array:
    x = widened(step)
    slope = (target - initial) * exponent * ((end - x) / (end - begin)) ** (exponent - 1)
    inside = (x >= begin) & (x < end)
    return np.where(inside, widened(g) * slope / (end - begin), 0).astype(step.dtype)


def _steps(request: Request) -> tuple[Arguments, Array]:
    begin, end = request.settings["begin"], request.settings["end"]
    step = np.rint(np.minimum(begin + request.sizes(1, 2 * (end - begin)), request.fmt.max))
    return {"step": request.column(step, "step")}, step


OPS = [
    Op(
        "sparsity_schedule",
        "(initial − target)(1 − p)^exponent + target, p = clip((step − begin)/(end − begin), 0, 1)",
        sparsity_schedule,
        {"step": Argument(range=(0, 1e4))},
        {
            "direct": Implementation(direct_sparsity_schedule, "as defined"),
            "stable": Implementation(
                stable_sparsity_schedule,
                "weighs initial and target, by expm1 and log1p; widens to float64",
                stable_sparsity_schedule_gradient,
            ),
        },
        [
            Sweep("step", _steps, marking(setting="end")),
            Sweep("step, end = 1e8", _steps, marking(setting="end"), {"end": 1e8}),
        ],
        constrain=lambda arguments, request: {"step": np.rint(arguments["step"])},
    ),
]
