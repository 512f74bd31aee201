"""How each operation is written in NumPy, PyTorch, JAX and plain `math`, to read and to print."""

from stablab.graph.rules import SCALABLE, SHIFT

LIBRARIES = ("numpy", "scipy", "torch", "jax", "math", "builtins")

# What a template calls each module, and so what an added import calls it.
MODULES = {
    "math": "math",
    "np": "numpy",
    "special": "scipy.special",
    "torch": "torch",
    "F": "torch.nn.functional",
    "jax": "jax",
    "jnp": "jax.numpy",
    "jsp": "jax.scipy.special",
    "jla": "jax.scipy.linalg",
    "sla": "scipy.linalg",
}

_PLAIN = [
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
]
_INVERSE = ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
_BESSEL = ["i0", "i1", "i0e", "i1e"]
_SCIPY_ONLY = {"k0": "A", "k1": "A", "k0e": "A", "k1e": "A"}
_SCIPY_ONLY |= dict.fromkeys(["iv", "ive", "kv", "kve"], "A, B")

# Operations by how many operands they take.
ARITY = {
    **dict.fromkeys([*_PLAIN, *_INVERSE, "abs", "neg", "square", "cbrt", "sign", "det"], 1),
    **dict.fromkeys(["sigmoid", "log_sigmoid", "softplus", "erf", "erfc", "lgamma", "gamma"], 1),
    **dict.fromkeys(["ndtr", "log_ndtr", "rsqrt", "reciprocal", "relu", "detach"], 1),
    **dict.fromkeys(["isfinite", "isneginf", "erfcx", *_BESSEL], 1),
    **dict.fromkeys(["inv", "pinv", "cholesky", "tril"], 1),
    **dict.fromkeys(["xlogy", "xlog1py", "solve", "outer"], 2),
    **{op: len(operands.split()) for op, operands in _SCIPY_ONLY.items()},
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "maximum", "minimum"], 2),
    **dict.fromkeys(["logaddexp", "hypot", "atan2", "dot", "matmul"], 2),
    "where": 3,
}
REDUCTIONS = {
    *("sum", "mean", "prod", "max", "norm", "logsumexp", "var", "std"),
    *("length", "largest_size", "nearest_zero", "nearest_zero_or_empty"),
}
LANES = {"softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp", "direction"}

SYNONYMS = {
    **{f"arc{name[1:]}": name for name in [*_INVERSE, "atan2"]},
    **dict.fromkeys(["absolute", "fabs"], "abs"),
    **dict.fromkeys(["divide", "true_divide"], "div"),
    **dict.fromkeys(["expit", "logistic"], "sigmoid"),
    **dict.fromkeys(["logsigmoid", "log_expit"], "log_sigmoid"),
    **dict.fromkeys(["inner", "vdot"], "dot"),
    **dict.fromkeys(["dot", "mm", "bmm"], "matmul"),
    "inverse": "inv",
    "pinverse": "pinv",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "power": "pow",
    "gammaln": "lgamma",
    "amax": "max",
    "vector_norm": "norm",
    "clamp": "clip",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "stop_gradient": "detach",
}

_EVERYWHERE = {
    "add": "A + B",
    "sub": "A - B",
    "mul": "A * B",
    "div": "A / B",
    "pow": "A ** B",
    "matmul": "A @ B",
    "neg": "-A",
    "square": "A ** 2",
    "lt": "A < B",
    "le": "A <= B",
    "gt": "A > B",
    "ge": "A >= B",
    "eq": "A == B",
    "ne": "A != B",
    "both": "A & B",
    "or": "A | B",
    "not": "~A",
    "series_sum": "sum(A for k in range(B, C))",
    "pi": "math.pi",
    "inf": "math.inf",
    "q_of": "A.Q",
    "r_of": "A.R",
    "flatten": "A.flatten()",
    "rows": "len(A)",
    "column": "A[..., None]",
    "row": "A[..., None, :]",
    "matrix": "A[..., None, :, :]",
}


