"""Layers, norms and metrics against formulas written out in mpmath."""

import re

import mpmath
import numpy as np
import pytest
from checks import assert_defines, public_data, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import fdot, fsum, mpf, sqrt

import stablab
from stablab import ops
from stablab.errors import StablabError
from stablab.formats import FORMATS
from stablab.ops import CATALOGUE, norms
from stablab.ops.compensated import accurate_sum, product_terms


def along_rows(formula):
    """A row's formula, applied to the columns where `axis` is 0."""

    def apply(x, axis=-1, **options):
        if axis == -1:
            return formula(x, **options)
        return np.array([formula(column, **options) for column in zip(*x, strict=True)]).T

    return apply


def gelu(x):
    return [v * mpmath.ncdf(v) for v in x]


def sequence_summary(x, w, bias, mask_in, mask_out, keep=0.9):
    kept = [v * m / keep for v, m in zip(x, mask_in, strict=True)]
    z = [fdot(row, kept) + b for row, b in zip(w, bias, strict=True)]
    return [v * m / keep for v, m in zip(gelu(z), mask_out, strict=True)]


def l2_normalize(x, eps=1e-12):
    return [v / sqrt(max(fdot(x, x), eps)) for v in x]


def variance(x):
    return fdot(x, x) / len(x) - (fsum(x) / len(x)) ** 2


def layer_norm(x, eps=1e-5):
    return [(v - fsum(x) / len(x)) / sqrt(variance(x) + eps) for v in x]


def rms_norm(x, eps=1e-6):
    return [v / sqrt(fdot(x, x) / len(x) + eps) for v in x]


def attention(q, k, v):
    weights = [[mpmath.exp(fdot(query, key) / sqrt(len(key))) for key in k] for query in q]
    return [[fdot(row, column) / fsum(row) for column in zip(*v, strict=True)] for row in weights]


def batch_renorm(
    mean, variance, avg_mean, avg_std, weight, eps=1e-3, decay=0.99, rmin=0, rmax=1e9, dmax=1e9
):
    def ema(average, value):
        return average - (average - value) * (1 - mpf(decay))

    std = sqrt(variance + eps)
    mixed_mean, mixed_std = avg_mean + (1 - weight) * mean, avg_std + (1 - weight) * std
    return (
        min(max(std / mixed_std, rmin), rmax),
        min(max((mean - mixed_mean) / mixed_std, -dmax), dmax),
        ema(avg_mean, mean) / ema(weight, 1),
        (ema(avg_std, std) / ema(weight, 1)) ** 2 - eps,
    )


def sparsity_schedule(step, begin=0, end=100, initial=0, target=0.5, exponent=3):
    progress = [min(max((s - begin) / (mpf(end) - begin), 0), 1) for s in step]
    return [(mpf(initial) - target) * (1 - mpf(p)) ** exponent + target for p in progress]


def v_measure(counts):
    def entropy(parts):
        return -fsum(n / fsum(parts) * mpmath.log(n / fsum(parts)) for n in parts if n)

    both = entropy([*map(fsum, counts)]) + entropy([*map(fsum, zip(*counts, strict=True))])
    return 2 * (both - entropy([n for row in counts for n in row])) / both if both else 1


