"""The rewrite rules, as data. Each side is in the syntax of `graph/patterns.py`.

Any letter matches any expression; but `c` matches only a Python number, such as a setting, and
`n` only a whole constant. Sums and products match in any order and grouping.

`when` is where the two sides are equal. The printed code tests it and keeps the left side
elsewhere; a condition on a setting becomes an assumption instead. `near` is where the left side
needs the rewrite, and is tested in place of `when` if rounding makes the right side worse
elsewhere. For a sum it defaults to where the terms cancel.
"""

from dataclasses import dataclass

from stablab.analysis.fixing.spellings import PEAK, SCALABLE, SHIFT
from stablab.graph.patterns import Rule


@dataclass(frozen=True)
class Rewrite(Rule):
    when: str = ""
    near: str = ""
    folds: bool = False  # other rules see the left side as the right, wherever it stands


def _fold(name: str, before: str, after: str) -> Rewrite:
    return Rewrite(name, before, after, folds=True)


_NEAR_ONE = "abs(cancel(a - 1)) < 0.5"
_CLOSE = "2 * abs(cancel(a - b)) < b"
_UNEQUAL = "~(cancel(a - b) == 0)"


_BUILT_INS = [
    _fold("log1p", "log(1 + a)", "log1p(a)"),
    _fold("log1p", "log(1 - a)", "log1p(-a)"),
    _fold("expm1", "exp(a) - 1", "expm1(a)"),
    _fold("expm1", "1 - exp(a)", "-expm1(a)"),
    _fold("softplus", "log1p(exp(a))", "softplus(a)"),
    _fold("softplus", "logaddexp(0, a)", "softplus(a)"),
    _fold("sigmoid", "b / (1 + exp(a))", "b * sigmoid(-a)"),
    _fold("sigmoid", "exp(a) * sigmoid(-a)", "sigmoid(a)"),
    _fold("sigmoid", "exp(a) / (exp(a) + exp(b))", "sigmoid(a - b)"),
    _fold("sigmoid's complement", "1 - sigmoid(a)", "sigmoid(-a)"),
    _fold("log-sigmoid", "log(sigmoid(a))", "log_sigmoid(a)"),
    _fold("log-sigmoid", "log1p(-sigmoid(a))", "log_sigmoid(-a)"),
    _fold("max shift", "exp(a) / sum(exp(a))", "softmax(a)"),
    _fold("max shift", "log(sum(exp(a)))", "logsumexp(a)"),
    _fold("log-softmax", "log(softmax(a))", "log_softmax(a)"),
    _fold("log-softmax", "a - logsumexp(a)", "log_softmax(a)"),
    _fold("norm", "sqrt(sum(square(a)))", "norm(a)"),
    _fold("mean", "sum(a) / count(b)", "mean(a)"),
    _fold("division", "a * (1 / b)", "a / b"),
    Rewrite("log1p", "log(a)", "log1p(cancel(a - 1))", near=_NEAR_ONE),
    Rewrite("log1p", "log2(a)", "log1p(cancel(a - 1)) / log(2)", near=_NEAR_ONE),
    Rewrite("log1p", "log10(a)", "log1p(cancel(a - 1)) / log(10)", near=_NEAR_ONE),
    Rewrite("log1p", "a ** b", "exp(b * log1p(cancel(a - 1)))", "0 < a", _NEAR_ONE),
    Rewrite("expm1", "a ** b - 1", "expm1(b * log(a))", "0 < a"),
    Rewrite("expm1", "a ** b - 1", "expm1(b * log1p(cancel(a - 1)))", "0 < a"),
    Rewrite("expm1", "sqrt(a) - 1", "expm1(log1p(cancel(a - 1)) / 2)", "0 < a"),
    Rewrite("expm1", "exp(a) - exp(b)", "exp(b) * expm1(cancel(a - b))"),
    Rewrite("hypot", "sqrt(square(a) + square(b))", "hypot(a, b)"),
    Rewrite("hypot", "sqrt(square(a) + square(b) + square(p))", "hypot(hypot(a, b), p)"),
    Rewrite("hypot", "sqrt(square(a) + c)", "hypot(a, sqrt(c))", "0 <= c"),
    _fold("erfc", "1 - erf(a)", "erfc(a)"),
    _fold("erfc", "1 + erf(a)", "erfc(-a)"),
    Rewrite("other tail", "1 - ndtr(a)", "ndtr(-a)"),
    Rewrite("log_ndtr", "log(ndtr(a))", "log_ndtr(a)"),
    Rewrite("log_ndtr", "log(0.5 * erfc(a))", "log_ndtr(-a * sqrt(2))"),
    Rewrite("log_ndtr", "log(erfc(a) / 2)", "log_ndtr(-a * sqrt(2))"),
    Rewrite("log_ndtr", "log(erfc(a))", "log_ndtr(-a * sqrt(2)) + log(2)"),
]

