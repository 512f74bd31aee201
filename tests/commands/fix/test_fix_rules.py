"""Each rewrite rule is an identity, by mpmath, and is printed and read rightly in each library."""

import ast
import operator
import re
from fractions import Fraction
from functools import cache, partial
from itertools import product

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from stablab.commands.fix import dialects, series
from stablab.commands.fix.algebra import cancel, regroupings
from stablab.commands.fix.conditions import guarded, unproved
from stablab.commands.fix.editing import Edit, apply
from stablab.commands.fix.reading import Reading, Scope
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import AxisArguments, Terms
from stablab.graph.patterns import Rule
from stablab.graph.rules import REWRITES, STEPS

ARRAYS, SHAPE = "abpq", (2, 3)
EDGES = [0, 0, 1, -1, 0.5, 1e-9, -1e-9, 0.3, -0.8, 2, 7, -20, 150, 260]


def softmax(row):
    return [mp.exp(x) / mp.fsum(map(mp.exp, row)) for x in row]


def running(step):
    return lambda row: [real(step, row[: n + 1]) for n in range(len(row))]


ELEMENTWISE = {
    **{op: getattr(mp, op) for op in dialects.ARITY if hasattr(mp, op) and op != "det"},
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "eq", "pow")},
    "le": operator.le,
    "both": operator.mul,
    "not": lambda a: 1 - a,
    "isfinite": lambda a: 1,
    "div": operator.truediv,
    "square": lambda a: a * a,
    "floor": mp.floor,
    "exp2": lambda a: 2**a,
    "log2": lambda a: mp.log(a, 2),
    "cbrt": lambda a: mp.sign(a) * mp.cbrt(abs(a)),
    "sigmoid": lambda a: 1 / (1 + mp.exp(-a)),
    "log_sigmoid": lambda a: -mp.log1p(mp.exp(-a)),
    "softplus": lambda a: mp.log1p(mp.exp(a)),
    "logaddexp": lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    "ndtr": mp.ncdf,
    "log_ndtr": lambda a: mp.log(mp.ncdf(a)),
    "lgamma": lambda a: mp.log(abs(mp.gamma(a))),
    "isneginf": lambda a: 0,
    "xlogy": lambda a, b: a and a * mp.log(b),
    "xlog1py": lambda a, b: a and a * mp.log1p(b),
    "erfcx": lambda a: mp.exp(a * a) * mp.erfc(a),
    # SciPy's, since mpmath takes seconds for each.
    "iv": lambda order, a: ELEMENTWISE["ive"](order, a) * mp.exp(abs(a)),
    "kv": lambda order, a: ELEMENTWISE["kve"](order, a) * mp.exp(-a),
    "ive": lambda order, a: mp.mpf(special.ive(float(order), float(a))),
    "kve": lambda order, a: mp.mpf(special.kve(float(order), float(a))),
    "maximum": max,
    "minimum": min,
    "clip": lambda a, low, high: min(max(a, low), high),
    "detach": lambda a: a,
    "dtype": lambda a: 0,
    "cast": lambda a, dtype: a,
}
for kind, order, scaled in product("ik", (0, 1), ("", "e")):
    ELEMENTWISE[f"{kind}{order}{scaled}"] = partial(ELEMENTWISE[f"{kind}v{scaled}"], order)
ALONG = {
    "sum": mp.fsum,
    "prod": mp.fprod,
    "max": max,
    "largest_size": lambda row: max(map(abs, row)),
    "mean": lambda row: mp.fsum(row) / len(row),
    "norm": lambda row: mp.norm(row),
    "std": lambda row: mp.sqrt(mp.fsum((x - y) ** 2 for x in row for y in row) / 2) / len(row),
    "logsumexp": lambda row: mp.log(mp.fsum(map(mp.exp, row))),
    "softmax": softmax,
    "log_softmax": lambda row: [*map(mp.log, softmax(row))],
    "cumsum": running(mp.fsum),
    "cumprod": running(mp.fprod),
    "logcumsumexp": running(lambda row: mp.log(mp.fsum(map(mp.exp, row)))),
    "length": lambda row: mp.norm(row),
    "direction": lambda row: [x / mp.norm(row) for x in row],
}