FORMULAS = {
    "gelu": gelu,
    "sequence_summary": sequence_summary,
    "attention": attention,
    "l2_normalize": along_rows(l2_normalize),
    "variance": along_rows(variance),
    "layer_norm": along_rows(layer_norm),
    "rms_norm": along_rows(rms_norm),
    "batch_renorm": batch_renorm,
    "sparsity_schedule": sparsity_schedule,
    "accuracy_baseline": lambda p: [max(v, 1 - v) for v in p],
    "v_measure": v_measure,
}
ROW = {"x": [0.5, -1.25, 3.0, 0.1, 2.0]}
MATRIX = {"x": [[0.5, -1.25], [3.0, 0.1], [2.0, 7.0]]}
DENSE = {
    "x": [0.5, -1.25, 2.0],
    "w": [[0.3, 0.7, -0.2], [-1.0, 0.4, 0.1], [0.6, 0.2, 0.9]],
    "bias": [0.1, -0.3, 0.5],
    "mask_in": [1, 0, 1],
    "mask_out": [1, 1, 0],
}
HEADS = {
    "q": [[0.5, -1.0, 0.3], [2.0, 0.1, -0.7]],
    "k": [[0.2, 0.9, -0.4], [-1.1, 0.3, 0.8], [0.6, -0.5, 1.5]],
    "v": [[1.0, -2.0], [0.3, 0.7], [-0.9, 4.0]],
}
STATE = {"mean": 1.5, "variance": 4.0, "avg_mean": 0.2, "avg_std": 0.3, "weight": 0.6}
ORDINARY = [
    ("gelu", {"x": [-3.0, -0.5, 0.0, 0.25, 2.0]}, {}),
    ("sequence_summary", DENSE, {}),
    ("sequence_summary", DENSE, {"keep": 0.3}),
    ("attention", HEADS, {}),
    ("l2_normalize", ROW, {}),
    ("l2_normalize", MATRIX, {"axis": 0, "eps": 20.0}),
    ("variance", ROW, {}),
    ("variance", MATRIX, {"axis": 0}),
    ("layer_norm", ROW, {}),
    ("layer_norm", MATRIX, {"axis": 0, "eps": 0.1}),
    ("rms_norm", ROW, {}),
    ("rms_norm", MATRIX, {"axis": 0, "eps": 0}),
    ("batch_renorm", STATE, {}),
    ("batch_renorm", STATE, {"eps": 0.1, "decay": 0.3, "rmax": 1.5, "dmax": 0.25}),
    ("batch_renorm", STATE, {"eps": 0, "rmin": 2.0}),
    ("sparsity_schedule", {"step": [1.0, 30.0, 99.0, 250.0]}, {}),
    (
        "sparsity_schedule",
        {"step": [3.0, 11.0, 40.0]},
        {"begin": 10, "end": 47, "initial": 0.1, "target": 0.9, "exponent": 1.5},
    ),
    ("accuracy_baseline", {"p": [0.1, 0.45, 0.8]}, {}),
    ("v_measure", {"counts": [[5.0, 1.0, 2.0], [3.0, 9.0, 4.0]]}, {}),
]
EXTREME = [
    ("gelu", {"x": [-37.0, -6.0, 1e-300, 1e300]}, {}),
    ("attention", {"q": [[1e-20]], "k": [[1.0], [2.0]], "v": [[1.0], [-1.0]]}, {}),
    ("attention", {"q": [[1e9, 0.7]], "k": [[1e9, 1.0], [1e9, 2.0]], "v": [[1.0], [3.0]]}, {}),
    ("l2_normalize", {"x": [3e300, -4e300]}, {}),
    ("l2_normalize", {"x": [3e-300, 0.0]}, {"eps": 0}),
    ("variance", {"x": [1e15, 1e15 + 0.125, 1e15 + 0.125]}, {}),
    ("layer_norm", {"x": [1e300, -1e300, 5e299]}, {}),
    ("rms_norm", {"x": [1e300, 1.0]}, {}),
    ("batch_renorm", dict.fromkeys(STATE, 0.0) | {"variance": 1e-40}, {}),
    ("sparsity_schedule", {"step": [1.0]}, {"end": 1e18}),
    ("v_measure", {"counts": [[1e7, 1e7], [1e7, 1e7 + 1]]}, {}),
    ("v_measure", {"counts": [[0.0, 0.0], [4.0, 1.0], [0.0, 2.0]]}, {}),
    ("v_measure", {"counts": [[0.0, 7.0], [0.0, 0.0]]}, {}),
]


def each(cases):
    return pytest.mark.parametrize(("op", "at", "options"), cases, ids=[op for op, *_ in cases])


def test_every_op_of_these_families_has_a_formula():
    families = ops.layers, ops.attention, norms, ops.schedules, ops.metrics
    assert {op.name for family in families for op in family.OPS} == set(FORMULAS)


@each(ORDINARY + EXTREME)
def test_the_definition_is_the_formula(op, at, options):
    assert_defines(op, FORMULAS[op], at, **options)


def as_floats(numbers):
    return np.array([float(x) for x in numbers])


@each(ORDINARY)
def test_every_implementation_and_gradient_is_right_on_ordinary_inputs(op, at, options):
    result = stablab.evaluate(op, at=at, set=options, dtype="float64", cotangent="random")
    assert {row.quantity for row in result.results} == {"value", "gradient"}
    for row in result.results:
        approximates = row.target in ("gelu:tanh", "sequence_summary:direct")
        computed, exact = as_floats(row.witness.computed), as_floats(row.witness.exact)
        np.testing.assert_allclose(computed, exact, 0, 1e-2 if approximates else 1e-13)


