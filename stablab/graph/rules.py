"""The table of rewrite rules, in the syntax of `patterns.py`. Each says where it is used.

The truth applies its rules first, to remove cancellations that no affordable precision resolves:
`1 - sigmoid(1e30)` would need 1e30 bits. Their sides are equal and have the same domain, but that a
softmax's lane which holds +inf may lose or gain undefined elements. `given(x, maximum(a, 0))` keeps
a formula undefined where `a` is +inf, but not -inf.

`fix` offers its rules as edits, which it then verifies. For it, sums and products match in any
order and grouping, and a right side may use the helpers of `commands/fix/template.py`.
"""

from functools import partial

from stablab.graph.patterns import Rule, Use

BOTH = Use.TRUTH | Use.FIX
_identity = partial(Rule, use=Use.TRUTH)
_fold = partial(Rule, folds=True)
_step = partial(Rule, use=Use.SEARCH)

# A row with an infinite peak is neither shifted nor scaled, since inf - inf and inf / inf are NaN.
SHIFT = "peak = detach(kept(max(a))); shift = where(isfinite(peak), peak, 0)"
PEAK = "peak = detach(kept(largest_size(a)))"
SCALABLE = f"{PEAK}; scalable = both(0 < peak, isfinite(peak))"

_NEAR_ONE = "abs(cancel(a - 1)) < 0.5"
_CLOSE = "2 * abs(cancel(a - b)) < b"
_UNEQUAL = "~(cancel(a - b) == 0)"


_BUILT_INS = [
    _fold("log1p", "log(1 + a)", "log1p(a)", use=BOTH),
    _fold("log1p", "log(1 - a)", "log1p(-a)", use=BOTH),
    _fold("expm1", "exp(a) - 1", "expm1(a)", use=BOTH),
    _fold("expm1", "1 - exp(a)", "-expm1(a)", use=BOTH),
    _fold("softplus", "log1p(exp(a))", "softplus(a)", use=BOTH),
    _fold("softplus", "logaddexp(0, a)", "softplus(a)", use=BOTH),
    _fold("sigmoid", "b / (1 + exp(a))", "b * sigmoid(-a)", use=BOTH),
    _fold("sigmoid", "exp(a) * sigmoid(-a)", "sigmoid(a)"),
    _fold("sigmoid", "exp(a) / (exp(a) + exp(b))", "sigmoid(a - b)"),
    _fold("sigmoid's complement", "1 - sigmoid(a)", "sigmoid(-a)", use=BOTH),
    _fold("log-sigmoid", "log(sigmoid(a))", "log_sigmoid(a)"),
    _fold("log-sigmoid", "log1p(-sigmoid(a))", "log_sigmoid(-a)"),
    _fold("max shift", "exp(a) / sum(exp(a))", "softmax(a)", use=BOTH),
    _fold("max shift", "log(sum(exp(a)))", "logsumexp(a)", use=BOTH),
    _fold("log-softmax", "log(softmax(a))", "log_softmax(a)", use=BOTH),
    _fold("log-softmax", "a - logsumexp(a)", "log_softmax(a)", use=BOTH),
    _fold("norm", "sqrt(sum(square(a)))", "norm(a)"),
    _fold("mean", "sum(a) / count(b)", "mean(a)"),
    _fold("division", "a * (1 / b)", "a / b"),
    Rule("log1p", "log(a)", "log1p(cancel(a - 1))", near=_NEAR_ONE),
    Rule("log1p", "log2(a)", "log1p(cancel(a - 1)) / log(2)", near=_NEAR_ONE),
    Rule("log1p", "log10(a)", "log1p(cancel(a - 1)) / log(10)", near=_NEAR_ONE),
    Rule("log1p", "a ** b", "exp(b * log1p(cancel(a - 1)))", "0 < a", _NEAR_ONE),
    # PyTorch and JAX add 1 to expm1 for its gradient, which cancels far below zero.
    Rule("expm1", "exp(a) - 1", "exponent = a; where(a < -1, exp(a) - 1, expm1(a))"),
    Rule("expm1", "a ** b - 1", "expm1(b * log(a))", "0 < a"),
    Rule("expm1", "a ** b - 1", "expm1(b * log1p(cancel(a - 1)))", "0 < a"),
    Rule("expm1", "a ** b / (a ** b - 1)", "-1 / expm1(-b * log1p(cancel(a - 1)))", "0 < a"),
    Rule("expm1", "sqrt(a) - 1", "expm1(log1p(cancel(a - 1)) / 2)", "0 < a"),
    Rule("expm1", "exp(a) - exp(b)", "exp(b) * expm1(cancel(a - b))"),
    Rule("hypot", "sqrt(square(a) + square(b))", "hypot(a, b)"),
    Rule("hypot", "sqrt(square(a) + square(b) + square(p))", "hypot(hypot(a, b), p)"),
    Rule("hypot", "sqrt(square(a) + c)", "hypot(a, sqrt(c))", "0 <= c"),
    _fold("erfc", "1 - erf(a)", "erfc(a)", use=BOTH),
    _fold("erfc", "1 + erf(a)", "erfc(-a)", use=BOTH),
    *(
        _fold("ndtr", before.format(z), f"ndtr({sign}a)")
        for before in ("0.5 * erfc({})", "erfc({}) / 2")
        for z, sign in [("-(a / sqrt(2))", ""), ("a / sqrt(2)", "-")]
    ),
    _fold("ndtr", "0.5 + 0.5 * erf(a / sqrt(2))", "ndtr(a)"),
    _fold("square of a root", "square(sqrt(a))", "a"),
    Rule("xlogy", "a * log(b)", "xlogy(a, b)"),
    Rule("xlogy", "a * log1p(b)", "xlog1py(a, b)"),
    Rule("other tail", "1 - ndtr(a)", "ndtr(-a)"),
    Rule("log_ndtr", "log(ndtr(a))", "log_ndtr(a)"),
    Rule("log_ndtr", "log(0.5 * erfc(a))", "log_ndtr(-a * sqrt(2))"),
    Rule("log_ndtr", "log(erfc(a) / 2)", "log_ndtr(-a * sqrt(2))"),
    Rule("log_ndtr", "log(erfc(a))", "log_ndtr(-a * sqrt(2)) + log(2)"),
]