def _limits(module: str) -> dict[str, str]:
    """What needs the limits of a format."""
    lowest, highest = f"{module}.finfo(A.dtype).min", f"{module}.finfo(B).max"
    is_torch = module == "torch"
    return {
        "lowest": lowest,
        "at_least_lowest": f"max(B, {lowest if is_torch else f'float({lowest})'})",
        "saturated": f"A.clamp(max={highest})" if is_torch else f"{module}.minimum(A, {highest})",
    }


def _special(module: str) -> dict[str, str]:
    """The special functions that all three libraries have."""
    return {
        **{op: f"{module}.{op}(A)" for op in ("ndtr", "log_ndtr", "erfcx", *_BESSEL)},
        **{op: f"{module}.{op}(A, B)" for op in ("xlogy", "xlog1py")},
    }


def _array_library(module: str, array: str) -> dict[str, str]:
    """What NumPy and jax.numpy share. Casts go through `array`, which takes Python numbers too."""
    array, floats = f"{module}.{array}", f"{module}.result_type(A, 1.0)"
    unary = [*_PLAIN, "abs", "cbrt", "sign", "floor", "exp2", "zeros_like", "isfinite"]
    return {
        **_EVERYWHERE,
        **{op: f"{module}.{op}(A)" for op in unary},
        **{op: f"{module}.arc{op[1:]}(A)" for op in _INVERSE},
        **{op: f"{module}.{op}(A, B)" for op in ("maximum", "minimum", "logaddexp", "hypot")},
        **{op: f"{module}.{op}(A, AXIS)" for op in ("sum", "mean", "prod")},
        "max": f"{module}.max(A, AXIS, initial=-{module}.inf)",  # which takes an empty row
        "largest_size": f"{module}.max({module}.abs(A), AXIS, initial=0)",
        **{op: f"{module}.{op}(A, AXIS)" for op in ("cumsum", "cumprod", "squeeze")},
        "atan2": f"{module}.arctan2(A, B)",
        "where": f"{module}.where(A, B, C)",
        "clip": f"{module}.clip(A, B, C)",
        "norm": f"{module}.linalg.norm(A, AXIS)",
        "det": f"{module}.linalg.det(A)",
        "log_abs_det": f"{module}.linalg.slogdet(A)[1]",
        **{op: f"{module}.linalg.{op}(A)" for op in ("inv", "pinv", "cholesky", "qr")},
        **{op: f"{module}.{op}(A)" for op in ("isneginf", "tril")},
        "solve": f"{module}.linalg.solve(A, B)",
        "lstsq": f"{module}.linalg.lstsq(A, B)[0]",
        "outer": f"{module}.outer(A, B)",
        "transpose": "A.T",
        "reversed": "A[..., ::-1, ::-1]",
        "batch_transpose": f"{module}.swapaxes(A, -1, -2)",
        "identity": f"{module}.eye(A.shape[-1], dtype=A.dtype)",
        "nearest_zero": f"{module}.clip(A.min(AXIS), 0, A.max(AXIS))",
        "nearest_zero_or_empty": f"{module}.clip({module}.min(A, AXIS, initial={module}.inf), 0, "
        f"{module}.max(A, AXIS, initial=-{module}.inf))",
        "segment_sums": f"{module}.tril(A[..., None].repeat(A.shape[-1], -1), -1).cumsum(-2)",
        **{op: f"{module}.{op}(A)" for op in ("stack", "concatenate")},
        "identity_of_rows": f"{module}.eye(len(A), dtype=A.dtype)",
        "nonzero": "A",
        **_limits(module),
        "dtype": "A.dtype",
        "cast": "A.astype(B)",
        "float_type": floats,
        "at_least_float32": f"{module}.promote_types(A, {module}.float32)",
        "convert": f"{array}(A, B)",
        "float64": f"{module}.float64",
        "inf": f"{module}.inf",
        "promote": f"{module}.result_type(B, A)",
        "to_float32_from_float16": f"{array}(A, 'float32' if {floats} == 'float16' else None)",
        "to_float32": f"{array}(A, {module}.promote_types({floats}, {module}.float32))",
    }