@each(EXTREME)
def test_stable_keeps_its_digits_at_extremes_of_float64(op, at, options):
    result = stablab.evaluate(f"{op}:stable", at=at, set=options, dtype="float64", grad=False)
    for row in result.results:
        computed, exact = as_floats(row.witness.computed), as_floats(row.witness.exact)
        np.testing.assert_allclose(computed, exact, 1e-12)


@each(ORDINARY)
def test_implementations_return_the_format_of_their_inputs(op, at, options):
    specs = CATALOGUE[op].arguments
    for fmt in FORMATS.values():
        arguments = [np.array(x) if specs[k].integer else fmt.cast(x) for k, x in at.items()]
        for name, implementation in CATALOGUE[op].implementations.items():
            with np.errstate(all="ignore"):
                result = implementation.function(*arguments, **options)
            for y in result if isinstance(result, tuple) else (result,):
                assert y.dtype == fmt.dtype, name


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("sparsity_schedule", {"begin": 5, "end": 5}, "begin must be less than end"),
        ("sparsity_schedule", {"exponent": 0}, "exponent must be above 0"),
        ("sparsity_schedule", {"target": 2}, "target must be .* at most 1"),
        ("sequence_summary", {"keep": 0}, "keep must be above 0"),
        ("layer_norm", {"eps": -1}, "eps must be .* at least 0"),
        ("l2_normalize", {"eps": "small"}, "eps must be a finite number"),
        ("batch_renorm", {"rmin": 3, "rmax": 2}, "rmax must be .* at least 3"),
        ("batch_renorm", {"decay": 1.5}, "decay must be"),
    ],
)
def test_a_bad_setting_is_named(op, options, message):
    with pytest.raises(StablabError, match=message):
        stablab.sweep(op, set=options, dtype="float32", samples=8)


def test_an_error_beside_an_exact_float64_zero_is_judged_by_its_size():
    """1e-12 is more ulps of 0 than a float64 can count, but tiny beside the rest of the row."""

    def slightly_off(x):
        return norms.two_pass_layer_norm(x) + 1e-12

    options = {"reference": "layer_norm", "dtype": "float64", "grad": False}
    row = row_of(stablab.evaluate(slightly_off, at={"x": [1, 2, 3]}, **options))
    assert float(row.witness.exact[1]) == 0
    assert row.verdict == "inaccurate"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(1e-3, 1e3), st.floats(1e-3, 1e3)), min_size=1, max_size=9))
def test_a_compensated_dot_product_finds_what_rounding_left_out(pairs):
    x, y = np.array(pairs).T
    with mpmath.workdps(120):
        left_out = float(fdot(pairs) - float(x @ y))
    terms = np.append(product_terms(x, y), -(x @ y))
    assert accurate_sum(terms) == pytest.approx(left_out, rel=1e-15, abs=1e-38)


def nist(name):
    """The observations, and their certified variance with n as its divisor."""
    text = (public_data("nist-strd") / f"{name}.dat").read_text()
    deviation = float(re.search(r"\(denom\. = n-1\).*:\s*(\S+)", text)[1])
    x = np.array(re.split(r"^-{5,}\s*$", text, flags=re.MULTILINE)[-1].split(), float)
    assert len(x) == int(re.search(r"Number of Observations:\s*(\d+)", text)[1])
    return x, deviation**2 * (len(x) - 1) / len(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", ["Lew", "Lottery", "Mavro", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"]
)
def test_variance_agrees_with_nist_as_far_as_the_rounded_data_allows(name, dtype):
    x, certified = nist(name)
    fmt = FORMATS[dtype]
    row = row_of(stablab.evaluate("variance:stable", at={"x": x}, dtype=dtype, grad=False))
    # A standard deviation moves by no more than its data do. NIST gives 15 digits.
    moved = np.max(np.abs(fmt.round(x) - x) + (x != np.rint(x)) * np.spacing(x) / 2)
    (exact,) = as_floats(row.witness.exact)
    assert abs(exact**0.5 - certified**0.5) <= moved + 1e-14 * certified**0.5
    assert row.max_ulp <= 4


def test_one_pass_variance_fails_on_numacc4():
    x, certified = nist("NumAcc4")
    targets = "variance:one_pass", "variance:two_pass"
    one, two = (
        row_of(stablab.evaluate(target, at={"x": x}, dtype="float64", grad=False))
        for target in targets
    )
    assert (one.verdict, two.verdict) == ("unstable", "stable")
    assert abs(one.witness.computed[0] / certified - 1) > 0.1
    assert two.witness.computed[0] == pytest.approx(certified, rel=1e-7)