def real(function, *operands):
    """NaN outside the domain, and from NaN."""
    try:
        result = function(*operands) if all(map(mp.isfinite, np.ravel(operands))) else mp.nan
    except (ZeroDivisionError, ValueError):
        return mp.nan
    if isinstance(result, list):
        return [real(mp.mpmathify, x) for x in result]
    return mp.mpf(result) if not isinstance(result, mp.mpc) and mp.isfinite(result) else mp.nan


def exact(term, values):
    op, axis = term.op, term.axis
    if op in ("name", "index"):
        return values[term.name or "k"]
    if op in ("const", "pi", "count"):
        number = term.exact if op == "const" else Fraction(SHAPE[-1])
        return mp.pi if op == "pi" else mp.mpf(number.numerator) / number.denominator
    if op == "series_sum":
        first, end = (int(exact(x, values)) for x in term.args[1:])
        return sum(exact(term.args[0], {**values, "k": mp.mpf(k)}) for k in range(first, end))
    args = [exact(x, values) for x in term.args]
    if op == "where":
        return np.where(args[0] == 1, args[1], args[2])
    if op == "squeeze":
        return args[0].squeeze(-1)
    if op in ("det", "log_abs_det"):
        (a, b), (c, d) = args[0][:, :2]
        return np.array(a * d - b * c if op == "det" else real(mp.log, abs(a * d - b * c)))
    if op in ALONG:
        lanes = op in dialects.LANES
        rows = [ALONG[op](row) if "cum" in op else real(ALONG[op], row) for row in args[0]]
        rows = [x if isinstance(x, list) or not lanes else [x] * SHAPE[-1] for x in rows]
        return np.array(rows, object)[(..., None) if axis.keep and not lanes else ...]
    return np.frompyfunc(lambda *x: real(ELEMENTWISE[op], *x), len(args), 1)(*args)


def sides(rule, make, keep, condition=None):
    """With a `condition`, the right side is guarded by it as in a printed fix."""
    bound = {k: make.raw("name", key=k, name=k, scalar=k in "cn") for k in f"{ARRAYS}cn"}
    bound["axis"] = AxisArguments("-1", keep)
    old, new = (
        build(x.replace("cancel(", "("), bound, make, {}) for x in (rule.before, rule.after)
    )
    tests = unproved((condition or "").replace("cancel(", "("), bound, make)
    return [old, guarded([x for x in tests if not x.is_scalar], new, old, make, {})]


def of_settings(when):
    return " and ".join(x for x in when.split(" and ") if not {*re.findall(r"\w+", x)} & {*ARRAYS})


@cache
def points(when, edges):
    """Where the condition holds: at zeros, ones and extremes, or else at ordinary numbers."""
    rng, found = np.random.default_rng(0), []
    for attempt in range(2000):
        sizes = rng.uniform(0.1, 0.9, 14) * [1, 4, 1][attempt % 3]
        pool = np.array(EDGES) if edges and attempt % 2 else sizes * rng.choice([1, 1, -1], 14)
        pool = np.abs(pool) if attempt % 4 < 2 else pool
        point = {k: rng.choice(pool, SHAPE) for k in ARRAYS}
        if edges and attempt % 5 == 1:
            point["a"][0] = 0
        point |= {"c": float(rng.choice([0.5, 2, 1e-3, -1.5])), "n": int(rng.integers(1, 5))}
        parts = (when or "True").replace("cancel(", "(").split(" and ")
        if all(np.all(eval(part, dict(point))) for part in parts):
            found.append(point)
        if len(found) == (10 if edges else 3):
            break
    return found


def evaluated(term, point):
    with mp.workprec(1000):
        values = {k: np.frompyfunc(mp.mpf, 1, 1)(x) for k, x in point.items()}
        return np.array(exact(term, values), object).astype(float)