_LOG_SPACE = [
    Rewrite("logaddexp", "log(exp(a) + exp(b))", "logaddexp(a, b)"),
    Rewrite("logaddexp", "log(exp(a) + c)", "logaddexp(a, log(c))", "0 < c"),
    # The gradient of PyTorch's logaddexp underflows early in float16. These do without it.
    *(
        Rewrite(
            "logaddexp by its larger term",
            before,
            f"""{opening} larger = b < a; gap = where(larger, b - a, a - b);
            where(larger, a, b) + log1p(exp(gap))""",
            when,
        )
        for before, opening, when in [
            ("log(exp(a) + exp(b))", "", ""),
            ("log(exp(a) + c)", "offset = log(c); b = offset;", "0 < c"),
        ]
    ),
    Rewrite(
        "log of a sum, by sign",
        "log(exp(a) + b)",
        """large = 0 < a; high = where(large, a, 0);
        high + log(exp(where(large, 0, a)) + b * exp(-high))""",
    ),
    Rewrite(
        "logaddexp",
        "log(p * exp(a) + q * exp(b))",
        "logaddexp(a + log(p), b + log(q))",
        "0 < p and 0 < q",
    ),
    Rewrite(
        "max shift",
        "log(p * exp(a) + q * exp(b))",
        """peak = detach(maximum(a, b)); shift = where(isfinite(peak), peak, 0);
        shift + log(p * exp(a - shift) + q * exp(b - shift))""",
        "0 < p and 0 < q",
    ),
    Rewrite("log of a difference", "log(exp(a) - exp(b))", "a + log(-expm1(b - a))"),
    Rewrite("log of a difference", "log(expm1(a))", "a + log(-expm1(-a))"),
    Rewrite(
        "log of a difference",
        "log1p(-exp(a))",
        """near = -0.7 < a; close = log(-expm1(where(near, a, -1)));
        where(near, close, log1p(-exp(where(near, -1, a))))""",
    ),
    # A library's log_softmax makes a whole row NaN where one element is +inf.
    Rewrite("log-softmax", "log_softmax(a)", "a - kept(logsumexp(a))"),
    Rewrite("log of exp", "log(exp(a))", "a"),
    Rewrite("log of exp", "log(exp(a) / b)", "a - log(b)"),
    Rewrite("log of exp", "log(exp(a) * b)", "a + log(b)"),
    Rewrite("log of a product", "log(a * b)", "log(abs(a)) + log(abs(b))"),
    Rewrite("log of a product", "log(a / b)", "log(abs(a)) - log(abs(b))"),
    Rewrite("log of a power", "log(a ** b)", "b * log(abs(a))"),
    Rewrite("log of a power", "log(square(a))", "2 * log(abs(a))"),
    Rewrite("log of a power", "log(sqrt(a))", "log(a) / 2"),
    Rewrite("log-space product", "log(prod(a))", "sum(log(abs(a)))"),
    Rewrite("log-space product", "log(cumprod(a))", "cumsum(log(abs(a)))"),
    # Through logs, a geometric mean of size 1e-40 loses a hundred ulps. These forms do not.
    Rewrite("root of each factor", "prod(a) ** c", "prod(abs(a) ** c) * prod(sign(a)) ** c"),
    *(
        Rewrite(
            "log-space product",
            before,
            f"""small = kept(largest_size(a)) < 1; logs = log1p({sign}where(small, a, 0));
            where(fit(small), {sign}expm1(sum(logs)), {before})""",
        )
        for sign, before in [("-", "1 - prod(1 - a)"), ("", "prod(1 + a) - 1")]
    ),
    Rewrite("log-determinant", "log(det(a))", "log_abs_det(a)"),
    Rewrite("log-determinant", "log(abs(det(a)))", "log_abs_det(a)"),
    Rewrite("log-gamma", "log(gamma(a))", "lgamma(a)"),
    Rewrite("log-gamma", "gamma(a) / gamma(b)", "exp(lgamma(a) - lgamma(b))", "0 < a and 0 < b"),
    Rewrite("one exponential", "exp(a) * exp(b)", "exp(a + b)"),
    Rewrite("one exponential", "exp(a) / exp(b)", "exp(a - b)"),
    Rewrite("one exponential", "sqrt(exp(a))", "exp(a / 2)"),
    Rewrite("one exponential", "a ** b * exp(p)", "exp(b * log(a) + p)", "0 < a"),
    Rewrite("one exponential", "exp(a) / gamma(b)", "exp(a - lgamma(b))", "0 < b"),
    Rewrite("one exponential", "exp(a) / expm1(a)", "-1 / expm1(-a)"),
    Rewrite("decaying exponential", "b / expm1(a)", "b * exp(-a) / -expm1(-a)", near="1 < a"),
    Rewrite("max shift", "log(cumsum(exp(a)))", "logcumsumexp(a)"),
    Rewrite(
        "max shift",
        "log(mean(exp(a)))",
        f"{SHIFT}; fit(shift) + log(mean(exp(a - shift)))",
    ),
    Rewrite(
        "max shift",
        "log(mean(exp(a)))",
        f"{SHIFT}; fit(shift) + log1p(mean(expm1(a - shift)))",
    ),
    Rewrite(
        "max shift",
        "log(sum(b * exp(a)))",
        f"{SHIFT}; fit(shift) + log(sum(b * exp(a - shift)))",
    ),
    Rewrite(
        "max shift",
        "sum(b * exp(a)) / sum(exp(a))",
        "weights = exp(a - detach(kept(max(a)))); sum(b * weights) / sum(weights)",
    ),
    Rewrite(
        "max shift",
        "b * exp(a) / sum(b * exp(a))",
        "weights = b * exp(a - detach(kept(max(a)))); weights / sum(weights)",
    ),
    Rewrite(
        "log1p of all but the largest",
        "log(sum(exp(a)))",
        """largest = cast(a == 0, dtype(exp(a)));
        rest = sum(exp(a) - largest) + (sum(largest) - 1); log1p(rest)""",
    ),
    Rewrite(
        "log1p of all but the largest",
        "logsumexp(a)",
        f"""{SHIFT}; largest = cast(a == shift, dtype(a));
        rest = sum(exp(a - shift) - largest) + (sum(largest) - 1); fit(shift) + log1p(rest)""",
    ),
    Rewrite(
        "binomial coefficient as a product",
        "lgamma(a + n) - lgamma(a + 1) - lgamma(n)",
        "series_sum(log1p(a / k), 1, n)",
        "-1 < a and 2 <= n",
    ),
    Rewrite(
        "rising factorial",
        "lgamma(a + n) - lgamma(a)",
        "series_sum(log(abs(a + k)), 0, n)",
        "1 <= n",
    ),
    Rewrite(
        "Stirling's series for a difference",
        "lgamma(a) - lgamma(b)",
        """step = cancel(a - b); large = 100 < minimum(a, b);
        low = where(large, b, 100); high = where(large, a, 100);
        tails = 1 / high - 1 / low - ((1 / high) ** 3 - (1 / low) ** 3) / 30;
        tail = (tails + ((1 / high) ** 5 - (1 / low) ** 5) / 105) / 12;
        far = (low - 0.5) * log1p(step / low) + step * (log(high) - 1) + tail;
        where(large, far, lgamma(where(large, 1, a)) - lgamma(where(large, 1, b)))""",
    ),
]

