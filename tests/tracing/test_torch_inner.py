"""What PyTorch code does between its operations: take gradients, leave for Python, count."""

import math

import numpy as np
import pytest
from checks import row_of
from differential import assert_agrees, assert_same_with_gradients, function_of

import stablab
from stablab.errors import TraceError

torch = pytest.importorskip("torch")
F = torch.nn.functional

from stablab.tracing.torch import ADAPTER  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.array([[0.3, -1.7, 2.6, 0.55, 0.9, -0.45], [1.2, 0.45, -2.2, 0.1, -0.8, 3.4]])


def slope(y, x):
    return torch.autograd.grad((y * y).sum(), x, create_graph=True)[0]


def cubes(x):
    return (x.tanh() * x.roll(1) ** 2).sum()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


class Forgetful(torch.autograd.Function):
    """x·eˣ, whose backward is right, but holds eˣ as a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.power = x.exp()
        return x * ctx.power

    @staticmethod
    def backward(ctx, g):
        return g * ctx.power * (1 + ctx.saved_tensors[0])


NAMES = {"torch": torch, "F": F, "np": np, "math": math, "func": torch.func}
NAMES |= {"slope": slope, "cubes": cubes, "Cube": Cube}
GRADIENTS = """
    [slope(f(x), x) for f in (F.relu, F.gelu, F.silu, F.mish, F.elu, F.softplus, F.glu)]
    [slope(f(x), x) for f in (torch.tanh, torch.sigmoid, F.leaky_relu, F.hardtanh, F.logsigmoid)]
    slope(x.softmax(0), x), slope(x.log_softmax(0), x), slope(x.logsumexp(0), x), slope(x.norm(), x)
    slope(F.layer_norm(x, [6], x, x), x), slope(F.group_norm(x.view(1, 2, 3), 1, x[:2], x[2:4]), x)
    m = x.view(1, 1, 2, 3); slope(F.avg_pool2d(F.conv2d(m, m[..., :2], x[:1], padding=1), 2), x)
    slope(F.mse_loss(x, x.flip(0)) + F.cross_entropy(x.view(2, 3), torch.tensor([0, 2])), x)
    slope(x[[0, 0, 2]] @ x[3:], x), slope(x.std(), x), slope(F.pad(x[None], (2, 1), "reflect"), x)
    x.requires_grad = True; slope(slope(x.sin(), x), x), slope(torch.fft.rfft(x).abs(), x)
    torch.autograd.functional.hessian(cubes, x, create_graph=True), func.hessian(cubes)(x)
    func.vmap(func.grad(func.grad(torch.tanh)))(x), func.jvp(cubes, (x,), (x,))
    slope(slope(Cube.apply(x), x), x), func.grad(func.grad(Cube.apply))(x[0])
    m = x.requires_grad_().view(2, 3); slope(F.scaled_dot_product_attention(m, m, m), x)
    m = x.requires_grad_().view(1, 2, 3); slope(F.instance_norm(F.interpolate(m, 6)).exp(), x)
    y = x.detach().requires_grad_(); cubes(y).backward(); y.grad * x
"""
ESCAPES = """
    x * x.max().item(), x / float(x.norm()), x[0].item() - x, x.sum().item() ** 2
    x * math.exp(x[0]), x * math.sqrt(x.var().item() + 1), x * min(1.0, 2 / x.norm().item())
    s = x[0].item() + 0.1; x.clamp(min=s), x.add(x, alpha=s), x[0] * s
    s = x[0].item() + 0.1; torch.full_like(x, s), x.masked_fill(x > 0, s), x.abs() ** s
    torch.tensor(x.tolist(), dtype=x.dtype) * x, torch.from_numpy(np.exp(x.detach().numpy())) * x
    x * complex(x[0].item(), 1), x * (x * 1j + 1).prod().item()
    x * np.sqrt(abs(x[1].item())), torch.as_tensor(np.cumsum(x.detach().cpu().numpy())) + x
"""


@pytest.mark.parametrize(
    "case", (GRADIENTS + ESCAPES.lstrip("\n")).strip().splitlines(), ids=str.strip
)
def test_the_truth_is_pytorchs_own(case):
    assert_same_with_gradients(ADAPTER, function_of(case, **NAMES), ROWS)


def test_operations_whose_shapes_depend_on_values():
    def function(x):
        values, places, counts = x.unique(return_inverse=True, return_counts=True)
        runs = x.unique_consecutive(return_inverse=True, return_counts=True)
        labels = x.abs().long()
        return values, places, counts, *runs, labels.bincount(x), x.repeat_interleave(labels)

    rows = np.array([[2.5, 0.5, 0.5, 2.5, -1.0], [3.0, 2.0, 1.0, 0.5, -2.0]])
    assert_agrees(ADAPTER, function, rows, lambda x: function(torch.from_numpy(x)))


def test_a_number_that_no_formula_can_take_is_refused():
    with pytest.raises(TraceError, match=r"F\.dropout"):
        ADAPTER.trace(lambda x: F.dropout(x, x[0].item(), False), {"x": ROWS[0]})


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def test_a_custom_backward_is_judged_by_the_true_second_derivative():
    def first(x):
        return derivative(Forgetful.apply(x), x)

    once = stablab.evaluate(first, at={"x": 1.0}, dtype="float32")
    twice = stablab.evaluate(lambda x: derivative(first(x), x), at={"x": 1.0}, dtype="float32")
    assert row_of(once, "value").verdict == "stable"
    for row in (row_of(once, "gradient"), row_of(twice, "value")):
        assert row.verdict == "unstable"
        assert float(row.witness.exact[0]) == pytest.approx(3 * math.e, rel=1e-15)


def test_blame_for_a_wrong_derivative_names_the_backward():
    class Absorbing(Forgetful):
        @staticmethod
        def backward(ctx, g):
            return g * (ctx.saved_tensors[0] + 1e8 - 1e8 + 1) * ctx.power

    result = stablab.evaluate(
        lambda x: derivative(Absorbing.apply(x), x), at={"x": 1.0}, dtype="float32", grad=False
    )
    assert "1e8" in row_of(result).blame[0].source


def test_a_tie_in_a_custom_forward_is_no_fault_of_its_backward():
    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clamp(min=0) + (-x.abs()).exp().log1p()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].sigmoid()

    def second(x):
        return derivative(derivative(Softplus.apply(x), x), x)

    rows = [
        row_of(stablab.evaluate(second, at={"x": x}, dtype="float32", grad=False))
        for x in (0.0, 1.0)
    ]
    assert [row.verdict for row in rows] == ["undecided", "stable"]
    assert float(rows[1].witness.exact[0]) == pytest.approx(math.e / (1 + math.e) ** 2, rel=1e-15)


def test_a_nan_from_an_untaken_branch_of_an_inner_gradient_is_a_fault():
    def penalty(x):
        return derivative(torch.where(x > 0, x.sqrt(), x), x) ** 2

    row = row_of(stablab.evaluate(penalty, at={"x": -2.0}, dtype="float32"), "value")
    assert (row.verdict, float(row.witness.exact[0])) == ("unstable", 1)