def counterexample(rule, condition=None):
    compared = 0
    for keep in ("True", None) if "fit(" in rule.after or "kept(" in rule.after else ("True",):
        before, after = sides(rule, Terms(), keep, condition)
        for point in points(of_settings(rule.when) if condition else rule.when, True):
            try:
                old = evaluated(before, point)
            except ValueError:  # the left side needs its axis kept
                break
            new, defined = evaluated(after, point), np.isfinite(old)
            compared += defined.sum()
            if old.shape != new.shape or not np.allclose(new[defined], old[defined], 1e-15, 1e-40):
                return point
    assert compared
    return None


@pytest.mark.parametrize("rule", REWRITES + STEPS, ids=lambda rule: rule.before)
def test_a_rule_is_an_identity_wherever_its_condition_holds(rule):
    assert counterexample(rule) is None


@pytest.mark.parametrize("rule", [x for x in REWRITES if x.when or x.near], ids=lambda x: x.before)
def test_a_guarded_rule_is_an_identity_on_both_sides_of_its_condition(rule):
    for condition in filter(None, (rule.when, rule.near)):
        assert counterexample(rule, condition) is None


@pytest.mark.parametrize(
    "wrong",
    [
        Rule("false at zero", "sqrt(a + 1) - 1", "a * (a / a) / (sqrt(a + 1) + 1)"),
        Rule("lacks its condition", "log(a * b)", "log(a) + log(b)"),
        Rule("drops an axis", "norm(a)", "kept(max(abs(a))) * 0 + norm(a)"),
        Rule("slightly off", "expm1(a)", "exp(a) - 1.000000000001"),
    ],
    ids=lambda rule: rule.name,
)
def test_the_identity_check_catches_a_wrong_rule(wrong):
    assert counterexample(wrong) is not None


def printed(term_of, framework):
    scope = Scope(framework, dialects.MODULES, {"n": 3}, frozenset("cn"), frozenset())
    reading = Reading("def f(a, b, p, q, c, n):\n    return 0\n", scope)
    return apply(reading, Edit({reading.returns[0]: term_of(reading.make)})), scope


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_each_right_side_prints_as_code_that_computes_it(framework):
    library = pytest.importorskip(framework)
    names = [
        "math",
        "np",
        "special",
        *{"torch": ["torch", "F"], "jax": ["jax", "jnp", "jsp"]}.get(framework, []),
    ]
    space = {name: pytest.importorskip(dialects.MODULES[name]) for name in names}
    convert = {"numpy": np.array, "torch": getattr(library, "tensor", None)}.get(framework)
    convert = convert or space["jnp"].array
    unprintable = []
    for rule in (x for x in REWRITES if "det" not in x.before):
        try:
            text, _ = printed(lambda make, rule=rule: sides(rule, make, "True")[1], framework)
        except DoesNotApply:
            unprintable.append(rule.before)
            continue
        exec(text, space)
        for point in points(rule.when, False)[:2]:
            expected = evaluated(sides(rule, Terms(), "True")[1], point)
            if "c" in re.findall(r"\w+", rule.before) and point["c"] < 0:
                continue
            with np.errstate(all="ignore"):
                found = space["f"](
                    **{k: convert(x) if k in ARRAYS else x for k, x in point.items()}
                )
            defined = np.isfinite(expected)
            assert np.allclose(np.array(found.tolist())[defined], expected[defined], 1e-3, 1e-5), (
                text
            )
    lacks = {"torch": r"cbrt|\b(k[01v]|iv)\(", "jax": r"\b(k[01v]|iv)\("}.get(framework, "^$")
    assert all(re.search(lacks, before) for before in unprintable)