_SIGMOIDS = [
    Rewrite("power of a sigmoid", "sigmoid(a) ** b", "exp(b * log_sigmoid(a))"),
    Rewrite("power of a sigmoid", "sqrt(sigmoid(a))", "exp(log_sigmoid(a) / 2)"),
    Rewrite("sigmoid through its log", "sigmoid(a)", "exp(log_sigmoid(a))"),
    Rewrite(
        "sigmoid by its smaller tail",
        "sigmoid(a)",
        "positive = 0 < a; tail = sigmoid(where(positive, -a, a)); where(positive, 1 - tail, tail)",
    ),
    # The two logs nearly cancel in the gradient for b, which is just a.
    *(
        Rewrite(
            "cross-entropy by sign",
            before,
            f"""positive = log_sigmoid(a) - (1 - b) * a; negative = log_sigmoid(-a) + b * a;
            {sign}where(0 < a, positive, negative)""",
        )
        for sign, before in [
            ("", "b * log_sigmoid(a) + (1 - b) * log_sigmoid(-a)"),
            ("-", "-b * log_sigmoid(a) - (1 - b) * log_sigmoid(-a)"),
        ]
    ),
    Rewrite("sigmoid's slope", "exp(a) / square(1 + exp(a))", "sigmoid(a) * sigmoid(-a)"),
    Rewrite("softplus less its argument", "softplus(a) - a", "softplus(-a)"),
    Rewrite("tanh", "2 * sigmoid(a) - 1", "tanh(a / 2)"),
    Rewrite("tanh", "sigmoid(a) - 0.5", "tanh(a / 2) / 2"),
    Rewrite("tanh", "expm1(a) * sigmoid(-a)", "tanh(a / 2)"),
    Rewrite("tanh", "(exp(a) - exp(-a)) / (exp(a) + exp(-a))", "tanh(a)"),
    Rewrite("tanh", "sinh(a) / cosh(a)", "tanh(a)"),
    Rewrite("tanh", "cosh(a) / sinh(a)", "1 / tanh(a)"),
    Rewrite("tanh as a sigmoid", "1 + tanh(a)", "2 * sigmoid(2 * a)"),
    Rewrite("tanh as a sigmoid", "1 - tanh(a)", "2 * sigmoid(-2 * a)"),
    Rewrite("tanh as a sigmoid", "1 - square(tanh(a))", "4 * sigmoid(2 * a) * sigmoid(-2 * a)"),
    Rewrite(
        "tanh by its tail",
        "tanh(a)",
        """tail = 2 * sigmoid(-2 * abs(a)); where(abs(a) < 1, tanh(a), sign(a) * (1 - tail))""",
    ),
    Rewrite("log cosh", "log1p(-square(tanh(a)))", "-2 * log(cosh(a))"),
    Rewrite("log cosh", "log(cosh(a))", "log1p(2 * square(sinh(a / 2)))"),
    Rewrite(
        "log cosh",
        "log(cosh(a))",
        """size = abs(a); small = size < 1; near = log1p(2 * square(sinh(where(small, a, 0) / 2)));
        far = size + log1p(exp(-2 * size)) - log(2); where(small, near, far)""",
    ),
    Rewrite("log sinh", "log(sinh(a))", "a + log(-expm1(-2 * a)) - log(2)"),
    Rewrite("sech", "b / cosh(a)", "decay = exp(-abs(a)); b * (2 * decay / (1 + square(decay)))"),
    Rewrite("hyperbolic function", "exp(a) - exp(-a)", "2 * sinh(a)"),
    Rewrite("hyperbolic function", "exp(a) + exp(-a)", "2 * cosh(a)"),
    Rewrite("hyperbolic function", "cosh(a) - sinh(a)", "exp(-a)"),
    Rewrite("inverse hyperbolic function", "log(a + sqrt(square(a) + 1))", "asinh(a)"),
    Rewrite("inverse hyperbolic function", "log(a + sqrt(square(a) - 1))", "acosh(a)"),
    Rewrite("inverse hyperbolic function", "log((1 + a) / (1 - a))", "2 * atanh(a)"),
    Rewrite("inverse hyperbolic function", "log((1 - a) / (1 + a))", "-2 * atanh(a)"),
]