# Bessel functions by their scaled forms: f(a) is scaled(a) * exp(growth).
_BESSEL = [
    *((f"i{n}({{0}})", f"i{n}e({{0}})", "abs({0})") for n in "01"),
    *((f"k{n}({{0}})", f"k{n}e({{0}})", "-{0}") for n in "01"),
    ("iv({1}, {0})", "ive({1}, {0})", "abs({0})"),
    ("kv({1}, {0})", "kve({1}, {0})", "-{0}"),
]
_LOG_MASS = """flip = 0 < b; upper = where(flip, -b, a); lower = where(flip, -a, b);
    log_upper = log_ndtr(upper); log_lower = log_ndtr({});
    log_upper + log1p(-exp(log_lower - log_upper))"""

_SPECIAL = [
    *(
        Rule("scaled Bessel function", before.format(f=f), after.format(f=scaled, g=growth))
        for f, scaled, growth in ([x.format("a", "p") for x in forms] for forms in _BESSEL)
        for before, after in [
            ("log({f})", "log({f}) + {g}"),
            ("log(b * {f})", "log(b * {f}) + {g}"),
            ("exp(b) * {f}", "exp(b + {g}) * {f}"),
            ("exp(b) / {f}", "exp(b - {g}) / {f}"),
        ]
    ),
    *(
        Rule(
            "scaled Bessel function",
            f"{top[0].format('a', 'p')} / {bottom[0].format('a', 'q')}",
            f"{top[1].format('a', 'p')} / {bottom[1].format('a', 'q')}",
        )
        for top, bottom in ((_BESSEL[i], _BESSEL[j]) for i, j in [(1, 0), (3, 2), (4, 4), (5, 5)])
    ),
    # Near zero the log of the scaled function cancels against the scale.
    *(
        Rule(
            "scaled Bessel function",
            f"log({factor}i0(a))",
            f"""large = 1 < abs(a); bessel = where(large, i0e(a), i0(where(large, 0, a)));
            log({factor}bessel) + where(large, abs(a), 0)""",
        )
        for factor in ("", "b * ")
    ),
    Rule("scaled Bessel function", "i0(a) / i0(b)", "i0e(a) / i0e(b) * exp(abs(a) - abs(b))"),
    Rule("erfcx", "exp(square(a)) * erfc(a)", "erfcx(a)"),
    Rule("erfcx", "exp(-square(a)) / erfc(a)", "1 / erfcx(a)"),
    Rule("erfcx", "exp(b) * erfc(a)", "exp(b - square(a)) * erfcx(a)", near="0 < a"),
    Rule("erfcx", "exp(b) / erfc(a)", "exp(b + square(a)) / erfcx(a)", near="0 < a"),
    *(
        Rule("erfcx", f"exp({power}) / ndtr(a)", "2 / erfcx(-a / sqrt(2))", near="a < 0")
        for power in ("-0.5 * square(a)", "-square(a) / 2", "-(square(a) / 2)")
    ),
    Rule("log_ndtr", "exp(b) * ndtr(a)", "exp(b + log_ndtr(a))"),
    Rule("log_ndtr", "exp(b) / ndtr(a)", "exp(b - log_ndtr(a))"),
    Rule("log_ndtr", "ndtr(a) / ndtr(b)", "exp(log_ndtr(a) - log_ndtr(b))"),
    Rule("other tail", "ndtr(a) - ndtr(b)", "where(0 < b, ndtr(-b) - ndtr(-a), ndtr(a) - ndtr(b))"),
    Rule(
        "other tail",
        "erf(a) - erf(b)",
        """side = where(a + b < 0, -1, 1); tails = side * (erfc(side * b) - erfc(side * a));
        where(abs(a + b) < 1, erf(a) - erf(b), tails)""",
    ),
    *(
        Rule("difference of CDFs in log space", "log(ndtr(a) - ndtr(b))", _LOG_MASS.format(lower))
        # Further out the lower tail adds nothing, and the gradient of log_ndtr becomes NaN.
        for lower in ("lower", "maximum(lower, minimum(upper, 0) - 40)")
    ),
    Rule(
        "difference of CDFs in log space",
        "log(sigmoid(a) - sigmoid(b))",
        "log_sigmoid(a) + log_sigmoid(-b) + log(-expm1(b - a))",
    ),
    Rule(
        "other tail",
        "sigmoid(a) - sigmoid(b)",
        "where(0 < a + b, sigmoid(-b) - sigmoid(-a), sigmoid(a) - sigmoid(b))",
    ),
]