# A, B and C stand for the operands, and AXIS for the keywords of a reduction.
TEMPLATES: dict[str, dict[str, str]] = {
    "numpy": {
        **_array_library("np", "asanyarray"),
        **_special("special"),
        **{op: f"special.{op}(A)" for op in ("erf", "erfc", "gamma")},
        **{op: f"special.{op}({operands})" for op, operands in _SCIPY_ONLY.items()},
        "solve_lower": "sla.solve_triangular(A, B, lower=True)",
        "lgamma": "special.gammaln(A)",
        "softplus": "np.logaddexp(0, A)",
        "detach": "A",
        "logcumsumexp": "np.logaddexp.accumulate(A, AXIS)",
        "count": "A.shape[-1]",
        "as_array": "A * np.ones_like(B, shape=())",
        "to_float64": "np.asanyarray(A, np.float64)",
    },
    "jax": {
        **_array_library("jnp", "asarray"),
        **_special("jsp"),
        **{op: f"jsp.{op}(A)" for op in ("erf", "erfc", "gamma")},
        "solve_lower": "jla.solve_triangular(A, B, lower=True)",
        **{op: f"jax.nn.{op}(A)" for op in ("sigmoid", "log_sigmoid", "softplus")},
        **{op: f"jax.nn.{op}(A, AXIS)" for op in ("softmax", "log_softmax", "logsumexp")},
        "lgamma": "jsp.gammaln(A)",
        "detach": "jax.lax.stop_gradient(A)",
        "as_array": "A",
        "logcumsumexp": "jnp.logaddexp.accumulate(A, AXIS)",
    },
    "torch": {
        **_EVERYWHERE,
        **{op: f"torch.{op}(A)" for op in (*_PLAIN, *_INVERSE, "sign", "floor", "exp2")},
        **{op: f"torch.{op}(A)" for op in ("sigmoid", "erf", "erfc", "lgamma", "zeros_like")},
        **{op: f"torch.{op}(A, B)" for op in ("maximum", "minimum", "logaddexp", "hypot", "atan2")},
        **_special("torch.special"),
        **_limits("torch"),
        **{op: f"torch.linalg.{op}(A)" for op in ("inv", "pinv", "cholesky", "qr")},
        **{op: f"A.{op}()" for op in ("isneginf", "tril")},
        **dict.fromkeys(["transpose", "batch_transpose"], "A.mT"),
        "xlogy": "torch.xlogy(A, B)",
        "solve": "torch.linalg.solve(A, B)",
        "solve_lower": "torch.linalg.solve_triangular(A, B, upper=False)",
        "lstsq": "torch.linalg.lstsq(A, B).solution",
        "outer": "torch.outer(A, B)",
        "reversed": "A.flip(-2, -1)",
        "identity": "torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)",
        "nearest_zero": "A.amin(AXIS).clamp_min(0) + A.amax(AXIS).clamp_max(0)",
        "segment_sums": "A[..., None].expand(*A.shape, A.shape[-1]).tril(-1).cumsum(-2)",
        "stack": "torch.stack(A)",
        "concatenate": "torch.cat(A)",
        "identity_of_rows": "torch.eye(A.shape[-2], dtype=A.dtype, device=A.device)",
        "nonzero": "A.bool()",
        "reshape_as": "A.reshape_as(B)",
        **{op: f"A.{op}(AXIS)" for op in ("sum", "mean", "prod", "cumsum", "cumprod", "squeeze")},
        **{op: f"torch.{op}(A, AXIS)" for op in ("softmax", "log_softmax")},
        **{op: f"torch.{op}(A, AXIS)" for op in ("logsumexp", "logcumsumexp")},
        "abs": "A.abs()",
        "isfinite": "A.isfinite()",
        "max": "A.amax(AXIS) if A.numel() else A.sum(AXIS)",  # amax refuses an empty row
        "as_array": "A * B.new_ones(())",
        "log_sigmoid": "F.logsigmoid(A)",
        "where": "torch.where(A, B, C)",
        "clip": "A.clamp(B, C)",
        "clamp_min": "A.clamp_min(B)",
        "clamp_max": "A.clamp_max(B)",
        "full_like": "torch.full_like(A, B)",
        "norm": "torch.linalg.vector_norm(A, AXIS)",
        "det": "torch.linalg.det(A)",
        "log_abs_det": "torch.linalg.slogdet(A)[1]",
        "detach": "A.detach()",
        "dtype": "A.dtype",
        "float_type": "torch.result_type(A, 1.0)",
        "promote": "torch.promote_types(B.dtype, A)",
        "cast": "A.to(B)",
        "convert": "torch.as_tensor(A, dtype=B)",
        "float64": "torch.float64",
        "at_least_float32": "torch.promote_types(A, torch.float32)",
        "inf": "torch.inf",
        "to_float32": "A.to(torch.promote_types(A.dtype, torch.float32))",
        "to_float32_from_float16": "A.float() if A.dtype == torch.float16 else A",
        "to_float64": "A.double()",
    },
    "math": {
        **_EVERYWHERE,
        **{op: f"math.{op}(A)" for op in (*_PLAIN, *_INVERSE, "erf", "erfc", "lgamma", "cbrt")},
        "isfinite": "math.isfinite(A)",
        "not": "not A",
        **{op: f"math.{op}(A, B)" for op in ("hypot", "atan2")},
        "abs": "abs(A)",
        "maximum": "max(A, B)",
        "minimum": "min(A, B)",
        "clip": "min(max(A, B), C)",
        "where": "B if A else C",
        "detach": "A",
    },
}
# Ways to make A an array of floats, the shortest first. `np.result_type` takes no list, and PyTorch
# rounds a number to float32 unless it has the format of another argument, B. The last takes all.
AS_FLOATS = {
    "numpy": [
        "np.asanyarray(A)",
        *(f"np.asanyarray(A, np.result_type({x}, 1.0))" for x in ("A", "np.asarray(A)")),
    ],
    "jax": ["jnp.asarray(A, jnp.result_type(A, 1.0))"],
    "torch": [
        *(f"torch.as_tensor(A, dtype=torch.result_type(A, {x}))" for x in ("1.0", "B * 1.0")),
        "A * 1.0 if torch.is_tensor(A) else torch.tensor(A, dtype=torch.float64)",
    ],
}
AXIS_KEYWORDS = {"torch": ("dim", "keepdim")}  # elsewhere, axis and keepdims
TENSORS_ONLY = {"maximum", "minimum", "logaddexp", "hypot", "atan2"}  # in PyTorch
TAKES_ANY_NUMBER = {*_EVERYWHERE, "abs"}  # spelled alike for a Python number and for an array
TAKES_A_LIST = {"stack", "concatenate"}  # and no generator
NEEDS_AXIS = {"softmax", "log_softmax", "logsumexp"}  # in PyTorch

# For where a library has no such function. F.softplus is none: above 20 it is another function.
DEFINITIONS = {
    "direction": "scaled_a = a / detach(kept(largest_size(a))); scaled_a / kept(norm(scaled_a))",
    "length": f"{SCALABLE}; fit(peak) * norm(where(scalable, a / where(scalable, peak, 1), 1))",
    "largest_size": "max(abs(a))",
    "softplus": "-log_sigmoid(-a)",
    "log_sigmoid": "-logaddexp(0, -a)",
    "sigmoid": "exp(log_sigmoid(a))",
    "logaddexp": "maximum(a, b) + log1p(exp(-abs(a - b)))",
    "softmax": "weights = exp(a - detach(kept(max(a)))); weights / kept(sum(weights))",
    "log_softmax": f"{SHIFT}; shifted = a - shift; shifted - log(kept(sum(exp(shifted))))",
    "logsumexp": f"{SHIFT}; fit(shift) + log(sum(exp(a - shift)))",
}