# Dividing by a power of two changes no digit, so ordinary inputs give the same bits as before.
_SCALES = [
    f"{SCALABLE}; scale = where(scalable, peak, 1)",
    f"{SCALABLE}; scale = exp2(floor(log2(where(scalable, peak, 1))))",
]
_SHRINKS = [
    f"{PEAK}; scale = maximum(peak, 1)",
    f"{PEAK}; scale = exp2(floor(log2(maximum(peak, 2))) - 1)",
]

_NORMS = [
    *(
        Rewrite("scaled norm", before, f"{scale}; {after}")
        for scale in _SCALES
        for before, after in [
            ("norm(a)", "fit(scale) * norm(a / scale)"),
            ("a / norm(a)", "unit = a / scale; unit / norm(unit)"),
            ("sqrt(mean(square(a)))", "fit(scale) * sqrt(mean(square(a / scale)))"),
            ("mean(square(a))", "mean(square(a / scale)) * fit(scale) * fit(scale)"),
            (
                "std(a)",
                "unit = a / scale; fit(scale) * sqrt(mean(square(unit - kept(mean(unit)))))",
            ),
            (
                "a / maximum(norm(a), c)",
                "unit = a / scale; unit / maximum(norm(unit), c / fit(scale))",
            ),
        ]
    ),
    *(
        Rewrite("scaled norm", before, f"{scale}; {after}")
        for scale in _SHRINKS
        for before, after in [
            (
                f"a / sqrt({total}(square(a)) + c)",
                f"""unit = a / scale; power = {total}(square(unit)) + c / fit(scale) / fit(scale);
                unit / sqrt(power)""",
            )
            for total in ("mean", "sum")
        ]
    ),
    Rewrite("scaled norm", "norm(a)", "length(a)"),
    Rewrite(
        "scaled norm",
        "sum(a ** c) ** b",
        f"{_SCALES[0]}; fit(scale) ** (c * b) * sum((a / scale) ** c) ** b",
    ),
    Rewrite(
        "normalise first",
        "sum(a * b) / (norm(a) * norm(b))",
        "first = direction(a); second = direction(b); sum(first * second)",
    ),
    *(
        Rewrite("angle by atan2", f"acos({cosine})", after)
        for ratio in ("sum(a * b) / (norm(a) * norm(b))", "sum(a / norm(a) * (b / norm(b)))")
        for cosine in (ratio, f"clip({ratio}, -1, 1)")
        for after in (
            """first = a / kept(norm(a)); second = b / kept(norm(b));
            2 * atan2(norm(first - second), norm(first + second))""",
            """first = direction(a); second = direction(b); apart = length(first - second);
            2 * atan2(apart, norm(first + second))""",
        )
    ),
    Rewrite(
        "zero guard",
        "norm(a)",
        "zero = kept(largest_size(a)) == 0; where(fit(zero), 0, norm(where(zero, 1, a)))",
    ),
    Rewrite("zero guard", "sqrt(a)", "zero = a == 0; where(zero, 0, sqrt(where(zero, 1, a)))"),
    Rewrite(
        "zero guard", "a ** c", "zero = a == 0; where(zero, 0, where(zero, 1, a) ** c)", "0 < c"
    ),
    Rewrite("zero guard", "a * log(a)", "a * log(where(a == 0, 1, a))"),
    Rewrite("zero guard", "a * log(a / b)", "a * log(where(a == 0, 1, a / b))"),
]