_LOG_SPACE = [
    Rule("logaddexp", "log(exp(a) + exp(b))", "logaddexp(a, b)", use=BOTH),
    Rule("logaddexp", "log(exp(a) + c)", "logaddexp(a, log(c))", "0 < c"),
    # The gradient of PyTorch's logaddexp underflows early in float16. These do without it.
    *(
        Rule(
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
    Rule(
        "log of a sum, by sign",
        "log(exp(a) + b)",
        """large = 0 < a; high = where(large, a, 0);
        high + log(exp(where(large, 0, a)) + b * exp(-high))""",
    ),
    Rule(
        "logaddexp",
        "log(p * exp(a) + q * exp(b))",
        "logaddexp(a + log(p), b + log(q))",
        "0 < p and 0 < q",
    ),
    Rule(
        "max shift",
        "log(p * exp(a) + q * exp(b))",
        """peak = detach(maximum(a, b)); shift = where(isfinite(peak), peak, 0);
        shift + log(p * exp(a - shift) + q * exp(b - shift))""",
        "0 < p and 0 < q",
    ),
    Rule("log of a difference", "log(exp(a) - exp(b))", "a + log(-expm1(b - a))"),
    Rule("log of a difference", "log(expm1(a))", "a + log(-expm1(-a))"),
    Rule(
        "log of a difference",
        "log1p(-exp(a))",
        """near = -0.7 < a; close = log(-expm1(where(near, a, -1)));
        where(near, close, log1p(-exp(where(near, -1, a))))""",
    ),
    # A library's log_softmax makes a whole row NaN where one element is +inf.
    Rule("log-softmax", "log_softmax(a)", "a - kept(logsumexp(a))"),
    Rule("log of exp", "log(exp(a))", "a", use=BOTH),
    Rule("log of exp", "log(exp(a) / b)", "a - log(b)"),
    Rule("log of exp", "log(exp(a) * b)", "a + log(b)"),
    Rule("log of a product", "log(a * b)", "log(abs(a)) + log(abs(b))"),
    Rule("log of a product", "log(a / b)", "log(abs(a)) - log(abs(b))"),
    Rule("log of a power", "log(a ** b)", "b * log(abs(a))"),
    Rule("log of a power", "log(square(a))", "2 * log(abs(a))"),
    Rule("log of a power", "log(sqrt(a))", "log(a) / 2"),
    Rule("log-space product", "log(prod(a))", "sum(log(abs(a)))"),
    Rule("log-space product", "log(cumprod(a))", "cumsum(log(abs(a)))"),
    # Through logs, a geometric mean of size 1e-40 loses a hundred ulps. These forms do not.
    Rule("root of each factor", "prod(a) ** c", "prod(abs(a) ** c) * prod(sign(a)) ** c"),
    *(
        Rule(
            "log-space product",
            before,
            f"""small = kept(largest_size(a)) < 1; logs = log1p({sign}where(small, a, 0));
            where(fit(small), {sign}expm1(sum(logs)), {before})""",
        )
        for sign, before in [("-", "1 - prod(1 - a)"), ("", "prod(1 + a) - 1")]
    ),
    Rule("log-determinant", "log(det(a))", "log_abs_det(a)"),
    Rule("log-determinant", "log(abs(det(a)))", "log_abs_det(a)"),
    Rule("log-gamma", "log(gamma(a))", "lgamma(a)"),
    Rule("log-gamma", "gamma(a) / gamma(b)", "exp(lgamma(a) - lgamma(b))", "0 < a and 0 < b"),
    Rule("one exponential", "exp(a) * exp(b)", "exp(a + b)"),
    Rule("one exponential", "exp(a) / exp(b)", "exp(a - b)"),
    Rule("one exponential", "prod(exp(a))", "exp(sum(a))"),
    Rule("one exponential", "cumprod(exp(a))", "exp(cumsum(a))"),
    Rule("one exponential", "exp(a) ** b", "exp(a * b)"),
    Rule("one exponential", "sqrt(exp(a))", "exp(a / 2)"),
    Rule("one exponential", "a ** b * exp(p)", "exp(b * log(a) + p)", "0 < a"),
    Rule("one exponential", "exp(a) / gamma(b)", "exp(a - lgamma(b))", "0 < b"),
    Rule("one exponential", "exp(a) / expm1(a)", "-1 / expm1(-a)"),
    Rule("decaying exponential", "b / expm1(a)", "b * exp(-a) / -expm1(-a)", near="1 < a"),
    Rule("max shift", "log(cumsum(exp(a)))", "logcumsumexp(a)"),
    Rule(
        "max shift",
        "log(mean(exp(a)))",
        f"{SHIFT}; fit(shift) + log(mean(exp(a - shift)))",
    ),
    Rule(
        "max shift",
        "log(mean(exp(a)))",
        f"{SHIFT}; fit(shift) + log1p(mean(expm1(a - shift)))",
    ),
    Rule(
        "max shift",
        "log(sum(b * exp(a)))",
        f"{SHIFT}; fit(shift) + log(sum(b * exp(a - shift)))",
    ),
    Rule(
        "max shift",
        "sum(b * exp(a)) / sum(exp(a))",
        "weights = exp(a - detach(kept(max(a)))); sum(b * weights) / sum(weights)",
    ),
    Rule(
        "max shift",
        "b * exp(a) / sum(b * exp(a))",
        "weights = b * exp(a - detach(kept(max(a)))); weights / sum(weights)",
    ),
    Rule(
        "log1p of all but the largest",
        "log(sum(exp(a)))",
        """largest = cast(a == 0, dtype(exp(a)));
        rest = sum(exp(a) - largest) + (sum(largest) - 1); log1p(rest)""",
    ),
    Rule(
        "log1p of all but the largest",
        "logsumexp(a)",
        f"""{SHIFT}; largest = cast(a == shift, dtype(a));
        rest = sum(exp(a - shift) - largest) + (sum(largest) - 1); fit(shift) + log1p(rest)""",
    ),
    Rule(
        "binomial coefficient as a product",
        "lgamma(a + n) - lgamma(a + 1) - lgamma(n)",
        "series_sum(log1p(a / k), 1, n)",
        "-1 < a and 2 <= n",
    ),
    Rule(
        "rising factorial",
        "lgamma(a + n) - lgamma(a)",
        "series_sum(log(abs(a + k)), 0, n)",
        "1 <= n",
    ),
    Rule(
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
    Rule("power of a sigmoid", "sigmoid(a) ** b", "exp(b * log_sigmoid(a))"),
    Rule("power of a sigmoid", "sqrt(sigmoid(a))", "exp(log_sigmoid(a) / 2)"),
    Rule("sigmoid through its log", "sigmoid(a)", "exp(log_sigmoid(a))"),
    Rule(
        "sigmoid by its smaller tail",
        "sigmoid(a)",
        "positive = 0 < a; tail = sigmoid(where(positive, -a, a)); where(positive, 1 - tail, tail)",
    ),
    # The two logs nearly cancel in the gradient for b, which is just a.
    *(
        Rule(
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
    Rule("sigmoid's slope", "exp(a) / square(1 + exp(a))", "sigmoid(a) * sigmoid(-a)"),
    Rule("softplus less its argument", "softplus(a) - a", "softplus(-a)"),
    Rule("tanh", "2 * sigmoid(a) - 1", "tanh(a / 2)", use=BOTH),
    Rule("tanh", "sigmoid(a) - 0.5", "tanh(a / 2) / 2"),
    Rule("tanh", "expm1(a) / (exp(a) + 1)", "tanh(a / 2)"),
    Rule("tanh", "expm1(a) * sigmoid(-a)", "tanh(a / 2)"),
    Rule("tanh", "(exp(a) - exp(-a)) / (exp(a) + exp(-a))", "tanh(a)"),
    Rule("tanh", "sinh(a) / cosh(a)", "tanh(a)"),
    Rule("tanh", "cosh(a) / sinh(a)", "1 / tanh(a)"),
    Rule("tanh as a sigmoid", "1 + tanh(a)", "2 * sigmoid(2 * a)", use=BOTH),
    Rule("tanh as a sigmoid", "1 - tanh(a)", "2 * sigmoid(-2 * a)", use=BOTH),
    Rule(
        "tanh as a sigmoid", "1 - square(tanh(a))", "4 * sigmoid(2 * a) * sigmoid(-2 * a)", use=BOTH
    ),
    Rule(
        "tanh by its tail",
        "tanh(a)",
        """tail = 2 * sigmoid(-2 * abs(a)); where(abs(a) < 1, tanh(a), sign(a) * (1 - tail))""",
    ),
    Rule("log cosh", "log1p(-square(tanh(a)))", "-2 * log(cosh(a))", use=BOTH),
    Rule("log cosh", "log(cosh(a))", "log1p(2 * square(sinh(a / 2)))", use=BOTH),
    Rule(
        "log cosh",
        "log(cosh(a))",
        """size = abs(a); small = size < 1; near = log1p(2 * square(sinh(where(small, a, 0) / 2)));
        far = size + log1p(exp(-2 * size)) - log(2); where(small, near, far)""",
    ),
    Rule("log sinh", "log(sinh(a))", "a + log(-expm1(-2 * a)) - log(2)"),
    Rule("sech", "b / cosh(a)", "decay = exp(-abs(a)); b * (2 * decay / (1 + square(decay)))"),
    Rule("hyperbolic function", "exp(a) - exp(-a)", "2 * sinh(a)", use=BOTH),
    Rule("hyperbolic function", "exp(a) + exp(-a)", "2 * cosh(a)"),
    Rule("hyperbolic function", "cosh(a) - sinh(a)", "exp(-a)"),
    Rule("inverse hyperbolic function", "log(a + sqrt(square(a) + 1))", "asinh(a)"),
    Rule("inverse hyperbolic function", "log(a + sqrt(square(a) - 1))", "acosh(a)"),
    Rule("inverse hyperbolic function", "log((1 + a) / (1 - a))", "2 * atanh(a)"),
    Rule("inverse hyperbolic function", "log((1 - a) / (1 + a))", "-2 * atanh(a)"),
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
        Rule("scaled norm", before, f"{scale}; {after}")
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
        Rule("scaled norm", before, f"{scale}; {after}")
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
    Rule("scaled norm", "norm(a)", "length(a)"),
    Rule(
        "scaled norm",
        "sum(a ** c) ** b",
        f"{_SCALES[0]}; fit(scale) ** (c * b) * sum((a / scale) ** c) ** b",
    ),
    Rule(
        "normalise first",
        "sum(a * b) / (norm(a) * norm(b))",
        "unit_a = direction(a); unit_b = direction(b); sum(unit_a * unit_b)",
    ),
    *(
        Rule("angle by atan2", f"acos({cosine})", after)
        for ratio in ("sum(a * b) / (norm(a) * norm(b))", "sum(a / norm(a) * (b / norm(b)))")
        for cosine in (ratio, f"clip({ratio}, -1, 1)")
        for after in (
            """unit_a = a / kept(norm(a)); unit_b = b / kept(norm(b));
            2 * atan2(norm(unit_a - unit_b), norm(unit_a + unit_b))""",
            """unit_a = direction(a); unit_b = direction(b); apart = length(unit_a - unit_b);
            2 * atan2(apart, norm(unit_a + unit_b))""",
        )
    ),
    Rule(
        "zero guard",
        "norm(a)",
        "zero = kept(largest_size(a)) == 0; where(fit(zero), 0, norm(where(zero, 1, a)))",
    ),
    Rule("zero guard", "sqrt(a)", "zero = a == 0; where(zero, 0, sqrt(where(zero, 1, a)))"),
    Rule("zero guard", "a ** c", "zero = a == 0; where(zero, 0, where(zero, 1, a) ** c)", "0 < c"),
    Rule("zero guard", "exp(a) * a", "exp(a) * where(isneginf(a), 0, a)"),
    Rule(
        "zero guard",
        "softmax(a) * log_softmax(a)",
        "logs = log_softmax(a); softmax(a) * where(isneginf(logs), 0, logs)",
    ),
    Rule("zero guard", "a * log(a)", "a * log(where(a == 0, 1, a))"),
    Rule("zero guard", "a * log(a / b)", "a * log(where(a == 0, 1, a / b))"),
]

_MOMENTS = [
    Rule(
        "centred moments",
        "mean(square(a)) - square(mean(a))",
        "centred = a - kept(mean(a)); mean(square(centred))",
    ),
    *(
        Rule(
            "centred moments, from a shifted origin",
            before,
            "shifted = a - detach(kept(max(a))); centred = shifted - kept(mean(shifted));"
            "mean(square(centred))",
        )
        for before in ("mean(square(a)) - square(mean(a))", "mean(square(a - mean(a)))")
    ),
    Rule(
        "centred moments",
        "mean(a * b) - mean(a) * mean(b)",
        "mean((a - kept(mean(a))) * (b - kept(mean(b))))",
    ),
    Rule(
        "centred moments",
        "sum(square(a)) - square(sum(a)) / count(b)",
        "centred = a - kept(mean(a)); sum(square(centred))",
    ),
    Rule(
        "centred moments",
        "sum(square(a)) - count(b) * square(mean(a))",
        "centred = a - kept(mean(a)); sum(square(centred))",
    ),
    *(
        Rule("distance by differences", before, "sum(square(a - b))")
        for before in (
            "sum(square(a)) + sum(square(b)) - 2 * sum(a * b)",
            "sum(square(a)) - 2 * sum(a * b) + sum(square(b))",
        )
    ),
    Rule(
        "project first",
        "sum(square(a)) * sum(square(b)) - square(sum(a * b))",
        """size = kept(sum(square(a))); share = kept(sum(a * b)) / where(size == 0, 1, size);
        fit(size) * sum(square(b - share * a))""",
    ),
    Rule("subtract first", "sum(a) - sum(b)", "sum(a - b)"),
    Rule("subtract first", "mean(a) - mean(b)", "mean(a - b)"),
]

_DIFFERENCES = [
    Rule("cancel by hand", "a - b", "cancel(a - b)"),
    Rule("conjugate", "sqrt(a) - sqrt(b)", "cancel(a - b) / (sqrt(a) + sqrt(b))", _UNEQUAL),
    Rule("conjugate", "1 / sqrt(a) - 1", "root = sqrt(a); cancel(1 - a) / (root * (1 + root))"),
    Rule("conjugate", "sqrt(a) - b", "cancel(a - square(b)) / (sqrt(a) + b)", "0 < b"),
    Rule(
        "conjugate, by sign",
        "sqrt(a) - b",
        """root = sqrt(a); direct = root - b; cancels = abs(direct) < b / 2;
        where(cancels, cancel(a - square(b)) / where(cancels, root + abs(b), 1), direct)""",
    ),
    Rule(
        "conjugate",
        "1 / sqrt(a) - 1 / sqrt(b)",
        "cancel(b - a) / (sqrt(a) + sqrt(b)) / sqrt(a) / sqrt(b)",
    ),
    Rule(
        "conjugate",
        "cbrt(a) - cbrt(b)",
        "cancel(a - b) / (square(cbrt(a)) + cbrt(a) * cbrt(b) + square(cbrt(b)))",
        _UNEQUAL,
    ),
    Rule("common denominator", "a / b - p / q", "cancel(a * q - p * b) / (b * q)"),
    Rule("common denominator", "a / b + p / q", "cancel(a * q + p * b) / (b * q)"),
    Rule("common denominator", "a / b - p", "cancel(a - p * b) / b"),
    Rule("difference of squares", "square(a) - square(b)", "(a - b) * (a + b)"),
    Rule("difference of squares", "1 - square(a)", "(1 - a) * (1 + a)"),
    Rule("log of a ratio", "log(a) - log(b)", "log1p(cancel(a - b) / b)", near=_CLOSE),
    Rule("log of a ratio", "log1p(a) - log(a)", "log1p(1 / a)", near="1 < a"),
    Rule("log of a ratio", "log(a / b)", "log1p(cancel(a - b) / b)", near=_CLOSE),
    Rule(
        "log of a ratio",
        "p * log(a) - q * log(b)",
        "cancel(p - q) * log(a) + q * log1p(cancel(a - b) / b)",
        near=_CLOSE,
    ),
    Rule(
        "difference of powers",
        "a ** p - b ** p",
        "b ** p * expm1(p * log1p(cancel(a - b) / b))",
        "0 < a and 0 < b",
        "b < 2 * a and a < 1000 * b and abs(a ** p - b ** p) < b ** p / 2",
    ),
    Rule(
        "sum to product",
        "sin(a) - sin(b)",
        "half = cancel(a - b) / 2; 2 * cos(b + half) * sin(half)",
    ),
    Rule(
        "sum to product",
        "cos(a) - cos(b)",
        "half = cancel(a - b) / 2; -2 * sin(b + half) * sin(half)",
    ),
    # These round no angle, which matters where the angles are huge.
    *(
        Rule(
            "angle addition",
            f"{function}(a) - {function}(b)",
            f"""step = cancel(a - b);
            {slope}(b) * sin(step) - 2 * {function}(b) * square(sin(step / 2))""",
        )
        for function, slope in [("sin", "cos"), ("cos", "-sin")]
    ),
    Rule("sum to product", "tan(a) - tan(b)", "sin(cancel(a - b)) / (cos(a) * cos(b))"),
    Rule("difference of angles", "atan(a) - atan(b)", "atan2(cancel(a - b), 1 + a * b)"),
    Rule("half angle", "1 - cos(a)", "2 * square(sin(a / 2))", use=BOTH),
    # This order does not double a huge gradient before it is made small.
    Rule("half angle", "1 - cos(a)", "sine = sin(a / 2); 2 * sine * sine"),
    Rule("half angle", "1 + cos(a)", "2 * square(cos(a / 2))"),
    Rule("half angle", "(1 - cos(a)) / sin(a)", "tan(a / 2)"),
    Rule("half angle", "cosh(a) - 1", "2 * square(sinh(a / 2))", use=BOTH),
    Rule("half angle", "2 * cosh(a) - 2", "4 * square(sinh(a / 2))"),
    Rule("half angle", "acos(1 - a)", "2 * asin(sqrt(a / 2))"),
    Rule("half angle", "acosh(1 + a)", "2 * asinh(sqrt(a / 2))"),
    Rule("Pythagoras", "1 - square(cos(a))", "square(sin(a))"),
    Rule("Pythagoras", "1 - square(sin(a))", "square(cos(a))"),
    Rule(
        "haversine",
        "acos(sin(a) * sin(b) + cos(a) * cos(b) * cos(p))",
        """haversine = square(sin((a - b) / 2)) + cos(a) * cos(b) * square(sin(p / 2));
        2 * asin(sqrt(minimum(haversine, 1)))""",
    ),
]

_ORDER = [
    Rule("reorder", "a * b / p", "a * (b / p)"),
    Rule("reorder", "a / (b * p)", "a / b / p"),
    Rule("reorder", "a / square(b)", "a / b / b"),
    Rule("reorder", "square(a) / b", "a * (a / b)"),
    Rule("reorder", "square(a) / square(b)", "square(a / b)"),
    Rule("reorder", "(a + b) / c", "a / c + b / c"),
    Rule("reorder", "c * (a + b)", "c * a + c * b"),
    Rule("reorder", "sum(a * b) / c", "sum(a * (b / c))"),
    Rule("reorder", "sum(a) / c", "sum(a / c)"),
    Rule("scale first", "c * square(a)", "square(sqrt(c) * a)", "0 <= c"),
    Rule("scale first", "c * mean(square(a))", "mean(square(sqrt(c) * a))", "0 <= c"),
    Rule("scale first", "c * sum(square(a))", "sum(square(sqrt(c) * a))", "0 <= c"),
    Rule("reorder", "sqrt(a * b)", "sqrt(abs(a)) * sqrt(abs(b))"),
    Rule("reorder", "sqrt(a / b)", "sqrt(abs(a)) / sqrt(abs(b))"),
    Rule("reorder", "sqrt(square(a))", "abs(a)", use=BOTH),
]

_CENTRED = """centred_a = a - mean(a); centred_b = b - mean(b);
    matmul(transpose(centred_a), centred_b)"""
_DECAYED = "total(tril(exp(gaps) * row(b)))"
_GRAM = "matmul(transpose(a), a)"
_MASKED = "masked = where(nonzero(m), a, -inf)"

# Rules of `fix` on matrices and masks. Here `m` matches only a mask.
ON_ARRAYS = [
    # `lstsq` drops small singular values, so it may be another function where QR is not.
    *(
        Rule("least squares", before, after)
        for before in (
            f"matmul(matmul(inv({_GRAM}), transpose(a)), b)",
            f"solve({_GRAM}, matmul(transpose(a), b))",
        )
        for after in (
            "lstsq(a, b)",
            "factors = qr(a); solve(r_of(factors), matmul(transpose(q_of(factors)), b))",
        )
    ),
    Rule("least squares", f"matmul(pinv({_GRAM}), transpose(a))", "pinv(a)"),
    Rule("solve", "matmul(inv(a), b)", "solve(a, b)"),
    Rule("solve", "matmul(b, inv(a))", "transpose(solve(transpose(a), transpose(b)))"),
    Rule(
        "factor before inverting",
        "cholesky(inv(a))",
        """backwards = cholesky(reversed(a)); inverse_factor = batch_transpose(reversed(backwards));
        solve_lower(inverse_factor, identity(a))""",
    ),
    Rule("log-determinant", "log(det(a) / det(b))", "log_abs_det(a) - log_abs_det(b)"),
    Rule("log-determinant", "log(c * det(a))", "log(c) + log_abs_det(a)", "0 < c"),
    Rule("log-determinant", "log(sqrt(det(a)))", "log_abs_det(a) / 2"),
    Rule("log-determinant", "sqrt(det(a))", "exp(log_abs_det(a) / 2)"),
    Rule("log-determinant", "sqrt(c * det(a))", "exp((log(c) + log_abs_det(a)) / 2)", "0 < c"),
    Rule("log-determinant", "det(a) ** c", "exp(c * log_abs_det(a))"),
    Rule(
        "centred moments",
        "matmul(transpose(a), b) / count(p) - outer(mean(a), mean(b))",
        f"{_CENTRED} / rows(a)",
    ),
    Rule(
        "centred moments", "matmul(transpose(a), b) - count(p) * outer(mean(a), mean(b))", _CENTRED
    ),
    Rule("scale first", "matmul(a, b) / c", "matmul(a / c, b)"),
    Rule("scale first", "matmul(a, b) * c", "matmul(a * c, b)"),
    # Each pair of steps gets its own decay, which takes memory for the square of the length.
    *(
        Rule(
            "differences of exponents, in quadratic memory",
            before,
            f"gaps = tril(column(a) - row(a)); {_DECAYED}",
        )
        for before in ("exp(a) * cumsum(b * exp(-a))", "exp(a) * cumsum(b / exp(a))")
    ),
    # Summing each segment afresh loses nothing to the difference of two long sums.
    *(
        Rule(
            "differences of exponents, in quadratic memory",
            f"exp(cumsum(a)) * cumsum({scaled})",
            f"steps = a; gaps = segment_sums(steps); {_DECAYED}",
        )
        for scaled in ("b * exp(-cumsum(a))", "b / exp(cumsum(a))")
    ),
    Rule("differences of exponents", "outer(exp(a), exp(b))", "exp(column(a) + b)"),
    Rule("mask first", "tril(exp(a))", "tril(exp(tril(a)))"),
    Rule("mask first", "m * exp(a) / sum(m * exp(a))", f"{_MASKED}; softmax(masked)"),
    Rule("mask first", "m * softmax(a) / sum(m * softmax(a))", f"{_MASKED}; softmax(masked)"),
    Rule("mask first", "log(sum(m * exp(a)))", f"{_MASKED}; logsumexp(masked)"),
]
# Right sides whose left sides are too varied for a pattern.
JOSEPH = """rest = identity_of_rows(gain) - matmul(gain, h);
    matmul(matmul(rest, p), transpose(rest)) + matmul(matmul(gain, r), transpose(gain))"""
PAIRWISE = "differences = row(a) - matrix(b)"

_FOR_THE_TRUTH = [
    _identity("add zero", "a + 0", "a"),
    _identity("subtract zero", "a - 0", "a"),
    _identity("subtract from zero", "0 - a", "-a"),
    _identity("times one", "a * 1", "a"),
    _identity("times minus one", "a * -1", "-a"),
    _identity("over one", "a / 1", "a"),
    _identity("double negation", "-(-a)", "a"),
    _identity("add a negation", "a + -b", "a - b"),
    _identity("subtract a negation", "a - -b", "a + b"),
    _identity("product as a square", "a * a", "square(a)"),
    _identity("power as a square", "a ** 2", "square(a)"),
    _identity("less itself", "a - a", "given(0, a)"),
    _identity("sum less a term", "(a + b) - a", "given(b, a)"),
    _identity("term less its sum", "a - (a + b)", "given(-b, a)"),
    _identity("difference less its first term", "(a - b) - a", "given(-b, a)"),
    _identity("term less its difference", "a - (a - b)", "given(b, a)"),
    _identity("conjugate", "sqrt(a + c) - sqrt(a)", "given(c / (sqrt(a + c) + sqrt(a)), a)"),
    _identity("half angle, negated", "cos(a) - 1", "-2 * square(sin(a / 2))"),
    _identity("cosh less sinh", "cosh(a) - sinh(a)", "given(exp(-a), maximum(a, 0))"),
    _identity("cosh plus sinh", "cosh(a) + sinh(a)", "given(exp(a), minimum(a, 0))"),
    _identity("hyperbolic unit", "square(cosh(a)) - square(sinh(a))", "given(1, a)"),
    _identity("expm1 plus one", "expm1(a) + 1", "exp(a)"),
    _identity("log1p of a negated exp", "log1p(-exp(a))", "log(-expm1(a))"),
    # The inner log may now be loose near 0. Dividing by -1 keeps it from matching again.
    _identity("log1mexp", "log(-expm1(a))", "-softplus(a - log(expm1(a) / -1))"),
    _identity("halved double", "2 * a / 2", "a"),
    _identity("sinh, negated", "exp(-a) - exp(a)", "-2 * sinh(a)"),
    _identity("cosh", "(exp(a) + exp(-a)) / 2", "cosh(a)"),
    _identity("cosh, as a product", "0.5 * (exp(a) + exp(-a))", "cosh(a)"),
    _identity("tanh", "sinh(a) / cosh(a)", "given(tanh(a), a)"),
    _identity("tanh from exponentials", "2 * sinh(a) / (exp(a) + exp(-a))", "given(tanh(a), a)"),
    _identity(
        "coth from exponentials", "(exp(a) + exp(-a)) / (2 * sinh(a))", "given(1 / tanh(a), a)"
    ),
    _identity("tanh from expm1", "expm1(a) * sigmoid(-a)", "given(tanh(a / 2), maximum(a, 0))"),
    _identity(
        "tanh from expm1, negated", "-expm1(a) * sigmoid(-a)", "given(-tanh(a / 2), maximum(a, 0))"
    ),
    _identity("tanh from sigmoid, negated", "1 - 2 * sigmoid(a)", "-tanh(a / 2)"),
    _identity("log1p of expm1", "log1p(expm1(a))", "a"),
    _identity(
        "softplus less its argument", "softplus(a) - a", "given(softplus(-a), maximum(a, 0))"
    ),
    _identity(
        "argument less its softplus", "a - softplus(a)", "given(-softplus(-a), maximum(a, 0))"
    ),
    _identity("sigmoid as a ratio", "exp(a) * sigmoid(-a)", "given(sigmoid(a), maximum(a, 0))"),
    _identity("sigmoid less one", "sigmoid(a) - 1", "-sigmoid(-a)"),
    _identity("log sigmoid", "log(sigmoid(a))", "-softplus(-a)"),
    _identity("log of sigmoid's complement", "log1p(-sigmoid(a))", "-softplus(a)"),
    _identity("tanh less one", "tanh(a) - 1", "-2 * sigmoid(-2 * a)"),
    _identity("atanh of tanh", "atanh(tanh(a))", "a"),
    _identity("log of one plus tanh", "log1p(tanh(a))", "-log1p(expm1(-2 * a) / 2)"),
    _identity("log of one less tanh", "log1p(-tanh(a))", "-log1p(expm1(2 * a) / 2)"),
    _identity("erf less one", "erf(a) - 1", "-erfc(a)"),
    _identity("erfc's complement", "2 - erfc(a)", "erfc(-a)"),
    _identity("other tail", "1 - erfc(a) / 2", "erfc(-a) / 2"),
    _identity("other tail, as a product", "1 - 0.5 * erfc(a)", "erfc(-a) / 2"),
    _identity("log of the other tail", "log1p(-(erfc(a) / 2))", "log_ndtr(a * sqrt(2))"),
    _identity("log-softmax, negated", "logsumexp(a) - a", "-log_softmax(a)"),
    _identity("exp of log-softmax", "exp(log_softmax(a))", "softmax(a)"),
    _identity("softmax's complement", "1 - softmax(a)", "-expm1(log_softmax(a))"),
    _identity("log of softmax's complement", "log1p(-softmax(a))", "log(-expm1(log_softmax(a)))"),
    _identity("shifted softmax", "softmax(a - m)", "given(softmax(a), m)"),
    _identity("shifted log-softmax", "log_softmax(a - m)", "given(log_softmax(a), m)"),
    _identity("shifted logsumexp", "m + logsumexp(a - m)", "given(logsumexp(a), m)"),
    # No enclosure shows that an inexact number equals itself.
    _identity("equal to itself", "a == a", "clip(a, 0, 0) <= 0"),
    _identity("at most itself", "a <= a", "clip(a, 0, 0) <= 0"),
    _identity("below itself", "a < a", "clip(a, 0, 0) < 0"),
    _identity("equal to the larger", "a == maximum(a, b)", "b <= a"),
    _identity("equal to the smaller", "a == minimum(a, b)", "a <= b"),
    _identity("equal to the largest", "a == max(a)", "max(a) <= a"),
    _identity("equal to the smallest", "a == -max(-a)", "max(-a) <= -a"),
    _identity("below the largest", "a < max(a)", "~(max(a) <= a)"),
    _identity("at least the largest", "max(a) <= a", "leads(a) | ~(-max(a) < -a)"),
]

# Regrouping, factoring and distributing take any number of terms, so they are in `fix/algebra.py`.
_SMALL_STEPS = [
    _step("sign", "abs(a) / a", "sign(a)"),
    _step("sign", "a / abs(a)", "sign(a)"),
    _step("scaled root", "sqrt(square(a) + b)", "abs(a) * sqrt(1 + b / a / a)", "~(a == 0)"),
    _step("scaled root", "sqrt(square(a) - b)", "abs(a) * sqrt(1 - b / a / a)", "~(a == 0)"),
    _step("scaled root", "sqrt(b - square(a))", "abs(a) * sqrt(b / a / a - 1)", "~(a == 0)"),
    _step("hypot", "sqrt(square(a) + b)", "hypot(a, sqrt(b))", "0 <= b"),
    _step("hypot", "sqrt(square(a) - b)", "hypot(a, sqrt(-b))", "b <= 0"),
    _step("hypot", "sqrt(a + square(b) + square(p))", "sqrt(a + square(hypot(b, p)))"),
    _step("root of a square", "a / sqrt(a)", "sqrt(a)"),
    _step("root of a square", "sqrt(a) / a", "1 / sqrt(a)"),
    _step("root of a square", "sqrt(square(a) * b)", "abs(a) * sqrt(abs(b))"),
    _step("root of each factor", "sqrt(a * b)", "sqrt(a) * sqrt(b)", "0 <= a and 0 <= b"),
    _step("root of each factor", "sqrt(a / b)", "sqrt(a) / sqrt(b)", "0 <= a and 0 < b"),
    _step("one root", "sqrt(a) * sqrt(b)", "sqrt(a * b)"),
    _step("one root", "sqrt(a) / sqrt(b)", "sqrt(a / b)"),
    _step("conjugate", "sqrt(a) - sqrt(b)", "(a - b) / (sqrt(a) + sqrt(b))", "0 < a"),
    _step("conjugate", "a - b", "cancel(square(a) - square(b)) / (a + b)", "~(a + b == 0)"),
    _step("difference of squares", "square(a) - 1", "(a - 1) * (a + 1)"),
    _step("difference of squares", "a ** 4 - b ** 4", "(a - b) * (a + b) * (a * a + b * b)"),
    _step("difference of cubes", "a ** 3 - b ** 3", "(a - b) * (a * a + a * b + b * b)"),
    _step("exp of log", "exp(log(a))", "a"),
    _step("exp of log", "exp(b * log(a))", "a ** b"),
    _step("exp of a sum", "exp(a + b)", "exp(a) * exp(b)"),
    _step("exp of a sum", "exp(a - b)", "exp(a) / exp(b)"),
    _step("one exponential", "1 / exp(a)", "exp(-a)"),
    _step("one exponential", "square(exp(a))", "exp(2 * a)"),
    _step("one exponential", "a ** b", "exp(b * log(a))", "0 < a"),
    _step("expm1", "exp(a) - exp(b)", "exp(b) * expm1(a - b)"),
    _step("expm1", "exp(a) - b", "expm1(a) + (1 - b)"),
    _step("one log", "log(a) + log(b)", "log(a * b)"),
    _step("one log", "log(a) - log(b)", "log(a / b)"),
    _step("log of a product", "log(a * b)", "log(a) + log(b)", "0 < a and 0 < b"),
    _step("log of a product", "log(a / b)", "log(a) - log(b)", "0 < a and 0 < b"),
    _step("log1p", "log(a + b)", "log(a) + log1p(b / a)", "0 < a"),
    _step("log1p", "log(a / b)", "log1p((a - b) / b)"),
    _step("log1p", "log1p(a)", "log(1 + a)"),
    _step("one power", "a ** p * a ** q", "a ** (p + q)", "0 < a"),
    _step("one power", "a ** p / b ** p", "(a / b) ** p"),
    _step("one power", "a ** p * b ** p", "(a * b) ** p"),
    _step("angle addition", "sin(a + b)", "sin(a) * cos(b) + cos(a) * sin(b)"),
    _step("angle addition", "sin(a - b)", "sin(a) * cos(b) - cos(a) * sin(b)"),
    _step("angle addition", "cos(a + b)", "cos(a) * cos(b) - sin(a) * sin(b)"),
    _step("angle addition", "cos(a - b)", "cos(a) * cos(b) + sin(a) * sin(b)"),
    _step("angle addition", "tan(a + b)", "(tan(a) + tan(b)) / (1 - tan(a) * tan(b))"),
    _step("tangent", "tan(a)", "sin(a) / cos(a)"),
    _step("tangent", "sin(a) / cos(a)", "tan(a)"),
    _step("Pythagoras", "square(cos(a))", "1 - square(sin(a))"),
    _step("double angle", "square(cos(a)) - square(sin(a))", "cos(2 * a)"),
]

RULES = [
    *_FOR_THE_TRUTH,
    *_BUILT_INS,
    *_SPECIAL,
    *_LOG_SPACE,
    *_SIGMOIDS,
    *_NORMS,
    *_MOMENTS,
    *_DIFFERENCES,
    *_ORDER,
    *_SMALL_STEPS,
]
IDENTITIES = [rule for rule in RULES if Use.TRUTH in rule.use]
REWRITES = [rule for rule in RULES if Use.FIX in rule.use]
STEPS = [rule for rule in RULES if Use.SEARCH in rule.use]