ROWS = [
    [[-np.inf, 0.5, 2], [-np.inf] * 3],
    [[np.inf, 0.5, -2], [np.inf, -np.inf, 0]],
    [[-3, -0.5, 2], [0, 0, 0]],
    np.zeros((2, 0)),
    np.zeros((0, 3)),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_rule_on_rows_keeps_the_results_for_infinities_and_empty_rows(framework):
    names = ["math", "np", "special", *(["torch", "F"] if framework == "torch" else [])]
    space = {name: pytest.importorskip(dialects.MODULES[name]) for name in names}
    convert = space["torch"].tensor if framework == "torch" else np.array
    on_rows = re.compile(r"\b(sum|mean|prod|norm|softmax|logsumexp|cumsum|cumprod)\(")
    # Two empty vectors have no angle to keep, and PyTorch has no spelling of `count`.
    for rule in (x for x in REWRITES if on_rows.search(x.before) and "acos" not in x.before):
        if framework == "torch" and "count" in rule.before:
            continue
        old, new = (
            printed(lambda make, r=rule, n=n: sides(r, make, "True")[n], framework)[0]
            for n in (0, 1)
        )
        for a in (np.array(x, float) for x in ROWS):
            others = convert(np.resize([0.5, 2, 1.5], a.shape))
            results = []
            for text in (old, new):
                exec(text, space)
                results.append(np.array(space["f"](convert(a), *[others] * 3, 2.0, 2).tolist()))
            expected, found = results
            assert expected.shape == found.shape, new
            worked = ~np.isnan(expected).any(axis=-1)
            assert np.allclose(found[worked], expected[worked], 1e-7, 1e-7), (new, a)


@pytest.mark.parametrize(
    "spelled",
    [
        "np.sqrt(np.sum(x * x, axis=-1))",
        "(x ** 2).sum(-1) ** 0.5",
        "x.pow(2).sum(dim=-1).sqrt()",
        "jnp.sqrt(jnp.square(x).sum(axis=-1, keepdims=False))",
        "torch.sqrt(torch.sum(torch.mul(x, x), -1))",
    ],
)
def test_spellings_read_as_one_term(spelled):
    scope = Scope("numpy", dialects.MODULES, {}, frozenset(), frozenset())
    text = f"def f(x):\n    y = x * x\n    y = np.sum(y, -1)\n    return np.sqrt(y), {spelled}\n"
    through_temporaries, direct = Reading(text, scope).returns
    assert direct.term is through_temporaries.term


FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "p", "1", "2", "0.5"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from("++--*/"), inner).map("({0[0]} {0[1]} {0[2]})".format)
        | inner.map("(-{})".format)
    ),
    max_leaves=7,
)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(FORMULAS)
def test_cancelling_and_regrouping_keep_the_value(formula):
    make, point = Terms(), points("", False)[0]
    term, _ = sides(Rule("", formula, formula), make, "True")
    expected = np.broadcast_to(evaluated(term, point), SHAPE)
    defined = np.isfinite(expected)
    others = [cancel(term, make), *(whole(part) for part, whole in regroupings(term, make))]
    for other in filter(None, others):
        found = np.broadcast_to(evaluated(other, point), SHAPE)
        assert np.allclose(found[defined], expected[defined], 1e-15, 1e-40)


def test_cancelling_expands_no_further_than_it_must():
    for formula, short in [
        ("1 + square(a - b) - 1", "(a - b) ** 2"),
        ("(a + 1) * (a - 1) - a * a", "-1"),
    ]:
        text, _ = printed(
            lambda make, f=formula: cancel(sides(Rule("", f, f), make, None)[0], make), "numpy"
        )
        assert ast.unparse(ast.parse(text).body[0].body[-1].value) == short


@pytest.mark.parametrize(
    "formula",
    [
        "sin(a) / a",
        "1 / a - 1 / tan(a)",
        "(exp(a) - 1 - a) / square(a)",
        "(sqrt(4 + a) - 2) / a",
        "log(1 + a) - atan(a) + a ** 3",
        "asin(a) - sinh(a) * cosh(a) + tanh(a) - atanh(a) + asinh(a) - expm1(a)",
    ],
)
def test_a_cut_series_is_the_formula_within_its_radius(formula):
    make = Terms()
    term, a = sides(Rule("", formula, "a"), make, None)
    found = series.expand(term, {a: series.variable()})
    weights = series.truncated(found, 0.125)
    assert found.lossy
    for x in (0.125, -0.125, 1e-3):
        total = sum(w * Fraction(x) ** n for n, w in enumerate(weights, found.lowest))
        assert float(total) == pytest.approx(float(evaluated(term, {"a": x})), rel=5e-16, abs=0)