_MOMENTS = [
    Rewrite(
        "centred moments",
        "mean(square(a)) - square(mean(a))",
        "centred = a - kept(mean(a)); mean(square(centred))",
    ),
    *(
        Rewrite(
            "centred moments, from a shifted origin",
            before,
            "shifted = a - detach(kept(max(a))); centred = shifted - kept(mean(shifted));"
            "mean(square(centred))",
        )
        for before in ("mean(square(a)) - square(mean(a))", "mean(square(a - mean(a)))")
    ),
    Rewrite(
        "centred moments",
        "mean(a * b) - mean(a) * mean(b)",
        "mean((a - kept(mean(a))) * (b - kept(mean(b))))",
    ),
    Rewrite(
        "centred moments",
        "sum(square(a)) - square(sum(a)) / count(b)",
        "centred = a - kept(mean(a)); sum(square(centred))",
    ),
    Rewrite(
        "centred moments",
        "sum(square(a)) - count(b) * square(mean(a))",
        "centred = a - kept(mean(a)); sum(square(centred))",
    ),
    *(
        Rewrite("distance by differences", before, "sum(square(a - b))")
        for before in (
            "sum(square(a)) + sum(square(b)) - 2 * sum(a * b)",
            "sum(square(a)) - 2 * sum(a * b) + sum(square(b))",
        )
    ),
    Rewrite("subtract first", "sum(a) - sum(b)", "sum(a - b)"),
    Rewrite("subtract first", "mean(a) - mean(b)", "mean(a - b)"),
]

