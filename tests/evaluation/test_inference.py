"""Shapes, domains and settings that no flag states."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from checks import row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.typing import NDArray

import stablab
from stablab.evaluation.formula import Formula
from stablab.evaluation.resolve import resolve
from stablab.formats import FORMATS
from stablab.hints import docstrings, examples
from stablab.inputs.kinds import KINDS
from stablab.options.study import Study
from stablab.report.assumed import sentence

QUICK = {"dtype": "float32", "samples": 96}


def inferred(function, **options):
    problem = resolve(Study.of(function, **options))
    return {k: (x.shape_at(8), x.kind, x.range_at(8)) for k, x in problem.arguments.items()}


def kinds(function, **options):
    return {name: x[1] for name, x in inferred(function, **options).items()}


@pytest.mark.parametrize(
    "function",
    [
        lambda s, y: torch.logsumexp(s, 1) - s[:, :5].gather(1, y[:, None])[:, 0],
        lambda s, y: np.log(np.sum(np.exp(s), 1)) - s[:, :5][np.arange(len(y)), y],
        lambda s, y: jnp.take_along_axis(s[:, :5], y[:, None], 1),
    ],
    ids=["torch", "numpy", "jax"],
)
def test_an_index_is_a_label_below_the_size_of_its_axis(function):
    found = inferred(function)
    assert found["y"] == ((found["s"][0][0],), "label", (0, 4))


class Margin(torch.autograd.Function):
    """A trace of its scatter has values for labels beyond the row."""

    @classmethod
    def forward(cls, ctx, scores, target, weight=2.0):
        picked = torch.zeros_like(scores).scatter_add_(1, target[:, None], torch.ones_like(scores))
        ctx.save_for_backward(picked * weight)
        return (picked * scores).sum(1) * weight

    @staticmethod
    def backward(ctx, grad):
        return grad[:, None] * ctx.saved_tensors[0], None, None


@pytest.mark.parametrize("function", [Margin, lambda scores, target: Margin.apply(scores, target)])
@pytest.mark.parametrize("width", [6, 8])
def test_a_label_stops_where_the_real_call_raises_an_index_error(function, width):
    found = inferred(function, shape={"scores": (4, width)})
    assert found["target"] == ((4,), "label", (0, width - 1))


def test_an_autograd_function_with_setup_context_keeps_its_first_parameter():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda left, right: left * right)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    assert kinds(Product, grad=False) == {"left": "real", "right": "real"}


def test_an_index_error_that_no_label_causes_is_still_a_fault():
    def last_large(scores, target):
        place = (scores * scores < torch.inf).sum(1, keepdim=True) - 1
        return scores.gather(1, place) - scores.gather(1, target[:, None])

    result = stablab.sweep(last_large, dtype="float16", samples=96, grad=False)
    assert "index -1 is out of bounds" in result.results[0].exception


def test_labels_that_are_multiplied_are_probabilities_and_those_that_index_are_integers():
    def binary(logits, labels):
        return -labels * F.logsigmoid(logits) - (1 - labels) * F.logsigmoid(-logits)

    def categorical(logits, labels):
        return -jnp.sum(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits), -1)

    assert inferred(binary)["labels"] == ((8,), "probability", (0, 1))
    assert inferred(categorical) == {
        "logits": ((4, 8), "real", (-1e4, 1e4)),
        "labels": ((4,), "label", (0, 7)),
    }


@pytest.mark.parametrize(
    ("function", "kind", "ends"),
    [
        (lambda v: np.sum(np.log(v)), "positive", (0, 1e4)),
        (lambda v: np.log(v) - np.log1p(-v), "probability", (0, 1)),
        (lambda v: np.log(-np.expm1(v)), "log-probability", (-1e4, 0)),
        (lambda v: np.arccos(v), "real", (-1, 1)),
        # Each of these has a value at some negative input, where a fault could hide.
        (lambda v: np.where(v > 0, np.log(v), 0), "real", (-1e4, 1e4)),
        (lambda v: np.log(v[0]) + np.exp(v[1:]).sum(), "real", (-1e4, 1e4)),
        (lambda v: np.log(v * (v + 1000)), "real", (-1e4, 1e4)),
        (lambda v: (np.log(v), np.exp(v)), "real", (-1e4, 1e4)),
        (lambda v: np.log(np.maximum(v, 1e-8)), "real", (-1e4, 1e4)),
    ],
)
def test_use_narrows_a_domain_only_by_inputs_that_have_no_value(function, kind, ends):
    assert inferred(function)["v"][1:] == (kind, ends)


@pytest.mark.parametrize(
    ("function", "kind", "most"),
    [(lambda v: np.sum(np.exp(v)) / 2, "real", 0), (lambda v: np.sum(np.log(v)), "positive", 17)],
)
def test_a_costly_formula_is_probed_at_few_points(monkeypatch, function, kind, most):
    counts, values = [], Formula.values

    def counting(self, batch, goal):
        counts.append(len(batch["v"]))
        return values(self, batch, goal)

    monkeypatch.setattr(Formula, "values", counting)
    monkeypatch.setattr(Formula, "work", 2**30)
    assert kinds(function) == {"v": kind}
    assert sum(counts) <= most


def test_a_parameter_is_narrowed_though_every_example_is_outside_the_support():
    def pareto(x, b):
        return np.log(b) + np.where(x > 1000, -(b + 1) * np.log(np.abs(x)), -np.inf)

    assert kinds(pareto) == {"x": "real", "b": "positive"}


def test_a_function_with_no_formula_is_narrowed_by_its_float64_calls():
    def opaque(v, w):
        return np.log(np.nextafter(v, v)) + np.nextafter(w, w)

    assert kinds(opaque, reference="float64") == {"v": "positive", "w": "real"}


def test_an_annotation_makes_an_argument_complex():
    def rotated(z: NDArray[np.complex128], turn: complex, x):
        return z * turn + x

    assert kinds(rotated) == {"z": "complex", "turn": "complex", "x": "real"}


def test_a_narrowed_domain_keeps_its_zero():
    row = row_of(stablab.sweep(lambda v: np.sum(v * np.log(v)), grad=False, **QUICK))
    assert (row.verdict, row.reach, row.kinds[0]) == ("unstable", "plausible", "singularity")
    assert row.undefined == 0 and min(row.witness.inputs["v"]) == 0


def test_a_condition_is_a_mask_and_a_cholesky_operand_is_positive_definite():
    assert kinds(lambda a, keep: np.where(keep, a, 0).sum()) == {"a": "real", "keep": "mask"}
    assert kinds(lambda a, drop: a.masked_fill(~drop, torch.pi).sum())["drop"] == "mask"
    assert kinds(lambda a: torch.linalg.cholesky(a)) == {"a": "spd"}
    assert kinds(lambda a: jnp.linalg.cholesky(a)) == {"a": "spd"}


def test_only_the_matrices_that_are_refused_as_indefinite_become_definite():
    def whitened(a, b, c):
        return a @ np.linalg.cholesky(b) @ scipy.linalg.cholesky(c)

    square = dict.fromkeys("abc", (5, 5))
    assert kinds(whitened, shape=square) == {"a": "real", "b": "spd", "c": "spd"}
    assert inferred(lambda a: scipy.linalg.cholesky(a))["a"][:2] == ((3, 3), "spd")


def test_a_mask_is_passed_in_the_type_that_the_function_takes():
    result = stablab.sweep(lambda x, mask: torch.sum(x * (1 - mask)), **QUICK)
    ((_, found),) = result.arguments.items()
    assert (found["mask"].domain, found["mask"].dtype) == ("mask", "float")
    assert [row.wrt for row in result.results] == [None, "x"]


def test_annotations_give_shapes_types_and_settings():
    def pool(
        x: "Float[Tensor, 'rows 3']",  # noqa: F722, F821
        keep: "Bool[Tensor, 'rows']",  # noqa: F821
        power: int,
        how: Literal["sum", "mean"],
    ):
        return getattr(torch, how)(x[keep] ** power)

    problem = resolve(Study.of(pool))
    assert {k: (x.shape, x.dtype) for k, x in problem.arguments.items()} == {
        "x": ((4, 3), "float"),
        "keep": ((4,), "boolean"),
    }
    assert problem.passing.settings == {"power": 3, "how": "sum"}


def test_a_documented_shape_outweighs_a_settings_name():
    def turn(axis, angle):
        """axis: Of shape (3,)."""
        return axis * np.sum(angle)

    assert inferred(turn)["axis"][0] == (3,)


def test_plain_floats_stay_arguments():
    def gap(a: float, b: float) -> float:
        return a * a - b * b

    assert list(kinds(gap)) == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "Args:\n    p: Probabilities of shape ``(B, C)``.\n    y: Class indices, shape [B].",
        "Parameters\n---\np : array (B, C)\n    Probabilities.\ny : int, (B,), indices",
        ":param p: probabilities :math:`(B, C)`\n:param y: integer labels `(B,)` in [0, C)",
        "p: [B, C] in [0, 1], y: [B] int64",
        "Args:\n    p (BxC tensor): ... probabilities.\n    y: Class indices, shape [B].",
    ],
    ids=["google", "numpy", "sphinx", "one line", "with x"],
)
def test_each_style_of_docstring_is_read(text):
    def documented():
        pass

    documented.__doc__ = f"Summary.\n\n{text}"
    hints = docstrings.hints([documented], ["p", "y"])
    assert (hints["p"].axes, hints["p"].types[0].kind) == (("B", "C"), "probability")
    assert (hints["y"].axes, hints["y"].types[0].kind) == (("B",), "label")


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("One-hot encoded targets.", "one-hot"),
        ("One-hot or soft targets.", "simplex"),
        ("Knots, which must be strictly increasing.", "sorted"),
        ("Atoms of the distribution.", "sorted"),
        ("The array to be sorted.", "real"),
        ("Weights of the pair (x, probs).", "real"),
        ("int or float. The power.", "real"),
        ("Scalar mixing parameter.", "probability"),
        ("Scores. They must be sorted in descending order.", "real"),
        ("Each row is zeros followed by ones.", "padding"),
    ],
)
def test_a_condition_in_words_becomes_a_domain(words, kind):
    def documented(x, y):
        return x * y

    documented.__doc__ = f"Summary.\n\ny: {words}"
    assert kinds(documented)["y"] == kind


def scaled_by(x, share):
    """Scale.

    share: A probability.
    """
    return x * share


def test_a_parameter_that_is_only_passed_on_takes_its_receivers_description():
    def alias(a, b):
        return scaled_by(a, share=b)

    def with_another_use(a, b):
        return scaled_by(a, b) + np.exp(b)

    assert kinds(alias) == {"a": "real", "b": "probability"}
    assert kinds(with_another_use) == {"a": "real", "b": "real"}


def test_a_class_docstring_adds_to_that_of_its_method():
    class Loss:
        """pred: Probabilities."""

        def __call__(self, pred):
            """pred: Of shape (2, 3)."""
            return pred * pred

    assert inferred(Loss())["pred"][:2] == ((2, 3), "probability")


def test_a_docstrings_example_is_read_and_not_run(tmp_path):
    def blur(x, size):
        pass

    blur.__doc__ = f"""
    >>> open({str(tmp_path / "ran")!r}, "w")
    >>> picture = torch.rand(1, 3, 32, 32)
    >>> blur(picture, size=5)
    """
    hints = examples.hints(blur, "blur")
    assert hints["x"].axes[:2] == (1, 3) and hints["size"].values == (5,)
    assert not list(tmp_path.iterdir())


def test_trial_ties_sizes_across_arguments():
    found = inferred(lambda a, w, b: torch.addmm(b, a, w))
    (rows, inner), (same, columns) = found["a"][0], found["w"][0]
    assert inner == same and np.broadcast_shapes(found["b"][0], (rows, columns))
    assert inferred(lambda a, b: np.cross(a, b) * np.ones(3))["a"][0] == (3,)


def test_trial_follows_a_check_that_lists_several_complaints():
    def update(q, reward, discount, q_next, table):
        ranks = zip((q, reward, discount, q_next, table), (1, 0, 0, 1, 2), strict=True)
        if wrong := [
            f"input {n} has rank {x.ndim}" for n, (x, k) in enumerate(ranks) if x.ndim != k
        ]:
            raise ValueError("; ".join(wrong))
        return reward + discount * np.max(q_next) - np.sum(table * q)

    assert [len(x[0]) for x in inferred(update).values()] == [1, 0, 0, 1, 2]


def test_asserted_ranks_and_types_need_no_trial():
    def assert_rank(values, ranks):
        pass

    assert_type = assert_rank

    def gain(q, chosen, reward, mix):
        assert_rank([q, chosen, reward, mix], [2, 1, 1, {0, 1}])
        assert_type([q, chosen], [float, int])
        return mix * reward - q[np.arange(len(chosen)), chosen]

    assert [(len(x[0]), x[1]) for x in inferred(gain).values()] == [
        (2, "real"),
        (1, "label"),
        (1, "real"),
        (0, "real"),
    ]


def test_flags_win_over_every_hint():
    def nll(probs):
        """probs: [B, C]"""
        return -np.log(probs)

    assert inferred(nll, shape={"probs": 5}, domain={"probs": "real"}) == {
        "probs": ((5,), "real", (-1e4, 1e4))
    }
    assert kinds(nll, range={"probs": "-1:1"}) == {"probs": "real"}


def test_the_result_says_what_was_assumed_and_which_flag_changes_it():
    def nll(probs, dim: int):
        return -torch.log(probs).sum(dim)

    result = stablab.sweep(nll, **QUICK)
    assert sentence(result, result.results[0].target) == (
        "Assumed probs: 8 probability (by name); dim = -1 (annotation). "
        "Change with --shape, --domain or --set."
    )


def is_in(kind, x, eps):
    identity = np.eye(x.shape[-1])
    return {
        "positive": lambda: (x >= 0).all(),
        "probability": lambda: ((x >= 0) & (x <= 1)).all(),
        "log-probability": lambda: (x <= 0).all(),
        "simplex": lambda: (x >= 0).all() and np.allclose(x.sum(-1), 1, 0, 4 * eps),
        "one-hot": lambda: np.isin(x, (0, 1)).all() and (x.sum(-1) == 1).all(),
        "sorted": lambda: (np.diff(x) >= 0).all(),
        "padding": lambda: (np.diff(x) >= 0).all(),
        "unit": lambda: np.allclose(np.linalg.norm(x, axis=-1), 1, 0, 4 * eps),
        "rotation": lambda: (
            np.allclose(x @ x.mT, identity, 0, 4 * eps) and (np.linalg.det(x) > 0).all()
        ),
        "symmetric": lambda: (x == x.mT).all(),
        "spd": lambda: (x == x.mT).all() and (np.linalg.eigvalsh(x) > 0).all(),
    }[kind]()


@pytest.mark.parametrize("kind", [k for k, x in KINDS.items() if x.project])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(x=arrays(float, (2, 3, 3), elements=st.floats(-6e4, 6e4)))
def test_a_projection_lands_in_its_domain_even_after_rounding(kind, dtype, x):
    fmt = FORMATS[dtype]
    assert is_in(kind, fmt.round(KINDS[kind].project(fmt.round(x), fmt)), fmt.eps)


@pytest.mark.parametrize(
    "kind", [k for k, x in KINDS.items() if not x.integer and k not in ("real", "complex")]
)
def test_inputs_stay_in_their_domain_while_they_are_hunted_and_shrunk(kind):
    seen = []

    def faulty(x):
        if type(x) is np.ndarray:
            seen.append(x.astype(float))
        return np.sum(np.exp(40 * np.abs(x))) * 1e-30

    options = {"dtype": "float16", "grad": False, "samples": 64, "budget": 0.5}
    row = row_of(stablab.hunt(faulty, domain={"x": kind}, shape={"x": (3, 3)}, **options))
    assert row.verdict == "unstable" and len(seen) > 64
    assert all(is_in(kind, x, 2.0**-10) for x in [*seen, np.array(row.witness.inputs["x"])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"domain": {"x": "simplx"}}, "Did you mean 'simplex'"),
        ({"domain": {"z": "unit"}}, "unknown argument 'z'"),
        ({"domain": {"x": "spd"}, "shape": {"x": (2, 3)}}, "must be square"),
        ({"domain": {"x": "probability"}, "range": {"x": "2:3"}}, "outside its domain"),
        ({"domain": {"x": "mask"}, "at": {"x": [0, 2]}}, "zeros and ones"),
    ],
)
def test_a_domain_that_cannot_be_met_is_an_error(options, message):
    with pytest.raises(stablab.StablabError, match=message):
        stablab.sweep(lambda x, y: x * y, **options)