_DIFFERENCES = [
    Rewrite("cancel by hand", "a - b", "cancel(a - b)"),
    Rewrite("conjugate", "sqrt(a) - sqrt(b)", "cancel(a - b) / (sqrt(a) + sqrt(b))", _UNEQUAL),
    Rewrite("conjugate", "sqrt(a) - b", "cancel(a - square(b)) / (sqrt(a) + b)", "0 < b"),
    Rewrite(
        "conjugate, by sign",
        "sqrt(a) - b",
        """root = sqrt(a); direct = root - b; cancels = abs(direct) < b / 2;
        where(cancels, cancel(a - square(b)) / where(cancels, root + abs(b), 1), direct)""",
    ),
    Rewrite(
        "conjugate",
        "1 / sqrt(a) - 1 / sqrt(b)",
        "cancel(b - a) / (sqrt(a) + sqrt(b)) / sqrt(a) / sqrt(b)",
    ),
    Rewrite(
        "conjugate",
        "cbrt(a) - cbrt(b)",
        "cancel(a - b) / (square(cbrt(a)) + cbrt(a) * cbrt(b) + square(cbrt(b)))",
        _UNEQUAL,
    ),
    Rewrite("common denominator", "a / b - p / q", "cancel(a * q - p * b) / (b * q)"),
    Rewrite("common denominator", "a / b + p / q", "cancel(a * q + p * b) / (b * q)"),
    Rewrite("common denominator", "a / b - p", "cancel(a - p * b) / b"),
    Rewrite("difference of squares", "square(a) - square(b)", "(a - b) * (a + b)"),
    Rewrite("difference of squares", "1 - square(a)", "(1 - a) * (1 + a)"),
    Rewrite("log of a ratio", "log(a) - log(b)", "log1p(cancel(a - b) / b)", near=_CLOSE),
    Rewrite("log of a ratio", "log1p(a) - log(a)", "log1p(1 / a)", near="1 < a"),
    Rewrite("log of a ratio", "log(a / b)", "log1p(cancel(a - b) / b)", near=_CLOSE),
    Rewrite(
        "log of a ratio",
        "p * log(a) - q * log(b)",
        "cancel(p - q) * log(a) + q * log1p(cancel(a - b) / b)",
        near=_CLOSE,
    ),
    Rewrite(
        "difference of powers",
        "a ** p - b ** p",
        "b ** p * expm1(p * log1p(cancel(a - b) / b))",
        "0 < a and 0 < b",
        "b < 2 * a and a < 1000 * b and abs(a ** p - b ** p) < b ** p / 2",
    ),
    Rewrite(
        "sum to product",
        "sin(a) - sin(b)",
        "half = cancel(a - b) / 2; 2 * cos(b + half) * sin(half)",
    ),
    Rewrite(
        "sum to product",
        "cos(a) - cos(b)",
        "half = cancel(a - b) / 2; -2 * sin(b + half) * sin(half)",
    ),
    # These round no angle, which matters where the angles are huge.
    *(
        Rewrite(
            "angle addition",
            f"{function}(a) - {function}(b)",
            f"""step = cancel(a - b);
            {slope}(b) * sin(step) - 2 * {function}(b) * square(sin(step / 2))""",
        )
        for function, slope in [("sin", "cos"), ("cos", "-sin")]
    ),
    Rewrite("sum to product", "tan(a) - tan(b)", "sin(cancel(a - b)) / (cos(a) * cos(b))"),
    Rewrite("difference of angles", "atan(a) - atan(b)", "atan2(cancel(a - b), 1 + a * b)"),
    Rewrite("half angle", "1 - cos(a)", "2 * square(sin(a / 2))"),
    # This order does not double a huge gradient before it is made small.
    Rewrite("half angle", "1 - cos(a)", "sine = sin(a / 2); 2 * sine * sine"),
    Rewrite("half angle", "1 + cos(a)", "2 * square(cos(a / 2))"),
    Rewrite("half angle", "(1 - cos(a)) / sin(a)", "tan(a / 2)"),
    Rewrite("half angle", "cosh(a) - 1", "2 * square(sinh(a / 2))"),
    Rewrite("half angle", "2 * cosh(a) - 2", "4 * square(sinh(a / 2))"),
    Rewrite("half angle", "acos(1 - a)", "2 * asin(sqrt(a / 2))"),
    Rewrite("half angle", "acosh(1 + a)", "2 * asinh(sqrt(a / 2))"),
    Rewrite("Pythagoras", "1 - square(cos(a))", "square(sin(a))"),
    Rewrite("Pythagoras", "1 - square(sin(a))", "square(cos(a))"),
    Rewrite(
        "haversine",
        "acos(sin(a) * sin(b) + cos(a) * cos(b) * cos(p))",
        """haversine = square(sin((a - b) / 2)) + cos(a) * cos(b) * square(sin(p / 2));
        2 * asin(sqrt(minimum(haversine, 1)))""",
    ),
]

_ORDER = [
    Rewrite("reorder", "a * b / p", "a * (b / p)"),
    Rewrite("reorder", "a / (b * p)", "a / b / p"),
    Rewrite("reorder", "a / square(b)", "a / b / b"),
    Rewrite("reorder", "square(a) / b", "a * (a / b)"),
    Rewrite("reorder", "square(a) / square(b)", "square(a / b)"),
    Rewrite("reorder", "(a + b) / c", "a / c + b / c"),
    Rewrite("reorder", "c * (a + b)", "c * a + c * b"),
    Rewrite("reorder", "sum(a * b) / c", "sum(a * (b / c))"),
    Rewrite("reorder", "sum(a) / c", "sum(a / c)"),
    Rewrite("reorder", "sqrt(a * b)", "sqrt(abs(a)) * sqrt(abs(b))"),
    Rewrite("reorder", "sqrt(a / b)", "sqrt(abs(a)) / sqrt(abs(b))"),
    Rewrite("reorder", "sqrt(square(a))", "abs(a)"),
]

RULES = [*_BUILT_INS, *_LOG_SPACE, *_SIGMOIDS, *_NORMS, *_MOMENTS, *_DIFFERENCES, *_ORDER]
